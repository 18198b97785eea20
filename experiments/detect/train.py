"""SSD on a pretrained ResNet-18."""

from functools import partial

import images
import labels
import recipe
import torch
from precision import MeanAveragePrecision
from ssd import SSD
from torch.utils.data import DataLoader


def main(run, cfg):
    recipe.check(cfg)
    splits = labels.splits(cfg.data)
    classes = cfg.classes or sorted({name for split in splits.values() for _, named in split for name, _ in named})
    augmentation = {"zoom": cfg.zoom, "min_crop": cfg.crop.min_scale if cfg.get("crop") else None}
    loaders = {
        name: DataLoader(
            images.Labelled(items, classes, cfg.size, **(augmentation if name == "train" else {})),
            8,
            collate_fn=images.collate,
        )
        for name, items in splits.items()
    }
    net = SSD(classes, cfg.size, cfg.anchors, cfg.ratios)
    opt = torch.optim.AdamW(net.parameters(), weight_decay=cfg.weight_decay, fused=True)
    run.keep(net=net, opt=opt)

    def loss(batch):
        error = torch.stack(list(map(net.loss, net(batch[0]), batch[1]))).mean()
        if not cfg.get("regularizer"):
            return error
        # Only its gradient joins the loss, so that runs with other regularizers have comparable losses.
        penalty = recipe.penalty(net, cfg.regularizer)
        return {"loss": error + (penalty - penalty.detach()), "penalty": penalty}

    def score(metric, batch):
        for output, objects, index in zip(net(batch[0]), *batch[1:], strict=True):
            metric.update(index, net.detections(output, **cfg.nms), objects)

    for name, declare in (("val", run.validate), ("test", run.test)):
        if name in loaders:
            declare(name, loaders[name], partial(score, metric := MeanAveragePrecision()), metrics={"map50": metric})
    for batch in run.batches(loaders["train"]):
        opt.param_groups[0]["lr"] = recipe.rate(cfg, run.step, run.progress)
        run.update(opt, loss, batch)
        run.log(lr=opt.param_groups[0]["lr"])
