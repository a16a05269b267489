"""The GPUs that each release's CUDA wheels serve."""

from __future__ import annotations

from noxyard.core.gpus import GpuCode
from noxyard.ml.gpu_code import Code, compiled_for
from noxyard.ort import releases
from noxyard.ort.release.matrix import Target

_WINDOWS_12 = "52-real;61-real;75-real;86-real;89-real;90-virtual"
_FIRST_13 = "75-real;80-real;86-real;89-real;90-real;100-real;120-real;120-virtual"
# By platform and CUDA's major version, then by the first release with that list. They are read
# from the wheels on PyPI, since upstream's packaging pipelines do not always say what was built.
_PUBLISHED = {
    ("linux-x86_64", 12): {
        (1, 21): "60-real;70-real;75-real;80-real;86-real;90",
        (1, 23): "60-real;70-real;75-real;80-real;86-real;90a-real;90-virtual",
    },
    ("linux-x86_64", 13): {
        (1, 27): _FIRST_13,
        (1, 29): "75-real;80-real;86-real;89-real;90-real;120-real",
    },
    ("linux-arm64", 13): {
        (1, 29): "89-real;90-real;120-real;121-real",
        (1, 32): "87-real;89-real;90-real;100f;110-real;120f",
    },
    ("windows-x86_64", 12): {(1, 21): _WINDOWS_12},
    ("windows-x86_64", 13): {
        (1, 27): _FIRST_13,
        (1, 29): "75-real;80-real;86-real;89-real;90-real;120-real",
        (1, 30): "75-real;80-real;86-real;89-real;90-real;120-real;120-virtual",
        (1, 32): "75-real;80-real;86-real;89-real;120-real;120-virtual",
    },
}
_GPUS = (50, 52, 60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
_FIRST_TO_REWRITE = (1, 23)  # It has cuda_configuration.cmake.


def of(target: Target, release: releases.Minor, cuda: str = "") -> str:
    """Return a target's CMake architectures, or "" if there are none for it with this CUDA."""
    major = releases.release(cuda or releases.row_for(release).published_cuda)[0]
    rows = _PUBLISHED.get((f"{target.os}-{target.arch}", min(max(major, 12), 13)))
    if target.architectures or not rows:
        return target.architectures
    return rows[max((first for first in rows if first <= release), default=min(rows))]


def unserved(code: Code, listed: str, release: releases.Minor) -> list[int]:
    """Return the GPUs that a build for the architectures `listed` serves, and `code` does not."""
    promised = compiled_for(listed.split(";"), adds_ptx=release < _FIRST_TO_REWRITE)
    wanted, found = GpuCode("", "", *promised), GpuCode("", "", *code)
    return [gpu for gpu in _GPUS if wanted.serves(gpu) and not found.serves(gpu)]
