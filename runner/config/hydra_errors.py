"""Turning what Hydra raises into a message that begins with the file and line, or the override, that is at fault."""

import os
import re
from pathlib import Path

import yaml

from runner.common import log, secrets
from runner.common.errors import ConfigError, nearest
from runner.common.nested import leaves
from runner.config import yaml_file
from runner.config.schema import outline

_NAMED_FILE = re.compile(r"In '?([\w./@-]+)'?: ")


def config_file(name: str, folders: list[Path]) -> Path | None:
    """The file of one of Hydra's config paths, from the launch folder."""
    for folder in folders:
        file = folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
        if file.is_file():
            return Path(os.path.relpath(file))
    return None


def explain(error: Exception, primary: Path, overrides: dict[str, str], place: str) -> ConfigError:
    """`overrides` has the place of each. `place` is where the tree was named."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        return ConfigError(f"{os.path.relpath(mark.name)}:{mark.line + 1}: bad YAML: {error.problem}.")
    if isinstance(error, UnicodeError):
        return ConfigError(f"{_not_utf8(primary.parent) or place}: Hydra reads only UTF-8 text. Save the file so.")
    text = str(error) or str(error.__cause__ or type(error).__name__)
    cause = str(error.__cause__ or error.__context__ or "")
    reason = _reason(text, cause)
    missing = getattr(error, "missing_cfg_file", None)
    if missing:
        group, _, option = missing.rpartition("/")
        options = getattr(error, "options", None) or []
        reason = f"Could not find '{missing}'."
        if options:
            reason += nearest(option, options) if len(options) > 8 else f" '{group}' has: {', '.join(options)}."
        if group.startswith("hydra/"):
            stock = "default" if "default" in options else "basic"
            reason += (
                " It may come with a plugin of Hydra's, which the runner would not use. "
                f"Install that, or add {group}={stock} to hydra.overrides."
            )
    reason = reason.replace("add --multirun to your command line", "give it a space in `runner sweep`")
    if re.match(r"Could not override '[\w/]+@", reason):
        reason += " Hydra reads '# @package' only on a file's first line."
    setting = re.match(r"Could not override '(\w+)\.", reason)
    hint = nearest(setting[1], outline() or {}) if setting else ""
    if "Did you mean" in hint and setting and not (primary.parent / setting[1]).is_dir():
        reason += hint
    culprit = _override_at_fault(text, missing, overrides) or _line_at_fault(text, missing, primary)
    return ConfigError(f"{culprit or place}: Hydra: {secrets.hidden(reason)}")


def _reason(text: str, cause: str) -> str:
    """The first paragraph, without OmegaConf's lines of detail."""
    first = _NAMED_FILE.sub("", text, count=1).split("\n\n")[0]
    lines = [line for line in first.splitlines() if not line.startswith((" ", "\t"))]
    if text.startswith("Error merging") and cause:
        lines.append(f"({cause.splitlines()[0]})")
    return " ".join(lines).rstrip(".") + "."


def _override_at_fault(text: str, missing: str | None, overrides: dict[str, str]) -> str | None:
    for override, place in reversed(overrides.items()):
        name, _, value = override.partition("=")
        group = name.lstrip("+~").partition("@")[0]
        if missing:
            options = [each.strip(" '\"") for each in value.strip("[]").split(",")]
            if missing in (f"{group}/{option}" for option in options):
                return place
            continue
        names_its_key = f"'{name.lstrip('+~')}'" in text and not _NAMED_FILE.match(text)
        names_its_key |= text.startswith(f"Multiple values for {group}.")
        if override in text or names_its_key or not _parses(override):
            return place
    return None


def _parses(override: str) -> bool:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def _line_at_fault(text: str, missing: str | None, primary: Path) -> str | None:
    named = _NAMED_FILE.match(text)
    file = config_file(named[1], [primary.parent]) if named else None
    # The message names the file that holds the default, but another file may have overridden its option.
    files = [file] if file else []
    if missing or not file:
        files += [Path(os.path.relpath(each)) for each in (primary, *sorted(primary.parent.rglob("*.yaml")))]
    for each in files:
        if place := _place_in(each, text, missing, is_named=each == file):
            return place
    return str(file) if file else None


def _place_in(file: Path, text: str, missing: str | None, *, is_named: bool) -> str | None:
    try:
        with log.scope(silent=True):
            document = yaml_file.read_file(file, str(file))
    except ConfigError:
        return None
    full_key = re.search(r"full_key: (\S+)", text)
    quoted = re.findall(r"'([^' ]+)'", _NAMED_FILE.sub("", text, count=1))
    for key, value in leaves(document.value, lists=True):
        in_defaults = key[:1] == ("defaults",)
        if missing:
            is_it = in_defaults and str(value).removesuffix(".yaml") == Path(missing).name.removesuffix(".yaml")
        elif in_defaults:
            group = str(key[-1]).split()[-1].lstrip("/")
            is_it = group in quoted and (is_named or value == "???")
        elif full_key and key:
            is_broken_here = isinstance(value, str) and value.count("${") > value.count("}")
            is_it = f".{full_key[1]}".endswith(f".{key[-1]}") and (is_named or is_broken_here)
        else:
            is_it = False
        if is_it:
            return document.place(key)
    return None


def _not_utf8(folder: Path) -> str | None:
    for file in sorted(folder.rglob("*.yaml")):
        try:
            file.read_bytes().decode()
        except UnicodeError:
            return f"{os.path.relpath(file)}:1"
    return None
