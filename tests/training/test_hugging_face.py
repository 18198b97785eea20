"""transformers, peft and Accelerate in an experiment, and the folder that `export` writes for them."""

import os
import re
import textwrap

import kit
import pytest
import torch
from harness import assert_same_run
from torch.utils.data import DataLoader

import runner
from runner.checkpoint import pretrained
from runner.driver import actions

TOKENS = torch.randint(20, (24, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": each, "labels": each} for each in TOKENS]
NAMES = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"]


def gpt2(lora=False, adapter_name="default", **changes):
    import peft
    import transformers

    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    net.resize_token_embeddings(20, mean_resizing=False)
    if not lora:
        return net
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "modules_to_save": ["ln_f"]}
    return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", **options | changes), adapter_name)


def logits(net):
    with torch.no_grad():
        return net.cpu().eval()(TOKENS).logits


def raw(run, cfg):
    net = gpt2(cfg.lora, **cfg.get("peft", {}))
    opt = torch.optim.Adam([each for each in net.parameters() if each.requires_grad], 0.05)
    run.keep(net=net, opt=opt, **({"teacher": gpt2()} if cfg.get("teacher") else {}))
    for batch in run.batches(DataLoader(ROWS)):
        run.update(opt, lambda batch: net(**batch).loss, batch)
    torch.save(logits(net), "logits.pt")


def lightning(run, cfg):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = gpt2(cfg.lora)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)

    module = Module()
    run.fit(module, DataLoader(ROWS))
    torch.save(logits(module.model), "logits.pt")


def assert_loads_as_trained(folder, tied=True):
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    torch.testing.assert_close(logits(net), torch.load("logits.pt"))
    if tied:
        assert net.lm_head.weight is net.transformer.wte.weight


@pytest.mark.any_device
@pytest.mark.parametrize("main", [raw, pytest.param(lightning, marks=pytest.mark.soak)])
def test_an_exported_folder_gives_the_trained_models_logits(lab, main):
    run = lab.train(main, **{"params.lora": False})
    actions.export(str(run.dir), "gpt-2.1")
    assert_loads_as_trained("gpt-2.1")


@pytest.mark.parametrize("main", [pytest.param(raw, marks=pytest.mark.soak), lightning])
def test_a_peft_model_is_exported_whole_merged_or_as_its_adapters(lab, main):
    import peft
    import transformers

    run = lab.train(main, "checkpoint.frozen=once", **{"params.lora": True})
    actions.export(str(run.dir), "model")
    assert_loads_as_trained("model")
    actions.export(str(run.dir), "adapter", adapter=True)
    assert not os.path.exists("adapter/model.safetensors")

    os.remove("model/adapter_config.json")
    base = transformers.AutoModelForCausalLM.from_pretrained("model", use_kernels=False)
    assert not torch.allclose(logits(base), torch.load("logits.pt"), atol=1e-4)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, "adapter")), torch.load("logits.pt"))

    actions.export(str(run.dir), (lab.folder / "adapter").as_uri(), merge=True)
    assert not list(lab.folder.glob("adapter/adapter*"))
    assert_loads_as_trained("adapter")


def test_an_adapter_with_a_name_on_a_tied_head_is_loaded_and_merged(lab):
    options = {"adapter_name": "mine", "target_modules": ["lm_head"], "fan_in_fan_out": False}
    run = str(lab.train(raw, **{"params.lora": True, "params.peft": options}).dir)
    for merge in (False, True):
        actions.export(run, "model", merge=merge)
        assert_loads_as_trained("model", tied=False)


def test_adapters_that_would_load_as_another_model_are_refused_or_warned_of(lab, capsys):
    net = gpt2(lora=True, init_lora_weights="pissa", r=2)
    with pytest.raises(runner.ConfigError, match="'pissa' has changed the base model"):
        pretrained._save_model(net, "model", merge=False, adapter=False)
    pretrained._save_model(net, "model", merge=False, adapter=True)
    assert "warning" not in capsys.readouterr().err
    net.get_input_embeddings().requires_grad_()
    pretrained._save_model(net, "model", merge=False, adapter=True)
    assert "lack 1 trained tensor such as base_model.model.transformer.wte.weight" in capsys.readouterr().err


