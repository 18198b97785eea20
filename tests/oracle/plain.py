"""`run` in plain PyTorch: what a program's author would have written by hand. It saves and restores nothing."""

import contextlib
import copy
import math
from collections import defaultdict

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.utils import _pytree as pytree

from oracle import draws, stock
from oracle.trial import period


class PlainRun:
    def __init__(self, trial, rank=0, recorded=None):
        self.trial, self.recorded = trial, recorded
        self.rank, self.world_size, self.is_main = rank, trial.workers, rank == 0
        self.device = torch.device("cuda", rank) if trial.gpus else torch.device("cpu")
        self.step = self.step_in_epoch = self.epoch = 0
        self.scores = {}
        self.weights = None  # at the end
        self.logged = []  # (step, key, value, samples, how): a period's "mean" or "last", or "each" value
        self._kept, self._validations, self._periodic, self._listeners = {}, {}, [], []
        self._in_epochs, self._epoch_steps, self._size, self._total = False, None, 0, 0
        self.seed("set-up")

    def seed(self, *parts):
        draws.seed(self.trial.seed, *parts)

    def lap(self, data, number):
        return draws.Lap(data, self.trial, self.rank, number, self.recorded)

    def keep(self, **named):
        self._kept |= named
        for each in named.values():
            if isinstance(each, nn.Module):
                each.to(self.device)
            elif isinstance(each, nn.Parameter):
                each.data = each.data.to(self.device)

    def parallel(self, module):
        if self.world_size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def gather(self, tensor):
        return torch.cat(torch.distributed.nn.all_gather(tensor)) if self.world_size > 1 else tensor

    def validate(self, name, data, fn, metrics=None):
        self._validations[name] = data, fn, metrics or {}

    def test(self, name, data, fn):
        """A test set here is the validation set, so its scores are known."""

    def every(self, text, fn):
        self._periodic.append((text, fn))

    def after_validation(self, fn):
        self._listeners.append(fn)

    def log(self, **values):
        for key, value in values.items():
            self._note(key, value, "last" if self._size else "each")

    def fit(self, module, data=None, **arguments):
        stock.fit(self, module, data, arguments)

    def total_steps(self, data):
        amount, unit = period(self.trial.length)
        return amount * len(self.lap(data, 0)) if unit == "ep" else amount

    @property
    def progress(self):
        amount, unit = period(self.trial.length)
        return self.step / (amount * (self._epoch_steps or 1) if unit == "ep" else amount)

    def epochs(self):
        self._in_epochs = True
        while not self._is_over:
            self.seed("epoch", self.epoch)
            yield self.epoch
            if self.weights is None:  # or the length ended inside this epoch
                self.epoch, self.step_in_epoch = self.epoch + 1, 0
                self._between_steps(ends_epoch=True)

    def batches(self, data):
        for _ in [self.epoch] if self._in_epochs else self.epochs():
            lap = self.lap(data, self.epoch)
            self._epoch_steps = len(lap)
            for batch, self._size, self._total in lap:
                self.seed("step", self.step, self.rank)
                yield self._on_device(batch)
                self.step, self.step_in_epoch, self._size = self.step + 1, self.step_in_epoch + 1, 0
                if self.step_in_epoch < len(lap):
                    self._between_steps(ends_epoch=False)
                if self._is_over:
                    break
            self.seed("after the epoch", self.epoch)

    def update(self, opt, loss_fn, batch):
        optimizers = opt if isinstance(opt, list) else [opt]
        parameters = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        parameters = [p for p in parameters if p.requires_grad]
        for each in optimizers:
            each.zero_grad()
        prefix = self._prefix(optimizers)
        loss = self._backward(loss_fn, batch, parameters, prefix)
        if self.trial.clip:
            self._note(f"{prefix}grad_norm", nn.utils.clip_grad_norm_(parameters, self.trial.clip), "mean", 1)
        for each in optimizers:
            each.step()
        return loss

    def _backward(self, loss_fn, batch, parameters, prefix):
        """Gradient accumulation and data parallelism, as textbooks have them."""
        total, count = 0, None
        for part, size in draws.micro_batches(batch, self._size, self.trial.micro_batch):
            with self._autocast():
                output = loss_fn(part)
            values = dict(output) if type(output) is dict else {"loss": getattr(output, "loss", output)}
            loss = values[f"{prefix}loss"] = values.pop("loss")
            for key, value in values.items():
                mean, weight = (value[0] / value[1], value[1]) if isinstance(value, tuple) else (value, size)
                self._note(key, mean, "mean", weight)
            if isinstance(loss, tuple):
                loss, count = loss[0], (count or 0) + loss[1]
            else:
                loss = loss.float() * (size / self._size) if loss.dtype != torch.float64 else loss * (size / self._size)
            loss.backward()
            total = total + loss.detach()
        if count is None:
            self._add_gradients(parameters, self._size / self._total)
            return total
        if self.world_size > 1:
            dist.all_reduce(count)
        self._add_gradients(parameters, 1 / count)
        return total

    def _add_gradients(self, parameters, weight):
        for parameter in parameters:
            gradients = [None if parameter.grad is None else parameter.grad * weight]
            gradients = [each.to(self.device) for each in self.from_all(gradients[0]) if each is not None]
            parameter.grad = sum(gradients[1:], gradients[0]) if gradients else None

    def from_all(self, value):
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, value))
        return values

    def take_first_ranks_buffers(self, module):
        for buffer in module.buffers() if self.world_size > 1 else ():
            buffer.data.copy_(self.from_all(buffer)[0])

    def _prefix(self, optimizers):
        names = {each: name for name, each in self._kept.items() if isinstance(each, torch.optim.Optimizer)}
        return "" if len(names) == len(optimizers) else "+".join(names[each] for each in optimizers) + "/"

    def _note(self, key, value, how, samples=None):
        value = value.item() if torch.is_tensor(value) else value
        self.logged.append((self.step + bool(self._size), key, value, float(samples or self._size or 1), how))

    def _autocast(self):
        if self.trial.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def _on_device(self, batch):
        return pytree.tree_map_only(torch.Tensor, lambda each: each.to(self.device), batch)

    @property
    def _is_over(self):
        amount, unit = period(self.trial.length)
        return (self.epoch if unit == "ep" else self.step) >= amount

    def _is_due(self, text, ends_epoch):
        amount, unit = period(text)
        return self.step % amount == 0 if unit == "steps" else ends_epoch and self.epoch % amount == 0

    def _between_steps(self, ends_epoch):
        for index, (text, fn) in enumerate(self._periodic):
            if self._is_due(text, ends_epoch):
                self.seed("every", self.step, index)
                fn()
        if self._is_over or self._is_due(self.trial.validate_every, ends_epoch):
            self._validate()
        if self._is_over or self._is_due(self.trial.log_every, ends_epoch):
            self.end_period()
        if self._is_over:
            self.weights = copy.deepcopy(self._tensors())

    def end_period(self):
        self.logged.append((self.step, None, None, None, "period"))

    def _tensors(self):
        tensors = {name: each.detach() for name, each in self._kept.items() if isinstance(each, nn.Parameter)}
        for name, module in self._modules().items():
            tensors |= {f"{name}.{key}": each for key, each in module.state_dict().items() if torch.is_tensor(each)}
        return tensors

    def _modules(self):
        return {name: each for name, each in self._kept.items() if isinstance(each, nn.Module)}

    def _validate(self):
        modules = self._modules().values()
        modes = [(layer, layer.training) for module in modules for layer in module.modules()]
        for module in modules:
            self.take_first_ranks_buffers(module)
            module.eval()
        with torch.no_grad():
            for name, (data, fn, metrics) in self._validations.items():
                self.scores |= {f"{name}/{key}": value for key, value in self._score(name, data, fn, metrics).items()}
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)
        self.log(**self.scores)
        for listener in self._listeners:
            listener(self.scores)

    def _score(self, name, data, fn, metrics):
        """Each rank scores the whole set by itself."""
        sums, counts = defaultdict(list), defaultdict(list)
        for metric in metrics.values():
            metric.to(self.device).reset()
        for batch, size in draws.scoring_batches(data, draws.derive(self.trial.seed, "evaluation", name)):
            with self._autocast():
                output = fn(self._on_device(batch))
            for key, value in output.items():
                total, count = value if isinstance(value, tuple) else (float(value) * size, size)
                sums[key].append(float(total))
                counts[key].append(float(count))
        scores = {key: math.fsum(sums[key]) / math.fsum(counts[key]) for key in sums}
        for key, metric in metrics.items():
            result = metric.compute()
            parts = {f"{key}/{part}": each for part, each in result.items()} if isinstance(result, dict) else None
            scores |= {part: float(each) for part, each in (parts or {key: result}).items()}
        return scores


def history(ranks):
    """The table that the manual's section on logging makes of what each rank has logged: {(step, key): value}."""
    ends = sorted({step for step, *_, how in ranks[0] if how == "period"})
    cells = defaultdict(list)
    for rank, logged in enumerate(ranks):
        for step, key, value, samples, how in logged:
            if how == "each":
                cells[how, step, key] = [each for each in cells[how, step, key] if each[3] != rank]
                cells[how, step, key].append((step, value, 1, rank))
            elif how != "period":
                cells[how, next(end for end in ends if end >= step), key].append((step, value, samples, rank))
    table = {}
    for (how, _, key), entries in sorted(cells.items(), key=lambda cell: cell[0][0] == "each"):
        last = max(step for step, *_ in entries)
        counted = [(value, samples) for step, value, samples, _ in entries if how == "mean" or step == last]
        table[last, key] = math.fsum(value * samples for value, samples in counted) / sum(n for _, n in counted)
    return table
