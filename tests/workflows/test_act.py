"""Generated workflows, really run by act."""

import shutil
import sys
import venv

import pytest
from uv import find_uv_bin

from tests.support.yard import Yard
from tests.workflows.act import act, commit_all
from tests.workflows.project import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.needs("act", "posix")]

NOXFILE = """
    from pathlib import Path

    import nox
    import noxyard
    from noxyard import Job, Parameter, Settings, Trigger, Verdict, Workflow, pipeline


    class Words(Settings, table="words"):
        said: str = "hello"
        leg: str = "first"
        folder: Path = Path()


    def write(ctx, text):
        (ctx.out / "said.txt").write_text(text)


    def all_said(folder, count):
        said = [path.read_text() for path in sorted(folder.rglob("said.txt"))]
        return Verdict(said == ["hello"] * count, f"heard {said}")


    @pipeline(Words())
    def speak(plan, cfg):
        plan.artifact(f"words-{cfg.leg}", plan.call("write", write, cfg.said).out)


    @pipeline(Words())
    def listen(plan, cfg):
        plan.gate("words", all_said, cfg.folder, 1 if cfg.leg == "first" else 2)


    @nox.session(venv_backend="none")
    def choose(session):
        assert "site-packages" in noxyard.__file__
        noxyard.fan_out([{"id": "a", "machine": "here"}, {"id": "b", "machine": "here"}])


    def job(name, session, **more):
        return Job(name, session, pool="ubuntu-24.04", profile="lite", **more)


    noxyard.register(speak, listen, "ci")
    noxyard.add_workflow(Workflow(
        "pair",
        push=Trigger(),
        parameters=[Parameter("said", "What to say", "hello", setting="words.said")],
        jobs=[
            job("speak", "speak", gives=["words-first"]),
            job("listen", "listen", takes=["words-first"], settings={"words.folder": "{incoming}"}),
        ],
    ))
    leg = {"words.leg": "{leg.id}"}
    noxyard.add_workflow(Workflow("matrix", [
        job("choose", "choose", reports=False),
        job("here", "speak", legs=("choose", "here"), settings=leg, gives=["words-{leg.id}"]),
        job("there", "speak", legs=("choose", "there"), settings=leg, gives=["words-{leg.id}"]),
        job("gather", "listen", takes=["words-*"],
            settings={"words.folder": "{incoming}", "words.leg": "all"}),
    ]))
"""


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A repository with a built noxyard in it, and a Python with only pip."""
    scratch = tmp_path_factory.mktemp("team")
    yard = Yard(scratch / "repository", scratch / "cache")
    code, output = run(find_uv_bin(), "build", "--wheel", "-o", scratch / "dist", ROOT)
    assert code == 0, output
    (wheel,) = scratch.glob("dist/*.whl")
    shutil.copy(wheel, yard.folder)
    yard.write("noxfile.py", NOXFILE)
    yard.write(
        "noxyard.toml",
        f"""[ci]
        install = "{wheel.name}"
        python = "{sys.version_info[0]}.{sys.version_info[1]}"
        systems = ["github"]
        [ci.github."*"]
        job_keys.env.PIP_COMPILE = "0"
        job_keys.env.PIP_DISABLE_PIP_VERSION_CHECK = "1"
        # act would start a matrix's legs together.
        [ci.github."matrix/here"]
        job_keys.strategy.max-parallel = 1
        # With a step of its own after the call, this job does without the composite action.
        [ci.github."matrix/gather"]
        after = [{{ run = "echo nox ended in ${{{{ steps.nox.outcome }}}}" }}]
        """,
    )
    yard.passes("ci")
    commit_all(yard.folder)

    venv.create(scratch / "python", with_pip=True, symlinks=True)
    return {"repository": yard.folder, "tools": scratch / "python/bin"}


@pytest.mark.needs("network")
def test_an_artifact_passes_between_two_jobs(team, tmp_path):
    done = act(tmp_path, workflow="ci/github/pair.yml", event="push", **team)
    assert (done.code, done.results) == (0, {"speak": "success", "listen": "success"}), done.output
    assert "heard ['hello']" in done.output
    assert (done.artifacts / "words-first/said.txt").read_text() == "hello"


@pytest.mark.needs("network")
def test_a_failed_job_uploads_its_reports_and_a_parameter_stays_text(team, tmp_path):
    said = 'it\'s "$(echo no)"; `true`'
    repository, tools = team.values()
    options = ["ci/github/pair.yml", "workflow_dispatch", "--input", f"said={said}"]
    done = act(tmp_path, repository, *options, tools=tools)
    assert done.results == {"speak": "success", "listen": "failure"}, done.output
    assert done.code != 0
    assert (done.artifacts / "words-first/said.txt").read_text() == said
    assert list(done.artifacts.glob("reports-listen-1/*/junit.xml"))
    assert "::error" in done.output
    assert "gh run download 1" in done.output


@pytest.mark.needs("network")
def test_a_matrix_that_noxyard_works_out(team, tmp_path):
    done = act(tmp_path, workflow="ci/github/matrix.yml", event="workflow_dispatch", **team)
    assert done.code == 0, done.output
    assert "heard ['hello', 'hello']" in done.output
    assert (done.artifacts / "reports-here-a-1").is_dir()
    assert "nox ended in success" in done.output
    assert done.results.get("there") in (None, "skipped")
