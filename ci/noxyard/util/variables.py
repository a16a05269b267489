"""Changing this process's environment variables for a while."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

_withheld: dict[str, str] = {}


@contextlib.contextmanager
def changed_variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Inside, the variables have these values. None unsets one."""
    before = {name: os.environ.get(name) for name in values}
    _apply(values)
    try:
        yield
    finally:
        _apply(before)


@contextlib.contextmanager
def withheld_variables(names: Iterable[str]) -> Iterator[None]:
    """Inside, no child process inherits these variables. `asked_variable` still gives them."""
    values = {name: os.environ[name] for name in names if name in os.environ}
    _withheld.update(values)
    try:
        with changed_variables(dict.fromkeys(values)):
            yield
    finally:
        for name in values:
            del _withheld[name]


def asked_variable(name: str) -> str | None:
    """A variable's value for a step that names it, even while it is withheld from the others."""
    return os.environ.get(name, _withheld.get(name))


def _apply(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
