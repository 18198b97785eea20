"""SSD on a pretrained ResNet-18."""

import math
from functools import partial

import images
import labels
import torch
from precision import MeanAveragePrecision
from ssd import SSD
from torch.utils.data import DataLoader


def main(run, cfg):
    splits = labels.splits(cfg.data)
    classes = cfg.classes or sorted({name for split in splits.values() for _, named in split for name, _ in named})
    loaders = {
        name: DataLoader(
            images.Labelled(items, classes, cfg.size, cfg.zoom if name == "train" else None),
            8,
            collate_fn=images.collate,
        )
        for name, items in splits.items()
    }
    net = SSD(classes, cfg.size, cfg.anchors, cfg.ratios)
    opt = torch.optim.AdamW(net.parameters(), weight_decay=cfg.weight_decay, fused=True)
    run.keep(net=net, opt=opt)

    def loss(batch):
        return torch.stack(list(map(net.loss, net(batch[0]), batch[1]))).mean()

    def score(metric, batch):
        for output, objects, index in zip(net(batch[0]), *batch[1:], strict=True):
            metric.update(index, net.detections(output, **cfg.nms), objects)

    for name, declare in (("val", run.validate), ("test", run.test)):
        if name in loaders:
            declare(name, loaders[name], partial(score, metric := MeanAveragePrecision()), metrics={"map50": metric})
    for batch in run.batches(loaders["train"]):
        opt.param_groups[0]["lr"] = cfg.lr * min(1, (run.step + 1) / 25) * (1 + math.cos(math.pi * run.progress)) / 2
        run.update(opt, loss, batch)
        run.log(lr=opt.param_groups[0]["lr"])
