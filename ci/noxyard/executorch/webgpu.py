"""Sets up the WebGPU tests of ExecuTorch and of Dawn, and judges their results."""

from __future__ import annotations

import ctypes
import hashlib
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from noxyard.core.facts import DescribedFacts
from noxyard.core.files import read_own_json, refuse_characters
from noxyard.core.plan import CheckoutKind, Plan
from noxyard.core.references import Checkout, Ref, input_ref
from noxyard.core.steps import Hint
from noxyard.core.text import plural
from noxyard.core.verdict import Case, Measure, Table, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ml import gtest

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

VULKAN_LOADER = "libvulkan.so.1"
GET_LIBSTDCXX = "Install the libstdc++ of GCC 13 or newer, or use --runner docker."
GET_LOADER = "Install the Vulkan loader (libvulkan1 on Debian and Ubuntu), or use --runner docker."
HINTS = (
    Hint(r"GLIBCXX_3\.4\.\d+' not found|undefined reference to .*_M_replace_cold", GET_LIBSTDCXX),
    Hint(r"libvulkan\.so|Couldn't load Vulkan", GET_LOADER),
    Hint(r"no version of torch", "The checkout's pin of torch has no release. Set webgpu.torch."),
    Hint(
        r"\(constraint\) torch==",
        "A package that ExecuTorch installs needs another torch than the pin. Set webgpu.torch.",
    ),
)


def check_checkout(plan: Plan, source: Checkout) -> None:
    """Fail preflight if a script or a submodule is missing, or a folder's name breaks the build."""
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


def torch_requirement(source: Checkout) -> str:
    """Return the checkout's pin of torch as a requirement, or "" if it has none."""
    text = source.read_text("torch_pin.py") or ""
    pin = re.search(r"""(?m)^TORCH_VERSION\s*=\s*["']([\w.]+)""", text)
    return f"torch=={pin[1]}" if pin else ""


def pythons(source: Checkout) -> str:
    """Return the versions of Python that the checkout accepts, as a specifier."""
    text = source.read_text("pyproject.toml") or ""
    stated = re.search(r"""(?m)^requires-python\s*=\s*["']([^"']+)""", text)
    return stated[1] if stated else ">=3.10"


def users_path(plan: Plan, variable: str) -> Path | None:
    value = plan.facts.variable(variable)
    return (plan.inputs.invoked_from / value).resolve() if value else None


def users_dawn(plan: Plan) -> Ref | None:
    """Return the folder that DAWN_PREBUILT_DIR names. It is writable until it holds Dawn."""
    folder = users_path(plan, "DAWN_PREBUILT_DIR")
    if folder is None:
        return None
    plan.note(f"Dawn comes from DAWN_PREBUILT_DIR, {folder}.")
    filled = (folder / "lib64/cmake/Dawn").is_dir()
    return input_ref(folder) if filled else plan.folder(folder, writable=True)


def overridden_pins(plan: Plan) -> dict[str, str]:
    """Return the pins that the user has replaced through environment variables."""
    names = (*DAWN_PINS, *SWIFTSHADER_PINS)
    return {name: value for name in names if (value := plan.facts.variable(name))}


def pinned_cache(
    plan: Plan, source: Checkout, name: str, pins: tuple[str, ...], built_in: object = None
) -> Ref:
    """Return a cache folder for these `pins`. The script would reuse one made for other pins."""
    script = source.read_text(DEPS) or ""
    values = [overridden_pins(plan).get(pin) or _default(script, pin) or script for pin in pins]
    digest = hashlib.sha256(repr((values, built_in)).encode()).hexdigest()
    return plan.cache(f"{name}-{digest[:12]}")


def _default(script: str, variable: str) -> str:
    """Return the literal value in `NAME=value` or `NAME="${NAME:-value}"`."""
    assignment = rf"""(?m)^\s*(?:export )?{variable}="?(?:\$\{{{variable}:-)?([\w.+-]+)\}}?"?\s"""
    return " ".join(re.findall(assignment, script))


def caches_gone(caches: Mapping[str, Path]) -> str:
    """Return why the `deps` step must run again, or "". Its exports point into `caches`."""
    gone = [name for name, cache in caches.items() if not (cache / "complete").exists()]
    return f"the cache has no {' or '.join(gone)}" if gone else ""


