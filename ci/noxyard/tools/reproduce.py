"""The `reproduce` session: repeats a recorded run on this machine.

The record may come from a stranger, so it chooses no code to run without `reproduce.trust`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import platform
import re
import tempfile
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec
from packaging.version import VERSION_PATTERN

from noxyard.catalog import nox_call
from noxyard.core.actions import variables as step_variables
from noxyard.core.actions.base import action_of
from noxyard.core.config import Config, leaves, load_table, normal, table_names
from noxyard.core.engine.decision import Selection
from noxyard.core.engine.run import make_workdir
from noxyard.core.facts import Facts
from noxyard.core.files import MIB, sha256_file, size_text, write_atomically
from noxyard.core.network.git import checkout_origin
from noxyard.core.network.zips import open_zip
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import Plan
from noxyard.core.provenance import (
    INPUTS_FOLDER,
    LARGEST_FILE,
    MOST_FILES,
    ROOT,
    assignment,
    belongs_to_the_run,
    declared_for,
    is_a_teams,
    is_data,
    portable,
    texts,
    typed_values,
)
from noxyard.core.records import RunRecord
from noxyard.core.references import Ref, stand_ins
from noxyard.core.report import console, wording
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.request import Request, Versions
from noxyard.core.run import Invocation, Shared, find_session, passed, problems, run, tool
from noxyard.core.secrets import MASK, changed_variables
from noxyard.core.settings import Location, Settings, absolute
from noxyard.core.steps import Step
from noxyard.core.store import local
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import decode, plural, printable, shorten
from noxyard.core.verdict import Subject
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ort.releases import PUBLISHED
from noxyard.ort.wheels import WheelName, wheels_under

_LARGEST_RECORD = 64 * MIB
_MOST_RUNS = 500
_TRUST = "--set reproduce.trust=true"
_REMEDY = "Give the zip of a CI job's reports, its folder, a run.json, or a run's id."


class Reproduce(Settings, table="reproduce", shorthand="run"):
    """The recorded run that `reproduce` repeats. See docs/how-to/reproduce.md."""

    run: Location = Location("")
    """The reports of a CI job as a zip or a folder, a `run.json`, or the id of a local run."""
    session: str = ""
    """The session to repeat, such as `llama2(fp16)`. By default, it is the first that failed."""
    trust: bool = False
    """Also apply the recorded settings that choose code: commands, images, indexes and URLs."""


class InputFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file that the recorded run read."""

    name: str
    """The file's path, relative to the parent of the path that the setting named."""
    size: int
    sha256: str
    """The checksum, which is empty if the file was too large or held a secret."""


class RecordedInputs(msgspec.Struct, frozen=True):
    """A record's `inputs`, which docs/reference/formats.md explains."""

    python: str = ""
    wheel: str | None = None
    commit: str = ""
    settings: dict[str, Any] = {}
    given: list[str] = []
    variables: dict[str, str] = {}
    files: dict[str, list[InputFile]] = {}
    fetch: list[list[str]] = []


@dataclass(frozen=True)
class ReportedRun:
    """A recorded run, with the folder of its reports and the titles of the other failed runs."""

    record: RunRecord
    inputs: RecordedInputs
    folder: Path
    other_failures: list[str]

    def content(self, file: InputFile) -> bytes | None:
        """Return the stored copy of a file, or None if the reports have none."""
        copy = self.folder / INPUTS_FOLDER / file.sha256
        if not re.fullmatch("[0-9a-f]{64}", file.sha256) or not copy.is_file():
            return None
        with copy.open("rb") as stream:
            data = stream.read(LARGEST_FILE)
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise NoxyardError(
                f"The reports' copy of {file.name} is damaged.", "Download them again."
            )
        return data


def reports_named(
    call: Invocation, argument: str, are_reports: Callable[[Path], bool]
) -> Reproduce | None:
    """Return the reports that another tool's argument or `reproduce.run` names, if any.

    The argument is a path or a run's id. `are_reports` tells reports from what else it may name.
    """
    cfg = call.settings(Reproduce)
    if not argument:
        return cfg if cfg.run else None
    typed = absolute(argument, call.request.invoked_from)
    path = next(filter(os.path.exists, (typed, call.inputs.workdir / "runs" / argument)), typed)
    return dataclasses.replace(cfg, run=Location(path)) if are_reports(path) else None


