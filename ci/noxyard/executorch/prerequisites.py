"""What a host needs for Google's build of Dawn: a recent libstdc++ and the Vulkan loader."""

from __future__ import annotations

import ctypes
import re
import shlex
import subprocess
from pathlib import Path

from noxyard.core.facts import DescribedFacts
from noxyard.core.plan import Plan
from noxyard.core.references import Checkout
from noxyard.executorch.webgpu import DEPS, GET_LIBSTDCXX, GET_LOADER

VULKAN_LOADER = "libvulkan.so.1"


def check_host(plan: Plan, source: Checkout, *, own_dawn: bool) -> None:
    """Fail preflight if the host lacks what the checkout's script would install as root."""
    if plan.facts.system != "linux" or isinstance(plan.facts, DescribedFacts):
        return
    script = source.read_text(DEPS) or ""
    if "libvulkan" in script:
        try:
            ctypes.CDLL(VULKAN_LOADER)
        except OSError:
            plan.lack(f"Dawn needs {VULKAN_LOADER}, which does not load here.", GET_LOADER)
    needed = re.search(r"GLIBCXX_[\d.]*\d", script)
    if needed and not own_dawn:
        library = _libstdcxx(plan.facts.variable("CXX") or "c++")
        if library and needed[0].encode() not in library.read_bytes():
            plan.lack(f"Dawn needs {needed[0]}, which {library} lacks.", GET_LIBSTDCXX)


def _libstdcxx(compiler: str) -> Path | None:
    """Return the library that `compiler` links with, or None if it does not say."""
    try:
        argv = [*shlex.split(compiler), "-print-file-name=libstdc++.so"]
        file = Path(subprocess.check_output(argv, text=True, timeout=60).strip())
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    if not file.is_absolute() or not file.is_file():
        return None
    with file.open("rb") as stream:  # Red Hat's toolsets have a linker script there.
        return file.resolve() if stream.read(4) == b"\x7fELF" else None
