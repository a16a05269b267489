"""A model's inputs and outputs: read from files, fed, fetched and saved.

All are kept as arrays by name. An item of a sequence is `NAME[0]`, and of a map `NAME[KEY]`.
"""

from __future__ import annotations

import functools
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class InputError(Exception):
    """The inputs do not fit the model. The message names the remedy."""


def flatten(values: Mapping[str, Any]) -> Arrays:
    arrays: Arrays = {}
    for name, value in values.items():
        if isinstance(value, (list, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays.update(flatten({f"{name}[{key}]": item for key, item in items}))
        elif value is not None:
            array = np.asarray(value)
            arrays[name] = _text(array) if array.dtype.kind in "OS" else array
    return arrays


def _text(array: Any) -> Any:
    items = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
    return np.array(items, str).reshape(array.shape)


def belongs_to(key: str, arguments: Sequence[Any]) -> bool:
    """Whether the array `key` is one of a model's inputs or outputs, or an item of one."""
    return any(key == each.name or key.startswith(f"{each.name}[") for each in arguments)


def inputs_of(session: Any) -> list[Any]:
    return [*session.get_inputs(), *session.get_overridable_initializers()]


def dtype_of(argument: Any) -> Any:
    element = re.search(r"tensor\((\w+)\)", argument.type)
    name = element[1] if element else ""
    if not re.fullmatch(r"u?int(8|16|32|64)|float(16)?|double|string|bool", name):
        raise InputError(f"The input {argument.name} is a {argument.type}, which NumPy lacks.")
    return np.dtype(_DTYPES.get(name, name))


def feed(session: Any, arrays: Arrays) -> dict[str, Any]:
    """What `session.run` takes. Numbers are converted, since NumPy's defaults are 64 bits wide."""

    def converted(key: str, argument: Any) -> Any:
        dtype, array = dtype_of(argument), arrays[key]
        result = array.astype(dtype) if (array.dtype.kind == "U") == (dtype.kind == "O") else None
        if result is None or (dtype.kind in "iub" and not np.array_equal(result, array)):
            raise InputError(
                f"The input {key} is a {argument.type}, but its data is {array.dtype}."
            )
        return result

    values = {}
    for argument in inputs_of(session):
        keys = [key for key in arrays if belongs_to(key, [argument])]
        if argument.name in keys:
            values[argument.name] = converted(argument.name, argument)
        elif keys or argument.type.startswith("seq"):
            values[argument.name] = [converted(key, argument) for key in keys]
    return values


def runner(session: Any, arrays: Arrays) -> Callable[[], Any]:
    """A call that runs the model once on `arrays`, and does nothing else: it can be timed."""
    return functools.partial(session.run, None, feed(session, arrays))


def fetch(session: Any, returned: Any) -> Arrays:
    """The outputs in what a call of `runner` returned."""
    return flatten({each.name: returned[index] for index, each in enumerate(session.get_outputs())})


def read(path: Path, session: Any) -> Arrays:
    """The inputs and expected outputs in an `.npz` file or a `test_data_set_N` folder."""
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if path.is_dir():
        arrays = _read_protobufs(path, "input", inputs, session.get_overridable_initializers())
        arrays.update(_read_protobufs(path, "output", outputs))
    else:
        arrays = load(path)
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
    """Files are matched by the names inside them, or else by their numbers."""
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
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file.name} is no .npz file of plain arrays ({error}). "
            "Save it with numpy.savez(FILE, INPUT_NAME=array)."
        ) from None


def save(file: Path, arrays: Arrays) -> None:
    """`numpy.savez` cannot take an array that is named `file`, and stamps the time on each."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
