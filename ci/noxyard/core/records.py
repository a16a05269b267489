"""The run record and an artifact's manifest: all that reports and tools know of a run."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from noxyard.core.files import MIB, read_text, sha256_file, walk, write_json
from noxyard.core.request import Request, session_title
from noxyard.core.text import decode, field_values
from noxyard.core.verdict import Unit, Verdict, prepare_verdict
from noxyard.errors import NoxyardError

FORMAT = 1

# The variables by which a generated CI job tells noxyard about itself.
RESULTS_MIB = "CI_RESULTS_MIB"
"""The size limit of the results folder, which the CI system caches between runs."""
RESULTS_FOLDER = "CI_RESULTS_FOLDER"
REPORTS_ARTIFACT = "CI_REPORTS_ARTIFACT"
FETCHED = "CI_FETCHED_ARTIFACTS"
FETCHED_FROM = "CI_FETCHED_FROM_RUN"

StepStatus = Literal["ran", "skipped", "failed", "cancelled", "blocked"]
RunStatus = Literal["passed", "failed", "cancelled"]
StepKind = Literal["command", "function", "gate", "image", "artifact"]
Failure = Literal["exit status", "signal", "memory", "timeout", "exception", "verdict"]
SkipReason = Literal["unchanged", "shared", "stale", "left out"]


@dataclass
class StepRecord:
    name: str
    status: StepStatus
    reason: str
    """Why it ran, was skipped or was blocked."""
    seconds: float = 0.0
    log: str | None = None
    """The absolute path of its complete log, which is in the run's `logs` folder."""
    kind: StepKind = "command"
    start_s: float = 0.0
    """When it started, in seconds after the run did."""
    error: str = ""
    """Why it failed or was cancelled."""
    hints: list[str] = field(default_factory=list)
    """Remedies for what the log shows."""
    first_error: str = ""
    """The first error that the log shows, such as a compiler's, with the lines after it."""
    command: str = ""
    """Its command line, quoted for the shell."""
    verdict: Verdict | None = None
    made_by: dict[str, Any] = field(default_factory=dict)
    """For a skipped step: the `run` and `commit` that made its result, the `seconds` that took,
    and whether it came from the `shared` cache."""
    left_out: bool = False
    """`--only` left it out, or it used a stale output. Either way it does not count as a pass."""
    declared: str = ""
    """The `FILE:LINE` of a team's pipeline that added it."""
    cause: str = ""
    """When `error` is only an exit status: the line of its log that says why."""
    skip: SkipReason | None = None
    """Why it was skipped; None if it was not. `reason` says the same for people."""
    packages: dict[str, str] = field(default_factory=dict)
    """For an environment, also a skipped one: each package's version, by its normalised name."""
    failure: Failure | None = None
    """How it failed; None if it did not, and in a record from before this field."""

    @property
    def exit_status(self) -> str:
        """The message about the exit status, if `cause` explains it; otherwise empty."""
        return self.error if self.cause else ""

    @property
    def problem(self) -> str:
        """Why it failed or was cancelled."""
        verdict = self.verdict.summary if self.verdict else ""
        return self.cause or self.error or verdict or self.reason


@dataclass
class RunRecord:
    """What `run.json` holds."""

    id: str
    session: str
    profile: str | None
    status: RunStatus
    steps: list[StepRecord] = field(default_factory=list)
    variant: str | None = None
    runner: str = "host"
    profile_reason: str = ""
    started: str = ""
    """ISO 8601, in UTC."""
    seconds: float = 0.0
    error: str = ""
    """What stopped the run outside any step, such as preflight's findings."""
    notes: list[str] = field(default_factory=list)
    """What a reader must know: what was tested, and what was not."""
    warnings: list[str] = field(default_factory=list)
    reproduce: list[str] = field(default_factory=list)
    """The nox call that repeats this run, as arguments."""
    laptop_leaves_out: str = ""
    """What the lite profile does not test; empty when the session has no such profile."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The checkout's `commit`, whether it is `dirty`, and its `path`; empty with no checkout."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """What the run was given, for `reproduce`: docs/reference/formats.md lists the fields."""
    parallel_call: str = ""
    """Under `nox -j`, the same text for all the runs of one nox call."""
    facts: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)
    """Each artifact's name, and the folder that holds this run's copy."""
    cache: dict[str, Any] = field(default_factory=dict)
    """With a shared cache: its `remote`, and this run's `hits`, `misses` and `pushes`."""
    request: Request | None = None
    """The request that repeats this run. An older record has only its command, `reproduce`."""

    def repeat_with(self, request: Request) -> None:
        self.request, self.reproduce = request, request.argv()

    @property
    def began(self) -> bool:
        """Whether any step was run or skipped."""
        return any(step.status != "blocked" for step in self.steps)

    @property
    def title(self) -> str:
        return session_title(self.session, self.variant)

    @property
    def partial(self) -> bool:
        return any(step.left_out for step in self.steps)

    def to_json(self) -> dict[str, Any]:
        steps = [
            {**field_values(step), "verdict": step.verdict and step.verdict.to_json()}
            for step in self.steps
        ]
        for step in steps:
            if not step["packages"]:
                del step["packages"]
        encoded = {"steps": steps, "request": self.request and self.request.to_json()}
        return {"format": FORMAT, **field_values(self), "partial": self.partial, **encoded}

    @classmethod
    def read(cls, path: Path) -> RunRecord:
        """Read a record of this release or an earlier one. Raise if it is damaged or newer."""
        try:
            data = _of_known_format(json.loads(path.read_bytes()), path)
            steps = decode(data, _StoredSteps).steps
            decode(data, _ShownDetails)
            return decode({**data, "steps": list(map(_prepare_step, steps))}, cls)
        except (OSError, ValueError, RecursionError) as error:
            raise NoxyardError(
                f"{path} is not a readable run record ({error}).",
                "It is damaged, or a newer noxyard wrote it. Upgrade, or run the session again.",
            ) from None


