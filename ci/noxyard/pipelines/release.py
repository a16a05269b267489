"""The sessions of a release: build its wheels, check them, and publish them."""

from __future__ import annotations

import hashlib

from noxyard.catalog import nox_call
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, Secret, script
from noxyard.core.steps import StepOptions
from noxyard.errors import NotReplayable
from noxyard.ort.builds.settings import Build
from noxyard.ort.release import matrix
from noxyard.ort.release.approvals import SUMS_FILE, sums_text
from noxyard.ort.release.leg import add_leg
from noxyard.ort.release.settings import Package, Release
from noxyard.ort.release.steps import (
    OWN_PYTHON,
    PASSWORD,
    TWINE,
    ReleaseSteps,
    index_matches,
    warn_of_limits,
)
from noxyard.ort.suites import OrtTests

SIGNER = "pypi-attestations==0.0.31"
# GitHub gives a job these two when it has the permission `id-token: write`.
OIDC_URL, OIDC_TOKEN = "ACTIONS_ID_TOKEN_REQUEST_URL", "ACTIONS_ID_TOKEN_REQUEST_TOKEN"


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
            f"Run {nox_call('smoke')} with smoke.provider on a machine that has the hardware."
        )
    if changed := _changed_build_settings(cfg, plan.settings(Build)):
        plan.note(f"These settings change what the matrix builds: {', '.join(changed)}.")


def _changed_build_settings(cfg: Package, build: Build) -> list[str]:
    """Return the settings that change the build, so that none shapes a release unnoticed."""
    shaping = ("deps", "args", "without_flags", "defines", "env", "telemetry")
    names = [n for n in shaping if getattr(build, n) != getattr(Build(), n)]
    own = [name for name in ("without_flags", "targets") if getattr(cfg, name)]
    return [*(f"build.{name}" for name in names), *(f"package.{name}" for name in own)]


@pipeline(Release(), also_reads=(Package,))
def release_check(plan: Plan, cfg: Release) -> None:
    """Check that the release wheels are whole and sound."""
    release = ReleaseSteps(plan, cfg)
    if replay := plan.inputs.replay:  # A replay may have untrusted settings and an old checkout.
        plan.note(f"{replay} neither approves a release nor withdraws an approval.")
        release.check()
    else:
        plan.artifact("release", release.approve().out)


@pipeline(Release(), also_reads=(Package,))
def publish(plan: Plan, cfg: Release) -> None:
    """Upload the wheels that release_check approved."""
    if replay := plan.inputs.replay:
        raise NotReplayable(
            f"{replay} never publishes.", f"{nox_call('release_check')} makes its checks."
        )
    _require_access(plan, cfg)
    release = ReleaseSteps(plan, cfg)
    approved = release.approved()
    checked = release.check(approved)

    sums, program = checked.out / SUMS_FILE, script("release/upload.py")
    where: list[Arg] = [
        *("--repository-url", cfg.repository_url or "<release.repository_url>"),
        *("--index-url", cfg.simple_url if cfg.repository_url else "<release.index_url>"),
        *("--sums", sums, "--output", OUT),
        *(["--trusted-publishing"] if cfg.trusted_publishing else []),
    ]
    options = StepOptions(
        env={OIDC_TOKEN: Secret(OIDC_TOKEN, optional=True)} if cfg.trusted_publishing else PASSWORD,
        remember=False,
        timeout_s=4 * 3600 + cfg.index_wait_s,
    )
    files = [plan.folder(release.wheels[name]) for name in sorted(release.wheels)]
    # With --only, the sums may be left from an earlier approval, so the upload checks their digest.
    sending: list[Arg] = [
        "--approved",
        hashlib.sha256(sums_text(approved).encode()).hexdigest(),
    ]
    if cfg.attestations:
        twine = plan.environment("signer", OWN_PYTHON, [TWINE, SIGNER])
        sending.append("--attestations")
    else:
        twine = release.twine()
    if cfg.goes_to_pypi:
        options["publishes"] = False
        limits = twine.run("limits", program, "limits", *where, *files, **options)
        found = limits.out / "limits.json"
        options["after"] = [plan.call("warn", warn_of_limits, found, remember=False)]
    options["publishes"] = True
    upload = twine.run("upload", program, "upload", *sending, *where, *files, **options)
    if cfg.attestations:
        plan.artifact("attestations", upload.out)

    options["after"], options["publishes"] = [upload], False
    wait = ("--wait", f"{cfg.index_wait_s:g}")
    listed = twine.run("list", program, "verify", *where, *wait, **options)
    plan.gate("index", index_matches, sums, upload.out / "upload.json", listed.out / "verify.json")


def _require_access(plan: Plan, cfg: Release) -> None:
    if not cfg.repository_url:
        plan.lack(
            "There is no index to publish to.",
            "Set release.repository_url, such as https://upload.pypi.org/legacy/.",
        )
    if cfg.attestations and not cfg.trusted_publishing:
        plan.lack(
            "An index takes attestations only from a trusted publisher.",
            "Set release.trusted_publishing=true, or release.attestations=false.",
        )
    has_identity = plan.facts.variable("GITHUB_ACTIONS") and plan.facts.variable(OIDC_URL)
    if cfg.trusted_publishing and not has_identity:
        plan.lack(
            "Trusted publishing needs the OIDC token of a GitHub Actions job, and there is none.",
            "Give the job the permission id-token: write, or set release.trusted_publishing=false.",
        )
