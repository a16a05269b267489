"""One bisection: it checks both ends, and halves the releases or commits between them."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from noxyard.core.environments.indexes import package_network
from noxyard.core.files import read_own_json, write_json
from noxyard.core.network.access import Network, NetworkError, file_url_path
from noxyard.core.network.download import Downloads
from noxyard.core.network.git import Git, GitError, commit_of
from noxyard.core.network.lockfile import shown
from noxyard.core.text import plural, shorten
from noxyard.errors import NoxyardError
from noxyard.ort.wheel.choice import IndexRequest, parse_index_ref
from noxyard.tools.bisect.tries import Question, Side, Try

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage


class Ancestry:
    """The commits or releases that may still have caused the change.

    `parents` has each entry after its parents, and the newer end last. A parent that is no entry
    counts as old. As in `git bisect`, what is old has only old ancestors.
    """

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self.parents = parents
        self.skipped: set[str] = set()
        self._bits = {name: 1 << index for index, name in enumerate(parents)}
        self._reach: dict[str, int] = {}
        """Each entry with its ancestors, as a set of bits."""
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
        """Return the entry that halves the suspects, or None when nothing is left to try.

        Untestable entries tend to be neighbours, so it also keeps away from the skipped ones.
        Before any halving comes each of `first` that is still a suspect, and then its parents.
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
        """Return the suspects' old parent: for a merge its first, and for a root None."""
        suspects = dict.fromkeys(self.suspects())
        above = (parent for name in reversed(suspects) for parent in self.parents[name])
        return next((parent for parent in above if parent not in suspects), None)


# What lies between two ends: the releases on the package index, or a repository's commits.


class Range(Protocol):
    """The releases or commits between two ends, each named by a REF."""

    noun: str
    good: str
    bad: str

    def common_ancestors(self) -> list[str]:
        """Return the older end or, for ends on two branches, where those parted."""

    def history(self, old: str, new: str) -> Ancestry:
        """Return the entries that `new` has and `old` does not."""

    def describe(self, ref: str) -> str:
        """Return a short name for people."""


class ReleaseRange:
    noun = "release"

    def __init__(
        self,
        good: str,
        bad: str,
        project: str,
        indexes: Sequence[str],
        find_links: Sequence[str],
        options: Downloads,
    ) -> None:
        requests = [parse_index_ref(each, project) for each in (good, bad)]
        names = {each.project for each in requests}
        if len(names) > 1:
            raise NoxyardError("The two ends are of different projects.", "Name the same in both.")
        name = names.pop()
        listed = listed_releases(name, indexes, find_links, options)
        ends = [_listed_as(each, listed) for each in requests]
        # A release candidate counts only for someone who has named one.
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


def listed_releases(
    project: str, indexes: Sequence[str], find_links: Sequence[str], options: Downloads
) -> set[Version]:
    """Return every version of a project that the indexes or the links have."""
    pages = [*(f"{each.rstrip('/')}/{project}/" for each in indexes), *find_links]
    network = package_network(options.network())
    return {each for page in pages for each in _versions(page, project, network)}


def _listed_as(request: IndexRequest, listed: set[Version]) -> Version:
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
    """Return the name in the link's address: a web server's listing shortens the link's text."""
    return unquote(urlsplit(link.url).path.rpartition("/")[2])


def _cannot_list(
    page: str, cause: str, remedy: str = "Check the network and the [packages] settings."
) -> NoxyardError:
    return NoxyardError(f"Cannot list the releases at {shown(page)}: {cause}.", remedy)


class CommitRange:
    """The commits of a checkout, which is only read."""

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


# The search itself.

FORMAT = 2


@dataclass(frozen=True)
class Neighbours:
    """Where a bisection ended."""

    good: str
    bad: str
    between: list[str]
    """What lies between the two and could not be tested, oldest first."""
    newer: str
    """The one of the two that brought the change."""


