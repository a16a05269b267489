"""Adds the steps that measure, with our own scripts or a team's, and checks that they did."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import re
import shutil
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noxyard.core.files import read_own_json, shipped_dockerfile, write_atomically, write_json
from noxyard.core.network.git import fetch_checkout
from noxyard.core.plan import Environment, Plan
from noxyard.core.references import EXIT_CODE, LOG, OUT, Arg, Ref, Secret, script
from noxyard.core.settings import Image
from noxyard.core.steps import Needs, Step, StepOptions, call
from noxyard.core.verdict import Context, Measure, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ml.hub import fetch_model
from noxyard.ort.bench.detail import Reader, to_csv
from noxyard.ort.bench.history import RESULT, ResultName, describe_commit
from noxyard.ort.bench.settings import Bench, git_url, model_names
from noxyard.ort.model_tools import install_for_models
from noxyard.ort.runtime import PROVIDERS, PROVIDERS_FILE, Launcher, judge_provider

# ONNX Runtime's benchmark logs its errors and exits with 0, so its output has to be checked.

DETAIL_FILE = "detail.csv"
VERSIONS_FILE = "versions.json"
LOAD_FILE = "load.json"

NO_ROWS = Verdict(False, "The benchmark wrote no rows. Its log has the error that it passed over.")


@dataclass(frozen=True)
class Grid:
    """The models and shapes that each provider has to time."""

    models: Sequence[str]
    batch_sizes: Sequence[int]
    sequence_lengths: Sequence[int]


def complete(out: Path, grid: Grid) -> Verdict:
    """Pass if the step's detail CSV has a row for every case."""
    if not (out / DETAIL_FILE).is_file():
        return NO_ROWS
    timed = {case[:3] for case in Reader().latencies(out / DETAIL_FILE)}
    asked = list(itertools.product(grid.models, grid.batch_sizes, grid.sequence_lengths))
    absent = ["{} b{} s{}".format(*case) for case in asked if case not in timed]
    summary = f"All {len(asked)} cases were timed."
    if absent:
        summary = (
            f"No row for {', '.join(absent)}. The tool leaves out a model that fails to load,"
            " and a sequence that is longer than the model takes."
        )
    return Verdict.of(
        summary, Measure("cases timed", len(asked) - len(absent), at_least=len(asked))
    )


def check_measured(out: Path, grid: Grid, provider: str) -> Verdict:
    """Pass if every case was timed on `provider`. The CSV only says which one was asked for."""
    rows, record = complete(out, grid), out / PROVIDERS_FILE
    found = read_findings(record, "available", "sessions")
    if not (out / DETAIL_FILE).is_file() and provider not in found["available"]:
        return Verdict(False, f"No rows: this ONNX Runtime was built without {provider}.")
    ran = judge_provider(record, provider)
    # After a fallback the tool dies on the GPU's buffers, so the fallback is the cause to name.
    fell_back = any(
        each["asked"][:1] == [provider] != each["used"][:1] for each in found["sessions"]
    )
    if not rows.passed and not fell_back:
        return rows
    summary = f"{rows.summary.rstrip('.')} on {provider}." if ran.passed else ran.summary
    return Verdict(rows.passed and ran.passed, summary, (*rows.measures, *ran.measures))


def check_standalone(out: Path, grid: Grid) -> Verdict:
    """Write migraphx-driver's rows as a detail CSV, and fail if a case is missing."""
    found = read_findings(out / "standalone.json", "driver", "version", "rows")
    if not found["driver"]:
        return Verdict(True, "Not timed: there is no migraphx-driver here.")
    write_atomically(out / DETAIL_FILE, to_csv(found["rows"]))
    write_json(out / VERSIONS_FILE, {"versions": {"migraphx": found["version"]}})
    return complete(out, grid)


