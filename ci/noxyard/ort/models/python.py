"""The model sessions' environment: ONNX Runtime's model tools and the packages that they need."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from noxyard.core.environments.venvs import project_name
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
from noxyard.ort.wheel.choice import WheelName
from noxyard.ort.wheel.under_test import Wheel, checkout_version, under_test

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
"""Installed without its dependencies, among which is a GPU compiler that it does not need."""

# One set for every lite session: an environment costs a gigabyte, nearly all of it torch.
_COMMON = (
    "torch==2.13.0",
    "numpy==2.2.6",
    "numpy<2.4",  # Also over a machine's own: the tools call int() on arrays of one element.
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
    """Add the steps that get or build the wheel, and install it.

    `requirements` are files of the checkout, below its tools, in which `{cuda}` stands for CUDA's
    major version. With none, the pins for the tools' release are installed, with torch for the
    CPU. `packages` come on top of either, and `replacing` gives pins that win over either.
    `system_packages` are Debian's, for our own image.
    """
    cuda = provider == "cuda"
    pythons = None if requirements else functools.partial(_pythons_of_the_pins, plan)
    tested = under_test(plan, cuda, pythons)
    tools = _tools(plan, tested, required=bool(requirements))
    if not cuda:
        plan.note("This does not use the CUDA provider, so it tests no CUDA code.")

    # The pins serve the tools, so they follow the checkout if there is one.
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
        needs=Needs(disk_gib=2),  # The least that one with torch takes, with uv's cache.
        image=runtime_image(plan, image, tested, system_packages),
    )
    besides = (*WHEEL_REQUIRES, *libraries, *packages)

    if requirements:
        major = tested.cuda.partition(".")[0] or "12"
        files = [f"{TOOLS}/{each}".replace("{cuda}", major) for each in requirements]
        overrides = replacements
        for pin in _replaced_requirements(plan, files, tested.python, torch_backend):
            overrides += _unless_overridden(plan, [pin])
        if overrides:
            plan.note(f"In place of what the checkout's requirements ask: {', '.join(overrides)}.")
        plain = install(
            besides,
            requirements=[plan.checkout(ONNXRUNTIME) / each for each in files],
            overrides=overrides,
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
    """Return whether the environment's torch, ours or that of `--python`, can use the GPU.

    Ours can only when it was installed for CUDA `from_checkout`, by the checkout's requirements.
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
    """A pin in upstream's files that has no wheel for a newer Python, or for a newer CUDA."""

    pin: str
    last_python: tuple[int, int]
    replacement: str
    torch_backends: tuple[str, ...] = ()
    """The only builds of PyTorch that have it. Empty when that does not matter."""


# The Pythons are those of the wheels on PyPI.
AGED_PINS = (
    AgedPin("numpy==1.23.3", (3, 11), "numpy==2.1.3"),
    AgedPin("tensorrt==8.5.1.7", (3, 10), "tensorrt==10.8.0.43"),  # As in 1.21's own images.
    # It holds torch at 2.0.1. For CUDA 12, upstream's file asks for torch 2.4 or later by hand.
    AgedPin("torchvision==0.15.2", (3, 11), "torchvision>=0.19", ("cpu", "cu118")),
)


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


def _replaced_requirements(
    plan: Plan, files: Sequence[str], python: str, torch_backend: str
) -> list[str]:
    """Return overrides for the pins in the checkout's `files` that can no longer be installed."""
    source = plan.checkout(ONNXRUNTIME)
    lines = {
        re.sub(r"#.*|\s", "", line).lower()
        for file in files
        for line in (source.read_text(file) or "").splitlines()
    }
    version = tuple(map(int, re.findall(r"\d+", python)[:2]))
    return [
        each.replacement
        for each in AGED_PINS
        if each.pin in lines
        and (
            version > each.last_python
            or (each.torch_backends and torch_backend not in each.torch_backends)
        )
    ]
