"""The local store: keys, the outputs that are kept under them, and what each session last made.

Each attempt writes to a new folder, which never moves and is not written again, so a run can
read it while another makes the next. An entry, committed by rename, says which folder a key gave.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from noxyard.core import frozen
from noxyard.core.files import Lock, file_name, read_own_json, write_json
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import decode, field_values
from noxyard.core.verdict import Verdict, prepare_verdict

RUNNER = "the runner"


@frozen
class Key:
    """A digest of all that can change a step's result, in named parts."""

    parts: dict[str, str]
    """Digests, each under a name that makes a sentence with "... changed"."""
    signatures: dict[str, str] = field(default_factory=dict)
    """The inputs' `stat` results. They show a write during the step, and are not in the digest."""
    modules: frozenset[str] = frozenset()
    """The team's own modules that the step's functions and values come from."""

    @cached_property
    def digest(self) -> str:
        return digest_of(sorted(self.parts.items()))

    def changes(self, before: Mapping[str, str]) -> str:
        names = [
            name for name in {**self.parts, **before} if self.parts.get(name) != before.get(name)
        ]
        if RUNNER in names:  # The image and the programs follow from that.
            return f"{RUNNER} changed"
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"{', '.join(names[:3])}{more} changed"


FORMAT = 1
ATTEMPT = re.compile(r"[0-9a-f]{12}")
"""An attempt's folder. Its scratch folder and its pictures have the same name, and a suffix."""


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
    """The inputs that the step turned out to have. The entry holds only while they are the same."""
    obstacle: str = ""
    """What the step did that does not work while it is watched."""
    lineage: str = ""
    """The digest that stands for what the step did to a kept folder."""
    made_by: dict[str, Any] = field(default_factory=dict)
    """The `run` and `commit` that made it, and the `seconds` that took."""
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
        """The output's files that the step's `recheck` reads, in Base64. They spare a fetch."""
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
    """Earlier releases kept a function's code, and a recheck's files, in lists of their own."""
    data = dict(data)
    found = {f"recheck {name}": text for name, text in data.pop("rechecked", {}).items()}
    for name, (*place, state) in data.pop("code", {}).items():
        found[f"module {name} {place[0]}" if place else f"package {name.rstrip('=')}"] = state
    return {"found": found, **data}


def pictures_of(output: Path) -> Path:
    """Return the folder of the pictures in a step's verdict."""
    return output.with_suffix(".pictures")


class Store(msgspec.Struct, frozen=True):
    """The outputs in a work folder or a cache folder. A slot holds those of one step's name."""

    base: Path

    def guard(self) -> Lock:
        """Return the lock under which a run claims a folder, or finds that none has."""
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
    """One session's last outputs in a work folder: for reasons, `--only`, `--shell` and pruning."""

    def __init__(self, store: Store, session: str) -> None:
        self._store = store
        self._file = store.base / "last" / f"{file_name(session)}.json"
        self._steps = read_own_json(self._file)
        self._unsaved: dict[str, Any] = {}
        self._next_save = 0.0

    def last(self, step: str) -> CacheEntry | None:
        return CacheEntry.from_json(self._of(step).get("last"))

    def failed(self, step: str) -> str | None:
        """Return the folder of the attempt that failed, if no later one passed."""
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
        """Return the folders to keep: each step's last output, and a failed one."""
        last = {entry.attempt for step in self._steps if (entry := self.last(step))}
        return last | set(filter(None, map(self.failed, self._steps)))

    def save(self) -> None:
        """Write the changes. The file has every step, so a write after each would be quadratic."""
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
    """The steps that a kept folder has been through. The log lies inside, and goes with it."""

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
