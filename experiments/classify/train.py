"""Fashion-MNIST's reference network, trained as Caffe would."""

import fashion
from solver import Solver, rate
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(
                layer
                for a, b in ((1, 32), (32, 64))
                for layer in (nn.Conv2d(a, b, 5, padding=2), nn.MaxPool2d(2), nn.ReLU())
            )
        )
        self.head = nn.Sequential(nn.Linear(64 * 7 * 7, 1024), nn.ReLU(), nn.Dropout(0.4), nn.Linear(1024, 10))

    def forward(self, images):
        # With the channels last, pooling on a CPU is several times faster.
        pixels = (images[..., None] / 127.5 - 1).permute(0, 3, 1, 2)
        return self.head(self.body(pixels).flatten(1))


def main(run, cfg):
    train, val, test = fashion.splits(cfg.data, cfg.held_out)
    net = Net()
    net.body.requires_grad_(not cfg.freeze)
    opt = Solver(net.parameters(), cfg.solver)
    run.keep(net=net, opt=opt)

    def scores(batch):
        logits = net(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "acc": (logits.argmax(1) == batch[1]).float().mean()}

    run.validate("val", val, scores)
    run.test("test", test, scores)
    for batch in run.batches(train):
        opt.param_groups[0]["lr"] = lr = rate(cfg.solver, run.step)
        run.update(opt, scores, batch)
        run.log(lr=lr)
