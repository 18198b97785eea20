"""Telling a client that asks again and again only what has changed."""

import secrets
import threading
from collections.abc import Mapping
from typing import Any

_MOST_GONE = 1000


class Ledger:
    """Named values, each with the turn at which it last changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start()

    def news(self, now: Mapping[str, object], cursor: str | None) -> dict[str, Any]:
        """What is `changed` and `gone` since the answer that had this `cursor`. If that is not known, the `whole`."""
        with self._lock:
            self._note(now)
            known, _, turn = (cursor or "").partition(":")
            is_whole = known != self._id or not turn.isdecimal()
            since = -1 if is_whole else int(turn)
            return {
                "cursor": f"{self._id}:{self._turn}",
                "whole": is_whole,
                "changed": {name: value for name, (value, turn) in self._values.items() if turn > since},
                "gone": [name for name, turn in self._gone.items() if turn > since and not is_whole],
            }

    def _start(self) -> None:
        self._id = secrets.token_hex(4)
        self._turn = 0
        self._values: dict[str, tuple[object, int]] = {}
        self._gone: dict[str, int] = {}

    def _note(self, now: Mapping[str, object]) -> None:
        if len(self._gone) > _MOST_GONE:
            self._start()
        self._turn += 1
        for name in self._values.keys() - now.keys():
            del self._values[name]
            self._gone[name] = self._turn
        for name, value in now.items():
            if name not in self._values or not _is_same(self._values[name][0], value):
                self._values[name] = value, self._turn
                self._gone.pop(name, None)


def _is_same(first: object, second: object) -> bool:
    return first is second or first == second or repr(first) == repr(second)  # NaN equals nothing
