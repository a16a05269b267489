"""Stores results in a folder, with a CSV and a JSON note for each run, and shares them by git."""

from __future__ import annotations

import json
import platform
import random
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import Any

from noxyard.core.files import read_own_json, read_text, write_atomically, write_json
from noxyard.core.network.git import Git, GitError, checked_ref, checked_url, checkout_origin
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError
from noxyard.ort.bench.detail import BenchCase, Reader

FORMAT = 1
RESULT = "migraphx-result-detail-"
ACCEPTED = "migraphx-accepted-"

_NAME = re.compile(
    rf"({RESULT}|{ACCEPTED})(\d{{4}}(?:-\d\d){{4}})(?:-(\d{{1,6}}))?\.(csv|json)", re.I | re.A
)
_ESSENTIAL = {RESULT: ".csv", ACCEPTED: ".json"}
_DAMAGED_SHOWN = 10


@dataclass(frozen=True, order=True)
class ResultName:
    """A run's minute, and its number among the entries of that minute."""

    minute: str
    number: int = 1
    prefix: str = RESULT

    @classmethod
    def of_file(cls, file: str) -> ResultName | None:
        match = _NAME.fullmatch(file)
        return cls(match[2], int(match[3] or 1), match[1].lower()) if match else None

    @classmethod
    def at(cls, time: datetime, prefix: str = RESULT) -> ResultName:
        """Return the name for `time` in UTC, so that runs from any time zone sort in order."""
        return cls(f"{time.astimezone(timezone.utc):%Y-%m-%d-%H-%M}", 1, prefix)

    def __str__(self) -> str:
        return self.minute if self.number == 1 else f"{self.minute}-{self.number}"

    def file(self, suffix: str) -> str:
        return f"{self.prefix}{self}{suffix}"

    def from_here(self) -> Iterator[ResultName]:
        """Yield this name, and then each later name of the same minute."""
        return (ResultName(self.minute, number, self.prefix) for number in count(self.number))


Entry = dict[str, Path]
"""The files of one run or acceptance, by their suffix in lower case."""


@dataclass(frozen=True)
class StoredRun:
    name: ResultName
    latencies: dict[BenchCase, float]
    note: dict[str, Any]

    @property
    def hardware(self) -> object:
        """The hardware in the run's note, or None. Runs on equal hardware are comparable."""
        return self.note.get("hardware") or None

    @property
    def busy(self) -> str:
        """A description of the other load on the machine, or "" if the run was not marked busy."""
        return str(self.note.get("busy") or "")

    @property
    def load(self) -> float:
        """The largest share of the CPU or the GPU that other work took, or 0 if it is unknown."""
        load = self.note.get("load")
        shares = load.values() if isinstance(load, dict) else ()
        return max((each for each in shares if isinstance(each, int | float)), default=0)


@dataclass(frozen=True)
class History:
    runs: list[StoredRun]
    """The runs, oldest first."""
    accepted: set[tuple[BenchCase, str]]
    """Each accepted level, as its case in `folded` form and the name of its first run."""


def entries(folder: Path) -> dict[ResultName, Entry]:
    """Return the files of each run and acceptance in a folder."""
    found: dict[ResultName, Entry] = {}
    for path in _listing(folder):
        if name := ResultName.of_file(path.name):
            other = found.setdefault(name, {}).setdefault(path.suffix.lower(), path)
            if other != path:
                raise NoxyardError(f"{other} and {path.name} name the same run.", "Rename one.")
    # A note alone belongs to a run that is being stored, or whose CSV was taken out.
    return {name: files for name, files in found.items() if _ESSENTIAL[name.prefix] in files}


def add(folder: Path, wanted: ResultName, note: str, table: bytes | None = None) -> ResultName:
    """Add an entry under the first free name of its minute."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = {ResultName.of_file(path.name) for path in _listing(folder)}
        for name in (name for name in wanted.from_here() if name not in taken):
            try:
                (folder / name.file(".json")).touch(exist_ok=False)  # Only one process succeeds.
            except FileExistsError:
                continue
            write_atomically(folder / name.file(".json"), note)
            if table is not None:
                write_atomically(folder / name.file(".csv"), table)
            break
    except OSError as error:
        raise NoxyardError(
            f"Cannot write to {folder}: {error.strerror}.", "Set bench.results to another folder."
        ) from None
    return name


def misnamed_files(folder: Path) -> list[Path]:
    """Return the files that look like results but are not read, such as a copy or a workbook."""
    return [
        path
        for path in _listing(folder)
        if path.name.lower().startswith(RESULT) and not ResultName.of_file(path.name)
    ]


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise NoxyardError(
            f"Cannot list {folder}: {error.strerror}.", "bench.results must name a folder."
        ) from None


def read(found: Mapping[ResultName, Entry]) -> History:
    """Read every entry. Raise one error that names all the damaged files."""
    reader, history, damaged = Reader(), History([], set()), []
    for name in sorted(found, reverse=True):  # The newest spelling of a model is the one shown.
        files = found[name]
        try:
            note = _read_note(files[".json"]) if ".json" in files else {}
            if name.prefix == ACCEPTED:
                history.accepted.update(_levels(files[".json"], note))
            else:
                history.runs.append(StoredRun(name, reader.latencies(files[".csv"]), note))
        except NoxyardError as error:
            damaged.append(error)
    if damaged:
        lines = [error.message for error in damaged[:_DAMAGED_SHOWN]]
        if len(damaged) > _DAMAGED_SHOWN:
            lines.append(f"{len(damaged) - _DAMAGED_SHOWN} more files are damaged.")
        raise NoxyardError("\n".join(lines), damaged[0].remedy)
    history.runs.reverse()
    return history


def acceptance(levels: Iterable[tuple[BenchCase, ResultName]]) -> str:
    """Return the text of a file that accepts each case's level, from the given run onwards."""
    listed = [{"from_run": str(name), "case": case._asdict()} for case, name in levels]
    return json.dumps({"format": FORMAT, "levels": listed}, indent=2) + "\n"


