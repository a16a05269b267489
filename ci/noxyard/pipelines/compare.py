"""The `compare` session."""

from __future__ import annotations

import dataclasses

from noxyard import ort
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, script
from noxyard.core.steps import Needs
from noxyard.core.text import plural
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.compare import (
    RESULT_FILE,
    Compare,
    benchmark_cases,
    judge_operators,
    judge_outputs,
    judge_speed,
    write_result,
)
from noxyard.ort.diagnose.model import RunModel, users_model
from noxyard.ort.runtime import requirements_of
from noxyard.ort.wheel.under_test import under_test


@pipeline(Compare(), also_reads=(RunModel,))
def compare(plan: Plan, cfg: Compare) -> None:
    """Time the wheel under test against another, in turns, and name the operators that changed."""
    if not cfg.base:
        plan.lack("compare.base is not set.", "Name a wheel: nox -s compare -- pypi:latest.")
        return
    model = plan.settings(RunModel)
    provider = model.provider
    own = users_model(plan, model, most_sets=1) if model.file else None

    tested = ort.wheel_under_test(plan, provider)
    base = _base_wheel(plan, cfg, tested)
    runtime = ort.install(
        plan,
        provider,
        packages=(*requirements_of(base), *(own.packages if own else ())),
        image=model.image,
        wheel=dataclasses.replace(tested, image=tested.image or base.image),
    )
    installed_base = runtime.without_wheel.layer("base:install-wheel", base.file)
    cases = [own] if own else benchmark_cases(plan, runtime)
    threads = plural(cfg.threads, "thread") if cfg.threads else "a thread for each core"
    plan.note(f"Both wheels are timed on {runtime.provider}, with {threads} (compare.threads).")

    arguments: list[Arg] = ["--base", installed_base.steps[-1].out]
    arguments += ["--tested", runtime.environment.steps[-1].out, "--provider", runtime.provider]
    arguments += ["--threads", cfg.threads, "--min-change", cfg.min_change]
    arguments += ["--max-seconds", cfg.max_seconds, *model.tolerances()]
    arguments += ["--launcher", script("ort/launch.py")] if runtime.preloads_cuda else []
    arguments += ["--output", OUT / "measured.json"]
    measured = runtime.without_wheel.run(
        "measure",
        script("compare/measure.py"),
        *arguments,
        *(word for case in cases for word in ("--case", case.name, *case.arguments)),
        python_path=[script("run_model")],
        mounts=own.files if own else {},
        needs=Needs(gpu=provider == "cuda"),
        remember=False,
        exclusive="benchmark",
        timeout_s=len(cases) * (3600 + cfg.max_seconds),
    )

    about = {"provider": runtime.provider, "threads": cfg.threads, "min_change": cfg.min_change}
    names = [case.name for case in cases]
    written = plan.call(
        "result",
        write_result,
        *(measured.out / "measured.json", names, about),
        always=True,
        remember=False,
    )
    plan.artifact("compare", written.out, always=True)
    result = written.out / RESULT_FILE
    plan.call("operators", judge_operators, result, after=[measured], remember=False)
    must_match = "outputs" in cfg.fail_on
    plan.call("outputs", judge_outputs, result, must_match, after=[measured], remember=False)
    plan.gate("speed", judge_speed, result, cfg.fail_on, after=[measured])


def _base_wheel(plan: Plan, cfg: Compare, tested: ort.Wheel) -> ort.Wheel:
    """Get the base wheel. It must fit the tested wheel's environment, so nothing else differs."""
    try:
        with plan.group("base"):
            base = under_test(
                plan, bool(tested.cuda), lambda _: [tested.python], ref=cfg.base, role="The base"
            )
    except NoxyardError as error:
        remedy = error.remedy.replace("--wheel", "compare.base")
        raise NoxyardError(f"compare.base: {error.message}", remedy) from None
    if base.cuda.partition(".")[0] != tested.cuda.partition(".")[0]:
        raise NoxyardError(
            f"The base needs CUDA {base.cuda}, and the wheel under test CUDA {tested.cuda}.",
            "Compare two wheels of one major version of CUDA.",
        )
    return base
