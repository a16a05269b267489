"""Judges an output against the expected one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

TOP_K = 5
NOISE_ALLOWED = 3
"""An output may be off by this many times its own noise, both on average and at worst."""
ROUNDING_AT_MOST = 0.25
"""The share of an output's root mean square that rounding may ever excuse."""


class Noise(NamedTuple):
    """The distance between two arrays, as the root mean square and the largest difference."""

    typical: float
    largest: float


def _wide(array: Any) -> Any:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def spread(one: Any, other: Any) -> Noise:
    """Return the distance between two arrays, over the elements that are finite in both."""
    with np.errstate(all="ignore"):
        gaps = np.abs(_wide(one) - _wide(other)).ravel()
        gaps = gaps[np.isfinite(gaps)]
        if not (largest := float(gaps.max(initial=0))):
            return Noise(0.0, 0.0)
        return Noise(largest * float(np.sqrt(np.mean((gaps / largest) ** 2))), largest)


def default_atol(expected: Any, half: bool) -> float:
    """Return a tolerance that scales with the values, so that zeros never pass for small ones."""
    sizes = np.abs(expected[np.isfinite(expected)])
    if not sizes.size:
        return 0.0
    usual = 1e-2 if half else 1e-4 * float(np.clip(np.median(sizes), 1, 100))
    return min(usual, max(float(sizes.max()) * (1e-1 if half else 1e-2), 1e-6))


def difference(
    found: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    half: bool = False,
) -> tuple[float, str]:
    """Return the largest finite difference, and how `found` is wrong, or "" if it is right.

    `half` says that `found` has no more precision than float16, whatever type it is kept in.
    """
    if found is None or expected is None:
        return 0.0, "it is missing" if found is None else "it was not expected"
    if found.shape != expected.shape:
        return 0.0, f"its shape is {list(found.shape)}, not {list(expected.shape)}"
    if (found.dtype.kind == "c") != (expected.dtype.kind == "c"):
        return 0.0, f"its type is {found.dtype}, not {expected.dtype}"
    if "U" in (found.dtype.kind, expected.dtype.kind):
        right, largest = found.astype(str) == expected.astype(str), 0.0
    elif found.dtype.kind in "fc":
        ours, theirs, half = _wide(found), _wide(expected), half or found.dtype == np.float16
        relative = rtol if rtol is not None else 1e-2 if half else 1e-3
        absolute = atol if atol is not None else default_atol(theirs, half)
        with np.errstate(all="ignore"):
            right = np.isclose(ours, theirs, relative, absolute, equal_nan=True)
        largest = spread(ours, theirs).largest
    else:
        right, largest = found == expected, spread(found, expected).largest
    wrong = np.flatnonzero(~np.asarray(right))
    if not wrong.size:
        return largest, ""
    worst = wrong[0]
    if "U" not in (found.dtype.kind, expected.dtype.kind):
        with np.errstate(all="ignore"):
            worst = wrong[np.argmax(np.abs(_wide(found) - _wide(expected)).ravel()[wrong])]
    place = [int(each) for each in np.unravel_index(worst, found.shape or (1,))]
    example = f"{place} is {found.flat[worst]!s}, not {expected.flat[worst]!s}"
    return largest, f"{wrong.size} of {found.size} values; {example}"


def comparable(found: Any, expected: Any) -> bool:
    """Return whether both are arrays of real numbers with the same shape."""
    both = found is not None and expected is not None and found.shape == expected.shape
    return both and not {found.dtype.kind, expected.dtype.kind} & set("Uc")


def resized(found: Any, expected: Any) -> bool:
    return found is not None and expected is not None and found.shape != expected.shape


def within(noise: Noise, found: Any, expected: Any) -> bool:
    """Return whether `noise` explains how two arrays differ. It never explains NaN or infinity."""
    ours, theirs = _wide(found), _wide(expected)
    special = ~(np.isfinite(ours) & np.isfinite(theirs))
    gap = spread(ours, theirs)
    return (
        np.array_equal(ours[special], theirs[special], equal_nan=True)
        and gap.typical <= NOISE_ALLOWED * noise.typical
        and gap.largest <= NOISE_ALLOWED * noise.largest
    )


def drowned(noise: Noise, found: Any, expected: Any) -> bool:
    """Return whether rounding noise is too large to tell a correct output from a wrong one."""
    size = spread(expected, np.zeros_like(expected)).typical
    zeros_would_pass = NOISE_ALLOWED * noise.typical >= size
    return zeros_would_pass or spread(found, expected).typical > ROUNDING_AT_MOST * size


def agreement(found: Any, expected: Any) -> dict[str, float]:
    """Return the cosine similarity and the top-k agreement on the last axis, for display only.

    They decide nothing, since a real fault can have a better cosine than sound rounding.
    """
    if not comparable(found, expected) or found.dtype.kind != "f" or found.size < 2:
        return {}
    ours, theirs = (np.nan_to_num(_wide(each), posinf=0, neginf=0) for each in (found, expected))
    numbers = {}
    with np.errstate(all="ignore"):
        cosine = np.vdot(ours, theirs) / (np.linalg.norm(ours) * np.linalg.norm(theirs))
    if np.isfinite(cosine):
        numbers["cosine"] = float(cosine)
    if k := min(TOP_K, found.shape[-1] // 2):
        chosen = np.argpartition(ours, -k)[..., -k:]
        least = np.partition(theirs, -k)[..., [-k]]  # Ties all count as among the top.
        numbers["top_k"] = float(np.mean(np.take_along_axis(theirs, chosen, -1) >= least))
    return numbers
