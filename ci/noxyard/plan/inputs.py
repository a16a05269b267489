"""What a plan is made from: settings, facts, folders and checkouts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from noxyard.config.sources import Config
from noxyard.model.facts import Facts
from noxyard.model.machine import Machine

RunnerName = Literal["docker", "host"]


@dataclass(frozen=True)
class CheckoutKind:
    """How to recognise a project's source tree."""

    name: str
    """Its key in `[sources]`."""
    title: str
    markers: tuple[str, ...]
    """Files that every such tree has."""
    submodules: bool = False
    folder: str = ""
    """The name that a clone's folder must have, if the project insists on one."""

    def lacks(self, folder: Path) -> str | None:
        return next((each for each in self.markers if not (folder / each).exists()), None)


@dataclass(frozen=True)
class FoundCheckout:
    path: Path | None
    """None in a dry run, for a git URL that has not been cloned yet."""
    commit_date: str | None = None


@dataclass(frozen=True)
class Inputs:
    config: Config
    facts: Facts
    root: Path
    """The noxfile's folder."""
    invoked_from: Path
    workdir: Path
    cache_dir: Path
    wheel: str | None
    """`--wheel`, as it was typed in `invoked_from`."""
    find_checkout: Callable[[CheckoutKind], FoundCheckout | None]
    python: Machine | None = None
    """`--python`: the interpreter whose packages the host's environments use."""
    replay: str = ""
    """The session that is running this one again, such as `bisect`. Nothing may then go out."""
    offline: bool = False
    bundle: Path | None = None
    """The folder that `--offline` takes from, or that `--prefetch` fills."""
    find_revision: Callable[[Path, str, str], tuple[FoundCheckout, str]] | None = None
    """Gives a checkout's revision, in the worktree of that name, and its commit."""
    prefetch_command: Callable[[str, str | None], str] = lambda _session, _profile: "--prefetch"
    """The command that fills a bundle for this call's session and profile."""
