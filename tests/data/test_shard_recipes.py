"""The manual's recipes for `runner.Shards`, on files that each format's own library wrote, in a folder and on S3."""

import gzip
import json
import re
import runpy
import tarfile
from pathlib import Path

import kit
import machines
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet
import pytest
import shard_kit
import torch
import webdataset
from faulty_proxy import Cut, FaultyProxy, Reply
from harness import ROOT, assert_same_run
from shard_kit import flat, steps, train
from torch.utils.data import DataLoader

import runner

ITEMS = shard_kit.items([17, 0, 5, 26])
FORMATS = ["parquet", "jsonl", "jsonl.gz", "tar"]


def write(folder, form):
    """Sample i has the label i, and three values of i."""
    files = [folder / f"part-{number}.{form}" for number in range(len(ITEMS))]
    for file, item in zip(files, ITEMS, strict=True):
        rows = [{"x": [index] * 3, "cls": index} for index in range(*item)]
        if form == "parquet":
            schema = pa.schema({"x": pa.list_(pa.int64()), "cls": pa.int64()})
            pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), file, row_group_size=4)
        elif form == "tar":
            with webdataset.TarWriter(str(file)) as tar:
                for row in rows:
                    tar.write({"__key__": str(row["cls"]), "png": np.uint8([[row["x"]]]), "cls": row["cls"]})
        else:
            text = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
            file.write_bytes(gzip.compress(text) if form.endswith("gz") else text)
    return [file.name for file in files]


def of_row(row):
    return torch.tensor(row["x"]) / 255, row["cls"]


def by_recipe(run, cfg):
    recipes = runpy.run_path("recipes.py")
    read, decode = {
        "parquet": (recipes["read_parquet"], of_row),
        "jsonl": (recipes["read_lines"], lambda line: of_row(json.loads(line))),
        "tar": (recipes["read_tar"], recipes["decode_image"]),
    }[cfg.format.removesuffix(".gz")]
    net = torch.nn.Linear(3, 1)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)

    def loss(batch):
        values, labels = batch[0].flatten(1), batch[1]
        torch.testing.assert_close(values * 255, labels[:, None].expand(-1, 3).float())
        kit.note("batch", [run.step + 1, labels.tolist(), 0])
        kit.fault(run.step + 1)
        return (net(values) - 1).square().mean()

    shards = runner.Shards(json.loads(Path("items.json").read_text()), read, decode, shuffle=8)
    for batch in run.batches(DataLoader(shards, batch_size=12, num_workers=shard_kit.loaders(), drop_last=True)):
        run.update(opt, loss, batch)


def prepare(lab, items):
    (recipes,) = re.findall(r"```python\n# recipes.py\n(.*?)```", (ROOT / "docs/shards.md").read_text(), re.DOTALL)
    lab.write("recipes.py", recipes)
    lab.write("items.json", json.dumps(items))


@pytest.mark.parametrize("form", FORMATS)
def test_a_recipe_gives_each_sample_once(lab, form, capfd):
    prepare(lab, write(lab.folder, form))
    train(lab, by_recipe, "train.length=1ep", format=form)
    assert sorted(flat(steps(lab))) == list(range(48)) and "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("damage", ["a flipped bit", "cut in a header", "cut before a header"])
def test_the_recipe_for_tar_files_does_not_end_early_in_silence(lab, damage):
    file = lab.folder / write(lab.folder, "tar")[0]
    with tarfile.open(file) as tar:
        at = tar.getmembers()[10].offset
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data[: {"a flipped bit": None, "cut in a header": at + 100, "cut before a header": at}[damage]])
    prepare(lab, [str(file)])
    with pytest.raises(runner.RunFailed, match=r"(?s)ReadError.*part-0.tar', at its sample"):
        train(lab, by_recipe, format="tar")


def test_a_recipe_takes_a_uri_as_people_type_it(lab):
    prepare(lab, [])
    file = lab.write("mes données/é 1.jsonl", "1\n2")
    assert list(map(json.loads, runpy.run_path("recipes.py")["read_lines"](f"file://{file}"))) == [1, 2]


# pyarrow sits out about thirty broken answers by itself, which takes six seconds.
BROKEN = [pytest.param(each, Cut(100), 40, marks=pytest.mark.soak) for each in FORMATS]


@pytest.mark.slow
@pytest.mark.parametrize(("form", "fault", "times"), [("tar", Reply(400, "ExpiredToken"), 1), *BROKEN])
def test_items_and_a_run_on_s3_survive_faults_and_a_kill(lab, form, fault, times, s3_server, monkeypatch, capfd):
    for name, value in machines.KEYS.items():
        monkeypatch.setenv(name, value)
    names = write(lab.folder, form)
    prepare(twin := lab.twin(), [str(lab.folder / name) for name in names])
    undisturbed = train(twin, by_recipe, ranks=2, format=form)
    for name in names:
        files, path = pyarrow.fs.FileSystem.from_uri(machines.s3(s3_server, f"data/{name}"))
        with files.open_output_stream(path, compression=None) as file:
            file.write((lab.folder / name).read_bytes())
    with FaultyProxy(s3_server) as proxy:
        prepare(lab, [machines.s3(proxy.endpoint, f"data/{name}") for name in names])
        left = proxy.fail(fault, times, when=lambda request: request.command == "GET" and names[3] in request.path)
        lab.plan("kill", step=3, rank=1)
        lab.write("loaders", "1")
        run = train(lab, by_recipe, f"storage={machines.s3(s3_server, lab.folder.name)}", ranks=2, format=form)
    assert_same_run(run, undisturbed)
    assert left == [] and run.summary()["attempts"] == 2
    assert f"Reading 's3://bucket/data/{names[3]}' failed" in capfd.readouterr().err
