"""`nox -s ci` and `nox -s ci_check`."""

import shutil
import sys

import pytest

from noxyard import catalog, pipeline
from noxyard.core.settings import Runs
from noxyard.errors import NoxyardError
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.tools.ci import check_gives
from noxyard.workflows.declaration import Job, Workflow
from tests.support.desk import call_in
from tests.workflows.project import PINNED, ROOT, changes, examples, generate, load, nox_step, run

BIG = '[ci]\npipelines = ["big-models"]\n'


def test_the_committed_wrappers_are_current():
    code, output = run(sys.executable, "-m", "nox", "-s", "ci_check", cwd=ROOT)
    assert code == 0, output


def test_the_manual_s_workflow_is_written_and_checked(yard):
    yard.write("noxfile.py", *examples("python"))
    yard.write("noxyard.toml", f'[ci]\npipelines = ["cpu-check"]\ninstall = "{PINNED}"')
    file = yard.folder / "ci/github/cpu-check.yml"
    assert "+    needs: [build]" in yard.passes("ci", "--dry-run").output
    assert not (yard.folder / "ci").exists()

    assert "GitHub does not run the files in" in yard.passes("ci").output
    assert load(file)["jobs"]["test"]["needs"] == ["build"]
    edited = file.read_text().replace("180", "5")
    file.write_text(edited)
    output = yard.fails("ci_check").output
    assert "-    timeout-minutes: 5\n+    timeout-minutes: 180\n" in output
    assert "nox -s ci" in output
    assert file.read_text() == edited

    noxfile = yard.folder / "noxfile.py"
    noxfile.write_text(noxfile.read_text().replace("drop-ort-linux-cpu", "drop-ort-linux-cpo"))
    assert "Did you mean drop-ort-linux-cpu" in yard.fails("ci_check").output


def notes_on_gives(folder, sessions, name, **fields):
    job = Job("one", sessions, pool="ubuntu-24.04", profile="lite", gives=[name], **fields)
    call = call_in(folder, "--cache-dir", str(folder / "cache"))
    return list(check_gives(call, Workflow("mine", [job])))


def test_what_a_job_gives_is_looked_for_in_each_of_its_plans(tmp_path):
    assert notes_on_gives(tmp_path, ["smoke", "stable_diffusion"], "generated-image") == []
    with pytest.raises(NoxyardError, match="gives generated-image, which its sessions do not make"):
        notes_on_gives(tmp_path, "smoke", "generated-image")
    matrix = {"kind": ["image", "picture"]}
    with pytest.raises(NoxyardError, match="gives generated-picture, "):
        notes_on_gives(tmp_path, "stable_diffusion", "generated-{leg.kind}", matrix=matrix)


def test_a_site_s_variables_count_towards_what_a_job_gives(tmp_path, monkeypatch):
    @pipeline(Runs())
    def count(plan, cfg):
        plan.artifact(f"kept-{cfg.keep}", plan.run("make", "true").out)

    monkeypatch.setitem(catalog.OWN, "count", count)
    variables = 'variables = { NOXYARD_RUNS_KEEP = 7, NOXYARD_CLEAN_ALL = "${{ vars.ALL }}" }'
    (tmp_path / "noxyard.toml").write_text(f'[ci.github."mine/*"]\n{variables}')
    assert notes_on_gives(tmp_path, "count", "kept-7", settings={"runs.keep": 3}) == []


def test_a_session_with_no_plan_is_said_to_be_unchecked(tmp_path):
    (note,) = notes_on_gives(tmp_path, "tests", "coverage")
    assert "mine/one gives was not checked" in note


@pytest.mark.parametrize("content", [b"name: ours\n", b"", b"\xff\x00"])
def test_a_file_that_noxyard_did_not_generate_stops_everything(tmp_path, content):
    (file := tmp_path / "ci/azure/big-models.yml").parent.mkdir(parents=True)
    file.write_bytes(content)
    with pytest.raises(NoxyardError, match="will not replace it"):
        generate(tmp_path, BIG)
    assert file.read_bytes() == content
    assert not (tmp_path / "ci/github").exists()


def test_the_files_of_a_noxfile_that_is_gone_are_taken_over(tmp_path):
    (tmp_path / "other.py").touch()
    generate(tmp_path, BIG, noxfile="other.py")
    assert "`nox -f other.py -s ci`" in (tmp_path / "ci/github/big-models.yml").read_text()
    with pytest.raises(NoxyardError, match="will not replace it"):
        generate(tmp_path, BIG)
    (tmp_path / "other.py").rename(tmp_path / "noxfile.py")
    generate(tmp_path, BIG)
    assert [each for each in tmp_path.rglob("*") if "other" in str(each) and each.is_file()] == []
    assert changes(tmp_path, BIG) == []


def test_only_this_noxfile_s_leftovers_are_removed(tmp_path):
    for name in ("noxfile.py", "other.py"):
        (tmp_path / name).touch()
    generate(tmp_path, '[ci]\npipelines = ["genai-directml"]')
    generate(tmp_path, '[ci]\npipelines = ["webgpu-native"]', noxfile="other.py")
    (tmp_path / "ci/github/ours.yml").write_text("name: ours\n")
    left = {name for name in generate(tmp_path, BIG) if name.startswith("github")}
    assert left == {"github/big-models", "github/webgpu-native", "github/ours"}


