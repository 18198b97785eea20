"""A sample gets the numbers that seeding all three generators before it would give, and is read once."""

import functools
import random
from random import random as chance

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from runner.data import draws, loader, plain
from runner.data.draws import ALL, NONE, NUMPY, PYTHON, TORCH
from runner.data.source import Source
from runner.device.rng import seed_cpu

SIZE = 200
RARE = 131
X = torch.arange(SIZE * 2.0).view(SIZE, 2)


class Drawing:
    """Whatever is done with it draws."""

    def draw(self, *args):
        return random.random() + np.random.rand() + torch.rand(()).item()

    __getitem__ = __call__ = __add__ = __radd__ = __float__ = mean = draw


class Hidden(torch.Tensor):
    def __getitem__(self, index):
        return random.random()


class Base(Dataset):
    transform = None

    def __init__(self, **attributes):
        self.x = X
        self.array = X.numpy()
        self.labels = list(range(SIZE))
        vars(self).update(attributes)

    def __len__(self):
        return SIZE

    def noise(self, scale=2):
        return scale * np.random.randn()

    @property
    def size(self):
        return random.random()


def made(getitem, **attributes):
    return type("Set", (Base,), {"__getitem__": getitem})(**attributes)


def with_one(odd):
    return [odd if index == RARE else 1.0 for index in range(SIZE)]


def transformed(self, index):
    row = self.x[index]
    return self.transform(row) if self.transform else row


def importing(self, index):
    import random

    return random.random()


def shifting(self, index):
    index = RARE
    return self.items[index] + 1


def shifting_inside(self, index):
    def shift():
        nonlocal index
        index = RARE

    shift()
    return self.items[index] + 1


def swapping(self, index):
    self = OTHER
    return self.x[index]


def closed_over(value):
    return made(lambda self, index: value[index])


def intercepted(name):
    def attribute(self, key):
        return Drawing() if key == "rows" else object.__getattribute__(self, key)

    members = {name: attribute, "__getitem__": lambda self, index: self.rows[index]}
    return type("Set", (Base,), members)(**{"rows": X} if name == "__getattribute__" else {})


OTHER = made(transformed, x=Drawing())
NOISY = made(lambda self, i: self.x[i] + torch.randn(2))
OBJECTS = np.full(SIZE, 1.0, object)
OBJECTS[RARE] = Drawing()

# What each can draw from, when the rare sample is among those that are read.
SETS = {
    "tensors": (NONE, made(lambda self, i: (self.x[i], self.labels[i]))),
    "arrays": (NONE, made(lambda self, i: torch.from_numpy(self.array[i : i + 1].astype(np.float32)).sum())),
    "a global": (NONE, made(lambda self, i: {"x": X[i % len(X)].float() / 255})),
    "a closure": (NONE, closed_over(X)),
    "a list": (NONE, [(X[i], {"y": [i]}) for i in range(SIZE)]),
    "a dict": (NONE, closed_over({i: i for i in range(SIZE)})),
    "a comprehension": (NONE, made(lambda self, i: {k: v[i] for k, v in self.d.items()}, d={"x": X})),
    "a split": (NONE, Subset(TensorDataset(X, X), list(range(SIZE))[::-1])),
    "no transform": (NONE, made(transformed)),
    "a plain transform": (NONE, made(transformed, transform=lambda row: row * 2)),
    "torch": (TORCH, NOISY),
    "a wrapper": (TORCH, made(lambda self, i: self.inner[i], inner=NOISY)),
    "a split that draws": (TORCH, Subset(NOISY, torch.arange(SIZE))),
    "a rare draw": (PYTHON, made(lambda self, i: chance() if i == RARE else 0.0)),
    "a spare Gaussian": (PYTHON, made(lambda self, i: random.gauss(0, 1))),
    "a method": (NUMPY, made(lambda self, i: self.noise())),
    "a transform": (PYTHON | NUMPY, made(transformed, transform=lambda row: row * chance() * np.random.rand())),
    "in place": (ALL, made(lambda self, i: self.x[i].clone().normal_())),
    "in place at once": (ALL, made(lambda self, i: self.one.uniform_().item(), one=torch.zeros(()))),
    "dropout": (ALL, made(lambda self, i: torch.nn.functional.dropout(self.x[i]))),
    "a module": (ALL, made(transformed, transform=torch.nn.Dropout())),
    "an object": (ALL, made(transformed, transform=Drawing())),
    "a partial": (ALL, made(transformed, transform=functools.partial(random.uniform, 0))),
    "a default": (ALL, made(lambda self, i, draw=random.random: draw())),
    "a keyword's default": (ALL, made(lambda self, i, *, draw=random.random: draw())),
    "a property": (ALL, made(lambda self, i: self.size)),
    "an import": (ALL, made(importing)),
    "getattr": (ALL, made(lambda self, i: getattr(torch, self.name)(2), name="rand")),
    "__getattr__": (ALL, intercepted("__getattr__")),
    "__getattribute__": (ALL, intercepted("__getattribute__")),
    "a subclass": (PYTHON, closed_over(X.as_subclass(Hidden))),
    "one item": (ALL, made(lambda self, i: self.items[i] + 1, items=with_one(Drawing()))),
    "one inner item": (ALL, made(lambda self, i: self.d[i][0] + 1, d=[{0: each} for each in with_one(Drawing())])),
    "an array of objects": (ALL, made(lambda self, i: self.items[i] + 1, items=OBJECTS)),
    "a list of sets": (ALL, made(lambda self, i: self.parts[0][i], parts=[NOISY])),
    "joined sets": (ALL, ConcatDataset([NOISY])),
    "a choice of owners": (ALL, made(lambda self, i: (OTHER if i == RARE else self).x[i] + 1)),
    "another self": (ALL, made(swapping)),
    "no named self": (ALL, made(lambda *args: args[0].size)),
}


