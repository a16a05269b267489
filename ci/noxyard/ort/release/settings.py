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
    """A new target, or changes to a built-in one. What is not set stays as it is there."""

    like: str = ""
    """The built-in target that a new one starts from, and takes its system from."""
    enabled: bool = True
    """False takes the target out of the matrix."""
    family: str | None = None
    """The toggle that it obeys, such as `linux_gpu` for `enable_linux_gpu`."""
    releases: str | None = None
    """The minor releases that have it, such as `>=1.24`; for a new target, all."""
    pythons: tuple[str, ...] | None = None
    """Its Pythons, in place of the release's. `package.python` narrows them."""
    arch: Literal["x86_64", "arm64", "universal2"] | None = None
    """Its processor."""
    suffix: str | None = None
    """The project is `onnxruntime-SUFFIX`."""
    flags: tuple[str, ...] | None = None
    """Its flags for build.py, in place of the built-in ones."""
    more_flags: tuple[str, ...] = ()
    """Flags to add to those."""
    defines: Mapping[str, str] = field(default_factory=dict)
    """More CMake variables."""
    env: Mapping[str, str] = field(default_factory=dict)
    """More variables for building and packing."""
    architectures: str | None = None
    """Its CUDA architectures, such as `80-real;90`."""
    libraries: tuple[str, ...] | None = None
    """Libraries that its wheel must hold, with no `lib` and no extension."""
    vcpkg: bool | None = None
    """False makes CMake download the libraries, where `build.deps` is `vcpkg`."""
    config: BuildType | None = None
    """Its build type."""
    manylinux: str | None = None
    """Its own `package.manylinux`."""
    image: Image | None = None
    """Its own image, on Linux."""
    builder: str | None = None
    """The machine that it asks CI for; by default, `SYSTEM-PROCESSOR`."""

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
    """The Linux x86-64 CPU wheels."""
    enable_linux_gpu: bool = True
    """The Linux CUDA wheels, for x86-64 and ARM64."""
    enable_windows_cpu: bool = True
    """The Windows CPU wheels, for x64 and ARM64."""
    enable_windows_gpu: bool = True
    """The Windows CUDA and DirectML wheels."""
    enable_mac_cpu: bool = True
    """The macOS wheels."""
    enable_linux_arm: bool = True
    """The Linux ARM64 CPU wheels."""
    enable_windows_arm64_qnn: bool = True
    """The Windows ARM64 QNN wheels."""
    enable_windows_x64_qnn: bool = True
    """The Windows x64 QNN wheels."""
    build_py_parameters: str = "--use_azure"
    """More flags for build.py, on every leg. Quotes group words; a backslash is no escape."""
    cmake_build_type: BuildType = "Release"
    """The build type of the Linux legs, and of no others."""
    python: tuple[str, ...] = ()
    """The Pythons to build for; by default, the release's. `3.13t` is free-threaded, on Linux."""
    targets: Mapping[str, TargetSettings] = field(default_factory=dict)
    """A team's own targets, and its changes to the built-in ones, by name: see releasing.md."""
    legs: tuple[str, ...] = ()
    """Only these legs: ids such as `linux_cpu_cp311`, targets, or patterns such as `windows_*`."""
    this_machine_only: bool = False
    """Leave out the legs that need another system or processor."""
    nightly: bool = False
    """Add `.dev` and the build number to the version, as NIGHTLY_BUILD=1 also does."""
    build_number: str = ""
    """A nightly's `YYYYMMDD` or `YYYYMMDD.RUN`; by default BUILD_BUILDNUMBER, else today (UTC)."""
    without_flags: tuple[str, ...] = ()
    """Flags of the matrix to leave out, such as `--enable_lto`."""
    sign: tuple[str, ...] = ()
    """A program and its arguments, run on the host before packing, on the binaries' folder."""
    tests: bool = False
    """Run the checkout's Python tests on each wheel, as `[ort_tests]` chooses them."""
    remote_cache: bool = False
    """Let a release take results from the shared cache, and objects from the remote ccache."""
    manylinux: str = "2_28"
    """The newest glibc that Linux wheels may ask for. The images have to fit it."""
    cuda_version: str = ""
    """The CUDA of the CUDA legs, such as `12.8`; by default, that of the published wheels."""
    visual_studio: Literal["auto", "2022", "2026"] = "auto"
    """The Visual Studio of the Windows legs; `auto` takes what the builder has."""
    cuda_home: Path | None = None
    """The CUDA toolkit, with cuDNN, on Windows; by default, CUDA_PATH."""
    tensorrt_home: Path | None = None
    """TensorRT on Windows; by default, TENSORRT_HOME."""
    qnn_sdk: Path | None = None
    """The unpacked Qualcomm AI Engine Direct SDK; by default, QNN_SDK_ROOT."""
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
    """What a release must be like, and where it goes. `[package]` says which wheels it has."""

    dist: Path | None = None
    """The folder of wheels, at any depth; by default, what `package` left in the work folder."""
    version: str = ""
    """The version that the wheels must have; by default, any one."""
    max_wheel_mib: float = 300
    """The largest wheel that passes."""
    require_origin: bool = False
    """Fail a wheel that no manifest ties to a commit."""
    previous: Location = Location("")
    """The release to compare with: a version on the index, or a folder of wheels."""
    max_size_change_percent: float = 20
    """How much a wheel may grow or shrink since `previous`."""
    waivers: Mapping[str, str] = field(default_factory=dict)
    """The findings to excuse: each one's name, and the reason."""
    approved: Path | None = None
    """The `release` artifact or `SHA256SUMS` that `publish` must match; by default, the last."""
    partial: bool = False
    """Let `publish` send less than the whole matrix."""
    trusted_publishing: bool = False
    """Upload with a short-lived token, minted from the GitHub Actions job's identity."""
    attestations: bool = False
    """Sign each wheel with Sigstore and upload the attestation. It needs `trusted_publishing`."""
    repository_url: str = ""
    """Where `publish` uploads to, such as `https://upload.pypi.org/legacy/`."""
    index_url: str = ""
    """Where pip finds what was uploaded; by default, worked out from `repository_url`."""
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
            # Neither message may quote the address.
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
