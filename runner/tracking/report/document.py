"""The HTML file around the scripts that the report and the live page share."""

import base64
import hashlib
import importlib.resources
from collections.abc import Sequence
from pathlib import Path
from string import Template

from runner.tracking.report.facts import to_json

STATIC = Path(__file__).with_name("static")
_SCRIPTS = (
    "elements", "format", "address", "table", "plot", "lines", "charts", "media", "details", "panel",
    "runs", "run", "scales", "parallel", "parameters", "sweep", "app",
)  # fmt: skip


def plotly() -> str:
    """The script that Plotly's package carries."""
    return (importlib.resources.files("plotly") / "package_data/plotly.min.js").read_text("utf-8")


def html(scripts: Sequence[Path], data: object = None, *, plotly_at: str | None = None) -> str:
    """`scripts` give the shared ones their data. With `plotly_at` it may ask its server, and without, nobody."""
    own = "\n".join(file.read_text("utf-8") for file in [*(STATIC / f"{name}.js" for name in _SCRIPTS), *scripts])
    inline = [own] if plotly_at else [plotly(), own]
    allowed = [f"'sha256-{base64.b64encode(hashlib.sha256(each.encode()).digest()).decode()}'" for each in inline]
    elements = [f"<script>{each}</script>" for each in inline]
    if plotly_at:
        allowed.append("'self'")
        elements.insert(0, f'<script src="{plotly_at}"></script>')
    return Template((STATIC / "page.html").read_text("utf-8")).substitute(
        connect="'self'" if plotly_at else "'none'",
        allowed=" ".join(allowed),
        style=(STATIC / "page.css").read_text("utf-8"),
        # With no "<" in it, the data cannot end its element. The scripts put all of it on the page as text.
        data=to_json(data).replace("<", "\\u003c"),
        scripts="\n".join(elements),
    )
