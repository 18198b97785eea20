"""Each private name in introspection/private.py, against the installed torch."""

import pytest
from torch import nn

from runner.introspection import private


def test_a_module_keeps_its_members_in_three_tables():
    module = nn.BatchNorm1d(2)
    module.child = nn.ReLU()
    for table, member in zip(private.MEMBER_TABLES, ("child", "weight", "running_mean"), strict=True):
        assert member in vars(module).get(table, ()), f"nn.Module no longer keeps '{member}' in {table}"
    assert private.MEMBER_TABLES[0] == private.CHILDREN
    assert {"training", *private.MEMBER_TABLES} <= private.MODULE_INTERNALS


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_the_hooks_on_all_modules_are_found(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # which outlasts its hook
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert any(print in table.values() for table in private.HOOKS_ON_ALL_MODULES), "torch keeps them elsewhere"


def test_forward_hooks_are_kept_apart_from_other_hooks():
    def forward(*_):
        pass

    def backward(*_):
        pass

    module = nn.ReLU()
    module.register_forward_pre_hook(forward)
    module.register_forward_hook(forward)
    module.register_full_backward_hook(backward)

    def tables_with(hook):
        return {name for name, table in vars(module).items() if isinstance(table, dict) and hook in table.values()}

    assert tables_with(forward) == private.FORWARD_HOOKS, "nn.Module keeps its forward hooks elsewhere"
    assert tables_with(backward) & private.OTHER_HOOKS, "nn.Module keeps its backward hooks elsewhere"
