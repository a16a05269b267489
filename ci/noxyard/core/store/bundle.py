"""A bundle is a plain folder with everything that a machine without a network needs.

Each entry is a file in `entries/` that lists its files with their SHA-256. So a bundle grows
without a lock, and updating a copy of it transfers only the new files.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from packaging.utils import canonicalize_version, parse_sdist_filename, parse_wheel_filename

from noxyard.core.files import move, read_own_json, sha256_file, write_json
from noxyard.errors import NoxyardError

FORMAT = 1
MARK = "noxyard-bundle.json"
WHEELS = "wheels"


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def create(self) -> None:
        if not (self.folder / MARK).exists():
            if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
                raise NoxyardError(
                    f"{self.folder} is not empty, and is not a bundle.",
                    "Give --prefetch a new or empty folder, or an earlier bundle.",
                )
            write_json(self.folder / MARK, {"format": FORMAT})
        self.check()
        (self.folder / WHEELS).mkdir(exist_ok=True)

    def check(self) -> None:
        found = read_own_json(self.folder / MARK).get("format")
        if isinstance(found, int) and found > FORMAT:
            raise NoxyardError(f"{self.folder} was made by a newer noxyard.", "Use its start.py.")
        if found != FORMAT:
            raise NoxyardError(
                f"{self.folder} is not a bundle: it has no readable {MARK}.",
                "Name the folder that --prefetch filled.",
            )

    def entry(self, name: str) -> dict[str, Any]:
        """Return the entry, or an empty one if it is missing or lacks one of its files."""
        entry = read_own_json(self.folder / "entries" / f"{name}.json")
        files = entry.get("files")
        whole = isinstance(files, dict) and all(self._path(each).is_file() for each in files)
        return entry if whole else {}

    def add(self, name: str, files: Iterable[str], **about: Any) -> None:
        """Write an entry for files that are already in the bundle. It keeps its earlier wheels."""
        before = self.entry(name).get("files", {})
        hashes = {each: sha256 for each, sha256 in before.items() if each.startswith(WHEELS)}
        hashes |= {each: sha256_file(self.folder / each) for each in files}
        entry = {**about, "files": dict(sorted(hashes.items()))}
        write_json(self.folder / "entries" / f"{name}.json", entry)

    def put(self, source: Path, name: str, *, keep: bool = True) -> str:
        """Copy a file in, or move it unless `keep`. An identical file there is left untouched."""
        target = self.folder / name
        if not (target.is_file() and sha256_file(target) == sha256_file(source)):
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
            try:
                (shutil.copy if keep else shutil.move)(source, partial)
                move(partial, target)
            finally:
                partial.unlink(missing_ok=True)
        return name

    def verified(self, name: str, *hashes: str) -> Path:
        path = self._path(name)
        if not path.is_file() or sha256_file(path) not in hashes:
            raise NoxyardError(
                f"{path} is not the file that was put in the bundle.",
                "Copy the bundle again, or delete that file and repeat the --prefetch.",
            )
        return path

    def unpack(self, files: Mapping[str, str], prefix: str, into: Path) -> None:
        for name, sha256 in files.items():
            source = self.verified(name, sha256)
            target = into / _checked(name.removeprefix(f"{prefix}/"), self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)

    def wheels(self, pins: Mapping[str, str]) -> list[Path]:
        """Verify and return the files that uv could take for these versions."""
        entries = map(read_own_json, self.folder.glob("entries/*.json"))
        listed = [files for each in entries if isinstance(files := each.get("files"), dict)]
        names = [f"{WHEELS}/{file.name}" for file in self.folder.glob(f"{WHEELS}/*")]
        return [
            self.verified(name, *(files.get(name, "") for files in listed))
            for name in names
            if _is_pinned(name, pins)
        ]

    def _path(self, name: str) -> Path:
        return self.folder / _checked(name, self.folder)


def pins_of(files: Iterable[str]) -> dict[str, str]:
    """Return the version of each project that has a wheel or an sdist among these files."""
    pins: dict[str, str] = {}
    for file in files:
        parse = parse_wheel_filename if file.endswith(".whl") else parse_sdist_filename
        with contextlib.suppress(ValueError):  # The file is neither.
            name, version, *_ = parse(Path(file).name)
            pins[name] = str(version)
    return pins


def _is_pinned(file: str, pins: Mapping[str, str]) -> bool:
    return any(
        canonicalize_version(pins.get(name, "")) == canonicalize_version(version)
        for name, version in pins_of([file]).items()
    )


def _checked(name: str, bundle: Path) -> str:
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.anchor or ".." in path.parts:
            raise NoxyardError(f"{bundle} lists {name}, which is outside it.", "Make it again.")
    return name