@contextlib.contextmanager
def _open_reports(cfg: Reproduce, workdir: Path) -> Iterator[ReportedRun]:
    """Open the run that `cfg` names: in a zip, a folder, a `run.json` or the work folder."""
    if not cfg.run:
        raise NoxyardError(
            "reproduce.run is not set.", f"{_REMEDY[:-1]}: {nox_call('reproduce')} -- FILE."
        )
    path = cfg.run.path or _own_run(workdir, cfg.run)
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            files = [file for depth in range(5) for file in path.glob("*/" * depth + "run.json")]
        elif path.suffix.lower() == ".json":
            files = [path]
        else:
            files = _unpacked(path, Path(scratch))
        if not 0 < len(files) <= _MOST_RUNS:
            raise NoxyardError(f"{path} holds {len(files)} run records.", _REMEDY)
        yield _chosen({file.parent: _read(file) for file in files}, cfg.session)


def _own_run(workdir: Path, name: str) -> Path:
    runs = {each.name: each for each in sorted(workdir.glob("runs/*"))}
    if name not in runs:
        raise NoxyardError(f"There is no file or run {name}.", did_you_mean(name, runs) or _REMEDY)
    return runs[name]


def _unpacked(file: Path, into: Path) -> list[Path]:
    """Unpack the records and input files, but not the large logs. Return the records."""
    with open_zip(file) as archive:
        records = archive.matching("run.json")
        copies = [name for name in archive.names if re.search(r"(^|/)inputs/[0-9a-f]{64}$", name)]
        room = 512 * MIB

        def count(size: int) -> None:
            nonlocal room
            if (room := room - size) < 0:
                raise NoxyardError(f"The records and inputs in {file} are over 512 MiB.", _REMEDY)

        for name in (*records[: _MOST_RUNS + 1], *copies):
            archive.extract(name, into / name, count)
    return [into / name for name in records]


def _read(file: Path) -> RunRecord:
    if file.is_file() and file.stat().st_size > _LARGEST_RECORD:
        raise NoxyardError(f"{file} is larger than {size_text(_LARGEST_RECORD)}.", _REMEDY)
    try:
        return RunRecord.read(file)
    except NoxyardError as error:
        raise NoxyardError(
            f"This is not a run record to repeat: {error.message}", _REMEDY
        ) from None


def _chosen(runs: dict[Path, RunRecord], title: str) -> ReportedRun:
    """Choose the newest run of the session `title`. With no title, prefer a run that failed."""
    newest = {run.title: at for at, run in sorted(runs.items(), key=lambda each: each[1].id)}
    wanted = [at for at in newest.values() if title in ("", runs[at].title, runs[at].session)]
    if not wanted:
        raise NoxyardError(
            f"The reports have no run of {title}.", f"They have {', '.join(newest)}."
        )
    failed = [at for at in wanted if runs[at].status != "passed"]
    folder = (failed or wanted)[0]
    record = runs[folder]
    return ReportedRun(record, _inputs(record), folder, [runs[at].title for at in failed[1:]])


class _StoredPlace(msgspec.Struct):
    place: str
    members: list[InputFile]


class _StoredFiles(msgspec.Struct):
    files: tuple[_StoredPlace, ...] = ()


def _inputs(record: RunRecord) -> RecordedInputs:
    try:
        places = decode(record.inputs, _StoredFiles).files
        files = {each.place: each.members for each in places}
        inputs = decode({**record.inputs, "files": files}, RecordedInputs)
        wrong = _why_unsafe(inputs)
    except ValueError as error:
        wrong = str(error)
    if wrong:
        raise NoxyardError(f"The record's inputs are invalid: {wrong}.", "Do not trust it.")
    return inputs


def _why_unsafe(inputs: RecordedInputs) -> str:
    """Return why the listed files are unsafe to unpack, or "" if they are safe."""
    for place, members in inputs.files.items():
        for name in (PurePosixPath(place).name, *(each.name for each in members)):
            if re.search(r"[\\:\0]", name) or {"", ".", ".."} & set(name.split("/")):
                return f"the file {name!r} leads out of its folder"
        if len(members) > MOST_FILES or len(inputs.files) > 10 * MOST_FILES:
            return "it lists too many files"
    return ""


# Choosing the recorded settings and files that apply on this machine.


