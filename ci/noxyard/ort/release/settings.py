"""The settings of `package`, `release_check` and `publish`."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable, Mapping
from dataclasses import field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from noxyard.core.files import shipped_dockerfile
from noxyard.core.network.access import refuse_exposure
from noxyard.core.settings import VERSION, Image, Location, Recorded, Settings
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ort.builds.settings import require_form, split_flags
from noxyard.ort.release.findings import WAIVER

BuildType = Literal["Debug", "Release", "RelWithDebInfo", "MinSizeRel"]

PYPI = "https://pypi.org/simple/"
_RESERVED_FLAGS = ("--build_dir", "--build_wheel", "--config", "--wheel_name_suffix")
_PYTHON, _MANYLINUX = r"3\.[1-9][0-9]t?", r"2_[0-9]{1,3}"


class TargetSettings(Settings):
    """A new release target, or changes to a built-in one. Unset values keep the built-in ones."""

    like: str = ""
    """The built-in target that a new one copies, including its operating system."""
    enabled: bool = True
    """Set this to false to take the target out of the matrix."""
    family: str | None = None
    """The `enable_` setting that turns it on: `linux_gpu` means `enable_linux_gpu`."""
    releases: str | None = None
    """The releases that have this target, such as `>=1.24`. A new target is in all by default."""
    pythons: tuple[str, ...] | None = None
    """The Pythons to build it for, in place of the release's. `package.python` narrows them."""
    arch: Literal["x86_64", "arm64", "universal2"] | None = None
    """The processor that its wheels are for."""
    suffix: str | None = None
    """The suffix of the project's name, which becomes `onnxruntime-SUFFIX`."""
    flags: tuple[str, ...] | None = None
    """The flags for build.py, in place of the built-in target's."""
    more_flags: tuple[str, ...] = ()
    """More flags for build.py, added to `flags` or to the built-in target's."""
    defines: Mapping[str, str] = field(default_factory=dict)
    """More CMake variables, by name."""
    env: Mapping[str, str] = field(default_factory=dict)
    """More environment variables for building and packing."""
    architectures: str | None = None
    """The CUDA architectures to compile for, such as `80-real;90`."""
    libraries: tuple[str, ...] | None = None
    """The libraries that its wheel must hold, named without `lib` and without an extension."""
    vcpkg: bool | None = None
    """Set this to false to have CMake download the libraries although `build.deps` is `vcpkg`."""
    config: BuildType | None = None
    """The CMake build type."""
    manylinux: str | None = None
    """The manylinux version for this target, in place of `package.manylinux`."""
    image: Image | None = None
    """The image to build a Linux target in."""
    builder: str | None = None
    """The kind of CI machine that builds it. The default is `SYSTEM-PROCESSOR`."""

    def check(self, name: str) -> None:
        key = f"package.targets.{name}"
        require_form("A name in package.targets", [name], r"[a-z][a-z0-9_]{0,39}", "linux_openvino")
        require_form(f"{key}.pythons", self.pythons or (), _PYTHON, "3.11")
        require_form(f"{key}.manylinux", filter(None, [self.manylinux]), _MANYLINUX, "2_28")
        require_form(
            f"{key}.suffix", filter(None, [self.suffix]), r"[a-z0-9]+(-[a-z0-9]+)*", "openvino"
        )
        require_form(f"{key}.builder", filter(None, [self.builder]), r"[a-z][\w-]*", "linux-x86_64")
        for flags in (self.flags or (), self.more_flags):
            _check_flags(f"{key}.flags", flags)
        families = [each[7:] for each in vars(Package) if each.startswith("enable_")]
        if self.family not in (None, *families):
            raise NoxyardError(
                f"{key}.family cannot be {self.family!r}.",
                did_you_mean(str(self.family), families) or f"Use one of {', '.join(families)}.",
            )
        try:
            SpecifierSet(self.releases or "")
        except ValueError:
            raise NoxyardError(
                f"{key}.releases cannot be {self.releases!r}.", 'Write it as ">=1.24,<1.30".'
            ) from None


def _check_flags(key: str, words: Iterable[str]) -> None:
    for number, word in enumerate(words):
        if word.partition("=")[0] in _RESERVED_FLAGS or (number == 0 and not word.startswith("--")):
            raise NoxyardError(
                f"{key} cannot hold {word}.",
                f"It takes flags of build.py, other than {', '.join(_RESERVED_FLAGS)}.",
            )


