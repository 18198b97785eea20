"""The batches and seeds that the manual promises, worked out with no runner code."""

import hashlib
import itertools
import random

import numpy as np
import torch
from torch.utils import data as torch_data

from oracle.trial import BATCH


def derive(*parts):
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") // 2


def seed(*parts):
    number = derive(*parts)
    random.seed(number)
    np.random.seed(number // 2**31)
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(number)


def as_loader(data):
    if isinstance(data, torch_data.DataLoader):
        return data
    return torch_data.DataLoader(torch_data.TensorDataset(*data) if isinstance(data, tuple) else data, BATCH)


def chunks(items, size):
    items = list(items)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _own_sampler(loader):
    """One that does more than visit each sample once."""
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        return loader.batch_sampler
    sampler = loader.batch_sampler.sampler
    ordinary = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.DistributedSampler)
    return None if type(sampler) in ordinary and not getattr(sampler, "replacement", False) else sampler


def _read(dataset, places, lap_seed):
    """`places` are pairs of a place in the lap and an index."""
    if hasattr(dataset, "__getitems__") and not isinstance(dataset, torch_data.Subset | torch_data.StackDataset):
        seed(lap_seed, places[0][0])
        return dataset.__getitems__([index for _, index in places])
    samples = []
    for place, index in places:
        seed(lap_seed, place)
        samples.append(dataset[index])
    return samples


class Lap:
    """One rank's batches in one epoch. Each comes with its size and the global batch's."""

    def __init__(self, data, trial, rank, number, recorded=None):
        self.loader, self.trial, self.rank, self.number = as_loader(data), trial, rank, number
        self.recorded = recorded
        self.is_stream = isinstance(self.loader.dataset, torch_data.IterableDataset)
        self.plan = self._plan()

    def __len__(self):
        return len(self.plan)

    def __iter__(self):
        for at, items in enumerate(self.plan):
            mine = [items[each] for each in np.array_split(range(len(items)), self.trial.workers)[self.rank]]
            if self.recorded is not None:
                yield self.recorded[self.number * len(self) + at], len(mine), len(items)
                continue
            if not self.is_stream:
                mine = _read(self.loader.dataset, mine, derive(self.trial.seed, "sample", self.number))
            yield self.loader.collate_fn(mine), len(mine), len(items)

    def _plan(self):
        """The global batches: of a stream its samples, and otherwise their places and indices."""
        if self.is_stream:
            return self._batched(self._streamed())
        sampler = _own_sampler(self.loader)
        order = self._order() if sampler is None else self._drawn(sampler)
        batches = order if sampler is self.loader.batch_sampler else self._batched(order)
        places = itertools.count()
        return [[(next(places), index) for index in batch] for batch in batches]

    def _batched(self, items):
        return [batch for batch in chunks(items, BATCH) if len(batch) == BATCH or not self.trial.drop_last]

    def _order(self):
        size = len(self.loader.dataset)
        if not self.trial.shuffle:
            return range(size)
        key = divmod(derive(self.trial.seed, "order", self.number), 2**32)
        return np.random.RandomState(key).permutation(size).tolist()

    def _drawn(self, sampler):
        parts = (self.trial.seed, "sampler", self.number)
        seed(*parts)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self.number)
        if getattr(sampler, "generator", None) is not None:
            sampler.generator.manual_seed(derive(*parts))
        return list(sampler)

    def _streamed(self):
        dataset = self.loader.dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self.number)
        if not self.loader.num_workers:
            return list(dataset)
        stock = torch_data.DataLoader(dataset, BATCH, num_workers=self.loader.num_workers, collate_fn=list)
        return [sample for batch in stock for sample in batch]


def scoring_batches(data, set_seed):
    """A whole validation set in order, each batch with its size."""
    loader = as_loader(data)
    is_stream = isinstance(loader.dataset, torch_data.IterableDataset)
    items = loader.dataset if is_stream else enumerate(range(len(loader.dataset)))
    for number, chunk in enumerate(chunks(items, loader.batch_size)):
        batch = loader.collate_fn(chunk if is_stream else _read(loader.dataset, chunk, set_seed))
        seed(set_seed, "batch", number)
        yield batch, len(chunk)


def micro_batches(batch, size, most):
    if not most or size <= most:
        return [(batch, size)]
    return [(_cut(batch, slice(start, start + most)), min(most, size - start)) for start in range(0, size, most)]


def _cut(batch, part):
    """A batch here is a dict or a pair of fields, and a field is a tensor or a list with an item for each sample."""
    if isinstance(batch, dict):
        return {key: field[part] for key, field in batch.items()}
    return [field[part] for field in batch]
