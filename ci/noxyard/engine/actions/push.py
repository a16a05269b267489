"""A step that pushes an image that noxyard built to the team's registry."""

from __future__ import annotations

from noxyard.engine.actions.base import StepAction
from noxyard.engine.execution import Execution
from noxyard.model.verdict import Verdict
from noxyard.plan.steps import PushImage
from noxyard.runners.images import ImageBuilder, name_in_registry


class PushAction(StepAction[PushImage]):
    def describe(self) -> str:
        return f"pushes the image to {self.wanted.registry}"

    def execute(self, execution: Execution) -> Verdict:
        image = execution.active.results[self.wanted.built.root.name].image
        assert image
        name = name_in_registry(image.tag, self.wanted.registry)
        ImageBuilder(execution.paths.plan.facts, execution, execution.cancel).push(image.id, name)
        return Verdict(True, name)
