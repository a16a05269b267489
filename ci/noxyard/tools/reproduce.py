"""The `reproduce` session: repeats a recorded run on this machine."""

from __future__ import annotations

import hashlib
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import VERSION_PATTERN

from noxyard.core.actions import variables as step_variables
from noxyard.core.actions.base import action_of
from noxyard.core.engine.decision import Selection
from noxyard.core.engine.run import make_workdir
from noxyard.core.environ import changed_variables
from noxyard.core.facts import Facts
from noxyard.core.files import sha256_file
from noxyard.core.network.git import checkout_origin
from noxyard.core.network.zips import open_zip
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import Plan
from noxyard.core.provenance import (
    ROOT,
)
from noxyard.core.records import RunRecord
from noxyard.core.report import console, wording
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.request import Request, Versions
from noxyard.core.run import Invocation, Shared, find_session, passed, problems, run, tool
from noxyard.core.secrets import MASK
from noxyard.core.settings import absolute
from noxyard.core.steps import Step
from noxyard.core.text import plural, printable, shorten
from noxyard.core.verdict import Subject
from noxyard.errors import NoxyardError
from noxyard.ort.releases import PUBLISHED
from noxyard.ort.wheels import WheelName, wheels_under
from noxyard.tools.reported import ReportedRun, Reproduce, open_reports
from noxyard.tools.trust import RecordedSettings

_TRUST = "--set reproduce.trust=true"


@tool(Reproduce)
def reproduce(call: Invocation) -> None:
    """Repeat a recorded run, such as a failed CI job, with its settings, files and wheel."""
    there, request, variables = from_reports(call, call.settings(Reproduce))
    pipeline, shell = _pipeline(there), call.request.shell
    with changed_variables(variables):
        shared = Shared(call.secrets, call.facts)
        request = request.replace(again=_steps_to_rerun(there, call.sample_plan(request, pipeline)))
        if request.dry_run:
            Invocation(request, shared).preview(pipeline)
            return
        record = run(request, shared)
        succeeded = passed(record)
        outcome = printable(_outcome_difference(there, record))
        packages = _package_differences(there, record, trusted=call.settings(Reproduce).trust)
        console.show([Line(), *(labelled("differs", printable(e), "yellow") for e in packages)])
        console.show([Line([("reproduce: ", "bold magenta")], [(outcome, "bold")])])
        if shell or (shell == "" and wording.failures(record)):
            Invocation(request.replace(shell=shell), shared).preview(pipeline)
    if not succeeded:
        raise NoxyardError(f"{record.title} failed.")
    if not_run := _not_run(there, record):
        raise NoxyardError(
            f"What failed there did not run here: {printable(', '.join(not_run))}.",
            "Use the noxfile of that run's commit, and no option that leaves the step out.",
        )


def _failed_steps(record: RunRecord) -> list[str]:
    """Return the steps that failed, and those that were cancelled while they ran."""
    stopped = (step for step in record.steps if step.status == "cancelled" and step.log)
    return [step.name for step in (*wording.failures(record), *stopped)]


def _steps_to_rerun(record: RunRecord, plan: Plan | None) -> tuple[str, ...]:
    """Return the steps that failed, and the earlier ones whose cached output may hide the fault.

    Downloads, images and environments are not repeated. Nor is what the recorded run took from the
    shared cache, which may be hours of building, unless a failed gate judged it.
    """
    names = _failed_steps(record)
    if plan is None:
        return tuple(names)
    failed = [plan[name] for name in names if name in plan.steps]
    judged = {name for step in failed if step.action.only_judges for name in step.uses}
    shared = {step.name for step in record.steps if step.skip == "shared"} - judged
    for step in Selection(plan, ()).ancestors(failed):
        if not only_prepares(step) and step.name not in shared:
            names.append(step.name)
    return tuple(names)


def only_prepares(step: Step) -> bool:
    """Return whether a step is a download, an image or an environment, and so tests nothing."""
    action = action_of(step)
    return step.effect == "fetches" or action.bundled or not action.cached


def _not_run(there: RunRecord, here: RunRecord) -> list[str]:
    """Return the steps that failed there, and that `--only` or the plan left out here."""
    done = {step.name for step in here.steps if step.status == "ran"}
    return [name for name in _failed_steps(there) if name not in done]


