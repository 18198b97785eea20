"""Caffe's six solvers and seven rate policies, with its arithmetic."""

import math

import torch

import runner

POLICIES = {
    "fixed": lambda s, t: 1.0,
    "step": lambda s, t: s["gamma"] ** (t // s["stepsize"]),
    "multistep": lambda s, t: s["gamma"] ** sum(t >= each for each in s["stepvalue"]),
    "exp": lambda s, t: s["gamma"] ** t,
    "inv": lambda s, t: (1 + s["gamma"] * t) ** -s["power"],
    "poly": lambda s, t: (1 - t / s["max_iter"]) ** s["power"],
    "sigmoid": lambda s, t: (1 + math.tanh(s["gamma"] * (t - s["stepsize"]) / 2)) / 2,  # which cannot overflow
}


def rate(solver, iteration):
    if solver["lr_policy"] == "poly" and iteration >= solver["max_iter"]:
        raise runner.ConfigError(
            "The lr_policy 'poly' ends at max_iter. Raise params.solver.max_iter, not train.length."
        )
    return solver["base_lr"] * POLICIES[solver["lr_policy"]](solver, iteration)


# Each returns what to subtract from a weight. `h` and `v` are its two histories, and `t` counts from 1.
def sgd(s, g, h, v, t):
    """Unlike torch's, the history holds the rate, so a new rate takes effect gradually."""
    return h.mul_(s["momentum"]).add_(g, alpha=s["lr"])


def nesterov(s, g, h, v, t):
    return sgd(s, g, h, v, t).mul(s["momentum"]).add_(g, alpha=s["lr"])


def adagrad(s, g, h, v, t):
    return s["lr"] * g / (h.addcmul_(g, g).sqrt() + s["delta"])


def rmsprop(s, g, h, v, t):
    return s["lr"] * g / (h.lerp_(g * g, 1 - s["rms_decay"]).sqrt() + s["delta"])


def adadelta(s, g, h, v, t):
    change = g * ((v + s["delta"]) / (h.lerp_(g * g, 1 - s["momentum"]) + s["delta"])).sqrt()
    v.lerp_(change * change, 1 - s["momentum"])
    return s["lr"] * change


def adam(s, g, h, v, t):
    correction = math.sqrt(1 - s["momentum2"] ** t) / (1 - s["momentum"] ** t)
    spread = v.mul_(s["momentum2"]).addcmul_(g, g, value=1 - s["momentum2"]).sqrt().add_(s["delta"])
    return torch.div(h.lerp_(g, 1 - s["momentum"]), spread, out=spread).mul_(s["lr"] * correction)


RULES = {"SGD": sgd, "Nesterov": nesterov, "AdaGrad": adagrad, "RMSProp": rmsprop, "AdaDelta": adadelta, "Adam": adam}
PENALTIES = {"L2": lambda weight: weight, "L1": torch.sign}


class Solver(torch.optim.Optimizer):
    def __init__(self, parameters, solver):
        for key, known in (("type", RULES), ("lr_policy", POLICIES), ("regularization_type", PENALTIES)):
            if solver[key] not in known:
                raise runner.ConfigError(f"The solver's {key} is {solver[key]!r}. Known: {', '.join(known)}.")
        for key in {"step": ["stepsize", "gamma"], "multistep": ["gamma"], "exp": ["gamma"]}.get(
            solver["lr_policy"], []
        ):
            if solver[key] <= 0:
                raise runner.ConfigError(f"The lr_policy '{solver['lr_policy']}' needs a positive {key}.")
        super().__init__(parameters, {**solver, "lr": solver["base_lr"]})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state.update(h=torch.zeros_like(weight), v=torch.zeros_like(weight), t=0)
                state["t"] += 1
                gradient = weight.grad
                if group["weight_decay"]:
                    gradient = gradient.add(
                        PENALTIES[group["regularization_type"]](weight), alpha=group["weight_decay"]
                    )
                weight.sub_(RULES[group["type"]](group, gradient, **state))
