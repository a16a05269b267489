"""Installs the environment of the model sessions: ONNX Runtime's model tools and their packages."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from noxyard.core.environments.venvs import project_name, requirement_lines
from noxyard.core.plan import Plan
from noxyard.core.references import Ref
from noxyard.core.settings import Image, Packages
from noxyard.core.steps import Needs
from noxyard.core.verdict import Context, Verdict
from noxyard.ml import gpu_code
from noxyard.ml.torch import has_cuda
from noxyard.ort import releases
from noxyard.ort.releases import ONNXRUNTIME, toolkit_for
from noxyard.ort.runtime import (
    PROVIDERS,
    WHEEL_REQUIRES,
    CpuOrCuda,
    Runtime,
    cuda_packages,
    install_over,
    runtime_image,
)
from noxyard.ort.under_test import Wheel, checkout_version, under_test
from noxyard.ort.wheels import WheelName

PINS_FILE = "pins.txt"

# Some mirrors have soundfile 0.14.0 only as the wheel that leaves out libsndfile.
AUDIO = ("soundfile==0.13.1", "soxr==1.2.0")
WHISPER_BENCHMARK = (
    "more-itertools",
    "numba==0.68.1",
    "onnxruntime-extensions==0.15.2",
    "tiktoken==0.14.0",
)
OPENAI_WHISPER = ("openai-whisper==20250625",)
"""This is installed without its dependencies, which include a GPU compiler that is not needed."""

# All lite sessions share these packages, since each environment with torch takes a gigabyte.
_COMMON = (
    "torch==2.13.0",
    "numpy==2.2.6",
    # This also limits the NumPy of `--python`: the tools call int() on arrays of one element.
    "numpy<2.4",
    "psutil==7.2.2",
    "huggingface-hub==0.36.2",
    "diffusers==0.30.3",
    "optimum==2.1.0",
    "optimum-onnx==0.1.0",
    "pillow==13.0.0; python_version >= '3.11'",
    *AUDIO,
)


def lite_pins(version: Version) -> tuple[str, ...]:
    """Return all the packages that the lite sessions install for that release's model tools."""
    return (*releases.row_for(version).pins, *_COMMON)


def write_lite_pins(ctx: Context, wheel: Path) -> Verdict:
    """Write the pins for a wheel whose release the plan could not know."""
    version = WheelName.parse(wheel.name).version
    (ctx.out / PINS_FILE).write_text("\n".join(lite_pins(version)), encoding="utf-8")
    return Verdict(True, f"For release {version}: {', '.join(releases.row_for(version).pins)}")


TOOLS = "onnxruntime/python/tools/transformers"


