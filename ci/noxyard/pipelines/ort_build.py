"""The sessions that build ONNX Runtime: any configuration, and the two usual wheels."""

from __future__ import annotations

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.ort.builds import tree as build_tree
from noxyard.ort.builds.settings import Build, Builds, configured, require_wheel
from noxyard.ort.builds.steps import add_build


@pipeline(Builds(), runner="any", also_reads=(Build,))
def ort_build(plan: Plan, builds: Builds) -> None:
    """Build any configuration of ONNX Runtime, in a container if an engine answers."""
    _build(plan, f"build-{builds.chosen}" if builds.chosen else "build", cuda=False)


@pipeline(Build(), runner="docker")
def build_wheel_cuda(plan: Plan, cfg: Build) -> None:
    """Build ONNX Runtime's CUDA wheel. It needs no GPU."""
    require_wheel(plan, cfg)
    _build(plan, "drop-ort-linux-gpu", cuda=True)


@pipeline(Build(), runner="any")
def build_wheel_cpu(plan: Plan, cfg: Build) -> None:
    """Build ONNX Runtime's CPU wheel, in a container if an engine answers."""
    require_wheel(plan, cfg)
    _build(plan, "drop-ort-linux-cpu", cuda=False)


def _build(plan: Plan, artifact: str, *, cuda: bool) -> None:
    recipe, cfg = configured(plan, cuda=cuda)
    built = add_build(plan, recipe, cfg)
    about = {"python": built.python, "cuda": built.cuda, "config": cfg.config, "deps": cfg.deps}
    results = [*([built.wheel] if cfg.wheel else []), *([built.outputs] if cfg.outputs else [])]
    if results:
        plan.artifact(artifact, *results, about=about)
    elif not cfg.pack_tree:
        plan.note("The build stays in its tree. For an artifact, name files in build.outputs.")
    if built.image:
        plan.note("The build links to its image's libraries, so it runs only in that image.")
    if cfg.pack_tree:
        packed = plan.call("pack", build_tree.pack, built.folder, reads=[built.step.out])
        plan.artifact(f"{artifact}-tree", packed.out, about=about)
