"""Reads wheels' names, chooses the wheel that fits, and takes it from a file or an index."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from noxyard.core.facts import machine_name
from noxyard.core.files import parse_toml, sha256_file
from noxyard.core.network.zips import Archive, open_zip
from noxyard.core.verdict import Context, Subject, SubjectOrigin, Verdict
from noxyard.errors import NoxyardError
from noxyard.ort import releases

if TYPE_CHECKING:
    from noxyard.core.network.download import Downloads
    from noxyard.core.settings import Packages


MAX_ENTRIES = 200_000

_OLD_MANYLINUX = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
_TAG = re.compile(
    r"(?P<family>win|macosx_\d+_\d+|linux|manylinux(?:1|2010|2014|_2_\d{1,4}))_(?P<arch>\w+)"
)
_ARCHITECTURES = {"amd64": "x86_64", "aarch64": "arm64"}
_SECOND_DOWNLOAD = re.compile(r" ?\(\d+\)(?=\.whl$)")  # What a browser adds to a name in use.


@dataclass(frozen=True)
class InstallTarget:
    """Describes where a wheel has to run. `pythons` are the acceptable versions, best first."""

    system: str
    architecture: str
    pythons: tuple[str, ...]
    cuda: bool = False

    def __str__(self) -> str:
        return f"{self.system} {self.architecture}"


@dataclass(frozen=True)
class Platform:
    """The system and the processor that a wheel's platform tag names."""

    os: str
    arch: str
    """One of `x86_64`, `arm64` and `universal2`, whatever the system itself calls it."""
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
        return machine_name(self.arch)

    def runs_on(self, target: InstallTarget) -> bool:
        machines = map(machine_name, self.architectures)
        return self.os == target.system and target.architecture in machines


@dataclass(frozen=True)
class WheelName:
    """The project, the version and the tags in a wheel's file name."""

    file: str
    project: str
    version: Version
    tags: frozenset[Tag]

    @classmethod
    def of(cls, file: str) -> WheelName | None:
        """Parse a file name without repairing it. Return None if it is not a wheel's name."""
        try:
            project, version, _, tags = parse_wheel_filename(file)
        except ValueError:
            return None
        return cls(file, project, version, tags)

    @classmethod
    def parse(cls, path: str) -> WheelName:
        """Parse the file name in a user's path, allowing for `.WHL` and for a browser's ` (1)`."""
        file = re.sub(r"(?i)\.whl$", ".whl", re.split(r"[/\\]", path)[-1])
        file = _SECOND_DOWNLOAD.sub("", file)
        if name := cls.of(file):
            return name
        raise NoxyardError(
            f"{file} is not named as a wheel is.",
            "Restore its name, such as onnxruntime-1.21.0-cp311-cp311-linux_x86_64.whl.",
        )

    @property
    def abi(self) -> str:
        """The ABI tag, such as `cp313t`."""
        return min(tag.abi for tag in self.tags)

    @property
    def python(self) -> str | None:
        """The Python that it needs, such as 3.11 or 3.13t, or None if any will do."""
        abis = (re.fullmatch(r"cp3(\d+t?)m?", tag.abi) for tag in self.tags)
        return min((f"3.{abi[1]}" for abi in abis if abi), default=None)

    @property
    def platforms(self) -> set[Platform | None]:
        """The platform of each tag. None stands for one that noxyard does not know."""
        return {Platform.of(tag.platform) for tag in self.tags}

    @property
    def os(self) -> str:
        """The system that it is for, or "" if a tag names an unknown platform."""
        return min(each.os if each else "" for each in self.platforms)

    def is_of(self, project: str, version: str) -> bool:
        """Return whether the wheel has this project and version, however they are spelled."""
        try:
            return (canonicalize_name(project), Version(version)) == (self.project, self.version)
        except ValueError:
            return False

    def misfit(self, target: InstallTarget) -> str:
        """Return why this wheel cannot be tested on `target`, or "" if it can."""
        if not _is_onnxruntime(self.project):
            return "is not an ONNX Runtime wheel"
        tags = {tag.platform for tag in self.tags}
        if "any" not in tags and not any(each and each.runs_on(target) for each in self.platforms):
            return f"is for {max(tags)}, not {target}"
        if self.python and self.python not in target.pythons:
            return f"is for Python {self.python}, not {_either(target.pythons)}"
        if target.cuda and self.project == "onnxruntime":
            return "has no CUDA provider (onnxruntime_gpu has)"
        return ""


def _is_onnxruntime(project: str) -> bool:
    """Return whether this is ONNX Runtime in any flavour, and not a package built on it."""
    others = "extensions|genai|tools|ep"
    return bool(re.fullmatch(rf"(onnxruntime|ort-nightly)(-(?!({others})\b).+)?", project))


def _either(versions: Sequence[str]) -> str:
    *others, last = sorted(versions, key=lambda each: (len(each), each))
    return f"{', '.join(others)} or {last}" if others else last


