"""`whisper` for real: lite on the real tools, and full on a stand-in checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy
import pytest
import uv

from noxyard.core import files
from noxyard.core.records import Manifest
from noxyard.ort import releases
from noxyard.ort.model_tools import AUDIO, lite_pins
from tests.ort import standins

pytestmark = [pytest.mark.slow, pytest.mark.needs("network", "posix")]

SAID = files.shipped_data("speech.txt").read_text()
LITE = ("--profile", "lite")


@pytest.fixture
def passed(warm_yard, tmp_path_factory, worker_id):
    """A project in which lite has passed on the host. The run is made once, and copied."""
    base = tmp_path_factory.getbasetemp()
    first = (base if worker_id == "master" else base.parent) / "whisper-passed"
    with filelock.FileLock(f"{first}.lock"):
        if first.exists():
            shutil.copytree(first, warm_yard.workdir, symlinks=True)
        else:
            warm_yard.passes("whisper", *LITE)
            shutil.copytree(warm_yard.workdir, first, symlinks=True)
    return warm_yard


def ran(yard):
    statuses = yard.statuses("whisper").items()
    return {name: status for name, status in statuses if status != "skipped"}


def test_lite_on_the_host(passed):
    artifact = passed.artifact("whisper")
    assert (artifact / "transcript.txt").read_text() == SAID
    assert {file.path for file in Manifest.read(artifact).files} == {
        "transcript.txt",
        "whisper-tiny_beamsearch.onnx",
        "whisper-tiny_beamsearch.onnx.data",
    }

    # The decoder came with the packages, whatever this machine has installed.
    wanted = passed.plan("whisper", *LITE)["steps"]["audio"]["env"]["VIRTUAL_ENV"]
    assert list(Path(wanted).glob("lib/*/site-packages/_soundfile_data/libsndfile*"))

    again = passed.passes("whisper", *LITE, env={"HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1"})
    assert ran(passed).keys() <= {"artifact:whisper"}
    assert "SHA-256" in again.output

    passed.write("said.txt", SAID.replace("morning", "evening"))
    result = passed.fails("whisper", *LITE, "--set", "whisper.expected=said.txt")
    assert "1 error in 18 words" in result.output
    assert "[-evening-] {+morning+}" in passed.steps("whisper")["transcript"]["verdict"]["diff"]
    assert ran(passed) == {"inputs": "ran", "transcript": "failed", "artifact:whisper": "blocked"}


ENCODE = """
import sys, numpy, soundfile, soxr
speech, rate = soundfile.read(sys.argv[1])
stereo = numpy.stack([speech, speech / 2], 1)
soundfile.write("Stereo clip.MP3", soxr.resample(stereo, rate, 44100), 44100)
soundfile.write("96k.flac", soxr.resample(speech, rate, 96000), 96000)
soundfile.write("48k.wav", soxr.resample(stereo, rate, 48000), 48000, subtype="PCM_24")
soundfile.write("out of phase.wav", numpy.stack([speech, -speech], 1), rate)
soundfile.write("long.wav", numpy.tile(speech, 7), rate)
soundfile.write("silent.wav", speech * 0, rate)
numpy.save("original.npy", speech)
"""


def test_common_audio_needs_no_ffmpeg(passed):
    # The session's pins, without its gigabyte.
    python = [uv.find_uv_bin(), "run", "-q", "--no-project", "--python", sys.executable]
    python += [*(f"--with={pin}" for pin in AUDIO), "python"]

    def run(*argv):
        return subprocess.run([*python, *argv], cwd=passed.folder, capture_output=True, text=True)

    assert run("-c", ENCODE, files.shipped_data("speech.wav")).stderr == ""
    read = files.shipped_folder("scripts") / "whisper/read_audio.py"
    original = numpy.load(passed.folder / "original.npy")
    for name in ("96k.flac", "48k.wav", "out of phase.wav"):
        assert run(read, name, "--output", "heard.npy").returncode == 0
        assert numpy.corrcoef(numpy.load(passed.folder / "heard.npy"), original)[0, 1] > 0.999
    for name, message in (("long.wav", "longer than the 30 s"), ("silent.wav", "holds no sound")):
        assert message in run(read, name, "--output", "heard.npy").stderr

    result = passed.fails("whisper", *LITE, "--set", "whisper.audio=noxfile.py")
    assert "Cannot read noxfile.py as audio" in result.output
    mp3 = ("whisper", *LITE, "--set", "whisper.audio=Stereo clip.MP3")
    passed.passes(*mp3)
    assert ran(passed).keys() >= {"audio", "transcribe"}
    assert "convert" not in ran(passed)
    # On its own, since another PATH reruns the conversion too.
    passed.passes(*mp3, "--only", "audio", env={"PATH": ""})
    assert "audio" in ran(passed)


@pytest.mark.needs("docker")
def test_lite_on_the_oldest_wheel_in_docker(warm_yard):
    wheel = "pypi:1.21.0"
    warm_yard.passes("whisper", *LITE, "--runner", "docker", "--wheel", wheel)
    assert (warm_yard.artifact("whisper") / "transcript.txt").read_text() == SAID
    assert "onnxruntime-1.21.0-" in warm_yard.steps("whisper")["wheel"]["verdict"]["summary"]


# Takes the real converter's model from beside the weights, and prints what that one prints.
CONVERTER = """
import pathlib, shutil, sys
weights, out = (pathlib.Path(sys.argv[sys.argv.index(flag) + 1]) for flag in ("-m", "--output"))
for file in weights.glob("converted/*.onnx*"):
    shutil.copyfile(file, out / file.name)
{fault}
print("PyTorch and ONNX Runtime results are close", file=sys.stderr)
print("Done! Outputs:", [str(each) for each in out.glob("*.onnx")], file=sys.stderr)
"""
NO_MODEL = "[file.unlink() for file in out.iterdir()]"
NOISE_IN_ONE_MATRIX = """
import numpy, onnx
graph = onnx.load(next(out.glob("*.onnx")), load_external_data=False).graph
matrix = next(each for each in graph.initializer if list(each.dims) == [384, 1536])
place = {each.key: each.value for each in matrix.external_data}
values = numpy.memmap(out / place["location"], "float32", "r+", int(place["offset"]), 384 * 1536)
values *= numpy.random.default_rng(0).normal(1, 0.05, len(values))
values.flush()
"""
BENCHMARK = """
import sys, onnxruntime
model, device = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--ort-model-path", "--device"))
onnxruntime.InferenceSession(model, providers=[device.upper() + "ExecutionProvider"])
print("Latency: 0.5 s", file=sys.stderr)
print({heard!r})
"""
HEARD = " this morning the train was late again"


def real_cuda_wheel(yard):
    """For the Python of Debian's image, whichever runs the tests."""
    wheel = "pypi:onnxruntime-gpu==1.21.0"
    yard.passes("smoke", "--wheel", wheel, "--runner", "docker", "--only", "wheel")
    return next(yard.cache.glob("steps/wheel/*/onnxruntime_gpu-1.21.0-cp311-*linux*.whl"))


