"""`extends: [{file, under}]`, and `hydra:` where there is no Hydra."""

import sys

import pytest
from omegaconf import OmegaConf

import runner
from runner.storage import open_store

OURS = "main: train.py:main\ntrain: {length: 1ep}\n"
THEIRS = r"""
seed: 3
name: run-${seed}
main: no
extends: [010, 1e-3, None, 'yes', On]
train: {rate: 0.1, same: '${train.rate}', near: '${.rate}', above: '${..seed}', whole: '${extends}'}
chosen: ${oc.select:train.rate,1}
absent: ${oc.select:'train.other',${seed}}
key: rate
through: ${train.${key}}
first: ${extends[0]}
text: \${seed} and ${ seed }
port: ${oc.env:PORT}
"""


@pytest.fixture
def load(lab):
    lab.write("train.py", "def main(run, cfg): ...\n")

    def load(theirs, extends="[{file: theirs.yaml, under: params}]", ours="", overrides=()):
        lab.write("theirs.yaml", theirs)
        lab.write("config.yaml", f"{OURS}extends: {extends}\n{ours}")
        return runner.load("config.yaml", overrides)

    return load


def test_a_mounted_file_means_what_it_does_to_omegaconf(load, monkeypatch, capsys):
    monkeypatch.setenv("PORT", "80")
    expected = OmegaConf.to_container(OmegaConf.create(THEIRS), resolve=True)
    config = load(THEIRS)
    assert config.params == expected and config.seed == 0
    assert load(THEIRS, "{file: theirs.yaml, under: params.a.b}").params == {"a": {"b": expected}}
    assert not capsys.readouterr().err


def test_later_layers_go_over_it_and_its_references_follow(load):
    config = load("a: 1\nb: 1\nc: ${a}-${b}", ours="params: {a: 2, d: '${params.c}'}", overrides=["params.b=3"])
    assert config.params == {"a": 2, "b": 3, "c": "2-3", "d": "2-3"}
    assert [file.name for file in config.document.files] == ["theirs.yaml", "config.yaml"]


def test_a_list_an_empty_file_and_a_section_of_settings_can_be_mounted(load):
    assert load("[cat, dog]", "[{file: theirs.yaml, under: params.classes}]").params == {"classes": ["cat", "dog"]}
    assert load("# nothing").params == {}
    assert load("clip: 2", "[{file: theirs.yaml, under: train}]").train.clip == 2
    assert load("seed: 2", "[{file: theirs.yaml}]").seed == 2


def test_a_secret_of_theirs_is_stored_as_a_reference(load, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "9081726354")  # it stays masked in later tests, so none of them may have it
    config = load("token: ${oc.env:API_TOKEN}")
    assert config.params == {"token": "9081726354"}
    assert "9081726354" not in str((config.to_record(), config.identity))


ERRORS = {
    "bad YAML": ("a: 1\nb: c: d", None, "theirs.yaml:2: bad YAML"),
    "a reference": ("rate: 1\nb: ${rat}", None, "theirs.yaml:2: .*Did you mean 'params.rate'"),
    "a cause elsewhere": ("a: ${b}\nb: ${c.d}\nc: {d: '${oc.env:UNSET}'}", None, "theirs.yaml:3: 'params.c.d' .*UNSET"),
    "a cycle": ("a: ${b}\nb: ${a}", None, r"theirs.yaml:\d: .*[Rr]ecursive"),
    "no value": ("a: 1\nb: ???", None, "theirs.yaml:2: 'params.b' has no value"),
    "a class": ("a:\n  class_path: train.Net", None, "theirs.yaml:2: train.py defines no 'Net'"),
    "a stray argument": ("a:\n  class_path: train.main\n  init_args: {}\n  b: 1", None, "theirs.yaml:2: 'b' stands"),
    "a list": ("[1]", None, "theirs.yaml:1: .*has to hold keys"),
    "a tree": ("a: 1\ndefaults: [{data: a}]", None, "theirs.yaml:2: .*hydra: {config: theirs.yaml}"),
    "a misspelt key": ("", "[{file: theirs.yaml, undr: params}]", "config.yaml:3: .*Did you mean 'under'"),
    "no file": ("", "[{under: params}]", "config.yaml:3: .*needs a 'file'"),
    "a missing file": ("", "[{file: their.yaml, under: params}]", "config.yaml:3: .*Did you mean 'theirs.yaml'"),
    "another place": ("", "[{file: theirs.yaml, under: model}]", "config.yaml:3: .*such as params.model"),
    "a number": ("", "[3]", "config.yaml:3: 'extends' takes a file"),
}


@pytest.mark.parametrize(("theirs", "extends", "message"), ERRORS.values(), ids=ERRORS)
def test_an_error_has_its_own_file_and_line(load, theirs, extends, message):
    with pytest.raises(runner.ConfigError, match=message):
        load(theirs, *filter(None, [extends]))


def test_without_hydra_the_error_names_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra", None)
    with pytest.raises(runner.ConfigError, match=r"config.yaml:4: .*not installed.*\[hydra\]"):
        load("a: 1", "[]", "hydra: {config: theirs.yaml}", {"tags": ["a"]})
    assert load("a: 1", "[]", "hydra: {config: theirs.yaml}", ["hydra=null"]).params == {}
    with pytest.raises(runner.ConfigError, match="expected key=value"):
        load("a: 1", overrides=["~params.a"])


def test_the_output_folder_is_in_the_run_or_else_in_the_launch_folder(load, lab, capsys):
    config = load("log: ${hydra:runtime.output_dir}/log.txt")
    assert config.staged_for(open_store("runs/a")) == [{"log": f"{lab.folder}/runs/a/outputs/log.txt"}]
    assert (lab.folder / "runs/a/outputs").is_dir() and not capsys.readouterr().err
    distant = open_store(f"mock:///{lab.folder.name}/runs/a")
    assert config.staged_for(distant) == [{"log": f"{lab.folder}/outputs/runs/a/log.txt"}]
    assert "is not uploaded" in capsys.readouterr().err
