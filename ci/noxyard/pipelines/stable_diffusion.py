"""The `stable_diffusion` session."""

from __future__ import annotations

from pathlib import Path

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import EXIT_CODE, LOG, OUT, Ref, script
from noxyard.core.settings import Image, Location, Recorded, Settings
from noxyard.core.steps import Needs, Step, call
from noxyard.errors import NoxyardError
from noxyard.ml.hub import fetch_model
from noxyard.ort.model_gates import (
    collect_images,
    like_expected,
    like_pytorch,
    one_image,
    unlike_known_bad,
)
from noxyard.ort.model_tools import TOOLS, cut_off_date, install_for_models
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.runtime import CpuOrCuda

DEMO = "models/stable_diffusion"
NUMPY = "numpy>=1.24.1,<2"  # What the demo asks for, and its torch 2.0 can use.
CUDA_ONLY_FUSIONS = ("group_norm", "skip_group_norm", "nhwc_conv", "bias_splitgelu", "bias_add")


class StableDiffusion(Settings, table="stable_diffusion", shorthand="model"):
    """The `stable_diffusion` session."""

    demo: bool = False
    """Run the checkout's demo and its two image checks, instead of comparing with PyTorch."""
    model: Location = Location("")
    """Without `demo`, the model's hub id, `ID@REVISION` or folder. By default it is random."""
    prompt: str = "astronaut riding a horse on mars"
    """The prompt that describes the image."""
    seed: int = 1
    """The seed of the starting noise."""
    denoising_steps: int = 10
    """How many times the UNet runs."""
    flags: tuple[str, ...] = ()
    """More arguments for the optimiser, such as `--disable_attention`, or for the demo."""
    min_psnr: float = 60
    """Without `demo`, the lowest PSNR, in dB, that the image may have against PyTorch's."""
    expected: Path | None = None
    """With `demo`, the image that the result must match. The default is the checkout's."""
    known_bad: Path | None = None
    """With `demo`, an image that the result must not match. The default is the checkout's."""
    provider: CpuOrCuda = "cpu"
    """The execution provider that has to run the models."""
    gpu_memory_gib: float = 0
    """The GPU memory that the models need on CUDA."""
    image: Image = Image()
    """The container image. The default is Debian, or NVIDIA's image for the wheel's CUDA."""

    _recorded = Recorded(texts={"prompt": r"\w.*"}, files=("expected", "known_bad"))

    def __post_init__(self) -> None:
        if not 1 <= self.denoising_steps < 1000 or self.seed < 0:
            raise NoxyardError(
                f"Cannot draw in {self.denoising_steps} steps from the seed {self.seed}.",
                "Set stable_diffusion.denoising_steps from 1 to 999, and a seed of 0 or more.",
            )


FULL = StableDiffusion(demo=True, denoising_steps=50, provider="cuda", gpu_memory_gib=10)


@pipeline(lite=StableDiffusion(), full=FULL, lite_leaves_out="the CUDA demo and its image checks")
def stable_diffusion(plan: Plan, cfg: StableDiffusion) -> None:
    """Draw an image with ONNX Runtime, and check it."""
    drawn = _demo(plan, cfg) if cfg.demo else _against_pytorch(plan, cfg)
    plan.artifact("generated-image", drawn.out, always=True)


def _demo(plan: Plan, cfg: StableDiffusion) -> Step:
    without_it = "Set stable_diffusion.demo=false, or use --profile lite."
    if cfg.provider != "cuda":
        plan.lack("The Stable Diffusion demo runs only on CUDA.", without_it)
    if cfg.model:
        plan.lack("The demo loads its own weights, not stable_diffusion.model.", without_it)
    bad = _picture(plan, "known_bad", cfg.known_bad, "astronaut_riding_error.png")
    good = _picture(plan, "expected", cfg.expected, "astronaut_riding_txt2image-DDIM-50.png")

    python = install_for_models(
        plan,
        cfg.image,
        cfg.provider,
        requirements=[
            DEMO + "/requirements/cuda{cuda}/requirements.txt",
            # The first file includes this one. It is listed so that it joins the key.
            DEMO + "/requirements/requirements.txt",
        ],
        packages=[NUMPY, "polygraphy", "onnx-graphsurgeon"],
        system_packages=["git", "libgl1", "libglib2.0-0"],
    )
    demo = python.tool(
        "demo",
        f"{DEMO}/demo_txt2img.py",
        *("--framework-model-dir", plan.cache("stable_diffusion"), "--work-dir", OUT),
        *("--denoising-steps", cfg.denoising_steps),
        *("--seed", cfg.seed, "--deterministic", cfg.prompt),
        *cfg.flags,
        on_provider=True,
        needs=Needs(gpu_memory_gib=cfg.gpu_memory_gib, online=True),
    )
    python.provider_gate("provider", demo)
    images = plan.call("collect", collect_images, demo.out, always=True)
    single = plan.gate("one-image", one_image, images.out, after=[demo])
    image = images.out.one("*.png")

    checker = plan.environment(
        "checker",
        python.wheel.python,
        ["opencv-python-headless"],
        requirements=[_checker_file(plan, "requirements.txt")],
        overrides=[NUMPY],
        torch_backend="cpu",
        exclude_newer=cut_off_date(plan),
        image=python.without_wheel.image,
    )
    for name, other, judge, flags in (
        ("known-bad", bad, unlike_known_bad, ["--negative"]),
        ("expected", good, like_expected, []),
    ):
        checker.run(
            name,
            _checker_file(plan, "check_image.py"),
            *("--image1", other, "--image2", image),
            *("--cache_dir", plan.cache("clip_model")),
            *flags,
            check=call(judge, LOG, EXIT_CODE, image, other),
            needs=Needs(online=True),
            watch=True,
            after=[single],
        )
    return images


def _checker_file(plan: Plan, file: str) -> Ref:
    return (plan.checkout(ONNXRUNTIME) / f"{TOOLS}/{DEMO}/test/{file}").only()


def _picture(plan: Plan, setting: str, given: Path | None, file: str) -> Path | Ref:
    checkout = plan.checkout(ONNXRUNTIME)
    if not given and checkout.path and not checkout.exists(f"{TOOLS}/{DEMO}/test/{file}"):
        plan.lack(f"The checkout has no {file}.", f"Set stable_diffusion.{setting} to a copy.")
    return given or _checker_file(plan, file)


def _against_pytorch(plan: Plan, cfg: StableDiffusion) -> Step:
    python = install_for_models(plan, cfg.image, cfg.provider)
    if cfg.model:
        weights = fetch_model(plan, "model", cfg.model)
        plan.note("The image is compared with PyTorch's: this tests the runtime, not its quality.")
    else:
        weights = python.without_wheel.run(
            "model", script("diffusion/seeded.py"), "--output", OUT
        ).out
        plan.note(
            "The weights are random, so the image is noise: "
            "this tests the runtime, and not picture quality."
        )

    request = (f"--prompt={cfg.prompt}", f"--seed={cfg.seed}", f"--steps={cfg.denoising_steps}")
    reference = python.without_wheel.run(
        "reference", script("diffusion/reference.py"), weights, *request, "--output", OUT
    )
    export = python.tool(
        "export", "optimum.exporters.onnx", "-m", weights, "--task", "text-to-image", OUT
    )
    optimize = python.tool(
        "optimize",
        "models.stable_diffusion.optimize_pipeline",
        *("-i", export.out, "-o", OUT),
        *(f"--disable_{each}" for each in CUDA_ONLY_FUSIONS),
        *cfg.flags,
    )
    draw = python.run(
        "draw",
        script("diffusion/draw.py"),
        *(optimize.out, *request, "--provider", python.provider, "--output", OUT),
        needs=Needs(gpu_memory_gib=cfg.gpu_memory_gib),
    )
    python.provider_gate("provider", draw)

    pair = (draw.out / "image.png", reference.out)
    compare = python.without_wheel.run(
        "compare", script("diffusion/compare.py"), *pair, "--output", OUT
    )
    plan.gate("parity", like_pytorch, compare.out / "errors.json", *pair, cfg.min_psnr)
    return draw
