"""Adds the steps that make one release wheel: compile, sign, pack, repair, check and smoke-test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from noxyard.core.facts import machine_name
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, Checkout, Ref
from noxyard.core.settings import Image
from noxyard.core.steps import Hint, Needs, Step, StepOptions
from noxyard.core.verdict import Context, Verdict
from noxyard.ort import releases
from noxyard.ort.builds.settings import Build, Recipe, configured, require_wheel
from noxyard.ort.builds.steps import SYSTEM_IMAGE_PYTHON, Built, add_build
from noxyard.ort.release import findings, matrix
from noxyard.ort.release.binaries import CUDA_SONAMES
from noxyard.ort.release.check import SMOKE_TEST
from noxyard.ort.release.matrix import LTO, Leg, Target, leg_of
from noxyard.ort.release.settings import Package, Release
from noxyard.ort.release.wheel import WheelRules, inspect_wheel
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.runtime import smoke_steps
from noxyard.ort.suites import python_tests
from noxyard.ort.wheels import WheelName

AUDITWHEEL = ("auditwheel==6.8.2", "patchelf==0.19.3.0")
# The free disk that a leg needs: without CUDA, with it, and when its build tree is already there.
_LEAST_DISK_GIB, _LEAST_CUDA_DISK_GIB, _REBUILD_DISK_GIB = 5, 20, 1
DELOCATE = ("delocate==0.13.0",)

# For each SDK's setting: its name in messages, its fallback variable, and its flag for build.py.
_SDKS = {
    "cuda_home": ("the CUDA toolkit", "CUDA_PATH", ""),
    "tensorrt_home": ("TensorRT", "TENSORRT_HOME", "--tensorrt_home"),
    "qnn_sdk": ("the QNN SDK", "QNN_SDK_ROOT", "--qnn_home"),
}
_TOO_NEW = Hint(
    "too-recent versioned symbols",
    "The image's libraries are newer than package.manylinux. Use a manylinux image of that age.",
)


def add_leg(plan: Plan, leg: Leg, cfg: Package, version: str, nightly: str) -> None:
    """Add the steps that make the artifact `wheel-LEG`. `nightly` is the build number, or ""."""
    target, release = leg.target, matrix.minor(version)
    sdks = {setting: _sdk(plan, leg, cfg, setting) for setting in target.sdks}
    env = toolchain_variables(target, release)
    cuda = cfg.cuda_version or releases.row_for(release).published_cuda
    gpus = _cuda_architectures(plan, target, release, cuda) if target.provider == "cuda" else ""
    settings, recipe = _settings(plan, leg, cfg, sdks, cuda, gpus), _recipe(leg, cfg, sdks, env)
    require_wheel(plan, settings)
    configured(plan, cuda=recipe.cuda, cfg=settings)  # This only checks the flags for conflicts.
    if target.os == "windows":
        year = visual_studio(plan, cfg, plan.checkout(ONNXRUNTIME))
        settings = replace(settings, tools=_tools_for(year, settings.tools))
        recipe = replace(recipe, generator=_VISUAL_STUDIOS[year][1])

    with plan.group(leg.id):
        built = add_build(plan, recipe, settings)
        image = built.environment.image
        here = Needs() if image else Needs(system=recipe.system, machine=recipe.machine)

        signing = _sign(plan, leg, cfg, built, here) if cfg.sign else None
        signed = None if plan.inputs.replay else signing  # A replay goes on without it.
        # The whole leg's disk space is declared on `pack`, because that step is never skipped.
        gib = _LEAST_CUDA_DISK_GIB if recipe.cuda else _LEAST_DISK_GIB
        tree = built.folder.root.path
        tree_exists = tree and (tree / settings.config).exists()
        room = replace(here, disk_gib=_REBUILD_DISK_GIB if tree_exists else gib)
        # `pack` always runs, because no key covers the binaries that were just built and signed.
        packing = StepOptions(
            cwd=built.binaries, env=env, after=[signed or built.step], needs=room, remember=False
        )
        if signed:  # Otherwise --only could pack a wheel that was never signed.
            packing["reads"] = [signed.out]
        wheel = _pack(leg, built, nightly, packing).out.one("*.whl")
        wheel = _repair(plan, leg, cfg, built, settings.python, wheel, env, here)

        version += f".dev{matrix.dev_number(nightly)}" if nightly else ""
        wanted = plan.settings(Release)
        rules = WheelRules(wanted.max_wheel_mib, wanted.goes_to_pypi, target.libraries)
        gates = [plan.call("check", check_leg, wheel, leg, version, rules, dict(wanted.waivers))]
        with plan.group("smoke"):
            clean = plan.environment("install", settings.python, [wheel], image=image, needs=here)
            gates += smoke_steps(clean, needs=here)
        about = {"leg": leg.id, SMOKE_TEST: gates[-1].name, "signed": bool(signed)}
        about |= _choices(cfg, settings, recipe)
        if cfg.tests:
            gates.append(python_tests(built, wheel, settings.python, needs=here))
    plan.artifact(leg.artifact, wheel, about=about, after=gates)


def _settings(
    plan: Plan, leg: Leg, cfg: Package, sdks: dict[str, str], cuda: str, gpus: str
) -> Build:
    """Return the user's `[build]` table, with the values that the matrix decides replaced."""
    minutes = 480 if leg.target.provider == "cuda" else 360
    target, user = leg.target, plan.settings(Build(timeout_minutes=minutes, nvcc_threads=1))
    image, python = user.image, leg.python
    if target.os == "linux" and plan.runner == "docker":
        if user.deps != "system":
            image = _leg_image(leg, cfg, cuda)
            python = f"/opt/python/{leg.abi.rstrip('t')}-{leg.abi}/bin/python"
        elif python != SYSTEM_IMAGE_PYTHON and not (image.name or image.dockerfile):
            plan.lack(
                f"With build.deps=system there is only Python {SYSTEM_IMAGE_PYTHON}.",
                f"Set package.python={SYSTEM_IMAGE_PYTHON}.",
            )
    return replace(
        user,
        config=target.build_type(cfg.cmake_build_type),
        python=python,
        image=image,
        checkout_dockerfile=False,
        deps="fetch"
        if user.deps == "vcpkg" and (user.deps_mirror or not target.vcpkg)
        else user.deps,
        outputs=(),
        args=(*user.arguments, *cfg.build_py_words()),
        java=False,
        cuda=cuda,
        cuda_home=sdks.get("cuda_home", ""),
        cudnn_home="",
        architectures=(gpus,) if gpus else user.architectures,
    )


