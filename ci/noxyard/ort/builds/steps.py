"""Works out how to call build.py, and adds a build's steps to a plan."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from noxyard.catalog import nox_call
from noxyard.core import frozen
from noxyard.core.config import ValueSource, merge
from noxyard.core.files import shipped_dockerfile, shipped_folder
from noxyard.core.plan import Environment, Plan
from noxyard.core.references import OUT, Arg, Checkout, Ref, Secret, Unkeyed, join, script
from noxyard.core.steps import Hint, Needs, Step, StepOptions, call
from noxyard.errors import NoxyardError
from noxyard.ml import gpu_code
from noxyard.ort import releases
from noxyard.ort.builds import tree as build_tree
from noxyard.ort.builds.settings import Build, Builds, Recipe, configured, require_wheel
from noxyard.ort.builds.toolchain import (
    HOST_VARIABLES,
    SOURCE_MOUNT,
    available_resources,
    ccache_remote_storage,
    ccache_report,
    ccache_variables,
    fast_linker_defines,
    gradle_variables,
    host_cuda_toolkit,
    host_identity,
    host_linkers,
    jobs_for,
    mirror_for,
    named_files,
    nvcc_threads_for,
    toolchain_files,
    uncompressed_wheel_variables,
)
from noxyard.ort.releases import BUILD_PY, ONNXRUNTIME, TOOLKITS, check_flags

if TYPE_CHECKING:
    from typing_extensions import Unpack


SYSTEM_IMAGE_PYTHON = "3.13"
UNIT_TESTS = "onnxruntime_BUILD_UNIT_TESTS"
_CMAKE_FALSE = ("", "0", "OFF", "NO", "FALSE", "N")
_MIRROR_FLAG = "--cmake_deps_mirror_dir"
_DEPS_FLAGS = {
    "vcpkg": ["--use_vcpkg"],
    "fetch": [],
    "system": [
        *("--use_full_protobuf", "--path_to_protoc_exe", "/usr/bin/protoc"),
        "--compile_no_warning_as_error",  # A distribution's compiler is newer than the source.
    ],
}


def default_python(plan: Plan, release: releases.Minor) -> str:
    """Return the Python to build for by default. On the host, that is nox's own if it fits."""
    row = releases.row_for(release)
    if plan.runner == "docker":
        return row.toolchain.python
    here = plan.facts.python
    return plan.fixed_python or (here if here in row.wheel_pythons else row.toolchain.python)


