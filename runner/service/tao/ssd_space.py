"""The fields of an SSD spec that AutoML can search, and their ranges."""

from typing import Any

from runner.service.errors import Refused
from runner.service.tao import ssd
from runner.service.tao.specs import Values

SETTINGS = {
    ssd.MIN_RATE: "params.schedule.min_lr",
    ssd.SOFT_START: "params.schedule.soft_start",
    ssd.NORM: "params.regularizer.type",
    ssd.WEIGHT: "params.regularizer.weight",
    ssd.CROP: "params.crop.min_scale",
    ssd.MAX_RATE: "params.lr",
    ssd.ANNEALING: "params.schedule.annealing",
    ssd.BATCH_SIZE: "train.batch_size",
    "nms_config.confidence_threshold": "params.nms.threshold",
    "nms_config.clustering_iou_threshold": "params.nms.overlap",
    "nms_config.top_k": "params.nms.most",
}


def of(names: list[str], values: Values) -> dict[str, Any]:
    """A sweep's `space` for these fields. `values` are the spec's."""
    batch = values[ssd.BATCH_SIZE]
    ranges = {
        **_rates(names, values),
        **_phases(names, values),
        ssd.NORM: {"choice": ["L1", "L2"]},
        ssd.WEIGHT: {"loguniform": [1e-8, 1e-4]},
        ssd.CROP: {"uniform": [0.1, 1.0]},
        ssd.BATCH_SIZE: {"choice": [size * values["gpus"] for size in sorted({max(1, batch // 2), batch, batch * 2})]},
        "nms_config.confidence_threshold": {"loguniform": [0.005, 0.5]},
        "nms_config.clustering_iou_threshold": {"uniform": [0.3, 0.8]},
        "nms_config.top_k": {"choice": [50, 100, 200]},
    }
    if ssd.WEIGHT in names and ssd.NORM not in names and "NO_REG" in values[ssd.NORM]:
        raise Refused(f"{ssd.NORM} is NO_REG, so {ssd.WEIGHT} cannot be searched.")
    for name in names:
        ((kind, ends),) = ranges[name].items()
        if kind != "choice" and ends[0] >= ends[1]:
            raise Refused(
                f"The spec's other values leave {name} no range: it would be from {ends[0]:g} to {ends[1]:g}. "
                "Change them, or do not search it."
            )
    return {SETTINGS[name]: ranges[name] for name in names}


def fields_of(point: Values, gpus: int) -> Values:
    """A sweep's point, as the fields of a spec."""
    fields = {name: point[setting] for name, setting in SETTINGS.items() if setting in point}
    if ssd.BATCH_SIZE in fields:
        fields[ssd.BATCH_SIZE] //= gpus
    return fields


def _rates(names: list[str], values: Values) -> dict[str, Any]:
    """The two ranges only touch, so that no point's lowest rate is above its highest."""
    rate = values[ssd.MAX_RATE]
    border = rate / 10 if ssd.MAX_RATE in names else rate
    if ssd.MIN_RATE not in names:
        border = max(border, min(values[ssd.MIN_RATE], rate))
    return {ssd.MIN_RATE: {"loguniform": [border / 1000, border]}, ssd.MAX_RATE: {"loguniform": [border, rate * 10]}}


def _phases(names: list[str], values: Values) -> dict[str, Any]:
    """Likewise, so that the soft start ends before the annealing begins."""
    if ssd.ANNEALING not in names:
        border = values[ssd.ANNEALING]
    elif ssd.SOFT_START not in names:
        border = values[ssd.SOFT_START]
    else:
        border = (values[ssd.SOFT_START] + values[ssd.ANNEALING]) / 2
    return {ssd.SOFT_START: {"uniform": [0.0, border]}, ssd.ANNEALING: {"uniform": [border, 1.0]}}
