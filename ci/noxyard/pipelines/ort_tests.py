"""The `ort_tests` session."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.records import readable_runs
from noxyard.core.references import Checkout
from noxyard.core.settings import Image
from noxyard.core.steps import Needs
from noxyard.core.text import plural
from noxyard.ml import gtest
from noxyard.ort import suites
from noxyard.ort.builds.settings import Build, Recipe, configured
from noxyard.ort.builds.steps import (
    UNIT_TESTS,
    BuildEnvironment,
    BuildJob,
    add_build,
    add_environment,
)
from noxyard.ort.builds.tree import find_packed, unpack
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.runtime import runtime_image
from noxyard.ort.suites import OrtTests, Suites, Tree
from noxyard.ort.under_test import under_test

# Windows allows a command line 32,767 characters.
_LONGEST_FILTERS = 20_000


@pipeline(OrtTests(), runner="any", also_reads=(Build,))
def ort_tests(plan: Plan, cfg: OrtTests) -> None:
    """Build the checkout, and run its own C++ and Python tests."""
    source = plan.checkout(ONNXRUNTIME)
    cuda, on_the_wheel = cfg.provider == "cuda", plan.inputs.wheel is not None and not cfg.tree
    recipe, settings = (Recipe(cuda=cuda), Build()) if on_the_wheel else configured(plan, cuda=cuda)
    again = _failed_last_time(plan, source) if cfg.failed else None
    chosen = again or suites.choose(plan, source, cfg, cuda=recipe.cuda, flags=settings.arguments)
    needs = Needs(gpu=recipe.cuda)
    if mobile := {"--android", "--ios"}.intersection(settings.arguments):
        plan.lack(f"ort_tests cannot run a build with {min(mobile)}.", "Test it with build.py.")
    if on_the_wheel:
        _on_the_wheel(plan, source, chosen, cfg, needs)
    elif cfg.tree:
        _on_a_packed_tree(plan, cfg.tree, recipe, settings, chosen, needs)
    else:
        _on_a_build(plan, recipe, settings, chosen, needs)
    if not recipe.cuda:
        plan.note("This is the CPU build, so it tests no CUDA code.")


def _on_a_build(plan: Plan, recipe: Recipe, settings: Build, chosen: Suites, needs: Needs) -> None:
    """Test a build of the checkout. It shares the build sessions' tree if that has the tests."""
    cfg, source = plan.settings(OrtTests), plan.checkout(ONNXRUNTIME)
    is_on = str(settings.defines.get(UNIT_TESTS, settings.deps != "system")).upper()
    if chosen.programs and is_on not in ("ON", "TRUE", "YES", "Y", "1"):
        settings = replace(settings, defines={**settings.defines, UNIT_TESTS: "ON"})
    if not settings.wheel:
        chosen = _without_python(
            plan, chosen, "the build has wheel = false", "Choose another --build."
        )
    if chosen.named and not chosen.python:
        recipe = replace(recipe, wheel=False, targets=tuple(chosen.programs))
    built = add_build(plan, recipe, settings)
    environment = built.environment
    if chosen.python or (chosen.everything and settings.wheel):
        environment = suites.with_wheel(environment, source, built.wheel, built.python, cfg)
    suites.run(environment, source, chosen, cfg, replace(Tree.of(built), env=settings.env), needs)


def _on_a_packed_tree(
    plan: Plan, path: Path, recipe: Recipe, settings: Build, chosen: Suites, needs: Needs
) -> None:
    """Test a packed build tree, in the image and with the flags of the build that made it."""
    cfg, source = plan.settings(OrtTests), plan.checkout(ONNXRUNTIME)
    file, wheels = find_packed(path)
    plan.note(f"Nothing is built. The tree is {file}, and its test data is the checkout's.")
    kept = plan.state("packed-tree")
    step = plan.call("unpack", unpack, file, kept, settings.config, recipe.cuda)

    # On the host, only build.py asks for the CUDA toolkit.
    toolkit = recipe.cuda and (plan.runner == "docker" or bool(chosen.everything))
    job = BuildJob(
        plan,
        replace(recipe, cuda=toolkit),
        replace(settings, ccache=False, deps_mirror=None),
        source,
    )
    with plan.group("build"):
        environment = add_environment(job)
    environment = replace(environment, mounts={**environment.mounts, "/build": kept})
    wants_wheel = bool(chosen.python or (chosen.everything and settings.wheel))
    if wants_wheel and (wheels or plan.inputs.wheel is not None):
        ref = str(wheels) if plan.inputs.wheel is None else None
        tested = under_test(plan, cuda=recipe.cuda, ref=ref)
        environment = suites.with_wheel(environment, source, tested.file, tested.python, cfg)
    elif wants_wheel:
        remedy = "Pass the build's wheel with --wheel."
        if chosen.everything:
            plan.lack("All the suites of this build need its wheel, and the tree has none.", remedy)
        chosen = _without_python(plan, chosen, "the tree came with no wheel", remedy)
    folder = kept / settings.config
    binaries = job.binaries_in(folder)
    tree = Tree(
        step, folder, binaries, job.arguments(), job.builds_tests, moved=True, env=settings.env
    )
    suites.run(environment, source, chosen, cfg, tree, needs)


def _without_python(plan: Plan, chosen: Suites, reason: str, remedy: str) -> Suites:
    if chosen.python and chosen.named:
        plan.lack(f"{', '.join(chosen.python)} cannot run, since {reason}.", remedy)
    elif chosen.python:
        plan.note(f"The Python tests are left out, since {reason}.")
    return replace(chosen, python={})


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
    environment = BuildEnvironment(plan, runtime_image(plan, Image(), tested), "", {})
    environment = suites.with_wheel(environment, source, tested.file, tested.python, cfg)
    suites.run(environment, source, Suites({}, chosen.python), cfg, None, needs)


def _failed_last_time(plan: Plan, source: Checkout) -> Suites | None:
    run, names, ran_all = _last_failures(plan)
    if not names:
        plan.note("No case failed last time, so ort_tests.failed narrows nothing.")
        return None
    failed: dict[str, list[str]] = {}
    for suite, _, case in (name.partition(gtest.IN_SUITE) for name in names):
        # A filter cannot escape `-` or `:`, so `?` stands for them. A crashed suite runs in full.
        failed.setdefault(suite, []).append(re.sub(r"[-:]", "?", case) or "*")
    filters = {suite: "*" if "*" in cases else ":".join(cases) for suite, cases in failed.items()}
    if sum(map(len, filters.values())) > _LONGEST_FILTERS:
        filters = dict.fromkeys(filters, "*")
    plan.note(f"Only what failed in run {run} is run again: {plural(len(names), 'case')}.")
    if ran_all:
        return replace(suites.everything(source, "*"), only=filters)
    return suites.by_kind(plan, source, filters)


def _last_failures(plan: Plan) -> tuple[str, list[str], bool]:
    """Return the id and failures of the newest run with results, and whether it ran `all`."""
    files = sorted(plan.inputs.workdir.glob("runs/*/run.json"), reverse=True)
    for record in readable_runs(files, plan.note):
        for step in record.steps if record.session == plan.session else ():
            if step.name == suites.STEP and step.verdict and step.verdict.cases:
                failed = [each.name for each in step.verdict.cases if each.status == "failed"]
                return (
                    record.id,
                    list(dict.fromkeys(failed)),
                    suites.BUILD_PY_OPTION in step.command,
                )
    return "", [], False