def install_for_models(
    plan: Plan,
    image: Image,
    provider: CpuOrCuda,
    *,
    requirements: Sequence[str] = (),
    packages: Sequence[str] = (),
    no_deps: Sequence[str] = (),
    system_packages: Sequence[str] = (),
    replacing: Callable[[releases.ReleaseRow], Sequence[str]] = lambda _row: (),
) -> Runtime:
    """Add the steps that get or build the wheel, and install it with the model tools' packages.

    `requirements` are files below the checkout's tools folder, in whose names `{cuda}` stands for
    CUDA's major version. Without them, noxyard's pins for the tools' release are installed, with
    torch for the CPU. In both cases `packages` are added, and the pins that `replacing` returns
    override the others. `system_packages` are Debian packages for noxyard's own image.
    """
    cuda = provider == "cuda"
    pythons = None if requirements else functools.partial(_pythons_of_the_pins, plan)
    tested = under_test(plan, cuda, pythons)
    tools = _tools(plan, tested, required=bool(requirements))
    if not cuda:
        plan.note("This does not use the CUDA provider, so it tests no CUDA code.")

    # The pins are for the tools, so they follow the checkout's release if there is a checkout.
    version = checkout_version(plan) if tools else tested.version
    known = bool(tools) or not tested.assumed
    replacements = _unless_overridden(
        plan, replacing(releases.row_for(version) if known else releases.NEWEST)
    )
    if cuda and requirements:  # torch for CUDA brings CUDA's libraries with it.
        torch_backend = toolkit_for(tested.cuda, plan.facts.gpus).torch_backend
    else:
        torch_backend = "cpu"
    libraries = cuda_packages(plan, tested) if torch_backend == "cpu" else ()
    install = functools.partial(
        plan.environment,
        "environment",
        tested.python,
        no_deps=no_deps,
        torch_backend=torch_backend,
        needs=Needs(disk_gib=2),  # An environment with torch, and uv's cache, need this much.
        image=runtime_image(plan, image, tested, system_packages),
    )
    besides = (*WHEEL_REQUIRES, *libraries, *packages)

    if requirements:
        files = [_for_cuda(plan, f"{TOOLS}/{each}", tested.cuda) for each in requirements]
        plain = install(
            (*besides, *releases.row_for(version).unlisted),
            requirements=[plan.checkout(ONNXRUNTIME) / each for each in files],
            overrides=_overrides(plan, files, tested.python, torch_backend, replacements),
            exclude_newer=cut_off_date(plan),
        )
    else:
        if known:
            plain = install((*lite_pins(version), *besides))
        else:
            pins = plan.call("pins", write_lite_pins, tested.file)
            plain = install(besides, requirements=[pins.out / PINS_FILE])
        if replacements:  # A layer, so that all lite sessions still share the environment.
            plain = plain.layer("own-pins", *replacements)
    if cuda:
        gpu_code.check_torch(plain, "" if plan.fixed_python else torch_backend)
    return install_over(plain, tested, provider, preloads_cuda=bool(libraries), tools=tools)


def torch_has_cuda(runtime: Runtime, from_checkout: bool) -> bool:
    """Return whether the environment's torch can use the GPU.

    If `--python` has a torch, that one decides. noxyard itself installs torch for CUDA only when
    the packages come from the checkout's requirements, which `from_checkout` says.
    """
    own = runtime.environment.plan.inputs.python
    if own and not runtime.environment.image and "torch" in own.packages:
        return has_cuda(own)
    return from_checkout and runtime.provider == PROVIDERS["cuda"]


def _pythons_of_the_pins(plan: Plan, version: Version) -> Sequence[str]:
    has_checkout = plan.has_checkout(ONNXRUNTIME)
    return releases.row_for(checkout_version(plan) if has_checkout else version).pythons


def _unless_overridden(plan: Plan, pins: Sequence[str]) -> tuple[str, ...]:
    """Return `pins`, or none of them if the user overrides any: they only work together."""
    overridden = set(map(project_name, plan.settings(Packages).overrides))
    return () if overridden & set(map(project_name, pins)) else tuple(pins)


def _tools(plan: Plan, tested: Wheel, required: bool) -> Ref | None:
    if not required and not plan.has_checkout(ONNXRUNTIME):
        plan.note("The model tools come from the wheel.")
        return None
    checkout = plan.checkout(ONNXRUNTIME)
    place = f" {checkout.path}" if checkout.path else ""
    plan.note(
        f"The model tools come from the checkout{place}: its Python runs in place of the wheel's "
        "onnxruntime.transformers, onnxruntime.quantization and symbolic shape inference."
    )
    theirs = checkout_version(plan)
    if not tested.assumed and releases.minor_of(theirs) != releases.minor_of(tested.version):
        plan.note(
            f"Those tools are release {theirs}, and may not work with a {tested.version} wheel."
        )
    if unknown := releases.outside_table(theirs):
        plan.note(unknown)
    # The launcher also takes the quantiser and shape inference from the folder above.
    above, _, name = TOOLS.rpartition("/")
    return (checkout / above).only() / name


# Installing a checkout's own requirements files, which are mostly unpinned and have aged.


@dataclass(frozen=True)
class AgedPin:
    """Replaces a requirement of upstream's that no longer installs, or no longer works."""

    pin: str
    replacement: str
    last_python: tuple[int, int] = (0, 0)
    """The newest Python with which the line still works. By default there is none."""
    torch_backends: tuple[str, ...] = ()
    """The builds of PyTorch with which the line still works. Empty means all of them."""


