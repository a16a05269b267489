"""Writes `--help` and docs/settings.md from the docstrings of sessions and settings."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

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
from noxyard.core.files import PACKAGE, parse_toml, read_text, shipped_data, shipped_folder
from noxyard.core.pipelines import Pipeline
from noxyard.core.report.summary import command_line
from noxyard.core.run import TOOL_TABLES, Invocation, Tool, main_setting
from noxyard.core.settings import Settings

MARK = "<!-- The rest is written by `nox -s docs`. -->"

_SHORT_HELP_LINES = 47  # With the lines that nox adds, that is under 50.
_WIDTH = 100
_OF_EVERY_PIPELINE = ("--dry-run", "--force", "--only", "--shell", "--on")
_SETTINGS = "Settings (--set KEY=VALUE, a NOXYARD_* variable, or noxyard.toml):"
_SHARED_TABLES = (
    "The tables cache, docker, downloads, gpu, host, images, packages, runs and sources serve\n"
    "every session: see docs/settings.md."
)


class SettingRow(NamedTuple):
    key: str
    kind: str
    default: str
    help: str


class Highlights(NamedTuple):
    """What the short help selects for a session. data/help.toml has those of the built-in ones."""

    options: list[str]
    settings: list[str]
    examples: dict[str, str]
    """The arguments after `--` for each purpose."""


def session_help(call: Invocation, target: Pipeline | Tool) -> str:
    """Return the text for `--help`, which fits on a screen, or for `--help-all`."""
    request, main = call.request, main_setting(target)
    start = command_line(request.for_session(request.session).argv())
    settings = {row.key: row for forms in _tables(call, target) for row in rows(forms)}
    is_own = request.session not in catalog.SESSIONS or request.session in catalog.OWN
    if isinstance(target, Pipeline) and is_own:
        chosen = _own_highlights(call, target, list(settings))
    else:
        chosen = Highlights(**parse_toml(read_text(shipped_data("help.toml")))[request.session])

    argument = f"[{main.rpartition('.')[2].upper()}] " if main else ""
    doc = inspect.cleandoc(target.doc if isinstance(target, Pipeline) else target.__doc__ or "")
    if not request.help_all:
        doc = textwrap.fill(doc.partition("\n\n")[0], _WIDTH, max_lines=4, placeholder=" ...")
    head = [f"{start} -- {argument}[options]", *(["", doc] if doc else []), "", "Examples:"]
    for purpose, arguments in chosen.examples.items():
        head += [f"  # {purpose}.", f"  {start} -- {arguments}".removesuffix(" -- ")]

    tail = ["", "Options:"]
    if main:
        tail += _entry(argument[1:-2], f"short for --set {main}=...")
    for flag in _options(target, chosen, request.help_all):
        tail += _entry(f"{flag} {OPTIONS[flag][0]}", OPTIONS[flag][1])
    tail += ["", _SHARED_TABLES if request.help_all else f"For the rest: {start} -- --help-all"]

    listed: list[str] = []
    room = _SHORT_HELP_LINES - len("\n".join([*head, "", _SETTINGS, *tail]).splitlines())
    keys = settings if request.help_all else dict.fromkeys(filter(None, [main, *chosen.settings]))
    for key in keys:
        default = call.secrets.mask(settings[key].default)
        text = settings[key].help + ("" if default == "none" else f" Default: {default}")
        entry = _entry(key, text.strip())
        if request.help_all or len(listed) + len(entry) <= room:
            listed += entry
    return "\n".join([*head, *(["", _SETTINGS, *listed] if listed else []), *tail])


def _tables(call: Invocation, target: Pipeline | Tool) -> list[Mapping[Any, Settings]]:
    """Return each table that a session declares, as its defaults in each profile."""
    tables: list[Mapping[Any, Settings]]
    if isinstance(target, Pipeline):
        forms = {profile: each for profile, each in target.forms.items() if each and each._table}
        tables = [*([forms] if forms else []), *({None: table()} for table in target.also_reads)]
    else:
        tables = [{None: table()} for table in TOOL_TABLES.get(target, ())]
    add_secrets(call.secrets, "", tuple(each for forms in tables for each in forms.values()))
    return tables


def _own_highlights(call: Invocation, pipeline: Pipeline, settings: list[str]) -> Highlights:
    """Plan a team's pipeline, to learn which options it reads. If that fails, list them all."""
    has_profiles = None not in pipeline.forms
    options = ["--source", "--wheel", "--build", "--provider", "--runner", "--python"]
    request = call.request.replace(profile="full" if has_profiles else None, runner="docker")
    plan = call.sample_plan(request.replace(python=None), pipeline)
    if plan and plan.steps:
        read = set(plan.inputs.options_read)
        read.update("runner" for step in plan.steps.values() if step.image)
        read.update("python" for step in plan.steps.values() if step.python)
        options = [flag for flag in options if flag[2:] in read]
    first = {"Run its small form": "--profile lite"} if has_profiles else {"Run it": ""}
    examples = {**first, "See its steps, and run none": "--dry-run"}
    return Highlights(["--profile", *options] if has_profiles else options, settings, examples)


def _options(target: Pipeline | Tool, chosen: Highlights, complete: bool) -> list[str]:
    if not isinstance(target, Pipeline):
        unread = {"--force", "--only", "--shell", "--wheel", "--prefetch"} - set(chosen.options)
        return [flag for flag in OPTIONS if flag not in unread] if complete else chosen.options
    return list(OPTIONS) if complete else [*chosen.options, *_OF_EVERY_PIPELINE]


def settings_page(page: str) -> str:
    """Return `page` with everything after `MARK` generated again."""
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
    """Yield a table's settings. Where profiles differ, a row has the default of each."""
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
        item: Any = get_args(kind)[1] if get_origin(kind) is Mapping else None
        if is_table(item) and not item._table:  # A table with a name has a section of its own.
            yield from rows(
                {None: item()}, quote, re.sub(r"(\.by_name|\.own)?$", ".NAME", key, count=1)
            )


def _has_doc(table: type[Settings]) -> bool:
    """Return whether a table has a real docstring, and not the one that `dataclass` makes up."""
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
    return dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", str(value))


@functools.cache
def _field_docs(table: Any) -> dict[str, str]:
    docs: dict[str, str] = {}
    for base in reversed(table.__mro__[:-1]):
        try:
            body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError):
            continue
        assert isinstance(body, ast.ClassDef)
        for pair in itertools.pairwise(body.body):
            match pair:
                case ast.AnnAssign(target=name), ast.Expr(value=ast.Constant(value=str(text))):
                    docs[ast.unparse(name)] = " ".join(text.split())
    return docs


def _entry(term: str, text: str) -> list[str]:
    whole_words = textwrap.TextWrapper(_WIDTH - 32, break_long_words=False, break_on_hyphens=False)
    wrapped = whole_words.wrap(text) or [""]
    head = [f"  {term}"] if len(term) > 28 else [f"  {term:<29} {wrapped.pop(0)}"]
    return [*head, *(" " * 32 + line for line in wrapped)]


def _cells(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    import sys

    file = Path(sys.argv[1])
    file.write_bytes(settings_page(file.read_text("utf-8")).encode())
