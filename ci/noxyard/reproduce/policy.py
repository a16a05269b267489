"""The allow-lists: what a stranger's record may set unasked. All else needs `reproduce.trust`."""

from __future__ import annotations

import dataclasses
import itertools
import re
import typing
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from noxyard.config import settings
from noxyard.plan import Plan, Step
from noxyard.plan.refs import Ref, script, stand_ins
from noxyard.plan.steps import Command, Gate, Install, MakeImage
from noxyard.reproduce.values import texts

_FLAVOURS = "gpu|directml|qnn|openvino|migraphx|webgpu"
PUBLISHED = rf"(?i)pypi(:latest|:(onnxruntime([-_]({_FLAVOURS}))?==)?\d[\w.]*)?"
"""A REF to one of ONNX Runtime's own projects. Anyone may publish under another name."""

_TABLES_OF_A_RUN = {
    *("bench", "build", "compare", "directml", "llama2", "ort_tests", "package", "packages"),
    *("release", "run_model", "smoke", "sources", "stable_diffusion", "webgpu", "whisper"),
}
_OF_THE_MACHINE = (
    r"build\.(jobs|nvcc_threads|ccache.*|.*_home|mounts)"
    r"|bench\.(keep_images|result.*|machine|accept|token_.*)"
    r"|package\.(.*_home|qnn_sdk|remote_cache)"
    r"|release\.(.*_url|attestations|trusted_publishing)|sources\..*\.path"
)
_NEVER = r"(^|[._])(push|publish|upload|sign|deploy|trust)(es|ing|s)?([._]|$)"
_VERSION, _PATTERNS = r"[\d.]*t?", r"[\w*?:./ -]*"
_TEXTS = {
    "build.architectures": r"[\w.;-]+",
    "build.cuda": _VERSION,
    "build.gcc": _VERSION,
    "build.python": _VERSION,
    "compare.base": PUBLISHED,
    "directml.python": _VERSION,
    "directml.test_filter": _PATTERNS,
    "ort_tests.filter": _PATTERNS,
    "ort_tests.suites": r"\w[\w-]*(/\w[\w-]*)*(\.py)?",
    "package.build_number": _VERSION,
    "package.cuda_version": _VERSION,
    "package.legs": r"[\w*?]+",
    "package.python": _VERSION,
    "release.previous": _VERSION,
    "stable_diffusion.prompt": r"\w.*",
    "webgpu.allow_skips": _PATTERNS,
    "webgpu.python": _VERSION,
}
_INPUT_FILES = (
    *("run_model.file", "run_model.data", "whisper.audio", "whisper.expected"),
    *("stable_diffusion.expected", "stable_diffusion.known_bad"),
)
_DATA_SUFFIXES = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".wav", ".flac", ".mp3", ".ogg", ".png"),
    *(".jpg", ".jpeg", ".npy", ".npz", ".pb", ".onnx", ".ort", ".onnx_data", ".data"),
}
_INTERPRETERS = r"(python|pypy|node|perl|ruby|pwsh|powershell|cmake|make|awk|[a-z]{0,2}sh)[\d.]*"


def belongs_to_the_run(key: str) -> bool:
    """False for a setting of the machine or of where results go, which no record holds or sets."""
    table = key.partition(".")[0]
    ours = table in _TABLES_OF_A_RUN and not re.fullmatch(_OF_THE_MACHINE, key)
    return (ours or is_a_teams(key)) and not re.search(_NEVER, key.partition(".")[2])


def is_a_teams(key: str) -> bool:
    table = settings.TABLES.get(key.partition(".")[0])
    return table is not None and not table.__module__.startswith("noxyard.")


def kinds_in(kind: Any) -> set[Any]:
    """The types of the values in a setting, through lists, mappings and `| None`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is None or origin is Literal:
        return {origin or kind} - {type(None), ...}
    values = inner[1:] if origin.__name__ == "Mapping" else inner
    return {found for each in values for found in kinds_in(each)}


def is_plain(key: str, kind: Any, value: Any) -> bool:
    """A number, a switch or a choice; or a built-in setting's text, in a harmless form."""
    if isinstance(value, dict) and not all(re.fullmatch(r"\w[\w./:-]*", name) for name in value):
        return False
    if kinds_in(kind) <= {bool, int, float, Literal}:
        return True
    form = None if is_a_teams(key) else _TEXTS.get(key)
    return form is not None and all(re.fullmatch(form, each) for each in texts(value))


def are_words(key: str, kind: Any, value: Any) -> bool:
    """A team's text that names no path, URL or option. It is plain if it reaches only gates."""
    words = all(re.fullmatch(r"(\w[\w ,.'!?-]*)?", each) for each in texts(value))
    return is_a_teams(key) and kinds_in(kind) == {str} and not isinstance(value, dict) and words


def differ_only_in_gates(one: Plan, other: Plan) -> bool:
    def without_gates(plan: Plan) -> list[Step]:
        steps = (step for step in plan.steps.values() if not isinstance(step.action, Gate))
        return [dataclasses.replace(step, check=None) for step in steps]

    return without_gates(one) == without_gates(other)


def takes_input_files(key: str, kind: Any) -> bool:
    return kinds_in(kind) == {Path} and (is_a_teams(key) or key in _INPUT_FILES)


def is_data(name: str) -> bool:
    file = PurePosixPath(name.lower())
    lists_packages = re.search(r"requirements|constraints|cmakelists|^package\.json", file.name)
    return file.suffix in _DATA_SUFFIXES and not lists_packages


def runs_any(plan: Plan, paths: Collection[Path]) -> bool:
    """Whether the plan installs, imports, builds an image from or starts one of these files."""
    refs = (ref for step in plan.steps.values() for ref in stand_ins(_code_of(step)))
    roots = (ref.root.path for ref in refs if isinstance(ref, Ref) and ref.root.path)
    return any(root.is_relative_to(path) for root in roots for path in paths)


def _code_of(step: Step) -> list[Any]:
    code = [step.python_path, step.cwd, step.env.get("PATH")]
    if isinstance(step.action, Install | MakeImage):
        return [*code, step.action]
    if not isinstance(step.action, Command):
        return code
    program, *words = step.action.argv
    code += [program, *(b for a, b in itertools.pairwise(words) if a in ("-r", "-f", "-c"))]
    if isinstance(program, str | Path) and re.fullmatch(_INTERPRETERS, Path(program).stem.lower()):
        # What an interpreter runs is its first argument that is no option.
        code += [next((w for w in words if not (isinstance(w, str) and w.startswith("-"))), None)]
        code += words if words[:1] == [script("source.sh")] else []
    return code
