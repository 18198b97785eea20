"""A trial whose score the test can dictate: (x - 0.3)^2 plus a term that falls with the step, unless `fate` differs."""

import math
import time

import kit
import torch
from torch.utils.data import DataLoader


def main(run, cfg):
    name = str(run.dir).partition("?")[0].rpartition("/")[2]
    net = torch.nn.Linear(4, 2)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt, ballast=torch.zeros(cfg.ballast))
    kit.note("start", [name, run.step, cfg.to_dict(), time.time()])
    luck = torch.rand(()).item() * cfg.luck

    def loss(batch):
        kit.fault(run.step + 1, name)
        time.sleep(3600 if cfg.fate == "sleep" and run.step else cfg.delay)
        if cfg.fate == "oom":
            raise torch.OutOfMemoryError("out of memory (simulated: there is no GPU to fill)")
        if cfg.fate == "bug":
            raise ValueError("a bug in every step")
        return net(batch[0]).square().mean() * (math.nan if cfg.fate == "diverge" else 1)

    def score(batch):
        value = (cfg.x - 0.3) ** 2 + luck + (abs(run.epoch - 2) if cfg.fate == "peak" else 1 / run.step)
        lost = cfg.fate == "always-nan" or (cfg.fate == "nan first" and run.epoch == 1)
        return {"loss": math.nan if lost else value, "other": -value}

    run.validate("val", (torch.zeros(2, 4),), score)
    for batch in run.batches(DataLoader(kit.Points(8), batch_size=4, num_workers=cfg.loaders)):
        run.update(opt, loss, batch)
