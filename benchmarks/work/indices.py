"""A set of any length that holds nothing. A run leaves its seconds to the first step and its memory in cost.json."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, Subset

import runner


class Indices(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index / self.size


class Cost:
    def __init__(self):
        self.began = time.monotonic()
        self.times = []

    def note_step(self):
        self.times.append(time.monotonic() - self.began)

    def write(self):
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        Path("cost.json").write_text(json.dumps({"first": self.times[0], "last": self.times[-1], "bytes": peak}))


def data_of(run, cfg):
    data = Indices(cfg.samples)
    if cfg.form == "loader":
        return DataLoader(data, batch_size=cfg.batch, shuffle=True, drop_last=True, num_workers=1)
    if cfg.form == "per_rank":
        return runner.Stream(Subset(data, range(run.rank, len(data), run.world_size)), per_rank=True)
    return data


def raw(run, cfg):
    net = torch.nn.Linear(1, 1)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    cost = Cost()
    run.keep(net=net, opt=opt)
    for batch in run.batches(data_of(run, cfg)):
        cost.note_step()
        run.update(opt, lambda batch: net(batch.float()[:, None]).square().mean(), batch)
    cost.write()


def lightning(run, cfg):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            cost.note_step()
            return self.net(batch.float()[:, None]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    cost = Cost()
    run.fit(Module(), data_of(run, cfg))
    cost.write()
