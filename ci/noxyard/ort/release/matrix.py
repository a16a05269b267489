"""The release matrix: the kinds of wheel that a release has, and the legs that build them."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from noxyard.catalog import nox_call
from noxyard.core.facts import Facts, System, machine_name
from noxyard.core.gpus import GpuCode
from noxyard.core.plan import Plan
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ml.gpu_code import Code, compiled_for
from noxyard.ort import releases
from noxyard.ort.release.settings import BuildType, Package, Release, TargetSettings
from noxyard.ort.wheels import WheelName

_SUFFIXES = {"cpu": "", "cuda": "gpu", "dml": "directml", "qnn": "qnn"}


@dataclass(frozen=True)
class Target:
    """A target is one kind of wheel, with the flags that its build adds to the common ones.

    `TargetSettings` explains the fields that a team may set.
    """

    name: str
    family: str
    os: System
    arch: str
    releases: str = ""
    pythons: tuple[str, ...] = ()
    oldest_python: int = 10
    """The oldest Python that it is built for, as the N of 3.N."""
    provider: str = "cpu"
    suffix: str | None = None
    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    architectures: str = ""
    libraries: tuple[str, ...] = ()
    sdks: tuple[str, ...] = ()
    """The settings that name folders which the builder must have."""
    vcpkg: bool = True
    config: BuildType | None = None
    manylinux: str = ""
    image_setting: str = ""
    """The setting of `[package]` that has a Linux target's image."""
    builder: str = ""

    def build_type(self, on_linux: BuildType) -> BuildType:
        return self.config or (on_linux if self.os == "linux" else "Release")

    @property
    def toggle(self) -> str:
        return f"enable_{self.family}"

    @property
    def name_suffix(self) -> str:
        return _SUFFIXES[self.provider] if self.suffix is None else self.suffix

    @property
    def project(self) -> str:
        return f"onnxruntime-{self.name_suffix}" if self.name_suffix else "onnxruntime"

    @property
    def machine(self) -> str:
        """The kind of CI machine that builds it. Either kind of Mac can make a universal wheel."""
        usual = f"{self.os}-{'arm64' if self.arch == 'universal2' else self.arch}"
        return self.builder or (f"{usual}-cuda" if self.provider == "cuda" else usual)

    def is_in(self, release: tuple[int, int]) -> bool:
        return SpecifierSet(self.releases).contains("{}.{}".format(*release))


LTO = "--enable_lto"
_HARDENED = "--use_binskim_compliant_compile_flags"
_ONNX_TESTS = "--enable_onnx_tests"


def _mac(name: str, arch: str, releases: str) -> Target:
    return Target(name, "mac_cpu", "macos", arch, releases, flags=(_HARDENED, "--use_coreml"))


def _qnn(name: str, arch: str, oldest_python: int) -> Target:
    return Target(
        *(name, name, "windows", arch, "<1.25"),
        oldest_python=oldest_python,
        provider="qnn",
        flags=("--use_qnn", "--build_shared_lib"),
        config="RelWithDebInfo",
        sdks=("qnn_sdk",),
    )


# Each row's `releases` follows the wheels on PyPI, which tests/release/pypi.txt lists. Rows with
# the same name are ordered from oldest to newest. The flags are those of 1.21's pipeline, without
# --use_vcpkg_ms_internal_asset_cache, whose cache only Microsoft can reach.
TARGETS = (
    Target(
        *("linux_cpu", "linux_cpu", "linux", "x86_64"),
        flags=(_HARDENED, LTO, _ONNX_TESTS),
        image_setting="linux_cpu_image",
    ),
    Target(
        *("linux_arm", "linux_arm", "linux", "arm64"),
        flags=(_HARDENED, LTO),
        image_setting="linux_arm_image",
    ),
    Target(
        *("linux_gpu", "linux_gpu", "linux", "x86_64"),
        provider="cuda",
        flags=(_HARDENED, LTO, _ONNX_TESTS, "--use_tensorrt", "--tensorrt_home=/usr"),
        image_setting="linux_gpu_image",
    ),
    Target(
        *("linux_arm_gpu", "linux_gpu", "linux", "arm64", ">=1.29"),
        provider="cuda",  # The published wheel has no TensorRT provider.
        flags=(_HARDENED, LTO),
        manylinux="2_34",
        image_setting="linux_arm_gpu_image",
    ),
    Target(
        *("windows_cpu", "windows_cpu", "windows", "x86_64"),
        flags=(_HARDENED, LTO, _ONNX_TESTS),
        vcpkg=False,
    ),
    Target(
        *("windows_arm64_cpu", "windows_cpu", "windows", "arm64", ">=1.24"),
        oldest_python=11,
        flags=(_HARDENED, LTO),
        vcpkg=False,
    ),
    Target(
        *("windows_cuda", "windows_gpu", "windows", "x86_64"),
        provider="cuda",
        flags=(_HARDENED, LTO, _ONNX_TESTS, "--use_tensorrt"),
        sdks=("cuda_home", "tensorrt_home"),
    ),
    Target(
        *("windows_dml", "windows_gpu", "windows", "x86_64", "<1.25"),
        provider="dml",
        flags=(_HARDENED, _ONNX_TESTS, "--use_dml", "--enable_wcos"),
        defines=(("CMAKE_SYSTEM_VERSION", "10.0.18362.0"),),
    ),
    _mac("mac_cpu", "universal2", "<1.23"),
    _mac("mac_cpu", "arm64", ">=1.23"),
    _mac("mac_x64_cpu", "x86_64", "==1.23"),
    _qnn("windows_arm64_qnn", "arm64", oldest_python=11),
    _qnn("windows_x64_qnn", "x86_64", oldest_python=10),
)