# These base images are in order of release. AMD has an ONNX Runtime 1.23.2 wheel for each.
_BASES = {
    "7.2.1": "rocm/pytorch:rocm7.2.1_ubuntu24.04_py3.12_pytorch_release_2.9.1",
    "7.2.4": "rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0",
}
_ORIGINAL_BASE = "rocm/pytorch:rocm{}_ubuntu20.04_py3.7_pytorch_1.10.0"
# MIGraphX does its own fusing, and cannot take ONNX Runtime's fused operators.
_UNFUSED = (
    *("--disable_gelu", "--disable_layer_norm", "--disable_attention", "--disable_skip_layer_norm"),
    *("--disable_embed_layer_norm", "--disable_bias_skip_layer_norm", "--disable_bias_gelu"),
)


def own_benchmark(plan: Plan, cfg: Bench) -> list[Step]:
    """Add the steps that run ONNX Runtime's benchmark on each provider, and then MIGraphX alone."""
    if plan.profile == "full":
        image = _daily_image(plan, cfg, Image(dockerfile=shipped_dockerfile("migraphx")))
        launcher = Launcher(environment=Environment(plan, image, ()), provider="")
        options = _gpu_options(cfg, results=OUT, scripts=script("bench"))
    else:
        launcher = install_for_models(plan, Image(), "cuda" if "cuda" in cfg.providers else "cpu")
        options = _timing_options(cfg)

    names = model_names(cfg.models)
    weights: list[Arg] = []
    for name, location in zip(names, cfg.models, strict=True):
        weights += ["--weights", name, fetch_model(plan, f"model:{name}", location)]
    grid = Grid(names, cfg.batch_sizes, cfg.sequence_lengths)
    exports = plan.state("bench-onnx")
    cases: list[Arg] = ["--models", *names, "--batch_sizes", *cfg.batch_sizes]
    cases += ["--sequence_lengths", *cfg.sequence_lengths, "--test_times", cfg.test_times]
    cases += ["--onnx_dir", exports]

    steps: list[Step] = []
    for provider in cfg.providers:
        device = ["--use_gpu", "--precision", cfg.precision] if provider != "cpu" else []
        step = dataclasses.replace(launcher, provider=PROVIDERS[provider]).tool(
            f"benchmark:{provider}",
            script("bench/measure.py"),
            *("--versions", OUT / VERSIONS_FILE, "--load", OUT / LOAD_FILE, *weights),
            *("--", *cases, "--overwrite"),
            *("--provider", provider, *device, *(_UNFUSED if provider == "migraphx" else ())),
            *("--num_threads", cfg.threads, "--detail_csv", OUT / DETAIL_FILE),
            on_provider=True,
            **options
            | StepOptions(
                check=call(check_measured, OUT, grid, PROVIDERS[provider]), after=steps[-1:]
            ),
        )
        steps.append(step)
    if cfg.standalone:
        step = launcher.environment.run(
            "benchmark:standalone",
            script("bench/standalone.py"),
            *(*cases, "--precision", cfg.precision, "--output", OUT / "standalone.json"),
            *("--load", OUT / LOAD_FILE),
            **options | StepOptions(check=call(check_standalone, OUT, grid), after=steps[-1:]),
        )
        steps.append(step)
    return steps


def team_benchmark(plan: Plan, cfg: Bench, token: Secret) -> list[Step]:
    """Add the steps that run the benchmark of `bench.script_repo`, in its own image."""
    scripts, folder = _scripts(plan, cfg), cfg.script_repo.path
    if folder and not cfg.script_ref and not (folder / "HEAD").is_file():  # Not a bare repository.
        if not folder.is_dir():
            plan.lack(f"{folder} is not a folder.", "Check bench.script_repo.")
        staged = plan.call(
            "scripts", stage_team_scripts, plan.folder(folder), scripts, remember=False
        )
    else:
        source = (git_url(cfg, "script_repo"), cfg.script_ref, token)
        clone = plan.state("bench-clone", source[0])
        needs = Needs(tools=("git",))
        staged = plan.call(
            "scripts",
            fetch_team_scripts,
            *source,
            clone,
            scripts,
            remember=False,
            publishes=False,
            needs=needs,
        )
    image = _daily_image(plan, cfg, Image(), staged.out)

    raw = plan.folder(_result_path(plan, cfg), writable=True)
    options = _timing_options(cfg) | StepOptions(after=[staged, image])
    old = plan.call("earlier-output", remember_old_output, raw, **options)
    timed = plan.run(
        "benchmark",
        *("/bin/bash", script("bench/watched.sh"), OUT / LOAD_FILE),
        *("/bin/bash", "ort_benchmark.sh"),
        image=image,
        **_gpu_options(cfg, results=raw, scripts=scripts)
        | StepOptions(
            cwd=scripts / "scripts",
            check=call(collect_team_results, OUT, raw, LOG, EXIT_CODE, cfg.script_statuses),
            after=[old],
        ),
    )
    return [staged, timed]


