"""The passes of one update under `train.virtual_workers`. Both trainers make them through `Slicing`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from runner.checkpoint.state import State
from runner.data import own_generators
from runner.data.micro_batching import MicroBatch
from runner.data.slices import Joined, Slice
from runner.distributed.virtual import TreeAverager
from runner.introspection import accessors
from runner.introspection.walk import Part
from runner.training import slice_metrics, slice_state
from runner.training.context import Context
from runner.training.observers import Observer
from runner.training.slice_checks import StepChecks
from runner.training.step import Step


class Slicing(Observer):
    """Gives each slice the seeds, buffers and metrics that it would have on a worker of its own."""

    def __init__(self, context: Context, state: State) -> None:
        self._context = context
        self._state = state
        self._joined: Joined | None = None  # the batch of the step under way
        self._updates = 0  # so far in that step
        self._layers: slice_state.Layers = {}
        self._watched: tuple[int, list[nn.Module]] | None = None  # the epoch and the modules that those are of
        self._buffers = slice_state.Buffers({}, context.group)
        self._metrics: list[Part] = []
        self._generators: list[Part] = []  # those that are kept, or that a kept module holds
        self._checks: StepChecks | None = None  # in an epoch's or an attempt's first step

    def join(self, step: Step, slices: list[Slice], epoch: int) -> Any:
        """The batch that the loop sees, given the step's slices on the device."""
        self._joined = Joined(slices, stacked=step.is_stacked)
        self._updates = 0
        self._seed_between(step)
        self._checks = None
        if self._watched != (epoch, list(self._state.modules.values())):
            self._watch(epoch)
            self._checks = StepChecks(self._context.device, self._layers, self._metrics, self._joined)
        return self._joined.batch

    def check_function(self, loss_fn: object) -> None:
        if self._checks:
            self._checks.check_function(loss_fn)

    def after_step(self) -> None:
        if self._checks:
            self._checks.check_metrics()
        self._checks = None
        self._joined = None

    def passes(self, step: Step, batch: Any, averager: TreeAverager) -> Iterator[MicroBatch]:
        """Each micro-batch of each of this rank's slices. Once they are all done, the gradients are the batch's."""
        assert self._joined
        self._updates += 1
        if self._checks:
            self._checks.before_passes(batch)
        averager.begin(step.local.total)
        self._buffers.begin()
        made = 0
        metrics = slice_metrics.SliceMetrics(self._context, self._metrics)
        with own_generators.left_as_found(self._generators), metrics.joined():
            for piece in self._joined.cut(batch):
                self._seed_slice(step, piece)
                with metrics.counting(piece.number):
                    for part in _micro_batches(step, piece, made):
                        made = part.number
                        with step.passing(part):
                            yield part
                averager.end_slice()
                self._buffers.end_slice(piece.number)
                self._context.heartbeat.tick()
            averager.finish()
            self._buffers.end()
        self._seed_between(step)
        if self._checks:
            self._checks.after_passes()
            self._checks.resume_loop()

    def _watch(self, epoch: int) -> None:
        group, kept = self._context.group, self._state.kept
        self._watched = epoch, list(self._state.modules.values())
        self._layers = slice_state.layers_of(self._state.modules)
        self._buffers = slice_state.Buffers(self._layers, group)
        self._metrics = slice_metrics.among(self._layers)
        held = {name: each.target for name, each in kept.items()}
        for path, layer in self._layers.items():
            held |= {f"{path}.{name}": value for name, value in vars(layer).items()}
        self._generators = [Part(name, each) for name, each in held.items() if accessors.is_own_generator(each)]

    def _seed_slice(self, step: Step, piece: Slice) -> None:
        moment = "slice", step.number, self._updates, piece.number or 0
        self._context.seed(*moment)
        for generator in self._generators:
            own_generators.seed(generator.value, self._context.settings.seed, *moment, generator.name)

    def _seed_between(self, step: Step) -> None:
        """The loop's own code draws the same on every rank."""
        self._context.seed("between updates", step.number, self._updates)


def _micro_batches(step: Step, piece: Slice, made: int) -> Iterator[MicroBatch]:
    """`made` is how many passes this rank has made before them. A stand-in's have no weight."""
    parts = step.cut_slice(piece)
    is_last_slice = piece.number == step.local.slices[-1].number
    for number, (rows, samples) in enumerate(parts, 1):
        size = 0 if piece.number is None else samples
        is_last = is_last_slice and number == len(parts)
        yield MicroBatch(rows, size, made + number, size / step.local.total, is_last, piece.number, piece.fault)
