"""The local store keeps steps' outputs by key, tracks which runs use them, and prunes them.

Each attempt at a step writes to a new folder, which never moves and is never rewritten. So one run
can read an output while another makes the next. An entry, committed by rename, maps a key to its
folder.

A work or cache folder may hold a user's files too. Nothing is removed, or left out of a key, unless
a marker file or a record shows that noxyard made it.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from noxyard.core import frozen
from noxyard.core.facts import Facts
from noxyard.core.files import GIB, Lock, file_name, read_own_json, remove_tree, write_json
from noxyard.core.records import MANIFEST_NAME, readable_runs
from noxyard.core.store.hashing import Hasher, digest_of
from noxyard.core.text import decode, field_values, with_and
from noxyard.core.verdict import Verdict, prepare_verdict
from noxyard.errors import NoxyardError

RUNNER = "the runner"


@frozen
class Key:
    """A step's cache key. It is a digest of everything that can change the step's result."""

    parts: dict[str, str]
    """The digests of its parts. Each name completes the sentence "... changed"."""
    signatures: dict[str, str] = field(default_factory=dict)
    """The inputs' `stat` results, which reveal a write during the step. The digest omits them."""
    modules: frozenset[str] = frozenset()
    """The project's own modules from which the step's functions and values come."""

    @cached_property
    def digest(self) -> str:
        return digest_of(sorted(self.parts.items()))

    def changes(self, before: Mapping[str, str]) -> str:
        names = [
            name for name in {**self.parts, **before} if self.parts.get(name) != before.get(name)
        ]
        if RUNNER in names:  # A new runner changes the image and the programs too.
            return f"{RUNNER} changed"
        more = [f"{len(names) - 3} more"] if len(names) > 3 else []
        return f"{with_and([*names[:3], *more])} changed"


FORMAT = 1
ATTEMPT = re.compile(r"[0-9a-f]{12}")
"""The name of an attempt's folder. Its scratch and pictures folders add a suffix to it."""


@frozen
class CacheEntry:
    key: str
    parts: dict[str, str]
    """The key's parts, so that a later run can say which of them changed."""
    attempt: str
    """The name of the output's folder."""
    digest: str
    """The output folder's digest, to notice when it has been changed."""
    identity: str
    """The digest that stands for this output in later steps' keys."""
    verdict: Verdict | None = None
    warnings: list[str] = field(default_factory=list)
    found: dict[str, str] = field(default_factory=dict)
    """The inputs that were discovered as the step ran. A change in one invalidates the entry."""
    obstacle: str = ""
    """Why the step's file accesses cannot be traced; empty if they can."""
    lineage: str = ""
    """A digest of the step's changes to a kept folder, such as a build tree."""
    made_by: dict[str, Any] = field(default_factory=dict)
    """The `run` and `commit` that made the output, and how many `seconds` that took."""
    size: int = 0
    archive: str = ""
    """For an entry from the shared cache, the SHA-256 of its output's archive there."""
    signer: str = ""
    """The public key with which that entry was verified."""
    fetched: bool = True
    """False while the output is only in the shared cache."""
    private: str = ""
    """Why the output, and all that is made from it, stays out of the shared cache."""

    @property
    def recheck_files(self) -> dict[str, str]:
        """The output files that `recheck` reads, in Base64, so that no fetch is needed."""
        files = (name for name in self.found if name.startswith("recheck "))
        return {name.removeprefix("recheck "): self.found[name] for name in files}

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **field_values(self),
            "verdict": self.verdict and self.verdict.to_json(),
        }

    @classmethod
    def from_json(cls, data: Any) -> CacheEntry | None:
        """Return the entry, or None if it is damaged or a newer noxyard wrote it."""
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            return None
        try:
            data = _with_found_inputs(data)
        except (TypeError, ValueError, AttributeError):
            return None
        # A field that this release does not know may restrict the entry's use, as `private` does.
        if "verdict" not in data or data.keys() - {"format", *cls.__dataclass_fields__}:
            return None
        try:
            entry = decode({**data, "verdict": prepare_verdict(data["verdict"])}, cls)
        except ValueError:
            return None
        return entry if ATTEMPT.fullmatch(entry.attempt) else None


