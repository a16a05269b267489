"""What `run_model` sees: seeded inputs, session options, noise, crashes and hangs."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

from noxyard.ort.diagnose import model as gates
from tests.diagnose.real import SCRIPTS, install

pytestmark = pytest.mark.needs("network")
QUANTISED = ("quantised", "--quantizer=DynamicQuantizeLinear")


@pytest.fixture
def run(real, tmp_path):
    def run(model, *options, on=real):
        """The first verdict that fails, or else the one on outputs."""
        common = ("--provider", "CPUExecutionProvider", "--out", tmp_path)
        on.python(SCRIPTS / "run_model/run.py", real.models / f"{model}.onnx", *common, *options)
        run.ran = gates.model_ran(tmp_path / "result.json")
        if not run.ran.passed:
            return run.ran
        run.data = dict(np.load(tmp_path / "data.npz"))
        return gates.outputs_match(tmp_path / "result.json")

    return run


@pytest.fixture
def data(tmp_path):
    def data(**arrays):
        np.savez(tmp_path / "given.npz", **arrays)
        return f"--data={tmp_path / 'given.npz'}"

    return data


@pytest.fixture
def old(real, tmp_path):
    old = copy.copy(real)
    old.wheel = install(tmp_path / "old", "onnxruntime==1.20.1")
    return old


def test_a_crash_says_what_was_loading(run, old):
    found = run("blank", "--timeout-s=60", on=old)
    assert found.symptom == "crash"
    assert "while loading blank.onnx" in found.summary


def test_a_fusion_that_is_wrong_on_negative_numbers_is_found_and_can_be_turned_off(run, old):
    found = run("pool", on=old)
    assert (found.passed, found.symptom) == (False, "wrong")
    assert [row[0] for row in found.table.rows] == ["negative", "mixed"]
    assert {"least cosine", "least top-5 agreement"} <= {each.name for each in found.measures}
    assert run("pool", "--disable-optimizer=Pad_Fusion", on=old).passed


def test_every_set_of_the_saved_data_is_checked(run, data):
    assert run("negated").passed
    saved = run.data
    assert saved["x"].min() >= 0 > saved["@negative/x"].max()
    found = run("negated", data(**{**saved, "@mixed/y": saved["@mixed/x"]}))
    assert found.summary == "1 of 3 outputs differed from the expected values."


def test_outputs_that_are_never_finite_fail_unless_they_are_expected(run, data):
    found = run("root")
    assert not found.passed
    assert "run_model.ranges" in found.summary
    saved = run.data
    assert not run("root", data(x=saved["x"])).passed
    assert run("root", data(**saved)).passed
    assert run("root", "--range=x=2,3").passed
    assert 2 <= run.data["x"].min() < run.data["x"].max() <= 3
    assert run("root", "--value=x=5").passed
    assert set(run.data["y"]) == {2}


def test_sizes_and_lengths_exercise_the_model_as_far_as_it_allows(run):
    assert run("lengths", "--dim=time=40").passed
    assert "x [2, 40, 4], seq_lens [2]" in run.ran.summary
    assert run.data["seq_lens"].tolist() == [40, 40]
    assert run("one_row").passed
    assert "ran it on x [1, 32]" in run.ran.summary
    assert "It refuses x [2, 32]" in run.ran.summary
    assert run("one_row", "--dim=batch=2").symptom == "error"


def test_session_options_reach_the_session_and_its_saved_graph(run, tmp_path):
    graph = tmp_path / "graph.onnx"
    for level, kept in (("basic", False), ("disable", True)):
        options = ("--session-option=enable_mem_pattern=false", f"--optimization={level}")
        found = run("removable", f"--optimized={graph}", *options)
        assert run.ran.passed
        assert found.symptom == ("inconclusive" if level == "disable" else "")
        assert (b"Identity" in graph.read_bytes()) == kept
    assert run("removable", "--session-option=session.load_model_format=ORT").symptom == "load"
    assert "cannot set threads" in run("removable", "--session-option=threads=1").summary


@pytest.mark.parametrize(
    ("name", "passes", "said"),
    [
        ("PadFusion", False, "Did you mean Pad_Fusion?"),
        ("level1_RuleBasedTransformer", False, "mean Level1_RuleBased"),
        ("sesion.disable_prepackin", False, "mean session.disable_prepacking?"),
        ("ReluQuantFusion", False, "has ReluQuantFusion"),  # Its rule is ReluQuantRewrite.
        ("ep.mine.threads", False, "run_model.unchecked_names"),
        ("Pad_Fusion", True, "No name"),
        ("MatMulNBitsFusion", True, "No name"),
        ("NhwcTransformer", True, "No name"),
        ("session.disable_prepacking", True, "No name"),
    ],
)
def test_a_name_that_the_runtime_would_ignore_fails(real, tmp_path, name, passes, said):
    file = tmp_path / "names.json"
    real.python(SCRIPTS / "run_model/names.py", SCRIPTS / "smoke/model.onnx", file)
    setting = "session_options" if "." in name else "disabled_optimizers"
    verdict = gates.judge_option_names(file, [(setting, name)])
    assert verdict.passed == passes
    assert said in verdict.summary


def test_a_model_that_draws_noise_passes_only_within_that_noise(run, data):
    assert run("random").summary == "4 outputs matched the unoptimised run."
    assert "Two runs on the same inputs differ in y" in run.ran.summary
    x, y = run.data["x"], run.data["y"]
    found = run("random", data(x=x, y=y[::-1]))
    assert found.passed
    assert "draws random numbers" in found.summary
    assert not run("random", data(x=x, y=y + 20)).passed


def test_a_model_that_draws_its_shape_is_judged_where_the_draws_are_the_same(run, data):
    assert run("drawn_length").summary == "4 outputs matched the unoptimised run."
    x, y = run.data["x"], run.data["y"]
    assert run("drawn_length", data(x=x, y=y)).passed
    assert run("drawn_length", data(x=x, y=y * 2)).symptom == "wrong"
    assert run("drawn_length", data(x=x, y=y[:, :9])).symptom == "inconclusive"
    assert run("negated", data(x=x, y=-x[:9])).symptom == "wrong"


def test_a_quantised_model_is_judged_against_its_own_rounding(run, data, real):
    run(*QUANTISED)
    x, y = run.data["x0"], run.data["y"]
    run(*QUANTISED, data(x0=x * np.random.default_rng(0).uniform(0.9999, 1.0001, x.shape)))
    rounded_otherwise = data(x0=x, y=run.data["y"])
    assert "its own rounding noise" in run(*QUANTISED, rounded_otherwise).summary
    assert not run(*QUANTISED, rounded_otherwise, "--rtol=1e-3").passed
    assert not run(*QUANTISED, data(x0=x, y=y * 1.2)).passed  # Its cosine is 1.
    found = run(*QUANTISED, "--reference", real.models / "unquantised.onnx")
    assert "matched the values of unquantised.onnx" in found.summary


def test_rounding_noise_that_would_hide_a_fault_is_no_pass(run, data):
    found = run("coin", "--quantizer=QuantizeLinear", data(x=[0.5] * 32, y=[0.0, 1.0] * 16))
    assert (found.passed, found.symptom) == (False, "inconclusive")
    assert "run_model.data" in found.summary


def test_an_index_is_seeded_over_its_table(run, real):
    def seeding(name):
        return gates.users_model(None, gates.RunModel(file=real.models / name)).arguments[1:]

    assert run("lookup", *seeding("lookup.onnx")).passed
    assert 200 < run.data["x"].max() < 300
    assert run("columns", *seeding("columns.onnx")).passed


def test_an_error_on_some_sets_fails_although_the_unoptimised_run_shares_it(run):
    found = run("picky")
    assert (found.passed, found.symptom) == (False, "error")
    assert run("picky", "--range=x=0,0.9").passed


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such pipes.")
def test_a_hang_says_what_was_loading(run, real, tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    found = run(tmp_path / "pipe", "--timeout-s=0.5")
    assert found.symptom == "hang"
    assert "hung while loading pipe.onnx" in found.summary


def test_the_load_that_counts_nodes_has_a_timeout_of_its_own(real, tmp_path):
    launch = (SCRIPTS / "ort/launch.py", "--providers=providers.json", "--script")
    options = ("--provider=CPUExecutionProvider", "--out=.", "--journal=journal")
    model = real.models / "negated.onnx"
    real.python(*launch, SCRIPTS / "run_model/run.py", model, *options, cwd=tmp_path)
    assert (tmp_path / "journal").read_text().count('"loading negated.onnx"') == 2


def test_a_second_model_gives_the_expected_outputs(run, real):
    found = run("removable", "--reference", real.models / "negated.onnx")
    assert found.summary == "3 of 3 outputs differed from the values of negated.onnx."


def test_a_hang_says_what_was_running(run):
    found = run("forever", "--timeout-s=2")
    assert found.symptom == "hang"
    assert "hung while running forever.onnx on x [32]" in found.summary


def test_a_damaged_compressed_file_is_named(run, tmp_path):
    file = tmp_path / "broken.npz"
    np.savez_compressed(file, x=np.arange(999))
    file.write_bytes(file.read_bytes()[:55] + b"\xff" * 9 + file.read_bytes()[64:])
    assert "broken.npz is no .npz file" in run("root", "--data", file).summary


@pytest.mark.parametrize(
    ("text", "symptom", "said"),
    [
        ("import sys; assert len(sys.argv) == 1; sys.exit(0)", "", "exit status 0"),
        ("raise SystemExit(3)", "error", "report.py ended with exit status 3"),
        ("import ctypes; ctypes.CDLL(None).abort()", "crash", "report.py crashed with SIGABRT"),
        ("while True: pass", "hang", "report.py hung"),
        ("import json", "", "exit status 0"),
        ("def test(): pass\ntest()", "", "exit status 0"),
        ("", "inconclusive", "report.py runs nothing"),
        ('"Doc."\nimport json\ndef test(): assert 0', "inconclusive", "report.py runs nothing"),
        ("```python\npass\n```", "inconclusive", "report.py, line 1, is not valid Python"),
        ("if 1:\n\xa0 pass", "inconclusive", "line 2, is not valid Python"),
        ("p\0a\0s\0s\0", "inconclusive", "Save it as UTF-8"),
    ],
)
def test_a_scripts_end_decides(tmp_path, text, symptom, said):
    if symptom == "crash" and sys.platform == "win32":
        pytest.skip("Windows has no signals.")
    (tmp_path / "report.py").write_text(text, encoding="utf-8")
    limit = "--timeout-s=0.5" if symptom == "hang" else "--timeout-s=60"
    watch = [sys.executable, SCRIPTS / "run_model/watch.py", "report.py", "--out=.", limit]
    subprocess.run(watch, cwd=tmp_path, check=True)
    found = gates.script_ran(tmp_path / "result.json")
    assert (found.passed, found.symptom) == (not symptom, symptom)
    assert said in found.summary
