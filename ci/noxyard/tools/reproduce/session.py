"""The `reproduce` session: runs again what a record describes, which may be a stranger's."""

from __future__ import annotations

import hashlib
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from noxyard.core.engine.run import make_workdir
from noxyard.core.facts import Facts
from noxyard.core.files import sha256_file
from noxyard.core.network.git import checkout_origin
from noxyard.core.network.zips import open_zip
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import Plan
from noxyard.core.provenance import ROOT
from noxyard.core.records import RunRecord
from noxyard.core.report import console, wording
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.request import Request
from noxyard.core.run import Invocation, Shared, find_session, passed, problems, run, tool
from noxyard.core.secrets import MASK, changed_variables
from noxyard.core.settings import absolute
from noxyard.core.text import printable, shorten
from noxyard.core.verdict import Subject
from noxyard.errors import NoxyardError
from noxyard.ort.releases import PUBLISHED
from noxyard.ort.wheel.choice import WheelName, wheels_under
from noxyard.tools.reproduce.replay import Replay, Reported, Reproduce, open_reports


@tool(Reproduce)
def reproduce(call: Invocation) -> None:
    """Run a recorded run again, such as a red CI job, with its settings, files and wheel."""
    there, request, variables = from_reports(call, call.settings(Reproduce))
    pipeline, shell = _pipeline(there), call.request.shell
    with changed_variables(variables):
        shared = Shared(call.secrets, call.facts)
        if request.dry_run:
            Invocation(request, shared).preview(pipeline)
            return
        record = run(request, shared)
        succeeded = passed(record)
        outcome = printable(outcome_difference(there, record))
        console.show([Line(), Line([("reproduce: ", "bold magenta")], [(outcome, "bold")])])
        if shell or (shell == "" and wording.failures(record)):
            Invocation(request.replace(shell=shell), shared).preview(pipeline)
    if not succeeded:
        raise NoxyardError(f"{record.title} failed.")


class Repeat(NamedTuple):
    """What it takes to run a recorded run on this machine."""

    record: RunRecord
    request: Request
    variables: Mapping[str, str]
    """Run the request inside `changed_variables` of these."""


def from_reports(
    call: Invocation, cfg: Reproduce, by: str = "reproduce", *, with_wheel: bool = True
) -> Repeat:
    """Open the run that `cfg` names for the tool `by`, and print what is applied and what differs.

    Raise if the record needs trust, or a file that is not here. The call's own options win.
    A tool that chooses the wheel itself passes `with_wheel=False`.
    """
    make_workdir(call.inputs.workdir)
    try:
        with open_reports(cfg, call.inputs.workdir) as reported:
            return _Rerun(call, reported, cfg.trust, by).prepare(with_wheel)
    except NoxyardError as error:  # It may quote the record.
        raise NoxyardError(*map(printable, (error.message, error.remedy))) from None
    except OSError as error:
        raise NoxyardError(f"Cannot use the reports: {error}.", "Check the path.") from None


