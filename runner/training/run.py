"""`run`: the handle that an experiment's `main` receives."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.common.periods import Period
from runner.data import batches
from runner.data.held_out import HeldOut
from runner.data.source import Source
from runner.records.run import RunDir
from runner.training import outer_loop, private
from runner.training.assembly import Parts
from runner.training.callbacks.user import AfterValidation, Periodic
from runner.training.cuda_graph.replay import Graphs
from runner.training.evaluation import Evaluation
from runner.training.prediction import Predictions
from runner.training.step import Step
from runner.training.updater import Updater
from runner.watchdog.heartbeat import Phase

Scores = Callable[[Any], Mapping[str, Any] | None]


class Run:
    """What `main(run, cfg)` trains through: it keeps state, hands out batches, steps optimizers, validates and logs.

    Every rank has one, and every rank must make the same calls on it, except `log` and `alive`.
    """

    def __init__(self, parts: Parts, cleanup: ExitStack, predictions: Predictions) -> None:
        self._predictions = predictions
        self._parts = parts
        self._context = context = parts.context
        self._loop = parts.loop
        graphs = Graphs(context, parts.data, parts.stages, parts.view) if context.settings.train.graph else None
        self._updater = Updater(
            context,
            parts.progress,
            parts.stages,
            parts.state,
            parts.unkept,
            parts.parallelism,
            parts.guard,
            parts.logbook.meter,
            graphs,
            parts.slicing,
        )
        self._own_steps = private.register_optimizer_step_pre_hook(self._before_own_step)
        cleanup.callback(self._own_steps.remove)
        self._in_epochs = False
        self._site: outer_loop.Site = []  # of the call of `batches` that trains the whole run

    def keep(self, /, **named: Any) -> None:
        """Name the state to save, as in `run.keep(net=net, opt=opt)`.

        It takes anything with `state_dict` and `load_state_dict`, a random generator or a tensor. Modules move to the
        device. On a resume, or with `init.from`, each thing gets its stored values at once.
        """
        self._parts.state.keep(named)

    def epochs(self) -> Iterator[int]:
        """Yield the epochs' numbers, from 0, until `train.length`. Use it for code that runs between epochs.

        An epoch is validated and saved when you ask for the next one. A resume begins at the epoch that was under way.
        """
        was_spent = any(each.message.startswith(outer_loop.SPENT) for each in self._context.failures)
        if was_spent and self._parts.resume.is_replaying and self._context.trains:
            raise ConfigError(f"{outer_loop.SPENT} Those steps cannot be mended, so start again with --fresh.")
        return self._epochs()

    def _epochs(self) -> Iterator[int]:
        loop = self._loop
        loop.start()
        self._in_epochs = True
        try:
            while loop.wants_epoch:
                loop.begin_epoch()
                yield self._parts.progress.clock.epoch
                loop.end_epoch()
        finally:
            self._in_epochs = False
            self._context.heartbeat.enter(Phase.FINISHING)
        self._context.seed("after the loop")

    def batches(self, data: Any) -> Iterator[Any]:
        """Yield this worker's share of each global batch, on the device.

        It goes on until `train.length`, or inside `epochs()` until the epoch ends. Each time that you ask for the next
        batch, the run may log, validate, save or stop.

        `data` is a Dataset, a DataLoader, a tuple of tensors, a `Stream`, `Shards` or a Ray data set. Give every rank
        the whole of it.
        """
        is_whole_run = not self._in_epochs and not self._context.only_evaluates
        if not is_whole_run:
            return self._batches(data, None, [])
        # Looked for now, since a stream that is made once may rightly be drawn from inside other loops.
        return self._batches(data, outer_loop.around_the_caller(), outer_loop.call_site())

    def _batches(self, data: Any, around: outer_loop.OuterLoop | None, site: outer_loop.Site) -> Iterator[Any]:
        if self._in_epochs:
            yield from self._epoch(data)
            return
        if site and site == self._site:
            raise ConfigError(f"{outer_loop.SPENT} {outer_loop.ADVICE} Then start again with --fresh.")
        self._site = site
        if around and around.is_certain:
            raise ConfigError(str(around))
        if around:
            warn(str(around))
        self._parts.data.note_set_up_data(data)
        for _ in self._epochs():
            yield from self._epoch(data)

    def _epoch(self, data: Any) -> Iterator[Any]:
        loop = self._loop
        loop.open(data)
        for step in loop.steps():
            try:
                yield self._batch_of(step)
            except GeneratorExit:  # a `break`, or an error in the loop's body
                if loop.step is step:  # a generator held in a variable may be closed an epoch late
                    loop.leave_step()
                raise
        self._context.seed("after the epoch", self._parts.progress.clock.epoch)

    def _batch_of(self, step: Step) -> Any:
        device, slicing = self._context.device, self._parts.slicing
        if slicing is None:
            return batches.to_device(step.local.batch, device)
        own = [each._replace(batch=batches.to_device(each.batch, device)) for each in step.local.slices]
        return slicing.join(step, own, self._parts.progress.clock.epoch)

    def update(self, opt: Optimizer | Sequence[Optimizer], loss_fn: Callable[[Any], Any], batch: Any) -> torch.Tensor:
        """Take one optimizer step on `loss_fn(batch)`.

        It clears the gradients, runs each micro-batch forward and backward, averages the gradients over the workers,
        clips them and steps. If they are not finite, it skips the step. A list of optimizers shares one backward pass
        and one clip.

        `loss_fn` returns the batch's mean loss, a `(sum, count)` pair, or a dict with either under "loss" and more
        values to log. `update` returns this worker's loss, detached, or under `train.virtual_workers` the global
        batch's.
        """
        optimizers: list[Any] = list(opt) if isinstance(opt, list | tuple) else [opt]
        return self._updater.update(self._loop.step, optimizers, loss_fn, batch)

    def _before_own_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_closure = len(args) > 1 or bool(kwargs.get("closure"))
        self._updater.before_own_step(self._loop.step, optimizer, has_closure=has_closure)

    def parallel(self, module: torch.nn.Module) -> torch.nn.Module:
        """Move the module to the device and wrap it in DDP, for a loop with its own backward pass and step.

        With one worker, it returns the module itself. A loop that uses `update` does not need it.
        """
        return self._parts.parallelism.wrap(module)

    def validate(self, name: str, data: Any, fn: Scores, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Declare a set to score at each `validate.every`, and when the run finishes.

        `fn(batch)` runs in evaluation mode, without gradients. It returns a dict, whose values are logged as
        `name/key`. A value is the batch's mean or a `(sum, count)` pair. `metrics` are torchmetrics objects by name,
        which `fn` updates.
        """
        self._declare(name, data, fn, metrics or {}, is_test=False)

    def test(self, name: str, data: Any, fn: Scores, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Declare a set as `validate` does, but to score only when the run finishes, and in `runner eval`.

        The run scores it on its best checkpoint, or on the last if there is no best.
        """
        self._declare(name, data, fn, metrics or {}, is_test=True)

    def _declare(self, name: str, data: Any, fn: Scores, metrics: Mapping[str, Any], *, is_test: bool) -> None:
        parts = self._parts
        if not isinstance(name, str) or not callable(fn):
            raise ConfigError("Expected a name, the data and a function, as in run.validate('val', data, fn).")
        parts.validation.check_name(name, is_test=is_test)
        held_out = HeldOut(Source.of(data, parts.data.residence), parts.data)
        evaluation = Evaluation(
            self._context, parts.state, parts.parallelism, parts.micro_batching, name, held_out, fn, metrics
        )
        parts.validation.declare(name, evaluation, is_test=is_test)

    def predict(self, name: str, data: Any, fn: Callable[[Any], Mapping[str, Any]]) -> None:
        """Declare work for `runner predict`. `fn(batch)` returns a dict of columns, with one row for each sample."""
        self._predictions.declare(name, data, fn)

    def every(self, period: str, fn: Callable[[], object]) -> None:
        """Call `fn()` on every rank after each period, such as "100steps" or "2ep", before any validation."""
        try:
            parsed = Period.parse(period)
        except ValueError as error:
            raise ConfigError(f"run.every({period!r}, ...): {error}.") from None
        observers = self._parts.observers
        observers.add(Periodic(self._context, parsed, fn, index=observers.count(Periodic)))

    def after_validation(self, fn: Callable[[dict[str, float]], object]) -> None:
        """Call `fn(scores)` on every rank after each validation, before the save. A plateau scheduler steps here."""
        if not callable(fn):
            raise ConfigError("run.after_validation takes a function, which is called with the scores.")
        observers = self._parts.observers
        observers.add(AfterValidation(self._context, fn, index=observers.count(AfterValidation)))

    def total_steps(self, data: Any = None) -> int:
        """Count the steps in `train.length`, for a schedule. A length in epochs needs the training data."""
        train = self._context.settings.train
        if train.length.unit == "steps":
            return int(train.length.amount)
        if data is None and not train.epoch_steps:
            raise ConfigError(
                f"train.length is {train.length}, so run.total_steps needs the training data: run.total_steps(data)."
            )
        steps = train.epoch_steps or self._parts.data.steps_in_epoch(data)
        if steps is None:
            raise ConfigError(
                f"run.total_steps cannot count the steps in {train.length}, because the data has no length. "
                "Give train.length in steps, or set train.epoch_steps."
            )
        return math.ceil(train.length.amount * steps)

    def alive(self) -> None:
        """Tell the watchdog that long work is progressing. `log` does so too."""
        self._context.heartbeat.tick()

    def on_change(self, fn: Callable[..., object]) -> None:
        """Call `fn()`, or `fn(cfg)`, after a stage changes `cfg` and after a restore."""
        stages = self._parts.stages
        try:
            inspect.signature(fn).bind()
            stages.on_change(fn)
        except TypeError:
            stages.on_change(lambda: fn(stages.cfg))

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return all ranks' rows in rank order, with gradients, for a loss that needs the whole batch.

        It cannot be used in validation, with `train.virtual_workers`, or while `train.micro_batch` splits the batch.
        """
        if self._parts.slicing:
            raise ConfigError(
                "run.gather cannot be used with train.virtual_workers, since the slices of a batch are not computed at "
                "the same time."
            )
        if self._parts.validation.is_scoring:
            raise ConfigError(
                "run.gather cannot be used in validation, where ranks have different numbers of batches. "
                "Pass metrics= instead."
            )
        if self._updater.is_active and self._loop.step and self._loop.step.is_split:
            raise ConfigError("run.gather cannot see the whole batch while train.micro_batch splits it.")
        return self._context.group.gather(tensor)

    def log(self, /, **values: Any) -> None:
        """Add values to the history, as in `run.log(lr=0.1)`.

        Numbers are averaged over the ranks that log them. An `Image`, `Video`, `Text` or `Histogram` is taken from rank
        0.
        """
        self._loop.log(values)

    def fit(self, module: Any, data: Any = None, **trainer_args: Any) -> None:
        """Train a LightningModule with a real `pl.Trainer`, which gets `trainer_args`.

        `data` is a LightningDataModule, one or several loaders, or None if the module has its own.
        """
        from runner.lightning.fit import fit

        self._own_steps.remove()  # the Trainer has a guard of its own
        fit(self._parts, module, data, trainer_args, self._predictions)

    @property
    def step(self) -> int:
        """How many global batches are finished."""
        return self._parts.view.step

    @property
    def step_in_epoch(self) -> int:
        """How many of this epoch's batches are finished. Unlike `enumerate`, it carries over a resume."""
        return self._parts.view.step_in_epoch

    @property
    def epoch(self) -> int:
        """The epoch under way, from 0."""
        return self._parts.view.epoch

    @property
    def progress(self) -> float:
        """The finished fraction of `train.length`, from 0 to 1."""
        return self._context.settings.train.length.progress(self._parts.view.position)

    @property
    def scores(self) -> dict[str, float]:
        """The latest validation values by key, the same on all ranks and after a resume. Empty before the first."""
        return dict(self._parts.view.scores)

    @property
    def device(self) -> torch.device:
        """The device that this worker trains on."""
        return self._context.device.torch

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._context.group.rank

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self._context.group.is_main

    @property
    def world_size(self) -> int:
        """How many workers there are."""
        return self._context.group.world_size

    @property
    def dir(self) -> Path | str:
        """The run directory: a Path, or a URI for remote storage."""
        return RunDir(self._context.attempt.run).dir
