"""Opens a recorded run from its reports: a CI job's zip, a folder, a run.json or a run's id."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from noxyard.catalog import nox_call
from noxyard.core.files import MIB, size_text
from noxyard.core.network.zips import open_zip
from noxyard.core.provenance import (
    INPUTS_FOLDER,
    LARGEST_FILE,
    MOST_FILES,
)
from noxyard.core.records import RunRecord
from noxyard.core.run import Invocation
from noxyard.core.settings import Location, Settings, absolute
from noxyard.core.text import decode
from noxyard.errors import NoxyardError, did_you_mean

_LARGEST_RECORD = 64 * MIB
_MOST_RUNS = 500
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
def open_reports(cfg: Reproduce, workdir: Path) -> Iterator[ReportedRun]:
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