def targets_of(cfg: Package, release: tuple[int, int]) -> dict[str, Target]:
    """Return every target as it would be in that release, with the team's changes.

    This includes targets that the release does not have. `Target.is_in` tells them apart.
    """
    built_in: dict[str, Target] = {}
    for row in TARGETS:
        if row.name not in built_in or not built_in[row.name].is_in(release):
            built_in[row.name] = row
    changed = {name: _changed(name, settings, built_in) for name, settings in cfg.targets.items()}
    every = {**built_in, **changed}
    return {name: every[name] for name in every if cfg.target(name).enabled}


def machines(cfg: Package) -> list[str]:
    """Return the builders that the legs of any release can ask CI for."""
    # A row differs from release to release, but never in its builder.
    return list(dict.fromkeys(each.machine for each in targets_of(cfg, (1, 21)).values()))


def _changed(name: str, settings: TargetSettings, built_in: dict[str, Target]) -> Target:
    like = settings.like or name
    if like not in built_in:
        nearest = did_you_mean(like, built_in)
        raise NoxyardError(
            f"package.targets.{name} "
            + (f"is like {like}, which is no target." if settings.like else "is no target yet."),
            f"{nearest} For a new one, set `like` to one of {', '.join(built_in)}.".lstrip(),
        )
    base = built_in[like]
    given = {
        field.name: value
        for field in fields(Target)
        if (value := getattr(settings, field.name, None)) is not None
    }
    given["flags"] = (*given.get("flags", base.flags), *settings.more_flags)
    for table in ("defines", "env"):
        given[table] = tuple({**dict(getattr(base, table)), **given[table]}.items())
    # A new target does not inherit the range of releases of the one that it copies.
    if name != like:
        given.setdefault("releases", "")
    if given.get("arch") == "universal2" and base.os != "macos":
        raise NoxyardError(
            f"package.targets.{name}.arch is universal2, which only macOS has.",
            "Use x86_64 or arm64.",
        )
    return replace(base, name=name, **given)


@dataclass(frozen=True)
class Leg:
    """A leg builds one wheel: a target for one Python, such as `3.11` or `3.13t`."""

    target: Target
    python: str

    @property
    def abi(self) -> str:
        return f"cp{self.python.replace('.', '')}"

    @property
    def id(self) -> str:
        # Azure takes only letters, digits and underscores as the keys of a matrix.
        return f"{self.target.name}_{self.abi}"

    @property
    def artifact(self) -> str:
        return f"wheel-{self.id}"

    @property
    def exists(self) -> bool:
        """Whether the target is built for this Python. By default, 3.13t is for Linux only."""
        if self.target.pythons:
            return self.python in self.target.pythons
        minor = int(self.python.rstrip("t").partition(".")[2])
        threads_fit = self.target.os == "linux" or not self.python.endswith("t")
        return minor >= self.target.oldest_python and threads_fit


def release_version(plan: Plan, folders: Sequence[Path] = ()) -> tuple[str, str]:
    """Return the version that chooses the matrix, and a sentence that says where it comes from.

    With no checkout, it is that of the wheels in `release.dist`, or else in `folders`.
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
        """Return that version's matrix. Raise if the settings name what the version lacks."""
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
        """Return the legs of that version that the settings ask for, even if there are none."""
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
    """Return every leg of the version. Only `package.targets` can take a leg out of this list."""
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
    """Raise if two legs would make wheels of one name: only its name ties a wheel to its leg."""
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
                f"package.without_flags names {flag}, which is not a flag of any target.",
                "Set build.deps instead." if "vcpkg" in flag else did_you_mean(flag, known),
            )


def runs_on(target: Target, facts: Facts) -> bool:
    """Return whether this machine can build the target. For Linux, a Docker engine is enough."""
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
        f"{nearest} {nox_call('package_matrix')} lists the legs.".lstrip(),
    )


