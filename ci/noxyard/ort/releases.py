"""Lists what differs between ONNX Runtime's releases, and reads a checkout's version and flags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from packaging.version import Version

from noxyard.core import frozen
from noxyard.core.gpus import Gpu
from noxyard.core.plan import CheckoutKind, Plan
from noxyard.core.references import Checkout
from noxyard.errors import NoxyardError, did_you_mean


class CudaToolkit(msgspec.Struct, frozen=True):
    """The image and the Python packages that go with one version of CUDA."""

    base_image: str
    """All are Ubuntu 22.04, so that a wheel built in one runs in the model sessions' images."""
    torch_backend: str
    """The name of PyTorch's build for this CUDA, such as `cu126`."""
    libraries: tuple[str, ...] = ()
    """The Python packages that onnxruntime-gpu's extras install, for a host with no toolkit."""


_LIBRARIES_12 = (
    *(f"nvidia-{name}-cu12" for name in ("cuda-nvrtc", "cuda-runtime", "cufft", "curand")),
    "nvidia-cudnn-cu12~=9.0",
)
_LIBRARIES_13 = (
    "nvidia-cuda-nvrtc~=13.0",
    "nvidia-cuda-runtime~=13.0",
    "nvidia-cufft~=12.0",
    "nvidia-curand~=10.0",
    "nvidia-cudnn-cu13~=9.0",
)

TOOLKITS = {
    "11.8": CudaToolkit("nvidia/cuda:11.8.0-cudnn8-devel-ubuntu22.04", "cu118"),
    "12.6": CudaToolkit("nvidia/cuda:12.6.3-cudnn-devel-ubuntu22.04", "cu126", _LIBRARIES_12),
    # PyTorch's cu126 has no code for Blackwell GPUs, which CUDA 12.8 is the first to support.
    "12.8": CudaToolkit("nvidia/cuda:12.8.1-cudnn-devel-ubuntu22.04", "cu128", _LIBRARIES_12),
    "13.0": CudaToolkit("nvidia/cuda:13.0.1-cudnn-devel-ubuntu22.04", "cu130", _LIBRARIES_13),
}


def toolkit_for(cuda: str, gpus: Sequence[Gpu] = ()) -> CudaToolkit:
    """Return the oldest toolkit of the same major version that can run a wheel built for `cuda`."""
    wanted = Version(cuda)
    if wanted.major == 12 and any((gpu.architecture or 0) >= 100 for gpu in gpus):  # Blackwell.
        wanted = max(wanted, Version("12.8"))
    known = [each for each in TOOLKITS if Version(each).major == wanted.major] or list(TOOLKITS)
    return TOOLKITS[next((each for each in known if Version(each) >= wanted), known[-1])]


# What differs between ONNX Runtime's releases: one row for each minor release.
#
# Each row names only what changed from the row before, with the evidence. The versions, dates,
# Pythons and macOS targets are those of the wheels on PyPI. When a release comes out, add its row
# and run the lite sessions on it: `python -m tests.ort.grid --releases 1.NN`.

Minor = tuple[int, int]


@frozen
class Toolchain:
    """The defaults for building a release from its source."""

    cuda: str
    gcc: str
    python: str
    flags: tuple[str, ...] = ()
    """More arguments that build.py needs with this compiler."""


class ReleaseRow(msgspec.Struct, frozen=True):
    """What noxyard knows about one minor release."""

    version: Version
    """The newest patch release."""
    date: str
    """The day on which it was published."""
    wheel_pythons: tuple[str, ...]
    """The Pythons that it is published for. A `t` marks a free-threaded one, on Linux only."""
    pythons: tuple[str, ...]
    """The Pythons for which it and all of its pins have wheels. We test with the first."""
    pins: tuple[str, ...]
    """The packages that the lite sessions install for this release, besides the common ones."""
    published_cuda: str
    """The CUDA that onnxruntime-gpu on PyPI was built with, as its own build information says."""
    macos: str
    """The oldest macOS that the published wheels run on."""
    toolchain: Toolchain
    llama_pins: tuple[str, ...] = ()
    """The packages that `llama2` installs in place of `pins` or the checkout's requirements."""
    unlisted: tuple[str, ...] = ()
    """The packages that its tools import, although their requirements files leave them out."""
    lacks_export_patches: bool = False
    """The wheel leaves out `models.torch_export_patches`, which its Llama converter imports."""

    @property
    def minor(self) -> Minor:
        return minor_of(self.version)


