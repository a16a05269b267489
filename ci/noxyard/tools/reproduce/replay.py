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

# Works out the options that give a recorded run's settings and files on this machine.


@dataclass
class Replay:
    """Sorts a record's settings into those that apply, and those that need trust or a file."""

    reported: Reported
    root: Path
    workdir: Path
    config: Config
    """This desk's own settings."""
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
        """`typed` are the keys that the user has set on this command line, which win."""
        on_trial: dict[str, Callable[[Plan], bool]] = {}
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

    def _sort_one(
        self, key: str, kind: Any, value: Any, here: Any, given: bool
    ) -> Callable[[Plan], bool] | None:
        """Returns what the plan must pass, for a value that is harmless only in some plans."""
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
        elif takes_input_files(key, kind) and entries == texts(value):
            names = [each.name for place in entries for each in self.reported.inputs.files[place]]
            names += [place for place in entries if not names or Path(self._place(place)).is_file()]
            # A setting that names a script here is no place for a stranger's text file.
            names += [each for each in texts(here) if PurePosixPath(each).suffix]
            if not all(map(is_data, names)):
                self.untrusted.append(text)
            elif is_a_teams(key):
                paths = [Path(self._place(place)) for place in entries]
                return lambda plan: not runs_any(plan, paths)
            else:
                self.applied.append(text)
        elif are_words(key, kind, value):
            return lambda plan: self._reaches_only_gates(plan, text)
        elif given or changed:
            self.untrusted.append(text)
        else:
            self.differences.append(f"{key} is set here, and was not there.")
        return None

    def _reaches_only_gates(self, plan: Plan, text: str) -> bool:
        without = self.plan_with([each for each in self.applied if each != text])
        return without is not None and differ_only_in_gates(plan, without)

    def _here(self, key: str) -> tuple[Any, Any]:
        """The setting's type and its value at this desk; no type for one that is never applied."""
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
        if text in self._copies:
            return str(self._copies[text])
        return str(self.root / text[len(ROOT) + 1 :]) if text.startswith(f"{ROOT}/") else text

    def is_here(self, place: str) -> bool:
        """Whether this desk has the recorded files at their place. Large ones go by their size."""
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
        members = self.reported.inputs.files[place]
        contents = {each.name: self.reported.content(each) for each in members}
        if not members or None in contents.values():
            return False
        folder = self.workdir / "state" / f"reproduce-{digest_of(list(map(vars, members)))[:10]}"
        ownership.mark_as_ours(folder)
        for name, data in contents.items():
            write_atomically(folder / name, data or b"")
        self._copies[place] = folder / PurePosixPath(place).name
        return True


def _is_same(file: Path, recorded: InputFile) -> bool:
    same_size = file.is_file() and file.stat().st_size == recorded.size
    return same_size and (not recorded.sha256 or sha256_file(file) == recorded.sha256)


# Opens a run's record and its input files: in a zip, a folder or the work folder.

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


@dataclass(frozen=True)
class InputFile:
    name: str
    """Its path from the folder that holds the entry's `place`."""
    size: int
    sha256: str
    """Empty for a file that was too large, or held a secret."""


@dataclass(frozen=True)
class RecordedInputs:
    """A record's `inputs`, which docs/reproduce.md explains."""

    python: str = ""
    wheel: str | None = None
    commit: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[InputFile]] = field(default_factory=dict)
    fetch: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Reported:
    record: RunRecord
    inputs: RecordedInputs
    folder: Path
    other_failures: list[str]

    def content(self, file: InputFile) -> bytes | None:
        """The stored copy; None when the reports have none."""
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
    """Only the records and the input files: the logs may be large."""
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
    for place, members in inputs.files.items():
        for name in (PurePosixPath(place).name, *(each.name for each in members)):
            if re.search(r"[\\:\0]", name) or {"", ".", ".."} & set(name.split("/")):
                return f"the file {name!r} leads out of its folder"
        if len(members) > MOST_FILES or len(inputs.files) > 10 * MOST_FILES:
            return "it lists too many files"
    return ""


# The allow-lists: what a stranger's record may set unasked. All else needs `reproduce.trust`.


def kinds_in(kind: Any) -> set[Any]:
    """The types of the values in a setting, through lists, mappings and `| None`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is None or origin is Literal:
        return {origin or kind} - {type(None), ...}
    values = inner[1:] if origin.__name__ == "Mapping" else inner
    return {found for each in values for found in kinds_in(each)}


def is_plain(key: str, kind: Any, value: Any) -> bool:
    """A number, a switch or a choice; or a built-in setting's text, in a harmless form."""
    if isinstance(value, dict) and not all(re.fullmatch(r"\w[\w./:-]*", name) for name in value):
        return False
    if kinds_in(kind) <= {bool, int, float, Literal}:
        return True
    form = declared_for(key).texts.get(key.partition(".")[2])
    return form is not None and all(re.fullmatch(form, each) for each in texts(value))


def are_words(key: str, kind: Any, value: Any) -> bool:
    """A team's text that names no path, URL or option. It is plain if it reaches only gates."""
    words = all(re.fullmatch(r"(\w[\w ,.'!?-]*)?", each) for each in texts(value))
    return is_a_teams(key) and kinds_in(kind) == {str} and not isinstance(value, dict) and words


def differ_only_in_gates(one: Plan, other: Plan) -> bool:
    def without_gates(plan: Plan) -> list[Step]:
        steps = (step for step in plan.steps.values() if not step.action.only_judges)
        return [dataclasses.replace(step, check=None) for step in steps]

    return without_gates(one) == without_gates(other)


def takes_input_files(key: str, kind: Any) -> bool:
    declared = key.partition(".")[2] in declared_for(key).files
    return kinds_in(kind) == {Path} and (is_a_teams(key) or declared)


def runs_any(plan: Plan, paths: Collection[Path]) -> bool:
    """Whether the plan installs, imports, builds an image from or starts one of these files."""
    refs = (ref for step in plan.steps.values() for ref in stand_ins(action_of(step).code()))
    roots = (ref.root.path for ref in refs if isinstance(ref, Ref) and ref.root.path)
    return any(root.is_relative_to(path) for root in roots for path in paths)
