"""A function or a mapping in the place of a config file. A module stands in for the script, and ranks are forks."""

import itertools
import linecache
import pickle
import re
import sys
import types

import pytest
import sweeps
import torch
from harness import LAB, ForkedLaunch, assert_close_weights, assert_same_run, weights

import runner
from runner.common import log
from runner.config import captured
from runner.config.fingerprint import STATE
from runner.driver import actions
from runner.sweeps.driver import SweepLaunch

SETTINGS = {"train.length": "4steps", "train.batch_size": 4, "params.lr": 0.1, "log.every": "1steps"}
CELL = """
import torch, runner
SCALE = 1.0
x = torch.arange(32.0).view(16, 2) / 32
class Net(torch.nn.Linear):
    def forward(self, points):
        return super().forward(points) * SCALE
def loop(run, net, lr):
    opt = torch.optim.SGD(net.parameters(), lr, momentum=0.9)
    run.keep(net=net, opt=opt)
    loss = lambda batch: {"loss": net(batch[0]).square().mean()}
    run.validate("val", (x,), loss)
    for batch in run.batches((x,)):
        run.update(opt, loss, batch)
def main(run, cfg):
    loop(run, Net(2, 1), cfg.lr)
"""
LIGHTNING = """
from __future__ import annotations
import collections, dataclasses, functools, pytorch_lightning as pl, torch, runner
Pair = collections.namedtuple("Pair", "x y")
@dataclasses.dataclass
class Cfg:
    lr: float
    width: int = 3
@functools.cache
def row(index):
    return torch.full((2,), index / 16)
@runner.cached
def count():
    return 16
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return count()
    def __getitem__(self, index):
        return Pair(row(index), index / 16)
class Lit(pl.LightningModule):
    def __init__(self, lr, width=1):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(2, width)
    def training_step(self, batch):
        return (self.net(batch.x).sum(1) - batch.y.float()).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Rows(), num_workers=1)
def main(run, cfg: Cfg):
    run.fit(Lit(cfg.lr, cfg.width))
"""
_cells = itertools.count()


@pytest.fixture
def cell(lab, monkeypatch):
    """Runs code as a notebook does, and returns its module. `restart` begins with an empty one."""

    def execute(code, restart=False):
        if restart:
            monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
            monkeypatch.setattr(captured, "_originals", {})
        name = f"/nowhere/cell-{next(_cells)}.py"
        monkeypatch.setitem(linecache.cache, name, (len(code), None, code.splitlines(True), name))
        exec(compile(code, name, "exec"), vars(sys.modules["__main__"]))
        return sys.modules["__main__"]

    execute("", restart=True)
    return execute


@pytest.fixture
def train(lab):
    def train(config, changes=(), *, ranks=1, **options):
        settings = SETTINGS | {"workers": {"gpus": lab.gpus, "count": ranks}} | dict(changes)
        if ranks == 1:
            return runner.train(config, settings, **options)
        launch = ForkedLaunch(runner.load(config, settings))
        with log.scope():
            return launch.run()

    return train


@pytest.mark.any_device
def test_a_function_and_a_mapping_train_as_a_file_does(lab, cell, train):
    lab.write("experiment.py", CELL)
    filed = train(lab.write("config.yaml", "main: experiment.py:main\nparams: {lr: 1}"))
    assert_same_run(train(cell(CELL).main), filed)
    assert_same_run(train({"main": "experiment.py:main", "params": {"lr": 1}}), filed)
    assert_same_run(train("config.yaml", {"main": cell(CELL).main, "name": "replaced"}), filed)
    assert len(list(lab.folder.glob("runs/*"))) == 4


def test_a_function_from_a_module_is_named_by_its_file(lab, train, monkeypatch):
    lab.write("package/__init__.py", "")
    lab.write("package/inner.py", CELL)
    lab.write("outer.py", CELL)
    with runner.config.imports.on_path([lab.folder]):
        functions = [__import__(name, fromlist=["main"]).main for name in ("outer", "package.inner")]
        runs = [train(each) for each in functions]
    assert [each.config["main"] for each in runs] == ["outer.py:main", "package.inner:main"]
    assert actions.evaluate(str(runs[1].dir))["val/loss"] == pytest.approx(runs[0].metrics()[-1]["val/loss"])


