"""The answers that say no."""

from runner.common.errors import RunnerError


class Refused(RunnerError):
    """A request that the service turns down, with the HTTP status to answer it with."""

    def __init__(self, message: str, status: int = 400, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


def missing(what: str) -> Refused:
    return Refused(f"There is no such {what}.", 404)
