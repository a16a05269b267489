"""Stores which wheels `release_check` has approved, and which approvals it has withdrawn."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from noxyard.core.files import read_own_json, read_text, sha256_file, write_atomically
from noxyard.core.records import MANIFEST_NAME, Manifest, RunRecord
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError
from noxyard.ort.release.matrix import find_wheels
from noxyard.ort.release.settings import is_version

SUMS_FILE = "SHA256SUMS"
MANIFEST = "release-manifest.json"
SBOM = "sbom.cdx.json"
# An approval counts only once its manifest is there, so the manifest is copied last.
_FILES = (SUMS_FILE, SBOM, MANIFEST)
_LINE = re.compile(r"(?P<digest>[0-9a-f]{64})\s+\*?(?P<file>.+)", re.IGNORECASE)
_REMEDY = "Name the `release` artifact of release_check, or its SHA256SUMS, in release.approved."


@dataclass(frozen=True)
class Approvals:
    """Stores the verdicts of `release_check` in a work folder. `publish` only reads them.

    The newest approval is the artifact `release`. `approvals/VERSION` keeps an earlier one, and
    `approvals/withdrawn` has a file for each wheel whose last check did not pass, named by its
    digest. So a withdrawal holds for every copy of an approval.
    """

    workdir: Path

    @property
    def _newest(self) -> Path:
        return self.workdir / "artifacts" / "release"

    @property
    def _kept(self) -> Path:
        return self.workdir / "approvals"

    def find(self, version: str, dist: Path | None) -> Path | None:
        """Return the SHA256SUMS that approves this version, from the work folder or from `dist`."""
        beside = [each.parent for each in sorted(dist.rglob(MANIFEST))] if dist else []
        # The outputs of old steps hold the same files.
        beside = [each for each in beside if self.workdir / "steps" not in each.parents]
        for folder in (self._newest, self._kept / version, *beside):
            if version and _approved_version(folder) == version:
                return folder / SUMS_FILE
        return None

    def withdrawn(self) -> set[str]:
        """Return the digests of the wheels whose last `release_check` did not pass."""
        found = {each.name for each in (self._kept / "withdrawn").glob("*")}
        if self._failed_afterwards():
            with contextlib.suppress(FileNotFoundError):
                found.update((self._kept / "last-passed").read_text("utf-8").split())
        return found

    def _failed_afterwards(self) -> bool:
        """Return whether the last run failed in a later step, such as a team's own gate."""
        for file in sorted(self.workdir.glob("runs/*-release_check/run.json"), reverse=True):
            try:
                run = RunRecord.read(file)
            except NoxyardError:
                return True  # The run may have failed, so the wheels need a new check.
            ran = {step.name for step in run.steps if step.status == "ran"}
            if {"suspend", "check"} <= ran:  # A replay runs no `suspend`, so it does not count.
                return run.status != "passed"
        return False

    def create(self) -> None:
        """Make the folder, hidden from git as the rest of the work folder is."""
        if not self._kept.exists():
            write_atomically(self._kept / ".gitignore", "*\n")

    def withdraw(self, digests: Iterable[str]) -> None:
        for digest in filter(None, digests):
            write_atomically(self._kept / "withdrawn" / digest, "")

    def keep_newest(self) -> None:
        """Copy the newest approval to where a check of another version does not replace it."""
        if version := _approved_version(self._newest):
            for name in _FILES:
                if (file := self._newest / name).exists():
                    write_atomically(self._kept / version / name, file.read_bytes())

    def passed(self, version: str, digests: Sequence[str]) -> None:
        """Record that these wheels passed, and delete the earlier approval of their version."""
        write_atomically(self._kept / "last-passed", "\n".join(digests))
        for name in reversed(_FILES):
            (self._kept / version / name).unlink(missing_ok=True)
        for digest in digests:
            (self._kept / "withdrawn" / digest).unlink(missing_ok=True)


def suspend(
    ctx: Context, approvals: Approvals, folders: Sequence[Path], withdrawn: Sequence[str]
) -> None:
    """Withdraw the wheels' approval before their check, so that even a crash leaves it withdrawn.

    `withdrawn` holds the earlier withdrawals. They are written again, since some are known only
    from a run's record.
    """
    approvals.create()
    approvals.withdraw(withdrawn)
    approvals.keep_newest()
    wheels = [wheel for folder in folders for wheel in find_wheels(folder)]
    for done, wheel in enumerate(wheels):
        ctx.progress(done, len(wheels))
        try:
            digest = sha256_file(wheel)
        except OSError:
            continue  # The check reports a wheel that cannot be read.
        approvals.withdraw([digest])


def left_by_publish(folder: Path) -> bool:
    """Return whether an older `publish` wrote this folder. Such a folder is not an approval."""
    return (folder / MANIFEST_NAME).exists() and Manifest.read(folder).session == "publish"


def _approved_version(folder: Path) -> str:
    version = str(read_own_json(folder / MANIFEST).get("version"))
    return version if is_version(version) and not left_by_publish(folder) else ""


def sums_text(sums: Mapping[str, str]) -> str:
    """Return the text of a SHA256SUMS. It is sorted, so the same wheels give the same text."""
    return "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))


def find_sums(place: Path) -> Path:
    """Return `place` if it is a file, or else the only SHA256SUMS below it."""
    found = [place] if place.is_file() else sorted(place.rglob(SUMS_FILE))
    if len(found) != 1:
        many = f"{len(found)} files named {SUMS_FILE}" if found else f"no {SUMS_FILE}"
        raise NoxyardError(f"There {'are' if found else 'is'} {many} in {place}.", _REMEDY)
    return found[0]


def read_sums(file: Path) -> dict[str, str]:
    """Return each wheel's digest, by its file name."""
    sums: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line)):
            raise NoxyardError(f"{file}, line {number}: this is not a SHA-256 and a name.", _REMEDY)
        name, digest = re.split(r"[/\\]", match["file"])[-1], match["digest"].lower()
        if name.lower().endswith(".whl") and sums.setdefault(name, digest) != digest:
            raise NoxyardError(f"{file} has two digests for {name}.", _REMEDY)
    if not sums:
        raise NoxyardError(f"{file} names no wheel.", _REMEDY)
    return sums
