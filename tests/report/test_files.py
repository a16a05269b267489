"""report.html, junit.xml and summary.md."""

import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.report import wording
from noxyard.core.report.files import report_html, write_reports
from noxyard.core.verdict import BarChart, Case, Measure, Picture, Subject, Table, Verdict
from tests.report.browser import evaluate
from tests.report.samples import COMPILER_ERROR, failed_run, logged, run_saying

MARKUP = st.lists(
    st.sampled_from(
        [
            *("<script>", "</pre>", '"><img src=x>', "]]>", "&amp;", "<!--", "\x1b[31m", "\ud800"),
            *("```", "\n", "\r", "|", "*a*", "_a_", "[a](b)", "![a](b)", "# ", "1. ", "- ", " "),
            *("\0", "\uffff", "`", "\\", "~~a~~", "===", "> ", "a"),
        ]
    ),
    min_size=1,
).map("".join)


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.seen = set()
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.seen |= {tag, *(f"{tag} {name}" for name, _ in attrs)}


def rendered(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def written(run, folder, name):
    write_reports(run, folder)
    return (folder / name).read_text(encoding="utf-8")


@settings(max_examples=60)
@given(text=MARKUP | st.text(), log=st.none() | st.binary())
@example(text="x", log=bytes(range(256)))
def test_any_text_stays_text_in_every_report(tmp_path, text, log):
    def elements(run):
        page = written(run, tmp_path, "report.html")
        markdown = (tmp_path / "summary.md").read_text(encoding="utf-8")
        return Elements(page).seen, Elements(rendered(markdown)).seen

    usual_page, usual_markdown = elements(run_saying("words", tmp_path))
    page, markdown = elements(run_saying(text, tmp_path, log))
    assert page <= usual_page
    assert markdown <= usual_markdown
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "2"


def test_junit_has_a_case_for_each_step_and_test(tmp_path):
    root = ElementTree.fromstring(written(failed_run(tmp_path), tmp_path, "junit.xml"))
    marks = {
        case.get("name"): [child.tag for child in case if child.tag != "system-out"]
        for case in root.iter("testcase")
    }
    assert marks == {
        "model": [],
        "convert": [],
        "build": ["failure"],
        "wheel": ["skipped"],
        "transcript": ["failure"],
        "image": [],
        "unit tests": ["failure"],
        "benchmark": ["error"],
        "Graph.Adds": [],
        "Graph.Sorts": ["failure"],
        "Graph.OnGpu": ["skipped"],
    }
    assert [root.get(count) for count in ("tests", "failures", "errors")] == ["11", "4", "1"]
    failure = root.find(".//testcase[@name='build']/failure").text
    assert COMPILER_ERROR in failure
    assert failure.endswith("ninja: build stopped")
    assert "word error rate: 0.25 (at most 0)" in "".join(root.itertext())


@pytest.mark.parametrize("name", ["junit.xml", "summary.md", "report.html"])
def test_a_run_that_stopped_before_any_step_is_not_green(tmp_path, name):
    run = RunRecord("1", "whisper", "full", "failed", error="No GPU was found.")
    assert "No GPU was found." in written(run, tmp_path, name)
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


def test_the_summary_leads_with_the_failures(tmp_path):
    page = rendered(written(failed_run(tmp_path), tmp_path, "summary.md"))
    order = ["whisper failed", "build failed", "ninja: build stopped", "nox -s whisper", "Steps"]
    assert sorted(order, key=page.index) == order
    assert "<td>0.25</td>\n<td>❌ at most 0</td>" in page


def test_reports_stay_small_whatever_a_step_produced(tmp_path):
    cases = tuple(Case(f"case {n}", "failed", 0, "x" * 1000) for n in range(2000))
    table = Table(("n",), tuple((str(n),) for n in range(2000)))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG" + bytes(9 << 20))
    verdict = Verdict(False, "bad", (), cases, (Picture("huge", "huge.png"),), table)
    log = logged(tmp_path, "a", b"y" * (5 << 20))
    run = RunRecord(
        "1", "s", None, "failed", [StepRecord("a", "failed", "", 1, log, verdict=verdict)]
    )
    page = written(run, tmp_path, "report.html")
    assert len(page) < 500_000
    assert "huge.png is over 8.0 MiB" in page
    assert "And 1,800 more, in junit.xml." in page
    assert (tmp_path / "summary.md").stat().st_size < 100_000


def test_logs_are_found_after_the_run_was_moved(tmp_path):
    logged(tmp_path, "a", b"10%\r50%\r100%\r\ndone\r\n")
    step = StepRecord("a", "failed", "", log=r"D:\agent\runs\1\logs\a.log")
    assert wording.log_tail(step, tmp_path) == "100%\ndone"


@pytest.mark.parametrize(
    ("measure", "cells"),
    [
        (Measure("", 0.0100001, at_most=0.01), ("0.0100001", "at most 0.01")),
        (Measure("", 1234567.8, 2e6, 1, "B"), ("1,234,568 B", "at least 1 B, at most 2,000,000 B")),
        (Measure("", float("nan"), at_most=1), ("nan", "at most 1")),
        (Measure("", 3.14159e-7), ("3.142e-07", "")),
    ],
)
def test_numbers_show_why_a_limit_was_missed(measure, cells):
    assert wording.measure_cells(measure) == cells


def test_a_plain_run_loads_neither_rich_nor_jinja(tmp_path):
    program = """if True:
        import pathlib, sys
        from noxyard.core.records import RunRecord
        from noxyard.core.report import console
        from noxyard.core.report.files import write_reports
        run, folder = RunRecord("1", "s", None, "passed"), pathlib.Path(sys.argv[1])
        write_reports(run, folder)
        console.open_console().run_finished(run, folder)
        print(sorted({"rich", "jinja2"} & set(sys.modules)))
    """
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip().endswith(b"[]")
    )


