"""A GPT-2 with random weights, its tokenizer and some shards, for `experiments/finetune` with no download."""

import runpy

import torch
from harness import ROOT

WORDS = ["Now", "is", "the", "winter", "of", "our", "discontent"]


def finetune(folder):
    """Returns the overrides that fit them."""
    if not (folder / "model").exists():
        text = "\n\n".join(f"ROMEO:\n{' '.join(WORDS[: 1 + at % 7])}" for at in range(100))
        (folder / "input.txt").write_text(text)
        prepare = runpy.run_path(ROOT / "experiments/finetune/prepare.py")["prepare"]
        prepare(folder / "input.txt", folder, rows=30)
        _save_model(folder / "model", text)
    sizes = ["params.sample={every: 3steps, tokens: 4}", "params.shuffle=20", "params.lr=0.02"]
    return [f"params.model={folder}/model", "log.every=1steps", "validate.batch_size=4", *sizes]


def _save_model(folder, text):
    import transformers

    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([text], 270, show_progress=False)
    tokenizer.save_pretrained(folder)
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"vocab_size": len(tokenizer), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends)).save_pretrained(folder)
