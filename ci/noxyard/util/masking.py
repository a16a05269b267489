"""Keeps secrets out of logs, records and the console."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

SECRET_WORDS = "token|signature|password|secret|api_?key|accesskeyid"
"""A variable or a URL's parameter whose name ends in one of these holds a secret."""
_SECRET_NAME = re.compile(f"({SECRET_WORDS}|passwd|_pat|access_key)$", re.I)
_HARMLESS = re.compile(
    r"(api-)?version|(artifact|file)?name|(sub)?path|arch|branch|download|file|format|package"
    r"|platform|project|ref|rev(ision)?|sha256|subdirectory|tag",
    re.I,
)
_STRUCTURE = ("status", "kind", "path", "session", "profile", "runner")
"""Fields that programs read, and that hold nothing of the user's."""
_LOGIN = re.compile(r"://(?:([^/:\s]*):)?([^/\s]+)@")
_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s'\"]+)")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SAYS_SECRET = re.compile(
    rf"({SECRET_WORDS}|pass(wd|words|phrase)|secrets|credentials?|(access|private|signing)_key)_"
    r"|(_(keys?|pat|auth|authorization|jwt|sig|pass)|_access_key_id|(access|private)key|._pwd)_$"
)
_ORDINARY = re.compile(
    r"_(pub(lic)?|cache|sort|primary|foreign|partition|lookup|input|output|value)_keys?(?=_)"
    r"|_(bos|eos|pad|unk|sep|cls|mask|stop|start|end|first|next|per)_token(?=_)|_(must|to)_pass"
)
_ABOUT_A_SECRET = re.compile(
    r"_(variables?|vars?|env|names?|files?|paths?|dirs?|folders?|url|uri|endpoint|command|helper"
    r"|type|kind|format|mode|method|source|provider|header|count|limit|budget|length|size|ids?)_$"
)


def is_secret_name(name: str) -> bool:
    """Whether a variable, a setting, a URL's parameter or a file of this name holds a secret.

    `api_token` and `CACHE_SIGNING_KEY` do. `token_variable`, `public_key` and `max_tokens` do not.
    """
    words = _ORDINARY.sub("", f"_{'_'.join(_WORD.findall(name))}_".lower())
    about = _ABOUT_A_SECRET.search(words) and not words.endswith("_access_key_id_")
    return bool(_SAYS_SECRET.search(words)) and not about


class Secrets:
    """The declared secrets, variables that are named like one, and the passwords in URLs."""

    def __init__(self, variables: Mapping[str, str], texts: Iterable[str] = ()) -> None:
        self.values: list[str] = []
        for name, value in variables.items():
            if len(value) >= 8 and _SECRET_NAME.search(name):
                self.add(value)
        for text in (*variables.values(), *texts):
            self.add_from_urls(text)

    def add(self, value: str) -> None:
        lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= 8]
        forms = {value, quote(value, safe="", errors="replace"), *lines} - {""}
        self.values = sorted({*self.values, *forms}, key=len, reverse=True)

    def add_from_urls(self, text: str) -> None:
        if "://" not in text:
            return
        for login in _LOGIN.finditer(text):
            user, password = login.groups()
            if user and len(user) >= 20:  # A token may stand in the name's place.
                self.add(user)
            if len(password) >= (8 if user is not None else 20):
                self.add(password)
                self.add(unquote(password))
            elif user is not None:  # So short that, alone, it could be any word.
                self.add(f"{user}:{password}")
        for name, value in _PARAMETER.findall(text):
            if _HARMLESS.fullmatch(name):
                continue
            named = _SECRET_NAME.search(name)
            if len(value) >= (8 if named else 12):
                self.add(value)
                self.add(unquote(value))
            elif named or len(value) >= 8:  # Alone, it could be any word.
                self.add(f"{name}={value}")

    def found_in(self, data: bytes) -> bool:
        """Whether a file's content holds one of the secrets, or any private key."""
        known = (each.encode(errors="surrogateescape") for each in self.values)
        return b"PRIVATE KEY" in data or any(each in data for each in known)

    def mask(self, value: Any) -> Any:
        """Text, or JSON data, with every secret replaced."""
        if isinstance(value, str):
            for secret in self.values:
                value = value.replace(secret, MASK)
        elif isinstance(value, dict):
            return {
                key: each if key in _STRUCTURE else self.mask(each) for key, each in value.items()
            }
        elif isinstance(value, list | tuple):
            return [self.mask(each) for each in value]
        return value


class StreamMask:
    """Masks bytes, though a secret may be split between chunks."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = [each.encode(errors="surrogateescape") for each in secrets.values]
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        if not self._secrets:
            return chunk
        data = self._held + chunk
        cut = min(_unfinished(data, secret) for secret in self._secrets)
        # A whole secret may lie across the cut, when its end looks like another's start.
        while crossing := [
            start
            for secret in self._secrets
            if 0 <= (start := data.find(secret, max(0, cut - len(secret) + 1))) < cut
        ]:
            cut = min(crossing)
        self._held = data[cut:]
        return self._masked(data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._masked(held)

    def _masked(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        return data


def _unfinished(data: bytes, secret: bytes) -> int:
    """Where the end of `data` could be the start of `secret`; else its length."""
    start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return len(data) if start < 0 else start
