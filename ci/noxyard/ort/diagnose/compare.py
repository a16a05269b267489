"""The `compare` table, the cases that it times, and the verdicts on two wheels."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from noxyard.core.files import read_own_json, write_json
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Ref, script
from noxyard.core.settings import Location, Recorded, Settings
from noxyard.core.steps import Needs
from noxyard.core.text import plural
from noxyard.core.verdict import BarChart, Context, Table, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ml.hub import fetch_model
from noxyard.ort.bench.settings import LITE, model_names
from noxyard.ort.diagnose.model import ModelCase, RunModel, check_option_names, compared_outputs
from noxyard.ort.model_tools import lite_pins
from noxyard.ort.providers import needs_cuda_wheel
from noxyard.ort.releases import PUBLISHED
from noxyard.ort.runtime import (
    PROVIDERS_FILE,
    WHEEL_REQUIRES,
    Runtime,
    install,
    judge_provider,
    requirements_of,
)
from noxyard.ort.under_test import Wheel, under_test

Finding = Literal["regressed", "inconclusive", "outputs", "costs"]


class Compare(Settings, table="compare", shorthand="base"):
    """The wheel that `compare` measures against, and its limits. The model is in `run_model`."""

    base: Location = Location("")
    """The wheel to compare against, in any form that `--wheel` takes, such as `pypi:1.21.0` or
    `git:main`."""
    threads: int = 1
    """The number of intra-op threads, or 0 for one on each physical core. More are noisier."""
    min_change: float = 0.05
    """The smallest change in time that counts, as a fraction."""
    max_seconds: float = 60
    """How long to keep measuring a case whose result is still inconclusive."""
    fail_on: tuple[Finding, ...] = get_args(Finding)
    """What fails the session: a median time that `regressed` or is `inconclusive`, `outputs` that
    differ, and `costs` (load time, peak memory, mean time) that grew."""

    _recorded = Recorded(texts={"base": PUBLISHED})

    def __post_init__(self) -> None:
        if not 0 < self.min_change < 1:
            raise NoxyardError(
                f"compare.min_change is {self.min_change}.", "Give a fraction: 0.05 for 5%."
            )

    def threads_for(self, model: RunModel) -> int:
        """Return the threads to time a model with. Its own session option wins."""
        option = model.session_options.get("intra_op_num_threads", "")
        return int(option) if option.isdecimal() else self.threads


def install_both(
    plan: Plan, model: RunModel, base: str, packages: Sequence[str], setting: str = "compare.base"
) -> tuple[Runtime, Ref | None]:
    """Install the wheel under test, and the REF `base` as a layer over the same environment.

    Return the runtime, and the base's folder if there is a base. Sharing the environment means that
    nothing but the wheels differs.
    """
    tested = under_test(plan, needs_cuda_wheel(model.provider, model.plugin))
    other = _base_wheel(plan, base, tested, setting) if base else tested
    runtime = install(
        plan,
        model.provider,
        packages=(*requirements_of(other), *packages),
        image=model.image,
        plugin=model.plugin,
        wheel=dataclasses.replace(tested, image=tested.image or other.image),
    )
    check_option_names(runtime, model)
    if not base:
        return runtime, None
    return runtime, runtime.without_wheel.layer("base:install-wheel", other.file).steps[-1].out


def _base_wheel(plan: Plan, ref: str, tested: Wheel, setting: str) -> Wheel:
    try:
        with plan.group("base"):
            base = under_test(
                plan, bool(tested.cuda), lambda _: [tested.python], ref=ref, role="The base"
            )
    except NoxyardError as error:
        remedy = error.remedy.replace("--wheel", setting)
        raise NoxyardError(f"{setting}: {error.message}", remedy) from None
    if base.cuda.partition(".")[0] != tested.cuda.partition(".")[0]:
        raise NoxyardError(
            f"The base needs CUDA {base.cuda}, and the wheel under test CUDA {tested.cuda}.",
            "Compare two wheels of one major version of CUDA.",
        )
    return base


def benchmark_cases(plan: Plan, runtime: Runtime) -> list[ModelCase]:
    """Export `bench.models`, and return the cases to time when the user names no model."""
    cfg = plan.settings(LITE)
    # This is the environment of the lite model sessions, so that torch is installed only once.
    exporter = plan.environment(
        "environment",
        runtime.wheel.python,
        (*lite_pins(runtime.wheel.version), *WHEEL_REQUIRES),
        torch_backend="cpu",
        needs=Needs(disk_gib=2),
        image=runtime.environment.image,
    )
    cases = []
    for name, location in zip(model_names(cfg.models), cfg.models, strict=True):
        weights = fetch_model(plan, f"model:{name}", location)
        exported = exporter.run(
            f"export:{name}",
            *(script("compare/export.py").only(), weights, OUT / "model.onnx"),
            shared=True,
        )
        for batch, length in itertools.product(cfg.batch_sizes, cfg.sequence_lengths):
            dims = (f"--dim=batch={batch}", f"--dim=sequence={length}")
            cases.append(
                ModelCase(f"{name} {batch}x{length}", (exported.out / "model.onnx", *dims))
            )
    return cases


# compare.json, and the verdicts that are read from it.

FORMAT = 1
RESULT_FILE = "compare.json"
CASES_FILE = "cases.json"
"""The file that each call of scripts/compare/measure.py writes."""
_ROWS_PRINTED, _ROWS_DRAWN = 5, 15
_REMEDY = (
    "The machine is busy, or the change is near its limit. Run it when the machine is idle, or "
    "raise compare.max_seconds or compare.min_change."
)
# This equals FEWEST_RUNS in scripts/compare/pairs.py.
_RUNS_FOR_THE_MEAN = 50
# For each cost in compare.json: its step, its unit, and the symptom when it has grown.
COSTS = {
    "load_ms": ("load-time", "ms", "slow"),
    "peak_mib": ("peak-memory", "MiB", "memory"),
    "mean_ms": ("mean-time", "ms", "slow"),
}


def write_result(
    ctx: Context, found: Sequence[Path], names: Sequence[str], about: Mapping[str, Any]
) -> None:
    """Merge the steps' cases.json files into compare.json, even if a step did not finish.

    A case that was not timed is inconclusive, and has no ratio.
    """
    cases: dict[str, dict[str, Any]] = {
        name: {"name": name, "verdict": "inconclusive", "ratio": None} for name in names
    }
    for file in found:
        for case in read_own_json(file).get("cases", ()):
            cases[case["name"]].update(case)
    for case in cases.values():
        if case["ratio"] is None:
            case.setdefault("error", "It was not timed.")
    write_json(ctx.out / RESULT_FILE, {"format": FORMAT, **about, "cases": [*cases.values()]})


def _cases(file: Path) -> list[dict[str, Any]]:
    return list(read_findings(file, "cases")["cases"])


def _interval(case: Mapping[str, Any]) -> str:
    return "{:.3f} to {:.3f}".format(*case["interval"])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _failure(cases: Sequence[Mapping[str, Any]]) -> Verdict | None:
    """Return the verdict on the cases that a wheel could not run, if there are any."""
    failed = [case for case in cases if "error" in case]
    if not failed:
        return None
    summary = "\n".join(f"{case['name']}: {case['error']}" for case in failed)
    return Verdict(False, summary, symptom=failed[0].get("symptom", ""))


def judge_speed(ctx: Context, file: Path, fail_on: Sequence[str]) -> Verdict:
    """Fail if a case's median time has a verdict that is in `fail_on`, or was not measured."""
    cases = _cases(file)
    timed = [case for case in cases if "error" not in case]
    rows = tuple(
        (
            *(case["name"], case["verdict"], f"{case['ratio']:.3f}", _interval(case)),
            *(_number(case["base_ms"]), _number(case["tested_ms"]), str(len(case["rounds"]))),
        )
        for case in timed
    )
    columns = ("case", "verdict", "ratio", "95% interval", "base ms", "tested ms", "rounds")
    table = Table(columns, rows) if rows else None
    if failure := _failure(cases):
        return dataclasses.replace(failure, table=table)
    counts = Counter(case["verdict"] for case in timed)
    failing = counts.keys() & set(fail_on)
    tally = ", ".join(f"{plural(count, 'case')} {verdict}" for verdict, count in counts.items())
    summary = f"{tally}. A ratio above 1 means that the tested wheel is slower."
    if "inconclusive" in failing:
        summary += f"\n{_REMEDY}"
    elif "inconclusive" in counts:
        ctx.warn(f"The median time is inconclusive. {_REMEDY}")
    symptom = "slow" if "regressed" in failing else ""
    return Verdict(not failing, summary, table=table, symptom=symptom)


