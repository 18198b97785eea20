"""Twelve steps whose faults are planned in the data. Their `step` is a sample's index: 84 is the first of step 8."""

import kit
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import runner

POINTS = kit.Points(144)


class Indexed:
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        kit.fault(index, "sample")
        return POINTS[index]


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, len(POINTS), info.num_workers):
            kit.fault(index, "sample")
            yield POINTS[index]


def read(item):
    for index in range(*item):
        kit.fault(index, "read")
        yield index


def decode(index):
    kit.fault(index, "sample")
    return POINTS[index]


def collate(samples):
    kit.fault(samples[0][2], "collate")
    return default_collate(samples)


def main(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    forms = {"indexed": Indexed, "stream": Stream, "shards": lambda: runner.Shards([(0, 144)], read, decode=decode)}
    options = {"num_workers": cfg.loaders, "multiprocessing_context": cfg.start}
    for batch in run.batches(DataLoader(forms[cfg.form](), batch_size=12, collate_fn=collate, **options)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
