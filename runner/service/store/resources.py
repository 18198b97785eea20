"""Users' models and data sets, and the rules between them."""

import hashlib
import shutil
import time
import uuid
from typing import IO, Any

from runner.service.errors import Refused
from runner.service.store import uploads
from runner.service.store.database import Records, Resource, now
from runner.service.store.paths import Folders
from runner.service.tao import automl, datasets, ssd
from runner.service.tao.experiments import Experiment

DATA_FIELDS = ("train_datasets", "eval_dataset", "inference_dataset", "calibration_dataset")
_SAVE_SECONDS = 20.0
_TEXTS = {"name": "", "version": "1.0.0", "description": ""}
_BLANK_MODEL = {
    **_TEXTS,
    **dict.fromkeys(DATA_FIELDS),
    **automl.DEFAULTS,
    "train_datasets": [],
    "ptm": [],
    "ngc_path": "",
    "additional_id_info": None,
    "encryption_key": "tlt_encode",  # TAO's default. It is only shown, since nothing is encrypted.
}
_NEVER_NULL = (*automl.DEFAULTS, "encryption_key")  # null stands for the default


class Resources:
    """Creates, changes and deletes models and data sets. `public` holds the models that every user sees."""

    def __init__(
        self, records: Records, folders: Folders, experiments: dict[str, Experiment], limits: uploads.Limits
    ) -> None:
        self.records = records
        self.folders = folders
        self.experiments = experiments
        self.limits = limits
        self.public: dict[str, Resource] = {}
        if ssd.ARCH in experiments and experiments[ssd.ARCH].config.init.source:
            facts = {"id": ssd.PRETRAINED_ID, "name": "ResNet-18", "network_arch": ssd.ARCH, "ngc_path": ssd.NGC_PATH}
            since = records.setting("since", now())
            model = _BLANK_MODEL | facts | {"created_on": since, "last_modified": since}
            del model["encryption_key"]  # which is how notebooks tell a pretrained model
            self.public[ssd.PRETRAINED_ID] = model

    def experiment(self, model: Resource) -> Experiment:
        arch = model["network_arch"]
        if arch not in self.experiments:
            raise Refused(f"There is no network_arch {arch[:80]!r}. This server has: {', '.join(self.experiments)}.")
        return self.experiments[arch]

    def get(self, user: str, kind: str, id: str) -> Resource:
        return self.public[id] if kind == "model" and id in self.public else self.own(user, kind, id)

    def own(self, user: str, kind: str, id: str) -> Resource:
        if kind == "model" and id in self.public:
            raise Refused(
                "This model is public, and cannot be changed, run or deleted. Name it as your own model's ptm."
            )
        return _with_defaults(kind, self.records.get(user, kind, id))

    def all(self, user: str, kind: str) -> list[Resource]:
        found = [_with_defaults(kind, each) for each in self.records.all(user, kind)]
        if kind == "model":
            found += self.public.values()
        return found

    def shown(self, user: str, kind: str, resource: Resource) -> Resource:
        is_public = resource in self.public.values()
        if kind == "dataset":
            actions = list(datasets.FORMS)
        else:
            experiment = self.experiments.get(resource["network_arch"])
            actions = list(experiment.forms) if experiment else []
        jobs = self.records.job_ids(user, f"{kind}/{resource['id']}")
        return resource | {"actions": actions, "jobs": jobs, "public": is_public, "read_only": is_public}

    def create(self, user: str, kind: str, fields: dict[str, Any]) -> Resource:
        id = str(fields.pop("id", None) or uuid.uuid4())
        with self.records.transaction():
            if self.records.find(user, kind, id) or id in self.public:
                raise Refused(f"There is already a {kind} with the id {id}.")
            blank = _BLANK_MODEL if kind == "model" else _TEXTS | {"files": 0, "sha256": None}
            return self._put(user, kind, blank | {"id": id, "created_on": now()}, fields)

    def change(self, user: str, kind: str, id: str, fields: dict[str, Any], *, whole: bool) -> Resource:
        with self.records.transaction():
            resource = self.own(user, kind, id)
            for key in ("id", "network_arch", "type", "format"):
                if str(fields.pop(key, None) or resource.get(key)) != str(resource.get(key)):
                    raise Refused(f"A {kind}'s {key} cannot be changed.")
            return self._put(user, kind, resource | (_BLANK_MODEL if whole else {}), fields)

    def await_cancelled(self, user: str, owner: str) -> None:
        """A client deletes as soon as it sees Error, when a cancelled job may still be saving."""
        deadline = time.monotonic() + _SAVE_SECONDS
        while time.monotonic() < deadline and any(
            (job.user, job.owner, job.status) == (user, owner, "Error") for job in self.records.open_jobs()
        ):
            time.sleep(0.2)

    def delete(self, user: str, kind: str, id: str) -> Resource:
        self.await_cancelled(user, f"{kind}/{id}")
        with self.records.transaction():
            shown = self.shown(user, kind, self.own(user, kind, id))
            jobs = self.records.jobs(user, f"{kind}/{id}")
            if busy := [job for job in jobs if job.is_open]:
                raise Refused(f"Its job {busy[0].id} has not ended. Cancel it, and wait for it.")
            if kind == "dataset":
                self._refuse_in_use(user, id)
                for model in self.records.all(user, "model"):
                    if id in (*model["train_datasets"], *(model[key] for key in DATA_FIELDS[1:])):
                        raise Refused(f"The model {model['id']} uses this data set.")
            self.records.delete(user, kind, id)
        for job in jobs:
            shutil.rmtree(self.folders.job(job), ignore_errors=True)
        if kind == "dataset":
            shutil.rmtree(self.folders.dataset(user, id), ignore_errors=True)
        return shown

    def upload(self, user: str, id: str, archive: IO[bytes]) -> int:
        self._refuse_in_use(user, id)
        form = self.records.get(user, "dataset", id)["format"]
        target = self.folders.dataset(user, id)
        digest = hashlib.file_digest(archive, "sha256").hexdigest()  # type: ignore[call-overload]
        archive.seek(0)
        with uploads.unpacked(archive, target, form, self.limits) as (count, swap), self.records.transaction():
            self._refuse_in_use(user, id)  # again, since unpacking takes a while
            self._put(user, "dataset", self.records.get(user, "dataset", id), {"files": count, "sha256": digest})
            swap()
        return count

    def _refuse_in_use(self, user: str, id: str) -> None:
        for job in self.records.open_jobs():
            if job.user == user and id in job.order.get("datasets", ()):
                raise Refused(f"The job {job.id} uses this data set, and has not ended.")

    def _put(self, user: str, kind: str, resource: Resource, fields: dict[str, Any]) -> Resource:
        resource = resource | {
            key: resource[key] if value is None and key in _TEXTS else value for key, value in fields.items()
        }
        if kind == "model":
            resource |= {key: _listed(resource[key]) for key in ("ptm", "train_datasets")}
            resource |= {key: _BLANK_MODEL[key] for key in _NEVER_NULL if resource[key] is None}
            self._check_model(user, resource)
        resource["last_modified"] = now()
        self.records.put(user, kind, resource["id"], resource)
        return resource

    def _check_model(self, user: str, model: Resource) -> None:
        experiment = self.experiment(model)
        automl.check(model)
        if model["ptm"] and (experiment.name != ssd.ARCH or not set(model["ptm"]) <= self.public.keys()):
            raise Refused(f"ptm: {model['ptm'][0]} is not a pretrained model for {experiment.name}.")
        for key in DATA_FIELDS:
            for id in _listed(model[key]):
                dataset = self.records.find(user, "dataset", id)
                if not dataset:
                    raise Refused(f"{key}: you have no data set {id}.")
                if not experiment.takes_data:
                    raise Refused(f"{key}: {experiment.name} takes no data set.")
                if experiment.name == ssd.ARCH:
                    _check_ssd_data(key, dataset)


def _with_defaults(kind: str, resource: Resource) -> Resource:
    """A model that an earlier release stored lacks the newer fields."""
    return _BLANK_MODEL | resource if kind == "model" else resource


def _check_ssd_data(key: str, dataset: Resource) -> None:
    wanted = ["kitti", "coco"]
    if key in ("inference_dataset", "calibration_dataset"):  # these need no labels
        wanted += ["raw", "coco_raw"]
    if dataset["type"] != "object_detection" or dataset["format"] not in wanted:
        raise Refused(f"{key}: ssd needs an object_detection data set in {' or '.join(wanted)} format.")


def _listed(value: list[str] | str | None) -> list[str]:
    if isinstance(value, list):
        return list(dict.fromkeys(value))
    return [value] if value else []
