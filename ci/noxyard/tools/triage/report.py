"""Writes what `triage` has found: console lines, triage.json, report.md, repro.py and pictures."""

from __future__ import annotations

import itertools
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markupsafe import Markup

from noxyard.core.files import shipped_folder, write_json
from noxyard.core.report.files import markdown_code, markdown_text, tag
from noxyard.core.text import plural, printable, shorten, with_and
from noxyard.core.verdict import Picture, Table, Verdict
from noxyard.ort.diagnose.model import RunModel
from noxyard.ort.diagnose.study import EVALUATOR, Findings, Node
from noxyard.ort.providers import Plugin, full_name
from noxyard.tools.triage.releases import Releases
from noxyard.tools.triage.suspects import Suspects

FORMAT = 1
_NODES_NAMED, _SUSPECTS_NAMED = 8, 5
_REFERENCES = {
    "expected": "the expected outputs",
    "unoptimised": "the same wheel with optimizers off",
    "cpu": "the CPU provider with optimizers off",
    "base": "ONNX Runtime {base}",
    "evaluator": f"ONNX's reference evaluator ({EVALUATOR.replace('==', ' ')})",
}


@dataclass
class Outcome:
    """Everything that `triage` has found about one model on one wheel."""

    model: RunModel
    wheel: str = ""
    """The file name of the wheel under test."""
    machine: str = ""
    findings: Findings | None = None
    folder: Path | None = None
    """The folder in which the stages leave `reduced`."""
    releases: Releases | None = None
    suspects: Suspects | None = None
    suspects_fixed_it: bool = False
    proof: str = ""
    """The `bisect` command that tries the suspects."""
    disagreement: str = ""
    """How the references contradict each other, if nothing settles which is right."""
    stopped: str = ""
    """Why `triage` stopped early, or "" if it finished."""
    notes: list[str] = field(default_factory=list)

    @property
    def symptom(self) -> str:
        return self.findings.symptom if self.findings and not self.disagreement else "none"

    @property
    def sound(self) -> bool:
        found = self.findings
        return bool(found and found.symptom == "none" and not (found.doubt or self.stopped))

    @property
    def headline(self) -> str:
        found = self.findings
        if self.disagreement:
            return f"Could not tell, since the references disagree. {self.disagreement}"
        if not found or (found.symptom == "none" and not self.sound):
            return f"Could not tell. {self.stopped or (found and found.doubt)}"
        if found.symptom == "none":
            return f"No fault: the model runs, and agrees with {with_and(found.agreeing)}."
        return found.headline

    def facts(self) -> Iterator[tuple[str, str]]:
        """Yield the summary's lines, each with its label."""
        found = self.findings
        if not found or found.symptom == "none":
            return
        if found.reference:
            yield "judged by", _REFERENCES[found.reference].format(base=found.base_version)
        if found.error:
            yield "values" if found.reference else "error", _shorten_middle(found.error)
        yield from _optimizer_facts(found)
        if found.nodes:
            named = [f"{each.label} ({each.op_type})" for each in found.nodes[:_NODES_NAMED]]
            more = ", ..." if found.nodes[_NODES_NAMED:] else ""
            count = f"{len(found.nodes)} of {found.total_nodes}{'' if found.reduced else ' so far'}"
            yield "nodes", f"{', '.join(named)}{more}, {count}"
        if self.releases:
            yield "releases", self.releases.summary()
        if suspects := self.suspects:
            files = ", ".join(Path(each).name for each in suspects.files[:3]) or "its source"
            where = ", where it was fixed" if self.suspects_fixed_it else ""
            commits = f"{len(suspects.commits)} of {plural(suspects.total, 'commit')}"
            yield "suspects", f"{commits} touch {files}{where}"
            for each in suspects.commits[:_SUSPECTS_NAMED]:
                yield "", f"{each.commit[:10]} {shorten(each.title, 100)}"

    def remarks(self) -> Iterator[str]:
        found = self.findings
        if found and found.symptom != "none":
            if self.stopped:
                yield self.stopped
            if found.evaluator == "agrees" and not self.disagreement:
                yield (
                    "References disagree: on the reduced model, ONNX's reference evaluator gives "
                    "the result of the wheel under test."
                )
            if found.unexpected and found.reference != "expected":
                yield "The model's outputs are not the expected ones either."
            if found.reference == "expected":
                yield (
                    "References disagree: no other one finds a fault, so the expected outputs may "
                    "be wrong. They say nothing about inner values, so all nodes before them stay."
                )
            if found.weights:
                yield f"The reduced model still holds {found.weights:,} values of your weights."
            if found.nodes and not found.plain:
                yield "NumPy alone cannot feed or read the reduced model, so it has no repro.py."
        yield from (*(found.notes if found else ()), *self.notes)

    def to_json(self) -> dict[str, Any]:
        found, releases = self.findings, self.releases
        known = {
            key: getattr(releases, key, None) for key in ("last_good", "first_bad", "first_fixed")
        }
        nodes = found.nodes if found else []
        suspects = self.suspects.commits if self.suspects else []
        return {
            "format": FORMAT,
            "symptom": self.symptom,
            "optimizers": found.optimizers if found else [],
            "nodes": [{"name": each.name, "op_type": each.op_type} for each in nodes],
            "releases": {key: release and str(release) for key, release in known.items()},
            "suspects": [{"commit": each.commit, "title": each.title} for each in suspects],
            "sound": self.sound,
            "finished": not self.stopped,
            "summary": self.headline,
            "reference": (found and found.reference) or None,
            "together": bool(found and found.together),
            "notes": list(self.remarks()),
        }

    def write(self, out: Path, mask: Callable[[Any], Any]) -> None:
        """Write the artifact's files. `mask` hides secrets."""
        write_json(out / "triage.json", mask(self.to_json()))
        (out / "report.md").write_text(mask("\n\n".join(self._markdown())) + "\n", encoding="utf-8")
        if self.findings and self.findings.nodes and self.folder:
            shutil.copytree(self.folder / "reduced", out / "reduced")
            if self.findings.plain:
                (out / "reduced" / "repro.py").write_text(mask(self._repro()), encoding="utf-8")

    def verdict(self, scratch: Path) -> Verdict:
        """Return what the run's reports show. Its pictures are drawn in `scratch`."""
        found, drawn = self.findings, {}
        if found and found.nodes:
            drawn["The reduced model"] = _draw_graph(found.nodes)
        if found and found.optimised is not None:
            drawn["After optimisation"] = _draw_graph(found.optimised)
        if self.releases and self.releases.sides:
            drawn["Releases"] = _draw_releases(self.releases)
        pictures = []
        for number, (label, svg) in enumerate(drawn.items()):
            (file := scratch / f"{number}.svg").write_text(svg, encoding="utf-8")
            pictures.append(Picture(label, str(file)))
        rows = tuple(self.facts())
        return Verdict(
            self.sound,
            self.headline,
            pictures=tuple(pictures),
            table=Table(("what", "found"), rows) if rows else None,
            symptom="" if self.sound else self.symptom.replace("none", "inconclusive"),
        )

    def _markdown(self) -> Iterator[str]:
        """Yield the paragraphs of a report, under the headings of ONNX Runtime's issue form."""
        found = self.findings
        yield "### Describe the issue"
        yield markdown_text(self.headline)
        if facts := [each for each in self.facts() if each[0] != "error"]:
            yield markdown_code("\n".join(f"{label:<11}{text}".rstrip() for label, text in facts))
        if found and found.error and not found.reference:
            yield markdown_code(found.error)
        yield from map(markdown_text, self.remarks())
        if found and found.nodes:
            yield "### To reproduce"
            shapes = ", ".join(f"{name} {shape}" for name, shape in found.inputs.items())
            yield markdown_text(
                f"The attached folder has a model of {plural(len(found.nodes), 'node')}, and its "
                f"inputs: {shapes or 'none'}."
            )
            if found.plain:
                yield markdown_code(self._repro()).replace("text", "python", 1)
        for heading, text in (
            ("Platform", self.machine),
            ("ONNX Runtime Version or Commit ID", self.wheel),
            ("Execution Provider", self._provider()),
        ):
            yield f"### {heading}\n\n{markdown_text(text)}"

    def _provider(self) -> str:
        return (self.findings and self.findings.provider) or full_name(self.model.provider)

    def _repro(self) -> str:
        """Return a script that shows the fault, with the user's options written into it."""
        assert self.findings
        model = self.model
        exact = {"use_tf32": "0"} if model.provider == "cuda" else {}
        values: dict[str, object] = {
            "PROVIDER": self._provider(),
            "PROVIDER_OPTIONS": {**exact, **model.provider_options},
            "LEVEL": "ORT_DISABLE_ALL"
            if model.optimization == "disable"
            else f"ORT_ENABLE_{model.optimization.upper()}",
            "DISABLED": list(model.disabled_optimizers),
            "ENTRIES": {key: text for key, text in model.session_options.items() if "." in key},
            "RTOL": 1e-3 if model.rtol is None else model.rtol,
            "ATOL": self.findings.atol if model.atol is None else model.atol,
        }
        template = (shipped_folder("scripts") / "triage" / "repro.py").read_text(encoding="utf-8")
        text = re.sub(
            rf"(?m)^({'|'.join(values)})\b.*$", lambda m: f"{m[1]} = {values[m[1]]!a}", template
        )
        start = "options = ort.SessionOptions()\n"
        own = "".join(f"options.{each}\n" for each in self.findings.attributes)
        if plugin := Plugin.named(model.plugin, model.provider):
            own += _registration(plugin)
            text = text.replace("[(PROVIDER, PROVIDER_OPTIONS)]", "None")
        return text.replace(start, start + own)


