"""The rules for installing torch, which comes in several builds and brings GPU libraries along.

This module is the `Framework` that `core` gets from the catalog.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from noxyard.core.facts import Machine
from noxyard.core.settings import SHARED_MEMORY
from noxyard.core.steps import Hint

NAME = "torch"
NEVER_CUT_OFF: Sequence[str] = ("torch", "torchaudio", "torchvision", "triton")
DEPENDENCIES: Sequence[str] = (
    "filelock",
    "fsspec",
    "jinja2",
    "networkx",
    "setuptools",
    "sympy",
    "typing-extensions",
)
HINTS: Sequence[Hint] = (
    Hint(r"unable to (write|allocate).*</torch_", SHARED_MEMORY),
    Hint(
        "Failed to fetch.*download.pytorch.org",
        "PyTorch's index is out of reach. Put its wheel in a folder, and set packages.find_links.",
    ),
)


def includes(name: str) -> bool:
    """Return whether a package is part of torch, or one of the GPU libraries that come with it."""
    return bool(re.fullmatch(r"torch(audio|vision)?|(pytorch-)?triton.*|(nvidia|cuda)-.+", name))


def companions(names: Collection[str]) -> set[str]:
    """Return the packages among `names`, such as torchvision, that must fit torch's build."""
    return {name for name in names if name.startswith("torch") and includes(name)}


def build_flag(build: str) -> str:
    """Return the option with which uv takes torch from PyTorch's index of that build."""
    return f"--torch-backend={build}"


def is_in(folders: Iterable[Path], build: str, python: str, wanted: Sequence[str]) -> bool:
    """Return whether a folder has that build of torch, in a version that all of `wanted` allow."""
    from packaging.requirements import InvalidRequirement, Requirement

    tag = "cp" + "".join(python.split(".")[:2])
    pattern = f"torch-*+{build}-{tag if tag[2:].isdigit() else '*'}-*.whl"
    versions = [file.name.split("-")[1] for folder in folders for file in folder.glob(pattern)]
    try:
        limits = [Requirement(each).specifier for each in wanted]
    except InvalidRequirement:
        limits = []
    return any(all(limit.contains(each, True) for limit in limits) for each in versions)


def gpu_libraries(machine: Machine) -> list[Path]:
    """Return the folders of the CUDA libraries that came with the machine's torch."""
    return [each for at in machine.folders for each in sorted(Path(at).glob("nvidia/*/lib"))]


def has_cuda(machine: Machine) -> bool:
    """Return whether the machine's Python has a CUDA build of torch."""
    packages = machine.packages
    # PyPI's builds name no CUDA in their version, but bring its runtime along.
    runtime = any(name.startswith("nvidia-cuda-runtime") for name in packages)
    return "torch" in packages and (runtime or "+cu" in packages["torch"])
