"""Runs a plan: takes its locks, checks the machine, executes the steps and writes the record."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, cast

from noxyard.core.actions import variables
from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import ActiveRun, RunOptions, error_text
from noxyard.core.actions.paths import InputFiles, Origin, Results
from noxyard.core.cancel import CancelToken, on_signals
from noxyard.core.config import cache_credentials
from noxyard.core.engine import preflight
from noxyard.core.engine.decision import Decider, Selection, last_outputs
from noxyard.core.engine.executor import Executor
from noxyard.core.environ import narrowed_variables, withheld_variables
from noxyard.core.files import GIB, Lock, file_name, lock_beside, machine_wide_lock, write_json
from noxyard.core.network import git
from noxyard.core.plan import Plan
from noxyard.core.records import Listener, RunRecord, StepRecord
from noxyard.core.report.files import write_reports
from noxyard.core.report.streams import masked_descriptors
from noxyard.core.runners.host import contained_run
from noxyard.core.secrets import Secrets
from noxyard.core.settings import CacheSettings, Runs
from noxyard.core.store import local
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import Lease, Store, prune_outputs, prune_runs
from noxyard.errors import Cancelled, NoxyardError


def run_plan(plan: Plan, options: RunOptions | None = None) -> RunRecord:
    """Run a plan, and write its record and reports. A failure is in the record, not raised."""
    options = options or RunOptions()
    options = dataclasses.replace(options, listener=cast("Listener", _OneAtATime(options.listener)))
    record = options.record or begin_record(
        plan.inputs.workdir, plan.session, plan.variant, plan.profile, options.call.records
    )
    record.profile, record.runner = plan.profile, plan.runner
    began, work, active = time.monotonic() - record.seconds, Store(plan.inputs.workdir), None

    def cancel(number: signal.Signals) -> None:
        record.error = f"The run was cancelled by {number.name}."
        options.cancelled.set()

    with on_signals(cancel), contextlib.ExitStack() as held:
        try:
            _announce(plan, options, record)
            active = _open(plan, options, record, held)
            _run_steps(active, began)
        except Cancelled:
            options.cancelled.set()
        except (NoxyardError, OSError) as error:
            record.error = options.call.secrets.mask(error_text(error))
        except BaseException as error:
            record.error = options.call.secrets.mask(f"noxyard itself failed: {error!r}.")
            raise
        finally:
            record.seconds = round(time.monotonic() - began, 3)
            _finish(plan, options, record)
    if active and plan.steps and record.status != "cancelled":
        with contextlib.suppress(OSError):
            plan.facts.memo.save()
            prune_runs(work, record.id, plan.settings(Runs).keep)
            if any(step.status in ("ran", "failed") for step in record.steps):
                limit = plan.settings(CacheSettings).max_gib * GIB
                prune_outputs(work, active.inputs.hasher, limit, options.listener.warning)
    return record


def _announce(plan: Plan, options: RunOptions, record: RunRecord) -> None:
    secrets = options.call.secrets
    options.call.add_secrets_of(plan)
    for value in secrets.values:
        options.listener.secret(value)
    record.notes = secrets.mask(plan.notes)
    options.listener.run_started(record, list(plan.steps))


def _open(
    plan: Plan, options: RunOptions, record: RunRecord, held: contextlib.ExitStack
) -> ActiveRun:
    """Take a lease on the work folder and on the cache, and clear up after killed runs."""
    opened: dict[Path, Lease] = {}
    local.make_areas(plan.inputs.cache_dir, local.CACHE_AREAS, "--cache-dir")
    for base in dict.fromkeys((plan.inputs.workdir, plan.inputs.cache_dir)):
        lease = opened[base] = Lease(Store(base), record.id)
        lease.open()
        held.callback(lease.close, plan.facts)
        local.reap(lease.store, plan.facts, record.id)
    # Under a git hook, no git that a step starts may reach the user's index, unless it asks to.
    asked = {name for step in plan.steps.values() for name in step.pass_env}
    held.enter_context(contained_run(record.id, set(git.hook_variables()) - asked))
    work, cache = opened[plan.inputs.workdir], opened[plan.inputs.cache_dir]
    work.use(folder := work.store.base / "runs" / record.id)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    selection = Selection(plan, options.only if plan.steps else ())
    inputs = InputFiles(plan, CancelToken(options.cancelled))
    origin = Origin(plan, inputs, record)
    return ActiveRun(record, options, selection, Results(plan), inputs, work, cache, origin)


def _run_steps(active: ActiveRun, began: float) -> None:
    record, steps = active.record, active.selection.steps
    if left_out := [step.name for step in steps if active.selection.leaves_out(step)]:
        record.notes.append(
            f"The run is partial. --only did not let these run: {', '.join(left_out)}."
        )
    executor = Executor(active, last_outputs(active.results.plan), began)
    try:
        _preflight(active, executor.decider)
        with contextlib.ExitStack() as held:
            for wanted in _folder_locks(active):
                held.enter_context(executor.holding(*wanted))
            held.enter_context(withheld_variables(_unasked_credentials(active)))
            if given := variables.for_functions(active.results.plan):
                held.enter_context(masked_descriptors(active.options.call.secrets))
                held.enter_context(narrowed_variables(given))
            active.origin.look(step for step in steps if step.name in active.selection.needed)
            executor.run()
    finally:
        record.origin = active.origin.now()
        finished = {step.name: step for step in record.steps}
        record.steps = [
            finished.get(step.name)
            or StepRecord(step.name, "blocked", "the run could not start", kind=step.kind)
            for step in steps
        ]
        _mark_steps(active)


def _unasked_credentials(active: ActiveRun) -> set[str]:
    """Return the shared cache's credentials to unset, since function steps share this process."""
    functions = (step for step in active.selection.steps if action_of(step).in_process)
    asked = {name for step in functions for name in step.pass_env}
    return set(cache_credentials(active.results.plan.inputs.config)) - asked


