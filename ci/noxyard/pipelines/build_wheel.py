"""The first stage of ONNX Runtime's big-models pipeline, and its CPU twin."""

from __future__ import annotations

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.ort.build import tree as build_tree
from noxyard.ort.build.settings import Build
from noxyard.ort.build.steps import CPU, CUDA, Recipe, build


@pipeline(Build(), runner="docker")
def build_wheel_cuda(plan: Plan, cfg: Build) -> None:
    """Build ONNX Runtime's CUDA wheel. It needs no GPU."""
    _build_wheel(plan, cfg, CUDA, "drop-ort-linux-gpu")


@pipeline(Build(), runner="any")
def build_wheel_cpu(plan: Plan, cfg: Build) -> None:
    """Build ONNX Runtime's CPU wheel, in a container if an engine answers."""
    _build_wheel(plan, cfg, CPU, "drop-ort-linux-cpu")


def _build_wheel(plan: Plan, cfg: Build, recipe: Recipe, artifact: str) -> None:
    built = build(plan, recipe, cfg)
    about = {"python": built.python, "cuda": built.cuda, "config": cfg.config, "deps": cfg.deps}
    plan.artifact(artifact, built.wheel, about=about)
    if built.image:
        plan.note("The wheel links to the build image's libraries, so it runs only in that image.")
    if cfg.pack_tree:
        packed = plan.call("pack", build_tree.pack, built.folder, reads=[built.wheel])
        plan.artifact(f"{artifact}-tree", packed.out, about=about)