def team_reports(plan: Plan, cfg: Bench, stored: Step) -> tuple[Step, TeamReports]:
    """Run a team's two report scripts. With a result repository, the push runs the second."""
    scripts = _scripts(plan, cfg)
    kept = _result_path(plan, cfg) / ("unpushed" if cfg.result_repo else "comparison-results")
    folder, needs = plan.folder(kept, writable=True), Needs(tools=(cfg.script_python,))
    step = plan.run(
        "team-report",
        *(cfg.script_python, scripts / TEAM_DETAIL_REPORT),
        *("-i", plan["benchmark"].out.one(TEAM_RAW)),
        *("-o", OUT / ResultName.at(plan.facts.now).file(".csv")),
        check=call(keep_team_report, OUT, folder),
        after=[stored],
        remember=False,
        needs=needs,
    )
    compare = (cfg.script_python, scripts / TEAM_COMPARE, "-b")
    if not cfg.result_repo:
        step = plan.run("team-compare", *compare, folder, cwd=folder, after=[step], remember=False)
    return step, TeamReports(folder, compare)


def results_folder(plan: Plan, cfg: Bench) -> Path:
    return cfg.results or plan.inputs.workdir / "bench-results"


def _result_path(plan: Plan, cfg: Bench) -> Path:
    path = cfg.result_path or plan.inputs.workdir / "bench-raw"
    results = results_folder(plan, cfg).resolve()
    if results in (path.resolve() / each for each in ("", "unpushed", "comparison-results")):
        raise NoxyardError(
            f"The history would share {results} with the files of bench.script_repo.",
            "Give bench.results a folder of its own.",
        )
    return path


def _scripts(plan: Plan, cfg: Bench) -> Ref:
    return plan.state("bench-scripts", str(cfg.script_repo), cfg.script_ref)


def _daily_image(plan: Plan, cfg: Bench, image: Image, scripts: Ref | None = None) -> Step | None:
    plan.note("The ONNX Runtime of the image is measured, and not --wheel or a checkout.")
    base = cfg.base_image or _base(plan, cfg.rocm_version, own=scripts is None)
    return plan.image(
        "image",
        dataclasses.replace(image, base=base, build_args=cfg.build_args),
        dockerfile=scripts / TEAM_DOCKERFILE if scripts else None,
        context=scripts / "dockerfiles" if scripts else None,
        tag=f"migraphx-ort:{plan.facts.now:%Y%m%d}",
        no_cache=True,
        keep=cfg.keep_images,
    )


def _base(plan: Plan, version: str, *, own: bool) -> str:
    """Return the base image of a ROCm release. `own` says that the Dockerfile is noxyard's."""
    version = version or (list(_BASES)[-1] if own else "5.2")
    if own and version not in _BASES and plan.runner == "docker":
        plan.lack(
            f"noxyard's Dockerfile has no base for ROCm {version}.",
            f"Set bench.rocm_version to {' or '.join(_BASES)}, or bench.base_image to an image with"
            " ROCm 6 or later. ROCm 5 needs a Dockerfile of your own, in bench.script_repo.",
        )
    return _BASES.get(version) or _ORIGINAL_BASE.format(version)


def _timing_options(cfg: Bench) -> StepOptions:
    return StepOptions(remember=False, exclusive="benchmark", timeout_s=cfg.timeout_s)


