"""A Trainer's own checkpoint as an item of the runner's, and its way back into the Trainer."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from runner.checkpoint import meta, restoring, structure
from runner.checkpoint.files import Item
from runner.checkpoint.kept import Kept, restore_optimizer
from runner.checkpoint.misfit import Forked
from runner.checkpoint.module_state import Attributes
from runner.checkpoint.state import State
from runner.common.format import plural
from runner.common.log import warn
from runner.device.private import pytree
from runner.introspection.accessors import Gradients, InnerOptimizers, gradient_uses
from runner.lightning import hparams
from runner.lightning.bridge import Bridge
from runner.lightning.private import api
from runner.lightning.private.logged_values import LoggedValues
from runner.training.progress import Progress

_NAME = "lightning"
_GROUPS = "runner_parameter_groups"  # the names of each optimizer's parameters
_CLASSES = "runner_optimizer_classes"
_ON_GPU = "runner_callbacks_on_gpu"  # which of their tensors, since the file says "cpu" for all


class TrainerState:
    """The first restore is Lightning's own. Later ones undo the hooks that have run again since."""

    def __init__(self, bridge: Bridge, state: State, progress: Progress, secrets: set[str]) -> None:
        self._bridge = bridge
        self._trainer = bridge.trainer
        self._module = bridge.module
        self._state = state
        self._progress = progress
        self._secrets = secrets
        ignored = vars(bridge.pl.LightningModule())
        self.attributes = Attributes(bridge.module, self._own_callbacks, self._managed, ignored, state.outside)
        self._is_kept = False
        self._reshapes = False  # no hook will run again that might itself prune a layer or add a parameter group
        self._origin = restoring.Origin()  # of the checkpoint that Lightning is loading
        self._loading: dict[str, Any] = {}  # what it has been given for its own restore, until the optimizers exist

    @property
    def is_saved(self) -> bool:
        return _NAME in self._state.saved

    def keep(self) -> None:
        """Once the module's `setup` and `configure_model` have made all its layers."""
        state = self._state
        if self._is_kept:
            return
        self._is_kept = True
        state.add_module(_NAME, Kept(self._module, self._dump, self._restore, "lightning"), self.attributes)
        logged = LoggedValues(self._trainer, lambda: self._bridge.is_fitting, self._progress, state.device)
        state.track(f"{_NAME}.logged", logged)
        state.track(f"{_NAME}.gradients", Gradients(self._gradients_in_use))
        state.track(f"{_NAME}.inner.optimizers", InnerOptimizers(lambda: self._trainer.optimizers))

    def settle_optimizers(self) -> None:
        """Once `configure_optimizers` has run, and before Lightning restores what it made."""
        if self._state.forked and self.is_saved:
            self._check_against_parent(self._state.forked, self._state.saved[_NAME].state)
        self._settle("optimizer_states", self._trainer.optimizers)
        schedulers = self._schedulers()
        self._settle("lr_schedulers", schedulers)
        if self._state.forked and self._loading:  # a scheduler of another kind could not load the parent's state
            self._loading["lr_schedulers"] = copy.deepcopy(self._state.saved[_NAME].state["lr_schedulers"])
        self._loading = {}
        if self._state.schedules:
            for at, scheduler in enumerate(schedulers):
                self._state.schedules.note(f"{_NAME}.lr_schedulers.{at}", scheduler)

    def saved_checkpoint(self) -> dict[str, Any]:
        if self._state.parallelism.is_sharded or meta.Unbuilt(self._module, ""):
            self.keep()  # Lightning loads before it sets the strategy up, and the weights need their place first
        self._loading = self._loadable(self._state.saved[_NAME])
        return self._loading

    def load_weights(self, checkpoint: dict[str, Any], load: Callable[[], object]) -> None:
        """`load` is Lightning's own way to do it."""
        if not structure.is_pruned_alike(self._module, checkpoint["state_dict"]):
            if not self._reshapes:
                return
            structure.prune_alike(self._module, checkpoint["state_dict"])
        with restoring.streaming(self._origin):
            checkpoint["state_dict"] = self._state.parallelism.fit_state(self._module, checkpoint["state_dict"])
            try:
                load()
            except RuntimeError as error:
                if not self._state.forked or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise self._state.forked.refusal("The LightningModule", str(error)) from None

    def load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        forked = self._state.forked
        if forked and forked.is_stock and not self._progress.is_started:
            self._check_against_stock(forked, checkpoint)
        groups = dict(enumerate(checkpoint.get(_GROUPS, [])))
        pairs = zip(self._trainer.optimizers, checkpoint["optimizer_states"], strict=False)
        for at, (optimizer, state) in enumerate(pairs):
            if at in groups and not structure.has_groups(optimizer, groups[at]):
                if not self._reshapes:
                    continue
                structure.regroup(optimizer, groups[at], dict(self._module.named_parameters()))
            restore_optimizer(optimizer, state, self._origin, self._state.parallelism, self._state.weights_only)
        api.move_optimizers(self._bridge.pl, self._trainer.strategy)

    def _check_against_parent(self, forked: Forked, checkpoint: dict[str, Any]) -> None:
        """Lightning itself would load as many as both have, into whatever they are."""
        optimizers, states = self._trainer.optimizers, checkpoint["optimizer_states"]
        if len(optimizers) != len(states):
            counts = f"it has {plural(len(optimizers), 'optimizer')} here, and had {len(states)} there."
            raise forked.refusal("The LightningModule", counts)
        parameters = dict(self._module.named_parameters())
        for at, (optimizer, state) in enumerate(zip(optimizers, states, strict=True)):
            what = self._label(at)
            if _CLASSES in checkpoint:
                forked.check_class(what, optimizer, checkpoint[_CLASSES][at])
            else:
                forked.check_options(what, optimizer, state)
            if _GROUPS in checkpoint:
                built = self._state.inheritance.built.get(f"{_NAME}.optimizer_states.{at}", {})
                forked.check_groups(what, optimizer, parameters, checkpoint[_GROUPS][at], built)
        ours, theirs = len(self._schedulers()), len(checkpoint["lr_schedulers"])
        if ours != theirs:
            warn(
                f"The LightningModule has {plural(ours, 'scheduler')} here, and had {theirs} in {forked.title}. "
                "A new scheduler begins at its own first step, and with none the rate stays where it was."
            )

    def _check_against_stock(self, forked: Forked, checkpoint: dict[str, Any]) -> None:
        """Only now, since a callback that unfreezes layers adds their groups just before the load."""
        pairs = zip(self._trainer.optimizers, checkpoint["optimizer_states"], strict=False)
        for at, (optimizer, state) in enumerate(pairs):
            forked.check_sizes(self._label(at), optimizer, state)
            forked.warn_of_unused_options(optimizer, state, is_scheduled=bool(checkpoint["lr_schedulers"]))

    def _label(self, at: int) -> str:
        return f"Optimizer {at}" if len(self._trainer.optimizers) > 1 else "The optimizer"

    def _settle(self, key: str, things: list[Any]) -> None:
        item = self._state.saved.get(_NAME)
        saved = dict(enumerate(item.state[key])) if item else {}
        for at, thing in enumerate(things):
            self._state.inheritance.settle(f"{_NAME}.{key}.{at}", thing, thing.state_dict(), saved.get(at))

    def _dump(self) -> dict[str, Any]:
        checkpoint = hparams.made_plain(api.dump_checkpoint(self._trainer), self._secrets)
        parameters = dict(self._module.named_parameters())
        checkpoint[_GROUPS] = [structure.group_names(each, parameters) for each in self._trainer.optimizers]
        checkpoint[_CLASSES] = [type(each).__name__ for each in self._trainer.optimizers]
        leaves = pytree.tree_leaves_with_path(checkpoint.get("callbacks"))
        on_gpu = [pytree.keystr(path) for path, each in leaves if torch.is_tensor(each) and not each.is_cpu]
        if on_gpu:
            checkpoint[_ON_GPU] = on_gpu
        return checkpoint

    def _restore(self, item: Item, reshape: bool) -> None:
        if self._progress.is_started:
            self._reshapes = reshape
            api.restore_again(self._trainer, self._loadable(item), training=self._bridge.is_fitting)
            self._origin = restoring.Origin()  # or the checkpoint's files would stay open

    def _loadable(self, item: Item) -> dict[str, Any]:
        """Callbacks keep what they are given, and change it. The large parts are copied as they are loaded."""
        self._origin = item.origin
        large = {key: item.state[key] for key in ("state_dict", "optimizer_states")}
        large["state_dict"] = item.origin.fill(large["state_dict"], self._module.state_dict())
        rest = {key: each for key, each in item.state.items() if key not in large}
        callbacks = item.origin.fill(rest.pop("callbacks", {}), None)
        if not self._trainer.checkpoint_callbacks:  # a stock Trainer has one unasked, and Lightning would warn of it
            callbacks = {key: each for key, each in callbacks.items() if not str(key).startswith("ModelCheckpoint")}
        on_gpu = rest.pop(_ON_GPU, ())
        for path, each in pytree.tree_leaves_with_path(callbacks):
            if pytree.keystr(path) in on_gpu and torch.is_tensor(each):
                item.origin.note_on_gpu(each)
        device = self._state.device
        copies = Item(item.kind, rest, origin=item.origin).copy(device) | restoring.sharing_tensors(large, large)
        return copies | restoring.own_copy({"callbacks": callbacks}, item.origin, device)

    def _gradients_in_use(self) -> list[tuple[torch.Tensor, bool]]:
        module, optimizers = self._module, self._trainer.optimizers
        clears = module.automatic_optimization and not self._bridge.overrides(module, "optimizer_zero_grad")
        return gradient_uses(optimizers, cleared=optimizers if clears else ())

    def _own_callbacks(self) -> dict[str, Any]:
        """Those with no `state_dict`, and the layers of an averaged model, whose attributes nothing else would save."""
        callbacks = [each for each in self._trainer.callbacks if not self._bridge.overrides(each, "state_dict")]
        return api.averaged_layers(self._trainer) | {
            f"callback {at} {type(each).__name__}": each
            for at, each in enumerate(callbacks)
            if not type(each).__module__.startswith(self._bridge.pl.__name__)
        }

    def _managed(self) -> list[Any]:
        return [*self._trainer.optimizers, *self._schedulers(), *self._trainer.callbacks, self._bridge.datamodule]

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]
