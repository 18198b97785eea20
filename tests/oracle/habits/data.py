"""Data sets, samplers, collation and streams."""

import collections
import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import runner
from oracle.plain import PlainRun
from oracle.programs import points
from oracle.table import habit, raw_habit
from oracle.trial import BATCH, SAMPLES

WHOLE_BATCHES = {"micro_batch": None}  # the plain run cuts only pairs and dicts of fields


class Rows(data.Dataset):
    def __init__(self, split):
        self.x, self.y = points(split)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Augmented(Rows):
    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), self.y[index]


class ForTraining:
    """Changes the training set, and leaves the validation set plain."""

    def dataset(self, split):
        return self.training_set() if split == "train" else super().dataset(split)


@habit("dataset")
class Augmentation(ForTraining):
    def training_set(self):
        return Augmented("train")


@habit("dataset processes", any_device=True)
class AugmentationInLoaderProcesses(Augmentation):
    def loader_options(self, split):
        return super().loader_options(split) | {"num_workers": 2 if split == "train" else 0}


@habit("dataset", repeatable=False)
class AugmentationInValidation:
    def dataset(self, split):
        return Augmented(split)


@habit("dataset processes")
class CurriculumInLastingProcesses(ForTraining):
    """In plain PyTorch they would not see the change, so the plain run reads in its own process."""

    class Set(Rows):
        strength = 0.0

        def __getitem__(self, index):
            return self.x[index] + self.strength * torch.randn(6), self.y[index]

    def set_up(self):
        super().set_up()
        self.curriculum = self.Set("train")

    def training_set(self):
        return self.curriculum

    def loader_options(self, split):
        return super().loader_options(split) | (
            {"num_workers": 1, "persistent_workers": True} if split == "train" else {}
        )

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        self.curriculum.strength = 0.1 * epoch


@habit("dataset")
class SplitAndJoined(ForTraining):
    def training_set(self):
        first, second = data.random_split(Augmented("train"), [20, SAMPLES - 20])
        return data.ConcatDataset([second, first])


@habit("dataset")
class FetchedByTheBatch(ForTraining):
    class Set(Rows):
        def __getitems__(self, indices):
            return list(zip(self.x[indices] + 0.1 * torch.randn(6), self.y[indices], strict=True))

    def training_set(self):
        return self.Set("train")


@habit("dataset collate")
class BatchesAreDicts:
    def dataset(self, split):
        x, y = points(split)
        return data.StackDataset(x=x, y=y, name=[f"sample {at}" for at in range(len(y))])

    def unpack(self, batch):
        return batch["x"], batch["y"]


Pair = collections.namedtuple("Pair", "x y")


@habit("collate", needs=WHOLE_BATCHES)
class BatchesAreNamedTuples:
    def loader_options(self, split):
        return super().loader_options(split) | {"collate_fn": lambda samples: Pair(*data.default_collate(samples))}

    def unpack(self, batch):
        return batch.x, batch.y


@habit("collate")
class BatchesAreListsOfSamples:
    """As torchvision's detectors take them."""

    def loader_options(self, split):
        return super().loader_options(split) | {"collate_fn": lambda samples: tuple(zip(*samples, strict=True))}

    def unpack(self, batch):
        return torch.stack(batch[0]), torch.stack(batch[1])


@habit("collate")
class PaddedInCollation:
    @staticmethod
    def pad(samples):
        x = pad_sequence([x[: 3 + y] for x, y in samples], batch_first=True)
        return x, torch.stack([y for _, y in samples])

    def loader_options(self, split):
        return super().loader_options(split) | {"collate_fn": self.pad}

    def unpack(self, batch):
        return torch.nn.functional.pad(batch[0], (0, 6 - batch[0].shape[1])), batch[1]


@habit("collate dataset")
class RandomCollation(ForTraining):
    """As CutMix and the masking of language models are done."""

    @staticmethod
    def mask(samples):
        x, y = data.default_collate(samples)
        return x * (torch.rand(x.shape) > 0.2), y

    def training_set(self):
        return Rows("train")

    def loader_options(self, split):
        return super().loader_options(split) | ({"collate_fn": self.mask} if split == "train" else {})


@raw_habit("dataset collate sampler processes")
class TupleOfTensors:
    def loader(self, split):
        return points(split) if split == "train" else super().loader(split)


class Sampled:
    def loader_options(self, split):
        options = super().loader_options(split)
        return options | {"shuffle": None, "sampler": self.sampler()} if split == "train" else options


@habit("sampler")
class WeightedSampler(Sampled):
    def sampler(self):
        return data.WeightedRandomSampler(points("train")[1] + 1.0, SAMPLES)


@habit("sampler")
class SamplerWithAGenerator(Sampled):
    def sampler(self):
        return data.RandomSampler(range(SAMPLES), replacement=True, generator=torch.Generator().manual_seed(4))


@habit("sampler")
class SamplerOfASubset(Sampled):
    def sampler(self):
        return data.SubsetRandomSampler(range(SAMPLES - 2))


