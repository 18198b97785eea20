"""The batches of a validation or test set: each sample once, from the set's beginning, at any worker count."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch.distributed as dist

from runner.common import seeds
from runner.common.log import say_once, warn
from runner.data import batches, contents, division, loader, own_generators, ray_batches, sampling
from runner.data.division import Verdict
from runner.data.held_out import HeldOut
from runner.data.loader import Loaded
from runner.data.shard_scoring import ShardScoring
from runner.data.shards import Shards
from runner.device.rng import keeping_all, seed_all, seed_cpu


class Batches:
    """A whole set in order. With `divide`, each batch goes to one rank, and otherwise every rank gets them all."""

    def __init__(
        self,
        held_out: HeldOut,
        batch_size: int,
        seed: int,
        *,
        divide: bool,
        tallied: bool = False,
        limit: int | None = None,
    ) -> None:
        """`tallied` where results are joined batch by batch, to be those of one worker. `limit` counts all ranks'."""
        self.held_out = held_out
        self.source = held_out.renew()
        self.group = held_out.training.group
        self.batch_size = 1 if self.source.batched else batch_size
        self.seed = seed
        self._limit = limit
        self._is_tallied = tallied
        # A set's own generators go on from batch to batch, so a rank has to make the others' batches too.
        is_exact = tallied or held_out.training.settings.train.virtual_workers
        self._makes_all = bool(is_exact and self.source.generators)
        self.sharded = self.source.per_rank and self.group.world_size > 1
        self.stated = self.source.stated
        if self.sharded and dist.get_world_size() == 1 and division.are_alike(self.source, self.group):
            # Under Lightning each rank scores as if it were alone, and a set that asks torch takes all for its share.
            self.sharded = False
            self.stated = False
        self._has_own_seeds = self.sharded and (not self.source.iterable or held_out.may_have_own_seeds)
        self.plan: list[list[int]] | None = None
        self.length: int | None = None  # the batches of all ranks together
        self.most = 0  # that one rank has, where they are divided
        self.divided = divide and not (self.sharded and limit is not None)
        self._lay_out()

    def renew(self, batch_size: int) -> None:
        """Before another pass, on every rank, since the user's code may have changed the set or its loader.

        A sampler is drawn again only after such a change. Drawing may move its state, which no checkpoint holds.
        """
        before = self.plan, self.batch_size
        self.source = self.held_out.renew()
        self.batch_size = 1 if self.source.batched else batch_size
        if self.plan is not None and any(
            self.group.exchange("comparing held-out sets", self._basis() != self._planned)
        ):
            with keeping_all(self.group.device):  # a sampler is seeded, and the hooks that follow must not notice
                self._lay_out()
        if (self.plan, self.batch_size) != before:
            self.held_out.note_users_change()

    def _basis(self) -> tuple[int, int, int]:
        """What the plan is made from."""
        return len(self.source.dataset), self.batch_size, contents.fingerprint(self.source.samplers)

    def _lay_out(self) -> None:
        if self.source.iterable:
            return
        self.plan = self._plan()
        self._planned = self._basis()
        counts = [len(self.plan[rank :: self.group.world_size]) for rank in range(self.group.world_size)]
        if self.sharded:
            counts = self.group.exchange("counting batches to score", len(self.plan))
        self.length = sum(counts)
        self.most = max(counts)
        # A rank with no batch would have nothing to bring to a whole-set metric.
        self.divided = self.divided and (self._is_tallied or min(counts) > 0)

    def __iter__(self) -> Generator[Loaded, None, None]:
        with contextlib.closing(self.numbered()) as numbered:
            for _, loaded in numbered:
                yield loaded

    def numbered(self) -> Generator[tuple[int, Loaded], None, None]:
        """This rank's batches, each with its place in the whole set."""
        with self.held_out.from_its_beginning():
            numbered = self._read()
            with contextlib.closing(numbered):
                for number, loaded in own_generators.drawn_aside(numbered, self.held_out.unsaved_generators()):
                    seed_all(self.group.device, self.seed, "batch", number)
                    self.group.heartbeat.tick()
                    yield number, loaded

    def _read(self) -> Generator[tuple[int, Loaded], None, None]:
        if isinstance(self.source.dataset, Shards):
            return self._shards()
        return self._stream() if self.plan is None else self._indexed(self.plan)

    def _shards(self) -> Generator[tuple[int, Loaded], None, None]:
        settings = self.held_out.training.settings
        options: dict[str, Any] = {"batch_size": self.batch_size, "seed": self.seed, "limit": self._limit}
        scoring = ShardScoring(self.source, settings, self.group, divided=self.divided, **options)
        with contextlib.closing(scoring):
            if not self.divided or self._is_tallied or not scoring.has_idle_ranks():
                yield from ((number, self._counted(loaded)) for number, loaded in scoring)
                return
        self.divided = False  # a rank with no batch would have nothing to bring to a whole-set metric
        yield from self._shards()

    def _is_own(self, number: int) -> bool:
        return not self.divided or number % self.group.world_size == self.group.rank

    def _plan(self) -> list[list[int]]:
        source = self.source
        self.held_out.check_once()
        indices: list[Any] = list(range(len(source.dataset)))
        if source.samplers:
            with own_generators.left_as_found(self.held_out.unsaved_generators().values()):
                sampling.prepare(source, 0, self.seed)
                indices = sampling.draw(source, self.group)
        if source.batch_sampler is not None:
            return indices
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]

    def _indexed(self, plan: list[list[int]]) -> Generator[tuple[int, Loaded], None, None]:
        group = self.group
        seed = self._own_seed()
        starts = itertools.accumulate(map(len, plan), initial=0)
        requests = [loader.Request(indices, seed, start) for indices, start in zip(plan, starts, strict=False)]
        requests = requests[: self._limit]
        # In loader processes the generators are seeded for each sample.
        takes_turns = self.divided and not self.sharded and not (self._makes_all and not self.source.workers)
        first = group.rank if takes_turns else 0
        stride = group.world_size if takes_turns else 1
        is_old = self.held_out.training.cursor.has_first_rules
        manner = loader.Manner(seeds_own_generators=not is_old)
        loaded = loader.load(self.source, requests[first::stride], manner, seed=0 if is_old else seed + first)
        with contextlib.closing(loaded):
            counted = map(self._counted, loaded)
            if self.sharded:
                yield from itertools.islice(self._joined(counted), self._limit)
            else:
                yield from (each for each in zip(itertools.count(first, stride), counted) if self._is_own(each[0]))

    def _stream(self) -> Generator[tuple[int, Loaded], None, None]:
        source = self.source
        group = self.group
        if pipeline := self.held_out.pipeline:
            self.divided = self.divided and self._limit is None
            with contextlib.closing(ray_batches.to_score(pipeline, self.batch_size, self.seed)) as own:
                yield from itertools.islice(self._joined(own), self._limit)
            return
        is_guessed = group.world_size > 1 and not self.stated
        description = contents.description(source.dataset) if is_guessed else 0
        with contextlib.closing(loader.stream(source, self._own_seed(), self.batch_size)) as samples:
            chunks = self._chunks(samples)
            first = next(chunks, [])
            if first:
                chunks = itertools.chain([first], chunks)
            verdict = Verdict.SHARES if self.sharded else Verdict.WHOLE
            if group.world_size > 1 and not self.sharded:
                verdict = division.judge(source, group, first, description)
            if verdict is Verdict.WHOLE:
                yield from self._in_turns(itertools.islice(chunks, self._limit), is_guessed)
                return
            if self._limit is not None:  # no rank could tell where in the whole set its own batches lie
                self.divided = False
            yield from itertools.islice(self._of_unlike_ranks(chunks, verdict), self._limit)

    def _of_unlike_ranks(self, chunks: Iterator[list[Any]], verdict: Verdict) -> Iterator[tuple[int, Loaded]]:
        if self.sharded:
            return self._joined(map(self._collated, chunks))
        if self.stated:  # the whole, in another order on each rank
            self.divided = False
            return enumerate(map(self._collated, chunks))
        if verdict is Verdict.SHARES:
            self.held_out.check_shares_are_allowed()
        return self._differing(chunks, verdict)

    def _chunks(self, samples: Iterator[Any]) -> Iterator[list[Any]]:
        for number in itertools.count():
            seed_cpu(self._own_seed(), "stream", number)
            chunk = list(itertools.islice(samples, self.batch_size))
            if not chunk:
                return
            yield chunk

    def _in_turns(self, chunks: Iterator[list[Any]], is_guessed: bool) -> Iterator[tuple[int, Loaded]]:
        group = self.group
        crc = 0
        for number, chunk in enumerate(chunks):
            if is_guessed:
                crc = contents.fingerprint(chunk[-1], crc)
            if self._is_own(number):
                yield number, self._collated(chunk)
            elif self._makes_all:
                self._collated(chunk)
        if is_guessed and not self.held_out.training.options.debug:  # which scores too few batches for all to get here
            if len(set(group.exchange("comparing streams at their end", crc))) > 1:
                division.warn_of_parting(self.source)
            else:
                division.announce(self.source, sharded=False)

    def _differing(self, chunks: Iterator[list[Any]], verdict: Verdict) -> Iterator[tuple[int, Loaded]]:
        """Streams that begin differently. At their end it is known whether they held the same samples."""
        source = self.source
        total = 0
        overlap = division.Overlap(source, self.group)

        def watched() -> Iterator[Loaded]:
            nonlocal total
            for chunk in chunks:
                total += sum(map(contents.fingerprint, chunk))
                overlap.add(chunk)
                yield self._collated(chunk)

        joins = not self.divided and verdict is Verdict.SHARES
        if joins:
            yield from self._joined(watched())
        else:
            yield from enumerate(watched())
        if self.held_out.training.options.debug:
            return
        are_same = len(set(self.group.exchange("comparing streams' samples", total))) == 1
        if are_same and not joins:
            self.divided = False
            say_once(f"{source.name} does not shard itself: every rank has its samples, in an order of its own.")
        elif verdict is Verdict.SHARES:
            division.announce(source, sharded=True)
            overlap.check()
        elif self.divided:
            division.warn_of_doubt(source)
        else:
            warn(
                f"{source.name} differs between ranks, but does not seem to know its rank, so each rank scores only "
                f"what it has. {division.REMEDY}"
            )

    def _joined(self, own: Iterator[Loaded]) -> Iterator[tuple[int, Loaded]]:
        """Each rank has batches of its own. Unless they may stay divided, all ranks get all of them."""
        group = self.group
        if self.divided:
            yield from zip(itertools.count(group.rank, group.world_size), own)
            return
        for turn in itertools.count():
            ranks = group.exchange("sharing batches to score", next(own, None))
            if all(each is None for each in ranks):
                return
            for rank, loaded in enumerate(ranks):
                if loaded is not None:
                    yield turn * group.world_size + rank, loaded

    def _own_seed(self) -> int:
        return seeds.derive(self.seed, self.group.rank) if self._has_own_seeds else self.seed

    def _collated(self, chunk: list[Any]) -> Loaded:
        return self._counted(Loaded(self.source.collate(chunk), len(chunk)))

    def _counted(self, loaded: Loaded) -> Loaded:
        return loaded._replace(size=batches.count(loaded.batch)) if self.source.batched else loaded
