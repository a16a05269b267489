"""GoogleTest's filter and its way of printing cases, for tests of other kinds."""

from fnmatch import fnmatchcase

_MARKS = {"passed": "       OK ", "failed": "  FAILED  ", "skipped": "  SKIPPED "}


def selects(cases: str, *names: str) -> bool:
    def fits(patterns: str) -> bool:
        plain = patterns.replace("[", "[[]").split(":")  # Only * and ? are special.
        return any(fnmatchcase(name, pattern) for name in names for pattern in plain)

    wanted, _, unwanted = cases.partition("-")
    return fits(wanted or "*") and not fits(unwanted)


def started(name: str) -> None:
    print(f"[ RUN      ] {name}", flush=True)


def ended(name: str, status: str, seconds: float = 0) -> None:
    print(f"[{_MARKS[status]}] {name} ({round(1000 * seconds)} ms)", flush=True)


def total(count: int) -> None:
    print(f"[==========] {count} tests from 1 test suite ran.", flush=True)
