"""Decides what is a secret, and keeps secrets out of logs, records and steps' environments."""

from __future__ import annotations

import binascii
import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

# Names in noxyard.lock depend on these two, so they must never change. Add new words below.
SECRET_WORDS = "token|signature|password|secret|api_?key|accesskeyid"
_SIGNED_URL = (  # Azure, S3, Google and CloudFront.
    r"s(ig|[eiprstv]|ip|pr|rt|k[a-z]+)|x-(amz|goog)-.*|expires|policy|key-pair-id|googleaccessid"
    r"|jwt|auth"
)

# These four read a name as lower-case words, each between underscores.
_SAYS_SECRET = re.compile(
    rf"({SECRET_WORDS}|pass(wd|words|phrase)|secrets|credentials?|authorization"
    r"|(access|api|private|signing)_?keys?|(access|api|auth)_tokens)_"
)
_MAY_SAY_SECRET = re.compile(r"(_(keys?|pat|auth|jwt|sig|pass)|._pwd)_$")
_ORDINARY = re.compile(
    r"_(pub(lic)?|cache|sort|primary|foreign|partition|lookup|input|output|value)_keys?(?=_)"
    r"|_(bos|eos|pad|unk|sep|cls|mask|stop|start|end|first|next|per)_token(?=_)|_(must|to)_pass(?=_)"
)
_ABOUT_A_SECRET = re.compile(
    r"_(variables?|vars?|env|names?|files?|paths?|dirs?|folders?|url|uri|endpoint|command|helper"
    r"|type|kind|format|mode|method|source|provider|header|count|limit|budget|length|size"
    r"|(?<!access_key_)ids?)_$"
)

_HARMLESS = re.compile(
    r"(api-)?version|(artifact|file)?name|(sub)?path|arch|branch|download|file|format|package"
    r"|platform|project|ref|rev(ision)?|sha256|subdirectory|tag",
    re.I,
)
_STRUCTURE = ("status", "kind", "path", "session", "profile", "runner")
"""These fields are never masked: programs read them, and they hold none of the user's text."""
_LOGIN = re.compile(r"://(?:([^/:\s]*):)?([^/\s]+)@")
_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s'\"]+)")
_ENTRY = re.compile(r"""([\w-]+)["']?\s*=\s*["']?([^\s"',{}]+)""")
_PLAIN_WORDS = re.compile(r"(?=.{12})[a-z]{1,12}([-_/][a-z]{1,12})+")
_ADDING = threading.Lock()


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether the name of a variable, setting, URL parameter or file suggests a secret.

    `api_token` and `CACHE_SIGNING_KEY` do. `token_variable`, `public_key` and `max_tokens` do not.
    """
    words = _words(name)
    says = _SAYS_SECRET.search(words) or _MAY_SAY_SECRET.search(words)
    return bool(says) and not _ABOUT_A_SECRET.search(words)


def is_secret(name: str, value: str) -> bool:
    """Return whether `value` is a secret, and not a switch, a path or a variable's name."""
    if not is_secret_name(name) or value.lower() in ("", "0", "1", "true", "false", "yes", "no"):
        return False
    names_a_variable = re.fullmatch("[A-Z]+(_[A-Z]+)+", value) and is_secret_name(value)
    # A `key` or an `auth` may be a column or a method, such as `hidden_states` or `kerberos`.
    a_term = re.fullmatch("[a-z]{1,12}([_.][a-z]+)*", value) and not _SAYS_SECRET.search(
        _words(name)
    )
    a_path = re.search(r"[/\\.]", value) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111 (never raise)
    return not (names_a_variable or a_term or a_path)


def holds_secret(name: str, value: object) -> bool:
    """Return whether a variable or a setting is a secret, or has one among its items."""
    return any(is_secret(*each) for each in _named_texts(name, value))


