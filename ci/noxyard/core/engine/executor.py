"""Schedules a plan's steps, skips or runs each one, and records its outcome."""

from __future__ import annotations

import contextlib
import dataclasses
import graphlib
import heapq
import os
import queue
import shutil
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import (
    ActiveRun,
    Execution,
    StepLog,
    as_verdict,
    cause_of_failure,
    diagnose_log,
    error_text,
    held_back_hints,
    prepare,
)
from noxyard.core.actions.found import Found
from noxyard.core.actions.paths import Decision, Result
from noxyard.core.cancel import CancelToken
from noxyard.core.engine.decision import Decider, Outputs, open_shared_cache, refill_reason
from noxyard.core.engine.keys import key_of
from noxyard.core.engine.watch import Watch, unseen_by
from noxyard.core.files import Lock, machine_wide_lock, remove_tree
from noxyard.core.records import Failure, Listener, StepRecord
from noxyard.core.steps import Step
from noxyard.core.store import local
from noxyard.core.store.hashing import MISSING, digest_of
from noxyard.core.store.local import CacheEntry, Key, LastOutputs, StateLog, measure, pictures_of
from noxyard.core.verdict import Picture, Verdict
from noxyard.errors import Cancelled, NoxyardError, OutOfMemory, ProgramFailed, ProgramKilled

if TYPE_CHECKING:
    from noxyard.core.engine.kept import Guard
    from noxyard.core.store.shared import SharedCache

BACKGROUND_STEPS = 4
_RECORDING_S = 10
"""How long a stopped run may take to record a build's inputs, so that its tree can be kept."""

_FAILURES: dict[type[Exception], Failure] = {
    ProgramFailed: "exit status",
    ProgramKilled: "signal",
    OutOfMemory: "memory",
}


class _AnotherPass(Exception):
    """A step cannot start, because one that was to be skipped has to run first."""


class _Pass:
    """One pass over the plan. Steps run one at a time, but downloads and installs in parallel."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._active = executor, executor.active
        self._steps = self._active.selection.steps
        self._places = {step.name: place for place, step in enumerate(self._steps)}
        self._graph: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        last_in: dict[Path, str] = {}
        for step in self._steps:  # Steps that write to one kept folder take turns.
            before = [last_in[folder] for folder in step.locked if folder in last_in]
            self._graph.add(step.name, *step.follows, *before)
            last_in |= dict.fromkeys(step.locked, step.name)
        self._ready: dict[bool, list[int]] = {False: [], True: []}
        """Heaps of the places of the steps that may start, by whether they are background steps."""
        self._running: dict[str, Step] = {}
        self._to_blame: dict[str, str] = {}
        """For each failed or blocked step, the name of the failed step that is the cause."""
        self._outcomes: queue.SimpleQueue[tuple[Step, StepRecord | None]] = queue.SimpleQueue()
        self._abandoned = False

    def run(self) -> bool:
        """Return False if another pass is needed. No step is running by then."""
        self._graph.prepare()
        while self._running if self._abandoned else self._graph.is_active():
            for name in self._graph.get_ready():
                place = self._places[name]
                heapq.heappush(self._ready[self._steps[place].background], place)
            if self._abandoned or not self._take_next():
                with contextlib.suppress(queue.Empty):  # Windows delivers Ctrl-C between waits.
                    self._finish(*self._outcomes.get(timeout=0.2))
        return not self._abandoned

    def _take_next(self) -> bool:
        """Start the first ready step that has room, or finish one that is not to start."""
        for heap in sorted(filter(None, self._ready.values()), key=lambda each: each[0]):
            step = self._steps[heap[0]]
            if record := self._without_running(step):
                self._finish(step, record)
            elif self._has_room(step):
                self._running[step.name] = step
                threading.Thread(target=self._work, args=(step,), daemon=True).start()
            elif step.exclusive:
                break  # No other step starts while a measurement waits for an idle machine.
            else:
                continue
            heapq.heappop(heap)
            return True
        return False

    def _without_running(self, step: Step) -> StepRecord | None:
        """Return the step's record if it has ended, or is cancelled, left out or blocked."""
        failed = [name for name in step.follows if name in self._to_blame]
        needed = step.name in self._active.selection.needed
        goes_on = step.always and {step.image, *step.python}.isdisjoint(failed)
        if failed and needed and not goes_on:
            self._to_blame[step.name] = self._to_blame[failed[0]]
        if ended := self._executor.ended.get(step.name):
            return ended
        if self._active.options.cancelled.is_set():
            return StepRecord(step.name, "cancelled", "the run was cancelled", kind=step.kind)
        if not needed:
            reason = "left out by --only"
            return StepRecord(step.name, "skipped", reason, kind=step.kind, skip="left out")
        if cause := self._to_blame.get(step.name):
            return StepRecord(step.name, "blocked", f"{cause} failed", kind=step.kind)
        results, lease = self._active.results, self._active.work_lease
        for name in (each for each in failed if each not in results):
            lease.make(empty := lease.store.new_attempt(results.plan[name].slot))
            empty.mkdir(parents=True)
            results[name] = Result(empty, MISSING, current=False)
        return None

    def _has_room(self, step: Step) -> bool:
        beside = self._running.values()
        alike = sum(each.background == step.background for each in beside)
        alone = beside and any(each.exclusive for each in (step, *beside))
        return not alone and alike < (BACKGROUND_STEPS if step.background else 1)

    def _work(self, step: Step) -> None:
        record = StepRecord(step.name, "failed", "it could not start", kind=step.kind)
        try:
            self._executor.skip_or_run(step, record)
        except _AnotherPass:
            self._outcomes.put((step, None))
            return
        except BaseException:  # The other steps must still be waited for, and the record written.
            teams = f"{step.declared}: step {step.name} could not run"
            cause = teams if step.declared else "noxyard itself failed"
            record.status, record.failure = "failed", "exception"
            record.error = self._executor.secrets.mask(f"{cause}:\n{traceback.format_exc()}")
        self._outcomes.put((step, record))

    def _finish(self, step: Step, record: StepRecord | None) -> None:
        self._running.pop(step.name, None)
        if record is None:
            self._abandoned = True
            return
        if record.status == "failed":
            self._to_blame[step.name] = step.name
        self._graph.done(step.name)
        self._executor.end(step, record)


