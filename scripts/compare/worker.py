"""Loads a model on one wheel, and then runs it whenever measure.py gives it a turn.

Each line of output is JSON, and the first says that it has started. The first line of input makes
it load the model, and each later one is a number of seconds to run for. Each gets one answer. With
--profile, a last answer names the profiler's file.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import sessions
import values

SCHEDULER = Path("/proc/thread-self/schedstat")


def waiting_clock() -> Callable[[], int]:
    """Return a clock of the nanoseconds that this thread has spent waiting for a core."""
    if not SCHEDULER.exists():
        return lambda: 0
    file = os.open(SCHEDULER, os.O_RDONLY)
    return lambda: int(os.pread(file, 100, 0).split()[1])


def peak_mib() -> float:
    """Return the most memory that this process has held so far, not counting GPU memory."""
    if sys.platform == "win32":
        import ctypes

        # PROCESS_MEMORY_COUNTERS of a 64-bit process, whose second word is the peak working set.
        counters, this_process = (ctypes.c_uint64 * 9)(), ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return float(counters[1] / 2**20)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def turn(
    run: Callable[[], object], seconds: float, waited: Callable[[], int]
) -> tuple[float, float, int]:
    """Run for `seconds`, at least once. Return the median and total milliseconds, and the count."""
    times: list[int] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        before, start = waited(), time.perf_counter_ns()
        run()
        taken = time.perf_counter_ns() - start - (waited() - before)
        if taken > 0:  # A wait may fall between the readings of the two clocks.
            times.append(taken)
    return statistics.median(times) / 1e6, sum(times) / 1e6, len(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--provider", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--core", type=int, default=0, help="for one thread, the core to run on")
    parser.add_argument("--profile", help="the start of the name of the profiler's file")
    sessions.add_options(parser)
    args = parser.parse_args()
    # The runtime prints to standard output, so the answers get a copy of it to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    options = sessions.options(args)
    options.intra_op_num_threads = args.threads
    # Otherwise this process's threads would spin through the other one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if args.profile:
        options.enable_profiling = True
        options.profile_file_prefix = f"{args.profile}-{os.getpid()}"
    # Waiting for a core is subtracted only if this one thread does all the work.
    alone = args.provider == sessions.CPU and args.threads == 1
    alone &= options.execution_mode == onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    waited = waiting_clock() if alone else lambda: 0
    if alone and hasattr(os, "sched_setaffinity"):
        # Cores differ in speed, by design or by their neighbours' load, so both wheels get one.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[args.core % len(cores)]])

    def answer(value: object) -> None:
        print(json.dumps(value), file=answers)

    providers = [(args.provider, sessions.provider_options(args.provider, args))]
    answer({})
    sys.stdin.readline()
    try:
        before, start = waited(), time.perf_counter_ns()
        # `sessions.load` would turn TF32 off, but users run with it, so it is timed that way.
        session = onnxruntime.InferenceSession(
            args.model, options, providers, disabled_optimizers=set(args.disable_optimizer)
        )
        answer({"load_ms": max(time.perf_counter_ns() - start - (waited() - before), 1) / 1e6})
        once = values.runner(session, values.read(args.data, session))
        for line in sys.stdin:
            times = turn(once, float(line), waited)
            if (used := session.get_providers()[0]) == sessions.CPU != args.provider:
                raise RuntimeError(f"{args.provider} was asked for, but {used} ran.")
            answer({"turn": times, "peak_mib": peak_mib()})
    except Exception as error:  # The runtime's errors have no other base class.
        answer({"error": str(error).strip()})
        return
    if args.profile:
        answer({"profile": session.end_profiling()})


if __name__ == "__main__":
    main()
