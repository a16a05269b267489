"""The two sessions, through nox."""

import json
import random
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from noxyard.core.runners.containers import OWN_LABEL
from noxyard.core.settings import Location
from noxyard.errors import NoxyardError
from noxyard.ort.bench.detail import Reader
from noxyard.ort.bench.settings import Bench, git_url
from noxyard.pipelines.migraphx_bench import migraphx_bench
from tests.bench.histories import HEADER, grid, noisy, write
from tests.bench.standins import SCRIPTS
from tests.ort.planning import plan_of
from tests.transfer.gitserver import TOKEN, commit, files_holding, git, serve


def bench(**settings):
    return [word for key, value in settings.items() for word in ("--set", f"bench.{key}={value}")]


def stored(yard):
    return sorted((yard.workdir / "bench-results").glob("*.csv"))


def comparison(yard):
    return json.loads((yard.artifact("bench-report") / "comparison.json").read_bytes())


def test_a_regression_fails_after_the_reports_are_written_until_it_is_accepted(yard):
    cases = grid(3)
    slow, slowest, _ = cases
    newest = {**cases, slow: cases[slow] * 1.3, slowest: cases[slowest] * 2}
    write(yard.folder / "history", [*noisy(random.Random(1), cases, 20), newest])

    said = yard.fails("bench_report", *bench(results="history")).output
    assert said.index(slowest.label) < said.index(slow.label)
    assert comparison(yard)["counts"]["regressed"] == 2
    assert {"comparison.html", "comparison.xlsx"} <= {
        file.name for file in yard.artifact("bench-report").iterdir()
    }
    yard.passes("bench_report", *bench(results="history", accept="*"))
    assert comparison(yard)["counts"]["unchanged"] == 3


def test_the_full_plan_has_the_originals_container_and_flags(yard):
    both = bench(providers="migraphx,rocm")
    steps = yard.plan("migraphx_bench", "--profile", "full", *both)["steps"]
    for name in ("benchmark:migraphx", "benchmark:rocm", "benchmark:standalone"):
        step = steps[name]
        assert re.fullmatch(r"migraphx-ort:20\d{6}", step["image"])
        assert step["devices"] == ["/dev/dri", "/dev/kfd"]
        assert {
            "TZ": "America/New_York",
            "TARGET": "gpu",
            "TEST_RESULTDIR": "/test-results",
        }.items() <= step["env"].items()
    migraphx, rocm = (" ".join(steps[f"benchmark:{p}"]["argv"]) for p in ("migraphx", "rocm"))
    assert "--models bert-base-cased bert-large-uncased distilgpt2 --batch_sizes 1 32" in rocm
    assert "--provider migraphx --use_gpu --precision fp16 --disable_gelu" in migraphx
    assert (migraphx.count("--disable_"), rocm.count("--disable_")) == (7, 0)


@pytest.mark.parametrize(
    ("settings", "base", "refused"),
    [
        ([], "rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0", False),
        (["rocm_version=5.2"], "rocm/pytorch:rocm5.2_ubuntu20.04_py3.7_pytorch_1.10.0", True),
        (["rocm_version=5.2", "base_image=ours"], "ours", False),
        (["script_repo=./"], "rocm/pytorch:rocm5.2_ubuntu20.04_py3.7_pytorch_1.10.0", False),
    ],
)
def test_rocm_5_is_only_for_a_teams_own_dockerfile(tmp_path, settings, base, refused):
    plan = plan_of(migraphx_bench, tmp_path, *(f"bench.{s}" for s in settings), profile="full")
    assert plan["image"].action.build_args["BASE_IMAGE"] == base
    assert any("no base for ROCm 5.2" in each.message for each in plan.problems) == refused


def test_the_history_may_not_share_a_folder_with_a_teams_files(yard):
    settings = bench(script_repo=yard.folder, results="./same", result_path="./same")
    result = yard.fails("migraphx_bench", "--profile", "full", "--dry-run", *settings)
    assert "a folder of its own" in result.output


