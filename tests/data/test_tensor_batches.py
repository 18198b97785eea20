"""A tuple of tensors, which takes a path of its own, gives the batches of any other indexed set."""

import kit
import pytest
import torch

import runner

SIZE = 281  # more batches than are planned together, and a short last one


def main(run, cfg):
    weight = torch.nn.Linear(1, 1)
    run.keep(weight=weight, opt=(opt := torch.optim.SGD(weight.parameters(), lr=0.1)))
    data = (torch.arange(SIZE),) if cfg.form == "tensors" else [(index,) for index in range(SIZE)]
    for batch in run.batches(data):
        kit.fault(run.step + 1)
        kit.note(cfg.form, [run.step, batch[0].tolist()])
        run.update(opt, lambda batch: weight.weight.square().sum(), batch)


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_tensors_come_in_the_order_of_a_list_also_after_a_resume(lab, shuffle):
    options = f"train.batch_size=4 train.length=80steps train.drop_last=false train.shuffle={shuffle}"
    options += " checkpoint.every=37steps"
    lab.train(main, f"{options} name=list +params.form=list")
    lab.plan("bug", step=40)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(main, f"{options} name=tensors +params.form=tensors")
    lab.train(main, f"{options} name=tensors +params.form=tensors")
    seen = dict(lab.notes("tensors"))
    assert seen == dict(lab.notes("list"))
    assert sorted(index for step in range(71) for index in seen[step]) == list(range(SIZE))
