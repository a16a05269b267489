"""Names execution providers, and reads the setting that adds one from a plugin."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement

from noxyard.core.settings import Location
from noxyard.errors import NoxyardError, did_you_mean

_SUFFIX = "ExecutionProvider"
_SPELLINGS = (
    *("ACL", "Azure", "CANN", "CoreML", "CPU", "CUDA", "Dml", "Dnnl", "MIGraphX", "Nnapi"),
    *("NvTensorRTRTX", "OpenVINO", "QNN", "Rknpu", "ROCM", "Tensorrt", "VitisAI", "VSINPU"),
    *("WebGpu", "Xnnpack"),
)
PROVIDERS = {each.lower(): each + _SUFFIX for each in _SPELLINGS}
"""How ONNX Runtime spells its own providers. The launcher looks any other name up in the wheel."""


def _stem(name: str) -> str:
    return name.lower().removesuffix(_SUFFIX.lower())


def short_name(name: str) -> str:
    """Return `cuda` for `CUDA` or `CUDAExecutionProvider`. An unknown name stays as it is."""
    name = name.strip()
    if not re.fullmatch(r"\w+", name):
        raise NoxyardError(
            f"{name!r} is not a provider's name.", "Name one, such as cpu, cuda or openvino."
        )
    return _stem(name) if _stem(name) in PROVIDERS else name


def full_name(name: str) -> str:
    """Return the name to give to `InferenceSession` in a program that the launcher starts."""
    return PROVIDERS.get(short_name(name), name)


if TYPE_CHECKING:
    Provider = str
else:

    class Provider(str):
        """This is the type of a `provider` setting. Its value is the text from `short_name`."""

        plain_form = r"\w+"
        """`reproduce` accepts any value of this form from an untrusted record: it loads no code."""

        def __new__(cls, name):
            return short_name(name)


def needs_cuda_wheel(provider: str, plugin: str = "") -> bool:
    return not plugin and _stem(provider) in ("cuda", "tensorrt")


def needs_gpu(provider: str) -> bool:
    """Return whether the provider runs on an NVIDIA GPU, the only kind that a step can ask for."""
    return _stem(provider) in ("cuda", "tensorrt", "nvtensorrtrtx")


def choices(wanted: str, available: list[str]) -> str:
    """List the available providers by their short names, with the nearest to `wanted`."""
    names = [_stem(each) for each in available]
    return f"It has {', '.join(names) or 'none'}. {did_you_mean(_stem(wanted), names)}".strip()


@dataclass(frozen=True)
class Plugin:
    """A plugin is a provider's library, given as a file or inside a Python package."""

    library: Path | None = None
    package: str = ""
    """The name of the Python distribution that holds the library."""
    installs: tuple[str | Path, ...] = ()

    @classmethod
    def named(cls, text: str | Path, provider: str) -> Plugin | None:
        """Read a `plugin` setting: a requirement, a wheel or a library file."""
        if not text:
            return None
        if short_name(provider) == "cpu":
            raise NoxyardError(
                f"The provider is cpu, so the plugin {text} would not be tested.",
                "Name the plugin's provider with --provider.",
            )
        is_file = isinstance(text, Path) or Location(text).path
        if is_file or re.fullmatch(r"[^@:]*\.(whl|dll|dylib|so[.\d]*)", str(text)):
            if not (path := Path(text)).is_file():
                raise NoxyardError(f"There is no file {path}.", "Check the plugin's path.")
            if path.suffix == ".whl":
                return cls(package=path.name.partition("-")[0], installs=(path,))
            return cls(library=path)
        try:
            return cls(package=Requirement(str(text)).name, installs=(str(text),))
        except InvalidRequirement:
            raise NoxyardError(
                f"The plugin {text} is neither a file nor a package.",
                "Name its library, its wheel, or a package such as onnxruntime-ep-webgpu.",
            ) from None

    @property
    def launch_options(self) -> list[str | Path]:
        if self.library:
            return ["--plugin-library", self.library]
        return ["--plugin-package", self.package]
