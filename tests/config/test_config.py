"""Configs: layers, overrides, interpolation, and what bad ones are told."""

import functools
import math
from fractions import Fraction

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.common.periods import Period
from runner.config import scalars, yaml_file

BASE = "main: train.py:main\ntrain:\n  length: 2ep\nparams:\n  lr: 0.1\n  layers: [8, 8]\n  opt: {beta: 0.9}\n"


@pytest.fixture
def load(lab):
    lab.write("train.py", "def main(run, cfg): ...\n")

    def load(text=BASE, *overrides):
        lab.write("config.yaml", text)
        return runner.load("config.yaml", overrides)

    return load


def test_layers_merge_left_to_right_then_the_file_then_overrides(lab, load):
    lab.write(
        "shared/a.yaml",
        "main: code/fit.py:go\ntrain: {length: 1ep, clip: 1}\nparams: {a: 1, b: 1, c: 1, d: 1}",
    )
    lab.write("shared/code/fit.py", "def go(run, cfg): ...")
    lab.write("shared/b.yaml", "params: {b: 2, c: 2, d: 2}\ntrain:\n  # clip: 2\n")
    config = load("extends: [shared/a.yaml, shared/b.yaml]\nparams: {c: 3, d: 3}", "params.d=4")
    assert config.params == {"a": 1, "b": 2, "c": 3, "d": 4}
    assert config.train.clip == 1
    assert config.identity["main"] == "shared/code/fit.py:go"


def test_in_a_lightning_config_only_a_mapping_is_taken_for_a_misspelt_section(lab):
    assert lab.config("lightning", "+params.twice=2").params["twice"] == 2
    with pytest.raises(runner.ConfigError, match=r"Did you mean 'params\.trainer'"):
        lab.config("lightning", "+params.traner.min_epochs=2")


def test_overrides_add_keys_and_set_list_items(load):
    config = load(
        BASE,
        "+params.new.deep=1",
        "params.layers.0=16",
        "workers.count=[2, 4]",
        "params.opt={beta: 0.5}",
        "train.clip=None",
    )
    assert config.params == {"lr": 0.1, "layers": [16, 8], "opt": {"beta": 0.5}, "new": {"deep": 1}}
    assert (config.workers.count, config.train.clip) == ((2, 4), None)


def test_python_takes_overrides_as_a_mapping(lab, load):
    load()
    config = runner.load("config.yaml", {"params.layers": (1, 2), "storage": lab.folder, "params.lr": "010"})
    assert (config.params["layers"], config.storage, config.params["lr"]) == ([1, 2], str(lab.folder), "010")


WORDS = {
    "1e-3": 0.001, "1E5": 1e5, "-.5": -0.5, ".5e3": 500.0, "1_000": 1000, "0x10": 16, "0": 0, "+3": 3, "0.10": 0.1,
    "inf": math.inf, "-.inf": -math.inf, "TRUE": True, "false": False, "null": None, "no": "no", "on": "on",
    "1:30": "1:30", "12e3456": "12e3456", "1e-999": "1e-999", "2024-01-05": "2024-01-05", "1.2.3": "1.2.3",
    "'010'": "010",
}  # fmt: skip


@pytest.mark.parametrize(("word", "value"), WORDS.items())
def test_a_word_means_the_same_in_a_file_and_an_override(load, word, value):
    for config in (load(f"{BASE}  x: {word}\n"), load(BASE, f"+params.x={word}")):
        assert (config.params["x"], type(config.params["x"])) == (value, type(value))


@pytest.mark.parametrize("text", ["a #b", "x: y", "a=b", "", "two  words", "*.png", "50%", "@best"])
def test_an_overrides_text_stays_as_typed(load, text):
    assert load(BASE, f"+params.x={text}").params["x"] == text


@pytest.mark.parametrize("name", ["007", "1.10", "1e3", "no", "true"])
def test_a_name_stays_as_typed(load, name):
    assert load(f"{BASE}name: {name}").name == load(BASE, f"name={name}").name == name


def test_words_that_may_have_been_meant_otherwise_are_warned_of(load, capsys):
    config = load(f"{BASE}  flip: off\n  rate: 0,5\n  sure: 'no'\nvalidate: {{at_start: yes}}\nseed: 010")
    warnings = capsys.readouterr().err
    assert "config.yaml:8: 'params.flip' is off" in warnings and "'params.rate'" in warnings and "sure" not in warnings
    assert (config.validate.at_start, config.seed) == (True, 10)