class BuildJob:
    """Works out one call of build.py from a recipe, the settings, the checkout and the machine."""

    def __init__(self, plan: Plan, recipe: Recipe, cfg: Build, source: Checkout) -> None:
        self.plan, self.recipe, self.cfg, self.source = plan, recipe, cfg, source
        self.version = releases.version(plan, source)
        if unknown := releases.outside_table(releases.release(self.version)):
            plan.note(unknown)
        self.in_docker = plan.runner == "docker" and recipe.system in (None, "linux")
        self.system = recipe.system or ("linux" if self.in_docker else plan.facts.system)
        self.host_cuda = None
        if recipe.cuda and not self.in_docker and self.system == plan.facts.system:
            self.host_cuda = host_cuda_toolkit(plan, cfg, releases.release(self.version))
        self.system_deps = cfg.deps == "system"
        fetches = cfg.deps == "fetch" and cfg.deps_mirror
        self.mirror = mirror_for(plan, source, fetches) if fetches else None
        self.java = (recipe.java and not self.system_deps) if cfg.java is None else cfg.java
        self.compiler_variables = () if self.in_docker else HOST_VARIABLES
        self.cached = self._has_ccache()
        shares = self.cached and recipe.remote_cache
        self.remote = ccache_remote_storage(plan, cfg) if shares else None
        # ccache keys on paths. A container always has the same ones, and on the host a link to the
        # checkout gives all worktrees the same.
        self.links_source = self.cached and not self.in_docker and self.system != "windows"

    @cached_property
    def toolchain(self) -> releases.Toolchain:
        cfg, release = self.cfg, releases.release(self.version)
        default = releases.row_for(release).toolchain
        python = cfg.python or default_python(self.plan, release)
        if self.system_deps:  # Only the distribution's own Python has the distribution's NumPy.
            on_host = str(Path("/usr/bin/python3").resolve())
            python = cfg.python or (SYSTEM_IMAGE_PYTHON if self.in_docker else on_host)
        elif not self.in_docker:  # Like every environment, the build's is based on `--python`.
            python = self.plan.fixed_python or python
        cuda = self.host_cuda.version if self.host_cuda else default.cuda
        if self.in_docker and cfg.checkout_dockerfile and not cfg.image.base:
            cuda = _checkout_cuda(self.source, cfg.cuda or cuda).version or cuda
        return replace(
            default,
            cuda=cfg.cuda or cuda,
            gcc=cfg.gcc or default.gcc,
            python=python,
        )

    @property
    def cuda_home(self) -> str:
        found = self.host_cuda.home.as_posix() if self.host_cuda else ""
        return self.cfg.cuda_home or found or f"/usr/local/cuda-{self.toolchain.cuda}"

    def compare_with_gpu(self) -> None:
        """Have preflight report it if this machine's GPU could not run the build's CUDA code."""
        named = self._defines().get("CMAKE_CUDA_ARCHITECTURES")
        if self.recipe.cuda and isinstance(named, str):
            adds_ptx = not self.source.exists("cmake/external/cuda_configuration.cmake")
            gpu_code.check_build(
                self.plan, named.split(";"), self.toolchain.cuda, adds_ptx=adds_ptx
            )

    @property
    def builds_tests(self) -> bool:
        value = self._defines().get(UNIT_TESTS, "ON")
        return not isinstance(value, str) or value.upper() not in _CMAKE_FALSE

    @cached_property
    def compilers(self) -> str:
        """A digest of the host's compilers, or "" in a container, where the image covers them."""
        return "" if self.in_docker else host_identity(self)

    @cached_property
    def tree(self) -> Ref:
        """The build tree. Each configuration has its own, since CMake caches earlier options."""
        cfg = self.cfg
        flags = [each for each in self._flags() if not isinstance(each, Unkeyed)]
        variables = [self.plan.facts.variable(name) for name in self.compiler_variables]
        variables += sorted(f"{name}={value}" for name, value in cfg.env.items())
        what = (self.toolchain, flags, self._defines(), tuple(cfg.arguments), variables)
        image = (cfg.image, cfg.checkout_dockerfile) if self.in_docker else None
        whose = Unkeyed(self._without_our_folders(image))
        return self.plan.state("build", self._without_our_folders(what), whose)

    @property
    def mounted(self) -> dict[str, str] | None:
        """The user's folders by their paths in the container, or None for a build on the host."""
        folders = {SOURCE_MOUNT: self.source.path, **self.cfg.mounts}
        return {target: str(path) for target, path in folders.items()} if self.in_docker else None

    def binaries_in(self, folder: Ref) -> Ref:
        """Return where the binaries are. Visual Studio adds a level for the build type."""
        is_nested = self.system == "windows" and self.recipe.generator != "Ninja"
        return folder / self.cfg.config if is_nested else folder

    def arguments(self) -> list[Arg]:
        defines = self._defines()
        if self.links_source:
            launcher = join("sh;", script("build/ccache_launcher.sh"))
            languages = ("C", "CXX", "CUDA") if self.recipe.cuda else ("C", "CXX")
            defines = {f"CMAKE_{each}_COMPILER_LAUNCHER": launcher for each in languages} | defines
        mirror: list[Arg] = []
        if self.mirror and _MIRROR_FLAG in releases.known_flags(self.source):
            mirror = [_MIRROR_FLAG, self.mirror]
        elif self.mirror:
            defines["onnxruntime_CMAKE_DEPS_MIRROR_DIR"] = self.mirror
        pairs = [
            f"{name}={value}" if isinstance(value, str) else join(f"{name}=", value)
            for name, value in defines.items()
        ]
        defined = ["--cmake_extra_defines", *pairs] if pairs else []
        ours = ["--build_dir", self.tree, *self._flags(), *self._target_flags(), *mirror, *defined]
        return [*ours, *self.cfg.arguments]

    def variable(self, name: str) -> str:
        """Return a variable as the build sees it."""
        return self.cfg.env.get(name, "" if self.in_docker else self.plan.facts.variable(name))

    def variables(self) -> dict[str, Arg | Secret]:
        # Otherwise build.py leaves __pycache__ in the checkout, and its lines come out of order.
        env: dict[str, Arg | Secret] = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        if not self.recipe.clean:
            # Hide the repository from git. CMake would write the commit's id into a header that
            # nearly every source includes. git's two "not a git repository" lines in the log come
            # from this.
            env["GIT_CEILING_DIRECTORIES"] = self.source
            if self.cfg.deps == "vcpkg":
                env["VCPKG_DEFAULT_BINARY_CACHE"] = self.plan.cache("vcpkg")
        if self.java:
            env |= gradle_variables(self.plan)
        if self.cached:
            env |= ccache_variables(self.plan, self.cfg, self.remote)
        if self.cached and not self.in_docker:
            # Otherwise users with different locales share no objects.
            env["CCACHE_SLOPPINESS"] = "locale"
            # ccache hashes only a compiler's wrapper script, and not the compiler behind it.
            env["CCACHE_NAMESPACE"] = self.compilers
        if self.links_source:
            env["CCACHE_BASEDIR"] = self.tree
            env["BUILD_SOURCE_LINK"] = self.tree / build_tree.SOURCE_LINK
        return {**env, **uncompressed_wheel_variables(self), **self.recipe.env, **self.cfg.env}

    def tool_variables(self) -> list[str]:
        """Return the names of the user's variables that Gradle and vcpkg get on the host."""
        names = ["JAVA_HOME", "JAVA_TOOL_OPTIONS", "ANDROID_*"] if self.java else []
        names += ["VCPKG_ROOT", "VCPKG_OVERLAY_*"] if self.cfg.deps == "vcpkg" else []
        return [] if self.in_docker else names

    def needs(self) -> Needs:
        mirrored = self.mirror and self.plan.inputs.bundle
        downloads = self.java or not (self.system_deps or mirrored)
        if self.in_docker:
            return Needs(network=None if downloads or self.remote else "none", online=downloads)
        tools = ["java"] if self.java else []
        if self.system_deps:
            tools += ["cmake", "ninja"] if self.recipe.generator == "Ninja" else ["cmake"]
        recipe = self.recipe
        return Needs(
            tools=tuple(tools), online=downloads, system=recipe.system, machine=recipe.machine
        )

    def _flags(self) -> list[Arg]:
        """Return noxyard's flags for build.py, less those in `without_flags` and their values."""
        cfg, recipe = self.cfg, self.recipe
        cpus, memory = available_resources(self.plan, self.in_docker)
        jobs = cfg.jobs or jobs_for(cpus, memory, (cfg.nvcc_threads or 1) if recipe.cuda else 0)
        flags: list[Arg] = ["--cmake_generator", recipe.generator] if recipe.generator else []
        flags += ["--config", cfg.config, "--update", "--build", "--skip_submodule_sync"]
        flags += ["--parallel", Unkeyed(jobs), *_DEPS_FLAGS[cfg.deps], *recipe.flags]
        flags += [each for each in self.toolchain.flags if each not in flags]
        if recipe.cuda:
            cuda, home = self.toolchain.cuda, self.cuda_home
            threads = cfg.nvcc_threads or nvcc_threads_for(jobs, memory, len(self._architectures()))
            flags += ["--use_cuda", f"--cuda_version={cuda}", f"--cuda_home={home}"]
            flags += [f"--cudnn_home={cfg.cudnn_home or home}", "--nvcc_threads", Unkeyed(threads)]
        switches = {
            "--build_java": self.java,
            "--use_cache": self.cached,
            "--allow_running_as_root": self._may_be_root(),
        }
        # Upstream's default has changed, and with it the flag that its build.py has.
        telemetry = "--use_telemetry" if cfg.telemetry else "--no_telemetry"
        switches[telemetry] = telemetry in releases.known_flags(self.source)
        kept, is_wanted = [], True
        for each in (*flags, *(flag for flag, on in switches.items() if on)):
            if isinstance(each, str) and each.startswith("--"):
                is_wanted = each.partition("=")[0] not in cfg.without_flags
            kept += [each] if is_wanted else []
        return kept

    def _target_flags(self) -> list[str]:
        """Return the flags that name the targets. An older build.py takes one, or builds all."""
        targets = self.recipe.targets
        if self.recipe.wheel:
            return ["--build_wheel"]
        if len(targets) == 1:
            return ["--target", *targets]
        several = targets and "--targets" in releases.known_flags(self.source)
        return ["--targets", *targets] if several else []

    def _without_our_folders(self, value: object) -> str:
        """Return `value` as text without the paths of the project, the cache and noxyard."""
        inputs, text = self.plan.inputs, repr(value)
        folders = (inputs.root, inputs.cache_dir, shipped_folder("scripts"))
        for folder in sorted((each.as_posix() for each in folders), key=len, reverse=True):
            text = text.replace(f"{folder}/", "/").replace(f"'{folder}'", "'/'")
        return text

    def _defines(self) -> dict[str, Arg]:
        defines = _system_defines(self.plan.cache("empty")) if self.system_deps else {}
        if self.cfg.deps == "fetch":
            defines["CMAKE_PROJECT_onnxruntime_INCLUDE"] = script("build/fetched_deps.cmake")
        if self.recipe.cuda:
            defines["CMAKE_CUDA_ARCHITECTURES"] = ";".join(self._architectures())
        if self.recipe.generator == "Ninja" and not (self.in_docker or self.system_deps):
            # CMake would cache Ninja's full path, which changes when the environment is made again.
            defines["CMAKE_MAKE_PROGRAM"] = "ninja"
        return {**defines, **fast_linker_defines(self), **self.recipe.defines, **self.cfg.defines}

    def _architectures(self) -> list[str]:
        """Return the architectures with `native` resolved, which CMake cannot do without a GPU."""
        names = self.cfg.architecture_list
        if "native" in names:
            gpus = self.plan.facts.gpus
            found = [gpu.capability.replace(".", "") for gpu in gpus if gpu.capability]
            if not found:
                self.plan.lack(
                    "build.architectures is native, but nvidia-smi names no GPU's architecture.",
                    "Name them, as in build.architectures=75,86.",
                )
                return names
            names = [each for each in (*names, *found) if each != "native"]
        return list(dict.fromkeys(names))

    def _may_be_root(self) -> bool:
        """Return whether to allow root. On Linux it always is, so that all users share keys."""
        if self.system == "macos":  # build_args.py declares the flag for Linux alone.
            return self.plan.facts.uid == 0 and not self.source.exists(releases.BUILD_ARGS_PY)
        return self.system == "linux"

    def _has_ccache(self) -> bool:
        if not self.cfg.ccache or self.recipe.generator.startswith(("Visual Studio", "Xcode")):
            return False
        if self.in_docker or self.plan.facts.which("ccache"):
            return True
        self.plan.note("ccache is not installed, so each new build tree compiles everything.")
        return False


