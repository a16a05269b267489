"""Every way in which a benchmark can exit 0 without having done its work."""

import json
import os
import subprocess
import sys

import pytest

from noxyard.core import files
from noxyard.errors import NoxyardError
from noxyard.ort.bench import measuring
from noxyard.ort.bench.detail import Reader
from noxyard.ort.bench.settings import Bench
from tests.bench.context import Context
from tests.bench.histories import case, text
from tests.bench.standins import DRIVER, SCRIPTS
from tests.transfer.gitserver import commit

GRID = measuring.Grid(["bert"], [1, 8], [32])
BOTH = {case(): 2, case(batch=8): 5}
MIGRAPHX, CPU = "MIGraphXExecutionProvider", "CPUExecutionProvider"


@pytest.mark.parametrize(
    ("rows", "available", "used", "summary"),
    [
        (BOTH, MIGRAPHX, MIGRAPHX, "All 2 cases were timed on MIGraphX"),
        (BOTH, MIGRAPHX, "ROCMExecutionProvider", "but ROCMExecutionProvider ran"),
        ({case(): 2}, MIGRAPHX, MIGRAPHX, "No row for bert b8 s32"),
        (None, MIGRAPHX, MIGRAPHX, "wrote no rows"),
        (None, MIGRAPHX, CPU, "but CPUExecutionProvider ran"),
        (None, CPU, CPU, "built without MIGraphX"),
    ],
)
def test_our_own_benchmark(tmp_path, rows, available, used, summary):
    if rows:
        (tmp_path / measuring.DETAIL_FILE).write_bytes(text(rows).encode())
    sessions = [{"asked": [MIGRAPHX, CPU], "used": [used], "nodes": {used: 9}}]
    record = {"available": [available], "sessions": sessions}
    (tmp_path / "providers.json").write_text(json.dumps(record))
    verdict = measuring.check_measured(tmp_path, GRID, MIGRAPHX)
    assert summary in verdict.summary
    assert verdict.passed == summary.startswith("All")


@pytest.mark.parametrize(("nodes", "words"), [({CPU: 9}, "took no node"), (None, "does not say")])
def test_a_benchmark_whose_provider_may_have_been_idle_fails(tmp_path, nodes, words):
    (tmp_path / measuring.DETAIL_FILE).write_bytes(text(BOTH).encode())
    sessions = [{"asked": [MIGRAPHX], "used": [MIGRAPHX, CPU], "nodes": nodes}]
    (tmp_path / "providers.json").write_text(json.dumps({"available": [], "sessions": sessions}))
    verdict = measuring.check_measured(tmp_path, GRID, MIGRAPHX)
    assert not verdict.passed
    assert words in verdict.summary


def standalone(folder, driver):
    (folder / "bert_1.onnx").touch()
    if driver:
        (folder / "migraphx-driver").write_text(driver)
        (folder / "migraphx-driver").chmod(0o755)
    argv = [
        sys.executable,
        files.shipped_folder("scripts") / "bench/standalone.py",
        "--onnx_dir",
        folder,
    ]
    argv += "--models bert --batch_sizes 1 8 --sequence_lengths 32 --test_times 9".split()  # noqa: SIM905
    argv += ["--precision", "fp16", "--output", folder / "standalone.json"]
    env = {**os.environ, "PATH": str(folder)}
    return subprocess.run(argv, env=env, capture_output=True, text=True)


@pytest.mark.needs("posix")
def test_the_driver_is_timed_as_an_engine_of_its_own(tmp_path):
    said = standalone(tmp_path, DRIVER).stdout
    assert "--input-dim @input_ids 8 32 --fill1 input_ids --iterations 9 --fp16" in said
    assert measuring.check_standalone(tmp_path, GRID).passed
    row = Reader().rows(tmp_path / measuring.DETAIL_FILE)[1]
    assert (row.case.label, row.latency) == ("bert b8 s32 migraphx standalone fp16", 2.47)
    assert [row.by_name()[key] for key in ("version", "latency_99_percentile")] == [
        "2.12.0",
        "2.88",
    ]
    assert not measuring.check_standalone(tmp_path, measuring.Grid(["bert"], [1, 2], [32])).passed


@pytest.mark.needs("posix")
@pytest.mark.parametrize("driver", [DRIVER + "exit 3\n", DRIVER.replace("Total time", "Oops")])
def test_a_driver_that_fails_or_prints_no_time_fails_the_step(tmp_path, driver):
    done = standalone(tmp_path, driver)
    assert done.returncode
    assert done.stderr.startswith("migraphx-driver")


def test_the_absence_of_a_driver_is_said(tmp_path):
    (tmp_path / "standalone.json").write_text('{"driver": false, "version": "", "rows": []}')
    assert measuring.check_standalone(tmp_path, GRID).summary.startswith("Not timed")