def names(folder, found):
    return {each.path.relative_to(folder).as_posix() for each in found}


def test_files_in_a_folder_that_is_no_longer_configured_are_left_over(tmp_path):
    generate(tmp_path, BIG + 'github_dir = ".github/workflows"\nazure_dir = ".pipelines"')
    now = BIG + 'systems = ["github"]\ngithub_dir = "ci/github"'
    assert names(tmp_path, (each for each in changes(tmp_path, now) if not each.new)) == {
        ".github/workflows/big-models.yml",
        ".github/actions/noxyard/action.yml",
        ".pipelines/big-models.yml",
        ".pipelines/noxyard/steps.yml",
    }
    generate(tmp_path, now)
    assert changes(tmp_path, now) == []


def test_a_copy_of_a_generated_file_is_reported_and_never_deleted(tmp_path):
    generate(tmp_path, BIG)
    copy = shutil.copy(tmp_path / "ci/github/big-models.yml", tmp_path / "ours.yaml")
    generate(tmp_path, BIG)
    assert [(each.path, each.is_copy) for each in changes(tmp_path, BIG)] == [(copy, True)]


@pytest.mark.parametrize("mark", ["noxfile.py", ".git", "pyvenv.cfg"])
def test_the_files_of_a_project_inside_this_one_are_not_left_over(tmp_path, mark):
    generate(tmp_path, BIG)
    shutil.copytree(tmp_path / "ci", tmp_path / "tools/inner/ci")
    (tmp_path / "tools/inner" / mark).touch()
    assert changes(tmp_path, BIG) == []


def test_a_file_that_git_or_an_editor_gave_other_line_ends_is_current(tmp_path):
    generate(tmp_path, BIG)
    file = tmp_path / "ci/github/big-models.yml"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert changes(tmp_path, BIG) == []


OWN = Workflow("mine", [Job("one", "smoke", pool="ubuntu-24.04")])
FIVE = {"big-models", "py-packaging", "webgpu-native", "genai-directml", "migraphx-benchmark"}


def workflows_in(folder):
    return {path.stem for path in folder.glob("*.yml")}


@pytest.mark.parametrize(
    ("remote", "folder"),
    [
        ("https://github.com/team/app", ".github/workflows"),
        ("git@github.example.com:team/app.git", ".github/workflows"),
        ("ssh://git@team.ghe.com/team/app", ".github/workflows"),
        ("https://gitlab.example.com/github/app", "ci/github"),
    ],
)
def test_a_github_repository_gets_its_own_workflows_where_github_reads(tmp_path, remote, folder):
    run("git", "init", tmp_path, check=True)
    run("git", "-C", tmp_path, "remote", "add", "origin", remote, check=True)
    generate(tmp_path, workflows=[OWN])
    assert workflows_in(tmp_path / folder) == workflows_in(tmp_path / "ci/azure") == {"mine"}
    # A clone from elsewhere must find the same files current.
    run("git", "-C", tmp_path, "remote", "remove", "origin", check=True)
    assert changes(tmp_path, workflows=[OWN]) == []


def test_files_that_were_generated_before_stay_where_they_are(tmp_path):
    generate(tmp_path)
    (tmp_path / ".github").mkdir()
    generate(tmp_path, workflows=[OWN])
    assert workflows_in(tmp_path / "ci/github") == {*FIVE, "mine"}
    assert not any((tmp_path / ".github").iterdir())
    with pytest.raises(NoxyardError, match="would start to run the built-in workflows big-models"):
        changes(tmp_path, '[ci]\ngithub_dir = ".github/workflows"', [OWN])


def test_a_built_in_workflow_is_switched_on_only_in_its_own_project_or_by_name(tmp_path):
    (live := tmp_path / ".github/workflows").mkdir(parents=True)
    with pytest.raises(NoxyardError, match="declares no workflow"):
        changes(tmp_path)
    for marker in ONNXRUNTIME.markers:
        (tmp_path / marker).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / marker).touch()
    generate(tmp_path)
    assert workflows_in(live) == {"big-models", "py-packaging"}
    generate(tmp_path, '[ci]\npipelines = ["genai-directml"]')
    assert workflows_in(live) == {"genai-directml"}


def test_only_a_pipeline_with_profiles_needs_its_job_to_name_one(tmp_path):
    def call_of(session, **fields):
        own = Workflow("mine", [Job("one", session, pool="ubuntu-24.04", **fields)])
        return nox_step(generate(tmp_path, workflows=[own])["github/mine"]["jobs"]["one"])["run"]

    assert call_of("smoke") == call_of("smoke", profile=None) == "nox -s smoke"
    assert call_of("whisper", profile=None) == "nox -s whisper"
    with pytest.raises(NoxyardError, match="calls whisper, which has profiles"):
        call_of("whisper")
