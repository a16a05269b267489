"""Defines pipelines: functions that fill in a plan, with the settings of each profile."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

from noxyard.core import frozen
from noxyard.core.plan import CheckoutKind, Inputs, Plan, RunnerName
from noxyard.core.settings import Settings
from noxyard.core.steps import as_tuple, why_not_callable
from noxyard.errors import NoxyardError
from noxyard.mistakes import check_types, located_error

Body = Callable[..., None]


@frozen
class Pipeline:
    name: str
    doc: str
    bodies: tuple[Body, ...]
    forms: Mapping[str | None, Settings | None]
    """The settings of each profile. A pipeline without profiles has the single key None."""
    runner: RunnerName | Literal["any"]
    full_with: CheckoutKind | None
    lite_leaves_out: str
    variants: tuple[str, ...]
    also_reads: tuple[type[Settings], ...]
    parallel: bool | None = None

    def plan(
        self, profile: str | None, runner: RunnerName | None, variant: str | None, inputs: Inputs
    ) -> Plan:
        """Call the pipeline's functions on a new plan, and return it."""
        plan = Plan(self.name, profile, runner or self._runner(profile, inputs), variant, inputs)
        defaults = self.forms[profile]
        arguments = () if defaults is None else (plan.settings(defaults),)
        for body in self.bodies:
            try:
                _check_parameters(body, defaults)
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
        """Make a new pipeline of a function that gets this one's finished plan, and changes it."""
        _check_is_function(body)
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

    Give `settings`, or else the two profiles `lite` and `full`. `--profile auto` chooses `full` if
    its plan passes preflight, or if there is a `full_with` checkout, which `lite` would not use.

    `lite` runs on the host. By default, `full` runs in Docker, and a pipeline without profiles on
    the host. `runner` changes those two defaults, and `any` means Docker if an engine answers.

    Each of `variants` becomes a session, in which it is `plan.variant`. `also_reads` names more
    tables for `--help`. `parallel` says whether `nox -j` may run the session beside others; by
    default, that needs `--allow-parallel`.
    """
    if callable(settings) and not isinstance(settings, type):
        raise NoxyardError("@pipeline needs brackets.", "Write @pipeline(), or @pipeline(TABLE()).")
    if (lite is None) != (full is None) or (settings and lite):
        raise NoxyardError(
            "A pipeline has either one set of settings, or both lite and full.",
            "Write @pipeline(TABLE()), or @pipeline(lite=TABLE(), full=TABLE()).",
        )
    settings, lite, full = (e() if isinstance(e, type) else e for e in (settings, lite, full))
    variants, also_reads = as_tuple(variants), as_tuple(also_reads)
    check_types(pipeline, locals())
    forms: Mapping[str | None, Settings | None] = (
        {"lite": lite, "full": full} if lite else {None: settings}
    )

    def decorate(body: Body) -> Pipeline:
        _check_is_function(body)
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


def _check_is_function(body: object) -> None:
    if hasattr(body, "venv_backend"):
        raise NoxyardError("A pipeline takes no @nox.session.", "Pass it to noxyard.register.")
    if isinstance(body, type) or not callable(body) or not hasattr(body, "__name__"):
        raise NoxyardError(
            f"A pipeline is made of a function, and not of {body!r:.60}.",
            "Put one @pipeline() or @PIPELINE.extend directly above the def.",
        )


def _check_parameters(body: Body, settings: Settings | None) -> None:
    """Raise unless a pipeline's function takes what it is given."""
    name = getattr(body, "__name__", "NAME")
    if settings is None:
        reason = why_not_callable(body, 1, "only the plan")
        remedy = f"Write def {name}(plan), or give the pipeline settings: @pipeline(TABLE())."
    else:
        reason = why_not_callable(body, 2, "the plan and the settings")
        remedy = f"Write def {name}(plan, cfg)."
    if reason:
        raise NoxyardError(f"Cannot call {reason[0]}.", reason[1] or remedy)
