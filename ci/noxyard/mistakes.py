"""Turns a mistake in a noxfile into an error that names its line and its likely cause."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from types import CodeType, FrameType, TracebackType, UnionType
from typing import Any, Literal

from noxyard.errors import NoxyardError, did_you_mean

_PLANNING = [
    __name__,
    *(f"noxyard.core.{name}" for name in ("pipelines", "plan", "references", "steps")),
]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] == "noxyard"


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    import traceback

    return list(traceback.walk_tb(error.__traceback__))


def raised_in(error: BaseException, function: Callable[..., Any] | CodeType) -> str:
    """Return `FILE:LINE: ` of the last line that ran in `function`'s folder, or "" for ours."""
    function = getattr(function, "func", function)  # It may be a functools.partial.
    code = getattr(function, "__code__", function)
    if not isinstance(code, CodeType) or getattr(function, "__module__", "").startswith("noxyard."):
        return ""
    folder, place = Path(code.co_filename).parent, f"{code.co_filename}:{code.co_firstlineno}"
    for frame, line in _frames(error):
        file = Path(frame.f_code.co_filename)
        # A project's folder may hold its virtual environment, and noxyard itself.
        library = "site-packages" in file.parts or _is_ours(frame)
        if str(file) == code.co_filename or (file.is_relative_to(folder) and not library):
            place = f"{file}:{line}"
    return f"{place}: "


def from_the_call(error: BaseException) -> TracebackType | None:
    """Return the error's traceback without the frames of noxyard that led to a step's function."""
    frames = error.__traceback__
    while frames and module_of(frames.tb_frame).startswith("noxyard.core."):
        frames = frames.tb_next
    return frames


def located_error(error: Exception, function: Callable[..., Any]) -> Exception:
    """Return what to raise for an error that came out of a pipeline's function or a recheck."""
    place = raised_in(error, function)
    # Any other NoxyardError is about the user's settings or machine, and not about the code.
    is_mistake = (
        not isinstance(error, NoxyardError) or module_of(_frames(error)[-1][0]) in _PLANNING
    )
    if not place or not is_mistake:
        return error
    explained = as_noxyard_error(error)
    return NoxyardError(place + explained.message, explained.remedy)


# Saying what was wrong.


def as_noxyard_error(error: Exception) -> NoxyardError:
    """Describe an exception from a team's code, with the likely cause where that can be found."""
    if isinstance(error, NoxyardError):
        return error
    if (
        isinstance(error, AttributeError)
        and error.name == "__name__"
        and hasattr(error.obj, "forms")
    ):
        return NoxyardError("A pipeline takes no other decorator.", "Pass it to noxyard.register.")
    if wrong := _wrong_argument(error):
        return wrong
    text = re.sub(r"\.__init__\(\)|(?<=from 'noxyard') \(.*", "", str(error))
    message, nearest = f"{type(error).__name__}: {text}".removesuffix(": "), _nearest_name(error)
    return NoxyardError(f"{message}." if nearest else message, nearest)


def _nearest_name(error: Exception) -> str:
    """Suggest a spelling for the attribute, variable, import or keyword that was not found."""
    public = sys.modules["noxyard"]
    if isinstance(error, AttributeError) and error.name:
        return did_you_mean(error.name, (each for each in dir(error.obj) if each[0] != "_"))
    if isinstance(error, NameError) and error.name:
        if error.name in dir(public):
            return f"Add `from noxyard import {error.name}`."
        frame = _frames(error)[-1][0]
        return did_you_mean(error.name, [*frame.f_locals, *frame.f_globals])
    if found := re.match(r"cannot import name '(\w+)' from 'noxyard'", str(error)):
        return did_you_mean(found[1], dir(public))
    found = re.match(r"(\w+)\.?(\w*)\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if found and found[1] in dir(public):
        owner = getattr(public, found[1])
        parameters = inspect.signature(getattr(owner, found[2], owner)).parameters
        known = [name for name in parameters if name != "self"]
        return did_you_mean(found[3], known) or f"It takes {', '.join(known)}."
    return ""


def _wrong_argument(error: Exception) -> NoxyardError | None:
    """Find an argument of the wrong type in the call of noxyard's API that raised `error`."""
    called = None
    for frame, _ in reversed(_frames(error)):
        if _is_ours(frame):
            called = frame
        elif module_of(frame).partition(".")[0] not in sys.stdlib_module_names:
            break
    else:
        return None
    if called is None:
        return None
    name, values = called.f_code.co_name, called.f_locals
    function = getattr(type(values.get("self")), name, None) or called.f_globals.get(name)
    arguments = inspect.getargvalues(called)
    try:
        check_types(function, {each: values.get(each) for each in arguments.args})
        for item in values.get(arguments.varargs or "", ()):
            check_types(function, {arguments.varargs or "": item})
        check_fields([each for each in values.values() if hasattr(each, "_table")])  # Settings.
    except NoxyardError as wrong:
        return wrong
    return None


def check_types(owner: Any, values: Mapping[str, Any]) -> None:
    """Raise if a value does not fit its annotation in `owner`, a function or a dataclass."""
    for name, kind in _annotated_types(owner).items():
        if name in values and not _has_type(values[name], kind):
            raise NoxyardError(
                f"{owner.__qualname__} cannot take {values[name]!r:.80} for {name}.",
                f"Its type is {owner.__annotations__[name]}.",
            )


@functools.cache
def _annotated_types(owner: Any) -> dict[str, Any]:
    """Evaluate each annotation by itself, since some name what only type checkers import."""
    types = {}
    for name, annotation in getattr(owner, "__annotations__", {}).items():
        with contextlib.suppress(NameError, TypeError):
            types[name] = eval(annotation, vars(sys.modules[owner.__module__]))
    return types


def check_fields(value: Any) -> None:
    """Raise if a field of a dataclass, or of one inside it, does not fit its annotation."""
    if hasattr(type(value), "__dataclass_fields__"):
        check_types(type(value), vars(value))
        check_fields(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for each in value:
            check_fields(each)


def _has_type(value: Any, kind: Any) -> bool:
    """Return whether `value` can serve as a `kind`. A list will do for a tuple, a path for text."""
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container in (typing.Union, UnionType):
        return any(_has_type(value, each) for each in inner)
    if isinstance(kind, typing.TypeVar):
        return _has_type(value, kind.__bound__)
    if container is Literal:
        return value in inner
    if container in (tuple, Sequence):
        return isinstance(value, list | tuple) and all(_has_type(each, inner[0]) for each in value)
    if container is type:
        return isinstance(value, type) and (
            not isinstance(inner[0], type) or issubclass(value, inner[0])
        )
    kind = {str: (str, PurePath), float: (int, float), bool: int}.get(kind, container or kind)
    return kind is Any or not isinstance(kind, type | tuple) or isinstance(value, kind)
