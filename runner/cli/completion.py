"""What a shell offers for a RUN. It only lists folders, since it runs at each press of Tab."""

import os
import re

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class

_RECORDS = ("run.json", "sweep.json")
_USUAL = "runs/"
_CHECKPOINT = re.compile(r"step-(\d+)-attempt-.*")
_PLAIN = re.compile(r"[\w./~@+-]+")  # click does not quote what it gives to bash


class _Bash(BashComplete):
    """bash may cut RUN@best into three words, and then replaces only what begins at the @."""

    _kept = ""

    def get_completion_args(self) -> tuple[list[str], str]:
        words, typed = super().get_completion_args()
        if words[-1:] == ["@"]:
            typed = words.pop() + typed
        if typed.startswith("@") and words:
            self._kept = words.pop()
        return words, self._kept + typed

    def format_completion(self, item: CompletionItem) -> str:
        return super().format_completion(CompletionItem(item.value.removeprefix(self._kept), item.type))


add_completion_class(_Bash)


def runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """The runs and sweeps that begin so, or else the shell's own folders."""
    if "://" in typed:
        return []
    found = _runs_like(typed) or (_runs_like(_USUAL) if _USUAL.startswith(typed) else [])
    return [CompletionItem(each) for each in found] or [CompletionItem(typed, type="dir")]


def checkpoints(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """As `runs`, and after an @ the run's checkpoints."""
    run, mark, which = typed.rpartition("@")
    if not mark or "/" in which:
        return runs(context, parameter, typed)
    matches = filter(None, map(_CHECKPOINT.fullmatch, _names(f"{run}/checkpoints")))
    choices = dict.fromkeys(["best", "last", *(str(int(match[1])) for match in matches)])
    return [CompletionItem(f"{run}@{each}") for each in choices if each.startswith(which)]


def files(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def _runs_like(typed: str) -> list[str]:
    folder, slash, start = typed.rpartition("/")
    paths = [f"{folder}{slash}{name}" for name in _names(folder + slash or ".") if name.startswith(start)]
    return [path for path in paths if _PLAIN.fullmatch(path) and _is_run(path)]


def _is_run(path: str) -> bool:
    return any(os.path.isfile(os.path.expanduser(f"{path}/{record}")) for record in _RECORDS)


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(os.path.expanduser(folder)))
    except OSError:
        return []
