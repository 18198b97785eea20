"""A raw loop with everything that makes a resume hard."""

import time

import kit
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader


def main(run, cfg):
    net = kit.network(cfg.noisy)
    opt = getattr(torch.optim, cfg.optimizer)(net.parameters(), lr=cfg.lr, fused=cfg.fused)
    run.keep(net=net, opt=opt)
    decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
    run.keep(decay=decay)

    def loss(batch):
        return kit.loss(net, batch, run.step + 1, cfg.memory)

    def scores(batch):
        features, labels, indices = batch
        kit.fault(run.step, "validation")
        return {"loss": F.cross_entropy(net(features), labels), "index": indices.double().mean()}

    run.validate("val", DataLoader(kit.Points(cfg.val_size, cfg.noisy, seed=1), batch_size=8), scores)
    loader = DataLoader(kit.Points(cfg.size, cfg.noisy), batch_size=12, num_workers=cfg.loaders)
    for _ in run.epochs():
        for batch in run.batches(loader):
            run.update(opt, loss, batch)
            run.log(lr=opt.param_groups[0]["lr"])
            time.sleep(cfg.delay)
        decay.step()