class Package(Settings, table="package"):
    """Which wheels make a release, and how each is built."""

    enable_linux_cpu: bool = True
    """Include the Linux x86-64 CPU wheels."""
    enable_linux_gpu: bool = True
    """Include the Linux CUDA wheels, for x86-64 and ARM64."""
    enable_windows_cpu: bool = True
    """Include the Windows CPU wheels, for x64 and ARM64."""
    enable_windows_gpu: bool = True
    """Include the Windows CUDA and DirectML wheels."""
    enable_mac_cpu: bool = True
    """Include the macOS wheels."""
    enable_linux_arm: bool = True
    """Include the Linux ARM64 CPU wheels."""
    enable_windows_arm64_qnn: bool = True
    """Include the Windows ARM64 QNN wheels."""
    enable_windows_x64_qnn: bool = True
    """Include the Windows x64 QNN wheels."""
    build_py_parameters: str = "--use_azure"
    """More flags for build.py in every leg. Quotes group words, and backslashes are kept."""
    cmake_build_type: BuildType = "Release"
    """The CMake build type. It applies only to the Linux legs."""
    python: tuple[str, ...] = ()
    """The Pythons to build for, by default the release's. `3.13t` is free-threaded (Linux only)."""
    targets: Mapping[str, TargetSettings] = field(default_factory=dict)
    """Your own targets, and changes to the built-in ones, by name."""
    legs: tuple[str, ...] = ()
    """The legs to include: ids such as `linux_cpu_cp311`, targets, or patterns like `windows_*`."""
    this_machine_only: bool = False
    """Leave out the legs that need another system or processor."""
    nightly: bool = False
    """Add `.dev` and the build number to the version, as NIGHTLY_BUILD=1 also does."""
    build_number: str = ""
    """A nightly's number, as `YYYYMMDD[.RUN]`. The default is BUILD_BUILDNUMBER, or today (UTC)."""
    without_flags: tuple[str, ...] = ()
    """Flags of the targets that should not be passed to build.py, such as `--enable_lto`."""
    sign: tuple[str, ...] = ()
    """A signing command. It runs on the host before packing, and gets the binaries' folder."""
    tests: bool = False
    """Run the checkout's Python tests on each wheel. `[ort_tests]` chooses which."""
    remote_cache: bool = False
    """Let a release take results from the shared cache, and objects from the remote ccache."""
    manylinux: str = "2_28"
    """The newest glibc that Linux wheels may need. The build images must not be newer."""
    cuda_version: str = ""
    """The CUDA version to build with, such as `12.8`. The default is the published wheels'."""
    visual_studio: Literal["auto", "2022", "2026"] = "auto"
    """The Visual Studio for the Windows legs. `auto` uses the one that the machine has."""
    cuda_home: Path | None = None
    """The folder of the CUDA toolkit and cuDNN on Windows. The default is CUDA_PATH."""
    tensorrt_home: Path | None = None
    """The folder of TensorRT on Windows. The default is TENSORRT_HOME."""
    qnn_sdk: Path | None = None
    """The folder of the Qualcomm AI Engine Direct SDK. The default is QNN_SDK_ROOT."""
    linux_cpu_image: Image = Image(dockerfile=shipped_dockerfile("manylinux"))
    linux_arm_image: Image = Image(dockerfile=shipped_dockerfile("manylinux"))
    linux_gpu_image: Image = Image(dockerfile=shipped_dockerfile("manylinux-cuda"))
    linux_arm_gpu_image: Image = Image(dockerfile=shipped_dockerfile("manylinux-cuda"))

    _recorded = Recorded(
        without=("*_home", "qnn_sdk", "remote_cache"),
        texts={
            "build_number": VERSION,
            "cuda_version": VERSION,
            "legs": r"[\w*?]+",
            "python": VERSION,
        },
    )

    def __post_init__(self) -> None:
        require_form("package.python", self.python, _PYTHON, "3.11")
        require_form("package.manylinux", [self.manylinux], _MANYLINUX, "2_28")
        require_form("package.cuda_version", filter(None, [self.cuda_version]), r"\d+\.\d+", "12.2")
        _check_flags("package.build_py_parameters", self.build_py_words())
        for name, target in self.targets.items():
            target.check(name)

    def target(self, name: str) -> TargetSettings:
        return self.targets.get(name, TargetSettings())

    def build_py_words(self) -> list[str]:
        return split_flags(self.build_py_parameters, "package.build_py_parameters")


