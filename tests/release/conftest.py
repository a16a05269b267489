"""A release of three small wheels, and the check that judges it."""

from types import SimpleNamespace

import pytest

from noxyard.ort.release.check import Wanted, check_release
from noxyard.ort.release.wheel import WheelRules
from tests.release.wheels import LEGS, PLATFORMS, describe, make_wheel


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist"


@pytest.fixture
def wheels(dist):
    return {name: describe(make_wheel(dist / name, tag)) for name, tag in PLATFORMS.items()}


@pytest.fixture
def ctx(tmp_path):
    (tmp_path / "out").mkdir()
    warnings = []
    quiet = {
        "log": lambda line: None,
        "sleep": lambda seconds: None,
        "progress": lambda done, total: None,
    }
    return SimpleNamespace(out=tmp_path / "out", warn=warnings.append, warnings=warnings, **quiet)


@pytest.fixture
def check(ctx, dist):
    return lambda **more: check_release(ctx, [dist], Wanted(LEGS, WheelRules(1), "2_28", **more))


@pytest.fixture
def findings(check, ctx):
    def findings(**more):
        verdict = check(**more)
        assert not verdict.passed
        assert not list(ctx.out.iterdir())
        return [f"{check}: {text}" for _, check, text, _ in verdict.table.rows]

    return findings
