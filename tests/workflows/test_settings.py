"""What a site can set, and what it is told when that cannot work."""

import contextlib
import json
from importlib import metadata

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from noxyard.errors import NoxyardError
from noxyard.workflows import files, project, site
from noxyard.workflows.built_in import BIG_MODELS
from tests.workflows.azure import expanded
from tests.workflows.project import (
    PINNED,
    changes,
    examples,
    generate,
    jobs_of,
    kinds,
    load,
    nox_step,
    script,
)

SET_UP_PYTHON = "${{ runner.os =="
BIG = '[ci]\npipelines = ["big-models"]\n'


def test_settings_choose_the_pipelines_the_system_and_the_folder(tmp_path):
    toml = BIG + 'systems = ["github"]\ngithub_dir = ".github/workflows"'
    files = {each.path.relative_to(tmp_path).as_posix(): each for each in changes(tmp_path, toml)}
    workflow = ".github/workflows/big-models.yml"
    assert set(files) == {
        workflow,
        ".github/actions/noxyard/action.yml",
        "noxyard-ci.txt",
        "noxyard-ci.py",
    }
    assert "uses: ./.github/actions/noxyard " in files[workflow].new


def test_the_examples_of_a_feed_a_login_and_a_reusable_workflow(tmp_path):
    files = generate(tmp_path, "\n".join(examples("toml")))
    jobs = jobs_of(expanded(tmp_path / "ci/azure/big-models.yml"))
    steps = kinds(jobs["llama2"])
    assert steps[1:5] == ["python3 -I noxyard-ci.py", "Docker", "DownloadPackage", "python -m pip"]
    assert "DownloadPackage@1" not in str(jobs["whisper"])
    assert jobs["llama2"]["pool"] == {
        "name": "team-a100",
        "demands": ["WorkFolder -equals /mnt/storage/"],
    }
    assert {"NOXYARD_IMAGES_REGISTRY", "NOXYARD_LLAMA2_MODEL"} < set(
        nox_step(jobs["llama2"])["env"]
    )

    llama = files["github/big-models"]["jobs"]["llama2"]
    assert llama["runs-on"] == ["self-hosted", "a100"]
    steps = kinds(llama)
    assert steps[1:4] == [SET_UP_PYTHON, 'printf %s "$PASSWORD"', "python -m pip"]
    assert steps[steps.index("nox -s llama2") + 1] == "docker logout registry.example.com"
    assert steps[-1] == "actions/upload-artifact"
    assert nox_step(llama)["env"]["HF_TOKEN"] == "${{ secrets.MODEL_FEED }}"

    call = files["github/webgpu-native"]["jobs"]["webgpu_native"]
    assert (set(call), call["with"]["timeout"]) == ({"uses", "with"}, 150)
    assert call["with"]["script"].endswith("/bin/nox -s webgpu_native -- --profile full\n")
    assert "\nexport NOXYARD_RUNNER=host\n" in call["with"]["script"]


def test_other_keys_of_jobs_and_files(tmp_path):
    files = generate(
        tmp_path,
        BIG
        + """python = ""
        actions = { "actions/cache" = "v4" }
        [ci.github."*"]
        pool = ["one", "two"]
        [ci.github."*/build"]
        pool = ["three"]
        demands = ["big"]
        timeout_minutes = 7
        variables = { NOXYARD_CACHE_DIR = "/fast", NIGHTLY_BUILD = 1 }
        job_keys = { permissions = { id-token = "write" } }
        [ci.azure."big-models/*"]
        caches = false
        runs_in = "jobs.yml@shared"
        workflow_keys = { resources = { repositories = [{ repository = "shared" }] } }
        """,
    )
    build = files["github/big-models"]["jobs"]["build"]
    assert (build["runs-on"], build["timeout-minutes"]) == (["three", "big"], 7)
    assert build["permissions"] == {"contents": "read", "id-token": "write"}
    assert nox_step(build)["env"] == {
        "CI_RESULTS_MIB": "768",
        "NOXYARD_BUILD_CCACHE_GIB": "4",
        "NOXYARD_CACHE_DIR": "/fast",
        "NIGHTLY_BUILD": "1",
    }
    assert nox_step(build)["cache_dir"] == "/fast"
    _, restore, *_ = build["steps"]
    assert restore["uses"] == "actions/cache/restore@v4"
    assert restore["with"]["path"] == "/fast/folders/ccache"
    azure = files["azure/big-models"]
    assert azure["resources"] == {"repositories": [{"repository": "shared"}]}
    assert azure["jobs"][3]["template"] == "jobs.yml@shared"
    assert azure["jobs"][3]["parameters"]["jobs"][0]["dependsOn"] == ["build"]
    (step,) = azure["jobs"][3]["parameters"]["jobs"][0]["steps"]
    assert step["template"] == "/ci/azure/noxyard/steps.yml@self"
    assert "Cache@2" not in str(azure)
    assert "results" not in str(azure)


