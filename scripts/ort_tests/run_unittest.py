"""Runs a script or a folder as build.py does, and prints its unittest cases as GoogleTest would.

Some scripts make their cases only when they are the main program, so pytest would find none.
"""

from __future__ import annotations

import argparse
import runpy
import sys
import time
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gtest_style

TRACEBACK_LINES = 25


def name_of(test: unittest.TestCase) -> str:
    """`Class.test`, as under pytest."""
    return ".".join(test.id().split(".")[-2:])


def flat(suite: Any) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from flat(each) if isinstance(each, unittest.TestSuite) else [each]


class Result(unittest.TestResult):
    began, told = 0.0, (0, 0, 0, 0)

    def startTest(self, test: unittest.TestCase) -> None:
        self.tell("setUpOrTearDown", of_fixture=True)
        super().startTest(test)
        gtest_style.started(name_of(test))
        self.began = time.monotonic()

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        self.tell(name_of(test))

    def tell(self, name: str, *, of_fixture: bool = False) -> None:
        """Print what has happened since the last call. Between cases, it is a fixture's doing."""
        surprises = [(each, "It was expected to fail.") for each in self.unexpectedSuccesses]
        kinds = (self.errors, self.failures, surprises, self.skipped)
        *failed, skipped = (each[count:] for each, count in zip(kinds, self.told, strict=True))
        self.told = (len(self.errors), len(self.failures), len(surprises), len(self.skipped))
        news = [*(each for kind in failed for each in kind), *skipped]
        if of_fixture:
            if not news:
                return
            gtest_style.started(name)
            self.began = time.monotonic()
        for _, text in news[:1]:
            lines = text.strip().splitlines()
            print(*lines[-1:], *lines[-TRACEBACK_LINES:-1], sep="\n")
        status = "failed" if any(failed) else "skipped" if skipped else "passed"
        gtest_style.ended(name, status, time.monotonic() - self.began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", required=True)
    parser.add_argument("suite", type=Path)
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    args, result = parser.parse_args(), Result()

    def run(_: object, suite: unittest.TestSuite) -> Result:
        unittest.TestSuite(
            test
            for test in flat(suite)
            if gtest_style.selects(args.filter, name_of(test), args.suite.stem)
        ).run(result)
        result.tell("setUpOrTearDown", of_fixture=True)
        return result

    unittest.TextTestRunner.run = run  # type: ignore[assignment,method-assign]
    sys.path[0] = str(args.suite if args.suite.is_dir() else args.suite.parent)
    sys.argv = [str(args.suite), *args.rest]
    try:
        if args.suite.is_dir():
            unittest.main(None, argv=["unittest", "discover", "-s", str(args.suite)])
        else:
            runpy.run_path(str(args.suite), run_name="__main__")
    except SystemExit as stop:
        # From Python 3.12, unittest exits with 5 when the filter left it no case.
        if stop.code not in (None, 0, 5) and result.wasSuccessful():
            raise
    gtest_style.total(result.testsRun)
    return int(not result.wasSuccessful())


if __name__ == "__main__":
    sys.exit(main())
