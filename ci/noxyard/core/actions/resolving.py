"""Asks uv which packages an environment needs, and puts their wheels in a bundle."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import platform
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from noxyard import catalog
from noxyard.core.actions.execution import Execution
from noxyard.core.actions.fetch import bundle_of
from noxyard.core.actions.paths import StepPaths
from noxyard.core.actions.process import process_spec
from noxyard.core.environments import venvs
from noxyard.core.environments.indexes import Indexes
from noxyard.core.environments.venvs import (
    cut_off_instant,
    project_name,
    requirement_lines,
    resolve_cut_off,
    target_flags,
)
from noxyard.core.facts import DescribedFacts, Machine
from noxyard.core.files import parse_toml, sha256_file, size_text
from noxyard.core.network.download import Downloads, fetch
from noxyard.core.plan import Plan
from noxyard.core.references import TMP, UV, Arg
from noxyard.core.runners.protocol import ProcessSpec
from noxyard.core.settings import Packages
from noxyard.core.steps import Install, Step
from noxyard.core.store.bundle import WHEELS, pins_of
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import plural
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

_FRAMEWORK = catalog.framework()
_OVERRIDES = "overrides.txt"
_THERE = TMP / "there"
_ADDED = re.compile(r"^ \+ ([\w.-]+)(?:==(\S+)(?: \(from (\S+)\))?| @ (\S+))", re.M)

Pins = dict[str, str]
"""Maps each package's name to a version, or to `@ URL`."""


class Unresolvable(NoxyardError):
    """uv found no set of packages."""

    def __init__(self, said: str) -> None:
        super().__init__("uv cannot find the packages.", "Its reasons are in the log.")
        self.said = said


@dataclass(frozen=True)
class PackageRequest:
    """What an install step asks for, and the uv commands for it."""

    paths: StepPaths
    install: Install
    indexes: Indexes

    @classmethod
    def of(cls, paths: StepPaths, install: Install) -> PackageRequest:
        """Return the request of an install step, with the user's indexes and overrides."""
        plan = paths.plan
        indexes = Indexes.for_plan(plan).and_those_of(paths.values(install.requirements))
        users = plan.settings(Packages).overrides
        install = dataclasses.replace(install, overrides=_over(install.overrides, users))
        extra = (*indexes.extra, *install.extra_indexes)
        return cls(paths, install, indexes._replace(extra=extra))

    def but(self, **changes: object) -> PackageRequest:
        """Return a copy with these fields of the install changed."""
        return dataclasses.replace(self, install=dataclasses.replace(self.install, **changes))  # type: ignore[arg-type]

    @property
    def named(self) -> PackageRequest:
        """The part of the request that comes from an index."""
        install = self.install
        return self.but(packages=by_name(install.packages), no_deps=by_name(install.no_deps))

    @property
    def files(self) -> PackageRequest:
        """The part of the request that is local files, such as the wheel under test."""
        packages, no_deps = by_file(self.install.packages), by_file(self.install.no_deps)
        return self.but(packages=packages, no_deps=no_deps, requirements=(), exclude_newer="")

    @property
    def pinned(self) -> dict[str, str]:
        """The request's exact pins, by package name."""
        own = by_name(self.install.packages)
        return {project_name(each): each for each in own if "==" in each.partition(";")[0]}

    @property
    def exempt(self) -> set[str]:
        """The packages whose versions the request chooses, so that no cut-off date applies."""
        more = (*by_name(self.install.no_deps), *self.install.overrides)
        return {*self.pinned, *map(project_name, more)}

    @property
    def lines(self) -> list[str]:
        """The lines of the request's requirements files."""
        files = self.paths.values(self.install.requirements)
        return [line for _, line in requirement_lines(files)]

    @property
    def asked(self) -> set[str]:
        """The names of the packages that the request takes from an index."""
        return set(map(project_name, (*by_name(self.install.packages), *self.lines))) - {""}

    def with_installed_framework(self, there: Mapping[str, str]) -> PackageRequest:
        """Return the request, changed to keep the framework and GPU libraries that are `there`."""
        users = set(map(project_name, self.paths.plan.settings(Packages).overrides))
        own = {
            n: version for n, version in there.items() if _FRAMEWORK.includes(n) and n not in users
        }
        install, backend = self.install, self.install.torch_backend
        following = set(own)
        if _FRAMEWORK.NAME in own:  # A missing companion must fit the installed build.
            companions = _FRAMEWORK.companions(self.asked)
            following |= companions - users
            backend = own[_FRAMEWORK.NAME].partition("+")[2] if companions - own.keys() else ""
        # An override without a version allows any version.
        unknown = {name for name, at in there.items() if not at} - users
        named = set(map(project_name, (*self.lines, *install.overrides)))
        staying = as_requirements({name: at for name, at in own.items() if at})
        return self.but(
            packages=(
                *_relaxed(install.packages, lambda each: project_name(each) in following),
                *staying,
            ),
            overrides=_over(install.overrides, sorted(unknown | (following & named))),
            torch_backend=backend,
        )

    def write_overrides(self) -> None:
        (self.paths.tmp / _OVERRIDES).write_text("\n".join(self.install.overrides), "utf-8")

    def with_dependencies(self, *flags: Arg) -> list[ProcessSpec]:
        install = self.install
        # By its name alone: uv would split a path here at each space.
        overrides = ("--overrides", _OVERRIDES) if install.overrides else ()
        files = [word for file in install.requirements for word in ("-r", file)]
        words = (*flags, *overrides, *files, *install.packages)
        return [self.uv("pip", "install", *words)] if install.packages or files else []

    def without_dependencies(self, *flags: Arg) -> list[ProcessSpec]:
        wanted = self.install.no_deps
        return [self.uv("pip", "install", *flags, "--no-deps", *wanted)] if wanted else []

    def uv(self, *words: Arg) -> ProcessSpec:
        if words[0] == "pip" and (build := self._build_to_download()):
            words = (*words[:2], _FRAMEWORK.build_flag(build), *words[2:])
        spec = process_spec(self.paths, (UV, *words), activate=False, indexes=self.indexes)
        return dataclasses.replace(spec, argv=tuple(map(_as_package, spec.argv)))

    def _build_to_download(self) -> str:
        """Return the build to take from the framework's own index, unless a folder has it."""
        install = self.install
        if not install.torch_backend or self.indexes.no_index:
            return ""
        overriding, asking = (
            [each for each in some if project_name(each) == _FRAMEWORK.NAME]
            for some in (
                install.overrides,
                (*by_name(install.packages + install.no_deps), *self.lines),
            )
        )
        # An override with a version such as 2.13.0+cpu chooses the build itself.
        chosen = [each.partition("+")[2] for each in overriding if "+" in each]
        backend = next(iter(chosen), install.torch_backend)
        folders, wanted = self.indexes.folders(), overriding or asking
        return "" if _FRAMEWORK.is_in(folders, backend, install.python, wanted) else backend