def is_nightly(cfg: Package, facts: Facts) -> bool:
    return cfg.nightly or facts.variable("NIGHTLY_BUILD") == "1"


def build_number(cfg: Package, facts: Facts) -> str:
    """Return the number that all legs of a nightly share, or "" for a release."""
    if not is_nightly(cfg, facts):
        return ""
    number = cfg.build_number or facts.variable("BUILD_BUILDNUMBER") or f"{facts.now:%Y%m%d}"
    dev_number(number)
    return number


def dev_number(number: str) -> int:
    """Return the number that setup.py puts after `.dev`: the date, and the run in three digits."""
    match = re.fullmatch(r"([0-9]{8})(?:\.?([0-9]{1,3}))?", number)
    try:
        datetime.strptime(match[1] if match else "", "%Y%m%d")
    except ValueError:
        match = None
    if match is None:
        raise NoxyardError(
            f"{number!r} cannot number a nightly: it must be a date, "
            "optionally followed by a run number below 1000.",
            "Set package.build_number to YYYYMMDD or YYYYMMDD.RUN.",
        )
    return int(match[1] + (match[2].zfill(3) if match[2] else ""))


def leg_of(name: WheelName, legs: Sequence[Leg]) -> Leg | None:
    """Return the one of `legs` that makes a wheel of this name, if any does."""
    places = {(each.os, each.arch) if each else None for each in name.platforms}
    pythons = {(tag.interpreter, tag.abi) for tag in name.tags}
    for leg in legs:
        if (
            name.project == leg.target.project
            and pythons == {(leg.abi.rstrip("t"), leg.abi)}
            and places == {(leg.target.os, leg.target.arch)}
        ):
            return leg
    return None


def common_version(wheels: Iterable[Path]) -> str:
    """Return the version that most of the wheels have, or "" if there are none."""
    versions = Counter(name.version for path in wheels if (name := WheelName.of(path.name)))
    return str(versions.most_common(1)[0][0]) if versions else ""


def find_wheels(folder: Path) -> list[Path]:
    """Return the wheels below `folder`, without the `._` files that macOS adds to a copy."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(p for p in found if p.suffix.lower() == ".whl" and not p.name.startswith("._"))


# The GPUs that each release's CUDA wheels are compiled for.

_WINDOWS_12 = "52-real;61-real;75-real;86-real;89-real;90-virtual"
_FIRST_13 = "75-real;80-real;86-real;89-real;90-real;100-real;120-real;120-virtual"
# The keys are the platform and CUDA's major version, and then the first release with that list. The
# lists were read from the wheels on PyPI, since upstream's pipelines do not always state them.
_ARCHITECTURES = {
    ("linux-x86_64", 12): {
        (1, 21): "60-real;70-real;75-real;80-real;86-real;90",
        (1, 23): "60-real;70-real;75-real;80-real;86-real;90a-real;90-virtual",
    },
    ("linux-x86_64", 13): {
        (1, 27): _FIRST_13,
        (1, 29): "75-real;80-real;86-real;89-real;90-real;120-real",
    },
    ("linux-arm64", 13): {
        (1, 29): "89-real;90-real;120-real;121-real",
        (1, 32): "87-real;89-real;90-real;100f;110-real;120f",
    },
    ("windows-x86_64", 12): {(1, 21): _WINDOWS_12},
    ("windows-x86_64", 13): {
        (1, 27): _FIRST_13,
        (1, 29): "75-real;80-real;86-real;89-real;90-real;120-real",
        (1, 30): "75-real;80-real;86-real;89-real;90-real;120-real;120-virtual",
        (1, 32): "75-real;80-real;86-real;89-real;120-real;120-virtual",
    },
}
_GPUS = (50, 52, 60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
_FIRST_TO_REWRITE = (1, 23)  # From this release, cuda_configuration.cmake rewrites the list.


def architectures_of(target: Target, release: releases.Minor, cuda: str = "") -> str:
    """Return a target's CMake architectures, or "" if there are none for it with this CUDA."""
    major = releases.release(cuda or releases.row_for(release).published_cuda)[0]
    rows = _ARCHITECTURES.get((f"{target.os}-{target.arch}", min(max(major, 12), 13)))
    if target.architectures or not rows:
        return target.architectures
    return rows[max((first for first in rows if first <= release), default=min(rows))]


def unserved_gpus(code: Code, listed: str, release: releases.Minor) -> list[int]:
    """Return the GPUs that the architectures `listed` should support, but `code` does not."""
    promised = compiled_for(listed.split(";"), adds_ptx=release < _FIRST_TO_REWRITE)
    wanted, found = GpuCode("", "", *promised), GpuCode("", "", *code)
    return [gpu for gpu in _GPUS if wanted.serves(gpu) and not found.serves(gpu)]
