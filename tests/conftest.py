"""Which tests run here, and the fixtures that every area shares."""

import functools
import os
import shutil
import socket
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from noxyard.core.run import CI_VARIABLES
from tests.support.desk import Desk
from tests.support.yard import Yard

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LEFT_OUT = "left out, needs "
IN_CI = bool(os.environ.get("CI"))  # The tests themselves do not see the variable.


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run only the slow real runs")
    parser.addoption(
        "--without",
        action="append",
        default=[],
        metavar="NEED",
        help="in CI, leave out the tests that need this instead of failing them ('all' for any)",
    )


def pytest_collection_modifyitems(config, items):
    slow = config.getoption("--slow")
    other = [item for item in items if bool(item.get_closest_marker("slow")) != slow]
    config.hook.pytest_deselected(items=other)
    items[:] = [item for item in items if item not in other]
    for item in items:
        if slow and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(1500))


@functools.cache
def available(need):
    if need == "docker":
        import docker

        try:
            return docker.from_env(timeout=20).ping()
        except Exception:
            return False
    if need == "ort-source":
        return Path(os.environ.get("TESTBED_ORT_SOURCE", ""), "VERSION_NUMBER").is_file()
    if need == "root":
        return getattr(os, "geteuid", lambda: None)() == 0
    if need == "network":
        try:
            return bool(socket.getaddrinfo("pypi.org", 443))
        except OSError:
            return "HTTPS_PROXY" in map(str.upper, os.environ)
    return shutil.which(need) is not None


def pytest_runtest_setup(item):
    excused = item.config.getoption("--without")
    for need in (need for mark in item.iter_markers("needs") for need in mark.args):
        if need == "posix":
            if os.name != "posix":
                pytest.skip(LEFT_OUT + "Linux or macOS")
        elif need in excused or not available(need):
            if IN_CI and not {need, "all"} & set(excused):
                pytest.fail(f"CI must provide {need}; .ci/run sets it up.", pytrace=False)
            pytest.skip(LEFT_OUT + need)


def pytest_terminal_summary(terminalreporter):
    left_out = {}
    for report in terminalreporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        left_out.setdefault(reason, Counter())[report.nodeid.split("::")[0]] += 1
    for reason, files in left_out.items():
        listed = ", ".join(f"{file} ({count})" for file, count in sorted(files.items()))
        terminalreporter.write_line(f"{files.total()} {reason}: {listed}")


@pytest.fixture(autouse=True, scope="session")
def outside_ci():
    """Tests and fixtures of every scope see a developer's desk, wherever they run."""
    with pytest.MonkeyPatch.context() as patch:
        for name in (*CI_VARIABLES, "GITHUB_STEP_SUMMARY", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def yard(tmp_path):
    """An empty project with every built-in session, and a cache of its own."""
    return Yard(tmp_path / "project", tmp_path / "cache")


@pytest.fixture
def desk(tmp_path):
    """A project whose pipelines run in the test's own process."""
    return Desk(tmp_path)


@pytest.fixture
def warm_yard(tmp_path):
    """The same, on a cache that tests share, so that environments and models are made once."""
    import platformdirs

    cache = os.environ.get("TESTBED_CACHE") or platformdirs.user_cache_dir("noxyard-tests")
    return Yard(tmp_path / "project", Path(cache))


@pytest.fixture(scope="session")
def ort_source():
    """The real ONNX Runtime 1.21.0 source. Use with `needs("ort-source")`; never write to it."""
    return Path(os.environ["TESTBED_ORT_SOURCE"])
