"""How a torch module keeps its parts among its attributes, which is private to torch and torchmetrics."""

from torch import nn
from torch.nn.modules import module

MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the attributes that every module has
CHILDREN = "_modules"
MEMBER_TABLES = (CHILDREN, "_parameters", "_buffers")  # whose items a module gives out as attributes
FORWARD_HOOKS = frozenset({"_forward_hooks", "_forward_pre_hooks"})
OTHER_HOOKS = frozenset(name for name in MODULE_INTERNALS if "hook" in name) - FORWARD_HOOKS
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
HOOKS_ON_ALL_MODULES = (
    module._global_forward_pre_hooks,
    module._global_forward_hooks,
    module._global_backward_pre_hooks,
    module._global_backward_hooks,
)
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# While these are false, a torchmetrics object starts no collective.
METRIC_SYNC_FLAGS = ("sync_on_compute", "_to_sync", "dist_sync_on_step")