def _system_defines(empty: Ref) -> dict[str, Arg]:
    """Return the defines that make CMake use the system's libraries, and download nothing.

    An empty folder stands in for each library that CMake insists on fetching.
    """
    fetched = ("EIGEN", "PROTOBUF", "RE2", "UTF8_RANGE")
    return {
        UNIT_TESTS: "OFF",
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "FETCHCONTENT_TRY_FIND_PACKAGE_MODE": "ALWAYS",
        "Protobuf_USE_STATIC_LIBS": "OFF",  # Debian's cannot be linked into a shared library.
        "safeint_SOURCE_DIR": "/usr/include/safeint",
        **{f"FETCHCONTENT_SOURCE_DIR_{name}": empty for name in fetched},
        "CMAKE_PROJECT_onnxruntime_INCLUDE": script("build/system_deps.cmake"),
    }


# The steps of a build.

_DATA_MOUNTS = {"/data/onnx": Path("/data/onnx"), "/build/models": Path("/data/models")}
_EMSDK = "cmake/external/emsdk"
_WINDOWS_REQUIREMENTS = "tools/ci_build/requirements/pybind/requirements.txt"


@frozen
class BuildEnvironment:
    """Holds the image, the Python and the mounts that a build runs with."""

    plan: Plan
    image: Step | None
    python: Environment | str
    """An environment, or the command of the system's own Python."""
    mounts: dict[str, Ref | Path]

    def run(self, name: str, *args: Arg, **options: Unpack[StepOptions]) -> Step:
        """Add a step that runs `python ARGS` in the same environment as build.py."""
        options["mounts"] = {**self.mounts, **options.get("mounts", {})} if self.image else {}
        if isinstance(self.python, Environment):
            return self.python.run(name, *args, **options)
        return self.plan.run(name, self.python, *args, image=self.image, **options)

    @property
    def toolchain(self) -> list[Ref | Path]:
        """The files whose contents change when the image or the build tools do."""
        steps = self.python.steps if isinstance(self.python, Environment) else ()
        packages: list[Ref | Path] = [step.out / "packages.txt" for step in steps]
        return [self.image.out / "image.json", *packages] if self.image else packages


