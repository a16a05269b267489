"""A team's own workflows, and the mistakes that can be made in them."""

import json
from dataclasses import replace

import pytest

from noxyard.errors import NoxyardError
from noxyard.workflows.declaration import Job, Parameter, Trigger, Workflow
from noxyard.workflows.jobs import fan_out
from tests.workflows.azure import expanded
from tests.workflows.project import changes, generate, jobs_of, kinds, nox_step

JOB = Job("one", "smoke", pool="ubuntu-24.04", profile="lite")
ONLY_MINE = '[ci]\npipelines = ["mine"]'


def test_paths_and_defaults_mean_the_same_on_both_systems(tmp_path):
    mine = Workflow(
        "mine",
        [replace(JOB, sessions=["llama2(fp32)", "smoke"], wheel="pypi:onnxruntime==1.21.0")],
        push=Trigger(paths=["src"], ignore_paths=["src/*.md"]),
        parameters=[Parameter("model", "A model", "it's", setting="whisper.model")],
    )
    files = generate(tmp_path, ONLY_MINE, [mine])
    assert files["github/mine"]["on"]["push"] == {"paths": ["src", "src/**", "!src/*.md"]}
    assert files["azure/mine"]["trigger"] == {
        "branches": {"include": ["*"]},
        "paths": {"include": ["src"], "exclude": ["src/*.md"]},
    }
    step = nox_step(files["github/mine"]["jobs"]["one"])
    assert step["run"] == (
        'nox -s "llama2(fp32)" smoke -- --profile lite --wheel pypi:onnxruntime==1.21.0'
    )
    assert (
        "format('{0}', inputs.model) || 'it''s'"
        in files["github/mine"]["env"]["NOXYARD_WHISPER_MODEL"]
    )


@pytest.mark.parametrize(
    ("path", "patterns"),
    [
        ("csharp/src/Demo.Runtime", ["csharp/src/Demo.Runtime", "csharp/src/Demo.Runtime/**"]),
        ("tools/python3.11", ["tools/python3.11", "tools/python3.11/**"]),
        ("*/conf.d", ["*/conf.d", "*/conf.d/**"]),
        ("conf.d/", ["conf.d/**"]),
        ("lib*/", ["lib*/**"]),
        ("src/*.md", ["src/*.md"]),
    ],
)
def test_any_name_in_a_trigger_may_be_a_folder_s(tmp_path, path, patterns):
    triggers = {"push": Trigger(paths=[path]), "pull_request": Trigger(ignore_paths=[path])}
    events = generate(tmp_path, ONLY_MINE, [Workflow("mine", [JOB], **triggers)])["github/mine"][
        "on"
    ]
    assert events["push"]["paths"] == events["pull_request"]["paths-ignore"] == patterns


def both(folder, *jobs):
    """The jobs as GitHub and as Azure get them."""
    files = generate(folder, ONLY_MINE, [Workflow("mine", jobs)])
    return files["github/mine"]["jobs"], jobs_of(expanded(folder / "ci/azure/mine.yml"))


def test_a_job_needs_another_and_runs_on_tags(tmp_path):
    two = replace(JOB, name="two", needs=["one"], only_on=["main"], only_on_tags=["v*"])
    github, azure = both(tmp_path, JOB, two)
    assert github["two"]["needs"] == azure["two"]["dependsOn"] == ["one"]
    assert github["two"]["if"] == (
        "${{ (github.ref == 'refs/heads/main' || startsWith(github.ref, 'refs/tags/v')) }}"
    )
    ref = "variables['Build.SourceBranch']"
    assert azure["two"]["condition"] == (
        f"and(succeeded(), or(eq({ref}, 'refs/heads/main'), startsWith({ref}, 'refs/tags/v')))"
    )
    assert "DownloadPipelineArtifact" not in kinds(azure["two"])


def test_a_skipped_job_before_a_gathering_one_does_not_skip_those_after_it(tmp_path):
    github, azure = both(
        tmp_path,
        replace(JOB, gives=["part-1"], only_on=["main"]),
        replace(JOB, name="gather", takes=["part-*"]),
        replace(JOB, name="last", needs=["gather"]),
    )
    assert github["last"]["if"] == "${{ !cancelled() && needs.gather.result == 'success' }}"
    assert azure["last"]["condition"].startswith("and(not(canceled()), in(dependencies.gather.")


def test_a_cycle_through_needs_is_refused(tmp_path):
    with pytest.raises(NoxyardError, match="wait for each other"):
        both(tmp_path, replace(JOB, needs=["two"]), replace(JOB, name="two", needs=["one"]))


def test_a_fixed_matrix_chooses_machine_python_call_and_artifacts(tmp_path):
    matrix = {"python": ["3.10", "3.13"], "os": ["ubuntu-24.04", "macos-15"]}
    build = replace(
        JOB, matrix=matrix, pool="{leg.os}", python="{leg.python}", gives=["w-{leg.id}"]
    )
    rows = [{"of": "python_3_10_macos_15", "id": "old", "gpu": "a100", "type": "fp16"}]
    test = Job("two", "llama2({leg.type})", pool="{leg.gpu}", profile=None, matrix=rows)
    github, azure = both(tmp_path, build, replace(test, wheel="w-{leg.of}"))

    legs = github["one"]["strategy"]["matrix"]["include"]
    assert len(legs) == 4
    assert legs[1] == {"id": "python_3_10_macos_15", "python": "3.10", "os": "macos-15"}
    assert azure["one"]["strategy"]["matrix"] == {
        leg["id"]: {f"leg_{key}": value for key, value in leg.items()} for leg in legs
    }
    assert github["one"]["runs-on"] == "${{ matrix.os }}"
    assert nox_step(github["one"])["python"] == "${{ matrix.python }}"
    assert azure["one"]["pool"] == {"vmImage": "$(leg_os)"}

    assert github["two"]["needs"] == azure["two"]["dependsOn"] == ["one"]
    assert github["two"]["runs-on"] == ["self-hosted", "${{ matrix.gpu }}"]
    assert nox_step(azure["two"])["script"] == (
        'nox -s "llama2($(leg_type))" -- --wheel ".noxyard/incoming/w-$(leg_of)"'
    )


