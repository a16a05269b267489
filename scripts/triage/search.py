"""Searches a list with as few tests as possible, since each test runs a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

T = TypeVar("T")
Seen = Literal["same", "sound", "other"]
"""The result of a try: the same fault, no fault, or another failure, which says nothing."""


def fewest(items: Sequence[T], enough: Callable[[list[T]], bool]) -> list[T]:
    """Return a part of `items` that is `enough`, and from which no single item can be removed.

    The whole list must be enough. Halves are tried first, including the middle half, since a fault
    mostly lies in neighbouring items. Each halving also halves the cost of a test, so the total
    cost is linear in the list's length.
    """
    kept, refused = list(items), set[tuple[T, ...]]()

    def try_only(part: list[T]) -> bool:
        nonlocal kept
        if not part or tuple(part) in refused or not enough(part):
            refused.add(tuple(part))
            return False
        kept = part
        return True

    while len(kept) > 3:
        half = (len(kept) + 1) // 2
        if not any(try_only(kept[at : at + half]) for at in (0, len(kept) - half, half // 2)):
            break
    size = max(len(kept) // 4, 1)
    while True:
        before = len(kept)
        for end in range(before, 0, -size):
            try_only(kept[: max(end - size, 0)] + kept[end:])
        if size == 1 and len(kept) == before:
            return kept
        size = max(min(size, len(kept)) // 2, 1)


def each_that_cures(names: Sequence[T], without: Callable[[Sequence[T]], Seen]) -> list[T]:
    """Return each name whose removal alone cures the fault. It tries whole groups first."""
    if not names or (seen := without(names)) == "same":
        return []
    if len(names) == 1:
        return list(names) if seen == "sound" else []
    half = len(names) // 2
    return each_that_cures(names[:half], without) + each_that_cures(names[half:], without)
