"""Reads users' settings from noxyard.toml, NOXYARD_* variables and `--set`, in their types."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import sys
import types
import typing
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field, fields
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_origin

from noxyard import catalog
from noxyard.core import frozen, settings
from noxyard.core.environ import asked_variable
from noxyard.core.files import parse_toml, read_text, toml_remedy
from noxyard.core.secrets import Secrets, is_secret_name
from noxyard.core.settings import CacheSettings, Location, Settings, absolute
from noxyard.errors import NoxyardError, did_you_mean

FORMAT = 1
PREFIX = "NOXYARD_"


S = TypeVar("S", bound=Settings)


class ValueSource(NamedTuple):
    """Where a value came from: a file, a variable or `--set`."""

    name: str
    folder: Path
    """What its relative paths start from."""
    is_text: bool
    """A variable or an option has only text, which is parsed; TOML has types of its own."""


Given = Sequence[tuple[Any, ValueSource]]


class Layer(NamedTuple):
    """The values that one file, variable or option gives for one table."""

    table: str
    value: Any
    origin: ValueSource
    assignment: str = ""
    """For a variable, the argument of `--set` that would do the same."""
    is_preset: bool = False
    """Whether the values are the chosen preset for the table, such as `[builds.NAME]`."""

    def by_itself(self) -> Any:
        """Return the table with only this layer set, or the raw values if they are not valid."""
        table = settings.TABLES[self.table]
        try:
            return merge(table, table(), [(self.value, self.origin)], self.table)
        except NoxyardError:
            return self.value


@frozen
class Config:
    """The layers of settings that the user gave, weakest first."""

    layers: tuple[Layer, ...] = ()
    secrets: Secrets = field(default_factory=lambda: Secrets({}), compare=False, repr=False)
    """It collects the secrets in each table that is read, whether given or a default."""

    @classmethod
    def load(
        cls,
        file: Path | None,
        variables: Mapping[str, str],
        assignments: Sequence[str],
        cwd: Path,
        secrets: Secrets | None = None,
    ) -> Config:
        """Read the layers, and check every key and type, even in tables that this run ignores."""
        secrets = secrets or Secrets({})
        from_file = _file_layers(file) if file else ()
        from_variables = (_variable_layer(*each, cwd) for each in sorted(variables.items()))
        layers: list[Layer] = []
        try:
            layers += chain(from_file, from_variables, (_set_layer(e, cwd) for e in assignments))
            config = cls(tuple(layers), secrets)
            for name in dict.fromkeys(layer.table for layer in layers):
                table = config.apply(settings.TABLES[name]())
                if table._presets_of and (chosen := getattr(table, table._shorthand)):
                    config = config.choosing(type(table), chosen)
        except NoxyardError:  # The message, and the command that repeats the call, quote them.
            secrets.add_assignments((*assignments, *map("=".join, variables.items())))
            raise
        finally:
            for layer in layers:  # A secret is masked even if another layer replaces it.
                add_secrets(secrets, layer.table, layer.by_itself())
        return config

    def choosing(self, presets: type[Settings], name: str) -> Config:
        """Apply a preset, such as `[builds.NAME]`, to its table. Variables and `--set` win."""
        known, table = getattr(self.apply(presets()), presets._rest), presets._presets_of
        if name not in known:
            listed = f"There are: {', '.join(known)}." if known else "Add it to noxyard.toml."
            raise NoxyardError(
                f"There is no [{presets._table}.{name}].", did_you_mean(name, known) or listed
            )
        layers = [each for each in self.layers if not (each.is_preset and each.table == table)]
        for layer in (each for each in self.layers if each.table == presets._table):
            given = _as_table(presets, layer.value, layer.origin, presets._table)
            long_form = _as_table(presets, given.get(presets._rest, {}), layer.origin, table)
            found = (each[name] for each in (given, long_form) if name in each)
            layers += [Layer(table, each, layer.origin, is_preset=True) for each in found]
        layers.sort(key=lambda e: (e.origin.is_text, e.origin.name == "--set", _is_direct(e)))
        return dataclasses.replace(self, layers=tuple(layers))

    def has_choice(self, table: str) -> bool:
        return any(each.is_preset and each.table == table for each in self.layers)

    def apply(self, defaults: S) -> S:
        """Return a table's defaults, or a profile, with the user's settings on top."""
        table = defaults._table
        given = [(each.value, each.origin) for each in self.layers if each.table == table]
        result: S = merge(type(defaults), defaults, given, table) if given else defaults
        add_secrets(self.secrets, table, result)
        return result


def _is_direct(layer: Layer) -> bool:
    return layer.origin.is_text and not layer.is_preset


def add_secrets(secrets: Secrets, name: str, value: Any) -> None:
    """Add the secrets in a table or a setting. A path or a fixed choice is never a secret."""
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


# The tables, their keys and their types.


def normal(key: str) -> str:
    """Return a key in lower case and with underscores, as its field is named."""
    return key.strip().lower().replace("-", "_")


def is_table(kind: Any) -> bool:
    return typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Settings)


@functools.cache
def field_types(table: Any) -> dict[str, Any]:
    """Return the type of each field of a table, by name."""
    # nox loads a noxfile under a name that a later one may take, so its names are kept here.
    module = sys.modules.get(table.__module__)
    names = {"Path": Path, "Mapping": Mapping, "Literal": Literal, **vars(module or typing)}
    try:
        hints = typing.get_type_hints(table, localns=names)
    except (NameError, TypeError, SyntaxError, AttributeError) as error:
        raise NoxyardError(
            f"A setting of {table.__name__} has a type that cannot be read: {error}.",
            "Correct it, or import it at the top of the file.",
        ) from None
    return {each.name: hints[each.name] for each in dataclasses.fields(table)}


def leaves(table: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each setting's dotted key and type, those of nested tables too."""
    for name, kind in field_types(table).items():
        if is_table(kind):
            yield from leaves(kind, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", kind


def describe(kind: Any) -> str:
    """Describe a type in the words that help and error messages use."""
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


# Making layers from the file, the variables and `--set`.


def _layer(table: str, value: Any, origin: ValueSource) -> Layer:
    if normal(table) not in table_names():
        rest = next(iter(value), "") if isinstance(value, dict) else ""
        raise _unknown_key(f"{table}.{rest}".rstrip("."), _all_keys(), origin)
    load_table(normal(table))
    return Layer(normal(table), value, origin)


def _file_layers(file: Path) -> Iterator[Layer]:
    text = read_text(file)
    try:
        data = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise NoxyardError(
            f"{file} is not valid TOML: {error}.", toml_remedy(text, error)
        ) from None
    for key, value in data.items():
        if normal(key) != "format":
            yield _layer(key, value, ValueSource(str(file), file.parent, is_text=False))
        elif str(value) != str(FORMAT):
            raise NoxyardError(
                f"{file} has format {value!r}, and this noxyard reads format {FORMAT}.",
                "Upgrade noxyard, or correct that line.",
            )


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
    """Return the fields that a variable names. An underscore may be a dot, or part of a name."""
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


# Converting what users typed to the types that a table declares.

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}