class _Rerun:
    def __init__(self, call: Invocation, reported: Reported, trust: bool, by: str) -> None:
        self.call, self.reported, self.record = call, reported, reported.record
        self.pipeline = _pipeline(self.record)
        if not reported.inputs.python:
            raise NoxyardError(
                f"Run {self.record.id} cannot be replayed: its record has no settings or input "
                "files. It stopped before it had a plan, or the first release of noxyard wrote it.",
                f"Read its command, and run that yourself: {command_line(self.record.reproduce)}",
            )
        profile = (
            None if None in self.pipeline.forms else call.request.profile or self.record.profile
        )
        if profile not in self.pipeline.forms:  # It stopped before it had chosen one.
            profile = "lite"
        self.as_recorded = self.record.profile in (None, profile)
        runner = self.record.runner if self.as_recorded and self.record.steps else None
        runner = call.request.runner or (runner if runner in ("docker", "host") else None)
        self.request = call.request.replace(
            session=self.record.session,
            variant=self.record.variant,
            profile=profile,
            runner=runner,
            replay=by,
            shell=None,
        )
        self.variables: dict[str, str] = {}
        own = (call.request.root, call.inputs.workdir, call.config, self.pipeline.forms[profile])
        self.replay = Replay(reported, *own, self._plan_with, trust)

    def prepare(self, with_wheel: bool) -> Repeat:
        """Make the request, and say what is applied and what differs. Raise if it cannot run."""
        replay, inputs = self.replay, self.reported.inputs
        recorded, given = inputs.settings, inputs.given
        if with_wheel:
            self._choose_wheel(inputs.wheel)
        if self.as_recorded:
            typed = [each.partition("=")[0] for each in self.call.request.set]
            providers = [key for key in recorded if re.search(r"\.providers?$", key)]
            replay.sort(recorded, given, typed + (providers if self.call.request.provider else []))
        else:
            leaves_out = self.pipeline.lite_leaves_out if self.request.profile == "lite" else ""
            more = f" It leaves out {leaves_out}." if leaves_out else ""
            replay.differences.append(f"The profile is another, so no setting is applied.{more}")
        plan = self._plan_with(replay.applied)
        if plan:
            self._compare(plan)
        checkout = next((each.path for each in (plan.checkouts if plan else ()) if each.path), None)
        checkout = checkout or self.request.source or self.call.request.root
        replay.differences += machine_differences(self.reported, self.call.facts, checkout)
        for flag in ("--python", "--only", "--on"):
            if flag in self.record.reproduce:
                replay.differences.append(f"That run had {flag}, which is never applied.")
        if not self.call.request.json:
            console.show(self._introduction())
        self._refuse_what_is_lacking(plan)
        return Repeat(self.record, self._request_with(replay.applied), self.variables)

    def _choose_wheel(self, ref: str | None) -> None:
        tested, own = recorded_wheel(self.record), self.call.request.wheel
        if own:
            if tested and tested.origin != "index":
                check_recorded_wheel(absolute(own, self.call.request.invoked_from), tested)
            return
        if tested and tested.origin == "index":
            ref = _pinned(tested)
        if ref is None:
            return
        names_code = re.match(r"(?i)(pypi|git|https?):", ref) and MASK not in ref
        exists_here = self.replay.trust and (ref.startswith("run:") or Path(ref).exists())
        if re.fullmatch(PUBLISHED, ref) or (names_code and self.replay.trust):
            self.request = self.request.replace(wheel=ref)
        elif names_code:
            self.replay.untrusted.append(f"--wheel {ref}")
        elif exists_here:
            self.request = self.request.replace(wheel=ref)
            if tested:
                check_recorded_wheel(absolute(ref, self.call.request.invoked_from), tested)
        else:
            self.replay.missing.append(how_to_get_wheel(tested, ref, self.reported.inputs.fetch))

    def _compare(self, plan: Plan) -> None:
        """Compare the checkout, the variables and the files that no setting names."""
        replay, inputs = self.replay, self.reported.inputs
        if (there := self.record.origin.get("path")) and not any(
            each.path for each in plan.checkouts
        ):
            if replay.trust and isinstance(there, str) and Path(there).is_dir():
                self.request = self.request.replace(source=Path(there))
            elif not plan.checkouts:  # A plan that needs one says so itself, or clones it.
                commit = wording.commit(self.record) or there
                replay.missing.append(f"The run used a checkout at {commit}. Pass --source DIR.")
        passed_on = {name for step in plan.steps.values() for name in step.pass_env}
        for name in sorted(passed_on):
            value = inputs.variables.get(name)
            if value == os.environ.get(name):
                continue
            plain = re.fullmatch(r"(?i)[\d.,]*|true|false|on|off", value or "")
            if value is not None and value != MASK and (plain or replay.trust):
                self.variables[name] = value
            else:
                then = "unset" if value is None else "set" if value == MASK else repr(value)
                replay.differences.append(f"The variable {name} was {then} there.")
        named = repr(inputs.settings)
        for place in inputs.files:
            if place not in named and not replay.is_here(place):
                name = place.removeprefix(f"{ROOT}/")
                how = (
                    "had other content"
                    if (self.call.request.root / name).exists()
                    else "is not here"
                )
                replay.differences.append(f"{name} {how}.")

    def _introduction(self) -> Iterator[Line]:
        record, replay = self.record, self.replay
        yield Line(
            [(f"{self.request.replay}: ", "bold magenta")],
            [(f"run {record.id}, which {record.status}", "")],
        )
        wheel = (
            [f"--wheel {self.request.wheel}"]
            if self.request.wheel != self.call.request.wheel
            else []
        )
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        for each in (*wheel, *replay.applied, *variables):
            if each not in replay.untrusted:
                yield labelled("applied", each)
        yield from (labelled("differs", each, "yellow") for each in replay.differences)
        for title in self.reported.other_failures:
            yield labelled("also", f"{title} failed: add --set 'reproduce.session={title}'")
        yield Line()

    def _refuse_what_is_lacking(self, plan: Plan | None) -> None:
        lacking = list(self.replay.missing)
        if untrusted := self.replay.untrusted:
            lacking.append(
                "The record chooses code to run:"
                + "".join(f"\n    {shorten(each, 2000)}" for each in untrusted)
                + "\nIf you trust that, add --set reproduce.trust=true. Or give your own values."
            )
        if lacking:
            raise NoxyardError("\n".join(lacking))
        failed = {step.name for step in wording.failures(self.record)}
        if plan and failed and failed.issubset(plan.unpublished):
            raise NoxyardError(
                f"What failed is {', '.join(sorted(failed))}, "
                f"and {self.request.replay} never publishes.",
                "Run the session itself.",
            )
        if plan and plan.profile == "full" and self.record.began:
            found = [] if self.call.request.dry_run else list(problems(plan))
            if found and "lite" in self.pipeline.forms:
                raise NoxyardError(
                    f"The full profile cannot run here. {found[0].message}",
                    "Add --profile lite for the same steps on a small model.",
                )

    def _request_with(self, assignments: Sequence[str]) -> Request:
        both = (*assignments, *self.request.set)
        return self.request.replace(set=tuple(e for e in both if not e.startswith("reproduce.")))

    def _plan_with(self, assignments: Sequence[str]) -> Plan | None:
        return self.call.sample_plan(self._request_with(assignments), self.pipeline)


