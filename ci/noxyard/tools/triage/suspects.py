"""Names the commits between two releases that touch an optimizer's or a kernel's source.

It reads only git's objects. The source is found by the name that it registers, at both ends.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import msgspec
from packaging.version import Version

from noxyard.core.network.git import Git, GitError, commit_of
from noxyard.errors import NoxyardError

_SUFFIXES = ("h", "hpp", "cuh", "c", "cc", "cpp", "cu", "mm")
_EVERYWHERE = (*(f"*.{each}" for each in _SUFFIXES), ":(exclude)*/test/*")
# A change counts for more in the file that registers the name than in a file that supports it.
_OWN, _RELATED = 4, 2
# A name or a sentence that occurs in more files than this does not identify any of them.
_MOST_FILES = 3
_FETCH = "Run git fetch --tags there, from a remote that has ONNX Runtime's releases."

_Lines = set[tuple[str, str]]
"""A set of changed lines. Each is a file's path and the diff's line, with its + or -."""


class Suspect(msgspec.Struct, frozen=True):
    commit: str
    title: str


class Suspects(msgspec.Struct, frozen=True):
    older: str
    newer: str
    total: int
    """How many commits the newer end has and the older one lacks."""
    files: list[str]
    """The source files that the suspects touch, the most relevant first."""
    commits: list[Suspect]
    """The suspected commits, the likeliest first."""


def find_suspects(
    checkout: Path,
    older: Version,
    newer: Version | None,
    *,
    optimizers: Sequence[str],
    op_types: Sequence[str],
    provider: str,
    error: str = "",
) -> Suspects:
    """Return the commits after `older`, up to `newer` or else HEAD, that may have made a change.

    They touch the source of the optimizers, or without any, that of the provider's kernels for
    `op_types`, or the source that the runtime's `error` comes from.
    """
    git = _with_history(checkout)
    old, new = _ends(git, older, newer)
    source = _Source(git, old, new)
    weights = dict.fromkeys(source.of_error(error), _RELATED)
    found = [source.of_optimizer(name) for name in optimizers]
    for files in found or [source.of_kernel(name, provider) for name in dict.fromkeys(op_types)]:
        weights |= {path: max(weight, weights.get(path, 0)) for path, weight in files.items()}

    changes = _new_changes(git, old, new, sorted(weights))
    names = [*optimizers, *op_types]
    ranked = sorted(changes, key=lambda each: -_score(git, each, changes[each], weights, names))
    touched = dict.fromkeys(path for each in ranked for path, _ in sorted(changes[each]))
    total = git("rev-list", "--count", "--right-only", "--cherry-pick", f"{old}...{new}", "--")
    return Suspects(old, new, int(total), sorted(touched, key=lambda each: -weights[each]), ranked)


# Finding the commits of the two releases.


def _with_history(checkout: Path) -> Git:
    """Return git for a checkout. Raise unless it has its whole history on disk."""
    if not (checkout / ".git").exists():
        raise NoxyardError(f"{checkout} has no git history.", "Give --source a clone.")
    git = Git(checkout)
    if git("rev-parse", "--is-shallow-repository") == "true":
        raise NoxyardError(f"{checkout} is shallow.", "Run git fetch --unshallow --tags there.")
    if re.search(r"partialclonefilter=(blob:none|tree:)", git("config", "--list", "--local")):
        raise NoxyardError(
            f"{checkout} is a partial clone, so git would download each old file on its own.",
            "Give --source a clone that was made without --filter.",
        )
    return git


def _ends(git: Git, older: Version, newer: Version | None) -> tuple[str, str]:
    head = commit_of(git.folder, "HEAD")
    old, _ = _release(git, older)
    new, found = _release(git, newer) if newer else (head, None)
    # An earlier patch can stand in for a release only beside another minor release.
    if newer and found != newer and newer.release[:2] == older.release[:2]:
        raise NoxyardError(f"{git.folder} has no release {newer}.", _FETCH)
    if not git("rev-list", "-1", new, f"^{old}", "--"):
        raise NoxyardError(
            f"In {git.folder}, {newer or 'HEAD'} has no commit that {older} lacks.",
            _FETCH if newer else "Check out a newer commit there.",
        )
    return old, new


def _release(git: Git, version: Version) -> tuple[str, Version]:
    """Return the commit and the version of a release, or of the nearest patch before it."""
    minor = rf"{version.major}\.{version.minor}"
    refs = git("for-each-ref", "--sort=-committerdate", "--format=%(refname)").splitlines()

    def named(pattern: str) -> list[str]:
        return [each for each in refs if re.fullmatch(f"refs/{pattern}", each)]

    tags = named(rf"tags/v{minor}\.\d+")
    branches = named(rf"(heads|remotes/[^/]+)/rel-{minor}(\.\d+)?")
    main_line = ["HEAD", *named("(heads|remotes/[^/]+)/(main|master)")]
    # The most exact sources come first, since `max` takes the first of equal versions.
    known = [(tag, Version(tag.removeprefix("refs/tags/v"))) for tag in tags]
    known += [(branch, each) for branch in branches for each in _version_at(git, branch)]
    known += _before_bumps(git, branches)
    known += _before_bumps(git, main_line)
    fitting = [
        each for each in known if each[1].release[:2] == version.release[:2] and each[1] <= version
    ]
    if not fitting:
        raise NoxyardError(f"{git.folder} has no release {version}.", _FETCH)
    revision, found = max(fitting, key=lambda each: each[1])
    return commit_of(git.folder, revision), found


def _version_at(git: Git, revision: str) -> list[Version]:
    try:
        text = git("cat-file", "blob", f"{revision}:VERSION_NUMBER")
    except GitError:
        return []
    return [Version(each) for each in re.findall(r"^\d+\.\d+\.\d+", text)]


def _before_bumps(git: Git, tips: Sequence[str]) -> list[tuple[str, Version]]:
    """Return the last commit of each version, which is the one before VERSION_NUMBER changed."""
    commits = git("rev-list", "--no-merges", *tips, "--", "VERSION_NUMBER") if tips else ""
    return [
        (f"{bump.commit}^", Version(number[1]))
        for bump, lines in _diffs(git, commits, ["VERSION_NUMBER"]).items()
        for _, line in lines
        if (number := re.match(r"-(\d+\.\d+\.\d+)", line))
    ]


# Finding the source files.


class _Source:
    """Searches the C++ files of both ends, except tests. The results map files to weights."""

    def __init__(self, git: Git, *ends: str) -> None:
        self._git, self._ends = git, ends
        listed = "\0".join(git("ls-tree", "-r", "-z", "--name-only", each) for each in ends)
        self._paths = sorted(filter(_is_source, set(listed.split("\0"))))

    def of_optimizer(self, name: str) -> dict[str, int]:
        # The runtime adds a provider to the name of an optimizer that runs once for each.
        quoted = '"{}"'.format(re.sub(r"_[A-Za-z]+ExecutionProvider$", "", name))
        given_to_base = rf"(^|[:,]) *\w+[({{]{re.escape(quoted)}"
        return self._with_related(_files_matching(self._grep(quoted), [given_to_base, ""]), _OWN)

    def of_kernel(self, op_type: str, provider: str) -> dict[str, int]:
        word, wanted = re.escape(op_type), provider.removesuffix("ExecutionProvider").lower()
        # The name is a macro's first argument, on its line or the next; or else it is quoted.
        patterns = [rf"^ *([A-Z0-9_]+\( *{word}[,)]|{word},)", f'"{word}"', rf"[(, ]{word},"]
        found: dict[str, int] = {}
        for parent in ("providers", "contrib_ops"):
            inside = (re.match(rf"(.*/{parent}/([^/]+))/", path) for path in self._paths)
            folders = {each[1] for each in inside if each and each[2].replace("_", "") == wanted}
            if folders:
                places = self._grep(op_type, _literally(folders))
                own = _files_matching(places, patterns[:1] if found else patterns)
                found |= self._with_related(own, _RELATED if found else _OWN)
        return found

    def of_error(self, error: str) -> list[str]:
        """Return the files that the error names, and those that hold one of its sentences."""
        groups = []
        for named in set(re.findall(r"[\w./-]+\.\w+", error.replace("\\", "/"))):
            alike = [path for path in self._paths if f"/{named}".endswith(f"/{path}")]
            groups.append(alike or [path for path in self._paths if path.endswith(f"/{named}")])
        sentences = dict.fromkeys(re.findall(r"\b[A-Za-z]+(?: [A-Za-z_]+\b){3,}", error))
        for sentence in sorted(sentences, key=len, reverse=True)[:3]:
            groups.append(_files_matching(self._grep(sentence), [""]))
        return [path for group in groups if len(group) <= _MOST_FILES for path in group]

    def _grep(self, text: str, pathspecs: Sequence[str] = _EVERYWHERE) -> list[tuple[str, str]]:
        """Return the path and the line of each place that holds `text`."""
        plain = ("--no-color", "--no-recurse-submodules", "--no-line-number", "--no-column", "-zIF")
        try:
            output = self._git("grep", *plain, "-e", text, *self._ends, "--", *pathspecs)
        except GitError as error:
            if error.message.endswith(": ."):  # It found nothing, and had no complaint.
                return []
            raise
        places = re.findall(r"^\w+:(.*)\0(.*)", output, re.M)
        return [(path, line) for path, line in places if _is_source(path)]

    def _with_related(self, files: Iterable[str], weight: int) -> dict[str, int]:
        """Add each file's header or implementation, and included headers with a similar name."""
        related, own = [], []
        for file in map(PurePosixPath, files):
            own += (counterparts := list(self._with_counterparts(file)))
            text = "\n".join(line for _, line in self._grep("#include", _literally(counterparts)))
            topic = file.stem.split("_")[0]
            for name in set(re.findall(r'#include "(.+?)"', text)):
                if topic in PurePosixPath(name).stem.split("_"):
                    headers = map(PurePosixPath, (p for p in self._paths if p.endswith(f"/{name}")))
                    beside = (each for each in headers if file.parent in each.parents)
                    related += [path for each in beside for path in self._with_counterparts(each)]
        return dict.fromkeys(related, weight - 1) | dict.fromkeys(own, weight)

    def _with_counterparts(self, file: PurePosixPath) -> Iterator[str]:
        """Yield a file with its header or its implementation."""
        stem = str(file.with_suffix("")).removesuffix("_impl")
        return (path for path in self._paths if path.rpartition(".")[0] in (stem, f"{stem}_impl"))