@dataclass
class _RecordedSettings:
    """Decides for each recorded setting whether it applies here, needs trust or lacks a file.

    A "place" is a path as the record spells it. The record lists the files that each place held.
    """

    reported: ReportedRun
    root: Path
    workdir: Path
    config: Config
    """The user's own settings."""
    own_table: Settings | None
    """The defaults of the session's profile."""
    plan_with: Callable[[Sequence[str]], Plan | None]
    """Makes the session's plan with the given assignments. It returns None if that fails."""
    trust: bool

    applied: list[str] = field(default_factory=list)
    untrusted: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    _copies: dict[str, Path] = field(default_factory=dict)

    def classify(
        self, recorded: dict[str, Any], given: Collection[str], typed: Collection[str]
    ) -> None:
        """Classify each recorded setting.

        `given` are the keys that were not at their defaults in that run. `typed` are the keys on
        this command line, which win over the record.
        """
        plan_checks: dict[str, Callable[[Plan], bool]] = {}
        if (build := recorded.get("builds.chosen")) and "builds" not in typed:
            self._choose_build(str(build))
        for key, value in recorded.items():
            kind, here = self._local_setting(key)
            if kind is None:
                self.differences += [f"{key} is not applied here."] if key in given else []
            elif any(key == each or key.startswith(f"{each}.") for each in map(normal, typed)):
                self.differences += [f"{key} is as you set it."] if value != here else []
            elif MASK in "".join(texts(value)):
                self.differences.append(f"{key} held a secret, so it is as set here.")
            elif test := self._classify_one(key, kind, value, here, key in given):
                plan_checks[assignment(key, value, self._local_text)] = test
        self.applied += plan_checks
        plan = self.plan_with(self.applied) if plan_checks else None
        self.untrusted += [each for each, test in plan_checks.items() if not (plan and test(plan))]

    def _choose_build(self, name: str) -> None:
        """Choose the user's own build of that name, so that the settings it has need no trust."""
        try:
            self.config = self.config.choosing(load_table("builds"), name)
        except NoxyardError:
            self.applied.append(assignment("builds.by_name", {name: {}}))

    def _classify_one(
        self, key: str, kind: Any, value: Any, here: Any, given: bool
    ) -> Callable[[Plan], bool] | None:
        """Apply or reject one setting. If its safety depends on the plan, return that check."""
        entries = [place for place in texts(value) if place in self.reported.inputs.files]
        changed = [place for place in entries if not self.is_here(place)]
        if value == here and not changed:
            return None
        if lost := [place for place in changed if not self._unpack(place)]:
            names = [name for place in lost for name in self._not_stored(place)]
            self.missing.append(
                f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not in the reports. "
                f"Pass --set {key}=PATH. Reports hold the small files that git tracks, "
                "and those in the job's runs.copy_inputs."
            )
            return None
        text = assignment(key, value, self._local_text)
        if (self.trust and (given or changed)) or is_plain(key, kind, value):
            self.applied.append(text)
        elif _takes_input_files(key, kind) and entries == texts(value):
            names = [each.name for place in entries for each in self.reported.inputs.files[place]]
            names += [
                place for place in entries if not names or Path(self._local_text(place)).is_file()
            ]
            # If the setting names a script here, a stranger's text file would be run in its place.
            names += [each for each in texts(here) if PurePosixPath(each).suffix]
            if not all(map(is_data, names)):
                self.untrusted.append(text)
            elif is_a_teams(key):
                paths = [Path(self._local_text(place)) for place in entries]
                return lambda plan: not _runs_any(plan, paths)
            else:
                self.applied.append(text)
        elif _are_words(key, kind, value):
            return lambda plan: self._reaches_only_gates(plan, text)
        elif given or changed:
            self.untrusted.append(text)
        else:
            self.differences.append(f"{key} is set here, and was not there.")
        return None

    def _reaches_only_gates(self, plan: Plan, text: str) -> bool:
        """Return whether an assignment changes nothing in the plan but its gates."""
        without = self.plan_with([each for each in self.applied if each != text])
        return without is not None and _differ_only_in_gates(plan, without)

    def _local_setting(self, key: str) -> tuple[Any, Any]:
        """Return a setting's type and its value here. The type is None if it is never applied."""
        name = key.partition(".")[0]
        if name not in table_names():
            return None, None
        own = self.own_table
        defaults = own if own and own._table == name else load_table(name)()
        kind = dict(leaves(type(defaults), name)).get(key)
        if kind is None or not belongs_to_the_run(key):
            return None, None
        return kind, portable(typed_values(self.config.apply(defaults))[key], self.root)

    def _local_text(self, text: str) -> str:
        """Return a recorded text with a recorded path replaced by its copy or its path here."""
        if text in self._copies:
            return str(self._copies[text])
        return str(self.root / text[len(ROOT) + 1 :]) if text.startswith(f"{ROOT}/") else text

    def is_here(self, place: str) -> bool:
        """Return whether a place holds the recorded files. A large file is compared by size."""
        path, members = Path(self._local_text(place)), self.reported.inputs.files[place]
        if not self.trust and not (place.startswith(f"{ROOT}/") and ".." not in path.parts):
            return False
        return path.exists() and all(_is_same(path.parent / each.name, each) for each in members)

    def _not_stored(self, place: str) -> list[str]:
        """Return the files of a place that the reports have no copy of."""
        members, folder = self.reported.inputs.files[place], PurePosixPath(place).parent
        paths = [str(folder / each.name) for each in members if self.reported.content(each) is None]
        return [path.removeprefix(f"{ROOT}/") for path in paths or [place]]

    def _unpack(self, place: str) -> bool:
        """Write the stored copies of a place's files. Return False if the reports lack one."""
        members = self.reported.inputs.files[place]
        contents = {each.name: self.reported.content(each) for each in members}
        if not members or None in contents.values():
            return False
        digest = digest_of(list(map(msgspec.structs.asdict, members)))
        folder = self.workdir / "state" / f"reproduce-{digest[:10]}"
        local.mark_as_ours(folder)
        for name, data in contents.items():
            write_atomically(folder / name, data or b"")
        self._copies[place] = folder / PurePosixPath(place).name
        return True