def _registration(plugin: Plugin) -> str:
    """Return the lines of repro.py that add a plugin's provider to the session options."""
    if plugin.library:
        find = f"library = {str(plugin.library)!a}\n"
    else:
        find = (
            f"from importlib import import_module, metadata  # pip install {plugin.package}\n"
            f"files = metadata.files({plugin.package!a})\n"
            'module = next(e.parts[0] for e in files if e.parts[1:] == ("__init__.py",))\n'
            "library = import_module(module).get_library_path()\n"
        )
    return find + (
        'ort.register_execution_provider_library("plugin", library)\n'
        "devices = [each for each in ort.get_ep_devices() if each.ep_name == PROVIDER]\n"
        "options.add_provider_for_devices(devices[:1], PROVIDER_OPTIONS)\n"
    )


def _optimizer_facts(found: Findings) -> Iterator[tuple[str, str]]:
    if not found.optimizers_known:
        return
    names = found.optimizers
    if not found.optimised_only:
        yield "optimizer", "none: it is there with optimizers off too"
    elif not names:
        level = "DISABLE_ALL" if found.sound_level == "disable" else f"ENABLE_{found.sound_level}"
        yield "optimizer", "one that no name turns off"
        yield "avoid it", f"graph_optimization_level = ORT_{level.upper()}"
    else:
        how = "; all of them must be off" if found.together else "; each alone cures it"
        yield "optimizer", ", ".join(names) + (how if names[1:] else "")
        if not found.cost:  # For a cost, turning it off may only make both wheels equally slow.
            option = ", ".join(f'"{each}"' for each in (names if found.together else names[:1]))
            yield "avoid it", f"InferenceSession(..., disabled_optimizers=[{option}])"


def _shorten_middle(error: str) -> str:
    """Cut out the middle of a long error, since the runtime gives the cause at the end."""
    return error if len(error) <= 1000 else f"{error[:300]} ... {error[-695:]}"


# The pictures of a small graph and of the faulty releases, as SVG.

_NODES_DRAWN = 40
_WIDTH, _HEIGHT, _GAP = 150, 40, 24
_GOOD, _BAD, _UNKNOWN, _INK = "#2e7d32", "#c62828", "#9e9e9e", "#212121"
_BETWEEN, _UNTRIED = "#ef9a9a", "#eeeeee"


def _draw_graph(nodes: Sequence[Node]) -> str:
    """Draw each node one row below the lowest node that it reads from."""
    shown, rows = nodes[:_NODES_DRAWN], list[list[int]]()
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
    rest = f"and {len(nodes) - _NODES_DRAWN} more" if nodes[_NODES_DRAWN:] else ""
    return _svg(
        width, height, *shapes(), _text(width / 2, height - 8, rest if nodes else "no node")
    )


def _draw_releases(releases: Releases) -> str:
    """Draw a column for each minor release, with a cell for each of its patches.

    A release that was tried is in full colour. An untried one between two faulty ones is pale.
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
