"""Runs one step once, in a new folder, and keeps what comes of it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path

from noxyard.cache import code, ownership
from noxyard.cache.hashing import digest_of
from noxyard.cache.history import LastOutputs, StateLog
from noxyard.cache.keys import Key
from noxyard.cache.pruning import measure
from noxyard.cache.store import CacheEntry, pictures_of
from noxyard.engine import logs, pictures
from noxyard.engine.actions import action_of
from noxyard.engine.execution import ActiveRun, Execution, as_verdict, prepare
from noxyard.engine.keys import key_of
from noxyard.engine.outputs import Outputs
from noxyard.engine.results import Decision, Result
from noxyard.errors import NoxyardError
from noxyard.model.record import StepRecord
from noxyard.model.verdict import Verdict
from noxyard.plan import Step
from noxyard.util.cancel import CancelToken
from noxyard.util.files import remove_tree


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
        return verdict and pictures.copied(verdict, pictures_of(out), self.active.folder, prefix)

    @contextlib.contextmanager
    def _execution(self, step: Step, record: StepRecord) -> Iterator[Execution]:
        from noxyard.runners import quoting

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
        record.command = self.secrets.mask(" && ".join(map(quoting.command_line, processes)))
        with contextlib.closing(logs.StepLog(step, log, self.secrets, listener)) as output:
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
                ownership.mark(folder)

    def _verdict(self, step: Step, execution: Execution) -> Verdict | None:
        """Do the work. The verdict is as it is remembered: masked, with its own pictures."""
        verdict = action_of(step).execute(execution)
        if step.check and (verdict is None or verdict.passed):
            execution.output.flush()
            verdict = as_verdict(execution.call(step.check))
        if verdict is None:
            return None
        kept = pictures.copied(verdict, Path(), pictures_of(execution.out))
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
