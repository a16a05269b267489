"""A model's inputs and outputs: read from files, fed, fetched and saved.

All are kept as arrays by name. An item of a sequence is `NAME[0]`, and of a map `NAME[KEY]`. An
empty sequence is the empty array `NAME[]`, and an optional with no value `NAME[None]`. The types
that NumPy lacks, such as bfloat16, are kept as the same numbers in a wider type.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, Any]

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_NOTHING = np.zeros(0, bool)


class Narrow(NamedTuple):
    """An element type that NumPy lacks."""

    number: int
    """Its number in onnx.proto."""
    name: str
    """Its name in the ml_dtypes package."""
    bits: int
    wide: str = "float32"
    """A NumPy type that holds each of its values exactly."""

    @property
    def dtype(self) -> Any:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))


NARROW = {
    "bfloat16": Narrow(16, "bfloat16", 16),
    "float8e4m3fn": Narrow(17, "float8_e4m3fn", 8),
    "float8e4m3fnuz": Narrow(18, "float8_e4m3fnuz", 8),
    "float8e5m2": Narrow(19, "float8_e5m2", 8),
    "float8e5m2fnuz": Narrow(20, "float8_e5m2fnuz", 8),
    "uint4": Narrow(21, "uint4", 4, "uint8"),
    "int4": Narrow(22, "int4", 4, "int8"),
    "float4e2m1": Narrow(23, "float4_e2m1fn", 4),
    "float8e8m0": Narrow(24, "float8_e8m0fnu", 8),
    "uint2": Narrow(25, "uint2", 2, "uint8"),
    "int2": Narrow(26, "int2", 2, "int8"),
}
_WIDE = {each.name: each.wide for each in NARROW.values()}


class InputError(Exception):
    """The inputs do not fit the model. The message names the remedy."""


def flatten(values: Mapping[str, Any]) -> Arrays:
    """Return the values as plain arrays, under the names that this module's docstring describes."""
    arrays: Arrays = {}
    for name, value in values.items():
        if value is None:
            arrays[f"{name}[None]"] = _NOTHING
        elif isinstance(value, (list, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays.update(flatten({f"{name}[{key}]": item for key, item in items}))
            if not value:
                arrays[f"{name}[]"] = _NOTHING
        else:
            array = np.asarray(value)
            array = array.astype(_WIDE.get(array.dtype.name, array.dtype), copy=False)
            arrays[name] = _text(array) if array.dtype.kind in "OS" else array
    return arrays


def _text(array: Any) -> Any:
    items = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
    return np.array(items, str).reshape(array.shape)


def belongs_to(key: str, arguments: Sequence[Any]) -> bool:
    """Return whether the array `key` is one of `arguments`, or an item of one."""
    return any(key == each.name or key.startswith(f"{each.name}[") for each in arguments)


def inputs_of(session: Any) -> list[Any]:
    return [*session.get_inputs(), *session.get_overridable_initializers()]


def element_of(argument: Any) -> str:
    """Return ONNX's name for the element type of an input or output, such as `bfloat16`."""
    element = re.search(r"tensor\((\w+)\)", argument.type)
    return element[1].lower() if element else ""


def dtype_of(argument: Any) -> Any:
    """Return the NumPy type in which an input's values are kept."""
    name = element_of(argument)
    if name in NARROW:
        return np.dtype(NARROW[name].wide)
    if not re.fullmatch(r"u?int(8|16|32|64)|float(16)?|double|complex(64|128)|string|bool", name):
        raise InputError(f"The input {argument.name} is a {argument.type}, which cannot be fed.")
    return np.dtype(_DTYPES.get(name, name))


def nearest(array: Any, argument: Any) -> Any:
    """Round `array` to the nearest values that the input can hold, if NumPy lacks its type."""
    if not (narrow := NARROW.get(element_of(argument))):
        return array
    import ml_dtypes

    limits = (ml_dtypes.finfo if narrow.wide == "float32" else ml_dtypes.iinfo)(narrow.dtype)
    within = np.clip(array, float(limits.min), float(limits.max))
    return np.asarray(within, narrow.wide).astype(narrow.dtype).astype(narrow.wide)


def feed(session: Any, arrays: Arrays) -> dict[str, Any]:
    """Return the inputs for `session.run`, converted from NumPy's 64-bit defaults as needed."""
    values: dict[str, Any] = {}
    for argument in inputs_of(session):
        name = argument.name
        keys = [key for key in arrays if belongs_to(key, [argument])]
        if name in keys:
            values[name] = _converted(name, arrays[name], argument)
        elif keys == [f"{name}[None]"]:
            values[name] = None
        elif keys or argument.type.startswith("seq"):
            items = [key for key in keys if key != f"{name}[]"]
            values[name] = [_converted(key, arrays[key], argument) for key in items]
    return values


def _converted(key: str, array: Any, argument: Any) -> Any:
    dtype, narrow = dtype_of(argument), NARROW.get(element_of(argument))
    start = f"The input {key} is a {argument.type}, but its data is {array.dtype}"
    if (array.dtype.kind == "U") != (dtype.kind == "O") or (array.dtype.kind == "c" != dtype.kind):
        raise InputError(f"{start}.")
    result = array.astype(dtype)
    if narrow:
        result = result.astype(narrow.dtype).astype(dtype)
    lost = narrow and not np.array_equal(np.isfinite(result), np.isfinite(array))
    if lost or (dtype.kind in "iub" and not np.array_equal(result, array)):
        raise InputError(f"{start}, with values that do not fit.")
    return _to_runtime(key, result, narrow) if narrow else result


def _to_runtime(key: str, array: Any, narrow: Narrow) -> Any:
    """Return an `OrtValue` of a narrow type. Elements under a byte are packed, low bits first."""
    import onnxruntime

    data = np.ascontiguousarray(array.astype(narrow.dtype)).reshape(-1).view(np.uint8)
    if narrow.bits < 8:
        bits = np.unpackbits(data[:, None], axis=1, count=narrow.bits, bitorder="little")
        data = np.packbits(bits, bitorder="little")
    try:
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, narrow.number)
    except (RuntimeError, TypeError):
        raise InputError(
            f"The input {key} is of {narrow.name}, which ONNX Runtime {onnxruntime.__version__} "
            "cannot take from Python. Use a later release, or put a Cast at the model's start."
        ) from None
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def _from_runtime(value: Any, narrow: Narrow) -> Any:
    count = math.prod(value.shape())
    size = math.ceil(count * narrow.bits / 8)
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", np.uint8)
    if narrow.bits < 8:
        bits = np.unpackbits(data, count=count * narrow.bits, bitorder="little")
        data = np.packbits(bits.reshape(count, narrow.bits), axis=1, bitorder="little")
    return data.view(narrow.dtype).reshape(value.shape())


def runner(session: Any, arrays: Arrays) -> Callable[[], Any]:
    """Return a function that runs the model once and does nothing else, so that it can be timed."""
    fed, outputs = feed(session, arrays), session.get_outputs()
    narrow = next((each for each in outputs if element_of(each) in NARROW), None)
    if not narrow:
        return functools.partial(session.run, None, fed)

    # `run` refuses narrow outputs, or returns their bits. This other call is for tensors alone.
    import onnxruntime

    inputs = [each for each in inputs_of(session) if fed.get(each.name) is not None]
    others = [each for each in (*inputs, *outputs) if re.search(r"seq|map|sparse", each.type)]
    if others := others or [each for each in inputs if element_of(each) == "string"]:
        raise InputError(
            f"From Python, ONNX Runtime cannot return the {narrow.type} {narrow.name} of a model "
            f"that has the {others[0].type} {others[0].name}. Put a Cast at the model's end."
        )
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    wrapped = {
        name: wrap(np.asarray(value, order="C")) if isinstance(value, np.ndarray) else value
        for name, value in fed.items()
        if value is not None
    }
    return functools.partial(session.run_with_ort_values, None, wrapped)


def fetch(session: Any, returned: Any) -> Arrays:
    """Return the outputs of a `runner` function as arrays. That function must still be alive."""
    found = {}
    for index, argument in enumerate(session.get_outputs()):
        value, narrow = returned[index], NARROW.get(element_of(argument))
        if not hasattr(value, "has_value"):
            found[argument.name] = value
        elif value.has_value():
            found[argument.name] = _from_runtime(value, narrow) if narrow else value.numpy()
        else:
            found[argument.name] = None
    # An output may point into the memory of an input, without keeping that input alive.
    return {name: array.copy() for name, array in flatten(found).items()}


def read_sets(path: Path, session: Any) -> dict[str, Arrays]:
    """Return every set of inputs and expected outputs in a file or a folder, by its name."""
    sets = {path.name: read(path, session)}
    for name in {} if path.is_dir() else by_set(load(path)):
        if name:
            sets[f"{path.name}, {name}"] = read(path, session, name)
    return sets


def by_set(arrays: Arrays) -> dict[str, Arrays]:
    """Group arrays by data set. The first set's keys are plain, and the others are `@SET/NAME`."""
    sets: dict[str, Arrays] = {"": {}}
    for key, array in arrays.items():
        found = re.fullmatch(r"@([^/]+)/(.+)", key)
        sets.setdefault(found[1] if found else "", {})[found[2] if found else key] = array
    return sets


def save_sets(file: Path, sets: Mapping[str, Arrays]) -> None:
    prefixes = ["", *(f"@{name}/" for name in list(sets)[1:])]
    named = zip(prefixes, sets.values(), strict=True)
    save(file, {prefix + key: array for prefix, arrays in named for key, array in arrays.items()})


def read(path: Path, session: Any, which: str = "") -> Arrays:
    """Return the inputs and expected outputs of a `test_data_set_N` folder or an `.npz` set."""
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if path.is_dir():
        arrays = _read_protobufs(path, "input", inputs, session.get_overridable_initializers())
        arrays.update(_read_protobufs(path, "output", outputs))
    else:
        arrays = by_set(load(path))[which]
        if list(arrays) == [f"arr_{index}" for index in range(len(inputs))]:  # Saved unnamed.
            arrays = {each.name: arrays[f"arr_{index}"] for index, each in enumerate(inputs)}
    needed = [each.name for each in inputs if each.type.startswith("tensor")]
    missing = [name for name in needed if name not in arrays]
    known = [*inputs_of(session), *outputs]
    unknown = [key for key in arrays if not belongs_to(key, known)]
    if missing or unknown:
        cause = f"holds {unknown[0]}, which the model lacks" if unknown else f"lacks {missing[0]}"
        raise InputError(
            f"{path.name} {cause}. The model's inputs are {_names(inputs)}, and its outputs "
            f"{_names(outputs)}. Name other data in run_model.data, or set run_model.seed."
        )
    return arrays


def _names(arguments: Sequence[Any]) -> str:
    return ", ".join(each.name for each in arguments) or "none"


def _read_protobufs(
    folder: Path, kind: str, arguments: Sequence[Any], others: Sequence[Any] = ()
) -> Arrays:
    """Read a folder's input or output files, matched by the names inside or else by number."""
    import onnx
    from google.protobuf.message import DecodeError
    from onnx import numpy_helper

    readers = {
        "seq": (onnx.SequenceProto, numpy_helper.to_list),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
        "tensor": (onnx.TensorProto, lambda tensor: numpy_helper.to_array(tensor, str(folder))),
    }
    by_name, by_number = {}, {}
    for file in sorted(folder.iterdir()):
        if not (numbered := re.fullmatch(rf"{kind}_([0-9]+)\.pb", file.name)):
            continue
        argument = next(iter(arguments[int(numbered[1]) :]), None)
        form = argument.type.partition("(")[0] if argument else "tensor"
        message_type, to_value = readers.get(form, readers["tensor"])
        try:
            message = message_type.FromString(file.read_bytes())
            value = to_value(message)
        except (DecodeError, TypeError, ValueError) as error:
            raise InputError(f"{folder.name}/{file.name} is no ONNX {form}: {error}") from None
        by_name[message.name] = by_number[argument.name if argument else file.name] = value
    known = {each.name for each in (*arguments, *others)}
    named = len(by_name) == len(by_number) and known.issuperset(by_name)
    return flatten(by_name if named else by_number)


def load(file: Path) -> Arrays:
    try:
        with zipfile.ZipFile(file), np.load(file, allow_pickle=False) as saved:
            return flatten(dict(saved))
    except Exception as error:  # Each layer of the format has errors of its own.
        raise InputError(
            f"{file.name} is no .npz file of plain arrays ({error}). "
            "Save it with numpy.savez(FILE, INPUT_NAME=array)."
        ) from None


def save(file: Path, arrays: Arrays) -> None:
    """Write an `.npz` file. `numpy.savez` refuses an array named `file`, and adds timestamps."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
