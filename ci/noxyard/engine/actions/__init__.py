"""One module for each kind of step. No other part of the engine asks which kind a step is."""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

from noxyard.engine.actions.base import StepAction
from noxyard.plan import steps

_MODULES: dict[type, str] = {
    steps.Command: "command",
    steps.Function: "function",
    steps.Gate: "gate",
    steps.Install: "install",
    steps.MakeImage: "image",
    steps.PushImage: "push",
    steps.MakeArtifact: "artifact",
}


def action_of(step: steps.Step) -> StepAction[Any]:
    return _action_class(_MODULES[type(step.action)])(step)


@functools.cache
def _action_class(name: str) -> type[StepAction[Any]]:
    """Only the kinds that a plan has are imported, so that an unchanged run stays quick."""
    found: type[StepAction[Any]] = getattr(
        import_module(f"{__name__}.{name}"), f"{name.title()}Action"
    )
    return found
