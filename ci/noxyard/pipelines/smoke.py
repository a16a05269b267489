"""The `smoke` session."""

from __future__ import annotations

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.settings import Image, Recorded, Settings
from noxyard.ort.runtime import Provider, runtime_image, smoke_steps
from noxyard.ort.wheel.under_test import under_test


class Smoke(Settings, table="smoke"):
    """The `smoke` session."""

    provider: Provider = "cpu"
    """The execution provider that has to run the model."""
    image: Image = Image()
    """By default Debian with Python, or NVIDIA's image for the wheel's CUDA."""

    _recorded = Recorded()


@pipeline(Smoke())
def smoke(plan: Plan, cfg: Smoke) -> None:
    """Install a wheel in a clean environment, run a small model, and compare it with NumPy."""
    tested = under_test(plan, cuda=cfg.provider == "cuda")
    image = runtime_image(plan, cfg.image, tested)
    clean = plan.environment("install", tested.python, [tested.file], image=image)
    smoke_steps(clean, cfg.provider)
    if cfg.provider == "cpu":
        plan.note("This tests the CPU provider, and no CUDA code.")