def test_steps_before_come_between_python_and_the_action(tmp_path):
    toml = BIG + '[ci.github."*"]\nbefore = [{ run = "log in" }]'
    job = generate(tmp_path, toml)["github/big-models"]["jobs"]["whisper"]
    assert kinds(job)[1:] == [SET_UP_PYTHON, "log in", "./ci/github/noxyard"]
    assert nox_step(job)["python"] == ""


@pytest.mark.parametrize(
    "addition",
    [
        'after = [{ run = "true" }]',
        'job_keys.defaults.run.shell = "bash -el {0}"',
        'workflow_keys.defaults.run.shell = "bash -el {0}"',
        'job_keys.outputs.ours = "${{ steps.nox.outputs.ours }}"',
    ],
)
def test_an_addition_that_cannot_reach_into_the_action_gets_its_steps_in_the_job(
    tmp_path, addition
):
    files = generate(tmp_path, BIG + f'[ci.github."*/whisper"]\n{addition}')
    job = files["github/big-models"]["jobs"]["whisper"]
    assert nox_step(job)["id"] == "nox"
    actions = [kind for kind in kinds(job)[1:] if kind.startswith("actions/")]
    shared = kinds(load(tmp_path / "ci/github/noxyard/action.yml")["runs"])
    # This job gives nothing, so it has one upload fewer.
    assert actions == [kind for kind in shared if kind.startswith("actions/")][:-1]


def test_a_site_s_variables_on_azure_meet_none_of_the_same_name(tmp_path):
    toml = """[ci]
    pipelines = ["py-packaging"]
    [ci.azure."*"]
    workflow_keys.variables = [{ group = "signing" }]
    approvers = ["Release managers"]
    [ci.azure."*/macos_arm64"]
    variables = { NOXYARD_CACHE_DIR = "/fast", NOXYARD_PACKAGE_CMAKE_BUILD_TYPE = "Debug" }
    """
    generate(tmp_path, toml)
    document = expanded(tmp_path / "ci/azure/py-packaging.yml")
    assert {"name": "NOXYARD_PACKAGE_ENABLE_MAC_CPU", "value": "True"} in document["variables"]
    assert document["variables"][-1] == {"group": "signing"}
    assert "BUILD_TYPE" not in str(document["variables"])
    jobs = jobs_of(document)
    mac, linux = (nox_step(jobs[name])["env"] for name in ("macos_arm64", "linux_arm64"))
    assert (mac["NOXYARD_CACHE_DIR"], mac["NOXYARD_PACKAGE_CMAKE_BUILD_TYPE"]) == ("/fast", "Debug")
    assert linux["NOXYARD_PACKAGE_CMAKE_BUILD_TYPE"] == "Release"
    assert jobs["publish_approval"]["steps"][0]["inputs"]["approvers"] == "Release managers"