class Built(msgspec.Struct, frozen=True):
    """A build in a plan: its step, its results and the environment that it ran in."""

    step: Step
    """The call of build.py. Its output folder holds the one fresh wheel, and `outputs`."""
    source: Checkout
    folder: Ref
    """The build type's folder in the tree. A step that uses it must come `after` the build."""
    environment: BuildEnvironment
    python: str
    """The wheel's Python version, such as `3.10`."""
    cuda: str
    """The CUDA version, or "" for a CPU build."""
    image: Step | None
    """The image that the wheel must run in, when it links to that image's libraries."""
    binaries: Ref
    """The folder of the programs and libraries: `folder`, or a subfolder with Visual Studio."""
    has_tests: bool
    """Whether the tree is configured with the checkout's C++ tests."""
    arguments: tuple[Arg, ...] = ()
    """The arguments that build.py was given."""

    @property
    def wheel(self) -> Ref:
        return self.step.out.one("*.whl")

    @property
    def outputs(self) -> Ref:
        """A folder with the files that `build.outputs` names."""
        return self.step.out / build_tree.OUTPUTS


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
    return add_build(plan, *configured(plan, cfg=cfg, name=name))


def build_wheel(plan: Plan, *, cuda: bool, python: str = "") -> Built:
    """Add the build for a session that tests the built wheel.

    `python` replaces the release's default, but not the user's setting or the system's Python.
    """
    recipe, cfg = configured(plan, cuda=cuda)
    require_wheel(plan, cfg)
    if cfg.deps != "system":
        cfg = replace(cfg, python=cfg.python or python)
    alternative = " To test a ready wheel instead, pass --wheel."
    if plan.runner == "host":  # The build sessions prefer a container, which has another tree.
        alternative += " To use what was built in a container, pass --runner docker."
    return add_build(plan, recipe, cfg, alternative=alternative)


