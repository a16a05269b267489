"""The `bisect` session: runs another session on release after release, or commit after commit."""

from __future__ import annotations

import re
import time
from pathlib import Path

from noxyard import catalog
from noxyard.bisection.answer import answer
from noxyard.bisection.ranges import CommitRange, Range, ReleaseRange
from noxyard.bisection.search import Neighbours, Search
from noxyard.bisection.settings import Bisect
from noxyard.cache.hashing import digest_of, stat_all
from noxyard.cli.invocation import Invocation, command, find_session
from noxyard.cli.launcher import run_session
from noxyard.compare.settings import Compare
from noxyard.config.settings import Packages
from noxyard.diagnose.model import RunModel
from noxyard.engine import records
from noxyard.errors import NotReplayable, NoxyardError, did_you_mean
from noxyard.model.record import RunRecord
from noxyard.plan import Pipeline, Plan
from noxyard.report import console
from noxyard.report.summary import Line
from noxyard.runners.indexes import Indexes
from noxyard.transfer.download import Downloads
from noxyard.transfer.lockfile import is_remote
from noxyard.transfer.worktree import commit_of
from noxyard.util import locks
from noxyard.util.cancel import signals_interrupt
from noxyard.util.files import remove_tree, walk


@command(Bisect)
def bisect(call: Invocation) -> None:
    """Find the two neighbouring releases, or commits, between which a session's result changes."""
    cfg = call.settings(Bisect)
    kind, good, bad = cfg.ends()
    title = cfg.session.strip() or ("run_model" if call.settings(RunModel).file else "")
    pipeline, variant = _deciding_session(title)
    if call.options.shell is not None or call.options.json:
        raise NoxyardError("bisect takes no --shell or --json.", f"Give that to {title} itself.")
    if call.inputs.bundle and not call.inputs.offline:
        raise NoxyardError("bisect cannot know beforehand what it needs.", "Leave --prefetch out.")
    if kind == "pypi" and call.options.wheel:
        raise NoxyardError("bisect chooses the wheel of each run.", "Leave --wheel out.")

    replay = call.derive(replay="bisect")
    sample = _sample_plan(_against(replay, pipeline, cfg.good), kind, pipeline, variant)
    checkout = _checkout(call, title, sample) if kind == "git" else None
    between: Range = CommitRange(good, bad, checkout) if checkout else _releases(call, good, bad)
    if between.good == between.bad:
        raise NoxyardError(f"Both ends are {between.good}.", "Name two different ones.")
    if sample and sample.unpublished:
        _say(f"It never publishes, so each run leaves out {', '.join(sample.unpublished)}.")
    if call.options.dry_run:
        _say(f"{title} would run at {between.bad} and {between.good}, and then between them.")
        return

    deciding = _against(replay, pipeline, between.good)
    if checkout:
        deciding = _with_commits(deciding, pipeline, checkout)

    def run(ref: str) -> RunRecord:
        if checkout:
            one = deciding.derive(
                source=call.checkouts.worktree(call, checkout, ref.removeprefix("git:"), "bisect")
            )
        else:
            one = deciding.derive(wheel=ref)
        record = run_session(one, pipeline, variant)
        if record.status == "cancelled":
            raise KeyboardInterrupt
        return record

    records.make_workdir(call.inputs.workdir)
    folder = call.inputs.workdir / "state" / f"bisect-{_identity(deciding, title, between, sample)}"
    search = Search(between, run, _say, folder / "progress.json")
    began = time.monotonic()
    conclusion = answer(search, title, _find(search))
    spent = time.monotonic() - began
    record = run_session(call.derive(only=()), conclusion, None, seconds_before=spent)
    if record.status == "cancelled":
        raise KeyboardInterrupt
    remove_tree(folder)
    if record.status != "passed":
        raise NoxyardError("bisect found no two neighbours.")


def _find(search: Search) -> Neighbours | str:
    search.progress.parent.mkdir(parents=True, exist_ok=True)
    try:
        with locks.beside(search.progress.parent).held(), signals_interrupt():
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
    name, _, variant = title.removesuffix(")").partition("(")
    if (found := find_session(name)) is None:
        nearest = did_you_mean(name, [*catalog.OWN, *catalog.SESSIONS])
        raise NoxyardError(f"There is no session {name}.", nearest)
    if not isinstance(found, Pipeline):
        raise NoxyardError(f"{name} cannot decide a bisection.", "Name a session that tests.")
    if variant not in (found.variants or ("",)):
        choices = [f"{name}({each})" for each in found.variants] or [name]
        raise NoxyardError(f"bisect.session is {title}.", f"Use {' or '.join(choices)}.")
    return found, variant or None


def _compares(pipeline: Pipeline) -> bool:
    """Whether it is `compare`, or a team's extension of that."""
    return isinstance(pipeline.forms.get(None), Compare)


def _against(call: Invocation, pipeline: Pipeline, good: str) -> Invocation:
    """A slowdown is one against the good end, unless the user has named another base."""
    if not _compares(pipeline) or call.settings(Compare).base:
        return call
    return call.derive(set=(*call.options.set, f"compare.base={good}"))


def _sample_plan(
    call: Invocation, kind: str, pipeline: Pipeline, variant: str | None
) -> Plan | None:
    """A plan of the session, to learn what it reads. The first run explains one that fails."""
    wheel = call.settings(Bisect).good if kind == "pypi" else call.options.wheel
    try:
        return call.derive(dry_run=True, wheel=wheel).choose(pipeline, variant)[0]
    except NotReplayable:
        raise
    except NoxyardError:
        return None


def _checkout(call: Invocation, title: str, sample: Plan | None) -> Path:
    read = [each.path for each in (sample.checkouts if sample else ()) if each.path]
    if checkout := call.options.source or next(iter(read), None):
        return checkout
    raise NoxyardError(f"{title} has no checkout to take revisions from.", "Pass --source DIR.")


def _with_commits(call: Invocation, pipeline: Pipeline, checkout: Path) -> Invocation:
    """The call with commits in its `git:` REFs: the worktree has none of the user's branches."""

    def pinned(ref: str | None) -> str | None:
        named = re.fullmatch("(?i)git:(.+)", ref or "")
        return f"git:{commit_of(checkout, named[1].strip())}" if named else None

    base = pinned(call.settings(Compare).base) if _compares(pipeline) else None
    return call.derive(
        wheel=pinned(call.options.wheel) or call.options.wheel,
        set=(*call.options.set, f"compare.base={base}") if base else call.options.set,
    )


def _releases(call: Invocation, good: str, bad: str) -> ReleaseRange:
    found = Indexes.of(call.settings(Packages), call.invoked_from)
    indexes, links = found.urls, found.find_links
    if call.inputs.offline and any(map(is_remote, (*indexes, *links))):
        raise NoxyardError(
            "bisect has to ask the package index which releases there are.",
            "Leave --offline out, or name an index on disk in packages.index_url.",
        )
    return ReleaseRange(good, bad, "onnxruntime", indexes, links, call.settings(Downloads))


def _identity(call: Invocation, title: str, between: Range, sample: Plan | None) -> str:
    """A digest of the question. Tries that were made with other settings or files do not count."""
    refs = [ref for step in sample.steps.values() for ref in step.refs] if sample else []
    paths = {ref.root.path for ref in refs if ref.root.kind == "input" and ref.root.path}
    files = {}
    for path in sorted({*paths, call.root / "noxfile.py"}):
        names = walk(path, {".git", ".nox", ".noxyard", "__pycache__"}) if path.is_dir() else [""]
        files[str(path)] = {name: each[1:3] for name, each in stat_all(path, names).items()}
    settings = [(each.table, each.value) for each in call.config.layers]
    return digest_of([title, between.good, between.bad, repr((call.options, settings)), files])[:10]