def _is_source(path: str) -> bool:
    return path.rpartition(".")[2] in _SUFFIXES and not re.search(r"(^|/)tests?/", path)


def _files_matching(places: Sequence[tuple[str, str]], patterns: Sequence[str]) -> list[str]:
    """Return the files with a line that matches the first pattern that has any match."""
    for pattern in patterns:
        if found := {path for path, line in places if re.search(pattern, line)}:
            return sorted(found)
    return []


def _literally(paths: Iterable[str]) -> list[str]:
    return [f":(literal){each}" for each in paths]


# Finding and ranking the commits.


def _new_changes(git: Git, old: str, new: str, paths: Sequence[str]) -> dict[Suspect, _Lines]:
    """Return the commits that change the files and that only the newer end has.

    A release branch often squashes several commits into one, so this compares lines and not
    commits.
    """
    if not paths:
        return {}
    differing = _lines(git("diff-tree", "-p", "-U0", old, new, "--", *_literally(paths)))
    picked = {line for lines in _changes(git, old, new, paths).values() for line in lines}
    return {
        suspect: rest
        for suspect, lines in _changes(git, new, old, paths).items()
        # A line that one picked commit adds and the next removes is in neither end.
        if (rest := lines - picked) & differing or 2 * len(rest) > len(lines)
    }