def add_build(plan: Plan, recipe: Recipe, cfg: Build, *, alternative: str = "") -> Built:
    """Add the steps `build:*`. For several builds in one plan, call it inside `plan.group`."""
    job = BuildJob(plan, recipe, cfg, plan.checkout(ONNXRUNTIME))
    tree, folder, arguments = job.tree, job.tree / cfg.config, job.arguments()
    check_flags(plan, job.source, [*arguments, *cfg.without_flags])
    job.compare_with_gpu()
    binaries = job.binaries_in(folder)

    with plan.group("build"):
        environment = add_environment(job)
        chosen = (job.compilers, *host_linkers(job), *toolchain_files(job))
        kept = (tree, cfg.config)
        outputs = () if recipe.targets else cfg.outputs  # A part of the build may not make them.
        prepare = plan.call(
            "prepare",
            build_tree.prepare,
            *(*kept, job.source, job.source.listing(), (*environment.toolchain, *chosen)),
            *(recipe.clean, job.links_source),
            recheck=call(build_tree.needs_preparing, *kept),
            remember=not recipe.clean,
            watch=False,
        )
        options = StepOptions(
            after=[prepare],
            reads=[*chosen, *named_files(job)],
            check=call(build_tree.finish, tree, binaries, recipe.wheel, outputs, OUT),
            watch=job.system == "linux" and not job.in_docker,
            finds=call(build_tree.files_read, folder, Unkeyed(job.mounted)),
            share=True,  # `finds` covers the user's mounts, and Gradle's files are not an input.
            remember=not recipe.clean,
            publishes=False,  # Its secrets are for ccache and Gradle's proxy.
            cwd=tree,
            env=job.variables(),
            pass_env=(*recipe.pass_env, *job.compiler_variables, *job.tool_variables()),
            needs=job.needs(),
            timeout_s=cfg.timeout_minutes * 60,
            progress=NINJA_PROGRESS,
            first_error=FIRST_ERROR,
            hints=BUILD_HINTS,
        )
        if recipe.clean or not (tree.root.path and (tree.root.path / cfg.config).exists()):
            options["announce"] = (
                f"ONNX Runtime {job.version} is built in an empty tree, "
                f"which can take hours unless ccache has its objects.{alternative}"
            )
        step = environment.run("compile", job.source / BUILD_PY, *arguments, **options)
        if job.cached:
            plan.call("ccache", ccache_report, step.out, watch=False)

    cuda = job.toolchain.cuda if recipe.cuda else ""
    runs_in = environment.image if job.system_deps else None
    python = _version_of(job.toolchain.python)
    return Built(
        *(step, job.source, folder, environment, python, cuda, runs_in, binaries),
        has_tests=job.builds_tests,
        arguments=tuple(arguments),
    )


