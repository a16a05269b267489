"""Makes seeded random inputs for a model that comes without data."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from values import Arrays, InputError, dtype_of, nearest

MOST_SEEDED_VALUES = 2**31
SIGNS = {"positive": (0, 1), "negative": (-1, 0), "mixed": (-1, 1)}
"""The name of each set of inputs, with the range of its floats. `compare` times the first."""


class Sizes(NamedTuple):
    """The default sizes of the dimensions that neither the model nor the user has fixed."""

    batch: int
    channels: int
    side: int
    length: int


SIZES = (Sizes(2, 3, 64, 16), Sizes(1, 3, 224, 16), Sizes(2, 2, 2, 2), Sizes(1, 1, 1, 1))
"""The sizes to try, in order. A model may accept fewer sizes than its inputs declare."""


def add_options(parser: argparse.ArgumentParser) -> None:
    def by_name(kind: type) -> Any:
        def parse(text: str) -> tuple[str, list[Any]]:
            name, _, numbers = text.rpartition("=")
            return name, [kind(each) for each in numbers.split(",") if each]

        return parse

    parser.add_argument("--seed", type=int, default=0)
    kinds = {"dim": int, "shape": int, "range": float, "value": float, "table": int}
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=by_name(kind), action="append", default=[])


def choices(session: Any, args: argparse.Namespace) -> Iterator[dict[str, Arrays]]:
    """Yield the sets of inputs for each of `SIZES`, by name. Duplicates are left out."""
    inputs = session.get_inputs()
    symbols = {size for each in inputs for size in each.shape if isinstance(size, str)}
    _check_names("dims", dict(args.dim), sorted(symbols), "symbolic dimensions")
    for setting in ("shape", "range", "value"):
        names = [each.name for each in inputs]
        _check_names(f"{setting}s", dict(getattr(args, setting)), names, "inputs")
    inputs = [each for each in inputs if not each.type.startswith("optional")]
    signed = any(dtype_of(each).kind == "f" or dtype_of(each) == np.int8 for each in inputs)
    earlier: list[Arrays] = []
    for sizes in SIZES:
        dims = {name: size for name, (size,) in args.dim}
        shapes = _shapes(inputs, sizes, dims, dict(args.shape))
        random, sets = np.random.default_rng(args.seed), dict[str, Arrays]()
        for number, sign in enumerate(SIGNS, 1):
            arrays = {}
            for each in inputs:
                key = f"{each.name}[0]" if each.type.startswith("seq") else each.name
                length = _length(inputs, shapes, sizes)
                arrays[key] = _drawn(each, shapes[each.name], sign, length, random, args)
            if not any(_same(arrays, other) for other in sets.values()):
                sets[sign if signed else f"seeded {number}"] = arrays
        first = next(iter(sets.values()))
        if not any(_same(first, other) for other in earlier):
            earlier.append(first)
            yield sets


def _same(one: Arrays, other: Arrays) -> bool:
    return all(np.array_equal(array, other[name]) for name, array in one.items())


def _check_names(setting: str, given: Mapping[str, Any], known: list[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"run_model.{setting} names {unknown[0]}, but the model's {what} are: "
            f"{', '.join(known) or 'none'}."
        )


def _shapes(
    inputs: Sequence[Any], sizes: Sizes, dims: dict[str, int], given: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """Return each input's shape. A symbolic dimension has the same size in all inputs."""

    def size_of(symbol: Any, axis: int, rank: int) -> int:
        if isinstance(symbol, int):
            return symbol
        if symbol in dims:
            return dims[symbol]
        name = (symbol or "").lower()
        if "+" in name:  # Exporters write a decoder's mask as `past_length + 1`.
            terms = map(str.strip, symbol.split("+"))
            size = sum(int(t) if t.isdigit() else size_of(t, axis, rank) for t in terms)
        elif "total" in name and sizes.length > 1:  # The past and the new tokens.
            size = 2 * sizes.length
        elif re.search("seq|len|time", name):
            size = sizes.length
        elif "batch" in name or (axis == 0 and rank > 1):
            size = sizes.batch
        elif rank == 4:
            size = sizes.channels if "chan" in name or axis == 1 else sizes.side
        else:
            size = sizes.length
        return dims.setdefault(symbol, size) if symbol else size

    for each in inputs:
        for symbol, size in zip(each.shape, given.get(each.name, ()), strict=False):
            if isinstance(symbol, str):
                dims.setdefault(symbol, size)
    shapes = {}
    for each in inputs:
        own = [size_of(symbol, axis, len(each.shape)) for axis, symbol in enumerate(each.shape)]
        shape = shapes[each.name] = tuple(given.get(each.name, own))
        if math.prod(shape) > MOST_SEEDED_VALUES:
            raise InputError(f"The input {each.name} of {list(shape)} is too large to seed.")
    return shapes


def _length(inputs: Sequence[Any], shapes: Mapping[str, tuple[int, ...]], sizes: Sizes) -> int:
    """Return the value for an input that holds lengths: the largest input's sequence length."""
    largest = max(inputs, key=lambda each: math.prod(shapes[each.name]))
    shape = shapes[largest.name]
    named = zip(largest.shape, shape, strict=False)
    found = [size for symbol, size in named if re.search("seq|len|time", str(symbol).lower())]
    return min(found or [sizes.length, *(size for size in shape if size > sizes.batch)])


def _drawn(
    argument: Any,
    shape: tuple[int, ...],
    sign: str,
    length: int,
    random: Any,
    args: argparse.Namespace,
) -> Any:
    name, dtype = argument.name, dtype_of(argument)
    text, whole = dtype.kind == "O", dtype.kind in "iubO"
    if (value := dict(args.value).get(name)) is not None:
        if len(value) not in (1, math.prod(shape)):
            raise InputError(
                f"run_model.values gives {name} {len(value)} values, but its shape is "
                f"{list(shape)}. Give one value or all, or set run_model.shapes."
            )
        drawn = np.full(shape, value[0]) if len(value) == 1 else np.reshape(value, shape)
    elif limits := dict(args.range).get(name):
        low, high = limits
        if whole and math.ceil(low) > high:
            raise InputError(f"run_model.ranges gives {name} no whole number.")
        drawn = (
            random.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
            if whole
            else random.uniform(low, high, shape)
        )
    elif dtype.kind in "iu" and (rows := dict(args.table).get(name)):
        drawn = random.integers(0, min(rows[0], np.iinfo(dtype).max + 1), shape)
    elif "mask" in name.lower() and not text:
        drawn = np.ones(shape)
    elif not whole:
        low, high = SIGNS[sign]
        drawn = low + (high - low) * random.random(shape, np.float32)
    elif dtype in (np.int8, np.uint8):  # Pixels or quantised numbers.
        low, high = (128 * each for each in SIGNS[sign]) if dtype == np.int8 else (0, 256)
        drawn = random.integers(low, high, shape)
    elif dtype.kind in "iu" and re.search(r"(?<![a-z])(seq)?len(gth)?s?(?![a-z])", name.lower()):
        drawn = np.full(shape, length)
    else:  # They are mostly indices, into a table whose size is unknown.
        drawn = random.integers(0, 2, shape)
    drawn = nearest(drawn, argument)
    with np.errstate(all="ignore"):
        array = np.asarray(drawn).astype(str if text else dtype)
    if whole and not text and not np.array_equal(array, drawn):
        raise InputError(f"The input {name} is a {argument.type}, which cannot hold its values.")
    return array
