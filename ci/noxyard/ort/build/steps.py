"""Adds the steps that build ONNX Runtime to any plan."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from noxyard.errors import NoxyardError
from noxyard.ort import checkout
from noxyard.ort.build import ccache, choices, outside, shortcuts
from noxyard.ort.build import hints as build_hints
from noxyard.ort.build import tree as build_tree
from noxyard.ort.build.image import add_image
from noxyard.ort.build.job import BuildJob, Recipe
from noxyard.ort.build.settings import Build
from noxyard.plan import (
    OUT,
    Arg,
    Checkout,
    Environment,
    Plan,
    Ref,
    Step,
    StepOptions,
    Unkeyed,
    call,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["CPU", "CUDA", "Build", "Built", "Recipe", "build", "wheel"]

CPU = Recipe(
    flags=("--build_shared_lib", "--enable_onnx_tests", "--enable_pybind"),
    env={"ALLOW_RELEASED_ONNX_OPSET_ONLY": "0"},
    pass_env=("NIGHTLY_BUILD", "BUILD_BUILDNUMBER"),
)
CUDA = replace(CPU, cuda=True, java=True, flags=(*CPU.flags, "--enable_cuda_profiling"))

_DATA_MOUNTS = {"/data/onnx": Path("/data/onnx"), "/build/models": Path("/data/models")}
_WINDOWS_REQUIREMENTS = "tools/ci_build/requirements/pybind/requirements.txt"


@dataclass(frozen=True)
class BuildEnvironment:
    """Where a build runs: its image, Python and mounts."""

    plan: Plan
    image: Step | None
    python: Environment | str
    """An environment, or the command of the system's own Python."""
    mounts: dict[str, Ref | Path]

    def run(self, name: str, *args: Arg, **options: Unpack[StepOptions]) -> Step:
        """Run `python ARGS` as build.py is run."""
        options["mounts"] = {**self.mounts, **options.get("mounts", {})} if self.image else {}
        if isinstance(self.python, Environment):
            return self.python.run(name, *args, **options)
        return self.plan.run(name, self.python, *args, image=self.image, **options)

    @property
    def toolchain(self) -> list[Ref | Path]:
        """Files that change when the image or the build tools do."""
        steps = self.python.steps if isinstance(self.python, Environment) else ()
        packages: list[Ref | Path] = [step.out / "packages.txt" for step in steps]
        return [self.image.out / "image.json", *packages] if self.image else packages


@dataclass(frozen=True)
class Built:
    step: Step
    """The call of build.py. Its output folder holds the one fresh wheel."""
    source: Checkout
    folder: Ref
    """The build type's folder in the tree. A step that uses it must come `after` the build."""
    environment: BuildEnvironment
    python: str
    """The wheel's Python version, such as `3.10`."""
    cuda: str
    """The CUDA version; empty for a CPU build."""
    image: Step | None
    """The image that the wheel must run in, when it links to that image's libraries."""
    binaries: Ref
    """Where the programs and libraries are: `folder`, or with Visual Studio one further down."""
    has_tests: bool
    """Whether the tree is configured with the checkout's C++ tests."""

    @property
    def wheel(self) -> Ref:
        return self.step.out.one("*.whl")


def wheel(plan: Plan, *, cuda: bool, python: str = "") -> Built:
    """The build of `build_wheel_cuda` or `build_wheel_cpu`, for a session that tests the wheel.

    `python` replaces the release's default, but not the user's setting or the system's Python.
    """
    cfg = plan.settings(Build)
    if cfg.deps != "system":
        cfg = replace(cfg, python=cfg.python or python)
    way_around = " To test a ready wheel instead, pass --wheel."
    if plan.runner == "host":  # The build sessions prefer a container, which has another tree.
        way_around += " To use what was built in a container, pass --runner docker."
    return build(plan, CUDA if cuda else CPU, cfg, way_around=way_around)


