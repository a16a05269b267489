"""`frozen` gives what `dataclass(frozen=True)` gives."""

import dataclasses

import pytest

from noxyard.core import frozen


@pytest.mark.parametrize("decorator", [frozen, dataclasses.dataclass(frozen=True)])
def test_a_frozen_class_is_a_value(decorator):
    @decorator
    class Pin:
        name: str
        note: str = dataclasses.field(default="", compare=False, repr=False)

    class Other(Pin):
        pass

    pin = Pin("a", "first")
    assert repr(pin).endswith(".Pin(name='a')")
    assert len({pin, Pin("a", "second"), Pin("b"), Other("a")}) == 3
    assert dataclasses.replace(pin, name="b") == Pin("b") != "b"
    with pytest.raises(dataclasses.FrozenInstanceError):
        pin.name = "b"
