import re
from pathlib import Path

import pytest

import noxyard
from noxyard import catalog
from noxyard.cli import help
from noxyard.core import config, settings
from noxyard.core.pipelines import Pipeline

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def examples():
    page = (ROOT / "docs/how-to/pipelines.md").read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.S)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_example_pipeline_does_what_its_page_says(yard):
    yard.write("noxfile.py", examples()[0])
    yard.write("notes.txt", "one  two\nthree four")
    yard.passes("words")
    assert (yard.artifact("words") / "tidy.txt").read_text() == "one two three four"
    yard.passes("words")
    assert set(yard.statuses("words").values()) == {"skipped"}
    yard.fails("words", "--set", "words.at_least=1000")
    assert list(yard.statuses("words").values()) == ["skipped", "skipped", "failed", "blocked"]
    assert "How many it must have. Default: 3" in yard.passes("words", "--help").stdout


def test_the_example_extension_changes_the_built_in_plan(yard):
    yard.write("noxfile.py", examples()[2])
    steps = yard.plan("our_whisper", "--profile", "lite")["steps"]
    assert "size" in steps["artifact:whisper"]["after"]
    assert "parity" not in steps


def test_the_settings_page_is_current(monkeypatch):
    for name in catalog.TABLES:
        config.load_table(name)
    built_in = {n: t for n, t in settings.TABLES.items() if t.__module__.startswith("noxyard")}
    monkeypatch.setattr(settings, "TABLES", built_in)
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert page == help.settings_page(page), "run nox -s docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_sessions_and_settings_in_the_docs_exist(page):
    text = page.read_text("utf-8")
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not heading or heading in anchors(linked), f"{target}#{heading}"
    noxfiles = [ROOT / "noxfile.py", *ROOT.glob("ci/noxyard/data/noxfile*")]
    defined = re.findall(r"def (\w+)\(", text + "".join(f.read_text("utf-8") for f in noxfiles))
    assert set(re.findall(r"nox -s ([a-z_0-9]+)\b", text)) <= {*catalog.SESSIONS, *defined}
    for table, key in re.findall(r"--set '?([a-z_0-9]+)\.([a-z_0-9]+)", text):
        if table != "words":
            assert key in config.load_table(table).__dataclass_fields__, f"{table}.{key}"


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("ci/noxyard/**/*.py"), *ROOT.glob("ci/noxyard/data/*.toml")]
    text = "".join(file.read_text("utf-8") for file in files)
    named = set(re.findall(r"\bdocs/[a-z/-]+\.md", text))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("name", catalog.SESSIONS)
def test_each_session_is_registered_and_says_what_has_run(name):
    target = catalog.load(name)
    assert f'"{name}"' in (ROOT / "noxfile.py").read_text("utf-8")
    if isinstance(target, Pipeline):
        assert target.variants == catalog.SESSIONS[name].variants
        assert f"`{name}`" in (ROOT / "docs/support.md").read_text("utf-8")


def test_every_public_name_can_be_imported():
    names = {}
    exec("from noxyard import *", names)
    assert {"Plan", "script", "register"} <= set(noxyard.__all__) <= names.keys()