@pytest.mark.needs("docker")
def test_full_runs_to_its_end_and_no_false_success_passes(passed):
    yard = passed
    weights = yard.folder / "whisper_large_v3"
    shutil.copytree(
        next(yard.cache.glob("steps/model/*/whisper-tiny/model.safetensors")).parent, weights
    )
    shutil.copytree(yard.artifact("whisper"), weights / "converted")
    gpu_wheel = real_cuda_wheel(yard)
    yard.write("noxfile.py", standins.WITHOUT_A_GPU.format(session="whisper"))
    yard.write(
        "noxyard.toml",
        """
        packages.exclude_newer = "none"  # The stand-in's requirements are today's pins.

        [whisper]
        model = "./whisper_large_v3"
        image = { base = "debian:bookworm-slim", build_args = { PACKAGES = "" } }
        """,
    )

    def full(outcome, *, fault="", heard=HEARD, provider="cpu"):
        tools = {
            "requirements.txt": "\n".join(lite_pins(releases.OLDEST.version)[:4]),
            "convert_to_onnx.py": CONVERTER.format(fault=fault),
            "benchmark.py": BENCHMARK.format(heard=heard),
            "test/1272-141231-0002.mp3": files.shipped_data("speech.wav").read_bytes(),
            "test/whisper_ort_output.txt": f"{HEARD}\n",
        }
        tools = {f"models/whisper/{name}": content for name, content in tools.items()}
        source = standins.checkout(yard.folder / "ort", tools)
        options = ["--profile", "full", "--source", source, "--set", f"whisper.provider={provider}"]
        output = outcome("whisper", *options, "--wheel", gpu_wheel).output
        assert not list(source.rglob("__pycache__"))
        return [name for name, status in ran(yard).items() if status == "failed"], output

    assert full(yard.passes)[0] == []
    assert (yard.artifact("whisper") / "transcript.txt").read_text() == f"{HEARD}\n"
    assert full(yard.fails, heard=HEARD.title())[0] == ["transcript"]
    assert full(yard.fails, heard="")[0] == ["transcript"]
    assert full(yard.fails, fault=NO_MODEL)[0] == ["convert"]
    assert full(yard.fails, fault=NOISE_IN_ONE_MATRIX)[0] == ["parity"]
    failed, output = full(yard.fails, provider="cuda")
    assert failed == ["provider"]
    assert "CUDAExecutionProvider was asked for, but CPUExecutionProvider ran" in output
