"""Turning a model's action into the order that its job's process carries out."""

from pathlib import Path
from typing import Any

from runner.service.errors import Refused
from runner.service.jobs import searches
from runner.service.store.database import JobRecord, Resource
from runner.service.store.resources import Resources
from runner.service.tao import automl, ssd
from runner.service.tao.specs import Values


class Planner:
    """Fills in one new job's record: its order, its workers, and notes on what will have no effect."""

    def __init__(self, resources: Resources, job: JobRecord, model: Resource) -> None:
        self._records = resources.records
        self._folders = resources.folders
        self._experiment = resources.experiment(model)
        self._job = job
        self._model = model

    def plan(self, overrides: Values, trained: JobRecord | None, room: int | None) -> None:
        """`trained` is the nearest train job above it, and `room` the most workers that the server has."""
        job = self._job
        job.order = {"action": job.action, "datasets": {}}
        if job.action == "train":
            overrides = self._plan_training(overrides, trained, room)
        elif trained and trained.owner == job.owner:
            job.order["run"] = str(self._folders.run(trained).dir)
            overrides = self._with_what_was_found(overrides, trained)
        else:
            raise Refused(f"'{job.action}' needs one of this model's train jobs as its parent, or above its parent.")
        if job.action == "inference":
            data = self._dataset("inference_dataset")
            job.order["script"] = str(self._experiment.script)
            job.order["images"] = str(data / "images" if (data / "images").is_dir() else data)
        elif job.action != "export":
            source = self._linked_splits() if self._experiment.name == ssd.ARCH else self._own_split()
            if source:
                overrides = overrides | {"params.data": str(source)}
        job.order["overrides"] = overrides

    def plan_search(self, spec: dict[str, Any], *, is_alone: bool) -> None:
        """Turns a planned train job into AutoML. As in TAO, that is only for one that was posted alone."""
        job = self._job
        if not is_alone:
            job.notes.append("This is not AutoML, because other actions were posted with it.")
            return
        form = self._experiment.form("train")
        if not form.searched:
            raise Refused("This server's experiments/detect is from a release with no AutoML. Copy the new one there.")
        values = form.values(spec)
        search, overrides = automl.plan(self._model, values, job.order["overrides"])
        self._experiment.checked(overrides)
        job.order |= {"automl": search, "overrides": overrides}
        job.result = searches.result(self._folders.sweep(job), search)
        if search["algorithm"] == "HyperBand":
            job.notes.append("automl_R and epoch_multiplier take the place of the spec's epochs and validation period.")

    def _with_what_was_found(self, overrides: Values, trained: JobRecord) -> Values:
        """A notebook posts the default spec, whose values must not take the place of those that AutoML chose."""
        form = self._experiment.form(self._job.action)
        defaults = form.overrides(form.values({}))
        found = [key for key in overrides if key in trained.search.get("space", {}) and overrides[key] == defaults[key]]
        if found:
            self._job.notes.append(
                "Where its spec has a searched field's default, the best experiment's value is used."
            )
        return {key: value for key, value in overrides.items() if key not in found}

    def _plan_training(self, overrides: Values, trained: JobRecord | None, room: int | None) -> Values:
        job = self._job
        overrides = overrides | {"name": job.id, "storage": str(self._folders.job(job))}
        if self._experiment.name == ssd.ARCH and not self._model["ptm"]:
            overrides["init.from"] = None
            job.notes.append("The model has no ptm, so it starts from random weights.")
        if trained:
            job.notes.append("Its parent's weights are not used.")
        job.workers = self._experiment.checked(overrides).workers.most
        if room and job.workers > room:
            raise Refused(f"The job asks for {job.workers} workers or gpus, and this server has room for {room}.")
        job.order["config"] = str(self._experiment.config.file)
        return overrides

    def _own_split(self) -> Path | None:
        """What becomes `params.data`: the first training set's folder, or its one file where the config names one."""
        name = self._experiment.name
        unused = []
        if self._model["eval_dataset"]:
            unused.append("eval_dataset")
        if len(self._model["train_datasets"]) > 1:
            unused.append("all but the first of train_datasets")
        if unused:
            self._job.notes.append(f"{name} makes its own split, and does not use {' or '.join(unused)}.")
        if not self._model["train_datasets"]:
            return None
        folder = self._dataset("train_datasets")
        if not Path(self._experiment.config.params["data"]).suffix:
            return folder
        files = [each for each in folder.rglob("*") if each.is_file()]
        if len(files) != 1:
            raise Refused(f"train_datasets: {name} reads one file, and this data set has {len(files)}.")
        return files[0]

    def _linked_splits(self) -> Path:
        """The folder where the job's process will link each data set under the name of its split."""
        links = {"train": self._dataset("train_datasets"), "val": self._dataset("eval_dataset")}
        for index in range(1, len(self._model["train_datasets"])):
            links[f"train-{index}"] = self._dataset("train_datasets", index)
        self._job.order["links"] = {name: str(target) for name, target in links.items()}
        return self._folders.job(self._job) / "data"

    def _dataset(self, key: str, index: int = 0) -> Path:
        """The folder of a data set that the model names. The order notes its checksum."""
        job = self._job
        named = self._model[key]
        if not named:
            raise Refused(f"'{job.action}' needs the model's {key}. Set it with PATCH.")
        id = named[index] if isinstance(named, list) else named
        digest = self._records.get(job.user, "dataset", id)["sha256"]
        if not digest:
            raise Refused(f"{key}: nothing has been uploaded to the data set {id}.")
        job.order["datasets"][id] = digest
        return self._folders.dataset(job.user, id)
