"""`runner predict`. The right rows come from a plain loop over the checkpoint's weights, or from a stock Trainer."""

import inspect
import json
import os
import shutil
import signal

import kit
import lit
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pytorch_lightning as pl
import torch
from harness import ForkedLaunch, wait_for, weights
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import runner
from runner.common.errors import ConfigError, RunFailed
from runner.driver.predict import Prediction
from runner.tracking.terminal import replay
from runner.training import parquet
from runner.training.prediction import _next_rounds, _Turn

SIZE = 29  # eight batches of four, of which the last is short and leaves one of three ranks idle
SETS = ["indexed", "loader", "stream", "shards"]


class Flow(IterableDataset):
    def __init__(self, points):
        self.points = points

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


def data_sets(size, noisy):
    points = kit.Points(size, noisy, seed=3)

    def read(item):
        kit.note("read", item[0])
        return range(*item)

    items = [(0, 9), (9, 10), (10, 10), (10, 21), (21, size)]
    return {
        "indexed": points,
        "loader": DataLoader(points, batch_size=4, shuffle=True, drop_last=True),
        "stream": Flow(points),
        "shards": runner.Shards(items, read, decode=points.__getitem__, shuffle=8),
    }


def experiment(run, cfg):
    net = kit.network(noisy=True)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    own = torch.Generator()
    run.keep(net=net, opt=opt, own=own)
    if os.path.exists("small parts"):
        parquet.PART_BYTES = 1

    def columns(name):
        def fn(batch):
            features, _, indices = batch
            first = int(indices[0])
            kit.note(name, first)
            kit.fault(first, name, as_rank=0)
            rows = {"index": indices, "logits": net(features), "text": [f"n{each}" for each in indices.tolist()]}
            if cfg.noisy:
                rows["draw"] = torch.rand(len(indices)) + torch.rand(len(indices), generator=own)
            return rows

        return fn

    sets = data_sets(cfg.size, cfg.noisy) | {"own": runner.Stream(kit.Points(8), per_rank=True)}
    sets["unlike"] = runner.Stream(kit.Points(8)[at] for at in range(run.rank, 8, run.world_size))
    share = range(run.rank, 8, run.world_size)
    sets["cut"] = runner.Stream(torch.utils.data.Subset(sets["indexed"], share))
    sets["drawn"] = DataLoader(sets["indexed"], batch_size=4, sampler=share)
    sets["sampled"] = DataLoader(sets["indexed"], batch_size=4, sampler=range(cfg.size - 1, -1, -1), num_workers=2)
    if "ray" in cfg.sets:
        import ray.data

        blocks = ray.data.range(cfg.size, override_num_blocks=3)
        run.predict("ray", blocks, lambda batch: kit.fault(int(batch["id"][0]), "ray") or batch)
    for name in filter(sets.__contains__, cfg.sets):
        run.predict(name, sets[name], columns(name))
    for batch in run.batches(kit.Points(24)):
        run.update(opt, lambda batch: torch.nn.functional.cross_entropy(net(batch[0]), batch[1]), batch)


class Forked(Prediction, ForkedLaunch):
    pass


def train(lab, sets=SETS, noisy=False, overrides="", **options):
    params = {"size": SIZE, "noisy": noisy, "sets": sets}
    return lab.train(experiment, f"train.length=2steps +validate.batch_size=4 {overrides}", params=params, **options)


def predict(output, *overrides, ranks=0, reference="runs/run"):
    """With no `ranks`, in this process."""
    if not ranks:
        assert Prediction(reference, overrides, str(output)).predict()
        return
    prediction = Forked(reference, [f"workers.count={ranks}", *overrides], str(output))
    prediction.on_ray = True
    assert prediction.predict()


def plain_logits(run, size=SIZE, prefix="net."):
    net = kit.network(noisy=True).eval()
    net.load_state_dict({key.removeprefix(prefix): each for key, each in weights(run).items() if prefix in key})
    with torch.no_grad():
        return torch.cat([net(each) for each in kit.Points(size, seed=3).features.split(4)])


