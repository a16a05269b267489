"""The `run_model` session."""

from __future__ import annotations

from noxyard import ort
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, script
from noxyard.core.steps import call
from noxyard.ort.diagnose.model import RunModel, model_ran, outputs_match, users_model


@pipeline(RunModel())
def run_model(plan: Plan, cfg: RunModel) -> None:
    """Load and run an ONNX model on the wheel under test, and check its outputs."""
    if cfg.file is None:
        plan.lack("run_model.file is not set.", "Name a model: nox -s run_model -- model.onnx.")
        return
    model = users_model(plan, cfg)
    runtime = ort.install(plan, cfg.provider, packages=model.packages, image=cfg.image)
    ran = runtime.run(
        "run",
        script("run_model/run.py"),
        *(*model.arguments, *cfg.tolerances(), "--provider", runtime.provider, "--out", OUT),
        mounts=model.files,
        check=call(model_ran, OUT / "result.json"),
    )
    # Otherwise a fallback would compare the CPU with itself, and find that they agree.
    on_provider = runtime.provider_gate("provider", ran)
    plan.gate("outputs", outputs_match, ran.out / "result.json", after=[on_provider])
    plan.artifact("run_model", ran.out / "data.npz", after=[on_provider])