def judge_cost(ctx: Context, file: Path, key: str, must_hold: bool) -> Verdict:
    """Judge one of COSTS. If it has clearly grown, fail with `must_hold`, and otherwise warn."""
    step, unit, symptom = COSTS[key]
    title, cases = step.replace("-", " "), _cases(file)
    if failure := _failure(cases):
        return Verdict(False, f"The {title} was not measured.", symptom=failure.symptom)
    costs = {case["name"]: case["costs"][key] for case in cases}

    def described(verdict: str) -> str:
        return "; ".join(
            f"{name} from {_number(cost['base'])} to {_number(cost['tested'])} {unit} "
            f"({_interval(cost)} times)"
            for name, cost in costs.items()
            if cost["verdict"] == verdict
        )

    if key == "mean_ms" and (runs := min(case["runs"] for case in cases)) < _RUNS_FOR_THE_MEAN:
        ctx.warn(
            f"A round had time for only {plural(runs, 'run')}, so the mean can miss a rare stall. "
            "To look for one, raise compare.max_seconds."
        )
    if unclear := described("inconclusive"):
        ctx.warn(f"The {title} may have grown: {unclear}. {_REMEDY}")
    if not (grown := described("regressed")):
        kept = described("within limits") or unclear
        return Verdict(True, f"The {title} is not clearly worse: {kept}.")
    summary = f"The {title} regressed: {grown}."
    if must_hold:
        return Verdict(False, summary, symptom=symptom)
    ctx.warn(summary)
    return Verdict(True, summary)