def _gpu_options(cfg: Bench, *, results: Ref, scripts: Ref) -> StepOptions:
    return _timing_options(cfg) | StepOptions(
        env={"TZ": "America/New_York", "TARGET": "gpu", "TEST_RESULTDIR": results},
        mounts={"/test-results": results, "/src": scripts},
        needs=Needs(
            devices=cfg.devices, groups=cfg.groups, network="host", online=True, image_user=True
        ),
    )


# The steps below run a team's own script repository. noxyard does not parse those scripts.

TEAM_DOCKERFILE = "dockerfiles/Ort.Dockerfile"
BENCHMARK = "scripts/ort_benchmark.sh"
TEAM_DETAIL_REPORT = "scripts/benchmark_report_detail.py"
TEAM_COMPARE = "scripts/compare.py"
TEAM_RAW = "onnxruntime-*/dashboard-detail.csv"
# Such scripts write the benchmark's output to files beside the CSV. Logs with other names come from
# other calls of the benchmark, whose rows are not in this CSV.
_RAW_LOGS = tuple(f"onnxruntime-*/dashboard*.{suffix}" for suffix in ("out", "err", "log"))

_SEEN_FILE = ".noxyard-seen.json"
# What ONNX Runtime and its benchmark print when they carry on without the work that was asked for.
_TROUBLE = re.compile(
    r"Failed to create (\w+ExecutionProvider|session)"
    r"|Specified provider 'MIGraphXExecutionProvider' is not in available"
    r"|Falling back to \[?'?\w+ExecutionProvider"
    r"|No any result avail?able"  # Older releases misspell it.
)
# 1.23 has no ROCm provider, and still asks for it after MIGraphX. That spoils only ROCm's rows.
_NO_ROCM = "Specified provider 'ROCMExecutionProvider' is not in available"


@dataclass(frozen=True)
class TeamReports:
    """The folder of a team's unpushed detail reports, and the command that compares them."""

    waiting: Any
    compare: tuple[Any, ...]


def fetch_team_scripts(
    ctx: Context, url: str, ref: str, token: str | None, clone: Path, copy: Path
) -> None:
    fetch_checkout(url, ref, clone / "repository", token=token)
    stage_team_scripts(ctx, clone / "repository", copy)


def stage_team_scripts(ctx: Context, source: Path, copy: Path) -> None:
    """Copy the scripts to where the container may write, and their Dockerfiles to the output."""
    needed = (TEAM_DOCKERFILE, BENCHMARK, TEAM_DETAIL_REPORT, TEAM_COMPARE)
    if lacking := [name for name in needed if not (source / name).is_file()]:
        raise NoxyardError(
            f"The script repository lacks {', '.join(lacking)}.", "Check bench.script_repo."
        )

    def left_out(folder: str, names: list[str]) -> list[str]:
        # The work folder may lie inside the source, and would be copied into itself.
        return [n for n in names if n in (".git", ".nox") or copy.is_relative_to(Path(folder, n))]

    for old in copy.iterdir():  # What a container left as root has to stay.
        shutil.rmtree(old, ignore_errors=True) if old.is_dir() else old.unlink()
    try:
        shutil.copytree(source, copy, ignore=left_out, dirs_exist_ok=True)
        shutil.copytree(source / "dockerfiles", ctx.out / "dockerfiles")
    except OSError as error:
        raise NoxyardError(
            f"Cannot copy the scripts: {str(error)[:300]}.", "Check their links and permissions."
        ) from None
    write_json(ctx.out / VERSIONS_FILE, {"script_commit": describe_commit(source)})


def remember_old_output(_ctx: Context, result_path: Path) -> None:
    """Remember the raw output that is there before the benchmark starts."""
    _new_output(result_path)


