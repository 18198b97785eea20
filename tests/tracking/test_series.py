"""A history that is followed in memory says what a plain reading of it says, and reads each segment once."""

import math

import kit
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.records import history
from runner.records.journal import Journal
from runner.service.page.ledger import Ledger
from runner.storage import open_store
from runner.storage.local import LocalStore
from runner.tracking.report.column import Column
from runner.tracking.report.followed import FollowedRun
from runner.tracking.report.series import Series

ACTS = st.one_of(
    st.tuples(st.just("log"), st.sampled_from("ab"), st.sampled_from([0.5, -2.0, 7.0, math.inf])),
    st.tuples(st.just("log earlier"), st.sampled_from("ab"), st.integers(0, 3)),
    st.tuples(st.just("restart"), st.none(), st.integers(0, 5)),
    st.tuples(st.sampled_from(["step", "step", "poll"]), st.none(), st.none()),
)


@settings(max_examples=60, deadline=None)
@given(st.lists(ACTS, max_size=40))
def test_a_client_that_takes_only_the_news_holds_the_whole_history(tmp_path_factory, acts):
    store = open_store(tmp_path_factory.mktemp("run"))
    series, writer, attempt, step = Series(store), history.Writer(store, 1, None), 1, 0
    held = {key: {"cursor": None, "points": []} for key in "ab"}
    for act, key, value in [*acts, ("poll", None, None)]:
        if act == "step":
            step += 1
        elif act == "restart":
            writer.flush()
            attempt, step = attempt + 1, max(0, step - value)
            writer = history.Writer(store, attempt, step)
        elif act != "poll":
            writer.add(step if act == "log" else max(0, step - value), {key: value})
        else:
            writer.flush()
            for key, client in held.items():
                if news := series.catch_up().curve(key, 1000, client["cursor"]):
                    points = list(zip(news["step"], news["value"], strict=True))
                    client.update(cursor=news["cursor"], points=points if news["whole"] else client["points"] + points)
                assert client["points"] == [(row["step"], row[key]) for row in history.read(store) if key in row]


def test_thinning_keeps_the_ends_every_spike_a_nan_and_the_mean():
    values = np.random.default_rng(0).normal(size=100_001)
    values[[12_345, 70_000, 5000]] = 99, -99, math.nan
    column = Column()
    column.add(dict(enumerate(values.tolist())))
    points = column.after(0, 100)
    assert len(points.steps) <= 103 and list(points.steps) == sorted(set(points.steps))
    assert {0, 5000, 12_345, 70_000, 100_000} <= set(points.steps)
    np.testing.assert_equal(points.values, values[points.steps.astype(int)])
    for step, mean in zip(points.steps.astype(int), points.means, strict=True):
        assert mean == pytest.approx(np.nanmean(values[step - step % 2001 :][:2001]))


def test_a_look_reads_no_segment_again_and_lists_none(lab, monkeypatch):
    run = FollowedRun(lab.train("raw").store)
    writer = history.Writer(run.store, 2, 12)
    assert run.series.index()["curves"] and run.summary()["checkpoints"]
    writer.add(13, {"loss": 1.0})
    writer.flush()
    touched = []
    for name in ("reader", "names"):
        real = getattr(LocalStore, name)
        monkeypatch.setattr(LocalStore, name, lambda store, at="", real=real: touched.append(at) or real(store, at))
    assert run.series.curve("loss", 100)["step"][-1] == 13 and run.summary()["checkpoints"]
    segments = [f"history/attempt-0002-after-12-00000{number}.jsonl" for number in (1, 2)]
    assert [each for each in touched if each.startswith("history") and "_latest" not in each] == segments
    assert not [each for each in touched if each.endswith("manifest.json")]


def uneven(run, cfg):
    run.keep(net=torch.nn.Linear(1, 1))
    for epoch in run.epochs():
        for _ in run.batches(kit.Points(12 * (4, 2, 8)[epoch])):
            run.log(loss=1)


def test_each_step_has_its_epoch_where_epochs_differ_in_length(lab):
    run = lab.train(uneven, "train.length=3ep")
    by_hand = [epoch + (at + 1) / steps for epoch, steps in enumerate((4, 2, 8)) for at in range(steps)]
    assert Series(run.store).catch_up().curve("loss", 100)["epoch"] == pytest.approx(by_hand)


@pytest.mark.any_device(soak_on_gpu=True)
def test_both_trainers_store_each_rows_epoch(lab, trainer):
    store = lab.train(trainer, "log.every=1steps").store
    stored = {}
    for segment in history.segments(store):
        stored |= history.contents(store, segment.name).epochs
    assert stored == {step: step / 4 for step in range(1, 13)}  # of 48 samples in twelves


class Lap(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(torch.zeros(self.size))


def streaming(run, cfg):
    run.keep(net=torch.nn.Linear(1, 1))
    for epoch in run.epochs():
        for _ in run.batches(Lap(12 * (4, 2, 8)[epoch])):
            run.log(loss=1)


def test_a_streams_epochs_are_estimated_and_sent_again_once_they_are_known(lab):
    whole = lab.train(streaming, "train.length=3ep").store
    growing = open_store(lab.folder / "growing")
    series, held, cursor = Series(growing), [], None
    for segment in history.segments(whole):  # one for each step, since each is saved
        growing.put(f"history/{segment.name}", whole.get(f"history/{segment.name}"))
        if news := series.catch_up().curve("loss", 100, cursor):
            held = ([] if news["whole"] else held) + news.get("epoch", [])
            cursor = news["cursor"]
            assert held == sorted(set(held))
    by_hand = [epoch + (at + 1) / steps for epoch, steps in enumerate((4, 2, 8)) for at in range(steps)]
    assert held == pytest.approx(by_hand)


def test_rows_of_an_earlier_release_get_no_time(tmp_path):
    store = open_store(tmp_path)
    store.put("history/attempt-0001-after-start-000000.jsonl", b'{"format": 1, "rows": 1}\n{"step": 1, "loss": 2}\n')
    writer = history.Writer(store, 2, 1)
    writer.add(2, {"loss": 1}, at=7.0)
    writer.flush()
    np.testing.assert_equal(Series(store).catch_up().curve("loss", 100)["time"], [math.nan, 7.0])


def test_a_journal_that_catches_up_has_the_events_of_one_that_is_read_anew(tmp_path):
    store = open_store(tmp_path)
    writer, follower = Journal(store), Journal(store)
    for count in (1, 198, 1, 1, 250):  # a part has 200
        for _ in range(count):
            writer.append({"event": "add", "trials": [f"trial-{len(writer.events)}"], "params": {}})
        follower.catch_up()
        assert follower.events == writer.events and list(follower.trials) == list(writer.trials)


def test_a_ledger_tells_each_client_what_has_changed_for_it():
    ledger = Ledger()
    first = ledger.news({"a": [math.nan], "b": 1, "c": 1}, None)
    assert first["whole"] and list(first["changed"]) == ["a", "b", "c"]
    second = ledger.news({"a": [float("nan")], "b": 2}, first["cursor"])
    assert (second["whole"], second["changed"], second["gone"]) == (False, {"b": 2}, ["c"])
    now = {"a": [math.nan], "b": 2, "d": 0}
    assert ledger.news(now, second["cursor"])["changed"] == {"d": 0}
    assert ledger.news(now, first["cursor"])["changed"] == {"b": 2, "d": 0}
    assert Ledger().news(now, second["cursor"])["whole"]  # after the server has started again
