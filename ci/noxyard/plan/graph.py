"""How a plan's steps are named, added and put in order."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from noxyard.errors import NoxyardError, did_you_mean
from noxyard.plan import checking, places
from noxyard.plan.refs import (
    EXIT_CODE,
    OUT,
    Ref,
)
from noxyard.plan.steps import (
    Action,
    Effect,
    Step,
    StepOptions,
    call,
)
from noxyard.util.files import file_name


class StepGraph:
    """The part of a `Plan` that holds its steps and their order."""

    def __init__(self, session: str) -> None:
        self.session = session
        self.steps: dict[str, Step] = {}
        self.notes: list[str] = []
        self.unpublished: list[str] = []
        """The steps that a replay has left out."""
        self._guards: list[str] = []
        self._prefix = ""
        self._slots: dict[str, str] = {}

    def note(self, text: str) -> None:
        """Tell the reader of the summary what was tested, or what was not."""
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def group(self, name: str) -> Iterator[None]:
        """Inside, steps are named `NAME:STEP`."""
        outer = self._prefix
        self._prefix = f"{outer}{name}:"
        try:
            yield
        finally:
            self._prefix = outer

    def guard(self, step: Step) -> None:
        """Make the steps added from here on wait for this one. Background steps do not."""
        self._guards.append(step.name)

    def __getitem__(self, name: str) -> Step:
        if name not in self.steps:
            remedy = did_you_mean(name, self.steps) or f"Its steps: {', '.join(self.steps)}."
            raise NoxyardError(f"The plan of {self.session} has no step {name}.", remedy)
        return self.steps[name]

    def drop(self, name: str) -> None:
        """Remove a step whose output no other step reads."""
        dropped = self[name]
        if readers := [step.name for step in self.steps.values() if name in step.uses]:
            raise NoxyardError(
                f"Step {name} cannot be dropped: {', '.join(readers)} read its output.",
                "Drop or replace those first.",
            )
        del self.steps[name]
        self.note(f"The step {name} was dropped from this plan.")
        for step in list(self.steps.values()):
            if name in step.after:
                after = (*(each for each in step.after if each != name), *dropped.follows)
                self.steps[step.name] = dataclasses.replace(step, after=after)

    def leave_out_publishing(self, tool: str) -> None:
        """Remove the steps that publish and those that follow them, for a replay by `tool`."""
        for step in self.ordered():
            if step.effect == "publishes" or any(name in self.unpublished for name in step.follows):
                self.unpublished.append(step.name)
                del self.steps[step.name]
        if self.unpublished:
            self.note(f"{tool} never publishes, so it left out {', '.join(self.unpublished)}.")

    def add(
        self,
        name: str,
        action: Action,
        options: StepOptions,
        image: Step | None = None,
        python: Sequence[Step] = (),
    ) -> Step:
        """What the other methods call. Adding an equal step again gives the one that is there."""
        name = checked_name(self._prefix + name)
        if unknown := sorted(options.keys() - StepOptions.__optional_keys__):
            nearest = did_you_mean(unknown[0], StepOptions.__optional_keys__)
            raise NoxyardError(f"Step {name} has an unknown option, {unknown[0]}.", nearest)
        fields = cast("dict[str, Any]", dict(options))
        fields |= {
            each: checking.as_tuple(fields[each]) for each in checking.LISTS if each in fields
        }
        for each in ("after", "exports", "before"):
            fields[each] = checking.steps_in(name, each, fields.get(each, ()))
        before, replace = fields.pop("before"), fields.pop("replace", False)
        if junit := fields.pop("junit", None):
            fields["check"] = _junit_check(name, junit, fields.get("check"))
        if not fields.get("background"):
            # A step that is added again, or replaced, keeps its place before or after a guard.
            ahead = self.steps[name].after if name in self.steps else self.steps
            fields["after"] += tuple(each for each in self._guards if each in ahead)
        layers = tuple(step.name for step in python)
        slot = file_name(name)
        if self._slots.setdefault(slot.lower(), name) != name:  # As `a:b` and `A_b` would share.
            slot += f"-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        in_image = next(iter(checking.steps_in(name, "image", [image])), None)
        declared = places.declaring_line()
        publishes = fields.pop("publishes", None)
        step = Step(
            name, action, image=in_image, python=layers, **fields, declared=declared, slot=slot
        )
        if declared:
            checking.check(step)
        if (effect := _effect(step, publishes)) != step.effect:
            remember = step.remember and effect != "publishes"
            step = dataclasses.replace(step, effect=effect, remember=remember)
        if replace:
            self.note(f"The step {self[name].name} was replaced in this plan.")
        elif self.steps.get(name, step) != step:
            raise NoxyardError(f"Two steps are named {name}.", "Rename one, or pass replace=True.")
        self.steps[name] = step
        for later in (self[each] for each in before):
            self.steps[later.name] = dataclasses.replace(later, after=(*later.after, name))
        return step

    def ordered(self) -> list[Step]:
        """The steps as they were added, except that each comes after those that it follows."""
        done: dict[str, Step] = {}

        def visit(step: Step, waiting: tuple[str, ...]) -> None:
            if step.name in waiting:
                circle = " -> ".join((*waiting, step.name))
                lines = [self[name].declared for name in waiting[waiting.index(step.name) :]]
                where = next((f"{line}: " for line in reversed(lines) if line), "")
                raise NoxyardError(
                    f"{where}Steps wait for each other: {circle}.", "Remove one link."
                )
            if step.name not in done:
                for name in step.follows:
                    visit(self[name], (*waiting, step.name))
                done[step.name] = step

        for step in self.steps.values():
            visit(step, ())
        return list(done.values())


def _effect(step: Step, publishes: bool | None) -> Effect:
    """Return the one effect that a step's options give it."""
    if publishes and step.fetches:
        raise NoxyardError(f"Step {step.name} both fetches and publishes.", "Make it two steps.")
    if publishes:
        return "publishes"
    if step.fetches:
        return "fetches"
    if step.remember:
        return "computes"
    # With a secret, it is most likely an upload, and to miss one cannot be undone.
    return "publishes" if publishes is None and step.secrets else "measures"


def _junit_check(name: str, file: str | Ref, other: object) -> Any:
    from noxyard.plan import junit

    if other:
        raise NoxyardError(f"Step {name} has both junit and check.", "Make the check a gate.")
    place, pattern = (file, "") if isinstance(file, Ref) else (OUT, str(file))
    return call(junit.judge, place, pattern, EXIT_CODE)


def checked_name(name: str) -> str:
    """`name`, if a folder can be named after it."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:+ -]{0,99}", name, re.ASCII):
        raise NoxyardError(
            f"{name!r} cannot name a step, an artifact or a folder.",
            "Use up to 100 letters, digits, spaces and . : + _ -, starting with a letter or digit.",
        )
    return name
