"""The `bisect` session: runs another session on release after release, or commit after commit."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from noxyard import catalog
from noxyard.core.cancel import signals_interrupt
from noxyard.core.engine.run import make_workdir
from noxyard.core.environments.indexes import Indexes
from noxyard.core.files import lock_beside, remove_tree, stat_all, walk, write_json
from noxyard.core.network.download import Downloads
from noxyard.core.network.git import commit_of
from noxyard.core.network.lockfile import is_remote
from noxyard.core.pipelines import Pipeline, pipeline
from noxyard.core.plan import Plan
from noxyard.core.records import RunRecord
from noxyard.core.references import input_paths
from noxyard.core.report import console
from noxyard.core.report.summary import Line
from noxyard.core.request import Request, split_title
from noxyard.core.run import Invocation, Shared, find_session, passed, run, tool
from noxyard.core.settings import Packages, Settings
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import plural
from noxyard.core.verdict import Context, Table, Verdict
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ort.diagnose.compare import Compare
from noxyard.ort.diagnose.model import RunModel
from noxyard.tools.bisect.search import CommitRange, Neighbours, Range, ReleaseRange, Search


class Bisect(Settings, table="bisect", shorthand="session"):
    """Between which two ends `bisect` searches, and which session decides."""

    good: str = ""
    """Where the session passes: a release, as `pypi:VERSION`, or a revision, as `git:REV`."""
    bad: str = ""
    """Where it fails: a REF of the same kind, which may be the older of the two."""
    session: str = ""
    """The session that decides, such as `llama2(fp16)`; with `run_model.file`, `run_model`."""

    def ends(self) -> tuple[str, str, str]:
        """The kind of both ends, `pypi` or `git`, and what follows it in `good` and in `bad`."""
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
        return kinds[0], names[0], names[1]


@tool(Bisect)
def bisect(call: Invocation) -> None:
    """Find the two neighbouring releases, or commits, between which a session's result changes."""
    cfg = call.settings(Bisect)
    kind, good, bad = cfg.ends()
    title = cfg.session.strip() or ("run_model" if call.settings(RunModel).file else "")
    pipeline, variant = _deciding_session(title)
    if call.request.shell is not None or call.request.json:
        raise NoxyardError("bisect takes no --shell or --json.", f"Give that to {title} itself.")
    if call.inputs.bundle and not call.inputs.offline:
        raise NoxyardError("bisect cannot know beforehand what it needs.", "Leave --prefetch out.")
    if kind == "pypi" and call.request.wheel:
        raise NoxyardError("bisect chooses the wheel of each run.", "Leave --wheel out.")

    replay = call.request.replace(session=pipeline.name, variant=variant, replay="bisect")
    wheel = cfg.good if kind == "pypi" else replay.wheel
    sample = call.sample_plan(_against(call, replay, cfg.good).replace(wheel=wheel), pipeline)
    checkout = _checkout(call, title, sample) if kind == "git" else None
    between: Range = CommitRange(good, bad, checkout) if checkout else _releases(call, good, bad)
    if between.good == between.bad:
        raise NoxyardError(f"Both ends are {between.good}.", "Name two different ones.")
    if sample and sample.unpublished:
        _say(f"It never publishes, so each run leaves out {', '.join(sample.unpublished)}.")
    if call.request.dry_run:
        _say(f"{title} would run at {between.bad} and {between.good}, and then between them.")
        return

    deciding = _against(call, replay, between.good)
    if checkout:
        deciding = _with_commits(call, deciding, checkout)

    def run_at(ref: str) -> RunRecord:
        if checkout:
            source = call.checkouts.worktree(checkout, ref.removeprefix("git:"), "bisect")
            request = deciding.replace(source=source)
        else:
            request = deciding.replace(wheel=ref)
        record = run(request, Shared(call.secrets))
        if record.status == "cancelled":
            raise KeyboardInterrupt
        return record

    make_workdir(call.inputs.workdir)
    question = _identity(call, deciding, between, sample)
    folder = call.inputs.workdir / "state" / f"bisect-{question}"
    search = Search(between, run_at, _say, folder / "progress.json")
    # It is made first, so that its record has the time of the whole search.
    conclusion = Invocation(call.request.replace(only=()), Shared(call.secrets))
    answered = passed(conclusion.run(_answer(search, title, _find(search))))
    remove_tree(folder)
    if not answered:
        raise NoxyardError("bisect found no two neighbours.")


def _find(search: Search) -> Neighbours | str:
    search.progress.parent.mkdir(parents=True, exist_ok=True)
    try:
        with lock_beside(search.progress.parent).held(), signals_interrupt():
            return search.find()
    except NoxyardError as error:
        return str(error)
    except KeyboardInterrupt:
        _say("Interrupted. The same command goes on from here.")
        raise


def _say(text: str) -> None:
    console.show([Line(), Line([("bisect: ", "bold magenta")], [(text, "bold")])])


def _deciding_session(title: str) -> tuple[Pipeline, str | None]:
    if not title:
        raise NoxyardError("bisect.session is not set.", "Name one: nox -s bisect -- smoke.")
    name, variant = split_title(title)
    if (found := find_session(name)) is None:
        nearest = did_you_mean(name, [*catalog.OWN, *catalog.SESSIONS])
        raise NoxyardError(f"There is no session {name}.", nearest)
    if not isinstance(found, Pipeline):
        raise NoxyardError(f"{name} cannot decide a bisection.", "Name a session that tests.")
    if variant not in (found.variants or (None,)):
        choices = [f"{name}({each})" for each in found.variants] or [name]
        raise NoxyardError(f"bisect.session is {title}.", f"Use {' or '.join(choices)}.")
    return found, variant


