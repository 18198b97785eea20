"""The command line. Each command imports what it needs, so the others start at once."""

import signal
import sys

import click

from runner.cli import daily, launching, stored
from runner.common import hashing
from runner.common.errors import RunnerError

_RUN_USER_CODE = ("train", "sweep", "check", "eval", "predict")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except RunnerError as error:
            click.echo(error, err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


@click.group(
    cls=_Commands,
    commands=[*launching.COMMANDS, *stored.COMMANDS, *daily.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="runner")
def commands() -> None:
    """Train PyTorch and Lightning experiments. The same command continues the same run.

    RUN is a run's or a sweep's directory or URI.

    Exit status: 0 finished, 1 failed, 2 bad usage or config, 129, 130 or 143 stopped.
    """


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in _RUN_USER_CODE:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # a request to save, until there is something to save
        hashing.fix_for_this_command()
    commands(prog_name="runner", obj=launching.OWN_PROCESS)
