"""The steps with which `triage` studies a model on one wheel, and the findings that they write."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Literal

import msgspec

from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, script
from noxyard.core.steps import Needs, call
from noxyard.core.verdict import Context, Verdict, read_findings
from noxyard.ort.diagnose.compare import Compare, install_both
from noxyard.ort.diagnose.model import RunModel, reference_model, users_model
from noxyard.ort.providers import needs_gpu
from noxyard.ort.runtime import PROVIDERS_FILE, judge_provider

# Each release of the evaluator has faults of its own. That of onnx 1.24 averages a window wrongly
# with `ceil_mode`, just as the runtime did before 1.29, and this one does not.
EVALUATOR = "onnx==1.19.1"
FINDINGS_FILE = "findings.json"
STAGES = ("symptom", "optimizer", "nodes")
_DAY_S = 24 * 3600  # `triage.max_seconds` is the limit that counts.

Symptom = Literal["none", "wrong", "load", "error", "crash", "hang", "slow", "memory"]


class Node(msgspec.Struct, frozen=True):
    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]

    @property
    def label(self) -> str:
        return self.name or f"the maker of {next(filter(None, self.outputs), '')}"


class Findings(msgspec.Struct):
    """What the stages of scripts/triage/study.py have found so far."""

    symptom: Symptom
    headline: str
    reference: Literal["", "expected", "unoptimised", "cpu", "base", "evaluator"]
    """What the model's outputs were compared with. It is empty if the model failed to run."""
    error: str
    """The runtime's message, or the first value that is wrong."""
    pattern: str
    """A regular expression that tells this error from others."""
    doubt: str
    """Why the model cannot be called sound, although no fault was found."""
    agreeing: list[str]
    """The references that found nothing wrong."""
    notes: list[str]
    total_nodes: int
    patience_s: float
    """The seconds after which a later try counts as a hang."""
    cost: str
    """For a slowdown or memory growth, the key of that measurement in compare.json."""
    optimised_only: bool
    """Whether the fault goes away with all optimizers off."""
    optimizers: list[str]
    together: bool
    """Whether all of `optimizers` must be off to cure the fault. If not, any one is enough."""
    optimizers_known: bool = False
    sound_level: str = ""
    """The highest optimisation level without the fault, if no named optimizer causes it."""
    unexpected: bool = False
    """Whether the outputs differ from the expected ones that the user gave."""
    confirmed: bool = False
    """Whether the outputs match the expected ones that the user gave."""
    unfit_inputs: bool = False
    """Whether the model fails on its random inputs in every reference too."""
    base_version: str = ""
    provider: str = ""
    """How the wheel spells the provider, if the launcher had to look it up."""
    nodes: list[Node] = []
    reduced: bool = False
    """Whether the reduction finished. If not, `nodes` are only the fewest so far."""
    optimised: list[Node] | None = None
    inputs: dict[str, list[int]] = {}
    weights: int = 0
    """How many values of the user's weights the reduced model holds."""
    atol: float = 0.0
    """The default absolute tolerance for the reduced model's outputs."""
    attributes: list[str] = []
    """The user's attributes of `SessionOptions`, each as an assignment in Python."""
    plain: bool = True
    """Whether NumPy alone can feed the reduced model, and read its outputs."""
    evaluator: Literal["", "agrees", "disputes"] = ""
    """Whether ONNX's reference evaluator agrees with the wheel on the reduced model."""

    @classmethod
    def read(cls, folder: Path) -> Findings | None:
        file = folder / FINDINGS_FILE
        return msgspec.json.decode(file.read_bytes(), type=cls) if file.exists() else None


def study(plan: Plan, model: RunModel, base: str, folder: Path, *, outputs_only: bool) -> None:
    """Add a step for each stage, and copy its findings to `folder`, where a stopped run has them.

    With `outputs_only`, nothing is timed, and the evaluator does not look for faults.
    """
    own = users_model(plan, model)
    reference = reference_model(model)
    runtime, installed_base = install_both(
        plan, model, base, (*own.packages, EVALUATOR), "triage.base"
    )
    common: list[Arg] = ["--tested", runtime.environment.steps[-1].out, "--out", OUT]
    common += ["--provider", runtime.provider, "--timeout-s", model.timeout_s]
    common += [*runtime.launch_arguments(), *model.session_arguments()]
    common += ["--outputs-only"] if outputs_only else []
    if installed_base:
        timing = plan.settings(Compare)
        common += ["--base", installed_base, "--threads", timing.threads_for(model)]
        common += ["--min-change", timing.min_change, "--max-seconds", timing.max_seconds]
    case = [*own.arguments, *model.tolerances(), *reference.arguments]
    so_far = plan.folder(folder, writable=True)
    earlier: list[Arg] = []
    for stage in STAGES:
        step = runtime.without_wheel.run(
            stage,
            *(script("triage/study.py"), stage, *common, *earlier, "--case", *case),
            python_path=[script("run_model"), script("compare")],
            mounts={**own.files, **reference.files},
            needs=Needs(gpu=needs_gpu(model.provider), processor=True),
            check=call(_stage_ran, OUT, runtime.provider),
            recheck=call(_reason_to_rerun, OUT / FINDINGS_FILE),
            share=False,
            timeout_s=_DAY_S,
            exclusive="benchmark" if base and not outputs_only else "",
        )
        plan.guard(plan.call(f"{stage}:keep", _copy_findings, step.out, so_far, remember=False))
        earlier = earlier[:4] or ["--earlier", step.out, "--so-far", so_far]
        earlier += ["--findings", step.out / FINDINGS_FILE]


def _stage_ran(out: Path, provider: str) -> Verdict:
    """Fail on unusable input, and when the model ran on another provider than was asked for."""
    found = read_findings(out / FINDINGS_FILE)
    if refused := found.get("refused"):
        return Verdict(False, refused)
    has_run = found["symptom"] == "none" or found["reference"]
    if (record := out / PROVIDERS_FILE).exists():
        # Without the provider, even a failure to load is the CPU's.
        lacks = (found.get("provider") or provider) not in read_findings(record)["available"]
        if has_run or lacks:
            return judge_provider(record, provider)
    return Verdict(True, found["headline"] or "There is no fault to study.")


def _reason_to_rerun(file: Path) -> str:
    """Return why to run a stage again. An inconclusive one may succeed on a quieter machine."""
    found = read_findings(file)
    return "it could not tell last time" if found["symptom"] == "none" and found["doubt"] else ""


def _copy_findings(_ctx: Context, out: Path, folder: Path) -> None:
    if (out / "reduced").is_dir():
        shutil.rmtree(folder / "reduced", ignore_errors=True)
        shutil.copytree(out / "reduced", folder / "reduced", copy_function=shutil.copyfile)
    shutil.copyfile(out / FINDINGS_FILE, folder / FINDINGS_FILE)
