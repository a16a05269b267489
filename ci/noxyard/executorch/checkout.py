"""An ExecuTorch checkout: its three scripts, and the pins that they hold."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from noxyard.core.files import refuse_characters
from noxyard.core.plan import CheckoutKind, Plan
from noxyard.core.references import Checkout, Ref, input_ref
from noxyard.core.steps import Hint

SETUP = ".ci/scripts/setup-linux.sh"
DEPS = ".ci/scripts/setup-webgpu-linux-deps.sh"
TESTS = "backends/webgpu/scripts/test_webgpu_native_ci.sh"
BUILD_FOLDERS = ("cmake-out", "cmake-out-webgpu-dawn-ci", "pip-out")
EXECUTORCH = CheckoutKind(
    "executorch", "ExecuTorch", (SETUP,), submodules=True, folder="executorch"
)

DAWN_PINS = ("DAWN_TAG", "DAWN_REV", "DAWN_SHA256")
SWIFTSHADER_PINS = ("SWIFTSHADER_REV",)
TEST_SWITCHES = ("GTEST_FILTER", "WEBGPU_TEST_HEAVY", "WEBGPU_TIMESTAMP_QUERY")
"""The user's variables that choose which cases run."""

HINTS = (
    Hint(
        r"GLIBCXX_3\.4\.\d+' not found|undefined reference to .*_M_replace_cold",
        "Dawn needs the libstdc++ of GCC 13 or newer. Install it, or use --runner docker.",
    ),
    Hint(
        r"libvulkan\.so|Couldn't load Vulkan",
        "Install the Vulkan loader (libvulkan1 on Debian and Ubuntu), or use --runner docker.",
    ),
    Hint(r"no version of torch", "The checkout's pin of torch has no release. Set webgpu.torch."),
    Hint(
        r"\(constraint\) torch==",
        "A package that ExecuTorch installs needs another torch than the pin. Set webgpu.torch.",
    ),
)


def check(plan: Plan, source: Checkout) -> None:
    """Fail preflight when a script or a submodule is missing, or a folder's name will not do."""
    if plan.runner == "host":
        folders = (source.path, plan.inputs.workdir, plan.inputs.cache_dir)
        refuse_characters(":;", "PATH, LD_LIBRARY_PATH or CMake would split it there", *folders)
    if source.path is None:
        return
    insists = "directory named exactly" in (source.read_text("CMakeLists.txt") or "")
    if insists and plan.runner == "host" and source.path.name != EXECUTORCH.folder:
        plan.lack(
            f"ExecuTorch builds only in a folder named executorch, and {source.path} is not.",
            "Rename the folder, or use --runner docker.",
        )
    for script in (DEPS, TESTS):
        if not source.exists(script):
            plan.lack(
                f"This ExecuTorch checkout has no {script}.",
                "Use a revision that has the native WebGPU tests.",
            )
    modules = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", source.read_text(".gitmodules") or "")
    if empty := [name for name in modules if not any((source.path / name).glob("*"))]:
        plan.lack(
            f"These submodules of {source.path} are not checked out: {', '.join(empty)}.",
            "Run `git submodule update --init --recursive` there.",
        )


def torch_requirement(source: Checkout) -> str:
    """The checkout's pin of torch as a requirement, or "" if it has none."""
    text = source.read_text("torch_pin.py") or ""
    pin = re.search(r"""(?m)^TORCH_VERSION\s*=\s*["']([\w.]+)""", text)
    return f"torch=={pin[1]}" if pin else ""


def pythons(source: Checkout) -> str:
    """The versions of Python that the checkout accepts, as a specifier."""
    text = source.read_text("pyproject.toml") or ""
    stated = re.search(r"""(?m)^requires-python\s*=\s*["']([^"']+)""", text)
    return stated[1] if stated else ">=3.10"


def users_path(plan: Plan, variable: str) -> Path | None:
    value = plan.facts.variable(variable)
    return (plan.inputs.invoked_from / value).resolve() if value else None


def users_dawn(plan: Plan) -> Ref | None:
    """The folder that DAWN_PREBUILT_DIR names. The script downloads into it if it has no Dawn."""
    folder = users_path(plan, "DAWN_PREBUILT_DIR")
    if folder is None:
        return None
    plan.note(f"Dawn comes from DAWN_PREBUILT_DIR, {folder}.")
    filled = (folder / "lib64/cmake/Dawn").is_dir()
    return input_ref(folder) if filled else plan.folder(folder, writable=True)


def overrides(plan: Plan) -> dict[str, str]:
    """The pins that the user's variables replace, as the script lets them."""
    names = (*DAWN_PINS, *SWIFTSHADER_PINS)
    return {name: value for name in names if (value := plan.facts.variable(name))}


def pinned_cache(
    plan: Plan, source: Checkout, name: str, pins: tuple[str, ...], built_in: object = None
) -> Ref:
    """A cache for each value of `pins`. The script reuses any folder, whatever it came from."""
    script = source.read_text(DEPS) or ""
    values = [overrides(plan).get(pin) or _default(script, pin) or script for pin in pins]
    digest = hashlib.sha256(repr((values, built_in)).encode()).hexdigest()
    return plan.cache(f"{name}-{digest[:12]}")


def _default(script: str, variable: str) -> str:
    """The literal value in `NAME=value` or `NAME="${NAME:-value}"`."""
    assignment = rf"""(?m)^\s*(?:export )?{variable}="?(?:\$\{{{variable}:-)?([\w.+-]+)\}}?"?\s"""
    return " ".join(re.findall(assignment, script))


def caches_gone(caches: Mapping[str, Path]) -> str:
    """Why the `deps` step must run again, or "". Its remembered exports point into `caches`."""
    gone = [name for name, cache in caches.items() if not (cache / "complete").exists()]
    return f"the cache has no {' or '.join(gone)}" if gone else ""
