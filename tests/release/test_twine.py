"""A team's own artifact of wheels, as twine sees it."""

import subprocess
import sys

from noxyard.core.records import Manifest
from tests.release.wheels import make_wheel


def test_twine_accepts_a_folder_inside_an_artifact(desk):
    """The manifest lies at the artifact's top, so `dist/*` matches only the user's own files."""

    def job(plan):
        built = plan.call("build", build_wheel)
        plan.artifact("wheels", files={"dist": built.out})

    desk.run(job)
    argv = [sys.executable, "-m", "twine", "check", "dist/*"]
    done = subprocess.run(argv, cwd=desk.artifact("wheels"), capture_output=True, text=True)
    assert (done.returncode, "PASSED" in done.stdout) == (0, True), done.stdout
    (listed,) = Manifest.read(desk.artifact("wheels")).files
    assert listed.path.startswith("dist/onnxruntime-")


def build_wheel(ctx):
    make_wheel(ctx.out)
