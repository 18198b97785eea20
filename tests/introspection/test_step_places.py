"""What the check before a replay sees. In each case the step itself shows that the change matters."""

import importlib
import sys

import pytest

from runner.introspection import places
from runner.introspection.change_detection import StepSnapshot

PRELUDE = """
import array, collections, functools, types, torch
import shelf.conf, shelf.bare.conf
"""
# What is set up, what the step returns, and the change.
CHANGES = {
    "package": ("", "shelf.conf.ALPHA", "shelf.conf.ALPHA = 2"),
    "package with no __init__": ("", "shelf.bare.conf.ALPHA", "shelf.bare.conf.ALPHA = 2"),
    "module in an attribute": ("o = types.SimpleNamespace(m=shelf.conf)", "o.m.ALPHA", "o.m.ALPHA = 2"),
    "module in a list": ("o = [shelf.conf]", "o[0].ALPHA", "o[0].ALPHA = 2"),
    "module as an argument": ("read = lambda m: m.ALPHA", "read(shelf.conf)", "shelf.conf.ALPHA = 2"),
    "module by getattr": ("", "getattr(shelf.conf, 'ALPHA')", "shelf.conf.ALPHA = 2"),
    "new in a module": ("", "getattr(shelf.conf, 'BETA', 1)", "shelf.conf.BETA = 2"),
    "import in a body": ("def f():\n from shelf.conf import ALPHA\n return ALPHA", "f()", "shelf.conf.ALPHA = 2"),
    "relative import": ("def f():\n from .conf import ALPHA\n return ALPHA", "f()", "shelf.conf.ALPHA = 2"),
    "function attribute": ("def f(): return f.w\nf.w = 1", "f()", "f.w = 2"),
    "new function attribute": ("def f(): return getattr(f, 'w', 1)", "f()", "f.w = 2"),
    "partial attribute": ("o = functools.partial(abs); o.w = 1", "o.w", "o.w = 2"),
    "dict subclass": ("class D(dict): pass\no = D(a=1); o.w = 1", "o.w", "o.w = 2"),
    "list subclass": ("class L(list): w = 1\no = L()", "o.w", "L.w = 2"),
    "tensor attribute": ("o = torch.ones(1); o.w = 1", "o.w", "o.w = 2"),
    "hidden class attribute": ("class C: w = 1\no = C()", "o.w", "o.w = 2"),
    "new class attribute": ("class B: w = 1\nclass C(B): pass\no = C()", "o.w", "C.w = 2"),
    "other class": ("class B: w = 1\nclass C: w = 2\no = B()", "o.w", "o.__class__ = C"),
    "patched forward": ("o = torch.nn.Identity()", "o(1)", "o.forward = lambda x: 2"),
    "special method": ("w = 1\nclass C:\n def __getitem__(self, at): return w\no = C()", "o[0]", "w = 2"),
    "constructor": ("w = 1\nclass C:\n def __init__(self): self.v = w", "C().v", "w = 2"),
    "bound get": ("o = {'a': 1}; get = o.get", "get('a')", "o['a'] = 2"),
    "read-only view": ("o = {'a': 1}; view = types.MappingProxyType(o)", "view['a']", "o['a'] = 2"),
    "set member": ("o = {'a'}", "'b' in o", "o.clear(); o.add('b')"),
    "inside a set member": ("class C: pass\nc = C(); c.w = 1; o = frozenset([c])", "[x.w for x in o]", "c.w = 2"),
    "dict key": ("o = {'a': None}", "'b' in o", "o.clear(); o['b'] = None"),
    "dict order": ("o = collections.OrderedDict(a=1, b=2)", "list(o)", "o.move_to_end('a')"),
    "array": ("o = array.array('f', [1])", "o[0]", "o[0] = 2"),
    "shape": ("o = torch.arange(4)", "o.tolist()", "o.data = o.data[:2]"),
    "strides": ("o = torch.arange(4).view(2, 2)", "o.tolist()", "o.t_()"),
    "dtype": ("o = torch.ones(1)", "o.tolist()", "o.data = o.data.view(torch.int32)"),
}
HARMLESS = {
    "what the code does not name": ("", "shelf.conf.ALPHA", "shelf.conf.COUNT += 1; shelf.conf.BETA = 2"),
    "what only built an object": ("w = 1\nclass C:\n def __init__(self): self.v = w\no = C()", "o.v", "w = 2"),
    "an equal set": ("o = {1000}", "1000 in o", "o.clear(); o.add(int('1000'))"),
}


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Imports a module of a package of the user's, whose `step` returns the expression."""
    (tmp_path / "shelf" / "bare").mkdir(parents=True)
    (tmp_path / "shelf" / "__init__.py").touch()
    for folder in ("shelf", "shelf/bare"):
        (tmp_path / folder / "conf.py").write_text("ALPHA = 1\nCOUNT = 0\n")
    monkeypatch.syspath_prepend(tmp_path)

    def load(set_up, expression):
        text = f"{PRELUDE}\n{set_up}\ndef step(): return {expression}\n"
        (tmp_path / "shelf" / "program.py").write_text(text)
        return importlib.import_module("shelf.program")

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "shelf"]:
        del sys.modules[name]


@pytest.mark.parametrize("kind", [*CHANGES, *HARMLESS])
def test_a_change_is_seen_if_the_step_would_give_another_result(program, kind):
    set_up, expression, change = (CHANGES | HARMLESS)[kind]
    module = program(set_up, expression)
    snapshot = StepSnapshot(module.step)
    before = module.step()
    assert snapshot.change(module.step) is None
    exec(change, vars(module))
    assert (module.step() != before) == (kind in CHANGES)
    assert bool(snapshot.change(module.step)) == (kind in CHANGES)
    assert snapshot.change(module.step) is None


def test_a_change_is_named_as_the_code_names_it(program):
    module = program("", "shelf.conf.ALPHA")
    snapshot = StepSnapshot(module.step)
    module.shelf.conf.ALPHA = 2
    assert snapshot.change(module.step) == "shelf.conf.ALPHA"


def test_the_places_that_seed_a_run_do_not_include_those_of_a_step(program):
    module = program("class D(dict): pass\no = D(a=1); o.w = 1", "shelf.conf.ALPHA")
    assert [name for name, _ in places.inside("o", module.o)] == ["o['a']"]
    assert list(places.inside("conf", module.shelf.conf)) == []
