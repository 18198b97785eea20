"""The commands of a researcher's day between two runs: predict, compare, logs and rm."""

import contextlib
import signal
import sys

import click

from runner.cli import completion
from runner.cli.launching import OWN_PROCESS
from runner.common.errors import ConfigError

_runs = click.argument("runs", metavar="RUN...", nargs=-1, required=True, shell_complete=completion.runs)


@click.command()
@click.argument("run", metavar="RUN[@best|@last|@STEP]", shell_complete=completion.checkpoints)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("-o", "--output", required=True, metavar="FOLDER", type=click.Path(), help="A new folder or URI.")
def predict(run: str, overrides: tuple[str, ...], output: str) -> None:
    """Write a checkpoint's predictions as Parquet, in the data's order. The same command continues them.

    They come from run.predict, or from Lightning's predict_step. workers.count=N divides the work.
    """
    from runner.common import processes
    from runner.driver import supervisor
    from runner.driver.predict import Prediction

    supervised = click.get_current_context().obj is OWN_PROCESS and processes.is_plain_command()
    with supervisor.start() if supervised else contextlib.nullcontext() as parent:
        is_finished = Prediction(run, overrides, output, parent).predict()
    if not is_finished:
        sys.exit(128 + signal.SIGTERM)


@click.command()
@_runs
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def compare(runs: tuple[str, ...], as_json: bool) -> None:
    """Show the settings that differ, and the scores, side by side. A sweep stands for its best trial."""
    from runner.records.sweep import open_any
    from runner.tracking.terminal import comparison, tables

    if len(runs) < 2:
        raise ConfigError("Give two runs or more. For one, there is `runner show`.")
    compared = comparison.compare(list(map(open_any, runs)))
    click.echo(tables.to_json(compared, 2) if as_json else comparison.describe(compared))


@click.command()
@click.argument("run", shell_complete=completion.runs)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Only this worker's output.")
def logs(run: str, follow: bool, rank: int | None) -> None:
    """Print every attempt's output in order: a run's, a sweep's trials', or that of a folder of predictions."""
    from runner.tracking.terminal import replay

    is_empty = True
    for line in replay.lines(run, rank, follow=follow):
        is_empty = False
        click.echo(line)
    if is_empty:
        click.echo("No worker has started yet.", err=True)


@click.command()
@_runs
@click.option("--checkpoints", is_flag=True, help="Remove only the checkpoints. History, logs and config stay.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def rm(runs: tuple[str, ...], checkpoints: bool, yes: bool) -> None:
    """Remove runs or sweeps, after asking. It refuses a live one, and never follows a link."""
    from runner.driver import remove

    removals = remove.plan(runs, only_checkpoints=checkpoints)
    what = "the checkpoints of " if checkpoints else ""
    if not yes:
        click.echo("\n".join(each.describe() for each in removals))
        if not _agrees(f"Remove {what}{'it' if len(removals) == 1 else f'these {len(removals)}'} for good?"):
            click.echo("Nothing was removed. In a script, add --yes.", err=True)
            sys.exit(1)
    for each in removals:
        each.carry_out()
        click.echo(f"Removed {what}{each.store.label}.")


def _agrees(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:  # Ctrl-C, or nobody to answer
        click.echo()
        return False


COMMANDS = (predict, compare, logs, rm)