def _levels(path: Path, note: dict[str, Any]) -> set[tuple[BenchCase, str]]:
    try:
        return {(BenchCase(**each["case"]).folded, each["from_run"]) for each in note["levels"]}
    except (KeyError, TypeError, AttributeError):
        raise NoxyardError(
            f"{path} does not list accepted levels.", "Restore it, or remove it and accept again."
        ) from None


def _read_note(path: Path) -> dict[str, Any]:
    remedy = "Repair the file, or remove it."
    try:
        note = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        raise NoxyardError(f"{path}, line {line}: this is not valid JSON.", remedy) from None
    if not isinstance(note, dict) or not isinstance(note.get("format"), int):
        raise NoxyardError(f'{path}, line 1: "format" is missing or not a whole number.', remedy)
    if note["format"] > FORMAT:
        raise NoxyardError(f"{path} was written by a newer noxyard.", "Upgrade noxyard.")
    return note


# The note that is stored beside a result: its machine, versions and commits.

_CPU_INFO = Path("/proc/cpuinfo")
_AMD_GPUS = Path("/sys/class/kfd/kfd/topology/nodes")


@dataclass(frozen=True)
class Provenance:
    """The time, machine and sources of a run. The paths are references until the step runs."""

    time: str
    machine: str
    cpus: int
    nvidia_gpus: tuple[str, ...]
    image: Any = None
    checkout: Any = None


def describe_run(
    origin: Provenance, found: Sequence[Path], versions: dict[str, str]
) -> dict[str, Any]:
    """Return a run's note. `found` are the JSON files with its steps' versions and commits."""
    note: dict[str, Any] = {
        "format": FORMAT,
        "time": origin.time,
        "host": platform.node(),
        "hardware": {"name": origin.machine} if origin.machine else _hardware(origin),
        "versions": dict(versions),
        "commit": None,
    }
    for facts in map(read_own_json, found):
        note["versions"] |= facts.pop("versions", {})
        note |= facts
    if origin.checkout:
        note["commit"] = describe_commit(origin.checkout) or note["commit"]
    if origin.image:
        image = read_own_json(origin.image)
        note["image"] = {"tag": image.get("tag"), "id": image.get("id")}
    return note


def describe_load(files: Sequence[Path], busy_above: float) -> dict[str, Any]:
    """Return a note's `load` and `busy`, from each step's record of other work on the machine."""
    found = [read_own_json(file) for file in files]
    shares = {
        part: max(known)
        for part in ("cpu", "gpu")
        if (known := [round(each[part], 2) for each in found if each.get(part) is not None])
    }
    over = [f"{n:.0%} of the {part.upper()}" for part, n in shares.items() if n > busy_above]
    return {"load": shares, "busy": f"other work took {' and '.join(over)}" if over else None}


def _hardware(origin: Provenance) -> dict[str, object]:
    """Describe the CPU and the GPUs. The host's name is left out, as CI changes it on each run."""
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", _text(_CPU_INFO), re.MULTILINE)
    return {
        "cpu": " ".join(
            (model[1] if model else platform.processor() or platform.machine()).split()
        ),
        "cores": origin.cpus,
        "gpus": sorted([*origin.nvidia_gpus, *amd_gpus(_AMD_GPUS)]),
    }


def amd_gpus(nodes: Path) -> list[str]:
    """List the GPUs in the kernel driver's topology. A node without SIMD units is a CPU."""
    gpus = []
    for file in nodes.glob("*/properties"):
        numbers = {
            key: int(n) for key, n in re.findall(r"^(\w+) (\d+)$", _text(file), re.MULTILINE)
        }
        if numbers.get("simd_count"):
            gpus.append(f"AMD {numbers.get('device_id', 0):#06x}, {numbers['simd_count']} SIMDs")
    return gpus


def describe_commit(folder: Path) -> str | None:
    """Return the checked-out commit, with `-dirty` if files differ, or None if there is none."""
    found = checkout_origin(folder)
    return f"{found['commit']}-dirty" if found["dirty"] else found["commit"]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