def _named_texts(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each text in a value, with each name that it stands under."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _named_texts(str(key), each)
            if is_secret_name(name):
                yield from _named_texts(name, each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _named_texts(name, each)
    elif isinstance(value, str):
        yield name, value.strip()


def grants_access(parameter: str) -> bool:
    """Return whether a URL's parameter grants access, as opposed to identifying the file."""
    return bool(re.fullmatch(f"{_SIGNED_URL}|.*({SECRET_WORDS})", parameter, re.I))


def _words(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return _ORDINARY.sub("_plain", f"_{'_'.join(words)}_".lower())


class Secrets:
    """Collects a nox call's secrets: declared ones, those whose name says so, and those in URLs."""

    def __init__(self, variables: Mapping[str, str], texts: Iterable[str] = ()) -> None:
        self.masks: dict[str, str] = {}
        """Each text to hide, longest first, and what is shown in its place."""
        for name, value in variables.items():
            self.add_named(name, value)
        for text in texts:
            self.add_from_urls(text)

    @property
    def values(self) -> list[str]:
        return list(self.masks)

    def add(self, value: str, shown: str = MASK) -> None:
        """Hide `value`, also in Base64, and as a URL, a shell, JSON or Python would quote it."""
        lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= 8]
        quoted = (
            quote(value, safe="", errors="replace"),
            json.dumps(value)[1:-1],
            repr(value)[1:-1],
        )
        in_shells = (value.replace("'", each) for each in ("'\"'\"'", "''"))
        forms = dict.fromkeys(filter(None, (value, *lines, *quoted, *in_shells)), shown)
        forms |= dict.fromkeys(_in_base64(value), MASK)
        with _ADDING:
            self.masks = dict(sorted((forms | self.masks).items(), key=lambda e: -len(e[0])))

    def add_named(self, name: str, value: object) -> None:
        """Add the secrets in a variable or a setting, which may be a list or a mapping."""
        for key, text in _named_texts(name, value):
            self.add_from_urls(text)
            if not is_secret(key, text):
                continue
            if len(text) >= 8 or re.fullmatch(r"(?=.*[a-zA-Z])(?=.*\d).{6,}", text):
                self.add(text)
                self.add(re.sub(r"(?i)^(bearer|basic|token) +(?=\S{8})", "", text))
            else:  # Alone, it could be any word.
                self.add(f"{key}={text}", f"{key}={MASK}")

    def add_assignments(self, texts: Iterable[str]) -> None:
        """Add the secrets in each `KEY=VALUE` that could not be read as a setting."""
        for text in texts:
            key, _, value = text.partition("=")
            for name, each in [(key.rpartition(".")[2], value), *_ENTRY.findall(value)]:
                self.add_named(name, each)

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
            named = is_secret(name, value)
            if not named and _PLAIN_WORDS.fullmatch(value):
                # Outside the URL, it is an ordinary name.
                self.add(f"{name}={value}", f"{name}={MASK}")
            elif len(value) >= (8 if named else 12):
                self.add(value)
                self.add(unquote(value))
            elif named or len(value) >= 8:  # Alone, it could be any word.
                self.add(f"{name}={value}")

    def found_in(self, data: bytes) -> bool:
        """Return whether a file's content holds one of the secrets, or any private key."""
        return b"PRIVATE KEY" in data or any(_bytes(each) in data for each in self.masks)

    def mask(self, value: Any) -> Any:
        """Return text, JSON data or a record with every secret replaced."""
        if isinstance(value, str):
            for secret, shown in self.masks.items():
                value = value.replace(secret, shown)
        elif isinstance(value, dict):
            return {
                key: each if key in _STRUCTURE else self.mask(each) for key, each in value.items()
            }
        elif isinstance(value, list | tuple):
            masked = map(self.mask, value)
            return list(masked) if isinstance(value, list) else tuple(masked)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            # A field that is marked "fixed" holds one of noxyard's own words, which programs read.
            fixed = {each.name for each in dataclasses.fields(value) if each.metadata.get("fixed")}
            texts = {name: each for name, each in vars(value).items() if name not in fixed}
            return dataclasses.replace(value, **self.mask(texts))
        return value


def _in_base64(value: str) -> Iterator[str]:
    """Yield what Base64 makes of `value` after any text, as in a header for basic authentication.

    Three bytes become four characters, so there are three forms. Each leaves out the characters at
    its ends that depend on the neighbouring text. The `base64` command also breaks a long value
    into lines of 57 bytes each.
    """
    data = _bytes(value)
    for before in range(3) if len(data) >= 8 else ():
        text = binascii.b2a_base64(bytes(before) + data).decode()
        yield text[-(-before * 4 // 3) : (before + len(data)) * 4 // 3]
    for start in range(0, len(data) - 7, 57) if len(data) > 57 else ():
        line = data[start : start + 57]
        yield binascii.b2a_base64(line).decode()[: len(line) * 4 // 3]


class StreamMask:
    """Masks a stream of bytes, even if a secret is split between chunks."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = {_bytes(each): _bytes(shown) for each, shown in secrets.masks.items()}
        self._held = b""
        self.changed = False
        """Whether it has masked anything."""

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
        for secret, shown in self._secrets.items():
            self.changed |= secret in data
            data = data.replace(secret, shown)
        return data


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _unfinished(data: bytes, secret: bytes) -> int:
    """Return where the end of `data` could be the start of `secret`, or else its length."""
    start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return len(data) if start < 0 else start


# Keeps libraries' logs off the console, and secrets out of the logs that do show.
#
# nox shows every log record, and libraries log URLs, headers and keys. A record is judged when it
# is made, since a library may have a handler of its own.

_INSTALLED = re.compile(r"[\\/](site-packages|dist-packages|lib[\\/]python3[\d.]*t?)[\\/]")


class _Records:
    """Makes log records. Only nox's, and those from the project's own files, reach a handler."""

    def __init__(self) -> None:
        self._make = logging.getLogRecordFactory()
        self.project: Path | None = None
        self.secrets = Secrets({})

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        if not self._is_wanted(record):
            record.levelno = logging.NOTSET - 1  # Below every handler's level.
            return record
        with contextlib.suppress(TypeError, ValueError):  # The handler reports a bad format.
            record.msg, record.args = self.secrets.mask(record.getMessage()), ()
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            record.exc_text = self.secrets.mask(traceback)
        return record

    def _is_wanted(self, record: logging.LogRecord) -> bool:
        if record.name == "nox":
            return True
        if self.project is None or _INSTALLED.search(record.pathname):
            return False
        return Path(record.pathname).resolve().is_relative_to(self.project)


def silence_libraries(project: Path | None = None, secrets: Secrets | None = None) -> None:
    """From now on, only nox and the files in `project` may log, and `secrets` are masked."""
    records = logging.getLogRecordFactory()
    if not isinstance(records, _Records):
        logging.setLogRecordFactory(records := _Records())
    records.project = project.resolve() if project else records.project
    records.secrets = secrets or records.secrets
