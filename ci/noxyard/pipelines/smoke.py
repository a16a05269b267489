"""The `smoke` session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.settings import Image, Location, Recorded, Settings
from noxyard.errors import NoxyardError
from noxyard.ort.providers import Plugin, Provider, needs_cuda_wheel
from noxyard.ort.runtime import runtime_image, smoke_steps
from noxyard.ort.under_test import under_test


class Smoke(Settings, table="smoke"):
    """The `smoke` session."""

    provider: Provider = "cpu"
    """The execution provider that must run the model. The wheel or `plugin` has to have it."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    """The provider's own options, as in `provider_options.device_type=GPU`."""
    plugin: Location = Location("")
    """The package, wheel or library file of a plugin that has the provider."""
    image: Image = Image()
    """The image to run in. The default is Debian, or NVIDIA's image for the wheel's CUDA."""

    _recorded = Recorded()


@pipeline(Smoke())
def smoke(plan: Plan, cfg: Smoke) -> None:
    """Install a wheel in a clean environment, run a small model, and compare it with NumPy."""
    if cfg.provider_options and cfg.provider == "cpu":
        raise NoxyardError(
            "The provider is cpu, so smoke.provider_options would have no effect.",
            "Name the provider that they are for with --provider.",
        )
    plugin = Plugin.named(cfg.plugin, cfg.provider)
    tested = under_test(plan, cuda=needs_cuda_wheel(cfg.provider, cfg.plugin))
    image = runtime_image(plan, cfg.image, tested)
    more = plugin.installs if plugin else ()
    clean = plan.environment("install", tested.python, [tested.file, *more], image=image)
    if more:  # A plugin may install another ONNX Runtime over the wheel's files.
        clean = clean.layer("install-wheel", tested.file)
    smoke_steps(clean, cfg.provider, plugin, cfg.provider_options)
    if cfg.provider == "cpu":
        plan.note("This tests the CPU provider, and no CUDA code.")
