"""What happens inside a session: help, a command, a preview or a run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from noxyard.cli import invocation
from noxyard.cli import options as option_parser
from noxyard.cli.invocation import (
    COMMAND_TABLES,
    CommandSession,
    Invocation,
    find_session,
    read_by,
    unread_warnings,
)
from noxyard.cli.sessions import Siblings
from noxyard.core.actions.execution import error_text
from noxyard.core.cancel import signals_interrupt
from noxyard.core.engine.run import begin_record, id_ending, run_plan
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import Plan
from noxyard.core.provenance import describe_inputs
from noxyard.core.records import RunRecord, session_title
from noxyard.core.report.console import open_console
from noxyard.core.report.summary import command_line
from noxyard.core.secrets import MASK, Secrets, silence_libraries
from noxyard.errors import NoxyardError

_shared_call = functools.cache(Invocation)
_ALONE = Siblings()


def launch(
    name: str,
    target: Pipeline | CommandSession,
    variant: str | None,
    args: tuple[str, ...],
    root: Path,
    cwd: Path,
    others: Siblings = _ALONE,
) -> bool:
    """Whether the session passed. Raises `NoxyardError` for what no summary has shown."""
    call = _call(args, root, cwd).with_argument_as(main_setting(target))
    silence_libraries(root, call.secrets)
    options = call.options
    guards = contextlib.ExitStack()
    try:
        guards.enter_context(invocation.offline_guard(call))
        if options.argument and not options.help and not others.parallel:
            _check_argument(name, options.argument, _targets((*others.earlier, *others.later)))
        if options.help:
            from noxyard.cli.help import session_help

            print(session_help(name, target))
        elif options.on:
            from noxyard.tools.remote.call import run_on

            return run_on(call, name, target, variant, others.parallel)
        elif not isinstance(target, Pipeline):
            if options.prefetch:
                raise NoxyardError(f"{name} has no plan to prefetch for.", "Name another session.")
            target(call)
        elif options.json and not options.dry_run:
            raise NoxyardError("--json needs --dry-run.", f"A run's JSON is in latest/{name}.json.")
        elif (options.dry_run or options.shell is not None) and not options.prefetch:
            if options.shell == "" and not options.dry_run:
                call = as_it_failed(call, name, variant)
            _preview(call, target, variant, others)
        else:
            if options.prefetch:
                status = invocation.prefetch(call, target, variant)
            else:
                status = run_session(call, target, variant, others).status
            if status == "cancelled":
                raise KeyboardInterrupt
            return status == "passed"
    except NoxyardError as error:
        raise NoxyardError(*call.secrets.mask([error.message, error.remedy])) from None
    except SystemExit as error:  # It would end nox, and lose the other sessions' failures.
        raise NoxyardError(
            f"{name} called sys.exit({error.code!r}).", "Raise NoxyardError instead."
        ) from None
    finally:
        call.checkouts.release()
        guards.close()
    return True


def _call(args: tuple[str, ...], root: Path, cwd: Path) -> Invocation:
    try:
        return _shared_call(args, root, cwd)
    except NoxyardError as error:  # It may quote a setting that lacks its --set.
        secrets = Secrets(os.environ, args)
        secrets.add_assignments(args)
        raise NoxyardError(*secrets.mask([error.message, error.remedy])) from None


def main_setting(target: Pipeline | CommandSession) -> str:
    """The key that the session's plain argument sets; empty with none."""
    if isinstance(target, Pipeline):
        return invocation.main_setting(invocation.own_table(target))
    return invocation.main_setting(next(iter(COMMAND_TABLES.get(target, ())), None))


def _targets(names: Sequence[str]) -> list[Pipeline | CommandSession]:
    return list(filter(None, map(find_session, names)))


def _check_argument(name: str, argument: str, others: Sequence[Pipeline | CommandSession]) -> None:
    if not any(map(main_setting, others)):
        raise NoxyardError(
            f"{name} has no main setting, so it takes no plain argument such as {argument}.",
            f"A setting is --set KEY=VALUE; nox -s {name} -- --help lists them.",
        )


