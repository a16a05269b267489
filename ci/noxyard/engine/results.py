"""What each step gives the later ones, and where that is kept."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from noxyard.cache.history import StateLog
from noxyard.cache.keys import Key
from noxyard.cache.store import CacheEntry, Store
from noxyard.engine.paths import StepPaths
from noxyard.plan import Plan, Step

if TYPE_CHECKING:
    from noxyard.runners.images import LocalImage

BY_HAND = "by-hand"
"""The output folder in a dry run's commands."""


@dataclass(frozen=True)
class Result:
    folder: Path
    identity: str
    entry: CacheEntry | None = None
    image: LocalImage | None = None
    current: bool = True
    """False for what a failed step left, and for a stale output that `--only` took."""

    @property
    def is_here(self) -> bool:
        """False while its output is only in the shared cache."""
        return self.entry is None or self.entry.fetched


@dataclass(frozen=True)
class Decision:
    run: bool
    reason: str
    key: Key | None = None
    result: Result | None = None
    """The earlier result that stands in for running the step."""
    fetch: bool = False
    """Whether a preview expects its output to be fetched from the shared cache."""
    despite_key: bool = False
    """Whether it runs for a reason that its key does not show, and so may do something new."""


class Results(dict[str, Result]):
    """The results of a plan's steps so far, by name."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._users: dict[Path, list[Step]] = {}
        self._writers: dict[Path, list[Step]] = {}
        for step in plan.ordered():
            for root in {ref.root for ref in step.refs}:
                if root.kind in ("folder", "checkout") and root.writable and root.path:
                    self._writers.setdefault(root.path, []).append(step)
            for state in step.states:
                self._users.setdefault(state, []).append(step)

    def before_in_state(self, step: Step) -> list[Step]:
        """The steps that work in this one's kept folders before it."""
        earlier = (takewhile(lambda e: e.name != step.name, self._users[s]) for s in step.states)
        return list({each.name: each for steps in earlier for each in steps}.values())

    def made_from(self, step: Step) -> list[Step]:
        """The step, and every step whose work may have reached it, however indirectly."""
        found, waiting = {step.name: step}, [step]
        while waiting:
            each = waiting.pop()
            paths = [ref.root.path for ref in each.refs if ref.root.path]
            folders = [at for at in self._writers if any(it.is_relative_to(at) for it in paths)]
            beside = [other for folder in folders for other in self._writers[folder]]
            for source in (
                *(self.plan[name] for name in each.uses),
                *self.before_in_state(each),
                *(other for other in beside if other.name in self),
            ):
                if source.name not in found:
                    found[source.name] = source
                    waiting.append(source)
        return list(found.values())

    def lineage(self, step: Step) -> str:
        """What stands for a step's work in its kept folders, in later steps' keys."""
        result = self.get(step.name)
        if result and result.current and result.entry:
            return result.entry.lineage
        # It failed or was left out, so only the folders can say what they hold.
        logged = [StateLog(state).lineage(step.name) for state in step.states]
        return (all(logged) and logged[0]) or f"unknown at {self.plan.facts.now}"

    def store(self, step: Step) -> Store:
        inputs = self.plan.inputs
        return Store(inputs.cache_dir if step.shared else inputs.workdir)

    def folder(self, step: Step, attempt: str = BY_HAND) -> Path:
        return self.store(step).slot(step.slot) / attempt

    def of_entry(self, step: Step, entry: CacheEntry, *, current: bool = True) -> Result:
        return Result(self.folder(step, entry.attempt), entry.identity, entry, current=current)

    def paths(self, step: Step, out: Path | None = None) -> StepPaths:
        """Every step that it uses must have its result."""
        outputs = {name: self[name].folder for name in step.uses}
        image = self[step.image].image if step.image else None
        return StepPaths(self.plan, step, out or self.folder(step), outputs, image)
