"""Decides whether a step has to run, and says why."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import RunOptions
from noxyard.core.actions.found import FoundInputs, is_shareable
from noxyard.core.actions.paths import Decision, InputFiles, Result, Results
from noxyard.core.cancel import CancelToken
from noxyard.core.engine.keys import key_of
from noxyard.core.files import MIB, size_text, write_atomically
from noxyard.core.network.access import file_url_path
from noxyard.core.plan import Inputs, Plan
from noxyard.core.records import RESULTS_FOLDER, RESULTS_MIB, SkipReason
from noxyard.core.references import OUT, input_paths, refs_in
from noxyard.core.settings import CacheSettings, Location, absolute
from noxyard.core.steps import Step
from noxyard.core.store.hashing import MISSING
from noxyard.core.store.local import (
    CacheEntry,
    Key,
    LastOutputs,
    Lease,
    StateLog,
    Store,
    pictures_of,
)
from noxyard.errors import NoxyardError, did_you_mean

if TYPE_CHECKING:
    from noxyard.core.store.shared import SharedCache


_FIRST_TIME = "it has not run before"
_FOUND: dict[SkipReason, str] = {
    "unchanged": "nothing changed",
    "shared": "it is in the shared cache",
}


def open_shared_cache(
    plan: Plan, options: RunOptions, warn: Callable[[str], None]
) -> SharedCache | None:
    return configured_cache(plan.inputs, options, warn) if plan.use_shared_cache else None


def configured_cache(
    inputs: Inputs, options: RunOptions, warn: Callable[[str], None]
) -> SharedCache | None:
    """Return the shared cache that the settings or the CI job name, if there is one."""
    cfg = inputs.config.apply(CacheSettings())
    if not (cfg.remote or inputs.replay) and (folder := os.environ.get(RESULTS_FOLDER)):
        remote = Location(absolute(folder, inputs.invoked_from))
        mib = os.environ.get(RESULTS_MIB, "")
        gib = cfg.remote_max_gib or (int(mib) / 1024 if mib.isdecimal() else 2)
        cfg = CacheSettings(remote=remote, push=True, remote_max_gib=gib)
    if inputs.replay:
        cfg = dataclasses.replace(cfg, push=False)
    if not cfg.remote:
        if cfg.push:
            warn("cache.push is on, but cache.remote is not set, so nothing is shared.")
        return None
    if inputs.offline and not (cfg.remote.path or file_url_path(cfg.remote)):
        warn("--offline leaves cache.remote unused.")
        return None
    from noxyard.core.network.download import Downloads
    from noxyard.core.store.shared import SharedCache

    network = inputs.config.apply(Downloads()).network()
    return SharedCache(cfg, network, options.call.secrets, CancelToken(options.cancelled), warn)


def matching(plan: Plan, pattern: str) -> list[str]:
    """Return the steps that match by name, or else within a group: `build` finds `cpu:build`."""
    for patterns in ([pattern], [f"*:{pattern}", f"{pattern}:*"]):
        if found := [name for name in plan.steps if any(fnmatchcase(name, p) for p in patterns)]:
            return found
    remedy = did_you_mean(pattern, plan.steps) or f"Its steps: {', '.join(plan.steps)}."
    raise NoxyardError(f"No step of {plan.session} matches {pattern!r}.", remedy)


class Selection:
    """The steps of a plan that `--only` lets run."""

    def __init__(self, plan: Plan, only: Sequence[str]) -> None:
        self.steps = plan.ordered()
        self.named = {name for each in only if each[:1] != "!" for name in matching(plan, each)}
        self.held = {name for each in only if each[:1] == "!" for name in matching(plan, each[1:])}
        self.needed = set(self.named or plan.steps) - self.held
        """The chosen steps, and all whose outputs lead to them."""
        for step in reversed(self.steps):
            if step.name in self.needed:
                self.needed.update(step.uses)

    def leaves_out(self, step: Step) -> bool:
        return step.name in self.held or (bool(self.named) and step.name not in self.named)

    def ancestors(self, steps: Sequence[Step]) -> list[Step]:
        """Return the steps that these follow, directly or not."""
        found = {name for step in steps for name in step.follows}
        for step in reversed(self.steps):
            if step.name in found:
                found.update(step.follows)
        return [step for step in self.steps if step.name in found]

    def hidden_failures(self, history: LastOutputs) -> list[NoxyardError]:
        """Return an error for each failed step that `--only` would get round.

        Leaving a step out by name is allowed if it has an older output that can be reused.
        """
        going = [step for step in self.steps if not self.leaves_out(step) and not step.always]
        return [
            NoxyardError(
                f"--only leaves out {step.name}, which failed last time.",
                "Name that step too, or run without --only.",
            )
            for step in self.ancestors(going)
            if self.leaves_out(step)
            and history.failed(step.name)
            and not (step.name in self.held and step.reusable and history.last(step.name))
        ]


class Outputs(msgspec.Struct):
    """Finds a step's earlier result: in the local store, or else in the shared cache."""

    results: Results
    inputs: InputFiles
    shared: SharedCache | None
    lease: Callable[[Step], Lease] | None = None
    """None in a preview, which writes nothing."""

    def may_share(self, step: Step) -> bool:
        """Whether the step's key covers enough for its result to serve on another machine."""
        if not (self.shared and step.remember and action_of(step).shareable):
            return False
        unhashed = any(ref.root.escapes_the_key for ref in step.refs)
        return not (unhashed or step.exports) if step.share is None else step.share

    def local(self, step: Step, key: str) -> CacheEntry | None:
        entry = self.results.store(step).look_up(step.slot, key)
        if entry and entry.archive:  # It came from the shared cache, and must still be trusted.
            public_key = self.results.plan.settings(CacheSettings).public_key
            allowed = self.results.plan.use_shared_cache and step.share is not False
            if not (allowed and public_key in ("", entry.signer)):
                return None
        if entry and self.shared and (entry.archive or self._may_push(step, entry)):
            return None if self.shared.is_withdrawn(entry, step.name) else entry
        return entry

    def found_inputs(self, step: Step) -> FoundInputs:
        return FoundInputs(self.results.paths(step), self.inputs)

    def remote(self, step: Step, key: str) -> CacheEntry | None:
        entry = (
            self.shared.look_up(key, step.name) if self.shared and self.may_share(step) else None
        )
        # A write-once server keeps a withdrawn pass, so only its notice tells.
        if entry and self.shared and self.shared.is_withdrawn(entry, step.name):
            return None
        return entry and dataclasses.replace(entry, attempt=os.urandom(6).hex())

    def damage(self, step: Step, entry: CacheEntry) -> str:
        """Say what is wrong with an entry's output, or return ""."""
        if not entry.fetched:
            return ""
        folder = self.results.folder(step, entry.attempt)
        if self.lease:
            self.lease(step).use(folder)
        digest = self.inputs.output(step, folder)
        if digest == MISSING:
            return "its output is gone"
        return "" if digest == entry.digest else "its output was changed"

    def fetch(self, step: Step, entry: CacheEntry) -> CacheEntry | None:
        """Fetch an entry's output, and return the local entry. On failure, warn and return None."""
        assert self.lease
        store, lease = self.results.store(step), self.lease(step)
        folder = store.new_attempt(step.slot)
        lease.make(folder, pictures_of(folder))
        folder.parent.mkdir(parents=True, exist_ok=True)
        fetched = dataclasses.replace(entry, attempt=folder.name, fetched=True)
        if self.shared and self.shared.fetch(entry, folder, step.name, self._places(step)):
            self.inputs.hasher.assume_digest(folder, entry.digest, follow=step.image is None)
            lease.keep(folder)
            store.put(step.slot, fetched)
            return fetched
        store.forget(step.slot, entry.key)
        return None

    def push(self, step: Step, entry: CacheEntry, *, if_missing: bool = False) -> None:
        """Share a result that was made here, or put back an archive that has expired."""
        if not (self.shared and self._may_push(step, entry) and entry.fetched):
            return
        if entry.archive:  # One that was fetched is not ours to sign, so its entry must be there.
            there = self.remote(step, entry.key)
            if (
                there
                and there.archive == entry.archive
                and self.shared.has_expired(there, step.name)
            ):
                folder = self.results.folder(step, entry.attempt)
                self.shared.push(entry, folder, step.name, lambda: self.damage(step, entry), {})
            return
        # The plan is asked each time, so an entry is held back whichever run or release made it.
        sources = self.results.made_from(step)
        results = {each.name: self.results.get(each.name) for each in sources}
        results[step.name] = self.results.of_entry(step, entry)
        if reasons := [why for each in sources for why in self._private(each, results[each.name])]:
            for reason in reasons:
                self.shared.hold_back(reason)
            return
        # The inputs of a stale output, or of a failed step's, are unknown.
        if not all(result and result.current for result in results.values()):
            return
        there = self._shared_pass(step, entry.key) if if_missing else None
        if not there or self.shared.has_expired(there, step.name):
            folder, places = self.results.folder(step, entry.attempt), self._places(step)
            small = dataclasses.replace(entry, found=entry.found | _rechecked(step, folder))
            places = {} if step.share else places | {"place <its own output>": str(folder)}
            self.shared.push(small, folder, step.name, lambda: self.damage(step, entry), places)

    def withdraw(self, step: Step, key: Key) -> None:
        """Take back the shared pass of a step that has just failed with the same inputs."""
        if not (self.shared and self.shared.pushing and self.may_share(step)):
            return
        self.shared.forget(key.digest)  # Somebody may have pushed while the step ran.
        with contextlib.suppress(NoxyardError):  # An input that is gone now is another input.
            entry = self._shared_pass(step, key.digest)
            if entry and key_of(step, self.results, self.inputs) == key:
                self.shared.withdraw(entry, step.name)

    def _may_push(self, step: Step, entry: CacheEntry) -> bool:
        pushing = self.shared and self.shared.pushing
        return bool(pushing and self.may_share(step) and is_shareable(entry.found))

    def _shared_pass(self, step: Step, key: str) -> CacheEntry | None:
        """Return the shared cache's entry, if its found inputs are the same here."""
        entry = self.remote(step, key)
        return entry if entry and not self.found_inputs(step).first_change(entry.found) else None

    def _places(self, step: Step) -> dict[str, str]:
        """Return the folders whose paths a step's output may contain, other than its own."""
        places = self.found_inputs(step).places
        for each in self.results.made_from(step):
            if result := self.results.get(each.name):
                places[f"place <output of {each.name}>"] = str(result.folder)
        places.pop(f"place <output of {step.name}>", None)
        return places

    def _private(self, step: Step, result: Result | None) -> Iterator[str]:
        """Yield the reasons why the step's output or inputs must stay out of the shared cache."""
        if result and result.entry and result.entry.private:
            yield result.entry.private
        inputs = input_paths(step.refs)
        for private, reason in self.results.plan.private_inputs.items():
            path = private.absolute()
            if any(each.is_relative_to(path) or path.is_relative_to(each) for each in inputs):
                yield reason


