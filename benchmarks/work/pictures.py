"""Training on tar files of JPEGs, where decoding is the cost: through `runner.Shards`, and by hand with webdataset."""

import functools
import io
import json
import os
import random
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import webdataset
from PIL import Image
from torch import nn
from webdataset import tariterators

import runner

SIZE = (500, 375)  # ImageNet's usual one
FEATURES = 3072  # the model sees only so many values, so that it costs next to nothing


def write(folder, lengths):
    """Noise at two scales gives files of about the size of photographs."""
    noise = np.random.default_rng(0)
    pictures = []
    for _ in range(16):
        coarse = Image.fromarray(noise.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize(SIZE)
        pixels = np.array(coarse) + noise.normal(0, 8, (*SIZE[::-1], 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        pictures.append(file.getvalue())
    files = [f"{folder}/{number:04}.tar" for number in range(len(lengths))]
    for file, length in zip(files, lengths, strict=True):
        with webdataset.TarWriter(file) as tar:
            for at in range(length):
                tar.write({"__key__": str(at), "jpg": pictures[at % len(pictures)], "cls": at % 10})
    return files


def read(file):
    with open(file, "rb") as stream:
        try:
            yield from tariterators.group_by_keys(tariterators.tar_file_expander([{"url": file, "stream": stream}]))
        finally:
            with open("bytes-read", "a") as counts:
                counts.write(f"{stream.raw.tell()}\n")


def decode(sample, side):
    left, top = random.randrange(100), random.randrange(75)
    picture = Image.open(io.BytesIO(sample["jpg"])).resize((side, side), box=(left, top, left + 400, top + 300))
    return torch.from_numpy(np.array(picture)).flatten() / 255, int(sample["cls"])


def decode_cheaply(sample):
    return torch.frombuffer(bytearray(sample["jpg"][:FEATURES]), dtype=torch.uint8) / 255, int(sample["cls"])


def parts():
    net = nn.Linear(FEATURES, 10)
    return net, torch.optim.SGD(net.parameters(), lr=0.01)


def clocks():
    return time.perf_counter(), time.process_time()


def store(rank, began, times):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    result = {"began": began[0], "times": times, "cpu": time.process_time() - began[1], "peak": peak}
    Path(f"result-{rank}.json").write_text(json.dumps(result))


def main(run, cfg):
    net, opt = parts()
    run.keep(net=net, opt=opt)
    decoder = functools.partial(decode, side=cfg.side) if cfg.side else decode_cheaply
    shards = runner.Shards(list(cfg.files), read, decoder, shuffle=cfg.shuffle)
    began, times = clocks(), []
    for batch in run.batches(shards):
        run.update(opt, lambda batch: nn.functional.cross_entropy(net(batch[0][:, :FEATURES]), batch[1]), batch)
        times.append(time.perf_counter())
    store(run.rank, began, times)


def by_hand(cfg):
    """Under torchrun. Each rank has its own files, and all stop when the first could run out."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=ranks)
    net, opt = parts()
    net = nn.parallel.DistributedDataParallel(net)
    own = cfg.files[rank::ranks]
    samples = webdataset.WebDataset(own, shardshuffle=len(own), nodesplitter=None).shuffle(cfg.shuffle // ranks)
    samples = samples.map(functools.partial(decode, side=cfg.side))
    batches = iter(torch.utils.data.DataLoader(samples, batch_size=cfg.batch // ranks))
    began, times = clocks(), []
    for _ in range(cfg.steps):
        pixels, labels = next(batches)
        opt.zero_grad()
        nn.functional.cross_entropy(net(pixels[:, :FEATURES]), labels).backward()
        opt.step()
        times.append(time.perf_counter())
    store(rank, began, times)
    torch.distributed.barrier()  # or gloo's threads may abort the process as Python ends
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    by_hand(SimpleNamespace(**json.loads(sys.argv[1])))
