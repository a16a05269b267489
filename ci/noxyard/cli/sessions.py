"""Makes nox sessions of pipelines and tools. Nothing slow is imported until a session runs."""

from __future__ import annotations

import functools
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nox
import nox.registry
from nox.command import CommandFailed

from noxyard import catalog
from noxyard.errors import NoxyardError, did_you_mean

if TYPE_CHECKING:
    from noxyard.core.pipelines import Pipeline
    from noxyard.core.request import Request, Siblings
    from noxyard.core.run import Invocation, Shared, Tool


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
            import noxyard.core.run  # noqa: F401 (`launch` needs it)

            target = catalog.load(name)
        if install_only(session):
            session.error("--install-only would run nothing and pass. Use -- --dry-run for a plan.")
        try:
            # nox has moved to the noxfile's folder.
            places = (Path.cwd() / noxfile_name(), Path(session.invoked_from))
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


def launch(
    name: str,
    target: Pipeline | Tool,
    variant: str | None,
    args: tuple[str, ...],
    noxfile: Path,
    cwd: Path,
    others: Siblings | None = None,
) -> bool:
    """Return whether the session passed. Raise `NoxyardError` for what no summary has shown."""
    from noxyard.core import run
    from noxyard.core.request import Siblings
    from noxyard.core.secrets import silence_libraries

    request, shared = _parsed(args, noxfile, cwd)
    request, others = request.replace(session=name, variant=variant), others or Siblings()
    secrets = shared.state.secrets
    silence_libraries(request.root, secrets)
    if request.help:
        from noxyard.cli.help import session_help

        print(session_help(name, target))
        return True
    try:
        with run.offline_guard(request):
            request = run.with_argument_set(request, target, others)
            if request.shell == "" and not (request.dry_run or request.on):
                request = run.as_it_failed(request)
            return _dispatch(run.Invocation(request, shared, others), target)
    except NoxyardError as error:
        raise NoxyardError(*secrets.mask([error.message, error.remedy])) from None
    except SystemExit as error:  # It would end nox, and lose the other sessions' failures.
        raise NoxyardError(
            f"{name} called sys.exit({error.code!r}).", "Raise NoxyardError instead."
        ) from None


@functools.cache
def _parsed(args: tuple[str, ...], noxfile: Path, cwd: Path) -> tuple[Request, Shared]:
    """Return the options, and all else that the sessions of one nox call have in common."""
    from noxyard.cli import options
    from noxyard.core.run import Shared
    from noxyard.core.secrets import Secrets

    secrets = Secrets(os.environ, args)
    parse = functools.partial(options.parse, environ=os.environ, noxfile=noxfile, cwd=cwd)
    try:
        return parse(args), Shared(secrets, sessions=session_names(), parse=parse)
    except NoxyardError as error:  # It may quote a setting that lacks its --set.
        secrets.add_assignments(args)
        raise NoxyardError(*secrets.mask([error.message, error.remedy])) from None


def _dispatch(call: Invocation, target: Pipeline | Tool) -> bool:
    from noxyard.core.pipelines import Pipeline

    request = call.request
    try:
        if request.on:
            from noxyard.tools.remote.call import run_on

            return run_on(call, target)
        if isinstance(target, Pipeline):
            return call.carry_out(target)
        if request.prefetch:
            raise NoxyardError(
                f"{request.session} has no plan to prefetch for.", "Name another session."
            )
        target(call)
        return True
    finally:
        call.checkouts.release()


# What noxyard needs from nox that nox does not publish. A test notices when one of these moves.


def siblings(session: nox.Session) -> Siblings:
    from noxyard.core.request import Siblings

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
