"""Defines the findings of the release checks, and matches them with the user's waivers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from noxyard.core.verdict import Table
from noxyard.errors import did_you_mean

WAIVER = re.compile(r"(?:(?P<leg>[\w*]+)/)?(?P<name>[a-z]+(?::.+)?)", re.IGNORECASE)
"""A waiver is written as CHECK or CHECK:SUBJECT, after an optional LEG/."""

_NEVER_WAIVED = ("approved", "waiver")
_MOST_LISTED = 3


class Fault(NamedTuple):
    """A fault is one problem that a check found in one wheel."""

    check: str
    text: str
    subject: str = ""
    """The file, library or requirement that it is about, where a check can find several."""

    @property
    def name(self) -> str:
        return f"{self.check}:{self.subject}" if self.subject else self.check


@dataclass(frozen=True, order=True)
class WheelFinding:
    where: str
    """The wheel's file name, or the id of a leg whose wheel is missing."""
    fault: Fault
    leg: str = ""

    def is_waived_by(self, waiver: str) -> bool:
        leg, name = _parts(waiver)
        names = (self.fault.check, self.fault.name)
        fits = _fits_leg(self.leg, leg) and any(_fits(each, name) for each in names)
        return fits and self.fault.check not in _NEVER_WAIVED


def _parts(waiver: str) -> tuple[str, str]:
    match = WAIVER.fullmatch(waiver.strip())
    assert match, "The settings refuse any other form."
    return match["leg"] or "*", match["name"]


def _fits(text: str, pattern: str) -> bool:
    """Match a pattern in which only `*` is special, since names hold `[` and `?`."""
    form = ".*".join(map(re.escape, pattern.split("*")))
    return bool(re.fullmatch(form, text, re.IGNORECASE))


def _fits_leg(leg: str, pattern: str) -> bool:
    """Return whether the pattern matches the leg's id or its target's name."""
    return _fits(leg, pattern) or _fits(leg.rpartition("_")[0], pattern)


def waive(
    findings: Iterable[WheelFinding], waivers: Mapping[str, str]
) -> tuple[list[WheelFinding], dict[str, list[WheelFinding]]]:
    """Return the findings that are not waived, and the findings that each waiver covers."""
    findings = sorted(set(findings))
    waived = {name: [each for each in findings if each.is_waived_by(name)] for name in waivers}
    excused = {each for found in waived.values() for each in found}
    return [each for each in findings if each not in excused], waived


def unused_waivers(
    waived: Mapping[str, list[WheelFinding]],
    standing: Sequence[WheelFinding],
    left_out: Sequence[str],
) -> Iterator[WheelFinding]:
    """Yield a finding for each waiver that excuses nothing, unless its leg is `left_out`."""
    for waiver, found in waived.items():
        leg, name = _parts(waiver)
        elsewhere = any(_fits_leg(each, leg) for each in left_out)
        if not found and not (elsewhere and leg != "*"):
            advice = did_you_mean(name, {each.fault.name for each in standing}) or "Remove it."
            yield WheelFinding(
                "release.waivers", Fault("waiver", f"{waiver} matches nothing. {advice}")
            )


def table(findings: Iterable[WheelFinding]) -> Table:
    """Return a table of the findings. A fault that many wheels share takes one row."""
    places = defaultdict(list)
    for each in findings:
        places[each.fault].append(each.where)
    rows = []
    for fault, wheels in places.items():
        shown = wheels if fault.check == "set" else abridged(wheels)
        name = "" if fault.check in _NEVER_WAIVED else fault.name
        rows += [(wheel, fault.check, fault.text, name) for wheel in shown]
    return Table(("Wheel", "Check", "Finding", "Name"), tuple(sorted(rows)))


def abridged(names: Sequence[str]) -> Sequence[str]:
    """Return a few names unchanged, or many as the one entry "FIRST and N more"."""
    return names if len(names) <= _MOST_LISTED else [f"{names[0]} and {len(names) - 1} more"]


def listed(lead: str, names: Sequence[str]) -> Iterator[str]:
    """Yield one sentence that lists the first few names, or nothing if there are none."""
    if names:
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        yield f"{lead} {', '.join(names[:_MOST_LISTED])}{more}"
