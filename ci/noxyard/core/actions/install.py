"""A step that makes a Python environment, or a layer over one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from noxyard.core.actions.base import Source, StepAction, fetch_uv, runner_part
from noxyard.core.actions.execution import Execution, runner_for
from noxyard.core.actions.fetch import Forecast, Prefetch, entry_of
from noxyard.core.actions.paths import InputFiles, StepPaths, compiles_on_import
from noxyard.core.actions.process import check_listable, check_spelling
from noxyard.core.actions.resolving import (
    PackageRequest,
    Pins,
    Resolver,
    Unresolvable,
    as_requirements,
    by_file,
    by_name,
    entry_name,
    gather_wheels,
    resolver_in,
    target_of,
)
from noxyard.core.cancel import CancelToken
from noxyard.core.environments import indexes, venvs
from noxyard.core.environments.indexes import Indexes
from noxyard.core.environments.venvs import (
    cut_off_instant,
    date_flags,
    included_files,
    local_packages,
    project_name,
    requirement_lines,
    requirement_variables,
)
from noxyard.core.facts import Machine
from noxyard.core.files import read_own_json, sha256_file, write_json
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, Ref, as_ref, input_paths, output_of, refs_in
from noxyard.core.request import Versions
from noxyard.core.runners.protocol import ProcessSpec
from noxyard.core.settings import Packages
from noxyard.core.steps import Install
from noxyard.core.store.bundle import WHEELS, Bundle, pins_of
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import Key
from noxyard.core.text import plural
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

_MACHINE = "the environment of --python"
_CONSTRAINTS = "recorded-versions.txt"


class InstallAction(StepAction[Install]):
    shareable = False
    bundled = True

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        try:
            check_spelling(plan.inputs.cache_dir, "uv")
            if not self.step.image:
                check_listable(str(plan.inputs.cache_dir), os.pathsep)
        except NoxyardError as error:
            yield error
        # A file in a step's output, or in a folder that steps write to, may be there in time.
        files = [
            ref.root.path.joinpath(*map(str, ref.parts))
            for ref in map(as_ref, self.wanted.requirements)
            if ref.root.path and not ref.root.writable and all(type(p) is str for p in ref.parts)
        ]
        checked_elsewhere = input_paths(refs_in(self.wanted.requirements))
        for file in sorted({*venvs.missing_files(files)} - checked_elsewhere):
            yield NoxyardError(
                f"Step {self.step.name} installs from {file}, and there is no such file.",
                "Restore that requirements file, or correct the setting or the line that names it.",
            )

    def programs(self) -> list[str]:
        return [self.wanted.interpreter.value] if self.wanted.interpreter else []

    def code(self) -> list[Any]:
        return [*super().code(), self.wanted]

    def key_parts(self, paths: StepPaths) -> dict[str, Any]:
        plan, packages = paths.plan, paths.plan.settings(Packages)
        files = paths.values(self.wanted.requirements)
        named = [
            each for each in (*self.wanted.packages, *self.wanted.no_deps) if type(each) is str
        ]
        parts = runner_part(paths)
        if named or self.wanted.packages or files:
            named += [line for _, line in requirement_lines(files)]
            parts |= {
                "packages.overrides": packages.overrides,
                "an included requirements file": [*map(sha256_file, included_files(files))],
                "a variable in a requirements file": requirement_variables(files),
                "a local package": [*map(indexes.listing, local_packages(named))],
                "the package indexes": Indexes.fingerprint(plan, files),
            }
        if recorded := self._recorded(plan):
            parts["the recorded versions"] = [sorted(recorded.packages.items()), recorded.trusted]
        if machine := self._machine(paths.plan):
            has = sorted(machine.packages.items())
            parts[_MACHINE] = [machine.python, has, packages.keep_pins, packages.hide]
            parts["the place of --python"] = machine.folders
        if os.name == "nt" and not self.step.image:  # There, a program holds its Python's path.
            parts["the cache's place"] = [
                str(plan.inputs.cache_dir),
                *map(str, paths.outputs.values()),
            ]
        return parts

    def processes(self, paths: StepPaths) -> list[ProcessSpec]:
        request = PackageRequest.of(paths, self.wanted)
        flags = date_flags(cut_off_instant(self.wanted.exclude_newer), request.exempt)
        return [*self._make(request), *self._fill(request, flags)]

    def execute(self, execution: Execution) -> Verdict | None:
        paths = execution.paths
        request, machine = PackageRequest.of(paths, self.wanted), self._machine(paths.plan)
        fetch_uv(execution)
        for spec in self._make(request):
            execution.run_process(spec)
        with resolver_in(execution, ("--python", self._venv)) as resolver:
            request, added = self._narrow(request, resolver, machine.packages if machine else {})
            flags = resolver.cut_off_flags(request)
            if recorded := self._recorded(paths.plan):
                there = machine.packages if machine else {}
                request = _with_versions(request, resolver, flags, recorded, there)
        request.write_overrides()
        _forget_rebuilt(execution, request)
        for spec in self._fill(request, flags):
            execution.run_process(spec)
        venvs.list_packages(execution.out)
        if self.step.python:
            venvs.free_scripts(execution.out)
        if compiles_on_import(paths.plan, self.step):
            venvs.keep_bytecode(execution.out)
        if machine is None:
            return None
        venvs.put_over(execution.out, machine, paths.plan.settings(Packages).hide)
        return Verdict(True, _differences(PackageRequest.of(paths, self.wanted), machine, added))

    def identity(self, key: Key, out: Path, digest: str, inputs: InputFiles) -> str:
        """Use the packages' contents, as the environment's own files hold its absolute path."""
        contents = venvs.contents(out, inputs.output_files(self.step, out))
        return digest_of([key.parts.get(_MACHINE), contents])

    def packages(self, plan: Plan, out: Path) -> dict[str, str]:
        try:
            lines = (out / venvs.PACKAGES).read_text("utf-8").splitlines()
        except (OSError, ValueError):  # The install failed.
            return {}
        own = {project_name(each): each.partition("==")[2] for each in lines if "==" in each}
        machine = self._machine(plan)
        return {**(machine.packages if machine else {}), **own}

    def source(self) -> Source:
        return "index"

    def lacks_offline(self, forecast: Forecast) -> str:
        """Name the packages if they are missing. Those from a step yet to run are not checked."""
        step, install, paths = self.step, self.wanted, forecast.paths(self.step)
        inputs, target = paths.plan.inputs, target_of(paths.plan, step)
        request = PackageRequest.of(paths, install)
        if not (install.packages or install.requirements or by_name(install.no_deps)):
            return ""
        if forecast.knows(install.requirements):
            if entry_of(inputs, entry_name(request, target, in_image=bool(step.image))):
                return ""
        elif inputs.bundle and not forecast.lacking.intersection(step.uses):
            return ""
        known = request.but(
            packages=tuple(filter(forecast.knows, install.packages)),
            requirements=tuple(filter(forecast.knows, install.requirements)),
            no_deps=by_name(install.no_deps),
        )
        # With no local packages at all, those that are not known yet will be missing too.
        has_some = target.packages or paths.path(paths.uv_cache).is_dir() or known.indexes.folders()
        if (has_some or forecast.knows(install)) and _resolves_offline(known, target):
            return ""
        return f"the Python packages of the step {step.name}"

    def add_to_bundle(self, prefetch: Prefetch) -> bool:
        install, files = self.wanted, by_file(self.wanted.packages)
        packages, no_deps = by_name(install.packages), by_name(install.no_deps)
        named = dataclasses.replace(install, packages=packages, no_deps=no_deps, interpreter=None)
        if not prefetch.knows(named):
            return False
        if packages or install.requirements or no_deps or files:
            known, target = (
                tuple(filter(prefetch.knows, files)),
                target_of(prefetch.plan, self.step),
            )
            in_image = self._python_in_image(prefetch, target.python)
            prefetch.add(self.step.name, gather_wheels, named, known, target, in_image)
        return prefetch.knows(files)

    def _python_in_image(self, prefetch: Prefetch, assumed: str) -> Arg:
        """Return the version of the image's Python. If only its path is known, a step asks it."""
        if self.step.image is None:
            return ""
        base = InstallAction(prefetch.plan[self.step.python[0]]) if self.step.python else self
        image = prefetch.plan[self.step.image]
        if re.match(r"3\.\d+", base.wanted.python) or not prefetch.knows(image.out):
            return assumed
        prefetch.include(image.out)
        ask = (base.wanted.python, "-c", "import platform; print(platform.python_version())")
        asked = prefetch.made.run(
            f"python of {base.step.name}", *ask, image=image, stdout="version"
        )
        return (asked.out / "version").text()

    @property
    def _venv(self) -> Ref:
        return output_of(self.step.python[0]) if self.step.python else OUT

    def _machine(self, plan: Plan) -> Machine | None:
        return None if self.step.image or self.step.python else plan.inputs.python

    def _recorded(self, plan: Plan) -> Versions | None:
        return next((each for each in plan.inputs.versions if each.step == self.step.name), None)

    def _make(self, request: PackageRequest) -> list[ProcessSpec]:
        python = self.wanted.interpreter or self.wanted.python
        flags = ("--no-project", "--relocatable", "--allow-existing")
        return [request.uv("venv", *flags, "--python", python, OUT)] if python else []

    def _fill(self, request: PackageRequest, flags: list[str]) -> list[ProcessSpec]:
        # Copies, as a hard link would let damage to one environment reach uv's cache and the rest.
        how: tuple[Arg, ...] = ("--python", self._venv, "--link-mode=copy")
        # Steps may not write bytecode, so it is made now unless the environment saves its own.
        how += () if compiles_on_import(request.paths.plan, self.step) else ("--compile-bytecode",)
        how += ("--target", OUT) if self.step.python else ()
        how += ("--constraints", _CONSTRAINTS) if self._recorded(request.paths.plan) else ()
        return [*request.with_dependencies(*how, *flags), *request.without_dependencies(*how)]

    def _narrow(
        self, request: PackageRequest, resolver: Resolver, there: Mapping[str, str]
    ) -> tuple[PackageRequest, Pins]:
        """Narrow the request to exact versions, if a bundle or `--python` has a say in them."""
        plan = request.paths.plan
        bundle = Bundle(plan.inputs.bundle) if plan.inputs.offline and plan.inputs.bundle else None
        name = entry_name(request, target_of(plan, self.step), in_image=bool(self.step.image))
        if bundle and (entry := bundle.entry(name)):
            if lacking := sorted(set(entry["left_out"]) - there.keys()):
                raise NoxyardError(
                    f"The bundle leaves out {', '.join(lacking)}, which this Python does not have.",
                    "Describe this machine again, and repeat the --prefetch with that.",
                )
            only = Indexes(find_links=(str(bundle.folder / WHEELS),), no_index=True)
            request = dataclasses.replace(request, indexes=only)
            pins: Pins = entry["pins"]
            pins |= resolver.lacking(request.files.but(no_deps=()), {**there, **pins})
            bundle.wheels(pins)  # Fails unless each is the file that was put there.
        elif there:
            pins = resolver.lacking(request.but(no_deps=request.named.install.no_deps), there)
            request = request.with_installed_framework(there)
        else:
            return request, {}
        exact = (*as_requirements(pins), *request.files.install.no_deps)
        return request.but(packages=(), requirements=(), exclude_newer="", no_deps=exact), pins


