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
from noxyard.mistakes import as_noxyard_error, raised_in

if TYPE_CHECKING:
    from noxyard.core.pipelines import Pipeline
    from noxyard.core.request import Request, Siblings
    from noxyard.core.run import Invocation, Shared, Tool


_PREFIX = "noxyard_"
_built_in: set[str] = set()
"""The built-in sessions that the noxfile has registered."""


def register(*sessions: str | Pipeline) -> None:
    """Make nox sessions of pipelines, and of built-in sessions by name, or else of all of those.

    The noxfile's other sessions keep their names: beside a `clean` of its own, the built-in one is
    `noxyard_clean`. A bare `nox` runs none of these, except `doctor` if it has nothing else to run.
    """
    nox.registry.get = _final_sessions
    for each in sessions or catalog.SESSIONS:
        if not isinstance(each, str):
            if not hasattr(each, "forms"):
                raise _not_a_pipeline(each)
            catalog.OWN[each.name] = each
            _add(each.name, each.name, each.doc, each.variants, each.parallel)
        elif each not in catalog.SESSIONS:
            raise NoxyardError(
                f"noxyard has no built-in session {each}.",
                did_you_mean(each, catalog.SESSIONS) or "Give a pipeline of yours without quotes.",
            )
        elif _PREFIX + each not in _registered():
            entry = catalog.SESSIONS[each]
            _add(_PREFIX + each, each, entry.summary, entry.variants, each in catalog.PARALLEL)
            _built_in.add(each)


def _not_a_pipeline(value: object) -> NoxyardError:
    if isinstance(value, list | tuple | set):
        return NoxyardError("register takes no list.", "Write register(*sessions).")
    return NoxyardError(
        f"{getattr(value, '__name__', repr(value))} is not a pipeline.",
        "Put @pipeline() above its function. A @nox.session needs no register.",
    )


def _final_sessions() -> dict[str, Any]:
    """Return the noxfile's sessions, with each built-in one under its plain name if that is free.

    A noxfile may define sessions after it calls `register`, so this is decided when nox asks.
    """
    registered, final = _registered(), {}
    for key, session in registered.items():
        name = key.removeprefix(_PREFIX)
        if name == key or name not in _built_in:
            final[key] = session
        elif name not in registered:
            session.name, final[name] = name, session
        elif name not in catalog.OWN:  # A pipeline of the same name replaces the built-in one.
            final[key] = session
    taken = (registered.keys() & catalog.SESSIONS.keys()) - catalog.OWN.keys()
    catalog.RENAMED.update({name: _PREFIX + name for name in taken})
    if doctor := registered.get(f"{_PREFIX}doctor"):
        doctor.default = not any(each.default for each in final.values() if each is not doctor)
    return final


def builtin(name: str) -> Pipeline:
    """Return a built-in pipeline, so that a noxfile can `extend` it."""
    from noxyard.core.pipelines import Pipeline

    if name not in catalog.SESSIONS:
        nearest = did_you_mean(str(name), catalog.SESSIONS)
        raise NoxyardError(f"noxyard has no pipeline {name}.", nearest or "nox -l lists them.")
    if not isinstance(found := catalog.load_builtin(name), Pipeline):
        raise NoxyardError(f"The session {name} has no plan to extend.", "Choose a pipeline.")
    return found


def explain_loading_errors() -> None:
    """Show an error that ends the loading of the noxfile as one message, with its file and line.

    nox does not catch such an error. `nox --verbose` still shows the traceback.
    """
    show_traceback, noxfile = sys.excepthook, sys.modules["user_nox_module"]

    def explain(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        import traceback

        from noxyard.core.secrets import Secrets

        own = (frame for frame, _ in traceback.walk_tb(frames) if frame.f_globals is vars(noxfile))
        first = next(own, None)
        if not first or not isinstance(error, Exception) or {"-v", "--verbose"} & set(sys.argv):
            show_traceback(kind, error, frames)
            return
        message = raised_in(error, first.f_code) + str(as_noxyard_error(error))
        logging.getLogger("nox").error(Secrets(os.environ, [message]).mask(message))

    sys.excepthook = explain


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would spend a tenth of an unchanged run on imports."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


def _add(key: str, name: str, doc: str, variants: tuple[str, ...], parallel: bool | None) -> None:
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
    nox.session(name=key, venv_backend="none", default=False, **options)(function)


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
    from noxyard.core.report.streams import masked_prints
    from noxyard.core.request import Siblings
    from noxyard.core.secrets import silence_libraries

    request, shared = _parsed(args, noxfile, cwd)
    request, others = request.replace(session=name, variant=variant), others or Siblings()
    secrets = shared.state.secrets
    silence_libraries(request.root, secrets)
    try:
        with masked_prints(secrets), run.offline_guard(request):
            if request.help or request.help_all:
                from noxyard.cli.help import session_help

                if catalog.nox_name(name) not in others.earlier:  # Once for all variants.
                    print(session_help(run.Invocation(request, shared), target))
                return True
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

_registered = nox.registry.get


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
    """Return the keyword for `nox.session`, if this nox is new enough to have `-j`."""
    return {"allow_parallel": allowed} if hasattr(nox.Session, "parallel") else {}


def install_only(session: nox.Session) -> bool:
    return bool(session._runner.global_config.install_only)


def noxfile_name() -> str:
    """Return the noxfile's name. nox tells a session only its folder."""
    return Path(getattr(sys.modules.get("user_nox_module"), "__file__", "noxfile.py")).name


def session_names() -> list[str]:
    return list(nox.registry.get())