def teams_run(tmp_path, rows, log="", status=0, folder="onnxruntime-2025-01-01-22-00", **logs):
    """Their script appends `rows` to a folder that it names by its own clock."""
    ctx, raw = Context(tmp_path), tmp_path / "raw"
    measuring.remember_old_output(ctx, raw)
    if rows:
        (raw / folder).mkdir(exist_ok=True)
        with (raw / folder / "dashboard-detail.csv").open("ab") as file:
            file.write(rows.encode())
    for name, said in logs.items():
        with (raw / folder / f"{name}.err").open("a") as file:
            file.write(said)
    (ctx.tmp / "log").write_text(log)
    verdict = measuring.collect_team_results(
        ctx.out, raw, ctx.tmp / "log", status, Bench.script_statuses
    )
    return verdict, ctx.out / measuring.DETAIL_FILE


def test_only_this_runs_rows_are_taken_from_a_teams_output(tmp_path):
    assert not teams_run(tmp_path, text(BOTH), status=1)[0].passed
    verdict, detail = teams_run(tmp_path, text({case(): 7}))
    assert verdict.passed
    assert Reader().latencies(detail) == {case(): 7}
    assert "no new onnxruntime-" in teams_run(tmp_path, "")[0].summary
    _, detail = teams_run(tmp_path, text(BOTH), folder="onnxruntime-2024-12-31-23-59")
    assert Reader().latencies(detail) == BOTH


@pytest.mark.parametrize(
    ("rows", "log"),
    [
        (text(BOTH).replace("cuda", "cpu"), ""),
        (
            text(BOTH),
            "UserWarning: Specified provider 'MIGraphXExecutionProvider' is not in available",
        ),
        (text(BOTH), "Falling back to ['CPUExecutionProvider'] and retrying."),
        (text(BOTH), "No any result available."),
        (text(BOTH), "No any result avaiable."),
        (text(BOTH), "Failed to create session for bert_1_fp16_gpu.onnx with providers="),
    ],
    ids=range(6),
)
def test_a_teams_benchmark_that_fell_back_or_lost_a_model_fails(tmp_path, rows, log):
    assert not teams_run(tmp_path, rows, log)[0].passed


def test_a_wheel_without_the_rocm_provider_spoils_only_rows_for_rocm(tmp_path):
    log = "UserWarning: Specified provider 'ROCMExecutionProvider' is not in available provider"
    assert teams_run(tmp_path, text(BOTH), log)[0].passed
    assert not teams_run(tmp_path, text({case(provider="rocm"): 2}), log)[0].passed


def test_rows_are_kept_after_status_2_and_the_summary_says_so(tmp_path):
    verdict, detail = teams_run(tmp_path, text(BOTH), status=2)
    assert verdict.passed
    assert "status 2, so cases may be missing" in verdict.summary
    assert Reader().latencies(detail) == BOTH
    assert not teams_run(tmp_path, "", status=2)[0].passed
    assert "bench.script_statuses" in teams_run(tmp_path, text(BOTH), status=137)[0].summary


def test_only_what_this_run_logged_about_these_rows_counts(tmp_path):
    lost = "No any result available.\n"
    assert "dashboard.err says" in teams_run(tmp_path, text(BOTH), dashboard=lost)[0].summary
    # In the same minute, so in the same folder and the same log.
    assert teams_run(tmp_path, text(BOTH), dashboard="All is well.\n", gpt2=lost)[0].passed
    assert not teams_run(tmp_path, text(BOTH), dashboard=lost)[0].passed


def test_a_teams_report_must_be_written_and_never_replaces_another(tmp_path):
    kept = tmp_path / "kept"
    assert not measuring.keep_team_report(tmp_path, kept).passed
    for content in ("one", "two"):
        (tmp_path / "migraphx-result-detail-2025-01-01-00-00.csv").write_text(content)
        assert measuring.keep_team_report(tmp_path, kept).passed
    assert sorted(file.read_text() for file in kept.iterdir()) == ["one", "two"]


@pytest.mark.needs("git")
def test_scripts_are_copied_without_the_work_folder_inside_them(tmp_path):
    source = tmp_path / "scripts"
    head = commit(source, SCRIPTS)
    copy, ctx = source / ".noxyard/state/copy", Context(tmp_path)
    copy.mkdir(parents=True)
    measuring.stage_team_scripts(ctx, source, copy)
    assert sorted(each.name for each in copy.iterdir()) == ["dockerfiles", "scripts"]
    assert json.loads((ctx.out / measuring.VERSIONS_FILE).read_bytes()) == {"script_commit": head}
    (source / measuring.TEAM_COMPARE).unlink()
    with pytest.raises(NoxyardError, match=r"lacks scripts/compare\.py"):
        measuring.stage_team_scripts(ctx, source, copy)
