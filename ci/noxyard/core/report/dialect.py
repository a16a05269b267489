"""Writes the log in the syntax of its reader: a person, GitHub Actions or Azure Pipelines."""

from __future__ import annotations

import contextlib
import os
import os.path
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from noxyard.core.files import MIB
from noxyard.core.report.streams import Stream
from noxyard.core.text import printable

Level = Literal["error", "warning"]

# GitHub obeys `::` after any Unicode space, and .NET may overlook invisible characters as it
# compares. So only visible ASCII counts as the start of a line.
_UNSEEN = rb"[^!-~\r\n]*"
_COLONS_FIRST = rb"%s(?=:%s(?::|\Z))" % (_UNSEEN, _UNSEEN)
_VISIBLE = re.compile(rb"[!-~]")


class Place(NamedTuple):
    file: str
    """Relative to the repository, with `/`."""
    line: int
    column: int | None


class Dialect:
    """Writes plain lines for a person. A step's output is passed on unchanged."""

    in_ci = False

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._encoding = "utf-8" if self.in_ci else stream.encoding
        self._inside_line = False

    def relay(self, chunk: bytes) -> None:
        if chunk:
            self._stream.write(chunk)
            self._inside_line = not chunk.endswith(b"\n")

    def say(self, text: str) -> None:
        """Write whole lines, which may quote a step's output."""
        self._end_line()
        self.relay(f"{printable(text)}\n".encode(self._encoding, errors="replace"))

    def begin_group(self, title: str) -> None:
        self.say(f"==> {title}")

    def end_group(self) -> None:
        self._end_line()

    def annotate(self, level: Level, title: str, text: str, place: Place | None = None) -> None:
        """Put a problem on the job's page."""

    def mask(self, secret: str) -> None:
        """Have the system hide `secret`, in the job's later steps too."""

    def publish(self, title: str, folder: Path) -> None:
        """Put a run's summary and test results on the job's page."""

    def _end_line(self) -> None:
        if self._inside_line:
            self.relay(b"\n")


class Defuser:
    """Breaks up whatever either system would take for a command, wherever the chunks end.

    `##[` and `##vso[` get a space before the bracket, and a leading `::` gets `| ` before it.
    Nothing is held back, so a line that never ends is still seen.
    """

    def __init__(self) -> None:
        self._before = b"\n"

    def __call__(self, chunk: bytes) -> bytes:
        data = self._before + chunk
        if b"#" in data:
            data = data.replace(b"##[", b"## [").replace(b"##vso[", b"##vso [")
        for line_end in (b"\n", b"\r"):  # Two searches are much faster than one for either.
            if line_end in data and b":" in data:
                data = re.sub(line_end + _COLONS_FIRST, rb"\g<0>| ", data)
        safe = data[len(self._before) :]
        line_start = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if line_start and not _VISIBLE.search(data, line_start):
            self._before = b"\n"
        else:
            self._before = data[line_start:][-len(b"##vso") :]
        return safe


class CiSystem(Dialect):
    """A CI system, which reads commands out of the log."""

    in_ci = True
    commit_variable: str

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._defuse = Defuser()

    def relay(self, chunk: bytes) -> None:
        super().relay(self._defuse(chunk))

    def mask(self, secret: str) -> None:
        # Logs are masked a line at a time. Hiding a line like `{` would garble everything else.
        for line in secret.splitlines():
            if len(line.strip()) > 3:
                self._mask(line.strip())

    def download_command(self, artifact: str, folder: str, run_id: str) -> list[str]:
        """Return the command that downloads an artifact of that run, or else of this one."""
        raise NotImplementedError

    def set_output(self, name: str, value: str) -> None:
        """Hand a value to the workflow's later jobs."""
        raise NotImplementedError

    def _mask(self, line: str) -> None:
        raise NotImplementedError

    def _command(self, line: str) -> None:
        self._end_line()
        self._stream.write(f"{line}\n".encode(errors="replace"))


class GitHub(CiSystem):
    commit_variable = "GITHUB_SHA"
    _DATA: Mapping[int, str] = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
    _PROPERTY: Mapping[int, str] = {**_DATA, **str.maketrans({":": "%3A", ",": "%2C"})}

    def begin_group(self, title: str) -> None:
        self._command(f"::group::{_inert_line(title).translate(self._DATA)}")

    def end_group(self) -> None:
        self._command("::endgroup::")

    def annotate(self, level: Level, title: str, text: str, place: Place | None = None) -> None:
        values = {"title": title, **dict(zip(("file", "line", "col"), place or (), strict=False))}
        properties = _properties(values, ",", self._PROPERTY)
        self._command(f"::{level} {properties}::{_inert(text).translate(self._DATA)}")

    def publish(self, title: str, folder: Path) -> None:
        """Add the summary to the job's page. GitHub has no place for JUnit results."""
        if not (target := os.environ.get("GITHUB_STEP_SUMMARY")):
            return
        with contextlib.suppress(OSError), Path(target).open("ab") as file:
            summary = (folder / "summary.md").read_bytes() + b"\n"
            if file.tell() + len(summary) > MIB - 4096:  # Past 1 MiB, GitHub shows none of it.
                summary = summary.partition(b"\n")[0] + b"\n\nThe rest is in its report.\n\n"
            file.write(summary)

    def download_command(self, artifact: str, folder: str, run_id: str) -> list[str]:
        host = os.environ.get("GITHUB_SERVER_URL", "").partition("://")[2]
        repository = os.environ.get("GITHUB_REPOSITORY", "OWNER/REPO")
        if host not in ("", "github.com"):
            repository = f"{host}/{repository}"
        return [
            *("gh", "run", "download", run_id or os.environ.get("GITHUB_RUN_ID", "RUN_ID")),
            *("--repo", repository, "--name", artifact, "--dir", folder),
        ]

    def set_output(self, name: str, value: str) -> None:
        end = os.urandom(16).hex()
        if target := os.environ.get("GITHUB_OUTPUT"):
            with Path(target).open("ab") as file:
                file.write(f"{name}<<{end}\n{value}\n{end}\n".encode())

    def _mask(self, line: str) -> None:
        self._command(f"::add-mask::{line.translate(self._DATA)}")


