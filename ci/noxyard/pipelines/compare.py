"""The `compare` session."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from noxyard.catalog import nox_call
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, script
from noxyard.core.steps import Needs, Step
from noxyard.core.text import plural
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.compare import (
    CASES_FILE,
    COSTS,
    RESULT_FILE,
    Compare,
    benchmark_cases,
    install_both,
    judge_cost,
    judge_operators,
    judge_outputs,
    judge_runs,
    judge_speed,
    write_result,
)
from noxyard.ort.diagnose.model import RunModel, reference_model, users_model
from noxyard.ort.providers import needs_gpu


@pipeline(Compare(), also_reads=(RunModel,))
def compare(plan: Plan, cfg: Compare) -> None:
    """Compare the speed, memory and outputs of two wheels, and name the operators that changed."""
    if not cfg.base:
        plan.lack(
            "compare.base is not set.", f"Name a wheel: {nox_call('compare')} -- pypi:latest."
        )
        return
    model = plan.settings(RunModel)
    if model.script or (model.reference and not model.file):
        unused = "script" if model.script else "reference"
        raise NoxyardError(
            f"compare has no use for run_model.{unused} here.", "Name a model in run_model.file."
        )
    own = users_model(plan, model) if model.file else None
    reference = reference_model(model)

    runtime, installed_base = install_both(plan, model, cfg.base, own.packages if own else ())
    assert installed_base
    cases = [own] if own else benchmark_cases(plan, runtime)
    threads = cfg.threads_for(model)
    many = plural(threads, "thread") if threads else "a thread for each core"
    plan.note(f"Both wheels are timed on {runtime.provider}, with {many} (compare.threads).")

    common: list[Arg] = ["--base", installed_base, "--out", OUT]
    common += ["--tested", runtime.environment.steps[-1].out, "--provider", runtime.provider]
    common += ["--timeout-s", model.timeout_s, *model.session_arguments()]
    common += runtime.launch_arguments()

    def on_both(
        name: str, arguments: Sequence[Arg], each: Iterable[Sequence[Arg]], **options: Any
    ) -> Step:
        named = zip(cases, each, strict=True)
        return runtime.without_wheel.run(
            name,
            *(script("compare/measure.py"), *arguments, *common),
            *(word for case, words in named for word in ("--case", case.name, *words)),
            python_path=[script("run_model")],
            mounts={**(own.files if own else {}), **reference.files},
            needs=Needs(gpu=needs_gpu(model.provider)),
            remember=False,
            **options,
        )

    checked = on_both(
        "check",
        ["outputs", *reference.arguments],
        ((*case.arguments, *model.tolerances()) for case in cases),
    )
    ran = plan.gate("run", judge_runs, checked.out, runtime.provider)
    outputs = checked.out / CASES_FILE
    must_match = "outputs" in cfg.fail_on
    right = plan.call("outputs", judge_outputs, outputs, must_match, after=[ran], remember=False)
    limits: list[Arg] = ["--min-change", cfg.min_change, "--max-seconds", cfg.max_seconds]
    measured = on_both(
        "measure",
        ["times", "--threads", threads, *limits],
        ((case.arguments[0], checked.out / f"{n}/base/data.npz") for n, case in enumerate(cases)),
        after=[right],
        exclusive="benchmark",
        timeout_s=len(cases) * (3600 + cfg.max_seconds),
    )

    about = {"provider": runtime.provider, "threads": threads, "min_change": cfg.min_change}
    names = [case.name for case in cases]
    written = plan.call(
        "result",
        write_result,
        *([outputs, measured.out / CASES_FILE], names, about),
        always=True,
        remember=False,
    )
    plan.artifact("compare", written.out, always=True)
    result = written.out / RESULT_FILE
    plan.call("operators", judge_operators, result, after=[measured], remember=False)
    plan.call("speed", judge_speed, result, cfg.fail_on, after=[measured], remember=False)
    must_hold = "costs" in cfg.fail_on
    for key, (name, _, _) in COSTS.items():
        plan.call(name, judge_cost, result, key, must_hold, after=[measured], remember=False)
