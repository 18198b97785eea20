"""Noticing and undoing what code has collected."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from runner.introspection.holdings import Holdings
from runner.introspection.walk import Part

calls = 0


class Meter:
    total = 0.0


@dataclasses.dataclass(slots=True)
class Rows:
    """It looks like a data set, and has no `__dict__`."""

    count: int = 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index


class Attention(nn.Linear):
    def forward(self, x):
        self.weights = super().forward(x)
        self.bias_cache = {len(x): self.bias * 2}


class Gatherer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.zeros(0, 2)

    def forward(self, x):
        self.rows = torch.cat([self.rows, x])


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.outputs = [1]
        self.by_class = collections.defaultdict(list, {at: [] for at in range(1000)})
        self.ids = {1}
        self.meter = Meter()
        self.rows = Rows()
        self.cells = torch.tensor([float("nan"), 0])
        self.array = np.zeros(2)
        self.words = np.full(2, "", dtype=object)
        self.frame = pd.DataFrame({"loss": [float("nan"), 0]})
        self.data = torch.utils.data.TensorDataset(torch.zeros(2))
        self.data.results = []
        self.dice = random.Random(0)
        self.norm = nn.BatchNorm1d(2)
        self.attention = Attention(2, 2)
        self.attention.seen = torch.zeros(0, 2)
        self.gatherer = Gatherer()

    def count(self):
        global calls
        calls += 1

    def held(self):
        plain = self.outputs, self.by_class, self.ids, vars(self.meter), self.array, self.dice.getstate()
        plain += self.words, self.frame, self.data.results, self.attention.seen
        return repr([*plain, self.rows, self.cells, self.state_dict(), self.gatherer.rows, sorted(vars(self))])


ROWS = torch.tensor([[1.0, 2], [3, 5]])
CHANGES = {
    "Owner.outputs": lambda owner: owner.outputs.append(2),
    "Owner.by_class[999]": lambda owner: owner.by_class[999].append(2),
    "Owner.by_class": lambda owner: owner.by_class["new"].append(2),
    "Owner.ids": lambda owner: owner.ids.add(2),
    "Owner.meter.total": lambda owner: setattr(owner.meter, "total", 1.0),
    "Owner.rows.count": lambda owner: setattr(owner.rows, "count", 1),
    "Owner.last": lambda owner: setattr(owner, "last", ROWS),
    "Owner.cells": lambda owner: owner.cells.data.add_(1),
    "Owner.array": lambda owner: owner.array.fill(1),
    "Owner.words": lambda owner: owner.words.fill("seen"),
    "Owner.frame": lambda owner: owner.frame.fillna(1, inplace=True),
    "Owner.data.results": lambda owner: owner.data.results.append(1),
    "Owner.attention.seen": lambda owner: setattr(owner.attention, "seen", ROWS),
    "Owner.dice": lambda owner: owner.dice.random(),
    "Owner.norm.running_mean": lambda owner: owner.norm(ROWS),
    "Owner.gatherer.rows": lambda owner: owner.gatherer(ROWS),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_and_put_back(name):
    owner = Owner()
    twin = copy.deepcopy(owner)
    before = Holdings([Part("Owner", owner)])
    CHANGES[name](owner)
    assert before.changes()[0] == name and owner.held() != twin.held()
    assert before.put_back() == [] and owner.held() == twin.held()


def test_a_forward_pass_that_leaves_an_activation_or_a_cache_in_its_layer_is_no_change():
    owner = Owner().eval()
    before = Holdings([Part("Owner", owner)])
    owner.attention(owner.norm(ROWS))
    assert before.changes() == []


def test_what_cannot_be_put_back_is_named():
    owner = Owner()
    owner.large = torch.zeros(5_000_000)
    owner.by_query = [[] for _ in range(20_001)]
    before = Holdings([Part("Owner", owner)])
    owner.by_query[7].append(1)
    owner.count()
    owner.large[7] = 1
    assert before.put_back() == ["Owner.large", "Owner.by_query", "calls"]
