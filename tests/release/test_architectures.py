"""The table of GPUs, against what was read from the wheels on PyPI."""

import pytest

from noxyard.ml.gpu_code import compiled_for
from noxyard.ort.release import matrix
from noxyard.ort.release.matrix import Target


@pytest.mark.parametrize(
    ("system", "arch", "minor", "machine_code", "ptx"),
    [
        ("linux", "x86_64", 23, "60 70 75 80 86 90a", "90"),
        ("linux", "x86_64", 27, "75 80 86 89 90a 100a 120a", "120"),
        ("linux", "x86_64", 29, "75 80 86 89 90a 120a", ""),
        ("linux", "arm64", 31, "89 90a 120a 121a", ""),
        ("linux", "arm64", 32, "87 89 90a 100f 110a 120f", ""),
        ("windows", "x86_64", 26, "52 61 75 86 89", "90"),
        ("windows", "x86_64", 28, "75 80 86 89 90a 100a 120a", "120"),
        ("windows", "x86_64", 29, "75 80 86 89 90a 120a", ""),
        ("windows", "x86_64", 31, "75 80 86 89 90a 120a", "120"),
        ("windows", "x86_64", 32, "75 80 86 89 120a", "120"),
    ],
)
def test_our_wheels_get_the_published_code(system, arch, minor, machine_code, ptx):
    listed = matrix.architectures_of(Target("t", "t", system, arch), (1, minor))
    ours = compiled_for(listed.split(";"), adds_ptx=False)
    assert sorted(ours[0]) == sorted(machine_code.split())
    assert [each for each in ours[1] if not each.endswith("f")] == ptx.split()
    assert matrix.unserved_gpus((machine_code.split(), ptx.split()), listed, (1, minor)) == []