def test_one_of_the_same_name_replaces_a_built_in_workflow(tmp_path):
    files = generate(tmp_path, '[ci]\npipelines = ["big-models"]', [Workflow("big-models", [JOB])])
    assert list(files["github/big-models"]["jobs"]) == ["one"]


def one(**fields):
    return {"jobs": [replace(JOB, **fields)]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"jobs": []}, "no jobs"),
        ({"jobs": [JOB, JOB]}, "used twice"),
        ({"name": "../mine"}, "suit a file"),
        ({"manual": False}, "Nothing starts it"),
        ({"reusable": True, "push": Trigger()}, "has no triggers"),
        ({"push": Trigger(branches="main")}, "`branches` must be a list"),
        ({"schedule": ["nightly"]}, "five fields"),
        ({"earlier_run": ("a", "b")}, "boolean parameter"),
        ({"parameters": [Parameter("p", "", "c", choices=["a"])]}, "among its choices"),
        ({"parameters": [Parameter("p", "", None)], "push": Trigger()}, "needs a default"),
        ({"parameters": [Parameter("p", "", setting="whisper.modl")]}, "mean whisper.model"),
        (one(name="my-job"), "only letters"),
        (one(sessions="wisper"), "Did you mean whisper"),
        (one(profile="auto"), "must name its profile"),
        (one(wheel="drop"), "no other job hands on"),
        (one(arguments=["${{ inputs.x }}"]), "would evaluate"),
        (one(arguments=["$HOME"]), "shells would read it differently"),
        (one(settings={"nothing.here": 1}), "no setting nothing.here"),
        (one(gives=["wheel-{leg.id}"]), "has no `legs`"),
        (one(legs=("none", "x")), "not another job"),
        (one(needs=["on"]), "needs on, which is not another job"),
        (one(needs="two"), "`needs` must be a list"),
        (one(only_on_tags=["v*.0"]), "in `only_on_tags`"),
        (one(or_with={"index": "test"}), "for its `or_with`"),
        (one(only_on=["main"], or_with={"index": "test"}), "maps text parameters"),
        (one(only_if="publish"), "not a boolean parameter"),
        (one(matrix={"python": "3.11"}), "maps names to lists"),
        (one(matrix={"python": [3.10]}), "3.10 as text"),
        (one(matrix={"python": []}), "maps names to lists"),
        (one(matrix={"a": ["x", "x"]}), "unique `id`"),
        (one(matrix=[{"a": "x"}, {"b": "y"}], python="{leg.a}"), "its leg y lacks"),
        (one(matrix={"a": ["x", "y"]}, gives=["w"]), "all upload w"),
        (one(matrix={"a": ["smoke", "wisper"]}, sessions="{leg.a}"), "Did you mean whisper"),
        (one(matrix={"a": ["$HOME"]}, arguments=["{leg.a}"]), "shells would read it differently"),
        (one(matrix={"a": ["macos-15", "ours"]}, pool="{leg.a}"), "both hosted images and"),
        (one(only_on=["a*b"]), r"only a last `\*`"),
        ({"jobs": [JOB, replace(JOB, name="b", legs=("one", "x"), gives=["w"])]}, "all upload w"),
        (
            {
                "jobs": [
                    replace(JOB, takes=["b"], gives=["a"]),
                    replace(JOB, name="two", takes=["a"], gives=["b"]),
                ]
            },
            "wait for each other",
        ),
    ],
)
def test_a_mistake_is_explained(tmp_path, fields, message):
    with pytest.raises(NoxyardError, match=message):
        changes(tmp_path, "", [Workflow(**{"name": "mine", "jobs": [JOB], **fields})])


LEGS = [{"id": "a", "machine": "x-1"}, {"id": "b", "machine": "y"}, {"id": "c", "machine": "x-1"}]


def test_legs_reach_azure_as_a_matrix_for_each_machine(monkeypatch, capfd):
    fan_out(LEGS)
    assert not capfd.readouterr().out
    monkeypatch.setenv("TF_BUILD", "True")
    fan_out(LEGS)
    first, second = (line.partition("]") for line in capfd.readouterr().out.splitlines())
    assert first[0].startswith("##vso[task.setvariable variable=legs_x_1;isOutput=true")
    assert list(json.loads(first[2])) == ["a", "c"]
    assert json.loads(second[2]) == {"b": {"leg_id": "b", "leg_machine": "y"}}


@pytest.mark.parametrize("leg", [LEGS[0], {"id": "3.11", "machine": "x"}, {"id": "d"}])
def test_a_leg_that_no_job_could_run_is_refused(leg):
    with pytest.raises(NoxyardError, match="cannot be a CI job"):
        fan_out([*LEGS, leg])
