"""Reads the detail CSV of ONNX Runtime's benchmark, also after a spreadsheet has saved it."""

from __future__ import annotations

import csv
import functools
import io
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from noxyard.core.files import MIB, read_text
from noxyard.core.text import strip_ansi
from noxyard.errors import NoxyardError

COLUMNS = (
    *("engine", "version", "providers", "device", "precision", "optimizer", "io_binding"),
    *("model_name", "inputs", "threads", "batch_size", "sequence_length", "custom_layer_num"),
    *("datetime", "test_times", "QPS", "average_latency_ms", "latency_variance"),
    *("latency_90_percentile", "latency_95_percentile", "latency_99_percentile"),
)
LATENCY = "average_latency_ms"
SIZE_LIMIT = 8 * MIB

_REPAIR = "Repair the file, or move it out of the folder."
_NOTHING = {"", "none", "na", "n/a", "null", "-"}
# Spreadsheets write truth values in the user's language.
_TRUE = {"true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "истина"}
_FALSE = {"false", "0", "no", "falsch", "faux", "falso", "onwaar", "ложь"}
_PLAIN = re.compile(r"[0-9]{1,9}(\.[0-9]{1,2})?")
_SUMMARY = re.compile(r"(grand |sub)?(total|sum|average|mean)s?:?", re.I)


class BenchCase(NamedTuple):
    """One benchmark configuration: the columns that are neither a version nor a measurement."""

    model_name: str
    batch_size: int
    sequence_length: int | None  # Image models have none.
    providers: str
    engine: str
    device: str
    precision: str
    optimizer: str
    io_binding: bool | None
    inputs: int | None
    threads: int | None
    custom_layer_num: int | None

    @property
    def runtime(self) -> str:
        """The provider, or the engine when that is not ONNX Runtime."""
        if self.engine == "onnxruntime":
            return self.providers or self.device
        return f"{self.engine} standalone" if self.engine == "migraphx" else self.engine

    @property
    def shape(self) -> str:
        length = "" if self.sequence_length is None else f" s{self.sequence_length}"
        return f"b{self.batch_size}{length}"

    @property
    def label(self) -> str:
        return f"{self.model_name} {self.shape} {self.runtime} {self.precision}".rstrip()

    @property
    def folded(self) -> BenchCase:
        """The case with its model's name in lower case, so that two spellings compare equal."""
        return self._replace(model_name=self.model_name.casefold())


class Row(NamedTuple):
    case: BenchCase
    latency: float
    header: list[str]
    cells: list[str]

    def by_name(self) -> dict[str, str]:
        return dict(zip(self.header, self.cells, strict=False))


class _BadCell(Exception):
    """A row is damaged. The message says how."""


class Reader:
    """Reads detail CSVs. A case that files spell differently keeps the first spelling read."""

    def __init__(self) -> None:
        self._by_cells: dict[tuple[str, ...], BenchCase] = {}
        self._by_meaning: dict[BenchCase, BenchCase] = {}

    def latencies(self, path: Path) -> dict[BenchCase, float]:
        """Return each case's milliseconds. A case that was timed several times gets the median."""
        found: dict[BenchCase, list[float]] = {}
        for row in self.rows(path):
            found.setdefault(row.case, []).append(row.latency)
        return {case: statistics.median(values) for case, values in found.items()}

    def rows(self, path: Path) -> list[Row]:
        """Return every measurement. For a row that may be damaged, raise with its line number."""
        text = read_text(path, SIZE_LIMIT)
        separator = _separator(text)
        table = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows: list[Row] = []
        line = 1
        try:
            header: list[str] = []
            numbers = _Numbers(text, separator)
            for cells in table:
                if _is_header(cells):
                    header = _header(cells)
                    case_cells = itemgetter(
                        *(header.index(n) for n in BenchCase._fields if n in header)
                    )
                    latency_at = header.index(LATENCY)
                elif not header:
                    if sum(bool(re.search(r"\d", cell)) for cell in cells) > len(COLUMNS) // 3:
                        raise _BadCell("there are measurements above the header")
                elif not _is_decoration(cells, header):
                    if len(cells) != len(header):
                        _check_length(cells, header)
                    key = case_cells(cells)
                    case = self._by_cells.get(key) or self._case(key, header, cells, numbers)
                    rows.append(Row(case, numbers.latency(cells[latency_at]), header, cells))
                line = table.line_num + 1
        except (_BadCell, csv.Error) as error:
            raise NoxyardError(f"{path}, line {line}: {error}.", _REPAIR) from None
        if not header:
            raise NoxyardError(f"{path}, line 1: no header names the column {LATENCY}.", _REPAIR)
        if not rows:
            raise NoxyardError(f"{path}, line {line}: no rows follow the header.", _REPAIR)
        return rows

    def _case(
        self, key: tuple[str, ...], header: list[str], cells: list[str], numbers: _Numbers
    ) -> BenchCase:
        cell = {name: _tidy(text) for name, text in zip(header, cells, strict=False)}

        def word(name: str) -> str:
            text = cell.get(name, "").casefold()
            return "" if text in _NOTHING else text

        def whole(name: str) -> int | None:
            return numbers.whole(name, cell[name]) if word(name) else None

        batch_size, bound = whole("batch_size"), word("io_binding")
        if not word("model_name") or not word("engine") or not batch_size:
            raise _BadCell("model_name, engine and batch_size must be filled in")
        if bound and bound not in _TRUE | _FALSE:
            raise _BadCell(f"io_binding is {bound[:40]!r}, not True or False")
        case = BenchCase(
            model_name=cell["model_name"],
            batch_size=batch_size,
            sequence_length=whole("sequence_length"),
            providers=word("providers"),
            engine=word("engine"),
            device=word("device"),
            precision=word("precision"),
            optimizer=word("optimizer"),
            io_binding=bound in _TRUE if bound else None,
            inputs=whole("inputs"),
            threads=whole("threads"),
            custom_layer_num=whole("custom_layer_num"),
        )
        case = self._by_meaning.setdefault(case.folded, case)
        if not numbers.depended_on_file:
            self._by_cells[key] = case
        return case


def to_csv(rows: Iterable[Mapping[str, object]]) -> str:
    """Return the rows as the text of a detail CSV."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _tidy(text: str) -> str:
    visible = re.sub(
        "[\u200b-\u200d\u2060\ufeff]", "", unicodedata.normalize("NFKC", strip_ansi(text))
    )
    return " ".join(visible.split())


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", _tidy(text)).casefold()


_BY_LETTERS = {_letters(name): name for name in COLUMNS}


@functools.lru_cache(maxsize=4096)
def _column(cell: str) -> str:
    """Return the column that a header cell names, in any letter case and spacing, or ""."""
    return _BY_LETTERS.get(_letters(cell[:80]), "")


def _separator(text: str) -> str:
    """Detect the separator from the header alone, since other lines may have decimal commas."""
    header = re.search(r"(?im)^(?=.*latency)([^,;\t|\n]*[,;\t|]){4}.*", text)
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # Otherwise one comma would outweigh twenty semicolons.
    return sniffer.sniff(header[0][:2000], ",;\t|").delimiter if header else ","


def _is_header(cells: list[str]) -> bool:
    return "latency" in "".join(cells).casefold() and sum(bool(_column(c)) for c in cells) > 3


def _header(cells: list[str]) -> list[str]:
    header = [_column(cell) for cell in cells]
    while not cells[len(header) - 1].strip():
        header.pop()
    needed = [name for name in (*BenchCase._fields, LATENCY) if name != "custom_layer_num"]
    if lacking := [name for name in needed if name not in header]:
        raise _BadCell(f"the header lacks {', '.join(lacking)}")
    if twice := [name for name in needed if header.count(name) > 1]:
        raise _BadCell(f"the header has {', '.join(twice)} twice")
    return header


def _is_decoration(cells: list[str], header: list[str]) -> bool:
    """Return whether a row is empty, a ruler or a fence, a comment, or holds units or totals."""
    first = next((cell.strip() for cell in cells if cell.strip(" \t\xa0-=_`")), "")
    model_at = header.index("model_name")
    model = cells[model_at].strip() if model_at < len(cells) else ""
    if not first or (first.startswith("#") and not model):
        return True
    if _SUMMARY.fullmatch(first):
        return model in ("", first)
    return not model and len(cells) >= len(header) and not re.search(r"\d", "".join(cells))


def _check_length(cells: list[str], header: list[str]) -> None:
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        raise _BadCell(f"the row has {len(cells)} cells and the header has {len(header)}")


class _Numbers:
    """Parses the numbers of one file. Its other numbers decide whether `1,234` has decimals."""

    def __init__(self, text: str, separator: str) -> None:
        self.text = text
        self.separator = separator
        self.depended_on_file = False

    def latency(self, cell: str) -> float:
        if _PLAIN.fullmatch(cell):
            value = float(cell)
        else:
            value = self._number(LATENCY, _tidy(cell).removesuffix("ms"))
        if not 1e-6 <= value < 1e12:
            raise _BadCell(f"{LATENCY} is {cell[:40]!r}, which is not a possible time")
        return value

    def whole(self, name: str, cell: str) -> int:
        value = self._number(name, cell)
        if not value.is_integer() or value >= 1e12:
            raise _BadCell(f"{name} is {cell[:40]!r}, not a whole number")
        return int(value)

    def _number(self, name: str, cell: str) -> float:
        text = re.sub("[ '\u2019](?=[0-9]{3})", "", cell.strip())
        readings = {mark: value for mark in ".," if (value := _read(text, mark)) is not None}
        if not readings:
            raise _BadCell(f"{name} is {cell[:40]!r}, not a number")
        if len(set(readings.values())) == 1:
            return readings.popitem()[1]
        self.depended_on_file = True
        if len(self._marks) != 1:
            raise _BadCell(
                f"{name} is {cell!r}, which may be {readings['.']:g} or {readings[',']:g};"
                " write it with two decimals"
            )
        return readings[next(iter(self._marks))]

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the file's unambiguous measurements use."""
        marks = {
            match[1]
            for cell in self._measurements()
            if (match := re.search(r"[0-9]([.,])([0-9]{1,2}|[0-9]{4,})$", cell.strip()))
        }
        return marks or ({"."} if self.separator == "," else set())

    def _measurements(self) -> Iterator[str]:
        header: list[str] = []
        for cells in csv.reader(io.StringIO(self.text), delimiter=self.separator):
            if _is_header(cells):
                header = [_column(cell) for cell in cells]
            for name, cell in zip(header, cells, strict=False):
                if name == "QPS" or "latency" in name:
                    yield cell


def _read(text: str, mark: str) -> float | None:
    """Parse `text` with `mark` as its decimal mark. Return None if it is no such number."""
    group = "," if mark == "." else "."
    digits = rf"([0-9]*|[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+)"
    if not re.fullmatch(rf"\+?(?=.?[0-9]){digits}([{mark}][0-9]*)?([eE][-+]?[0-9]{{1,2}})?", text):
        return None
    try:
        return float(text.replace(group, "").replace(mark, "."))
    except ValueError:
        return None