class Executor:
    """Runs a plan's steps. Each ends once, and only then is it recorded and shown."""

    def __init__(self, active: ActiveRun, history: LastOutputs, began: float) -> None:
        self.active, self.history, self._began = active, history, began
        self.options, self.results, self.inputs = active.options, active.results, active.inputs
        self.secrets = active.options.call.secrets
        self.shared = open_shared_cache(self.results.plan, self.options, active.warn)
        self.outputs = Outputs(self.results, self.inputs, self.shared, active.lease)
        self.decider = Decider(self.options, active.selection, self.outputs, history)
        self.attempts = Attempts(active, self.outputs, history)
        self.ended: dict[str, StepRecord] = {}
        self._in_doubt: dict[str, StepRecord] = {}
        """The skipped steps that a later pass may yet have to run, in the order of their skips."""
        self._fetching = threading.Lock()

    def run(self) -> None:
        while not _Pass(self).run():
            for name in self._in_doubt:
                del self.results[name]
            self._in_doubt.clear()
        for record in self._in_doubt.values():
            self._record(record)
        self.history.save()
        self._note_old_artifacts()
        if self.shared:
            self._close_shared_cache(self.shared)

    def end(self, step: Step, record: StepRecord) -> None:
        """End the step, unless it was skipped and a later step may yet need it to run."""
        if step.name in self.ended:
            return
        if record.status == "skipped" and self._may_yet_run(step):
            self._in_doubt[step.name] = record
            return
        # What this step needed is here now, so the steps that it follows can end before it.
        for name in list(self._in_doubt) if record.status != "skipped" else ():
            if not self._may_yet_run(self.results.plan[name]):
                self._record(self._in_doubt.pop(name))
        self._record(record)

    def _may_yet_run(self, step: Step) -> bool:
        if (result := self.results.get(step.name)) is None:
            return False
        earlier = (*step.follows, *(each.name for each in self.results.before_in_state(step)))
        after_doubt = any(name in self._in_doubt for name in earlier)
        return after_doubt or not result.is_here or self.decider.is_behind(step)

    def _record(self, record: StepRecord) -> None:
        self.ended[record.name] = record
        self.active.record.steps.append(record)
        self.options.listener.step_finished(record)

    def _note_old_artifacts(self) -> None:
        for record in (each for each in self.ended.values() if each.status == "blocked"):
            for name in action_of(self.results.plan[record.name]).artifacts():
                if (self.active.work_lease.store.base / "artifacts" / name).exists():
                    self.active.record.notes.append(f"artifacts/{name} is from an earlier run.")

    def _close_shared_cache(self, shared: SharedCache) -> None:
        record, plan = self.active.record, self.results.plan
        tried = (
            each for each in self.ended.values() if each.status not in ("blocked", "cancelled")
        )
        sharing = [each for each in tried if self.outputs.may_share(plan[each.name])]
        shared.counts["hits"] = sum(each.skip == "shared" for each in sharing)
        shared.counts["misses"] = sum(each.status != "skipped" for each in sharing)
        record.cache, record.error = shared.close(), record.error or shared.refusal
        if shared.from_fork:
            record.notes.append("Nothing was pushed: this is a pull request from a fork.")

    @contextlib.contextmanager
    def holding(self, lock: Lock, step: str, what: str) -> Iterator[None]:
        cancel, listener = CancelToken(self.options.cancelled), self.options.listener
        with lock.held(cancel, lambda: listener.step_waiting(step, what)):
            # The last holder may have been killed, with its compiler still writing.
            for lease in (self.active.work_lease, self.active.cache_lease):
                local.reap(lease.store, self.results.plan.facts, lease.run_id)
            self.inputs.forget()
            yield

    def skip_or_run(self, step: Step, record: StepRecord) -> None:
        """Skip or run the step, and put the outcome in `record`, even if it is an error."""
        started = time.monotonic()
        record.start_s = round(started - self._began, 3)
        try:
            self._decide_and_act(step, record)
            if record.status != "failed":
                record.verdict = action_of(step).deliver(self.active) or record.verdict
        except Cancelled:
            if self.options.cancelled.is_set():
                record.status, record.error = "cancelled", "The run was cancelled."
            else:
                record.status, record.error = "failed", f"It timed out after {step.timeout_s:g} s."
                record.failure = "timeout"
        except (NoxyardError, OSError) as error:
            record.status, record.error = "failed", error_text(error)
            record.failure = _FAILURES.get(type(error), "exception")
        if record.status == "failed" and record.log:
            record.hints, record.first_error = diagnose_log(step, Path(record.log))
            plan, error_said = self.results.plan, record.error or ""
            record.hints += held_back_hints(plan, step, Path(record.log), error_said)
            if record.failure == "exit status":
                record.cause = cause_of_failure(Path(record.log), record.first_error)
        record.skip = record.skip if record.status == "skipped" else None
        record.error, record.reason = self.secrets.mask([record.error, record.reason])
        record.hints, record.verdict = self.secrets.mask([record.hints, record.verdict])
        record.seconds = round(time.monotonic() - started, 3)

    def _decide_and_act(self, step: Step, record: StepRecord) -> None:
        self._fetch_outputs(step.inspects)
        decision = self.decider.decide(step)
        with contextlib.ExitStack() as held:
            if decision.run:
                record.reason = decision.reason
                self._fetch_outputs(step.uses)
                self._check_kept_folders(step)
                if decision.result and not decision.result.is_here:
                    self._fetch(step, decision.result)  # It could not run again if that were lost.
                self._lock(step, decision.key, held)
                decision = self.decider.decide(step)  # Another run may have done it meanwhile.
            if decision.run:
                self._run(step, decision, record)
            else:
                assert decision.result
                record.reason, record.skip = decision.reason, decision.skip
                self._skip(step, decision.result, record)

    def _run(self, step: Step, decision: Decision, record: StepRecord) -> None:
        """Run the step. First empty any kept folder that its tool could not update correctly."""
        guards, said = self.attempts.guards(step, decision), []
        for guard in guards:
            if change := guard.missed_change():
                guard.empty()
                said.append(f"The folder {guard.folder.name} starts again, because {change}.")
        for text in said:
            self.active.note(text)
        if said:
            self._redo_work_before(step)
            guards = self.attempts.guards(step, decision)
        self.attempts.run(step, decision, record, guards, self.options.listener)

    def _redo_work_before(self, step: Step) -> None:
        """Run the earlier steps again to refill an emptied folder. They keep their results."""
        for earlier in self.results.before_in_state(step):
            result = self.results.get(earlier.name)
            if not (result and result.entry) or earlier.effect == "publishes":
                continue
            self._fetch_outputs(earlier.uses)
            key = key_of(earlier, self.results, self.inputs)
            again = Decision(True, refill_reason(step), key, result)
            record = StepRecord(earlier.name, "failed", again.reason, kind=earlier.kind)
            guards = self.attempts.guards(earlier, again)
            try:
                self.attempts.run(earlier, again, record, guards, Listener())
            except NoxyardError as error:
                record.error = error.message
            if record.status != "ran":
                raise NoxyardError(
                    f"{earlier.name} failed in the emptied folder: {record.error}",
                    f"Its log is {record.log}.",
                )

    def _lock(self, step: Step, key: Key | None, held: contextlib.ExitStack) -> None:
        assert key
        if step.exclusive:
            lock = machine_wide_lock(step.exclusive)
            held.enter_context(self.holding(lock, step.name, f"the {step.exclusive} lock"))
        file = self.results.store(step).slot(step.slot) / "lock"
        if step.shared or not action_of(step).cached:
            # Other projects share these results, and their unrelated steps have the same names.
            file = self.active.cache_lease.store.slot(step.slot) / f"{key.digest[:8]}.lock"
        held.enter_context(self.holding(Lock(file), step.name, "this step"))

    def _skip(self, step: Step, result: Result, record: StepRecord) -> None:
        record.status, self.results[step.name] = "skipped", result
        if (entry := result.entry) is None:
            self.active.work_lease.keep(result.folder)
            return
        if not entry.fetched:  # The next run then need not ask the shared cache.
            self.results.store(step).put(step.slot, entry)
            if entry.verdict and entry.verdict.pictures:
                self._fetch(step, result)
        with contextlib.suppress(OSError):  # Pruning goes by when an output was last used.
            os.utime(result.folder)
        if result.current:
            self.history.add_pass(step.name, self.results[step.name].entry or entry)
            self.outputs.push(step, entry, if_missing=True)
        stale = [] if result.current else [f"The output of {step.name} is {record.reason}."]
        for text in (*stale, *entry.warnings):
            self.active.warn(text)
        record.made_by = {**entry.made_by, "shared": bool(entry.archive)}
        record.verdict = self.attempts.shown(entry.verdict, self.results[step.name].folder, step)

    def _fetch_outputs(self, names: tuple[str, ...]) -> None:
        """Fetch those of the named steps' outputs that are only in the shared cache."""
        for name in (each for each in names if not self.results[each].is_here):
            step = self.results.plan[name]
            with self._fetching:
                if self.results[name].is_here or self._fetch(step, self.results[name]):
                    continue
            if self.active.selection.leaves_out(step) or name in self.ended:
                raise NoxyardError(
                    f"The output of {name} cannot be fetched.", "Run again, without --only."
                )
            self.decider.must_run[name] = "its output could not be fetched"
            raise _AnotherPass

    def _fetch(self, step: Step, result: Result) -> bool:
        assert result.entry
        if entry := self.outputs.fetch(step, result.entry):
            self.results[step.name] = self.results.of_entry(step, entry, current=result.current)
            if result.current:
                self.history.add_pass(step.name, entry)
        return entry is not None

    def _check_kept_folders(self, step: Step) -> None:
        """Check that the step's kept folders hold the work of all the steps before it there."""
        if self.decider.demand_work_before(step):
            raise _AnotherPass
        for earlier in filter(self.decider.is_behind, self.results.before_in_state(step)):
            if earlier.name in self._in_doubt:  # A parallel step has already asked for it to run.
                raise _AnotherPass
            raise NoxyardError(
                f"The work of {earlier.name} in the kept folder was undone during this run.",
                "Run the session again.",
            )


