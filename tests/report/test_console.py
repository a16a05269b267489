"""The console, as plain lines and in a real terminal."""

import io
import os
import re
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import pytest

from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.report import console as plain
from noxyard.core.report import wording
from noxyard.core.report.console import open_console
from noxyard.core.report.dialect import Dialect, GitHub
from noxyard.core.report.live import LiveConsole, Running
from noxyard.core.report.streams import Stream
from tests.report.samples import COMPILER_ERROR, failed_run, run_saying
from tests.support import steps
from tests.support.desk import PYTHON

ROOT = Path(__file__).parents[2]


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def until(condition):
    """The test's own timeout bounds the wait."""
    while not (found := condition()):
        time.sleep(0.05)
    return found


def test_output_is_relayed_as_written_and_kept_apart(capsysbinary):
    console = open_console()
    odd = b"[bold]pkg[cuda] a:100:b\t\x1b[31m\xff\r::error::" + b"x" * 200
    console.step_started("a", "new", "make")
    console.step_started("b", "always", "")
    console.step_output("b", b"b1\n")
    console.step_output("a", odd)
    console.step_output("b", b"b2\n")
    console.step_finished(StepRecord("b", "ran", "", 1))
    console.step_output("a", b"end\n")
    assert capsysbinary.readouterr().out.split(b"\n") == [
        *(b"==> a: new", odd, b"==> b: always", b"b1", b"b2", b"[1/0] b ran in 1.0s"),
        *(b"==> a, continued", b"end", b""),
    ]


def test_a_silent_step_does_not_hide_another(monkeypatch):
    monkeypatch.setattr(plain, "_HOLD_SECONDS", 0.01)
    file = io.StringIO()
    console = plain.PlainConsole(Dialect(Stream(file)))
    console.step_started("silent", "new", "")
    console.step_started("stuck", "new", "")
    console.step_output("stuck", b"Password: ")
    assert until(lambda: "Password" in file.getvalue())
    assert file.getvalue() == "==> silent: new\n==> stuck: new\nPassword: "


def test_progress_is_shown_only_after_a_silence(monkeypatch, capsys):
    console = open_console()
    console.step_started("model", "new", "")
    monkeypatch.setattr(plain, "_PROGRESS_SECONDS", 1e6)
    console.step_progress("model", 1, 2048, "bytes")
    monkeypatch.setattr(plain, "_PROGRESS_SECONDS", 0)
    console.step_progress("model", 1024, 2048, "bytes")
    assert capsys.readouterr().out == "==> model: new\n... 1.0 KiB of 2.0 KiB\n"


@pytest.mark.parametrize("kind", [Dialect, GitHub, LiveConsole])
def test_memory_does_not_grow_with_the_output(tmp_path, kind):
    with Path(os.devnull).open("w") as null:
        stream = Stream(null)
        console = kind(stream) if kind is LiveConsole else plain.PlainConsole(kind(stream))
        for name in "ab":
            console.step_started(name, "new", "")
        tracemalloc.start()
        for _ in range(200):
            for name in "ab":
                console.step_output(name, b"x" * (64 << 10))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        console.run_finished(run_saying("x", tmp_path), tmp_path)
    assert peak < 4 << 20


@pytest.mark.needs("posix")
def test_the_summary_says_all_that_is_needed_to_act(tmp_path, capsys):
    folder = tmp_path / "runs" / "1"
    open_console().run_finished(failed_run(folder), folder)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    again = "nox -s whisper -- --profile full --wheel incoming/wheel --cache-dir /agent/cache"
    again += " --set 'whisper.model=/mnt/my models'"
    expected = [
        "whisper: profile full (asked for), runner docker",
        "skipped model unchanged",
        "blocked wheel build failed",
        "PSNR 48.12 dB at least 40 dB",
        "text encoder 120 KiB",
        "note Tested onnxruntime 1.21.0, with its own tools.",
        "warning The compiler cache is full.",
        f"artifact {tmp_path}/artifacts/whisper",
        "build failed: ninja exited with status 1.",
        f"| {COMPILER_ERROR}",
        "| ninja: build stopped",
        "hint Fix the first error; the rest may follow from it.",
        "command ninja -C /work/build",
        f"log {folder}/logs/build.log",
        f"shell {again} --shell build",
        "word error rate 0.25 at most 0 MISSED",
        "the quick [-brown-] {+crown+} fox jumps over the [-lazy-] dog",
        "Graph.Sorts: core/graph.cc:9 Expected 3, got 4",
        f"reproduce {again}",
    ]
    assert [line for line in lines if line in expected] == expected