def _with_found_inputs(data: dict[str, Any]) -> dict[str, Any]:
    """Convert an entry from a release that listed code and rechecked files apart from `found`."""
    data = dict(data)
    found = {f"recheck {name}": text for name, text in data.pop("rechecked", {}).items()}
    for name, (*place, state) in data.pop("code", {}).items():
        found[f"module {name} {place[0]}" if place else f"package {name.rstrip('=')}"] = state
    return {"found": found, **data}


def pictures_of(output: Path) -> Path:
    """Return the folder of the pictures in a step's verdict."""
    return output.with_suffix(".pictures")


class Store(msgspec.Struct, frozen=True):
    """The outputs in a work or cache folder. A slot is the subfolder for one step's name."""

    base: Path

    def guard(self) -> Lock:
        """Return the lock to hold while claiming a folder, or while checking that no run has."""
        return Lock(self.base / "live" / "guard")

    def slot(self, name: str) -> Path:
        return self.base / "steps" / name

    def new_attempt(self, slot: str) -> Path:
        return self.slot(slot) / os.urandom(6).hex()

    def look_up(self, slot: str, key: str) -> CacheEntry | None:
        entry = CacheEntry.from_json(read_own_json(self._entry_file(slot, key)))
        return entry if entry and entry.key == key else None

    def put(self, slot: str, entry: CacheEntry) -> None:
        write_json(self._entry_file(slot, entry.key), entry.to_json())

    def forget(self, slot: str, key: str) -> None:
        self._entry_file(slot, key).unlink(missing_ok=True)

    def entry_files(self) -> list[Path]:
        files = self.base.glob("steps/*/*.json")
        return [each for each in files if re.fullmatch("[0-9a-f]{24}", each.stem)]

    def _entry_file(self, slot: str, key: str) -> Path:
        return self.slot(slot) / f"{key[:24]}.json"


class LastOutputs:
    """Remembers the last output of each step of a session.

    They explain why a step runs again, serve `--only` and `--shell`, and are never pruned.
    """

    def __init__(self, store: Store, session: str) -> None:
        self._store = store
        self._file = store.base / "last" / f"{file_name(session)}.json"
        self._steps = read_own_json(self._file)
        self._unsaved: dict[str, Any] = {}
        self._next_save = 0.0

    def last(self, step: str) -> CacheEntry | None:
        return CacheEntry.from_json(self._of(step).get("last"))

    def failed(self, step: str) -> str | None:
        """Return the folder name of the step's failed attempt, unless a later attempt passed."""
        attempt = str(self._of(step).get("failed"))
        return attempt if ATTEMPT.fullmatch(attempt) else None

    def failed_key(self, step: str) -> object:
        return self._of(step).get("failed_key")

    def add_pass(self, step: str, entry: CacheEntry) -> None:
        last = self.last(step)
        if last is None or last != entry or self.failed(step):
            self._steps[step] = self._unsaved[step] = {"last": entry.to_json()}
            if time.monotonic() > self._next_save:
                self.save()

    def add_failure(self, step: str, attempt: str, key: str) -> None:
        failure = {"failed": attempt, "failed_key": key}
        self._steps[step] = self._unsaved[step] = self._of(step) | failure
        self.save()

    def attempts(self) -> set[str]:
        """Return the folder names to keep: each step's last output, and its last failed attempt."""
        last = {entry.attempt for step in self._steps if (entry := self.last(step))}
        return last | set(filter(None, map(self.failed, self._steps)))

    def save(self) -> None:
        """Write the pending changes. They are batched, because each write covers every step."""
        if self._unsaved:
            with self._store.guard().held():
                began = time.monotonic()
                changes = {step: self._unsaved.pop(step) for step in list(self._unsaved)}
                write_json(self._file, read_own_json(self._file) | changes)
                self._next_save = began + 50 * (time.monotonic() - began)

    def _of(self, step: str) -> dict[str, Any]:
        found = self._steps.get(step)
        return found if isinstance(found, dict) else {}


class StateLog:
    """Logs the steps that have changed a kept folder. The log is stored inside that folder."""

    def __init__(self, state: Path) -> None:
        self._file = state / ".noxyard-steps.json"

    def lineage(self, step: str) -> str | None:
        """Return the digest of the step's last changes to the folder, if they are still there."""
        return read_own_json(self._file).get(step)

    def keep_only(self, steps: list[str]) -> None:
        known = read_own_json(self._file)
        write_json(self._file, {step: known[step] for step in steps if step in known})

    def add(self, step: str, lineage: str) -> None:
        write_json(self._file, {**read_own_json(self._file), step: lineage})


