"""Turns what users typed into the types that a settings table declares."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import types
import typing
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from noxyard.config.settings import Location, Settings, absolute
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.util.files import parse_toml

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}


@dataclass(frozen=True)
class ValueSource:
    name: str
    folder: Path
    """What its relative paths start from."""
    is_text: bool
    """A variable or an option has only text, which is parsed; TOML has types of its own."""


Given = Sequence[tuple[Any, ValueSource]]


def normal(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def is_table(kind: Any) -> bool:
    return typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Settings)


@functools.cache
def field_types(table: Any) -> dict[str, Any]:
    # nox loads a noxfile under a name that a later one may take, so its names are kept here.
    module = sys.modules.get(table.__module__)
    names = {"Path": Path, "Mapping": Mapping, "Literal": Literal, **vars(module or typing)}
    hints = typing.get_type_hints(table, localns=names)
    return {each.name: hints[each.name] for each in dataclasses.fields(table)}


def leaves(table: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Each setting's dotted key and type, through nested tables."""
    for name, kind in field_types(table).items():
        if is_table(kind):
            yield from leaves(kind, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", kind


def describe(kind: Any) -> str:
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container is Literal:
        return "one of " + ", ".join(map(str, inner))
    if container is tuple:
        return f"a list, each item {describe(inner[0])}"
    if container in (typing.Union, types.UnionType):
        return " or ".join(describe(each) for each in inner if each is not type(None))
    if container is Mapping or is_table(kind):
        return "a table"
    return _NAMES.get(kind, "text")


def unknown_key(key: str, known: Iterable[str], origin: ValueSource) -> NoxyardError:
    known = list(known)
    same_ending = [each for each in known if each.endswith(f".{normal(key)}")]
    nearest = did_you_mean(normal(key), same_ending or known)
    return NoxyardError(
        f"{origin.name}: there is no setting {key}.", nearest or "-- --help lists the settings."
    )


def _is_misspelt_field(name: str, kind: Any) -> bool:
    import difflib

    return bool(difflib.get_close_matches(normal(name), field_types(kind), cutoff=0.8))


def refuse_twins(table: Mapping[str, Any], origin: ValueSource) -> None:
    """Keys are read in any letter case, so TOML's own check does not find these."""
    counts = Counter(map(normal, table))
    if twins := [name for name in table if counts[normal(name)] > 1]:
        raise NoxyardError(
            f"{origin.name}: {twins[0]} is there twice, as {twins[-1]} too.", "Keep one."
        )


def merge(kind: Any, current: Any, given: Given, key: str) -> Any:
    """`current` with each given value on top. Tables are merged, and all else is replaced."""
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container in (typing.Union, types.UnionType):
        return _merge_union(kind, current, given, key)
    if not is_table(kind) and container is not Mapping:
        return [_convert(kind, value, origin, key) for value, origin in given][-1]

    entries: dict[str, list[tuple[Any, ValueSource]]] = {}
    for value, origin in given:
        table = _as_table(kind, value, origin, key)
        if is_table(kind):
            refuse_twins(table, origin)
        for name, each in table.items():
            if is_table(kind) and normal(name) not in field_types(kind):
                if not kind._rest or _is_misspelt_field(name, kind):
                    raise unknown_key(f"{key}.{name}", dict(leaves(kind, key)), origin)
                name, each = kind._rest, {name: each}
            entries.setdefault(normal(name) if is_table(kind) else name, []).append((each, origin))
    if container is Mapping:
        old = current or {}
        return {
            **old,
            **{n: merge(inner[1], old.get(n), e, f"{key}.{n}") for n, e in entries.items()},
        }
    changes = {
        name: merge(field_types(kind)[name], getattr(current, name, None), each, f"{key}.{name}")
        for name, each in entries.items()
    }
    try:
        return kind(**changes) if current is None else dataclasses.replace(current, **changes)
    except TypeError as error:
        missing = str(error).rpartition(": ")[2]
        raise NoxyardError(f"{given[-1][1].name}: {key} lacks {missing}.", "Add it.") from None


def _merge_union(kind: Any, current: Any, given: Given, key: str) -> Any:
    value, origin = given[-1]
    options = typing.get_args(kind)
    if value == "" and type(None) in options:  # TOML has no other way to say "none".
        return None
    real = [each for each in options if each is not type(None)]
    if len(real) == 1:
        return merge(real[0], current, [each for each in given if each[0] != ""], key)
    for option in real:
        try:
            return merge(option, None, given[-1:], key)
        except NoxyardError:
            continue
    raise _wrong(kind, value, origin, key)


def _as_table(kind: Any, value: Any, origin: ValueSource, key: str) -> dict[str, Any]:
    if origin.is_text and isinstance(value, str) and value.lstrip().startswith("{"):
        value = _inline_value(value, kind, origin, key)
    if isinstance(value, dict):
        return value
    if shorthand := getattr(kind, "_shorthand", ""):
        return {shorthand: value}
    raise _wrong(kind, value, origin, key)


def _convert(kind: Any, value: Any, origin: ValueSource, key: str) -> Any:
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    text = origin.is_text and isinstance(value, str)
    if kind is Any:
        return value
    if container is tuple:
        if text and value.lstrip().startswith("["):
            value = _inline_value(value, kind, origin, key)
        elif text:
            value = [item.strip() for item in value.split(",") if item.strip()]
        if isinstance(value, list):
            return tuple(merge(inner[0], None, [(item, origin)], key) for item in value)
    elif container is Literal:
        for option in inner:
            if str(option).lower() == str(value).strip().lower():
                return option
    elif kind in (bool, int, float):
        number = _parse_number(kind, value.strip()) if text else value
        fits = type(number) is kind or (kind is float and type(number) is int)
        if fits and (type(number) is not float or math.isfinite(number)) and abs(number) < 2**63:
            return kind(number)
    elif isinstance(value, str) and "\0" not in value:
        if kind is Path and value:
            return absolute(value, origin.folder)
        if kind is not Path:
            return Location.parse(value, origin.folder) if kind is Location else kind(value)
    raise _wrong(kind, value, origin, key)


def _parse_number(kind: Any, text: str) -> Any:
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        return None


def _inline_value(text: str, kind: Any, origin: ValueSource, key: str) -> Any:
    try:
        return parse_toml(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        raise _wrong(kind, text, origin, key) from None


def _wrong(kind: Any, value: Any, origin: ValueSource, key: str) -> NoxyardError:
    remedy = "Correct it."
    if typing.get_origin(kind) is Literal:
        remedy = did_you_mean(str(value), map(str, typing.get_args(kind))) or remedy
    elif typing.get_origin(kind) is tuple:
        remedy = 'Write it as ["one", "two"].'
    elif describe(kind) in ("text", "a path") and not isinstance(value, str):
        remedy = "Put it in quotes."
    elif value == "":
        remedy = "Give it a value, or leave it out."
    elif isinstance(value, str) and not origin.is_text and kind in (bool, int, float):
        remedy = "Leave out the quotes."
    # Cut only between words, since the start of a secret could not be masked.
    shown = repr(value) if len(repr(value)) <= 80 else repr(value)[:80].rpartition(" ")[0] + "..."
    return NoxyardError(f"{origin.name}: {key} must be {describe(kind)}, not {shown}.", remedy)
