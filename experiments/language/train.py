"""A character GPT on a text file, whose last tenth is held out."""

import math
from pathlib import Path

import torch
from gpt import GPT
from torch.nn import functional as F

import runner

WHERE = "Download data/tinyshakespeare/input.txt from github.com/karpathy/char-rnn, and set params.data to it."


def read(file, context):
    """The alphabet, every training window, and validation windows that predict each character once."""
    try:
        text = Path(file).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise runner.ConfigError(f"Cannot read {file} as UTF-8 text: {error}. {WHERE}") from None
    if len(text) <= 10 * (context + 1):
        raise runner.ConfigError(f"{file} has {len(text)} characters, too few to hold out a context of {context}.")
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([numbers[each] for each in text]), len(text) * 9 // 10
    return list(numbers), (tokens[:cut].unfold(0, context + 1, 1),), (tokens[cut:].unfold(0, context + 1, context),)


def main(run, cfg):
    alphabet, train, val = read(cfg.data, cfg.model.context)
    net = GPT(len(alphabet), **cfg.model)
    matrices, others = ([each for each in net.parameters() if (each.ndim == 2) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": cfg.weight_decay}, {"params": others, "weight_decay": 0}]
    opt = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    run.keep(net=net, opt=opt)

    def loss(batch):
        (windows,) = batch
        return {"loss": F.cross_entropy(net(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())}

    @torch.no_grad()
    def sample():
        tokens = torch.zeros(1, 1, dtype=torch.long, device=run.device)
        net.eval()
        for _ in range(cfg.sample.characters):
            logits = net(tokens[:, -cfg.model.context :])[:, -1] / cfg.sample.temperature
            tokens = torch.cat([tokens, logits.softmax(1).multinomial(1)], 1)
        net.train()
        run.log(sample=runner.Text("".join(alphabet[each] for each in tokens[0, 1:].tolist())))

    run.validate("val", val, loss)
    run.every(cfg.sample.every, sample)
    for batch in run.batches(train):
        rate = cfg.lr * min(1, (run.step + 1) / cfg.warm_up) * (0.55 + 0.45 * math.cos(math.pi * run.progress))
        for group in opt.param_groups:
            group["lr"] = rate
        run.update(opt, loss, batch)
