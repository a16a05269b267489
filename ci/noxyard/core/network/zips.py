"""Reads untrusted zips, allowing for any letter case, backslashes and a wrapping folder.

with open_zip(path) as archive:
    archive.extract(archive.find("bin/x64-win/DirectML.dll"), out / "DirectML.dll")
"""

from __future__ import annotations

import difflib
import fnmatch
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from noxyard.core.files import GIB, MIB, size_text
from noxyard.errors import NoxyardError

MAX_UNPACKED = 8 * GIB
MAX_MEMBERS = 200_000

# zipfile lets through whatever its decompressors and its own arithmetic raise.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    OverflowError,
    OSError,
    RuntimeError,
)
_AGAIN = "Download or copy it again."
_LITTER = re.compile(r"(^|/)(__MACOSX/|\._[^/]*$|\.DS_Store$)")


@contextmanager
def open_zip(path: Path, *, label: str = "", limit: int = MAX_UNPACKED) -> Iterator[Archive]:
    """Open a zip that unpacks to at most `limit` bytes. Messages call it `label`, or its path."""
    label = label or str(path)
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise NoxyardError(f"Cannot read {label}: {error.strerror}.", "Check the path.") from None
    try:
        zipped = zipfile.ZipFile(path)
    except _DAMAGE:
        raise _not_a_zip(label, start) from None
    with zipped:
        yield Archive(zipped, label, limit)


class Archive:
    """The files in a zip. Their names use `/`, and cannot lead out of a folder."""

    def __init__(self, zipped: zipfile.ZipFile, label: str, limit: int) -> None:
        self.label = label
        self._zip = zipped
        entries = zipped.infolist()
        if len(entries) > MAX_MEMBERS:
            raise NoxyardError(
                f"{label} has {len(entries):,} members; the limit is {MAX_MEMBERS:,}.",
                "Is it the right file?",
            )
        # zipfile never yields more than a member declares, so the declared sizes are a true bound.
        if (size := sum(entry.file_size for entry in entries)) > limit:
            raise NoxyardError(
                f"{label} unpacks to {size_text(size)}; the limit is {size_text(limit)}.",
                "Is it the right file?",
            )
        self._members: dict[str, zipfile.ZipInfo] = {}
        for entry in entries:
            name = self._safe_name(entry.filename)
            if name and not entry.filename.endswith(("/", "\\")) and not _LITTER.search(name):
                self._members[name] = entry  # As with unzip, the last of a name counts.

    @property
    def names(self) -> list[str]:
        """The names of all files, without folders and without the metadata that macOS adds."""
        return list(self._members)

    def matching(self, pattern: str) -> list[str]:
        """Return the files, at any depth, whose base name matches `pattern` in any letter case."""
        return [
            name
            for name in self._members
            if fnmatch.fnmatchcase(name.rpartition("/")[2].lower(), pattern.lower())
        ]

    def find(self, wanted: str) -> str:
        """Return the member that is `wanted`, in any letter case and under any wrapping folders."""
        if wanted in self._members:
            return wanted
        # NuGet packages percent-encode their names.
        tail = "/" + wanted.lower()
        found = [name for name in self._members if f"/{unquote(name).lower()}".endswith(tail)]
        least = min((name.count("/") for name in found), default=0)
        found = [name for name in found if name.count("/") == least]
        if len(found) > 1:
            raise NoxyardError(
                f"{self.label} has {wanted} more than once: {', '.join(found[:5])}.",
                "Use an archive that holds one copy.",
            )
        if not found:
            nearest = ", ".join(self._nearest(wanted))
            raise NoxyardError(
                f"{self.label} has no {wanted}.",
                f"Its nearest members are {nearest}." if nearest else "It holds no files.",
            )
        return found[0]

    def _nearest(self, wanted: str) -> list[str]:
        """Return the three names most like `wanted`, starting with those of the same base name."""
        wanted = wanted.lower()
        last = wanted.rpartition("/")[2]

        def likeness(name: str) -> tuple[bool, float]:
            name = name.lower()
            ratio = difflib.SequenceMatcher(None, name[-200:], wanted).ratio()
            return name.rpartition("/")[2] == last, ratio

        # Comparing is slow, so in a large archive only the likely names are compared.
        likely = self.matching(last) + self.matching(f"*{PurePosixPath(last).suffix}") + self.names
        return sorted(dict.fromkeys(likely[:2000]), key=likeness, reverse=True)[:3]

    def read(self, name: str, limit: int = 16 * MIB) -> bytes:
        """Return a member's contents. Raise if it is larger than `limit` bytes."""
        if (size := self._members[name].file_size) > limit:
            raise NoxyardError(
                f"{name} in {self.label} is {size_text(size)}; the limit is {size_text(limit)}.",
                "Is it the right file?",
            )
        return b"".join(self.chunks(name))

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a member's contents a MiB at a time, and check them against its CRC."""
        entry = self._members[name]
        if entry.flag_bits & 1:
            raise NoxyardError(f"{name} in {self.label} has a password.", "Zip it without one.")
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise NoxyardError(
                f"{name} in {self.label} is a symbolic link.", "Zip the file that it points to."
            )
        # zipfile unpacks the other methods all at once, so a few bytes could fill the memory.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NoxyardError(
                f"{name} in {self.label} is not packed with Deflate, "
                f"but with method {entry.compress_type}.",
                "Zip it again with Deflate, as `python -m zipfile -c` does.",
            )
        try:
            with self._zip.open(entry) as member:
                while chunk := member.read(MIB):
                    yield chunk
        except _DAMAGE as error:
            raise NoxyardError(f"{name} in {self.label} is damaged ({error}).", _AGAIN) from None

    def extract(self, name: str, file: Path, tick: Callable[[int], object] | None = None) -> Path:
        """Write a member to the new `file`, or remove it on failure. `tick` gets chunk sizes."""
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            target = file.open("xb")  # Never through a link, nor over a member in another case.
        except OSError as error:
            raise NoxyardError(
                f"Cannot unpack {name} of {self.label} to {file}: {error.strerror}.",
                "Two members may have clashing names, or the folder is not writable.",
            ) from None
        try:
            with target:
                for chunk in self.chunks(name):
                    target.write(chunk)
                    if tick:
                        tick(len(chunk))
        except BaseException:
            file.unlink()
            raise
        if self._members[name].external_attr >> 16 & stat.S_IXUSR:
            mode = file.stat().st_mode
            file.chmod(mode | (mode & 0o444) >> 2)
        return file

    def _safe_name(self, stored: str) -> str:
        path = stored.replace("\\", "/")
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if ".." in parts or (parts and re.match("/|[A-Za-z]:", path)):
            raise NoxyardError(
                f"{self.label} holds {stored!r}, which leads out of the folder it is unpacked to.",
                "Do not trust this archive; get it from its makers.",
            )
        return "/".join(parts)


def _not_a_zip(label: str, start: bytes) -> NoxyardError:
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n")
    if not start:
        return NoxyardError(f"{label} is empty.", _AGAIN)
    if start.startswith(b"PK"):
        return NoxyardError(f"{label} is a zip that is damaged or cut short.", _AGAIN)
    if text.startswith((b"<", b"{")):
        return NoxyardError(
            f"{label} is a web page or a server's reply, not a zip.",
            "Use the address of the file itself, and check whether it needs a sign-in.",
        )
    if text.startswith(b"version https://git-lfs"):
        return NoxyardError(f"{label} is a Git LFS pointer, not a zip.", "Run `git lfs pull`.")
    return NoxyardError(f"{label} is not a zip.", "Is it the right file?")
