"""The `webgpu_native` session."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from noxyard.core.files import sha256_file, shipped_dockerfile
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import EXIT_CODE, LOG, OUT, TMP, UV, Arg, Ref, script
from noxyard.core.settings import TEST_FILTER, VERSION, Image, Recorded, Settings
from noxyard.core.steps import Needs, call
from noxyard.executorch import webgpu

_MODEL_VARIABLE = "WEBGPU_TEST_UPDATE_CACHE_MODEL"


class WebGpu(Settings, table="webgpu"):
    """The `webgpu_native` session."""

    allow_skips: tuple[str, ...] = ()
    """More skips for `full` to accept: names, or patterns such as `*f16*` for names or reasons."""
    upstream_skips: tuple[str, ...] = webgpu.UPSTREAM_SKIPS
    """The skips in ExecuTorch's own CI, which `full` accepts too. Set `[]` to accept none."""
    timeout_minutes: float = 150
    """In the full profile, how long each of ExecuTorch's scripts may take."""
    python: str = ""
    """The Python to use on the host, as a version or a path. By default, any that fits."""
    torch: str = ""
    """The torch that `full` installs if the image has none. The default is from torch_pin.py."""
    vulkan_driver: Path | None = None
    """The manifest of the Vulkan driver to use on the host. The default is SwiftShader's."""
    image: Image = Image()
    """The image to run in. To build on ExecuTorch's own CI image, give that as `base`."""

    _recorded = Recorded(texts={"allow_skips": TEST_FILTER, "python": VERSION})


LITE = WebGpu(
    image=Image(
        dockerfile=shipped_dockerfile("models"), build_args={"PACKAGES": webgpu.DEBIAN_PACKAGES}
    )
)
FULL = WebGpu(image=Image(dockerfile=shipped_dockerfile("executorch")))


@pipeline(
    lite=LITE,
    full=FULL,
    full_with=webgpu.EXECUTORCH,
    lite_leaves_out="ExecuTorch and its native tests",
)
def webgpu_native(plan: Plan, cfg: WebGpu) -> None:
    """Run ExecuTorch's native WebGPU tests on Dawn; in lite, show that Dawn runs here."""
    (_executorch_tests if plan.profile == "full" else _small_models)(plan, cfg)


def _without_paths(image: Image) -> tuple[Image, str]:
    """Describe an image without paths, which differ between machines."""
    file = image.dockerfile
    content = sha256_file(file) if file and os.path.isfile(file) else ""  # noqa: PTH113 (never raises)
    return replace(image, dockerfile=None, context=None), content


