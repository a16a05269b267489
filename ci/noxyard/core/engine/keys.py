"""A step's key: a digest of all that can change its result, with no absolute path in it."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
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
    """Give `at_start` once the step has run: what it did to its own globals is then no change."""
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
        values[f"what {earlier.name} did in its folder"] = results.lineage(earlier)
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
    from noxyard.core.engine.constants import Constants

    modules = (getattr(each.function, "__module__", "") or "" for each in action_of(step).calls())
    packages = {name.partition(".")[0] for name in modules if code.is_teams(name)}
    found = Constants(named, packages, plan.inputs.root)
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
    """Every program of each name on the step's PATH: the first may only hand over to the next."""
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
    """What a program that is built here may come to depend on."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    return platform.release().partition(".")[0]


def _device_models() -> list[str]:
    files = [
        *Path("/sys/class/drm").glob("card*/device/device"),
        *Path("/sys/module").glob("amdgpu/version"),
    ]
    return sorted(file.read_text() for file in files)
