"""Compares a release with an earlier one, to find what was added, removed or changed in size."""

from __future__ import annotations

import contextlib
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from noxyard.core.files import MIB, size_text, write_json
from noxyard.core.network.zips import open_zip
from noxyard.core.text import plural
from noxyard.core.verdict import Context, Table, Verdict
from noxyard.errors import NoxyardError
from noxyard.ort.release.findings import Fault, WheelFinding, abridged
from noxyard.ort.release.matrix import Leg, find_wheels, leg_of
from noxyard.ort.release.wheel import requirement_text, wheel_requirements
from noxyard.ort.wheels import WheelName

CHANGES = "changes.json"


@dataclass(frozen=True)
class Outline:
    """An outline holds the sizes and the requirements by which two wheels are compared."""

    file: str
    size: int
    members: dict[str, int]
    """Each file's unpacked size."""
    requirements: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Outline:
        """Read a wheel's outline. Only its METADATA is unpacked."""
        with open_zip(path) as archive, zipfile.ZipFile(path) as zipped:
            metadata = [name for name in archive.names if name.endswith(".dist-info/METADATA")]
            return cls(
                path.name,
                path.stat().st_size,
                {each.filename: each.file_size for each in zipped.infolist() if not each.is_dir()},
                wheel_requirements(archive.read(metadata[0])) if metadata else {},
            )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Outline:
        """Read an outline that scripts/release/outline.py wrote."""
        return cls(
            data["file"], data["size"], data["members"], wheel_requirements(data["metadata"])
        )


@dataclass(frozen=True)
class EarlierRelease:
    version: str
    legs: tuple[Leg, ...]
    """The legs that the same settings select in that version."""
    most_percent: float


class ReleaseChange(NamedTuple):
    kind: str
    subject: str
    what: str
    """Either `came`, `went`, or a description of the change."""
    is_jump: bool = False

    def fault(self, since: str) -> Fault | None:
        if self.what == "went":
            text = f"lacks the {self.kind} {self.subject}, which {since} had"
            return Fault("lost", text, self.subject)
        if self.is_jump:
            return Fault("resized", f"has gone from {self.what} since {since}")
        return None


def compare_releases(
    ctx: Context, folders: Sequence[Path], legs: Sequence[Leg], old: Path, earlier: EarlierRelease
) -> Verdict:
    """Report the changes, and write their findings for the check, which applies the waivers.

    `old` is a folder of wheels, or a JSON file with the outlines of the wheels on an index.
    """
    if old.is_dir():
        olds = [Outline.read(path) for path in find_wheels(old)]
    else:
        olds = [Outline.from_json(each) for each in json.loads(old.read_bytes())]
    news = []
    for path in (path for folder in folders for path in find_wheels(folder)):
        with contextlib.suppress(NoxyardError):  # The check reports a damaged wheel.
            news.append(Outline.read(path))
    before, now = _by_leg(olds, [*legs, *earlier.legs]), _by_leg(news, legs)
    if not before and earlier.legs:
        raise NoxyardError(
            f"None of the wheels of {earlier.version} belongs to an enabled leg.",
            "Check release.previous.",
        )

    changed: dict[ReleaseChange, list[str]] = defaultdict(list)
    findings = []
    for leg in dict.fromkeys([*now, *(each for each in before if each not in legs)]):
        if leg in before and leg in now:
            changes = list(_changes(before[leg], now[leg], earlier.most_percent))
        else:
            changes = [_platform_change(leg, legs, list(before), came=leg in now)]
        for change in changes:
            changed[change].append(leg.id)
            if fault := change.fault(earlier.version):
                findings.append([now[leg].file if leg in now else leg.id, fault, leg.id])
    write_json(ctx.out / CHANGES, {"previous": earlier.version, "findings": findings})

    rows = tuple(
        (change.kind, change.subject, change.what, ", ".join(abridged(ids)))
        for change, ids in sorted(changed.items())
    )
    serious = sum(change.fault("") is not None for change in changed)
    summary = f"Since {earlier.version}: {plural(len(rows), 'change')}, {serious} of them serious"
    return Verdict(True, summary, table=Table(("Kind", "What", "Change", "Legs"), rows))


def read_findings(file: Path) -> list[WheelFinding]:
    rows = json.loads(file.read_bytes())["findings"]
    return [WheelFinding(where, Fault(*fault), leg) for where, fault, leg in rows]


def _by_leg(outlines: Sequence[Outline], legs: Sequence[Leg]) -> dict[Leg, Outline]:
    names = ((WheelName.of(each.file), each) for each in outlines)
    return {leg: each for name, each in names if name and (leg := leg_of(name, legs))}


def _platform_change(leg: Leg, new: Sequence[Leg], old: Sequence[Leg], came: bool) -> ReleaseChange:
    """Describe a leg that only one release has, as a Python or a platform that came or went."""
    what, target = "came" if came else "went", leg.target

    def place(each: Leg) -> tuple[str, str, str]:
        return each.target.project, each.target.os, each.target.arch

    if place(leg) in map(place, old if came else new):
        return ReleaseChange("Python", leg.abi, what)
    return ReleaseChange("platform", f"{target.project}-{target.os}-{target.arch}", what)


def _changes(old: Outline, new: Outline, most_percent: float) -> Iterator[ReleaseChange]:
    def jumps(before: int, now: int) -> bool:
        return abs(now - before) * 100 > before * most_percent

    yield ReleaseChange("size", "the wheel", _sizes(old.size, new.size), jumps(old.size, new.size))
    old_files, new_files = _files(old), _files(new)
    for kind, before, now in (
        ("file", old_files.keys(), new_files.keys()),
        ("requirement", old.requirements.keys(), new.requirements.keys()),
        ("tag", _platform_tags(old), _platform_tags(new)),
    ):
        yield from (ReleaseChange(kind, each, "went") for each in before - now)
        yield from (ReleaseChange(kind, each, "came") for each in now - before)
    for file in old_files.keys() & new_files.keys():
        sizes = old_files[file], new_files[file]
        if jumps(*sizes) and max(sizes) >= MIB:
            yield ReleaseChange("size", file, _sizes(*sizes))
    for key in old.requirements.keys() & new.requirements.keys():
        ranges = old.requirements[key], new.requirements[key]
        if ranges[0] != ranges[1]:
            yield ReleaseChange(
                "requirement", key, " to ".join(requirement_text(key, r) for r in ranges)
            )


def _sizes(before: int, now: int) -> str:
    percent = f" ({(now - before) / before:+.0%})" if before else ""
    return f"{size_text(before)} to {size_text(now)}{percent}"


def _files(wheel: Outline) -> dict[str, int]:
    """Return the members' sizes, under names without the version or auditwheel's digests."""
    files = {}
    for name, size in wheel.members.items():
        name = re.sub(r"^[^/]*\.(dist-info|data)/", r"\1/", name.replace("\\", "/"))
        name = re.sub(r"(libonnxruntime(\.so)?)(\.\d+){3}", r"\1.VERSION", name)
        files[re.sub(r"-[0-9a-f]{8}(?=(\.\d+)*\.so)", "", name)] = size
    return files


def _platform_tags(wheel: Outline) -> set[str]:
    return set(wheel.file[: -len(".whl")].rpartition("-")[2].split("."))