def _with_versions(
    request: PackageRequest,
    resolver: Resolver,
    flags: list[str],
    recorded: Versions,
    there: Mapping[str, str],
) -> PackageRequest:
    """Write the constraints that give a recorded run's versions. With trust, add its packages too.

    A version is passed over if the request rules it out, if no index has it for this machine, or
    if it would bring another package without trust.
    """

    def constrain(pins: Pins) -> None:
        lines = as_requirements({name: at for name, at in pins.items() if at[0] != "@"})
        (request.paths.tmp / _CONSTRAINTS).write_text("\n".join(lines), "utf-8")

    def resolve(asked: PackageRequest, pins: Pins, *more: str) -> Pins | None:
        constrain(pins)
        with contextlib.suppress(Unresolvable):
            return resolver.pins(asked, [*flags, "--constraints", _CONSTRAINTS, *more])
        return None

    usual = current = resolver.pins(request, flags)
    wanted = {n: at for n, at in recorded.packages.items() if usual.get(n, at)[0] != "@"}
    wanted = {n: at for n, at in wanted.items() if recorded.trusted or n in usual}
    # Even a dry run executes a source package's build script.
    careful = not recorded.trusted and resolve(request, {}, "--no-build") is not None
    taken: Pins = {}
    for more in (wanted, *({name: at} for name, at in wanted.items())):
        if any(current.get(name, at) != at for name, at in more.items()):
            found = resolve(request, taken | more, *(["--no-build"] if careful else []))
            if found is None or not (recorded.trusted or found.keys() <= usual.keys()):
                continue
            current = found
        taken |= more
    others = {n: at for n, at in wanted.items() if recorded.trusted and n not in {*current, *there}}
    alone = request.but(packages=(), requirements=())
    added = [each for each in as_requirements(others) if resolve(alone.but(no_deps=(each,)), {})]
    constrain(current)
    return request.but(no_deps=(*request.install.no_deps, *added))


