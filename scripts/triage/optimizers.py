"""The second stage of `triage`, which finds the optimizers whose removal cures the fault."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import search
from faults import UNOPTIMISED, Fault, say
from graphs import Piece

# Every transformer runs on any model, and this one is sure to load.
_ANY_MODEL = """
<ir_version: 8, opset_import: ["" : 13]>
any (float[2] x) => (float[2] y) { y = Relu(x) }
"""


def find(fault: Fault, whole: Piece) -> dict[str, Any]:
    """Return `optimizers`, and `together` if only their removal as a set cures it."""
    timed = bool(fault.found["cost"])
    if not (fault.look(whole, UNOPTIMISED) == "sound" if timed else fault.found["optimised_only"]):
        return {}
    bench = fault.bench
    file = bench.save(Piece(onnx.parser.parse_model(_ANY_MODEL), {}))
    names = bench.tested.ask("optimizers", file)
    transformers, rules = names.get("transformers", []), names.get("rules", [])
    tries = 0

    @functools.cache
    def look(disabled: tuple[str, ...]) -> search.Seen:
        nonlocal tries
        say(f"turning optimizers off, try {(tries := tries + 1)}")
        return fault.without(whole, disabled)

    def without(disabled: Sequence[str]) -> search.Seen:
        return look(tuple(disabled))

    def fewest(candidates: list[str], others: list[str]) -> list[str]:
        if not candidates or without([*others, *candidates]) != "sound":
            return []
        return list(search.fewest(candidates, lambda part: without([*others, *part]) == "sound"))

    alone = search.each_that_cures(transformers, without)
    found = alone or fewest(transformers, [])
    plain = [name for name in found if "RuleBased" not in name]
    together = not alone
    if plain != found or not found:  # A rule says more than the transformer that holds it.
        if each := search.each_that_cures(rules, without):
            found, together = [*(plain if alone else []), *each], False
        elif not (alone and plain) and (some := fewest(rules, plain)):
            found, together = [*plain, *some], True
    if found:
        return {
            "optimised_only": True,
            "optimizers": found,
            "together": together and found[1:] != [],
        }
    levels = ("extended", "basic")
    cures = (each for each in levels if fault.look(whole, f"--optimization={each}") == "sound")
    return {"optimised_only": True, "sound_level": next(cures, "disable")}