# The verdict on ExecuTorch's native WebGPU tests, whose script exits 0 when it skips them.
#
# scripts/webgpu/mark_tests.sh adds a line before and after each test program.

SCRIPT = "test script"
NO_CASE = "it ran no case"
UPSTREAM_SKIPS = (
    # SwiftShader lacks a feature, or has low limits.
    "adapter lacks *",
    "*timestamp* unavailable",
    "*shader-f16*",
    "* limits unavailable",
    # ExecuTorch's script does not set a variable.
    "WEBGPU_TEST_UPDATE_CACHE_MODEL not set",
    "WEBGPU_TEST_SYMINT_BLOB not set",
    "*WEBGPU_TEST_HEAVY*",
    "heavy case, *",
)
"""These are the reasons for which cases are skipped in ExecuTorch's own passing CI run."""


def upstream_skips(source: Checkout, patterns: Sequence[str]) -> list[str]:
    """Return `patterns` without those about a missing variable that the checkout's script sets."""
    script = re.sub(r"(?m)^\s*#.*", "", source.read_text(TESTS) or "")
    # The script may assign WEBGPU_TEST_NAME or just NAME. Either shows that it has the model.
    names = re.findall(r"\b(?:WEBGPU_TEST_)?(\w+)=", script)
    given = {f"WEBGPU_TEST_{name} not set" for name in names}
    return [pattern for pattern in patterns if pattern not in given]


_TARGET = r"webgpu_\w*test\b"
_STARTED = re.compile(rf"--- ({_TARGET}) starts$")
_ENDED = re.compile(rf"--- {_TARGET} exited (\d{{1,3}}) after (-?\d{{1,18}}) ms$")
_BUILT = re.compile(rf"built ({_TARGET})$")
_NOT_RUN = re.compile(rf"\((?=.*skipping).*?({_TARGET})")
_WARNING = re.compile(r"WARN: (?:(\S+) export failed|([^;(]*))")
_SKIPS_A_TEST = re.compile(r"skipping (\w+) native test")
_CLOSING = "all run targets passed"
_DEVICE = "WebGPU device acquired"
_NO_DEVICE = "no WebGPU device"
_GOOGLETEST = re.compile(r"\[=+\] Running \d+ tests? from")


@dataclass
class _Run:
    """Holds one run of a test program. Its status is None if the script ended before it did."""

    name: str
    lines: list[str] = field(default_factory=list)
    status: int | None = None
    seconds: float = 0.0

    def cases(self) -> Iterator[Case]:
        inner = list(gtest.cases_in(self.lines))
        said = [line for line in self.lines if line.startswith("SKIP")]
        if self.status != 0 or any(case.status == "failed" for case in inner):
            detail = "\n".join(self.lines[-gtest.DETAIL_LINES :]).strip()
            yield Case(self.name, "failed", self.seconds, detail)
        elif said and not inner and not any(_DEVICE in line for line in self.lines):
            # Every test program exits 0 when it finds no device.
            reason = _reason(said[0])
            detail = reason if _NO_DEVICE in reason else f"{_NO_DEVICE}: {reason}"
            yield Case(self.name, "skipped", self.seconds, detail)
        elif not inner and any(map(_GOOGLETEST.search, self.lines)):
            yield Case(self.name, "skipped", self.seconds, NO_CASE)
        else:
            passed = sum(case.status == "passed" for case in inner)
            if passed or not inner:
                yield Case(
                    self.name, "passed", self.seconds, plural(passed, "case") if inner else ""
                )
            for reason in dict.fromkeys(map(_reason, said)):
                yield Case(f"{self.name}: {reason}", "skipped", detail=reason)
        for case in inner:
            if case.status != "passed":
                detail = _reason(case.detail) if case.status == "skipped" else case.detail
                yield Case(f"{self.name}: {case.name}", case.status, case.seconds, detail)


def _reason(said: str) -> str:
    """Return a skip's reason, without the `SKIP:` or the `FILE:LINE: Skipped` before it."""
    return " ".join(re.split(r"(?m)\ASKIP\S* |: Skipped$", said, maxsplit=1)[-1].split())


