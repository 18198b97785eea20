"""Each private API in device/private.py, against the installed torch and torchmetrics."""

import gc
import inspect

import pytest
import torch

from runner.device import cuda, private
from runner.device.cuda_graph import CudaGraph
from runner.training import gradients


def test_pytree_enters_plain_containers():
    tree = {"a": [1, (2,)], "b": 3}
    assert private.pytree.tree_leaves(tree) == [1, 2, 3], "torch.utils._pytree.tree_leaves has changed"
    assert private.pytree.tree_map_only(int, str, tree) == {"a": ["1", ("2",)], "b": "3"}, "tree_map_only has changed"
    paths = {path for path, _ in private.pytree.tree_leaves_with_path(tree)}
    assert len(paths) == 3, "tree_leaves_with_path no longer gives each leaf a path that can be hashed"


def test_a_tensor_counts_the_changes_to_its_memory():
    tensor = torch.zeros(4)
    before = private.version_of(tensor)
    tensor[:2].add_(1)
    assert private.version_of(tensor) > before, "Tensor._version no longer counts a change through a view"
    with torch.inference_mode():
        tensor = torch.zeros(4)
    assert private.version_of(tensor) == 0


def test_a_view_knows_its_base():
    tensor = torch.zeros(4)
    assert private.is_view(tensor[1:]) and not private.is_view(tensor), "Tensor._is_view has changed"
    assert private.base_of(tensor[1:][1:]) is private.base_of(tensor) is tensor, "Tensor._base has changed"


def test_a_sparse_tensor_gives_its_values_before_it_is_coalesced():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert private.sparse_values(sparse).tolist() == [1.0, 2.0], "Tensor._values has changed"


def test_a_weak_set_goes_by_identity_and_frees_its_tensors():
    tensor = torch.zeros(2)
    held = private.weak_identity_set([tensor])
    assert tensor in held and torch.zeros(2) not in held, "WeakIdKeyDictionary no longer goes by identity"
    del tensor
    gc.collect(0)
    assert not len(held), "WeakIdKeyDictionary now keeps its keys alive"


def test_global_hooks_are_taken_away_again():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    calls = []
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    with private.global_hooks_restored():
        handles = [
            torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append("a module's")),
            register_optimizer_step_post_hook(lambda *_: calls.append("an optimizer's")),
        ]
    layer(torch.ones(1))
    optimizer.step()
    for handle in handles:
        handle.remove()
    assert not calls, "torch no longer keeps these global hooks in dicts named _global_*"


def test_torchmetrics_counts_with_torchs_bincount_meanwhile():
    from torchmetrics.utilities import data

    assert hasattr(data, "_bincount"), "torchmetrics.utilities.data._bincount is gone"
    arguments = list(inspect.signature(data._bincount).parameters)
    assert arguments == ["x", "minlength"], "torchmetrics' _bincount takes other arguments"
    original = data._bincount.__code__
    with private.metrics_counting_as_usual():
        assert data._bincount.__code__ is not original
        assert data._bincount(torch.tensor([0, 2, 2]), 4).tolist() == [1, 0, 2, 0]
    assert data._bincount.__code__ is original


@pytest.mark.gpu
def test_a_wait_for_the_gpu_is_known_by_the_text_of_its_warning(recwarn):
    tensor = torch.ones(1, device=cuda.use(0).torch)
    with CudaGraph.listening() as obstacles:
        tensor.item()
    assert obstacles, f"torch's warning of a wait no longer says '{private.WAIT_WARNING}'"
    assert not recwarn.list, f"torch's notice of its debug mode no longer says '{private.DEBUG_MODE_WARNING}'"


@pytest.mark.any_device
def test_the_gradients_norm_has_the_bits_of_torchs_own(device):
    tensors = [torch.randn(size, device=device) for size in (1, 1000, 70_000)]
    assert torch.equal(gradients.total_norm(tensors), torch.nn.utils.get_total_norm(tensors))
