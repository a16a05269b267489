"""Which generated jobs act runs, and what it hands them. nox and the install are stand-ins."""

import json
import shutil

import pytest

from noxyard import Job, Trigger, Workflow
from tests.workflows.act import act, commit_generated, program

pytestmark = [pytest.mark.slow, pytest.mark.needs("act", "posix")]

MODELS = {"stable_diffusion", "whisper"}


@pytest.mark.parametrize(
    ("branch", "options", "ran", "wheel"),
    [
        ("rel-1.21", "push", {"build_wheel_cuda", "llama2", *MODELS}, "new"),
        ("topic", "workflow_dispatch", {"build_wheel_cuda", *MODELS}, "new"),
        (
            "topic",
            "workflow_dispatch --input UseA100=true"
            " --input specificArtifact=true --input BuildId=7",
            {"llama2", *MODELS},
            "earlier",
        ),
        ("main", "push --env BUILD_FAILS=1", {"build_wheel_cuda"}, ""),
    ],
)
def test_which_of_the_big_models_jobs_run(tmp_path, branch, options, ran, wheel):
    """Here nox is a stand-in too, which notes its session and the wheel that it was given."""
    repository, tools, calls = (tmp_path / name for name in ("repository", "tools", "calls"))
    for folder in (repository, tools, calls, tmp_path / "store/7/drop-ort-linux-gpu"):
        folder.mkdir(parents=True)
    (tmp_path / "store/7/drop-ort-linux-gpu/wheel").write_text("earlier")
    program(tools / "python", "true")
    program(
        tools / "nox",
        f"""if [ "$2" != build_wheel_cuda ]; then exec cp "$7/wheel" "{calls}/$2"; fi
        out=.noxyard/artifacts/drop-ort-linux-gpu; touch "{calls}/$2"
        mkdir -p $out && printf new >$out/wheel && [ -z "$BUILD_FAILS" ]""",
    )
    commit_generated(repository, "big-models", branch=branch)
    done = act(tmp_path, repository, "ci/github/big-models.yml", *options.split(), tools=tools)
    assert {path.name for path in calls.iterdir()} == ran, done.output
    assert {(calls / name).read_text() for name in ran - {"build_wheel_cuda"}} <= {wheel}
    assert (done.code == 0) == bool(wheel), done.output


@pytest.fixture
def noted(tmp_path):
    """Runs a workflow with a stand-in for nox, whose script must print a line for each call."""
    repository, tools, calls = tmp_path / "repository", tmp_path / "tools", tmp_path / "calls"
    repository.mkdir()
    tools.mkdir()
    program(tools / "python", "true")

    def run_workflow(name, event, *options, nox='echo "$*"', payload=None):
        program(tools / "nox", f'( {nox} ) >>"{calls}"')
        calls.write_text("")
        (tmp_path / "event.json").write_text(json.dumps(payload or {}))
        options += ("--eventpath", tmp_path / "event.json") if payload else ()
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        done = act(tmp_path, repository, f"ci/github/{name}.yml", event, *options, tools=tools)
        assert "jobResult" in str(done.lines), done.output
        return sorted(calls.read_text().splitlines())

    run_workflow.repository = repository
    return run_workflow


def test_a_fixed_matrix_then_a_job_that_needs_it_on_tags(noted):
    common = {"pool": "ubuntu-24.04", "profile": None}
    jobs = [
        Job("test", "llama2({leg.type})", matrix={"type": ["fp16", "int4"]}, **common),
        Job("last", "smoke", needs=["test"], only_on_tags=["v*"], **common),
    ]
    commit_generated(noted.repository, "own", Workflow("own", jobs, push=Trigger()))
    legs, tag = ["-s llama2(fp16)", "-s llama2(int4)"], {"ref": "refs/tags/v1"}
    assert noted("own", "push") == legs
    assert noted("own", "push", payload=tag) == [*legs, "-s smoke"]
    assert noted("own", "push", payload=tag, nox='echo "$*"; [ "$2" != "llama2(int4)" ]') == legs


def test_publish_runs_only_when_asked_after_a_passed_check_and_from_a_release(noted):
    commit_generated(noted.repository, "py-packaging")
    nox = """echo "$2"; out=.noxyard/artifacts; case $2 in
        package_matrix) echo 'legs_linux_arm64=[{"id":"a"}]' >>"$GITHUB_OUTPUT" ;;
        package) mkdir -p $out/wheel-a; touch $out/wheel-a/a.whl ;;
        release_check) mkdir -p $out/release; touch $out/release/SHA256SUMS; [ -z "$BAD" ] ;;
        publish) ls "$NOXYARD_RELEASE_APPROVED"; ls "$NOXYARD_RELEASE_DIST/wheel-a" ;;
    esac"""
    checked = ["package", "package_matrix", "release_check"]
    published = sorted([*checked, "publish", "SHA256SUMS", "a.whl"])

    def run(ref, *options, **inputs):
        payload = {"ref": f"refs/{ref}", "inputs": {"publish": "true", **inputs}}
        return noted("py-packaging", "workflow_dispatch", *options, nox=nox, payload=payload)

    assert run("heads/rel-1.21", publish="false") == checked
    assert run("heads/rel-1.21") == published
    assert run("heads/rel-1.21", "--env", "BAD=1") == checked
    assert run("heads/topic") == checked
    assert run("heads/topic", index="https://test.pypi.org/legacy/") == published


def test_a_fork_s_pull_request_gets_no_secret_and_does_not_push(noted):
    toml = '[cache]\nremote = "https://cache.example.com"'
    commit_generated(noted.repository, "genai-directml", toml=toml)
    options = ["--secret", "CACHE_TOKEN=token", "--secret", "CACHE_SIGNING_KEY=key"]
    options += ["--env", "GITHUB_REPOSITORY=team/genai"]
    nox = 'echo "$NOXYARD_CACHE_PUSH,$CACHE_TOKEN,$CACHE_SIGNING_KEY,$CI_RESULTS_FOLDER"'

    def pull_request(repository):
        # The team's own repository is a fork too.
        payload = {"pull_request": {"head": {"repo": {"full_name": repository, "fork": True}}}}
        return noted("genai-directml", "pull_request", *options, nox=nox, payload=payload)

    assert noted("genai-directml", "push", *options, nox=nox) == ["true,token,key,"]
    assert pull_request("team/genai") == ["true,token,key,"]
    assert pull_request("stranger/genai") == ["false,,,"]
