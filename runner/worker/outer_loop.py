"""Noticing `for epoch in range(n)` around `run.batches`, whose first pass would spend the run's whole length."""

import ast
import inspect
import linecache
import types
from collections.abc import Iterator
from typing import NamedTuple

from runner.worker import variables

# Later attempts know the failure by this sentence.
SPENT = "The first pass of a loop around run.batches has trained the whole run, without the code between its epochs."
ADVICE = "Write `for epoch in run.epochs():` in place of that loop, and give the number of epochs in train.length."
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CONDITIONS = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.While)
_EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise)
_WRAPPERS = ("tqdm", "enumerate", "track")
_HARMLESS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.UnaryOp)
Site = list[tuple[types.CodeType, int]]


class OuterLoop(NamedTuple):
    place: str
    is_certain: bool  # to come round to run.batches again

    def __str__(self) -> str:
        return (
            f"run.batches goes on until train.length, so the first pass of the loop at {self.place} would train the "
            f"whole run, without the code between its epochs. {ADVICE}"
        )


def call_site() -> Site:
    return [(frame.f_code, frame.f_lineno) for frame in variables.user_frames()]


def around_the_caller() -> OuterLoop | None:
    """The nearest loop over a range of more than one number, in the calling function or in one that calls it."""
    for frame in variables.user_frames():
        for node in _enclosing(frame):
            if isinstance(node, _FUNCTIONS):
                break
            if isinstance(node, _CONDITIONS):  # which may hold only once
                return None
            if isinstance(node, ast.For) and node.body[0].lineno <= frame.f_lineno and _passes(node.iter, frame) > 1:
                may_leave = any(isinstance(each, _EXITS) for each in ast.walk(node))
                return OuterLoop(f"{frame.f_code.co_filename}:{node.lineno}", not may_leave)
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # a loop that draws from it does not start it again
            return None
    return None


def _enclosing(frame: types.FrameType) -> Iterator[ast.AST]:
    """Innermost first."""
    file = frame.f_code.co_filename
    linecache.checkcache(file)
    try:
        waiting: list[ast.AST] = [ast.parse("".join(linecache.getlines(file, frame.f_globals)))]
    except SyntaxError:  # a notebook's cell, or a file that is being edited
        return iter(())
    found = []
    while waiting:
        found.append(waiting.pop())
        for child in ast.iter_child_nodes(found[-1]):
            if getattr(child, "lineno", 0) <= frame.f_lineno <= getattr(child, "end_lineno", 0):
                waiting.append(child)
    return reversed(found)


def _passes(numbers: ast.expr, frame: types.FrameType) -> int:
    """Zero where that cannot be known without calling anything."""
    if not isinstance(numbers, ast.Call) or not numbers.args:
        return 0
    name = ast.unparse(numbers.func).rpartition(".")[2]
    if name in _WRAPPERS:
        return _passes(numbers.args[0], frame)
    parts = [each for argument in numbers.args for each in ast.walk(argument) if isinstance(each, ast.expr)]
    if name not in ("range", "trange") or not all(isinstance(each, _HARMLESS) for each in parts):
        return 0
    scope = variables.locals_of(frame)
    try:
        return len(range(*(eval(ast.unparse(each), frame.f_globals, scope) for each in numbers.args)))
    except Exception:  # the loop's body may have changed those variables
        return 0
