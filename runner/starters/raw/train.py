"""Tell two spirals apart. Replace the data and the network with your own."""

import torch
from torch import nn
from torch.nn import functional as F


def spirals(count):
    radius, label = torch.rand(count), torch.randint(2, (count,))
    angle = 6 * radius + torch.pi * label + 0.2 * torch.randn(count)
    return (radius + 0.2)[:, None] * torch.stack([angle.cos(), angle.sin()], 1), label


def main(run, cfg):
    train_set, val_set = spirals(2048), spirals(500)
    net = nn.Sequential(
        nn.Linear(2, cfg.width),
        nn.ReLU(),
        nn.Linear(cfg.width, cfg.width),
        nn.ReLU(),
        nn.Linear(cfg.width, 2),
    )
    opt = torch.optim.AdamW(net.parameters(), lr=cfg.lr, fused=True)
    run.keep(net=net, opt=opt)

    def loss(batch):
        points, labels = batch
        return F.cross_entropy(net(points), labels)

    def scores(batch):
        points, labels = batch
        return {"acc": (net(points).argmax(1) == labels).float().mean()}

    run.validate("val", val_set, scores)

    for batch in run.batches(train_set):
        run.update(opt, loss, batch)