def test_an_export_to_a_folder_says_what_it_cannot_do(lab):
    run = str(lab.train(raw, **{"params.lora": False, "params.teacher": True}).dir)
    lab.write("notes/mine.txt", "mine")
    for output, options, problem in [
        ("out", {}, "several models: net and teacher. Choose one with --only"),
        ("out", {"only": "nett"}, "Did you mean 'net'"),
        ("out", {"only": "net", "merge": True}, "for a peft model"),
        ("out.pt", {"merge": True}, "for a folder"),
        ("notes", {}, "not an export"),
        ("notes/mine.txt/", {}, "is a file"),
    ]:
        with pytest.raises(runner.ConfigError, match=problem):
            actions.export(run, output, **options)
    assert not list(lab.folder.glob("*out*")) and os.listdir("notes") == ["mine.txt"]
    actions.export(run, "out", "net")
    assert_loads_as_trained("out")
    with pytest.raises(runner.ConfigError, match="kept no transformers or peft model"):
        actions.export(str(lab.undisturbed("raw").dir), "other")


def with_a_trainer(run, cfg):
    import transformers

    net = gpt2()
    net.register_forward_hook(lambda *_: open("trained", "w").close())
    transformers.Trainer(net, transformers.TrainingArguments("out", use_cpu=True), train_dataset=ROWS).train()


def test_a_trainer_is_refused_before_it_trains_with_a_recipe_that_works(lab):
    import transformers

    stock, environment = transformers.Trainer.train, dict(os.environ)
    with pytest.raises(runner.ConfigError, match=r"transformers\.Trainer") as refusal:
        lab.train(with_a_trainer)
    assert not os.path.exists("trained") and transformers.Trainer.train is stock
    assert [name for name in NAMES if os.environ.get(name) != environment.get(name)] == []

    recipe = textwrap.dedent("\n".join(re.findall(r"^    .*", str(refusal.value), re.MULTILINE)))

    def main(run, cfg):
        data = {"train_dataset": ROWS, "eval_dataset": ROWS, "data_collator": transformers.default_data_collator}
        exec(recipe, globals() | data | {"run": run, "cfg": cfg, "net": gpt2(), "transformers": transformers})

    run = runner.train(main, {"train": {"length": "4ep", "batch_size": 8}, "params.lr": 0.02, "workers.gpus": 0})
    losses = [row["val/loss"] for row in run.metrics() if "val/loss" in row]
    assert losses[-1] < losses[0]


def accelerated(run, cfg):
    loader = DataLoader(torch.arange(32.0)[:, None], batch_size=4, shuffle=True)
    if cfg.prepared:
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(loader)
        gathered = accelerator.gather(torch.tensor([accelerator.process_index])).tolist()
        kit.note("environment", [gathered, *(os.environ[name] for name in NAMES)])
    torch.manual_seed(0)
    net = torch.nn.Linear(1, 1)
    opt = torch.optim.SGD(net.parameters(), lr=1e-4)
    if cfg.prepared:
        net, opt = accelerator.prepare(net, opt)
    run.keep(net=net, opt=opt)
    run.validate("val", loader, lambda batch: {"mean": batch.mean()})
    for batch in run.batches(loader):
        run.update(opt, lambda batch: net(batch).square().mean(), batch)


def test_accelerate_finds_the_ranks_and_what_it_prepares_trains_as_without_it(lab):
    run = lab.train(accelerated, "train.batch_size=4", ranks=2, **{"params.prepared": True})
    first, second = (lab.notes("environment", rank)[0] for rank in (0, 1))
    assert first[:-1] == [[0, 1], "0", "0", "2", "2", "0", "127.0.0.1"]
    assert second[:-1] == [[0, 1], "1", "1", "2", "2", "0", "127.0.0.1"] and second[-1] == first[-1]
    assert run.metrics()[-1]["val/mean"] == 15.5
    assert_same_run(run, lab.twin().train(accelerated, "train.batch_size=4", ranks=2, **{"params.prepared": False}))
    assert "warning: " not in (run.dir / "attempts/0001/rank-0.log").read_text()
