"""Helpers for text that people read, and the decoder of data that people and files supply."""

from __future__ import annotations

import dataclasses
import functools
import re
import typing
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_ANSI = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-~]"


def strip_ansi(text: str) -> str:
    """Return `text` without the escape codes that colour or steer a terminal."""
    return re.sub(_ANSI, "", text)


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
    """Return a team's value as plain data, for `decode`.

    Any collection will do for another, a path for text, a NumPy number for a number, and
    anything for a bool.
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