def judge_native_tests(log: Path, allow_skips: Sequence[str], status: int = 0) -> Verdict:
    """Pass if at least one test passed, none failed, and `allow_skips` covers every skip."""
    cases = cases_in(gtest.lines_of(log), status)
    failed = [case.name for case in cases if case.status == "failed"]
    skipped = [case for case in cases if case.status == "skipped"]
    refused = [case for case in skipped if not any(_allows(each, case) for each in allow_skips)]
    if failed:
        summary = f"Failed: {', '.join(failed)}."
    elif deviceless := [case.name for case in refused if _NO_DEVICE in case.detail]:
        summary = (
            f"There was {_NO_DEVICE} for {', '.join(deviceless)}. Check the Vulkan loader and"
            " SwiftShader: webgpu.allow_skips accepts this only for a test that it names."
        )
    elif len(skipped) == len(cases):
        summary = "No native test ran a case to its end."
    elif refused:
        summary = (
            f"Skipped: {', '.join(case.name for case in refused)}."
            " To accept a skip, add its name or its reason to webgpu.allow_skips."
        )
        if any(case.name == "dynamic_shape export" for case in refused):
            summary += (
                " In ExecuTorch v1.4.0 and v1.4.1 that export always fails. There, pass"
                " --set webgpu.allow_skips=dynamic_shape, which gives up the dynamic-shape cases."
            )
    elif skipped:
        summary = f"All that ran passed. The table lists {plural(len(skipped), 'allowed skip')}."
    else:
        summary = "Every native test passed."
    rows = tuple(
        (
            case.name,
            case.status,
            f"{case.seconds:.1f}",
            "" if case.status == "failed" else case.detail,
        )
        for case in cases
    )
    table = Table(("test", "result", "seconds", "detail"), rows)
    passed = not failed and not refused and len(skipped) < len(cases)
    return Verdict(passed, summary, cases=cases, table=table)


def cases_in(lines: Iterable[str], status: int = 0) -> tuple[Case, ...]:
    """Read the test script's log, and return a case for each test that it ran or left out."""
    runs: list[_Run] = []
    built: list[str] = []
    left_out: dict[str, str] = {}
    closed = unmarked_cases = False
    for line in lines:
        running = runs[-1] if runs and runs[-1].status is None else None
        if started := _STARTED.search(line):
            runs.append(_Run(started[1]))
        elif running and (ended := _ENDED.search(line)):
            running.lines.append(line[: ended.start()])
            running.status = int(ended[1])
            running.seconds = max(0, int(ended[2])) / 1000
        elif running:
            running.lines.append(line)
        elif target := _BUILT.match(line):
            built.append(target[1])
        else:
            closed = closed or _CLOSING in line
            unmarked_cases = unmarked_cases or bool(_GOOGLETEST.search(line))
            for name in _left_out_by(line):
                left_out.setdefault(name, line)

    cases = [case for run in runs for case in run.cases()]
    for name in built:
        if name in left_out or any(run.name == name for run in runs):
            continue
        if closed and not runs and not unmarked_cases:
            # The script started its programs without our markers, so trust its closing line.
            cases.append(Case(name, "passed"))
        else:
            left_out[name] = "It was built, but never started."
    cases += [Case(name, "skipped", detail=why) for name, why in left_out.items()]
    if (status or not closed) and all(case.status != "failed" for case in cases):
        detail = f"It exited with {status}." if status else f'It never said "{_CLOSING}".'
        cases.append(Case(SCRIPT, "failed", detail=detail))
    return tuple(cases)


def _left_out_by(line: str) -> Iterator[str]:
    if warning := _WARNING.match(line):
        yield f"{warning[1]} export" if warning[1] else warning[2].strip()
        if test := _SKIPS_A_TEST.search(line):
            yield f"webgpu_{test[1]}_test"
    elif target := _NOT_RUN.match(line):
        yield target[1]
    elif line.startswith("SKIP:"):
        yield line.removeprefix("SKIP:").strip()


