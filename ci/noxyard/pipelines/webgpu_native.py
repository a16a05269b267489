"""The `webgpu_native` session."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from noxyard.core.files import shipped_dockerfile
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import EXIT_CODE, LOG, OUT, TMP, UV, Arg, Ref, script
from noxyard.core.settings import TEST_FILTER, VERSION, Image, Recorded, Settings
from noxyard.core.steps import Needs, call
from noxyard.executorch import checkout as executorch
from noxyard.executorch.gates import (
    DAWN_HINTS,
    DAWN_PACKAGES,
    DAWN_PYTHONS,
    DEBIAN_PACKAGES,
    DEBIAN_SWIFTSHADER,
    DRIVER_VARIABLES,
    NO_CASE,
    UPSTREAM_SKIPS,
    dawn_python,
    driver_library,
    judge_dawn,
    judge_native_tests,
    vulkan_driver,
)

_MODEL_VARIABLE = "WEBGPU_TEST_UPDATE_CACHE_MODEL"


class WebGpu(Settings, table="webgpu"):
    """The `webgpu_native` session."""

    allow_skips: tuple[str, ...] = ()
    """Full: more skips to accept, as names or as patterns such as `*f16*` over names or reasons."""
    upstream_skips: tuple[str, ...] = UPSTREAM_SKIPS
    """Full: the skips of ExecuTorch's own green run, which are accepted too. `[]` accepts none."""
    timeout_minutes: float = 150
    """Full: how long each of ExecuTorch's scripts may take."""
    python: str = ""
    """On the host: the Python to use, as a version or a path. Unset: any that fits."""
    torch: str = ""
    """Full: the requirement for torch, unless the image has it. Unset: from torch_pin.py."""
    vulkan_driver: Path | None = None
    """Lite, on the host: a Vulkan driver's manifest. Unset: Chromium's SwiftShader, if there."""
    image: Image = Image()
    """To build on ExecuTorch's own CI image, give that as `base`."""

    _recorded = Recorded(texts={"allow_skips": TEST_FILTER, "python": VERSION})


LITE = WebGpu(
    image=Image(dockerfile=shipped_dockerfile("models"), build_args={"PACKAGES": DEBIAN_PACKAGES})
)
FULL = WebGpu(image=Image(dockerfile=shipped_dockerfile("executorch")))


@pipeline(
    lite=LITE,
    full=FULL,
    full_with=executorch.EXECUTORCH,
    lite_leaves_out="ExecuTorch and its native tests",
)
def webgpu_native(plan: Plan, cfg: WebGpu) -> None:
    """Run ExecuTorch's native WebGPU tests on Dawn; in lite, show that Dawn runs here."""
    (_executorch_tests if plan.profile == "full" else _small_models)(plan, cfg)


def _executorch_tests(plan: Plan, cfg: WebGpu) -> None:
    source = plan.checkout(executorch.EXECUTORCH).writable(*executorch.BUILD_FOLDERS)
    executorch.check(plan, source)
    image = plan.image("image", cfg.image)
    place = cfg.image if image else None
    needs = (
        Needs(online=True)
        if image
        else Needs(system="linux", tools=("bash", "curl", "flock", "git", "make"))
    )
    dawn_folder = executorch.users_dawn(plan)
    # CMake insists on the folder's name, and one step's exports must hold in the next.
    mounts = _given({"/src/executorch": source, "/dawn": dawn_folder})
    run, run_sourced = (
        partial(add, image=image, needs=needs, timeout_s=cfg.timeout_minutes * 60)
        for add in (plan.run, plan.source)
    )

    # ExecuTorch installs itself with pip, so this environment cannot be a cached, read-only one.
    venv = plan.state("executorch", source.path, plan.runner) / "python"
    activated: tuple[Arg, ...] = ("bash", script("webgpu/activated.sh"), plan.runner, venv)
    python = run(
        "python",
        *("bash", script("webgpu/make_python.sh"), plan.runner, venv, UV),
        cfg.python or plan.fixed_python or executorch.pythons(source),
        cfg.torch or executorch.torch_requirement(source),
        hints=executorch.HINTS,
    )
    setup = run(
        "setup",
        *(*activated, "bash", script("webgpu/kept_apart.sh"), TMP),
        *("bash", executorch.SETUP, "--build-tool", "cmake"),
        cwd=source,
        mounts={"/src/executorch": source},
        hints=executorch.HINTS,
        after=[python],
        announce="ExecuTorch will be compiled and installed, which takes long.",
    )

    caches = {
        "SwiftShader": executorch.pinned_cache(
            plan, source, "swiftshader", executorch.SWIFTSHADER_PINS, built_in=place
        ),
    }
    if not dawn_folder:
        caches["Dawn"] = executorch.pinned_cache(plan, source, "dawn", executorch.DAWN_PINS)
    deps = run_sourced(
        "deps",
        *(script("webgpu/cached_deps.sh"), plan.runner, venv, executorch.DEPS, *caches.values()),
        cwd=source,
        mounts=mounts,
        env={**executorch.overrides(plan), **_given({"DAWN_PREBUILT_DIR": dawn_folder})},
        pass_env=() if image else ("LD_LIBRARY_PATH",),
        recheck=call(executorch.caches_gone, caches),
        after=[setup],
    )

    allowed = (*cfg.allow_skips, *cfg.upstream_skips)
    if chosen := plan.facts.variable("GTEST_FILTER"):
        plan.note(f"Only the cases that fit GTEST_FILTER={chosen} are run.")
        allowed += (NO_CASE,)
    model = executorch.users_path(plan, _MODEL_VARIABLE)
    run(
        "test",
        # bash expands BASH_ENV, so a path with a `$` in it cannot stand there itself.
        *(*activated, "env", "BASH_ENV=$NOXYARD_MARKS", "bash", executorch.TESTS),
        cwd=source,
        mounts=mounts,
        env=_given({"NOXYARD_MARKS": script("webgpu/mark_tests.sh"), _MODEL_VARIABLE: model}),
        pass_env=executorch.TEST_SWITCHES,
        exports=[deps],
        reads=[caches],
        check=call(judge_native_tests, LOG, allowed, EXIT_CODE),
        hints=executorch.HINTS,
    )


def _given(values: dict[str, Ref | Path | None]) -> dict[str, Ref | Path]:
    return {name: value for name, value in values.items() if value}


def _small_models(plan: Plan, cfg: WebGpu) -> None:
    image = plan.image("image", cfg.image)
    version = DAWN_PYTHONS[0] if image else cfg.python or dawn_python(plan)
    python = plan.environment("webgpu-python", version, DAWN_PACKAGES, image=image)
    own = None if image else vulkan_driver(plan, cfg.vulkan_driver)
    manifest = DEBIAN_SWIFTSHADER if image else own
    library = own and driver_library(own)
    python.run(
        "models",
        *(script("webgpu/small_models.py"), "--output", OUT / "models.json"),
        env=dict.fromkeys(DRIVER_VARIABLES, manifest) if manifest else {},
        reads=[library],
        remember=bool(image or library),  # Only then does the key cover the driver.
        check=call(judge_dawn, OUT / "models.json"),
        hints=DAWN_HINTS,
    )
    plan.note(
        f"ExecuTorch is not tested: this only checks that WebGPU runs here, through Dawn in "
        f"{DAWN_PACKAGES[0]} on {manifest or 'the driver that the system chose'}."
    )
