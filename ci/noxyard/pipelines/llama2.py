"""The `llama2` sessions, one for each precision."""

from __future__ import annotations

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import LOG, OUT, script
from noxyard.core.settings import Image, Location, Recorded, Settings
from noxyard.core.steps import Needs, call
from noxyard.ml.hub import fetch_model
from noxyard.ort.model_gates import llama_converted, llama_name, llama_parity, note_missing_patches
from noxyard.ort.model_tools import install_for_models, torch_has_cuda
from noxyard.ort.runtime import CpuOrCuda


class Precision(Settings):
    flags: tuple[str, ...] = ()
    """More arguments for the converter."""
    random_cache_counts: bool = True
    """Fail if the converter's next-token check fails. That check uses a random key-value cache."""
    gpu_memory_gib: float = 0
    """The GPU memory that this precision needs on CUDA."""


class Llama(Settings, table="llama2", shorthand="model"):
    """The `llama2` sessions."""

    model: Location = Location("HuggingFaceTB/SmolLM2-135M-Instruct")
    """The model to convert, as a hub id, `ID@REVISION` or a folder."""
    provider: CpuOrCuda = "cpu"
    """The execution provider that has to run the model."""
    max_divergence: float = 0.001
    """The limit on the mean KL divergence from PyTorch's predictions, in nats."""
    fp16: Precision = Precision(random_cache_counts=False)
    """The float16 conversion. Here a correct SmolLM2 fails the random-cache check at random."""
    fp32: Precision = Precision()
    """The float32 conversion."""
    int4: Precision = Precision()
    """The 4-bit conversion. The comparison with PyTorch assumes the default block size."""
    memory_gib: float = 4
    """The memory that a conversion needs."""
    disk_gib: float = 3
    """The free disk that a conversion needs."""
    requirements: tuple[str, ...] = ()
    """Requirements files in the checkout's `transformers` folder, in place of noxyard's pins."""
    image: Image = Image()
    """The image to run in. The default is Debian, or NVIDIA's image for the wheel's CUDA."""

    _recorded = Recorded()


# The weights take 25 GiB in float32, and a conversion holds two or three copies of them.
FULL = Llama(
    model=Location("meta-llama/Llama-2-7b-hf"),
    provider="cuda",
    fp16=Precision(flags=("--small_gpu",), gpu_memory_gib=20),
    fp32=Precision(gpu_memory_gib=56),
    int4=Precision(flags=("--use_gqa",), gpu_memory_gib=8),
    memory_gib=56,
    disk_gib=80,
    requirements=("models/llama/requirements.txt",),
)


@pipeline(
    lite=Llama(),
    full=FULL,
    variants=("fp16", "fp32", "int4"),
    lite_leaves_out="Llama-2-7b, CUDA and GroupQueryAttention",
)
def llama2(plan: Plan, cfg: Llama) -> None:
    """Convert Llama with ONNX Runtime's converter, and compare its predictions with PyTorch's."""
    precision = str(plan.variant)
    chosen: Precision = getattr(cfg, precision)
    python = install_for_models(
        plan,
        cfg.image,
        cfg.provider,
        requirements=cfg.requirements,
        replacing=lambda release: release.llama_pins,
    )
    note_missing_patches(plan, python)
    weights = fetch_model(plan, "model", cfg.model)

    # The converter's parity check puts PyTorch on the provider too, which its CPU build cannot do.
    target = cfg.provider if torch_has_cuda(python, bool(cfg.requirements)) else "cpu"
    if target != cfg.provider:
        plan.note("The model is converted as for a CPU, and then run on CUDA.")

    # Rounding to four bits changes the predictions more than a real fault may, so int4 is compared
    # with PyTorch on weights that were rounded in the same way.
    int4 = precision == "int4"
    rounding = ("--int4", "fp32" if target == "cpu" else "fp16") if int4 else ()
    reference = python.without_wheel.run(
        "int4:reference" if int4 else "reference",
        *(script("llama/reference.py"), weights, *rounding, "--output", OUT),
    )

    on_gpu = target == "cuda" and not int4  # Only that check runs the model, and int4 has none.
    with plan.group(precision):
        convert = python.tool(
            "convert",
            "models.llama.convert_to_onnx",
            *("-m", llama_name(cfg.model), "--input", weights, "--output", OUT),
            *("--precision", precision, "--execution_provider", target, *chosen.flags),
            check=call(llama_converted, LOG, OUT, precision, chosen.random_cache_counts),
            on_provider=on_gpu,
            needs=Needs(
                gpu_memory_gib=chosen.gpu_memory_gib if on_gpu else 0,
                memory_gib=cfg.memory_gib,
                disk_gib=cfg.disk_gib,
            ),
            timeout_s=120 * 60,
            after=[reference],  # It finds out in seconds that a model does not load.
        )
        compare = python.run(
            "compare",
            script("llama/compare.py"),
            *(convert.out.one("*.onnx"), reference.out, "--provider", python.provider),
            *("--output", OUT),
            needs=Needs(gpu_memory_gib=chosen.gpu_memory_gib),
        )
        python.provider_gate("provider", compare)
        plan.gate("parity", llama_parity, compare.out / "parity.json", int4, cfg.max_divergence)
