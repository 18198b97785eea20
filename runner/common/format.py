"""Numbers and times as short text."""

from collections.abc import Mapping, Sequence


def number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def three_digits(value: float) -> str:
    """At least three, and never in powers of ten for a large number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def mean_and_std(mean: float, std: float | None) -> str:
    return number(mean) if std is None else f"{number(mean)} ± {std:.2g}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listing(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def describe_values(values: Mapping[str, object], most: int = 8) -> str:
    shown = "  ".join(f"{key} {number(value)}" for key, value in list(values.items())[:most])
    if len(values) > most:
        shown += f"  and {len(values) - most} more"
    return shown


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"
