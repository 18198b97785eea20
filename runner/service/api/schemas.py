"""What requests may hold. Fields that are not listed here are ignored, since TAO's clients send many."""

import uuid
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

# As text, in its one spelling.
Id = Annotated[str, Field(json_schema_extra={"format": "uuid"}), AfterValidator(lambda text: str(uuid.UUID(text)))]
Text = Annotated[str, Field(max_length=2000)]
Ids = Annotated[list[Id], Field(max_length=64)]
Count = Annotated[int, Field(ge=1, le=1000)]
_ALGORITHMS = {"bayesian": "Bayesian", "b": "Bayesian", "hyperband": "HyperBand", "h": "HyperBand"}
Algorithm = Annotated[
    Literal["Bayesian", "HyperBand"], BeforeValidator(lambda name: _ALGORITHMS.get(str(name).lower(), name))
]
Format = Literal[
    "kitti", "coco", "raw", "coco_raw", "pascal_voc", "unet", "lprnet", "classification_pyt", "default", "custom"
]


class _Described(BaseModel):
    id: Id | None = None
    name: Text | None = None
    version: Text | None = None
    description: Text | None = None


class ModelChange(_Described):
    """A model's fields, of which a request gives those to change."""

    network_arch: Text | None = None
    train_datasets: Ids | None = None
    eval_dataset: Id | None = None
    inference_dataset: Id | None = None
    calibration_dataset: Id | None = None
    ptm: Ids | Id | None = None
    encryption_key: Text | None = None
    additional_id_info: Text | None = None
    automl_enabled: bool | None = None
    automl_algorithm: Algorithm | None = None
    automl_max_recommendations: Count | None = None
    automl_R: Count | None = None
    automl_nu: Annotated[int, Field(ge=2, le=1000)] | None = None
    epoch_multiplier: Count | None = None
    automl_delete_intermediate_ckpt: bool | None = None
    automl_add_hyperparameters: Text | None = None
    automl_remove_hyperparameters: Text | None = None
    metric: Text | None = None


class NewModel(ModelChange):
    """A model to create: an experiment, and the data sets for it."""

    network_arch: Text


class DatasetChange(_Described):
    """A data set's fields. Its type and format may be repeated, but not changed."""

    type: Text | None = None
    format: Text | None = None


class NewDataset(_Described):
    """A data set to create. Its files are uploaded afterwards."""

    type: Text
    format: Format


class NewJobs(BaseModel):
    """Actions to run in order. `job` is the first one's parent."""

    job: Id | None = None
    actions: Annotated[list[Text], Field(min_length=1, max_length=16)]


class Login(BaseModel):
    """A user's key."""

    key: Text