def choose(paths: Iterable[str], target: InstallTarget, place: str) -> tuple[str, WheelName]:
    """Return the one of `paths` that fits. If they differ only in Python, prefer the target's."""
    fitting, misfits = [], []
    for path in sorted(paths):
        try:
            name = WheelName.parse(path)
        except NoxyardError as error:
            misfits.append(error.message.rstrip("."))
            continue
        if reason := name.misfit(target):
            misfits.append(f"{name.file} {reason}")
        else:
            fitting.append((path, name))
    if not fitting and not misfits:
        raise NoxyardError(f"{place} holds no wheel.", "Give --wheel the .whl file, or its folder.")
    if not fitting:
        cause = misfits[0] if len(misfits) == 1 else f"No wheel in {place} fits:{_listed(misfits)}"
        raise NoxyardError(f"{cause}.", "Give --wheel one that fits, or change --runner.")

    if len({(name.project, name.version) for _, name in fitting}) == 1:
        have = {name.python for _, name in fitting}
        best = next((python for python in target.pythons if python in have), None)
        fitting = [(path, name) for path, name in fitting if name.python in (best, None)]
    if len(fitting) > 1:
        raise NoxyardError(
            f"{place} holds {len(fitting)} wheels that fit:{_listed([p for p, _ in fitting])}.",
            "Give --wheel the one to test.",
        )
    return fitting[0]


