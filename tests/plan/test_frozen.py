"""`frozen` gives what `dataclass(frozen=True)` gives."""

import dataclasses
import inspect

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
    with pytest.raises(dataclasses.FrozenInstanceError):
        del pin.name


@pytest.mark.parametrize("decorator", [frozen, dataclasses.dataclass(frozen=True)])
def test_a_frozen_class_takes_and_refuses_the_same_arguments(decorator):
    @decorator
    class Pin:
        name: str
        extras: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.extras.append(self.name)

    @dataclasses.dataclass(frozen=True)
    class Users(Pin):
        note: str = ""

    assert [Pin("a").extras, Pin(name="b").extras, Pin("c", [1]).extras] == [["a"], ["b"], [1, "c"]]
    assert vars(Users("a", note="b")) == {"name": "a", "extras": ["a"], "note": "b"}
    assert list(inspect.signature(Pin).parameters) == ["name", "extras"]
    for args, keywords, said in [
        ((), {}, "missing"),
        (("a", [], 3), {}, "positional arguments"),
        (("a",), {"name": "b"}, "multiple values"),
        (("a",), {"nmae": "b"}, "unexpected keyword argument 'nmae'"),
    ]:
        with pytest.raises(TypeError, match=f"Pin.*{said}"):
            Pin(*args, **keywords)