def _allows(allowed: str, case: Case) -> bool:
    """Return whether `allowed` names a skip, or is a pattern for its name or its reason.

    A test's name, long or short, also stands for its export and for the cases inside it.
    """

    def short(name: str) -> str:
        return re.sub(r"^webgpu_|(_test| export)$", "", name.strip().lower())

    program, _, inner = case.name.partition(": ")
    if short(allowed) in (short(case.name), short(program)):
        return True
    return _NO_DEVICE not in case.detail and any(
        fnmatchcase(text.lower(), allowed.strip().lower())
        for text in filter(None, (case.name, inner, case.detail))
    )


# Dawn in ONNX Runtime's WebGPU build: the Vulkan driver to run it on, and the verdict.

DAWN_PYTHONS = ("3.11", "3.12", "3.13", "3.14")
"""The versions for which all of `DAWN_PACKAGES` have wheels."""
DAWN_PACKAGES = ("onnxruntime-webgpu==1.27.0", "onnx==1.24.0", "numpy==2.4.6")
DAWN_PROVIDER = "WebGpuExecutionProvider"
TOLERANCE = 1e-4

DEBIAN_PACKAGES = "chromium-common libvulkan1"
DEBIAN_SWIFTSHADER = "/usr/lib/chromium/vk_swiftshader_icd.json"
SWIFTSHADERS = (
    DEBIAN_SWIFTSHADER,
    "/usr/lib64/chromium-browser/vk_swiftshader_icd.json",
    "/opt/google/chrome/vk_swiftshader_icd.json",
)
DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")

DAWN_HINTS = (
    Hint(
        r"Failed to get a WebGPU adapter|Couldn't load Vulkan",
        f"Dawn found no Vulkan driver that it accepts. On Debian, install {DEBIAN_PACKAGES}; "
        "elsewhere set webgpu.vulkan_driver to the manifest of SwiftShader or a recent lavapipe, "
        "or use --runner docker.",
    ),
)


def dawn_python(plan: Plan) -> str:
    """Return the host's Python for `DAWN_PACKAGES`: nox's own if it fits, or one on the PATH."""
    fitting = sorted(DAWN_PYTHONS, key=lambda version: version != plan.facts.python)
    found = (version for version in fitting if plan.facts.which(f"python{version}"))
    return plan.fixed_python or next(found, fitting[0])


def vulkan_driver(plan: Plan, chosen: Path | None) -> Path | None:
    """Return the manifest of the driver to use, or None to leave the choice to the system."""
    if chosen:
        refuse_characters(":", "the Vulkan loader would split it there", chosen)
        if not _library_name(chosen):
            raise NoxyardError(
                f"{chosen} is not a Vulkan driver's manifest, which is JSON with ICD.library_path.",
                "Set webgpu.vulkan_driver to a file such as vk_swiftshader_icd.json.",
            )
        return chosen
    if any(map(plan.facts.variable, DRIVER_VARIABLES)):
        return None
    return next(filter(Path.is_file, map(Path, SWIFTSHADERS)), None)


def driver_library(manifest: Path) -> Path | None:
    """Return the driver's library, or None if the manifest leaves it to the search path."""
    file = manifest.parent / _library_name(manifest)
    return file if file.is_file() else None


def _library_name(manifest: Path) -> str:
    entry = read_own_json(manifest).get("ICD")
    return str(entry.get("library_path", "")) if isinstance(entry, dict) else ""


def judge_dawn(file: Path) -> Verdict:
    """Pass if every node ran on WebGPU, and every model agrees with NumPy."""
    models = read_findings(file, "models")["models"]
    errors = tuple(
        Measure(f"{model['name']} error", model["error"], at_most=TOLERANCE) for model in models
    )
    cases = tuple(map(_case, models, errors))
    faults = [f"{case.name}: {case.detail}" for case in cases if case.status == "failed"]
    summary = " ".join(faults) or f"{len(cases)} models ran on WebGPU and agree with NumPy."
    return Verdict(bool(cases) and not faults, summary, errors, cases)


def _case(model: Mapping[str, Any], error: Measure) -> Case:
    if fallen_back := [
        operator for operator, provider in model["nodes"] if provider != DAWN_PROVIDER
    ]:
        fault = f"{', '.join(fallen_back)} fell back to the CPU."
    elif not model["nodes"]:
        fault = "the profile shows no node."
    else:
        fault = "" if error.holds else f"it is {error.value:.3g} away from NumPy."
    return Case(model["name"], "failed" if fault else "passed", model["seconds"], fault)
