"""A client of Ray's job server that needs no token and never waits for ever, and the texts of its errors."""

import os
import re
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

_raylet: Any = ray._raylet
SETUP_FAILED = "runtime_env setup failed: "  # starts the job's message, which Ray also adds to its log
NODE_SETUP_FAILED = "Failed to set up runtime environment"
INSTALL_TIMED_OUT = "Failed to install runtime_env within the timeout"
START_TIMED_OUT = "Job supervisor actor failed to start within"
_INSTALLERS_LINES = 15


def client(address: str) -> "JobSubmissionClient":
    """Ray's client will not try without a token, which a cluster may not need. A variable overrules its address."""
    from ray.job_submission import JobSubmissionClient  # with aiohttp, which a driver and its workers can do without

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            # It has no limit of its own, and a tunnel may stall. An upload is answered only once it is stored.
            return super()._do_request(method, endpoint, timeout=30 if method == "GET" else 300, **options)

    tokens = _raylet.AuthenticationTokenLoader.instance()
    token = tokens.get_raw_token(ignore_auth_mode=True) if tokens.has_token(ignore_auth_mode=True) else "none"
    with mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
        return Client(address, headers={"Authorization": f"Bearer {token}"})


def is_unknown_job(error: RuntimeError) -> bool:
    return "status code 404" in str(error)


def setup_node(message: str) -> str:
    named = re.search(r"\[Node ([^]]+)\]", message)
    return f"the node {named[1]}" if named else "a node"


def setup_cause(message: str) -> str:
    """The part of Ray's account of a failed runtime environment that says why."""
    if late := re.search(rf"{INSTALL_TIMED_OUT} of \d+ seconds\.", message):
        return f"  {late[0]}"
    output = re.split(r"Last \d+ lines of stdout:\n", message)
    if len(output) > 1:
        return "\n".join(output[-1].rstrip().splitlines()[-_INSTALLERS_LINES:])
    after_the_traceback = re.split(r'  File ".*\n(?:    .*\n)*', message)[-1]
    return f"  {after_the_traceback.removeprefix(SETUP_FAILED).strip()}"


def without_log(message: str) -> str:
    """Ray ends a failed job's message with the last lines of its log."""
    return message.partition(", last available logs")[0]
