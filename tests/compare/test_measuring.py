"""scripts/compare on the real runtime. No test needs a quiet machine."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from noxyard.ort.diagnose import compare
from tests.diagnose.real import SCRIPTS

pytestmark = pytest.mark.needs("network")

CPU = "CPUExecutionProvider"
# A second wheel is the real one, with a fault that replaces `load` or `run`.
FAULTY = """
import itertools, os, time
_load, _run = load, run = InferenceSession.__init__, InferenceSession.run
{}
def __init__(self, path_or_bytes, sess_options=None, providers=None, **k):
    load(self, path_or_bytes, sess_options, providers, **k)
InferenceSession.__init__, InferenceSession.run = __init__, run
"""
COSTLY = """
ballast, calls = b"x" * 2**27, itertools.count(1)
def load(*a, **k):
    time.sleep(0.5)
    _load(*a, **k)
def run(*a):
    if next(calls) % 40 == 0:
        time.sleep(0.1)
    return _run(*a)
"""
WRONG_BELOW_ZERO = """
run = lambda self, names, fed: _run(self, names, {k: abs(v) for k, v in fed.items()})
"""


def swaps(model):
    return f"load = lambda self, path, *a, **k: _load(self, {str(model)!r}, *a, **k)"


@pytest.fixture
def wheels(real, tmp_path):
    return Wheels(real, tmp_path)


class Wheels:
    def __init__(self, real, folder):
        self.real, self.out, self.warnings = real, folder, []
        self.ctx = SimpleNamespace(out=folder, warn=self.warnings.append)
        self.base = self.tested = real.wheel

    def faulty(self, fault):
        other = self.out / "wheel/onnxruntime"
        left_out = shutil.ignore_patterns("transformers")
        shutil.copytree(self.real.wheel / "onnxruntime", other, ignore=left_out)
        with (other / "__init__.py").open("a") as file:
            file.write(FAULTY.format(fault))
        return other.parent

    def measure(self, what, options, model, *arguments):
        (out := self.out / what).mkdir()
        self.real.python(
            *(SCRIPTS / "compare/measure.py", what, "--base", self.base, "--tested", self.tested),
            *("--launcher", SCRIPTS / "ort/launch.py", "--provider", CPU, "--out", out),
            *("--timeout-s", 300, *options, "--case", "m", self.real.models / model, *arguments),
            cwd=self.out,
        )
        return out

    def outputs(self, model, *arguments, options=()):
        file = self.measure("outputs", options, model, *arguments) / compare.CASES_FILE
        return compare.judge_outputs(self.ctx, file, True)

    def times(self, *options):
        np.savez(data := self.out / "data.npz", x0=np.ones((8, 256), np.float32))
        limits = ("--threads", 1, "--min-change", 0.05, "--max-seconds", 6)
        out = self.measure("times", (*limits, *options), "light.onnx", data)
        compare.write_result(self.ctx, [out / compare.CASES_FILE], ["m"], {})
        return self.out / compare.RESULT_FILE


@pytest.mark.slow
def test_a_wheel_that_does_more_work_regresses_and_the_operator_is_named(wheels, real):
    wheels.tested = wheels.faulty(swaps(real.models / "heavy.onnx"))
    file = wheels.times("--max-seconds", 120)
    (case,) = json.loads(file.read_bytes())["cases"]
    assert case["verdict"] == "regressed"
    assert 1 < case["interval"][0] <= case["ratio"] <= case["interval"][1]
    assert compare.judge_speed(wheels.ctx, file, ["regressed"]).symptom == "slow"
    operators = compare.judge_operators(wheels.ctx, file)
    assert (operators.table.rows[0][0], operators.table.rows[0][-1]) == ("MatMul", "1 -> 20")
    assert operators.charts[0].rows[0][0] == "MatMul"


@pytest.mark.slow
def test_a_slow_load_more_memory_and_a_stall_on_every_40th_run_each_fail(wheels):
    wheels.tested = wheels.faulty(COSTLY)
    file = wheels.times()
    verdicts = [compare.judge_cost(wheels.ctx, file, key, True) for key in compare.COSTS]
    found = [(each.passed, each.symptom) for each in verdicts]
    assert found == [(False, "slow"), (False, "memory"), (False, "slow")]


def test_a_fault_that_only_negative_inputs_show_is_found(wheels):
    wheels.tested = wheels.faulty(WRONG_BELOW_ZERO)
    verdict = wheels.outputs("sub.onnx")
    assert (verdict.passed, verdict.symptom) == (False, "wrong")
    assert [row[0] for row in verdict.table.rows] == ["negative", "mixed"]


def test_two_wheels_that_agree_fail_if_the_expected_outputs_are_others(wheels, real):
    verdict = wheels.outputs("sub.onnx", "--data", real.models / "wrong")
    assert not verdict.passed
    assert "differed from the expected values" in verdict.summary


def test_a_wheel_that_mends_the_bases_fault_passes_on_the_expected_outputs(wheels):
    wheels.base = wheels.faulty(WRONG_BELOW_ZERO)
    np.savez(data := wheels.out / "data.npz", a=[-1.0], b=[2.0], y=[-3.0])
    assert wheels.outputs("sub.onnx", "--data", data).passed
    assert wheels.warnings == ["On the base wheel, these outputs are not the expected ones: y."]


def test_a_model_that_draws_noise_is_judged_against_it(wheels):
    verdict = wheels.outputs("random.onnx")
    assert verdict.passed
    assert "draws random numbers" in verdict.summary


def test_outputs_that_are_all_nan_on_both_wheels_fail(wheels):
    np.savez(data := wheels.out / "data.npz", a=[np.nan], b=[2.0])
    verdict = wheels.outputs("sub.onnx", "--data", data)
    assert not verdict.passed
    assert "all NaN or infinite" in verdict.summary


def test_a_wheel_that_cannot_load_the_model_is_named_with_its_message(wheels, real):
    wheels.tested = wheels.faulty(swaps(real.models / "future.onnx"))
    verdict = compare.judge_runs(wheels.measure("outputs", (), "light.onnx"), CPU)
    assert (verdict.passed, verdict.symptom) == (False, "load")
    assert "On the wheel under test: ONNX Runtime" in verdict.summary
    assert "Opset 999" in verdict.summary


def test_a_provider_that_falls_back_fails_before_it_is_timed(wheels):
    cuda = "CUDAExecutionProvider"
    checked = wheels.measure("outputs", ("--provider", cuda), "light.onnx")
    verdict = compare.judge_runs(checked, cuda)
    assert not verdict.passed
    assert f"{cuda} was asked for, but {CPU} ran" in verdict.summary


@pytest.mark.needs("posix")
@pytest.mark.parametrize(
    ("fault", "symptom", "said"),
    [
        ("load = lambda *a, **k: os.kill(os.getpid(), 15)", "crash", "SIGTERM while loading"),
        ("run = lambda *a: os.kill(os.getpid(), 15)", "crash", "SIGTERM while running"),
        ("load = lambda *a, **k: time.sleep(600)", "hang", "hung while loading"),
    ],
)
def test_a_crash_or_hang_during_timing_is_named_with_its_stage(wheels, fault, symptom, said):
    wheels.base = wheels.faulty(fault)
    file = wheels.times("--timeout-s", 0.2 if symptom == "hang" else 300)
    verdict = compare.judge_speed(wheels.ctx, file, [])
    assert (verdict.passed, verdict.symptom) == (False, symptom)
    assert "On the base wheel" in verdict.summary
    assert said in verdict.summary


def test_the_timed_sessions_get_the_users_options(wheels):
    wheels.base = wheels.faulty(
        "def load(self, path, made, providers, disabled_optimizers):\n"
        "    raise ValueError(made.graph_optimization_level.name, made.logid, disabled_optimizers)"
    )
    options = ("--optimization=basic", "--session-option=logid=ours", "--disable-optimizer=One")
    verdict = compare.judge_speed(wheels.ctx, wheels.times(*options), [])
    assert "('ORT_ENABLE_BASIC', 'ours', {'One'})" in verdict.summary


@pytest.mark.slow
def test_two_published_releases_are_compared_in_one_command(warm_yard, real):
    settings = (f"run_model.file={real.models / 'dense.onnx'}", "compare.base=pypi:1.21.0")
    settings += ("compare.max_seconds=0", "compare.fail_on=outputs")
    said = warm_yard.passes("compare", *(word for each in settings for word in ("--set", each)))
    assert "3 outputs matched the base wheel's" in said.output
    assert "MatMul" in said.output
    (case,) = json.loads((warm_yard.artifact("compare") / "compare.json").read_bytes())["cases"]
    assert len(case["rounds"]) >= 6
    assert case["costs"].keys() == compare.COSTS.keys()