def _recipe(leg: Leg, cfg: Package, sdks: dict[str, str], env: dict[str, str]) -> Recipe:
    target = leg.target
    debug = target.build_type(cfg.cmake_build_type) == "Debug"
    dropped = {*cfg.without_flags, *([LTO] if debug else [])}
    defines = dict(target.defines)
    if target.os == "macos":
        defines.setdefault("CMAKE_OSX_ARCHITECTURES", ";".join(_mac_processors(target)))
    return Recipe(
        flags=(
            "--enable_pybind",
            *(flag for flag in target.flags if flag not in dropped),
            *(f"{flag}={folder}" for name, folder in sdks.items() if (flag := _SDKS[name][2])),
        ),
        defines=defines,
        env=env,
        cuda=target.provider == "cuda",
        system=target.os,
        machine=None if target.arch == "universal2" else machine_name(target.arch),
        wheel=False,
        clean=True,
        remote_cache=cfg.remote_cache,
    )


def _sdk(plan: Plan, leg: Leg, cfg: Package, setting: str) -> str:
    title, variable, _ = _SDKS[setting]
    folder = str(getattr(cfg, setting) or plan.facts.variable(variable))
    if matrix.runs_on(leg.target, plan.facts) and not (folder and Path(folder).is_dir()):
        plan.lack(
            f"{leg.target.name} needs {title}"
            + (f", and {folder} is no folder." if folder else "."),
            f"Set package.{setting}, or {variable}.",
        )
    return folder or f"<package.{setting}>"


def _sign(plan: Plan, leg: Leg, cfg: Package, built: Built, here: Needs) -> Step:
    return plan.run(
        "sign",
        *cfg.sign,
        built.binaries / "onnxruntime/capi",
        cwd=plan.folder(plan.inputs.root),
        env={"RELEASE_LEG": leg.id},
        pass_env=["*"],  # A signing tool may need any variable.
        after=[built.step],
        needs=here,
        remember=False,
        publishes=True,
    )


def _pack(leg: Leg, built: Built, nightly: str, options: StepOptions) -> Step:
    target = leg.target
    flags = [f"--wheel_name_suffix={target.name_suffix}"] if target.name_suffix else []
    flags += [f"--cuda_version={built.cuda}"] if built.cuda else []
    env = {"PYTHONDONTWRITEBYTECODE": "1", **options["env"]}
    if nightly:
        flags.append("--nightly_build")
        env["BUILD_BUILDNUMBER"] = nightly
    if target.os == "linux":
        # setup.py lays out a manylinux wheel only for the few tags that it knows.
        env["AUDITWHEEL_PLAT"] = f"manylinux_2_28_{machine_name(target.arch)}"
        flags.append("--disable_auditwheel_repair")
    setup: list[Arg] = [built.source / "setup.py", "bdist_wheel", "--dist-dir", OUT, *flags]
    options["env"], options["watch"] = env, True
    return built.environment.run("pack", *setup, **options)