def _listed(lines: Sequence[str], most: int = 8) -> str:
    shown = [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else lines
    return "".join(f"\n  {line}" for line in shown)


def wheels_under(folder: Path) -> Iterator[str]:
    """Yield the relative path of each wheel below `folder`, ignoring hidden files and folders."""
    seen = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if (seen := seen + len(files) + len(folders)) > MAX_ENTRIES:
            raise NoxyardError(
                f"{folder} holds more than {MAX_ENTRIES:,} files.", "Give --wheel the .whl file."
            )
        for name in files:
            if name.lower().endswith(".whl") and not name.startswith("."):
                yield PurePath(parent, name).relative_to(folder).as_posix()


# The step that copies the wheel under test from a file, a folder or a zip, and describes it.

_BUILD_INFO = "onnxruntime/capi/build_and_package_info.py"


@dataclass(frozen=True)
class Expected:
    """Holds what the plan assumed about the wheel when it chose the environment."""

    target: InstallTarget
    release: releases.Minor | None
    """The minor release, or None if the plan works with any."""
    cuda: str
    origin: str
    """A phrase such as `from dist`. It is part of the step's key, so it has no absolute path."""


def cuda_of(wheel: Archive) -> str:
    """Return the CUDA version that a wheel was built with, or "" if it does not say."""
    info = wheel.read(_BUILD_INFO).decode(errors="replace") if _BUILD_INFO in wheel.names else ""
    found = re.search(r"""cuda_version\s*=\s*["'](\d+\.\d+)""", info)
    return found[1] if found else ""


def take_file(ctx: Context, source: Path, member: str, expected: Expected) -> Verdict:
    """Copy a wheel to the output. From a zip, take `member`, or else the wheel that fits."""
    if source.suffix.lower() == ".whl":
        name = choose([source.name], expected.target, expected.origin)[1]
        shutil.copyfile(source, ctx.out / name.file)
    else:
        with open_zip(source, label=expected.origin) as archive:
            members = [member] if member else archive.matching("*.whl")
            member, name = choose(members, expected.target, expected.origin)
            archive.extract(member, ctx.out / name.file)
    return check_and_describe(ctx.out / name.file, name, expected, "file")


def check_and_describe(
    file: Path, name: WheelName, expected: Expected, origin: SubjectOrigin
) -> Verdict:
    """Return a verdict that describes the wheel. Raise if it is not what the plan assumed."""
    with open_zip(file, label=name.file) as wheel:
        if "onnxruntime/__init__.py" not in wheel.names:
            raise NoxyardError(f"{name.file} holds no onnxruntime package.", "Build it again.")
        cuda = cuda_of(wheel)
    remedy = "Download it and give --wheel the file, so that the packages can follow it."
    if expected.release not in (None, releases.minor_of(name.version)):
        planned = ".".join(map(str, expected.release or ()))
        raise NoxyardError(f"{name.file} is not the release {planned} that was assumed.", remedy)
    if expected.cuda and cuda and cuda.split(".")[0] != expected.cuda.split(".")[0]:
        raise NoxyardError(
            f"{name.file} needs CUDA {cuda}, but {expected.cuda} was assumed.", remedy
        )
    subject = Subject(name.file, sha256_file(file), origin)
    summary = f"{name.file}, SHA-256 {subject.sha256}, {expected.origin}"
    unknown = "" if expected.release else releases.outside_table(name.version)
    return Verdict(True, f"{summary}. {unknown}" if unknown else summary, subject=subject)


# Wheels on the package index: what a `pypi:` reference means, and the steps that fetch one.
#
# Bundles name a download after its function and the reprs of its arguments. So renaming `resolve`,
# `take`, `Expected`, `InstallTarget` or a field of those two would make stored bundles useless.

RESOLVED = "requirement.txt"

_UV_PLATFORMS = {"linux": "manylinux_2_28", "macos": "apple-darwin", "windows": "pc-windows-msvc"}


@dataclass(frozen=True)
class IndexRequest:
    """A release to take from the index."""

    project: str
    version: Version
    """The release that the plan is made for."""
    specifiers: tuple[str, ...]
    """Version specifiers, such as `==1.32.0`. The first that the index can satisfy is used."""
    description: str
    """The phrase for this release in the run's summary."""
    moving: bool = False
    """A later upload may change the answer, so the index is asked on every run."""
    any_release: bool = False
    """The answer may be of another minor release than `version`."""

    @property
    def requirements(self) -> tuple[str, ...]:
        return tuple(self.project + each for each in self.specifiers)


def parse_index_ref(text: str, project: str) -> IndexRequest:
    """Parse what follows `pypi:`, which is `latest`, `VERSION` or `NAME==VERSION`.

    The first two forms name a release of `project`. In the second, a version without a patch number
    means the newest patch.
    """
    name, named, number = (each.strip() for each in text.rpartition("=="))
    if named:
        project = canonicalize_name(name) if re.fullmatch(r"[\w.-]+", name) else ""
    if _is_onnxruntime(project) and number.lower() == "latest":
        version, description = releases.NEWEST.version, f"the newest published {project}"
        return IndexRequest(project, version, ("",), description, moving=True, any_release=True)
    try:
        version = Version(number)
    except ValueError:
        version = Version("0")
    if len(version.release) < 2 or not _is_onnxruntime(project):
        newest = releases.NEWEST.version
        raise NoxyardError(
            f"pypi:{text} does not name one release of ONNX Runtime.",
            f"Write it as pypi:latest, pypi:{newest} or pypi:onnxruntime=={newest}.",
        )
    if not named and re.fullmatch(r"\d+\.\d+", str(version)):
        description = f"the newest published {project} {version}.x"
        return IndexRequest(project, version, (f"=={version}.*",), description, moving=True)
    return IndexRequest(project, version, (f"=={version}",), f"the published {project} {version}")


def nearest_release(version: Version, project: str) -> IndexRequest:
    """Request a checkout's own release, or else the newest one before its next minor release."""
    specifiers = (f"=={version}", f"<{version.major}.{version.minor + 1}")
    moving = releases.minor_of(version) > releases.NEWEST.minor
    description = f"the published {project} {version}, or the nearest if that is unreleased"
    return IndexRequest(project, version, specifiers, description, moving, any_release=True)


def resolve(ctx: Context, uv: Path, requirements: Sequence[str], target: InstallTarget) -> Verdict:
    """Write down the release that the index offers, so that only a new one is downloaded."""
    package = _look_up(ctx, uv, requirements, target)
    (ctx.out / RESOLVED).write_text(f"{package['name']}=={package['version']}")
    return Verdict(True, f"The package index gives {package['name']} {package['version']}.")


def take(
    ctx: Context,
    uv: Path,
    requirements: Sequence[str],
    expected: Expected,
    lock: Path,
    settings: tuple[Downloads, Packages],
) -> Verdict:
    """Download the wheel of the first requirement that the index has, and check its SHA-256."""
    from noxyard.core.environments.indexes import Indexes
    from noxyard.core.network.download import fetch

    options, packages = settings
    files = {}
    for each in _look_up(ctx, uv, requirements, expected.target)["wheels"]:
        place = each.get("url") or str(ctx.tmp / each["path"])
        files[unquote(re.split(r"[/\\]", place.partition("?")[0])[-1])] = place, each
    fitting = [file for file in files if not WheelName.parse(file).misfit(expected.target)]
    # An index may have one build under several tags. Any of them would do.
    file, name = choose(sorted(fitting)[-1:] or files, expected.target, "The package index")
    place, entry = files[file]
    place = Indexes.of(packages).with_login(place)
    fetch(ctx, place, name.file, entry.get("hashes", {}).get("sha256"), lock, options)
    return check_and_describe(ctx.out / name.file, name, expected, "index")


def _look_up(
    ctx: Context, uv: Path, requirements: Sequence[str], target: InstallTarget
) -> dict[str, Any]:
    """Have uv resolve the package on the user's indexes, and return its pylock.toml entry."""
    wanted, found = ctx.tmp / "wanted.txt", ctx.tmp / "pylock.toml"
    argv: list[str | Path] = [uv, "pip", "compile", "--quiet", "--no-deps", "--no-build"]
    argv += ["--python", sys.executable, "--python-version", target.pythons[0]]
    argv += ["--python-platform", f"{target.architecture}-{_UV_PLATFORMS[target.system]}"]
    argv += [wanted, "--output-file", found]
    env = {"MACOSX_DEPLOYMENT_TARGET": releases.NEWEST.macos}  # uv assumes 13.
    for requirement in requirements:
        wanted.write_text(requirement)
        status, _ = ctx.run(argv, cwd=ctx.tmp, env=env, check=False)
        if not status:
            package: dict[str, Any] = parse_toml(found.read_text(encoding="utf-8"))["packages"][0]
            return package
    raise NoxyardError(
        f"The package index gave no {' or '.join(requirements)} "
        f"for Python {target.pythons[0]} on {target}.",
        "Check the network, or name a published release: --wheel pypi:VERSION or pypi:latest.",
    )
