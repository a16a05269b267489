"""The `bisect` session: runs another session on release after release, or commit after commit."""

from __future__ import annotations

import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from noxyard import catalog
from noxyard.catalog import nox_call
from noxyard.core.cancel import signals_interrupt
from noxyard.core.engine.run import make_workdir
from noxyard.core.environ import changed_variables
from noxyard.core.files import (
    lock_beside,
    remove_tree,
    stat_all,
    walk,
    write_atomically,
    write_json,
)
from noxyard.core.network.git import commit_of
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import Plan
from noxyard.core.records import Listener, RunRecord
from noxyard.core.references import input_paths
from noxyard.core.report import console
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.request import Request, split_title
from noxyard.core.run import Invocation, Shared, find_in_nox, passed, run, tool
from noxyard.core.settings import Settings
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import plural, printable, shorten
from noxyard.core.verdict import Table, Verdict
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ort.diagnose.compare import Compare
from noxyard.ort.diagnose.model import RunModel, holds_tests, lacks_expected_outputs
from noxyard.ort.releases import PUBLISHED
from noxyard.tools.reported import reports_named
from noxyard.tools.reproduce import from_reports, index_ref, only_prepares, recorded_wheel
from noxyard.tools.search import (
    Breakage,
    CommitRange,
    Criterion,
    Neighbours,
    Range,
    ReleaseRange,
    Search,
    Try,
    faults,
    record_answer,
)


class Bisect(Settings, table="bisect", shorthand="session"):
    """The two ends that `bisect` searches between, and the session that tests each step."""

    good: str = ""
    """A release (`pypi:VERSION`) or a revision (`git:REV`) at which the session passes."""
    bad: str = ""
    """An older or newer release or revision at which the session fails. With a CI job's reports, it
    defaults to the one that the job tested."""
    session: str = ""
    """The session to run, such as `llama2(fp16)`, or the reports of a failed CI job. If
    `run_model.file` is set, it defaults to `run_model`."""
    match: str = ""
    """A regular expression for the failure to follow. Any other result then counts as good."""
    first: tuple[str, ...] = ()
    """Suspected revisions, the likeliest first. Each is tried with its parent before halving."""

    def __post_init__(self) -> None:
        try:
            re.compile(self.match)
        except re.error as error:
            raise NoxyardError(
                f"bisect.match is not a regular expression: {error}.",
                "Put a backslash before each bracket that is meant as text.",
            ) from None

    def ends(self) -> tuple[str, str, str]:
        """Return the ends' kind, `pypi` or `git`, and the good and bad end without that prefix."""
        kinds, names = [], []
        for key in ("good", "bad"):
            ref = getattr(self, key).strip()
            kind, _, name = ref.partition(":")
            if kind.lower() not in ("pypi", "git") or not name.strip():
                raise NoxyardError(
                    f"bisect.{key} is {ref!r}." if ref else f"bisect.{key} is not set.",
                    "Name a release, as in pypi:1.21.0, or a revision, as in git:v1.21.0.",
                )
            kinds.append(kind.lower())
            names.append(name.strip())
        if kinds[0] != kinds[1]:
            raise NoxyardError(
                "One end is a release, and the other a revision.",
                "Name two releases, or two revisions; a release's tag is one, as in git:v1.21.0.",
            )
        if self.first and kinds[0] == "pypi":
            raise NoxyardError(
                "bisect.first names revisions, but the ends are releases.",
                "Leave it out, or name the releases' tags, as in git:v1.21.0.",
            )
        return kinds[0], names[0], names[1]


@tool(Bisect)
def bisect(call: Invocation) -> None:
    """Find the release or commit at which a session starts or stops failing."""
    cfg = call.settings(Bisect)
    if call.request.shell is not None or call.request.json:
        raise NoxyardError("bisect takes no --shell or --json.", "Give that to the session itself.")
    if call.inputs.bundle and not call.inputs.offline:
        raise NoxyardError("bisect cannot know beforehand what it needs.", "Leave --prefetch out.")
    title = cfg.session.strip()
    is_session = find_in_nox(split_title(title)[0]) is not None
    if reports := reports_named(call, title, lambda path: not is_session and os.path.exists(path)):  # noqa: PTH110
        repeat = from_reports(call, reports, "bisect", with_wheel=False)
        cfg, replay = _as_reported(cfg, repeat.record, repeat.request)
        with changed_variables(dict(repeat.variables)):
            _bisect(call, cfg, replay, list(faults(repeat.record)))
    else:
        cfg.ends()
        title = title or (catalog.nox_name("run_model") if call.settings(RunModel).file else "")
        found, variant = _deciding_session(title)
        _bisect(call, cfg, call.request.replace(session=found.name, variant=variant), [])