@dataclass
class Search:
    range: Range
    run: Callable[[str, str], Try]
    """Runs the deciding session on a REF. A step that it also names must not be skipped."""
    say: Callable[[str], None]
    progress: Path
    """The file that keeps the tries, so that an interrupted search goes on from there."""
    question: Question
    first: Sequence[str] = ()
    """The REFs that are most likely to have brought the change, the likeliest first."""
    tried: dict[str, Try] = field(default_factory=dict)
    repeated: list[Try] = field(default_factory=list)
    """The runs that were to confirm the two neighbours."""

    def find(self) -> Neighbours:
        """Search between the ends. Raise if they do not behave as they are said to."""
        kept = read_own_json(self.progress)
        if kept.get("format") == FORMAT:
            self.tried = {each.ref: each for each in msgspec.convert(kept["tried"], list[Try])}
            self.say(f"Going on with an interrupted search, {plural(len(self.tried), 'run')} in.")
        self._check_ends()
        old, new = self._old_and_new()
        history = self.range.history(old, new)
        while ref := history.next_try(self.first):
            side = self._try(ref, f"{plural(len(history.untried()), self.range.noun)} left")
            if side == "skipped":
                history.skipped.add(ref)
            elif side == self.question.side(self.tried[new]):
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
        self.question.choose(bad, good)
        for key, end in (("bad", bad), ("good", good)):
            assert end
            self._report(end, f"bisect.{key}")
            if not end.tested:
                raise NoxyardError(
                    f"bisect.{key}, {self.range.describe(end.ref)}, cannot be tested. {end.reason}",
                    "Put that right, or choose another end.",
                )
        assert good
        if not bad.failures:
            if good.failures:
                raise NoxyardError(
                    "The session fails at bisect.good, and passes at bisect.bad.", "Swap them."
                )
            raise NoxyardError("The session passes at both ends.", "Choose another bisect.bad.")
        if self.question.followed is None:
            wanted = "fits bisect.match" if self.question.pattern else "is the one to follow"
            raise NoxyardError(
                f"No failure at bisect.bad {wanted}. There, {bad.reason}",
                "Choose another bisect.bad, or set bisect.match to fit.",
            )
        if (side := self.question.side(good)) == "bad":
            raise NoxyardError(
                f"The session fails at both ends. At bisect.good, {good.reason}",
                "Choose another bisect.good.",
            )
        if side == "skipped":
            raise NoxyardError(
                f"At bisect.good, {self.question.followed.name} neither passed nor failed as at "
                f"bisect.bad. {good.reason}".rstrip(),
                "Choose another bisect.good, or ask where one failure became the other, "
                "with bisect.match.",
            )

    def _old_and_new(self) -> tuple[str, str]:
        """Return the two REFs to search between, the older first.

        With the ends on two branches, either the bad one broke it, or the good one has the fix.
        """
        good, bad = self.range.good, self.range.bad
        for ref in self.range.common_ancestors():
            if self._try(ref, "where the branches parted") == "bad":
                return ref, good
        return good, bad

    def _confirm(self, ref: str, expected: Side) -> None:
        """Run a neighbour again. Raise unless it is on the side that the search put it."""
        assert self.question.followed
        self.repeated.append(again := self.run(ref, self.question.followed.step))
        side, name = self._report(again, "to confirm"), self.range.describe(ref)
        if side == expected:
            return
        if ref in self.tried and self.question.side(self.tried[ref]) == expected:
            raise NoxyardError(
                f"The test is flaky: {name} was {expected}, and {side} when it ran again.",
                "Make it repeatable, as by a fixed seed or more rounds, and search again.",
            )
        raise NoxyardError(
            f"{name} is {side}, but was taken for {expected}, since a later commit is.",
            "Search again between two ends on its branch.",
        )

    def _try(self, ref: str, occasion: str) -> Side:
        if ref in self.tried:
            return self.question.side(self.tried[ref])
        return self._report(self._result(ref), occasion)

    def _result(self, ref: str) -> Try:
        if ref not in self.tried:
            self.tried[ref] = self.run(ref, "")
            tried = msgspec.to_builtins(list(self.tried.values()))
            write_json(self.progress, {"format": FORMAT, "tried": tried})
        return self.tried[ref]

    def _report(self, tried: Try, occasion: str) -> Side:
        side, why = self.question.side(tried), shorten(self.question.reason(tried), 110)
        self.say(f"{side:<7} {self.range.describe(tried.ref)} [{occasion}] {why}".rstrip())
        return side
