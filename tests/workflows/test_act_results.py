"""Generated jobs, run by act on a new machine each time, skip what an earlier run has done."""

import json
import sys

import pytest

from tests.support.yard import Yard
from tests.workflows.act import act, commit_all, program
from tests.workflows.project import PINNED

pytestmark = [pytest.mark.slow, pytest.mark.needs("act", "posix", "network")]

NOXFILE = """
    import subprocess
    import sys

    import noxyard
    from noxyard import CheckoutKind, Job, Trigger, Workflow, pipeline

    OURS = CheckoutKind("ours", "our project", ("kernel.c",))


    def compile_wheel(ctx, checkout):
        # A published wheel stands in for hours of compiling. The source says which.
        wanted = (checkout / "kernel.c").read_text()
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps"]
        subprocess.run([*pip, "-d", ctx.out, wanted], check=True)


    @pipeline()
    def build(plan):
        plan.artifact("wheel", plan.call("compile", compile_wheel, plan.checkout(OURS)).out)


    noxyard.register(build, "smoke", "ci")
    noxyard.add_workflow(Workflow("check", push=Trigger(), jobs=[
        Job("build", "build", pool="ubuntu-24.04", profile="lite", gives=["wheel"]),
        Job("model", "smoke", pool="ubuntu-24.04", profile="lite", wheel="wheel"),
    ]))
"""


def test_a_second_run_builds_nothing_and_a_changed_readme_reruns_no_model(tmp_path):
    yard = Yard(tmp_path / "repository", tmp_path / "cache")
    yard.write("noxfile.py", NOXFILE)
    yard.write("noxyard.toml", f'[ci]\ninstall = "{PINNED}"\nsystems = ["github"]')
    yard.write("kernel.c", "onnxruntime==1.21.0")
    yard.write("README.md", "Old words.")
    yard.passes("ci")
    commit_all(yard.folder)
    (tools := tmp_path / "tools").mkdir()
    program(tools / "python", "true")  # Other tests run the install.
    program(tools / "nox", f'exec "{sys.executable}" -m nox "$@"')

    def steps_that_ran(number):
        done = act(tmp_path, yard.folder, "ci/github/check.yml", "push", tools=tools, number=number)
        assert done.results == {"build": "success", "model": "success"}, done.output
        assert list(done.artifacts.glob("wheel/*.whl"))
        assert [line for line in done.output.splitlines() if "::warning" in line] == []
        records = [json.loads(f.read_bytes()) for f in done.artifacts.glob("reports-*/*/run.json")]
        assert len(records) == 2
        steps = (step for record in records for step in record["steps"])
        # Each machine makes its own environment, and hands on its own artifact.
        work = (step for step in steps if step["name"] not in ("install", "artifact:wheel"))
        return {step["name"] for step in work if step["status"] != "skipped"}

    first = steps_that_ran(1)
    assert first > {"compile", "run"}
    assert steps_that_ran(2) == set()
    yard.write("README.md", "New words.")
    commit_all(yard.folder)
    # The build reads the whole checkout, and `wheel` reads which commit the wheel came from.
    assert steps_that_ran(3) == {"compile", "wheel"}
