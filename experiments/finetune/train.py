"""A LoRA fine-tune of a pretrained language model, on Parquet shards that have a column `text`."""

import math
from pathlib import Path

import peft
import pyarrow.parquet as pq
import torch
import transformers
from torch.nn import functional as F
from torch.utils.data import DataLoader

import runner

WHERE = "Give prepare.py a text, such as Tiny Shakespeare from github.com/karpathy/char-rnn, and set params.data."


def pretrained(model, lora):
    """The tokenizer, and the model with new adapters. `model` is a name on the Hugging Face Hub, or a folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # By default, transformers downloads and runs kernels from the Hub once the model is on a GPU.
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False)
    return tokenizer, peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))


def shards(folder, split):
    files = sorted(Path(folder).glob(f"{split}-*.parquet"))
    if not files:
        raise runner.ConfigError(f"{folder} has no {split}-*.parquet. {WHERE}")
    return files


def read(file):
    for rows in pq.ParquetFile(file).iter_batches(columns=["text"]):
        yield from rows["text"].to_pylist()


def main(run, cfg):
    train_files, val_files = shards(cfg.data, "train"), shards(cfg.data, "val")
    tokenizer, net = pretrained(cfg.model, cfg.lora)

    def tokenize(text):
        tokens = [tokenizer.eos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
        return {"input_ids": tokens[: cfg.context]}

    def pad(samples):
        return dict(tokenizer.pad(samples, padding_side="right", return_tensors="pt"))

    train = DataLoader(runner.Shards(train_files, read, tokenize, shuffle=cfg.shuffle), collate_fn=pad, drop_last=True)
    val = DataLoader(runner.Shards(val_files, read, tokenize), collate_fn=pad)

    if cfg.recompute:
        net.activation_checkpointing_enable({"use_reentrant": False})
    net.train()  # from_pretrained leaves it in eval mode, which has no dropout and recomputes nothing
    opt = torch.optim.AdamW([each for each in net.parameters() if each.requires_grad], cfg.lr, fused=True)
    steps = run.total_steps(train)
    schedule = transformers.get_cosine_schedule_with_warmup(opt, round(cfg.warm_up * steps), steps)
    run.keep(net=net, opt=opt, schedule=schedule)

    def loss(batch):
        """As a sum and a count, each token weighs the same however the batch is padded and divided."""
        logits = net(**batch, use_cache=False).logits
        is_text = batch["attention_mask"].bool()
        targets = F.pad(batch["input_ids"].masked_fill(~is_text, -100)[:, 1:], (0, 1), value=-100)
        total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return {"loss": (total, is_text[:, 1:].sum())}

    def sample():
        prompt = pad([tokenize(cfg.sample.prompt)])
        net.eval()
        tokens = net.generate(
            **{name: each.to(run.device) for name, each in prompt.items()},
            max_new_tokens=cfg.sample.tokens,
            do_sample=True,
            temperature=cfg.sample.temperature,
            pad_token_id=tokenizer.pad_token_id,
        )
        net.train()
        run.log(sample=runner.Text(tokenizer.decode(tokens[0], skip_special_tokens=True)))

    run.validate("val", val, loss)
    run.after_validation(lambda scores: run.log(**{"val/perplexity": math.exp(scores["val/loss"])}))
    run.every(cfg.sample.every, sample)
    for batch in run.batches(train):
        run.log(lr=schedule.get_last_lr()[0])
        run.update(opt, loss, batch)
        schedule.step()
