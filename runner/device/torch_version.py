"""Warning of a torch that is newer than any tested, without importing it."""

import contextlib
import importlib.metadata

from packaging.version import InvalidVersion, Version

from runner.common.log import warn

NEWEST_TESTED = (2, 14)  # raise it once `scripts/test --all` passes with that torch


def warn_if_untested() -> None:
    """For the start of a command. Ranks, attempts and trials would each repeat it."""
    # A torch that was built in place may have no record, or any text for a version.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, InvalidVersion):
        version = importlib.metadata.version("torch")
        if Version(version).release[:2] > NEWEST_TESTED:
            major, minor = NEWEST_TESTED
            warn(
                f"torch {version} is newer than the runner's tests cover, which is up to {major}.{minor}.x. The runner "
                "uses some of torch's internals, so if it fails, or a resume is not exact, go back with: "
                f"pip install 'torch<{major}.{minor + 1}'"
            )