def collect_team_results(
    out: Path, result_path: Path, log: Path, status: int, accepted: Container[int]
) -> Verdict:
    """Copy the rows that this run added to `out`, and judge them.

    The script names its output folder by the container's clock, so this looks for new files. The
    script's exit status is that of its last command, which may have nothing to do with the rows.
    """
    new = _new_output(result_path)
    tables = [name for name in new if name.endswith(".csv")]
    ended = f"ort_benchmark.sh ended with status {status}"
    if status not in accepted:
        advice = " To keep its rows, add that to bench.script_statuses." if tables else ""
        return Verdict(False, f"{ended}.{advice}")
    if not tables:
        return Verdict(
            False, f"{ended}, and there is no new {TEAM_RAW} in {result_path}: see its log."
        )
    if len(tables) > 1:
        return Verdict(False, f"Several results appeared at once: {', '.join(tables)}.")
    (name,) = tables
    table = new.pop(name)
    write_atomically(out / name, table)
    write_atomically(out / DETAIL_FILE, table)

    cases = Reader().latencies(out / name)
    on_rocm = any(case.providers == "rocm" for case in cases)
    pattern = f"{_TROUBLE.pattern}|{_NO_ROCM}" if on_rocm else _TROUBLE.pattern
    beside = {file: data for file, data in new.items() if Path(file).parent == Path(name).parent}
    for file, data in {log.name: log.read_bytes(), **beside}.items():
        if trouble := re.search(pattern, data.decode(errors="replace")):
            return Verdict(False, f'Not all ran as asked: {file} says "{trouble[0]}".')
    for case in cases:
        if case.providers in ("migraphx", "rocm") and case.device == "cpu":
            return Verdict(False, f"{case.label} fell back to the CPU.")
    doubt = f" Then {ended}, so cases may be missing." if status else ""
    return Verdict(True, f"{len(cases)} cases were timed, in {name}.{doubt}")


def _new_output(result_path: Path) -> dict[str, bytes]:
    """Return what was added to the CSVs and logs since the last call. Runs may share a file."""
    seen, now, new = read_own_json(result_path / _SEEN_FILE).get("files", {}), {}, {}
    try:
        for file in sorted(
            file for each in (TEAM_RAW, *_RAW_LOGS) for file in result_path.glob(each)
        ):
            name, status = file.relative_to(result_path).as_posix(), file.stat()
            now[name] = before = seen.get(name, [0, 0, ""])
            if before[:2] != [status.st_size, status.st_mtime_ns]:
                data = new[name] = file.read_bytes()
                now[name] = [len(data), status.st_mtime_ns, hashlib.sha256(data).hexdigest()]
                start = hashlib.sha256(data[: before[0]]).hexdigest()
                if len(data) > before[0] and start == before[2]:
                    header, added = data.partition(b"\n")[0] + b"\n", data[before[0] :]
                    lacks_header = file.suffix == ".csv" and not added.startswith(header)
                    new[name] = header + added if lacks_header else added
        write_json(result_path / _SEEN_FILE, {"format": 1, "files": now})
    except OSError as error:
        raise NoxyardError(
            f"Cannot use {error.filename}: {error.strerror}.",
            "bench.result_path must be a folder that you can read and write.",
        ) from None
    return new


def keep_team_report(out: Path, folder: Path) -> Verdict:
    """Add the detail report that the team's script wrote to `folder`."""
    reports = list(out.glob(f"{RESULT}*.csv"))
    if not reports or not reports[0].stat().st_size:
        return Verdict(False, f"{TEAM_DETAIL_REPORT} wrote no report.")
    return Verdict(True, f"Kept as {_add_report(reports[0], folder, again=True)}.")


def _add_report(report: Path, folder: Path, *, again: bool = False) -> Path:
    """Copy a report under a free name. Without `again`, an equal report is not copied twice."""
    data = report.read_bytes()
    name = ResultName.of_file(report.name)
    assert name is not None
    for target in (folder / each.file(".csv") for each in name.from_here()):
        if not target.exists():
            write_atomically(target, data)
            break
        if not again and target.read_bytes().split() == data.split():
            break
    return target


def compare_team_reports(
    ctx: Context, reports: TeamReports, waiting: list[Path], top: Path, ours: Path
) -> None:
    """Add a team's reports to a clone, and run its comparison with our history moved aside."""
    aside = ctx.tmp / "history"
    if ours.exists():
        ours.rename(aside)
    for report in waiting:
        _add_report(report, top)
    ctx.run([*reports.compare, top], cwd=top)
    if aside.exists():
        aside.rename(ours)
