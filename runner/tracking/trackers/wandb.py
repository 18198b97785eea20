"""A run's copy in Weights & Biases: online, or as an offline file in its directory."""

import contextlib
import html
import math
from pathlib import Path
from typing import Any, NamedTuple

from runner.records import manifests, media
from runner.records.run import RunDir
from runner.records.system import Sample
from runner.tracking.trackers import private, wandb_opening
from runner.tracking.trackers.base import Row, Start, Tell
from runner.tracking.trackers.wandb_offline import OfflineCopy
from runner.tracking.trackers.wandb_server import Incomplete, Server

_ATTEMPT = "runner/attempt"
_MOST_BINS = 512
_EXIT_CODES = {"finished": 0, "pruned": 0, "failed": 1}  # any other is 255, which W&B shows as killed
# The names that W&B's System charts know. What follows `/l:` tells a run's processes apart.
_SYSTEM_METRICS = {
    "cpu_percent": ("cpu/l:rank-{}", 1),
    "memory_bytes": ("proc.memory.rssMB/l:rank-{}", 1 << 20),
    "gpu_percent": ("gpu.{}.gpu", 1),
    "gpu_memory_bytes": ("gpu.{}.memoryAllocatedBytes", 1),
    "gpu_memory_percent": ("gpu.{}.memoryAllocated", 1),
}


class _Passed(NamedTuple):
    """Media that the server has, in a row that it has."""

    value: dict[str, Any]
    number: int


