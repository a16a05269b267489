"""The `whisper` session."""

from __future__ import annotations

from pathlib import Path

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, script
from noxyard.core.settings import Image, Location, Recorded, Settings
from noxyard.core.steps import Needs, call
from noxyard.ml.hub import fetch_model
from noxyard.ort.model_gates import (
    NO_LIBSNDFILE,
    check_speech,
    same_words,
    whisper_converted,
    whisper_inputs,
    whisper_parity,
)
from noxyard.ort.model_tools import (
    AUDIO,
    OPENAI_WHISPER,
    WHISPER_BENCHMARK,
    install_for_models,
)
from noxyard.ort.runtime import CpuOrCuda


class Whisper(Settings, table="whisper", shorthand="model"):
    """The `whisper` session."""

    model: Location = Location("openai/whisper-tiny")
    """The model to convert, as a hub id, `ID@REVISION` or a folder."""
    audio: Path | None = None
    """Up to 30 s of speech. The default is noxyard's clip in lite, and the checkout's in full."""
    expected: Path | None = None
    """A text file with the words in the recording. The default is the default clip's text."""
    flags: tuple[str, ...] = ()
    """More arguments for the converter, such as `--optimize_onnx`."""
    exact: bool = False
    """Require case and punctuation to match too."""
    max_word_error_rate: float = 0.0
    """The percentage of words that may be wrong."""
    parity_limit: float = 0.01
    """How far any token's log-probability may be from PyTorch's."""
    provider: CpuOrCuda = "cpu"
    """The execution provider that has to run the model."""
    gpu_memory_gib: float = 0
    """The GPU memory that the model needs on CUDA."""
    requirements: tuple[str, ...] = ()
    """Requirements files in the checkout's `transformers` folder, in place of noxyard's pins."""
    benchmark: bool = False
    """Transcribe with ONNX Runtime's `models.whisper.benchmark`, which needs ffmpeg."""
    image: Image = Image()
    """The image to run in. The default is Debian, or NVIDIA's image for the wheel's CUDA."""

    _recorded = Recorded(files=("audio", "expected"))


FULL = Whisper(
    model=Location("openai/whisper-large-v3"),
    exact=True,
    provider="cuda",
    gpu_memory_gib=20,  # The original pipeline's A10 has 24 GB, but its driver reports less.
    requirements=("models/whisper/requirements.txt",),
    benchmark=True,
)


@pipeline(lite=Whisper(), full=FULL, lite_leaves_out="large-v3, CUDA and the benchmark call")
def whisper(plan: Plan, cfg: Whisper) -> None:
    """Convert Whisper with ONNX Runtime's converter, transcribe speech, and check the words."""
    for_benchmark = WHISPER_BENCHMARK if cfg.benchmark and not cfg.requirements else ()
    python = install_for_models(
        plan,
        cfg.image,
        cfg.provider,
        requirements=cfg.requirements,
        packages=AUDIO if cfg.requirements else for_benchmark,
        no_deps=OPENAI_WHISPER if for_benchmark else (),
        system_packages=["ffmpeg"] if cfg.benchmark else [],
    )
    weights = fetch_model(plan, "model", cfg.model)
    recording, expected = check_speech(plan, cfg.audio, cfg.expected)

    # These checks take a second, so the slow conversion waits for them.
    inputs = plan.call("inputs", whisper_inputs, weights, expected, cfg.exact)
    audio = python.without_wheel.run(
        "audio",
        script("whisper/read_audio.py"),
        recording,
        "--output",
        OUT / "audio.npy",
        hints=[NO_LIBSNDFILE],
    )
    convert = python.tool(
        "convert",
        "models.whisper.convert_to_onnx",
        *("-m", weights, "--output", OUT, "--use_external_data_format"),
        *cfg.flags,
        data_sets=False,
        check=call(whisper_converted, OUT),
        after=[inputs, audio],
        # The memory is what the smallest model takes.
        needs=Needs(memory_gib=3, gpu="--use_gpu" in cfg.flags),
    )
    if python.tools and not {"-o", "--optimize_onnx"} & set(cfg.flags):
        plan.note("The converter runs no fusion. To test those, set whisper.flags=--optimize_onnx.")
    onnx = convert.out.one("*_beamsearch.onnx")

    needs = Needs(gpu_memory_gib=cfg.gpu_memory_gib)
    given = (onnx, weights, audio.out / "audio.npy", "--provider", python.provider, "--output")
    if cfg.benchmark:
        heard = python.tool(
            "transcribe",
            "models.whisper.benchmark",
            *("--benchmark-type", "ort", "--audio-path", recording, "--model-name", weights),
            *("--ort-model-path", onnx, "--precision", "fp32", "--device", cfg.provider),
            stdout="transcript.txt",
            on_provider=True,
            needs=Needs(gpu_memory_gib=cfg.gpu_memory_gib, tools=("ffmpeg",)),
        )
    else:
        program, output = script("whisper/transcribe.py"), OUT / "transcript.txt"
        # On the CPU it runs beside `score`. A GPU may have no room for both.
        beside = cfg.provider == "cpu"
        heard = python.run("transcribe", program, *given, output, needs=needs, background=beside)
    program, output = script("whisper/parity.py"), OUT / "parity.json"
    scored = python.run("score", program, *given, output, needs=needs)

    words = heard.out / "transcript.txt"
    gates = [
        python.provider_gate("provider", heard),
        plan.gate("transcript", same_words, words, expected, cfg.exact, cfg.max_word_error_rate),
        plan.gate("parity", whisper_parity, scored.out / "parity.json", cfg.parity_limit),
    ]
    plan.artifact("whisper", convert.out, words, after=gates)
