"""The experiments that the tests of `runner.Shards` share. An item is a range of sample numbers."""

import itertools
import os
import random
from collections import Counter
from pathlib import Path

import kit
import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import runner

LENGTHS = [7, 0, 12, 3, 1, 9, 5, 0, 11, 2, 6, 8]  # 64 samples: five batches of 12, and one of 4
POINTS = kit.Points(2000)
DEFAULTS = {"lengths": LENGTHS, "shuffle": 16, "form": "bare", "noisy": False, "val": None, "leave_at": None}


def items(lengths):
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def read(item):
    kit.note("opened", item)
    for index in range(*item):
        kit.fault(index, "read", as_rank=0)
        kit.note("read", index)
        yield POINTS[index]


def decode(sample):
    features, label, index = sample
    if Path(f"undecodable-{index}").exists():
        raise ValueError("not a picture")
    noise = float(torch.rand(())) + random.random() + np.random.rand()
    kit.note("decoded", [index, noise, os.getpid()])
    return features + 0.05 * noise, label, index


def read_held_out(item):
    for index in range(*item):
        kit.note("read to score", index)
        yield index


def decode_held_out(index):
    kit.note("decoded to score", index)
    return POINTS.features[index] + 0.05 * torch.randn(4), index


def loaders():
    """Outside the config, so that it can change within a run."""
    return int(Path("loaders").read_text()) if Path("loaders").exists() else 0


def data(cfg):
    lengths = list(cfg.lengths)
    if Path("reversed").exists():
        lengths.reverse()
    shards = runner.Shards(items(lengths), lambda item: read(item), decode, cfg.shuffle)  # a new `read` each time
    if cfg.form == "stream":
        return runner.Stream(shards)
    if cfg.form == "loader" or loaders():
        return DataLoader(shards, batch_size=12, num_workers=loaders(), drop_last=True)
    return shards


def held_out(cfg):
    shards = runner.Shards(items(cfg.val), read_held_out, decode_held_out, shuffle=8)
    return shards if cfg.form == "bare" else DataLoader(shards, batch_size=5, num_workers=loaders())


def scores(net, batch):
    features, indices = batch
    kit.note("scored", indices.tolist())
    return {"index": indices.double().mean(), "noise": features.double().mean(), "output": net(features).mean()}


def raw(run, cfg):
    net = kit.network(cfg.noisy)
    opt = torch.optim.Adam(net.parameters(), lr=0.01)
    run.keep(net=net, opt=opt)
    if cfg.val:
        run.validate("val", held_out(cfg), lambda batch: scores(net, batch))
        run.test("test", held_out(cfg), lambda batch: scores(net, batch))
    for _ in run.epochs():
        for batch in run.batches(data(cfg)):
            run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
            kit.note("weights", [run.step + 1, net[0].weight.detach().sum().item()])
            if run.step_in_epoch + 1 == cfg.leave_at:
                break


class Module(pl.LightningModule):
    def __init__(self, noisy):
        super().__init__()
        self.net = kit.network(noisy)

    def training_step(self, batch):
        self.log("loss", loss := kit.loss(self.net, batch, self.global_step + 1))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Scored(Module):
    def validation_step(self, batch):
        self.log_dict({f"val/{key}": value for key, value in scores(self.net, batch).items()})


def lightning(run, cfg):
    if cfg.val:
        run.fit(Scored(cfg.noisy), data(cfg), val_dataloaders=held_out(cfg), num_sanity_val_steps=0)
    else:
        run.fit(Module(cfg.noisy), data(cfg))


def train(lab, trainer="raw", overrides="", *, ranks=1, fork=False, **params):
    main = globals()[trainer] if isinstance(trainer, str) else trainer
    return lab.train(main, overrides, ranks=ranks, fork=fork, params=DEFAULTS | params)


def steps(lab):
    """The samples of each global batch, from a run that did no step twice."""
    return [indices for _, indices in sorted(lab.global_batches().items())]


def flat(batches):
    return [index for batch in batches for index in batch]


def counts(lab, topic):
    return Counter(each[0] if isinstance(each, list) else each for each in lab.notes(topic))