class Repeat(NamedTuple):
    """A recorded run, with the request and the variables that repeat it on this machine."""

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
    """Turns a recorded run into a request for this machine, and collects what differs."""

    def __init__(self, call: Invocation, reported: ReportedRun, trust: bool, by: str) -> None:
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
        self.replay = RecordedSettings(reported, *own, self._plan_with, trust)

    def prepare(self, with_wheel: bool) -> Repeat:
        """Make the request, and say what is applied and what differs. Raise if it cannot run."""
        replay, inputs = self.replay, self.reported.inputs
        recorded, given = inputs.settings, inputs.given
        if with_wheel:
            self._choose_wheel(inputs.wheel)
        if self.as_recorded:
            typed = [each.partition("=")[0] for each in self.call.request.set]
            providers = [key for key in recorded if re.search(r"\.providers?$", key)]
            typed += ["builds", "build"] if self.call.request.build else []
            self._take_versions()
            replay.classify(
                recorded, given, typed + (providers if self.call.request.provider else [])
            )
        else:
            leaves_out = self.pipeline.lite_leaves_out if self.request.profile == "lite" else ""
            more = f" It leaves out {leaves_out}." if leaves_out else ""
            replay.differences.append(f"The profile is another, so no setting is applied.{more}")
        plan = self._plan_with(replay.applied)
        if plan:
            self._compare(plan)
        checkout = next((each.path for each in (plan.checkouts if plan else ()) if each.path), None)
        checkout = checkout or self.request.source or self.call.request.root
        replay.differences += _machine_differences(self.reported, self.call.facts, checkout)
        for flag in ("--python", "--only", "--on"):
            if flag in self.record.reproduce:
                replay.differences.append(f"That run had {flag}, which is never applied.")
        if not self.call.request.json:
            console.show(self._introduction())
        self._refuse_what_is_lacking(plan)
        return Repeat(self.record, self._request_with(replay.applied), self.variables)

    def _take_versions(self) -> None:
        """Request the recorded package versions. Only plain names and versions are passed to uv."""
        versions = []
        for step in self.record.steps:
            valid = {name: at for name, at in step.packages.items() if _is_release(name, at)}
            versions += [Versions(step.name, valid, self.replay.trust)] if valid else []
        self.request = self.request.replace(versions=tuple(versions))

    def _choose_wheel(self, ref: str | None) -> None:
        tested, own = recorded_wheel(self.record), self.call.request.wheel
        if own:
            if tested and tested.origin != "index":
                _check_recorded_wheel(absolute(own, self.call.request.invoked_from), tested)
            return
        if tested and tested.origin == "index":
            ref = index_ref(tested)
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
                _check_recorded_wheel(absolute(ref, self.call.request.invoked_from), tested)
        else:
            self.replay.missing.append(_how_to_get_wheel(tested, ref, self.reported.inputs.fetch))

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
        self._compare_variables(plan)
        named = repr(inputs.settings)
        for place in inputs.files:
            if place not in named and not replay.is_here(place):
                name = place.removeprefix(f"{ROOT}/")
                exists = (self.call.request.root / name).exists()
                how = "had other content" if exists else "is not here"
                replay.differences.append(f"{name} {how}.")

    def _compare_variables(self, plan: Plan) -> None:
        inputs, here = self.reported.inputs, step_variables.in_keys(plan)
        if "host.pass_env" not in inputs.settings:  # An older record has only the steps' own.
            asked = {name for step in plan.steps.values() for name in step.pass_env}
            here = {name: value for name, value in here.items() if name in asked}
        for name in sorted({*here, *inputs.variables}):
            value = inputs.variables.get(name)
            if value == os.environ.get(name):
                continue
            if value is None or MASK in value:
                why = "unset there" if value is None else "a secret there, so it is as set here"
            elif obstacle := self._why_not_applied(plan, name, value):
                why = f"{shorten(value, 200)!r} there. {obstacle}"
            else:
                self.variables[name] = value
                continue
            self.replay.differences.append(f"The variable {name} was {why}.")

    def _why_not_applied(self, plan: Plan, name: str, value: str) -> str:
        """Return why a recorded variable is not set here, or "" if it may be."""
        if re.search(r"[=\0]|^$", name) or "\0" in value:
            return "No variable can have that name or value"
        if not step_variables.would_count(plan, name):
            return "No step gets it here"
        if any(Path(e).is_absolute() and not os.path.lexists(e) for e in value.split(os.pathsep)):
            return "That path is not here"
        plain = re.fullmatch(r"(?ai)(-?\d[\d.,]*)?|true|false|on|off", value)
        if self.replay.trust or (plain and not step_variables.locates_code(name)):
            return ""
        return f"It needs trust: add {_TRUST}"

    def _introduction(self) -> Iterator[Line]:
        record, replay = self.record, self.replay
        yield Line(
            [(f"{self.request.replay}: ", "bold magenta")],
            [(f"run {record.id}, which {record.status}", "")],
        )
        wheel_applied = self.request.wheel != self.call.request.wheel
        wheel = [f"--wheel {self.request.wheel}"] if wheel_applied else []
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        versions = [
            f"versions of {plural(len(each.packages), 'package')} in {each.step}, where they fit"
            for each in self.request.versions
        ]
        for each in (*wheel, *replay.applied, *variables, *versions):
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
                + f"\nIf you trust that, add {_TRUST}. Or give your own values."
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