def test_scientific_notation_is_a_float_everywhere_and_in_the_saved_config(lab):
    """YAML 1.1 would read 1e-3 as text."""
    lab.write("c.yaml", f"extends: {lab.config('raw').file}\ntrain: {{clip: 1e-3}}\nparams: {{bounds: [1e-3, 1e5]}}")
    run = runner.train("c.yaml", ["params.lr=1e-3", "train.length=1e0steps", "train.batch_size=1e1"])
    saved = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert saved["train"]["clip"] == saved["params"]["lr"] == saved["params"]["bounds"][0] == 0.001
    assert saved["train"]["batch_size"] == 10


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + BASE.encode(),
        BASE.replace("\n", "\r\n").encode(),
        BASE.encode("utf-16"),
        f"---\n{BASE}...\n",
    ],
)
def test_files_as_editors_save_them_load(load, data):
    assert load(data).to_dict() == load().to_dict()


def test_the_last_of_duplicate_keys_wins_with_a_warning(load, capsys):
    assert load(f"{BASE}  lr: 0.5\n").params["lr"] == 0.5
    assert "config.yaml:8: 'params.lr' is also set at config.yaml:5" in capsys.readouterr().err


def test_anchors_and_merge_keys_work(load):
    config = load(
        f"{BASE}  a: &a {{x: 1, y: 2}}\n  b: {{<<: *a, y: 3}}\n  names: {{0: cat}}\n",
        "params.a.x=5",
        "params.names.0=dog",
    )
    assert (config.params["b"], config.params["names"]) == ({"x": 1, "y": 3}, {0: "dog"})


