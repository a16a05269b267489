import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.diagnose.real import SCRIPTS

sys.path.append(str(SCRIPTS / "run_model"))
import tensors
import values


@pytest.mark.parametrize(
    ("found", "expected", "problem"),
    [
        (np.float32([1, np.nan, np.inf]), [1.0005, np.nan, np.inf], ""),
        (np.float32([1]), [1.002], "1 of 1 values"),
        (np.float32([1, 5, 2]), [2.0, 1.0, 3.0], "3 of 3 values; [1] is 5.0, not 1.0"),
        (np.float16([1]), [1.002], ""),
        (np.float32(np.nan), 1.0, "[0] is nan, not 1.0"),
        (np.int64([2**60]), [2**60 + 1], "1 of 1 values"),
        (np.float32([[1]]), [1.0], "its shape is [1, 1], not [1]"),
        (np.array(["a", "b"]), ["a", "c"], "[1] is b, not c"),
        (np.float32([]), [], ""),
        (np.float32([0, 0]), [5e-5, -4e-5], "2 of 2 values"),
        (np.float16([0]), [5e-5], "1 of 1 values"),
        (np.float32([5e-5]), [0.0], "1 of 1 values"),
        (np.float32([1]), [1 + 2j], "its type is float32, not complex128"),
        (np.complex64([1 + 1j]), [1 + 2j], "1 of 1 values"),
        (None, [1.0], "missing"),
    ],
)
def test_what_counts_as_a_difference(found, expected, problem):
    said = tensors.difference(found if found is None else np.asarray(found), np.array(expected))[1]
    assert problem in said
    assert bool(said) == bool(problem)


def test_tolerances_can_be_set_and_zero_means_exact():
    assert not tensors.difference(np.float32([1]), np.float32([1.4]), atol=0.5)[1]
    assert tensors.difference(np.float32([1]), np.float32([1.00001]), rtol=0, atol=0)[1]


def test_a_list_of_maps_becomes_arrays():
    assert list(values.flatten({"p": [{"cat": 0.5, "dog": 0.5}]})) == ["p[0][cat]", "p[0][dog]"]


@pytest.mark.parametrize("data", [[1.5], [2**40], ["1"]])
def test_data_that_an_input_cannot_hold_is_refused(data):
    ids = SimpleNamespace(name="ids", type="tensor(int32)")
    session = SimpleNamespace(get_inputs=lambda: [ids], get_overridable_initializers=list)
    with pytest.raises(values.InputError, match=r"ids is a tensor\(int32\), but its data is"):
        values.feed(session, {"ids": np.array(data)})


def test_a_pickle_or_another_kind_of_file_is_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", a=np.array([{}]))
    np.save(tmp_path / "one.npy", [1])
    (tmp_path / "empty.npz").touch()
    for file in tmp_path.iterdir():
        with pytest.raises(values.InputError, match=r"numpy\.savez"):
            values.load(file)
