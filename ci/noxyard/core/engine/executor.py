"""Takes a plan's steps in order, each from its decision to its record."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import graphlib
import heapq
import os
import queue
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import (
    ActiveRun,
    Execution,
    StepLog,
    as_verdict,
    cause_of_failure,
    diagnose_log,
    error_text,
    prepare,
)
from noxyard.core.actions.paths import Decision, Result
from noxyard.core.cancel import CancelToken
from noxyard.core.engine.decision import SHARED, Decider, Outputs, open_shared_cache
from noxyard.core.engine.keys import key_of
from noxyard.core.files import Lock, machine_wide_lock, remove_tree
from noxyard.core.records import StepRecord
from noxyard.core.steps import Step
from noxyard.core.store import code, ownership
from noxyard.core.store.hashing import MISSING, digest_of
from noxyard.core.store.local import CacheEntry, Key, LastOutputs, StateLog, pictures_of
from noxyard.core.store.ownership import measure
from noxyard.core.verdict import Picture, Verdict
from noxyard.errors import Cancelled, NoxyardError, ProgramFailed

# Runs a plan's steps in order: one at a time, with downloads and installs beside it.

BACKGROUND_STEPS = 4


class Scheduler:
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
        """For each step that gave nothing, the step that failed."""
        self._ended: queue.SimpleQueue[StepRecord] = queue.SimpleQueue()

    def run(self) -> None:
        self._graph.prepare()
        while self._graph.is_active():
            for name in self._graph.get_ready():
                place = self._places[name]
                heapq.heappush(self._ready[self._steps[place].background], place)
            if not self._take_next():
                try:  # Windows delivers Ctrl-C only between waits.
                    self._finish(self._ended.get(timeout=0.2))
                except queue.Empty:
                    continue

    def _take_next(self) -> bool:
        """Start the first ready step that has room, or finish one that is not to start."""
        for heap in sorted(filter(None, self._ready.values()), key=lambda each: each[0]):
            step = self._steps[heap[0]]
            if record := self._without_running(step):
                self._finish(record)
            elif self._has_room(step):
                self._running[step.name] = step
                threading.Thread(target=self._work, args=(step,), daemon=True).start()
            elif step.exclusive:
                break  # Nothing overtakes a measurement that waits for quiet.
            else:
                continue
            heapq.heappop(heap)
            return True
        return False

    def _without_running(self, step: Step) -> StepRecord | None:
        for name in step.follows:  # A skipped step may since have run, and failed.
            if (record := self._executor.records.get(name)) and record.status == "failed":
                self._to_blame[name] = name
        failed = [name for name in step.follows if name in self._to_blame]
        if self._active.options.cancelled.is_set():
            return StepRecord(step.name, "cancelled", "the run was cancelled", kind=step.kind)
        if step.name not in self._active.selection.needed:
            return StepRecord(step.name, "skipped", "left out by --only", kind=step.kind)
        if failed and not (step.always and {step.image, *step.python}.isdisjoint(failed)):
            cause = self._to_blame[step.name] = self._to_blame[failed[0]]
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
            record = self._executor.settle(step)
        except BaseException:  # The other steps must still be waited for, and the record written.
            teams = f"{step.declared}: step {step.name} could not run"
            cause = teams if step.declared else "noxyard itself failed"
            record.error = self._executor.secrets.mask(f"{cause}:\n{traceback.format_exc()}")
        self._ended.put(record)

    def _finish(self, record: StepRecord) -> None:
        self._running.pop(record.name, None)
        if record.status == "failed":
            self._to_blame[record.name] = record.name
        self._graph.done(record.name)
        self._active.record.steps.append(record)
        self._active.options.listener.step_finished(record)


# Takes one step from its decision to its record, and gets it what it needs in order to run.


class Executor:
    def __init__(self, active: ActiveRun, history: LastOutputs, began: float) -> None:
        self.active, self.history, self._began = active, history, began
        self.options, self.results, self.inputs = active.options, active.results, active.inputs
        self.secrets = active.options.call.secrets
        self.shared = open_shared_cache(self.results.plan, self.options, active.warn)
        self.outputs = Outputs(self.results, self.inputs, self.shared, active.lease)
        self.decider = Decider(self.options, active.selection, self.outputs, history)
        self.attempts = Attempts(active, self.outputs, history)
        self.records: dict[str, StepRecord] = {}
        """The record of each step that has been settled."""
        self._providing = threading.RLock()

    def settle(self, step: Step) -> StepRecord:
        """Skip the step or run it. Whatever happens is in the record."""
        record = StepRecord(step.name, "failed", "it could not start", kind=step.kind)
        self._recorded(step, record, lambda: self._skip_or_run(step, record))
        self.records[step.name] = record
        return record

    def finish(self) -> None:
        self.history.save()
        record, shared = self.active.record, self.shared
        if shared is None:
            return
        sharing = [
            self.records[n] for n in self.records if self.outputs.may_share(self.results.plan[n])
        ]
        shared.counts["hits"] = sum(each.reason == SHARED for each in sharing)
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
                ownership.reap(lease.store, self.results.plan.facts, lease.run_id)
            self.inputs.forget()
            yield

    def _recorded(self, step: Step, record: StepRecord, work: Callable[[], None]) -> None:
        started = time.monotonic()
        record.start_s = round(started - self._began, 3)
        by_its_status = False
        try:
            work()
            if record.status != "failed":
                record.verdict = action_of(step).deliver(self.active) or record.verdict
        except Cancelled:
            if self.options.cancelled.is_set():
                record.status, record.error = "cancelled", "The run was cancelled."
            else:
                record.status, record.error = "failed", f"It timed out after {step.timeout_s:g} s."
        except (NoxyardError, OSError) as error:
            record.status, record.error = "failed", error_text(error)
            by_its_status = isinstance(error, ProgramFailed)
        if record.status == "failed" and record.log:
            record.hints, record.first_error = diagnose_log(step, Path(record.log))
            if by_its_status:
                record.cause = cause_of_failure(Path(record.log), record.first_error)
        record.error, record.reason = self.secrets.mask([record.error, record.reason])
        record.hints, record.verdict = self.secrets.mask([record.hints, record.verdict])
        record.seconds = round(time.monotonic() - started, 3)

    def _skip_or_run(self, step: Step, record: StepRecord) -> None:
        self._provide(step, step.inspects)
        decision = self.decider.decide(step)
        with contextlib.ExitStack() as held:
            if decision.run:
                record.reason = decision.reason
                self._provide(step, step.uses, running=True)
                self._lock(step, decision.key, held)
                decision = self.decider.decide(step)  # Another run may have done it meanwhile.
            if decision.run:
                self.attempts.run(step, dataclasses.replace(decision, result=None), record)
            else:
                assert decision.result
                record.reason = decision.reason
                self._skip(step, decision.result, record)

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
                self._fetch(step)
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

    def _provide(self, step: Step, used: tuple[str, ...], *, running: bool = False) -> None:
        """Bring here the outputs that the step reads, and its kept folders up to date."""
        plan = self.results.plan
        if all(self.results[name].is_here for name in used) and not (running and step.states):
            return
        with self._providing:
            # Making one of them again may settle another anew, which is then not here either.
            while away := [name for name in used if not self.results[name].is_here]:
                if not self._fetch(plan[away[0]]):
                    self._make_again(plan[away[0]], step)
            for earlier in self.results.before_in_state(step) if running else ():
                if earlier in self.decider.behind_in_state(step):
                    self._replay(earlier, step)

    def _fetch(self, step: Step) -> bool:
        result = self.results[step.name]
        assert result.entry
        if entry := self.outputs.fetch(step, result.entry):
            self.results[step.name] = self.results.of_entry(step, entry, current=result.current)
            if result.current:
                self.history.add_pass(step.name, entry)
        return entry is not None

    def _make_again(self, step: Step, reader: Step) -> None:
        """Run a skipped step after all. What was skipped on its old output is then settled anew."""
        if self.active.selection.leaves_out(step):
            raise NoxyardError(
                f"The output of {step.name} cannot be fetched.", "Run without --only."
            )
        before = {name: each.identity for name, each in list(self.results.items())}
        self._again(
            step, reader, lambda record: self._run(step, record, "its output could not be fetched")
        )
        for later in self.active.selection.steps:
            changed = any(self.results[n].identity != before[n] for n in later.uses if n in before)
            record = self.records.get(later.name)
            if changed and record and record.status == "skipped":
                self._again(later, reader, functools.partial(self._skip_or_run, later))

    def _replay(self, step: Step, reader: Step) -> None:
        """Run a skipped step for what it does in a kept folder. Its result stays as it is."""
        reason, kept = f"{reader.name} needs its work in the kept folder", self.results[step.name]
        self._again(step, reader, lambda record: self._run(step, record, reason, kept))

    def _run(self, step: Step, record: StepRecord, reason: str, kept: Result | None = None) -> None:
        self._provide(step, step.uses, running=True)
        with contextlib.ExitStack() as held:
            self._lock(step, key_of(step, self.results, self.inputs), held)
            key = key_of(step, self.results, self.inputs)
            same = kept and kept.entry and kept.entry.key == key.digest
            self.attempts.run(step, Decision(True, reason, key, kept if same else None), record)

    def _again(self, step: Step, reader: Step, work: Callable[[StepRecord], None]) -> None:
        record = self.records[step.name]
        self._recorded(step, record, lambda: work(record))
        self.options.listener.step_finished(record)
        CancelToken(self.options.cancelled).check()
        if record.status == "failed":
            raise NoxyardError(f"{step.name} had to run for {reader.name} after all, and failed.")


# Runs one step once, in a new folder, and keeps what comes of it.


class Attempts:
    def __init__(self, active: ActiveRun, outputs: Outputs, history: LastOutputs) -> None:
        self.active, self.outputs, self.history = active, outputs, history
        self.options, self.results, self.inputs = active.options, active.results, active.inputs
        self.secrets = active.options.call.secrets

    def run(self, step: Step, decision: Decision, record: StepRecord) -> None:
        """Run the step. If `decision` has a result, that stays: only a kept folder is redone."""
        key, began = decision.key, time.monotonic()
        assert key
        record.status, record.reason, record.made_by = "failed", decision.reason, {}
        if earlier := self.options.call.failed.get((step.name, key.digest)):
            raise NoxyardError(f"It has just failed in {earlier}, and was not tried again.")
        if key.modules:
            code.watch()
        with self._execution(step, record) as execution:
            try:
                before = [each.name for each in self.results.before_in_state(step)]
                for state in step.states:
                    StateLog(state).keep_only(before)
                verdict = self._verdict(step, execution)
                record.verdict = self.shown(verdict, execution.out, step)
                if verdict and not verdict.passed:
                    record.error = verdict.summary
                    return
                self.inputs.forget()
                if action_of(step).cached:
                    entry = self._entry(
                        step, decision, execution, verdict, time.monotonic() - began
                    )
                    self._commit(step, decision, execution, entry)
                else:
                    self._find_again(step, key, execution)
                record.status = "ran"
            finally:
                if record.status != "ran" and not self.options.cancelled.is_set():
                    self._keep_failure(step, key, execution.out)

    def shown(self, verdict: Verdict | None, out: Path, step: Step) -> Verdict | None:
        """The verdict as this run's record has it, with the pictures in the run's folder."""
        prefix = f"pictures/{step.slot}-"
        return verdict and with_copied_pictures(
            verdict, pictures_of(out), self.active.folder, prefix
        )

    @contextlib.contextmanager
    def _execution(self, step: Step, record: StepRecord) -> Iterator[Execution]:
        from noxyard.core.runners.protocol import pasteable_command

        out, listener = self.results.store(step).new_attempt(step.slot), self.options.listener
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
                ownership.mark_as_ours(folder)

    def _verdict(self, step: Step, execution: Execution) -> Verdict | None:
        """Do the work. The verdict is as it is remembered: masked, with its own pictures."""
        verdict = action_of(step).execute(execution)
        if step.check and (verdict is None or verdict.passed):
            execution.output.flush()
            verdict = as_verdict(execution.call(step.check))
        if verdict is None:
            return None
        kept = with_copied_pictures(verdict, Path(), pictures_of(execution.out))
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
            action_of(step).identity(key, out, digest),
            verdict,
            execution.warnings,
            made_by={
                "run": self.active.record.id,
                "commit": self.active.commit(),
                "seconds": round(seconds, 3),
            },
            size=measure(out)[0],
            private=execution.private,
        )

    def _commit(
        self, step: Step, decision: Decision, execution: Execution, entry: CacheEntry
    ) -> None:
        loaded = self._loaded_code(decision.key)
        unchanged = loaded is not None and key_of(step, self.results, self.inputs) == decision.key
        self._refuse_writes(step)
        if not unchanged:
            execution.warn(f"The inputs of {step.name} changed while it ran, so it will run again.")
        elif (kept := decision.result) and kept.entry:
            for state in step.states:
                StateLog(state).add(step.name, kept.entry.lineage)
            return
        novelty = entry.attempt if decision.despite_key else ""
        lineage = digest_of([entry.key, sorted((loaded or {}).items()), novelty])
        entry = dataclasses.replace(entry, code=loaded or {}, lineage=lineage)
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

    def _loaded_code(self, key: Key | None) -> code.Loaded | None:
        if not (key and key.modules):
            return {}
        plan = self.results.plan
        own = tuple(f"{each}{os.sep}" for each in self.inputs.own_folders)
        return code.loaded(
            plan.inputs.root, key.modules, own, int(plan.facts.now.timestamp() * 1e9)
        )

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
        """A failed step's output stays for a look, for `--shell`, and for steps that always run."""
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


# The pictures of a verdict: kept beside the step's output, and copied into each run.


def with_copied_pictures(verdict: Verdict, source: Path, target: Path, prefix: str = "") -> Verdict:
    """The verdict, with those of its pictures that exist copied from one folder to another."""
    found = [each for each in verdict.pictures if (source / each.path).is_file()]
    pictures = []
    for number, picture in enumerate(found):
        name = f"{prefix}{number}{Path(picture.path).suffix}"
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / picture.path, target / name)
        pictures.append(Picture(picture.label, name))
    return dataclasses.replace(verdict, pictures=tuple(pictures))
