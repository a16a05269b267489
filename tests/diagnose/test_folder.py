"""`run_model` on a folder of ONNX's node tests. direct.py compares the whole folder, by hand."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.model import holds_tests, judge_tests
from tests.diagnose.real import SCRIPTS, install
from tests.diagnose.test_run_model import planned

DIRECT = Path(__file__).with_name("direct.py")
NARROW = (
    *("test_cast_FLOAT_to_BFLOAT16", "test_cast_FLOAT_to_FLOAT8E4M3FN"),
    *("test_dequantizelinear_int4", "test_quantizelinear_uint4"),
)
PASS = (
    *NARROW,
    *("test_identity_opt", "test_sequence_insert_at_back"),
    *("test_optional_has_element_empty_optional_input", "test_string_concat"),
)
# The runtime draws other random numbers than ONNX did, which is no excuse here.
FAIL = ("test_training_dropout",)

# No model crashes or hangs every release, so this launcher makes two of them do so.
TROUBLE = """
import os, runpy, sys, time, onnxruntime
run = onnxruntime.InferenceSession.run
def troubled(session, *args):
    if "b_crash" in session._model_path:
        os.abort()
    time.sleep(600 if "d_hang" in session._model_path else 0)
    return run(session, *args)
onnxruntime.InferenceSession.run = troubled
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def node_tests(tmp_path_factory):
    return install(tmp_path_factory.mktemp("onnx"), "onnx==1.19.1") / "onnx/backend/test/data/node"


def run_folder(real, folder, out, *options, launcher=()):
    out.mkdir()
    arguments = (folder, "--provider", "CPUExecutionProvider", "--out", out, *options)
    real.python(*launcher, SCRIPTS / "run_model/folder.py", *arguments)
    return judge_tests(out / "cases")


@pytest.mark.needs("network")
def test_a_fault_costs_one_case_and_is_named(real, node_tests, tmp_path):
    folder = tmp_path / "tests"
    for name in ("a", "b_crash", "c", "d_hang", "e_wrong", "f_tolerant", "g_damaged", ".hidden"):
        shutil.copytree(node_tests / "test_abs", folder / name)
    for name in ("e_wrong", "f_tolerant"):
        data = folder / name / "test_data_set_0"
        shutil.copy(data / "input_0.pb", data / "output_0.pb")
    (folder / "f_tolerant/data.json").write_text(json.dumps({"atol": 100}))
    (folder / "g_damaged/data.json").write_text("[]")
    (folder / "h_empty").mkdir()
    verdict = run_folder(real, folder, tmp_path / "out", "--timeout-s=3", launcher=("-c", TROUBLE))
    assert (verdict.passed, verdict.summary) == (False, "5 of 8 tests failed.")
    said = {case.name: case.detail for case in verdict.cases if case.status == "failed"}
    assert [case.symptom for case in verdict.cases[:5]] == ["", "crash", "", "hang", "wrong"]
    assert "crashed" in said["b_crash"]
    assert "hung while running" in said["d_hang"]
    assert "test_data_set_0: y: " in said["e_wrong"]
    assert "data.json is damaged" in said["g_damaged"]
    assert "h_empty is no test" in said["h_empty"]


@pytest.mark.needs("network")
def test_it_agrees_with_a_direct_run(real, node_tests, tmp_path, capfd):
    for name in (*PASS, *FAIL):
        shutil.copytree(node_tests / name, tmp_path / "tests" / name)
    real.python(DIRECT, tmp_path / "tests")
    direct = dict(line.split()[:2] for line in capfd.readouterr().out.splitlines()[:-1])
    verdict = run_folder(real, tmp_path / "tests", tmp_path / "out", "--timeout-s=60")
    assert {case.name: case.status for case in verdict.cases} == direct
    # The last runtime for Python 3.10 cannot load those four, whose IR version is 12.
    failing = (*FAIL, *NARROW) if sys.version_info < (3, 11) else FAIL
    assert direct == dict.fromkeys(PASS, "passed") | dict.fromkeys(failing, "failed")


def test_a_folder_of_tests_has_no_model_of_its_own_and_takes_no_other_inputs(tmp_path):
    assert not holds_tests(tmp_path)
    assert not judge_tests(tmp_path).passed
    (tmp_path / "test_a").mkdir()
    (tmp_path / "test_a/model.onnx").touch()
    assert tmp_path in planned(tmp_path, "file=.")["run"].action.argv
    with pytest.raises(NoxyardError, match="has its own inputs"):
        planned(tmp_path, "file=.", "seed=1")
    (tmp_path / "model.onnx").touch()
    assert not holds_tests(tmp_path)
