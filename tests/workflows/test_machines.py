"""What a generated job meets on its machine: its Python, its settings and its caches."""

import os
import sys
from pathlib import Path

import pytest

from noxyard import Cache, Job, Parameter, Workflow
from noxyard.cli.options import parse
from noxyard.core.request import setting_variables
from noxyard.errors import NoxyardError
from noxyard.workflows.set_up_python import python_request
from tests.workflows.project import changes, generate, jobs_of, nox_step, run

OURS = '[ci]\npipelines = ["ours"]\n'


def ours(parameters=(), **fields):
    job = Job("one", "build_wheel_cpu", pool="ubuntu-24.04", profile="full", **fields)
    return [Workflow("ours", [job], parameters=parameters)]


@pytest.mark.parametrize("system", ["github", "azure"])
def test_a_job_s_setting_arrives_as_set_gives_it(tmp_path, system):
    given = {"build.defines.use_X": "ON", "build.defines.USE_X": "a=b", "build.cuda_home": ""}
    document = generate(tmp_path, OURS, ours(settings=given))[f"{system}/ours"]
    env = nox_step(jobs_of(document)["one"])["env"]
    request = parse([], env, tmp_path / "noxfile.py", tmp_path)
    assert set(request.set) == {f"{key}={value}" for key, value in given.items()}
    assert setting_variables(env) == {}


@pytest.mark.parametrize(("typed", "found"), [("ON", ("build.defines.use_X=ON",)), ("", ())])
def test_a_parameter_keeps_its_key_s_case_and_is_unset_when_empty(tmp_path, typed, found):
    workflows = ours([Parameter("x", "A define", setting="build.defines.use_X")])
    env = generate(tmp_path, OURS, workflows)["github/ours"]["env"]
    env = {name: text.replace("${{ inputs.x }}", typed) for name, text in env.items()}
    assert parse([], env, tmp_path / "noxfile.py", tmp_path).set == found


@pytest.mark.parametrize(
    ("toml", "workflows"),
    [
        ("", ours(settings={"build.jobs": "many"})),
        ("", ours(settings={"build.jobs": "{leg.n}"}, matrix={"n": [2, "many"]})),
        ("", ours([Parameter("n", "Jobs", "2", setting="build.jobs", choices=["2", "many"])])),
        ('[ci.azure."*"]\nvariables.NOXYARD_BUILD_JOBS = "many"', ours()),
    ],
)
def test_a_value_that_the_session_would_refuse_is_refused(tmp_path, toml, workflows):
    with pytest.raises(NoxyardError, match=r"ours/one: .*build\.jobs must be a whole number"):
        changes(tmp_path, OURS + toml, workflows)


def test_an_undefined_azure_variable_is_unset(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "NOXYARD_PROFILE", "NOXYARD_BUILD_JOBS"):
        monkeypatch.setenv(name, "$(team.Value)")
    monkeypatch.setenv("OTHER", "a $(b)")
    assert parse([], os.environ, tmp_path / "noxfile.py", tmp_path).profile is None
    assert not {"HF_TOKEN", "NOXYARD_BUILD_JOBS"} & os.environ.keys()
    assert os.environ["OTHER"] == "a $(b)"


@pytest.mark.parametrize(("toml", "size"), [("", "2"), ("[build]\nccache_gib = 20", None)])
def test_ccaches_share_their_part_of_github_s_cache(tmp_path, toml, size):
    workflows = ours(matrix={"n": [1, 2]}, caches=[Cache("ccache"), Cache("models", large=True)])
    files = generate(tmp_path, OURS + toml, workflows)
    env = nox_step(files["github/ours"]["jobs"]["one"])["env"]
    assert env.get("NOXYARD_BUILD_CCACHE_GIB") == size
    assert env["CI_RESULTS_MIB"] == "1536"
    assert ["folders/models" in str(files[f"{s}/ours"]) for s in ("github", "azure")] == [
        False,
        True,
    ]


def test_a_job_that_carries_every_folder_has_its_ccache_limited(tmp_path):
    job = generate(tmp_path, OURS, ours(caches=[Cache()]))["github/ours"]["jobs"]["one"]
    assert nox_step(job)["env"]["NOXYARD_BUILD_CCACHE_GIB"] == "4"


def test_github_carries_only_the_current_dawn_and_swiftshader(tmp_path):
    files = generate(tmp_path, '[ci]\npipelines = ["webgpu-native"]')
    steps = files["github/webgpu-native"]["jobs"]["webgpu_native"]["steps"]
    caches = [step["with"] for step in steps if step["uses"].startswith("actions/cache@")]
    assert [each["path"].partition("/noxyard/")[2] for each in caches] == [
        "folders/dawn-*",
        "folders/swiftshader-*",
    ]
    # A copy that was restored for other pins would be saved again with the new ones.
    assert not any("restore-keys" in each for each in caches)
    # Azure's task takes no pattern.
    (cache,) = nox_step(jobs_of(files["azure/webgpu-native"])["webgpu_native"])["before"]
    assert cache["inputs"]["path"] == "$(Agent.ToolsDirectory)/noxyard/folders"


def test_windows_for_arm_gets_a_native_python():
    assert python_request("3.12", "win32", "ARM64") == "cpython-3.12-windows-aarch64-none"
    assert python_request("3.12", "win32", "X64") == python_request("3.12", "linux", "ARM64")


@pytest.mark.slow
@pytest.mark.needs("network", "posix")
def test_python_is_set_up_on_azure(tmp_path):
    generate(tmp_path, OURS, ours())
    version = "{}.{}".format(*sys.version_info)
    env = {k: v for k, v in os.environ.items() if k not in ("GITHUB_PATH", "RUNNER_TEMP")}
    env |= {"UV_PYTHON_DOWNLOADS": "never", "AGENT_TEMPDIRECTORY": str(tmp_path)}
    argv = [sys.executable, "-I", "noxyard-ci.py", "noxyard-ci.txt"]
    code, output = run(*argv, cwd=tmp_path, env=env | {"CI_PYTHON": version})
    assert code == 0, output
    scripts = Path(output.partition("##vso[task.prependpath]")[2].strip())
    assert f"(python {version})" in run(scripts / "python", "-m", "pip", "--version")[1]
