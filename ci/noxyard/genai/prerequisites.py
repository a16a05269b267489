"""What a Windows machine needs to build a checkout: CMake, NuGet and the Spectre libraries."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from noxyard.core.facts import DescribedFacts
from noxyard.core.plan import Plan
from noxyard.core.references import Checkout

_BUILD_FILES = ("CMakeLists.txt", "cmake/presets/CMakeWinConfigPresets.json")
_GET_CMAKE = "Put CMake 3.31 first on the PATH: `uv tool install cmake==3.31.6` installs it."


def check_machine(plan: Plan, source: Checkout, cmake_args: Sequence[str]) -> None:
    """Fail preflight for each prerequisite that the checkout has and this machine lacks."""
    facts = plan.facts
    if facts.system != "windows" or isinstance(facts, DescribedFacts):
        return
    text = "\n".join([*(source.read_text(name) or "" for name in _BUILD_FILES), *cmake_args])
    wants_nuget = "find_program(NUGET_PATH" in text and "-DNUGET_PATH" not in text
    if wants_nuget and not facts.which("nuget"):
        plan.lack(
            "This checkout's build needs nuget.exe, which is not on the PATH.",
            "Install it with `winget install Microsoft.NuGet`.",
        )
    if "/Qspectre" in text and not _has_spectre_libraries(plan):
        plan.lack(
            "No Visual Studio here has the Spectre-mitigated libraries for x64.",
            "In the Visual Studio Installer, add the component"
            " Microsoft.VisualStudio.Component.VC.Runtimes.x86.x64.Spectre.",
        )
    cmake = facts.which("cmake")
    found = re.search(r"version (\d+)\.(\d+)", _output(cmake, "--version")) if cmake else None
    if found is None:
        return
    version = int(found[1]), int(found[2])
    if version < (3, 26):
        plan.lack(f"The build needs CMake 3.26, and {cmake} is {found[0]}.", _GET_CMAKE)
    # pybind11 2.10 asks for the policies of CMake 3.4, which CMake 4 has dropped.
    old = re.search(r"(?m)^pybind11;.*/v2\.10\.", source.read_text("cmake/deps.txt") or "")
    policy = "CMAKE_POLICY_VERSION_MINIMUM"
    if version >= (4, 0) and old and policy not in text:
        plan.lack(f"This checkout needs a CMake below 4, and {cmake} is {found[0]}.", _GET_CMAKE)


def _has_spectre_libraries(plan: Plan) -> bool:
    programs = plan.facts.variable("ProgramFiles(x86)")
    vswhere = Path(programs, "Microsoft Visual Studio/Installer/vswhere.exe")
    said = _output(vswhere, "-products", "*", "-utf8", "-property", "installationPath")
    folders = map(Path, said.splitlines())
    return any(any(folder.glob("VC/Tools/MSVC/*/lib/spectre/x64")) for folder in folders)


def _output(*argv: str | Path) -> str:
    try:
        return subprocess.check_output(argv, timeout=60).decode("utf-8", "replace")
    except (OSError, subprocess.SubprocessError):
        return ""