def minor_of(version: Version | Minor) -> Minor:
    return (version.major, version.minor) if isinstance(version, Version) else version


_FIRST = ReleaseRow(
    Version("1.21.1"),
    "2025-04-18",
    wheel_pythons=("3.10", "3.11", "3.12", "3.13", "3.13t"),
    pythons=("3.11", "3.12", "3.10"),
    # Upstream's limit is 4.42.4. With 4.44.2, Whisper converts to a model that talks nonsense.
    pins=("transformers==4.41.2", "onnx==1.17.0"),
    published_cuda="12.2",
    macos="13.0",
    toolchain=Toolchain(cuda="11.8", gcc="11", python="3.10"),  # As in upstream's own pipeline.
)
_CHANGES: dict[tuple[str, str], dict[str, Any]] = {
    ("1.22.1", "2025-07-10"): {
        "lacks_export_patches": True,
        # From transformers 4.45 the converter calls those patches, 4.47 adds a stray input, and
        # 4.52 fails to export. From release 1.31 the tools do not import with less than 4.43.
        "llama_pins": ("transformers==4.44.2", "tokenizers==0.19.1"),
    },
    ("1.23.2", "2025-10-22"): {
        "pythons": ("3.11", "3.12", "3.13"),
        # The quantiser imports onnx-ir, and later tools use types that onnx 1.17 lacks.
        "pins": ("transformers==4.52.3", "onnx==1.24.0", "onnx-ir==1.2.0"),
        "unlisted": ("onnx-ir",),
        # Builds with CUDA 11.8 are reported broken from here, although support ends with 1.25.
        "toolchain": Toolchain(cuda="12.8", gcc="11", python="3.10"),
    },
    ("1.24.4", "2026-03-17"): {
        "wheel_pythons": ("3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t"),
        "published_cuda": "12.8",
        "macos": "14.0",
        # Python 3.10 is dropped. Whisper's requirements pin a NumPy that has no wheel for 3.12.
        "toolchain": Toolchain(cuda="12.8", gcc="11", python="3.11"),
    },
    ("1.25.1", "2026-04-27"): {
        # The source is C++20 from here, for which GCC 12 is reported to give false warnings. The
        # published wheels use GCC 14, which our Ubuntu 22.04 and Debian 12 images do not have.
        "toolchain": Toolchain("12.8", "12", "3.11", ("--compile_no_warning_as_error",)),
    },
    ("1.26.0", "2026-05-08"): {},
    ("1.27.0", "2026-06-15"): {
        "published_cuda": "13.0",
        # The release notes deprecate the CUDA 12 packages.
        "toolchain": Toolchain("13.0", "12", "3.11", ("--compile_no_warning_as_error",)),
    },
    ("1.28.0", "2026-07-25"): {},
    ("1.29.0", "2026-08-17"): {},
    ("1.30.0", "2026-09-10"): {},
    ("1.31.1", "2026-10-26"): {},
    ("1.32.0", "2026-11-13"): {},
}


def _rows() -> tuple[ReleaseRow, ...]:
    rows = [_FIRST]
    for (version, date), changes in _CHANGES.items():
        rows.append(
            msgspec.structs.replace(rows[-1], version=Version(version), date=date, **changes)
        )
    return tuple(rows)


RELEASES = _rows()
OLDEST, NEWEST = RELEASES[0], RELEASES[-1]


def row_for(version: Version | Minor) -> ReleaseRow:
    """Return a release's row, or the nearest row if the table has none for it."""
    return next((row for row in reversed(RELEASES) if row.minor <= minor_of(version)), OLDEST)