def _unknown_key(key: str, known: Iterable[str], origin: ValueSource) -> NoxyardError:
    known = list(known)
    same_ending = [each for each in known if each.endswith(f".{normal(key)}")]
    nearest = did_you_mean(normal(key), same_ending or known)
    return NoxyardError(
        f"{origin.name}: there is no setting {key}.", nearest or "-- --help-all lists the settings."
    )


def _is_misspelt_field(name: str, kind: Any) -> bool:
    import difflib

    return bool(difflib.get_close_matches(normal(name), field_types(kind), cutoff=0.8))


def _refuse_twins(table: Mapping[str, Any], origin: ValueSource) -> None:
    """Refuse two keys that differ only in spelling, such as `a-b` and `A_B`. TOML allows them."""
    counts = Counter(map(normal, table))
    if twins := [name for name in table if counts[normal(name)] > 1]:
        raise NoxyardError(
            f"{origin.name}: {twins[0]} is there twice, as {twins[-1]} too.", "Keep one."
        )


def merge(kind: Any, current: Any, given: Given, key: str) -> Any:
    """Return `current` with each given value on top. Tables are merged, and all else replaced."""
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container in (typing.Union, types.UnionType):
        return _merge_union(kind, current, given, key)
    if not is_table(kind) and container is not Mapping:
        return [_convert(kind, value, origin, key) for value, origin in given][-1]

    entries: dict[str, list[tuple[Any, ValueSource]]] = {}
    for value, origin in given:
        table = _as_table(kind, value, origin, key)
        if is_table(kind):
            _refuse_twins(table, origin)
        for name, each in table.items():
            if origin.is_text and container is Mapping and describe(inner[1]) != "a table":
                # `--set` splits at every dot, but a name such as `input.1` may hold some.
                while isinstance(each, dict) and len(each) == 1 and inner[1] is not Any:
                    name, each = f"{name}.{next(iter(each))}", next(iter(each.values()))
                name = re.sub(r'^"(.*)"$', r"\1", name)
            if is_table(kind) and normal(name) not in field_types(kind):
                if not kind._rest or _is_misspelt_field(name, kind):
                    raise _unknown_key(f"{key}.{name}", dict(leaves(kind, key)), origin)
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
    if current is not None:
        return dataclasses.replace(current, **changes)
    for name, parameter in kind.__signature__.parameters.items():
        if parameter.default is parameter.empty and name not in changes:
            raise NoxyardError(f"{given[-1][1].name}: {key} lacks {name}.", "Add it.")
    return kind(**changes)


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
    is_scalar = kind in (bool, int, float, Path) or (not container and _is_text_type(kind))
    if not is_scalar and not (inner and container in (tuple, Literal)):
        raise NoxyardError(
            f"{key} cannot be set, because no setting can have the type {kind}.",
            "In its class, use str, int, float, bool, Path, tuple[X, ...] or Mapping[str, X].",
        )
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


def _is_text_type(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, str)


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


# The variables with which noxyard itself reaches the shared cache. No step inherits them.

CACHE_TOKEN = "CACHE_TOKEN"
CACHE_SIGNING_KEY = "CACHE_SIGNING_KEY"
_AWS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)


def cache_credentials(config: Config) -> list[str]:
    """Return the names of the cache's secret variables, whether or not this run opens it."""
    names = [CACHE_TOKEN, CACHE_SIGNING_KEY]
    if config.apply(CacheSettings()).remote.lower().startswith("s3://"):
        names += _AWS
    remote = variable_name("cache.remote")
    has_a_login = Secrets({remote: asked_variable(remote) or ""}).values
    return [*names, remote] if has_a_login else names
