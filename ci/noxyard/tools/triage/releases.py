"""Finds the releases that have a fault, by searching outwards from the one faulty wheel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
from packaging.version import Version

from noxyard.tools.search import Side

if TYPE_CHECKING:
    pass


OLDEST = Version("1.15.0")
"""The first release with wheels for Python 3.11, on which the older releases are run."""


class Edge(msgspec.Struct):
    """How far a fault reaches in one direction, starting from the wheel under test."""

    bad: Version | None = None
    """The farthest release that was seen to have the fault."""
    good: Version | None = None
    """The nearest release beyond that one that was seen to be free of it."""
    untested: list[Version] = []
    """The releases between the two that could not be tested."""


class Releases(msgspec.Struct):
    """The releases that have a fault. The search fills this in, so a stopped one has a part."""

    listed: list[Version]
    """The releases that may be tried, oldest first."""
    tested: Version
    published: bool
    """Whether the wheel under test is the index's own release."""
    sides: dict[Version, Side] = {}
    older: Edge | None = None
    newer: Edge | None = None

    def search(self, side_of: Callable[[Version], Side], base: Version | None = None) -> None:
        """Search the older and the newer releases. Do not go past a `base` that is known good."""
        older = [each for each in reversed(self.listed) if each < self.tested]
        newer = [each for each in self.listed if each >= self.tested]
        newer = [each for each in newer if not (self.published and each == self.tested)]
        self.older = self._edge(_up_to(older, base), side_of)
        self.newer = self._edge(_up_to(newer, base), side_of)

    def side(self, release: Version, side_of: Callable[[Version], Side]) -> Side:
        if release not in self.sides:
            self.sides[release] = side_of(release)
        return self.sides[release]

    def _edge(self, outward: Sequence[Version], side_of: Callable[[Version], Side]) -> Edge:
        """Step outwards in doubling strides until a release is good, and then bisect.

        A plain bisection could step over a fix and find an older, separate occurrence of the same
        fault. If the farthest release cannot run the model, the search looks for the farthest that
        can.
        """
        edge, left, stride, out_of_reach = Edge(), list(outward), 1, False
        while left:
            place = len(left) // 2 if edge.good or out_of_reach else min(stride, len(left)) - 1
            side = self.side(left[place], side_of)
            if side == "bad":
                edge.bad, left, stride = left[place], left[place + 1 :], stride * 2
            elif side == "good":
                edge.good, left = left[place], left[:place]
            elif not edge.good and (out_of_reach or place == len(left) - 1):
                left, out_of_reach = left[:place], True
            else:
                del left[place]
                stride *= 2
        first = outward.index(edge.bad) + 1 if edge.bad else 0
        edge.untested = list(outward[first : outward.index(edge.good) if edge.good else None])
        return edge

    @property
    def bad(self) -> list[Version]:
        """The first and last published releases that were seen to have the fault, in order."""
        ends = [each.bad for each in (self.older, self.newer) if each and each.bad]
        return sorted([*ends, *([self.tested] if self.published else [])])

    @property
    def last_good(self) -> Version | None:
        return self.older.good if self.older else None

    @property
    def first_bad(self) -> Version | None:
        exact = self.older and self.older.good and not self.older.untested
        return self.bad[0] if exact and self.bad else None

    @property
    def first_fixed(self) -> Version | None:
        return self.newer.good if self.newer and self.bad and not self.newer.untested else None

    def summary(self) -> str:
        """Return a line such as `since 1.20.0; fixed in 1.21.0`."""
        if not self.older:
            return "not searched to the end"
        if not self.bad:
            sound = [str(each) for each, side in sorted(self.sides.items()) if side == "good"]
            return "no published release was seen to have it" + (
                f"; sound: {', '.join(sound)}" if sound else ""
            )
        if self.first_bad:
            since = f"since {self.first_bad}"
        elif self.last_good:
            since = f"came after {self.last_good}, by {self.bad[0]}; those between cannot run it"
        else:
            since = f"already in {self.bad[0]}, the oldest that was tested"
        if not self.newer:
            return since
        if self.first_fixed:
            return f"{since}; fixed in {self.first_fixed}"
        if self.newer.good:
            return (
                f"{since}; gone by {self.newer.good}, and those after {self.bad[-1]} cannot run it"
            )
        newest = "the newest that was tested" if self.newer.untested else "the newest"
        return f"{since}; still in {self.bad[-1]}, {newest}"


def _up_to(outward: list[Version], base: Version | None) -> list[Version]:
    return outward[: outward.index(base) + 1] if base in outward else outward
