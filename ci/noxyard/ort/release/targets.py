"""The kinds of wheel that each release has, as data."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from packaging.specifiers import SpecifierSet

from noxyard.core.facts import System
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ort.release.settings import BuildType, Package, TargetSettings

_SUFFIXES = {"cpu": "", "cuda": "gpu", "dml": "directml", "qnn": "qnn"}


@dataclass(frozen=True)
class Target:
    """One kind of wheel, and what its build has beyond the flags of every build.

    `TargetSettings` explains the fields that a team may set.
    """

    name: str
    family: str
    os: System
    arch: str
    releases: str = ""
    pythons: tuple[str, ...] = ()
    oldest_python: int = 10
    """The N of Python 3.N."""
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
        """The builder that it asks CI for. Either kind of Mac can make a universal wheel."""
        return self.builder or f"{self.os}-{'arm64' if self.arch == 'universal2' else self.arch}"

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


# `releases` is what PyPI shows: tests/release/pypi.txt has the files of every minor release.
# Rows of one name stand oldest first.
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
    """Every target as it would be in that release, with the team's changes.

    Those that the release does not have are among them: ask `Target.is_in`.
    """
    built_in: dict[str, Target] = {}
    for row in TARGETS:
        if row.name not in built_in or not built_in[row.name].is_in(release):
            built_in[row.name] = row
    changed = {name: _changed(name, settings, built_in) for name, settings in cfg.targets.items()}
    every = {**built_in, **changed}
    return {name: every[name] for name in every if cfg.target(name).enabled}


def machines(cfg: Package) -> list[str]:
    """The builders that any release's legs can ask CI for."""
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
    if name != like:  # A team's own target does not end when the one that it is like does.
        given.setdefault("releases", "")
    if given.get("arch") == "universal2" and base.os != "macos":
        raise NoxyardError(
            f"package.targets.{name}.arch is universal2, which only macOS has.",
            "Use x86_64 or arm64.",
        )
    return replace(base, name=name, **given)


@dataclass(frozen=True)
class Leg:
    """A target for one Python, such as `3.11` or the free-threaded `3.13t`: one wheel."""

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
        """Unless a target lists its Pythons, free-threaded wheels are made for Linux alone."""
        if self.target.pythons:
            return self.python in self.target.pythons
        minor = int(self.python.rstrip("t").partition(".")[2])
        threads_fit = self.target.os == "linux" or not self.python.endswith("t")
        return minor >= self.target.oldest_python and threads_fit
