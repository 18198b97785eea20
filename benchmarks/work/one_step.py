"""One step of a tiny network and one checkpoint: for the runner, and as a script for torchrun."""

import os

import tiny
import torch
from torch import distributed, nn

BATCH = 32


def main(run, cfg):
    net, opt, train, _ = tiny.parts(0.01)
    run.keep(net=net, opt=opt)
    for batch in run.batches(train):
        run.update(opt, lambda batch: nn.functional.mse_loss(net(batch[0]), batch[1]), batch)


def bare():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=ranks)
    net, opt, (x, y), _ = tiny.parts(0.01)
    model = nn.parallel.DistributedDataParallel(net)
    nn.functional.mse_loss(model(x[rank:BATCH:ranks]), y[rank:BATCH:ranks]).backward()
    opt.step()
    if rank == 0:
        torch.save({"net": net.state_dict(), "opt": opt.state_dict()}, "state.pt")
    distributed.barrier()  # or gloo's threads may abort the process as Python ends
    distributed.destroy_process_group()


if __name__ == "__main__":
    bare()
