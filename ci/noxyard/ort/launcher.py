"""Running ONNX Runtime's tools, and our own programs, with their inference sessions watched."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from noxyard.core.plan import Environment
from noxyard.core.references import OUT, TMP, Arg, Ref, script
from noxyard.core.steps import Needs, Step, StepOptions, call
from noxyard.core.verdict import Measure, Verdict, read_findings
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from typing_extensions import Unpack


Provider = Literal["cpu", "cuda"]
"""Those of the model sessions."""
AnyProvider = Literal["cpu", "cuda", "dml"]

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "dml": "DmlExecutionProvider",
}
_RECORD = "providers.json"


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """Adds steps that run through scripts/ort/launch.py, in an environment that holds a wheel.

    A step with `on_provider=True` is one that should run on the chosen provider. It gets the GPU
    if that is CUDA, and its inference sessions are recorded for `provider_gate`.
    """

    environment: Environment
    provider: str
    """Such as `CUDAExecutionProvider`."""
    tools: Ref | None = None
    """The checkout's `transformers` folder. None when the tools come from the wheel."""
    preload_cuda: bool = False

    def tool(
        self,
        name: str,
        program: str | Ref,
        *args: Arg,
        on_provider: bool = False,
        data_sets: bool = True,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Run a module, such as `models.whisper.benchmark`, or a `.py` file, among the tools.

        Without `data_sets`, the program gets an error where it would download one.
        """
        launcher: list[Arg] = ["--tools", self.tools] if self.tools else []
        launcher += [] if "cwd" in options else ["--scratch", TMP]
        launcher += [] if data_sets else ["--no-data-sets"]
        return self._launch(name, [*launcher, program, *args], on_provider, options)

    def script(
        self,
        name: str,
        program: Ref,
        *args: Arg,
        on_provider: bool = False,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Run a program that needs the wheel but none of the tools."""
        return self._launch(name, ["--script", program, *args], on_provider, options)

    def provider_gate(self, name: str, step: Step) -> Step:
        """Fail unless the live sessions of `step` ran on the provider."""
        return self.environment.plan.gate(name, judge_provider, step.out / _RECORD, self.provider)

    def _launch(self, name: str, argv: list[Arg], on_provider: bool, options: StepOptions) -> Step:
        if on_provider:
            preload = ["--preload-cuda"] if self.preload_cuda else []
            argv = ["--providers", OUT / _RECORD, *preload, *argv]
            options.setdefault("recheck", call(fell_back, OUT / _RECORD, self.provider))
            needs = options.get("needs", Needs())
            if self.provider == PROVIDERS["cuda"]:
                options["needs"] = dataclasses.replace(needs, gpu=True)
            else:
                options["needs"] = dataclasses.replace(needs, gpu_memory_gib=0)
        return self.environment.run(name, script("ort/launch.py"), *argv, **options)


_CPU = "CPUExecutionProvider"


def judge_provider(file: Path, wanted: str) -> Verdict:
    """Passes when the inference sessions ran on `wanted`, such as CUDAExecutionProvider.

    `file` is the launcher's record. What a wheel lists as available proves nothing: when CUDA's
    libraries do not load, ONNX Runtime warns, takes the CPU and exits 0.
    """
    found = read_findings(file, "sessions", "available")
    asking = [each for each in found["sessions"] if wanted in (each["asked"] or each["used"])[:1]]
    astray = [each for each in asking if each["used"][:1] != [wanted]]
    measures = (
        Measure(f"sessions on {wanted}", len(asking) - len(astray), at_least=1),
        Measure("sessions that fell back", len(astray), at_most=0),
    )
    if astray:
        cause = (
            "Its libraries did not load, or it failed while running: see that step's log."
            if wanted in found["available"]
            else "The wheel under test was built without it."
        )
        used = (astray[0]["used"] or [_CPU])[0]
        return Verdict.of(f"{wanted} was asked for, but {used} ran. {cause}", *measures)
    if not asking:
        return Verdict.of(f"No inference session asked for {wanted}.", *measures)
    return Verdict.of(f"{wanted} ran the model.", *measures)


def fell_back(file: Path, wanted: str) -> str:
    """Why the step must run again: mending a provider changes no key, so a fallback is retried."""
    try:
        return "" if judge_provider(file, wanted).passed else f"{wanted} did not run last time"
    except NoxyardError as error:
        return error.message
