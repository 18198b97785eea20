"""Where a worker computes. Only this package calls torch.cuda, and this file can be imported without torch."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.device.base import Device


def gpu_in_use() -> "Device | None":
    """The GPU that this process has begun to use, if any."""
    if "torch" not in sys.modules:
        return None
    from runner.device import cuda

    return cuda.in_use()