def logits_in(folder, column="logits"):
    return torch.tensor(pq.read_table(folder)[column].to_pylist())


@pytest.mark.any_device
def test_each_kind_of_data_gives_a_plain_loops_rows_in_order_and_leaves_the_run_alone(lab):
    run = train(lab)
    before = {path: path.stat().st_mtime_ns for path in run.dir.rglob("*")}
    predict("out")
    for name in SETS:
        rows = pq.read_table(f"out/{name}")
        assert rows["index"].to_pylist() == list(range(SIZE))
        assert rows["text"].to_pylist() == [f"n{index}" for index in range(SIZE)]
        torch.testing.assert_close(logits_in(f"out/{name}"), plain_logits(run), rtol=0, atol=1e-6 * lab.gpus)
    assert json.loads((lab.folder / "out/_SUCCESS").read_text())["rows"] == dict.fromkeys(SETS, SIZE)
    assert len(pq.read_table("out")) == len(SETS) * SIZE
    assert before == {path: path.stat().st_mtime_ns for path in run.dir.rglob("*")}


def test_three_workers_give_one_workers_bits_and_compute_each_batch_once(lab):
    train(lab, noisy=True, overrides="train.batch_size=2")  # too small to train on three
    predict("three", ranks=3)
    for name in SETS:
        assert [lab.notes(name, rank) for rank in range(3)] == [[0, 12, 24], [4, 16, 28], [8, 20]]
    predict("one")
    for name in SETS:
        assert pq.read_table(f"three/{name}").equals(pq.read_table(f"one/{name}"))
        assert len(set(pq.read_table(f"one/{name}")["draw"].to_pylist())) == SIZE


@pytest.mark.parametrize(
    ("rounds", "seconds", "size", "following"),
    [(1, 0.0, 100, 2), (32, 0.01, 100, 32), (8, 4.0, 100, 2), (1, 60.0, 100, 1), (8, 0.01, parquet.PART_BYTES, 4)],
)
def test_ranks_meet_less_often_while_their_turns_are_short_and_small(rounds, seconds, size, following):
    turns = [_Turn([size], 0.0, 0, False), _Turn([size], seconds, 0, False)]
    assert _next_rounds(rounds, turns) == following


def test_a_kill_in_each_set_costs_no_stored_row_and_changes_no_bit(lab):
    train(lab, noisy=True, overrides="+workers.restarts=1")  # each stored part renews that budget
    lab.write("small parts", "")
    for name in SETS:
        lab.plan("kill", step=24, where=name)
    predict("killed", ranks=1)
    for name in SETS:
        assert lab.notes(name) == [0, 4, 8, 12, 16, 20, 24, 24, 28]
    assert [lab.notes("read").count(item) for item in (0, 21)] == [1, 2]
    os.remove("small parts")
    predict("calm")
    for name in SETS:
        assert pq.read_table(f"killed/{name}").equals(pq.read_table(f"calm/{name}"))


def interrupted(lab, monkeypatch, name="indexed", **options):
    run = train(lab, [name], **options)
    monkeypatch.setattr(parquet, "PART_BYTES", 1)
    lab.plan("bug", step=8, where=name)
    with pytest.raises(RunFailed, match=f"a planted bug\nIt was predicting batch 2 of '{name}'") as error:
        predict("out")
    assert "FirstBatch" not in str(error.value)
    return run


def test_a_partial_folder_cannot_be_read_by_mistake_and_goes_on_with_more_workers(lab, monkeypatch):
    run = interrupted(lab, monkeypatch, "shards")
    assert not os.path.exists("out/_SUCCESS")
    for folder in ("out", "out/shards"):
        with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
            pq.read_table(folder)
    lab.write("out/shards/part-000002.parquet", "written just before a kill, and never recorded")
    predict("out", ranks=2)
    assert torch.equal(logits_in("out"), plain_logits(run))
    assert sorted(lab.notes("shards")) == [0, 4, 8, 8, 12, 16, 20, 24, 28]


