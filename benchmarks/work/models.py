"""Networks with random data of the right shape, each trained in three ways. Every step notes the time.

A worker leaves its times in times-RANK.json, in the working folder.
"""

import importlib
import json
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import runner


def mlp(width):
    """Four hidden layers, on a CPU."""
    hidden = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))


def cnn(width):
    """Fashion-MNIST's reference network."""
    body = (
        each for a, b in ((1, 32), (32, 64)) for each in (nn.Conv2d(a, b, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    )
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(3136, width), nn.ReLU(), nn.Dropout(0.4), nn.Linear(width, 10))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = (each.unflatten(2, (6, -1)).transpose(1, 2) for each in self.mix(x).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """11M parameters at width 384."""

    def __init__(self, width):
        super().__init__()
        self.tokens, self.places = nn.Embedding(65, width), nn.Parameter(torch.zeros(256, width))
        self.rest = nn.Sequential(*(Block(width) for _ in range(6)), nn.LayerNorm(width), nn.Linear(width, 65))

    def forward(self, tokens):
        return self.rest(self.tokens(tokens) + self.places)


NETS = {"mlp": mlp, "cnn": cnn, "gpt": GPT}


@runner.cached
def data(model, samples):
    if model == "gpt":
        return torch.randint(65, (samples, 256)), torch.randint(65, (samples, 256))
    return torch.randn(samples, *((64,) if model == "mlp" else (1, 28, 28))), torch.randint(10, (samples,))


def loss(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, -2), batch[1].flatten())


def optimizer(net, lr):
    return torch.optim.AdamW(net.parameters(), lr, fused=True)


class Stopwatch:
    """A GPU is waited for only at every hundredth step, as a loop that logs would."""

    def __init__(self):
        self.times = []

    def __call__(self):
        if torch.cuda.is_initialized() and len(self.times) % 100 == 0:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def store(self):
        Path(f"times-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(self.times))


def raw(run, cfg):
    net, watch = NETS[cfg.model](cfg.width), Stopwatch()
    run.keep(net=net)
    run.keep(opt=(opt := optimizer(net, cfg.lr)))
    if cfg.ballast:
        run.keep(ballast=nn.ParameterList(torch.rand(1 << 20) for _ in range(cfg.ballast // 4)))
    for batch in run.batches(data(cfg.model, cfg.samples)):
        run.update(opt, lambda batch: loss(net, batch), batch)
        watch()
        if run.step == cfg.get("pause_at"):
            time.sleep(15)
    watch.store()


def bare(cfg):
    """Its batches are indexed as the runner's are, which is faster than a DataLoader."""
    device = cfg.device
    net, watch = NETS[cfg.model](cfg.width).to(device), Stopwatch()
    opt, tensors = optimizer(net, cfg.lr), [each.to(device) for each in data(cfg.model, cfg.samples)]
    while len(watch.times) < cfg.steps:
        for rows in torch.randperm(cfg.samples, device=device).split(cfg.batch)[: cfg.steps - len(watch.times)]:
            opt.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                value = loss(net, [each.index_select(0, rows) for each in tensors])
            value.backward()
            opt.step()
            watch()
    watch.store()


def bare_graph(cfg):
    """An expert's loop: the whole step is captured by hand, with no guard, log or check."""
    net, watch = NETS[cfg.model](cfg.width).cuda(), Stopwatch()
    opt = torch.optim.AdamW(net.parameters(), cfg.lr, fused=True, capturable=True)
    tensors, chosen = [each.cuda() for each in data(cfg.model, cfg.samples)], torch.arange(cfg.batch, device="cuda")

    def step():
        opt.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(net, [each.index_select(0, chosen) for each in tensors])
        value.backward()
        opt.step()

    for _ in range(3):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    while len(watch.times) < cfg.steps:
        for rows in torch.randperm(cfg.samples, device="cuda").split(cfg.batch)[: cfg.steps - len(watch.times)]:
            chosen.copy_(rows)
            graph.replay()
            watch()
    watch.store()


def in_turns(run, cfg):
    """Twenty steps of ours, then twenty of a bare loop on a twin, so that a machine's drift cancels."""
    net, twin = (NETS[cfg.model](cfg.width) for _ in range(2))
    run.keep(net=net, opt=(opt := optimizer(net, cfg.lr)))
    twin = nn.parallel.DistributedDataParallel(twin) if run.world_size > 1 else twin
    other, tensors, watch = optimizer(twin, cfg.lr), data(cfg.model, cfg.samples), Stopwatch()
    for batch in run.batches(tensors):
        run.update(opt, lambda batch: loss(net, batch), batch)
        if run.step % 20 == 0:
            watch()
            for rows in torch.randint(cfg.samples, (20, cfg.batch // run.world_size)):
                other.zero_grad()
                loss(twin, [each[rows] for each in tensors]).backward()
                other.step()
            watch()
    watch.store()


class Rows:
    """A batch is one indexing, as the runner would make of a TensorDataset, so that the peer has that gain too."""

    def __init__(self, tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return [each[index] for each in self.tensors]

    def __getitems__(self, indices):
        return self[torch.tensor(indices)]


def timing(watch, package="pytorch_lightning"):
    class Timing(importlib.import_module(package).Callback):
        def on_train_batch_end(self, *args):
            watch()

    return Timing()


def lightning_parts(cfg, package="pytorch_lightning"):
    pl = importlib.import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = NETS[cfg.model](cfg.width)

        def training_step(self, batch):
            self.log("loss", value := loss(self.net, batch))
            return value

        def on_fit_start(self):
            if self.device.type == "cuda":  # Lightning builds its DDP on another stream, and does not wait for that
                torch.cuda.synchronize()

        def configure_optimizers(self):
            return optimizer(self, cfg.lr)

    options = {"num_workers": cfg.loaders, "persistent_workers": cfg.loaders > 0, "pin_memory": cfg.device == "cuda"}
    return Module(), DataLoader(Rows(data(cfg.model, cfg.samples)), cfg.batch, True, collate_fn=list, **options)


def through_runner(run, cfg):
    run.fit(*lightning_parts(cfg), callbacks=[timing(watch := Stopwatch())])
    watch.store()


def plain_lightning(cfg, package="pytorch_lightning", callbacks=(), **options):
    pl = importlib.import_module(package)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    precision = "bf16-mixed" if cfg.device == "cuda" else "32-true"
    trainer = pl.Trainer(
        **{"accelerator": cfg.device, "devices": 1, "precision": precision} | quiet | options,
        max_steps=cfg.steps,
        callbacks=[*callbacks, timing(watch := Stopwatch(), package)],
    )
    trainer.fit(*lightning_parts(cfg, package))
    watch.store()


def stall(cfg):
    state, watch = [torch.rand(1 << 20, device=cfg.device) for _ in range(cfg.ballast // 4)], Stopwatch()
    watch()
    torch.save(state, "state.pt")
    watch()
    watch.store()


if __name__ == "__main__":
    import sys
    from types import SimpleNamespace

    torch.set_num_threads(1)
    globals()[sys.argv[1]](SimpleNamespace(**json.loads(sys.argv[2])))
