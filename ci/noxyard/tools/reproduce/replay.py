"""Opens a recorded run, and works out the options that give its settings and files here."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
import tempfile
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import msgspec

from noxyard.core.actions.base import action_of
from noxyard.core.config import Config, leaves, load_table, normal, table_names
from noxyard.core.files import MIB, sha256_file, size_text, write_atomically
from noxyard.core.network.zips import open_zip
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
from noxyard.core.secrets import MASK
from noxyard.core.settings import Location, Settings
from noxyard.core.steps import Step
from noxyard.core.store import ownership
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import decode
from noxyard.errors import NoxyardError, did_you_mean

_LARGEST_RECORD = 64 * MIB
_MOST_RUNS = 500
_WHAT = "Give the zip of a CI job's reports, its folder, a run.json, or a run's id."


class Reproduce(Settings, table="reproduce", shorthand="run"):
    """Which run `reproduce` repeats. See docs/reproduce.md."""

    run: Location = Location("")
    """A CI job's reports (the zip, or its folder), a `run.json`, or a run's id."""
    session: str = ""
    """Which of the reports' runs, such as `llama2(fp16)`; by default, the first that failed."""
    trust: bool = False
    """Also apply what in that record chooses code to run: commands, images, indexes and URLs."""


class InputFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file that the recorded run read."""

    name: str
    """Its path from the folder that holds the entry's `place`."""
    size: int
    sha256: str
    """Empty for a file that was too large, or held a secret."""


class RecordedInputs(msgspec.Struct, frozen=True):
    """A record's `inputs`, which docs/reproduce.md explains."""

    python: str = ""
    wheel: str | None = None
    commit: str = ""
    settings: dict[str, Any] = {}
    given: list[str] = []
    variables: dict[str, str] = {}
    files: dict[str, list[InputFile]] = {}
    fetch: list[list[str]] = []


@dataclass(frozen=True)
class Reported:
    """A recorded run, opened from its reports."""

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


@contextlib.contextmanager
def open_reports(cfg: Reproduce, workdir: Path) -> Iterator[Reported]:
    """Open the run that `cfg` names: in a zip, a folder, a `run.json` or the work folder."""
    if not cfg.run:
        raise NoxyardError("reproduce.run is not set.", f"{_WHAT[:-1]}: nox -s reproduce -- FILE.")
    path = cfg.run.path or _own_run(workdir, cfg.run)
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            files = [file for depth in range(5) for file in path.glob("*/" * depth + "run.json")]
        elif path.suffix.lower() == ".json":
            files = [path]
        else:
            files = _unpacked(path, Path(scratch))
        if not 0 < len(files) <= _MOST_RUNS:
            raise NoxyardError(f"{path} holds {len(files)} run records.", _WHAT)
        yield _chosen({file.parent: _read(file) for file in files}, cfg.session)


def _own_run(workdir: Path, name: str) -> Path:
    runs = {each.name: each for each in sorted(workdir.glob("runs/*"))}
    if name not in runs:
        raise NoxyardError(f"There is no file or run {name}.", did_you_mean(name, runs) or _WHAT)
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
                raise NoxyardError(f"The records and inputs in {file} are over 512 MiB.", _WHAT)

        for name in (*records[: _MOST_RUNS + 1], *copies):
            archive.extract(name, into / name, count)
    return [into / name for name in records]


def _read(file: Path) -> RunRecord:
    if file.is_file() and file.stat().st_size > _LARGEST_RECORD:
        raise NoxyardError(f"{file} is larger than {size_text(_LARGEST_RECORD)}.", _WHAT)
    try:
        return RunRecord.read(file)
    except NoxyardError as error:
        raise NoxyardError(f"This is not a run record to repeat: {error.message}", _WHAT) from None


def _chosen(runs: dict[Path, RunRecord], title: str) -> Reported:
    """Choose among the newest runs with that title, preferring one that failed."""
    newest = {run.title: at for at, run in sorted(runs.items(), key=lambda each: each[1].id)}
    wanted = [at for at in newest.values() if title in ("", runs[at].title, runs[at].session)]
    if not wanted:
        raise NoxyardError(
            f"The reports have no run of {title}.", f"They have {', '.join(newest)}."
        )
    failed = [at for at in wanted if runs[at].status != "passed"]
    folder = (failed or wanted)[0]
    record = runs[folder]
    return Reported(record, _inputs(record), folder, [runs[at].title for at in failed[1:]])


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
        wrong = _escaping(inputs)
    except ValueError as error:
        wrong = str(error)
    if wrong:
        raise NoxyardError(f"The record's inputs are not sound: {wrong}.", "Do not trust it.")
    return inputs


def _escaping(inputs: RecordedInputs) -> str:
    """Return why the listed files are unsafe to unpack, or nothing if they are safe."""
    for place, members in inputs.files.items():
        for name in (PurePosixPath(place).name, *(each.name for each in members)):
            if re.search(r"[\\:\0]", name) or {"", ".", ".."} & set(name.split("/")):
                return f"the file {name!r} leads out of its folder"
        if len(members) > MOST_FILES or len(inputs.files) > 10 * MOST_FILES:
            return "it lists too many files"
    return ""


# Choosing the recorded settings and files that apply on this machine.


