import json
import random

import openpyxl
import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.bench import steps
from tests.bench.context import Context
from tests.bench.histories import case, grid, name, noisy, write
from tests.report.browser import evaluate

CASES = grid(4)
SLOWER, SLOWEST, FASTER, _ = CASES
ODD_NAMES = ["=1+1", "http://example.invalid/m", "<r>&</r>", "0012", "{=SUM(1)}"]


@pytest.fixture
def folder(tmp_path):
    """Twenty calm runs, then three in which three of the four cases have moved."""
    moved = {**CASES, SLOWER: 1.3, SLOWEST: CASES[SLOWEST] * 2, FASTER: CASES[FASTER] / 2}
    chance = random.Random(3)
    return write(tmp_path / "results", noisy(chance, CASES, 20) + noisy(chance, moved, 3))


def report(folder):
    ctx = Context(folder.parent)
    steps.report(ctx, steps.ResultStore(folder), 0.03, None)
    return ctx


def verdicts(folder):
    found = json.loads((report(folder).out / "comparison.json").read_bytes())
    return [each["verdict"] for each in found["cases"]]


def accept(folder, *patterns):
    return steps.accept(Context(folder.parent), steps.ResultStore(folder), 0.03, patterns)


def test_the_json_and_the_gate_give_the_changed_cases_worst_first(folder):
    file = report(folder).out / "comparison.json"
    found = json.loads(file.read_bytes())
    worst = found["cases"][0]
    assert found["format"] == 1
    assert [worst[key] for key in ("model_name", "batch_size", "sequence_length")] == [*SLOWEST[:3]]
    assert (worst["verdict"], worst["since"]) == ("regressed", str(name(20)))
    assert worst["ratio"] == pytest.approx(2, rel=0.06)

    gate = steps.verdicts(file, ["regressed"])
    assert not gate.passed
    assert [row[0] for row in gate.table.rows] == [c.label for c in (SLOWEST, SLOWER, FASTER)]
    assert steps.verdicts(file, []).passed
    assert steps.verdicts(file, ["missing"]).passed


def test_accepting_covers_only_the_cases_that_fit(folder):
    accept(folder, "model-0 b1 s32 rocm")
    assert verdicts(folder) == ["regressed", "improved", "unchanged", "unchanged"]
    with pytest.raises(NoxyardError, match=r"No changed case .* fits 'model'"):
        accept(folder, "model")
    accept(folder, "*")
    assert set(verdicts(folder)) == {"unchanged"}
    page = (report(folder).out / "comparison.html").read_text(encoding="utf-8")
    assert page.count(f"at run {name(20)}, accepted") == 3


def test_the_workbook_has_numbers_frozen_headers_marks_and_text_as_text(folder):
    write(folder, [{SLOWEST: 9, **{case(model): 1.5 for model in ODD_NAMES}}], first_day=30)
    book = openpyxl.load_workbook(report(folder).out / "comparison.xlsx")
    assert {sheet.title: sheet.freeze_panes for sheet in book} == dict.fromkeys(
        ["Comparison", "Providers", "History"], "B2"
    )
    header, *rows = book["Comparison"].rows
    rows = [{title.value: cell for title, cell in zip(header, row, strict=True)} for row in rows]
    assert (rows[0]["verdict"].value, rows[0]["latency_ms"].value) == ("regressed", 9)
    assert len({row["verdict"].fill.fgColor.rgb for row in rows}) == 3
    assert set(ODD_NAMES) <= {row["model_name"].value for row in rows}
    cells = [cell for sheet in book for row in sheet.rows for cell in row]
    assert not any(cell.data_type == "f" or cell.hyperlink for cell in cells)
    assert book["History"]["B2"].value == 9


@pytest.mark.needs("chromium")
def test_the_page_draws_each_trend_with_its_band_and_providers_side_by_side(folder):
    write(folder, [{**CASES, SLOWEST: 5.4, case("<b>bold</b>"): 1}], first_day=30)
    seen = evaluate(
        report(folder).out / "comparison.html",
        """{
        bold: document.querySelectorAll("b").length,
        overflow: document.documentElement.scrollWidth - window.innerWidth,
        figures: [...document.querySelectorAll("figure")].map(figure => ({
            title: figure.querySelector("h3").textContent,
            top: figure.offsetTop,
            band: figure.querySelector(".band")?.getBoundingClientRect().toJSON(),
            newest: figure.querySelector(".newest").getBoundingClientRect().toJSON(),
            dots: figure.querySelectorAll("circle").length,
            changes: figure.querySelectorAll(".change").length,
        }))}""",
    )
    figures = {each["title"]: each for each in seen["figures"]}
    slow, calm = figures[SLOWEST.label], figures[SLOWER.label]
    assert (seen["bold"], len(figures), slow["dots"], slow["changes"]) == (0, 5, 24, 1)
    assert seen["overflow"] <= 0
    assert slow["top"] == calm["top"]
    assert slow["newest"]["bottom"] < slow["band"]["top"]
    assert calm["band"]["top"] < calm["newest"]["top"] < calm["band"]["bottom"]


def test_every_damaged_file_is_named(folder):
    (folder / name(3).file(".csv")).write_text("lost")
    (folder / name(5).file(".json")).write_text('{\n"format": 1,\n]')
    (folder / name(6).file(".json")).write_text('{"format": 2}')
    (folder / f"migraphx-accepted-{name(7)}.json").write_text('{"format": 1, "levels": [3]}')
    with pytest.raises(NoxyardError) as caught:
        report(folder)
    for part in (
        f"{name(3)}.csv, line 1",
        f"{name(5)}.json, line 3",
        f"{name(6)}.json was written by a newer",
        f"{name(7)}.json does not list",
    ):
        assert part in caught.value.message


def test_a_renamed_result_is_read_or_warned_of(folder):
    newest = folder / name(22).file(".csv")
    newest.rename(newest.with_suffix(".CSV"))
    (folder / name(9).file(" (1).csv")).touch()
    ctx = report(folder)
    assert f"run {name(22)} against 22" in ctx.lines[0]
    assert [warning.split(" is ")[0] for warning in ctx.warnings] == [name(9).file(" (1).csv")]


def test_a_folder_without_results_fails(tmp_path):
    with pytest.raises(NoxyardError, match="Run migraphx_bench first"):
        report(tmp_path / "nothing")
