"""The legs that the settings call for, and the leg that a wheel's name and tags belong to."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from noxyard.core.facts import Facts, machine_name
from noxyard.core.plan import Plan
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ort import releases
from noxyard.ort.release.settings import Package, Release, is_version
from noxyard.ort.release.targets import TARGETS, Leg, Target, targets_of

# The legs that the settings call for, and the version that they share.


def release_version(plan: Plan, folders: Sequence[Path] = ()) -> tuple[str, str]:
    """The version that chooses the matrix, and a sentence that says where it comes from.

    The wheels that count are those in `release.dist`, or else in `folders`.
    """
    cfg = plan.settings(Release)
    files = (
        file for folder in ([cfg.dist] if cfg.dist else folders) for file in find_wheels(folder)
    )
    source = (
        plan.checkout(releases.ONNXRUNTIME) if plan.has_checkout(releases.ONNXRUNTIME) else None
    )
    if source and source.path:
        version, why = releases.version(plan, source), "the checkout's version"
    elif version := common_version(files):
        why = "the wheels' version"
    elif cfg.version:
        version, why = str(Version(cfg.version)), "release.version"
    else:
        version, why = releases.ASSUMED_VERSION, "as no checkout or release.version names another"
    said = f"The matrix is that of {version}, {why}. {releases.outside_table(minor(version))}"
    return version, said.rstrip()


@dataclass(frozen=True)
class Matrix:
    legs: tuple[Leg, ...]
    left_out: tuple[str, ...]
    """Sentences that say which enabled legs are not among them, and why."""
    others: tuple[str, ...]
    """The ids of the release's legs that the settings turn off or leave out."""

    @classmethod
    def of(cls, cfg: Package, facts: Facts, version: str = releases.ASSUMED_VERSION) -> Matrix:
        """The legs of that version. It refuses settings that name what the version lacks."""
        _check_without_flags(cfg, version)
        for pattern in cfg.legs:
            _must_match(pattern, cfg, version)
        matrix = cls.select(cfg, facts, version)
        if not matrix.legs:
            raise NoxyardError(
                f"The settings leave no leg in the release matrix of {version}.",
                "See package.enable_*, package.python and package.this_machine_only.",
            )
        _check_distinct(matrix.legs)
        return matrix

    @classmethod
    def select(cls, cfg: Package, facts: Facts, version: str) -> Matrix:
        """The legs of that version that the settings ask for, which may be none."""
        enabled = [leg for leg in _legs(cfg, version) if getattr(cfg, leg.target.toggle)]
        picked = [leg for leg in enabled if not cfg.legs or any(_fits(leg, p) for p in cfg.legs)]
        legs = [leg for leg in picked if not cfg.this_machine_only or runs_on(leg.target, facts)]
        left_out = [
            f"package.{setting} leaves out {len(before) - len(after)} of the enabled legs."
            for setting, before, after in (
                ("legs", enabled, picked),
                ("this_machine_only", picked, legs),
            )
            if before != after
        ]
        others = [leg.id for leg in whole(cfg, version) if leg not in legs]
        return cls(tuple(legs), tuple(left_out), tuple(others))


def whole(cfg: Package, version: str) -> list[Leg]:
    """Every leg of the version. Only `package.targets` changes what that means."""
    return _legs(replace(cfg, python=()), version)


def _legs(cfg: Package, version: str) -> list[Leg]:
    release = minor(version)
    published = releases.row_for(release).wheel_pythons
    legs = (
        Leg(target, python)
        for target in targets_of(cfg, release).values()
        if target.is_in(release)
        for python in dict.fromkeys(cfg.python or target.pythons or published)
    )
    return [leg for leg in legs if leg.exists]


def minor(version: str) -> releases.Minor:
    return releases.release(f"{version}.0")


def _check_distinct(legs: Iterable[Leg]) -> None:
    """A wheel's name is all that ties it to its leg."""
    seen: dict[tuple[str, ...], Leg] = {}
    for leg in legs:
        target = leg.target
        first = seen.setdefault((target.project, target.os, target.arch, leg.abi), leg)
        if first != leg:
            raise NoxyardError(
                f"{first.id} and {leg.id} would make the same wheel.",
                f"Give package.targets.{target.name} another suffix, arch or pythons.",
            )


def _check_without_flags(cfg: Package, version: str) -> None:
    targets = targets_of(cfg, minor(version)).values()
    known = sorted({flag for target in (*TARGETS, *targets) for flag in target.flags})
    for flag in cfg.without_flags:
        if flag not in known:
            raise NoxyardError(
                f"package.without_flags names {flag}, which no leg has of its own.",
                "Set build.deps instead." if "vcpkg" in flag else did_you_mean(flag, known),
            )


def runs_on(target: Target, facts: Facts) -> bool:
    """A Linux leg runs wherever a Docker engine of its processor does."""
    machine = facts.machine
    if target.os == "linux" and facts.system != "linux":
        if facts.docker is None or facts.docker.system != "linux":
            return False
        machine = facts.docker.machine
    elif target.os != facts.system:
        return False
    return target.arch == "universal2" or machine_name(target.arch) == machine


def _fits(leg: Leg, pattern: str) -> bool:
    pattern = pattern.strip().lower().replace("-", "_")
    return pattern == leg.target.name or fnmatch.fnmatchcase(leg.id, pattern)