def collate_with_draws(samples):
    return repr(samples), Drawing().draw()


def through_the_loader(dataset, requests):
    source = Source.of(torch.utils.data.DataLoader(dataset, collate_fn=collate_with_draws))
    return (each.batch for each in loader.load(source, requests, loader.Manner(), seed=0))


def seeding_every_sample(dataset, request):
    samples = []
    for position, index in enumerate(request.indices, request.position):
        seed_cpu(request.seed, position)
        samples.append(dataset[index])
    return collate_with_draws(samples)


def request_from(start):
    return loader.Request(list(range(start, start + 8)), 2**62 + 5, 1000 + start)


@pytest.mark.parametrize("name", SETS)
def test_a_sample_draws_what_it_would_with_everything_seeded(name):
    reached, dataset = SETS[name]
    requests = [request_from(start) for start in (0, 120, 128, 136)]
    assert list(through_the_loader(dataset, requests)) == [seeding_every_sample(dataset, each) for each in requests]
    assert draws.of_samples(dataset, requests[2].indices) == reached


@pytest.mark.parametrize(
    "getitem", [shifting, shifting_inside, lambda self, i: self.items[RARE if i else i] + 1], ids=["set", "inner", "if"]
)
def test_an_index_that_the_code_changes_is_not_trusted(getitem):
    dataset = made(getitem, items=with_one(Drawing()))
    assert next(through_the_loader(dataset, [request_from(0)])) == seeding_every_sample(dataset, request_from(0))


@pytest.mark.parametrize("change", ["transform", "item", "class"])
def test_a_set_may_begin_to_draw_between_two_batches(change):
    dataset = made(lambda self, i: self.transform(i) if self.transform else self.labels[i] + 1)
    batches = through_the_loader(dataset, [request_from(0), request_from(8)])
    next(batches)
    if change == "transform":
        dataset.transform = lambda index: random.random()
    elif change == "item":
        dataset.labels[10] = Drawing()
    else:
        type(dataset).__getitem__ = importing
    assert next(batches) == seeding_every_sample(dataset, request_from(8))


def test_each_sample_is_read_once_and_in_order():
    dataset = made(lambda self, i: self.seen.append(i) or (chance() if i == RARE else 0), seen=[])
    list(through_the_loader(dataset, map(request_from, range(0, SIZE, 8))))
    assert dataset.seen == list(range(SIZE))


def test_a_missing_index_raises_the_sets_own_error():
    with pytest.raises(KeyError, match="3"):
        next(through_the_loader(closed_over({0: 0, 1: 1, 2: 2}), [request_from(0)]))


def test_no_plain_name_is_one_that_torch_marks_as_random():
    names = plain.ATTRIBUTES | {name for name, each in vars(torch).items() if id(each) in plain.FUNCTION_IDS}
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    tags = {str(packet): [getattr(packet, each).tags for each in packet.overloads()] for packet in packets}
    assert len(tags) > 40
    assert [name for name in tags if any(torch.Tag.nondeterministic_seeded in each for each in tags[name])] == []
