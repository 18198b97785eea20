"""The commands that write, check and start experiments."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import click

from runner.cli import completion
from runner.common.errors import ConfigError

OWN_PROCESS = object()  # as click's `obj`: the process is the command, rather than a program that calls it
_config = click.argument("config", shell_complete=completion.files)
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
_file = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--lightning", is_flag=True, help="Start from a LightningModule instead of a loop.")
def new(folder: Path, lightning: bool) -> None:
    """Write a starter experiment that needs no download."""
    starter = Path(__file__).parents[1] / "starters" / ("lightning" if lightning else "raw")
    files = sorted(file for file in starter.iterdir() if file.is_file())
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise ConfigError(f"{folder} already has {' and '.join(taken)}. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from None
    click.echo(f"Wrote {' and '.join(file.name for file in files)}. Next: runner train {folder / 'config.yaml'}")


@click.command()
@_config
@_overrides
@click.option("--fresh", is_flag=True, help="Start over. The earlier run is renamed, not deleted.")
@click.option("--debug", is_flag=True, help="One process, short epochs, anomaly detection, norms; nothing is saved.")
@click.option("--profile", is_flag=True, help="Record a few steps with torch.profiler, in the run's profile folder.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def train(config: str, overrides: tuple[str, ...], fresh: bool, debug: bool, profile: bool, quiet: bool) -> None:
    """Start a run, or continue it."""
    from runner.common import processes
    from runner.driver import supervisor
    from runner.driver.train import train_under

    supervised = click.get_current_context().obj is OWN_PROCESS and processes.is_plain_command() and not debug
    with supervisor.start() if supervised else contextlib.nullcontext() as parent:
        run = train_under(parent, config, overrides, fresh=fresh, debug=debug, profile=profile, quiet=quiet)
    if run.state == "stopped":
        sys.exit(128 + signal.SIGTERM)


@click.command()
@click.argument("file", metavar="SWEEP", shell_complete=completion.files)
@_overrides
@click.option("--retry-failed", is_flag=True, help="Run the failed trials again, from their checkpoints.")
@click.option("--fresh", is_flag=True, help="Start over. The earlier sweep is renamed, not deleted.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def sweep(file: str, overrides: tuple[str, ...], retry_failed: bool, fresh: bool, quiet: bool) -> None:
    """Start a sweep, or continue it. A higher trials=N extends it.

    An override names a key of the sweep's file, or else one of its config.
    """
    from runner.sweeps.driver import sweep

    if sweep(file, overrides, retry_failed=retry_failed, fresh=fresh, quiet=quiet).state == "stopped":
        sys.exit(128 + signal.SIGTERM)


@click.command()
@click.argument("command", type=click.Choice(["train", "sweep"]))
@click.argument("file", metavar="CONFIG|SWEEP", shell_complete=completion.files)
@_overrides
@click.option(
    "--address", metavar="URL", help="Ray's dashboard. The default is RAY_API_SERVER_ADDRESS, or port 8265 here."
)
@click.option("--stop-grace", metavar="TIME", help="How long a stopped job has to save. The default is 5min.")
@click.option("--requirements", multiple=True, metavar="FILE", help="Packages for the job, in pip's format.")
@click.option("--runtime-env", metavar="FILE", help="One of Ray's runtime environments, in YAML or JSON.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for the job, by default as it is here.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave files out of the upload, as .gitignore does.")
@click.option("--include", multiple=True, metavar="PATH", help="Upload a file or folder that would be left out.")
@click.option("--check/--no-check", default=True, help="Whether to check the config and the upload here first.")
@click.option("--wait/--no-wait", default=True, help="Whether to follow the log, and exit with the job's status.")
@click.option("--fresh", is_flag=True, help="As for the command itself.")
@click.option("--retry-failed", is_flag=True, help="As for sweep.")
def submit(overrides: tuple[str, ...], fresh: bool, retry_failed: bool, **options: Any) -> None:
    """Upload this folder, and run train or sweep on a cluster as a Ray job."""
    from runner.driver.submit import Submission, submit

    if retry_failed and options["command"] != "sweep":
        raise ConfigError("--retry-failed is for a sweep. A failed run goes on with the same command.")
    arguments = list(overrides)
    if fresh:
        arguments.append("--fresh")
    if retry_failed:
        arguments.append("--retry-failed")
    sys.exit(submit(Submission(arguments=arguments, **options)))


@click.command()
@click.argument("config", metavar="CONFIG|SWEEP", shell_complete=completion.files)
@_overrides
@click.option("--build", is_flag=True, help="Also run main up to its first batch, and count parameters.")
@click.option(
    "--resume", is_flag=True, help="Also kill a short run, resume it, and compare it with an undisturbed one."
)
def check(config: str, overrides: tuple[str, ...], build: bool, resume: bool) -> None:
    """Check a config or a sweep's file, and print it, resolved.

    For a sweep, --build and --resume try one point of its space.
    """
    from runner.config import yaml_file
    from runner.config.load import load
    from runner.driver import check, preflight
    from runner.search.load import is_sweep
    from runner.tracking.terminal.tables import table

    if is_sweep(config):
        from runner.sweeps.check import describe, planned

        plan = planned(config, overrides)
        loaded, text = plan.example, describe(plan)
    else:
        loaded = load(config, overrides)
        text = yaml_file.dump(loaded.to_record()[0])
    preflight.check(loaded, typed=True, resuming=False)
    if not resume:
        if loaded.taken:
            click.echo(f"# {loaded.taken}")
        click.echo(text, nl=False)
    if build:
        facts = check.build(loaded)
        rows = [
            (name, f"{each['parameters']:,}", f"{each['parameters'] - each['frozen']:,}")
            for name, each in facts["modules"].items()
        ]
        click.echo("\n" + table(("module", "parameters", "trainable"), rows))
        if facts["epoch_steps"]:
            click.echo(f"An epoch has {facts['epoch_steps']} steps.")
    if resume:
        check.resume(loaded)


@click.command()
@click.option("--address", metavar="URL", help="Ray's dashboard, to check its cluster and not this machine.")
@click.option("--storage", metavar="URI", help="The folder or URI that runs will go to. The default here is runs.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="With --address, a variable for the job.")
def doctor(address: str | None, storage: str | None, env: tuple[str, ...]) -> None:
    """Check versions, GPUs, shared memory, the storage, and a real step on several workers."""
    from runner.doctor import command

    if env and not address:
        raise ConfigError("--env is for a job on a cluster. Give --address, or set the variable in your shell.")
    sys.exit(command.on_cluster(address, storage, env) if address else command.here(storage))


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="Any but loopback needs TLS, or --insecure.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535))
@click.option("--prefix", default="", help="A path before every route, such as /tao.")
@click.option("--tls-cert", type=_file)
@click.option("--tls-key", type=_file)
@click.option("--insecure", is_flag=True, help="Serve beyond loopback without TLS.")
@click.option("--storage", default="runs", help="The folder of runs to show. The service's own files go in it too.")
@click.option("--experiments", default="experiments", type=click.Path(path_type=Path), help="Holds NAME/config.yaml.")
@click.option(
    "--users", type=_file, help="Lines of a name and a key. Without it, the key is RUNNER_API_KEY or is made."
)
@click.option("--address", metavar="URL", help="Ray's dashboard, to run jobs on its cluster and not here.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for jobs on the cluster.")
@click.option(
    "--workers", type=click.IntRange(1), help="The most at once. The default is this machine's GPUs or cores."
)
@click.option("--max-upload", default=4096, type=click.IntRange(1), metavar="MiB", help="Unpacked, four times that.")
@click.option("--token-lifetime", default="24h")
def serve(**options: Any) -> None:
    """Serve a REST API that TAO's clients can use, and a live page. Jobs go on when it ends."""
    try:
        from runner.service.server import Options, serve
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The service needs {error.name}. Install runner with its extra: pip install '.[serve]'"
        ) from None
    serve(Options(**options))


COMMANDS = (new, train, sweep, submit, check, doctor, serve)