def test_a_notebooks_classes_reach_workers_and_their_loader_processes(cell, train):
    main = cell(LIGHTNING).main
    alone = train(main, {"name": "alone"})
    assert weights(alone)["net.weight"].shape == (3, 2)
    assert_close_weights(train(main, ranks=2), alone)
    with pytest.raises(runner.ConfigError, match=r"unknown key 'params\.with'"):
        train(main, {"params.with": 1}, ranks=2)


def test_a_target_may_name_a_class_of_the_notebook(cell, train):
    cell(LIGHTNING)
    model = {"_target_": "__main__.Lit", "lr": 0.1}
    settings = {"main": "runner.lightning:main", "params.model": model, "train": {"length": "2steps", "batch_size": 4}}
    config = pickle.loads(pickle.dumps(runner.load(settings, ["workers.gpus=0"])))
    cell("", restart=True)
    assert runner.train(config).step == 2


def test_the_same_cell_continues_its_run_after_a_restart(cell, train, capsys):
    first = train(cell(CELL).main, {"train.length": "2steps"})
    second = train(cell(f"\n# A comment\n{CELL}", restart=True).main)
    assert second.dir == first.dir and second.summary()["attempts"] == 2
    assert train(cell(CELL).main).dir == first.dir
    torch.testing.assert_close(weights(second), weights(train(cell(CELL).main, {"name": "twin"})), rtol=0, atol=0)
    assert capsys.readouterr().err == ""


def checksums(cell, code):
    found = captured.capture({"main": cell(code, restart=True).main}).checksums
    return {name: checksum for name, checksum in found.items() if not name.startswith(STATE)}


@pytest.mark.parametrize(
    ("old", "new", "name"), [("/ 32", "/ 16", "x"), ("* SCALE", "+ SCALE", "Net"), ("0.9", "0.5", "loop")]
)
def test_an_edit_changes_the_checksum_of_what_was_edited(cell, old, new, name):
    before, after = checksums(cell, CELL), checksums(cell, CELL.replace(old, new))
    assert [each for each in before if before[each] != after[each]] == [name]


@pytest.mark.parametrize(
    "held",
    [
        "held = nn.Linear(1, 1); held.act = [0, torch.relu, torch.tanh][N]",
        "held = nn.Linear(1, 1); held._scales = [N]",
        "held = nn.LSTM(1, 1).requires_grad_(bool(N - 1))",
        "held = nn.Linear(1, 1).to([0, torch.float32, torch.float64][N])",
        "held = nn.Linear(1, 1); held.noise = torch.randn(N)",
        "held = nn.LazyLinear(1); held.register_forward_hook(lambda *given: given[2] * N)",
        "held = nn.CrossEntropyLoss(torch.tensor([1.0, N]))",
        "held = torch.optim.SGD([{'params': nn.Linear(1, 1).parameters(), 'lr': N}])",
        "np.save('all.npy', np.arange(9)); held = np.load('all.npy', mmap_mode='r')[N : N + 4]",
        "held = np.ma.array([1, 2], mask=[0, N - 1])",
        "with open('N.txt', 'w') as held: pass",
        "held = [functools.reduce(lambda inner, _: [inner], range(2000)), N]",
        "scale = N; held = functools.wraps(torch.nn.functional.mse_loss)(lambda: scale)",
        "held = lambda: 0; held.scale = N",
        "class Wide: width = N\nheld = lambda name: globals()[name]",
        "own = types.ModuleType('own'); own.__file__ = '/lab/own.py'; own.lr = N; held = lambda: own.lr",
    ],
)
def test_another_value_has_another_checksum_and_the_same_value_the_same(cell, held):
    start = "import functools, types, numpy as np, torch\nfrom torch import nn\nmain = lambda run, cfg: held\n"
    one, again, two = (checksums(cell, start + re.sub(r"\bN\b", each, held)) for each in "112")
    assert one == again != two


