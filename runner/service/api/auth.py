"""Who may log in, and the signed tokens that they get."""

import hashlib
import hmac
import os
import secrets
import time
import uuid
from pathlib import Path
from typing import Any

import jwt
import limits

from runner.common.errors import ConfigError
from runner.service.errors import Refused
from runner.service.store.database import Records

KEY_VARIABLE = "RUNNER_API_KEY"
_NAMES = uuid.UUID("6f1c0e0a-5b0e-4b53-9d53-72756e6e6572")
_SHORTEST_KEY = 16
_FAILED_LOGINS = limits.parse("10 per minute")  # from one address
_TICKET_SECONDS = 60


class Users:
    """Only a keyed hash of each key is held. A token ends when it expires or logs out, or when its key changes."""

    def __init__(self, records: Records, file: Path | None, lifetime: float) -> None:
        self.lifetime = lifetime
        self.new_key: str | None = None  # one that was made just now, to be shown this once
        self._secret = records.setting("secret", secrets.token_hex(32))
        keys = _read(file) if file else {}
        if key := os.environ.pop(KEY_VARIABLE, "").strip():  # so that no job inherits it
            keys["default"] = _checked(key, KEY_VARIABLE)
        hashes = {name: self._hash(key) for name, key in keys.items()}
        if not keys:
            key = secrets.token_urlsafe(24)
            hashes["default"] = records.setting("generated key", self._hash(key))
            if hashes["default"] == self._hash(key):
                self.new_key = key
        if len(set(hashes.values())) < len(hashes):
            raise ConfigError(f"Two users have the same key, in {file} or {KEY_VARIABLE}.")
        self._hashes = {str(uuid.uuid5(_NAMES, name)): each for name, each in hashes.items()}
        self.names = dict(zip(self._hashes, hashes, strict=True))
        for user, name in self.names.items():
            records.note_user(user, name)
        self._records = records
        self._logged_out = {each["id"] for user in self.names for each in records.all(user, "logout")}
        self._failures = limits.strategies.MovingWindowRateLimiter(limits.storage.MemoryStorage())

    def log_in(self, key: str, address: str = "") -> dict[str, str]:
        # The right key is refused too, or guessing could simply go on.
        if not self._failures.test(_FAILED_LOGINS, address):
            seconds = max(1, round(self._failures.get_window_stats(_FAILED_LOGINS, address).reset_time - time.time()))
            raise Refused(f"Too many logins have failed. Try again in {seconds} s.", 429, {"Retry-After": str(seconds)})
        given = self._hash(key)
        for user, known in self._hashes.items():
            if hmac.compare_digest(given, known):
                claims = {"sub": user, "key": known[:16], "exp": time.time() + self.lifetime}
                return {"user_id": user, "token": jwt.encode(claims, self._secret, "HS256")}
        self._failures.hit(_FAILED_LOGINS, address)
        raise Refused("The key is not known.", 401)

    def log_out(self, token: str) -> None:
        claims = self._claims(token)
        user = claims["sub"]
        with self._records.transaction():
            for each in self._records.all(user, "logout"):
                if each["expires"] < time.time():
                    self._records.delete(user, "logout", each["id"])
            self._records.put(user, "logout", _id_of(claims), {"id": _id_of(claims), "expires": claims["exp"]})
        self._logged_out.add(_id_of(claims))

    def holder(self, token: str) -> str:
        return self._claims(token)["sub"]

    def ticket(self, user: str, wanted: dict[str, str]) -> str:
        """For one download, within a minute. It is no token, since it has no `key`."""
        return jwt.encode({"sub": user, "for": wanted, "exp": time.time() + _TICKET_SECONDS}, self._secret, "HS256")

    def ticket_holder(self, ticket: str) -> tuple[str, dict[str, str]]:
        try:
            claims = jwt.decode(ticket, self._secret, ["HS256"], options={"require": ["exp", "sub", "for"]})
        except (jwt.InvalidTokenError, ValueError):
            raise Refused("This link is no longer valid. Download it from the page again.", 401) from None
        return claims["sub"], claims["for"]

    def _claims(self, token: str) -> dict[str, Any]:
        try:
            claims = jwt.decode(token, self._secret, ["HS256"], options={"require": ["exp", "sub", "key"]})
        except jwt.ExpiredSignatureError:
            raise Refused("The token has expired. Log in again.", 401) from None
        except (jwt.InvalidTokenError, ValueError):
            raise Refused("Send 'Authorization: Bearer TOKEN', with the token from logging in.", 401) from None
        if self._hashes.get(claims["sub"], "")[:16] != claims["key"]:
            raise Refused("The token's key is no longer valid. Log in again.", 401)
        if _id_of(claims) in self._logged_out:
            raise Refused("The token has logged out. Log in again.", 401)
        return claims

    def _hash(self, key: str) -> str:
        return hmac.new(self._secret.encode(), key.encode(errors="replace"), hashlib.sha256).hexdigest()


def _id_of(claims: dict[str, Any]) -> str:
    """No two logins have the same time."""
    return f"{claims['sub']} {claims['exp']!r}"


def _read(file: Path) -> dict[str, str]:
    try:
        data = file.read_bytes()
        lines = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the users in {file}: {error}") from None
    keys: dict[str, str] = {}
    for number, words in enumerate(map(str.split, lines), 1):
        if words and not words[0].startswith("#"):
            if len(words) != 2 or words[0] in keys:
                raise ConfigError(f"{file}:{number}: expected a new name, then a key.")
            keys[words[0]] = _checked(words[1], f"{file}:{number}")
    if not keys:
        raise ConfigError(f"{file} has no users. Each line is a name, then a key.")
    return keys


def _checked(key: str, place: str) -> str:
    if len(key) < _SHORTEST_KEY:
        raise ConfigError(f"{place}: a key needs at least {_SHORTEST_KEY} characters.")
    return key