def _is_same(file: Path, recorded: InputFile) -> bool:
    same_size = file.is_file() and file.stat().st_size == recorded.size
    return same_size and (not recorded.sha256 or sha256_file(file) == recorded.sha256)


# These rules say what any record may set. Everything else needs `reproduce.trust`.


def kinds_in(kind: Any) -> set[Any]:
    """Return the types of the values in a setting, through lists, mappings and `| None`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is None or origin is Literal:
        return {origin or kind} - {type(None), ...}
    values = inner[1:] if origin.__name__ == "Mapping" else inner
    return {found for each in values for found in kinds_in(each)}


def is_plain(key: str, kind: Any, value: Any) -> bool:
    """Return whether a value is a number, a switch, a choice, or text that its table allows."""
    if isinstance(value, dict) and not all(re.fullmatch(r"\w[\w./:-]*", name) for name in value):
        return False
    if kinds_in(kind) <= {bool, int, float, Literal}:
        return True
    form = declared_for(key).texts.get(key.partition(".")[2], getattr(kind, "plain_form", None))
    return form is not None and all(re.fullmatch(form, each) for each in texts(value))


def _are_words(key: str, kind: Any, value: Any) -> bool:
    """Return whether a value is plain text in a team's setting, with no path, URL or option."""
    words = all(re.fullmatch(r"(\w[\w ,.'!?-]*)?", each) for each in texts(value))
    return is_a_teams(key) and kinds_in(kind) == {str} and not isinstance(value, dict) and words


def _differ_only_in_gates(one: Plan, other: Plan) -> bool:
    def without_gates(plan: Plan) -> list[Step]:
        steps = (step for step in plan.steps.values() if not step.action.only_judges)
        return [dataclasses.replace(step, check=None) for step in steps]

    return without_gates(one) == without_gates(other)


def _takes_input_files(key: str, kind: Any) -> bool:
    declared = key.partition(".")[2] in declared_for(key).files
    return kinds_in(kind) == {Path} and (is_a_teams(key) or declared)


def _runs_any(plan: Plan, paths: Collection[Path]) -> bool:
    """Return whether the plan installs, imports, builds from or starts one of these files."""
    refs = (ref for step in plan.steps.values() for ref in stand_ins(action_of(step).code()))
    roots = (ref.root.path for ref in refs if isinstance(ref, Ref) and ref.root.path)
    return any(root.is_relative_to(path) for root in roots for path in paths)


# The session.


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
        with _open_reports(cfg, call.inputs.workdir) as reported:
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
        self.replay = _RecordedSettings(reported, *own, self._plan_with, trust)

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
