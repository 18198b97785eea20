"""The learning rate at each step, and the penalty on the weights."""

import math

import torch

import runner

NORMS = {"L1": torch.abs, "L2": torch.square}


def check(cfg) -> None:
    schedule, regularizer, crop = (cfg.get(key) for key in ("schedule", "regularizer", "crop"))
    for name, keys in (
        ("schedule", {"min_lr", "soft_start", "annealing"}),
        ("regularizer", {"type", "weight"}),
        ("crop", {"min_scale"}),
    ):
        if cfg.get(name) is not None and not (hasattr(cfg[name], "keys") and set(cfg[name]) == keys):
            raise runner.ConfigError(f"params.{name} is a mapping with the keys {', '.join(sorted(keys))}.")
    if schedule and not 0 < schedule.min_lr <= cfg.lr:
        raise runner.ConfigError(f"params.schedule.min_lr is {schedule.min_lr}: expected above 0 and up to params.lr.")
    if schedule and not 0 <= schedule.soft_start <= schedule.annealing <= 1:
        raise runner.ConfigError("params.schedule needs 0 <= soft_start <= annealing <= 1.")
    if regularizer and (regularizer.type not in NORMS or regularizer.weight < 0):
        raise runner.ConfigError("params.regularizer needs the type L1 or L2, and a weight of 0 or more.")
    if crop and not 0 <= crop.min_scale <= 1:
        raise runner.ConfigError(f"params.crop.min_scale is {crop.min_scale}: expected a share from 0 to 1.")


def rate(cfg, step: int, progress: float) -> float:
    """A short warm-up and a cosine, unless there is a `schedule`."""
    schedule = cfg.get("schedule")
    if not schedule:
        return cfg.lr * min(1, (step + 1) / 25) * (1 + math.cos(math.pi * progress)) / 2
    depth = 0.0  # on a log scale, from 0 at the highest rate to 1 at the lowest
    if progress < schedule.soft_start:
        depth = 1 - progress / schedule.soft_start
    elif progress > schedule.annealing:
        depth = (progress - schedule.annealing) / (1 - schedule.annealing)
    return cfg.lr * (schedule.min_lr / cfg.lr) ** depth


def penalty(net: torch.nn.Module, regularizer) -> torch.Tensor:
    """Over the kernels that train. Biases and BatchNorm are left alone."""
    kernels = [each for each in net.parameters() if each.requires_grad and each.ndim > 1]
    norm = NORMS[regularizer.type]
    return regularizer.weight * torch.stack([norm(each).sum() for each in kernels]).sum()
