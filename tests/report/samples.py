"""Run records for the reports to show."""

from pathlib import Path

from PIL import Image

from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.request import Request
from noxyard.core.verdict import Case, Measure, Picture, Table, Verdict

COMMIT = "0123456789abcdef0123456789abcdef01234567"
REQUEST = Request(
    session="whisper",
    noxfile=Path("/work/noxfile.py"),
    invoked_from=Path("/work"),
    profile="full",
    wheel="incoming/wheel",
    cache_dir=Path("/agent/cache"),
    set=("whisper.model=/mnt/my models",),
)
COMPILER_ERROR = "/work/source/core/graph.cc:41:7: error: 'node' was not declared in this scope"


def logged(folder, name, data):
    path = folder / "logs" / f"{name}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


def failed_run(folder):
    """One step of every status, and every kind of finding."""
    checkout = folder / "checkout"
    (checkout / "core").mkdir(parents=True, exist_ok=True)
    (checkout / "core" / "graph.cc").touch()
    Image.radial_gradient("L").save(folder / "ours.png")
    Image.linear_gradient("L").save(folder / "theirs.jpg")
    noise = "".join(f"[{n}/564] Building CXX object file{n}.cc.o\n" for n in range(100))
    build_log = f"{COMPILER_ERROR}\n{noise}\x1b[31mninja: build stopped\x1b[0m\n".encode()
    transcript = Verdict(
        False,
        "The transcript differs.",
        (Measure("word error rate", 0.25, at_most=0), Measure("words", 8)),
        diff="the quick [-brown-] {+crown+} fox jumps over the [-lazy-] dog",
    )
    image = Verdict(
        True,
        "The images match.",
        (Measure("PSNR", 48.123, at_least=40, unit="dB"),),
        pictures=(Picture("ONNX Runtime", "ours.png"), Picture("PyTorch", "theirs.jpg")),
        table=Table(("model", "size"), (("unet", "3.4 MiB"), ("text encoder", "120 KiB"))),
    )
    cases = (
        Case("Graph.Adds", "passed", 0.2),
        Case("Graph.Sorts", "failed", 1.5, "core/graph.cc:9\nExpected 3, got 4"),
        Case("Graph.OnGpu", "skipped"),
    )
    steps = [
        StepRecord("model", "skipped", "unchanged", kind="function"),
        StepRecord("convert", "ran", "never ran before", 74, logged(folder, "convert", b"ok\n")),
        StepRecord(
            "build",
            "failed",
            "core/graph.cc changed",
            31.5,
            logged(folder, "build", build_log),
            start_s=2,
            error="ninja exited with status 1.",
            hints=["Fix the first error; the rest may follow from it."],
            first_error=COMPILER_ERROR,
            command="ninja -C /work/build",
        ),
        StepRecord("wheel", "blocked", "build failed"),
        StepRecord(
            "transcript", "failed", "convert ran", 0.1, None, "gate", 74, verdict=transcript
        ),
        StepRecord("image", "skipped", "unchanged", kind="gate", start_s=74, verdict=image),
        StepRecord(
            "unit tests",
            "failed",
            "always runs",
            12,
            start_s=75,
            verdict=Verdict(False, "1 of 3 tests failed.", cases=cases),
        ),
        StepRecord("benchmark", "cancelled", "always runs", 4, start_s=87, error="Interrupted."),
    ]
    return RunRecord(
        "20260102-030405-whisper",
        "whisper",
        "full",
        "failed",
        steps,
        runner="docker",
        profile_reason="asked for",
        started="2026-01-02T03:04:05+00:00",
        seconds=91,
        notes=["Tested onnxruntime 1.21.0, with its own tools."],
        warnings=["The compiler cache is full."],
        reproduce=REQUEST.argv(),
        request=REQUEST,
        laptop_leaves_out="CUDA and the large model",
        origin={"commit": COMMIT, "dirty": False, "path": str(checkout)},
        facts={"platform": "linux x86_64", "gpus": [{"name": "A100", "memory": 80 << 30}]},
        artifacts={"whisper": str(folder / "copy")},
    )


def run_saying(text, folder, log=None):
    """A failed run with `text` wherever a user or a tool can put words."""
    verdict = Verdict(
        False,
        text,
        (Measure(text, float("nan"), at_most=1, unit=text),),
        (Case(text, "failed", 0, text),),
        (Picture(text, text),),
        Table((text,), ((text,),)),
        f"{text} [-{text}-] {{+{text}+}}",
    )
    path = logged(folder, "step", text.encode(errors="replace") if log is None else log)
    step = StepRecord(
        text, "failed", text, 1, path, "command", 0, text, [text], text, text, verdict
    )
    return RunRecord(
        *(text, text, "full", "failed", [step], text, text, text, text, 1, text, [text], [text]),
        reproduce=["nox", "-s", text],
        request=REQUEST.for_session(text),
        laptop_leaves_out=text,
        origin={"commit": text},
        facts={text: text},
        artifacts={text: text},
    )