BOMB = "".join(f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '1'] * 9)}]\n" for n in range(9))
BAD = {
    "key": (
        BASE.replace("  length", "  batchsize: 4\n  length"),
        [],
        "config.yaml:3: unknown key 'train.batchsize'. Did you mean 'train.batch_size'?",
    ),
    "top key": (f"{BASE}worker: {{count: 2}}", [], "config.yaml:8: unknown key 'worker'. Did you mean 'workers'?"),
    "misplaced key": (f"{BASE}precision: bf16", [], "Did you mean 'train.precision'?"),
    "dotted key": (f"{BASE}train.clip: 1", [], "keys nest"),
    "override key": (
        BASE,
        ["train.batchsize=4"],
        "override 'train.batchsize=4': unknown key 'train.batchsize'. Did you mean 'train.batch_size'?",
    ),
    "params key": (
        BASE,
        ["params.lrr=1"],
        "unknown key 'params.lrr'. Did you mean 'params.lr'? To add it, write +params.lrr=",
    ),
    "inner params key": (BASE, ["params.opt={betta: 1}"], "Did you mean 'params.opt.beta'?"),
    "bare params key": (BASE, ["lr=1"], "Did you mean 'params.lr'?"),
    "no value": (BASE, ["params.lr"], "expected key=value"),
    "Markdown fence": (f"```yaml\n{BASE}```", [], "Remove any ``` lines"),
    "list item": (BASE, ["params.layers.2=1"], "'params.layers' is a list of 2"),
    "inside a number": (BASE, ["params.lr.x=1"], "'params.lr' is 0.1, which has no key 'x'"),
    "type": (f"{BASE}workers:\n  count: two", [], "config.yaml:9: 'workers.count' is 'two'"),
    "switch for a number": (BASE, ["train.batch_size=true"], "expected a number"),
    "fraction": (BASE, ["train.batch_size=1.5"], "'train.batch_size' is 1.5"),
    "range": (BASE, ["train.batch_size=0"], "greater than or equal to 1"),
    "nan": (BASE, ["train.clip=nan"], "finite"),
    "choice": (BASE, ["train.precision=fp8"], "'fp32', 'bf16' or 'fp16'"),
    "section": (BASE, ["train=5"], "'train' is 5: expected keys and values"),
    "no unit": (BASE, ["train.length=20"], "with a unit, such as 500steps or 2ep"),
    "time for work": (BASE, ["train.length=1h"], "depend on the machine's speed"),
    "work for time": (BASE, ["guards.hang=5steps"], "expected a time"),
    "missing length": ("main: train.py:main", [], "'train.length' is required"),
    "empty": ("", [], "'main' is required"),
    "not a mapping": ("- 1", [], "config.yaml:1: a config holds keys and values"),
    "syntax": (f"{BASE}  x: [1\n", [], "config.yaml:9: bad YAML"),
    "tab": (f"{BASE}\tx: 1", [], "no tabs"),
    "no-break space": (BASE.replace("main: ", "main:\u00a0"), [], "no-break spaces"),
    "bytes": (b"main: \xff\xfe\xfd", [], "not UTF-8"),
    "tag": (f"{BASE}  x: !!python/name:os.system ''", [], "tag"),
    "leading zero": (f"{BASE}  x: 010", [], "config.yaml:8: 'params.x' is 010, which is ambiguous. Write 10 or '010'."),
    "size": (BASE + "#" * 2**20, [], "at most 1 MiB"),
    "aliases": (BASE + BOMB, [], "at most 20,000 values"),
    "alias loop": (f"{BASE}  x: &x [*x]", [], "an alias holds itself"),
    "missing base": (
        f"{BASE}extends: [confg.yaml]",
        [],
        "config.yaml:8: extends 'confg.yaml', but confg.yaml is not a file. Did you mean 'config.yaml'?",
    ),
    "cycle": (
        f"{BASE}extends: [./config.yaml]",
        [],
        "config.yaml:8: 'extends' forms a cycle: config.yaml -> config.yaml",
    ),
    "main file": (BASE.replace("train.py", "trian.py"), [], "Did you mean 'train.py'?"),
    "main function": (
        BASE.replace(":main", ":mian"),
        [],
        "config.yaml:1: train.py defines no 'mian'. Did you mean 'main'?",
    ),
    "main module": (BASE, ["main=nowhere.fit:main"], "the module 'nowhere.fit'"),
    "main form": (BASE, ["main=train.py"], "expected file.py:function"),
    "target": (
        f"{BASE}  net: {{_target_: trian.Net}}",
        [],
        "config.yaml:8: '_target_' is 'trian.Net', but there is no module 'trian'",
    ),
    "interpolation": (f"{BASE}  x: ${{params.lrr}}", [], "Did you mean 'params.lr'?"),
    "interpolation loop": (f"{BASE}  x: ${{params.y}}\n  y: ${{params.x}}", [], "config.yaml:8: 'params.x'"),
    "interpolation syntax": (f"{BASE}  x: ${{params.lr", [], "config.yaml:8: 'params.x'"),
    "variable": (f"{BASE}  x: ${{oc.env:NO_SUCH_THING}}", [], "NO_SUCH_THING is not set"),
    "mandatory": (f"{BASE}  x: ???", [], "config.yaml:8: 'params.x' has no value"),
    "stage key": (
        f"{BASE}stages:\n- {{at: 1ep, params: {{lrr: 1}}}}",
        [],
        "config.yaml:9: a stage sets 'lrr', which params lacks. Did you mean 'lr'?",
    ),
    "stage order": (BASE, ["stages=[{at: 2ep, params: {}}, {at: 1ep, params: {}}]"], "in order"),
    "per_machine": (BASE, ["per_machine=[params.lrr]"], "Did you mean 'params.lr'?"),
    "small batch": (BASE, ["train.batch_size=2", "workers.count=3"], "too small"),
    "patience": (BASE, ["guards.patience=2"], "needs 'validate.metric'"),
    "name": (BASE, ["name=../up"], "expected a folder name"),
    "trainer argument": (
        BASE,
        ["main=runner.lightning:main", "+params.model._target_=train.main", "+params.trainer.max_time=1h"],
        "Use train.length",
    ),
}


@pytest.mark.parametrize(("text", "overrides", "message"), BAD.values(), ids=BAD)
def test_a_bad_config_is_refused_with_its_cause(load, text, overrides, message):
    with pytest.raises(runner.ConfigError) as error:
        load(text, *overrides)
    assert message in str(error.value)


def test_interpolation_reads_keys_defaults_and_the_environment(load, monkeypatch):
    monkeypatch.setenv("WIDTH", "32")
    monkeypatch.setenv("CODE", "007")
    lines = [
        "a: ${.lr}",
        "b: ${seed}",
        "c: ${oc.env:WIDTH}",
        "d: ${oc.env:UNSET,/data}/x",
        "e: ${oc.env:CODE}",
        r"f: \${x}",
        "g: ${params.opt}",
    ]
    params = load(BASE + "".join(f"  {line}\n" for line in lines), "params.lr=3").params
    assert [params[key] for key in "abcdefg"] == [3, 0, 32, "/data/x", "007", "${x}", {"beta": 0.9}]


