"""The `run_model` session."""

from __future__ import annotations

from noxyard import ort
from noxyard.catalog import nox_call
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, script
from noxyard.core.steps import Hint, call
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.model import (
    ONNX_REQUIREMENT,
    RunModel,
    check_option_names,
    holds_tests,
    judge_tests,
    model_ran,
    outputs_match,
    reference_model,
    script_ran,
    users_model,
)


@pipeline(RunModel())
def run_model(plan: Plan, cfg: RunModel) -> None:
    """Load and run an ONNX model on the wheel under test, and check its outputs."""
    if cfg.script:
        _reporters_script(plan, cfg)
        return
    if cfg.file is None:
        plan.lack(
            "run_model.file is not set.", f"Name a model: {nox_call('run_model')} -- model.onnx."
        )
        return
    if holds_tests(cfg.file):
        _folder_of_tests(plan, cfg)
        return
    model = users_model(plan, cfg)
    reference = reference_model(cfg)
    runtime = _install(plan, cfg, *model.packages)
    ran = runtime.run(
        "run",
        script("run_model/run.py"),
        *(*model.arguments, *cfg.tolerances(), "--provider", runtime.provider, "--out", OUT),
        *(*cfg.session_arguments(), *reference.arguments),
        *("--timeout-s", cfg.timeout_s, "--optimized", OUT / "graph" / "optimized.onnx"),
        mounts={**model.files, **reference.files},
        check=call(model_ran, OUT / "result.json"),
    )
    # Otherwise a fallback would compare the CPU with itself, and find that they agree.
    on_provider = runtime.provider_gate("provider", ran)
    # It comes before the verdict on outputs, since a wrong result is when it is wanted most.
    plan.artifact("run_model", ran.out / "data.npz", ran.out / "graph", after=[on_provider])
    plan.gate("outputs", outputs_match, ran.out / "result.json", after=[on_provider])


def _install(plan: Plan, cfg: RunModel, *packages: str) -> ort.Runtime:
    runtime = ort.install(plan, cfg.provider, packages=packages, image=cfg.image, plugin=cfg.plugin)
    check_option_names(runtime, cfg)
    return runtime


def _folder_of_tests(plan: Plan, cfg: RunModel) -> None:
    assert cfg.file is not None
    if cfg.data or cfg.seeded or cfg.reference:
        raise NoxyardError(
            f"Each test in {cfg.file} has its own inputs and expected outputs.",
            "Name one test, or leave out run_model.data, reference and the settings for seeding.",
        )
    runtime = _install(plan, cfg, ONNX_REQUIREMENT)
    ran = runtime.run(
        "run",
        script("run_model/folder.py"),
        *(cfg.file, *cfg.tolerances(), *cfg.session_arguments(), "--timeout-s", cfg.timeout_s),
        *("--provider", runtime.provider, "--out", OUT),
        check=call(judge_tests, OUT / "cases"),
    )
    runtime.provider_gate("provider", ran)


def _reporters_script(plan: Plan, cfg: RunModel) -> None:
    assert cfg.script is not None
    own = ("script", "packages", "timeout_s", "provider", "plugin", "image")
    usual = vars(RunModel())
    if unused := [
        key for key, value in vars(cfg).items() if key not in own and value != usual[key]
    ]:
        raise NoxyardError(
            f"run_model.script is the whole test, so run_model.{unused[0]} would have no effect.",
            "Set one or the other.",
        )
    if not cfg.script.is_file():
        raise NoxyardError(f"There is no file {cfg.script}.", "Check run_model.script.")
    runtime = _install(plan, cfg, ONNX_REQUIREMENT, *cfg.packages)
    ran = runtime.run(
        "run",
        script("run_model/watch.py"),
        *(cfg.script, "--timeout-s", cfg.timeout_s, "--out", OUT),
        cwd=cfg.script.parent,
        check=call(script_ran, OUT / "result.json"),
        hints=[Hint("ModuleNotFoundError", "Name what it imports in run_model.packages.")],
        remember=False,
    )
    if cfg.provider != "cpu":
        runtime.provider_gate("provider", ran)
