"""The tutorial's commands work, and print what it shows."""

import os
import re
import secrets
import shlex
import signal

import machines
import pytest
from harness import ROOT, wait_for

import runner
from runner.cli import commands

PAGE = (ROOT / "docs/tutorial.md").read_text()
# What depends on the machine or the moment: a job's id, the hardware, the curves, numbers and the columns' widths.
VARYING = [
    (r"config-[\w-]+", "JOB"),
    (r"CPU \(.*?\)", "CPU"),
    (r"GPUs .*, so runs", "GPUs so runs"),
    ("[▁-█]+", "CURVE"),
    (r"\d[\d.]*(e-\d+|\+\w+)?", "0"),
    (" +", " "),
]


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def transcript(text):
    """Each command, with the lines that are shown as its output."""
    for block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
        for typed in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = typed.splitlines()
            yield command, [line for line in shown if line not in ("", "...")]


def write_files(lab):
    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", PAGE, re.DOTALL):
        lab.write(name, text)


def steady(text):
    for pattern, word in VARYING:
        text = re.sub(pattern, word, text)
    return text


def missing(shown, output):
    return [line for line in shown if steady(line) not in steady(output)]


def status_of(shown):
    return 2 if shown and "was started with other settings" in shown[0] else 0


def test_the_code_that_it_explains_is_the_starters():
    code, config = re.findall(r"```(?:python|yaml)\n(.*?)```", section("A first run"), re.DOTALL)
    assert code in (ROOT / "runner/starters/raw/train.py").read_text()
    assert config == (ROOT / "runner/starters/raw/config.yaml").read_text()


@pytest.mark.slow
def test_the_first_run_prints_what_is_shown_and_the_later_commands_are_valid(lab):
    for command, shown in transcript(section("A first run")):
        output = lab.command(*shlex.split(command)[1:], status=status_of(shown), env={"CUDA_VISIBLE_DEVICES": ""})
        assert missing(shown, output) == [], output
    assert runner.RunDir.open("runs/slower").state == "finished"

    write_files(lab)
    assert "12 trials" in lab.command("check", "sweep.yaml")
    typed = [shlex.split(command.partition("runner ")[2]) for command, _ in transcript(PAGE)]
    for name, *words in filter(None, typed):
        commands.commands[name].make_context(name, list(words))
        if name == "train":
            runner.load(words[0], [word for word in words[1:] if "=" in word])


@pytest.mark.soak
@pytest.mark.ray
def test_all_of_it_prints_what_is_shown_when_typed_into_a_shell(lab):
    write_files(lab)
    machine = machines.Machine(secrets.token_hex(32))
    del machine.env["RAY_AUTH_MODE"], machine.env["RAY_AUTH_TOKEN"]  # the reader makes a token
    # Ray's usual ports may be taken by the developer's own cluster, or by another test's.
    ports = {name: machines.free_port() for name in ("port", "dashboard-port", "ray-client-server-port")}
    ports |= {"dashboard-agent-listen-port": 0, "min-worker-port": 0, "max-worker-port": 0}
    own_ports = " ".join(f"--{name}={port}" for name, port in ports.items())
    machine.env |= {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}", "CUDA_VISIBLE_DEVICES": ""}

    def start_and_wait_for(shown, command):
        process = machine.start("bash", "-c", command, cwd=lab.folder)
        wait_for(lambda: process.poll() is not None or not missing(shown, process.output()), 240)
        assert process.poll() is None, process.output()
        return process

    try:
        for command, shown in transcript(PAGE):
            if command.startswith("timeout "):  # a busy machine may not have come as far in the page's ten seconds
                process = start_and_wait_for(shown, command[command.index("runner") :])
                wait_for(lambda: runner.RunDir.open("runs/killed").checkpoints)
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            elif "ray start" in command:
                head = start_and_wait_for(shown, f"{command} {own_ports}")
            else:
                output = machine.run("bash", "-c", command, cwd=lab.folder, status=status_of(shown))
                assert missing(shown, output) == [], output
        os.killpg(head.pid, signal.SIGINT)
        head.wait(60)
        wait_for(lambda: not machine.processes())
    finally:
        machine.close()
