"""The commands of a researcher's day between two runs: predict, compare, logs and rm."""

import contextlib
import signal
import sys

import click

from runner.cli.launching import OWN_PROCESS


@click.command()
@click.argument("run", metavar="RUN[@best|@last|@STEP]")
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


COMMANDS = (predict,)
