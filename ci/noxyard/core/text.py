"""Small helpers for text that people read, and for values that people supply."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any, Literal

# Small helpers for text that people read.

_ANSI = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-~]"


def strip_ansi(text: str) -> str:
    """`text` without the escape codes that colour or steer a terminal."""
    return re.sub(_ANSI, "", text)


def plural(count: int, noun: str) -> str:
    """Such as `1 error` and `2 errors`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


# Checks a value against its annotation, for data that a pipeline or a file supplies.


def wrong_field(value: Any) -> str:
    """A phrase about the first field of a dataclass that has the wrong type; empty with none."""
    table: Any = type(value)
    for name, kind in _hints(table).items():
        each = getattr(value, name)
        if not fits(each, kind):
            return f"{type(value).__name__}.{name} cannot be {each!r:.120}"
    return ""


def fits(value: Any, kind: Any) -> bool:
    """Any collection will do for another, a path for text, and anything for a bool."""
    if kind is Any or kind is bool:
        return True
    if kind is str:
        return isinstance(value, str | PurePath)
    if kind is float:
        return hasattr(value, "__float__")
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if origin in (Mapping, dict):
        return isinstance(value, Mapping) and all(all(map(fits, e, inner)) for e in value.items())
    if origin and issubclass(origin, Collection):
        if not isinstance(value, Collection) or isinstance(value, str | Mapping):
            return False
        kinds = inner if origin is tuple and inner[-1] is not ... else inner[:1] * len(value)
        return len(kinds) == len(value) and all(map(fits, value, kinds))
    if not isinstance(value, origin or kind):
        return False
    return not (dataclasses.is_dataclass(value) and wrong_field(value))


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {each.name: hints[each.name] for each in dataclasses.fields(kind)}