# The git repository through which machines share their results.

_ATTEMPTS = 12
_PUSHED_FILE = ".noxyard-pushed.json"


@dataclass(frozen=True)
class Remote:
    """A repository, its branch (empty for the default one), and the folder of the history."""

    url: str
    branch: str
    folder: str


class Clone:
    """A throwaway clone of the branch's tip. The repository may be empty, or lack the branch."""

    def __init__(self, remote: Remote, folder: Path, token: str | None) -> None:
        folder.mkdir(parents=True)
        self.root, self.history = folder, folder / remote.folder
        url = checked_url(remote.url)
        self.git = Git(folder, url, token)
        # Files are compared and stored byte for byte, and a link must not lead a write elsewhere.
        config = ("--config=core.autocrlf=false", "--config=core.symlinks=false")
        self.git("clone", "--quiet", "--depth=1", "--no-tags", "--origin=origin", *config, url, ".")
        default = self.git("symbolic-ref", "--short", "HEAD")
        self._ref = f"refs/heads/{checked_ref(remote.branch or default)}"
        self._tip = ""
        self._catch_up()

    def publish(self, ctx: Context, message: str, change: Callable[[], None]) -> bool:
        """Commit what `change` writes, and push it. Return False if that changed nothing.

        If someone else has pushed first, `change` is called again on top of their commit.
        """
        for key, value in (("user.name", "noxyard"), ("user.email", "noxyard@localhost")):
            self.git("config", key, self.git("config", "--default", value, key))
        for attempt in range(_ATTEMPTS):
            change()
            self.git("add", "--all", "--force")
            if not self.git("status", "--porcelain"):
                return False
            self.git("commit", "--quiet", "--message", message)
            try:
                self.git("push", "--quiet", "origin", f"HEAD:{self._ref}")
            except GitError as error:
                ctx.sleep(random.uniform(0, 0.3 * (attempt + 1)))
                if not self._catch_up():
                    raise error from None
                ctx.log("Another run pushed first. Trying again on top of it.")
            else:
                return True
        raise NoxyardError(f"Other runs pushed first {_ATTEMPTS} times in a row.")

    def _catch_up(self) -> bool:
        """Check out the branch's tip. Return False if it has not moved."""
        tip = self.git("ls-remote", "origin", self._ref).partition("\t")[0]
        if tip in ("", self._tip):
            return False
        self.git("fetch", "--quiet", "--depth=1", "--no-tags", "origin", self._ref)
        self.git("checkout", "--quiet", "--force", "--detach", "FETCH_HEAD")
        self._tip = self.git("rev-parse", "HEAD")
        return True


class Outbox:
    """The entries of a local folder that have not been pushed to a remote yet.

    Pushed entries are remembered, so that a file which the team then repairs or removes does not
    come back.
    """

    def __init__(self, folder: Path, remote: Remote) -> None:
        self._file = folder / _PUSHED_FILE
        self._key = f"{remote.url} {remote.branch} {remote.folder}"
        pushed = set(self._pushed().get(self._key, ()))
        self.entries = {
            name: files for name, files in entries(folder).items() if name.file("") not in pushed
        }

    def _pushed(self) -> dict[str, list[str]]:
        return dict(read_own_json(self._file).get("pushed", {}))

    def mark_pushed(self) -> None:
        pushed = self._pushed()
        names = {*pushed.get(self._key, ()), *(name.file("") for name in self.entries)}
        write_json(self._file, {"format": 1, "pushed": {**pushed, self._key: sorted(names)}})


def _shared_names(
    own: dict[ResultName, Entry], shared: dict[ResultName, Entry]
) -> dict[ResultName, ResultName]:
    """Return the name that each local entry has in the shared folder, or will get there."""
    places: dict[ResultName, ResultName] = {}
    taken: set[ResultName] = set()
    for name in sorted(own):
        for candidate in name.from_here():
            if candidate not in taken and _same(own[name], shared.get(candidate, own[name])):
                places[name] = candidate
                taken.add(candidate)
                break
    return places


def copy_entries(own: dict[ResultName, Entry], folder: Path) -> dict[ResultName, ResultName]:
    """Copy entries to a clone's folder without overwriting any, and return their names there."""
    shared = entries(folder)
    places = _shared_names(own, shared)
    folder.mkdir(parents=True, exist_ok=True)
    for name, there in places.items():
        if there not in shared:
            # A run whose CSV was removed may have left its note under this name.
            (folder / there.file(".json")).unlink(missing_ok=True)
            for suffix, path in own[name].items():
                shutil.copyfile(path, folder / there.file(suffix))
    return places


def _same(one: Entry, other: Entry) -> bool:
    def content(files: Entry) -> dict[str, bytes]:
        # The repository's attributes may make git change line ends.
        return {suffix: path.read_bytes().replace(b"\r", b"") for suffix, path in files.items()}

    return one is other or content(one) == content(other)
