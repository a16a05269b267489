"""A pipeline: a function that fills in a plan, with its profiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

from noxyard.core import frozen
from noxyard.core.plan import CheckoutKind, Inputs, Plan, RunnerName
from noxyard.core.settings import Settings
from noxyard.core.steps import located_error

Body = Callable[..., None]


@frozen
class Pipeline:
    name: str
    doc: str
    bodies: tuple[Body, ...]
    forms: Mapping[str | None, Settings | None]
    """The settings of each profile; a pipeline with one form has the one key None."""
    runner: RunnerName | Literal["any"]
    full_with: CheckoutKind | None
    lite_leaves_out: str
    variants: tuple[str, ...]
    also_reads: tuple[type[Settings], ...]
    parallel: bool | None = None

    def plan(
        self, profile: str | None, runner: RunnerName | None, variant: str | None, inputs: Inputs
    ) -> Plan:
        plan = Plan(self.name, profile, runner or self._runner(profile, inputs), variant, inputs)
        defaults = self.forms[profile]
        arguments = () if defaults is None else (plan.settings(defaults),)
        for body in self.bodies:
            try:
                body(plan, *arguments)
            except Exception as error:
                if (own := located_error(error, body)) is error:
                    raise
                raise own from None
        if inputs.replay:
            plan.leave_out_publishing(inputs.replay)
            if plan.unpublished and not plan.steps:
                plan.lack(
                    f"{inputs.replay} never publishes, and {self.name} does nothing else.",
                    "Run the session itself.",
                )
        return plan

    def extend(self, body: Body) -> Pipeline:
        """A decorator: a new pipeline, whose function gets this one's finished plan to change."""
        return dataclasses.replace(
            self, name=body.__name__, doc=body.__doc__ or self.doc, bodies=(*self.bodies, body)
        )

    def _runner(self, profile: str | None, inputs: Inputs) -> RunnerName:
        if profile == "lite":
            return "host"
        if self.runner == "any":
            return "docker" if inputs.facts.docker else "host"
        return self.runner


def pipeline(
    settings: Settings | None = None,
    *,
    lite: Settings | None = None,
    full: Settings | None = None,
    runner: RunnerName | Literal["any"] | None = None,
    full_with: CheckoutKind | None = None,
    lite_leaves_out: str = "",
    variants: tuple[str, ...] = (),
    also_reads: tuple[type[Settings], ...] = (),
    parallel: bool | None = None,
) -> Callable[[Body], Pipeline]:
    """Make a pipeline of `function(plan, settings)`, or of `function(plan)` if it has none.

    Give `settings` for a pipeline with one form, or else both `lite` and `full`. `auto` takes
    `full` when its plan passes preflight, and always when there is a `full_with` checkout, which
    `lite` would leave unused. `lite` runs on the host, `full` in Docker and a single form on the
    host, unless `runner` names another default for the last two; `any` is Docker if an engine
    answers. Each of `variants` is a session of its own, and is `plan.variant` there.
    `also_reads` names more tables for `--help`. `parallel` says whether `nox -j` may run it beside
    other sessions; by default, only with `--allow-parallel`.
    """
    if (lite is None) != (full is None) or (settings and lite):
        raise TypeError("Give a pipeline its settings, or else both lite and full.")
    settings, lite, full = (e() if isinstance(e, type) else e for e in (settings, lite, full))
    if not all(isinstance(each, Settings | None) for each in (settings, lite, full)):
        raise TypeError("Write @pipeline(), with brackets, or @pipeline(TABLE()).")
    variants = (variants,) if isinstance(variants, str) else variants
    forms: Mapping[str | None, Settings | None] = (
        {"lite": lite, "full": full} if lite else {None: settings}
    )

    def decorate(body: Body) -> Pipeline:
        default_runner = runner or ("docker" if lite else "host")
        return Pipeline(
            body.__name__,
            body.__doc__ or "",
            (body,),
            forms,
            default_runner,
            full_with,
            lite_leaves_out,
            variants,
            also_reads,
            parallel,
        )

    return decorate