def test_a_cached_function_sees_a_variable_that_has_changed(cell, train):
    cached = CELL.replace("run.batches((x,))", "run.batches(load())")
    book = cell(f"{cached}\nshift = 0\n@runner.cached\ndef load():\n    return (x + shift,)")
    train(book.main)
    plain = CELL.replace("run.batches((x,))", "run.batches((x + 1,))")
    assert_same_run(train(cell("shift = 1").main), train(cell(plain).main))


def test_edited_code_never_gets_the_old_result_in_silence(cell, train, capsys):
    first, named = train(cell(CELL).main), train(cell(CELL).main, {"name": "named"})
    edited = cell(CELL.replace("SCALE = 1.0", "SCALE = 2.0")).main
    second = train(edited)
    assert second.name == f"{first.name}-2" and second.metrics() != first.metrics()
    assert "but SCALE changed since it finished" in capsys.readouterr().out
    assert train(edited).dir == second.dir

    warning = "warning: The code has changed since this run last started: SCALE.\n"
    assert train(edited, {"name": "named"}).metrics() == named.metrics() == first.metrics()
    assert capsys.readouterr().err == warning
    assert train(edited, {"name": "named", "train.length": "5steps"}).step == 5
    assert capsys.readouterr().err == warning
    assert train(cell(CELL).main).dir == first.dir


def test_closures_and_partials_differ_by_their_values(cell, train):
    book = cell(
        f"{CELL}\nimport functools\ndef make(lr):\n    return lambda run, cfg: loop(run, Net(2, 1), lr)\n"
        "def rated(run, cfg, lr):\n    loop(run, Net(2, 1), lr)"
    )
    closed = [train(book.make(lr)) for lr in (0.1, 0.2, 0.1)]
    assert closed[0].dir == closed[2].dir != closed[1].dir
    for lr, run in zip((0.1, 0.2), closed, strict=False):
        assert_same_run(train(book.functools.partial(book.rated, lr=lr)), run)


def test_a_mended_function_continues_the_run_that_failed(cell, train, capsys):
    broken = CELL.replace("        run.update", "        assert run.step < 2\n        run.update")
    with pytest.raises(runner.RunFailed, match=r"line \d+, in loop\n +assert run.step < 2"):
        train(cell(broken).main, {"checkpoint.every": "1steps"}, ranks=2)
    run = train(cell(CELL).main)
    assert run.summary()["attempts"] == 2 and "last started: loop." in capsys.readouterr().err


def test_a_model_from_outside_is_trained_in_place_and_the_next_run_is_warned(cell, train, capsys):
    cell(CELL)
    cell("torch.manual_seed(1)\nnet, seen = Net(2, 1), []")
    book = cell("def main(run, cfg):\n    seen.append(1)\n    loop(run, net, cfg.lr)")
    first = train(book.main)
    assert torch.equal(book.net.weight, weights(first)["net.weight"]) and book.seen == [1]
    book.net.eval()
    assert train(book.main).dir == first.dir
    assert capsys.readouterr().err == ""
    train(book.main, {"params.lr": 0.2})
    assert "An earlier call has trained net" in capsys.readouterr().err
    assert train(cell("torch.manual_seed(2)\nnet = Net(2, 1)").main).dir == first.dir
    assert "last started: the state of net." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("held", "problem"),
    [
        ("__import__('threading').Lock()", "uses 'held', which cannot be pickled"),
        ("torch.zeros(300_000)", "more than 1 MiB from outside itself, most of it in 'held'"),
    ],
)
def test_what_cannot_travel_is_named_and_still_trains_here(lab, cell, train, monkeypatch, held, problem):
    monkeypatch.setattr(captured, "MOST_BYTES", 1 << 20)
    main = cell(CELL.replace("* SCALE", "* (held is not None)") + f"held = {held}").main
    with pytest.raises(runner.ConfigError, match=problem):
        train(main, ranks=2)
    with pytest.raises(runner.ConfigError, match=problem):
        runner.sweep(main, SETTINGS, space={"params.lr": {"grid": [1, 2]}})
    assert not (lab.folder / "runs").exists()
    run = train(main)
    assert actions.export(str(run.dir), "weights.pt") == 4
    with pytest.raises(runner.ConfigError, match=problem):
        actions.evaluate(str(run.dir))


