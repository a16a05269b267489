"""The run record and an artifact's manifest: all that reports and tools know of a run."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from noxyard.core.files import MIB, read_text, sha256_file, walk, write_json
from noxyard.core.request import Request, session_title
from noxyard.core.verdict import Unit, Verdict
from noxyard.errors import NoxyardError

# The run record: what `run.json` holds, and all that the reports know of a run.

FORMAT = 1

StepStatus = Literal["ran", "skipped", "failed", "cancelled", "blocked"]
RunStatus = Literal["passed", "failed", "cancelled"]
StepKind = Literal["command", "function", "gate", "image", "artifact"]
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
    """`--only` kept it from running, or its result stands on a stale output: it is no pass."""
    declared: str = ""
    """The `FILE:LINE` of a team's pipeline that added it."""
    cause: str = ""
    """When `error` is only an exit status: the line of its log that says why."""
    skip: SkipReason | None = None
    """Why it was skipped; None if it was not. `reason` says the same for people."""

    @property
    def exit_status(self) -> str:
        """The error that `cause` has taken the place of; empty when there is no cause."""
        return self.error if self.cause else ""

    @property
    def problem(self) -> str:
        """Why it failed or was cancelled."""
        verdict = self.verdict.summary if self.verdict else ""
        return self.cause or self.error or verdict or self.reason


@dataclass
class RunRecord:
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
    """What the run was given, for `reproduce`: docs/reproduce.md lists the fields."""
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
        """Whether it got as far as any step."""
        return any(step.status != "blocked" for step in self.steps)

    @property
    def title(self) -> str:
        return session_title(self.session, self.variant)

    @property
    def partial(self) -> bool:
        return any(step.left_out for step in self.steps)

    def to_json(self) -> dict[str, Any]:
        steps = [
            {**vars(step), "verdict": step.verdict and step.verdict.to_json()}
            for step in self.steps
        ]
        encoded = {"steps": steps, "request": self.request and self.request.to_json()}
        return {"format": FORMAT, **vars(self), "partial": self.partial, **encoded}

    @classmethod
    def read(cls, path: Path) -> RunRecord:
        try:
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                raise NoxyardError(f"{path} comes from a newer noxyard.", "Upgrade to read it.")
            steps = [StepRecord(**_known(StepRecord, step)) for step in data["steps"]]
            for step, stored in zip(steps, data["steps"], strict=True):
                step.verdict = Verdict.from_json(stored["verdict"]) if step.verdict else None
            request = Request.from_json(data.get("request"))
            return cls(**{**_known(cls, data), "steps": steps, "request": request})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise NoxyardError(
                f"{path} is not a readable run record ({error}).", "Run the session again."
            ) from None


def _known(kind: type[Any], data: dict[str, Any]) -> dict[str, Any]:
    return {each.name: data[each.name] for each in dataclasses.fields(kind) if each.name in data}


# An artifact's manifest: what it holds, and what it was made from; and the edits it reveals.

MANIFEST_NAME = "noxyard-manifest.json"
EDITED_FOLDER = "edited"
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
        write_json(folder / MANIFEST_NAME, {"format": FORMAT, "origin": origin, **data})

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_NAME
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
    kept = folder.parent.parent / EDITED_FOLDER / folder.name / now
    kept.mkdir(parents=True)
    for name in edited:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, kept / name)
    more = f" and {len(edited) - 5} more" if len(edited) > 5 else ""
    return f"Your edits to {', '.join(edited[:5])}{more} in {folder} are kept in {kept}."


# What the engine tells whoever shows a run.


class Listener:
    """Ignores everything; a console overrides what it shows.

    Calls come from several threads, but one at a time. Secrets are already masked.
    """

    def secret(self, value: str) -> None:
        """A value that must never be shown, for a CI system that does its own masking."""

    def run_started(self, run: RunRecord, steps: Sequence[str]) -> None:
        """`run` has its id, profile, notes and so on, but no steps yet."""

    def step_waiting(self, name: str, what: str) -> None:
        """The step waits for a lock that another run holds. `what` names what it guards."""

    def step_started(self, name: str, reason: str, command: str) -> None:
        """The step has begun. A skipped or blocked step never does."""

    def step_output(self, name: str, chunk: bytes) -> None:
        """Bytes as the step wrote them. A chunk is not a line, and may be large."""

    def step_progress(self, name: str, done: int, total: int | None, unit: Unit) -> None:
        """How far the step has come. It may be called very often."""

    def step_finished(self, step: StepRecord) -> None:
        """The step has ended. This is said once for each step."""

    def warning(self, text: str) -> None:
        """Something went wrong that does not fail the run."""

    def run_finished(self, run: RunRecord, folder: Path) -> None:
        """Called on failure and cancellation too, once `folder` holds the record and reports."""


# The variables by which a generated CI job tells noxyard about itself.

RESULTS_FOLDER = "CI_RESULTS_FOLDER"
REPORTS_ARTIFACT = "CI_REPORTS_ARTIFACT"
FETCHED = "CI_FETCHED_ARTIFACTS"
FETCHED_FROM = "CI_FETCHED_FROM_RUN"
