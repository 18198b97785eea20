"""A run for the page's tests, whose curves, pictures and fate they can dictate."""

import math
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import runner

HOSTILE = "</script><img src=x onerror=alert(1)><b>$x$ %{y} &amp;"


class Samples(torch.utils.data.Dataset):
    def __init__(self, hangs):
        self.hangs = hangs

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if self.hangs and index == 17:
            time.sleep(3600)  # the line that hangs
        return torch.ones(1)


def broken(step):
    return {
        "once": math.nan if step == 5 else step,
        "stretch": math.inf if 4 <= step <= 7 else step,
        "always": math.nan,
        "signed": -1.0 if step in (3, 4) else step,
    }


def pictures(step):
    """Noise, which no PNG shrinks: about 750 kB each. Its width tells the step."""
    return {key: runner.Image(torch.rand(3, 500, 500 + step)) for key in ("first", "second")}


def hostile(step):
    print(HOSTILE)
    picture = runner.Image(torch.ones(4, step), HOSTILE)
    media = {"words": runner.Text(HOSTILE), "film": runner.Video(torch.rand(2, 4, 4)), f"{HOSTILE} picture": picture}
    return media | {HOSTILE: step, "constructor": step, "__proto__": step, "spread": runner.Histogram(torch.randn(9))}


def main(run, cfg):
    run.keep(net=torch.nn.Linear(1, 1))
    run.validate("val", (torch.zeros(2, 1),), lambda batch: {"acc": cfg.score - cfg.gap / run.step})
    more = {"broken": broken, "pictures": pictures, "hostile": hostile, "plain": lambda step: {}}[cfg.logs]
    for _ in run.batches(DataLoader(Samples(cfg.hangs), num_workers=2 if cfg.hangs else 0)):
        step = run.step + 1
        if Path(f"fail-{run.dir.name}").exists():
            raise ValueError("the bug from the terminal")
        while cfg.spins and step == 7:
            pass
        run.log(loss=cfg.lr + 1 / step, **more(step))
        if cfg.delay:
            run.log(picture=runner.Image(torch.ones(4, step)))
            print(f"line {step}")
            time.sleep(cfg.delay)