# These functions describe how this machine and this run differ from the recorded ones.


def _machine_differences(reported: ReportedRun, facts: Facts, checkout: Path) -> Iterator[str]:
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


def _is_release(name: str, version: str) -> bool:
    is_version = re.fullmatch(VERSION_PATTERN, version, re.VERBOSE | re.IGNORECASE | re.ASCII)
    return bool(is_version and re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", name))


def _package_differences(there: RunRecord, here: RunRecord, *, trusted: bool) -> Iterator[str]:
    """Yield a sentence for each environment whose packages are not the recorded ones."""
    made = {step.name: step.packages for step in here.steps}
    if any(made.values()) and not any(step.packages for step in there.steps):
        yield "The record has no package versions, so those may differ."
    for step in there.steps:
        old, new = step.packages, made.get(step.name)
        if not (old and new) or old == new:
            continue
        changes = [
            f"{name} was {shorten(old.get(name, 'absent'), 40)}, and is {new.get(name, 'absent')}"
            for name in sorted({*old, *new})
            if old.get(name) != new.get(name)
        ]
        needs_trust = old.keys() - new.keys() and not trusted
        more = f" Packages that the plan does not install need {_TRUST}." if needs_trust else ""
        yield f"In {step.name}, {'; '.join(changes)}.{more}"


def _outcome_difference(there: RunRecord, here: RunRecord) -> str:
    """Return a sentence that says whether the same failure happened here."""
    first, second = ([step.name for step in wording.failures(run)] for run in (there, here))
    wheels = [wheel.sha256 for run in (there, here) if (wheel := recorded_wheel(run))]
    other = " The wheel was another file." if len(set(wheels)) > 1 else ""
    if here.status == "passed" and _not_run(there, here):
        return "It could not tell: what failed there did not run here."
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


# These functions find the wheel that a recorded run tested, or say how to get it.

_DOWNLOADS = (["gh", "run", "download"], ["az", "pipelines", "runs", "artifact", "download"])


def recorded_wheel(record: RunRecord) -> Subject | None:
    """Return the wheel under test. A comparison's base has a step of another name."""
    return next((s.verdict.subject for s in record.steps if s.name == "wheel" and s.verdict), None)


def index_ref(wheel: Subject) -> str:
    """Return the `pypi:` REF of exactly this release, since `pypi:latest` may have moved on."""
    name = WheelName.parse(wheel.name)
    return f"pypi:{name.project}=={name.version}"


def _how_to_get_wheel(tested: Subject | None, ref: str, fetch: list[list[str]]) -> str:
    what = f"{tested.name} (SHA-256 {tested.sha256})" if tested else ref
    # The commands come from the record and the user may paste them, so only downloads are shown.
    known = [argv for argv in fetch if any(argv[: len(each)] == each for each in _DOWNLOADS)]
    commands = "".join(f"\n    {command_line(argv)}" for argv in known)
    where = f"Download its artifact, and pass that as --wheel:{commands}"
    return f"The wheel {what} is not in the reports. " + (
        where if known else f"It was {ref}: pass it as --wheel."
    )


def _check_recorded_wheel(path: Path, tested: Subject) -> None:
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
