"""Changes this process's environment variables for a while."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


_withheld: dict[str, str] = {}
_before_narrowing: dict[str, str] = {}
_teams_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def unset_unexpanded_variables() -> None:
    """Unset each variable whose value is `$(NAME)`, which Azure leaves for an undefined NAME."""
    _apply({n: None for n, v in os.environ.items() if re.fullmatch(r"\$\([\w.-]+\)", v.strip())})


@contextlib.contextmanager
def changed_variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables until the block ends. None unsets a variable."""
    before = {name: os.environ.get(name) for name in values}
    _apply(values)
    try:
        yield
    finally:
        _apply(before)


@contextlib.contextmanager
def withheld_variables(names: Iterable[str]) -> Iterator[None]:
    """Hide variables from child processes during the block. `asked_variable` still returns them."""
    values = {name: os.environ[name] for name in names if name in os.environ}
    _withheld.update(values)
    try:
        with changed_variables(dict.fromkeys(values)):
            yield
    finally:
        for name in values:
            del _withheld[name]


def asked_variable(name: str) -> str | None:
    """Return a variable for a step that names it, even while it is withheld from other steps."""
    return os.environ.get(name, _withheld.get(name, _before_narrowing.get(name)))


@contextlib.contextmanager
def narrowed_variables(given: Mapping[str, str]) -> Iterator[None]:
    """Give the project's functions only these variables, while noxyard's own threads keep all.

    A process has two copies of its environment. The C library's, which native code reads and
    children inherit, is narrowed for every thread. `os.environ` is narrowed only in
    `as_teams_code`, and in the threads started there.
    """
    environ: Any = os.environ
    data = {environ.encodekey(name): environ.encodevalue(value) for name, value in given.items()}
    plain, start = type(environ), threading.Thread.start
    mappings: list[Any] = [environ, *([os.environb] if sys.platform != "win32" else [])]

    def data_of(self: object) -> Any:
        return data if threading.current_thread() in _teams_threads else vars(self)["_data"]

    def start_alike(self: threading.Thread) -> None:
        if threading.current_thread() in _teams_threads:
            _teams_threads.add(self)
        start(self)

    _before_narrowing.update(environ)
    _set_for_children(given, environ)
    for each in mappings:
        each.__class__ = type(plain.__name__, (plain,), {"_data": property(data_of)})
    threading.Thread.start = start_alike  # type: ignore[method-assign]
    try:
        yield
    finally:
        threading.Thread.start = start  # type: ignore[method-assign]
        for each in mappings:
            each.__class__ = plain
        _set_for_children(environ, map(environ.decodekey, data))
        _before_narrowing.clear()


def as_teams_code(work: Callable[[], T]) -> T:
    """Do the work with the narrowed variables. The calling thread must end afterwards."""
    _teams_threads.add(threading.current_thread())
    return work()


def _set_for_children(values: Mapping[str, str], before: Iterable[str]) -> None:
    # Windows has variables such as `=C:`, which cannot be set.
    for name in (each for each in before if each not in values and each[:1] not in "="):
        os.unsetenv(name)
    for name in (each for each in values if each[:1] not in "="):
        os.putenv(name, values[name])


def _apply(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