def _choose(
    call: Invocation, pipeline: Pipeline, variant: str | None, others: Siblings | None
) -> tuple[Plan, str, list[str]]:
    """The plan, why it has its profile, and a warning for each option that nothing read."""
    plan, reason = call.choose(pipeline, variant)
    call.read |= read_by(plan)
    if not call.options.profile and invocation.leaves_gpu_idle(plan, pipeline):
        title = session_title(pipeline.name, variant)
        command = command_line(call.derive(provider="cuda").reproduce(title, plan.profile))
        gpu = plan.facts.gpus[0].name
        plan.note(f"This runs on the CPU. To use this machine's {gpu}: {command}")
    # A plan that lacks something may have ended before it read all that it would.
    if others is None or plan.problems:
        return plan, reason, []
    later = _targets(others.later)
    if any(isinstance(each, Pipeline) for each in later):
        return plan, reason, []
    read = call.read | ({"argument"} if any(map(main_setting, later)) else set())
    unused = unread_warnings(call.options, read, pipeline.name if others.parallel else "")
    return plan, reason, call.secrets.mask(unused)


def _preview(call: Invocation, pipeline: Pipeline, variant: str | None, others: Siblings) -> None:
    from noxyard.core.engine import preview
    from noxyard.core.engine.preview import open_shell

    plan, reason, unused = _choose(call, pipeline, variant, others)
    plan.notes += unused
    if call.options.dry_run:
        preview.dry_run(plan, call.run_options, reason, as_json=call.options.json)
    else:
        open_shell(plan, call.run_options, call.options.shell or "")


def run_session(
    call: Invocation,
    pipeline: Pipeline,
    variant: str | None,
    others: Siblings | None = None,
    seconds_before: float = 0,
) -> RunRecord:
    """Make the session's plan and run it. A plan that cannot be made is a failed run too.

    With `others`, the options are the user's own, so the last run says which ones nothing read.
    `seconds_before` is the time of earlier work that this run concludes.
    """
    asked = None if None in pipeline.forms else call.options.profile
    inputs = call.bare_inputs
    parallel = others.parallel if others else ""
    record = begin_record(
        inputs.workdir, pipeline.name, variant, asked, call.state.records, parallel
    )
    record.inputs = {"folder": str(call.invoked_from)}
    record.laptop_leaves_out, record.seconds = pipeline.lite_leaves_out, seconds_before
    options = dataclasses.replace(call.run_options, listener=open_console(), record=record)
    plan = Plan(pipeline.name, asked, "host", variant, inputs)
    try:
        with signals_interrupt():
            plan, reason, record.warnings = _choose(call, pipeline, variant, others)
        record.profile_reason = call.secrets.mask(reason)
        folder = inputs.workdir / "runs" / record.id
        record.inputs = describe_inputs(plan, call.options.wheel, call.secrets, folder)
    except KeyboardInterrupt:
        options.cancelled.set()
    except (NoxyardError, OSError) as error:
        plan.lack(error_text(error), "")
    except BaseException as error:
        plan.lack(f"Planning raised {error!r}.", "")
        raise
    finally:
        record.reproduce = call.reproduce(record.title, plan.profile)
        run_plan(plan, options)
        call.checkouts.release()
    return record


# Gives a bare `--shell` the options of the run that failed.

_TAKEN_OVER = ("source", "profile", "runner", "wheel", "provider", "config", "python", "offline")


def as_it_failed(call: Invocation, session: str, variant: str | None) -> Invocation:
    """`call` over the options of the session's newest failed run here. Its own options win."""
    record = _newest_failure(call.bare_inputs.workdir, session, variant)
    if record is None or "--" not in record.reproduce:
        return call
    folder, now = Path(record.inputs.get("folder") or call.invoked_from), call.options
    then = option_parser.of_command(record.reproduce, folder)
    taken = {name: getattr(now, name) or getattr(then, name) for name in _TAKEN_OVER}
    if MASK in (taken["wheel"] or ""):
        raise NoxyardError(f"The --wheel of run {record.id} held a secret.", "Pass it again.")
    again = call.derive(**taken, set=(*(each for each in then.set if MASK not in each), *now.set))
    # Relative paths in these start where they were typed.
    if not (now.wheel or now.set or now.python):
        again.invoked_from = folder
    print(f"As in run {record.id}: {command_line(record.reproduce)}", file=sys.stderr)
    return again


def _newest_failure(workdir: Path, session: str, variant: str | None) -> RunRecord | None:
    name = id_ending(session, variant)
    for file in sorted(workdir.glob(f"runs/*-{name}/run.json"), reverse=True):
        record = RunRecord.read(file)
        if (record.session, record.variant) != (session, variant) or "--on" in record.reproduce:
            continue
        if any(step.status == "failed" for step in record.steps):
            return record
        if record.status == "passed":
            break
    return None
