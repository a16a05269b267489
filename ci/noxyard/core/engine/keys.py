"""Computes a step's key: a digest of all that can change its result, without absolute paths."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import hashlib
import io
import os
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from noxyard.core.actions import variables
from noxyard.core.actions.base import action_of
from noxyard.core.actions.paths import InputFiles, Results, StepPaths
from noxyard.core.plan import Plan
from noxyard.core.references import (
    PLAIN,
    Ref,
    Secret,
    Unkeyed,
    input_ref,
    is_named,
    members,
    refs_in,
)
from noxyard.core.steps import Step
from noxyard.core.store import code
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import Key
from noxyard.errors import NoxyardError

_CODE, _VALUE = "its code", "the value of "


def key_of(step: Step, results: Results, inputs: InputFiles, at_start: Key | None = None) -> Key:
    """Return the step's key.

    After the step has run, pass its first key as `at_start`, so that what it did to its own globals
    does not count as a change.
    """
    paths, action, plan = results.paths(step), action_of(step), results.plan
    needs, facts = step.needs, plan.facts
    env = {n: v for n, v in sorted(step.env.items()) if not isinstance(v, Secret | Unkeyed)}
    values: dict[str, Any] = {
        "its arguments": [step.action, step.cwd, step.mounts, step.stdout, step.check, step.reads],
        "its variables": [env, step.python_path, step.python, step.exports],
        **variables.key_parts(plan, step, inputs),
        **action.key_parts(paths),
    }
    if step.image:
        values["its image"] = [results[step.image].identity, needs.image_user, needs.network]
    else:
        values["the system"] = [facts.system, facts.machine, _system_version()]
        values |= dict(_programs(step, paths, inputs))
    if needs.gpu or needs.gpu_memory_gib:
        values["the GPU or its driver"] = [(gpu.name, gpu.driver) for gpu in facts.gpus]
    if needs.processor:
        values["the processor"] = facts.processor
    if needs.devices:
        values["the devices"] = [needs.devices, platform.release(), _device_models()]
    for earlier in results.before_in_state(step):
        values[f"the work of {earlier.name}"] = results.lineage(earlier)
    encoder = _Encoder(plan.inputs.root)
    parts = {name: digest_of(encoder.checked(value)) for name, value in values.items()}
    if at_start and encoder.modules:
        parts |= {n: v for n, v in at_start.parts.items() if n.startswith((_CODE, _VALUE))}
    elif action.calls():
        # The action gives the function its context, so the function reaches that code too.
        modules = {type(action).__module__, *encoder.modules, *encoder.own_modules}
        own = code.own_digest(modules, facts.memo)
        parts[_CODE] = digest_of([own, sys.version_info[:2], encoder.sources()])
        if encoder.modules:
            parts |= _constants(step, encoder.named, results.plan, parts[_CODE])

    signatures, alike = {}, Counter[str]()
    refs = refs_in(step.arguments, keyed_only=True)
    written = {ref.root.path for ref in refs if ref.root.writable}
    hashed = [Ref(ref.root, ref.parts[: ref.scope], ref.scope) for ref in refs]
    hashed += [ref.only() for ref in refs if not ref.scope and ref.root.hides(ref, inputs)]
    for ref in dict.fromkeys(hashed):
        root = ref.root
        if root.step and not ref.scope:
            parts[f"the output of {root.step}"] = results[root.step].identity
        elif snapshot := root.snapshot(ref, paths, inputs):
            name = title = root.title(ref, paths)
            alike[title] += 1
            if name in parts:
                name = f"another {title.removeprefix('the ')} ({alike[title]})"
            parts[name] = snapshot.digest
            if not root.step and root.path not in written:
                signatures[name] = snapshot.signature
    return Key(parts, signatures, frozenset(encoder.modules))


def _constants(step: Step, named: list[Any], plan: Plan, source: str) -> dict[str, str]:
    """Return the parts for the globals that a team's functions and classes can reach."""
    modules = (getattr(each.function, "__module__", "") or "" for each in action_of(step).calls())
    packages = {name.partition(".")[0] for name in modules if code.is_teams(name)}
    found = _Constants(named, packages, plan.inputs.root)
    parts = {f"{_VALUE}{name}": digest_of(each) for name, each in found.of_data.items()}
    for name in found.opaque:
        parts[f"{_VALUE}{name}, which cannot be looked into, may have"] = str(plan.facts.now)
    return {_CODE: digest_of([source, found.of_code]), **parts}