class Azure(CiSystem):
    commit_variable = "BUILD_SOURCEVERSION"
    _DATA: Mapping[int, str] = str.maketrans({"%": "%AZP25", "\r": "%0D", "\n": "%0A"})
    _PROPERTY: Mapping[int, str] = {**_DATA, **str.maketrans({";": "%3B", "]": "%5D"})}

    def begin_group(self, title: str) -> None:
        self._command(f"##[group]{_inert_line(title)}")

    def end_group(self) -> None:
        self._command("##[endgroup]")

    def annotate(self, level: Level, title: str, text: str, place: Place | None = None) -> None:
        where = zip(("sourcepath", "linenumber", "columnnumber"), place or (), strict=False)
        self._vso("task.logissue", _inert(f"{title}: {text}"), type=level, **dict(where))

    def publish(self, title: str, folder: Path) -> None:
        summary, results = (_inert(str(folder / name)) for name in ("summary.md", "junit.xml"))
        # `task.uploadsummary` is short for this, but would name every session's `summary.md`.
        name = re.sub(r"[^\w.()=-]+", "_", title)
        self._vso("task.addattachment", summary, type="Distributedtask.Core.Summary", name=name)
        self._vso("results.publish", results, type="JUnit", mergeResults="true", runTitle=title)

    def download_command(self, artifact: str, folder: str, run_id: str) -> list[str]:
        return [
            *("az", "pipelines", "runs", "artifact", "download"),
            *("--org", os.environ.get("SYSTEM_COLLECTIONURI", "ORGANIZATION_URL")),
            *("--project", os.environ.get("SYSTEM_TEAMPROJECT", "PROJECT")),
            *("--run-id", run_id or os.environ.get("BUILD_BUILDID", "RUN_ID")),
            *("--artifact-name", artifact, "--path", folder),
        ]

    def set_output(self, name: str, value: str) -> None:
        self._vso("task.setvariable", value, variable=name, isOutput="true")

    def _mask(self, line: str) -> None:
        self._vso("task.setsecret", line)

    def _vso(self, command: str, data: str, **values: object) -> None:
        head = f"{command} {_properties(values, ';', self._PROPERTY)}".rstrip()
        self._command(f"##vso[{head}]{data.translate(self._DATA)}")


def detect() -> CiSystem | None:
    """Return the CI system that this process runs in, if any."""
    for variable, system in (("GITHUB_ACTIONS", GitHub), ("TF_BUILD", Azure)):
        if os.environ.get(variable, "").lower() == "true":
            return system(Stream(sys.stdout))
    return None


def _inert(text: str) -> str:
    return Defuser()(printable(text).encode()).decode()


def _inert_line(text: str) -> str:
    return _inert(" ".join(text.split()))


def _properties(values: Mapping[str, object], separator: str, escapes: Mapping[int, str]) -> str:
    given = ((key, _inert_line(str(value))) for key, value in values.items() if value is not None)
    return separator.join(f"{key}={value.translate(escapes)}" for key, value in given)


# The file and line of the checkout that an error message points to.

_FILE = r"(?P<file>(?:[A-Za-z]:)?[^:\"<>|*?\n]{1,400}?)"
_LINE = r"(?P<line>\d{1,9})"
_COMPILERS = (
    # GCC, Clang and GoogleTest, which JUnit files quote with no word after the line.
    rf"(?m)^[ \t]*{_FILE}:{_LINE}(?::(?P<column>\d{{1,9}}))?(?:: (?:fatal )?error|: Failure|$)",
    # MSVC and nvcc. MSBuild puts a project's number first.
    rf"(?m)^[ \t]*(?:\d+>)?{_FILE}\({_LINE}(?:,(?P<column>\d{{1,9}}))?\) ?: (?:fatal )?error",
    rf"CMake Error at {_FILE}:{_LINE}",
)
_PYTHON = rf'File "{_FILE}", line {_LINE}'
_MOUNT_DEPTH = 2


def place_of(message: str, checkout: Path) -> Place | None:
    """Return the first compiler error, or else the innermost traceback frame, in `checkout`."""
    errors = [match for pattern in _COMPILERS for match in re.finditer(pattern, message)]
    frames = list(re.finditer(_PYTHON, message))
    for match in [*sorted(errors, key=re.Match.start), *reversed(frames)]:
        if file := _inside(checkout, match["file"]):
            column = match.groupdict().get("column")
            return Place(file, int(match["line"]), int(column) if column else None)
    return None


def _inside(checkout: Path, file: str) -> str | None:
    """Return the file's path inside the checkout, or None.

    A container sees the checkout elsewhere, so this takes the longest suffix that exists here.
    """
    file = file.replace("\\", "/").removeprefix(f"{checkout.as_posix()}/")
    parts = [part for part in os.path.normpath(file).split(os.sep) if part not in ("", "..")]  # noqa: PTH206
    if "site-packages" in parts:
        return None
    for start in range(len(parts)):
        # A bare name proves little: /usr/lib/python3/setup.py is not the checkout's setup.py.
        is_specific = start <= _MOUNT_DEPTH or start < len(parts) - 1
        if is_specific and os.path.isfile(checkout.joinpath(*parts[start:])):  # noqa: PTH113 (never raises)
            return "/".join(parts[start:])
    return None
