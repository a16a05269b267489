"""What runs any pipeline. It names no upstream project or framework, and imports no nox."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import MISSING
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform as dataclass_transform
else:  # Only type checkers read it, and uv's installer runs before any package is there.

    def dataclass_transform(**_):
        return lambda marked: marked


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T], *, init: bool = True, kw_only: bool = False) -> type[T]:
    """Make a frozen dataclass quickly, for the classes that every run imports.

    `dataclass` compiles six methods for each class, which took a tenth of an unchanged run. These
    methods do the same, and are compiled once.
    """
    cls.__doc__ = cls.__doc__ or f"{cls.__name__}(...)"  # `dataclass` is slow to make one up.
    inherits = hasattr(cls, "__dataclass_fields__")  # It must then be frozen as its base is.
    made: Any = dataclasses.dataclass(
        frozen=inherits, init=False, repr=False, eq=False, kw_only=kw_only
    )(cls)
    made.__dataclass_params__.frozen = True
    fields = dataclasses.fields(made)
    names = {each.name for each in fields}
    compared = operator.attrgetter("__class__", *(each.name for each in fields if each.compare))

    def show(self: Any) -> str:
        pairs = (f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
        return f"{type(self).__qualname__}({', '.join(pairs)})"

    def equals(self: Any, other: Any) -> Any:
        return compared(self) == compared(other) if type(self) is type(other) else NotImplemented

    def change(self: Any, method: str, name: str, *value: object) -> None:
        if type(self) is cls or name in names:
            raise dataclasses.FrozenInstanceError(f"cannot change field {name!r}")
        getattr(object, method)(self, name, *value)

    methods: dict[str, Any] = {
        "__repr__": show,
        "__eq__": equals,
        "__hash__": lambda self: hash(compared(self)),
        **{name: functools.partialmethod(change, name) for name in ("__setattr__", "__delattr__")},
        **({"__init__": _initialiser(made)} if init else {}),
    }
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _initialiser(cls: Any) -> Callable[..., None]:
    """Return a dataclass's `__init__`."""
    fields = dataclasses.fields(cls)
    positional = [each.name for each in fields if not each.kw_only]
    defaults = {each.name: each.default for each in fields}
    factories = {e.name: e.default_factory for e in fields if e.default_factory is not MISSING}
    required = {name for name in defaults if defaults[name] is MISSING} - factories.keys()
    check = getattr(cls, "__post_init__", None)

    def initialise(self: Any, /, *args: Any, **keywords: Any) -> None:
        given = dict(zip(positional, args, strict=False), **keywords)
        if len(given) != len(args) + len(keywords) or not required <= given.keys() <= names:
            try:
                signature.bind_partial(self, *args, **keywords)  # A misspelt name is said first.
                signature.bind(self, *args, **keywords)
            except TypeError as error:
                raise TypeError(f"{cls.__qualname__}() {error}") from None
        made = {name: factory() for name, factory in factories.items() if name not in given}
        vars(self).update(defaults, **made, **given)
        if check:
            self.__post_init__()

    names = defaults.keys()
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([own, *map(parameter_of, fields)])
    initialise.__signature__ = signature  # type: ignore[attr-defined]
    return initialise


def parameter_of(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Describe a field as an argument of its class, for `help` and for editors."""
    default: Any = field.default
    if default is MISSING:
        default = inspect.Parameter.empty if field.default_factory is MISSING else ...
    if field.kw_only:
        return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default)
    return inspect.Parameter(field.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
