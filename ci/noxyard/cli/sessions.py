"""Registers pipelines and commands with nox. Nothing slow is imported until a session runs."""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import nox
import nox.registry
from nox.command import CommandFailed

from noxyard import catalog
from noxyard.errors import NoxyardError, did_you_mean

if TYPE_CHECKING:
    from noxyard.core.pipelines import Pipeline


# What noxyard needs from nox that nox does not publish. A test notices when one of these moves.


class Siblings(NamedTuple):
    """The other sessions that one nox call runs."""

    earlier: tuple[str, ...] = ()
    later: tuple[str, ...] = ()
    parallel: str = ""
    """Under `-j`, an id of the nox call. Each session then has a process that knows no other."""


def siblings(session: nox.Session) -> Siblings:
    manifest = session._runner.manifest
    return Siblings(
        tuple(each.name for each in manifest._consumed if each is not session._runner),
        tuple(each.name for each in manifest._queue),
        _parent_id() if getattr(session, "parallel", False) else "",
    )


def _parent_id() -> str:
    import psutil

    # On Windows, a virtual environment's python.exe is one more process between the two.
    parent = next(p for p in psutil.Process().parents() if "--parallel-worker" not in p.cmdline())
    return f"{parent.pid}-{parent.create_time():.0f}"


def parallel_option(allowed: bool | None) -> dict[str, Any]:
    """The keyword for `nox.session`, if this nox is new enough to have `-j`."""
    return {"allow_parallel": allowed} if hasattr(nox.Session, "parallel") else {}


def install_only(session: nox.Session) -> bool:
    return bool(session._runner.global_config.install_only)


def noxfile_name() -> str:
    """nox tells a session the noxfile's folder, but not its name."""
    return Path(getattr(sys.modules.get("user_nox_module"), "__file__", "noxfile.py")).name


def session_names() -> list[str]:
    return list(nox.registry.get())


def register(*sessions: str | Pipeline) -> None:
    """Make nox sessions of built-in ones, by name, and of pipelines. With none: all built-in ones.

    Only `doctor` runs by default, so that a bare `nox` starts nothing slow.
    """
    for each in sessions or catalog.SESSIONS:
        if not isinstance(each, str):
            if not hasattr(each, "forms"):
                raise TypeError(f"{each!r} is no pipeline. Put @pipeline() above its function.")
            catalog.OWN[each.name] = each
            _add(each.name, each.doc, each.variants, each.parallel)
        elif each in catalog.SESSIONS:
            entry = catalog.SESSIONS[each]
            _add(each, entry.summary, entry.variants, each in catalog.PARALLEL)
        else:
            sys.exit(f"noxyard has no session {each}. {did_you_mean(each, catalog.SESSIONS)}")


def builtin(name: str) -> Pipeline:
    """A built-in pipeline, to `extend`."""
    from noxyard.core.pipelines import Pipeline

    found = catalog.load_builtin(name) if name in catalog.SESSIONS else None
    if not isinstance(found, Pipeline):
        sys.exit(f"noxyard has no pipeline {name}. {did_you_mean(name, catalog.SESSIONS)}")
    return found


@contextmanager
def _without_collection() -> Iterator[None]:
    """For imports: the garbage collector would spend a tenth of an unchanged run on modules."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


def _add(name: str, doc: str, variants: tuple[str, ...], parallel: bool | None) -> None:
    def run(session: nox.Session, variant: str | None = None) -> None:
        with _without_collection():
            from noxyard.cli.launcher import launch

            target = catalog.load(name)
        if install_only(session):
            session.error("--install-only would run nothing and pass. Use -- --dry-run for a plan.")
        try:
            # nox has moved to the noxfile's folder.
            places = (Path.cwd(), Path(session.invoked_from))
            others = siblings(session)
            passed = launch(name, target, variant, tuple(session.posargs), *places, others)
        except NoxyardError as error:
            # Not `session.error`, which would put more words and a full stop after the remedy.
            logging.getLogger("nox").error(str(error))
            passed = False
        if not passed:
            raise CommandFailed

    run.__doc__ = doc
    choices = [nox.param(each, id=each) for each in variants]
    function = nox.parametrize("variant", choices)(run) if variants else run
    options = parallel_option(parallel)
    nox.session(name=name, venv_backend="none", default=name == "doctor", **options)(function)
