"""The real sessions accept what the committed wrappers ask of them, and make what they upload."""

import functools
import json
import re
import shlex

import pytest

from noxyard import catalog
from noxyard.ort.release.matrix import TARGETS
from tests.ort import standins
from tests.workflows.project import ROOT, jobs_of, load, nox_step

pytestmark = pytest.mark.slow

FILES = sorted([*ROOT.glob("ci/github/*.yml"), *ROOT.glob(".github/workflows/*.yml")])
JOBS = [
    pytest.param(file, job, id=f"{file.stem}/{job}") for file in FILES for job in load(file)["jobs"]
]
TYPED = {
    "rocm_version": "6.2",
    "script_repo": "https://example.com/team/scripts",
    "result_repo": "https://example.com/team/results",
    "result_path": "raw results",
}


def evaluated(text, document, job):
    """`text` as GitHub would fill it in, for a run with the default parameters."""
    events = document["on"]
    inputs = (events.get("workflow_dispatch") or events.get("workflow_call") or {}).get("inputs")

    def value(found):
        context, name = re.search(r"(\w+)\.(\w+)", found[0]).groups()
        if context == "inputs":
            return str(TYPED.get(name) or inputs[name]["default"])  # Azure too writes `True`.
        if name == "id":
            release = (1, 29) if job == "linux_arm64_cuda" else (1, 23)
            own = (t for t in TARGETS if t.machine.replace("-", "_") == job and t.is_in(release))
            return f"{next(own).name}_cp311"
        return {"tool_cache": "tools", "build_number": "20250306.7"}.get(name, "made-up")

    return re.sub(r"\$\{\{.*?\}\}", value, text)


@pytest.mark.parametrize(("file", "name"), JOBS)
def test_a_job_s_call(file, name, yard):
    document = load(file)
    job, fill = document["jobs"][name], functools.partial(evaluated, document=document, job=name)
    step = nox_step(job)
    variables = document.get("env", {}) | step["env"]
    for size in ("NOXYARD_BUILD_CCACHE_GIB", "CI_RESULTS_MIB"):
        variables.pop(size, None)  # Only GitHub's cache has a limit.
    azure = load(ROOT / "ci/azure" / file.name)
    twin = nox_step(jobs_of(azure)[name])
    assert (twin["run"], {*azure.get("variables", ()), *twin["env"]}) == (step["run"], {*variables})

    sessions, _, options = step["run"].removeprefix("nox -s ").partition(" -- ")
    if sessions in ("tests", "tests_lowest", "lint"):
        return  # This project's own, with no plan: running this test suite is their test.
    for folder in re.findall(r"--wheel (\.\S+)", options):
        standins.wheel(yard.folder / folder, "onnxruntime_gpu", tag="cp310-cp310-linux_x86_64")
    if file.stem == "big-models":
        standins.checkout(yard.folder)
    standins.wheel(yard.workdir / "incoming/wheel-one")
    yard.write(".noxyard/incoming/release/SHA256SUMS", f"{'0' * 64}  approved.whl")
    env = {key: fill(value) for key, value in variables.items()}
    if "NOXYARD_PACKAGE_LEGS" in env:
        env["NOXYARD_RELEASE_VERSION"] = "1.29.0" if name == "linux_arm64_cuda" else "1.23.0"
    options = [*shlex.split(options), "--dry-run", "--json"]
    printed = yard.passes(" ".join(shlex.split(sessions)), *options, env=env).stdout
    plans = [json.loads(line) for line in printed.splitlines()]
    assert plans
    if sessions not in catalog.SESSIONS or catalog.SESSIONS[sessions].module.startswith("pipe"):
        assert all(plan["steps"] for plan in plans)

    steps = json.dumps([plan.get("steps") for plan in plans]).replace("\\\\", "/")
    paths = [each.get("with", {}).get("path", "") for each in job["steps"]]
    for path in map(fill, [*paths, f".noxyard/artifacts/{step.get('gives', '')}"]):
        if artifact := path.partition(".noxyard/artifacts/")[2]:
            assert re.search(rf'artifact:{artifact}"', steps)
        if cache := path.partition("/noxyard/folders/")[2]:
            assert re.search(rf"folders/{cache.replace('*', '[0-9a-f]+')}\b", steps)
