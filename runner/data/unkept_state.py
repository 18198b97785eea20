"""Warning of a data set with a length, or a sampler, whose `state_dict` no checkpoint will hold."""

from collections.abc import Callable
from typing import Any

from torch.utils import data as torch_data

from runner.common.log import warn
from runner.data import private
from runner.introspection.accessors import has_state


def check(dataset: object, samplers: list[Any], loader: object, is_kept: Callable[[Any], bool]) -> None:
    sets = _outermost_with_state(dataset)
    samplers = [each for each in samplers if has_state(each)]
    # The state of torchdata's is only a position, which the runner keeps.
    samplers = [each for each in samplers if not private.is_torchdatas(each, "StatefulDistributedSampler")]
    if private.is_torchdatas(loader, "StatefulDataLoader") and is_kept(loader) and (parts := sets + samplers):
        warn(
            "The runner does not iterate the StatefulDataLoader, so keeping it does not save the state of "
            f"{type(parts[0]).__name__}. Give that to run.keep in the loader's place."
        )
    unkept = [each for each in sets if not is_kept(each)]
    if not any(map(is_kept, samplers)):  # a batch sampler's state holds that of the sampler inside it
        unkept += samplers[:1]
    for each in unkept:
        warn(f"{type(each).__name__} has a state_dict, but was not given to run.keep, so a resume will lose its state.")


def _outermost_with_state(dataset: object) -> list[object]:
    if has_state(dataset):
        return [dataset]
    if isinstance(dataset, torch_data.Subset):
        return _outermost_with_state(dataset.dataset)
    if isinstance(dataset, torch_data.ConcatDataset | torch_data.StackDataset):
        inner = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        return [each for part in inner for each in _outermost_with_state(part)]
    return []
