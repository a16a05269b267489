"""A run's report files: `junit.xml`, `summary.md` and `report.html`."""

from __future__ import annotations

import binascii
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from markupsafe import Markup, escape

from noxyard.core.files import MIB, size_text, write_atomically
from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.report import wording
from noxyard.core.report.summary import reproduce_instructions, shell_command
from noxyard.core.text import TAIL_BYTES, printable, shorten
from noxyard.core.verdict import BarChart, Case, Measure, Picture, Verdict


def write_reports(run: RunRecord, folder: Path) -> None:
    """Write `report.html`, `junit.xml` and `summary.md` into the run's folder."""
    write_atomically(folder / "junit.xml", _junit_xml(run, folder))
    write_atomically(folder / "summary.md", _summary_md(run, folder))
    write_atomically(folder / "report.html", report_html(run, folder))


# `junit.xml`: a case for each step and gate, and a suite for each step that ran tests.

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def _junit_xml(run: RunRecord, folder: Path) -> str:
    root = Element("testsuites", name=printable(run.title), time=f"{run.seconds:.3f}")
    steps = _suite(root, run.title, run.seconds, run.started)
    for step in run.steps:
        _step(_case(steps, step.name, step.seconds), step, folder)
        if step.verdict and step.verdict.cases and not step.left_out:
            suite = _suite(root, f"{run.title}.{step.name}", step.seconds, run.started)
            for each in step.verdict.cases:
                case = _case(suite, each.name, each.seconds)
                if each.status != "passed":
                    _mark(case, "failure" if each.status == "failed" else "skipped", each.detail)
    # Without this, a run that stopped before its first step would read as all green.
    if run.error or (run.status != "passed" and not wording.failures(run)):
        _mark(_case(steps, "(run)", 0), "error", run.error or wording.outcome(run))
    for group in (root, *root):
        for attribute, tag in _COUNTED.items():
            if (group, tag) != (root, "skipped"):  # Not in the schema.
                group.set(attribute, str(sum(1 for _ in group.iter(tag))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(root: Element, name: str, seconds: float, started: str) -> Element:
    when = {"timestamp": printable(started[:19])} if started else {}
    return SubElement(root, "testsuite", when, name=printable(name), time=f"{seconds:.3f}")


def _case(suite: Element, name: str, seconds: float) -> Element:
    names = {"classname": suite.attrib["name"], "name": printable(name)}
    return SubElement(suite, "testcase", names, time=f"{seconds:.3f}")


def _mark(case: Element, tag: str, message: str, *more: str) -> None:
    mark = SubElement(case, tag, message=printable(message).strip().partition("\n")[0])
    mark.text = printable("\n\n".join(filter(None, (message, *more))))


def _step(case: Element, step: StepRecord, folder: Path) -> None:
    """Fill in a step's case. An unchanged step passes; a blocked or left-out one is skipped."""
    if step.status == "failed":
        tail = wording.log_tail(step, folder)
        _mark(case, "failure", step.problem, step.exit_status, step.first_error, *step.hints, tail)
    elif step.status == "cancelled":
        _mark(case, "error", step.problem)
    elif step.status == "blocked":
        _mark(case, "skipped", step.reason)
    elif step.left_out:
        _mark(case, "skipped", f"Not checked, since --only made this a partial run: {step.reason}")
    lines = [f"{wording.status(step)}: {step.reason}"]
    if step.verdict and not step.left_out:
        lines += [step.verdict.summary, *wording.numbers(step.verdict)]
    SubElement(case, "system-out").text = printable("\n".join(lines))


# `summary.md`, for a CI job's page.

_MARKS = {
    "passed": "✅",
    "ran": "✅",
    "failed": "❌",
    "cancelled": "🛑",
    "blocked": "⛔",
    "skipped": "⏩",
}
_ROWS = 200
_MARKDOWN_CASES = 50
_TEXT = 8000


def _summary_md(run: RunRecord, folder: Path) -> str:
    return "\n\n".join(filter(None, _blocks(run, folder))) + "\n"


def _blocks(run: RunRecord, folder: Path) -> Iterator[str]:
    yield f"## {_MARKS[run.status]} {markdown_text(wording.outcome(run))}"
    commit = wording.commit(run)
    yield markdown_text(f"Run {run.id}: {wording.setup(run)}" + (commit and f", commit {commit}"))
    yield markdown_text(wording.cache_use(run))
    yield markdown_code(run.error)
    remarks = [f"- {markdown_text(note)}" for note in wording.notes(run)]
    yield "\n".join(remarks + [f"- **Warning:** {markdown_text(each)}" for each in run.warnings])
    for step in wording.failures(run):
        yield from _markdown_failure(step, folder)
    if run.status != "passed" and (instructions := reproduce_instructions(run)):
        yield "### To see it again"
        for label, text, is_command in instructions:
            yield f"{label.capitalize()}:" + (
                f"\n\n{markdown_code(text)}" if is_command else f" {markdown_text(text)}"
            )
    if run.steps:
        yield "### Steps"
        yield _markdown_table(("Step", "Status", "Time", "Why"), list(map(_step_cells, run.steps)))
    for step in run.steps:
        if step.verdict and step.status != "failed":
            found = markdown_text(wording.verdict_summary(step, step.verdict))
            yield f"**{markdown_text(step.name)}:** {found}"
            yield from _markdown_findings(step.verdict)
    if run.artifacts:
        yield markdown_text(f"Artifacts: {', '.join(run.artifacts)}")


def _step_cells(step: StepRecord) -> tuple[str, ...]:
    status = f"{_MARKS[step.status]} {wording.status(step)}"
    return step.name, status, wording.step_time(step), wording.reason(step)


def _markdown_failure(step: StepRecord, folder: Path) -> Iterator[str]:
    yield f"### {markdown_text(step.name)} failed"
    yield markdown_text(step.problem)
    yield markdown_text(step.exit_status)
    yield markdown_text(step.declared and f"Declared at {step.declared}")
    if step.verdict:
        yield from _markdown_findings(step.verdict)
    yield markdown_code(step.first_error)
    yield "\n".join(f"- **Hint:** {markdown_text(hint)}" for hint in step.hints)
    if tail := wording.log_tail(step, folder):
        yield "The end of its log:"
        yield markdown_code(tail)


def _markdown_findings(verdict: Verdict) -> Iterator[str]:
    rows = []
    for measure in verdict.measures:
        value, limits = wording.measure_cells(measure)
        mark = limits and _MARKS["passed" if measure.holds else "failed"]
        rows.append((measure.name, value, f"{mark} {limits}"))
    yield _markdown_table(("Measure", "Value", "Limit"), rows)
    yield markdown_code(verdict.diff)
    if verdict.cases:
        yield f"Cases: {wording.tally(case.status for case in verdict.cases)}"
        failed = wording.failed_cases(verdict.cases)
        details = [(case.name, shorten(case.detail, 300)) for case in failed]
        yield _markdown_table(("Failed case", "Detail"), details, _MARKDOWN_CASES)
    if verdict.table:
        yield _markdown_table(verdict.table.columns, verdict.table.rows)
    if verdict.pictures:
        yield markdown_text(
            f"Pictures in report.html: {', '.join(p.label for p in verdict.pictures)}"
        )
    if verdict.charts:
        yield markdown_text(
            f"Charts in report.html: {'; '.join(each.title for each in verdict.charts)}"
        )


def _markdown_table(
    columns: Sequence[str], rows: Sequence[Sequence[str]], most: int = _ROWS
) -> str:
    if not rows:
        return ""
    head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in (columns, *rows[:most]))
    more = ["", f"And {len(rows) - most:,} more, in report.html."] if len(rows) > most else []
    return "\n".join([head, "|---" * len(columns) + "|", *body, *more])


def markdown_text(text: str) -> str:
    """Escape text for one line of Markdown, with entities: the CI systems differ on backslashes."""
    line = shorten(" ".join(printable(text).split()), _TEXT)
    special = r"[&<>\[\]\\`*~|$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|^[-+=]|^\d(?=\d*[.)](?: |$))"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", line)


def markdown_code(text: str) -> str:
    if not (text := printable(text).strip("\n")):
        return ""
    text = shorten(text, TAIL_BYTES + 4)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


# `report.html`: one page that needs no other file.

_TONES = {"passed": "good", "ran": "good", "failed": "bad", "skipped": "muted"}
_DIFF = {"same": "span", "removed": "del.bad", "added": "ins.good"}
_IMAGE_TYPES = {b"\x89PN": "png", b"\xff\xd8\xff": "jpeg", b"<sv": "svg+xml"}
_PICTURE_BYTES = 8 * MIB
_CASES = 200


def report_html(run: RunRecord, folder: Path) -> str:
    results = [step for step in run.steps if step.verdict and step.status != "failed"]
    again = _section("To run it again", _instructions(run))
    body = join(
        _header(run),
        (_failure(run, step, folder) for step in wording.failures(run)),
        None if run.status == "passed" else again,
        _section("Results", [_result(step, folder) for step in results]),
        _section("Steps", [_timeline(run, folder)] if run.steps else []),
        again if run.status == "passed" else None,
        _section("Details", _details(run)),
    )
    page = document(f"{run.title} {run.status}", body, Path(__file__).with_name("run.css"))
    return printable(page)


def _header(run: RunRecord) -> Iterator[Markup]:
    yield tag(
        "h1", run.title, " ", _badge(run.status), " ", _badge("partial") if run.partial else None
    )
    steps = wording.tally(map(wording.status, run.steps))
    facts = (wording.duration(run.seconds), steps, wording.setup(run))
    yield tag("p.muted", " · ".join(filter(None, facts)))
    wheels = [("wheel", each) for each in wording.subjects(run)]
    yield _pairs(
        [("commit", wording.commit(run)), *wheels, ("machine", wording.machine(run))], "dl.subjects"
    )
    if run.error:
        yield tag("section.card.failure", tag("h3.bad", "The run stopped"), tag("pre", run.error))
    remarks = [tag("li", note) for note in wording.notes(run)]
    remarks += [tag("li", tag("b.warn", "Warning: "), warning) for warning in run.warnings]
    if remarks:
        yield tag("ul.card.remarks", remarks)


def _section(title: str, parts: Sequence[Markup]) -> Markup:
    return join(tag("h2", title), parts) if parts else Markup()


def _badge(status: str) -> Markup:
    return tag(f"span.badge.{_TONES.get(status, 'warn')}", status)


def _failure(run: RunRecord, step: StepRecord, folder: Path) -> Markup:
    tail = wording.log_tail(step, folder, 100)
    return tag(
        "section.card.failure",
        tag("h3", step.name, " ", _badge(step.status)),
        tag("p.prose", step.problem),
        tag("p.muted", step.exit_status) if step.exit_status else None,
        _findings(step.verdict, folder) if step.verdict else None,
        (tag("p", tag("b.warn", "Hint: "), hint) for hint in step.hints),
        _block("The first error in its log", step.first_error),
        _block(join("The end of its ", _log_link(step, folder)), tail, "pre.tail"),
        _block("Declared at", step.declared, "p"),
        _block("Its command", step.command, "pre.command"),
        _block("To open a shell there", shell_command(run, step), "pre.command"),
    )


def _block(label: str, text: str, element: str = "pre") -> Markup:
    return join(tag("p.label", label), tag(element, printable(text))) if text else Markup()


def _log_link(step: StepRecord, folder: Path) -> Markup:
    path = wording.log_path(step, folder)
    return tag("a", "log", href=f"logs/{quote(path.name, errors='replace')}") if path else Markup()


def _result(step: StepRecord, folder: Path) -> Markup:
    assert step.verdict
    earlier = tag("small.muted", " from an earlier run") if step.status == "skipped" else None
    return tag(
        "section.card",
        tag("h3", step.name, " ", _badge(wording.status(step)), earlier),
        tag("p.prose", wording.verdict_summary(step, step.verdict)),
        _findings(step.verdict, folder),
    )


def _findings(verdict: Verdict, folder: Path) -> Iterator[Markup]:
    if verdict.measures:
        yield _table(("Measure", "Value", "Limit", ""), map(_measure, verdict.measures))
    if verdict.diff:
        parts = wording.diff_parts(verdict.diff)
        yield tag("p.diff", (tag(_DIFF[kind], words) for kind, words in parts))
        yield tag("p.label", tag("del.bad", "expected"), " ", tag("ins.good", "found"))
    if verdict.pictures:
        yield tag("div.pictures", (_picture(each, folder) for each in verdict.pictures))
    if verdict.cases:
        yield from _cases(verdict.cases)
    if verdict.table:
        rows = ([tag("td", cell) for cell in row] for row in verdict.table.rows)
        yield _table(verdict.table.columns, rows)
    yield from map(_chart, verdict.charts)


def _chart(chart: BarChart) -> Markup:
    longest = max((value for _, values in chart.rows for value in values), default=0) or 1

    def bars(values: Sequence[float]) -> Iterator[Markup]:
        for index, (series, value) in enumerate(zip(chart.series, values, strict=True)):
            shape = tag("rect", width="100%", height="100%", rx="2")
            bar = tag("svg", shape, width=f"{0.8 * max(value, 0) / longest:.2%}", height="11")
            yield tag(f"div.series{index % 3}", bar, f" {value:,.4g} {chart.unit}", title=series)

    key = [tag(f"span.series{n % 3}", f"■ {name} ") for n, name in enumerate(chart.series)]
    rows = (join(tag("dt", label), tag("dd", bars(values))) for label, values in chart.rows)
    return tag("figure.chart", tag("figcaption", tag("b", chart.title), " ", key), tag("dl", rows))


def _table(columns: Sequence[str], rows: Iterable[Iterable[Markup]], kind: str = "table") -> Markup:
    head = tag("thead", tag("tr", (tag("th", column, scope="col") for column in columns)))
    return tag(kind, head, tag("tbody", (tag("tr", row) for row in rows)))


def _measure(measure: Measure) -> list[Markup]:
    value, limits = wording.measure_cells(measure)
    mark = tag("span.badge.good", "passed") if measure.holds else tag("span.badge.bad", "missed")
    return [
        tag("td", measure.name),
        tag("td", tag("b" if measure.holds else "b.bad", value)),
        tag("td.muted", limits),
        tag("td", mark if limits else None),
    ]


def _picture(picture: Picture, folder: Path) -> Markup:
    try:
        with (folder / picture.path).open("rb") as file:
            data = file.read(_PICTURE_BYTES + 1)
    except (OSError, ValueError):
        data = b""
    if len(data) > _PICTURE_BYTES:
        shown = tag(
            "p.warn", f"{picture.path} is over {size_text(_PICTURE_BYTES)}, so it is not shown."
        )
    elif kind := _IMAGE_TYPES.get(data[:3]):
        encoded = binascii.b2a_base64(data, newline=False).decode()
        shown = tag("img", src=f"data:image/{kind};base64,{encoded}", alt=picture.label)
    else:
        shown = tag("p.warn", f"{picture.path} is missing, or is not a PNG, JPEG or SVG.")
    return tag("figure", shown, tag("figcaption", picture.label))


def _cases(cases: Sequence[Case]) -> Iterator[Markup]:
    failed = wording.failed_cases(cases)
    worst_first = [*failed, *(case for case in cases if case.status != "failed")]
    rows = (
        [
            tag("td", _badge(case.status)),
            tag("td", case.name, case.detail and tag("pre", shorten(case.detail, 4000))),
            tag("td.number", wording.duration(case.seconds) if case.seconds else ""),
        ]
        for case in worst_first[:_CASES]
    )
    more = len(cases) - _CASES
    yield tag(
        "details",
        tag("summary", f"Cases: {wording.tally(case.status for case in cases)}"),
        _table(("Status", "Case", "Time"), rows),
        tag("p.muted", f"And {more:,} more, in junit.xml.") if more > 0 else None,
        **({"open": ""} if 0 < len(failed) <= 20 else {}),
    )


def _timeline(run: RunRecord, folder: Path) -> Markup:
    span = max(run.seconds, *(step.start_s + step.seconds for step in run.steps)) or 1.0

    def row(step: StepRecord) -> list[Markup]:
        place = f"left: {step.start_s / span:.2%}; width: {step.seconds / span:.2%}"
        title = f"{wording.duration(step.seconds)}, from {wording.duration(step.start_s)}"
        bar = tag(f"span.{_TONES.get(step.status, 'warn')}", style=place, title=title)
        why = wording.reason(step)
        return [
            tag("td", tag("b", step.name, title=step.command)),
            tag("td", _badge(wording.status(step))),
            tag("td.muted", why),
            tag("td.number", wording.step_time(step)),
            tag("td", tag("div.track", None if step.status == "blocked" else bar)),
            tag("td", _log_link(step, folder)),
        ]

    columns = ("Step", "Status", "Why", "Time", f"0 to {wording.duration(span)}", "")
    return tag("div.card", _table(columns, map(row, run.steps), "table.timeline"))


def _instructions(run: RunRecord) -> list[Markup]:
    parts = [
        _block(label.capitalize(), text, "pre.command" if is_command else "p")
        for label, text, is_command in reproduce_instructions(run)
    ]
    return [tag("div.card", parts)] if parts else []


def _details(run: RunRecord) -> list[Markup]:
    facts = {
        "run": run.id,
        "started": run.started,
        "checkout": run.origin.get("path"),
        "cache": wording.cache_use(run),
        **{f"artifact {name}": path for name, path in run.artifacts.items()},
        "GPUs": run.facts.get("gpus"),
        "Docker": run.facts.get("docker"),
    }
    return [_pairs([(name, _fact(name, value)) for name, value in facts.items() if value])]


def _pairs(pairs: Iterable[tuple[str, str]], kind: str = "dl.card") -> Markup:
    return tag(kind, (join(tag("dt", name), tag("dd", text)) for name, text in pairs if text))


def _fact(name: str, value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_fact(key, each)}" for key, each in value.items() if each)
    if isinstance(value, list | tuple):
        return "; ".join(_fact(name, each) for each in value)
    return size_text(value) if name == "memory" and isinstance(value, int) else str(value)


# Building blocks for all of noxyard's HTML pages, each of which is one self-contained file.

# Pages hold text from logs and users, so the policy forbids scripts and remote content.
_HEAD = Markup("""\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
""")


def document(title: str, body: Markup, *styles: Path) -> str:
    """Return a whole page, with `pages.css` and then `styles` inside it."""
    sheets = (Path(__file__).with_name("pages.css"), *styles)
    css = Markup("\n".join(sheet.read_text(encoding="utf-8") for sheet in sheets))
    parts = (_HEAD, tag("title", title), tag("style", css), tag("main", body))
    return "\n".join(parts) + "\n</html>\n"


def render(template: Path, **values: object) -> Markup:
    """Render a Jinja template, with its values escaped."""
    import jinja2  # Loading it takes longer than an unchanged run.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return Markup(environment.get_template(template.name).render(values))


def tag(name: str, *children: str | Iterable[str] | None, **attributes: str) -> Markup:
    """Return an element, such as `tag("p.muted", text)`. Text that is not `Markup` is escaped."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    start = name + "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{start}>" if name == "img" else f"<{start}>{join(*children)}</{name}>")


def join(*children: str | Iterable[str] | None) -> Markup:
    groups = ([each] if isinstance(each, str) else each for each in children if each)
    return Markup("").join(child for group in groups for child in group)
