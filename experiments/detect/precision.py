"""Mean average precision over a whole set, by COCO's own evaluator. torchmetrics' wrapper of it needs torchvision."""

import contextlib
import io

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class MeanAveragePrecision(Metric):
    """At an IoU of 0.5, with 101 recall points."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], "cat")

    def update(self, index, detections, objects):
        """A true object is kept as a detection whose score is -1."""
        rows = torch.cat([detections, torch.nn.functional.pad(objects, (0, 1), value=-1)])
        self.rows.append(torch.nn.functional.pad(rows, (0, 1), value=int(index)))

    def compute(self):
        rows = dim_zero_cat(self.rows).tolist()
        with contextlib.redirect_stdout(io.StringIO()):
            judge = COCOeval(_coco(rows, truth=True), _coco(rows, truth=False), "bbox")
            judge.params.iouThrs, judge.params.areaRng, judge.params.maxDets = [0.5], [[0, 1e10]], [100]
            judge.evaluate()
            judge.accumulate()
        precision = torch.tensor(judge.eval["precision"])
        return precision[precision >= 0].mean()  # -1 marks a class that the set lacks


def _coco(rows, truth):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": each} for each in sorted({int(row[6]) for row in rows})],
        "categories": [{"id": each} for each in sorted({int(row[4]) for row in rows})],
        "annotations": [
            {"id": at, "image_id": int(image), "category_id": int(kind), "score": score, "iscrowd": 0}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            for at, (x0, y0, x1, y1, kind, score, image) in enumerate(rows, 1)
            if (score < 0) == truth
        ],
    }
    coco.createIndex()
    return coco
