"""How often the verdicts are wrong: `python -m tests.bench.simulation [TRIALS]`."""

import random
import sys
from collections import Counter

from noxyard.ort.bench.compare import compare
from tests.bench.histories import grid, in_memory, noisy

CASES = grid(24)


def verdicts(runs):
    return {finding.case: finding.verdict for finding in compare(in_memory(runs)).findings}


def simulate(trials, seed=6, noise=0.02, earlier=20, slowdown=1.15):
    """The shares of clean runs that report anything, of slowdowns that are caught, and of
    verdicts that change when a wild run joins the history."""
    chance, count = random.Random(seed), Counter()
    for _ in range(trials):
        *history, clean = noisy(chance, CASES, earlier + 1, noise)
        count["alarms"] += set(verdicts([*history, clean]).values()) != {"unchanged"}

        slowed = chance.sample(list(CASES), len(CASES) // 2)
        newest = {**clean, **{case: round(clean[case] * slowdown, 2) for case in slowed}}
        calm = verdicts([*history, newest])
        count["caught"] += sum(calm[case] == "regressed" for case in slowed) / len(slowed)

        factor = chance.choice([0.1, 0.5, 1.5, 3, 100])
        wild = {case: level * factor for case, level in CASES.items()}
        history.insert(chance.randrange(earlier + 1), wild)
        shaken = verdicts([*history, newest])
        count["changed"] += sum(calm[case] != shaken[case] for case in CASES) / len(CASES)
    return {name: count[name] / trials for name in ("alarms", "caught", "changed")}


if __name__ == "__main__":
    for name, share in simulate(int(sys.argv[1]) if sys.argv[1:] else 2000).items():
        print(f"{name}: {share:.3%}")