def _mark_steps(active: ActiveRun) -> None:
    """Record each step's declaration and packages, and whether `--only` kept its result away."""
    stale: set[str] = set()
    for step, record in zip(active.selection.steps, active.record.steps, strict=True):
        record.declared = step.declared
        held, result = active.selection.leaves_out(step), active.results.get(step.name)
        if result:
            record.packages = action_of(step).packages(active.results.plan, result.folder)
        if (held and result and not result.current) or stale.intersection(step.uses):
            stale.add(step.name)
        record.left_out = record.status == "skipped" and (held or step.name in stale)


def _preflight(active: ActiveRun, decider: Decider) -> None:
    plan, selection = active.results.plan, active.selection
    steps = [
        step
        for step in selection.steps
        if step.name in selection.needed
        and not (selection.leaves_out(step) and action_of(step).cached)
    ]
    predict = functools.cache(decider.for_prediction().predict)
    found = [*preflight.problems(plan, steps, predict), *selection.hidden_failures(decider.history)]
    if any(step.image for step in steps) and (daemon := plan.facts.docker):
        from noxyard.core.runners import containers

        try:
            for lease in (active.work_lease, active.cache_lease):
                # A file that was only just made cannot be on another machine by chance.
                name = f"seen-{digest_of([daemon.address, str(lease.store.base)])[:12]}"
                if not (seen := lease.file.with_name(name)).exists():
                    containers.check_sees(plan.facts, lease.run_id, lease.file)
                    seen.touch()
        except NoxyardError as error:
            found.append(error)
    if found:
        raise preflight.as_error(found)
    announced = (step.announce for step in steps if step.announce and predict()[step.name].run)
    for text in (*preflight.warnings(plan, steps), *announced):
        active.warn(text)


def _folder_locks(active: ActiveRun) -> Iterator[tuple[Lock, str, str]]:
    """Yield the run's folder locks. They are taken at the start in one order, against deadlock."""
    needed = [step for step in active.selection.steps if step.name in active.selection.needed]
    first_user = {folder: step for step in reversed(needed) for folder in step.locked}
    for folder, step in sorted(first_user.items(), key=lambda each: each[0]):
        if folder in step.states:
            active.work_lease.use(folder)
            yield lock_beside(folder), step.name, f"the folder {folder.name}"
        else:
            lock = machine_wide_lock(digest_of(str(folder.resolve()))[:16])
            yield lock, step.name, f"the checkout {folder}"


