"""What the pipelines know about ONNX Runtime: its build, wheels and tools.

The names below are public, for a team's own model pipelines. The submodules are not. Each name is
imported when it is first used, so that `nox -l` stays quick.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from noxyard import catalog

if TYPE_CHECKING:
    from noxyard.ort.builds.steps import Built as Built
    from noxyard.ort.builds.steps import build as build
    from noxyard.ort.runtime import Provider as Provider
    from noxyard.ort.runtime import Runtime as Runtime
    from noxyard.ort.runtime import install as install
    from noxyard.ort.runtime import wheel_under_test as wheel_under_test
    from noxyard.ort.under_test import Wheel as Wheel

__all__ = ["Built", "Provider", "Runtime", "Wheel", "build", "install", "wheel_under_test"]

_UPSTREAM = catalog.Upstream(
    source="onnxruntime",
    variables={"ORT_DISABLE_TELEMETRY": "1"},
    pass_env=("ORT_*", "MIGRAPHX_*"),
    model_suffixes=(".onnx",),
    data_suffixes=(".onnx", ".ort", ".onnx_data"),
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'noxyard.ort' has no attribute {name!r}")
    module = "builds.steps" if name in ("Built", "build") else "runtime"
    return getattr(import_module(f"noxyard.ort.{module}"), name)


def __dir__() -> list[str]:
    return __all__
