"""The steps of one leg: compile, sign, pack, repair, check and smoke-test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from noxyard.model.context import Context
from noxyard.model.facts import machine_name
from noxyard.model.verdict import Verdict
from noxyard.ort import checkout, releases
from noxyard.ort.build import steps as ort
from noxyard.ort.build.job import SYSTEM_IMAGE_PYTHON
from noxyard.ort.build.suites import python_tests
from noxyard.ort.wheel import smoke
from noxyard.plan import OUT, Arg, Hint, Needs, Plan, Ref, Step, StepOptions
from noxyard.release import findings, matrix, toolchain
from noxyard.release.manylinux import CUDA_SONAMES
from noxyard.release.origin import SMOKE_TEST
from noxyard.release.settings import Package, Release
from noxyard.release.targets import LTO, Leg
from noxyard.release.wheel import WheelRules, inspect_wheel
from noxyard.release.wheel_name import Name

AUDITWHEEL = ("auditwheel==6.8.2", "patchelf==0.19.3.0")
DELOCATE = ("delocate==0.13.0",)

# Each setting's title, the variable that stands in for it, and its flag.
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
    """Leave the artifact `wheel-LEG`. `nightly` is the build number, or empty for a release."""
    target, release = leg.target, matrix.minor(version)
    sdks = {setting: _sdk(plan, leg, cfg, setting) for setting in target.sdks}
    env = toolchain.variables(target, release)
    cuda = cfg.cuda_version or releases.row_for(release).published_cuda
    settings, recipe = _settings(plan, leg, cfg, sdks, cuda), _recipe(leg, cfg, sdks, env)
    if target.os == "windows":
        year = toolchain.visual_studio(plan, cfg, plan.checkout(checkout.ONNXRUNTIME))
        settings = replace(settings, tools=toolchain.tools_for(year, settings.tools))
        recipe = replace(recipe, generator=toolchain.generator(year))

    with plan.group(leg.id):
        built = ort.build(plan, recipe, settings)
        image = built.environment.image
        here = Needs() if image else Needs(system=recipe.system, machine=recipe.machine)

        signing = _sign(plan, leg, cfg, built, here) if cfg.sign else None
        signed = None if plan.inputs.replay else signing  # A replay goes on without it.
        # The binaries were just compiled and signed in the tree, which no key covers.
        packing = StepOptions(
            cwd=built.binaries, env=env, after=[signed or built.step], needs=here, remember=False
        )
        if signed:  # So --only cannot pack a wheel that was never signed.
            packing["reads"] = [signed.out]
        wheel = _pack(leg, built, nightly, packing).out.one("*.whl")
        wheel = _repair(plan, leg, cfg, built, settings.python, wheel, env, here)

        version += f".dev{matrix.dev_number(nightly)}" if nightly else ""
        wanted = plan.settings(Release)
        rules = WheelRules(wanted.max_wheel_mib, wanted.goes_to_pypi, target.libraries)
        gates = [plan.call("check", check_leg, wheel, leg, version, rules, dict(wanted.waivers))]
        with plan.group("smoke"):
            clean = plan.environment("install", settings.python, [wheel], image=image, needs=here)
            gates += smoke.steps(clean, needs=here)
        about = {"leg": leg.id, SMOKE_TEST: gates[-1].name, "signed": bool(signed)}
        about |= _choices(cfg, settings, recipe)
        if cfg.tests:
            gates.append(python_tests(built, wheel, settings.python, needs=here))
    plan.artifact(leg.artifact, wheel, about=about, after=gates)


def _settings(plan: Plan, leg: Leg, cfg: Package, sdks: dict[str, str], cuda: str) -> ort.Build:
    """The user's `[build]` table, less the choices for their desk, which the matrix makes here."""
    target, user = leg.target, plan.settings(ort.Build(timeout_minutes=360, nvcc_threads=1))
    image, python = user.image, leg.python
    if target.os == "linux" and plan.runner == "docker":
        if user.deps != "system":
            image = toolchain.image(leg, cfg, cuda)
            python = f"/opt/python/{leg.abi.rstrip('t')}-{leg.abi}/bin/python"
        elif python != SYSTEM_IMAGE_PYTHON and not (image.name or image.dockerfile):
            plan.lack(
                f"With build.deps=system there is only Python {SYSTEM_IMAGE_PYTHON}.",
                f"Set package.python={SYSTEM_IMAGE_PYTHON}.",
            )
    gpus = toolchain.cuda_architectures(plan, target, cuda) if target.provider == "cuda" else ""
    return replace(
        user,
        config=target.build_type(cfg.cmake_build_type),
        python=python,
        image=image,
        checkout_dockerfile=False,
        deps="fetch" if user.deps == "vcpkg" and not target.vcpkg else user.deps,
        args=(*user.args, *cfg.build_py_words()),
        java=False,
        cuda=cuda,
        cuda_home=sdks.get("cuda_home", ""),
        cudnn_home="",
        architectures=(gpus,) if gpus else user.architectures,
    )