def _repair(
    plan: Plan,
    leg: Leg,
    cfg: Package,
    built: Built,
    python: str,
    wheel: Ref,
    env: dict[str, str],
    here: Needs,
) -> Ref:
    """Add the step that bundles the libraries which users may lack, and return its wheel."""
    argv: list[Arg]
    if leg.target.os == "linux":
        name, packages = "auditwheel", list(AUDITWHEEL)
        tag = f"manylinux_{leg.target.manylinux or cfg.manylinux}_{machine_name(leg.target.arch)}"
        argv = ["auditwheel", "repair", "--plat", tag]
        argv += [f"--exclude={each}" for each in CUDA_SONAMES if built.cuda]
    elif leg.target.os == "macos":
        name, packages = "delocate", list(DELOCATE)
        processors = ",".join(reversed(_mac_processors(leg.target)))
        argv = ["delocate-wheel", "--verbose", f"--require-archs={processors}"]
    else:
        return wheel
    tool = plan.environment(name, python, packages, image=built.environment.image, needs=here)
    argv += ["--wheel-dir", OUT, wheel]
    step = tool.command("repair", *argv, env=env, needs=here, hints=[_TOO_NEW])
    return step.out.one("*.whl")


def check_leg(
    ctx: Context, wheel: Path, leg: Leg, version: str, rules: WheelRules, waivers: Mapping[str, str]
) -> Verdict:
    """Run `release_check`'s checks on one wheel, so that a fault fails the job that built it."""
    name = WheelName.of(wheel.name)
    if name is None or leg_of(name, [leg]) is None or name.version != Version(version):
        wanted = f"{leg.target.project} {version} for Python {leg.python} on {leg.target.arch}"
        return Verdict(False, f"{wheel.name} is not {wanted}")
    faults = inspect_wheel(wheel, name, rules, lambda: ctx.sleep(0)).faults
    standing, _ = findings.waive(
        (findings.WheelFinding(wheel.name, f, leg.id) for f in faults), waivers
    )
    if standing:
        return Verdict(False, f"{wheel.name} is not sound", table=findings.table(standing))
    return Verdict(True, f"{wheel.name} is sound{', but for what is waived' if faults else ''}")


def _choices(cfg: Package, settings: Build, recipe: Recipe) -> dict[str, Any]:
    """Describe how the wheel was built, for its manifest."""
    return {
        "build_type": settings.config,
        "flags": [*recipe.flags, *settings.args],
        "defines": {**recipe.defines, **settings.defines},
        "dependencies": settings.deps,
        "cuda": settings.cuda if recipe.cuda else None,
        "generator": recipe.generator,
        "tested": cfg.tests,
        "remote_cache": cfg.remote_cache,
    }


# What a leg is compiled with: its manylinux image, its CUDA parts, its Visual Studio.

_REGISTRY = "quay.io/pypa/manylinux_"
# PyPA's images of 2026.12.09-1, as cibuildwheel 4.4.0 pins them (pinned_docker_images.cfg).
IMAGE_DIGESTS = {
    "2_28_x86_64": "0f9ea13290d1f6b5c77cffbade29e127b0b1905a240afa4d79a18f5276c1a08d",
    "2_28_aarch64": "dfe4867a17a887bb249f5a293a001e063c4a2a28b063b1a3a6d72f479cada460",
    "2_34_x86_64": "b2691ee55323e1055cd6b383c011f680477b0a6daddcce30c827f1fb8cf7dc2b",
    "2_34_aarch64": "6b2868f3fc34d97fa9be4fab6555af0a5291fe5d18f2ae90090dcec4a846701c",
}
# The images lost Python 3.13t in May 2026. cibuildwheel 3.4.1 still built for it, on this tag.
TAG_WITH_313T = "2026.03.20-1"


@dataclass(frozen=True)
class CudaParts:
    gcc: str
    """The newest GCC that this CUDA accepts."""
    tensorrt: str
    """The version of NVIDIA's RPM packages of TensorRT."""


# By CUDA version.
_CUDA = {
    (12, 2): CudaParts(gcc="12", tensorrt="10.8.0.43-1.cuda12.8"),
    (12, 8): CudaParts(gcc="14", tensorrt="10.8.0.43-1.cuda12.8"),
    (13, 0): CudaParts(gcc="14", tensorrt="10.14.1.48-1.cuda13.0"),
}

