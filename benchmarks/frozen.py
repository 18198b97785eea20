"""The size of a later checkpoint with `checkpoint.frozen: once`, beside what trains and its optimizer's state."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import runner

MOST = 2.0
STEPS = 6
CONFIG = """
main: {main}
train: {{length: {steps}steps, batch_size: 2}}
checkpoint: {{every: 1steps, frozen: {frozen}}}
params: {{model: {model}}}
"""
OPTIMIZERS = []  # of the runs, which train in this process


class Head(pl.LightningModule):
    """8 KB train, with no optimizer state."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2000, 2000).requires_grad_(False), nn.Linear(2000, 1))
        self.data = torch.randn(16, 2000)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        OPTIMIZERS.append(torch.optim.SGD(self.net[1].parameters(), lr=1e-4))
        return OPTIMIZERS[-1]


class Lora(pl.LightningModule):
    """An adapter of rank 4 on a model of DistilGPT2's shape, with random weights."""

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        self.net = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
        self.data = torch.randint(1000, (16, 4))

    def training_step(self, batch):
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self):
        OPTIMIZERS.append(torch.optim.AdamW([each for each in self.parameters() if each.requires_grad]))
        return OPTIMIZERS[-1]


MODELS = {"head": Head, "lora": Lora}


def raw(run, cfg):
    module = MODELS[cfg.model]()
    opt = module.configure_optimizers()
    run.keep(net=module.net, opt=opt)
    for batch in run.batches((module.data,)):
        run.update(opt, lambda batch: module.training_step(batch[0]), batch)


def lightning(run, cfg):
    module = MODELS[cfg.model]()
    run.fit(module, DataLoader(module.data))


def measure(model, trainer, frozen):
    """The bytes of the last checkpoint and of what trains, and the run's seconds."""
    import frozen as module  # as the runner imports it

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        Path("config.yaml").write_text(CONFIG.format(main=f"frozen:{trainer}", steps=STEPS, frozen=frozen, model=model))
        began = time.process_time()
        run = runner.train("config.yaml")
        seconds = time.process_time() - began
        stored = sum(file.stat().st_size for file in (run.dir / run.checkpoints[-1].folder).iterdir())
    optimizer = module.OPTIMIZERS.pop()
    trained = [each for group in optimizer.param_groups for each in group["params"]]
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    return stored, sum(each.nbytes for each in trained + state), seconds


def main():
    Lora()  # its imports would count against the first run
    print("model  trainer     trains (B)   always (B)   once (B)   ratio   CPU seconds, always and once")
    ratios = {}
    for model in MODELS:
        for trainer in ("raw", "lightning"):
            always, _, before = measure(model, trainer, "always")
            once, trained, after = measure(model, trainer, "once")
            ratios[model, trainer] = once / trained
            sizes = f"{trained:>12,} {always:>12,} {once:>10,}"
            print(f"{model:<6} {trainer:<9} {sizes} {once / trained:>7.2f}   {before:.1f}  {after:.1f}")
    missed = [" ".join(case) for case, ratio in ratios.items() if ratio > MOST]
    if missed:
        sys.exit(f"Above {MOST} times what trains: {', '.join(missed)}")


if __name__ == "__main__":
    main()
