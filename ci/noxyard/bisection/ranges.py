"""What lies between two ends: the releases on the package index, or a repository's commits."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from packaging.version import InvalidVersion, Version

from noxyard.bisection.history import Ancestry
from noxyard.errors import NoxyardError
from noxyard.ort.wheel import published
from noxyard.transfer.credentials import guarded_session
from noxyard.transfer.download import Downloads
from noxyard.transfer.git import Git, GitError
from noxyard.transfer.lockfile import shown
from noxyard.transfer.worktree import commit_of
from noxyard.util.urls import file_url_path


class Range(Protocol):
    """The releases or commits between two ends, each named by a REF."""

    noun: str
    good: str
    bad: str

    def common_ancestors(self) -> list[str]:
        """The older end; or, for ends on two branches, where those parted."""

    def history(self, old: str, new: str) -> Ancestry:
        """What `new` has, and `old` does not."""

    def describe(self, ref: str) -> str:
        """A short name for people."""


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
        requests = [published.parse(each, project) for each in (good, bad)]
        names = {each.project for each in requests}
        if len(names) > 1:
            raise NoxyardError("The two ends are of different projects.", "Name the same in both.")
        name = names.pop()
        pages = [*(f"{each.rstrip('/')}/{name}/" for each in indexes), *find_links]
        listed = {each for page in pages for each in _versions(_read(page, options), name)}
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


def _listed_as(request: published.IndexRequest, listed: set[Version]) -> Version:
    from packaging.specifiers import SpecifierSet

    if fitting := list(SpecifierSet(request.specifiers[0]).filter(listed)):
        return max(fitting)
    newest = f"Its newest is {max(listed)}." if listed else "Check the [packages] settings."
    raise NoxyardError(f"The package index does not list {request.requirements[0]}.", newest)


def _versions(page: str, project: str) -> set[Version]:
    """The versions in the names of the project's files, which HTML and JSON pages both have."""
    name = re.sub("-", "[-_.]", project)
    found = set()
    pattern = rf"(?i)(?<![\w.-]){name}-(\d[\w.!+]*?)(?:-[\w.-]+\.whl|\.tar\.gz)"
    for text in re.findall(pattern, unquote(page)):
        with contextlib.suppress(InvalidVersion):
            found.add(Version(text))
    return found


def _read(page: str, options: Downloads) -> str:
    """A page of an index, or the names in a folder. One that does not exist is empty."""
    if folder := Path(page) if Path(page).is_absolute() else file_url_path(page):
        files = [each for each in (folder, folder / "index.html") if each.is_file()]
        names = [each.name for each in folder.glob("*")]
        return "\n".join([*names, *(each.read_text("utf-8", "replace") for each in files)])
    try:
        response = guarded_session(page).get(
            page,
            proxies={"http": options.proxy, "https": options.proxy} if options.proxy else None,
            verify=str(options.ca_bundle or os.environ.get("SSL_CERT_FILE", "")) or True,
            timeout=options.timeout,
        )
    except (OSError, ValueError) as error:  # Its own words would quote the URL with its password.
        cause = type(error).__name__
    else:
        if response.ok or response.status_code == 404:
            return response.text if response.ok else ""
        cause = f"status {response.status_code}"
    raise NoxyardError(
        f"Cannot list the releases at {shown(page)}: {cause}.",
        "Check the network and the [packages] settings.",
    )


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