def test_a_run_that_could_not_start_lists_its_lacks_and_not_its_steps(tmp_path, capsys):
    steps = [StepRecord("convert", "blocked", "the run could not start")]
    run = RunRecord("1", "s", None, "failed", steps, error="2 are missing:\n- A GPU.\n- Disk.")
    open_console().run_finished(run, tmp_path)
    shown = capsys.readouterr().out
    assert shown.endswith("\n- A GPU.\n- Disk.\ns failed after 0.0s: no step was started\n")
    assert "convert" not in shown


@pytest.mark.parametrize("file", [io.TextIOWrapper, Terminal])
@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii", "utf-8"])
def test_any_encoding_shows_any_text(tmp_path, monkeypatch, file, encoding):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", stdout := file(io.BytesIO(), encoding=encoding))
    text = "模型 \udcff [/usr/lib] a:100:b \x1b]0;title\x07"
    console, run = open_console(), run_saying(text, tmp_path)
    assert isinstance(console, LiveConsole) == (file is Terminal)
    console.run_started(run, [text])
    console.step_started(text, text, text)
    console.step_progress(text, 1, 2, "items")
    console.step_finished(run.steps[0])
    console.run_finished(run, tmp_path)
    assert b"[/usr/lib] a:100:b" in stdout.buffer.getvalue()
    assert b"\x07" not in stdout.buffer.getvalue()


def test_a_reader_that_leaves_does_not_fail_the_run():
    program = """if True:
        import sys
        from noxyard.core.report.console import open_console
        console = open_console()
        sys.stdin.read()
        console.step_started("a", "new", "")
        console.step_output("a", b"x" * 1_000_000)
        print("later output")
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.close()
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.needs("posix")
@pytest.mark.parametrize("buffering", [0, 8192])
def test_a_non_blocking_pipe_gets_every_byte(buffering):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    data, received = os.urandom(500_000), []
    with os.fdopen(reading, "rb") as reader:
        thread = threading.Thread(target=lambda: received.append(reader.read()))
        thread.start()
        with io.TextIOWrapper(os.fdopen(writing, "wb", buffering)) as file:
            Stream(file).write(data)
        thread.join()
    assert received == [data]


def test_the_estimate_follows_the_recent_pace():
    step = Running("")
    step.advance(500, 1000, "items", 0)  # From the compiler's cache.
    assert step.seconds_left(0) is None
    for second in range(1, 101):
        step.advance(500 + second, 1000, "items", second)
    assert step.seconds_left(100) == 400
    step.advance(1, 50, "items", 101)
    assert step.seconds_left(101) is None


FIVE_AT_ONCE = """
import pathlib, sys
from noxyard.core.records import StepRecord
from noxyard.core.report.console import open_console
from tests.report.samples import failed_run
folder = pathlib.Path(sys.argv[1])
console, run = open_console(), failed_run(folder)
names = [f"old{n}" for n in range(30)] + [f"busy{n}" for n in range(5)]
console.run_started(run, names)
for name in names[:30]:
    console.step_finished(StepRecord(name, "failed" if name == "old0" else "ran", "new"))
for name in names[30:]:
    console.step_started(name, "new", "")
    console.step_output(name, b"early\\n" * 99)
    console.step_output(name, b"\\x1b[2J10%\\r90% of " + name.encode() + b"=" * 200)
console.step_progress("busy0", 1 << 20, 4 << 20, "bytes")
input()
console.run_finished(run, folder)
input()
"""


@pytest.mark.needs("tmux")
def test_in_a_real_terminal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")

    def tmux(*words):
        argv = ["tmux", "-u", "-f", os.devnull, "-S", "socket", *map(str, words)]
        return subprocess.check_output(argv, cwd=folder, encoding="utf-8")

    def showing(words):
        return until(lambda: words in (seen := tmux("capture-pane", "-pJ", "-S", "-")) and seen)

    tmux("new", "-d", "-x", 80, "-y", 24, "-c", ROOT, sys.executable, "-c", FIVE_AT_ONCE, folder)
    try:
        showing("1.0 MiB of 4.0 MiB")
        screen = showing("30 of 35 steps done")
        assert screen.count("whisper: profile full") == 1
        assert all(f"90% of busy{n}" in screen for n in range(5))
        assert "failed     old0" in screen
        assert "10%" not in screen
        tmux("send-keys", "Enter")
        screen = showing("reproduce")
        assert "busy" not in screen
        assert "--set 'whisper.model=/mnt/my models' --shell build" in screen
        assert tmux("display", "-p", "#{cursor_flag}").strip() == "1"
    finally:
        tmux("kill-server")


PRINTS = """
    import sys
    import noxyard

    def talk(ctx, token):
        print("out", token)
        print("err", token, file=sys.stderr)
        print("unfinished", token, end="")

    @noxyard.pipeline()
    def job(plan):
        plan.call("talk", talk, noxyard.Secret("MY_TOKEN"))

    noxyard.register(job)
