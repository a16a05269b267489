"""Restoring a 240 MB output: from the work folder, and from a server on loopback."""

from __future__ import annotations

import functools
import http.server
import random
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perf import turborepo
from perf.timing import Ratio, in_turn, run
from perf.workloads import job, project, steps

_BUILD = "built = plan.run('build', 'cp', '-r', {big!r}, noxyard.OUT)"


def _big(scratch: Path) -> str:
    """Sixty files that do not compress, as a wheel or a model does not."""
    (folder := scratch / "big").mkdir()
    dice = random.Random(1)
    for number in range(60):
        (folder / f"part{number}").write_bytes(dice.randbytes(4 * 10**6))
    return str(folder)


def restore(scratch: Path) -> Iterator[Ratio]:
    """Time a whole call of each tool, after its folder of 60 random files was deleted.

    That folder is noxyard's artifact, and Turborepo's `dist`.
    """
    big = _big(scratch)
    ours = project(scratch / "ours", _BUILD.format(big=big), "plan.artifact('dist', built.out)")
    (theirs := scratch / "theirs").mkdir()
    turborepo.add_task(theirs, f"cp -r {big} dist", "package.json", "dist/**")

    def noxyard() -> float:
        shutil.rmtree(ours / ".noxyard/artifacts", ignore_errors=True)
        return job(ours).seconds

    def peer() -> float:
        shutil.rmtree(theirs / "dist", ignore_errors=True)
        return turborepo.build(theirs)

    pairs = in_turn(noxyard, peer, 7)
    assert [each["status"] for each in steps(ours)] == ["skipped", "skipped"]
    assert turborepo.was_a_hit(theirs)
    yield Ratio("Restoring 240 MB from the local cache", "Turborepo", 1, pairs)


def fetch(scratch: Path) -> Iterator[Ratio]:
    """Time the steps in a new work folder, with the look-up and the SHA-256, but not nox's start.

    The peer unpacks the same archive from the same server, and verifies nothing.
    """
    reader = "plan.run('read', 'true', built.out, remember=False)"
    ours = project(scratch / "ours", _BUILD.format(big=_big(scratch)), reader)
    job(ours, f"--set=cache.remote={scratch / 'remote'}", "--set=cache.push=true")
    (archive,) = (scratch / "remote/cas").iterdir()

    class Files(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source: Any, outputfile: Any) -> None:
            self.connection.sendfile(source)

        def log_message(self, *_: Any) -> None:
            pass

    handler = functools.partial(Files, directory=str(scratch / "remote"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"

        def noxyard() -> float:
            shutil.rmtree(ours / ".noxyard")
            job(ours, f"--set=cache.remote={url}")
            assert [each["status"] for each in steps(ours)] == ["skipped", "ran"]
            return float(sum(each["seconds"] for each in steps(ours)))

        def curl() -> float:
            shutil.rmtree(scratch / "out", ignore_errors=True)
            return run(scratch, "sh", "-c", f"curl -sf {url}/cas/{archive.name} | tar x").seconds

        pairs = in_turn(noxyard, curl, 7)
        yield Ratio("Fetching 240 MB from a shared cache", "`curl` into `tar`", 1.5, pairs)
        server.shutdown()
