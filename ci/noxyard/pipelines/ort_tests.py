"""The `ort_tests` session."""

from __future__ import annotations

import re
from dataclasses import replace

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.records import readable_runs
from noxyard.core.references import Checkout
from noxyard.core.settings import Image
from noxyard.core.steps import Needs
from noxyard.core.text import plural
from noxyard.ml import gtest
from noxyard.ort import suites
from noxyard.ort.builds.configuration import configured
from noxyard.ort.builds.settings import Build
from noxyard.ort.builds.steps import UNIT_TESTS, BuildEnvironment, build
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.runtime import runtime_image
from noxyard.ort.suites import OrtTests, Suites
from noxyard.ort.wheel.under_test import under_test

# Windows allows a command line 32,767 characters.
_LONGEST_FILTERS = 20_000


@pipeline(OrtTests(), runner="any", also_reads=(Build,))
def ort_tests(plan: Plan, cfg: OrtTests) -> None:
    """Build the checkout, and run its own C++ and Python tests."""
    source = plan.checkout(ONNXRUNTIME)
    again = _failed_last_time(plan, source) if cfg.failed else None
    chosen = again or suites.choose(plan, source, cfg)
    needs = Needs(gpu=cfg.provider == "cuda")
    if plan.inputs.wheel is None:
        _on_a_build(plan, chosen, cfg, needs)
    else:
        _on_the_wheel(plan, source, chosen, cfg, needs)
    if cfg.provider == "cpu":
        plan.note("This is the CPU build, so it tests no CUDA code.")


def _on_a_build(plan: Plan, chosen: Suites, cfg: OrtTests, needs: Needs) -> None:
    """Test a build of the checkout. It shares the build sessions' tree if that has the tests."""
    recipe, settings = configured(plan, cuda=cfg.provider == "cuda")
    if chosen.programs and (settings.deps == "system" or UNIT_TESTS in settings.defines):
        settings = replace(settings, defines={**settings.defines, UNIT_TESTS: "ON"})
    if not chosen.python:
        recipe = replace(recipe, wheel=False, targets=tuple(chosen.programs))
    built = build(plan, recipe, settings)
    place = built.environment
    if chosen.python:
        place = suites.with_wheel(place, built.source, built.wheel, built.python, cfg)
    suites.run(place, built.source, chosen, cfg, built, needs)


def _on_the_wheel(
    plan: Plan, source: Checkout, chosen: Suites, cfg: OrtTests, needs: Needs
) -> None:
    if chosen.programs and (cfg.suites or not chosen.python):
        plan.lack(
            f"{', '.join(chosen.programs)} cannot test a wheel.",
            "Leave out --wheel, or name only Python tests in ort_tests.suites.",
        )
    plan.note("The C++ tests are left out, since --wheel names what to test.")
    tested = under_test(plan, cuda=cfg.provider == "cuda")
    place = BuildEnvironment(plan, runtime_image(plan, Image(), tested), "", {})
    place = suites.with_wheel(place, source, tested.file, tested.python, cfg)
    suites.run(place, source, Suites({}, chosen.python), cfg, None, needs)


def _failed_last_time(plan: Plan, source: Checkout) -> Suites | None:
    run, names = _last_failures(plan)
    if not names:
        plan.note("No case failed last time, so ort_tests.failed narrows nothing.")
        return None
    failed: dict[str, list[str]] = {}
    for suite, _, case in (name.partition(gtest.IN_SUITE) for name in names):
        # A filter has no way to spell its own punctuation. A suite that crashed runs whole.
        failed.setdefault(suite, []).append(re.sub(r"[-:]", "?", case) or "*")
    filters = {suite: "*" if "*" in cases else ":".join(cases) for suite, cases in failed.items()}
    if sum(map(len, filters.values())) > _LONGEST_FILTERS:
        filters = dict.fromkeys(filters, "*")
    plan.note(f"Only what failed in run {run} is run again: {plural(len(names), 'case')}.")
    return suites.by_kind(plan, source, filters)


def _last_failures(plan: Plan) -> tuple[str, list[str]]:
    """Return the id of the newest run that reached its cases, and the cases that failed in it."""
    files = sorted(plan.inputs.workdir.glob("runs/*/run.json"), reverse=True)
    for record in readable_runs(files, plan.note):
        for step in record.steps if record.session == plan.session else ():
            if step.name == suites.STEP and step.verdict and step.verdict.cases:
                failed = [each.name for each in step.verdict.cases if each.status == "failed"]
                return record.id, list(dict.fromkeys(failed))
    return "", []
