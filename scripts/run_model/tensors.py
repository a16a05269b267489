"""Seeds a model's inputs, and compares its outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from values import Arrays, InputError, dtype_of

MOST_SEEDED_VALUES = 2**31


def seeded(
    session: Any, seed: int, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> Arrays:
    """Numbers in [0, 1), and integers that are 0 or 1: nearly every operator accepts those."""
    inputs = session.get_inputs()
    symbols = {size for each in inputs for size in each.shape if isinstance(size, str)}
    _check_names("dims", dims, sorted(symbols), "symbolic dimensions")
    _check_names("shapes", shapes, [each.name for each in inputs], "inputs")
    random, arrays = np.random.default_rng(seed), {}
    for each in inputs:
        if each.type.startswith("optional"):
            continue
        sizes = [size if isinstance(size, int) else dims.get(size, 1) for size in each.shape]
        shape, dtype = tuple(shapes.get(each.name, sizes)), dtype_of(each)
        if math.prod(shape) > MOST_SEEDED_VALUES:
            raise InputError(f"The input {each.name} of {list(shape)} is too large to seed.")
        value: Any
        if "mask" in each.name.lower() and dtype.kind != "O":
            value = np.ones(shape, dtype)
        elif dtype.kind == "f":
            value = np.asarray(random.random(shape, np.float32), dtype)
        else:
            value = np.asarray(random.integers(0, 2, shape)).astype(str if dtype == "O" else dtype)
        arrays[f"{each.name}[0]" if each.type.startswith("seq") else each.name] = value
    return arrays


def _check_names(setting: str, given: Mapping[str, Any], known: list[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"run_model.{setting} names {unknown[0]}, but the model's {what} are: "
            f"{', '.join(known) or 'none'}."
        )


def difference(
    found: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> tuple[float, str]:
    """The largest finite difference, and how `found` is wrong, or "" if it is right."""
    if found is None or expected is None:
        return 0.0, "it is missing" if found is None else "it was not expected"
    if found.shape != expected.shape:
        return 0.0, f"its shape is {list(found.shape)}, not {list(expected.shape)}"
    if "U" in (found.dtype.kind, expected.dtype.kind):
        right, largest = found.astype(str) == expected.astype(str), 0.0
    else:
        with np.errstate(all="ignore"):
            ours, theirs = found.astype(np.float64), expected.astype(np.float64)
            gaps = np.asarray(np.abs(ours - theirs))
            largest = float(gaps.max(where=np.isfinite(gaps), initial=0))
            half = found.dtype == np.float16
            relative = rtol if rtol is not None else 1e-2 if half else 1e-3
            absolute = atol if atol is not None else 1e-2 if half else 1e-4
            close = np.isclose(ours, theirs, relative, absolute, equal_nan=True)
        right = close if found.dtype.kind == "f" else found == expected
    wrong = np.flatnonzero(~np.asarray(right))
    if not wrong.size:
        return largest, ""
    place = [int(each) for each in np.unravel_index(wrong[0], found.shape or (1,))]
    example = f"{place} is {found.flat[wrong[0]]!s}, not {expected.flat[wrong[0]]!s}"
    return largest, f"{wrong.size} of {found.size} values; {example}"
