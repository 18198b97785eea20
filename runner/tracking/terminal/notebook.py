"""Progress in a Jupyter notebook: one output of the cell, which is replaced as the work goes on."""

import html
import importlib
import sys
from typing import Any


def is_open() -> bool:
    """Whether output goes to a kernel's cell. Under `quiet` it does not, and a terminal's IPython has no kernel."""
    return "IPython" in sys.modules and hasattr(sys.stdout, "pub_thread")


class Panel:
    """It needs no widgets, so every front end shows it, and a saved notebook keeps its last state."""

    def __init__(self, text: str) -> None:
        self._shown = _bundle(0.0, text)
        self._handle: Any = importlib.import_module("IPython.display").display(self._shown, raw=True, display_id=True)

    def show(self, fraction: float, text: str) -> None:
        bundle = _bundle(fraction, text)
        if bundle != self._shown:
            self._shown = bundle
            self._handle.update(bundle, raw=True)


def _bundle(fraction: float, text: str) -> dict[str, str]:
    line = f"{fraction:.0%}  {text}"
    bar = f'<progress value="{fraction:.3f}" max="1" style="width:20em"></progress>'
    return {"text/plain": line, "text/html": f"{bar}<pre>{html.escape(line)}</pre>"}