def _pipeline(record: RunRecord) -> Pipeline:
    found = find_session(record.session)
    if not isinstance(found, Pipeline) or record.variant not in (found.variants or (None,)):
        raise NoxyardError(
            f"This noxfile has no pipeline {record.title}.", "Use the noxfile of that run's commit."
        )
    return found


# What differs between a recorded run's machine and this one.


def machine_differences(reported: Reported, facts: Facts, checkout: Path) -> Iterator[str]:
    record, inputs = reported.record, reported.inputs
    pairs: dict[str, tuple[object, object]] = {
        "The system": (record.facts.get("system"), facts.system),
        "The processor": (record.facts.get("machine"), facts.machine),
        "Python": (inputs.python, platform.python_version()),
    }
    if isinstance(gpus := record.facts.get("gpus"), list):
        named = (gpu for gpu in gpus if isinstance(gpu, dict))
        there = next((f"{gpu.get('name')}, driver {gpu.get('driver')}" for gpu in named), "none")
        here = next((f"{gpu.name}, driver {gpu.driver}" for gpu in facts.gpus), "none")
        pairs["The GPU"] = (there, here)
    if commit := wording.commit(record) or inputs.commit:
        now = RunRecord("", "", None, "passed", origin=checkout_origin(checkout))
        pairs["The commit"] = (commit, wording.commit(now) or "none")
    for what, (old, new) in pairs.items():
        if old and old != new:
            yield f"{what} was {old}, and is {new} here."


def outcome_difference(there: RunRecord, here: RunRecord) -> str:
    """Return one sentence on whether the failure came back."""
    first, second = ([step.name for step in wording.failures(run)] for run in (there, here))
    wheels = [wheel.sha256 for run in (there, here) if (wheel := recorded_wheel(run))]
    other = " The wheel was another file." if len(set(wheels)) > 1 else ""
    if here.status == "passed":
        return (
            f"It passed here{', as it did there' if there.status == 'passed' else ' only'}.{other}"
        )
    if there.status != "passed" and first == second and (first or there.error == here.error):
        return f"It failed here too, {_where(second)}.{other}"
    then = "passed" if there.status == "passed" else f"failed {_where(first)}"
    return f"It failed here {_where(second)}, but there it {then}.{other}"


def _where(steps: list[str]) -> str:
    return f"at {', '.join(steps)}" if steps else "outside any step"


# Finds the wheel that a recorded run tested, or says how to get it.

_DOWNLOADS = (["gh", "run", "download"], ["az", "pipelines", "runs", "artifact", "download"])


def recorded_wheel(record: RunRecord) -> Subject | None:
    """Return the wheel that `--wheel` chose. A second wheel's step is in a group."""
    return next((s.verdict.subject for s in record.steps if s.name == "wheel" and s.verdict), None)


def _pinned(wheel: Subject) -> str:
    """Return the wheel's REF on the index, whatever `pypi:latest` means by now."""
    name = WheelName.parse(wheel.name)
    return f"pypi:{name.project}=={name.version}"


def how_to_get_wheel(tested: Subject | None, ref: str, fetch: list[list[str]]) -> str:
    what = f"{tested.name} (SHA-256 {tested.sha256})" if tested else ref
    # A stranger wrote these, and the user may paste them.
    known = [argv for argv in fetch if any(argv[: len(each)] == each for each in _DOWNLOADS)]
    commands = "".join(f"\n    {command_line(argv)}" for argv in known)
    where = f"Download its artifact, and pass that as --wheel:{commands}"
    return f"The wheel {what} is not in the reports. " + (
        where if known else f"It was {ref}: pass it as --wheel."
    )


def check_recorded_wheel(path: Path, tested: Subject) -> None:
    """Raise unless `path` is the tested wheel, or a folder or a zip that holds it."""
    if path.exists() and tested.sha256 not in _checksums(path):
        raise NoxyardError(
            f"{path} is not the wheel of that run, {tested.name} with SHA-256 {tested.sha256}.",
            "Download that run's artifact. To try another wheel, run the session itself.",
        )


def _checksums(path: Path) -> Iterator[str]:
    if path.is_dir():
        yield from (sha256_file(path / name) for name in wheels_under(path))
    elif path.suffix.lower() == ".whl":
        yield sha256_file(path)
    else:
        with open_zip(path) as archive:
            for name in archive.matching("*.whl"):
                digest = hashlib.sha256()
                for chunk in archive.chunks(name):
                    digest.update(chunk)
                yield digest.hexdigest()
