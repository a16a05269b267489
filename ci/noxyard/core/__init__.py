"""What runs any pipeline. It names no upstream project or framework, and imports no nox."""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform as dataclass_transform
else:  # Only type checkers read it, and uv's installer runs before any package is there.

    def dataclass_transform(**_):
        return lambda marked: marked


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T], **options: bool) -> type[T]:
    """Make a frozen dataclass in half the time, for the classes that every run imports.

    `dataclass` compiles `__repr__`, `__eq__` and `__hash__` for each class. These do the same.
    """
    made: Any = dataclasses.dataclass(frozen=True, repr=False, eq=False, **options)(cls)
    fields = dataclasses.fields(made)
    compared = operator.attrgetter("__class__", *(each.name for each in fields if each.compare))

    def show(self: Any) -> str:
        pairs = (f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
        return f"{type(self).__qualname__}({', '.join(pairs)})"

    def equals(self: Any, other: Any) -> Any:
        return compared(self) == compared(other) if type(self) is type(other) else NotImplemented

    methods = {"__repr__": show, "__eq__": equals, "__hash__": lambda self: hash(compared(self))}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls
