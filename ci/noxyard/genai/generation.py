"""Generation through the built wheel: the runtime that it loads, and the verdict on its tokens."""

from __future__ import annotations

import shutil
from pathlib import Path

from noxyard.core.steps import Hint
from noxyard.core.verdict import Context, Verdict, read_findings

HINTS = (
    Hint(
        r"(?i)887A0004|DXGI_ERROR_UNSUPPORTED|no .*adapters?\b",
        "DirectML found no device. It needs a GPU with a Direct3D 12 driver.",
    ),
)


def package_runtime(ctx: Context, libraries: Path) -> None:
    """Lay the libraries out as the package `onnxruntime`, which is where the wheel looks."""
    shutil.copytree(libraries, ctx.out / "onnxruntime/capi")
    (ctx.out / "onnxruntime/__init__.py").touch()


def judge(file: Path, device: str) -> Verdict:
    """Pass if the model was on `device`, and generated the same tokens as NumPy."""
    found = read_findings(file, "device", "tokens", "expected")
    tokens, expected = found["tokens"], found["expected"]
    if found["device"] != device:
        return Verdict(
            False,
            f"The model ran on {found['device']}, not on {device}. Check the build's options.",
        )
    if not tokens or tokens != expected:
        return Verdict(
            False,
            f"{device} generated {tokens}, and NumPy {expected}. Try another driver or"
            " directml.ort.version, to tell their faults from the checkout's.",
        )
    return Verdict(True, f"{device} generated the same {len(tokens)} tokens as NumPy.")