def test_a_folder_is_never_mixed_with_other_files_weights_or_settings(lab, monkeypatch, capsys):
    run = interrupted(lab, monkeypatch, overrides="+checkpoint.keep_every=1steps +per_machine=[params.size]")
    lab.write("mine/notes.txt", "keep")
    with pytest.raises(ConfigError, match="mine holds files that are not predictions"):
        predict("mine")
    with pytest.raises(ConfigError, match=r"notes\.txt is a file"):
        predict("mine/notes.txt")
    assert os.listdir("mine") == ["notes.txt"]
    with pytest.raises(ConfigError, match=r"other weights, those of step 2 .* name runs/run@2"):
        predict("out", reference="runs/run@1")
    with pytest.raises(ConfigError, match=r"params\.size: 29 -> 30"):
        predict("out", "params.size=30")
    with pytest.raises(ConfigError, match=r"validate\.batch_size: 4 -> 2"):
        predict("out", "validate.batch_size=2")
    os.rename("out/indexed/part-000001.parquet", "aside")
    with pytest.raises(ConfigError, match=r"has lost indexed/part-000001\.parquet"):
        predict("out")
    os.rename("aside", "out/indexed/part-000001.parquet")
    predict("out")
    computed = lab.notes("indexed")
    predict("out")
    assert "finished already: 29 rows in out/indexed" in capsys.readouterr().out
    assert lab.notes("indexed") == computed
    assert torch.equal(logits_in("out"), plain_logits(run))


@pytest.mark.parametrize(("name", "words"), [("indexed", "another length"), ("stream", "yields other samples")])
def test_data_that_has_changed_since_the_first_rows_is_refused(lab, monkeypatch, name, words):
    interrupted(lab, monkeypatch, name)
    points = kit.Points.__init__
    monkeypatch.setattr(kit.Points, "__init__", lambda self, size, noisy=False, seed=0: points(self, size + seed))
    with pytest.raises(ConfigError, match=f"{words}.* than when these predictions began"):
        predict("out")


def test_data_whose_rows_would_depend_on_the_workers_is_refused_on_several(lab):
    train(lab, ["own"])
    refusals = {
        "own": "per-rank data would depend",
        "unlike": "yields other samples on each rank",
        "cut": "one index gives different samples",
        "drawn": "draws other indices on each rank",
    }
    for name, words in refusals.items():
        with pytest.raises(ConfigError, match=f"{words}.* Predict on one worker"):
            predict("out", f"params.sets=[{name}]", ranks=2)
    with pytest.raises(ConfigError, match="nothing to predict"):
        predict("out", "params.sets=[]")
    predict("out")  # no row was stored, so the folder is free for other settings
    assert pq.read_table("out")["index"].to_pylist() == list(range(8))


@pytest.mark.soak  # CI has a resume of each kind of data
def test_a_samplers_order_holds_with_loader_processes_across_a_resume(lab, monkeypatch):
    run = train(lab, ["sampled"])
    monkeypatch.setattr(parquet, "PART_BYTES", 1)
    lab.plan("bug", step=20, where="sampled")
    with pytest.raises(RunFailed):
        predict("out")
    predict("out")
    assert pq.read_table("out")["index"].to_pylist() == list(reversed(range(SIZE)))
    torch.testing.assert_close(logits_in("out"), plain_logits(run).flip(0))


def test_sharded_workers_give_the_same_rows(lab):
    run = train(lab, ["indexed", "stream", "shards"], overrides="+train.shard=true")
    predict("out", ranks=2)
    for name in ("indexed", "stream", "shards"):
        torch.testing.assert_close(logits_in(f"out/{name}"), plain_logits(run))


