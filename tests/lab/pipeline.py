"""A regression on a Ray Data pipeline, in either trainer."""

import os

import kit
import numpy as np
import torch

HELD_OUT = 23


def features(batch):
    ids = batch["id"]
    x = np.stack([np.sin(ids), np.cos(ids)], axis=1).astype(np.float32)
    return {"id": ids, "x": x, "y": x[:, 0] - 2 * x[:, 1], "name": np.array([f"row {each}" for each in ids], object)}


class Features:
    def __call__(self, batch):
        return features(batch)


def loss(net, batch, step):
    assert list(batch["name"]) == [f"row {each}" for each in batch["id"].tolist()]
    kit.note("batch", [step, batch["id"].tolist(), str(batch["x"].device.type)])
    kit.fault(step)
    return (net(batch["x"])[:, 0] - batch["y"]).square().mean()


def scores(batch):
    kit.note("scored", batch["id"].tolist())
    return {"square": batch["id"].double().square().mean()}


def network():
    return torch.nn.Linear(2, 1)


def raw(run, data, held_out):
    net = network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    run.validate("val", held_out, scores)
    run.test("test", held_out, scores)
    for batch in run.batches(data):
        run.update(opt, lambda batch: loss(net, batch, run.step), batch)


def lightning(run, data, held_out):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def train_dataloader(self):
            return data

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch):
            return loss(self.net, batch, run.step)

        def validation_step(self, batch):
            self.log("val/square", scores(batch)["square"], batch_size=len(batch["id"]))

        def test_step(self, batch):
            self.log("test/square", scores(batch)["square"], batch_size=len(batch["id"]))

    run.fit(Module(), val_dataloaders=held_out, test_dataloaders=[held_out])


TRAINERS = {"raw": raw, "lightning": lightning}


def main(run, cfg):
    import ray.data

    from runner.cluster.data import waiting

    if os.path.exists("impatient"):
        waiting._FIRST_SECONDS = 3
    folder, bad_row = os.getcwd(), cfg.bad_row

    def check(batch):
        with open(f"{folder}/made", "a") as made:
            made.write("".join(f"{each}\n" for each in batch["id"]))
        if bad_row in batch["id"]:
            raise ValueError(f"row {bad_row} is corrupt")
        return batch

    data = ray.data.range(cfg.rows).randomize_block_order(seed=ray.data.RandomSeedConfig(cfg.seed)).map_batches(check)
    if cfg.pool:
        data = data.map_batches(Features, compute=ray.data.ActorPoolStrategy(size=cfg.pool))
    else:
        data = data.map_batches(features)
    held_out = ray.data.range(HELD_OUT, override_num_blocks=3).map_batches(features)
    TRAINERS[cfg.trainer](run, data, held_out)
