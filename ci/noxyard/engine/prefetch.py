"""`--prefetch`: from any plan, the plan that fetches what it needs and runs nothing else."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from noxyard.engine import bundled, gathering, missing, starter
from noxyard.engine.resolving import by_file, by_name, target_of
from noxyard.model.facts import Facts
from noxyard.plan import Plan, Step
from noxyard.plan.refs import UV, Arg, Ref, Unkeyed, stand_ins
from noxyard.plan.steps import Function, Install, MakeImage, Needs, StepOptions


def fetching_plan(plan: Plan, here: Facts) -> Plan:
    """`plan` may be for another machine. The result is for this one, and fills `inputs.bundle`."""
    planner = _FetchPlanner(plan, here)
    made, steps = planner.made, plan.ordered()
    left = [step.name for step in steps if not planner.cover(step)]
    for clone in (each.path for each in plan.checkouts if each.path):
        if clone.is_relative_to(plan.inputs.cache_dir / "sources"):
            planner.add(bundled.clone_name(plan.inputs, clone), bundled.keep_clone, clone)
    target = target_of(plan, Step("noxyard", Install(plan.facts.python)))
    planner.add("noxyard", starter.keep_noxyard, target, after=list(made.steps.values()))

    if plan.facts.machine != here.machine and any(step.image for step in steps):
        made.lack(
            f"Images for {plan.facts.machine} cannot be gathered on {here.machine}.",
            "Pass --runner host, or run --prefetch on a machine of that architecture.",
        )
    made.note(f"Nothing is tested: this only gathers what {plan.session} needs.")
    if left:
        made.note(f"The bundle lacks what follows from a build's result, for: {', '.join(left)}.")
    for warning in missing.downloading_by_themselves(steps):
        made.note(warning)
    return made


class _FetchPlanner:
    def __init__(self, plan: Plan, here: Facts) -> None:
        inputs = dataclasses.replace(plan.inputs, facts=here, python=None)
        self.plan = plan
        self.made = Plan(
            f"prefetch-{plan.session}", plan.profile, plan.runner, plan.variant, inputs
        )
        self.made.problems = list(plan.problems)
        self._possible: set[str] = set()
        for step in plan.ordered():
            if _may_run(step) and self._possible.issuperset(step.uses):
                self._possible.add(step.name)

    def cover(self, step: Step) -> bool:
        """Gather what the step fetches. False if not all of that can be known before a run."""
        if isinstance(step.action, Install):
            return self._cover_install(step, step.action)
        if not (step.fetches or isinstance(step.action, MakeImage)):
            return True
        if step.name in self._possible:
            keep = bundled.keep_download if step.fetches else bundled.keep_image
            self.add(step.name, keep, step.name, reads=[step.out])
        return step.name in self._possible

    def add(
        self,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        reads: Sequence[Ref] = (),
        after: Sequence[Step] = (),
    ) -> None:
        self._take([args, reads])
        options = StepOptions(reads=[UV, *reads], after=after, remember=False, background=True)
        options["timeout_s"] = 6 * 3600
        self.made.call(f"bundle:{name}"[:100], function, *map(Unkeyed, args), **options)

    def _take(self, value: Any) -> None:
        """Add the steps whose outputs `value` names, without their waits and their hardware."""
        for step in (self.plan[name] for name in _steps_in(value) if name not in self.made.steps):
            self._take([self.plan[name].out for name in step.uses])
            alone = dataclasses.replace(step, after=(), needs=Needs(), always=False)
            self.made.steps.setdefault(step.name, alone)

    def _knows(self, value: Any) -> bool:
        return self._possible.issuperset(_steps_in(value))

    def _cover_install(self, step: Step, install: Install) -> bool:
        packages, no_deps = by_name(install.packages), by_name(install.no_deps)
        named = dataclasses.replace(install, packages=packages, no_deps=no_deps, interpreter=None)
        files = by_file(install.packages)
        if not self._knows(named):
            return False
        if named.packages or named.requirements or named.no_deps or files:
            known, target = tuple(filter(self._knows, files)), target_of(self.plan, step)
            in_image = self._python_in_image(step, target.python)
            self.add(step.name, gathering.gather, named, known, target, in_image)
        return self._knows(files)

    def _python_in_image(self, step: Step, assumed: str) -> Arg:
        """The version of the step's Python in its image, which is asked if only a path is known."""
        base = self.plan[step.python[0]] if step.python else step
        assert isinstance(base.action, Install)
        if step.image is None:
            return ""
        if re.match(r"3\.\d+", base.action.python) or step.image not in self._possible:
            return assumed
        self._take(self.plan[step.image].out)
        ask = (base.action.python, "-c", "import platform; print(platform.python_version())")
        image = self.made[step.image]
        asked = self.made.run(f"python of {base.name}", *ask, image=image, stdout="version")
        return (asked.out / "version").text()


def _may_run(step: Step) -> bool:
    """Whether a prefetch may run the step: it fetches, or is a function with no other effect."""
    harmless = isinstance(step.action, Function) and step.effect == "computes" and not step.locked
    return step.effect == "fetches" or isinstance(step.action, MakeImage) or harmless


def _steps_in(value: Any) -> list[str]:
    refs = (each for each in stand_ins(value) if isinstance(each, Ref))
    return [ref.root.name for ref in refs if ref.root.kind == "step"]
