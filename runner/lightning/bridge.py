"""The user's Trainer, module and data, and the calls that run them."""

from types import ModuleType
from typing import Any, Literal

from runner.common.errors import ConfigError
from runner.lightning.private import api
from runner.lightning.private.quiet import quiet

Split = Literal["val", "test", "predict"]


class Bridge:
    """`pl` is the module's own Lightning package. There are two, so their objects have no one type here."""

    def __init__(self, pl: ModuleType, trainer: Any, module: Any, data: Any, held_out: dict[Split, Any]) -> None:
        """`held_out` has the validation, test and prediction loaders that `run.fit` was given, or None for each."""
        self.pl = pl
        self.trainer = trainer
        self.module = module
        self.datamodule = data if isinstance(data, pl.LightningDataModule) else None
        if self.datamodule is None and hasattr(data, "train_dataloader"):
            raise ConfigError(
                f"{type(data).__name__} must be a LightningDataModule from {pl.__name__}, as the module is."
            )
        self.is_fitting = False
        self._training_loader = None if self.datamodule else data
        self._held_out = held_out

    def fit(self, *, resumes: bool) -> None:
        # The strategy's load_checkpoint supplies the contents.
        path = "the run's checkpoint" if resumes else None
        self.is_fitting = True
        try:
            with quiet(self.pl):
                self.trainer.fit(
                    self.module, self._training_loader, self._held_out["val"], self.datamodule, ckpt_path=path
                )
        finally:
            self.is_fitting = False

    def evaluate(self, split: Split) -> None:
        if self.is_fitting:
            api.validate_during_fit(self.trainer)
            return
        api.take_the_average(self.trainer)
        evaluate = self.trainer.validate if split == "val" else self.trainer.test
        with quiet(self.pl):
            evaluate(self.module, self._held_out[split], datamodule=self.datamodule, verbose=False)

    def predict(self) -> None:
        api.take_the_average(self.trainer)
        loaders = self._held_out["predict"]
        with quiet(self.pl):
            self.trainer.predict(self.module, loaders, datamodule=self.datamodule, return_predictions=False)

    def has_data(self, split: Split) -> bool:
        owners = (self.datamodule or self.module, self.module)
        is_hooked = any(self.overrides(owner, f"{split}_dataloader") for owner in owners)
        return is_hooked or self._held_out[split] is not None

    def overrides(self, owner: object, hook: str) -> bool:
        return api.is_overridden(self.pl, owner, hook)