def judge_runs(checked: Path, provider: str) -> Verdict:
    """Pass if both wheels loaded and ran every case, with some of its nodes on `provider`."""
    cases = _cases(checked / CASES_FILE)
    if failure := _failure(cases):
        return failure
    lines = []
    for number, case in enumerate(cases):
        lines.append(f"{case['name']} ran on {case['inputs']}.")
        for side, title in (("base", "the base wheel"), ("tested", "the wheel under test")):
            verdict = judge_provider(checked / str(number) / side / PROVIDERS_FILE, provider)
            lines.append(f"On {title}: {verdict.summary}")
            if not verdict.passed:
                return dataclasses.replace(verdict, summary=f"{case['name']}: {lines[-1]}")
    # The benchmark's cases differ only in their sizes.
    return Verdict(True, "\n".join(dict.fromkeys(lines)))


def judge_outputs(ctx: Context, file: Path, must_match: bool) -> Verdict:
    """Judge the tested wheel's outputs. If they differ, fail with `must_match`, or else warn."""
    cases = _cases(file)
    if failure := _failure(cases):
        return failure
    compared = [
        {**row, "data": f"{case['name']}, {row['data']}"} if cases[1:] else row
        for case in cases
        for row in case["outputs"]
    ]
    if not compared:
        return Verdict(False, "No output was compared.")
    if wrong := [name for case in cases for name in case["wrong_on_base"]]:
        ctx.warn(f"On the base wheel, these outputs are not the expected ones: {', '.join(wrong)}.")
    references = " and ".join(dict.fromkeys(row["reference"] for row in compared))
    never_finite = [name for case in cases for name in case["never_finite"]]
    verdict = compared_outputs(compared, references, never_finite)
    if verdict.passed:
        return verdict
    if must_match:
        remedy = "Nothing was timed. To time it anyway, take `outputs` out of compare.fail_on."
        return dataclasses.replace(verdict, summary=f"{verdict.summary}\n{remedy}")
    ctx.warn(verdict.summary)
    return dataclasses.replace(verdict, passed=True, measures=(), symptom="")


def judge_operators(ctx: Context, file: Path) -> Verdict:
    """Show the time by operator: a chart for each case, and a table for the most changed one."""
    cases = _cases(file)
    if lacking := [case["name"] for case in cases if case["ratio"] and not case.get("operators")]:
        ctx.warn(f"The profiler gave no times for {', '.join(lacking)}: see the log of measure.")
    profiled = [case for case in cases if case.get("operators")]
    if not profiled:
        return Verdict(True, "There are no times by operator.")
    profiled.sort(key=lambda case: (case["verdict"] != "regressed", -abs(case["ratio"] - 1)))
    charts = tuple(
        BarChart(
            f"{case['name']}: {case['verdict']}",
            ("base", "tested"),
            tuple(
                (row["name"], (row["base_ms"], row["tested_ms"]))
                for row in case["operators"][:_ROWS_DRAWN]
            ),
            "ms",
        )
        for case in profiled
    )
    shown = profiled[0]
    rows = tuple(_operator_row(row) for row in shown["operators"][:_ROWS_PRINTED])
    return Verdict(
        True,
        f"The operators that differ most in {shown['name']} ({shown['verdict']}), by the profiler:",
        table=Table(("operator", "base ms", "tested ms", "change ms", "nodes"), rows),
        charts=charts,
    )


def _operator_row(row: Mapping[str, Any]) -> tuple[str, ...]:
    old, new = row["base_nodes"], row["tested_nodes"]
    return (
        row["name"],
        *(f"{row['base_ms']:.3f}", f"{row['tested_ms']:.3f}"),
        f"{row['tested_ms'] - row['base_ms']:+.3f}",
        str(new) if new == old else f"{old} -> {new}",
    )
