"""Searches among published wheels, with two faults in each range."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.needs("network", "posix")]


@pytest.fixture
def search(warm_yard, real):
    yard = warm_yard
    real.python(Path(__file__).with_name("make_models.py"), yard.folder)
    yard.write("noxfile.py", "import noxyard\n\nnoxyard.register()\n")

    def search(session, model, good, bad):
        settings = (f"run_model.file={model}", f"bisect.good=pypi:{good}", f"bisect.bad=pypi:{bad}")
        settings += ("compare.max_seconds=1",)  # No answer here depends on a time.
        words = [word for each in settings for word in ("--set", each)]
        yard.passes("bisect", session, "--runner", "host", *words)
        return json.loads((yard.artifact("bisect") / "bisect.json").read_bytes())

    return search


def test_a_release_that_cannot_load_the_model_is_not_blamed_for_its_result(search):
    found = search("run_model", "changed_and_unloadable.onnx", "1.24.3", "1.20.1")
    assert (found["good"], found["bad"]) == ("pypi:1.21.0", "pypi:1.20.1")
    assert found["followed"] == {"step": "outputs", "case": "", "kind": "wrong"}
    assert "skipped" in [each["side"] for each in found["tried"]]


def test_a_changed_result_is_not_hidden_by_a_later_slowdown(search):
    found = search("compare", "wrong_before_slow.onnx", "1.19.2", "1.21.0")
    assert (found["good"], found["bad"]) == ("pypi:1.19.2", "pypi:1.20.0")
    assert found["followed"]["kind"] == "wrong"