@dataclass
class Replay:
    """Sorts a record's settings into those that apply, and those that need trust or a file."""

    reported: Reported
    root: Path
    workdir: Path
    config: Config
    """The user's own settings."""
    own_table: Settings | None
    """The defaults of the session's profile."""
    plan_with: Callable[[Sequence[str]], Plan | None]
    """The session's plan with these assignments; None when it cannot be made."""
    trust: bool

    applied: list[str] = field(default_factory=list)
    untrusted: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    _copies: dict[str, Path] = field(default_factory=dict)

    def sort(
        self, recorded: dict[str, Any], given: Collection[str], typed: Collection[str]
    ) -> None:
        """Sort each recorded setting. The keys in `typed` are on this command line, and win."""
        on_trial: dict[str, Callable[[Plan], bool]] = {}
        if (build := recorded.get("builds.chosen")) and "builds" not in typed:
            self._choose_build(str(build))
        for key, value in recorded.items():
            kind, here = self._here(key)
            if kind is None:
                self.differences += [f"{key} is not applied here."] if key in given else []
            elif any(key == each or key.startswith(f"{each}.") for each in map(normal, typed)):
                self.differences += [f"{key} is as you set it."] if value != here else []
            elif MASK in "".join(texts(value)):
                self.differences.append(f"{key} held a secret, so it is as set here.")
            elif test := self._sort_one(key, kind, value, here, key in given):
                on_trial[assignment(key, value, self._place)] = test
        self.applied += on_trial
        plan = self.plan_with(self.applied) if on_trial else None
        self.untrusted += [each for each, test in on_trial.items() if not (plan and test(plan))]

    def _choose_build(self, name: str) -> None:
        """Compare with the user's own build of that name. What it sets then needs no trust."""
        try:
            self.config = self.config.choosing(load_table("builds"), name)
        except NoxyardError:
            self.applied.append(assignment("builds.by_name", {name: {}}))

    def _sort_one(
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
        text = assignment(key, value, self._place)
        if (self.trust and (given or changed)) or is_plain(key, kind, value):
            self.applied.append(text)
        elif _takes_input_files(key, kind) and entries == texts(value):
            names = [each.name for place in entries for each in self.reported.inputs.files[place]]
            names += [place for place in entries if not names or Path(self._place(place)).is_file()]
            # A setting that names a script here is no place for a stranger's text file.
            names += [each for each in texts(here) if PurePosixPath(each).suffix]
            if not all(map(is_data, names)):
                self.untrusted.append(text)
            elif is_a_teams(key):
                paths = [Path(self._place(place)) for place in entries]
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
        without = self.plan_with([each for each in self.applied if each != text])
        return without is not None and _differ_only_in_gates(plan, without)

    def _here(self, key: str) -> tuple[Any, Any]:
        """Return a setting's type and its value here. The type is None if it is never applied."""
        name = key.partition(".")[0]
        if name not in table_names():
            return None, None
        defaults = self.defaults(name)
        kind = dict(leaves(type(defaults), name)).get(key)
        if kind is None or not belongs_to_the_run(key):
            return None, None
        return kind, portable(typed_values(self.config.apply(defaults))[key], self.root)

    def defaults(self, table: str) -> Settings:
        own = self.own_table
        return own if own and own._table == table else load_table(table)()

    def _place(self, text: str) -> str:
        """Return what a recorded text means here: an unpacked copy, a path, or itself."""
        if text in self._copies:
            return str(self._copies[text])
        return str(self.root / text[len(ROOT) + 1 :]) if text.startswith(f"{ROOT}/") else text

    def is_here(self, place: str) -> bool:
        """Return whether the recorded files are at their place. Large ones go by their size."""
        path, members = Path(self._place(place)), self.reported.inputs.files[place]
        if not self.trust and not (place.startswith(f"{ROOT}/") and ".." not in path.parts):
            return False
        return path.exists() and all(_is_same(path.parent / each.name, each) for each in members)

    def _not_stored(self, place: str) -> list[str]:
        """Name the files of a recorded place that the reports have no copy of."""
        members, folder = self.reported.inputs.files[place], PurePosixPath(place).parent
        paths = [str(folder / each.name) for each in members if self.reported.content(each) is None]
        return [path.removeprefix(f"{ROOT}/") for path in paths or [place]]

    def _unpack(self, place: str) -> bool:
        """Write the stored copies of a place's files. Return False if the reports lack one."""
        members = self.reported.inputs.files[place]
        contents = {each.name: self.reported.content(each) for each in members}
        if not members or None in contents.values():
            return False
        folder = (
            self.workdir
            / "state"
            / f"reproduce-{digest_of(list(map(msgspec.structs.asdict, members)))[:10]}"
        )
        ownership.mark_as_ours(folder)
        for name, data in contents.items():
            write_atomically(folder / name, data or b"")
        self._copies[place] = folder / PurePosixPath(place).name
        return True


def _is_same(file: Path, recorded: InputFile) -> bool:
    same_size = file.is_file() and file.stat().st_size == recorded.size
    return same_size and (not recorded.sha256 or sha256_file(file) == recorded.sha256)


# The allow-lists: what a stranger's record may set unasked. All else needs `reproduce.trust`.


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
    """Return whether this is a team's text that names no path, URL or option."""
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