class WandbTracker:
    """One W&B run. Online it is sent what the server lacks, and offline it is written anew.

    W&B cannot take rows back. So steps that a restart does again are left out where they come out the same, and are
    sent again where they do not, under their new attempt's number.
    """

    def __init__(self, run: RunDir, scratch: Path, server: Server | None, tell: Tell) -> None:
        """With no server it is offline."""
        self.stored = run
        self.new_rows = 0
        self.mended_files = 0  # of rows that the server had
        self._scratch = scratch
        self._server = server
        self._tell = tell
        self.run, self._held = wandb_opening.open_run(run, scratch, server, tell)
        self.url = self.run.url if server else None
        self._folder = private.run_folder(self.run)
        self._copy = None if server else OfflineCopy(self._folder, run.store)
        self._count = 0
        self._latest: dict[str, Any] = {}  # what the summary has not been given yet
        self._origin: float | None = None
        self.run.config.update(run.config, allow_val_change=True)
        # W&B's own step only counts the rows, since it must rise.
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")

    def begin(self, start: Start) -> None:
        pass

    def add(self, row: Row) -> None:
        if not row.fresh:
            return
        is_new = self._count >= self._held.rows
        values = {key: self._value(key, value, is_new) for key, value in row.fresh.items()}
        values |= {"step": row.step, _ATTEMPT: row.attempt, "_timestamp": row.time}
        if is_new:
            private.send_row(self.run, values | {"_runtime": row.runtime})
            self.new_rows += 1
        self._latest |= values
        self._count += 1

    def add_sample(self, sample: Sample, origin: float) -> None:
        if sample.time < self._held.last_sample + 0.0005:  # times are stored in milliseconds
            return
        if origin != self._origin:
            self._origin = origin
            private.set_origin(self.run, origin)
        known = ((*_SYSTEM_METRICS[key], value) for key, value in sample.values.items() if key in _SYSTEM_METRICS)
        values = {name.format(sample.rank): value / unit for name, unit, value in known}
        private.send_system_metrics(self.run, values, sample.time)

    def publish(self) -> None:
        self._update_summary()
        if self._copy:
            self._copy.publish()

    def close(self, summary: dict[str, Any]) -> None:
        state, best = summary["state"], summary["best"]
        options = self.stored.config["log"]["wandb"] or {}
        try:
            self.run.config.update(summary["config"], allow_val_change=True)
            self.run.summary.update({"state": state})
            if best:
                self.run.summary.update({f"best/{best['metric']}": best["value"], "best/step": best["step"]})
            self._update_summary()
            if self._server and options.get("artifact") and best and state == "finished":
                self._log_best()
        finally:  # a refused artifact must not cost the last rows
            self._finish(_EXIT_CODES.get(state, 255))
        if self._copy:
            self._copy.complete()

    def _finish(self, exit_code: int) -> None:
        if not self._server:
            self.run.finish(exit_code)
            return
        self._server.wait_for(private.Finishing(self.run, exit_code), self._busy)
        if dropped := private.dropped(self._folder):
            raise Incomplete(f"it refused {' and '.join(dropped)}")

    def _busy(self) -> None:
        self._tell("busy", "")

    def _update_summary(self) -> None:
        """Also from rows that the server has, since its summary may have been left behind them."""
        for key, value in list(self._latest.items()):
            if not isinstance(value, _Passed):
                continue
            file = ""
            with contextlib.suppress(KeyError, TypeError):
                file = self.run.summary[key]["path"]
            if private.media_place(file) == f"{key}_{value.number}":
                del self._latest[key]
            else:
                self._latest[key] = self._media(key, value.value, value.number)
        if self._latest:
            self.run.summary.update(self._latest)
            self._latest = {}

    def _value(self, key: str, value: Any, is_new: bool) -> Any:
        if not isinstance(value, dict):
            return value
        if is_new:
            return self._media(key, value, self._count)
        if value["type"] == "histogram" or f"{key}_{self._count}" in self._held.media:
            return _Passed(value, self._count)
        stored = self._media(key, value, self._count)  # under the name that the server's row gives it
        self.mended_files += isinstance(stored, dict)
        return stored

    def _media(self, key: str, value: dict[str, Any], number: int) -> Any:
        import wandb

        file = self._scratch / Path(value.get("path", "none")).name
        try:
            return private.stored_form(self.run, key, self._converted(value, file), number)
        except (ValueError, TypeError, OSError, wandb.Error) as error:  # one value must not cost the later rows
            return f"W&B cannot show this {value['type']}: {error}"
        finally:
            with contextlib.suppress(OSError):
                file.unlink()  # W&B has made its own copy

    def _converted(self, value: dict[str, Any], file: Path) -> object:
        import wandb

        if value["type"] == "histogram":
            counts, edges = value["counts"], value["edges"]
            width = math.ceil(len(counts) / _MOST_BINS)
            starts = range(0, len(counts), width)
            merged_counts = [sum(counts[at : at + width]) for at in starts]
            merged_edges = [edges[at] for at in starts] + [edges[-1]]
            return wandb.Histogram(np_histogram=(merged_counts, merged_edges))  # type: ignore[arg-type]
        if value["type"] == "text":
            return wandb.Html(f"<pre>{html.escape(value['text'])}</pre>", data_is_not_path=True)
        data = media.read(self.stored.store, value)
        if data is None:
            return None
        file.write_bytes(data)
        if value["type"] == "image":
            return wandb.Image(str(file), caption=value["caption"])
        return wandb.Video(str(file), caption=value["caption"], format=file.suffix[1:])  # type: ignore[arg-type]

    def _log_best(self) -> None:
        """The server makes no new version of an artifact that it has."""
        import wandb

        store = self.stored.store
        for manifest in manifests.ranked(self.stored.checkpoints, *self.stored.goal)[:1]:
            metadata = {"step": manifest.step, **manifest.scores}
            artifact = wandb.Artifact(f"best-{self.run.id}", "model", metadata=metadata)
            paths = {name: f"{manifest.folder}/{name}" for name in [*manifest.files, manifests.MANIFEST]}
            for base in manifest.bases:
                paths |= {f"{base.name}/{name}": f"{base.folder}/{name}" for name in base.files}
            for name, path in paths.items():
                with store.reader(path) as source, artifact.new_file(name, "wb") as target:
                    while piece := source.read(1 << 24):
                        target.write(piece)
                        self._busy()
            self.run.log_artifact(artifact, aliases=["best"])
