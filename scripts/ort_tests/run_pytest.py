"""Runs a file or folder of Python tests, with GoogleTest's filter and its way of printing cases.

One gate then reads both kinds of test, and names the case in which native code crashed.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import gtest_style
import pytest

TRACEBACK_LINES = 25


def name_of(node_id: str) -> str:
    """`Class.test`, or `module.test` for a plain function."""
    file, *inside = node_id.split("::")
    return ".".join(inside if len(inside) > 1 else [Path(file).stem, *inside])


class GoogleTestStyle:
    def __init__(self, cases: str) -> None:
        self.cases = cases
        self.reports: list[Any] = []
        self.count = 0

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item
            for item in items
            if gtest_style.selects(self.cases, name_of(item.nodeid), item.path.stem)
        ]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:  # A file that cannot be imported is one failed case.
            self.pytest_runtest_logstart(report.nodeid)
            self.reports.append(report)
            self.pytest_runtest_logfinish(report.nodeid)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.reports = []
        gtest_style.started(name_of(nodeid))

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        return "", "", ""

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        failed = [each for each in self.reports if each.failed]
        skipped = [each for each in self.reports if each.skipped]
        for report in failed[:1]:
            if crash := getattr(report.longrepr, "reprcrash", None):
                print(crash.message.partition("\n")[0])
            print(*report.longreprtext.splitlines()[-TRACEBACK_LINES:], sep="\n")
        for report in skipped[:1]:
            print(report.longrepr[2] if isinstance(report.longrepr, tuple) else "Expected to fail.")
        status = "failed" if failed else "skipped" if skipped else "passed"
        took = sum(getattr(each, "duration", 0) for each in self.reports)
        gtest_style.ended(name_of(nodeid), status, took)
        self.count += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--filter", required=True)
    args = parser.parse_args()

    folder = args.suite if args.suite.is_dir() else args.suite.parent
    sys.path[0] = str(folder)  # The tests import their helpers by plain names.
    style = GoogleTestStyle(args.filter)
    options = ["-qq", "--capture=no", "--tb=short", "--no-summary", "-p", "no:cacheprovider"]
    options += ["--continue-on-collection-errors", f"--rootdir={folder.parent}"]
    status = pytest.main([str(args.suite), *options], plugins=[style])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        status = pytest.ExitCode.OK  # The gate counts the cases of all suites together.
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        gtest_style.total(style.count)
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
