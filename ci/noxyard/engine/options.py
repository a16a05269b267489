"""What a run is given besides its plan."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noxyard.config.sources import add_secrets
from noxyard.model.events import Listener
from noxyard.model.record import RunRecord
from noxyard.plan import Plan
from noxyard.plan.refs import Ref
from noxyard.plan.values import members
from noxyard.util.masking import Secrets
from noxyard.util.variables import asked_variable

if TYPE_CHECKING:
    from noxyard.runners.protocol import ProcessSpec


@dataclass
class CallState:
    """What the runs of one nox call share."""

    secrets: Secrets = field(default_factory=lambda: Secrets(os.environ))
    records: list[RunRecord] = field(default_factory=list)
    passed: set[tuple[str, str]] = field(default_factory=set)
    """The steps that have passed, with their keys: `--force` does not run them twice."""
    failed: dict[tuple[str, str], str] = field(default_factory=dict)
    """The session in which a step failed with a key: no other session tries it again."""

    def add_secrets_of(self, plan: Plan) -> None:
        """From now on, mask the secrets that the plan's settings, notes and steps hold."""
        secrets, steps = self.secrets, plan.steps.values()
        for name in {secret.variable for step in steps for secret in step.secrets}:
            secrets.add(asked_variable(name) or "")
        for name, defaults in plan.tables.items():
            add_secrets(secrets, name, plan.inputs.config.apply(defaults))
        for step in steps:
            secrets.add_named("", step.env)
        written = [(step.arguments, step.fetches, step.announce) for step in steps]
        for text in _texts([written, plan.notes, list(map(str, plan.problems))], set()):
            secrets.add_from_urls(text)

    def add_secrets_of_process(self, spec: ProcessSpec) -> None:
        """A URL may be whole only once its parts have been joined."""
        self.secrets.add_named("", [spec.argv, spec.env, spec.hidden_env])


@dataclass(frozen=True)
class RunOptions:
    force: bool = False
    only: tuple[str, ...] = ()
    listener: Listener = field(default_factory=Listener)
    """By default, nothing is shown."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Setting it stops the run, as Ctrl-C does."""
    call: CallState = field(default_factory=CallState)
    record: RunRecord | None = None
    """The record to fill in, when the caller began one before it made the plan."""


def _texts(value: Any, above: set[int]) -> Iterator[str]:
    """Every text inside a step's arguments. `above` holds the values that contain this one."""
    if isinstance(value, str):
        yield value
    elif id(value) not in above and not isinstance(value, Ref | Path):
        with contextlib.suppress(Exception):  # The key refuses such a value, and says why.
            for each in members(value):
                yield from _texts(each, above | {id(value)})
