"""What `release_check` has approved and withdrawn, and whether the wheels are still those."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from noxyard.errors import NoxyardError
from noxyard.model.context import Context
from noxyard.model.manifest import NAME, Manifest
from noxyard.release.findings import Fault, WheelFinding
from noxyard.release.sbom import SBOM
from noxyard.release.settings import is_version
from noxyard.release.wheel_name import find_wheels
from noxyard.util.files import read_own_json, read_text, sha256_file, write_atomically

SUMS = "SHA256SUMS"
MANIFEST = "release-manifest.json"
_FILES = (SUMS, SBOM, MANIFEST)  # A folder counts by its manifest, so that is copied last.
_LINE = re.compile(r"(?P<digest>[0-9a-f]{64})\s+\*?(?P<file>.+)", re.IGNORECASE)
_REMEDY = "Name the `release` artifact of release_check, or its SHA256SUMS, in release.approved."


@dataclass(frozen=True)
class Approvals:
    """The verdicts of `release_check` in one work folder. `publish` only reads them.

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
        """The SHA256SUMS that approves this version: here, or else among the wheels."""
        beside = [each.parent for each in sorted(dist.rglob(MANIFEST))] if dist else []
        # The outputs of old steps hold the same files.
        beside = [each for each in beside if self.workdir / "steps" not in each.parents]
        for folder in (self._newest, self._kept / version, *beside):
            if version and _approved_version(folder) == version:
                return folder / SUMS
        return None

    def withdrawn(self) -> set[str]:
        """The digests of the wheels whose last `release_check` did not pass."""
        found = {each.name for each in (self._kept / "withdrawn").glob("*")}
        if self._failed_afterwards():
            with contextlib.suppress(FileNotFoundError):
                found.update((self._kept / "last-passed").read_text("utf-8").split())
        return found

    def _failed_afterwards(self) -> bool:
        """Whether a later step, such as a team's own gate, failed the last check that passed."""
        for file in sorted(self.workdir.glob("runs/*-release_check/run.json"), reverse=True):
            run = read_own_json(file)
            ran = {step["name"] for step in run.get("steps", ()) if step["status"] == "ran"}
            if {"suspend", "check"} <= ran:  # A replay suspends nothing, and decides nothing.
                return bool(run["status"] != "passed")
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
        """Clear these wheels, and drop the approval of their version that they supersede."""
        write_atomically(self._kept / "last-passed", "\n".join(digests))
        for name in reversed(_FILES):
            (self._kept / version / name).unlink(missing_ok=True)
        for digest in digests:
            (self._kept / "withdrawn" / digest).unlink(missing_ok=True)


def suspend(
    ctx: Context, approvals: Approvals, folders: Sequence[Path], withdrawn: Sequence[str]
) -> None:
    """Withdraw the wheels until their check passes, so that it counts however it fails.

    `withdrawn` is what was so before this run, part of which only a run's record says.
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
    """Earlier versions of `publish` left the files of an approval, which nobody had given."""
    return (folder / NAME).exists() and Manifest.read(folder).session == "publish"


def _approved_version(folder: Path) -> str:
    version = str(read_own_json(folder / MANIFEST).get("version"))
    return version if is_version(version) and not left_by_publish(folder) else ""


def sums_text(sums: Mapping[str, str]) -> str:
    """The text of a SHA256SUMS, which is the same for the same wheels."""
    return "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))


def find_sums(place: Path) -> Path:
    """The file itself, or the one SHA256SUMS at any depth of a folder."""
    found = [place] if place.is_file() else sorted(place.rglob(SUMS))
    if len(found) != 1:
        many = f"{len(found)} files named {SUMS}" if found else f"no {SUMS}"
        raise NoxyardError(f"There {'are' if found else 'is'} {many} in {place}.", _REMEDY)
    return found[0]


def read_sums(file: Path) -> dict[str, str]:
    """Each wheel's digest, by its file name."""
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


def differences(approved: Mapping[str, str], found: Mapping[str, str]) -> Iterator[WheelFinding]:
    for file in sorted(approved.keys() | found.keys()):
        if file not in found:
            yield WheelFinding(file, Fault("approved", "was approved, and is not there"))
        elif approved.get(file) != found[file]:
            text = "has changed since it was approved" if file in approved else "was not approved"
            yield WheelFinding(file, Fault("approved", f"{text}; run release_check to approve it"))
