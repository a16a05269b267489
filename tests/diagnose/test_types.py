"""The types that NumPy lacks, on the real runtime."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("network")


def test_narrow_types_go_in_and_come_out_as_numbers(real):
    real.python(Path(__file__).with_name("narrow_types.py"))