def train_for_a_command(lab, sets):
    """A command has only the launch folder to import from, so this file's experiment is copied there."""
    shutil.copy(kit.__file__, lab.folder)
    imports = "import os, kit, runner, torch\nfrom runner.training import parquet\nfrom torch.utils.data import *\n"
    lab.write("copy_of_it.py", "\n".join([imports, *map(inspect.getsource, (Flow, data_sets, experiment))]))
    return train(lab, sets, overrides=f"main={lab.folder}/copy_of_it.py:experiment")


@pytest.mark.soak  # CI has a kill here, and hangs in training, which the same code restarts
def test_the_command_outlasts_a_hang(lab):
    run = train_for_a_command(lab, ["indexed"])
    lab.plan("sleep", step=8, where="indexed")
    output = lab.command("predict", "runs/run", "guards.hang=2s", "-o", "hung")
    assert "Restarting" in output
    assert torch.equal(logits_in("hung"), plain_logits(run))


def test_the_command_refuses_a_second_command_and_continues_after_a_signal(lab):
    run = train_for_a_command(lab, ["indexed"])
    lab.plan("pause until stopped", step=16, where="indexed")
    first = lab.start("predict", "runs/run", "-o", "out")
    wait_for((lab.folder / "paused").exists)
    with pytest.raises(ConfigError, match="Another command is predicting into out"):
        predict("out")
    first.send_signal(signal.SIGTERM)
    assert first.wait(120) == 143
    assert "Stopped with 20 rows in out/indexed. The same command continues." in first.output()
    predict("out")
    assert torch.equal(logits_in("out"), plain_logits(run))


@pytest.mark.soak  # tests/storage/test_s3.py has a real bucket
def test_predictions_go_to_a_uri(lab):
    run = train(lab, ["stream"])
    predict(f"file://{lab.folder}/out", reference=f"file://{run.dir}@last")
    assert torch.equal(logits_in("out/stream"), plain_logits(run))


@pytest.mark.ray
@pytest.mark.soak
def test_the_command_on_ray_outlasts_a_killed_worker(lab):
    run = train_for_a_command(lab, ["indexed", "shards"])
    lab.write("small parts", "")
    lab.plan("kill", step=16, where="shards")
    output = lab.command("predict", "runs/run", "workers.count=3", "-o", "out")
    assert "'shards' goes on after 12 rows" in output
    for name in ("indexed", "shards"):
        assert torch.equal(logits_in(f"out/{name}"), plain_logits(run))


@pytest.mark.ray
@pytest.mark.soak
def test_ray_data_is_predicted_on_in_order_across_a_kill(lab):
    train_for_a_command(lab, ["ray"])
    lab.write("small parts", "")
    lab.plan("kill", step=16, where="ray")
    assert "goes on after 16 rows" in lab.command("predict", "runs/run", "-o", "out")
    assert pq.read_table("out")["id"].to_pylist() == list(range(SIZE))


def late(run, cfg):
    net = kit.network()
    run.keep(net=net)
    for name in ("../up", "_hidden", ""):
        with pytest.raises(ConfigError, match="cannot name a folder"):
            run.predict(name, [], print)
    for _ in run.batches(kit.Points(12)):
        pass
    run.predict("late", kit.Points(4), print)


def test_a_bad_name_is_refused_and_a_declaration_after_the_loop_is_warned_of(lab, capsys):
    lab.train(late)
    assert "Move run.predict('late', ...) before that" in capsys.readouterr().err


class Predictor(lit.Model):
    def __init__(self):
        super().__init__(noisy=True, optimizer="SGD", lr=0.1, fused=False, delay=0, memory=None, tags=[])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [2 * batch[0], *batch[1:]] if self.trainer.predicting else batch

    def on_predict_start(self):
        kit.note("hooks", ["start", self.training, torch.is_inference_mode_enabled()])

    def on_predict_batch_start(self, batch, batch_idx, dataloader_idx=0):
        kit.note("hooks", ["batch", batch_idx, dataloader_idx])

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        kit.fault(batch_idx, "predict", as_rank=0)
        logits = self.net(batch[0])
        return (logits, batch[2]) if dataloader_idx else logits

    def on_predict_end(self):
        kit.note("hooks", ["end"])


class Writer(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
        kit.note("hooks", ["written", indices])

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        kit.note("hooks", ["all", list(map(len, predictions)), indices])


class Predicted(lit.Data):
    def setup(self, stage):
        if stage == "predict":
            self.sets = [kit.Points(SIZE, seed=3), kit.Points(7, seed=4)]

    def predict_dataloader(self):
        first, second = self.sets
        sampler = DistributedSampler(second, self.trainer.world_size, self.trainer.global_rank, shuffle=False)
        return [DataLoader(first, batch_size=4), DataLoader(second, batch_size=4, sampler=sampler)]


def fitted(run, cfg):
    if os.path.exists("small parts"):
        parquet.PART_BYTES = 1
    run.fit(Predictor(), Predicted(24, 8, True, 0), callbacks=[Writer("batch_and_epoch")])


def stock_predictions(run):
    module = Predictor()
    module.load_state_dict({key.removeprefix("lightning."): each for key, each in weights(run).items()})
    trainer = pl.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[Writer("batch_and_epoch")]
    )
    return trainer.predict(module, datamodule=Predicted(24, 8, True, 0))


def assert_stock_rows(folder, stock, **tolerance):
    torch.testing.assert_close(logits_in(f"{folder}/predict-0", "prediction"), torch.cat(stock[0]), **tolerance)
    second = torch.cat([each[0] for each in stock[1]])
    torch.testing.assert_close(logits_in(f"{folder}/predict-1", "prediction_0"), second, **tolerance)
    assert pq.read_table(f"{folder}/predict-1")["prediction_1"].to_pylist() == list(range(7))


@pytest.mark.any_device
def test_lightning_gives_a_stock_trainers_rows_and_hooks(lab, capsys):
    stock = stock_predictions(lab.train(fitted, "train.length=2steps"))
    hooks = lab.notes("hooks")
    predict("out")
    assert_stock_rows("out", stock, rtol=0, atol=1e-6 * lab.gpus)
    assert lab.notes("hooks") == 2 * hooks
    assert "sees only its own" not in capsys.readouterr().err


def test_lightning_on_three_workers_gives_those_rows_after_a_kill(lab):
    stock = stock_predictions(lab.train(fitted, "train.length=2steps train.batch_size=2"))
    lab.write("small parts", "")
    lab.plan("kill", step=7, where="predict")
    predict("out", ranks=3)
    assert_stock_rows("out", stock, rtol=0, atol=0)
    assert len(os.listdir("out/_runner/attempts")) == 2
    logs = "\n".join(replay.lines("out", None, follow=False))
    assert "Predictor.on_predict_end sees only its own worker's batches" in logs
    assert "After a resume, the hooks at the end" in logs


def fitted_with_a_stream(run, cfg):
    loader = DataLoader(Flow(kit.Points(SIZE, seed=3)), batch_size=4)
    data = DataLoader(kit.Points(24), batch_size=12)
    run.fit(Predictor(), data, predict_dataloaders=loader, limit_predict_batches=3)


def test_fit_takes_a_stream_to_predict_on_and_a_limit(lab):
    stock = stock_predictions(lab.train(fitted_with_a_stream, "train.length=2steps"))
    predict("out")
    assert torch.equal(logits_in("out/predict", "prediction"), torch.cat(stock[0][:3]))


@pytest.mark.soak  # CI has a sharded loop, and Lightning on several workers
def test_a_sharded_lightning_module_gives_those_rows(lab):
    stock = stock_predictions(lab.train(fitted, "train.length=2steps +train.shard=true", ranks=2))
    predict("out", ranks=2)
    assert_stock_rows("out", stock)
