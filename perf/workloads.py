"""The work that is measured. Each function gets an empty folder, and yields its ratios."""

from __future__ import annotations

import http.server
import json
import os
import random
import shutil
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from noxyard.core.files import sha256_file
from noxyard.ort import releases
from noxyard.ort.model_tools import lite_pins
from perf.timing import Cost, Ratio, in_turn, run

NOX = Path(sys.executable).with_name("nox")
IMAGE = "debian:bookworm-slim"
EMPTY = "import nox\n\n@nox.session(venv_backend='none')\ndef empty(session): pass\n"
TASKFILE = """version: '3'
tasks:
  build:
    method: checksum
    sources: ['src/**/*']
    cmds: ['true']
"""


def project(folder: Path, *body: str) -> Path:
    """A noxfile with every built-in session, and a pipeline `job` of these lines."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"    {line}\n" for line in body)
    job = f"@noxyard.pipeline(runner='docker')\ndef job(plan):\n{lines}noxyard.register(job)\n"
    (folder / "noxfile.py").write_text(f"import noxyard\nnoxyard.register()\n{job if body else ''}")
    return folder


def job(folder: Path, *options: str | Path) -> Cost:
    return run(folder, NOX, "-s", "job", "--", "--cache-dir", folder / ".nox/cache", *options)


def steps(folder: Path, session: str = "job") -> list[dict[str, Any]]:
    return list(json.loads((folder / f".noxyard/latest/{session}.json").read_text())["steps"])


def empty_project(scratch: Path) -> Path:
    (scratch / "empty").mkdir(exist_ok=True)
    (scratch / "empty/noxfile.py").write_text(EMPTY)
    return scratch / "empty"


def listing(scratch: Path) -> Iterator[Ratio]:
    """Time `nox -l` on a noxfile that registers every built-in session."""
    ours, theirs = project(scratch / "ours"), empty_project(scratch)
    pairs = in_turn(
        lambda: run(ours, NOX, "-l").seconds, lambda: run(theirs, NOX, "-l").seconds, 15
    )
    yield Ratio("`nox -l`, all sessions", "one empty session", 1.3, pairs)


def _checkout(folder: Path, files: int) -> Path:
    kind = "noxyard.CheckoutKind('tree', 'tree', ('src',))"
    project(folder, f"plan.run('build', 'true', reads=[plan.checkout({kind})])")
    (folder / "Taskfile.yml").write_text(TASKFILE)
    return with_sources(folder, files)


def with_sources(folder: Path, files: int) -> Path:
    """Make the folder a git repository, with files of 8 kB on average, sixteen to a folder."""
    ignored = ("/.task", "/.turbo", "/.nox", "/dist", "/output", "__pycache__")
    (folder / ".gitignore").write_text("\n".join(ignored))
    dice = random.Random(1)
    for number in range(files):
        file = folder / f"src/part{number >> 8}/module{number >> 4}/file{number}.cc"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(dice.randbytes(int(dice.expovariate(1 / 8000))))
    time.sleep(1)  # git reads again every file that is as new as its index.
    git = ("git", "-c", "core.compression=0", "-c", "core.bigFileThreshold=1", "-c", "gc.auto=0")
    who = ("-c", "user.name=perf", "-c", "user.email=perf@example.com")
    for arguments in (["init"], ["add", "-A"], ["commit", "-qm", "Files"]):
        run(folder, *git, *who, *arguments)
    return folder


def unchanged(scratch: Path) -> Iterator[Ratio]:
    """Time a whole nox call of a one-step pipeline that reads a git checkout of generated files.

    go-task has the same files as its `sources`.
    """

    def ours(folder: Path) -> Cost:
        cost = job(folder)
        assert [each["status"] for each in steps(folder)] == ["skipped"]
        return cost

    def go_task(folder: Path) -> float:
        return run(folder, "task", "build").seconds

    small, large = _checkout(scratch / "small", 8000), _checkout(scratch / "large", 80000)
    for folder, files, count in ((small, "8,000", 9), (large, "80,000", 3)):
        job(folder)
        pairs = in_turn(
            partial(lambda each: ours(each).seconds, folder), partial(go_task, folder), count
        )
        yield Ratio(f"Unchanged build of {files} files", "go-task with checksums", 0.4, pairs)
    empty = empty_project(scratch)
    pairs = in_turn(lambda: ours(small).seconds, lambda: run(empty, NOX).seconds, 15)
    yield Ratio("Unchanged build of 8,000 files", "an empty nox session", 2, pairs)
    both = [(ours(large), ours(small)) for _ in range(3)]
    yield Ratio("Time at 80,000 files", "at 8,000", 10, [(a.seconds, b.seconds) for a, b in both])
    yield Ratio(
        "Memory at 80,000 files", "at 8,000", 10, [(a.peak_mib, b.peak_mib) for a, b in both], "MiB"
    )


def many_steps(scratch: Path) -> Iterator[Ratio]:
    """Time a whole first nox call, in which each step runs `true`."""

    def first_run(count: int) -> float:
        line = f"[plan.run(f'step{{n}}', 'true') for n in range({count})]"
        folder = project(scratch / os.urandom(4).hex(), line)
        seconds = job(folder).seconds
        assert [each["status"] for each in steps(folder)] == ["ran"] * count
        return seconds

    pairs = in_turn(partial(first_run, 2000), partial(first_run, 200), 3, warm=False)
    yield Ratio("A first run of 2,000 trivial steps", "of 200", 12, pairs)


def _in_container(folder: Path, *argv: str) -> Path:
    image = f"plan.image('image', noxyard.Image(name={IMAGE!r}))"
    return project(folder, f"plan.run('step', *{argv!r}, image={image}, remember=False)")


def _docker_run(folder: Path, *argv: str) -> float:
    return run(folder, "docker", "run", "--rm", "--network", "host", IMAGE, *argv).seconds


def watching(scratch: Path) -> Iterator[Ratio]:
    """Time a watched step alone, under `--force`, without nox's start.

    The peer is the same step with `remember=False`, since a step that is never skipped is not
    watched.
    """
    root = Path(__file__).parents[1]
    (scratch / "a.cc").write_text(
        "#include <gtest/gtest.h>\n#include <regex>\n"
        'TEST(A, B) { EXPECT_TRUE(std::regex_match("a", std::regex("a+"))); }\n'
    )
    tests = [str(root / "tests" / name) for name in ("config", "bisection/test_history.py")]
    works = {
        "A watched compile": ["g++", "-O2", "-c", str(scratch / "a.cc")],
        "A watched pytest run": [sys.executable, "-m", "pytest", "-pno:cacheprovider", *tests],
        "A watched Python that only imports": [sys.executable, "-c", "import docker, numpy, rich"],
    }
    for number, (title, argv) in enumerate(works.items()):

        def seconds(remember: bool, argv: list[str] = argv, number: int = number) -> float:
            step = f"plan.run('step', *{argv}, remember={remember})"
            job(folder := project(scratch / f"{number}-{remember}", step), "--force")
            return float(steps(folder)[-1]["seconds"])

        pairs = in_turn(partial(seconds, True), partial(seconds, False), 7)
        yield Ratio(title, "the same step, unwatched", None if "imports" in title else 1.1, pairs)


def container(scratch: Path) -> Iterator[Ratio]:
    """Time the step alone, with its key, log and hashing, but without nox's start.

    Both sides use the host's network. Both wait for the engine to create, start and remove the
    container, so the ratio lies near 1.
    """
    folder = _in_container(scratch, "true")

    def step() -> float:
        job(folder, "--set", "docker.network=host")
        return float(steps(folder)[-1]["seconds"])

    pairs = in_turn(step, lambda: _docker_run(folder, "true"), 45)
    yield Ratio("A container step that does nothing", "`docker run --rm`", 1, pairs)


def logs(scratch: Path) -> Iterator[Ratio]:
    """Time a whole nox call, with its console in a file, for lines of 66 bytes.

    noxyard writes them to the step's log as well. The engine keeps no log of noxyard's containers,
    which is most of the gain.
    """

    def lines(count: int) -> tuple[str, ...]:
        return ("seq", "-f", "%065.0f", str(count))

    many, few = (_in_container(scratch / str(count), *lines(count)) for count in (10**6, 10**4))
    pairs = in_turn(lambda: job(many).seconds, lambda: _docker_run(few, *lines(10**6)), 3)
    assert Path(steps(many)[-1]["log"]).stat().st_size == 66 * 10**6
    yield Ratio("A million log lines from a container", "`docker run` to a file", 0.6, pairs)
    pairs = in_turn(lambda: job(many).peak_mib, lambda: job(few).peak_mib, 3, warm=False)
    yield Ratio("Memory for a million lines", "for ten thousand", 1.1, pairs, "MiB")


def download(scratch: Path) -> Iterator[Ratio]:
    """Time a whole nox call that downloads from a server on loopback.

    noxyard hashes while it receives, and Python's SHA-256 may be faster than `sha256sum`.
    """
    big, block = scratch / "big", random.Random(1).randbytes(10**6)
    with big.open("wb") as file:
        file.writelines(block for _ in range(1000))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Length", str(big.stat().st_size))
            self.end_headers()
            with big.open("rb") as file:
                self.connection.sendfile(file)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/big"
        folder = project(
            scratch / "ours", f"plan.download('big', {url!r}, sha256={sha256_file(big)!r})"
        )

        def ours() -> float:
            shutil.rmtree(folder / ".nox", ignore_errors=True)
            return job(folder).seconds

        def curl() -> float:
            (scratch / "copy").unlink(missing_ok=True)
            return run(scratch, "sh", "-c", f"curl -sf -o copy {url} && sha256sum copy").seconds

        yield Ratio("A verified 1 GB download", "curl, then sha256sum", 0.8, in_turn(ours, curl, 3))
        server.shutdown()


def first_call(scratch: Path) -> Iterator[Ratio]:
    """Each side installs noxyard from a fresh copy, with empty caches, and lists the sessions."""
    root = Path(__file__).parents[1]

    def seconds(*commands: tuple[str, ...]) -> float:
        copy = scratch / os.urandom(4).hex()
        for name in ("ci", "docker", "scripts"):
            shutil.copytree(root / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("LICENSE", "README.md", "noxfile.py", "pyproject.toml"):
            shutil.copy(root / name, copy)
        empty = ("env", f"UV_CACHE_DIR={copy}/.cache/uv", f"PIP_CACHE_DIR={copy}/.cache/pip")
        return sum(run(copy, *empty, *each).seconds for each in commands)

    with_pip = (
        (sys.executable, "-m", "venv", "--without-pip", ".venv"),
        (sys.executable, "-m", "pip", "--python", ".venv", "install", "-e", "."),
        (".venv/bin/nox", "-l"),
    )
    ours = partial(seconds, (sys.executable, "scripts/bootstrap.py", "-l"))
    pairs = in_turn(ours, partial(seconds, *with_pip), 2, warm=False)
    yield Ratio("A first `bootstrap.py -l`", "`pip install -e .`, then `nox -l`", 0.7, pairs)


def model_set_up(scratch: Path) -> Iterator[Ratio]:
    """Time a whole `nox -s whisper` with a changed wheel, and with its conversion held back.

    The peer is pip with a warm cache, which installs the same pins and the wheel in a new
    environment. The original's Whisper stage does that twice, in two fresh containers.
    """
    wheels, folder = scratch / "wheels", project(scratch / "ours")
    pip = (sys.executable, "-m", "pip")
    run(
        scratch,
        *pip,
        "download",
        "--no-deps",
        "-d",
        wheels,
        f"onnxruntime=={releases.NEWEST.version}",
    )
    wheel = next(wheels.glob("*.whl"))
    options = ("--profile", "lite", "--wheel", wheel)
    only = ("--only", "!convert,!transcribe,!score")
    set_up = partial(run, folder, NOX, "-s", "whisper", "--", *options)
    set_up()

    def ours() -> float:
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.comment = str(time.time_ns()).encode()
        cost = set_up(*only)
        assert {each["name"]: each["status"] for each in steps(folder, "whisper")}[
            "install-wheel"
        ] == "ran"
        return cost.seconds

    def original() -> float:
        python = scratch / "venv/bin/python"
        run(scratch, sys.executable, "-m", "venv", "--clear", "--without-pip", "venv")
        packages = lite_pins(releases.NEWEST.version)
        cpu_torch = [each.replace("torch==2.13.0", "torch==2.13.0+cpu") for each in packages]
        return sum(
            run(scratch, *pip, "--python", python, "install", *each).seconds
            for each in (cpu_torch, [wheel])
        )

    pairs = in_turn(ours, original, 2, warm=False)
    yield Ratio("`whisper`'s set-up with a new wheel", "one step's pip installs", 1 / 3, pairs)
    empty = empty_project(scratch)
    set_up()
    pairs = in_turn(lambda: set_up().seconds, lambda: run(empty, NOX).seconds + 1, 9)
    yield Ratio("An unchanged `whisper` run", "an empty nox session plus 1 s", 1, pairs)
