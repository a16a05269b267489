"""The `migraphx_bench` and `bench_report` sessions."""

from __future__ import annotations

from noxyard.catalog import nox_call
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import Secret
from noxyard.core.steps import Needs, Step
from noxyard.ort.bench import measuring, steps
from noxyard.ort.bench.history import Provenance, Remote
from noxyard.ort.bench.measuring import TeamReports
from noxyard.ort.bench.settings import LITE, Bench, git_url


@pipeline(lite=LITE, full=Bench(), lite_leaves_out="MIGraphX, ROCm and the day's image")
def migraphx_bench(plan: Plan, cfg: Bench) -> None:
    """Time models on each provider, store the result, and judge it against earlier runs."""
    where = _store(plan, cfg, writable=True)
    scripted = bool(cfg.script_repo) and plan.profile == "full"
    if scripted:
        measured = measuring.team_benchmark(plan, cfg, _token(cfg))
    else:
        measured = measuring.own_benchmark(plan, cfg)
    if cfg.script_repo and not scripted:
        plan.note("bench.script_repo is not used: only the full profile runs it.")
    if cfg.accept:
        plan.note("bench.accept is not used: only bench_report accepts a level.")

    outputs = [step.out for step in measured]
    described = (_origin(plan, cfg), cfg.busy_above)
    history = None if where.read_only else where.folder
    stored = plan.call("store", steps.store, history, outputs, *described, remember=False)
    plan.artifact("bench-result", stored.out)

    ready, reports = stored, None
    if where.read_only:  # A later run would push anything that a replay left behind.
        plan.note(f"{plan.inputs.replay} adds nothing to the history.")
    elif scripted:
        ready, reports = measuring.team_reports(plan, cfg, stored)
    _push(plan, where, ready, reports)
    _judge(plan, cfg, where, stored)


@pipeline(Bench())
def bench_report(plan: Plan, cfg: Bench) -> None:
    """Judge the newest run in a folder of benchmark results against the runs before it."""
    where = _store(plan, cfg, writable=bool(cfg.accept or cfg.result_repo))
    accepted = None
    if cfg.accept and where.read_only:
        plan.note(f"{plan.inputs.replay} accepts no level, so bench.accept is not used.")
    elif cfg.accept:
        accepted = plan.call(
            "accept",
            steps.accept,
            *(where, cfg.min_change, cfg.accept),
            remember=False,
            publishes=False,
        )
        _push(plan, where, accepted)
    _judge(plan, cfg, where, after=accepted)


def _token(cfg: Bench) -> Secret:
    return Secret(cfg.token_variable, optional=True)


def _store(plan: Plan, cfg: Bench, *, writable: bool) -> steps.ResultStore:
    folder = plan.folder(measuring.results_folder(plan, cfg), writable=writable)
    read_only = bool(plan.inputs.replay)
    if not cfg.result_repo:
        return steps.ResultStore(folder, read_only=read_only)
    remote = Remote(git_url(cfg, "result_repo"), cfg.result_branch, cfg.result_folder)
    return steps.ResultStore(folder, remote, _token(cfg), read_only)


def _origin(plan: Plan, cfg: Bench) -> Provenance:
    image = plan.steps.get("image")
    checkout = next((each.path for each in plan.checkouts), None)
    return Provenance(
        time=plan.facts.now.isoformat(timespec="seconds"),
        machine=cfg.machine,
        cpus=plan.facts.cpus,
        nvidia_gpus=tuple(gpu.name for gpu in plan.facts.gpus),
        image=image.out / "image.json" if image else None,
        checkout=plan.folder(checkout) if checkout else None,
    )


def _push(
    plan: Plan, where: steps.ResultStore, after: Step, reports: TeamReports | None = None
) -> None:
    if where.remote:
        profile = f" --profile {plan.profile}" if plan.profile else ""
        retry = f"{nox_call(plan.session)} --{profile} --only push"
        needs = Needs(tools=("git",))
        plan.call(
            "push", steps.push, where, reports, retry, after=[after], publishes=True, needs=needs
        )


def _judge(
    plan: Plan,
    cfg: Bench,
    where: steps.ResultStore,
    stored: Step | None = None,
    after: Step | None = None,
) -> None:
    """Add the reports and then the gate, so that a run with a regression has reports too."""
    run = stored.out if stored else None
    report = plan.call(
        "report",
        steps.report,
        where,
        cfg.min_change,
        run,
        after=[after],
        remember=False,
        publishes=False,
    )
    kept = plan.artifact("bench-report", report.out)
    plan.gate("verdicts", steps.verdicts, report.out / "comparison.json", cfg.fail_on, after=[kept])