@dataclass(frozen=True)
class Resolver:
    """Runs uv as a dry run. `where` has the flags that choose the Python, and `run` starts uv."""

    run: Callable[[ProcessSpec], tuple[int, str]]
    where: Sequence[Arg]
    warn: Callable[[str], None]

    def cut_off_flags(self, request: PackageRequest) -> list[str]:
        """Return uv's flags for the request's cut-off date, with the exemptions that it needs."""
        if not (when := cut_off_instant(request.install.exclude_newer)):
            return []

        def complaint(flags: list[str]) -> str:
            try:
                self._try(request, flags)
            except Unresolvable as error:
                return error.said
            return ""

        @functools.cache
        def needed() -> set[str]:
            own = request.but(
                requirements=(), packages=request.install.packages + request.install.overrides
            )
            try:
                return {*self._try(own, []), *_FRAMEWORK.DEPENDENCIES}
            except Unresolvable:
                return set(_FRAMEWORK.DEPENDENCIES)

        request.write_overrides()
        return resolve_cut_off(when, request.exempt, complaint, needed, self.warn)

    def lacking(self, request: PackageRequest, there: Mapping[str, str]) -> Pins:
        """Return the packages to install in addition to those that are `there` on the machine.

        An installed package replaces an exact pin, unless it is outside one of the request's ranges
        or another package cannot work with it. The machine's framework always stays.
        """
        pinned = request.pinned
        # A version that is not known cannot stand in for a pin.
        there = {
            n: at for n, at in there.items() if at or _FRAMEWORK.includes(n) or n not in pinned
        }
        venvs.write_stand_ins(request.paths.path(_THERE), there)
        request = request.with_installed_framework(there)
        keep_pins = request.paths.plan.settings(Packages).keep_pins
        yielding = (
            set() if keep_pins else {n for n in pinned if n in there and not _FRAMEWORK.includes(n)}
        )
        while True:
            pins = {pinned[name] for name in yielding}
            relaxed = request.but(packages=_relaxed(request.install.packages, pins.__contains__))
            found = self._try(relaxed, self.cut_off_flags(relaxed))
            if not (refused := yielding & found.keys()):
                return found | self._pins(request.without_dependencies(*self._flags))
            yielding -= refused

    def pins(self, request: PackageRequest, flags: Sequence[str]) -> Pins:
        """Return all that the request would install with these flags."""
        alone = request.without_dependencies(*self._flags, *flags)
        return self._try(request, flags) | self._pins(alone)

    @property
    def _flags(self) -> tuple[Arg, ...]:
        return (*self.where, "--target", _THERE, "--dry-run", "--color=never")

    def _try(self, request: PackageRequest, flags: Sequence[str]) -> Pins:
        request.write_overrides()
        return self._pins(request.with_dependencies(*self._flags, *flags))

    def _pins(self, specs: Sequence[ProcessSpec]) -> Pins:
        pins: Pins = {}
        for code, said in map(self.run, specs):
            if code:
                raise Unresolvable(said)
            for name, version, cached_url, url in _ADDED.findall(said):
                pins[project_name(name)] = (
                    f"@ {cached_url or url}" if cached_url or url else version
                )
        return pins