def build(plan: Plan, recipe: Recipe, cfg: Build, *, way_around: str = "") -> Built:
    """Add the steps `build:*`. For several builds in one plan, call it inside `plan.group`."""
    job = BuildJob(plan, recipe, cfg, plan.checkout(checkout.ONNXRUNTIME))
    tree, folder, arguments = job.tree, job.tree / cfg.config, job.arguments()
    checkout.check_flags(plan, job.source, arguments)
    job.compare_with_gpu()
    multi_config = job.system == "windows" and recipe.generator != "Ninja"
    binaries = folder / cfg.config if multi_config else folder

    with plan.group("build"):
        environment = _environment_of(job)
        chosen = (job.compilers, *shortcuts.host_linkers(job), *choices.toolchain_files(job))
        scope = Unkeyed(job.scope)
        kept = (tree, cfg.config, scope)
        prepare = plan.call(
            "prepare",
            build_tree.prepare,
            *(*kept, job.source, job.source.listing(), (*environment.toolchain, *chosen)),
            *(recipe.clean, job.links_source),
            recheck=call(build_tree.needs_preparing, *kept),
            remember=not recipe.clean,
        )
        options = StepOptions(
            after=[prepare],
            reads=[*chosen, *choices.named_files(job)],
            check=call(build_tree.finish, *kept, binaries if recipe.wheel else None, OUT),
            recheck=call(outside.first_change, OUT / outside.RECORD, folder, scope),
            share=True,  # That covers the user's mounts, and Gradle's files are no input.
            remember=not recipe.clean,
            publishes=False,  # Its secrets are for ccache and Gradle's proxy.
            cwd=tree,
            env=job.variables(),
            pass_env=(*recipe.pass_env, *job.compiler_variables),
            needs=job.needs(),
            timeout_s=cfg.timeout_minutes * 60,
            progress=build_hints.NINJA_PROGRESS,
            first_error=build_hints.FIRST_ERROR,
            hints=build_hints.HINTS,
        )
        if recipe.clean or not (tree.root.path and (tree.root.path / cfg.config).exists()):
            options["announce"] = (
                f"ONNX Runtime {job.version} is built in an empty tree, "
                f"which can take hours unless ccache has its objects.{way_around}"
            )
        step = environment.run("compile", job.source / checkout.BUILD_PY, *arguments, **options)
        if job.cached:
            plan.call("ccache", ccache.report, step.out)

    cuda = job.toolchain.cuda if recipe.cuda else ""
    runs_in = environment.image if job.system_deps else None
    python = _version_of(job.toolchain.python)
    return Built(
        step, job.source, folder, environment, python, cuda, runs_in, binaries, job.builds_tests
    )


def _environment_of(job: BuildJob) -> BuildEnvironment:
    plan, python = job.plan, job.toolchain.python
    image = add_image(job) if job.in_docker else None
    mounts = _mounts(job) if image else {}
    if job.system_deps:
        command = python if re.search(r"[/\\]", python) else f"python{python}"
        return BuildEnvironment(plan, image, command, mounts)
    tools, requirements = job.cfg.tools, []
    if job.system == "windows" and job.source.exists(_WINDOWS_REQUIREMENTS):
        # There build.py runs pip on this file, which must find nothing left to install.
        tools, requirements = (*tools, "pip"), [job.source / _WINDOWS_REQUIREMENTS]
    environment = plan.environment("tools", python, tools, requirements=requirements, image=image)
    return BuildEnvironment(plan, image, environment, mounts)


def _mounts(job: BuildJob) -> dict[str, Ref | Path]:
    """The paths of ONNX Runtime's CI. They stand in every compile command, so ccache needs them."""
    plan = job.plan
    mounts: dict[str, Ref | Path] = {choices.SOURCE_MOUNT: job.source, "/build": job.tree}
    if job.java:  # Gradle builds in its source folder.
        mounts[f"{choices.SOURCE_MOUNT}/java"] = job.source.writable() / "java"
    if job.cached:
        mounts["/ccache"] = plan.cache("ccache")
    if job.system_deps:
        mounts["/empty"] = plan.cache("empty")
    for target, path in job.cfg.mounts.items():
        if not path.exists():
            plan.lack(f"build.mounts names {path}, which does not exist.", "Correct the path.")
        mounts[target] = plan.folder(path)
    found = {target: plan.folder(path) for target, path in _DATA_MOUNTS.items() if path.is_dir()}
    return {**found, **mounts}


def _version_of(python: str) -> str:
    """`3.11` from a version, or from a path such as `/opt/python/cp311-cp311/bin/python`."""
    for text in (python, str(Path(python).resolve()) if Path(python).is_absolute() else ""):
        if found := re.findall(r"(?:^|python|cp|[/\\])3\.?(\d\d?t?)\b", text, re.IGNORECASE):
            return f"3.{found[-1]}"
    raise NoxyardError(
        f"The path {python} does not say which Python version it is.",
        "In build.python, name the interpreter as python3.12 or the like.",
    )
