"""The legs that the settings call for, and the version that they share."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from packaging.version import Version

from noxyard.errors import NoxyardError, did_you_mean
from noxyard.model.facts import Facts, machine_name
from noxyard.ort import checkout, releases
from noxyard.plan import Plan
from noxyard.release.settings import Package, Release
from noxyard.release.targets import TARGETS, Leg, Target, targets_of
from noxyard.release.wheel_name import common_version, find_wheels


def release_version(plan: Plan, folders: Sequence[Path] = ()) -> tuple[str, str]:
    """The version that chooses the matrix, and a sentence that says where it comes from.

    The wheels that count are those in `release.dist`, or else in `folders`.
    """
    cfg = plan.settings(Release)
    files = (
        file for folder in ([cfg.dist] if cfg.dist else folders) for file in find_wheels(folder)
    )
    source = (
        plan.checkout(checkout.ONNXRUNTIME) if plan.has_checkout(checkout.ONNXRUNTIME) else None
    )
    if source and source.path:
        version, why = checkout.version(plan, source), "the checkout's version"
    elif version := common_version(files):
        why = "the wheels' version"
    elif cfg.version:
        version, why = str(Version(cfg.version)), "release.version"
    else:
        version, why = checkout.ASSUMED_VERSION, "as no checkout or release.version names another"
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
    def of(cls, cfg: Package, facts: Facts, version: str = checkout.ASSUMED_VERSION) -> Matrix:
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
    return checkout.release(f"{version}.0")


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
