"""Declares the settings of a build, and works out which kind of build they ask for."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any, Literal

from noxyard.core import frozen
from noxyard.core.config import ValueSource, merge
from noxyard.core.facts import System
from noxyard.core.plan import Plan
from noxyard.core.references import Arg
from noxyard.core.settings import VERSION, Image, Recorded, Settings
from noxyard.errors import NoxyardError

# noxyard's own steps depend on these flags, so users cannot pass them in build.args.
_RESERVED_FLAGS = {
    "--config": "Set build.config.",
    "--build_dir": "The tree is kept in the work folder: move that with --workdir.",
}
_NEEDED_FLAGS = {
    **dict.fromkeys(("--update", "--build"), "Without it, nothing would be built."),
    "--build_wheel": "Set build.wheel=false.",
    "--build_java": "Set build.java=false.",
    "--use_cache": "Set build.ccache=false.",
    "--use_vcpkg": "Set build.deps=fetch.",
    "--use_cuda": "Use ort_build, which adds CUDA only if build.args asks for it.",
}
_INSIDE = r"(?!(.*[/\\])?\.\.([/\\]|$))(?!\.?$)[^/\\:][^:]*"  # A relative path with no `..`.
_GPU = r"\d{2,3}[af]?(-real|-virtual)?|native|all|all-major"


class Build(Settings, table="build"):
    """How ONNX Runtime is built, in every session that builds it."""

    config: Literal["Release", "RelWithDebInfo", "MinSizeRel", "Debug"] = "Release"
    """The build type."""
    python: str = ""
    """The Python to build for, as a version or a path. The default is the release's, or nox's."""
    deps: Literal["vcpkg", "fetch", "system"] = "vcpkg"
    """Where the C++ libraries come from: vcpkg, CMake's downloads, or the system (offline)."""
    deps_mirror: Path | None = None
    """A folder with the archives of `cmake/deps.txt`, which CMake then uses in place of vcpkg."""
    args: tuple[str, ...] | str = ()
    """More arguments for build.py, as a list or as one line pasted from a workflow."""
    without_flags: tuple[str, ...] = ()
    """Flags that noxyard should not pass to build.py, such as `--build_shared_lib`."""
    defines: Mapping[str, str] = field(default_factory=dict)
    """More CMake variables, by name."""
    env: Mapping[str, str] = field(default_factory=dict)
    """More environment variables for build.py, such as `CC`."""
    wheel: bool = True
    """Build the Python bindings and a wheel."""
    outputs: tuple[str, ...] = ()
    """Patterns for more files of the build tree to put in the artifact, as `libonnxruntime.so*`."""
    telemetry: bool = False
    """Include Microsoft's telemetry in the build."""
    java: bool | None = None
    """Build the Java bindings too. By default, only the standard CUDA build has them."""
    tools: tuple[str, ...] = (
        "cmake==3.31.6",
        "flatbuffers==25.2.10",
        "ninja==1.11.1.4",
        "numpy>=2,<3",
        "packaging==24.2",
        "setuptools==78.1.1",
        "wheel==0.45.1",
    )
    """The Python packages that build.py runs with, unless `deps` is `system`."""

    cuda: str = ""
    """The CUDA version, such as `12.8`. The default depends on the release."""
    cuda_home: str = ""
    """The CUDA toolkit's folder, as the build sees it. By default, noxyard looks for it."""
    cudnn_home: str = ""
    """The folder of cuDNN. The default is `cuda_home`."""
    architectures: tuple[str, ...] = ("75", "86")
    """The CUDA architectures to compile for. `native` means those of this machine's GPUs."""

    image: Image = Image()
    """The image to build in. The default is one of noxyard's Dockerfiles on a public base."""
    checkout_dockerfile: bool = False
    """Use the checkout's own Dockerfile, with the build arguments of ONNX Runtime's CI."""
    gcc: str = ""
    """The GCC version in noxyard's image. The default depends on the release."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """Host folders to mount read-only, by their paths in the container, such as `/data/onnx`."""

    jobs: int | None = None
    """The number of parallel jobs. The default is as many as the CPUs and the memory allow."""
    nvcc_threads: int | None = None
    """The number of threads for each nvcc. The default is what the remaining memory allows."""
    timeout_minutes: float = 720
    """How long build.py may take. A cold CUDA build takes many hours on a small machine."""

    ccache: bool = True
    """Keep compiled objects in ccache."""
    ccache_gib: int = 20
    """How large the local ccache may grow."""
    ccache_remote: str = ""
    """The URL of a remote ccache store. If it has a password, set CCACHE_REMOTE_STORAGE instead."""
    fast_linker: bool = True
    """On Linux, link with mold or lld if one is installed. Release wheels never do."""
    compress_wheel: bool = False
    """Compress the wheel, which is slow. Release wheels are always compressed."""
    pack_tree: bool = False
    """Also save the build tree as an artifact, pruned as in ONNX Runtime's CI, with perms.txt."""

    _recorded = Recorded(
        without=("jobs", "nvcc_threads", "ccache*", "*_home", "mounts", "deps_mirror"),
        texts={"architectures": r"[\w.;-]+", "cuda": VERSION, "gcc": VERSION, "python": VERSION},
    )

    def __post_init__(self) -> None:
        for name in ("jobs", "nvcc_threads", "timeout_minutes", "ccache_gib"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise NoxyardError(f"build.{name} is {value}.", "It must be more than 0.")
        require_form(
            "build.python", [self.python], r"|3\.\d+t?|.*[/\\].*", "3.12 or /usr/bin/python3.12"
        )
        require_form("build.cuda", [self.cuda], r"|\d+\.\d+", "12.8")
        require_form("build.gcc", [self.gcc], r"\d*", "12")
        require_form(
            "build.defines", self.defines, r"[^-=\s][^=\s]*", "CMAKE_CXX_FLAGS, with no -D"
        )
        require_form("build.mounts", self.mounts, r"/[^/].*", "/data/onnx")
        require_form("build.env", self.env, r"[A-Za-z_]\w*", "CXXFLAGS")
        require_form("build.outputs", self.outputs, _INSIDE, "libonnxruntime.so*, inside the tree")
        require_form("build.without_flags", self.without_flags, r"--\w+", "--build_shared_lib")
        for flag in self.without_flags:
            if remedy := {**_RESERVED_FLAGS, **_NEEDED_FLAGS}.get(flag):
                raise NoxyardError(f"build.without_flags cannot hold {flag}.", remedy)
        if not self.architecture_list:
            raise NoxyardError("build.architectures is empty.", "Write it as 75,86 or native.")
        require_form("build.architectures", self.architecture_list, _GPU, "75,86 or native")
        self._check_args()
        self._check_remote()

    @property
    def architecture_list(self) -> list[str]:
        """The architectures as CMake spells them, even if given as `75;86`, `8.6` or `sm_86`."""
        words = re.findall(r"[^;,\s]+", " ".join(self.architectures).lower())
        return [word.removeprefix("sm_").replace(".", "") for word in words]

    @property
    def arguments(self) -> list[str]:
        """The separate arguments in `args`. A list item such as `--one --two` is split too."""
        if isinstance(self.args, str):
            return split_flags(self.args)
        items = (
            split_flags(e) if re.match(r"\s*--[\w-]+(\s|=\S*\s+--)", e) else [e] for e in self.args
        )
        return [word for words in items for word in words]

    def _check_args(self) -> None:
        words = self.arguments
        if words and not words[0].startswith(("--", "@")):
            raise NoxyardError(
                f"build.args starts with {words[0][:80]!r}, which is not a flag of build.py.",
                "Give only the flags. CMake variables go in build.defines.",
            )
        for flag, _ in by_flag(words):
            if flag in _RESERVED_FLAGS:
                raise NoxyardError(f"build.args cannot hold {flag}.", _RESERVED_FLAGS[flag])

    def _check_remote(self) -> None:
        if re.search(r"://[^/\s]*@|bearer-token", self.ccache_remote):
            raise NoxyardError(
                "build.ccache_remote holds a login, and settings are shown and recorded.",
                "Put the whole address in the variable CCACHE_REMOTE_STORAGE instead.",
            )
        require_form(
            "build.ccache_remote",
            [self.ccache_remote],
            r"|(redis|redis\+unix|http|file):.+",
            "redis://HOST or http://HOST/PATH",
        )


class Builds(Settings, table="builds", shorthand="chosen"):
    """Named sets of `[build]` settings. The chosen set overrides `[build]`."""

    chosen: str = ""
    """The name of the set to build. `--build` sets this."""
    by_name: Mapping[str, Build] = field(default_factory=dict)
    """The sets, by name. `[builds.NAME]` is short for `[builds.by_name.NAME]`."""

    _rest = "by_name"
    _presets_of = "build"
    _recorded = Recorded(without=("by_name",), texts={"chosen": r"[\w.-]*"})

    def __post_init__(self) -> None:
        for name in self.by_name:
            if not re.fullmatch(r"\w[\w.-]{0,59}", name, re.ASCII):
                raise NoxyardError(
                    f"{name[:80]!r} cannot name a build.", "Use letters, digits and . _ -"
                )


def by_flag(words: Sequence[str], *, whole: bool = False) -> list[tuple[str, list[str]]]:
    """Return each flag with its values, or, if `whole`, with the words that were typed for it."""
    found: list[tuple[str, list[str]]] = []
    for word in words:
        if found and not word.startswith(("--", "@")):
            found[-1][1].append(word)
        else:
            flag, equals, value = word.partition("=")
            found.append((flag, [word] if whole else [value] if equals else []))
    return found


def split_flags(text: str, setting: str = "build.args") -> list[str]:
    """Split `text` as a shell does, but keep the backslashes of a Windows path."""
    lexer = shlex.shlex(re.sub(r"\\\r?\n", " ", text), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    lexer.whitespace += "\xa0\u202f"  # Text pasted from a web page may have no-break spaces.
    try:
        words = list(lexer)
    except ValueError:
        raise NoxyardError(f"{setting} has a quote that is not closed.", "Close it.") from None
    if unfilled := re.search(r"\$\{\{.{0,60}?}}|\$\(\w[\w.]*\)", text):
        raise NoxyardError(f"{setting} holds {unfilled[0]}.", "Write its value in its place.")
    return words


def require_form(setting: str, values: Iterable[str], form: str, example: str) -> None:
    """Raise unless each of a setting's values matches the regular expression `form`."""
    for value in values:
        if not re.fullmatch(form, value, re.ASCII):
            raise NoxyardError(f"{setting} cannot be {value[:80]!r}.", f"Write it as {example}.")


# What kind of build the settings, and the flags pasted into them, stand for.


@frozen
class Recipe:
    """A recipe holds what a session needs from its build. The user's `Build` overrides it."""

    flags: tuple[Arg, ...] = ()
    defines: Mapping[str, Arg] = field(default_factory=dict)
    env: Mapping[str, Arg] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    cuda: bool = False
    """Whether to add the CUDA flags, whose values come from the settings."""
    java: bool = False
    generator: str = "Ninja"
    """The CMake generator, or "" for build.py's default."""
    system: System | None = None
    """The system to build on. Windows and macOS builds always run on the host."""
    machine: str | None = None
    wheel: bool = True
    """If false, the build stops before setup.py, so that the binaries can be signed first."""
    clean: bool = False
    """Empty the tree on every run."""
    remote_cache: bool = True
    targets: tuple[str, ...] = ()
    """The CMake targets to build, or all if empty. They do not affect which tree is used."""


CPU = Recipe(
    flags=("--build_shared_lib", "--enable_onnx_tests", "--enable_pybind"),
    env={"ALLOW_RELEASED_ONNX_OPSET_ONLY": "0"},
    pass_env=("NIGHTLY_BUILD", "BUILD_BUILDNUMBER"),
)
CUDA = replace(CPU, cuda=True, java=True, flags=(*CPU.flags, "--enable_cuda_profiling"))
"""This is the build in ONNX Runtime's big-models pipeline."""

# The image, the mounts and the tree depend on these flags, so each is read as its setting.
_VALUES = {
    "--cuda_version": "cuda",
    "--cuda_home": "cuda_home",
    "--cudnn_home": "cudnn_home",
    "--nvcc_threads": "nvcc_threads",
    "--parallel": "jobs",
}
_SWITCHES: dict[str, dict[str, str]] = {
    "--build_java": {"java": "true"},
    "--use_vcpkg": {"deps": "vcpkg"},
    # noxyard passes these itself where they apply, and runs tests only in `ort_tests`.
    **{flag: {} for flag in ("--update", "--build", "--skip_submodule_sync", "--parallel")},
    **{flag: {} for flag in ("--build_wheel", "--use_cache", "--use_cuda", "--skip_tests")},
}
_CUDA = {"--use_cuda", "--use_tensorrt"}
_PYTHON = {"--build_wheel", "--enable_pybind", "--enable_training", "--gen_doc"}
_WITHOUT_PYTHON = (
    *("--minimal_build", "--disable_exceptions", "--disable_rtti"),
    *("--build_wasm", "--build_wasm_static_lib", "--android"),
)
# build.py ignores each key unless one of the flags in its value is given too.
_ONLY_WITH = {
    **dict.fromkeys(
        ("--cuda_version", "--cuda_home", "--cudnn_home", "--enable_cuda_profiling"),
        ("--use_cuda", "--use_tensorrt", "--use_nv_tensorrt_rtx"),
    ),
    **dict.fromkeys(
        ("--enable_wasm_simd", "--enable_wasm_threads"), ("--build_wasm", "--build_wasm_static_lib")
    ),
    "--tensorrt_home": ("--use_tensorrt",),
    "--disable_exceptions": ("--minimal_build",),
    "--enable_reduced_operator_type_support": ("--include_ops_by_config",),
}


def configured(
    plan: Plan, *, cuda: bool = False, cfg: Build | None = None, name: str = ""
) -> tuple[Recipe, Build]:
    """Return the recipe and the settings of the user's build.

    With `cuda`, it is the pipeline's CUDA build, unless a named build has CUDA flags of its own.
    """
    cfg, name = cfg or plan.settings(Build), name or plan.settings(Builds).chosen
    given = dict(by_flag(cfg.arguments))
    own_cuda = bool(_CUDA & given.keys())
    recipe = CUDA if cuda and not (name and own_cuda) else replace(CPU, cuda=own_cuda)
    if not cfg.wheel:
        flags = tuple(each for each in recipe.flags if each != "--enable_pybind")
        recipe = replace(recipe, wheel=False, flags=flags)
    if generator := given.get("--cmake_generator"):
        recipe = replace(recipe, generator=generator[0])
    elif "--cmake_generator" in cfg.without_flags:
        recipe = replace(recipe, generator="")
    for conflict in _conflicts(cfg, {*given, *(["--use_cuda"] if recipe.cuda else [])}):
        plan.lack(conflict.message, conflict.remedy)
    if name:
        plan.note(f"The build is builds.{name}.")
    return recipe, _flags_as_settings(cfg, recipe.cuda)


def require_wheel(plan: Plan, cfg: Build) -> None:
    if not cfg.wheel:
        raise NoxyardError(
            f"{plan.session} needs a wheel, and this build has wheel = false.",
            "Choose another with --build, or use ort_build and ort_tests.",
        )


def _flags_as_settings(cfg: Build, cuda: bool) -> Build:
    """Return the same build, with each flag that stands for a setting moved into that setting."""
    settings: dict[str, Any] = {"deps": "fetch"} if cfg.deps_mirror and cfg.deps == "vcpkg" else {}
    defines, rest = dict(cfg.defines), list[str]()
    for flag, words in by_flag(cfg.arguments, whole=True):
        values = by_flag(words)[0][1]
        is_setting = flag in _VALUES and (cuda or flag == "--parallel")
        if is_setting and len(values) == 1 and values != ["0"]:
            settings[_VALUES[flag]] = values[0]
        elif flag in _SWITCHES and not values:
            settings |= _SWITCHES[flag]
        elif flag == "--cmake_extra_defines" and all("=" in each for each in values):
            defines.update(each.partition("=")[::2] for each in values)
        elif flag != "--cmake_generator":
            rest += words
    read: Build = merge(Build, cfg, [(settings, ValueSource("build.args", Path(), True))], "build")
    return replace(read, args=tuple(rest), defines=defines)


def _conflicts(cfg: Build, flags: set[str]) -> Iterator[NoxyardError]:
    """Yield an error for each set of flags that the build would ignore, or refuse only late."""
    bindings = sorted(_PYTHON & flags)
    if not cfg.wheel and "--build_wheel" in flags:
        yield NoxyardError(
            "build.args has --build_wheel, but build.wheel is false.", "Remove one of the two."
        )
    if cfg.wheel and "--enable_pybind" in cfg.without_flags:
        yield NoxyardError("A wheel needs --enable_pybind.", "Set build.wheel=false.")
    for flag in (each for each in _WITHOUT_PYTHON if each in flags and (cfg.wheel or bindings)):
        yield NoxyardError(
            f"{flag} cannot be combined with Python bindings, which "
            f"{'a wheel needs' if cfg.wheel else f'{bindings[0]} turns on'}.",
            "Set build.wheel=false." if cfg.wheel else "Leave out one of the two.",
        )
    for flag, others in _ONLY_WITH.items():
        if flag in flags and flags.isdisjoint(others):
            yield NoxyardError(
                f"{flag} does nothing without {others[0]}.", f"Add {others[0]} to build.args."
            )
    if "--disable_rtti" in flags and _CUDA & flags:
        yield NoxyardError("CMake ignores --disable_rtti in a CUDA build.", "Leave it out.")
    if {"--disable_contrib_ops", "--use_xnnpack"} <= flags:
        yield NoxyardError("CMake ignores --disable_contrib_ops with XNNPACK.", "Leave it out.")
    if cfg.deps_mirror and (cfg.deps == "system" or "--use_vcpkg" in flags):
        yield NoxyardError(
            "Only CMake's own downloads use build.deps_mirror.",
            "Set build.deps=fetch and leave out --use_vcpkg, or unset the mirror.",
        )
