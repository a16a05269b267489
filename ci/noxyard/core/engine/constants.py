"""Finds the values of the globals that a team's function can reach.

A noxfile may load a file or a variable into a constant long before any step is watched, so the
constant's value joins the key. The search follows the names in the function's code, and goes on
through the team's other functions, classes and modules.
"""

from __future__ import annotations

import dis
import functools
import gc
import hashlib
import io
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from noxyard.core.references import PLAIN, Unkeyed, is_named, members
from noxyard.core.store import code

_ONLY_ADDS = {"append", "extend", "add"}
_WRAPPERS = (property, staticmethod, classmethod, type(functools.cache(len)))
_MOST_VALUES = 5_000_000
"""An object may make new ones without end while it is taken apart."""


class Constants:
    """Digests of all that some functions and classes can reach.

    `packages` are the team's even if they are installed as a library.
    """

    def __init__(self, named: Iterable[Any], packages: Collection[str], project: Path) -> None:
        self._packages = packages
        self._project = (str(project.resolve()), str(project))
        self._waiting: list[tuple[str, Any]] = [("", each) for each in named]
        self._reached: set[tuple[int, str]] = set()
        self.of_data: dict[str, list[str]] = {}
        """By the name of the global, which several modules may have."""
        self.of_code: list[str] = []
        """Those of functions and classes, with their defaults, closures and attributes."""
        self.opaque: list[str] = []
        """The globals that hold something whose state Python does not show."""
        for name, value in self._waiting:  # The list grows meanwhile.
            try:
                digest = self._digest(value)
            except Exception:
                self.opaque.append(name or value.__name__)
                continue
            is_code = is_named(value) or type(value) in _WRAPPERS
            (self.of_code if is_code else self.of_data.setdefault(name, [])).append(digest)

    def _digest(self, value: Any) -> str:
        digest, waiting = hashlib.sha256(), [value]
        seen: dict[int, tuple[int, Any]] = {}  # It keeps each object, so that no id comes twice.
        while waiting:
            each = waiting.pop()
            if type(each) is str or isinstance(each, PurePath):
                text = str(each).replace(self._project[0], "\0").replace(self._project[1], "\0")
                word = f"{type(each).__name__} {text!a}"
            elif type(each) in PLAIN:
                word = hex(each) if type(each) is int else repr(each)
            elif type(each) is bytes:
                word = hashlib.sha256(each).hexdigest()
            elif id(each) in seen:
                word = f"again {seen[id(each)][0]}"
            elif len(seen) > _MOST_VALUES:
                raise OverflowError
            else:
                seen[id(each)] = (len(seen), each)
                waiting += (inside := self._inside(each))
                word = f"{type(each).__name__!a} of {len(inside)}"
            digest.update(f"{word}\n".encode())
        return digest.hexdigest()

    def _inside(self, value: Any) -> list[Any]:
        """Return what a function could find in a value. Raise if Python does not show it."""
        kind = type(value)
        if kind in (list, tuple):
            return list(value)
        if kind is dict:
            return [*value, *value.values()]
        if kind is Unkeyed or value is os.environ:  # A step's variables have their own rule.
            return []
        if kind is CodeType:
            return [value.co_code, value.co_names, value.co_consts]
        if kind is FunctionType:
            return self._in_function(value)
        if isinstance(value, ModuleType):
            if self._is_teams(vars(value)):
                self._reach_all(vars(value))
            return [vars(value).get("__name__")]
        if is_named(value):
            return [value.__module__, value.__qualname__, *self._attributes(value)]
        if kind in _WRAPPERS:  # That includes what a `functools.cache` holds.
            return gc.get_referents(value)
        own = [getattr(value, "__dict__", None)] if self._is_teams_class(kind) else []
        try:
            return [kind, *own, *members(value)]
        except Exception:
            if _hides_data(value):
                raise
            return [kind, getattr(value, "__dict__", None)]

    def _in_function(self, function: FunctionType) -> list[Any]:
        # A library's decorator keeps the team's function in a closure.
        cells = [gc.get_referents(cell) for cell in function.__closure__ or ()]
        found = [function.__module__, function.__qualname__, cells]
        if not self._is_teams(function.__globals__):
            return found
        self._follow(function.__code__, function.__globals__)
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [*found, function.__code__, *defaults, vars(function)]

    def _attributes(self, named: Any) -> list[Any]:
        if not isinstance(named, type) or not self._is_teams_class(named):
            return []
        found = vars(named).items()
        return [*named.__bases__, {n: v for n, v in found if n[:2] != "__" or callable(v)}]

    def _follow(self, body: CodeType, scope: dict[str, Any]) -> None:
        """Note the globals that this code names."""
        steps = [each for each in dis.get_instructions(body) if each.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if isinstance(step.argval, CodeType):
                self._follow(step.argval, scope)
            elif step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                self._follow_import(step.argval.split("."))
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._follow_name(scope, step.argval, steps[place + 1 : place + 9])

    def _follow_import(self, words: list[str]) -> None:
        """A module that is not loaded yet needs nothing, since the step is watched loading it."""
        for name in sorted(each for each in [*sys.modules] if each.rpartition(".")[2] in words):
            module = sys.modules.get(name)
            if isinstance(module, ModuleType) and self._is_teams(vars(module)):
                self._reach_all(vars(module))

    def _follow_name(self, scope: dict[str, Any], name: str, after: list[dis.Instruction]) -> None:
        if name in ("globals", "eval", "exec"):
            self._reach_all(scope)
        for step in after:
            value = scope.get(name)
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                break
            if type(value) in (list, set) and step.argval in _ONLY_ADDS:
                return
            inner = vars(value) if isinstance(value, ModuleType) else {}
            if step.argval not in inner or not self._is_teams(inner):
                break
            scope, name = inner, step.argval
        self._reach(scope, name)

    def _reach(self, scope: dict[str, Any], name: str) -> None:
        if name in scope and (id(scope), name) not in self._reached:
            self._reached.add((id(scope), name))
            self._waiting.append((name, scope[name]))

    def _reach_all(self, scope: dict[str, Any]) -> None:
        for name in [each for each in scope if each.isidentifier() and each[:2] != "__"]:
            self._reach(scope, name)

    def _is_teams_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return self._is_teams(vars(module)) if module else code.is_teams(kind.__module__)

    def _is_teams(self, scope: dict[str, Any]) -> bool:
        """Whether these are the globals of a module of the team's."""
        name = scope.get("__name__") or ""
        installed = code.is_installed(scope.get("__file__") or "")
        return name.partition(".")[0] in self._packages or (code.is_teams(name) and not installed)


def _hides_data(value: Any) -> bool:
    """Whether a value that cannot be taken apart may stand for a file, as a lock does not."""
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and value is not sys.stdin
    module = type(value).__module__
    return code.is_teams(module) or module in ("sqlite3", "mmap", "_csv", "_hashlib")
