"""The local store: it looks up a key, and keeps an output under one.

Each attempt writes to a new folder, which never moves and is not written again, so a run can
read it while another makes the next. An entry, committed by rename, says which folder a key gave.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from noxyard.model.verdict import Verdict
from noxyard.util.files import read_own_json, write_json
from noxyard.util.locks import Lock

FORMAT = 1
ATTEMPT = re.compile(r"[0-9a-f]{12}")
"""An attempt's folder. Its scratch folder and its pictures have the same name, and a suffix."""


@dataclass(frozen=True)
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
    code: dict[str, list[str]] = field(default_factory=dict)
    """The team's code that was loaded when the step ran. The entry holds only while that does."""
    lineage: str = ""
    """The digest that stands for what the step did to a kept folder."""
    made_by: dict[str, Any] = field(default_factory=dict)
    """The `run` and `commit` that made it, and the `seconds` that took."""
    size: int = 0
    archive: str = ""
    """For an entry from the shared cache, the SHA-256 of its output's archive there."""
    signer: str = ""
    """The public key with which that entry was verified."""
    rechecked: dict[str, str] = field(default_factory=dict)
    """The output's files that the step's `recheck` reads, in Base64, so that it needs no fetch."""
    fetched: bool = True
    """False while the output is only in the shared cache."""
    private: str = ""
    """Why the output, and all that is made from it, stays out of the shared cache."""

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, **vars(self), "verdict": self.verdict and self.verdict.to_json()}
        if not self.private:  # Every release can then read what is shared.
            del data["private"]
        return data

    @classmethod
    def from_json(cls, data: Any) -> CacheEntry | None:
        """None unless it is whole: the file may be damaged, or come from elsewhere."""
        try:
            fields = dict(data)
            if fields.pop("format") != FORMAT or not ATTEMPT.fullmatch(fields["attempt"]):
                return None
            verdict = fields.pop("verdict")
            blank = vars(cls("", {}, "", "", ""))
            if any(type(value) is not type(blank[name]) for name, value in fields.items()):
                return None
            return cls(**fields, verdict=Verdict.from_json(verdict) if verdict else None)
        except (KeyError, TypeError, ValueError, AttributeError):
            return None


def pictures_of(output: Path) -> Path:
    """The folder of the pictures in a step's verdict."""
    return output.with_suffix(".pictures")


@dataclass(frozen=True)
class Store:
    """The outputs in a work folder or a cache folder. A slot holds those of one step's name."""

    base: Path

    def guard(self) -> Lock:
        """The lock under which a run claims a folder, or finds that none has."""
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
