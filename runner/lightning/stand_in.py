"""What Lightning holds in place of a loader that the runner reads."""

from collections.abc import Iterator
from typing import Any

from runner.data import notices
from runner.data.training_data import TrainingData


class StandIn:
    """Has the runner's length, and the loader's attributes for hooks that look at them."""

    def __init__(self, loader: Any, length: int | None, training: TrainingData) -> None:
        self.loader = loader
        self._training = training
        self._length = length
        self._is_set_up = False

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the data has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # Lightning's own batches are replaced by the runner's. From a stream it would take one ahead.
        return iter(self.loader if self._is_set_up else ())

    def end_set_up(self) -> None:
        """From now on, whoever iterates it or sets an attribute is the user."""
        self._is_set_up = True

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict", "load_state_dict", "sampler", "batch_sampler"):
            raise AttributeError(name)  # the runner keeps the position, and calls set_epoch
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook may change `trainer.train_dataloader`. What Lightning sets, in set-up or in private, stays here."""
        own = vars(self)
        if name in own or name.startswith("_") or not own.get("_is_set_up"):
            own[name] = value
        else:
            setattr(self.loader, name, value)
            notices.on_followed_change(f"a loader's {name}", self._training.cursor)
