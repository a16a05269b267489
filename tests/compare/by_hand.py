"""Measures how often `compare` is right, with the real runtime and the session's own measuring.

    python -m tests.compare.by_hand [SELF_COMPARISONS [SLOWDOWNS [SECONDS]]]

The slowdown is real work: a model of eleven equal layers in place of ten. It stops after SECONDS.
"""

import collections
import dataclasses
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from noxyard.ort.diagnose.compare import Compare
from tests.diagnose.real import SCRIPTS, RealRuntime

sys.path.insert(0, str(SCRIPTS / "run_model"))
sys.path.insert(0, str(SCRIPTS / "compare"))
import pairs


@dataclasses.dataclass(frozen=True)
class WithModel(pairs.Side):
    model: Path = Path()

    def start(self, program, *arguments, **options):
        return super().start(program, self.model, *arguments, **options)


def main(same=50, slower=10, seconds=235):
    end, cfg = time.monotonic() + seconds, Compare()
    found = {"itself": [], "10% slower": []}
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as scratch:
        real = RealRuntime(Path(scratch))
        os.environ.update(PYTHONPATH=str(SCRIPTS / "run_model"), ORT_DISABLE_TELEMETRY="1")
        # A session's environment has its bytecode, so this one gets it too.
        os.environ["PYTHONPYCACHEPREFIX"] = str(real.bytecode)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        base = WithModel("base", real.wheel, model=real.models / "dense.onnx")
        sides = {"itself": base}
        sides["10% slower"] = dataclasses.replace(base, model=real.models / "dense-11.onnx")
        common = ("--provider", "CPUExecutionProvider")
        run = (SCRIPTS / "run_model/run.py", *common, "--dim=batch=32", "--out", scratch)
        assert base.start(*run).wait() == 0
        arguments = [Path(scratch, "data.npz"), *common, "--threads", cfg.threads]
        # Mixed evenly, so that a run that is cut short has some of both.
        order = [(n / same, "itself") for n in range(same)]
        order += [(n / slower, "10% slower") for n in range(slower)]
        for _, kind in sorted(order):
            if (left := end - time.monotonic()) < 4:
                print("The time is up.")
                break
            limits = cfg.min_change, min(cfg.max_seconds, left - 3)
            case = pairs.time_case(base, sides[kind], arguments, *limits, say=str)
            found[kind].append(case)
            print(f"{kind}: {case['verdict']}, {case['ratio']:.3f}, {len(case['rounds'])} rounds")
    print(f"Load average: {load:.1f} before, {os.getloadavg()[0]:.1f} after.")
    for kind, cases in found.items():
        if cases:
            verdicts = dict(collections.Counter(case["verdict"] for case in cases))
            ratio = statistics.median(case["ratio"] for case in cases)
            print(f"Against {kind}, {len(cases)} times: {verdicts}; median ratio {ratio:.3f}")
            for name in cases[0]["costs"]:
                tally = collections.Counter(case["costs"][name]["verdict"] for case in cases)
                print(f"  {name}: {dict(tally)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
