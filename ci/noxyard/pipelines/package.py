"""Build the wheels of a release."""

from __future__ import annotations

from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.ort.build.settings import Build
from noxyard.ort.release import matrix
from noxyard.ort.release.leg import add_leg
from noxyard.ort.release.settings import Package
from noxyard.ort.suites import OrtTests


@pipeline(Package(), runner="docker", also_reads=(Build, OrtTests))
def package(plan: Plan, cfg: Package) -> None:
    """Build and smoke-test the release wheels."""
    plan.use_shared_cache = cfg.remote_cache
    version, why = matrix.release_version(plan)
    plan.note(why)
    chosen = matrix.Matrix.of(cfg, plan.facts, version)
    targets = list(dict.fromkeys(leg.target for leg in chosen.legs))
    if elsewhere := [each.name for each in targets if not matrix.runs_on(each, plan.facts)]:
        plan.lack(
            f"This machine cannot build the enabled legs of {', '.join(elsewhere)}.",
            "Leave them out with package.this_machine_only=true, package.legs or package.enable_*.",
        )

    nightly = matrix.build_number(cfg, plan.facts)
    for leg in chosen.legs:
        add_leg(plan, leg, cfg, version, nightly)

    for sentence in chosen.left_out:
        plan.note(sentence)
    if any(each.os != "linux" for each in targets):
        plan.note(f"package.cmake_build_type ({cfg.cmake_build_type}) applies to Linux legs only.")
    if untested := [each.name for each in targets if each.provider != "cpu"]:
        plan.note(
            f"{', '.join(untested)}: the smoke test uses the CPU only. "
            "Run nox -s smoke with smoke.provider on a machine that has the hardware."
        )
    if changed := _departures(cfg, plan.settings(Build)):
        plan.note(f"These settings change what the matrix builds: {', '.join(changed)}.")


def _departures(cfg: Package, build: Build) -> list[str]:
    """Return the settings that change the build, so that none shapes a release unnoticed."""
    names = [n for n in ("deps", "args", "defines") if getattr(build, n) != getattr(Build(), n)]
    own = [name for name in ("without_flags", "targets") if getattr(cfg, name)]
    return [*(f"build.{name}" for name in names), *(f"package.{name}" for name in own)]
