"""Installs the wheel under test, and runs programs on it while recording which provider ran."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from packaging.version import Version

from noxyard.core.files import shipped_dockerfile
from noxyard.core.gpus import driver_for_image
from noxyard.core.plan import Environment, Plan
from noxyard.core.references import OUT, TMP, Arg, Ref, as_ref, script
from noxyard.core.settings import Image
from noxyard.core.steps import Hint, Needs, Step, StepOptions, call
from noxyard.core.verdict import Measure, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ort.providers import PROVIDERS as PROVIDERS
from noxyard.ort.providers import (
    Plugin,
    choices,
    full_name,
    needs_cuda_wheel,
    needs_gpu,
    short_name,
)
from noxyard.ort.providers import Provider as Provider
from noxyard.ort.releases import toolkit_for
from noxyard.ort.under_test import Wheel as Wheel
from noxyard.ort.under_test import under_test

if TYPE_CHECKING:
    from typing_extensions import Unpack

CpuOrCuda = Literal["cpu", "cuda"]
"""The providers that ONNX Runtime's model tools and test suites are run with."""
BenchProvider = Literal["migraphx", "rocm", "cuda", "cpu"]
"""The providers that ONNX Runtime's benchmark can time."""

PROVIDERS_FILE = "providers.json"

# The wheel is installed as a separate layer, so the environment under it must already hold every
# package that any release requires.
WHEEL_REQUIRES = ("coloredlogs", "flatbuffers", "numpy", "packaging", "protobuf", "sympy")
# Earlier wheels were compiled against NumPy 1, and most of them do not say so.
_FIRST_WITH_NUMPY_2 = Version("1.19")


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """Adds steps that run through scripts/ort/launch.py, in an environment that holds a wheel."""

    environment: Environment
    """The environment that holds the wheel and the packages."""
    provider: str
    """ONNX Runtime's name for the provider, such as `CUDAExecutionProvider`."""
    tools: Ref | None = None
    """The checkout's `transformers` folder. None when the tools come from the wheel."""
    preloads_cuda: bool = False
    """Whether CUDA comes from Python packages, which are loaded before the program starts."""
    plugin: Plugin | None = None

    @property
    def launch_options(self) -> list[str | Path]:
        """The options that make the launcher load the provider's libraries."""
        options: list[str | Path] = ["--preload-cuda"] if self.preloads_cuda else []
        if self.plugin or self.provider not in PROVIDERS.values():
            options += ["--find", self.provider]
        return [*options, *(self.plugin.launch_options if self.plugin else ())]

    def launch_arguments(self) -> list[Arg]:
        """Return the options of a script that starts the launcher itself, once for each wheel."""
        words: list[Arg] = ["--launcher", script("ort/launch.py")]
        for each in self.launch_options:
            words += ["--launch", each] if isinstance(each, Path) else [f"--launch={each}"]
        return words

    def check_plugin(self) -> None:
        """Add a step that fails early if the plugin cannot load, so that no model is blamed."""
        if self.plugin:
            needs = Needs(gpu=needs_gpu(self.provider))
            argv = (script("ort/launch.py"), *self.launch_options)
            step = self.environment.run("plugin", *argv, needs=needs, remember=False)
            self.environment.plan.guard(step)

    def run(
        self, name: str, program: Ref | Path, *args: Arg, **options: Unpack[StepOptions]
    ) -> Step:
        """Run a Python file with the provider's hardware, and record its inference sessions."""
        return self._launch(name, ["--script", as_ref(program), *args], True, options)

    def tool(
        self,
        name: str,
        program: str | Ref,
        *args: Arg,
        on_provider: bool = False,
        data_sets: bool = True,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Run one of ONNX Runtime's model tools: a module such as `models.whisper.benchmark`.

        `program` may also be a `.py` file. With `on_provider`, the step gets the hardware and the
        record that `run` gives. Without `data_sets`, downloading a data set is an error.
        """
        launcher: list[Arg] = ["--tools", self.tools] if self.tools else []
        launcher += [] if "cwd" in options else ["--scratch", TMP]
        launcher += [] if data_sets else ["--no-data-sets"]
        return self._launch(name, [*launcher, program, *args], on_provider, options)

    def provider_gate(self, name: str, step: Step) -> Step:
        """Add a gate that fails unless the provider ran nodes in each of `step`'s sessions."""
        record = step.out / PROVIDERS_FILE
        return self.environment.plan.gate(name, judge_provider, record, self.provider)

    def _launch(self, name: str, argv: list[Arg], on_provider: bool, options: StepOptions) -> Step:
        # ONNX Runtime chooses its kernels by the processor, also while a tool optimises a model.
        needs = options["needs"] = dataclasses.replace(
            options.get("needs", Needs()), processor=True
        )
        options.setdefault("watch", True)
        if on_provider:
            argv = ["--providers", OUT / PROVIDERS_FILE, *self.launch_options, *argv]
            options.setdefault("recheck", call(fell_back, OUT / PROVIDERS_FILE, self.provider))
            if needs_gpu(self.provider):
                options["needs"] = dataclasses.replace(needs, gpu=True)
            else:
                options["needs"] = dataclasses.replace(needs, gpu_memory_gib=0)
        return self.environment.run(name, script("ort/launch.py"), *argv, **options)


@dataclass(frozen=True, kw_only=True)
class Runtime(Launcher):
    """A runtime is an environment in which the wheel under test is installed."""

    wheel: Wheel
    without_wheel: Environment
    """The environment without the wheel. Steps that run in it are not rerun for a new wheel."""


def wheel_under_test(plan: Plan, provider: Provider = "cpu") -> Wheel:
    """Add the steps that get the wheel: `--wheel`, the checkout's build, or the published one."""
    return under_test(plan, cuda=needs_cuda_wheel(short_name(provider)))


def install(
    plan: Plan,
    provider: Provider = "cpu",
    *,
    packages: Sequence[str] = (),
    image: Image | None = None,
    wheel: Wheel | None = None,
    plugin: str | Path = "",
) -> Runtime:
    """Add the steps that install the wheel under test, with what it requires and `packages`.

    `plugin` is the package, the wheel or the library file of a plugin that has the provider.
    """
    provider = short_name(provider)
    added = Plugin.named(plugin, provider)
    wheel = wheel or under_test(plan, cuda=needs_cuda_wheel(provider, str(plugin)))
    if provider == "cpu":
        plan.note("This tests the CPU provider, and no CUDA code.")
    libraries = cuda_packages(plan, wheel)
    wanted = (*requirements_of(wheel), *libraries, *packages, *(added.installs if added else ()))
    underneath = plan.environment(
        "requirements",
        wheel.python,
        tuple(dict.fromkeys(wanted)),
        image=runtime_image(plan, image or Image(), wheel),
    )
    runtime = install_over(underneath, wheel, provider, preloads_cuda=bool(libraries))
    runtime = dataclasses.replace(runtime, plugin=added)
    runtime.check_plugin()
    return runtime


def install_over(
    underneath: Environment,
    wheel: Wheel,
    provider: Provider,
    *,
    preloads_cuda: bool,
    tools: Ref | None = None,
) -> Runtime:
    """Install the wheel as a layer of its own, so that trying another one takes seconds."""
    return Runtime(
        environment=underneath.layer("install-wheel", wheel.file),
        provider=full_name(provider),
        tools=tools,
        preloads_cuda=preloads_cuda,
        wheel=wheel,
        without_wheel=underneath,
    )


def requirements_of(wheel: Wheel) -> tuple[str, ...]:
    """Return the packages to install in the environment under `wheel`."""
    # Only its shape inference tool imports SymPy, which would take most of the time to install.
    required = tuple(each for each in WHEEL_REQUIRES if each != "sympy")
    return (*required, "numpy<2") if wheel.version < _FIRST_WITH_NUMPY_2 else required


def cuda_packages(plan: Plan, wheel: Wheel) -> tuple[str, ...]:
    """Return the packages with CUDA's libraries, unless NVIDIA's image supplies those."""
    bare = wheel.cuda and (plan.runner == "host" or not _cuda_base(plan, wheel.cuda))
    return toolkit_for(wheel.cuda).libraries if bare else ()


def _cuda_base(plan: Plan, cuda: str) -> str:
    """Return NVIDIA's image for this CUDA and GPU, or "" if the GPU's driver is too old for it."""
    gpus = plan.facts.gpus
    base = toolkit_for(cuda, gpus).base_image
    return "" if any(driver_for_image(gpu, base) for gpu in gpus) else base


def runtime_image(
    plan: Plan, image: Image, tested: Wheel, system_packages: Sequence[str] = ()
) -> Step | None:
    """Add the image that the settings name, or else noxyard's, on a base with the wheel's CUDA."""
    if image.name or image.dockerfile:
        return plan.image("image", image)
    if tested.image and not image.base:
        return tested.image
    extra = {"PACKAGES": " ".join(system_packages)} if system_packages else {}
    ours = dataclasses.replace(
        image,
        dockerfile=shipped_dockerfile("models"),
        base=image.base or (_cuda_base(plan, tested.cuda) if tested.cuda else ""),
        build_args={**extra, **image.build_args},
    )
    return plan.image("image", ours)


def judge_provider(file: Path, wanted: str) -> Verdict:
    """Pass if the inference sessions ran on `wanted`, such as CUDAExecutionProvider.

    `file` is the launcher's record. What a wheel lists as available proves nothing: when CUDA's
    libraries do not load, ONNX Runtime warns, takes the CPU and exits 0.
    """
    found = read_findings(file, "sessions", "available")
    wanted = found.get("found") or wanted
    asking = [each for each in found["sessions"] if wanted in (each["asked"] or each["used"])[:1]]
    fallen_back = [each for each in asking if each["used"][:1] != [wanted]]
    measures = (
        Measure(f"sessions on {wanted}", len(asking) - len(fallen_back), at_least=1),
        Measure("sessions that fell back", len(fallen_back), at_most=0),
    )
    if fallen_back:
        cause = (
            "Its libraries did not load, it refused an option or the model, or it failed while "
            "running: see that step's log."
            if wanted in found["available"]
            else f"The wheel was built without it. {choices(wanted, found['available'])} "
            "Choose one of those, another wheel, or a plugin."
        )
        used = (fallen_back[0]["used"] or [PROVIDERS["cpu"]])[0]
        return Verdict.of(f"{wanted} was asked for, but {used} ran. {cause}", *measures)
    if not asking:
        lacks = wanted not in found["available"]
        cause = f" The wheel lacks it. {choices(wanted, found['available'])}" if lacks else ""
        return Verdict.of(f"No inference session asked for {wanted}.{cause}", *measures)
    nodes = judge_nodes([each.get("nodes") for each in asking], wanted)
    return dataclasses.replace(nodes, measures=(*measures, *nodes.measures))


def judge_nodes(sessions: Sequence[Mapping[str, int] | None], wanted: str) -> Verdict:
    """Pass if `wanted` ran at least one node in each session.

    Each session maps a provider to its number of nodes. The count is needed because a provider that
    supports none of a model's operators is still listed first by the session.
    """
    total: Counter[str] = Counter()
    for nodes in sessions:
        total.update(nodes or {})
    measures = tuple(Measure(f"nodes on {name}", count) for name, count in total.most_common())
    shares = ", ".join(f"{count} on {name}" for name, count in total.most_common())
    shares = shares and f" Nodes: {shares}."
    # The CPU provider is exempt: it runs whatever remains, and constant folding may leave no node.
    idle = [
        each for each in sessions if wanted != PROVIDERS["cpu"] and not (each or {}).get(wanted)
    ]
    if not idle:
        return Verdict(True, f"{wanted} ran the model.{shares}", measures)
    if all(each is None for each in idle):
        summary = (
            f"ONNX Runtime's verbose log does not say whether {wanted} took a node. "
            "Test a wheel that is not a minimal build."
        )
        return Verdict(False, summary, measures)
    where = f" in {len(idle)} of {len(sessions)} sessions" if len(sessions) > 1 else ""
    summary = (
        f"{wanted} was registered, but took no node{where}.{shares} "
        "Check its device and options, use a model whose operators and types it supports, "
        "or choose another provider."
    )
    return Verdict(False, summary, (*measures, Measure("idle sessions", len(idle), at_most=0)))


def fell_back(file: Path, wanted: str) -> str:
    """Return why the step must run again, or "" if the provider ran last time.

    Repairing a provider changes no key, so a step that fell back must never be skipped.
    """
    try:
        return "" if judge_provider(file, wanted).passed else f"{wanted} did not run last time"
    except NoxyardError as error:
        return error.message


# The smoke test: install the wheel alone, and run a small model on it.

# Single precision leaves differences near 1e-6 in outputs near 1.
_TOLERANCE = 1e-4

_HINTS = (
    Hint(
        r"ImportError: .*(cannot open shared object|version `GLIBC)",
        "The wheel needs libraries that are not here. Run it in the image that it was built in, "
        "with --runner docker and smoke.image.",
    ),
    Hint("ModuleNotFoundError", "The wheel imports something that it does not list as required."),
)


def smoke_steps(
    clean: Environment,
    provider: Provider = "cpu",
    plugin: Plugin | None = None,
    provider_options: Mapping[str, str] | None = None,
    **options: Unpack[StepOptions],
) -> list[Step]:
    """Add the smoke test and return its gates.

    `clean` is an environment that holds only the wheel and what it requires.
    """
    python = Launcher(environment=clean, provider=full_name(provider), plugin=plugin)
    python.check_plugin()
    options = {"timeout_s": 600, "hints": _HINTS, **options}
    ran = python.run(
        "run",
        script("smoke/run_model.py"),
        *("--provider", python.provider, "--output", OUT / "result.json"),
        *(f"--provider-option={key}={value}" for key, value in (provider_options or {}).items()),
        **options,
    )
    return [
        python.provider_gate("provider", ran),
        clean.plan.gate("numpy", same_as_numpy, ran.out / "result.json"),
    ]


def same_as_numpy(result: Path) -> Verdict:
    found = read_findings(result, "version", "largest_difference")
    difference = Measure("largest difference", found["largest_difference"], at_most=_TOLERANCE)
    agrees = "agrees with" if difference.holds else "differs from"
    return Verdict.of(f"ONNX Runtime {found['version']} {agrees} NumPy.", difference)