LOOK = """(() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((n) => n / 255)
        .map((n) => n <= 0.04045 ? n / 12.92 : ((n + 0.055) / 1.055) ** 2.4)
        .reduce((sum, n, i) => sum + n * [0.2126, 0.7152, 0.0722][i], 0.05);
    const behind = (node) => {
        const colour = window.getComputedStyle(node).backgroundColor;
        return colour == "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : light(colour);
    };
    const contrast = (node) => light(window.getComputedStyle(node).color) / behind(node);
    const share = (bar) => bar.offsetWidth / bar.parentElement.offsetWidth;
    return {
        background: behind(document.body),
        contrast: Math.min(...all("main *").filter((node) => node.innerText).map(contrast)
            .map((ratio) => Math.max(ratio, 1 / ratio))),
        pictures: all("img").map((img) => [img.naturalWidth, img.getBoundingClientRect().top]),
        bars: all(".track span").map(share),
        overflow: document.documentElement.scrollWidth - window.innerWidth,
        removed: all(".diff del").map((node) => node.innerText),
        text: document.body.innerText,
    };
})()"""


@pytest.mark.needs("chromium")
@pytest.mark.parametrize(("dark", "width"), [(False, 1200), (True, 400)])
def test_the_page_in_a_browser(tmp_path, dark, width):
    alone = tmp_path / "alone.html"
    page = written(failed_run(tmp_path / "run"), tmp_path / "run", "report.html")
    alone.write_text(page, encoding="utf-8")
    seen = evaluate(alone, LOOK, dark=dark, width=width)
    assert (seen["background"] < 0.2) == dark
    assert seen["contrast"] >= 4.5
    assert seen["overflow"] <= 0
    first, second = seen["pictures"]
    assert first == second == [256, first[1]], "both are drawn, side by side"
    assert seen["bars"][1:3] == pytest.approx([74 / 91, 31.5 / 91], abs=0.02)
    assert seen["removed"] == ["brown", "lazy"]
    for words in ("core/graph.cc changed", "at most 0", "ninja: build stopped", "--shell build"):
        assert words in seen["text"]


def test_a_chart_is_kept_in_the_record_and_drawn_to_scale(tmp_path):
    chart = BarChart(
        "<b>", ("base", "tested"), (("<Conv>", (1.0, 4.0)), ("Relu", (0.0, 2.0))), "ms"
    )
    verdict = Verdict(True, "Timed.", charts=(chart,))
    assert Verdict.from_json(verdict.to_json()) == verdict
    step = StepRecord("operators", "ran", "", verdict=verdict)
    write_reports(RunRecord("1", "compare", None, "passed", [step]), tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.findall(r'<svg width="(\d+)', page) == ["20", "80", "0", "40"]
    assert "&lt;Conv&gt;" in page
    assert "Charts in report.html" in (tmp_path / "summary.md").read_text("utf-8")


def test_the_header_says_what_was_tested_where_in_the_consoles_words(tmp_path):
    run = failed_run(tmp_path)
    run.facts |= {"host": "box", "system": "linux", "machine": "x86_64", "cpus": 16}
    run.steps[0].name, run.steps[0].verdict = (
        "wheel",
        Verdict(True, "ort-1.whl, from dist", subject=Subject("ort-1.whl", "0" * 64, "file")),
    )
    header, _, rest = report_html(run, tmp_path).partition("<section")
    for fact in (run.origin["commit"], "ort-1.whl, from dist", "box: linux x86_64, 16 cores, A100"):
        assert fact in header
    words = re.findall(r'<h3>[^<]*<span class="badge \w+">(\w+)', rest)
    assert set(words) == {"failed", "skipped"}
