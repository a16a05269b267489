"""`build_wheel_cpu` with nothing to do, beside an empty nox session and Turborepo."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from perf import turborepo
from perf.timing import Ratio, run
from perf.workloads import NOX, empty_project, project, steps, with_sources

# Only the calls after the first are timed, and those never start it.
_BUILD_PY = """\
import pathlib, sys, zipfile
dist = pathlib.Path(sys.argv[sys.argv.index("--build_dir") + 1], "Release", "dist")
dist.mkdir(parents=True)
zipfile.ZipFile(dist / "onnxruntime-1.21.0-cp313-cp313-linux_x86_64.whl", "w").close()
"""
# What any exact answer on these libraries costs, with none of noxyard's own code.
_LEAST = """\
import os, subprocess, nox

@nox.session(venv_backend="none")
def least(session):
    if session.posargs == ["docker"]:
        import docker
        docker.from_env().info()
    listed = subprocess.check_output("git ls-files -z -c -o --exclude-standard".split())
    [os.lstat(name) for name in listed.split(b"\\0")[:-1]]
"""
_RUNNERS = {"docker": "in Docker", "host": "on the host"}


def checkout(folder: Path) -> Path:
    project(folder)
    (folder / "noxyard.toml").write_text('[build]\ndeps = "system"\n')
    (folder / "least.py").write_text(_LEAST)
    (folder / "VERSION_NUMBER").write_text("1.21.0\n")
    (folder / "tools/ci_build").mkdir(parents=True)
    (folder / "tools/ci_build/build.py").write_text(_BUILD_PY)
    turborepo.add_task(folder, "mkdir -p dist && touch dist/wheel", "src/**", "dist/**")
    return with_sources(folder, 8000)


def unchanged_build(scratch: Path) -> Iterator[Ratio]:
    """Time a whole `nox -s build_wheel_cpu` with `build.deps=system`, when nothing has changed.

    The checkout has generated files, and a `build.py` that only leaves a wheel. Turborepo has the
    same files as its `inputs`, and is started without npm's wrapper.
    """
    folder, empty = checkout(scratch / "checkout"), empty_project(scratch)

    def build(runner: str) -> float:
        options = ("--runner", runner, "--cache-dir", folder / ".nox/cache")
        return run(folder, NOX, "-s", "build_wheel_cpu", "--", *options).seconds

    for runner, where in _RUNNERS.items():
        rounds = [
            (
                build(runner),
                run(folder, NOX, "-f", "least.py", "--", runner).seconds,
                run(empty, NOX).seconds,
                turborepo.build(folder),
            )
            for _ in range(17)
        ]
        ours, least, nox, peer = zip(*rounds[2:], strict=True)
        assert {each["status"] for each in steps(folder, "build_wheel_cpu")} == {"skipped"}
        assert turborepo.was_a_hit(folder)
        work = f"Unchanged `build_wheel_cpu` {where}, 8,000 files"
        yield Ratio(work, "an empty nox session", 1.8, list(zip(ours, nox, strict=True)))
        shares = [(whole - start, its) for whole, start, its in zip(ours, nox, peer, strict=True)]
        yield Ratio("Our share of that, less an empty session", "Turborepo", 1.2, shares)
        floor = list(zip(least, nox, strict=True))
        yield Ratio(f"The least that it could take {where}", "an empty nox session", None, floor)
