"""TAO's SSD specs, mapped onto the config of `experiments/detect`."""

from runner.config.config import Config
from runner.service.tao.specs import Field, Form, Values

ARCH = "ssd"
EXPERIMENT = "detect"
PRETRAINED_ID = "00e8bc75-c346-489d-ac31-e6f0e30389db"
NGC_PATH = "nvidia/tao/pretrained_object_detection:resnet18"
KPI = "mean average precision"
_RATE = "training_config.learning_rate.soft_start_annealing_schedule"
MIN_RATE = f"{_RATE}.min_learning_rate"
MAX_RATE = f"{_RATE}.max_learning_rate"
SOFT_START = f"{_RATE}.soft_start"
ANNEALING = f"{_RATE}.annealing"
NORM = "training_config.regularizer.type"
WEIGHT = "training_config.regularizer.weight"
CROP = "augmentation_config.random_crop_min_scale"
EPOCHS = "training_config.num_epochs"
BATCH_SIZE = "training_config.batch_size_per_gpu"
VALIDATION_PERIOD = "eval_config.validation_period_during_training"
SEARCHED = (MIN_RATE, SOFT_START, NORM, WEIGHT, CROP)
# TAO's own schemas write a choice between double underscores.
_NORMS = ["L1", "L2", "NO_REG", "__L1__", "__L2__", "__NO_REG__"]
_VISUALIZER = "training_config.visualizer"
_POSITIVE = {"minimum": 1}
_SHARE = {"minimum": 0, "maximum": 1}
_SIDE = {"minimum": 32, "maximum": 4096}
_TEXT = {"type": ["string", "null"], "maxLength": 128}
# Notebooks reach into these, so they have to be there.
_IDLE = {
    "eval_config.average_precision_mode": "SAMPLE", "eval_config.matching_iou_threshold": 0.5,
    "augmentation_config.output_channel": 3, "ssd_config.arch": "resnet", "ssd_config.nlayers": 18,
    "dataset_config.target_class_mapping": [],
}  # fmt: skip


def forms(config: Config, has_gpu: bool) -> dict[str, Form]:
    params = config.params
    length = config.train.length
    scoring = {
        "eval_config.batch_size": Field(config.validate.batch_size or 8, _POSITIVE),
        "nms_config.confidence_threshold": Field(float(params["nms"]["threshold"]), _SHARE),
        "nms_config.clustering_iou_threshold": Field(float(params["nms"]["overlap"]), _SHARE),
        "nms_config.top_k": Field(params["nms"]["most"], _POSITIVE),
    }
    training = {
        "random_seed": Field(config.seed, {"minimum": 0}),
        "gpus": Field(config.workers.most, _POSITIVE),
        "use_amp": Field(False),
        EPOCHS: Field(int(length.amount) if length.unit == "ep" else 16, _POSITIVE),
        BATCH_SIZE: Field(config.train.batch_size or 8, _POSITIVE),
        "training_config.checkpoint_interval": Field(10, _POSITIVE),
        MAX_RATE: Field(float(params["lr"]), {"exclusiveMinimum": 0}),
        f"{_VISUALIZER}.enabled": Field(False),
        f"{_VISUALIZER}.clearml_config.project": Field("", _TEXT),
        f"{_VISUALIZER}.clearml_config.task": Field("", _TEXT),
        f"{_VISUALIZER}.clearml_config.tags": Field([], {"type": ["array", "null"], "items": {"type": "string"}}),
        VALIDATION_PERIOD: Field(2, _POSITIVE),
        "augmentation_config.output_height": Field(params["size"][0], _SIDE),
        "augmentation_config.output_width": Field(params["size"][1], _SIDE),
    }
    recipe = {
        MIN_RATE: Field(5e-5, is_usable=lambda values: values[MIN_RATE] > 0),
        SOFT_START: Field(0.15, is_usable=_has_phases_in_order),
        ANNEALING: Field(0.8, is_usable=_has_phases_in_order),
        NORM: Field("L1", is_usable=lambda values: values[NORM] in _NORMS),
        WEIGHT: Field(3e-5, is_usable=lambda values: values[WEIGHT] >= 0),
        # TAO's 0.3 scores worse in a run as short as the default one.
        CROP: Field(1.0, is_usable=lambda values: 0 <= values[CROP] <= 1),
    }
    # The server's experiments may be copies from an earlier release, whose `detect` reads none of these.
    has_recipe = config.file.with_name("recipe.py").is_file()
    train = Form(
        _idle({key: each.default for key, each in recipe.items()} | _IDLE)
        | training
        | scoring
        | (recipe if has_recipe else {}),
        lambda values: _training(values, has_gpu) | (_recipe(values) if has_recipe else {}),
        is_open=True,
        searched=SEARCHED if has_recipe else (),
    )
    rest = _idle({key: each.default for key, each in (training | recipe | scoring).items()} | _IDLE)
    inference = {"threshold": Field(0.5, _SHARE)}
    return {
        "train": train,
        "evaluate": Form(rest | scoring, _scoring, is_open=True),
        "export": Form(rest | _idle({"data_type": "fp32"}), lambda values: {}, is_open=True),
        "inference": Form(rest | inference, lambda values: {"threshold": values["threshold"]}, is_open=True),
        **dict.fromkeys(("prune", "retrain", "convert", "gen_trt_engine"), Form(rest, lambda values: {}, is_open=True)),
    }


def _idle(defaults: Values) -> dict[str, Field]:
    return {key: Field(default, used=False) for key, default in defaults.items()}


def _scoring(values: Values) -> Values:
    return {
        "validate.batch_size": values["eval_config.batch_size"],
        "params.nms.threshold": values["nms_config.confidence_threshold"],
        "params.nms.overlap": values["nms_config.clustering_iou_threshold"],
        "params.nms.most": values["nms_config.top_k"],
    }


def _has_phases_in_order(values: Values) -> bool:
    return 0 <= values[SOFT_START] <= values[ANNEALING] <= 1


def _recipe(values: Values) -> Values:
    norm = values[NORM].strip("_")
    regularizer = {"type": "L1", "weight": 0.0} if norm == "NO_REG" else {"type": norm, "weight": values[WEIGHT]}
    return {
        "+params.schedule": {
            "min_lr": min(values[MIN_RATE], values[MAX_RATE]),  # a spec may lower only the highest rate
            "soft_start": values[SOFT_START],
            "annealing": values[ANNEALING],
        },
        "+params.regularizer": regularizer,
        "+params.crop": {"min_scale": values[CROP]},
    }


def _training(values: Values, has_gpu: bool) -> Values:
    half_precision = "fp16" if has_gpu else "bf16"
    overrides = _scoring(values) | {
        "seed": values["random_seed"],
        "workers.count": values["gpus"],
        "train.precision": half_precision if values["use_amp"] else "fp32",
        "train.length": f"{values[EPOCHS]}ep",
        "train.batch_size": values[BATCH_SIZE] * values["gpus"],
        "checkpoint.keep_every": f"{values['training_config.checkpoint_interval']}ep",
        "validate.every": f"{values[VALIDATION_PERIOD]}ep",
        "params.lr": values[MAX_RATE],
        "params.size": [values[f"augmentation_config.output_{side}"] for side in ("height", "width")],
    }
    if values[f"{_VISUALIZER}.enabled"]:
        project, task, tags = (values[f"{_VISUALIZER}.clearml_config.{key}"] for key in ("project", "task", "tags"))
        overrides["log.wandb"] = {"project": project or None, "group": task or None, "tags": tags or []}
    return overrides