@habit("sampler")
class SamplerWithSetEpoch(Sampled):
    class Sampler(data.Sampler):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return SAMPLES

        def __iter__(self):
            return iter(random.Random(self.epoch).sample(range(SAMPLES), SAMPLES))

    def sampler(self):
        return self.Sampler()


@habit("sampler")
class StockDistributedSampler(Sampled):
    def sampler(self):
        return data.DistributedSampler(range(SAMPLES), self.run.world_size, self.run.rank, shuffle=self.trial.shuffle)


@habit("sampler batches", needs=WHOLE_BATCHES)
class BucketedBatches:
    class Buckets:
        def __len__(self):
            return 4

        def __iter__(self):
            order = torch.randperm(SAMPLES).tolist()
            return iter([order[:4], order[4:14], order[14:20], order[20:32]])

    def loader(self, split):
        if split != "train":
            return super().loader(split)
        options = {key: each for key, each in self.loader_options(split).items() if key not in ("shuffle", "drop_last")}
        return data.DataLoader(self.dataset(split), batch_sampler=self.Buckets(), **options)


def declared(program, stream, **facts):
    """A plain loop reads the stream itself."""
    return stream if isinstance(program.run, PlainRun) else runner.Stream(stream, **facts)


class Streamed(ForTraining):
    def loader_options(self, split):
        return super().loader_options(split) | {"shuffle": None}


def stream_habit(changes="", needs=None, **facts):
    return habit(f"dataset sampler length {changes}", needs={"shuffle": False} | (needs or {}), **facts)


class Positioned(data.IterableDataset):
    """Its state says where the next `__iter__` continues."""

    def __init__(self, split):
        self.rows, self.at, self.epoch = Rows(split), 0, 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[(self.at + 7 * self.epoch) % len(self.rows)]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@stream_habit()
class StreamWithAPosition(Streamed):
    class Stream(Positioned):
        def set_epoch(self, epoch):
            self.epoch = epoch

    def training_set(self):
        return self.Stream("train")


@habit("dataset luck")
class ValidationStream:
    """Lightning reads a batch ahead where there is no length, so a random layer would get the next batch's seed."""

    def dataset(self, split):
        return super().dataset(split) if split == "train" else Positioned(split)


class Divided(data.IterableDataset):
    """Loader processes take turns, as torch's documentation asks."""

    def __iter__(self):
        rows, process = Rows("train"), data.get_worker_info()
        first, stride = (process.id, process.num_workers) if process else (0, 1)
        return (self.changed(rows[index]) for index in range(first, len(rows), stride))

    def changed(self, sample):
        return sample


@stream_habit()
class StreamReadAgain(Streamed):
    def training_set(self):
        return declared(self, Divided(), replay=True)


class InProcesses:
    def loader_options(self, split):
        return super().loader_options(split) | {"num_workers": 2 if split == "train" else 0}


@stream_habit("processes")
class StreamInLoaderProcesses(InProcesses, Streamed):
    def training_set(self):
        return Divided()


def with_noise(sample, noise):
    """The judge looks for repeats in the last feature."""
    return torch.cat([sample[0][:-1], torch.tensor([noise], dtype=torch.float32)]), sample[1]


class OwnsAGenerator(Rows):
    def __init__(self, rank):
        super().__init__("train")
        self.rng = np.random.default_rng(rank)

    def __getitem__(self, index):
        return with_noise(super().__getitem__(index), self.rng.normal())


@habit("dataset")
class GeneratorInTheDataSet(ForTraining):
    def training_set(self):
        return OwnsAGenerator(self.run.rank)


@habit("dataset collate processes", recorded=True, needs=WHOLE_BATCHES)
class GeneratorInLoaderProcesses(InProcesses, GeneratorInTheDataSet):
    """In plain PyTorch each process would draw the same from its copy, and again in each epoch."""


@stream_habit("collate", recorded=True, needs=WHOLE_BATCHES)
class RandomStream(Streamed):
    class Stream(Divided):
        def changed(self, sample):
            return with_noise(sample, np.random.randn())

    def training_set(self):
        return declared(self, self.Stream(), replay=True)


@stream_habit("collate processes", recorded=True, needs=WHOLE_BATCHES)
class RandomStreamInLoaderProcesses(InProcesses, RandomStream):
    pass


@stream_habit("collate", recorded=True, needs=WHOLE_BATCHES | {"drop_last": True})
class RandomStreamForEachRank(Streamed):
    class Stream(data.IterableDataset):
        def __init__(self, rank, count):
            self.indices = range(rank, 4 * BATCH, count)

        def __iter__(self):
            rows = Rows("train")
            return (with_noise(rows[index], torch.randn(()).item()) for index in self.indices)

    def training_set(self):
        if isinstance(self.run, PlainRun):  # which only counts the batches, and is handed the recorded ones
            return self.Stream(0, 1)
        return runner.Stream(self.Stream(self.run.rank, self.run.world_size), per_rank=True, replay=True)
