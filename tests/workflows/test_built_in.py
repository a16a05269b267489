"""The five wrappers keep what their originals declare, and hold no logic."""

import re

import pytest

from noxyard.ort.release import matrix
from noxyard.ort.release.settings import Package
from tests.workflows.azure import expanded
from tests.workflows.project import PINNED, generate, jobs_of, kinds, load, nox_step, script

INSTALL = [
    "python -m pip install -q --require-hashes -r noxyard-ci.txt",
    f"python -m pip install -q --no-deps --no-build-isolation --force-reinstall {PINNED}",
    "python -m noxyard.workflows.uv_install",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module", autouse=True)
def files(folder):
    return generate(folder)


def working_jobs(document):
    return {name: job for name, job in jobs_of(document).items() if job.get("pool") != "server"}


@pytest.mark.parametrize("system", ["github", "azure"])
def test_the_five_workflows_and_their_shared_steps_stay_short(folder, system):
    texts = [path.read_text() for path in (folder / "ci" / system).rglob("*.*")]
    assert len(texts) == 6
    assert sum(text.count("\n") for text in texts) <= 650


def test_every_job_makes_one_call_with_no_expression_through_the_shared_steps(files):
    assert len(files) == 10
    for document in files.values():
        for job in working_jobs(document).values():
            assert not any(map(script, job["steps"]))
            call = nox_step(job)["run"]
            assert re.fullmatch(r"nox -s \w+ -- --profile full( --wheel [\w./-]+)?", call)


def test_the_shared_steps_install_one_build_and_nothing_unpinned(folder):
    action = load(folder / "ci/github/noxyard/action.yml")
    assert action["runs"]["steps"][1]["run"] == " && ".join(INSTALL)
    (job,) = expanded(folder / "ci/azure/genai-directml.yml")["jobs"]
    assert list(filter(None, map(script, job["steps"])))[1:-1] == INSTALL
    assert "\nuv==" in (folder / "noxyard-ci.txt").read_text()


def test_reports_go_up_on_failure_under_a_name_that_survives_a_retry(folder, files):
    last = load(folder / "ci/github/noxyard/action.yml")["runs"]["steps"][-1]
    assert last["if"] == "always() && inputs.reports"
    assert last["with"]["name"] == "${{ inputs.reports }}-${{ github.run_attempt }}"
    for file in folder.glob("ci/azure/*.yml"):
        for name, job in working_jobs(expanded(file)).items():
            on_github = nox_step(files[f"github/{file.stem}"]["jobs"][name])
            assert (on_github.get("reports") == "") == (name == "legs")
            if name != "legs":
                assert job["steps"][-1]["condition"] == "always()"
                uploaded = job["steps"][-1]["inputs"]["artifact"]
                assert nox_step(job)["env"]["CI_REPORTS_ARTIFACT"] == uploaded
                assert re.search(r"reports-.*JobAttempt.*\.noxyard/runs", str(job["steps"][-1]))


def test_only_the_publish_job_may_write_anything(files):
    for name, document in files.items():
        if name.startswith("github"):
            assert document["permissions"] == {"contents": "read"}
            for job_name, job in document["jobs"].items():
                assert ("write" in str(job.get("permissions"))) == (job_name == "publish")


def test_every_job_but_a_release_s_keeps_its_results(folder, files):
    for name, document in files.items():
        for job in working_jobs(document).values():
            assert ("results" in nox_step(job)) == ("py-packaging" not in name)
    assert "Cache@2" not in str(expanded(folder / "ci/azure/py-packaging.yml"))
    (job,) = expanded(folder / "ci/azure/genai-directml.yml")["jobs"]
    (cache,) = (step for step in job["steps"] if step.get("task") == "Cache@2")
    assert cache["inputs"]["path"].endswith(f"/{nox_step(job)['env']['CI_RESULTS_FOLDER']}")


def test_big_models_on_azure(folder):
    document = expanded(folder / "ci/azure/big-models.yml", BuildId=7)
    earlier = expanded(folder / "ci/azure/big-models.yml", specificArtifact=True, BuildId=7)
    assert document["trigger"] == document["pr"]
    assert document["pr"]["branches"] == {"include": ["main", "rel-*"]}
    assert {"docs/**", "js/web", "BUILD.md"} < set(document["pr"]["paths"]["exclude"])
    jobs = jobs_of(document)
    assert {name: (j["pool"]["name"], j["timeoutInMinutes"]) for name, j in jobs.items()} == {
        "build": ("onnxruntime-Ubuntu2204-AMD-CPU", "360"),
        "stable_diffusion": ("onnxruntime-Linux-GPU-A10-12G", "60"),
        "llama2": ("Onnxruntime-Linux-GPU-A100-WUS3", "120"),
        "whisper": ("Onnxruntime-Linux-A10-24G", "60"),
    }
    assert jobs["llama2"]["pool"]["demands"] == ["WorkFolder -equals /mnt/storage/"]
    for way in ("'refs/heads/main')", "'refs/heads/rel-')", "eq(variables['UseA100'], '1')"):
        assert way in jobs["llama2"]["condition"]
    for name in ("whisper", "llama2", "stable_diffusion"):
        assert jobs[name]["dependsOn"] == ["build"]
        assert script(nox_step(jobs[name])).endswith(".noxyard/incoming/drop-ort-linux-gpu")
        for job, run in ((jobs[name], ""), (jobs_of(earlier)[name], "7")):
            download = job["steps"][kinds(job).index("DownloadPipelineArtifact")]["inputs"]
            assert download["artifactName"] == "drop-ort-linux-gpu"
            assert download.get("pipelineId", "") == run
            assert nox_step(job)["env"]["CI_FETCHED_FROM_RUN"] == run
    assert "Generated-Image-$(System.JobAttempt)" in str(jobs["stable_diffusion"])


def test_a_folder_in_a_path_filter_covers_its_files_on_github(files):
    events = files["github/big-models"]["on"]
    assert events["push"] == events["pull_request"]
    assert {"docs/**", "js/web/**", "BUILD.md"} < set(events["push"]["paths-ignore"])


def test_packaging_has_the_ten_parameters_and_gathers_every_leg(files):
    github, azure = files["github/py-packaging"], files["azure/py-packaging"]
    assert (list(github["on"]), azure["trigger"], azure["pr"]) == (
        ["workflow_dispatch"],
        "none",
        "none",
    )
    inputs = github["on"]["workflow_dispatch"]["inputs"]
    defaults = [each["default"] for each in inputs.values()]
    assert defaults[:10] == [*[True] * 8, "--use_azure", "Release"]
    assert [each["name"] for each in azure["parameters"]] == list(inputs)
    for document, needs, condition, always in (
        (github, "needs", "if", "${{ !cancelled() }}"),
        (azure, "dependsOn", "condition", "not(canceled())"),
    ):
        jobs = jobs_of(document)
        assert jobs["release_check"][needs] == [n for n, job in jobs.items() if "strategy" in job]
        assert jobs["release_check"][condition] == always
        for name in list(inputs)[:10]:
            variables = document.get("env") or document["variables"]
            assert name in variables[f"NOXYARD_PACKAGE_{name.upper()}"]
        assert nox_step(jobs["release_check"])["env"]["NOXYARD_RELEASE_REQUIRE_ORIGIN"] == "true"


def test_publishing_on_github_is_off_approved_and_needs_no_secret(files):
    document = files["github/py-packaging"]
    assert document["on"]["workflow_dispatch"]["inputs"]["publish"]["default"] is False
    assert "secrets" not in str(document)
    job = document["jobs"]["publish"]
    assert job["if"] == (
        "${{ !cancelled() && needs.release_check.result == 'success' && inputs.publish"
        " && (startsWith(github.ref, 'refs/heads/rel-') || startsWith(github.ref, 'refs/tags/v')"
        " || inputs.index == 'https://test.pypi.org/legacy/') }}"
    )
    assert (job["environment"], job["permissions"]["id-token"]) == ("pypi", "write")
    env = nox_step(job)["env"]
    assert env["NOXYARD_RELEASE_APPROVED"] == ".noxyard/incoming/release"
    for name in ("TRUSTED_PUBLISHING", "ATTESTATIONS", "REQUIRE_ORIGIN"):
        assert env[f"NOXYARD_RELEASE_{name}"] == "true"


def test_publishing_on_azure_waits_for_a_person_after_the_check(folder):
    jobs = jobs_of(expanded(folder / "ci/azure/py-packaging.yml"))
    approval, job = jobs["publish_approval"], jobs["publish"]
    assert "dependencies.release_check.result" in approval["condition"]
    assert approval["condition"].endswith(
        "eq('False', 'true'), or(startsWith(variables['Build.SourceBranch'], 'refs/heads/rel-'),"
        " startsWith(variables['Build.SourceBranch'], 'refs/tags/v'),"
        " eq('https://upload.pypi.org/legacy/', 'https://test.pypi.org/legacy/')))"
    )
    assert kinds(approval) == ["ManualValidation"]
    assert job["dependsOn"] == ["publish_approval"]
    assert "in(dependencies.publish_approval.result, 'Succeeded'" in job["condition"]
    assert nox_step(job)["env"]["NOXYARD_RELEASE_TRUSTED_PUBLISHING"] == "false"


def test_a_noxfile_without_publish_still_gets_its_packaging_workflow(tmp_path):
    files = generate(tmp_path, '[ci]\npipelines = ["py-packaging"]', without=["publish"])
    assert list(files["github/py-packaging"]["jobs"])[-1] == "release_check"


def test_every_builder_in_the_release_matrix_has_a_job(files):
    jobs = files["github/py-packaging"]["jobs"]
    names = {machine.replace("-", "_") for machine in matrix.machines(Package())}
    assert set(jobs["legs"]["outputs"]) == {f"legs_{name}" for name in names}
    own = {
        name: jobs[name]["timeout-minutes"]
        for name in names
        if "self-hosted" in jobs[name]["runs-on"]
    }
    assert own == {"linux_x86_64_cuda": 480, "linux_arm64_cuda": 480, "windows_x86_64_cuda": 480}
    assert jobs_of(files["azure/py-packaging"])["macos_arm64"]["pool"] == {"name": "macos-arm64"}


def test_a_team_s_target_on_a_new_machine_gets_a_builder(tmp_path):
    toml = '[ci]\npipelines = ["py-packaging"]\n[package.targets.ours]\nlike = "linux_cpu"\n'
    toml += 'suffix = "ours"\nbuilder = "big-iron"\n[ci.azure."*/big_iron"]\npool = "iron"'
    files = generate(tmp_path, toml)
    jobs = files["github/py-packaging"]["jobs"]
    assert jobs["big_iron"]["runs-on"] == ["self-hosted", "big-iron"]
    assert "big_iron" in jobs["release_check"]["needs"]
    assert jobs_of(files["azure/py-packaging"])["big_iron"]["pool"] == {"name": "iron"}


def test_webgpu_runs_nightly_and_on_tags(files):
    github, azure = files["github/webgpu-native"], files["azure/webgpu-native"]
    assert github["on"] == {
        "push": {"branches": ["main", "release/*"], "tags": ["ciflow/nightly/*"]},
        "schedule": [{"cron": "0 2 * * *"}],
        "workflow_dispatch": None,
    }
    assert github["concurrency"]["cancel-in-progress"] is True
    assert github["jobs"]["webgpu_native"]["timeout-minutes"] == 150
    assert github["jobs"]["webgpu_native"]["steps"][0]["with"]["submodules"] == "recursive"
    assert azure["schedules"] == [
        {"cron": "0 2 * * *", "branches": {"include": ["main"]}, "always": "true"}
    ]
    assert (azure["trigger"]["tags"], azure["pr"]) == ({"include": ["ciflow/nightly/*"]}, "none")


def test_directml_runs_on_every_pull_request(files):
    github = files["github/genai-directml"]
    assert github["on"]["pull_request"] is None
    assert "github.head_ref || github.run_id" in github["concurrency"]["group"]
    assert files["azure/genai-directml"]["pr"] == {"branches": {"include": ["*"]}}


def test_the_benchmark_is_reusable_with_the_original_inputs_and_secret(files):
    (call,) = files["github/migraphx-benchmark"]["on"].values()
    required = {name: each.get("required", False) for name, each in call["inputs"].items()}
    assert required == {
        "rocm_version": False,
        "script_repo": False,
        "result_path": False,
        "result_repo": False,
    }
    assert call["secrets"]["gh_token"]["required"]
    assert list(files["azure/migraphx-benchmark"]) == ["parameters", "jobs"]