@contextlib.contextmanager
def resolver_in(execution: Execution, where: Sequence[Arg]) -> Iterator[Resolver]:
    """Yield a resolver for a running step. uv's output is logged only if it fails the step."""
    run = functools.partial(execution.capture, check=False, log=False)
    try:
        yield Resolver(run, where, execution.warn)
    except Unresolvable as error:
        execution.log(error.said)
        raise


def as_requirements(pins: Mapping[str, str]) -> tuple[str, ...]:
    """Return pins as requirements. They use `===`, as `==2.13.0` would also take 2.13.0+cpu."""
    return tuple(f"{name} {at}" if at[0] == "@" else f"{name}==={at}" for name, at in pins.items())


def target_of(plan: Plan, step: Step) -> Machine:
    """Return the machine that an install step is for, with the packages it may use there."""
    base = plan[step.python[0]].action if step.python else step.action
    assert isinstance(base, Install)
    facts, own = plan.facts, plan.inputs.python
    if own and not step.image:
        return own if base is step.action else dataclasses.replace(own, packages={})
    version = re.match(r"3\.\d+", base.python)
    python = version[0] if version else facts.python
    if step.image:
        return Machine(python, "linux", facts.machine)
    if isinstance(facts, DescribedFacts):
        return Machine(python, facts.system, facts.machine, facts.described.system_version)
    return Machine(python, facts.system, facts.machine, platform.libc_ver()[1])


def entry_name(request: PackageRequest, target: Machine, *, in_image: bool) -> str:
    """Return the name of these packages in a bundle. Stored bundles need it to stay the same."""
    install = request.named.install
    asked = [install.packages, install.no_deps, install.overrides, install.torch_backend]
    asked += [install.exclude_newer, tuple(request.lines)]
    python = install.python if in_image else target.minor
    over = bool(target.packages) and [request.paths.plan.settings(Packages).keep_pins]
    return "packages-" + digest_of([asked, python, target.system, target.machine, over])[:16]


def _over(weaker: Sequence[str], stronger: Sequence[str]) -> tuple[str, ...]:
    """Merge two lists of overrides, so that a package has one. uv would demand both."""
    replaced = set(map(project_name, stronger))
    return (*(each for each in weaker if project_name(each) not in replaced), *stronger)


def _relaxed(packages: Sequence[Arg], chosen: Callable[[str], bool]) -> tuple[Arg, ...]:
    """Return the packages, with any version allowed for the chosen requirements."""
    return tuple(
        re.sub(r"^([^;<>=!~]*)[^;]*", r"\1", each, count=1)
        if isinstance(each, str) and chosen(each)
        else each
        for each in packages
    )


def by_name(packages: Sequence[Arg]) -> tuple[str, ...]:
    """Return the packages that are requirements, such as `numpy<2`."""
    return tuple(each for each in packages if isinstance(each, str))


def by_file(packages: Sequence[Arg]) -> tuple[Arg, ...]:
    """Return the packages that are paths or references, such as the wheel under test."""
    return tuple(each for each in packages if not isinstance(each, str))


def _as_package(word: str) -> str:
    """Turn a wheel's path into a URL if uv would read some of it as requirement syntax."""
    if found := re.fullmatch(r"(?s)/.*[#;$].*/([^/-]+)-[^/]*\.whl", word):
        return f"{found[1]} @ file://{quote(word)}"
    return word


# The rest puts an environment's wheels in a bundle, for this machine or another.


