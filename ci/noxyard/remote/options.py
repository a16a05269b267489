"""A call's settings, as `--set` options for the other machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from noxyard.config.coerce import leaves, normal
from noxyard.config.settings import Location, Settings
from noxyard.config.sources import Config, load_table, variable_name
from noxyard.plan.refs import Ref, stand_ins
from noxyard.remote.settings import RemoteMachine
from noxyard.reproduce.values import assignment, plain, typed_values
from noxyard.util.masking import Secrets


def given_values(config: Config, profiles: list[Settings]) -> dict[str, Any]:
    """The user's settings: those that differ from the defaults of any of the profiles."""
    given: dict[str, Any] = {}
    for name in dict.fromkeys(layer.table for layer in config.layers if layer.table != "machines"):
        for defaults in [e for e in profiles if e._table == name] or [load_table(name)()]:
            usual = typed_values(defaults)
            now = typed_values(config.apply(defaults))
            given |= {key: value for key, value in now.items() if value != usual[key]}
    return given


def paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, Location) and value.path:
        yield value.path
    elif isinstance(value, tuple | list):
        yield from (path for each in value for path in paths_in(each))
    else:
        yield from (e.root.path for e in stand_ins(value) if isinstance(e, Ref) and e.root.path)


def assignments(
    given: dict[str, Any],
    machine: RemoteMachine,
    typed: list[str],
    place: Callable[[Path], str],
    secrets: Secrets,
) -> tuple[list[str], list[str]]:
    """The options, and the keys that stay here because they hold a secret.

    The machine's own settings outrank the file and the variables, but not the `typed` keys.
    """

    def is_typed(key: str) -> bool:
        key = normal(key)
        return any(f"{key}.".startswith(f"{e}.") or e.startswith(f"{key}.") for e in typed)

    texts = {key: assignment(key, plain(value, place)) for key, value in given.items()}
    # To type one entry of a mapping is not to ask for the secrets in its others.
    asked = {key for key in texts if any(f"{normal(key)}.".startswith(f"{e}.") for e in typed)}
    kept = [key for key, text in texts.items() if secrets.mask(text) != text and key not in asked]
    own = (assignment(k, value) for k, value in machine.flat_settings().items() if not is_typed(k))
    return [*(text for key, text in texts.items() if key not in kept), *own], kept


def split_off_secrets(sets: list[str], secrets: Secrets) -> tuple[list[str], dict[str, str]]:
    """The options that may stand in a command line, and variables for those with a secret.

    Everybody on that machine can read a command line. Of two options for a key, the last counts.
    """
    last = {normal(text.partition("=")[0]): text for text in sets}
    variables = {}
    for key, text in list(last.items()):
        table = key.partition(".")[0]
        if secrets.mask(text) != text and key in dict(leaves(load_table(table), table)):
            variables[variable_name(key)] = last.pop(key).partition("=")[2]
    return [text for text in sets if normal(text.partition("=")[0]) in last], variables