class Release(Settings, table="release"):
    """How a release is checked, and where it is uploaded. `[package]` says which wheels it has."""

    dist: Path | None = None
    """The folder with the wheels, which may be in subfolders. The default is `package`'s output."""
    version: str = ""
    """The version that the wheels must have. By default, they only have to agree."""
    max_wheel_mib: float = 300
    """The largest size that a wheel may have."""
    require_origin: bool = False
    """Fail a wheel that has no manifest to say which commit it was built from."""
    previous: Location = Location("")
    """The release to compare with: a version on the index, or a folder of wheels."""
    max_size_change_percent: float = 20
    """How much a wheel may grow or shrink since `previous`."""
    waivers: Mapping[str, str] = field(default_factory=dict)
    """The findings to accept. Each key is a finding's name, and its value is your reason."""
    approved: Path | None = None
    """The `release` artifact or `SHA256SUMS` that `publish` must match. The default is the last."""
    partial: bool = False
    """Allow `publish` to upload a release that lacks some of the matrix's wheels."""
    trusted_publishing: bool = False
    """Upload with a short-lived token, minted from the GitHub Actions job's identity."""
    attestations: bool = False
    """Sign each wheel with Sigstore and upload the attestation. It needs `trusted_publishing`."""
    repository_url: str = ""
    """The URL that `publish` uploads to, such as `https://upload.pypi.org/legacy/`."""
    index_url: str = ""
    """The index at which pip finds the upload. By default it is derived from `repository_url`."""
    index_wait_s: float = 300
    """How long the index may take to list the wheels."""

    _recorded = Recorded(
        without=("*_url", "attestations", "trusted_publishing"), texts={"previous": VERSION}
    )

    def __post_init__(self) -> None:
        if self.version and not is_version(self.version):
            raise NoxyardError(
                f"release.version cannot be {self.version!r}.", "Write it as 1.21.0."
            )
        for name, reason in self.waivers.items():
            if not WAIVER.fullmatch(name.strip()):
                raise NoxyardError(
                    f"release.waivers cannot hold {name[:80]!r}.",
                    'Copy a name from the findings, in quotes, as in "stray:onnxruntime/a.pdb".',
                )
            if not reason.strip():
                raise NoxyardError(f"The waiver {name} has no reason.", "Give one as its value.")
        for key in ("repository_url", "index_url"):
            url = getattr(self, key)
            # The address may hold a secret, so neither message quotes it.
            if re.search(r"@|\?", url.partition("://")[2].partition("/")[0]) or "?" in url:
                raise NoxyardError(
                    f"release.{key} holds a login or a query, which would reach the logs.",
                    "Use TWINE_USERNAME and TWINE_PASSWORD, ~/.pypirc or the keyring.",
                )
            if url and not _is_web_address(url):
                raise NoxyardError(
                    f"release.{key} is not a web address.", "Start it with https://."
                )
        refuse_exposure(self.repository_url, "the upload's login")

    @property
    def simple_url(self) -> str:
        if self.index_url:
            return self.index_url
        if urlsplit(self.repository_url).hostname == "upload.pypi.org":
            return PYPI
        # TestPyPI uploads to legacy/ and Azure Artifacts to upload/, each beside its simple/.
        return re.sub("/(legacy|upload)$", "", self.repository_url.rstrip("/")) + "/simple/"

    @property
    def goes_to_pypi(self) -> bool:
        return f".{urlsplit(self.repository_url).hostname}".endswith(".pypi.org")


def _is_web_address(url: str) -> bool:
    found = re.fullmatch(r"https?://(?:\[([\w:]+)\]|[\w.-]+)(:\d+)?(/[^\s#]*)?", url)
    try:
        return bool(found and (not found[1] or ipaddress.IPv6Address(found[1])))
    except ValueError:
        return False


def is_version(text: str) -> bool:
    try:
        Version(text)
    except ValueError:
        return False
    return True