def _executorch_tests(plan: Plan, cfg: WebGpu) -> None:
    source = plan.checkout(webgpu.EXECUTORCH).writable(*webgpu.BUILD_FOLDERS)
    webgpu.check_checkout(plan, source)
    image = plan.image("image", cfg.image)
    place = _without_paths(cfg.image) if image else None
    needs = (
        Needs(online=True)
        if image
        else Needs(system="linux", tools=("bash", "curl", "flock", "git", "make"))
    )
    dawn_folder = webgpu.users_dawn(plan)
    driver = None
    if not image:
        own_dawn = bool(dawn_folder) or "DAWN_REV" in webgpu.overridden_pins(plan)
        webgpu.check_host(plan, source, own_dawn=own_dawn)
        driver = cfg.vulkan_driver and webgpu.vulkan_driver(plan, cfg.vulkan_driver)
    if driver:
        plan.note(f"The Vulkan driver is {driver}.")
    elif cfg.vulkan_driver:
        plan.note("webgpu.vulkan_driver is not used: it needs --runner host.")
    # CMake insists on the folder's name, and one step's exports must hold in the next.
    mounts = _given({"/src/executorch": source, "/dawn": dawn_folder})
    run, run_sourced = (
        partial(add, image=image, needs=needs, timeout_s=cfg.timeout_minutes * 60)
        for add in (plan.run, plan.source)
    )

    compilers = () if image else ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
    # ExecuTorch installs itself with pip, so this environment cannot be a cached, read-only one.
    venv = plan.state("executorch") / "python"
    activated: tuple[Arg, ...] = ("bash", script("webgpu/activated.sh"), plan.runner, venv)
    python = run(
        "python",
        *("bash", script("webgpu/make_python.sh"), plan.runner, venv, UV),
        cfg.python or plan.fixed_python or webgpu.pythons(source),
        cfg.torch or webgpu.torch_requirement(source),
        hints=webgpu.HINTS,
    )
    setup = run(
        "setup",
        *(*activated, "bash", script("webgpu/kept_apart.sh"), TMP),
        *("bash", webgpu.SETUP, "--build-tool", "cmake"),
        cwd=source,
        mounts={"/src/executorch": source},
        hints=webgpu.HINTS,
        pass_env=(*compilers, *(() if image else ("PIP_CONSTRAINT", "CMAKE_ARGS"))),
        after=[python],
        announce="ExecuTorch will be compiled and installed, which takes long.",
    )

    caches = {}
    if not driver:
        caches["SwiftShader"] = webgpu.pinned_cache(
            plan, source, "swiftshader", webgpu.SWIFTSHADER_PINS, built_in=place
        )
    if not dawn_folder:
        caches["Dawn"] = webgpu.pinned_cache(plan, source, "dawn", webgpu.DAWN_PINS)
    deps = run_sourced(
        "deps",
        *(script("webgpu/cached_deps.sh"), plan.runner, venv, webgpu.DEPS),
        *([TMP] if driver else []),
        *caches.values(),
        cwd=source,
        mounts=mounts,
        env={
            **webgpu.overridden_pins(plan),
            **_given({"DAWN_PREBUILT_DIR": dawn_folder, "NOXYARD_VULKAN_DRIVER": driver}),
        },
        pass_env=compilers,
        recheck=call(webgpu.caches_gone, caches),
        after=[setup],
    )

    allowed = (*cfg.allow_skips, *webgpu.upstream_skips(source, cfg.upstream_skips))
    if chosen := plan.facts.variable("GTEST_FILTER"):
        plan.note(f"Only the cases that fit GTEST_FILTER={chosen} are run.")
        allowed += (webgpu.NO_CASE,)
    model = webgpu.users_path(plan, _MODEL_VARIABLE)
    run(
        "test",
        # bash expands BASH_ENV, so a path with a `$` in it cannot stand there itself.
        *(*activated, "env", "BASH_ENV=$NOXYARD_MARKS", "bash", webgpu.TESTS),
        cwd=source,
        mounts=mounts,
        env=_given({"NOXYARD_MARKS": script("webgpu/mark_tests.sh"), _MODEL_VARIABLE: model}),
        pass_env=(*webgpu.TEST_SWITCHES, *compilers),
        exports=[deps],
        reads=[caches],
        remember=not driver,  # No key covers the user's driver, or the GPU behind it.
        check=call(webgpu.judge_native_tests, LOG, allowed, EXIT_CODE),
        hints=webgpu.HINTS,
    )


def _given(values: dict[str, Ref | Path | None]) -> dict[str, Ref | Path]:
    return {name: value for name, value in values.items() if value}


def _small_models(plan: Plan, cfg: WebGpu) -> None:
    image = plan.image("image", cfg.image)
    version = webgpu.DAWN_PYTHONS[0] if image else cfg.python or webgpu.dawn_python(plan)
    python = plan.environment("webgpu-python", version, webgpu.DAWN_PACKAGES, image=image)
    own = None if image else webgpu.vulkan_driver(plan, cfg.vulkan_driver)
    manifest = webgpu.DEBIAN_SWIFTSHADER if image else own
    library = own and webgpu.driver_library(own)
    python.run(
        "models",
        *(script("webgpu/small_models.py"), "--output", OUT / "models.json"),
        env=dict.fromkeys(webgpu.DRIVER_VARIABLES, manifest) if manifest else {},
        reads=[library],
        remember=bool(image or library),  # Only then does the key cover the driver.
        check=call(webgpu.judge_dawn, OUT / "models.json"),
        hints=webgpu.DAWN_HINTS,
    )
    plan.note(
        f"ExecuTorch is not tested: this only checks that WebGPU runs here, through Dawn in "
        f"{webgpu.DAWN_PACKAGES[0]} on {manifest or 'the driver that the system chose'}."
    )
