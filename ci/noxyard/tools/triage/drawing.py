"""Draws a small graph, and the releases that have a fault, as SVG."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from noxyard.core.report.files import tag
from noxyard.core.text import printable, shorten
from noxyard.ort.diagnose.study import Node
from noxyard.tools.triage.releases import Releases

MOST_NODES = 40
_WIDTH, _HEIGHT, _GAP = 150, 40, 24
_GOOD, _BAD, _UNKNOWN, _INK = "#2e7d32", "#c62828", "#9e9e9e", "#212121"
_BETWEEN, _UNTRIED = "#ef9a9a", "#eeeeee"


def graph(nodes: Sequence[Node]) -> str:
    """Draw each node one row below the lowest node that it reads from."""
    shown, rows = nodes[:MOST_NODES], list[list[int]]()
    makers, depths = dict[str, int](), list[int]()
    for number, node in enumerate(shown):
        depths.append(max((depths[makers[n]] + 1 for n in node.inputs if n in makers), default=0))
        rows += [[]] if depths[-1] == len(rows) else []
        rows[depths[-1]].append(number)
        makers |= dict.fromkeys(filter(None, node.outputs), number)
    width = max([2, *map(len, rows)]) * (_WIDTH + _GAP)
    tops: dict[int, tuple[float, float]] = {
        number: (width * (column + 0.5) / len(row), _GAP + depth * (_HEIGHT + _GAP))
        for depth, row in enumerate(rows)
        for column, number in enumerate(row)
    }

    def shapes() -> Iterator[Markup]:
        for number, node in enumerate(shown):
            x, y = tops[number]
            starts = [tops[makers[name]] for name in node.inputs if name in makers]
            for from_x, from_y in starts or [(x, y - _HEIGHT - _GAP / 2)]:
                yield tag("path", d=f"M{from_x} {from_y + _HEIGHT}L{x} {y}", stroke=_INK)
        for number, node in enumerate(shown):
            x, y = tops[number]
            yield _box(x - _WIDTH / 2, y, _WIDTH, _HEIGHT, "#e3f2fd")
            yield _text(x, y + 17, node.op_type, 13)
            yield _text(x, y + 32, node.name, 10)

    height = _GAP + len(rows) * (_HEIGHT + _GAP)
    rest = f"and {len(nodes) - MOST_NODES} more" if nodes[MOST_NODES:] else ""
    return _svg(
        width, height, *shapes(), _text(width / 2, height - 8, rest if nodes else "no node")
    )


def strip(releases: Releases) -> str:
    """Draw a column for each minor release, with a cell for each of its patches.

    A release that was tried is in full colour. One between two faulty ones is pale.
    """
    bad, shapes = releases.bad, list[Markup]()
    minors = [list(each) for _, each in itertools.groupby(releases.listed, lambda v: v.release[:2])]
    for column, patches in enumerate(minors):
        x = 8 + column * 18
        label = _text(0, 0, f"{patches[0].major}.{patches[0].minor}", 11)
        shapes.append(tag("g", label, transform=f"translate({x + 12} 20) rotate(-90)"))
        for row, release in enumerate(patches):
            inside = _BETWEEN if bad and bad[0] < release < bad[-1] else _UNTRIED
            colours = {"good": _GOOD, "bad": _BAD, "skipped": _UNKNOWN, None: inside}
            shapes.append(_box(x, 38 + row * 18, 16, 16, colours[releases.sides.get(release)]))
    bottom = 46 + 18 * max(map(len, minors), default=0)
    key = [(_GOOD, "sound"), (_BAD, "faulty"), (_BETWEEN, "presumed")]
    key += [(_UNKNOWN, "cannot run"), (_UNTRIED, "not tried")]
    for place, (colour, text) in enumerate(key):
        shapes += [_box(8 + place * 82, bottom, 10, 10, colour)]
        shapes += [_text(50 + place * 82, bottom + 9, text, 10)]
    return _svg(max(420, 16 + 18 * len(minors)), bottom + 18, *shapes)


def _svg(width: float, height: float, *shapes: Markup) -> str:
    page = _box(0, 0, width, height, "white")
    return tag(
        "svg", page, *shapes, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}"
    )


def _box(x: float, y: float, width: float, height: float, fill: str) -> Markup:
    return tag("rect", x=f"{x}", y=f"{y}", width=f"{width}", height=f"{height}", rx="3", fill=fill)


def _text(x: float, y: float, text: str, size: int = 11) -> Markup:
    style = f"font: {size}px sans-serif; text-anchor: middle; fill: {_INK}"
    return tag("text", shorten(printable(text), 24), x=f"{x}", y=f"{y}", style=style)
