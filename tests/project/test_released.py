"""What the docs of a release showed keeps working. Names are added to released/, never removed."""

import json
import textwrap
from pathlib import Path

import pytest

from tests.project.surface import accepts, surface

RELEASED = Path(__file__).parent / "released"
FIRST = RELEASED / "1"


def losses(before, now):
    lost = [
        name for kind in ("options", "settings") for name in before[kind] if name not in now[kind]
    ]
    for name, variants in before["sessions"].items():
        if name not in now["sessions"] or not set(variants) <= set(now["sessions"][name]):
            lost.append(name)
    for name, parameters in before["api"].items():
        called = parameters is not None  # Users name some classes, but never make one.
        if name not in now["api"] or (called and not accepts(now["api"][name] or [], parameters)):
            lost.append(name)
    return lost


@pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def test_nothing_that_was_released_is_gone(release):
    assert losses(json.loads((release / "surface.json").read_bytes()), surface()) == []


def test_a_removal_is_noticed():
    before, now = (json.loads((FIRST / "surface.json").read_bytes()) for _ in range(2))
    now["options"].remove("--force")
    now["sessions"]["llama2"].remove("int4")
    del now["settings"]["runs.keep"], now["api"]["Plan.note"]
    now["api"]["Plan.download"].remove("sha256=")
    assert losses(before, now) == ["--force", "runs.keep", "llama2", "Plan.download", "Plan.note"]


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (["a", "b=", "*", "c="], True),
        (["a=", "b=", "d=", "*", "c=", "e="], True),
        (["b=", "a", "*", "c="], False),
        (["a", "b", "*", "c="], False),
        (["a", "*", "b=", "c="], False),
        (["a", "b=", "*", "c=", "d"], False),
        (["a", "b="], False),
    ],
)
def test_a_signature_may_only_grow(now, fits):
    assert accepts(now, ["a", "b=", "*", "c="]) == fits


def test_the_first_manual_s_pipeline_runs(yard):
    yard.write("noxfile.py", (FIRST / "words.noxfile").read_text())
    yard.write("notes.txt", "one  two\nthree four")
    yard.passes("words")
    assert (yard.artifact("words") / "tidy.txt").read_text() == "one two three four"
    yard.fails("words", "--set", "words.at_least=1000")
    assert list(yard.statuses("words").values()) == ["skipped", "skipped", "failed", "blocked"]


def test_the_first_manual_s_extension_plans(yard):
    yard.write("noxfile.py", (FIRST / "our_whisper.noxfile").read_text())
    steps = yard.plan("our_whisper", "--profile", "lite")["steps"]
    assert "size" in steps["artifact:whisper"]["after"]
    assert "parity" not in steps


def test_the_first_manual_s_environment_plans(yard):
    body = textwrap.indent((FIRST / "tools.fragment").read_text(), "    ")
    head = "from pathlib import Path\nfrom noxyard import Image, pipeline, register\n"
    yard.write("noxfile.py", f"{head}@pipeline()\ndef tools(plan):\n{body}register(tools)\n")
    steps = yard.plan("tools")["steps"]
    assert list(steps) == ["data", "tools", "stats", "ours", "check"]


def test_the_first_manual_s_workflow_is_written(yard):
    yard.write("noxfile.py", (FIRST / "workflow.noxfile").read_text())
    install = f"git+https://example.com/noxyard@{'0' * 40}"
    yard.write("noxyard.toml", f'[ci]\npipelines = ["cpu-check"]\ninstall = "{install}"')
    yard.passes("ci")
    yard.passes("ci_check")
    assert "build_wheel_cpu" in (yard.folder / "ci/github/cpu-check.yml").read_text()