def _changes(git: Git, tip: str, other: str, paths: Sequence[str]) -> dict[Suspect, _Lines]:
    """Return what each commit that `tip` has and `other` lacks does to the files."""
    commits = git("rev-list", "--no-merges", tip, f"^{other}", "--", *_literally(paths))
    return _diffs(git, commits, paths)


def _diffs(git: Git, commits: str, paths: Sequence[str]) -> dict[Suspect, _Lines]:
    flags = ("--stdin", "--root", "-p", "-U0", "--format=%x00%H %s")
    found: dict[Suspect, _Lines] = {}
    text = git("diff-tree", *flags, "--", *_literally(paths), stdin=f"{commits}\n")
    for entry in text.split("\0")[1:]:
        commit, _, title = entry.partition("\n")[0].partition(" ")
        found[Suspect(commit, title)] = _lines(entry)
    return found


def _lines(patch: str) -> _Lines:
    return {
        (file.partition(" b/")[0], line.rstrip())
        for file in f"\n{patch}".split("\ndiff --git a/")[1:]
        for line in file.partition("\n@@")[2].split("\n")
        if line.startswith(("+", "-"))
    }


def _score(
    git: Git, suspect: Suspect, lines: _Lines, weights: dict[str, int], names: Sequence[str]
) -> float:
    """Rate a commit by the code that it changes, the names that it mentions, and its breadth."""
    code = {(path, re.sub(r"\s|//.*", "", line)) for path, line in lines}
    added, removed = ({(path, e[1:]) for path, e in code if e[0] == sign} for sign in "+-")
    # A reformatted line is both added and removed, and a comment has become empty.
    changed = [(path, line) for path, line in added ^ removed if line]
    score = max((weights[path] for path, _ in changed), default=0)
    if words := [each.replace("_", "").lower() for each in names]:
        spelled = "|".join("[ _-]?".join(map(re.escape, each)) for each in words)
        score += 3 * bool(re.search(rf"\b({spelled})\b", suspect.title, re.I))
        score += 2 * any(re.search(spelled, line, re.I) for _, line in changed)
    touched = git("diff-tree", "-r", "--root", "--name-only", "--no-commit-id", suspect.commit)
    return score - math.log2(len(touched.splitlines())) / 2
