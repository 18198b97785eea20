"""Each private API in training/private.py, against the installed torch and torchmetrics."""

import copy
import functools

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runner.device.private import copy_all
from runner.training import private


def adam(**options):
    parameter = nn.Parameter(torch.ones(3))
    parameter.grad = torch.ones(3)
    return parameter, torch.optim.Adam([parameter], lr=0.1, **options)


def test_a_modules_buffers_are_found_and_told_apart():
    layer = nn.Module()
    layer.register_buffer("saved", torch.ones(1))
    layer.register_buffer("unsaved", torch.ones(1), persistent=False)
    layer.register_buffer("unset", None)
    found = [private.is_persistent(layer, name) for name in ("saved", "unsaved")]
    assert found == [True, False], "Module._non_persistent_buffers_set has changed"
    table = private.buffer_table(layer)
    layer.double()
    assert table["saved"] is layer.saved and table["unset"] is None, "Module._buffers has changed"


def test_lists_of_tensors_are_copied_and_multiplied_in_place():
    targets = [torch.zeros(2, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)]
    copy_all(targets, [torch.tensor([1, 2]), torch.tensor([3])])
    private.multiply_all(targets, torch.tensor(2, dtype=torch.int32))
    assert [each.tolist() for each in targets] == [[2, 4], [6]], "torch._foreach_copy_ or _foreach_mul_ has changed"


def test_a_fused_optimizer_skips_a_step_when_it_is_told_to():
    parameter, optimizer = adam(fused=True)
    assert not private.is_told_whether_to_skip(optimizer), "a new optimizer has a found_inf"
    private.skip_step_if(optimizer, torch.tensor(True))
    optimizer.step()
    assert parameter.tolist() == [1, 1, 1], "a fused optimizer no longer obeys found_inf"
    assert optimizer.state[parameter]["step"] == 0, "a fused optimizer now counts a step that it skips"
    private.stop_skipping(optimizer)
    optimizer.step()
    assert parameter[0] < 1


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_an_optimizers_own_hooks_are_seen(register):
    _, optimizer = adam()
    assert not any(private.step_hook_tables(optimizer))
    getattr(optimizer, register)(lambda *_: None)
    assert any(private.step_hook_tables(optimizer)), f"Optimizer keeps the hooks of {register} elsewhere"


@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_the_hooks_on_all_optimizers_are_seen(register):
    _, optimizer = adam()
    with register(lambda *_: None):
        assert any(private.step_hook_tables(optimizer)), f"torch keeps the hooks of {register.__name__} elsewhere"
    assert not any(private.step_hook_tables(optimizer))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_torchs_wrappers_of_a_step_are_told_from_others(kind):
    optimizer = kind([nn.Parameter(torch.ones(3))], lr=0.1)
    assert private.has_stock_step(optimizer), "torch now wraps step outside torch.optim"
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.has_stock_step(optimizer), "a scheduler now wraps step outside torch.optim"
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    assert not private.has_stock_step(optimizer)


def test_a_global_hook_hears_of_each_step_with_its_closure():
    calls, (_, optimizer) = [], adam()
    with private.register_optimizer_step_pre_hook(lambda *call: calls.append(call)):
        optimizer.step(closure := lambda: None)
    assert calls == [(optimizer, (optimizer, closure), {})], "the global step hook gets other arguments"


def test_each_way_to_differentiate_goes_through_one_function():
    passes, leaf = [], torch.ones((), requires_grad=True)
    with private.backward_passes_through(lambda outputs, differentiate: passes.append(outputs) or differentiate()):
        (loss := 2 * leaf).backward()
        assert torch.autograd.grad(3 * leaf, leaf) == (3,)
    (4 * leaf).backward()
    assert len(passes) == 2 and passes[0][0] is loss, "torch.autograd no longer calls _engine_run_backward"
    assert leaf.grad == 6


@pytest.mark.slow
def test_a_compiled_part_of_a_backward_pass_is_found():
    leaf = torch.ones(2, requires_grad=True)
    loss = torch.compile(lambda x: x.sin(), backend="aot_eager")(leaf).sum()
    for output in (loss, torch.autograd.graph.get_gradient_edge(loss)):
        assert private.has_compiled_part([output]), "a compiled function's node has another name"
    assert not private.has_compiled_part([leaf.sin().sum(), leaf])


def test_permission_to_capture_is_an_option_of_each_group():
    _, optimizer = adam(fused=True)
    with private.as_capturable([optimizer]):
        assert optimizer.param_groups[0]["capturable"] is True, "Adam's groups no longer have 'capturable'"
    assert optimizer.param_groups[0]["capturable"] is False


def test_a_modules_call_is_replaced_but_not_in_its_copies():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    private.replace_call(layer, lambda module, x: (module, private.original_call(module, x)))
    other = copy.deepcopy(layer)
    assert layer(1) == (layer, 2), "Module._compiled_call_impl or _call_impl has changed"
    assert other(1) == 2, "a deep copy now keeps _compiled_call_impl"


def test_the_compilers_settings_exist():
    with private.compiler_settings(deterministic=True):
        assert torch._inductor.config.deterministic and torch._dynamo.config.recompile_limit == 64


def test_a_metrics_states_and_its_count_of_updates_are_found():
    metric = torchmetrics.image.PeakSignalNoiseRatio(data_range=2.0)
    assert private.is_metric(metric) and not private.is_metric(nn.Module())
    assert private.state_reductions(metric) == {"sum_squared_error": "sum", "total": "sum", "data_range": "mean"}
    assert set(private.state_reductions(torchmetrics.PearsonCorrCoef()).values()) == {None}
    before = dict(vars(metric))
    metric(torch.ones(2), torch.zeros(2))
    metric.compute()
    changed = {key for key, value in vars(metric).items() if value is not before[key]}
    assert changed - set(metric.metric_state) <= private.METRIC_BOOKKEEPING, "a metric notes something new"
    assert private.update_count(metric) == 1 and private.state_default(metric, "total") == 0
    metric.total = metric.total * 10
    private.set_update_count(metric, 5)
    assert metric.update_count == 5 and metric.compute() == pytest.approx(16.0206), "its result is cached elsewhere"


def test_a_collection_can_be_kept_from_grouping_members_that_agree_by_chance():
    both = torchmetrics.MetricCollection({str(at): torchmetrics.Accuracy("binary", threshold=at / 10) for at in (2, 8)})
    with private.groups_left_as_they_are(both):
        for chance in (0.9, 0.5):
            both.update(torch.tensor([chance]), torch.tensor([1]))
    assert both.compute() == {"2": 1, "8": 0.5}