"""


@pytest.mark.needs("posix")
def test_what_a_step_prints_above_the_live_display_is_masked(yard):
    yard.write("noxfile.py", PRINTS)
    in_terminal = "import pty, sys; pty.spawn([sys.executable, '-m', 'nox', '-s', 'job'])"
    env = {"TERM": "xterm", "MY_TOKEN": "hunter2-hunter2", "NOXYARD_CACHE_DIR": str(yard.cache)}
    shown = subprocess.check_output(
        [sys.executable, "-c", in_terminal],
        cwd=yard.folder,
        env={"PATH": os.environ["PATH"], **env},
        stdin=subprocess.DEVNULL,
        encoding="utf-8",
    )
    assert "\x1b[?25l" in shown  # The live display hides the cursor.
    assert re.findall(r"(out|err|unfinished) \*\*\*", shown) == ["out", "err", "unfinished"]
    assert "hunter2" not in shown


def test_a_note_is_said_once_at_the_end_and_not_when_no_step_started(desk, capfd):
    def job(plan):
        plan.note("This tests nothing much.")
        plan.run("step", *PYTHON, "print('working')")

    def stopped(plan):
        job(plan)
        plan.lack("There is no GPU.", "Find one.")

    desk.run(job)
    before, _, after = capfd.readouterr().out.partition("\nworking")
    assert (before.count("nothing much"), after.count("nothing much")) == (0, 1)
    desk.run(job)
    assert capfd.readouterr().out.count("job: runner host") == 1
    desk.run(stopped)
    assert "nothing much" not in capfd.readouterr().out


ECHOES = """
    import sys
    import noxyard

    @noxyard.pipeline()
    def job(plan):
        plan.run("step", sys.executable, "-c", "pass", "an-argument", remember=False)

    noxyard.register(job)
"""


def test_commands_are_shown_when_nox_is_verbose(yard):
    yard.write("noxfile.py", ECHOES)
    assert "an-argument" not in yard.passes("job").output
    assert re.search(r"(?m)^\$ .* an-argument", yard.passes("job -v").stdout)


@pytest.mark.parametrize("asked", [False, True])
def test_a_terminal_shows_commands_only_when_asked(tmp_path, asked):
    file = Terminal(io.BytesIO(), encoding="utf-8")
    console = LiveConsole(Stream(file), asked)
    console.step_started("build", "new", "ninja -C out")
    console.run_finished(RunRecord("1", "s", None, "passed"), tmp_path)
    assert (b"$ ninja -C out" in file.buffer.getvalue()) == asked


def test_a_gate_reads_passed_everywhere_but_in_the_record(desk, capfd):
    def job(plan):
        text = plan.call("text", steps.write, "1").out / "text.txt"
        plan.gate("size", steps.at_most, text, 2)

    run = desk.run(job)
    shown = " ".join(capfd.readouterr().out.split())
    assert run.statuses == {"text": "ran", "size": "ran"}
    for words in ("text ran in", "size passed in", "ran text", "passed size", ": 1 passed, 1 ran"):
        assert words in shown
    folder = desk.workdir / "runs" / run.record.id
    assert "| size | ✅ passed |" in (folder / "summary.md").read_text("utf-8")
    page = (folder / "report.html").read_text("utf-8")
    # The run, the gate's card, its measure, and the rows of the two steps.
    assert re.findall(r'class="badge \w+">(\w+)', page) == [*["passed"] * 3, "ran", "passed"]


def test_a_gate_on_stale_inputs_does_not_read_passed():
    assert wording.status(StepRecord("size", "ran", "", kind="gate", left_out=True)) == "ran"
