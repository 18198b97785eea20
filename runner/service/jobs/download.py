"""A job's files as a .tar.gz, laid out as TAO's notebooks expect."""

import io
import json
import tarfile
import time
from pathlib import Path
from typing import IO

from runner.records.sweep import SweepDir
from runner.service.errors import Refused
from runner.service.jobs import searches
from runner.service.store.database import JobRecord
from runner.service.store.paths import LOG, OUTPUT, Folders


def pack(job: JobRecord, folders: Folders, file: IO[bytes]) -> None:
    if job.status in ("Pending", "Running"):
        raise Refused(f"The job is {job.status}. Download it when it has ended.")
    folder = folders.job(job)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / LOG).exists():
        (folder / LOG).write_text(f"{job.message}\n")
    sweep = folders.sweep(job)
    try:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
            for path in [folder / LOG, *(folder / OUTPUT).glob("*")]:
                archive.add(path, f"{job.id}/{path.name}")
            if job.search and sweep.exists:
                _add_experiments(archive, job, sweep)
            elif (folder / job.id).exists():
                archive.add(folder / job.id, f"{job.id}/run")
    except FileNotFoundError:
        raise Refused("The job's files are changing. Download it when it has saved.") from None


def _add_experiments(archive: tarfile.TarFile, job: JobRecord, sweep: SweepDir) -> None:
    experiments = searches.experiments(sweep, job.search, job.id)
    winner = searches.winner(sweep)
    _add_json(archive, f"{job.id}/controller.json", experiments)
    for trial, experiment in zip(sweep.trials, experiments, strict=False):
        run = Path(sweep.dir, trial["name"])
        name = f"{job.id}/experiment_{experiment['id']}"
        spec_name = f"recommendation_{experiment['id']}.json"
        spec = searches.recommendation(job.search, experiment["specs"])
        _add_json(archive, f"{job.id}/{spec_name}", spec)
        if winner and winner["name"] == trial["name"]:
            best = f"{job.id}/best_model"
            _add_twice(archive, run, best, name)
            _add_json(archive, f"{best}/{spec_name}", spec)
            _add_json(archive, f"{best}/controller.json", experiments)
        elif run.exists():
            archive.add(run, name)


def _add_twice(archive: tarfile.TarFile, folder: Path, first: str, second: str) -> None:
    """The second time as hard links, so that the weights are sent once."""

    def as_link(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.isfile():
            member.type = tarfile.LNKTYPE
            member.linkname = first + member.name.removeprefix(second)
            member.size = 0
        return member

    archive.add(folder, first)
    archive.add(folder, second, filter=as_link)


def _add_json(archive: tarfile.TarFile, name: str, value: object) -> None:
    data = json.dumps(value, indent=2).encode()
    member = tarfile.TarInfo(name)
    member.size = len(data)
    member.mtime = int(time.time())
    archive.addfile(member, io.BytesIO(data))
