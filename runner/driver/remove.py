"""`runner rm`: removing runs and sweeps, or only their checkpoints. It never goes through a link."""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from runner.common.errors import ConfigError, StorageError
from runner.common.format import plural
from runner.records import lease, manifests, removal
from runner.records.journal import Journal
from runner.records.run import RunDir
from runner.records.sweep import SweepDir, open_any
from runner.storage import LocalStore, Store, open_store
from runner.storage.remote import RemoteStore

_RECORDS = (removal.SWEEP_RECORD, removal.RUN_RECORD)
_ALL_RECORDS = (*_RECORDS, removal.PREDICTION_RECORD)


class Removal:
    """One run or sweep that may be removed. Making it changes nothing, and refuses anything else."""

    def __init__(self, location: str, *, only_checkpoints: bool) -> None:
        self.store = store = _open(location)
        self.only_checkpoints = only_checkpoints
        if _is_link(store):
            raise ConfigError(
                f"{store.label} is a link to {os.path.realpath(store.location)}. Name that directory itself, or "
                "remove only the link with your shell's rm."
            )
        self._stored = None if removal.is_cut_short(store) and not only_checkpoints else _recognised(store)
        self._identity = removal.identity(store, self._stored.RECORD) if self._stored else None
        self._sweep = self._stored if isinstance(self._stored, SweepDir) else _sweep_of(store)
        if self._sweep and self._sweep is not self._stored and not only_checkpoints:
            raise ConfigError(
                f"{store.label} is a trial, which its sweep's leaderboard needs. Remove {store.parent.quoted}, or "
                "free the trial's space with --checkpoints."
            )
        self._check()

    def describe(self) -> str:
        stored = self._stored
        if isinstance(stored, SweepDir):
            facts = [f"a {stored.state} sweep of {plural(len(self._runs()), 'trial')}"]
        elif stored:
            facts = [f"{stored.state} at step {stored.step}", plural(len(stored.checkpoints), "checkpoint")]
        else:
            facts = ["what an interrupted `runner rm` left"]
        if self.only_checkpoints and isinstance(stored, RunDir) and stored.state != "finished":
            facts.append("would train again from its beginning")
        if not self.only_checkpoints:
            predictions = [folder for folder, name in _records_under(self.store) if name == removal.PREDICTION_RECORD]
            facts += [f"the predictions in {self.store.child(folder).parent.label}" for folder in predictions]
        if isinstance(self.store, LocalStore):
            folders = [run.child("checkpoints") for run in self._runs()] if self.only_checkpoints else [self.store]
            paths = [path for folder in folders for path in _walk(Path(folder.location))]
            facts.append(f"{sum(map(_bytes, paths)) / 2**20:,.1f} MiB")
            if links := sum(path.is_symlink() for path in paths):
                facts.append(f"and {plural(links, 'link')}, but nothing that a link points to")
        return f"{self.store.label}: {', '.join(facts)}"

    def carry_out(self) -> None:
        """It may have been started, or replaced, while the user was asked."""
        with contextlib.ExitStack() as stack:
            self._check()
            for store in self._leased():
                stack.enter_context(lease.Lease(store).held())
            if self._stored and removal.identity(self.store, self._stored.RECORD) != self._identity:
                raise ConfigError(f"{self.store.label} has been replaced meanwhile, and is left as it is.")
            if self.only_checkpoints:
                self._remove_checkpoints()
                return
            self._remove_all()
        if isinstance(self.store, LocalStore):
            with contextlib.suppress(OSError):  # another command may already have begun a run under this name
                os.rmdir(self.store.root / "claims")
                os.rmdir(self.store.root)
        elif not self.store.has_files():  # some servers have real folders
            self.store.parent.delete(self.store.name)

    def _leased(self) -> list[Store]:
        """A trial's sweep could start it at any moment."""
        is_trial = self._sweep and self._sweep is not self._stored
        return [self.store.parent, self.store] if is_trial else [self.store]

    def _runs(self) -> list[Store]:
        """This run, or the real folders of a sweep's trials."""
        if isinstance(self._stored, RunDir):
            return [self.store]
        children = map(self.store.child, self.store.names())
        runs = [each for each in children if not _is_link(each) and removal.RUN_RECORD in each.names()]
        with contextlib.suppress(StorageError):  # a sweep whose journal is damaged must still be removable
            if trials := Journal(self.store).trials:
                return [each for each in runs if each.name in trials]
        return runs

    def _check(self) -> None:
        for store in {each.location: each for each in [*self._leased(), *self._runs()]}.values():
            _refuse_linked_claims(store)
            if lease.holder(store):
                owner = self._sweep.store if self._sweep else store
                raise ConfigError(f"{store.label} is running. End it first with: runner stop {owner.quoted}")
        if self.only_checkpoints and self._sweep:
            if _is_link(self._sweep.store.child("journal")):
                raise ConfigError(f"{self._sweep.store.label}/journal is a link, through which `rm` does not write.")
            if Journal(self._sweep.store).unended:
                raise ConfigError(
                    f"Sweep '{self._sweep.name}' has trials that are not over, and needs its checkpoints to go on. "
                    "Finish it, or remove all of it."
                )
        if not self.only_checkpoints and self._stored:
            self._refuse_others()

    def _refuse_others(self) -> None:
        """A run's directory may have been given to other runs as their `storage`, or to predictions."""
        own = {"", "journal"} if isinstance(self._stored, SweepDir) else {""}
        own |= {run.name for run in self._runs() if run is not self.store}
        for folder, name in _records_under(self.store):
            if folder in own:
                continue
            inner = self.store.child(folder)
            if name == removal.PREDICTION_RECORD:
                if lease.holder(inner):
                    raise ConfigError(f"A command is predicting into {inner.parent.label}. Wait for it, or end it.")
            elif "created" in (inner.get_record(name) or {}):
                raise ConfigError(f"{self.store.label} holds another run, {inner.label}. Remove or move it first.")

    def _remove_checkpoints(self) -> None:
        journal = Journal(self._sweep.store) if self._sweep else None
        for run in self._runs():
            if journal and run.name in journal.trials and not journal.trials[run.name].trimmed:
                journal.append({"event": "trim", "trial": run.name})  # or its leaderboard would still name one
            folder = run.child("checkpoints")
            if not _is_link(folder):
                # A checkpoint exists while it has its manifest, so a kill leaves none that is half there.
                for checkpoint in map(folder.child, folder.names()):
                    if not _is_link(checkpoint):
                        _delete(checkpoint, manifests.MANIFEST)
            _delete(run, "checkpoints")

    def _remove_all(self) -> None:
        """The records go first, so that a kill leaves nothing that could be taken for a whole run."""
        store = self.store
        runs = self._runs()
        store.put(removal.CUT_SHORT, b"")
        for record in _RECORDS:
            _delete(store, record)
        for run in runs:
            _delete(run, removal.RUN_RECORD)
        store.sync("")
        for name in _entries(store):
            if name != "claims":
                _delete(store, name)
        if left := [name for name in _entries(store) if name != "claims" and store.has_files(name)]:
            raise StorageError(f"Something still writes {left[0]} in {store.label}. End it, and run `runner rm` again.")
        for name in _entries(store.child("claims")):
            if not name.endswith(".json"):  # our lease, or that of a command which is about to see ours
                _delete(store, f"claims/{name}")


