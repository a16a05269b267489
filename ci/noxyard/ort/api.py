"""The public `noxyard.ort`: the wheel under test, an environment for it, and the provider gate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from noxyard.core.plan import Environment, Plan
from noxyard.core.references import Arg, Ref, as_ref
from noxyard.core.settings import Image
from noxyard.core.steps import Step, StepOptions
from noxyard.errors import NoxyardError
from noxyard.ort.launcher import PROVIDERS, AnyProvider, Launcher
from noxyard.ort.models.python import WHEEL_REQUIRES, runtime_image
from noxyard.ort.releases import toolkit_for
from noxyard.ort.wheel.under_test import Wheel as Wheel
from noxyard.ort.wheel.under_test import under_test

if TYPE_CHECKING:
    from typing_extensions import Unpack


Provider = AnyProvider
"""The names that a table's `provider` field takes, such as `cpu` and `cuda`."""

# Earlier wheels were compiled against NumPy 1, and most of them do not say so.
_FIRST_WITH_NUMPY_2 = Version("1.19")


@dataclass(frozen=True)
class Runtime:
    """The wheel under test, installed."""

    wheel: Wheel
    without_wheel: Environment
    """The environment underneath, for steps that a new wheel should not rerun."""
    _launcher: Launcher

    @property
    def environment(self) -> Environment:
        """The environment that holds the wheel and the packages."""
        return self._launcher.environment

    @property
    def provider(self) -> str:
        """ONNX Runtime's name for the provider, such as `CUDAExecutionProvider`."""
        return self._launcher.provider

    @property
    def preloads_cuda(self) -> bool:
        """Whether CUDA comes from Python packages, which `run` loads before the program starts."""
        return self._launcher.preload_cuda

    def run(
        self, name: str, program: Ref | Path, *args: Arg, **options: Unpack[StepOptions]
    ) -> Step:
        """Run a Python file with the provider's hardware, and record its inference sessions."""
        return self._launcher.script(name, as_ref(program), *args, on_provider=True, **options)

    def provider_gate(self, name: str, step: Step) -> Step:
        """Fail unless a step of `run` had a session on the provider, and none fell back."""
        return self._launcher.provider_gate(name, step)


def wheel_under_test(plan: Plan, provider: Provider = "cpu") -> Wheel:
    """Add the steps that get the wheel: `--wheel`, the checkout's build, or the published one."""
    if provider not in PROVIDERS:
        raise NoxyardError(f"There is no provider {provider}.", f"Use {', '.join(PROVIDERS)}.")
    return under_test(plan, cuda=provider == "cuda")


def install(
    plan: Plan,
    provider: Provider = "cpu",
    *,
    packages: Sequence[str] = (),
    image: Image | None = None,
    wheel: Wheel | None = None,
) -> Runtime:
    """Add the steps that install the wheel under test, with what it requires and `packages`."""
    wheel = wheel or wheel_under_test(plan, provider)
    if provider == "cpu":
        plan.note("This tests the CPU provider, and no CUDA code.")
    # Without a CUDA image, nothing else would bring CUDA's libraries.
    libraries = toolkit_for(wheel.cuda).libraries if wheel.cuda and plan.runner == "host" else ()
    # The wheel is a layer of its own, so that trying another one takes seconds.
    underneath = plan.environment(
        "requirements",
        wheel.python,
        tuple(dict.fromkeys((*requirements_of(wheel), *libraries, *packages))),
        image=runtime_image(plan, image or Image(), wheel),
    )
    launcher = Launcher(
        environment=underneath.layer("install-wheel", wheel.file),
        provider=PROVIDERS[provider],
        preload_cuda=bool(libraries),
    )
    return Runtime(wheel, underneath, launcher)


def requirements_of(wheel: Wheel) -> tuple[str, ...]:
    """The packages that `wheel` needs underneath it."""
    # Only its shape inference tool imports SymPy, which would take most of the time to install.
    required = tuple(each for each in WHEEL_REQUIRES if each != "sympy")
    return (*required, "numpy<2") if wheel.version < _FIRST_WITH_NUMPY_2 else required