@pytest.mark.parametrize(
    "wrong",
    [
        {"providers": ()},
        {"batch_sizes": (1, 1)},
        {"sequence_lengths": (0,)},
        {"min_change": 5},
        {"busy_above": 20},
        {"result_folder": "../outside"},
        {"result_folder": ".git"},
        {"result_folder": ".", "script_repo": Location("/scripts")},
        {"result_repo": Location("owner/name")},
        {"result_repo": Location("http://me:secret@127.0.0.1/results")},
    ],
    ids=str,
)
def test_bad_settings_are_refused(wrong):
    with pytest.raises(NoxyardError):
        git_url(Bench(**{"result_repo": Location("http://127.0.0.1/r"), **wrong}), "result_repo")


@pytest.mark.needs("posix")
def test_two_benchmarks_take_turns_and_both_are_stored(yard):
    for name, content in SCRIPTS.items():
        yard.write(f"team/{name}", content)
    alone = 'mkdir "$TEST_RESULTDIR/busy" || exit 1\nsleep 1\n{}rmdir "$TEST_RESULTDIR/busy"\n'
    yard.write("team/scripts/ort_benchmark.sh", alone.format(SCRIPTS["scripts/ort_benchmark.sh"]))
    options = ["--profile", "full", "--runner", "host"]
    options += bench(script_repo="team", script_python=sys.executable, devices="[]")
    options += bench(results="history", result_path="raw")

    def run(workdir):
        yard.passes("migraphx_bench", "--workdir", workdir, *options)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, "ab"))
    assert [len(Reader().rows(file)) for file in yard.folder.glob("history/*.csv")] == [2, 2]
    assert len(list(yard.folder.glob("raw/comparison-results/*.csv"))) == 2
    assert (yard.folder / "raw/comparison-results/compared.txt").is_file()
    assert not (yard.folder / "team/scripts/written-beside-the-script").exists()


@pytest.fixture
def old_images():
    """Someone else's image of an earlier day, then two of ours. Gives those that are left."""
    import docker

    client = docker.from_env()
    tags = [f"migraphx-ort:2020010{day}" for day in (1, 2, 3)]
    for tag in tags:
        labels = {OWN_LABEL: tag, "dev.noxyard.tag": tag} if tag != tags[0] else {"theirs": "1"}
        container = client.containers.create("debian:bookworm-slim", "true", labels=labels)
        container.commit(*tag.split(":"))
        container.remove()

    def left():
        return [tag for tag in tags if client.images.list(tag)]

    yield left
    for tag in left():
        client.images.remove(tag)


@pytest.mark.slow
@pytest.mark.needs("docker", "git")
def test_a_teams_scripts_run_in_the_days_image_and_a_failed_push_is_retried(
    yard, tmp_path, old_images
):
    # Its own, since the engine may have the day's image from an earlier test run.
    dockerfile = SCRIPTS["dockerfiles/Ort.Dockerfile"] + f"# {uuid.uuid4()}\n"
    commit(tmp_path / "served/scripts", {**SCRIPTS, "dockerfiles/Ort.Dockerfile": dockerfile})
    git(tmp_path, "init", "--bare", "-b", "main", "served/results")
    bare = tmp_path / "served/results"
    with serve(tmp_path / "served") as server:
        options = ["--profile", "full"] + bench(  # noqa: RUF005
            base_image="debian:bookworm-slim",
            devices="/dev/zero",
            keep_images=2,
            script_repo=f"{server.url}/scripts",
            script_python=sys.executable,
            result_repo=f"{server.url}/results",
        )

        def run(expect, *more):
            return expect("migraphx_bench", *options, *more, env={"BENCH_GIT_TOKEN": TOKEN})

        def seen():
            log = yard.workdir / "runs" / yard.record("migraphx_bench")["id"]
            log /= yard.steps("migraphx_bench")["benchmark"]["log"]
            return re.search(r"^seen: (.*) built (\d+)", log.read_text(), re.M).groups()

        git(bare, "config", "http.receivepack", "false")
        assert "--only push" in run(yard.fails).output
        inside, built = seen()
        assert inside == "America/New_York gpu /test-results /src/scripts root video"
        assert comparison(yard)["counts"]["new"] == 2
        assert old_images() == ["migraphx-ort:20200101", "migraphx-ort:20200103"]

        git(bare, "config", "http.receivepack", "true")
        run(yard.passes, "--only", "push")
        run(yard.passes)
        assert seen()[1] == built
        files = git(bare, "ls-tree", "-r", "--name-only", "main").split()
        assert sum(file.startswith("noxyard-history/") for file in files) == 4
        assert git(bare, "show", "main:compared.txt").count("2 rows in a format of their own") == 2

        changed = dockerfile + "ENV CHANGED=1\n"
        commit(
            tmp_path / "served/scripts",
            {"dockerfiles/Ort.Dockerfile": changed, "scripts/rows.csv": HEADER + "\n"},
        )
        assert "no rows" in run(yard.fails).output
        assert seen()[1] != built  # Even the unchanged instruction ran again.
        assert len(stored(yard)) == 2
        assert git(bare, "rev-list", "--count", "main") == "2"
    assert files_holding(yard.folder, TOKEN) == []