class _Encoder:
    """Turns values into JSON data, so that two which a step can tell apart never come out alike."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._inputs: dict[Path | None, int] = {None: 0}
        self.modules: set[str] = set()
        """The team's modules that the functions and classes among the values come from."""
        self.named: list[Any] = []
        """Those functions and classes."""
        self.own_modules: set[str] = set()
        """The other modules that they come from: noxyard's, and the standard library's."""

    def checked(self, value: Any) -> Any:
        try:
            return self._encode(value)
        except RecursionError:
            raise _unknowable("a value that contains itself") from None

    def sources(self) -> list[str]:
        files = (getattr(sys.modules.get(name), "__file__", None) for name in sorted(self.modules))
        return [code.source_digest(file) for file in files if file]

    def _encode(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        if isinstance(value, Unkeyed):
            return ["unkeyed"]
        if isinstance(value, Path):
            value = input_ref(value)
        if isinstance(value, Ref):
            root = value.root
            number = self._inputs.setdefault(root.input_path, len(self._inputs))
            place = root.key_place(self._project, number)
            return [root.label, root.name, place, self._encode(value.parts)]
        name = self._name(value if is_named(value) else type(value))
        if is_named(value) and ("<lambda>" in name or "<locals>" in name):
            raise _unknowable(name)
        try:
            inside = members(value)
        except Exception:
            raise _unknowable(f"a {type(value).__name__}") from None
        return [name, *map(self._encode, inside)]

    def _name(self, value: Any) -> str:
        module = getattr(value, "__module__", None) or value.__name__
        (self.modules if code.is_teams(module) else self.own_modules).add(module)
        if code.is_teams(module):
            self.named.append(value)
        return f"{module}.{getattr(value, '__qualname__', '')}"


def _unknowable(what: str) -> NoxyardError:
    return NoxyardError(
        f"A step takes {what}, so noxyard cannot tell when it has changed.",
        "Use a module-level function, and plain values or frozen dataclasses as arguments.",
    )


def _programs(step: Step, paths: StepPaths, inputs: InputFiles) -> Iterator[tuple[str, Any]]:
    """Yield digests of every match on the step's PATH, since the first may be only a wrapper."""
    names = (*step.needs.tools, *action_of(step).programs())
    search = os.environ.get("PATH", os.defpath)
    if names and (step.exports or "PATH" in step.env):
        from noxyard.core.actions.process import process_spec

        search = process_spec(paths, ()).env.get("PATH", search)
    folders = search.split(os.pathsep)
    for name in names:
        found = dict.fromkeys(shutil.which(name, path=each) for each in filter(None, folders))
        readable = [Path(each) for each in found if each and os.access(each, os.R_OK)]
        digests = dict.fromkeys(inputs.of_path(each.absolute()).digest for each in readable)
        if digests:
            yield f"the program {Path(name).name}", list(digests)


def _system_version() -> str:
    """Return the version of glibc, or else of the system. Programs built here depend on it."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    return platform.release().partition(".")[0]


def _device_models() -> list[str]:
    files = [
        *Path("/sys/class/drm").glob("card*/device/device"),
        *Path("/sys/module").glob("amdgpu/version"),
    ]
    return sorted(file.read_text() for file in files)


# The values of the globals that a team's function can reach.
#
# A noxfile may load a file or a variable into a constant long before any step is watched, so the
# constant's value joins the key. The search follows the names in the function's code, and goes on
# through the team's other functions, classes and modules.

_ONLY_ADDS = {"append", "extend", "add"}
_WRAPPERS = (property, staticmethod, classmethod, type(functools.cache(len)))
_MOST_VALUES = 5_000_000
"""A limit is needed, since an object may make new ones without end while it is inspected."""


class _Constants:
    """Digests of all that some functions and classes can reach.

    `packages` are the team's even if they are installed as a library.
    """

    def __init__(self, named: Iterable[Any], packages: Collection[str], project: Path) -> None:
        self._packages = packages
        self._project = (str(project.resolve()), str(project))
        self._waiting: list[tuple[str, Any]] = [("", each) for each in named]
        self._reached: set[tuple[int, str]] = set()
        self.of_data: dict[str, list[str]] = {}
        """The digests of other values by the global's name, which several modules may have."""
        self.of_code: list[str] = []
        """The digests of functions and classes, with their defaults, closures and attributes."""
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
        """Follow an import. A module that is not loaded yet is found when the step is watched."""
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