def _resolves_offline(request: PackageRequest, target: Machine) -> bool:
    """Ask the host's uv whether its cache and the local folders hold what the request needs."""
    import tempfile

    def run(spec: ProcessSpec) -> tuple[int, str]:
        env, said = {**spec.env, "UV_OFFLINE": "1"}, bytearray()
        if not Path(env["UV_CACHE_DIR"]).is_dir():  # A dry run must leave no cache behind.
            env["UV_CACHE_DIR"] = str(Path(spec.cwd, "cache"))
        runner, cancel = runner_for(spec, paths.plan.facts), CancelToken(timeout_s=300)
        ended = runner.run(dataclasses.replace(spec, env=env), cancel, said.extend)
        return ended.code, said.decode(errors="replace")

    with tempfile.TemporaryDirectory() as scratch:
        on_host = dataclasses.replace(request.paths.step, image=None, python=())
        paths = dataclasses.replace(request.paths, step=on_host, out=Path(scratch, "out"))
        paths.tmp.mkdir()
        resolver = Resolver(run, venvs.target_flags(target), lambda _: None)
        try:
            resolver.lacking(dataclasses.replace(request, paths=paths), target.packages)
        except Unresolvable:
            return False
    return True


def _forget_rebuilt(execution: Execution, request: PackageRequest) -> None:
    """Drop rebuilt local wheels from uv's cache, which knows them only by their names."""
    paths = execution.paths
    cache = paths.path(paths.uv_cache)
    folders = filter(None, map(indexes.local, request.indexes.find_links))
    now = {str(at / name): state for at in folders for name, *state in indexes.listing(at)}
    before = read_own_json(file := cache / ".noxyard-links.json")
    if rebuilt := pins_of(name for name in now if before.get(name, now[name]) != now[name]):
        execution.run_process(request.uv("cache", "clean", *sorted(rebuilt)))
    if now:
        write_json(file, {**before, **now})


def _differences(request: PackageRequest, machine: Machine, added: Pins) -> str:
    """Describe how the environment over `--python` differs from what the plan pins."""
    differing, replaced = [], []
    asked = (*request.lines, *request.pinned.values(), *request.install.overrides)
    exact = (re.match(r"[^;=]*===?\s*([^\s;,]+)", each) for each in asked)
    pins = {project_name(found[0]): found[1] for found in exact if found}
    for name, version in machine.packages.items():
        if added.get(name, version) != version:
            ours = "from a file" if added[name].startswith("@") else added[name]
            replaced.append(f"{name} {ours} (it has {version})")
        elif pins.get(name, version) not in (version, version.partition("+")[0]):
            differing.append(f"{name} {version} (pinned: {pins[name]})")
    text = f"Python {machine.python} of --python, with {plural(len(added), 'package')} added."
    text += f" Its own, in place of the pins: {', '.join(differing)}." if differing else ""
    return text + (f" Added in place of its own: {', '.join(replaced)}." if replaced else "")
