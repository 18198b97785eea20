"""Twenty steps of a tiny network, one validation and one checkpoint: for the runner, and as a bare loop."""

import torch
from torch import nn


def parts(lr):
    x = torch.randn(740, 8, generator=torch.Generator().manual_seed(0))
    y = x.sum(1, keepdim=True).sin()
    net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    return net, torch.optim.SGD(net.parameters(), lr=lr), (x[:640], y[:640]), (x[640:], y[640:])


def main(run, cfg):
    net, opt, train, val = parts(cfg.lr)
    run.keep(net=net, opt=opt)

    def loss(batch):
        return nn.functional.mse_loss(net(batch[0]), batch[1])

    run.validate("val", val, lambda batch: {"loss": loss(batch)})
    for batch in run.batches(train):
        run.update(opt, loss, batch)


def bare(lr, folder, prepare=lambda net: net):
    """Returns the validation loss, with the checkpoint in `folder`."""
    net, opt, (x, y), val = parts(lr)
    model = prepare(net)
    for rows in torch.randperm(len(x)).split(32):
        opt.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        opt.step()
    torch.save({"net": net.state_dict(), "opt": opt.state_dict()}, f"{folder}/state.pt")
    with torch.no_grad():
        return nn.functional.mse_loss(net(val[0]), val[1]).item()