def _recipe(leg: Leg, cfg: Package, sdks: dict[str, str], env: dict[str, str]) -> ort.Recipe:
    target = leg.target
    debug = target.build_type(cfg.cmake_build_type) == "Debug"
    dropped = {*cfg.without_flags, *([LTO] if debug else [])}
    defines = dict(target.defines)
    if target.os == "macos":
        defines.setdefault("CMAKE_OSX_ARCHITECTURES", ";".join(toolchain.mac_processors(target)))
    return ort.Recipe(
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


def _sign(plan: Plan, leg: Leg, cfg: Package, built: ort.Built, here: Needs) -> Step:
    return plan.run(
        "sign",
        *cfg.sign,
        built.binaries / "onnxruntime/capi",
        cwd=plan.folder(plan.inputs.root),
        env={"RELEASE_LEG": leg.id},
        after=[built.step],
        needs=here,
        remember=False,
        publishes=True,
    )


def _pack(leg: Leg, built: ort.Built, nightly: str, options: StepOptions) -> Step:
    target = leg.target
    flags = [f"--wheel_name_suffix={target.name_suffix}"] if target.name_suffix else []
    flags += [f"--cuda_version={built.cuda}"] if built.cuda else []
    env = {"PYTHONDONTWRITEBYTECODE": "1", **options["env"]}
    if nightly:
        flags.append("--nightly_build")
        env["BUILD_BUILDNUMBER"] = nightly
    if target.os == "linux":
        # Only a tag from its own short list makes setup.py lay out a manylinux wheel.
        env["AUDITWHEEL_PLAT"] = f"manylinux_2_28_{machine_name(target.arch)}"
        flags.append("--disable_auditwheel_repair")
    setup: list[Arg] = [built.source / "setup.py", "bdist_wheel", "--dist-dir", OUT, *flags]
    options["env"] = env
    return built.environment.run("pack", *setup, **options)


def _repair(
    plan: Plan,
    leg: Leg,
    cfg: Package,
    built: ort.Built,
    python: str,
    wheel: Ref,
    env: dict[str, str],
    here: Needs,
) -> Ref:
    """Bundle the libraries that users' systems may lack."""
    argv: list[Arg]
    if leg.target.os == "linux":
        name, packages = "auditwheel", list(AUDITWHEEL)
        tag = f"manylinux_{leg.target.manylinux or cfg.manylinux}_{machine_name(leg.target.arch)}"
        argv = ["auditwheel", "repair", "--plat", tag]
        argv += [f"--exclude={each}" for each in CUDA_SONAMES if built.cuda]
    elif leg.target.os == "macos":
        name, packages = "delocate", list(DELOCATE)
        processors = ",".join(reversed(toolchain.mac_processors(leg.target)))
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
    """What `release_check` would find in this wheel, while its builder is still at hand."""
    name = Name.of(wheel.name)
    if name is None or name.leg([leg]) is None or name.version != Version(version):
        wanted = f"{leg.target.project} {version} for Python {leg.python} on {leg.target.arch}"
        return Verdict(False, f"{wheel.name} is not {wanted}")
    faults = inspect_wheel(wheel, name, rules, lambda: ctx.sleep(0)).faults
    standing, _ = findings.waive(
        (findings.WheelFinding(wheel.name, f, leg.id) for f in faults), waivers
    )
    if standing:
        return Verdict(False, f"{wheel.name} is not sound", table=findings.table(standing))
    return Verdict(True, f"{wheel.name} is sound{', but for what is waived' if faults else ''}")


def _choices(cfg: Package, settings: ort.Build, recipe: ort.Recipe) -> dict[str, Any]:
    """How the wheel was built, for its manifest."""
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