@pytest.mark.slow
@pytest.mark.needs("network")
def test_lite_times_a_real_model_and_stores_nothing_when_a_case_is_missing(warm_yard):
    # The tool writes the exported model's path to a file that it opens as ASCII.
    warm_yard.workdir = warm_yard.folder / "caf\u00e9 [1] 'a' $b"
    lite = ("--profile", "lite", "--workdir", warm_yard.workdir, *bench(test_times=5))
    warm_yard.passes("migraphx_bench", *lite)
    (result,) = stored(warm_yard)
    assert result.read_text().splitlines()[0] == HEADER
    assert {case.label for case in Reader().latencies(result)} == {
        f"all-MiniLM-L6-v2 b{batch} s{length} cpu fp32" for batch in (1, 2) for length in (16, 64)
    }
    note = json.loads(result.with_suffix(".json").read_bytes())
    assert re.fullmatch(r"1\.\d+\.\d+", note["versions"]["onnxruntime"])
    assert 0 <= note["load"]["cpu"] <= 1
    assert re.fullmatch(r"[0-9a-f]{7,40}", note["commit"])
    assert comparison(warm_yard)["counts"]["new"] == 4

    # The tool passes over a sequence that is longer than the model takes, and exits 0.
    failed = warm_yard.fails("migraphx_bench", *lite, *bench(sequence_lengths="16,600"))
    assert "No row for all-MiniLM-L6-v2 b1 s600" in failed.output
    assert stored(warm_yard) == [result]


@pytest.mark.slow
@pytest.mark.needs("network", "posix")
def test_the_real_migraphx_wheel_falls_back_without_a_gpu_and_nothing_is_stored(warm_yard):
    argv = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    argv += ["--python-version=3.11", "--dest=wheels", "onnxruntime-migraphx==1.27.1"]
    subprocess.run(argv, cwd=warm_yard.folder, check=True)
    settings = bench(providers="migraphx", precision="fp32", test_times=1)
    said = warm_yard.fails("migraphx_bench", "--profile=lite", "--wheel=wheels", *settings).output
    assert "MIGraphXExecutionProvider was asked for, but CPUExecutionProvider ran" in said
    assert stored(warm_yard) == []


@pytest.mark.needs("posix")
def test_a_reproduced_run_is_judged_but_joins_no_history(yard):
    for name, content in SCRIPTS.items():
        yard.write(f"team/{name}", content)
    options = bench(script_repo="team", script_python=sys.executable, devices="[]")
    yard.passes("migraphx_bench", "--profile", "full", "--runner", "host", *options)
    before, reports = stored(yard), sorted(yard.workdir.glob("bench-raw/comparison-results/*"))

    recorded = yard.workdir / "runs" / yard.record("migraphx_bench")["id"]
    yard.passes("reproduce", recorded, *options)
    assert yard.statuses("migraphx_bench")["verdicts"] in ("ran", "skipped")
    assert "reproduce adds nothing to the history." in yard.record("migraphx_bench")["notes"]
    assert stored(yard) == before
    assert sorted(yard.workdir.glob("bench-raw/comparison-results/*")) == reports
