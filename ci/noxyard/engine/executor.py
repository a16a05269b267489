"""Takes one step from its decision to its record, and gets it what it needs in order to run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from noxyard.cache import leases
from noxyard.cache.history import LastOutputs
from noxyard.cache.keys import Key
from noxyard.engine import logs
from noxyard.engine.actions import action_of
from noxyard.engine.attempts import Attempts
from noxyard.engine.decision import SHARED, Decider
from noxyard.engine.execution import ActiveRun
from noxyard.engine.keys import key_of
from noxyard.engine.outputs import Outputs, open_shared_cache
from noxyard.engine.results import Decision, Result
from noxyard.errors import Cancelled, NoxyardError, ProgramFailed
from noxyard.model.record import StepRecord
from noxyard.plan import Step
from noxyard.util import locks
from noxyard.util.cancel import CancelToken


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
    def holding(self, lock: locks.Lock, step: str, what: str) -> Iterator[None]:
        cancel, listener = CancelToken(self.options.cancelled), self.options.listener
        with lock.held(cancel, lambda: listener.step_waiting(step, what)):
            # The last holder may have been killed, with its compiler still writing.
            for lease in (self.active.work_lease, self.active.cache_lease):
                leases.reap(lease.store, self.results.plan.facts, lease.run_id)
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
            record.status, record.error = "failed", logs.error_text(error)
            by_its_status = isinstance(error, ProgramFailed)
        if record.status == "failed" and record.log:
            record.hints, record.first_error = logs.diagnose(step, Path(record.log))
            if by_its_status:
                record.cause = logs.cause(Path(record.log), record.first_error)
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
            lock = locks.machine_wide(step.exclusive)
            held.enter_context(self.holding(lock, step.name, f"the {step.exclusive} lock"))
        file = self.results.store(step).slot(step.slot) / "lock"
        if step.shared or not action_of(step).cached:
            # Other projects share these results, and their unrelated steps have the same names.
            file = self.active.cache_lease.store.slot(step.slot) / f"{key.digest[:8]}.lock"
        held.enter_context(self.holding(locks.Lock(file), step.name, "this step"))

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