def gather_wheels(
    execution: Execution, named: Install, files: tuple[Arg, ...], target: Machine, in_image: str
) -> Verdict:
    """Put the wheels that `named` asks for in the bundle, with the dependencies of `files`.

    `in_image` is the version of an image's Python, for an environment in a container.
    """
    target = dataclasses.replace(target, python=in_image or target.python)
    request = PackageRequest.of(execution.paths, named)
    there, bundle = target.packages, bundle_of(execution)
    pins = resolve_for_target(execution, request, target, there)
    wheels = fetch_wheels(execution, request.with_installed_framework(there), target, pins)
    pins = pins_of(wheels)
    # The files are resolved separately, so that the entry still serves after a wheel is rebuilt.
    rest = request.but(packages=files, requirements=(), no_deps=(), exclude_newer="")
    more = resolve_for_target(execution, rest, target, {**there, **pins}) if files else {}
    more = {name: at for name, at in more.items() if not at.startswith("@ file:")}
    wheels += fetch_wheels(execution, request.with_installed_framework(there), target, more)
    needed = request.asked.union(*(_requires(bundle.folder / name) for name in wheels))
    left_out = sorted((needed & there.keys()) - pins.keys())
    name = entry_name(request, target, in_image=bool(in_image))
    bundle.add(name, wheels, python=target.minor, pins=pins, left_out=left_out)
    size = size_text(sum((bundle.folder / name).stat().st_size for name in wheels))
    has = f"; {len(left_out)} more are there already" if left_out else ""
    return Verdict(True, f"{plural(len(wheels), 'wheel')} for Python {target.minor}, {size}{has}")


def resolve_for_target(
    execution: Execution, request: PackageRequest, target: Machine, there: Mapping[str, str]
) -> Pins:
    with resolver_in(execution, target_flags(target)) as resolver:
        return resolver.lacking(request, there)


def fetch_wheels(
    execution: Execution, request: PackageRequest, target: Machine, pins: Pins
) -> list[str]:
    """Put one wheel for each pin in the bundle, and return their names there."""
    if not pins:
        return []
    (execution.tmp / "pins.txt").write_text("\n".join(as_requirements(pins)), "utf-8")
    (lock := execution.tmp / "pylock.toml").unlink(missing_ok=True)
    words = ("--quiet", "--no-deps", *target_flags(target), "pins.txt", "-o", lock.name)
    exact = request.but(packages=as_requirements(pins), requirements=())
    execution.capture(exact.uv("pip", "compile", *words), check=True)
    packages = parse_toml(lock.read_text("utf-8"))["packages"]
    return [_fetch_wheel(execution, request, target, each) for each in packages]


def _fetch_wheel(
    execution: Execution, request: PackageRequest, target: Machine, package: dict[str, Any]
) -> str:
    bundle = bundle_of(execution)
    # uv lists only the wheels that fit, and would prefer one with compiled code.
    wheels = sorted(package.get("wheels", ()), key=lambda each: _name(each).endswith("-any.whl"))
    source = next(iter(wheels), None) or package.get("archive") or package.get("sdist")
    if source is None:
        raise NoxyardError(
            f"{package['name']} comes from git or a folder, which a bundle cannot hold.",
            "Build its wheel, and put that in a folder of packages.find_links.",
        )
    name, sha256 = _name(source), source.get("hashes", {}).get("sha256")
    known = bundle.folder / WHEELS / name
    if sha256 and known.is_file() and sha256_file(known) == sha256:
        return f"{WHEELS}/{name}"
    if not name.endswith(".whl"):
        built = bundle.wheels({package["name"]: package.get("version", "")})
        if pure := [each for each in built if each.name.endswith("-any.whl")]:
            return f"{WHEELS}/{pure[0].name}"
    place = (
        request.indexes.with_login(source["url"])
        if "url" in source
        else execution.tmp / source["path"]
    )
    options = execution.paths.plan.settings(Downloads)
    fetch(execution, str(place), name, sha256, execution.tmp / "checksums.json", options)
    file = execution.out / name
    if not name.endswith(".whl"):
        file = _build(execution, request, target, file)
    return bundle.put(file, f"{WHEELS}/{file.name}", keep=False)


def _build(execution: Execution, request: PackageRequest, target: Machine, source: Path) -> Path:
    facts, folder = execution.paths.plan.facts, execution.tmp / f"{source.name}-built"
    words = ("--wheel", "--python", sys.executable, "--out-dir", str(folder), str(source))
    execution.capture(request.uv("build", *words), check=True)
    source.unlink()
    (wheel,) = folder.glob("*.whl")
    here = (facts.python, facts.system, facts.machine)
    if (
        not wheel.name.endswith("-any.whl")
        and (target.minor, target.system, target.machine) != here
    ):
        raise NoxyardError(
            f"{source.name} has no wheel for that machine, and cannot be built for it here.",
            "Build its wheel on a machine like it, and put that in packages.find_links.",
        )
    return wheel


def _name(source: Mapping[str, str]) -> str:
    path = unquote(urlsplit(source["url"]).path) if "url" in source else source["path"]
    return source.get("name") or re.split(r"[/\\]", path)[-1]


def _requires(wheel: Path) -> Iterator[str]:
    """Yield the packages that a wheel always needs."""
    import zipfile

    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if re.fullmatch(r"[^/]+\.dist-info/METADATA", name):
                text = archive.read(name).decode(errors="replace")
                lines = re.findall(r"^Requires-Dist: *([^;\n]+)$", text, re.M)
                yield from map(project_name, lines)