@pytest.mark.parametrize(
    ("toml", "secrets"),
    [
        ('[cache]\nremote = "https://example.com/c"', ["CACHE_SIGNING_KEY", "CACHE_TOKEN"]),
        (
            '[cache]\nremote = "s3://c"',
            ["CACHE_SIGNING_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
        ),
        ('[cache]\nremote = "/mnt/c"', ["CACHE_SIGNING_KEY"]),
        ('cache_secrets = []\n[cache]\nremote = "s3://c"', []),
    ],
)
def test_with_a_shared_cache_only_trusted_jobs_push_and_no_release_job(tmp_path, toml, secrets):
    files = generate(tmp_path, f"[ci]\n{toml}")
    pushing = {"NOXYARD_CACHE_PUSH", *secrets}
    call = nox_step(files["github/big-models"]["jobs"]["whisper"])
    assert (set(call["env"]), call.get("results")) == (pushing, None)
    assert all("head.repo.full_name == github.repository" in text for text in call["env"].values())
    assert set(secrets) < set(files["github/migraphx-benchmark"]["on"]["workflow_call"]["secrets"])
    for fork, more in ((False, pushing), (True, set())):
        (job,) = expanded(tmp_path / "ci/azure/genai-directml.yml", fork=fork)["jobs"]
        assert set(nox_step(job)["env"]) == {"NOXYARD_CACHE_DIR", "CI_REPORTS_ARTIFACT", *more}
    assert "CACHE_" not in f"{files['github/py-packaging']}{files['azure/py-packaging']}"


def test_a_developer_s_own_shared_cache_does_not_change_the_wrappers(tmp_path):
    generate(tmp_path, BIG)
    assert changes(tmp_path, BIG, variables={"NOXYARD_CACHE_REMOTE": "s3://mine"}) == []


def test_a_parameter_s_default_follows_the_settings_file(tmp_path):
    toml = '[ci]\npipelines = ["py-packaging"]\n[package]\nenable_mac_cpu = false'
    toml += '\n[release]\nrepository_url = "https://example.com/upload/"'
    inputs = generate(tmp_path, toml)["github/py-packaging"]["on"]["workflow_dispatch"]["inputs"]
    assert [name for name, each in inputs.items() if not each["default"]] == [
        "enable_mac_cpu",
        "publish",
        "partial",
    ]
    assert (
        inputs["index"]["default"]
        == inputs["index"]["options"][-1]
        == "https://example.com/upload/"
    )


def test_a_noxfile_in_a_subfolder(tmp_path):
    files = generate(tmp_path, BIG, noxfile="my tools/noxfile.py")
    assert (tmp_path / "my tools/ci/github/big-models.yml").exists()
    job = files["github/big-models"]["jobs"]["whisper"]
    assert script(nox_step(job)) == (
        'nox -f "my tools/noxfile.py" -s whisper -- --profile full'
        ' --wheel "my tools/.noxyard/incoming/drop-ort-linux-gpu"'
    )
    steps = load(tmp_path / nox_step(job)["uses"] / "action.yml")["runs"]["steps"]
    assert '-r "my tools/noxyard-my-tools-ci.txt"' in steps[1]["run"]
    assert (tmp_path / "my tools/noxyard-my-tools-ci.txt").exists()
    assert steps[-1]["with"]["path"] == "my tools/.noxyard/runs"


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('[ci]\npipelines = ["big_model"]', "Did you mean big-models"),
        ("[ci]\nsystems = []", "is empty"),
        (BIG + 'github_dir = "ci"\nazure_dir = "ci"', "Both systems"),
        (BIG + 'actions = { "actions/chekout" = "v4" }', "Did you mean actions/checkout"),
        (BIG + '[ci.azure."big-models/lama"]', "Did you mean big-models/llama2"),
        (BIG + "[ci.azure.big-models]", r"Did you mean big-models/\*"),
        (BIG + '[ci.azure."*"]\nvariables.NOXYARD_WORKDIR = "x"', "its uploads look"),
        (BIG + '[ci.github."*"]\napprovers = ["x"]', "the job's environment"),
        (BIG + '[ci.azure."*"]\npol = "x"', "Did you mean pool"),
        (BIG + '[ci.azure."*"]\nbefore = ["ls"]', "a list of steps"),
        (BIG + '[ci.azure."*"]\npool = ["a", "b"]', "one name"),
        (BIG + '[ci.azure."*"]\npool = "ubuntu-24.04"\ndemands = ["x"]', "hosted image"),
        (BIG + '[ci.github."*/whisper"]\nruns_in = "a/b.yml@v1"', "job's artifacts"),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, toml, message):
    with pytest.raises(NoxyardError, match=message):
        changes(tmp_path, toml)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("noxyard", "not on PyPI"),
        ("noxyard==0.1.0", "not on PyPI"),
        ("git+https://example.com/noxyard@main", "not pinned"),
        ("https://example.com/noxyard-0.1.0-py3-none-any.whl", "not pinned"),
        (PINNED.replace("//", "//hunter2@"), "login"),
        (PINNED.replace("https://", "ssh://me:hunter2@"), "login"),
        ("..", "outside this repository"),
    ],
)
def test_an_install_source_that_is_not_one_known_build_is_refused(tmp_path, source, message):
    (tmp_path / "pyproject.toml").touch()
    (root := tmp_path / "repository").mkdir()
    with pytest.raises(NoxyardError, match=message) as caught:
        project.pinned_install(source, root)
    assert "hunter2" not in str(caught.value)


def test_a_folder_called_noxyard_is_never_taken_for_the_name_on_the_index(tmp_path):
    (tmp_path / "noxyard").mkdir()
    (tmp_path / "noxyard/pyproject.toml").touch()
    assert project.pinned_install("noxyard", tmp_path.resolve()) == "./noxyard"


def test_by_default_jobs_install_the_commit_that_is_running(tmp_path, monkeypatch):
    origin = {"url": "ssh://git@example.com/n", "vcs_info": {"vcs": "git", "commit_id": "1" * 40}}
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
    with pytest.raises(NoxyardError, match=r"Set ci\.install"):
        project.pinned_install("", tmp_path)
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    assert project.pinned_install("", tmp_path) == f"git+ssh://git@example.com/n@{'1' * 40}"


WORDS = st.sampled_from(["", "*", "no", "3.10", "null", "a: b", "#", "x\n", " x\n y\n", "1e3", "~"])
TEXTS = WORDS | st.text(max_size=8) | st.text(" \n:#'\"a-*", max_size=8)
DATA = st.recursive(
    TEXTS | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(phases=[Phase.generate])  # Shrinking takes minutes here.
@given(DATA)
def test_whatever_a_site_writes_reads_back_the_same(value):
    workflow = {"env": value, "jobs": {"one": {"steps": [value, value]}, "two": {"x": value}}}
    text = files.yaml_text(workflow)
    assert YAML(typ="safe", pure=True).load(text) == workflow


@given(
    st.dictionaries(
        st.sampled_from([*site.SiteAdditions.__dataclass_fields__, "x"]), DATA, max_size=2
    )
)
def test_any_table_gives_a_site_or_a_clear_error(table):
    with contextlib.suppress(NoxyardError):
        assert site.sites("azure", {"*": table}, [BIG_MODELS])["big-models"]["build"]