# The Pythons are those of the wheels on PyPI.
AGED_PINS = (
    # Whisper's.
    AgedPin("numpy==1.23.3", "numpy==2.1.3", (3, 11)),
    AgedPin("torch==2.7.0", "torch==2.9.1", (3, 13), ("cpu", "cu118", "cu126", "cu128")),
    # Its setup.py imports pkg_resources, which setuptools no longer has.
    AgedPin("openai-whisper==20240927", *OPENAI_WHISPER),
    # The benchmark imports optimum.onnxruntime. That of 1.x fails from torch 2.9, and 2 has none.
    AgedPin("optimum", "optimum[onnx]==2.1.0"),
    AgedPin("optimum", "optimum-onnx==0.1.0"),
    # Stable Diffusion's.
    AgedPin("tensorrt==8.5.1.7", "tensorrt==10.8.0.43", (3, 10)),  # As in 1.21's own images.
    AgedPin("nvtx==0.2.5", "nvtx==0.2.13", (3, 10)),
    # This pin forces torch 2.0.1, while for CUDA 12 upstream tells users to install 2.4 or later.
    # From 2.10, torch for CUDA 13 needs the bindings of cuda-python 13.
    AgedPin("torchvision==0.15.2", "torchvision>=0.19,<0.25", (3, 11), ("cpu", "cu118")),
    AgedPin("cuda-python>=12.1.0", "cuda-python>=12.1,<13"),  # 13 has no cuda.cudart.
    # The pins of optimum and huggingface_hub in the same file both conflict with this one.
    AgedPin("transformers==4.50.0", "transformers==4.41.2"),
)
LEFT_OUT = {
    "onnxruntime": "the wheel under test takes its place",
    "onnxruntime-gpu": "the wheel under test takes its place",
    "mediapipe": "no tool uses it, and controlnet_aux fails to import beside its later versions",
}


def _for_cuda(plan: Plan, file: str, cuda: str) -> str:
    """Replace `{cuda}` with the newest major version, up to `cuda`, whose file the checkout has."""
    major = int(cuda.partition(".")[0] or 12)
    names = [file.replace("{cuda}", str(each)) for each in (major, *range(major - 1, 10, -1))]
    return next(filter(plan.checkout(ONNXRUNTIME).exists, names), names[0])


def cut_off_date(plan: Plan) -> str:
    """Return the date as of which to resolve the requirements: the commit's, or the release's."""
    source = plan.checkout(ONNXRUNTIME)
    date = source.commit_date or releases.row_for(checkout_version(plan)).date
    if not plan.settings(Packages).exclude_newer:
        plan.note(
            f"The checkout's requirements are resolved as of {date[:10]}, the date of its "
            f"{'commit' if source.commit_date else 'release'}. packages.exclude_newer sets another."
        )
    return date


def _overrides(
    plan: Plan, files: Sequence[str], python: str, torch_backend: str, given: Sequence[str]
) -> list[str]:
    """Return the `given` overrides, and those that the lines of the checkout's `files` need."""
    root = plan.checkout(ONNXRUNTIME).path
    found = requirement_lines(root / file for file in files) if root else ()
    lines = {re.sub(r"\s", "", line).lower() for _, line in found}
    version = tuple(map(int, re.findall(r"\d+", python)[:2]))
    taken = set(map(project_name, (*given, *plan.settings(Packages).overrides)))
    overrides = [*given] + [
        each.replacement
        for each in AGED_PINS
        if each.pin in lines
        and project_name(each.pin) not in taken
        and (
            version > each.last_python
            or (each.torch_backends and torch_backend not in each.torch_backends)
        )
    ]
    if overrides:
        plan.note(f"In place of what the checkout's requirements ask: {', '.join(overrides)}.")
    for name in sorted((LEFT_OUT.keys() - taken) & set(map(project_name, lines))):
        plan.note(f"The requirements' {name} is left out: {LEFT_OUT[name]}.")
        overrides.append(f"{name}; sys_platform == 'never'")  # uv's way to drop a package.
    return overrides
