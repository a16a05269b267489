"""Reads users' settings from noxyard.toml, NOXYARD_* variables and `--set`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar, get_origin

from noxyard import catalog
from noxyard.config import settings
from noxyard.config.coerce import (
    ValueSource,
    field_types,
    is_table,
    leaves,
    merge,
    normal,
    unknown_key,
)
from noxyard.config.settings import Location, Settings
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.util.files import parse_toml, read_text
from noxyard.util.masking import Secrets, is_secret_name

FORMAT = 1
PREFIX = "NOXYARD_"

_PASTED = {
    "\xa0\u200b\u202f": "That line has a non-breaking or invisible space: type it again.",
    "\u2018\u2019\u201c\u201d": "Use straight quotes.",
    "`": "Remove the Markdown fence.",
    "\\": "Put a Windows path in single quotes: 'C:\\data'.",
}

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Layer:
    """The values that one file, variable or option gives for one table."""

    table: str
    value: Any
    origin: ValueSource
    assignment: str = ""
    """For a variable, the argument of `--set` that would do the same."""

    def alone(self) -> Any:
        """Its table with nothing else set; or its plain values, where they make no sound table."""
        table = settings.TABLES[self.table]
        try:
            return merge(table, table(), [(self.value, self.origin)], self.table)
        except NoxyardError:
            return self.value


@dataclass(frozen=True)
class Config:
    """The user's settings, weakest first."""

    layers: tuple[Layer, ...] = ()
    secrets: Secrets = field(default_factory=lambda: Secrets({}), compare=False, repr=False)
    """Learns the secrets in each table that is read, whether given or a default."""

    @classmethod
    def load(
        cls,
        file: Path | None,
        variables: Mapping[str, str],
        assignments: Sequence[str],
        cwd: Path,
        secrets: Secrets | None = None,
    ) -> Config:
        """Every key and type is checked here, in tables that this run does not read too."""
        secrets = secrets or Secrets({})
        from_file = _file_layers(file) if file else ()
        from_variables = (_variable_layer(*each, cwd) for each in sorted(variables.items()))
        layers: list[Layer] = []
        try:
            layers += chain(from_file, from_variables, (_set_layer(e, cwd) for e in assignments))
            config = cls(tuple(layers), secrets)
            for name in dict.fromkeys(layer.table for layer in layers):
                config.apply(settings.TABLES[name]())
        except NoxyardError:  # The message, and the command that repeats the call, quote them.
            secrets.add_assignments((*assignments, *map("=".join, variables.items())))
            raise
        finally:
            for layer in layers:  # A value that a stronger layer replaces is a secret still.
                add_secrets(secrets, layer.table, layer.alone())
        return config

    def apply(self, defaults: S) -> S:
        """A table's defaults, or a profile, with the user's settings on top."""
        table = defaults._table
        owner = settings.TABLES.get(table, Settings)
        related = isinstance(defaults, owner) or issubclass(owner, type(defaults))
        if defaults._is_built_in() and not owner._is_built_in() and not related:
            return defaults  # The user's values are for a team's table of the same name.
        given = [(each.value, each.origin) for each in self.layers if each.table == table]
        result: S = merge(type(defaults), defaults, given, table) if given else defaults
        add_secrets(self.secrets, table, result)
        return result


def add_secrets(secrets: Secrets, name: str, value: Any) -> None:
    """Add the secrets in a table, or in one setting. A path or a fixed choice is none."""
    if isinstance(value, Settings):
        table: Any = type(value)
        for key in (each.name for each in fields(table)):
            kind: Any = get_origin(field_types(table)[key]) if is_secret_name(key) else None
            if kind is not Literal:
                add_secrets(secrets, key, getattr(value, key))
    elif isinstance(value, Mapping | tuple):
        secrets.add_named(name, value)
        for each in value.values() if isinstance(value, Mapping) else value:
            add_secrets(secrets, "", each)  # It may be a table.
    elif not (isinstance(value, Location) and value.path):
        secrets.add_named(name, value)


def table_names() -> list[str]:
    return sorted({*catalog.TABLES, *settings.TABLES})


def load_table(name: str) -> type[Settings]:
    if name not in settings.TABLES:
        import_module(f"noxyard.{catalog.TABLES[name]}")
    return settings.TABLES[name]


def variable_name(key: str) -> str:
    return PREFIX + key.upper().replace(".", "_")


def _all_keys() -> list[str]:
    return [key for name in table_names() for key, _ in leaves(load_table(name), name)]


def _layer(table: str, value: Any, origin: ValueSource) -> Layer:
    if normal(table) not in table_names():
        rest = next(iter(value), "") if isinstance(value, dict) else ""
        raise unknown_key(f"{table}.{rest}".rstrip("."), _all_keys(), origin)
    load_table(normal(table))
    return Layer(normal(table), value, origin)


def _file_layers(file: Path) -> Iterator[Layer]:
    text = read_text(file)
    try:
        data = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise NoxyardError(f"{file} is not valid TOML: {error}.", _remedy(text, error)) from None
    for key, value in data.items():
        if normal(key) != "format":
            yield _layer(key, value, ValueSource(str(file), file.parent, is_text=False))
        elif str(value) != str(FORMAT):
            raise NoxyardError(
                f"{file} has format {value!r}, and this noxyard reads format {FORMAT}.",
                "Upgrade noxyard, or correct that line.",
            )


def _remedy(text: str, error: Exception) -> str:
    """What pasting from a page or a word processor leaves in a line is hard to see."""
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    for signs, remedy in _PASTED.items():
        if any(sign in line for sign in signs):
            return remedy
    return "Write KEY = VALUE, with text in quotes."


def _nested(parts: Sequence[str], value: str) -> Any:
    return {parts[0]: _nested(parts[1:], value)} if parts else value


def _set_layer(assignment: str, cwd: Path) -> Layer:
    key, equals, value = assignment.partition("=")
    table, *parts = key.strip().split(".")
    if not equals or len(parts) > 16:
        raise NoxyardError(f"--set {key} is not a setting and its value.", "Write --set KEY=VALUE.")
    return _layer(table, _nested(parts, value), ValueSource("--set", cwd, is_text=True))


def _variable_layer(name: str, value: str, cwd: Path) -> Layer:
    rest = name.removeprefix(PREFIX)
    for table in table_names():
        inside = rest.upper().startswith(f"{table.upper()}_")
        if inside and (parts := _variable_path(load_table(table), rest[len(table) + 1 :])):
            assignment = f"{'.'.join((table, *parts))}={value}"
            return Layer(table, _nested(parts, value), ValueSource(name, cwd, True), assignment)
    nearest = did_you_mean(name, map(variable_name, _all_keys()))
    raise NoxyardError(f"The variable {name} names no setting.", nearest or "Unset it.")


def _variable_path(table: Any, rest: str) -> list[str] | None:
    """The fields that a variable names: an underscore may be a dot, or part of a name."""
    kinds = field_types(table)
    if rest.lower() in kinds:
        return [rest.lower()]
    for name, kind in kinds.items():
        if rest.lower().startswith(f"{name}_"):
            tail = rest[len(name) + 1 :]
            if is_table(kind) and (parts := _variable_path(kind, tail)):
                return [name, *parts]
            if getattr(kind, "__origin__", None) is Mapping:
                return [name, tail]
    if table._rest and (found := re.fullmatch("(.+)_(path|git|ref)", rest.lower())):
        return list(found.groups())
    return None
