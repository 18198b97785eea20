"""`run.fit` with a stock Trainer, which is only handed the run's batches and seeds."""

import copy
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import IterableDataset

from oracle import draws
from oracle.trial import BATCH, period


def fit(run, module, data, arguments):
    trial, loaders = run.trial, arguments.pop("val_dataloaders", None)
    arguments.pop("test_dataloaders", None)
    parts = BATCH // trial.workers // trial.micro_batch if trial.micro_batch else 1
    cues = Cues(run)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [cues, *arguments.pop("callbacks", [])]
        ours = {
            "default_root_dir": folder,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "enable_checkpointing": any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks),
            "gradient_clip_val": trial.clip,
            "precision": "bf16-mixed" if trial.precision == "bf16" else "32-true",
            "accumulate_grad_batches": parts,
            "log_every_n_steps": 1,
        }
        settings = ours | _periods(trial, parts) | _devices(run) | arguments
        trainer = pl.Trainer(callbacks=callbacks, logger=Table(run, cues), **settings)
        # At its end it would set every signal's handler again, and remove the one that shows a stuck trial's stacks.
        trainer._signal_connector.register_signal_handlers = lambda: None
        if isinstance(data, torch.utils.data.DataLoader):
            trainer.fit(module, Training(run, cues, data), _scoring(run, loaders))
        else:
            _hand_batches(run, cues, module if data is None else data)
            trainer.fit(module, datamodule=data)
    run.end_period()
    run.weights = {key: each for key, each in copy.deepcopy(module.state_dict()).items() if torch.is_tensor(each)}


def _periods(trial, parts):
    amount, unit = period(trial.length)
    length = {"max_epochs": amount} if unit == "ep" else {"max_steps": amount, "max_epochs": -1}
    amount, unit = period(trial.validate_every)
    if unit == "ep":
        return length | {"check_val_every_n_epoch": amount}
    return length | {"check_val_every_n_epoch": None, "val_check_interval": amount * parts}


def _devices(run):
    if run.world_size == 1:
        return {"accelerator": run.device.type, "devices": 1}
    # As the manual says, ranks take rank 0's buffers before a validation, and each scores the whole set.
    strategy = pl.strategies.DDPStrategy(
        cluster_environment=LightningEnvironment(), find_unused_parameters=True, broadcast_buffers=False
    )
    devices = {"accelerator": run.device.type, "devices": run.world_size}
    return devices | {"strategy": strategy, "use_distributed_sampler": False}


def _hand_batches(run, cues, owner):
    training, validation = owner.train_dataloader, owner.val_dataloader

    def train_dataloader():
        run.seed(
            "training loader", owner.trainer.current_epoch if owner.trainer.reload_dataloaders_every_n_epochs else 0
        )
        return Training(run, cues, training())

    owner.train_dataloader = train_dataloader
    owner.val_dataloader = lambda: _scoring(run, validation())


def _scoring(run, loaders):
    return [Scoring(run, each) for each in loaders] if isinstance(loaders, list) else Scoring(run, loaders)


class Training:
    def __init__(self, run, cues, loader):
        self.run, self.cues, self.loader = run, cues, loader
        self.lap = run.lap(loader, run.epoch)

    def __len__(self):
        return len(self.lap) * self.cues.parts

    def __iter__(self):
        run = self.run
        if self.lap.number != run.epoch:
            self.lap = run.lap(self.loader, run.epoch)
        for batch, size, _ in self.lap:
            run.seed("step", run.step, run.rank)
            run.step += 1
            self.cues.samples = size
            for part, _ in draws.micro_batches(batch, size, run.trial.micro_batch):
                yield part


class Scoring:
    def __init__(self, run, loader):
        self.loader, self.seed = loader, draws.derive(run.trial.seed, "evaluation")
        self.length = len(list(loader)) if isinstance(loader.dataset, IterableDataset) else len(loader)

    def __len__(self):
        return self.length

    def __iter__(self):
        for batch, _ in draws.scoring_batches(self.loader, self.seed):
            yield batch


class Cues(pl.Callback):
    """Sets the seeds between steps, and tells the logger what kind of value it is given."""

    def __init__(self, run):
        self.run, self.samples, self.in_step = run, 0, False
        self.parts = BATCH // run.world_size // run.trial.micro_batch if run.trial.micro_batch else 1

    def on_train_epoch_start(self, trainer, module):
        self.run.seed("epoch", self.run.epoch)
        self.in_step = False

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.in_step = True

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.run.step % period(self.run.trial.log_every)[0] == 0:
            self.run.end_period()

    def on_validation_start(self, trainer, module):
        self.in_step = False
        self.run.take_first_ranks_buffers(module)

    def on_train_epoch_end(self, trainer, module):
        self.run.seed("after the epoch", self.run.epoch)
        self.run.epoch += 1
        self.in_step = False


class Table(pl.loggers.Logger):
    name, version = "table", 0

    def __init__(self, run, cues):
        super().__init__()
        self.run, self.cues = run, cues

    def log_metrics(self, metrics, step=None):
        how = "last" if self.cues.in_step else "each"
        for key, value in metrics.items():
            if key != "epoch":  # the Trainer's own addition
                self.run.logged.append((self.run.step, key, float(value), self.cues.samples, how))

    def log_hyperparams(self, *args, **kwargs):
        pass