def _must_match(pattern: str, cfg: Package, version: str) -> None:
    every = _legs(cfg, version)
    enabled = [leg for leg in every if getattr(cfg, leg.target.toggle)]
    if any(_fits(leg, pattern) for leg in enabled):
        return
    if disabled := next((leg for leg in every if _fits(leg, pattern)), None):
        raise NoxyardError(
            f"package.legs names {pattern}, which is turned off.",
            f"Set package.{disabled.target.toggle}=true.",
        )
    for target in targets_of(cfg, minor(version)).values():
        named = pattern == target.name or pattern.startswith(f"{target.name}_cp3")
        if named and not target.is_in(minor(version)):
            raise NoxyardError(
                f"package.legs names {pattern}, but {version} has no {target.name} wheels.",
                "Choose the release with --source or release.version, "
                f"or set package.targets.{target.name}.releases.",
            )
    nearest = did_you_mean(pattern, [leg.id for leg in enabled])
    raise NoxyardError(
        f"package.legs names {pattern}, which is no leg of {version} for package.python.",
        f"{nearest} nox -s package_matrix lists the legs.".lstrip(),
    )


def is_nightly(cfg: Package, facts: Facts) -> bool:
    return cfg.nightly or facts.variable("NIGHTLY_BUILD") == "1"


def build_number(cfg: Package, facts: Facts) -> str:
    """The number of a nightly, which every leg has to be given; empty for a release."""
    if not is_nightly(cfg, facts):
        return ""
    number = cfg.build_number or facts.variable("BUILD_BUILDNUMBER") or f"{facts.now:%Y%m%d}"
    dev_number(number)
    return number


def dev_number(number: str) -> int:
    """What setup.py puts after `.dev`. Three digits for the run keep nightlies in order."""
    match = re.fullmatch(r"([0-9]{8})(?:\.?([0-9]{1,3}))?", number)
    try:
        datetime.strptime(match[1] if match else "", "%Y%m%d")
    except ValueError:
        match = None
    if match is None:
        raise NoxyardError(
            f"{number!r} cannot number a nightly: it must be a date, and at most a run below 1000.",
            "Set package.build_number to YYYYMMDD or YYYYMMDD.RUN.",
        )
    return int(match[1] + (match[2].zfill(3) if match[2] else ""))


# What a wheel's file name says, and the leg that it belongs to.


@dataclass(frozen=True)
class Name:
    project: str
    version: Version
    tags: frozenset[Tag]

    @classmethod
    def of(cls, file_name: str) -> Name | None:
        try:
            project, version, _, tags = parse_wheel_filename(file_name)
        except ValueError:
            return None
        return cls(project, version, tags)

    @property
    def platforms(self) -> set[Platform | None]:
        return {Platform.of(tag.platform) for tag in self.tags}

    @property
    def abi(self) -> str:
        """Such as `cp313t`."""
        return min(tag.abi for tag in self.tags)

    @property
    def os(self) -> str:
        """Empty for a platform that no target has."""
        return min(each.os if each else "" for each in self.platforms)

    def is_of(self, project: str, version: str) -> bool:
        """Whether these are its project and its version, in any spelling."""
        same_version = is_version(version) and Version(version) == self.version
        return same_version and canonicalize_name(project) == self.project

    def leg(self, legs: Sequence[Leg]) -> Leg | None:
        places = {(each.os, each.arch) if each else None for each in self.platforms}
        pythons = {(tag.interpreter, tag.abi) for tag in self.tags}
        for leg in legs:
            if (
                self.project == leg.target.project
                and pythons == {(leg.abi.rstrip("t"), leg.abi)}
                and places == {(leg.target.os, leg.target.arch)}
            ):
                return leg
        return None


def common_version(wheels: Iterable[Path]) -> str:
    """The version that most of the wheels have; empty when there are none."""
    versions = Counter(name.version for path in wheels if (name := Name.of(path.name)))
    return str(versions.most_common(1)[0][0]) if versions else ""


def find_wheels(folder: Path) -> list[Path]:
    """The wheels at any depth, less the `._` twins that macOS leaves on other systems' disks."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(p for p in found if p.suffix.lower() == ".whl" and not p.name.startswith("._"))


# What a wheel's platform tag promises.

_OLD_MANYLINUX = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
_TAG = re.compile(
    r"(?P<family>win|macosx_\d+_\d+|linux|manylinux(?:1|2010|2014|_2_\d{1,4}))_(?P<arch>\w+)"
)
_ARCHITECTURES = {"amd64": "x86_64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Platform:
    os: str
    arch: str
    """`x86_64`, `arm64` or `universal2`, under these names on every system."""
    glibc: int | None = None
    """The N of glibc 2.N, for a manylinux tag."""

    @classmethod
    def of(cls, tag: str) -> Platform | None:
        if not (match := _TAG.fullmatch(tag)):
            return None
        family, arch = match["family"], _ARCHITECTURES.get(match["arch"], match["arch"])
        if family.startswith("manylinux"):
            return cls("linux", arch, _OLD_MANYLINUX.get(family) or int(family.split("_")[2]))
        return cls({"win": "windows", "linux": "linux"}.get(family, "macos"), arch)

    @property
    def format(self) -> str:
        return {"linux": "ELF", "windows": "PE", "macos": "Mach-O"}[self.os]

    @property
    def architectures(self) -> frozenset[str]:
        return frozenset({"x86_64", "arm64"} if self.arch == "universal2" else {self.arch})

    @property
    def uname(self) -> str:
        """The processor as Linux names it."""
        return "aarch64" if self.arch == "arm64" else self.arch
