"""Each private API in checkpoint/private/, against the installed torch."""

import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from runner.checkpoint.private import dcp, objects
from runner.common.errors import StorageError
from runner.storage import open_store


def test_a_module_tells_its_parameters_from_its_buffers():
    layer = nn.Linear(1, 1)
    layer.register_buffer("saved", torch.zeros(1))
    layer.register_buffer("loose", torch.zeros(1), persistent=False)
    assert objects.is_parameter(layer, "weight"), "nn.Module._parameters has changed"
    assert objects.is_buffer(layer, "saved") and not objects.is_buffer(layer, "weight"), "_buffers has changed"
    assert list(objects.unsaved_buffers(layer)) == ["loose"], "nn.Module._non_persistent_buffers_set has changed"
    objects.set_buffer(layer, "loose", torch.ones(1))
    assert layer.loose == 1, "nn.Module no longer reads a buffer from _buffers"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("derive", [nn.utils.weight_norm, nn.utils.spectral_norm, prune.identity])
def test_a_weight_that_a_hook_computes_is_a_cache_unless_it_is_pruned(derive):
    layer = nn.Linear(2, 2)
    assert not objects.has_forward_pre_hooks(layer)
    derive(layer, "weight")
    assert objects.has_forward_pre_hooks(layer), f"{derive.__name__} no longer uses _forward_pre_hooks"
    is_cache = objects.is_a_cache("weight", vars(layer))
    assert is_cache == (derive is not prune.identity), f"{derive.__name__} names its tensors otherwise"


def test_a_compiled_module_is_unwrapped():
    layer = nn.Linear(1, 1)
    assert objects.unwrapped(torch.compile(layer, backend="eager")) is layer, "OptimizedModule._orig_mod has changed"


def test_the_versions_of_layers_reach_their_load_hooks():
    layer = nn.BatchNorm1d(1)
    versions = []
    layer.register_load_state_dict_pre_hook(lambda _, state, prefix, metadata, *rest: versions.append(metadata))
    state = OrderedDict(layer.state_dict().items())
    objects.copy_layer_versions(layer.state_dict(), state)
    layer.load_state_dict(state)
    assert versions[0].get("version"), "a state_dict no longer has its layers' versions in _metadata"


def test_a_mapped_tensor_is_as_loaded_until_it_is_changed(tmp_path):
    torch.save(torch.zeros(4), tmp_path / "file.pt")
    tensor = torch.load(tmp_path / "file.pt", mmap=True)
    assert objects.is_as_loaded(tensor), "torch.load now leaves a tensor's _version above 1"
    tensor.add_(1)
    assert not objects.is_as_loaded(tensor), "torch.load now leaves a tensor's _version at 0"


def test_a_scheduler_shows_its_parts_and_its_last_rates():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.5)
    parts = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    sequence = lr_scheduler.SequentialLR(optimizer, parts, [3])
    for outer in (sequence, lr_scheduler.ChainedScheduler(parts)):
        assert objects.inner_schedulers(outer) == parts, f"{type(outer).__name__}._schedulers has changed"
    assert objects.switching_steps(sequence) == [3], "SequentialLR._milestones has changed"
    state = sequence.state_dict()
    assert (state[objects.SWITCHES], len(state[objects.PARTS])) == ([3], 2), "SequentialLR's state has changed"
    assert parts[0].state_dict().get(objects.LAST_RATES) == [0.5], "LRScheduler._last_lr has changed"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_shards_are_written_and_read_through_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store(str(tmp_path / "store"))
    (tmp_path / "store" / dcp.FOLDER).mkdir(parents=True)
    writer = dcp.writer_to(lambda name: (tmp_path / "store" / name).open("wb"))
    checkpoint.save({"a": torch.arange(4.0)}, storage_writer=writer, no_dist=True)
    assert not (tmp_path / dcp.FOLDER).exists(), "FileSystemWriter no longer does all its work through `fs`"
    assert store.get(f"{dcp.FOLDER}/.metadata"), "FileSystemWriter no longer names its index .metadata"
    loaded = {"a": torch.zeros(4)}
    try:
        reader = dcp.Reader(store)
    except StorageError as error:
        pytest.fail(f"torch's index has a new kind of record: {error}")
    checkpoint.load(loaded, storage_reader=reader, no_dist=True)
    assert loaded["a"].tolist() == [0, 1, 2, 3], "FileSystemReader no longer reads through `fs`"


@pytest.mark.parametrize("named", [print, torch.load])
def test_an_index_that_names_anything_else_is_refused(tmp_path, named):
    store = open_store(str(tmp_path))
    store.put(f"{dcp.FOLDER}/.metadata", pickle.dumps(named))
    with pytest.raises(StorageError, match=f"names .*{named.__name__}, so it is not loaded"):
        dcp.Reader(store)


def test_a_layers_tensors_can_be_listed_replaced_and_given_memory_in_place():
    layer = nn.BatchNorm1d(2, device="meta")
    layer.plain = torch.ones(1)
    own = objects.own_tensors(layer)
    assert own.keys() == {"plain", *layer.state_dict()}, "a module keeps its tensors elsewhere"
    objects.swap_contents(own["bias"], torch.ones(2, requires_grad=True))
    assert layer.bias is own["bias"] and isinstance(layer.bias, nn.Parameter) and layer.bias.tolist() == [1, 1]
    for name in own:
        objects.put_tensor(layer, name, other := torch.zeros(2))
        assert getattr(layer, name) is other
