"""A run's mirror in Weights & Biases: online, or as an offline file in its directory."""

import contextlib
import html
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.core import checkpoints, media
from runner.core.errors import RunnerError
from runner.core.rundir import RunDir
from runner.core.storage import Store
from runner.core.sweepdir import SweepDir
from runner.tracking.mirror import Row

FOLDER = "wandb"
_EXIT_CODES = {"finished": 0, "pruned": 0, "failed": 1}  # any other is 255, which W&B shows as killed
_SLOWEST_UPLOAD = 1 << 20  # bytes a second
_QUIET = {
    # The mirror's own process and machine are not the run's. Their monitor would also ask for cloud metadata.
    **dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "silent"), True),
    "x_save_requirements": False,
    "save_code": False,
    "console": "off",
    "finish_timeout_raises": True,
}


class Unreachable(RunnerError):
    """The server, or the key, is at fault."""


class WandbMirror:
    def __init__(
        self, run: RunDir, scratch: Path, *, online: bool, patience: float, busy: Callable[[], object] = bool
    ) -> None:
        self.busy = busy
        os.environ.update(
            WANDB_ERROR_REPORTING="false", WANDB_DATA_DIR=str(scratch.parent), WANDB_CACHE_DIR=str(scratch.parent)
        )
        import wandb

        self.wandb, self.stored, self.scratch, self.online = wandb, run, scratch, online
        self.options = options = run.config["log"]["wandb"] or {}
        sweep = SweepDir(run.store.parent)
        sweep_name = sweep.name if sweep.exists else None
        limits = {
            "init_timeout": patience,
            "finish_timeout": patience if online else 0,
            "x_graphql_timeout_seconds": patience,
        }
        try:
            self.run = wandb.init(
                id=run.record["id"],
                name=f"{sweep_name}/{run.name}" if sweep_name else run.name,
                project=options.get("project") or os.environ.get("WANDB_PROJECT") or "runner",
                entity=options.get("entity"),
                group=options.get("group") or sweep_name,
                tags=options.get("tags") or None,
                dir=scratch,
                mode="online" if online else "offline",
                resume="allow" if online else None,
                reinit="create_new",
                settings=wandb.Settings(**_QUIET, **limits),  # type: ignore[arg-type]
            )
        except wandb.Error as error:
            with contextlib.suppress(Exception):  # or W&B's service would refuse the id to an offline run
                wandb.setup().assert_service().inform_finish(run.record["id"])
            raise Unreachable(str(error).strip().splitlines()[0]) from None
        self.run.config.update(run.config, allow_val_change=True)
        # W&B's own step only counts the rows, since it drops any whose step does not rise.
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")
        # Not run.step, which in a resumed run is 0 until something is logged.
        self.has = self._count = self.run.summary.get("_step", -1) + 1

    def add(self, row: Row) -> None:
        values = {key: self._media(value) if isinstance(value, dict) else value for key, value in row.items()}
        self.run.log(values, step=self._count, commit=True)
        self._count += 1

    def close(self, summary: dict[str, Any]) -> None:
        state, best = summary["state"], summary["best"]
        self.run.config.update(summary["config"], allow_val_change=True)
        self.run.summary.update(
            {"state": state} | ({f"best/{best['metric']}": best["value"], "best/step": best["step"]} if best else {})
        )
        self.url, folder = self.run.url if self.online else None, Path(self.run.dir).parent
        try:
            if self.online and self.options.get("artifact") and best and state == "finished":
                self._log_best()
        finally:  # a refused artifact must not cost the last rows
            self._finish(state)
        if not self.online:
            _replace(self.stored.store.child(FOLDER), folder)

    def _finish(self, state: str) -> None:
        try:
            self.run.finish(_EXIT_CODES.get(state, 255))
        except (TimeoutError, self.wandb.Error):
            raise Unreachable("it has stopped answering") from None

    def _media(self, value: dict[str, Any]) -> Any:
        if value["type"] == "histogram":
            return self.wandb.Histogram(np_histogram=(value["counts"], value["edges"]))
        if value["type"] == "text":
            return self.wandb.Html(f"<pre>{html.escape(value['text'])}</pre>", data_is_not_path=True)
        if (data := media.read(self.stored.store, value)) is None:
            return None
        (file := self.scratch / Path(value["path"]).name).write_bytes(data)
        if value["type"] == "image":
            return self.wandb.Image(str(file), caption=value["caption"])
        return self.wandb.Video(str(file), caption=value["caption"], format=file.suffix[1:])  # type: ignore[arg-type]

    def _log_best(self) -> None:
        from wandb.sdk.artifacts.exceptions import WaitTimeoutError

        store = self.stored.store
        for manifest in checkpoints.ranked(self.stored.checkpoints, *self.stored.goal)[:1]:
            artifact = self.wandb.Artifact(
                f"best-{self.run.id}", "model", metadata={"step": manifest.step, **manifest.scores}
            )
            for name in [*manifest.files, checkpoints.MANIFEST]:
                with store.reader(f"{manifest.folder}/{name}") as source, artifact.new_file(name, "wb") as target:
                    shutil.copyfileobj(source, target)
            self.run.log_artifact(artifact, aliases=["best"])
            # Closing the run has a short limit, which a large upload would miss.
            for _ in range(sum(file["bytes"] for file in manifest.files.values()) // _SLOWEST_UPLOAD):
                with contextlib.suppress(WaitTimeoutError):
                    artifact.wait(1)
                    break
                self.busy()


def _replace(target: Store, folder: Path) -> None:
    """The new offline run has the whole history, so it takes the place of any earlier one. Its logs stay behind."""
    earlier = [name for name in target.names() if name.startswith("offline-run-") and name != folder.name]
    for file in [*folder.glob("files/**/*"), *folder.glob("*.wandb")]:
        if file.is_file():
            target.put(f"{folder.name}/{file.relative_to(folder)}", file.read_bytes())
    for name in earlier:
        target.delete(name)
