"""scripts/run_model on the real runtime, judged by the session's gates."""

import shutil

import numpy as np
import pytest

from noxyard.ort.diagnose import model as gates
from noxyard.ort.diagnose.model import external_files
from tests.diagnose.real import SCRIPTS

pytestmark = pytest.mark.needs("network")


@pytest.fixture
def run(real, tmp_path):
    def run(model, *options, provider="CPUExecutionProvider"):
        arguments = (real.models / model, "--provider", provider, "--out", tmp_path, *options)
        real.python(SCRIPTS / "run_model/run.py", *arguments)
        return gates.model_ran(tmp_path / "result.json"), gates.outputs_match(
            tmp_path / "result.json"
        )

    return run


def test_data_sets_are_matched_by_name_or_else_by_number_and_a_wrong_value_fails(run, real):
    sets = (*sorted(real.models.glob("zoo/test_data_set_*")), real.models / "wrong")
    ran, outputs = run("zoo/model.onnx", "--data", *sets)
    assert ran.passed
    assert not outputs.passed
    assert outputs.summary == "1 of 3 outputs differed from the expected values."
    assert outputs.table.rows == (("wrong", "y", "1 of 2 values; [1] is 5.0, not 6.0"),)


def test_every_kind_of_input_is_seeded_and_the_saved_data_serves_as_expected(run, tmp_path):
    ran, outputs = run("kinds.onnx", "--dim=n=3", "--shape=items=2")
    assert "file [2], ids [3], mask [1], items[0] [2], scalar []" in ran.summary
    assert "NaN or infinity: log" in ran.summary
    assert outputs.summary == "12 outputs matched the unoptimised run."
    kept = shutil.copy(tmp_path / "data.npz", tmp_path / "kept.npz")
    assert run("kinds.onnx", "--data", kept)[1].summary == "12 outputs matched the expected values."


def test_a_model_that_does_not_load_shows_the_runtimes_message(run):
    ran, _ = run("future.onnx")
    assert not ran.passed
    assert "cannot load future.onnx: [ONNXRuntimeError]" in ran.summary
    assert "Opset 999" in ran.summary


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--dim=N=2", "names N, but the model's symbolic dimensions are: n."),
        ("--shape=a=2,2", "failed on a [2, 2], b [2]"),
    ],
)
def test_sizes_that_do_not_fit_are_named(run, option, message):
    ran, _ = run("sub.onnx", option)
    assert not ran.passed
    assert message in ran.summary


def test_an_npz_file_may_hold_unnamed_arrays_of_numpys_default_types(run, tmp_path):
    np.savez_compressed(tmp_path / "in.npz", [5, 7], [1.0, 2.0])
    assert run("sub.onnx", "--data", tmp_path / "in.npz")[0].passed
    assert np.load(tmp_path / "data.npz")["y"].tolist() == [4, 5]


def test_a_misspelt_output_is_refused_and_not_left_unchecked(run, tmp_path):
    np.savez(tmp_path / "in.npz", a=[1.0], b=[1.0], Y=[9.0])
    ran, _ = run("sub.onnx", "--data", tmp_path / "in.npz")
    assert not ran.passed
    assert "holds Y, which the model lacks" in ran.summary


def test_another_provider_is_compared_with_the_cpu(run):
    # This provider takes no node of the model, but it is in every published CPU wheel.
    _, outputs = run("sub.onnx", provider="AzureExecutionProvider")
    assert outputs.summary == "3 outputs matched the CPU's unoptimised run."


def test_external_data_is_found_in_graphs_and_subgraphs_and_in_no_damaged_file(real, tmp_path):
    assert external_files(real.models / "external/my model.onnx") == ["weights é.bin"]
    assert external_files(real.models / "nested/model.onnx") == ["a", "b"]
    assert external_files(real.models / "dense.onnx") == []
    whole = (real.models / "external/my model.onnx").read_bytes()
    name = "weights é.bin".encode()
    (tmp_path / "outside.bin").touch()
    (tmp_path / "in").mkdir()
    for damaged in (b"", b"<html>", whole[:-20], whole.replace(name, b"../outside.bin")):
        (tmp_path / "in/model.onnx").write_bytes(damaged)
        assert external_files(tmp_path / "in/model.onnx") == []
