import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.errors import NoxyardError
from noxyard.ort.bench.detail import COLUMNS, SIZE_LIMIT, Reader, to_csv
from tests.bench.histories import HEADER, case, line, text

TIMED = {case(): 2.15, case("large", 32, 1024): 1234.5, case("gpt2", 8, 384, "rocm"): 45.0}
CLEAN = text(TIMED)
LATENCY = COLUMNS.index("average_latency_ms")


def read(tmp_path, content):
    file = tmp_path / "detail.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Reader().latencies(file)


def saved(row=lambda cells: cells, number=lambda cell: cell, **dialect):
    """The clean file with `row` applied to each row, and `number` to each measurement."""
    header, *rows = csv.reader(io.StringIO(CLEAN))
    rows = [[*cells[:15], *map(number, cells[15:])] for cells in rows]
    result = io.StringIO()
    csv.writer(result, **dialect).writerows(map(row, [header, *rows]))
    return result.getvalue()


def german(cell):
    return f"{float(cell):,.2f}".translate(str.maketrans(".,", ",."))


SAVED = {
    "clean": CLEAN,
    "repeated headers": "".join(text(dict([each])) for each in TIMED.items()),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16 and tabs": saved(delimiter="\t").encode("utf-16"),
    "old Mac line ends": CLEAN.replace("\r\n", "\r"),
    "German": "sep=;\n" + saved(number=german, delimiter=";").replace("True", "WAHR"),
    "quoted decimal commas": saved(number=german),
    "thousands": saved(number=lambda cell: f"{float(cell):,.2f}"),
    "three decimals": saved(number=lambda cell: f"{float(cell):.3f}"),
    "exponents": saved(number=lambda cell: f"{float(cell):.5E}"),
    "whole numbers with a point": CLEAN.replace(",1,8,", ",1.0,8.00,").replace(
        ",1024,", ',"1,024",'
    ),
    "columns moved and added": saved(lambda cells: ["x", *reversed(cells), ""]),
    "a comma in a heading": saved(lambda cells: ["by, for", *cells], delimiter=";"),
    "bars and quotes": saved(delimiter="|", quoting=csv.QUOTE_ALL),
    "no layer column": saved(lambda cells: cells[:12] + cells[13:]),
    "header in words": CLEAN.replace(HEADER, HEADER.replace("_", " ").title()),
    "pasted from a chat": f"```csv\n{CLEAN}```\n",
    "pasted from a terminal": CLEAN.replace("bert", "\x1b[32mbert\x1b[0m"),
    "title, gaps and totals": f"Nightly latency\n\n{CLEAN},,,\nTotal{',' * 16}1281.65,,,,\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == TIMED


def test_letter_case_does_not_split_a_history(tmp_path):
    reader = Reader()
    for content in (CLEAN, CLEAN.upper()):
        (tmp_path / "f.csv").write_bytes(content.encode())
        assert reader.latencies(tmp_path / "f.csv") == TIMED


def test_a_case_that_was_timed_again_counts_once(tmp_path):
    again = "".join(text({case(): latency}) for latency in (2.0, 9.0, 3.0))
    assert read(tmp_path, again) == {case(): 3.0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-30], "line 4: the row has 17 cells"),
        (CLEAN.replace("1234.50,", "1234,50,"), "line 3: the row has 22 cells"),
        (CLEAN + "<<<<<<< HEAD\n", "line 5: the row has 1 cells"),
        *(
            (CLEAN.replace("1234.50", cell), "line 3: average_latency_ms is")
            for cell in ("", "nan", "inf", "-3.00", "0.00", "#VALUE!", "12.Mai", "1_0")
        ),
        (CLEAN.replace(",32,1024", ",3.5,1024"), "line 3: batch_size is '3.5'"),
        (CLEAN.replace("True", "maybe"), "line 2: io_binding is 'maybe'"),
        (CLEAN.replace("batch_size", "n"), "line 1: the header lacks batch_size"),
        (line(case(), 1) + "\n" + CLEAN, "line 1: there are measurements above the header"),
        (saved(number=lambda _: "1,234", delimiter=";"), "line 2: .* may be 1234 or 1.234"),
        (HEADER, "line 2: no rows"),
        ("", "line 1: no header"),
    ],
    ids=lambda value: value[:40] if value.startswith("line") else "",
)
def test_damage_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(NoxyardError, match=f"detail.csv, {message}"):
        read(tmp_path, content)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with pytest.raises(NoxyardError, match="larger than the limit"):
        read(tmp_path, b"x" * (SIZE_LIMIT + 1))


def test_rows_are_written_back_in_the_21_columns(tmp_path):
    read(tmp_path, SAVED["columns moved and added"])
    rows = Reader().rows(tmp_path / "detail.csv")
    assert to_csv(row.by_name() for row in rows) == CLEAN.replace('"', "")


@given(st.integers(0, len(CLEAN)), st.integers(0, 30), st.text(',;"\n\t.e-09 aé', max_size=8))
def test_any_edit_gives_times_or_a_message(tmp_path, at, cut, inserted):
    try:
        found = read(tmp_path, CLEAN[:at] + inserted + CLEAN[at + cut :])
    except NoxyardError as error:
        assert ", line " in error.message  # noqa: PT017
    else:
        assert all(0 < latency < 1e12 for latency in found.values())