def _rechecked_names(step: Step) -> list[str]:
    """Return the paths in its own output that a step's `recheck` takes. "" means all of it."""
    return ["/".join(map(str, ref.parts)) for ref in refs_in(step.recheck) if ref.root == OUT.root]


def _rechecked(step: Step, output: Path) -> dict[str, str]:
    files = {name: output / name for name in _rechecked_names(step)}
    return {
        f"recheck {name}": base64.b64encode(file.read_bytes()).decode()
        for name, file in files.items()
        if file.is_file() and file.stat().st_size <= 4 * MIB
    }


def refill_reason(step: Step) -> str:
    """Say why an unchanged step runs again before `step`, which shares its kept folder."""
    return f"it must update the build tree for {step.name}"


def last_outputs(plan: Plan) -> LastOutputs:
    name = "-".join(filter(None, (plan.session, plan.variant, plan.profile)))
    return LastOutputs(Store(plan.inputs.workdir), name)


class Decider:
    """Decides for runs and for dry runs alike. It goes through the plan in passes.

    A pass may find that a step which was to be skipped has to run after all: its shared output is
    lost, or a build tree lacks its work. That goes into `must_run`, and another pass follows.
    """

    def __init__(
        self, options: RunOptions, selection: Selection, outputs: Outputs, history: LastOutputs
    ) -> None:
        self.options, self.selection, self.outputs, self.history = (
            options,
            selection,
            outputs,
            history,
        )
        self.results, self.inputs = outputs.results, outputs.inputs
        self.must_run: dict[str, str] = {}
        """Why each of these steps runs, whatever the cache holds."""

    @classmethod
    def for_preview(cls, plan: Plan, options: RunOptions) -> Decider:
        """Return a decider that writes nothing. Its warnings become notes of the plan."""
        inputs = InputFiles(plan, CancelToken(), read_only=True)
        outputs = Outputs(Results(plan), inputs, open_shared_cache(plan, options, plan.note))
        return cls(options, Selection(plan, options.only), outputs, last_outputs(plan))

    def for_prediction(self) -> Decider:
        """Return a copy to call `predict` on, so that this decider's results are left alone."""
        outputs = Outputs(Results(self.results.plan), self.inputs, self.outputs.shared)
        return Decider(self.options, self.selection, outputs, self.history)

    def decide(self, step: Step) -> Decision:
        """Decide whether the step runs.

        The steps that it uses must have results, and the outputs that it inspects must be local.
        """
        action, left_out = action_of(step), self.selection.leaves_out(step)
        if action.cached:
            key = key_of(step, self.results, self.inputs)
        else:
            found = action.look_up(self.results.paths(step), self.inputs)
            assert found.key
            key = found.key
        if not left_out and (step.name, key.digest) not in self.options.call.passed:
            if self.selection.named and action.cached:
                return Decision(True, "--only names it", key, despite_key=True)
            if self.options.force:
                return Decision(True, "--force", key, despite_key=True)
            if step.name in self.options.again:
                return Decision(
                    True, "the failure in question may lie in it", key, despite_key=True
                )
        if not action.cached:
            return found
        decision = self._look_up(step, key)
        if left_out:
            return self._as_left_out(step, decision)
        if reason := self.must_run.get(step.name):
            return Decision(True, reason, key, decision.result, despite_key=decision.despite_key)
        return decision

    def is_behind(self, step: Step) -> bool:
        """Whether the step has a result, but its kept folders lack the work that made it."""
        result = self.results.get(step.name)
        if not (result and result.current and result.entry) or self.selection.leaves_out(step):
            return False
        return not self._is_in_state(step, result.entry.lineage)

    def demand_work_before(self, step: Step) -> bool:
        """Make the steps run whose work this one's kept folders lack. Return whether any is new."""
        behind = filter(self.is_behind, self.results.before_in_state(step))
        new = [each.name for each in behind if each.name not in self.must_run]
        self.must_run |= dict.fromkeys(new, refill_reason(step))
        return bool(new)

    def predict(self) -> dict[str, Decision]:
        """Return what a run would do, without doing it. `results` is then good for a preview."""
        self.results.clear()
        decisions: dict[str, Decision] = {}
        unknown: set[str] = set()
        for step in self.selection.steps:
            earlier = (*step.uses, *(each.name for each in self.results.before_in_state(step)))
            decision = self._predict(step, [name for name in earlier if name in unknown])
            decisions[step.name], paths = decision, self.results.paths(step)
            self.results[step.name] = decision.result or action_of(step).expect(paths, self.inputs)
            if not decision.run:
                continue
            if self.demand_work_before(step):
                return self.predict()
            if self.results[step.name].entry is None:
                unknown.add(step.name)
            for name in (*step.uses, step.name):
                entry, before = self.results[name].entry, decisions[name]
                if entry and not entry.fetched and not before.fetch:
                    reason = f"{before.reason}, and {size_text(entry.size)} would be fetched"
                    decisions[name] = msgspec.structs.replace(before, reason=reason, fetch=True)
        return decisions

    def _predict(self, step: Step, first: list[str]) -> Decision:
        left_out = self.selection.leaves_out(step)
        if step.name not in self.selection.needed:
            return Decision(False, "left out by --only")
        if first and not left_out:
            ran_before = self.history.last(step.name)
            return Decision(True, f"{first[0]} runs first" if ran_before else _FIRST_TIME)
        if away := [name for name in step.inspects if not self.results[name].is_here]:
            return Decision(True, f"that depends on the output of {away[0]}, once it is fetched")
        try:
            return self.decide(step)
        except NoxyardError as error:
            if left_out:
                return Decision(False, f"a run would stop here. {error}".rstrip("."))
            return Decision(True, error.message.rstrip("."))

    def _look_up(self, step: Step, key: Key) -> Decision:
        if not step.remember:
            return Decision(True, "it is never skipped", key, despite_key=True)
        refused: Decision | None = None
        for skip, find in zip(_FOUND, (self.outputs.local, self.outputs.remote), strict=True):
            # A pass from elsewhere must not hide that it has just failed here.
            failed_here = skip == "shared" and self.history.failed_key(step.name) == key.digest
            if failed_here or not (entry := find(step, key.digest)):
                continue
            decision = self._with_entry(step, key, entry, skip)
            if not decision.run:
                return decision
            refused = refused or decision
        return refused or Decision(True, self._why_unknown(step, key), key)

    def _with_entry(self, step: Step, key: Key, entry: CacheEntry, skip: SkipReason) -> Decision:
        if change := entry.found and self.outputs.found_inputs(step).first_change(entry.found):
            return Decision(True, change, key)
        if damage := self.outputs.damage(step, entry):
            return Decision(True, damage, key)
        at_hand = entry.fetched or set(_rechecked_names(step)) <= entry.recheck_files.keys()
        if not at_hand and self.outputs.lease:
            if not (fetched := self.outputs.fetch(step, entry)):
                return Decision(True, "its output could not be fetched", key)
            entry, at_hand = fetched, True
        if at_hand and (why := self._recheck(step, entry)):
            return Decision(True, why, key, despite_key=True)
        return Decision(False, _FOUND[skip], key, self.results.of_entry(step, entry), skip)

    def _recheck(self, step: Step, entry: CacheEntry) -> str:
        if step.recheck is None:
            return ""
        with contextlib.ExitStack() as held:
            out = self.results.folder(step, entry.attempt)
            if not entry.fetched:
                out = Path(held.enter_context(tempfile.TemporaryDirectory()))
                for name, content in entry.recheck_files.items():
                    write_atomically(out / name, base64.b64decode(content))
            arguments = self.results.paths(step, out).values(step.recheck.args)
            return str(step.recheck.ask(*arguments) or "")

    def _as_left_out(self, step: Step, decision: Decision) -> Decision:
        """Use the last output of a step that `--only` leaves out, even if it ought to run."""
        entry, reason = decision.result and decision.result.entry, decision.reason
        if entry and self._is_in_state(step, entry.lineage):
            return decision
        last = entry or self.history.last(step.name)
        reason = "its kept folder has changed since" if entry else reason
        # An earlier signature or upload says nothing of what is there now.
        if last is None or step.effect == "publishes" or self.outputs.damage(step, last):
            raise NoxyardError(
                f"The step {step.name} has no last output to use: {reason}.",
                "Run the session without --only first, or name that step too.",
            )
        result = self.results.of_entry(step, last, current=False)
        return Decision(False, f"stale, left out by --only: {reason}", None, result, "stale")

    def _is_in_state(self, step: Step, lineage: str) -> bool:
        return all(StateLog(state).lineage(step.name) == lineage for state in step.states)

    def _why_unknown(self, step: Step, key: Key) -> str:
        last = self.history.last(step.name)
        if last and last.key != key.digest:
            return key.changes(last.parts)
        if self.history.failed(step.name):
            return "it did not pass last time"
        if self.outputs.shared and key.digest in self.outputs.shared.withdrawn:
            return "its pass was withdrawn, since it failed elsewhere"
        return "its last result was not kept" if last else _FIRST_TIME