def outside_table(version: Version | Minor) -> str:
    """Return a sentence for the summary if `version` has no row of its own, or else ""."""
    minor, row = minor_of(version), row_for(version)
    if minor == row.minor:
        return ""
    return (
        f"Release {minor[0]}.{minor[1]} is {'newer' if minor > row.minor else 'older'} than "
        f"noxyard's table of releases, so it gets the pins and defaults of {row.version}."
    )


# An ONNX Runtime checkout: how to recognise one, its version, and what its build.py accepts.

BUILD_PY = "tools/ci_build/build.py"
BUILD_ARGS_PY = "tools/ci_build/build_args.py"
DEPS_FILE = "cmake/deps.txt"
_FLAVOURS = "gpu|directml|qnn|openvino|migraphx|webgpu"
PUBLISHED = rf"(?i)pypi(:latest|:(onnxruntime([-_]({_FLAVOURS}))?==)?\d[\w.]*)?"
"""Matches a REF to one of ONNX Runtime's own projects. Anyone may publish under another name."""

ONNXRUNTIME = CheckoutKind("onnxruntime", "ONNX Runtime", ("VERSION_NUMBER", BUILD_PY))
ASSUMED_VERSION = "1.21.0"

_DECLARATION = re.compile(r"""add_argument\(\s*((?:["']-[\w-]+["']\s*,?\s*(?:#.*\s*)?)+)""")


def version(plan: Plan, source: Checkout) -> str:
    """Return the checkout's VERSION_NUMBER. With no checkout yet, assume one and add a note."""
    text = source.read_text("VERSION_NUMBER")
    if text is None:
        plan.note(f"There is no checkout to read yet, so this plan assumes {ASSUMED_VERSION}.")
        return ASSUMED_VERSION
    if not re.fullmatch(r"\d{1,4}\.\d{1,4}[\w.+-]{0,40}", text.strip(), re.ASCII):
        raise NoxyardError(
            f"VERSION_NUMBER in {source.path} holds {text.strip()[:40]!r}, which is no version.",
            "It should be one line, such as 1.21.0.",
        )
    return text.strip()


def release(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor[:4])


def parse_deps(text: str, file: object = DEPS_FILE) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the URL and the SHA-1 of each archive in the text of a deps.txt."""
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (row := re.fullmatch(r"([^;]+);([^;]+);\s*([0-9a-fA-F]{40})\s*;?", line)):
            raise NoxyardError(
                f"{file}, line {number}: this is not NAME;URL;SHA1.", "Correct the line."
            )
        yield row[1].strip(), row[2].strip(), row[3].lower()


def parser_text(source: Checkout) -> str:
    """Return the text of the files in which build.py declares its options."""
    return "\n".join(source.read_text(name) or "" for name in (BUILD_PY, BUILD_ARGS_PY))


def known_flags(source: Checkout) -> set[str]:
    """Return the options that build.py declares. They are read from its text, which is not run."""
    return {
        flag
        for names in _DECLARATION.findall(parser_text(source))
        for flag in re.findall(r"""["'](--[\w-]+)["']""", names)
    }


def check_flags(plan: Plan, source: Checkout, arguments: Iterable[object]) -> None:
    """Fail preflight for each flag that build.py lacks. Abbreviated flags are refused too."""
    known = known_flags(source)
    if not known:  # There is no checkout, or its flags cannot be read. build.py checks them later.
        return
    for argument in arguments:
        flag = argument.partition("=")[0] if isinstance(argument, str) else ""
        # argparse derives --no-X from a boolean option --X.
        if flag.startswith("--") and not {flag, flag.replace("--no-", "--", 1)} & known:
            remedy = did_you_mean(flag, known) or "Leave it out."
            if flag == "--use_vcpkg":
                remedy = "Set build.deps=fetch."
            plan.lack(f"This checkout's build.py has no flag {flag}.", remedy)
