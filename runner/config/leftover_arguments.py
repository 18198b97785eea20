"""Arguments that one file wrote for its `_target_`, and that a later file leaves to another."""

from collections import defaultdict
from collections.abc import Iterator

from runner.common.log import warn
from runner.common.nested import Key, dotted, fetch, leaves
from runner.config import calls
from runner.config.yaml_file import REPLACE, Document, Origin


class Leftovers:
    """Follows the files as they merge, and warns of arguments that outlive their `_target_`."""

    def __init__(self) -> None:
        self._meant_for: dict[Key, tuple[Origin, str]] = {}  # by argument: where it was written, and for which target

    def note(self, merged: Document) -> None:
        """After each file is merged."""
        for key, target in _arguments(merged):
            origin = merged.origins.get(key)
            if origin and (key not in self._meant_for or self._meant_for[key][0] is not origin):
                self._meant_for[key] = origin, target

    def report(self, files: Document, final: Document) -> None:
        """`final` has the overrides too. An argument that one of them sets is meant, and so is a target."""
        left: dict[tuple[Key, str, str], list[str]] = defaultdict(list)
        in_files = dict(_arguments(files))
        for key, target in _arguments(final):
            origin, meant = self._meant_for.get(key, (None, target))
            if meant != target and in_files.get(key) == target and final.origins.get(key) == origin:
                left[key[:-1], meant, target].append(str(key[-1]))
        for (block, meant, target), names in left.items():
            is_nested = block[-1] in calls.ARGUMENTS and calls.has_class_path(fetch(final.value, block[:-1]))
            call, naming = (block[:-1], calls.CLASS_PATH) if is_nested else (block, calls.TARGET)
            warn(
                f"{final.place((*call, naming))}: '{dotted(call)}' is now {target}, but it keeps what "
                f"{final.place((*block, names[0]))} gave to {meant}: {', '.join(names)}. "
                f"To keep that, write it here too. To drop it, write '{call[-1]}: {REPLACE}' before this mapping."
            )


def _arguments(document: Document) -> Iterator[tuple[Key, str]]:
    """Each argument's key, with its target."""
    for key, target in leaves(document.value.get("params"), ("params",)):
        if key[-1] not in (calls.TARGET, calls.CLASS_PATH) or not isinstance(target, str) or target == "???":
            continue
        block = fetch(document.value, key[:-1])
        if key[-1] == calls.TARGET:
            yield from (((*key[:-1], name), target) for name in block if name not in ("_target_", "_partial_"))
            continue
        for part in calls.ARGUMENTS:
            if isinstance(block.get(part), dict):
                yield from (((*key[:-1], part, name), target) for name in block[part])