# Which folders are noxyard's own.

WORK_AREAS = ("artifacts", "last", "latest", "live", "runs", "state", "steps")
CACHE_AREAS = ("folders", "hashes", "live", "sources", "steps")
RUN_ID = r"\d{8}-\d{6}-\d{6}-.+"

_OWN_NAMES = re.compile(
    r"steps/.+/(\.?[0-9a-f]{12}(\.\w+)?|[0-9a-f]{24}\.json|(\w{8}\.)?lock|publish(ing|ed))"
    rf"|(runs|live)/{RUN_ID}|live/(guard|reaper|adopted|seen-\w+)|hashes/[0-9a-f]{{32}}"
    r"|(state|sources)/\.?.+-[0-9a-f]{10}(\.lock)?|folders/\..+\.own"
)


def make_areas(base: Path, areas: Sequence[str], option: str) -> None:
    """Make noxyard's folders in `base`. A `.gitignore` marks each, and hides it from git."""
    try:
        if not (base / "live").exists():
            base.mkdir(parents=True, exist_ok=True)
            empty = not {each.name for each in base.iterdir()} - {"incoming", "results"}
            for folder in [base] if empty else [base / name for name in areas]:
                if empty or not folder.exists():
                    folder.mkdir(exist_ok=True)
                    (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        cause = f"Cannot write to {base}: {error.strerror}."
        raise NoxyardError(cause, f"Choose another {option}.") from None


def own_paths(workdir: Path, cache_dir: Path, projects: Sequence[Path]) -> tuple[str, ...]:
    """Return noxyard's own paths, which keys leave out. They never contain one of `projects`."""
    found: list[Path] = []
    for base, areas in ((workdir, WORK_AREAS), (cache_dir, CACHE_AREAS)):
        if _is_marked_area(base) and not any(each.is_relative_to(base) for each in projects):
            found.append(base)
        else:
            found += (each for name in areas for each in _own_in_area(base, name))
    return tuple(map(str, found))


def mark_as_ours(path: Path) -> None:
    """Mark a folder as made by noxyard. The marker is outside it, since a tool may empty it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _mark_of(path).touch()


def _mark_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.own")


def run_folders(store: Store) -> list[Path]:
    """Return the runs' folders, oldest first."""
    folders = (file.parent for file in store.base.glob("runs/*/run.json"))
    return sorted(each for each in folders if re.fullmatch(RUN_ID, each.name) and _is_real(each))


def output_folders(store: Store) -> Iterator[Path]:
    """Yield the folders of steps' outputs. Each one's pictures folder is removed along with it."""
    for file in store.base.glob("steps/*/.*.own"):
        if ATTEMPT.fullmatch(name := file.stem[1:]):
            yield file.with_name(name)


def locked_folders(store: Store, area: str) -> Iterator[Path]:
    """Yield the build trees or clones in `area` whose lock file shows that a run made them."""
    for lock in store.base.glob(f"{area}/.*-??????????.lock"):
        if _is_real(folder := lock.with_name(lock.stem[1:])):
            yield folder


def tool_folders(cache: Store) -> Iterator[Path]:
    marked = (file.with_name(file.stem[1:]) for file in cache.base.glob("folders/.*.own"))
    return filter(_is_real, marked)


def _is_real(folder: Path) -> bool:
    """Return whether this is a folder and not a link, whose target would not be noxyard's."""
    return folder.is_dir() and not folder.is_symlink()


def _is_marked_area(folder: Path) -> bool:
    ignore = folder / ".gitignore"
    return os.path.isfile(ignore) and ignore.read_bytes().strip() == b"*"  # noqa: PTH113


def _own_in_area(base: Path, name: str) -> Iterator[Path]:
    area = base / name
    if _is_marked_area(area) or not area.exists():
        yield area
        return
    for path in area.glob("*/*" if name == "steps" else "*"):
        recorded = path.suffix == ".json" and name in ("last", "latest") and _is_record(path)
        marked = _mark_of(path).exists() or os.path.isfile(path / MANIFEST_NAME)  # noqa: PTH113
        if recorded or marked or _OWN_NAMES.fullmatch(path.relative_to(base).as_posix()):
            yield path


def _is_record(file: Path) -> bool:
    data = read_own_json(file)
    steps = [each for each in data.values() if isinstance(each, dict)]
    return {"session", "steps"} <= data.keys() or any(
        {"last", "failed"} & each.keys() for each in steps
    )


# A lease lists what a live run uses, so that other runs spare it or clean up after it.


class Lease:
    """A lock that a run holds until it ends, and a file that lists what it uses and starts."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        self.run_id = run_id
        self.file = store.base / "live" / f"{run_id}.lease"
        self._lock_file = self.file.with_suffix(".lock")
        self._lock = Lock(self._lock_file)

    def open(self) -> None:
        with self.store.guard().held():
            self._lock.take()
            self.file.touch()

    def use(self, *folders: Path) -> None:
        """Claim folders before reading them: once this returns, no other run removes them."""
        with self.store.guard().held():
            self._add("use", *folders)

    def make(self, *folders: Path) -> None:
        """Claim new folders, which are removed when the run ends or dies, unless it keeps them."""
        self.use(*folders)
        self._add("make", *folders)

    def keep(self, output: Path) -> None:
        """Let a step's output, and its pictures, outlive the run."""
        mark_as_ours(output)
        self._add("keep", output, pictures_of(output))

    @contextlib.contextmanager
    def container(self) -> Iterator[None]:
        """Note that a container runs. If the block does not end normally, `close` removes it."""
        self._add("started")
        yield
        self._add("removed")

    def close(self, facts: Facts, *, killed: bool = False) -> None:
        """Remove what the run left. If Docker does not answer, leave the lease for a later run."""
        lines = _read(self.file)
        try:
            if killed:
                from noxyard.core.runners.host import end_marked

                end_marked(f"{self.run_id}/")
            verbs = [verb for verb, _ in lines]
            if verbs.count("started") > verbs.count("removed"):
                from noxyard.core.runners import containers

                containers.remove_all(facts, self.run_id)
        except NoxyardError:
            self._lock.release()
            return
        kept = {path for verb, path in lines if verb == "keep"}
        for verb, path in lines:
            if verb == "make" and path not in kept and _inside(path, self.store):
                with contextlib.suppress(OSError):  # Another user's files; pruning tries again.
                    remove_tree(Path(path))
        with self.store.guard().held():
            self.file.unlink(missing_ok=True)
            self._lock.release()
            self._lock_file.unlink(missing_ok=True)

    def _add(self, verb: str, *paths: Path) -> None:
        with self.file.open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines([f"{verb} {path}\n" for path in paths] or [f"{verb} -\n"])


def _read(lease: Path) -> list[tuple[str, str]]:
    try:
        # The last line of a killed run may be cut short, and so name a parent folder.
        lines = lease.read_text("utf-8", "surrogateescape").split("\n")[:-1]
    except FileNotFoundError:
        return []
    return [line.partition(" ")[::2] for line in lines]


def _inside(path: str, store: Store) -> bool:
    """Return whether a path is in this store. A copied work folder has leases that name others."""
    return store.base in Path(path).parents


def _claimed_paths(store: Store) -> set[str]:
    """Return the folders that live runs use. Call this while holding the store's guard."""
    return {path for lease in store.base.glob("live/*.lease") for _, path in _read(lease)}


def any_live(store: Store) -> bool:
    return any(store.base.glob("live/*.lease"))


def reap(store: Store, facts: Facts, own_id: str = "") -> None:
    """Stop and remove what killed runs left behind."""
    if not any(file.stem != own_id for file in store.base.glob("live/*.lock")):
        return
    # A second run must wait until the first has finished stopping processes.
    with Lock(store.base / "live" / "reaper").held():
        for lease in list(_dead(store, own_id)):
            lease.close(facts, killed=True)
            _remove_partial_files(store)


def _dead(store: Store, own_id: str) -> Iterator[Lease]:
    with store.guard().held():
        for file in store.base.glob("live/*.lock"):
            if file.stem != own_id and (lease := Lease(store, file.stem))._lock.take():
                yield lease


def _remove_partial_files(store: Store) -> None:
    import psutil

    for pattern in ("last", "latest", "hashes", "runs/*", "steps/*", "state/*"):
        for file in store.base.glob(f"{pattern}/.*.partial"):
            writer = file.stem.rpartition(".")[2].partition("-")[0]
            if writer.isdigit() and not psutil.pid_exists(int(writer)):
                with contextlib.suppress(OSError):
                    file.unlink()


# Pruning removes old runs, and the least recently used outputs.

_KEPT_ARTIFACT = GIB
"""An artifact up to this size is kept as long as its run, for `--wheel run:ID`."""


def measure(folder: Path) -> tuple[int, float]:
    """Return a folder's size, and when it or anything in it last changed."""
    size, newest = 0, 0.0
    for parent, _, names in os.walk(folder):
        for name in (os.curdir, *names):
            with contextlib.suppress(OSError):
                found = Path(parent, name).lstat()
                size += found.st_size if name != os.curdir else 0
                newest = max(newest, found.st_mtime)
    return size, newest


def remove_unclaimed(store: Store, folders: list[Path]) -> list[Path]:
    """Remove those of noxyard's own folders that no live run uses, and return them."""
    removed, trash = [], store.new_attempt("removed")
    if not folders:
        return []
    with store.guard().held():
        claimed = _claimed_paths(store)
        mark_as_ours(trash)  # If this run is killed, a later one removes it.
        trash.mkdir()
        for number, folder in enumerate(each for each in folders if str(each) not in claimed):
            with contextlib.suppress(OSError):  # Renamed, so that no run finds it half removed.
                if folder.exists():
                    folder.rename(trash / str(number))
                removed.append(folder)
                if (mark := _mark_of(folder)).exists():
                    mark.unlink()
                    if folder.parent.parent.name == "steps":
                        pictures_of(folder).rename(trash / f"{number}.pictures")
    with contextlib.suppress(OSError):
        remove_tree(trash)
        _mark_of(trash).unlink()
    return removed


def forget_missing(store: Store) -> None:
    """Remove the entries whose output folder does not exist."""
    for file in store.entry_files():
        entry = CacheEntry.from_json(read_own_json(file))
        if entry and not file.with_name(entry.attempt).is_dir():
            file.unlink(missing_ok=True)


def prune_runs(store: Store, run_id: str, keep: int) -> None:
    """Keep the newest runs of this run's session."""
    session = run_id.split("-", 3)[3]
    runs = [each for each in run_folders(store) if each.name.split("-", 3)[3] == session]
    remove_unclaimed(store, runs[: -max(1, keep)])


def prune_outputs(store: Store, hasher: Hasher, limit: float, warn: Callable[[str], None]) -> None:
    """Remove the least recently used outputs until the rest fit in `limit` bytes.

    Each session's last outputs always stay, and so do the small artifacts of the runs that remain.
    """
    # The list comes first, so that an output which appears later is never removed.
    with store.guard().held():
        claimed = _claimed_paths(store)
        outputs = [each for each in output_folders(store) if str(each) not in claimed]
    sessions = (LastOutputs(store, file.stem) for file in store.base.glob("last/*.json"))
    last = {name for each in sessions for name in each.attempts()}
    records = readable_runs((run / "run.json" for run in run_folders(store)), warn)
    artifacts = {Path(path).name for each in records for path in each.artifacts.values()}
    entries = {file: CacheEntry.from_json(read_own_json(file)) for file in store.entry_files()}
    keyed = {entry.attempt: (file, entry) for file, entry in entries.items() if entry}

    def size(output: Path) -> int:
        return (keyed[output.name][1].size if output.name in keyed else 0) or measure(output)[0]

    spare = [
        each
        for each in outputs
        if each.name not in last and (each.name not in artifacts or size(each) > _KEPT_ARTIFACT)
    ]
    going = [each for each in spare if each.name not in keyed]
    excess = sum(map(size, set(outputs) - set(going))) - limit
    for output in sorted((each for each in spare if each.name in keyed), key=_last_used):
        if excess > 0:
            excess -= size(output)
            going.append(output)
    gone = {each.name for each in remove_unclaimed(store, going)}
    for output in (each for each in going if each.name in gone):
        hasher.cache_file(output).unlink(missing_ok=True)
    for name, (file, entry) in keyed.items():
        if name in gone or not (entry.fetched or name in last):
            file.unlink(missing_ok=True)


def _last_used(output: Path) -> float:
    with contextlib.suppress(OSError):
        return output.stat().st_mtime_ns
    return 0
