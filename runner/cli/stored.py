"""The commands that read or act on a stored run or sweep."""

import contextlib
import sys

import click

from runner.cli import completion
from runner.common.errors import ConfigError

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command("eval")
@click.argument("run", metavar="RUN[@best|@last|@STEP]", shell_complete=completion.checkpoints)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@_json
def evaluate(run: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Score a checkpoint on the run's validations and tests. The default is its best."""
    from runner.driver import actions
    from runner.tracking.terminal.tables import table, to_json

    with contextlib.redirect_stdout(sys.stderr):
        values = actions.evaluate(run, overrides)
    click.echo(to_json(values) if as_json else table((), [(key, f"{value:.10g}") for key, value in values.items()]))


@click.command()
@click.argument("run", metavar="RUN[@best|@last|@STEP]", shell_complete=completion.checkpoints)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(),
    help="A .safetensors, .pt or (Lightning) .ckpt file, or a folder for from_pretrained. It may be a URI.",
)
@click.option("--only", metavar="NAME", help="One kept module, with no prefix on its keys.")
@click.option("--merge", is_flag=True, help="For a peft model's folder: merge the adapters into the weights.")
@click.option("--adapter", is_flag=True, help="For a peft model's folder: write only the adapters.")
def export(run: str, output: str, only: str | None, merge: bool, adapter: bool) -> None:
    """Write a checkpoint's weights to a file, or a Hugging Face model to a folder. The default is the run's best."""
    from runner.driver import actions

    step = actions.export(run, output, only, merge=merge, adapter=adapter)
    click.echo(f"Wrote the weights of step {step} to {output}.")


@click.command()
@click.argument("storage", default="runs", type=click.Path())
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(["pending", "running", "finished", "stopped", "pruned", "failed"]),
)
@click.option(
    "--where", "conditions", multiple=True, metavar="KEY>VALUE", help="Such as 'val/acc>0.9' or params.lr=0.1."
)
@click.option("--sort", "order", default="created", metavar="[-]KEY", help="With a minus, the highest comes first.")
@_json
def ls(storage: str, states: tuple[str, ...], conditions: tuple[str, ...], order: str, as_json: bool) -> None:
    """List the runs and sweeps in a folder or URI, or a sweep's trials. The default is runs.

    A KEY is name, state, step, progress, created, best, a logged value, or a key of the config.
    """
    from runner.storage import open_store
    from runner.tracking.terminal import comparison, listing, tables

    store = open_store(storage)
    found = listing.find(store)
    chosen, keys = listing.select(found, states, conditions, order)
    if as_json:
        click.echo(tables.to_json(chosen, 2))
    elif chosen:
        differing, more = comparison.telling_keys(chosen)
        click.echo(tables.runs(chosen, list(dict.fromkeys([*keys, *differing]))))
        if more:
            click.echo(f"They differ in {more} more, which `runner compare` shows.", err=True)
    elif found:
        click.echo(f"None of the {len(found)} runs matches.")
    else:
        click.echo(f"There are no runs in {store.label}.")


@click.command()
@click.argument("run", shell_complete=completion.runs)
@_json
@click.option("--stacks", is_flag=True, help="Add each rank's stacks: live ones, or those of the last hang.")
@click.option("--metric", "metrics", multiple=True, metavar="KEY", help="A further column for a sweep's leaderboard.")
def show(run: str, as_json: bool, stacks: bool, metrics: tuple[str, ...]) -> None:
    """Show a run's state, best score and what each rank is doing, or a sweep's leaderboard."""
    from runner.driver import actions
    from runner.records.sweep import SweepDir, open_any
    from runner.tracking.terminal import leaderboard, tables

    opened = open_any(run)
    if isinstance(opened, SweepDir):
        if stacks:
            raise ConfigError(f"Stacks belong to a trial: runner show --stacks {opened.store.label}/TRIAL")
        summary = opened.summary(metrics)
        click.echo(tables.to_json(summary, 2) if as_json else leaderboard.describe(summary))
        return
    if metrics:
        raise ConfigError(f"--metric is for a sweep. For a run's values: runner metrics {opened.store.quoted}")
    texts = actions.stacks(opened) if stacks else {}
    if as_json:
        click.echo(tables.to_json(opened.summary() | ({"stacks": texts} if stacks else {}), 2))
        return
    click.echo(tables.run(opened))
    for rank, text in texts.items():
        click.echo(f"\nRank {rank}\n{text}")
    if stacks and not texts:
        click.echo("\nThere are no stacks: no worker is running, and none has hung.")


@click.command()
@click.argument("run", shell_complete=completion.runs)
@_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
def metrics(run: str, as_json: bool, as_csv: bool) -> None:
    """Print a run's history, each step once."""
    from runner.records.sweep import open_any
    from runner.tracking.terminal import tables

    if as_json and as_csv:
        raise ConfigError("Choose one of --json and --csv.")
    rows = open_any(run).metrics()
    if as_csv:
        click.echo(tables.as_csv(rows), nl=False)
    elif rows:
        click.echo("\n".join(map(tables.to_json, rows)) if as_json else tables.history(rows))


@click.command()
@click.argument("run", shell_complete=completion.runs)
@click.option("--force", is_flag=True, help="End a rank that makes no progress for 20 s, without a save.")
def stop(run: str, force: bool) -> None:
    """Make a live run or sweep save and stop."""
    from runner.driver import actions
    from runner.records.sweep import open_any

    actions.stop(open_any(run), force=force)


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, shell_complete=completion.runs)
@click.option("-o", "--output", default="report.html", show_default=True, type=click.Path(dir_okay=False))
def report(runs: tuple[str, ...], output: str) -> None:
    """Write runs, or one sweep, as a page that works offline."""
    from runner.records.sweep import open_any
    from runner.storage import open_store
    from runner.tracking.report.page import page

    target = open_store(output)
    target.parent.put(target.name, page(list(map(open_any, runs))).encode())
    click.echo(f"Wrote {target.label}.")


@click.command()
@click.argument("run", shell_complete=completion.runs)
def sync(run: str) -> None:
    """Send W&B whatever it lacks of a run, or of a sweep's trials."""
    from runner.driver.trackers import sync
    from runner.records.sweep import open_any

    sync(open_any(run))


COMMANDS = (evaluate, export, ls, show, metrics, stop, report, sync)
