"""The environment variables by which Ray, Ray Train and Tune are set up. Some are read as Ray is imported."""

import secrets

_TOKEN = secrets.token_hex(32)  # one for the process, because Ray reads it only once
EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": _TOKEN,  # or Ray would write one to the user's home
}
NO_UV_ENVIRONMENT = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# A sweep's controller limits and restarts trials, and the driver keeps its signals and its terminal.
FOR_A_SWEEP = {
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",
    "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}


def for_a_driver(silence_seconds: float, start_seconds: int) -> dict[str, str]:
    """The limits are on a worker that does not answer Ray, and on one try at placing the workers."""
    return {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(silence_seconds),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drained nodes itself
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(start_seconds),
        "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }
