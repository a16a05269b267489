"""Searches for the release or commit at which a failure comes or goes, for `bisect` and `triage`.

Each try runs a session on one REF, and its record puts that REF on the good or the bad side.
"""

from __future__ import annotations

import bisect
import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from noxyard.core.environments.indexes import Indexes, package_network
from noxyard.core.files import read_own_json, write_json
from noxyard.core.network.access import Network, NetworkError, file_url_path, is_remote, shown
from noxyard.core.network.download import Downloads
from noxyard.core.network.git import Git, GitError, commit_of
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.records import Listener, RunRecord, StepRecord
from noxyard.core.report import console
from noxyard.core.report.summary import Line, labelled
from noxyard.core.run import Invocation
from noxyard.core.settings import Packages
from noxyard.core.text import plural, shorten, tail_of
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.compare import RESULT_FILE
from noxyard.ort.wheels import IndexRequest, parse_index_ref

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

Side = Literal["good", "bad", "skipped"]

_WHEEL_STEPS = ("wheel", "base:wheel")
_MEDIAN_STEP = "speed"
_LOG_LINES = 200


class Breakage(msgspec.Struct, frozen=True):
    """A step or a test case that failed, and how."""

    step: str
    case: str
    """The test case's name, or "" when the step failed as a whole."""
    kind: str
    """The verdict's symptom, or else how the step failed, such as `timeout`."""
    reason: str = ""
    fits: bool = False
    """Whether the failure's text matches `bisect.match`."""

    @property
    def name(self) -> str:
        return f"{self.step}: {self.case}" if self.case else self.step

    def is_like(self, other: Breakage) -> bool:
        return (self.step, self.case, self.kind) == (other.step, other.case, other.kind)


class Timing(msgspec.Struct, frozen=True):
    """The verdict on one case of compare.json, with the confidence interval of its ratio."""

    name: str
    verdict: str
    interval: list[float] = []


class Try(msgspec.Struct, frozen=True):
    """The result of running the deciding session once, on a release or a revision."""

    ref: str
    run: str
    """The id of the run's record."""
    tested: bool
    """False if the run could not start, or got no wheel."""
    reason: str
    """Why the run failed; empty if it passed."""
    failures: list[Breakage]
    passes: dict[str, list[str]]
    """The names of each step's cases that passed. An empty name stands for the step itself."""
    timings: list[Timing]

    @classmethod
    def of(cls, ref: str, record: RunRecord, pattern: str = "") -> Try:
        failures = list(faults(record, pattern))
        undone = {step.name for step in record.steps if step.status in ("failed", "blocked")}
        tested = record.status == "passed" or (bool(failures) and undone.isdisjoint(_WHEEL_STEPS))
        reason = failures[0].reason if failures else " ".join(record.error.split())
        passes = {step.name: _passes(step) for step in record.steps}
        folder = record.artifacts.get("compare")
        compared = read_own_json(Path(folder, RESULT_FILE)) if folder else {}
        timings = msgspec.convert(compared.get("cases", []), list[Timing])
        return cls(ref, record.id, tested, reason, failures, passes, timings)


def faults(record: RunRecord, pattern: str = "") -> Iterator[Breakage]:
    """Yield what failed, in the plan's order: a step's failed cases, or else the step."""
    for step in (each for each in record.steps if each.status == "failed"):
        verdict = step.verdict
        cases = [each for each in (verdict.cases if verdict else ()) if each.status == "failed"]
        for case in cases:
            text = f"{step.name}: {case.name} failed. {case.detail}"
            yield Breakage(step.name, case.name, case.symptom, _line(text), _fits(pattern, text))
        if not cases:
            kind = (verdict.symptom if verdict else "") or step.failure or ""
            reason = f"{step.name}: {step.problem}"
            fits = bool(pattern) and _fits(pattern, "\n".join([reason, *_details(step)]))
            yield Breakage(step.name, "", kind, _line(reason), fits)


def _details(step: StepRecord) -> Iterator[str]:
    yield step.error
    yield step.first_error
    if step.verdict and step.verdict.table:
        yield from map(" ".join, step.verdict.table.rows)
    if step.log:
        yield from tail_of(Path(step.log), _LOG_LINES)


def _fits(pattern: str, text: str) -> bool:
    return bool(pattern and re.search(pattern, text, re.MULTILINE))


def _line(text: str) -> str:
    return " ".join(text.split())[:1000]


def _passes(step: StepRecord) -> list[str]:
    if step.left_out:
        return []
    cases = step.verdict.cases if step.verdict else ()
    itself = [""] if step.status in ("ran", "skipped") else []
    return itself + [each.name for each in cases if each.status == "passed"]


class Criterion:
    """Chooses the failure that a search follows, and decides whether each try is good or bad."""

    def __init__(
        self, pattern: str = "", reported: Sequence[Breakage] = (), fetching: Collection[str] = ()
    ) -> None:
        self.pattern = pattern
        self.reported = reported
        """The failures of the CI job whose reports the user gave."""
        self.fetching = fetching
        """The steps that download or install. If one fails, the try says nothing."""
        self.followed: Breakage | None = None
        self.others: list[Breakage] = []
        """The bad end's other failures."""
        self._slower: dict[str, float] = {}
        """The cases that regressed at the bad end, with the lower ends of their intervals."""

    def choose(self, bad: Try, good: Try | None) -> None:
        """Follow the bad end's first failure that the good end does not have."""
        self._slower = {t.name: t.interval[0] for t in bad.timings if t.verdict == "regressed"}
        # An inconclusive gate has not seen a fault, so there is none to follow.
        found = [each for each in bad.failures if bad.tested and each.kind != "inconclusive"]
        if self.pattern:
            found = [each for each in found if each.fits]
        elif self.reported:
            places = {(each.step, each.case) for each in self.reported}
            found = [each for each in found if (each.step, each.case) in places]
        if any(each.verdict == "inconclusive" and each.interval for each in bad.timings):
            found = [each for each in found if each.kind != "verdict"]  # It names no symptom.
        new = (each for each in found if good and self._side(good, each) == "good")
        self.followed = next(new, found[0] if found else None)
        self.others = [each for each in bad.failures if each is not self.followed]

    def side(self, tried: Try) -> Side:
        if self.followed:
            return self._side(tried, self.followed)
        return "good" if tried.tested and not tried.failures else "skipped"

    def _side(self, tried: Try, followed: Breakage) -> Side:
        if not tried.tested:
            return "skipped"
        if self.pattern and any(each.fits for each in tried.failures):
            return "bad"
        if followed.step == _MEDIAN_STEP and self._slower and tried.timings:
            side = self._slowdown(tried)
            return "good" if self.pattern and side == "bad" else side
        if self.pattern:
            unfetched = any(each.step in self.fetching for each in tried.failures)
            return "skipped" if unfetched else "good"
        if any(map(followed.is_like, tried.failures)):
            return "bad"
        return "good" if followed.case in tried.passes.get(followed.step, ()) else "skipped"

    def _slowdown(self, tried: Try) -> Side:
        """Judge a try by the cases that regressed at the bad end.

        An inconclusive case is good only when its whole interval lies below the bad end's.
        """
        asked = [each for each in tried.timings if each.name in self._slower]
        if any(each.verdict == "regressed" for each in asked):
            return "bad"
        cleared = [
            each
            for each in asked
            if each.verdict in ("unchanged", "improved")
            or (each.interval and each.interval[-1] < self._slower[each.name])
        ]
        return "good" if len(cleared) == len(self._slower) else "skipped"

    def reason(self, tried: Try) -> str:
        """Return why a try is bad or skipped. For a good one, return what else failed there."""
        side, followed = self.side(tried), self.followed
        if side == "bad" and followed:
            own = (e for e in tried.failures if (e.fits if self.pattern else e.is_like(followed)))
            return next((each.reason for each in own), tried.reason)
        if side == "good":
            return tried.reason and f"Another failure, {tried.reason}"
        return tried.reason or f"{followed.name if followed else 'The test'} did not run."


# The commits or releases that are left to try.


class Ancestry:
    """The commits or releases that may still have caused the change.

    `parents` maps each entry to its parents, in topological order, with the newer end last. An
    entry is "old" if it behaves like the older end, and "new" otherwise. As in `git bisect`, all
    ancestors of an old entry count as old, and so does a parent that is not itself an entry.
    """

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self.parents = parents
        self.skipped: set[str] = set()
        self._bits = {name: 1 << index for index, name in enumerate(parents)}
        self._reach: dict[str, int] = {}
        """For each entry, a bit set of itself and its ancestors."""
        for name, above in parents.items():
            self._reach[name] = self._bits[name]
            for parent in above:
                self._reach[name] |= self._reach.get(parent, 0)
        self._left = (1 << len(parents)) - 1

    def mark_old(self, name: str) -> None:
        self._left &= ~self._reach[name]

    def mark_new(self, name: str) -> None:
        self._left &= self._reach[name]

    def suspects(self) -> list[str]:
        """Return the entries that may be the first new one, oldest first. The last is new."""
        return [name for name, bit in self._bits.items() if bit & self._left]

    def untried(self) -> list[str]:
        return [name for name in self.suspects()[:-1] if name not in self.skipped]

    def next_try(self, first: Sequence[str] = ()) -> str | None:
        """Return the entry that best halves the suspects, or None when nothing is left to try.

        Untestable entries tend to be neighbours, so the choice keeps away from the skipped ones.
        Each entry of `first` that is still a suspect is tried before any halving, followed by its
        parents.
        """
        untried = set(self.untried())
        for name in first:
            if self._bits.get(name, 0) & self._left:
                for each in (name, *self.parents[name]):
                    if each in untried:
                        return each
        sizes = {name: (self._reach[name] & self._left).bit_count() for name in self.suspects()}
        known = sorted({0, len(sizes), *(sizes[name] for name in self.skipped & sizes.keys())})

        def room(name: str) -> int:
            above = bisect.bisect_left(known, sizes[name])
            return min(sizes[name] - known[above - 1], known[above] - sizes[name])

        return max(self.untried(), key=room, default=None)

    def last_old(self) -> str | None:
        """Return the old parent of the suspects. A merge gives its first, and a root None."""
        suspects = dict.fromkeys(self.suspects())
        above = (parent for name in reversed(suspects) for parent in self.parents[name])
        return next((parent for parent in above if parent not in suspects), None)


# A range holds either the releases on the package index, or a repository's commits.


class Range(Protocol):
    """The releases or commits between two ends, each named by a REF."""

    noun: str
    good: str
    bad: str

    def common_ancestors(self) -> list[str]:
        """Return the older end. If the ends are on two branches, return their merge bases."""

    def history(self, old: str, new: str) -> Ancestry:
        """Return the entries that `new` has and `old` does not."""

    def describe(self, ref: str) -> str:
        """Return a short name for messages, such as a commit's id and subject."""


class ReleaseRange:
    noun = "release"

    def __init__(self, good: str, bad: str, call: Invocation) -> None:
        project = "onnxruntime"
        requests = [parse_index_ref(each, project) for each in (good, bad)]
        names = {each.project for each in requests}
        if len(names) > 1:
            raise NoxyardError("The two ends are of different projects.", "Name the same in both.")
        name = names.pop()
        listed = listed_releases(call, name)
        ends = [_listed_as(each, listed) for each in requests]
        # Pre-releases are searched only if one of the ends is a pre-release.
        previews = any(each.is_prerelease for each in ends)
        prefix = "pypi:" if name == project else f"pypi:{name}=="
        self._refs = [
            f"{prefix}{each}" for each in sorted(listed) if previews or not each.is_prerelease
        ]
        self.good, self.bad = (f"{prefix}{each}" for each in ends)

    def common_ancestors(self) -> list[str]:
        return [min(self.good, self.bad, key=self._refs.index)]

    def history(self, old: str, new: str) -> Ancestry:
        places = range(self._refs.index(old), self._refs.index(new))
        return Ancestry({self._refs[index + 1]: [self._refs[index]] for index in places})

    def describe(self, ref: str) -> str:
        return ref


def listed_releases(call: Invocation, project: str) -> set[Version]:
    """Return every version of a project that the user's indexes or `find_links` have."""
    found = Indexes.of(call.settings(Packages), call.request.invoked_from)
    pages = [*(f"{each.rstrip('/')}/{project}/" for each in found.urls), *found.find_links]
    if call.inputs.offline and any(map(is_remote, pages)):
        raise NoxyardError(
            "The search has to ask the package index which releases there are.",
            "Leave --offline out, or name an index on disk in packages.index_url.",
        )
    network = package_network(call.settings(Downloads).network())
    return {each for page in pages for each in _versions(page, project, network)}


def _listed_as(request: IndexRequest, listed: set[Version]) -> Version:
    """Return the newest listed version that satisfies the request."""
    from packaging.specifiers import SpecifierSet

    if fitting := list(SpecifierSet(request.specifiers[0]).filter(listed)):
        return max(fitting)
    newest = f"Its newest is {max(listed)}." if listed else "Check the [packages] settings."
    raise NoxyardError(f"The package index does not list {request.requirements[0]}.", newest)


def _versions(page: str, project: str, network: Network) -> set[Version]:
    """Return the project's versions on an index's page, or in a folder of links."""
    found = set()
    for file in _file_names(page, project, network):
        with contextlib.suppress(ValueError):  # It is neither a wheel nor an sdist.
            parse = parse_wheel_filename if file.endswith(".whl") else parse_sdist_filename
            name, version, *_ = parse(file)
            if name == canonicalize_name(project):
                found.add(version)
    return found


def _file_names(page: str, project: str, network: Network) -> list[str]:
    """Return the files that a page links to or a folder holds. A missing one has none."""
    from pypi_simple import ACCEPT_HTML_PREFERRED, ProjectPage, UnsupportedRepoVersionError

    if folder := Path(page) if Path(page).is_absolute() else file_url_path(page):
        files = [each for each in (folder, folder / "index.html") if each.is_file()]
        html = [each.read_bytes() for each in files if each.suffix in (".html", ".htm")]
        links = [link for each in html for link in ProjectPage.from_html(project, each).packages]
        return [each.name for each in (*files, *folder.glob("*"))] + list(map(_file_name, links))
    try:
        with network.session(page) as session:
            response = session.get(page, headers={"Accept": ACCEPT_HTML_PREFERRED})
    except NetworkError as error:
        raise _cannot_list(page, error.cause, error.remedy) from None
    except (OSError, ValueError) as error:
        failure = network.explain(error)
        raise _cannot_list(page, failure.cause, failure.remedy) from None
    if response.status_code == 404:
        return []
    if not response.ok:
        raise _cannot_list(page, f"status {response.status_code}")
    try:
        if "json" in response.headers.get("Content-Type", ""):
            return [each.filename for each in ProjectPage.from_json_data(response.json()).packages]
        return list(map(_file_name, ProjectPage.from_html(project, response.content).packages))
    except (ValueError, UnsupportedRepoVersionError):
        raise _cannot_list(page, "it is not a package index's page") from None


def _file_name(link: DistributionPackage) -> str:
    """Return the file name in the link's URL, since a web server's listing may shorten its text."""
    return unquote(urlsplit(link.url).path.rpartition("/")[2])


def _cannot_list(
    page: str, cause: str, remedy: str = "Check the network and the [packages] settings."
) -> NoxyardError:
    return NoxyardError(f"Cannot list the releases at {shown(page)}: {cause}.", remedy)


class CommitRange:
    """The commits of a checkout between two revisions. The checkout is never changed."""

    noun = "commit"

    def __init__(self, good: str, bad: str, checkout: Path) -> None:
        self.good, self.bad = (f"git:{commit_of(checkout, each)}" for each in (good, bad))
        self._git = Git(checkout)

    def common_ancestors(self) -> list[str]:
        try:
            found = self._git("merge-base", "--all", _commit(self.good), _commit(self.bad))
        except GitError:
            raise NoxyardError(
                "The two ends have no history in common.",
                "If the clone is shallow, run git fetch --unshallow there.",
            ) from None
        return [f"git:{each}" for each in found.split()]

    def history(self, old: str, new: str) -> Ancestry:
        order = ("--parents", "--topo-order", "--reverse")
        lines = self._git("rev-list", *order, _commit(new), f"^{_commit(old)}", "--").splitlines()
        rows = ([f"git:{each}" for each in line.split()] for line in lines)
        return Ancestry({row[0]: row[1:] for row in rows})

    def describe(self, ref: str) -> str:
        subject = self._git("log", "-1", "--no-show-signature", "--format=%s", _commit(ref), "--")
        return f"git:{_commit(ref)[:12]} ({subject[:72]})"


def _commit(ref: str) -> str:
    return ref.removeprefix("git:")


# `bisect` knows a good end and a bad one, and halves the range between them.

_PROGRESS_FORMAT = 2


@dataclass(frozen=True)
class Neighbours:
    """The good and the bad REF at which a bisection ended."""

    good: str
    bad: str
    between: list[str]
    """The REFs between the two that could not be tested, oldest first."""
    newer: str
    """The newer of the two, which brought the failure or its fix."""


@dataclass
class Search:
    """One bisection, which checks both ends, halves the range, and confirms its answer."""

    range: Range
    run: Callable[[str, str], Try]
    """Runs the deciding session on a REF. Its second argument names a step that must not be
    skipped, or is empty."""
    say: Callable[[str], None]
    progress: Path
    """The file that stores the tries, so that an interrupted search can resume."""
    criterion: Criterion
    first: Sequence[str] = ()
    """The REFs that are most likely to have brought the change, the likeliest first."""
    tried: dict[str, Try] = field(default_factory=dict)
    repeated: list[Try] = field(default_factory=list)
    """The second runs of the two neighbours, which confirm the answer."""

    def find(self) -> Neighbours:
        """Search between the ends. Raise if they do not behave as they are said to."""
        kept = read_own_json(self.progress)
        if kept.get("format") == _PROGRESS_FORMAT:
            self.tried = {each.ref: each for each in msgspec.convert(kept["tried"], list[Try])}
            self.say(f"Resuming an interrupted search after {plural(len(self.tried), 'run')}.")
        self._check_ends()
        old, new = self._old_and_new()
        history = self.range.history(old, new)
        while ref := history.next_try(self.first):
            side = self._try(ref, f"{plural(len(history.untried()), self.range.noun)} left")
            if side == "skipped":
                history.skipped.add(ref)
            elif side == self.criterion.side(self.tried[new]):
                history.mark_new(ref)
            else:
                history.mark_old(ref)
        *between, first_new = history.suspects()
        pair = [history.last_old() or old, first_new]
        good, bad = pair if new == self.range.bad else reversed(pair)
        if not between:
            self._confirm(good, "good")
            self._confirm(bad, "bad")
        return Neighbours(good, bad, between, first_new)

    def _check_ends(self) -> None:
        """Run both ends, and choose the failure to follow."""
        for ref in (self.range.bad, self.range.good):
            if not self._result(ref).tested:
                break
        bad, good = self.tried[self.range.bad], self.tried.get(self.range.good)
        self.criterion.choose(bad, good)
        for key, end in (("bad", bad), ("good", good)):
            assert end
            self._report(end, f"bisect.{key}")
            if not end.tested:
                raise NoxyardError(
                    f"bisect.{key}, {self.range.describe(end.ref)}, cannot be tested. {end.reason}",
                    "Fix that, or choose another end.",
                )
        assert good
        if not bad.failures:
            if good.failures:
                raise NoxyardError(
                    "The session fails at bisect.good, and passes at bisect.bad.", "Swap them."
                )
            raise NoxyardError("The session passes at both ends.", "Choose another bisect.bad.")
        if self.criterion.followed is None:
            wanted = "fits bisect.match" if self.criterion.pattern else "is the one to follow"
            raise NoxyardError(
                f"No failure at bisect.bad {wanted}. There, {bad.reason}",
                "Choose another bisect.bad, or set bisect.match to fit.",
            )
        if (side := self.criterion.side(good)) == "bad":
            raise NoxyardError(
                f"The session fails at both ends. At bisect.good, {good.reason}",
                "Choose another bisect.good.",
            )
        if side == "skipped":
            raise NoxyardError(
                f"At bisect.good, {self.criterion.followed.name} neither passed nor failed as at "
                f"bisect.bad. {good.reason}".rstrip(),
                "Choose another bisect.good, or ask where one failure became the other, "
                "with bisect.match.",
            )

    def _old_and_new(self) -> tuple[str, str]:
        """Return the two REFs to search between, the older first.

        If the ends are on two branches, their merge base shows whether the bad branch brought the
        failure or the good branch brought a fix.
        """
        good, bad = self.range.good, self.range.bad
        for ref in self.range.common_ancestors():
            if self._try(ref, "where the branches parted") == "bad":
                return ref, good
        return good, bad

    def _confirm(self, ref: str, expected: Side) -> None:
        """Run a neighbour again, and raise if its result is not the expected one."""
        assert self.criterion.followed
        self.repeated.append(again := self.run(ref, self.criterion.followed.step))
        side, name = self._report(again, "to confirm"), self.range.describe(ref)
        if side == expected:
            return
        if ref in self.tried and self.criterion.side(self.tried[ref]) == expected:
            raise NoxyardError(
                f"The test is flaky: {name} was {expected}, and {side} when it ran again.",
                "Make it repeatable, with a fixed seed or more rounds, and search again.",
            )
        raise NoxyardError(
            f"{name} is {side}, but was taken for {expected}, since a later commit is.",
            "Search again between two ends on its branch.",
        )

    def _try(self, ref: str, occasion: str) -> Side:
        if ref in self.tried:
            return self.criterion.side(self.tried[ref])
        return self._report(self._result(ref), occasion)

    def _result(self, ref: str) -> Try:
        if ref not in self.tried:
            self.tried[ref] = self.run(ref, "")
            tried = msgspec.to_builtins(list(self.tried.values()))
            write_json(self.progress, {"format": _PROGRESS_FORMAT, "tried": tried})
        return self.tried[ref]

    def _report(self, tried: Try, occasion: str) -> Side:
        side, why = self.criterion.side(tried), shorten(self.criterion.reason(tried), 110)
        self.say(f"{side:<7} {self.range.describe(tried.ref)} [{occasion}] {why}".rstrip())
        return side


# A search ends with a run of its own, so that its answer has a record, reports and an artifact.


def record_answer(
    call: Invocation, name: str, files: Path, notes: Iterable[str], verdict: Verdict
) -> tuple[RunRecord, Line]:
    """Record a search's verdict, with the folder `files` as its artifact.

    Return the record, and the console line that names its report.
    """

    @pipeline()
    def answer(plan: Plan) -> None:
        for note in notes:
            plan.note(note)
        artifact = plan.artifact(name, plan.folder(files), remember=False)
        plan.gate("answer", _given, verdict, after=[artifact], remember=False)

    record = call.run(replace(answer, name=name), Listener())
    reports = call.inputs.workdir / "runs" / record.id
    if (output := console.plain_output()).in_ci:
        output.publish(record.title, reports)
    return record, labelled("report", call.request.shown(reports / "report.html"), wrap=False)


def _given(verdict: Verdict) -> Verdict:
    return verdict