def test_a_secret_that_the_function_holds_is_not_stored(lab, cell, train, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "open-sesame")
    main = cell(CELL.replace("* SCALE", "* bool(key)") + "key = __import__('os').environ['SOME_TOKEN']").main
    run = train(main)
    assert [file for file in run.dir.rglob("*") if file.is_file() and b"open-sesame" in file.read_bytes()] == []
    with pytest.raises(runner.ConfigError, match="never stores"):
        actions.evaluate(str(run.dir))


def test_commands_take_the_function_from_its_run_or_sweep(lab, cell, monkeypatch, capsys):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    settings = {"train.length": "4steps", "train.batch_size": 4, "workers.gpus": 0}
    space = {"params.lr": {"grid": [0.001, 0.1]}}
    sweep = runner.sweep(cell(CELL).main, settings, space=space)
    assert "ranked by val/loss" in capsys.readouterr().out and sweep.best["params"] == {"params.lr": 0.1}
    assert len(list(sweep.dir.rglob("*.pkl"))) == 1
    assert runner.sweep(cell(CELL, restart=True).main, settings, space=space).dir == sweep.dir
    assert runner.sweep(cell("SCALE = 2").main, settings, space=space).name == f"{sweep.name}-2"

    cell("", restart=True)
    assert actions.evaluate(str(sweep.dir))["val/loss"] == pytest.approx(sweep.best["best"]["value"])
    assert_same_run(runner.train(sweep.dir / "best.yaml"), sweep.best_run)


def test_a_run_is_a_table_in_which_text_stays_text(cell, train):
    html = train(cell(CELL).main, {"name": "a&b", "params.note": "<script>"})._repr_html_()
    assert "a&amp;b" in html and "&lt;script&gt;" in html and "<script" not in html and "val/loss" in html


@pytest.mark.parametrize(
    ("call", "accepted"),
    [
        (lambda: runner.train(3), "of type int: expected a config file's path, a mapping of settings, a function"),
        (lambda: runner.load(None), "is None: expected a config file's path"),
        (lambda: runner.train(torch.nn.Linear), "expected a config file's path"),
        (lambda: runner.train(torch.nn.Linear(1, 1), SETTINGS), "of type Linear: expected"),
        (lambda: runner.train(lambda run: 0, SETTINGS), r"must be a function of \(run, cfg\)"),
        (lambda: runner.train(LAB / "raw.yaml", 3), "'overrides' is of type int: expected a mapping"),
        (lambda: runner.train(LAB / "raw.yaml", [("a", 1)]), "An override is of type tuple"),
        (lambda: runner.train(LAB / "raw.yaml", fresh="no"), "True or False"),
        (lambda: runner.train({1: 2}), "A key of the settings is of type int"),
        (lambda: runner.train({}), "'main' is required"),
        (lambda: runner.train(lambda run, cfg: 0, {"train.lenght": "1ep"}), r"Did you mean 'train\.length'"),
        (lambda: runner.train({"main": "__main__:absent"}), "defines no 'absent'"),
        (lambda: runner.sweep([1], space={}), "of type list: expected a config file's path"),
        (lambda: runner.sweep(LAB / "bowl.yaml", space=[1]), "'space' is of type list: expected a mapping"),
        (lambda: runner.sweep(LAB / "bowl.yaml", space=sweeps.X, trials="many"), "'trials' is 'many'"),
        (lambda: runner.read_checkpoint(3, "net"), "expected a run's path or URI"),
        (lambda: runner.read_checkpoint("run", ["net"]), "expected the name that run.keep was given"),
        (lambda: runner.RunDir.open(None), "expected a path or a URI"),
        (lambda: runner.SweepDir.open(b"runs"), "expected a path or a URI"),
        (lambda: runner.cached(3), "expected a function"),
    ],
)
def test_an_argument_of_the_wrong_type_is_told_what_is_accepted(lab, call, accepted):
    with pytest.raises(runner.ConfigError, match=accepted):
        call()
