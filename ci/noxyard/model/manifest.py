"""An artifact's manifest: what it holds, and what it was made from; and the edits it reveals."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from noxyard.errors import NoxyardError
from noxyard.util.files import MIB, read_text, sha256_file, walk, write_json

FORMAT = 1
NAME = "noxyard-manifest.json"
EDITED = "edited"
"""The folder, beside `artifacts`, for files that a user changed. noxyard never empties it."""


@dataclass(frozen=True)
class ManifestFile:
    path: str
    """Relative to the manifest, with forward slashes."""
    sha256: str
    size: int
    mode: str
    """In octal, such as `755`."""


@dataclass(frozen=True)
class Manifest:
    name: str
    run: str
    session: str
    files: tuple[ManifestFile, ...]
    commit: str | None = None
    """None when there was no checkout, or it had no git history."""
    dirty: bool | None = None
    passed: tuple[str, ...] = ()
    """The steps that it comes after, directly or not, and that passed."""
    about: dict[str, Any] = field(default_factory=dict)
    """What its pipeline says of it."""

    @property
    def checksums(self) -> dict[str, str]:
        return {each.path: each.sha256 for each in self.files}

    def write(self, folder: Path) -> None:
        data = dataclasses.asdict(self)
        origin = {"commit": data.pop("commit"), "dirty": data.pop("dirty")}
        write_json(folder / NAME, {"format": FORMAT, "origin": origin, **data})

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / NAME
        try:
            data = json.loads(read_text(path, 64 * MIB))
            if data["format"] > FORMAT:
                raise NoxyardError(f"{path} comes from a newer noxyard.", "Upgrade to read it.")
            return cls(
                name=str(data["name"]),
                run=str(data["run"]),
                session=str(data["session"]),
                files=tuple(
                    ManifestFile(str(each["path"]), each["sha256"], each["size"], each["mode"])
                    for each in data["files"]
                ),
                commit=data["origin"]["commit"],
                dirty=data["origin"]["dirty"],
                passed=tuple(data["passed"]),
                about=dict(data["about"]),
            )
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise NoxyardError(
                f"{path} is not a readable manifest ({error!r}).", "Fetch the artifact again."
            ) from None


def rescue_edits(folder: Path, *versions: Mapping[str, str]) -> str:
    """Move a user's edits out of `artifacts/NAME`, before its files are replaced or removed.

    Each of `versions` gives the checksums of files that noxyard wrote there, or is about to.
    A file counts as edited if one of them lists it, and none has its content.
    Returns a warning that says where the files now are, or "" if none was edited.
    """

    def is_edited(name: str) -> bool:
        file, known = folder / name, [each[name] for each in versions if name in each]
        return bool(known) and (
            file.is_symlink() or (file.is_file() and sha256_file(file) not in known)
        )

    if not (edited := sorted(filter(is_edited, walk(folder)))):
        return ""
    import shutil

    now = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S-%f")
    kept = folder.parent.parent / EDITED / folder.name / now
    kept.mkdir(parents=True)
    for name in edited:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, kept / name)
    more = f" and {len(edited) - 5} more" if len(edited) > 5 else ""
    return f"Your edits to {', '.join(edited[:5])}{more} in {folder} are kept in {kept}."