def _as_reported(cfg: Bisect, record: RunRecord, request: Request) -> tuple[Bisect, Request]:
    """Make the reported run's release or commit the bad end, unless the user has named one."""
    release, commit = "", str(record.origin.get("commit") or record.inputs.get("commit"))
    if (wheel := recorded_wheel(record)) and wheel.origin == "index":
        release = index_ref(wheel)
    # A stranger's record may choose only among ONNX Runtime's own releases.
    release = release if re.fullmatch(PUBLISHED, release) else ""
    revision = f"git:{commit}" if re.fullmatch("[0-9a-f]{40,64}", commit) else ""
    by_commit = cfg.good.strip().lower().startswith("git:")
    if by_commit and release and record.origin.get("commit") and not request.wheel:
        request = request.replace(wheel=release)  # The checkout was tested on a released wheel.
    return dataclasses.replace(cfg, bad=cfg.bad or (revision if by_commit else release)), request


def _bisect(typed: Invocation, cfg: Bisect, replay: Request, reported: list[Breakage]) -> None:
    """Check the call, run the search, and report its answer.

    `typed` is the user's own call, and `replay` is the request of the deciding session.
    """
    kind, good, bad = cfg.ends()
    if kind == "pypi" and replay.wheel:
        raise NoxyardError("bisect chooses the wheel of each run.", "Leave --wheel out.")
    replay = replay.replace(replay="bisect")
    call, title = Invocation(replay, typed.shared), replay.title
    wheel = cfg.good if kind == "pypi" else replay.wheel
    sampled = _with_base(call, replay, cfg.good).replace(wheel=wheel)
    sample = call.sample_plan(sampled, catalog.load(replay.session))
    checkout = _checkout(call, title, sample) if kind == "git" else None
    between = CommitRange(good, bad, checkout) if checkout else ReleaseRange(good, bad, call)
    if between.good == between.bad:
        raise NoxyardError(f"Both ends are {between.good}.", "Name two different ones.")
    first = _first_refs(cfg, between, checkout) if checkout and cfg.first else []
    if sample and sample.unpublished:
        _say(f"It never publishes, so each run leaves out {', '.join(sample.unpublished)}.")
    if call.request.dry_run:
        _say(f"{title} would run at {between.bad} and {between.good}, and then between them.")
        return

    deciding = _with_base(call, replay, between.good)
    if checkout:
        deciding = _with_pinned_commits(call, deciding, checkout)
    make_workdir(call.inputs.workdir)
    folder = (
        call.inputs.workdir / "state" / f"bisect-{_search_digest(call, deciding, between, sample)}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    runner = _Runner(call, deciding, checkout, sample, cfg.match)
    steps = sample.steps.values() if sample else ()
    criterion = Criterion(cfg.match, reported, {s.name for s in steps if only_prepares(s)})
    search = Search(between, runner.attempt, _say, folder / "progress.json", criterion, first)
    # The final record's duration counts from here, so that it covers the whole search.
    conclusion = Invocation(typed.request.replace(only=()), Shared(call.secrets))
    found: Neighbours | str
    try:
        with lock_beside(folder).held(), signals_interrupt():
            runner.expect_outputs_of(between, folder / "expected.npz")
            found = search.find()
    except NoxyardError as error:
        found = str(error)
    except KeyboardInterrupt:
        _say("Interrupted. Run the same command to resume.")
        raise
    finally:
        call.checkouts.release()
    _conclude(conclusion, search, title, found, folder)


@dataclasses.dataclass
class _Runner:
    """Runs the deciding session on a REF, with its output in the logs and not on the console."""

    call: Invocation
    request: Request
    checkout: Path | None
    sample: Plan | None
    pattern: str

    def attempt(self, ref: str, again: str) -> Try:
        return Try.of(ref, self._run(ref, again), self.pattern)

    def _run(self, ref: str, again: str = "") -> RunRecord:
        request = self.request.replace(again=self._steps_to_rerun(again) if again else ())
        if self.checkout:
            commit = ref.removeprefix("git:")
            whole = not self.sample or self.sample.needs_submodules
            source = self.call.checkouts.worktree(self.checkout, commit, "bisect", submodules=whole)
            request = request.replace(source=source)
        else:
            request = request.replace(wheel=ref)
        record = run(request, Shared(self.call.secrets), _QuietListener())
        passed(record)  # This raises KeyboardInterrupt if the run was cancelled.
        return record

    def _steps_to_rerun(self, name: str) -> tuple[str, ...]:
        """Return a step and those whose results it reads, except downloads, installs and builds."""
        names = {name}
        for step in reversed(self.sample.ordered() if self.sample else []):
            if step.name != name and (only_prepares(step) or step.states):
                names.discard(step.name)
            elif step.name in names:
                names.update(step.uses)
        return tuple(sorted(names))

    def expect_outputs_of(self, between: Range, kept: Path) -> None:
        """If the model has no expected outputs, save the good end's in `kept` and expect those."""
        defaults = catalog.load(self.request.session).forms.get(None)
        if not isinstance(defaults, RunModel):
            return
        cfg = self.call.config.apply(defaults)
        if (cfg.file and holds_tests(cfg.file)) or not lacks_expected_outputs(cfg):
            return
        name = between.describe(between.good)
        if not kept.exists():
            record = self._run(between.good)
            if not (folder := record.artifacts.get("run_model")):
                return  # It gave no outputs, and the check of the ends will say why.
            write_atomically(kept, Path(folder, "data.npz").read_bytes())
            if fault := next((e for e in faults(record) if e.kind != "inconclusive"), None):
                _say(f"warning: run_model alone fails at {name}. {fault.reason}")
        _say(f"The outputs of {name} are the expected ones.")
        self.request = self.request.replace(set=(*self.request.set, f"run_model.baseline={kept}"))


class _QuietListener(Listener):
    def step_waiting(self, name: str, what: str) -> None:
        _say(f"{name} is waiting: another run is using {what}.")


def _say(text: str) -> None:
    console.show([Line([("bisect: ", "bold magenta"), (printable(text), "")])])


def _deciding_session(title: str) -> tuple[Pipeline, str | None]:
    if not title:
        raise NoxyardError(
            "bisect.session is not set.", f"Name one: {nox_call('bisect')} -- smoke."
        )
    name, variant = split_title(title)
    if name in catalog.RENAMED:
        raise NoxyardError(
            f"This noxfile's {name} is not a pipeline, so it cannot decide a bisection.",
            f"The built-in one is {catalog.nox_name(name)}.",
        )
    if (found := find_in_nox(name)) is None:
        nearest = did_you_mean(name, [*catalog.OWN, *catalog.SESSIONS])
        raise NoxyardError(f"There is no session {name}, and no such reports.", nearest)
    if not isinstance(found, Pipeline):
        raise NoxyardError(f"{name} cannot decide a bisection.", "Name a session that tests.")
    if variant not in (found.variants or (None,)):
        choices = [f"{name}({each})" for each in found.variants] or [name]
        raise NoxyardError(f"bisect.session is {title}.", f"Use {' or '.join(choices)}.")
    return found, variant


def _compares(request: Request) -> bool:
    """Return whether the request's session is `compare`, or a team's extension of it."""
    return isinstance(catalog.load(request.session).forms.get(None), Compare)


def _with_base(call: Invocation, request: Request, good: str) -> Request:
    """Make the good end the base of a comparison, unless the user has named another base."""
    if not _compares(request) or call.settings(Compare).base:
        return request
    return request.replace(set=(*request.set, f"compare.base={good}"))


def _checkout(call: Invocation, title: str, sample: Plan | None) -> Path:
    read = [each.path for each in (sample.checkouts if sample else ()) if each.path]
    if checkout := call.request.source or next(iter(read), None):
        return checkout
    raise NoxyardError(f"{title} has no checkout to take revisions from.", "Pass --source DIR.")


def _first_refs(cfg: Bisect, between: Range, checkout: Path) -> list[str]:
    """Return the REFs of `bisect.first`. Raise unless exactly one end has each."""
    ends = (between.good, between.bad)
    inside = {*between.history(*ends).parents, *between.history(*reversed(ends)).parents}
    refs = []
    for name in cfg.first:
        ref = f"git:{commit_of(checkout, re.sub('(?i)^git:', '', name.strip()))}"
        if ref not in inside:
            raise NoxyardError(
                f"bisect.first has {between.describe(ref)}, which is not between the two ends.",
                "Take it out, or choose ends of which only one has it.",
            )
        refs.append(ref)
    return refs


def _with_pinned_commits(call: Invocation, request: Request, checkout: Path) -> Request:
    """Resolve the request's `git:` REFs to commits, since the worktree has no branches."""

    def pinned(ref: str | None) -> str | None:
        named = re.fullmatch("(?i)git:(.+)", ref or "")
        return f"git:{commit_of(checkout, named[1].strip())}" if named else None

    base = pinned(call.settings(Compare).base) if _compares(request) else None
    return request.replace(
        wheel=pinned(request.wheel) or request.wheel,
        set=(*request.set, f"compare.base={base}") if base else request.set,
    )


def _search_digest(call: Invocation, request: Request, between: Range, sample: Plan | None) -> str:
    """Return a digest of the ends, settings and input files. Only an equal search resumes."""
    refs = [ref for step in sample.steps.values() for ref in step.refs] if sample else []
    paths = input_paths(refs)
    files = {}
    for path in sorted({*paths, request.noxfile}):
        names = walk(path, {".git", ".nox", ".noxyard", "__pycache__"}) if path.is_dir() else [""]
        files[str(path)] = {name: each[1:3] for name, each in stat_all(path, names).items()}
    settings = [(each.table, each.value) for each in call.config.layers]
    return digest_of([between.good, between.bad, repr((request, settings)), files])[:10]


# The answer goes into a run record, bisect.json and the console.

FORMAT = 1
_MOST_NAMED = 10


def _conclude(
    call: Invocation, search: Search, session: str, found: Neighbours | str, folder: Path
) -> None:
    """Record and print the answer. Raise if there is none.

    `found` is the error's text if the search stopped without two neighbours.
    """
    answer = None if isinstance(found, str) or found.between else found
    summary = found if isinstance(found, str) else _summary(search, session, found)
    notes = list(_notes(search, answer)) if answer else []
    result = _result(search, session, found)
    if answer and search.range.noun == "release":
        result["commits"] = _command_for_commits(call, answer)
    criterion, tries = search.criterion, [*search.tried.values(), *search.repeated]
    rows = tuple(
        (search.range.describe(e.ref), criterion.side(e), shorten(criterion.reason(e), 110), e.run)
        for e in tries
    )
    verdict = Verdict(bool(answer), summary, table=Table(("tried", "result", "why", "run"), rows))

    with tempfile.TemporaryDirectory() as files:
        write_json(Path(files, "bisect.json"), result)
        record, report = record_answer(call, "bisect", Path(files), notes, verdict)
    succeeded = passed(record)
    remove_tree(folder)
    if not succeeded:
        console.show([report])
        raise NoxyardError(f"bisect found no two neighbours. {record.error or summary}")
    lines = [Line(), Line([(printable(summary), "bold")])]
    lines += [*(labelled("note", printable(each)) for each in notes), report]
    if command := result.get("commits"):
        lines.append(labelled("commits", command, wrap=False))
    console.show(lines)


def _result(search: Search, session: str, found: Neighbours | str) -> dict[str, Any]:
    criterion = search.criterion

    def entry(tried: Try) -> dict[str, str]:
        side = criterion.side(tried)
        status = "skipped" if side == "skipped" else "failed" if tried.reason else "passed"
        facts = {"ref": tried.ref, "side": side, "status": status, "run": tried.run}
        return {**facts, "reason": criterion.reason(tried)}

    result: dict[str, Any] = {"format": FORMAT, "session": session, "followed": None}
    if fault := criterion.followed:
        result["followed"] = {"step": fault.step, "case": fault.case, "kind": fault.kind}
    result |= {"good": None, "bad": None, "between": [], "commits": None}
    if not isinstance(found, str):
        result |= {"good": found.good, "bad": found.bad, "between": found.between}
    result["tried"] = list(map(entry, search.tried.values()))
    result["repeated"] = list(map(entry, search.repeated))
    return result


def _summary(search: Search, session: str, found: Neighbours) -> str:
    describe, criterion = search.range.describe, search.criterion
    good, bad = describe(found.good), describe(found.bad)
    if found.between:
        return (
            f"The change lies between {good} and {bad}, where "
            f"{plural(len(found.between), search.range.noun)} could not be tested: "
            f"{_listing(list(map(describe, found.between)))}. "
            "Fix what stopped those, or say with bisect.match which failure counts."
        )
    assert criterion.followed
    kind = "" if criterion.followed.kind in ("", "verdict") else f" ({criterion.followed.kind})"
    what = f"The failure of {criterion.followed.name}{kind} in {session}"
    if criterion.pattern:
        what = f"The failure in {session} that fits bisect.match"
    if found.newer == found.bad:
        return f"{what} is absent at {good}, and there from {bad} on."
    return f"{what} is there at {bad}, and gone from {good} on."


def _notes(search: Search, found: Neighbours) -> Iterator[str]:
    if reason := search.repeated[0].reason:
        yield f"{search.range.describe(found.good)} fails too, in another way. {reason}"
    if others := [each.name for each in search.criterion.others]:
        yield (
            f"These also fail at bisect.bad, and were not followed: {_listing(others)}. "
            "bisect.match chooses among them."
        )


def _listing(names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _command_for_commits(call: Invocation, found: Neighbours) -> str:
    """Return the command that continues the search among the commits between the two releases."""
    request = call.repeat(call.request.profile)
    ends = {"bisect.good": found.good, "bisect.bad": found.bad}
    kept = [each for each in request.set if each.partition("=")[0] not in ends]
    tags = [f"{key}=git:v{re.split('[:=]', ref)[-1]}" for key, ref in ends.items()]
    source = request.source or request.invoked_from / "ONNXRUNTIME_CLONE"
    return command_line(request.replace(source=source, set=(*kept, *tags)).argv())