def readable_runs(files: Iterable[Path], warn: Callable[[str], object]) -> Iterator[RunRecord]:
    """Yield the record in each file. Pass over a damaged or newer one, with a warning."""
    for file in files:
        try:
            yield RunRecord.read(file)
        except NoxyardError as error:
            warn(f"{error.message} It is passed over.")


class _Versioned(msgspec.Struct):
    format: int


class _StoredSteps(msgspec.Struct):
    steps: list[dict[str, Any]]


class _Origin(msgspec.Struct):
    commit: str | None = None
    dirty: bool | None = None
    path: str | None = None


class _MadeBy(msgspec.Struct):
    run: str = ""
    commit: str | None = None
    seconds: float = 0


class _ShownStep(msgspec.Struct):
    made_by: _MadeBy | None = None


class _ShownGpu(msgspec.Struct):
    name: str


class _ShownFacts(msgspec.Struct):
    host: str | None = None
    cpus: int | None = None
    memory: int | None = None
    gpus: tuple[_ShownGpu, ...] = ()


class _ShownDetails(msgspec.Struct):
    """Checks the fields that reports read from a record's untyped dictionaries."""

    steps: list[_ShownStep]
    origin: _Origin | None = None
    facts: _ShownFacts | None = None


def _of_known_format(data: Any, path: Path) -> dict[str, Any]:
    if decode(data, _Versioned).format > FORMAT:
        raise NoxyardError(f"{path} comes from a newer noxyard.", "Upgrade to read it.")
    return dict(data)


def _prepare_step(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored step of any release in the form that `decode` takes."""
    step = {**stored, "verdict": prepare_verdict(stored.get("verdict"))}
    if "skip" not in step and step.get("status") == "skipped":
        step["skip"] = _skip_in_old_reason(str(step.get("reason")), bool(step.get("left_out")))
    return step


def _skip_in_old_reason(reason: str, left_out: bool) -> SkipReason:
    """Work out `skip` for an older record, which has it only in the wording of its reason."""
    if reason.startswith("stale, "):
        return "stale"
    if left_out:
        return "left out"
    return "shared" if reason == "it is in the shared cache" else "unchanged"


# An artifact's manifest.

MANIFEST_NAME = "noxyard-manifest.json"
EDITED_FOLDER = "edited"
"""The folder, beside `artifacts`, for files that a user changed. noxyard never empties it."""


class ManifestFile(msgspec.Struct, frozen=True):
    path: str
    """Relative to the manifest, with forward slashes."""
    sha256: str
    size: int
    mode: str
    """In octal, such as `755`."""


class Manifest(msgspec.Struct, frozen=True):
    """What an artifact holds, and what it was made from."""

    name: str
    run: str
    session: str
    files: tuple[ManifestFile, ...]
    commit: str | None = None
    """None when there was no checkout, or it had no git history."""
    dirty: bool | None = None
    passed: tuple[str, ...] = ()
    """The steps that it comes after, directly or not, and that passed."""
    about: dict[str, Any] = msgspec.field(default_factory=dict)
    """Further facts that its pipeline recorded."""

    @property
    def checksums(self) -> dict[str, str]:
        return {each.path: each.sha256 for each in self.files}

    def write(self, folder: Path) -> None:
        data = msgspec.to_builtins(self)
        origin = {"commit": data.pop("commit"), "dirty": data.pop("dirty")}
        write_json(folder / MANIFEST_NAME, {"format": FORMAT, "origin": origin, **data})

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_NAME
        try:
            data = _of_known_format(json.loads(read_text(path, 64 * MIB)), path)
            origin = decode(data, _ManifestOrigin).origin
            return decode({**data, "commit": origin.commit, "dirty": origin.dirty}, cls)
        except (ValueError, RecursionError) as error:
            raise NoxyardError(
                f"{path} is not a readable manifest ({error}).", "Fetch the artifact again."
            ) from None


class _ManifestOrigin(msgspec.Struct):
    origin: _Origin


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
    now = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S-%f")
    kept = folder.parent.parent / EDITED_FOLDER / folder.name / now
    kept.mkdir(parents=True)
    for name in edited:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, kept / name)
    more = f" and {len(edited) - 5} more" if len(edited) > 5 else ""
    return f"Your edits to {', '.join(edited[:5])}{more} in {folder} are kept in {kept}."


class Listener:
    """What the engine tells whoever shows a run. A console overrides the events that it shows.

    Calls come from several threads, but one at a time. Secrets are already masked.
    """

    def secret(self, value: str) -> None:
        """Receive a secret's value, so that a CI system can mask it too."""

    def run_started(self, run: RunRecord, steps: Sequence[str]) -> None:
        """The run has begun. `run` has its id, profile and notes, but no steps yet."""

    def step_waiting(self, name: str, what: str) -> None:
        """The step waits for a lock that another run holds. `what` names what it guards."""

    def step_started(self, name: str, reason: str, command: str) -> None:
        """The step has begun. A skipped or blocked step never does."""

    def step_output(self, name: str, chunk: bytes) -> None:
        """The step wrote these bytes. A chunk may be large, and may end inside a line."""

    def step_progress(self, name: str, done: int, total: int | None, unit: Unit) -> None:
        """The step reported its progress. This may be called very often."""

    def step_finished(self, step: StepRecord) -> None:
        """The step has ended. This is said once for each step."""

    def warning(self, text: str) -> None:
        """Something went wrong that does not fail the run."""

    def run_finished(self, run: RunRecord, folder: Path) -> None:
        """The run has ended, with any status, and `folder` holds its record and reports."""