def test_derived_values_follow_a_stage(load):
    config = load(
        f"{BASE}  twin: ${{params.lr}}\nstages: [{{at: 1ep, params: {{lr: 5}}}}, "
        f"{{at: 2ep, params: {{opt: {{beta: 0}}}}}}]"
    )
    assert [(each["twin"], each["opt"]["beta"]) for each in config.staged] == [(0.1, 0.9), (5, 0.9), (5, 0)]


@pytest.mark.parametrize(
    ("override", "same"),
    [
        *(
            (each, True)
            for each in [
                "train.length=9ep",
                "workers.count=2",
                "log.every=1ep",
                "train.shuffle=true",
                "params.lr=1e-1",
                "storage=x",
            ]
        ),
        *((each, False) for each in ["seed=1", "params.lr=0.2", "train.clip=1", "init.from=x", "train.batch_size=8"]),
    ],
)
def test_the_default_name_follows_only_what_affects_results(load, override, same):
    assert (load(BASE, override).name == load().name) == same


def test_the_default_name_is_stable_across_releases(load):
    assert load().name == "config-98181b52"


def test_the_default_name_ignores_the_environment_and_per_machine_keys(load, monkeypatch):
    text = f"{BASE}  root: ${{oc.env:ROOT}}\n  data: ${{params.root}}/set\n  threads: 2\nper_machine: [params.threads]"
    monkeypatch.setenv("ROOT", "/a")
    first = load(text)
    monkeypatch.setenv("ROOT", "/b")
    second = load(text, "params.threads=8")
    assert (first.name, second.params["data"]) == (second.name, "/b/set")


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        ("val/loss", "min"),
        ("val_rmse", "min"),
        ("val/acc", "max"),
        ("val/terrain_iou", "max"),
        ("valLoss", "min"),
        ("val/gloss_acc", "max"),
    ],
)
def test_the_mode_defaults_by_the_metrics_name(load, metric, mode):
    assert load(BASE, f"validate.metric={metric}").validate.mode == mode


@pytest.mark.parametrize("metric", ["val/abs_rel", "val/brier_score", "val/disparity_map_epe", "score/gap"])
def test_a_mode_that_the_name_does_not_tell_is_warned_of(load, capsys, metric):
    load(BASE, f"validate.metric={metric}", "validate.mode=min")
    for plain in ("val/score", "val_mAP", "val/map_50"):
        assert load(BASE, f"validate.metric={plain}").validate.mode == "max"
    assert capsys.readouterr().err == ""
    load(BASE, f"validate.metric={metric}")
    assert f"a higher '{metric}' is taken as better" in capsys.readouterr().err


def test_digits_over_text_stay_text(load):
    params = load(
        f"{BASE}  tag: v1.9\n  code: x\n  rate: auto", "params.tag=1.10", "params.code=007", "params.rate=1e-3"
    ).params
    assert (params["tag"], params["code"], params["rate"]) == ("1.10", "007", 0.001)


def test_instantiate_builds_inner_targets_and_partials():
    node = {
        "_target_": "builtins.dict",
        "half": {"_target_": "fractions.Fraction", "_args_": [1, 2]},
        "later": [{"_target_": "builtins.int", "_partial_": True, "base": 2}],
    }
    built = runner.instantiate(node, extra=1)
    assert (built["half"], built["extra"], built["later"][0]("11")) == (Fraction(1, 2), 1, 3)
    assert isinstance(built["later"][0], functools.partial)
    with pytest.raises(runner.ConfigError, match="Did you mean 'numerator'"):
        runner.instantiate({"_target_": "fractions.Fraction", "numerater": 1})
    with pytest.raises(runner.ConfigError, match="Did you mean 'Fraction'"):
        runner.instantiate({"_target_": "fractions.Fracton"})


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("5 Epochs", "5ep"),
        ("1step", "1steps"),
        ("1e3steps", "1000steps"),
        ("0.5ep", "0.5ep"),
        ("10_000 steps", "10000steps"),
    ],
)
def test_periods_read_as_people_write_them(text, canonical):
    assert str(Period.parse(text)) == canonical


@settings(derandomize=True, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("01e.-_xno:# '\n"),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("a01e"), inner),
        max_leaves=12,
    )
)
def test_dumped_yaml_reads_back_unchanged(value):
    text = yaml_file.dump({"x": value})
    assert repr(yaml_file.parse(text, "text").value) == repr(yaml.safe_load(text)) == repr({"x": value})


@settings(derandomize=True, database=None)
@given(st.text("019eExo._+-"))
def test_any_word_can_be_read(word):
    value = scalars.read(word)
    assert value == word or value is None or value == (int(word, 0) if isinstance(value, int) else float(word))