def add_environment(job: BuildJob) -> BuildEnvironment:
    """Add the steps that make the build's image and its Python environment."""
    plan, python = job.plan, job.toolchain.python
    image = _add_image(job) if job.in_docker else None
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
    """Return the mounts. Their paths are those of ONNX Runtime's CI, and ccache keys on them."""
    plan = job.plan
    mounts: dict[str, Ref | Path] = {SOURCE_MOUNT: job.source, "/build": job.tree}
    if job.java:  # Gradle builds in its source folder.
        mounts[f"{SOURCE_MOUNT}/java"] = job.source.writable() / "java"
    if any(each.startswith("--build_wasm") for each in job.cfg.arguments):  # emsdk installs there.
        mounts[f"{SOURCE_MOUNT}/{_EMSDK}"] = job.source.writable() / _EMSDK
    if job.mirror:
        mounts["/mirror"] = job.mirror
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
    """Find `3.11` in a version, or in a path such as `/opt/python/cp311-cp311/bin/python`."""
    for text in (python, str(Path(python).resolve()) if Path(python).is_absolute() else ""):
        if found := re.findall(r"(?:^|python|cp|[/\\])3\.?(\d\d?t?)\b", text, re.IGNORECASE):
            return f"3.{found[-1]}"
    raise NoxyardError(
        f"The path {python} does not say which Python version it is.",
        "In build.python, name the interpreter as python3.12 or the like.",
    )


# The image that ONNX Runtime is built in.

_CHECKOUT_CONTEXT = "tools/ci_build/github/linux/docker"
_CUDA_WORKFLOWS = tuple(f".github/workflows/linux_{name}_ci.yml" for name in ("cuda", "tensorrt"))


class _UpstreamCuda(NamedTuple):
    """The base image of ONNX Runtime's CI for one major version of CUDA, and what goes with it."""

    base: str = ""
    version: str = ""
    tensorrt: str = ""


# This is from the big-models pipeline. The workflows of later checkouts have no CUDA 11.
_CUDA_11 = _UpstreamCuda(
    "onnxruntimebuildcache.azurecr.io/internal/azureml/onnxruntime/build/"
    "cuda11_x64_almalinux8_gcc11:20250124.1",
    "11.8",
    "10.3.0.26-1.cuda11.8",
)


def _checkout_cuda(source: Checkout, cuda: str) -> _UpstreamCuda:
    """Return the base image and the versions that the checkout's CI has for this major CUDA."""
    if (major := cuda.partition(".")[0]) == "11":
        return _CUDA_11
    text = "\n".join(source.read_text(name) or "" for name in _CUDA_WORKFLOWS)
    patterns = (
        rf"BASEIMAGE=([\w./-]+/cuda{major}_[\w.:-]+)",
        rf"--cuda_version[= ]({major}\.\d+)",
        rf"TRT_VERSION=([\w.-]+cuda{major}[\d.]*)",
    )
    return _UpstreamCuda(*(next(iter(re.findall(each, text)), "") for each in patterns))


def _add_image(job: BuildJob) -> Step | None:
    """Add the user's image, the checkout's Dockerfile if that was asked for, or noxyard's own."""
    plan, image, toolchain = job.plan, job.cfg.image, job.toolchain
    if image.name or image.dockerfile:
        return plan.image("image", image)
    if job.cfg.checkout_dockerfile:
        return _checkout_image(job)
    if job.system_deps:
        return plan.image("image", replace(image, dockerfile=shipped_dockerfile("build-system")))

    if job.recipe.cuda and not image.base:
        if (toolkit := TOOLKITS.get(toolchain.cuda)) is None:
            plan.lack(
                f"noxyard knows no base image for CUDA {toolchain.cuda}.",
                f"Set build.cuda to one of {', '.join(TOOLKITS)}, "
                "or build.image.base to an Ubuntu image with that toolkit and cuDNN.",
            )
        image = replace(image, base=toolkit.base_image if toolkit else "")
    arguments = {"GCC": toolchain.gcc, **({"JDK": "17"} if job.java else {}), **image.build_args}
    return plan.image(
        "image", replace(image, dockerfile=shipped_dockerfile("build"), build_args=arguments)
    )