def _finish(plan: Plan, options: RunOptions, record: RunRecord) -> None:
    failed = record.error or any(step.status in ("failed", "blocked") for step in record.steps)
    record.status = "cancelled" if options.cancelled.is_set() else "failed" if failed else "passed"
    if record.status == "cancelled":
        record.error = record.error or "The run was cancelled."
    record.facts = plan.facts.found()
    _mask(record, options.call.secrets)
    folder = plan.inputs.workdir / "runs" / record.id
    try:
        save_record(plan.inputs.workdir, record, options.call.records)
        write_reports(record, folder)
    except OSError as error:
        record.status = "failed" if record.status == "passed" else record.status
        record.error = f"{record.error} The record cannot be written: {error.strerror}.".strip()
    options.listener.run_finished(record, folder)


def _mask(record: RunRecord, secrets: Secrets) -> None:
    """Mask the record's free text, whoever wrote it and however late a secret became known."""
    for name in ("error", "profile_reason", "notes", "warnings", "reproduce"):
        setattr(record, name, secrets.mask(getattr(record, name)))
    record.request = record.request and record.request.masked(secrets)
    for step in record.steps:
        for name in ("reason", "error", "cause", "first_error", "hints", "command", "verdict"):
            setattr(step, name, secrets.mask(getattr(step, name)))


class _OneAtATime:
    """Passes events to a listener one at a time, although steps run on several threads."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Callable[..., None]:
        def send(*args: Any) -> None:
            with self._lock:
                getattr(self._listener, name)(*args)

        return send


# A run's folder, and its session's newest record.

_UNFINISHED = "The run has not finished: it is still going, or it was killed."
_WORST_FIRST = ("failed", "cancelled", "passed")


def make_workdir(workdir: Path) -> None:
    local.make_areas(workdir, local.WORK_AREAS, "--workdir")


def id_ending(session: str, variant: str | None) -> str:
    """Return the text that follows the time in the ids of a session's runs."""
    return file_name("-".join(filter(None, (session, variant))))


def begin_record(
    workdir: Path,
    session: str,
    variant: str | None,
    profile: str | None,
    call: list[RunRecord],
    parallel_call: str = "",
) -> RunRecord:
    """Save a new record as unfinished, so that a killed run leaves no older pass as the newest."""
    now = datetime.now(timezone.utc)
    name = id_ending(session, variant)
    run = RunRecord(f"{now:%Y%m%d-%H%M%S-%f}-{name}", session, profile, "cancelled", [], variant)
    run.started, run.error = now.isoformat(timespec="seconds"), _UNFINISHED
    run.parallel_call = parallel_call
    call.append(run)
    make_workdir(workdir)
    with contextlib.suppress(OSError):  # The run will say so.
        save_record(workdir, run, call)
    run.error = ""
    return run


def save_record(workdir: Path, run: RunRecord, call: list[RunRecord]) -> None:
    """Write `run.json` and the session's newest record. `call` has this nox call's runs."""
    write_json(workdir / "runs" / run.id / "run.json", run.to_json())
    latest = workdir / "latest" / f"{file_name(run.session)}.json"
    if not (run.parallel_call and run.variant):
        write_json(latest, _merged([each for each in call if each.session == run.session]))
        return
    with lock_beside(latest).held():
        write_json(latest, _merged(_of_the_same_call(workdir, run)))


def _of_the_same_call(workdir: Path, run: RunRecord) -> list[RunRecord]:
    """Read the variants' records from disk, since under `nox -j` each has its own process."""
    found = []
    for file in sorted(workdir.glob(f"runs/*-{file_name(run.session)}-*/run.json")):
        with contextlib.suppress(NoxyardError):
            found.append(RunRecord.read(file))
    return [e for e in found if (e.session, e.parallel_call) == (run.session, run.parallel_call)]


def _merged(runs: list[RunRecord]) -> dict[str, Any]:
    worst = min(reversed(runs), key=lambda each: _WORST_FIRST.index(each.status))
    if worst.variant is None:
        return runs[-1].to_json()
    steps = [{**step, "variant": run.variant} for run in runs for step in run.to_json()["steps"]]
    variants = [{"variant": run.variant, "id": run.id, "status": run.status} for run in runs]
    partial = any(run.partial for run in runs)
    return {**worst.to_json(), "partial": partial, "steps": steps, "variants": variants}
