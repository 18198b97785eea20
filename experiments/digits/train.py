"""Handwritten digits with a plain PyTorch loop."""

import torch
from digits import network, splits
from torch.nn import functional as F


def main(run, cfg):
    train_set, val_set = splits()
    net = network(cfg.width)
    opt = torch.optim.AdamW(net.parameters(), lr=cfg.lr, fused=True)
    decay = torch.optim.lr_scheduler.ExponentialLR(opt, cfg.decay)
    run.keep(net=net, opt=opt, decay=decay)

    def loss(batch):
        images, labels = batch
        return F.cross_entropy(net(images), labels)

    def scores(batch):
        images, labels = batch
        return {"acc": (net(images).argmax(1) == labels).float().mean()}

    run.validate("val", val_set, scores)

    for _ in run.epochs():
        for batch in run.batches(train_set):
            run.update(opt, loss, batch)
        decay.step()
