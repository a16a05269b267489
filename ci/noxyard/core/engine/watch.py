"""Finds one attempt's inputs: by watching it, or else by counting all that it could see."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import (
    Execution,
    prepare,
)
from noxyard.core.actions.found import (
    INSTALLED,
    ChangedMeanwhile,
    Found,
    FoundInputs,
    spoke_to_a_server,
)
from noxyard.core.files import remove_tree
from noxyard.core.secrets import MASK
from noxyard.core.steps import Step
from noxyard.core.store import code
from noxyard.core.store.hashing import MISSING
from noxyard.core.store.local import CacheEntry, Key
from noxyard.errors import NoxyardError

T = TypeVar("T")

_UNWATCHED = (
    "noxyard cannot see what a step reads when {}. Such a step runs again after any change to the "
    "project's files or to the installed software, and is not shared."
)


def _wants_inputs_found(step: Step, key: Key) -> bool:
    wanted = bool(step.declared or key.modules) if step.watch is None else step.watch
    return wanted and step.remember and action_of(step).finds_inputs


def unseen_by(step: Step, key: Key, last: CacheEntry | None) -> str:
    """Return the kind of found input that stands for what the step may read unwatched, or ""."""
    from noxyard.core.runners.watching import unsupported

    if not _wants_inputs_found(step, key):
        return ""
    if step.image:
        return "ignored"
    blind = last and any(name.startswith("all ") for name in last.found)
    return "all" if blind or unsupported() else ""


class Watch:
    def __init__(
        self, execution: Execution, key: Key, last: CacheEntry | None, afresh: bool
    ) -> None:
        self._execution, self._key, self._step = execution, key, execution.paths.step
        self._found = FoundInputs(execution.paths, execution.active.inputs)
        self._began_ns = time.time_ns()
        self._wanted = _wants_inputs_found(self._step, key)
        # A step that could not be watched last time runs unwatched at once, and not twice.
        self._known_obstacle = last.obstacle if last and not afresh else ""
        self._before: Found = {}
        self.software_before = ""
        """The digest of the installed software as the step began, or "" if it is watched."""

    def during(self, work: Callable[[], T]) -> T:
        """Do the step's work. If watching it got in its way, do it again unwatched."""
        execution = self._execution
        if self._key.modules:
            code.watch()
        if not self._wanted:
            return work()
        from noxyard.core.runners.watching import Accesses, unsupported

        accesses = execution.accesses = Accesses()
        accesses.unwatched = self._known_obstacle or unsupported()
        self._note_what_it_can_see()
        try:
            result = work()
            if not accesses.obstacle:
                return result
        except (NoxyardError, OSError):
            if not accesses.obstacle:
                raise
        execution.log(f"noxyard runs this step again, unwatched, because {accesses.obstacle}.")
        accesses.unwatched = accesses.obstacle
        remove_tree(execution.out)
        remove_tree(execution.tmp)
        prepare(execution.paths, execution.active.inputs)
        self._note_what_it_can_see()
        return work()

    @property
    def obstacle(self) -> str:
        """What the step does that does not work while it is watched."""
        accesses = self._execution.accesses
        return self._known_obstacle or (accesses.obstacle if accesses else "")

    @property
    def _unwatched(self) -> str:
        return self._execution.accesses.unwatched if self._execution.accesses else ""

    def found_inputs(self) -> Found | None:
        """Return what the step turned out to depend on. None means that it changed meanwhile."""
        found, accesses = self._loaded_code(), self._execution.accesses
        if found is None:
            return None
        try:
            watched = self._read(self._began_ns)
        except ChangedMeanwhile as changed:
            self._execution.log(f"{changed} changed while this step ran.")
            return None
        if accesses is None:
            return found | watched
        after = dict(self._found.states(self._before))
        if after != self._before and not self._writes_to_its_sources:
            return None
        if why := self._unwatched if self._counts_all_files else spoke_to_a_server(accesses):
            self._execution.active.note(_UNWATCHED.format(why))
            after |= self._found.states(self._found.unseen("all"))
            inputs = self._execution.active.inputs
            after[INSTALLED] = self.software_before or inputs.of_installed_software()
        return found | watched | after

    @property
    def finds(self) -> bool:
        """Whether some of the step's inputs are known only once it has ended."""
        return (self._wanted and not self._step.image) or bool(self._step.finds)

    def read_so_far(self) -> Found | None:
        """Return what the step has read, even if it failed. None means that nobody can say."""
        accesses = self._execution.accesses
        # An abandoned function, or a watcher that was killed, has reported nothing.
        if self._execution.is_watching or (accesses and accesses.obstacle and not self._unwatched):
            return None
        with contextlib.suppress(ChangedMeanwhile, NoxyardError, OSError):
            return self._read(2**63)
        return None

    def _read(self, since_ns: int) -> Found:
        accesses, step = self._execution.accesses, self._step
        found = self._found.from_accesses(accesses, since_ns) if accesses else {}
        if step.finds and (accesses is None or self._unwatched or step.image):
            listed = step.finds.ask(*self._execution.paths.values(step.finds.args))
            found |= self._found.from_list(map(str, cast("Iterable[object]", listed)), since_ns)
        return self._without_secrets(found)

    def _without_secrets(self, found: Found) -> Found:
        """Keep secrets in paths out of the found inputs.

        A missing path is replaced by its folder's listing. An existing one gets a masked name,
        which never matches, so the step is not skipped.
        """
        secrets = self._execution.active.options.call.secrets
        for name in [each for each in found if secrets.mask(each) != each]:
            masked, state = secrets.mask(name), found.pop(name)
            if masked.startswith("file ") and state == MISSING:
                folder = masked.removeprefix("file ").partition(MASK)[0].rpartition("/")[0] or "/"
                found |= self._found.states([f"list {folder}"])
            else:
                found[masked] = state
        return found

    @property
    def _writes_to_its_sources(self) -> bool:
        return any(ref.root.escapes_the_key and ref.root.writable for ref in self._step.refs)

    def _note_what_it_can_see(self) -> None:
        names = self._found.unseen("ignored") if self._step.image else []
        if self._counts_all_files:
            names += self._found.unseen("all")
            self.software_before = self._execution.active.inputs.of_installed_software()
        self._before = dict(self._found.states(names))

    @property
    def _counts_all_files(self) -> bool:
        """Whether all files count. A container sees only its mounts, but its check may see more."""
        return bool(self._unwatched and (not self._step.image or self._key.modules))

    def _loaded_code(self) -> Found | None:
        if not self._key.modules:
            return {}
        plan, inputs = self._execution.paths.plan, self._execution.active.inputs
        own = tuple(f"{each}{os.sep}" for each in inputs.own_folders)
        since_ns = int(plan.facts.now.timestamp() * 1e9)
        return code.loaded(plan.inputs.root, self._key.modules, own, since_ns)
