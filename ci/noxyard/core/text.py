"""Helpers for text that people read, and the decoder of data that people and files supply."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_ANSI = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-~]"
TAIL_BYTES = 16 << 10
_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"


def strip_ansi(text: str) -> str:
    """Return `text` without the escape codes that colour or steer a terminal."""
    return re.sub(_ANSI, "", text)


def printable(text: str) -> str:
    """Return `text` without what would steer a terminal or break XML. Tabs and line feeds stay."""
    if text.isprintable():
        return text
    return re.sub(_CONTROLS, "", strip_ansi(re.sub(r"\r\n?", "\n", text)))


def last_lines(data: bytes, count: int) -> list[str]:
    """Return the last lines as a terminal would leave them: a redrawn line has its last form."""
    lines = data.decode(errors="replace").rstrip().split("\n")[-count:]
    shown = [printable(line.rstrip().rpartition("\r")[2]) for line in lines]
    return shown if any(shown) else []


def tail_of(path: Path, count: int) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            data = file.read(TAIL_BYTES)
    except OSError:
        return []
    return last_lines(b"..." + data if start else data, count)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def with_and(names: Sequence[str]) -> str:
    """Return the names as they stand in a sentence: "a, b and c"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else "".join(names)


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 error` and `2 errors`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def decode(data: object, kind: type[T]) -> T:
    """Return JSON or TOML `data` as a `kind`. The ValueError says what is wrong, and where."""
    try:
        return msgspec.convert(data, kind, dec_hook=lambda path_type, text: path_type(text))
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace(" - at `$.", " at `")[:300]) from None


def field_values(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name. `vars` lacks those that `decode` left at the default."""
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}


def fits(data: object, kind: Any) -> bool:
    """Return whether `data` can be decoded as a `kind`."""
    try:
        decode(data, kind)
    except ValueError:
        return False
    return True


def wrong_key(data: Mapping[str, Any], kind: Any) -> str:
    """Return the first key whose value does not fit that field of the class `kind`, or ""."""
    return next((key for key, each in data.items() if not fits(each, _field_types(kind)[key])), "")


def wrong_field(value: Any) -> str:
    """Describe the first field of a team's dataclass that has the wrong type, or return ""."""
    name = wrong_key(as_data(value), type(value))
    return name and f"{type(value).__name__}.{name} cannot be {getattr(value, name)!r:.120}"


def as_data(value: Any, annotation: object = None) -> Any:
    """Return a value from a user's pipeline as plain data, for `decode`.

    Collections become lists, paths become text, and NumPy numbers become floats. Any value is
    accepted for a field that is annotated as bool.
    """
    if annotation == "bool":
        return bool(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return {each.name: as_data(getattr(value, each.name), each.type) for each in fields}
    if isinstance(value, str | PurePath):
        return str(value)
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    if isinstance(value, Collection) and not isinstance(value, Mapping):
        return list(map(as_data, value))
    return value


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)