class Attempts:
    """Runs a step once, in a new folder, and stores its output or its failure."""

    def __init__(self, active: ActiveRun, outputs: Outputs, history: LastOutputs) -> None:
        self.active, self.outputs, self.history = active, outputs, history
        self.options, self.results, self.inputs = active.options, active.results, active.inputs
        self.secrets = active.options.call.secrets

    def guards(self, step: Step, decision: Decision) -> list[Guard]:
        if not step.states:
            return []
        from noxyard.core.engine.kept import Guard

        assert decision.key
        unseen = unseen_by(step, decision.key, self.history.last(step.name))
        given = (step, decision.key, self.results, self.inputs, unseen)
        return [Guard(folder, *given) for folder in step.states]

    def run(
        self,
        step: Step,
        decision: Decision,
        record: StepRecord,
        guards: list[Guard],
        listener: Listener,
    ) -> None:
        """Run the step. If `decision` has a result, that stays: only a kept folder is redone."""
        key, began = decision.key, time.monotonic()
        assert key
        record.status, record.reason, record.made_by = "failed", decision.reason, {}
        if earlier := self.options.call.failed.get((step.name, key.digest)):
            raise NoxyardError(f"It has just failed in {earlier}, and was not tried again.")
        with self._execution(step, record, listener) as execution:
            try:
                before = [each.name for each in self.results.before_in_state(step)]
                for state in step.states:
                    StateLog(state).keep_only(before)
                watch = Watch(execution, key, self.history.last(step.name), decision.despite_key)
                with _guarded(guards, watch, execution) as inherited:
                    verdict = watch.during(lambda: self._verdict(step, execution))
                record.verdict = self.shown(verdict, execution.out, step)
                if verdict and not verdict.passed:
                    record.error, record.failure = verdict.summary, "verdict"
                    return
                self.inputs.forget()
                self._accept_installed(step, watch.software_before)
                if action_of(step).cached:
                    entry = self._entry(
                        step, decision, execution, verdict, time.monotonic() - began
                    )
                    entry = dataclasses.replace(entry, obstacle=watch.obstacle)
                    found = watch.found_inputs()
                    found = None if found is None else inherited | found
                    self._commit(step, decision, execution, entry, found)
                else:
                    self._find_again(step, key, execution)
                record.status = "ran"
            finally:
                if record.status != "ran" and not self.options.cancelled.is_set():
                    self._keep_failure(step, key, execution.out)
                    if not execution.cancel.due:
                        self.outputs.withdraw(step, key)

    def _accept_installed(self, step: Step, before: str) -> None:
        if before and (now := self.inputs.of_installed_software()) != before:
            from noxyard.core.engine.kept import accept_installed

            accept_installed(self.results.made_from(step), before, now)

    def shown(self, verdict: Verdict | None, out: Path, step: Step) -> Verdict | None:
        """Return the verdict for this run's record, and copy its pictures to the run's folder."""
        prefix = f"pictures/{step.slot}-"
        return verdict and _with_copied_pictures(
            verdict, pictures_of(out), self.active.folder, prefix
        )

    @contextlib.contextmanager
    def _execution(self, step: Step, record: StepRecord, listener: Listener) -> Iterator[Execution]:
        from noxyard.core.runners.protocol import pasteable_command

        out = self.results.store(step).new_attempt(step.slot)
        log = self.active.folder / "logs" / f"{step.slot}.log"
        paths = dataclasses.replace(self.results.paths(step, out), log=log)
        self.active.lease(step).make(out, paths.tmp, pictures_of(out))
        self._mark_cache_folders()
        prepare(paths, self.inputs)
        processes = action_of(step).processes(paths)
        self._mark_cache_folders()  # uv's are named only now.
        for spec in processes:
            self.options.call.add_secrets_of_process(spec)
        record.command = self.secrets.mask(" && ".join(map(pasteable_command, processes)))
        with contextlib.closing(StepLog(step, log, self.secrets, listener)) as output:
            record.log = str(log)
            listener.step_started(step.name, self.secrets.mask(record.reason), record.command)
            cancel = CancelToken(self.options.cancelled, step.timeout_s)
            execution = Execution(self.active, paths, cancel, output)
            try:
                yield execution
            finally:
                self.active.record.warnings += execution.warnings
                with contextlib.suppress(OSError):
                    remove_tree(paths.tmp)

    def _mark_cache_folders(self) -> None:
        """Mark the tools' folders that are yet to be made. An unmarked one is the user's."""
        for folder in list(self.results.plan.cache_folders):
            if not os.path.lexists(folder):
                local.mark_as_ours(folder)

    def _verdict(self, step: Step, execution: Execution) -> Verdict | None:
        """Do the work, and return the verdict to store: masked, with copies of its pictures."""
        verdict = action_of(step).execute(execution)
        if step.check and (verdict is None or verdict.passed):
            execution.output.flush()
            verdict = as_verdict(execution.call(step.check))
        if verdict is None:
            return None
        kept = _with_copied_pictures(verdict, Path(), pictures_of(execution.out))
        masked: Verdict = self.secrets.mask(Verdict.from_json(kept.to_json()))
        return masked

    def _entry(
        self,
        step: Step,
        decision: Decision,
        execution: Execution,
        verdict: Verdict | None,
        seconds: float,
    ) -> CacheEntry:
        key, out = decision.key, execution.out
        assert key
        digest = self.inputs.output(step, out)
        return CacheEntry(
            key.digest,
            key.parts,
            out.name,
            digest,
            action_of(step).identity(key, out, digest, self.inputs),
            verdict,
            execution.warnings,
            made_by={
                "run": self.active.record.id,
                "commit": self.active.origin.first().get("commit"),
                "seconds": round(seconds, 3),
            },
            size=measure(out)[0],
            private=execution.private,
        )

    def _commit(
        self,
        step: Step,
        decision: Decision,
        execution: Execution,
        entry: CacheEntry,
        found: Found | None,
    ) -> None:
        key = decision.key
        unchanged = found is not None and key_of(step, self.results, self.inputs, key) == key
        self._refuse_writes(step)
        if not unchanged:
            execution.warn(f"The inputs of {step.name} changed while it ran, so it will run again.")
        elif (kept := decision.result) and kept.entry:
            self.results[step.name] = kept
            for state in step.states:
                StateLog(state).add(step.name, kept.entry.lineage)
            return
        novelty = entry.attempt if decision.despite_key else ""
        lineage = digest_of([entry.key, sorted((found or {}).items()), novelty])
        entry = dataclasses.replace(entry, found=found or {}, lineage=lineage)
        self.active.lease(step).keep(execution.out)
        os.utime(execution.out)  # Pruning goes by when an output was last used.
        for state in step.states if unchanged else ():
            StateLog(state).add(step.name, lineage)
        if unchanged and step.remember:
            self.results.store(step).put(step.slot, entry)
            self.options.call.passed.add((step.name, entry.key))
            self.outputs.push(step, entry)
        self.history.add_pass(step.name, entry)
        self.results[step.name] = self.results.of_entry(step, entry, current=unchanged)

    def _find_again(self, step: Step, key: Key, execution: Execution) -> None:
        found = action_of(step).look_up(execution.paths, self.inputs)
        if found.result is None:
            raise NoxyardError(f"Its result is gone: {found.reason}.", "Run this again.")
        self.options.call.passed.add((step.name, key.digest))
        self.results[step.name] = found.result
        self.active.work_lease.keep(found.result.folder)

    def _refuse_writes(self, step: Step) -> None:
        for name in step.uses:
            used, result = self.results.plan[name], self.results[name]
            if result.entry and self.inputs.output(used, result.folder) != result.entry.digest:
                raise NoxyardError(
                    f"The output of {name} changed while this step read it.",
                    "A step may write only to its own folders. Run the session again.",
                )

    def _keep_failure(self, step: Step, key: Key, out: Path) -> None:
        """Keep a failed step's output for the user, for `--shell` and for steps that always run."""
        self.inputs.forget()
        self.results[step.name] = Result(out, out.name, current=False)
        if step.remember:
            self.options.call.failed[step.name, key.digest] = self.active.record.title
        if not action_of(step).cached:
            return
        with contextlib.suppress(OSError):
            # Under --force, a pass from before must not hide this from the next run.
            self.results.store(step).forget(step.slot, key.digest)
            if not step.shared:
                self.active.lease(step).keep(out)
            self.history.add_failure(step.name, out.name, key.digest)


@contextlib.contextmanager
def _guarded(guards: list[Guard], watch: Watch, execution: Execution) -> Iterator[Found]:
    """Record the work in its kept folders.

    The yielded mapping is filled on leaving, with the inputs that earlier runs there had read.
    """
    inherited: Found = {}
    for guard in guards:
        guard.begin(finds=watch.finds)
    try:
        yield inherited
    finally:
        # If what it read is unknown, the attempt stays open, like one that was killed.
        with execution.active.inputs.despite_cancellation(_RECORDING_S):
            if guards and (read := watch.read_so_far()) is not None:
                written = execution.accesses.written if execution.accesses else ()
                for guard in guards:
                    inherited |= guard.end(read, written)


def _with_copied_pictures(
    verdict: Verdict, source: Path, target: Path, prefix: str = ""
) -> Verdict:
    """Copy the verdict's pictures that exist to `target`, and return it with their new paths."""
    found = [each for each in verdict.pictures if (source / each.path).is_file()]
    pictures = []
    for number, picture in enumerate(found):
        name = f"{prefix}{number}{Path(picture.path).suffix}"
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / picture.path, target / name)
        pictures.append(Picture(picture.label, name))
    return dataclasses.replace(verdict, pictures=tuple(pictures))
