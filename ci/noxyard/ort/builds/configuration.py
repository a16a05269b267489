"""Turns the `[build]` settings, and the flags pasted into them, into one kind of build."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from noxyard.core.config import ValueSource, merge
from noxyard.core.plan import Plan
from noxyard.errors import NoxyardError
from noxyard.ort.builds import steps
from noxyard.ort.builds.settings import Build, Builds, by_flag
from noxyard.ort.builds.steps import Built as Built
from noxyard.ort.builds.steps import Recipe

CPU = Recipe(
    flags=("--build_shared_lib", "--enable_onnx_tests", "--enable_pybind"),
    env={"ALLOW_RELEASED_ONNX_OPSET_ONLY": "0"},
    pass_env=("NIGHTLY_BUILD", "BUILD_BUILDNUMBER"),
)
CUDA = replace(CPU, cuda=True, java=True, flags=(*CPU.flags, "--enable_cuda_profiling"))
"""The build of ONNX Runtime's big-models pipeline."""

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
    # noxyard passes these itself where they apply. Tests are for `ort_tests`.
    **{flag: {} for flag in ("--update", "--build", "--skip_submodule_sync", "--parallel")},
    **{flag: {} for flag in ("--build_wheel", "--use_cache", "--use_cuda", "--skip_tests")},
}
_CUDA = {"--use_cuda", "--use_tensorrt"}
_PYTHON = {"--build_wheel", "--enable_pybind", "--enable_training", "--gen_doc"}
_WITHOUT_PYTHON = (
    *("--minimal_build", "--disable_exceptions", "--disable_rtti"),
    *("--build_wasm", "--build_wasm_static_lib", "--android"),
)
# Upstream ignores each of these unless one of the others is there too.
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


def build(plan: Plan, name: str = "", **settings: Any) -> Built:
    """Add the steps that build ONNX Runtime, as the session `ort_build` does.

    `name` is one of `[builds]`; by default, the one that `--build` chose, if any. Each keyword is
    a setting of `[build]`, and outranks the user's. For two builds, call it inside `plan.group`.
    """
    cfg = plan.settings(Build)
    if name:
        cfg = plan.inputs.config.choosing(Builds, name).apply(Build())
    origin = ValueSource("ort.build", plan.inputs.root, is_text=False)
    as_in_a_file = json.loads(json.dumps(settings, default=str))
    cfg = merge(Build, cfg, [(as_in_a_file, origin)], "build")
    return steps.build(plan, *configured(plan, cfg=cfg, name=name))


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
    return recipe, _with_flags_read(cfg, recipe.cuda)


def wheel(plan: Plan, *, cuda: bool, python: str = "") -> Built:
    """Add the build for a session that tests its wheel.

    `python` replaces the release's default, but not the user's setting or the system's Python.
    """
    recipe, cfg = configured(plan, cuda=cuda)
    require_wheel(plan, cfg)
    if cfg.deps != "system":
        cfg = replace(cfg, python=cfg.python or python)
    way_around = " To test a ready wheel instead, pass --wheel."
    if plan.runner == "host":  # The build sessions prefer a container, which has another tree.
        way_around += " To use what was built in a container, pass --runner docker."
    return steps.build(plan, recipe, cfg, way_around=way_around)


def require_wheel(plan: Plan, cfg: Build) -> None:
    if not cfg.wheel:
        raise NoxyardError(
            f"{plan.session} needs a wheel, and this build has wheel = false.",
            "Choose another with --build, or use ort_build and ort_tests.",
        )


def _with_flags_read(cfg: Build, cuda: bool) -> Build:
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
    """Yield what build.py or CMake would ignore in silence, or refuse only once they run."""
    bindings = sorted(_PYTHON & flags)
    if not cfg.wheel and "--build_wheel" in flags:
        yield NoxyardError("build.args has --build_wheel, but build.wheel is false.", "Keep one.")
    if cfg.wheel and "--enable_pybind" in cfg.without_flags:
        yield NoxyardError("A wheel needs --enable_pybind.", "Set build.wheel=false.")
    for flag in (each for each in _WITHOUT_PYTHON if each in flags and (cfg.wheel or bindings)):
        yield NoxyardError(
            f"{flag} cannot go with Python bindings, which "
            f"{'a wheel needs' if cfg.wheel else f'{bindings[0]} turns on'}.",
            "Set build.wheel=false." if cfg.wheel else "Leave out one of the two.",
        )
    for flag, others in _ONLY_WITH.items():
        if flag in flags and flags.isdisjoint(others):
            yield NoxyardError(f"{flag} does nothing without {others[0]}.", "Add that.")
    if "--disable_rtti" in flags and _CUDA & flags:
        yield NoxyardError("CMake ignores --disable_rtti in a CUDA build.", "Leave it out.")
    if {"--disable_contrib_ops", "--use_xnnpack"} <= flags:
        yield NoxyardError("CMake ignores --disable_contrib_ops with XNNPACK.", "Leave it out.")
    if cfg.deps_mirror and (cfg.deps == "system" or "--use_vcpkg" in flags):
        yield NoxyardError("Only CMake's own downloads use build.deps_mirror.", "Keep one.")
