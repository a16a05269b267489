"""`--help` and docs/settings.md, from the tables' own docstrings."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from noxyard import catalog
from noxyard.cli.options import OPTIONS
from noxyard.core.config import (
    add_secrets,
    describe,
    field_types,
    is_table,
    load_table,
    table_names,
)
from noxyard.core.files import PACKAGE, shipped_folder
from noxyard.core.pipelines import Pipeline
from noxyard.core.run import TOOL_TABLES, Tool, main_setting
from noxyard.core.secrets import Secrets
from noxyard.core.settings import Settings

MARK = "<!-- The rest is written by `nox -s docs`. -->"


class SettingRow(NamedTuple):
    key: str
    kind: str
    default: str
    help: str


def session_help(name: str, target: Pipeline | Tool) -> str:
    main = main_setting(target)
    argument = f"[{main.rpartition('.')[2].upper()}] " if main else ""
    lines = [f"nox -s {name} -- {argument}[options]", "", inspect.cleandoc(_doc(target))]
    lines += [
        "",
        "Options:",
        *(_entry(argument[1:-2], f"short for --set {main}=...") if main else []),
    ]
    for flag, (value, text) in OPTIONS.items():
        if isinstance(target, Pipeline) or flag not in ("--force", "--only", "--shell", "--wheel"):
            lines += _entry(f"{flag} {value}", text)
    tables: list[Mapping[Any, Settings]]
    if isinstance(target, Pipeline):
        forms = {profile: each for profile, each in target.forms.items() if each}
        tables = [{None: table()} for table in target.also_reads]
        tables = [forms, *tables] if forms else tables
    else:
        tables = [{None: table()} for table in TOOL_TABLES.get(target, ())]
    if tables:
        lines += ["", "Settings (--set KEY=VALUE, a NOXYARD_* variable, or noxyard.toml):"]
    secrets = Secrets({})
    add_secrets(secrets, "", tuple(each for forms in tables for each in forms.values()))
    for row in (row for forms in tables for row in rows(forms)):
        lines += _entry(row.key, f"{row.help} Default: {secrets.mask(row.default)}".strip())
    shared = "cache, docker, downloads, gpu, images, packages, runs and sources"
    return "\n".join(
        [*lines, "", f"The tables {shared} serve every session: see docs/settings.md."]
    )


def settings_page(page: str) -> str:
    """`page`, with all that follows its mark written anew."""
    lines = [
        page.partition(MARK)[0] + MARK,
        "",
        "## Options",
        "",
        "| Option | Meaning |",
        "|---|---|",
    ]
    lines += [
        _cells(f"`{flag} {value}`".replace(" `", "`"), text)
        for flag, (value, text) in OPTIONS.items()
    ]
    pipelines = [
        each for each in map(catalog.load_builtin, catalog.SESSIONS) if isinstance(each, Pipeline)
    ]
    for name in table_names():
        table = load_table(name)
        forms = {
            profile or each.name: defaults
            for each in pipelines
            for profile, defaults in each.forms.items()
            if isinstance(defaults, table)
        }
        about = [" ".join(table.__doc__.split()), ""] if _has_doc(table) and table.__doc__ else []
        lines += [
            "",
            f"## [{name}]",
            "",
            *about,
            "| Setting | Value | Default | Meaning |",
            "|---|---|---|---|",
        ]
        for row in rows(forms or {None: table()}, "`"):
            lines.append(_cells(f"`{row.key}`", row.kind, row.default, row.help))
    return "\n".join(lines) + "\n"


def rows(forms: Mapping[Any, Settings], quote: str = "", prefix: str = "") -> Iterator[SettingRow]:
    """A table's settings. Where its forms differ, the default is given for each."""
    table: Any = type(next(iter(forms.values())))
    for name, kind in field_types(table).items():
        key = f"{prefix or table._table}.{name}"
        values = {form: getattr(each, name) for form, each in forms.items()}
        text = _field_docs(table).get(name, "")
        if is_table(kind):
            for number, row in enumerate(rows(values, quote, key)):
                yield row._replace(help=f"{text} {row.help}".strip()) if number == 0 else row
            continue
        shown = {
            form: f"{quote}{_shown(value)}{quote}" if _is_set(value) else "none"
            for form, value in values.items()
        }
        each_form = "; ".join(f"{form}: {value}" for form, value in shown.items())
        yield SettingRow(
            key,
            describe(kind),
            each_form if len(set(shown.values())) > 1 else shown.popitem()[1],
            text,
        )


def _doc(target: Pipeline | Tool) -> str:
    return target.doc if isinstance(target, Pipeline) else target.__doc__ or ""


def _has_doc(table: type[Settings]) -> bool:
    """A dataclass with no docstring gets its signature as one."""
    return not (table.__doc__ or "").startswith(f"{table.__name__}(")


def _is_set(value: Any) -> bool:
    return value not in (None, "", (), {})


def _shown(value: Any) -> str:
    if isinstance(value, Path):
        own = any(value.is_relative_to(each) for each in (PACKAGE, shipped_folder("docker")))
        return f"noxyard's {value.name}" if own else value.as_posix()
    return json.dumps(value, default=_as_json)


def _as_json(value: Any) -> Any:
    if isinstance(value, Path):
        return _shown(value)
    return dict(value) if isinstance(value, Mapping) else vars(value)


@functools.cache
def _field_docs(table: Any) -> dict[str, str]:
    docs: dict[str, str] = {}
    for base in reversed(table.__mro__[:-1]):
        try:
            body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError):
            continue
        assert isinstance(body, ast.ClassDef)
        for first, second in itertools.pairwise(body.body):
            if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
                docs[ast.unparse(first.target)] = " ".join(
                    str(ast.literal_eval(second.value)).split()
                )
    return docs


def _entry(term: str, text: str) -> list[str]:
    wrapped = textwrap.wrap(text, 68, break_long_words=False, break_on_hyphens=False) or [""]
    head = [f"  {term}"] if len(term) > 28 else [f"  {term:<29} {wrapped.pop(0)}"]
    return [*head, *(" " * 32 + line for line in wrapped)]


def _cells(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    import sys

    file = Path(sys.argv[1])
    file.write_bytes(settings_page(file.read_text("utf-8")).encode())
