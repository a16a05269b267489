"""What `triage` prints of its findings."""

import msgspec

from noxyard.ort.diagnose.model import RunModel
from noxyard.ort.diagnose.study import Findings
from noxyard.tools.triage.report import Outcome


def test_a_long_error_keeps_its_cause():
    error = f"It cannot load m.onnx: {'std::unique_ptr<T>&, ' * 100}Loop is not supported"
    needed = {each.name: "" for each in msgspec.structs.fields(Findings) if each.required}
    found = Findings(**{**needed, "symptom": "load", "error": error})
    shown = dict(Outcome(RunModel(), findings=found).facts())["error"]
    assert len(shown) <= 1000
    assert shown.startswith("It cannot load m.onnx")
    assert shown.endswith("Loop is not supported")
