"""Ray's job API, with errors that say what to do."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus

from runner.cluster.jobs import installing
from runner.cluster.private import jobs
from runner.common.errors import ConfigError, RunFailed
from runner.common.log import say, warn

_DEFAULT = "http://127.0.0.1:8265"
_POLL_SECONDS = 1.0
_REMINDER_SECONDS = 20.0
_OUTAGE_SECONDS = 60.0
_STATUS = {JobStatus.SUCCEEDED: 0, JobStatus.STOPPED: 143}
_OWN_STATUSES = (1, 2, 129, 130, 143)  # with which a command ends, once its log has said why


class JobServer:
    """A cluster's job server: the one at `address`, the one that Ray's variables name, or the one on this machine."""

    def __init__(self, address: str | None) -> None:
        address = address or _address_from_environment()
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        if not self.address.startswith(("http://", "https://")):
            raise ConfigError(
                f"{address} is not a job server. Give the address of Ray's dashboard, such as {_DEFAULT}."
            )
        for name in ("ray.dashboard", "ray.dashboard.modules.dashboard_sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with self._explained():
            self.client = jobs.client(self.address)

    def submit(
        self, command: str, archive: Path | None, variables: dict[str, str], name: str, more: Mapping[str, object] = {}
    ) -> str:
        """`more` are further fields of the job's runtime environment."""
        with self._explained():
            runtime: dict[str, object] = {**more, "env_vars": variables}
            if archive:
                runtime["working_dir"] = str(archive)
            return self.client.submit_job(entrypoint=command, runtime_env=runtime, submission_id=name)

    def stop(self, job: str) -> None:
        with self._explained():
            self.client.stop_job(job)

    def unfinished(self) -> list[str]:
        with self._explained():
            listed = self.client.list_jobs()
        return [job.submission_id for job in listed if job.submission_id and not job.status.is_terminal()]

    def look(self, job: str) -> tuple[bool, str]:
        """Whether the job has ended, and what the cluster says of it."""
        with self._explained():
            try:
                info = self.client.get_job_info(job)
            except RuntimeError as error:
                if jobs.is_unknown_job(error):
                    return True, "The cluster does not know its Ray job."
                raise
        return info.status.is_terminal(), f"Its Ray job is {info.status.lower()}. {info.message}"

    def follow(self, job: str) -> int:
        """Print the job's log until it ends. Returns its exit status."""
        shown = 0
        heard = reminded = began = time.monotonic()
        while True:
            try:
                info = self.client.get_job_info(job)
                log = self.client.get_job_logs(job)
            except (requests.RequestException, RuntimeError) as error:
                if time.monotonic() - heard > _OUTAGE_SECONDS:
                    raise RunFailed(
                        f"Lost touch with {self.address}. The job {job} may still be running: {error}"
                    ) from None
                warn(f"{self.address} does not answer. Trying again for {_OUTAGE_SECONDS:.0f} s.")
            else:
                if info.status == JobStatus.PENDING or (info.message or "").startswith(jobs.SETUP_FAILED):
                    log = log.partition(jobs.SETUP_FAILED)[0]  # the rest is a traceback, which is put shortly below
                print(log[shown:], end="", flush=True)
                shown = max(shown, len(log))
                heard = time.monotonic()
                if info.status.is_terminal():
                    if info.status == JobStatus.FAILED:
                        _explain_failure(info)
                    code = info.driver_exit_code
                    return _STATUS.get(info.status, code if code in _OWN_STATUSES else 1)
                if info.status == JobStatus.PENDING and heard - reminded > _REMINDER_SECONDS:
                    reminded = heard
                    usual = f"Waiting for the job to start: {info.message}"
                    say(installing.progress(heard - began) if _installs(info) else usual)
            time.sleep(min(_POLL_SECONDS + shown / 2**18, 30))  # each look fetches the whole log

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ConfigError(
                f"{self.address} needs its cluster's token, and has refused this machine's, if there is one. "
                "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, or put it in ~/.ray/auth_token."
            ) from None
        except (ConnectionError, requests.ConnectionError):
            raise ConfigError(
                f"No job server answers at {self.address}. Give --address, or open a tunnel: ray dashboard cluster.yaml"
            ) from None
        except (RuntimeError, requests.RequestException, KeyError) as error:
            raise RunFailed(f"The job server at {self.address} has refused the request: {error}") from None


def _installs(info: JobDetails) -> bool:
    return any((info.runtime_env or {}).get(name) for name in ("pip", "uv", "conda"))


def _explain_failure(info: JobDetails) -> None:
    message = info.message or ""
    if message.startswith(jobs.SETUP_FAILED) or (_installs(info) and message.startswith(jobs.START_TIMED_OUT)):
        raise RunFailed(installing.failure(message))
    if info.driver_exit_code not in _OWN_STATUSES:
        warn(f"The job failed: {jobs.without_log(message)}")


def _address_from_environment() -> str:
    if address := os.environ.get("RAY_API_SERVER_ADDRESS"):
        return address
    address = os.environ.get("RAY_ADDRESS", "")
    host = urlsplit(address).hostname if address.startswith("ray://") else None
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        warn(
            f"RAY_ADDRESS is {address}, which is for Ray Client and takes no jobs, so this one goes to {_DEFAULT}. "
            f"If that is no tunnel to the same cluster, give --address http://{host}:8265"
        )
    return address if address.startswith("http") else _DEFAULT
