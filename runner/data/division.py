"""Evidence of whether each rank has the whole of the data, or a share of its own."""

import contextlib
import copy
from collections import Counter
from enum import Enum
from typing import Any

from runner.common.log import say_once, warn
from runner.data import contents, loader, own_generators, private
from runner.data.source import Source, Tensors
from runner.distributed.group import Group

_PROBES = 4
_MOST_WATCHED = 1024  # samples on each rank
REMEDY = (
    "If each rank has its own share, wrap it in runner.Stream(data, per_rank=True). "
    "If every rank has the whole, wrap it in runner.Stream(data)."
)


class Verdict(Enum):
    """How a stream is divided among the ranks, with the evidence."""

    WHOLE = "the ranks' streams begin alike"
    SHARES = "they begin differently, and the data set knows its rank"
    DOUBT = "they begin differently, and nothing says why"


def judge(source: Source, group: Group, first_samples: list[Any], description: int) -> Verdict:
    """All ranks have read with one seed. `description` is from before that, since reading may leave traces."""
    first = [contents.fingerprint(sample) for sample in first_samples]
    ranks = group.exchange("comparing streams", (contents.fingerprint(str(first)), description))
    beginnings, descriptions = zip(*ranks, strict=True)
    if len(set(beginnings)) == 1:
        return Verdict.WHOLE
    knows_rank = len(set(descriptions)) > 1 or contents.mentions_rank(source.dataset)
    knows_rank = knows_rank and not private.has_unsplit_shards(source.dataset)  # it may differ only in a seed
    return Verdict.SHARES if group.from_main("judging streams", knows_rank) else Verdict.DOUBT


def may_have_own_seeds(source: Source, group: Group) -> bool:
    """For a per-rank stream. One that knows its rank may shuffle before it takes its share, which needs one seed."""
    stream = source.dataset
    if private.is_resampled(stream):  # its ranks are meant to draw from the same shards
        return True
    mine = contents.description(stream), contents.mentions_rank(stream), contents.mentions_shuffling(stream)
    descriptions, asks, shuffles = zip(*group.exchange("asking whether a stream knows its rank", mine), strict=True)
    knows_rank = len(set(descriptions)) > 1 or any(asks)
    return not (knows_rank and any(shuffles))


def check_shuffle_seeds(source: Source, group: Group) -> None:
    """Hugging Face shuffles the shards as the stream is made, so other seeds would pass for other shares."""
    if not private.has_shuffle_buffer(source.dataset):
        return
    seeds = [own_generators.checksum(part.value) for part in own_generators.find(source.dataset).values()]
    if len(set(group.exchange("comparing shuffles", tuple(seeds)))) > 1:
        warn(
            f"{source.name} is shuffled with another seed on each rank, so some samples may come on several ranks, "
            "and after split_dataset_by_node others on none. Give shuffle() one seed on all ranks. If each rank has "
            "files of its own, wrap it in runner.Stream(data, per_rank=True)."
        )


def announce(source: Source, sharded: bool) -> None:
    if sharded:
        say_once(f"{source.name} shards itself by rank, so each rank reads its own stream, all with one seed.")
    else:
        say_once(f"{source.name} does not shard itself, so every rank reads it whole and takes its share.")


def warn_of_doubt(source: Source) -> None:
    warn(
        f"{source.name} differs between ranks, but does not seem to know its rank. It is taken to shard itself. If it "
        f"only shuffles without a seed, each sample comes once for every rank. {REMEDY}"
    )


def warn_of_parting(source: Source) -> None:
    warn(
        f"{source.name} began alike on all ranks, so it was taken not to shard itself, but now it differs between "
        f"ranks. Samples are being left out. {REMEDY}"
    )


class Overlap:
    """Watches streams that are taken for shares, for samples that more than one rank has."""

    def __init__(self, source: Source, group: Group) -> None:
        self.source = source
        self.group = group
        self.seen: list[int] = []
        self.full = False

    def add(self, samples: list[Any]) -> None:
        self.seen += map(contents.fingerprint, samples[: _MOST_WATCHED - len(self.seen)])

    def check(self) -> None:
        mine = self.seen if self.group.rank < 2 else []  # two ranks are enough to tell
        ranks = self.group.exchange("looking for samples that ranks share", mine)
        ours = Counter(ranks[0])
        theirs = Counter(ranks[1])
        self.full = len(ranks[0]) >= _MOST_WATCHED
        # True duplicates in the data meet within one rank about as often as across two.
        across = sum(count == 1 and theirs[each] == 1 for each, count in ours.items())
        within = sum(count > 1 for count in (*ours.values(), *theirs.values()))
        if across >= max(4, len(ranks[0]) / 10) and across > 3 * within:
            warn(
                f"{self.source.name} is taken to shard itself, but the same samples come on several ranks. All ranks "
                "read it with one seed, so random samples need a generator that is seeded by rank. If every rank has "
                "the whole, wrap it in runner.Stream(data)."
            )


def check_indexed(source: Source, group: Group, *, is_new: bool = True) -> None:
    """Warns of a data set with a length that the user has cut by rank."""
    if not source.stated and (evidence := indexed_difference(source, group, is_new=is_new)):
        warn(
            f"{source.name} differs between ranks: {evidence}. The runner shards the data itself, so each rank uses "
            f"only a part of what it has. {REMEDY}"
        )


def indexed_difference(source: Source, group: Group, *, is_new: bool = True) -> str | None:
    """What shows that the ranks have other data sets, if anything does. Samples are read only on a suspicion."""
    if group.world_size == 1:
        return None
    description = contents.description(source.contents["data"]) if is_new else None
    ranks = group.exchange("comparing data sets", (len(source.dataset), description))
    lengths, descriptions = zip(*ranks, strict=True)
    if len(set(lengths)) > 1:
        return f"it has {min(lengths)} to {max(lengths)} samples"
    if len(set(descriptions) - {None}) > 1 and not _samples_agree(source, group):
        return "one index gives different samples"
    return None


def are_alike(source: Source, group: Group) -> bool:
    """Whether the ranks' data sets hold the same, as far as can be told without reading a stream."""
    description = contents.description([source.contents["data"], source.samplers])
    if len(set(group.exchange("comparing data sets", description))) > 1:
        return False
    return source.iterable or _samples_agree(source, group)


def _samples_agree(source: Source, group: Group) -> bool:
    return len(set(group.exchange("comparing samples", _probe(source)))) == 1


def _probe(source: Source) -> int | None:
    """A fingerprint of a few samples, which leaves the data set as it was."""
    length = len(source.dataset)
    if isinstance(source.dataset, Tensors):
        return contents.description(source.dataset.tensors)
    indices = sorted({(length - 1) * at // (_PROBES - 1) for at in range(_PROBES)}) if length else []
    requests = [loader.Request([index], 0, 0) for index in indices]
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_generators.left_as_found(source.generators.values()))
        if source.stateful:
            stack.callback(source.dataset.load_state_dict, copy.deepcopy(source.dataset.state_dict()))
        for name, part in source.generators.items():
            own_generators.seed(part.value, name)
        try:
            return contents.fingerprint([each.batch for each in loader.load_once(source, requests)])
        except Exception:  # a bad sample is for the step that meets it to report
            return None
