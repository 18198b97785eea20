"""What a run has to remember of a config that was written for Hydra or LightningCLI."""

from dataclasses import dataclass
from typing import Any

from runner.config import equivalents, trainer_args


@dataclass(frozen=True)
class Foreign:
    """It is stored with the run, since resolved values no longer tell where they came from."""

    hydra: bool = False  # Hydra composed `params`
    lightning: bool = False  # `params.trainer` has become settings, and the keys beside it mean what they do there

    def taken(self, params: dict[Any, Any]) -> dict[str, Any]:
        """The arguments in `params.trainer` that have become settings."""
        block = params.get("trainer")
        if not self.lightning or not isinstance(block, dict):
            return {}
        return {name: value for name, value in block.items() if trainer_args.refusal(name)}

    def accumulation(self, params: dict[Any, Any]) -> int:
        return int(equivalents.as_meant(self.taken(params).get(trainer_args.ACCUMULATION)) or 1)

    def limits_epochs(self, params: dict[Any, Any]) -> bool:
        """Whether `train.epoch_steps` stands for a limit, which an epoch need not reach."""
        return type(equivalents.as_meant(self.taken(params).get("limit_train_batches"))) is int

    def outside_identity(self, params: dict[Any, Any]) -> list[str]:
        """Their settings count in their place, so that a higher `max_epochs` continues the run."""
        names = list(self.taken(params))
        if self.accumulation(params) > 1:  # which no setting holds
            names.remove(trainer_args.ACCUMULATION)
        return [f"params.trainer.{name}" for name in names]