# By year, oldest first: the major version, and CMake's generator.
_VISUAL_STUDIOS = {"2022": (17, "Visual Studio 17 2022"), "2026": (18, "Visual Studio 18 2026")}
_CMAKE_FOR_2026 = "cmake==4.2.1"  # The generator came with CMake 4.2.


def _cuda_parts(cuda: str) -> CudaParts:
    """Return the newest row that is no newer than `cuda`, or else the oldest row."""
    return _CUDA[max((key for key in _CUDA if key <= releases.release(cuda)), default=min(_CUDA))]


def toolchain_variables(target: Target, release: releases.Minor) -> dict[str, str]:
    """Return the variables for building, packing and repairing a target's wheel."""
    if target.os != "macos":
        return dict(target.env)
    # A tag names only the major version. These are the minor ones in the published binaries.
    tagged = releases.row_for(release).macos
    oldest = {"13.0": "13.3" if release < (1, 23) else "13.4"}.get(tagged, tagged)
    host = f"macosx-{oldest}-{target.arch}"
    return {"MACOSX_DEPLOYMENT_TARGET": oldest, "_PYTHON_HOST_PLATFORM": host, **dict(target.env)}


def _mac_processors(target: Target) -> list[str]:
    return ["arm64", "x86_64"] if target.arch == "universal2" else [target.arch]


def _cuda_architectures(plan: Plan, target: Target, release: releases.Minor, cuda: str) -> str:
    found = matrix.architectures_of(target, release, cuda)
    if not found:
        plan.lack(
            f"noxyard knows no GPU architectures for {target.name} with CUDA {cuda}.",
            f"Set package.targets.{target.name}.architectures.",
        )
    return found


def _leg_image(leg: Leg, cfg: Package, cuda: str) -> Image:
    """Return a Linux leg's image: the user's, with a pinned base unless they named one."""
    target = leg.target
    chosen: Image = cfg.target(target.name).image or getattr(cfg, target.image_setting)
    if chosen.name:
        return chosen
    default: Image = getattr(Package(), target.image_setting)
    chosen = replace(
        chosen, dockerfile=chosen.dockerfile or default.dockerfile, base=chosen.base or _base(leg)
    )
    if target.provider != "cuda":
        return chosen
    parts = _cuda_parts(cuda)
    tensorrt = parts.tensorrt if "--use_tensorrt" in target.flags else ""
    ours = (
        {"GCC": parts.gcc, "TENSORRT": tensorrt} if chosen.dockerfile == default.dockerfile else {}
    )
    return replace(chosen, build_args={"CUDA": cuda, **ours, **chosen.build_args})


def _base(leg: Leg) -> str:
    """Return PyPA's image for the leg's manylinux, or else the one for 2_28."""
    machine = machine_name(leg.target.arch)
    name = f"{leg.target.manylinux}_{machine}"
    name = name if name in IMAGE_DIGESTS else f"2_28_{machine}"
    pin = f":{TAG_WITH_313T}" if leg.python == "3.13t" else f"@sha256:{IMAGE_DIGESTS[name]}"
    return f"{_REGISTRY}{name}{pin}"


def visual_studio(plan: Plan, cfg: Package, source: Checkout) -> str:
    """Return the year of the oldest Visual Studio that the builder has and build.py accepts.

    The oldest is chosen because CUDA and each release's warnings are known to work with it.
    """
    parser = releases.parser_text(source)
    accepted = [year for year, (_, name) in _VISUAL_STUDIOS.items() if name in parser]
    accepted = accepted or list(_VISUAL_STUDIOS)
    if cfg.visual_studio != "auto":
        present = [str(cfg.visual_studio)]
    elif plan.facts.system == "windows":
        majors = plan.facts.visual_studios
        present = [year for year, (major, _) in _VISUAL_STUDIOS.items() if major in majors]
    else:  # This leg is only being planned here, and is built elsewhere.
        present = accepted
    if usable := [year for year in present if year in accepted]:
        return usable[0]
    has = f"Visual Studio {' and '.join(present)}" if present else "no Visual Studio with C++"
    plan.lack(
        f"This checkout needs Visual Studio {' or '.join(accepted)}, and the builder has {has}.",
        "Install it, or choose another builder. package.visual_studio overrides what was found.",
    )
    return accepted[0]


def _tools_for(year: str, tools: tuple[str, ...]) -> tuple[str, ...]:
    """Return the build's Python packages, with a CMake that knows that Visual Studio."""
    if year == "2022":
        return tools
    return tuple(_CMAKE_FOR_2026 if each.startswith("cmake==3.") else each for each in tools)