def _compares(request: Request) -> bool:
    """Whether its session is `compare`, or a team's extension of that."""
    return isinstance(catalog.load(request.session).forms.get(None), Compare)


def _against(call: Invocation, request: Request, good: str) -> Request:
    """Make the good end the base of a comparison, unless the user has named another base."""
    if not _compares(request) or call.settings(Compare).base:
        return request
    return request.replace(set=(*request.set, f"compare.base={good}"))


def _checkout(call: Invocation, title: str, sample: Plan | None) -> Path:
    read = [each.path for each in (sample.checkouts if sample else ()) if each.path]
    if checkout := call.request.source or next(iter(read), None):
        return checkout
    raise NoxyardError(f"{title} has no checkout to take revisions from.", "Pass --source DIR.")


def _with_commits(call: Invocation, request: Request, checkout: Path) -> Request:
    """Put commits in the request's `git:` REFs: the worktree has none of the user's branches."""

    def pinned(ref: str | None) -> str | None:
        named = re.fullmatch("(?i)git:(.+)", ref or "")
        return f"git:{commit_of(checkout, named[1].strip())}" if named else None

    base = pinned(call.settings(Compare).base) if _compares(request) else None
    return request.replace(
        wheel=pinned(request.wheel) or request.wheel,
        set=(*request.set, f"compare.base={base}") if base else request.set,
    )


def _releases(call: Invocation, good: str, bad: str) -> ReleaseRange:
    found = Indexes.of(call.settings(Packages), call.request.invoked_from)
    indexes, links = found.urls, found.find_links
    if call.inputs.offline and any(map(is_remote, (*indexes, *links))):
        raise NoxyardError(
            "bisect has to ask the package index which releases there are.",
            "Leave --offline out, or name an index on disk in packages.index_url.",
        )
    return ReleaseRange(good, bad, "onnxruntime", indexes, links, call.settings(Downloads))


def _identity(call: Invocation, request: Request, between: Range, sample: Plan | None) -> str:
    """Return a digest of the question, so that tries with other settings or files do not count."""
    refs = [ref for step in sample.steps.values() for ref in step.refs] if sample else []
    paths = input_paths(refs)
    files = {}
    for path in sorted({*paths, request.noxfile}):
        names = walk(path, {".git", ".nox", ".noxyard", "__pycache__"}) if path.is_dir() else [""]
        files[str(path)] = {name: each[1:3] for name, each in stat_all(path, names).items()}
    settings = [(each.table, each.value) for each in call.config.layers]
    return digest_of([between.good, between.bad, repr((request, settings)), files])[:10]


# The plan that gives a finished bisection its own record, report and bisect.json.

FORMAT = 1
_MOST_NAMED = 10
_LONGEST_REASON = 110


def _answer(search: Search, session: str, found: Neighbours | str) -> Pipeline:
    """Return a pipeline that reports the neighbours, or else why there are none."""
    tried = search.tried.values()
    result: dict[str, Any] = {"format": FORMAT, "session": session, "good": None, "bad": None}
    result["between"], warnings = [], []
    result["tried"] = [
        {"ref": each.ref, "status": each.status, "run": each.run, "reason": each.reason}
        for each in tried
    ]
    if isinstance(found, str):
        summary = found
    else:
        result |= {"good": found.good, "bad": found.bad, "between": found.between}
        summary, warnings = _summary(search, session, found), _warnings(search, found)
    rows = tuple(
        (search.range.describe(each.ref), each.status, _shortened(each.reason)) for each in tried
    )
    verdict = Verdict(
        not isinstance(found, str), summary, table=Table(("tried", "status", "why"), rows)
    )

    @pipeline()
    def bisect(plan: Plan) -> None:
        written = plan.call("result", _write, result, warnings, remember=False)
        kept = plan.artifact("bisect", written.out)
        plan.gate("answer", _given, verdict, after=[kept], remember=False)

    return bisect


def _summary(search: Search, session: str, found: Neighbours) -> str:
    good, bad = map(search.range.describe, (found.good, found.bad))
    if found.newer == found.bad:
        return f"{session} passes at {good}, and fails from {bad} on."
    return f"{session} fails at {bad}, and passes from {good} on."


def _warnings(search: Search, found: Neighbours) -> list[str]:
    describe, warnings = search.range.describe, []
    if found.between:
        more = len(found.between) - _MOST_NAMED
        names = ", ".join(map(describe, found.between[:_MOST_NAMED]))
        warnings.append(
            f"{plural(len(found.between), search.range.noun)} between the two could not be tested, "
            f"and may hold the change: {names}{f', and {more} more' if more > 0 else ''}."
        )
    for ref in (found.good, found.bad):
        if ref not in search.tried or search.tried[ref].status == "skipped":
            warnings.append(
                f"{describe(ref)} was not tested itself. As in git bisect, it is taken to behave "
                "as a later commit does, which was."
            )
    return warnings


def _shortened(reason: str) -> str:
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."


def _write(ctx: Context, result: dict[str, Any], warnings: list[str]) -> None:
    write_json(ctx.out / "bisect.json", result)
    for warning in warnings:
        ctx.warn(warning)


def _given(verdict: Verdict) -> Verdict:
    return verdict
