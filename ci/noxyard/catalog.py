"""The table of contents: where the built-in sessions, settings tables and upstream projects live.

It names modules as text, so that none is imported until it is used, and so that `core` can reach
what the upstream packages contribute without knowing them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from noxyard.core.environments.venvs import Framework


class Upstream(NamedTuple):
    """What an upstream project's package contributes to every plan, a team's own too."""

    source: str
    """The name of its checkout in `[sources]`."""
    variables: Mapping[str, str] = {}
    """Every step gets these, with the user's own value where one is set."""
    pass_env: tuple[str, ...] = ()
    """Patterns for the user's variables that change its results. They are inputs of host steps."""
    model_suffixes: tuple[str, ...] = ()
    """The suffixes of models. A model is recorded with the files next to it that a step reads."""
    data_suffixes: tuple[str, ...] = ()
    """The suffixes of data files, which reports may copy and `reproduce` may use."""


class Entry(NamedTuple):
    module: str
    """The module below `noxyard` that has a pipeline or a tool with the session's name."""
    summary: str
    variants: tuple[str, ...] = ()


SESSIONS = {
    "build_wheel_cuda": Entry("pipelines.ort_build", "Build ONNX Runtime's CUDA wheel."),
    "build_wheel_cpu": Entry("pipelines.ort_build", "Build ONNX Runtime's CPU wheel."),
    "ort_build": Entry("pipelines.ort_build", "Build any configuration of ONNX Runtime."),
    "ort_tests": Entry("pipelines.ort_tests", "Run the checkout's own C++ and Python tests."),
    "smoke": Entry("pipelines.smoke", "Run a small model on a wheel, in a clean environment."),
    "run_model": Entry("pipelines.run_model", "Run an ONNX model on a wheel, and check it."),
    "compare": Entry("pipelines.compare", "Time a wheel against another, operator by operator."),
    "bisect": Entry("tools.bisect", "Find the release or commit where a session changes."),
    "triage": Entry("tools.triage.session", "Find a model's faulty nodes, optimizer and release."),
    "whisper": Entry("pipelines.whisper", "Convert Whisper, transcribe speech, check the words."),
    "llama2": Entry(
        "pipelines.llama2", "Convert Llama and compare it with PyTorch.", ("fp16", "fp32", "int4")
    ),
    "stable_diffusion": Entry("pipelines.stable_diffusion", "Draw an image and check it."),
    "webgpu_native": Entry("pipelines.webgpu_native", "Run ExecuTorch's native WebGPU tests."),
    "directml_deps": Entry("pipelines.directml", "Stage the libraries that DirectML builds need."),
    "directml": Entry("pipelines.directml", "Build and test onnxruntime-genai on DirectML."),
    "migraphx_bench": Entry("pipelines.migraphx_bench", "Benchmark, store and judge the results."),
    "bench_report": Entry("pipelines.migraphx_bench", "Judge the newest benchmark by its history."),
    "package_matrix": Entry("tools.package_matrix", "Print the release matrix."),
    "package": Entry("pipelines.release", "Build and smoke-test the release wheels."),
    "release_check": Entry(
        "pipelines.release", "Check that the release wheels are complete and valid."
    ),
    "publish": Entry("pipelines.release", "Check the release wheels, then upload them."),
    "ci": Entry("tools.ci", "Write the GitHub Actions and Azure Pipelines files."),
    "ci_check": Entry("tools.ci", "Fail if the generated CI files are out of date."),
    "doctor": Entry("tools.doctor", "Say what this machine can run, and how to get the rest."),
    "reproduce": Entry("tools.reproduce", "Run a red CI job again, from its reports."),
    "runs": Entry("tools.runs", "List recent runs, or show one's logs or report."),
    "clean": Entry("tools.clean", "Show what noxyard keeps, and remove it on request."),
}

PARALLEL = {
    *("build_wheel_cuda", "build_wheel_cpu", "ort_build", "ort_tests", "smoke", "run_model"),
    *("whisper", "llama2", "stable_diffusion", "webgpu_native"),
}
"""The sessions that `nox -j` may run together. The others time things, or need another's output."""

TABLES = {
    "bench": "pipelines.migraphx_bench",
    "bisect": "tools.bisect",
    "build": "ort.builds.settings",
    "builds": "ort.builds.settings",
    "ci": "tools.ci",
    "clean": "tools.clean",
    "compare": "ort.diagnose.compare",
    "directml": "pipelines.directml",
    "downloads": "core.network.download",
    "llama2": "pipelines.llama2",
    "machines": "tools.remote.connection",
    "ort_tests": "pipelines.ort_tests",
    "package": "pipelines.release",
    "release": "pipelines.release",
    "reproduce": "tools.reported",
    "run_model": "ort.diagnose.model",
    "smoke": "pipelines.smoke",
    "stable_diffusion": "pipelines.stable_diffusion",
    "triage": "tools.triage.session",
    "webgpu": "pipelines.webgpu_native",
    "whisper": "pipelines.whisper",
}
"""The module whose import declares each table. Those in `settings` are always there."""

UPSTREAMS = ("ort", "executorch", "genai")
"""Each of these packages has an `_UPSTREAM`. Every run reads it, so they import nothing else."""

FRAMEWORK = "ml.torch"
"""The module with the rules for installing the machine learning framework."""

OWN: dict[str, Any] = {}
"""The pipelines that the noxfile itself registered, by name."""

RENAMED: dict[str, str] = {}
"""The name in nox of each built-in session whose own name a session of the noxfile has taken."""


def nox_name(session: str) -> str:
    """Return the name by which nox knows a built-in session, or a pipeline of the noxfile."""
    return RENAMED.get(session, session)


def nox_call(session: str) -> str:
    """Return the command for a built-in session, for a message that recommends it."""
    return f"nox -s {nox_name(session)}"


def load(session: str) -> Any:
    """Return a session's pipeline or tool. The noxfile's own comes before a built-in one."""
    return OWN.get(session) or load_builtin(session)


def load_builtin(session: str) -> Any:
    return getattr(import_module(f"noxyard.{SESSIONS[session].module}"), session)


@functools.cache
def upstreams() -> tuple[Upstream, ...]:
    return tuple(import_module(f"noxyard.{package}")._UPSTREAM for package in UPSTREAMS)


def framework() -> Framework:
    return cast("Framework", import_module(f"noxyard.{FRAMEWORK}"))