def plan(locations: Iterable[str], *, only_checkpoints: bool) -> list[Removal]:
    """If any one is refused, none is removed."""
    removals = (Removal(location, only_checkpoints=only_checkpoints) for location in locations)
    return list({each.store.location.rstrip("/"): each for each in removals}.values())


def _open(location: str) -> Store:
    """file:// names a folder, in which links must be seen for what they are."""
    if not location:  # an unset variable, which would mean the working folder
        raise ConfigError("An empty word is not a run.")
    if location.startswith("file:///"):
        return LocalStore(unquote(location.removeprefix("file://").partition("?")[0]))
    return open_store(location)


def _recognised(store: Store) -> RunDir | SweepDir:
    """Other tools write a run.json too."""
    stored = open_any(store.reference)
    _refuse_linked_claims(store)
    with contextlib.suppress(StorageError):
        if "created" in stored.record and stored.record.keys() & {"identity", "metric"}:
            return stored
    raise ConfigError(f"{store.label} is not a run directory: its {stored.RECORD} is damaged, or another tool's.")


def _sweep_of(store: Store) -> SweepDir | None:
    sweep = SweepDir(store.parent)
    try:
        return sweep if sweep.exists and store.name in Journal(sweep.store).trials else None
    except StorageError:  # a bucket may let one list only the run's own prefix
        return None


def _refuse_linked_claims(store: Store) -> None:
    if _is_link(store.child("claims")):
        raise ConfigError(f"{store.label}/claims is a link, through which `rm` takes no lease. Remove that link.")


def _is_link(store: Store) -> bool:
    return isinstance(store, LocalStore) and store.root.is_symlink()


def _records_under(store: Store) -> list[tuple[str, str]]:
    """The folder, from the store's own, and the name of each record of a run, a sweep or predictions."""
    if isinstance(store, RemoteStore):
        files = store.files()
    else:
        files = [os.path.relpath(path, store.location) for path in _walk(Path(store.location)) if _is_record(path)]
    found = map(posixpath.split, files)
    return [(folder, name) for folder, name in found if name in _ALL_RECORDS]


def _is_record(path: Path) -> bool:
    return path.name in _ALL_RECORDS and path.is_file() and not path.is_symlink()


def _entries(store: Store) -> list[str]:
    """Hidden ones too."""
    if isinstance(store, RemoteStore):
        return sorted({name.partition("/")[0] for name in store.files()})
    return sorted(os.listdir(store.location))


def _delete(store: Store, name: str) -> None:
    if not store.delete(name):
        raise StorageError(f"Cannot delete {name} in {store.label}. Once that is allowed, run `runner rm` again.")


def _walk(path: Path) -> Iterator[Path]:
    """The path, and all that really lies under it."""
    yield path
    if not path.is_symlink():
        for folder, folders, files in os.walk(path):
            yield from (Path(folder, name) for name in [*folders, *files])


def _bytes(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return 0
