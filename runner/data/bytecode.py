"""Everything that a function's code takes from outside itself, read from its bytecode."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")
# Newer Pythons join two instructions into one.
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
# These only share a variable with an inner function, whose own code is read too.
_SHARING = ("MAKE_CELL", "LOAD_CLOSURE")
_ON_VARIABLES = frozenset(dis.haslocal + dis.hasfree)


class Reference(NamedTuple):
    """A name and the attributes that follow it, such as `self.images` or `np.random.rand`."""

    scope: Literal["self", "closure", "global"]
    name: str
    attributes: tuple[str, ...]
    is_indexed: bool  # at once, by a method's first argument as it was given: `self.labels[index]`


class Uses(NamedTuple):
    """Any value that the function handles is an argument, a constant, a reference, or is made from those."""

    references: tuple[Reference, ...]
    attributes: frozenset[str]  # that it reads of other values


class _Operation(NamedTuple):
    name: str
    variable: str | None = None
    outer_name: str | None = None  # of a global, an attribute or an import
    is_jump_target: bool = False


@functools.lru_cache(maxsize=256)
def uses(code: CodeType, is_method: bool) -> Uses | None:
    """None if it does more to the outside than read it, as an import or an assignment to an attribute does."""
    if is_method and not code.co_argcount:
        return None
    scopes: dict[str, Literal["self", "closure"]] = dict.fromkeys(code.co_freevars, "closure")
    if is_method:
        scopes[code.co_varnames[0]] = "self"
    bodies = [list(_operations(each)) for each in _with_inner(code)]
    changed = {each.variable for body in bodies for each in body if each.name not in _VARIABLE_LOADS}
    changed.update(name for inner in _with_inner(code)[1:] for name in inner.co_varnames + inner.co_cellvars)
    if changed & scopes.keys():
        return None
    index = code.co_varnames[1] if is_method and code.co_argcount > 1 else None
    if index in changed:
        index = None

    references = []
    attributes = set()
    for body in bodies:
        while body:
            operation = body.pop(0)
            if operation.variable in scopes:
                references.append(_reference(scopes[operation.variable], operation.variable, body, index))
            elif operation.name == "MATCH_CLASS":  # which reads attributes that the code does not load
                return None
            elif operation.outer_name is None:
                continue
            elif operation.name == "LOAD_GLOBAL":
                references.append(_reference("global", operation.outer_name, body, index))
            elif operation.name in _ATTRIBUTE_LOADS:
                attributes.add(operation.outer_name)
            else:
                return None
    return Uses(tuple(dict.fromkeys(references)), frozenset(attributes))


def _reference(
    scope: Literal["self", "closure", "global"], name: str, rest: list[_Operation], index: str | None
) -> Reference:
    """Takes its attributes from `rest`. Where a jump arrives, the value may be another: `(a if b else c).d`."""
    attributes = []
    while rest and rest[0].name in _ATTRIBUTE_LOADS and not rest[0].is_jump_target:
        attributes.append(str(rest.pop(0).outer_name))
    following = rest[:2]
    is_indexed = (
        index is not None
        and len(following) == 2
        and following[0].variable == index
        and following[1].name == "BINARY_SUBSCR"
        and not any(each.is_jump_target for each in following)
    )
    return Reference(scope, name, tuple(attributes), is_indexed)


def _with_inner(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(each for function in inner for each in _with_inner(function))]


def _operations(code: CodeType) -> Iterator[_Operation]:
    for each in dis.get_instructions(code):
        if each.opname in _SHARING:
            continue
        if each.opname in _PAIRS:
            first, second = _PAIRS[each.opname]
            yield _Operation(first, each.argval[0], is_jump_target=each.is_jump_target)
            yield _Operation(second, each.argval[1])
        elif each.opcode in _ON_VARIABLES and isinstance(each.argval, str):
            yield _Operation(each.opname, each.argval, is_jump_target=each.is_jump_target)
        elif each.opcode in _ON_VARIABLES or each.opcode in dis.hasname:
            yield _Operation(each.opname, outer_name=str(each.argval), is_jump_target=each.is_jump_target)
        else:
            is_subscript = each.opname == "BINARY_OP" and each.argrepr == "[]"
            yield _Operation("BINARY_SUBSCR" if is_subscript else each.opname, is_jump_target=each.is_jump_target)