def _checkout_image(job: BuildJob) -> Step | None:
    plan, image, source, cuda = job.plan, job.cfg.image, job.source, job.recipe.cuda
    dockerfile = f"{_CHECKOUT_CONTEXT}/Dockerfile.manylinux2_28_{'cuda' if cuda else 'cpu'}"
    if source.path and not source.exists(dockerfile):
        plan.lack(f"This checkout has no {dockerfile}.", "Name one in build.image.dockerfile.")
    version = job.toolchain.cuda
    theirs = _checkout_cuda(source, version)
    if cuda and source.path and not image.base and not (theirs.base and theirs.version == version):
        plan.lack(
            f"This checkout's workflows name no base image with CUDA {version}.",
            f"Set build.image.base{theirs.version and f', or build.cuda={theirs.version}'}.",
        )
    # Left unset, the Dockerfile installs a TensorRT that may be for another CUDA.
    has_tensorrt = theirs == _CUDA_11 or "--use_tensorrt" in job.cfg.arguments
    tensorrt = theirs.tensorrt if has_tensorrt else ""
    arguments = {
        **({"BASEIMAGE": theirs.base, "TRT_VERSION": tensorrt} if cuda else {}),
        **({"BASEIMAGE": image.base} if image.base else {}),
        # adduser refuses a uid that exists, and root's always does.
        **({"BUILD_UID": str(plan.facts.uid)} if plan.facts.uid else {}),
        **image.build_args,
    }
    return plan.image(
        "image",
        replace(image, base="", build_args=arguments),
        dockerfile=source / dockerfile,
        context=source / _CHECKOUT_CONTEXT,
        files={"scripts/deps.txt": source / releases.DEPS_FILE},
    )


# Reading a build's log: progress, the first error, and remedies for the known failures.

NINJA_PROGRESS = r"^\[(\d+)/(\d+)\] (?!Re-checking|Re-running)"

FIRST_ERROR = (
    r"\S ?: (?:fatal |catastrophic )?error(?: [A-Z#][\w-]*)?:"
    r"|^CMake Error|^nvcc (?:fatal|error) |undefined reference to"
)

BUILD_HINTS = (
    Hint(
        r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9"
        r"|^Killed$|virtual memory exhausted|cc1(?:plus)?: out of memory|out of heap space",
        "A compiler ran out of memory. Lower build.jobs or build.nvcc_threads, "
        "or give the Docker engine more memory.",
    ),
    Hint(
        r"does not match expected value|Hash mismatch, removing|expected hash|unexpected hash",
        "A dependency's download no longer has the hash that this checkout expects. "
        "Take the newer line of cmake/deps.txt from upstream, or choose another build.deps.",
    ),
    Hint(
        r"Compatibility with CMake < 3\.5 has been removed",
        "CMake 4 refuses an old dependency. Use CMake 3, "
        "or set build.defines.CMAKE_POLICY_VERSION_MINIMUM=3.5.",
    ),
    Hint(
        r"No space left on device|Disk quota exceeded|not enough space on the disk",
        f"The disk is full. `{nox_call('clean')}` shows what noxyard keeps; "
        "--workdir and --cache-dir move it to another disk.",
    ),
    Hint(
        r"unsupported (?:GNU|clang|Microsoft Visual Studio) version",
        "The compiler is too new for this CUDA. Set an older build.gcc or a newer build.cuda; "
        "on the host, name an older compiler in CC, CXX and CUDAHOSTCXX.",
    ),
    Hint(
        r"cuda_home and cudnn_home paths must be specified and valid",
        "The CUDA toolkit is not where build.py looked. Set build.cuda to the version that is "
        "installed, or build.cuda_home and build.cudnn_home to its folders.",
    ),
    Hint(
        r"ccache: (?:command )?not found",
        "The image has no ccache. Install it there, or set build.ccache=false.",
    ),
    Hint(
        r"java\.net\.(?:UnknownHost|Connect|NoRouteToHost)Exception|Unable to tunnel through proxy"
        r"|PKIX path building failed",
        "Gradle could not download. It gets the proxy variables, but not a proxy's login or "
        "certificate: give those in GRADLE_OPTS, or set build.java=false.",
    ),
    Hint(
        r"Could not resolve host|Couldn't resolve host|Could not resolve hostname",
        "The build downloads its dependencies. Check the proxy variables and docker.network, "
        "or set build.deps=system.",
    ),
)
