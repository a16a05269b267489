"""Adds the steps that check a release to a plan."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from noxyard.catalog import nox_call
from noxyard.core.files import read_own_json
from noxyard.core.plan import Environment, Plan
from noxyard.core.references import OUT, Ref, Secret, Unkeyed, script
from noxyard.core.steps import Step
from noxyard.core.verdict import Context, Table, Verdict
from noxyard.errors import NoxyardError
from noxyard.ort.release import check, matrix, previous
from noxyard.ort.release.approvals import Approvals, find_sums, left_by_publish, read_sums, suspend
from noxyard.ort.release.findings import abridged
from noxyard.ort.release.matrix import Leg, common_version, find_wheels, leg_of
from noxyard.ort.release.settings import PYPI, Package, Release, is_version
from noxyard.ort.release.wheel import WheelRules
from noxyard.ort.releases import DEPS_FILE, ONNXRUNTIME
from noxyard.ort.wheels import WheelName

TWINE = "twine==7.0.0"
OWN_PYTHON = f"3.{sys.version_info.minor}"  # This Python is sure to be installed.
PASSWORD = {"TWINE_PASSWORD": Secret("TWINE_PASSWORD", optional=True)}


class ReleaseSteps:
    """Finds the wheels that the settings point to, and adds the steps that check them."""

    def __init__(self, plan: Plan, cfg: Release) -> None:
        self.plan, self.cfg, self.package = plan, cfg, plan.settings(Package)
        self.artifacts = plan.inputs.workdir / "artifacts"
        # Legs of older versions may still lie in the work folder.
        last = sorted(self.artifacts.glob("wheel-*"), key=lambda each: each.stat().st_mtime)[-1:]
        self.version, why = matrix.release_version(plan, last)
        self.matrix = matrix.Matrix.of(self.package, plan.facts, self.version)
        plan.note(why)
        for sentence in self.matrix.left_out:
            plan.note(f"This is not the whole release: {sentence}")
        self.folders = self._folders()
        self.wheels = {path.name: path for each in self.folders for path in find_wheels(each)}
        self.lacking = self._lacking()
        self.approvals = Approvals(plan.inputs.workdir)

    def approve(self) -> Step:
        """Add the check that approves the wheels, or withdraws their approval."""
        places = [self.plan.folder(folder) for folder in self.folders]
        arguments = (Unkeyed(self.approvals), places, sorted(self.approvals.withdrawn()))
        self.plan.guard(self.plan.call("suspend", suspend, *arguments, remember=False))
        if self.lacking:
            self.plan.note(
                f"{self._partial()} publish needs these settings and release.partial=true."
            )
        return self.check(approvals=self.approvals)

    def approved(self) -> dict[str, str]:
        """Return the digests of the wheels that may be published. Fail preflight if none may."""
        plan, cfg = self.plan, self.cfg
        version = common_version(self.wheels.values())
        if self.lacking and cfg.partial:
            plan.note(f"{self._partial()} release.partial allows that.")
        elif self.lacking:
            plan.lack(
                self._partial(),
                "Approve the whole release, with no package.legs, package.python or "
                "package.enable_* that narrows it. To publish a part, give the settings that "
                "release_check had, and set release.partial=true.",
            )
        dist = f" -- --set {shlex.quote(f'release.dist={cfg.dist}')}" if cfg.dist else ""
        call = f"{nox_call('release_check')}{dist}"
        if cfg.approved:
            file: Path | None = find_sums(cfg.approved)
        else:
            file = self.approvals.find(version, cfg.dist)
        if file is None or left_by_publish(file.parent):
            plan.lack(
                f"No release_check has approved {version or 'a release'}.",
                f"Run {call}, or name its artifact `release` in release.approved.",
            )
            return {}
        sums, withdrawn = read_sums(file), self.approvals.withdrawn()
        if failed := [name for name in sums if sums[name] in withdrawn]:
            plan.lack(
                f"The approval is withdrawn: the last release_check of "
                f"{', '.join(abridged(failed))} did not pass.",
                f"Fix what it found, and run {call}.",
            )
        plan.note(f"Only the files of {file} may be uploaded.")
        return sums

    def _lacking(self) -> tuple[str, ...]:
        """Return the legs of the whole matrix that have no wheel.

        This goes by the wheels and not by the settings, since a waiver or another version's
        checkout can hide a gap too.
        """
        if not (version := common_version(self.wheels.values())):
            return ()
        whole = matrix.whole(self.package, version)
        present = {leg_of(name, whole) for name in map(WheelName.of, self.wheels) if name}
        return tuple(leg.id for leg in whole if leg not in present)

    def _partial(self) -> str:
        return f"This is part of a release: it lacks {', '.join(abridged(self.lacking))}."

    def check(
        self, approved: Mapping[str, str] | None = None, approvals: Approvals | None = None
    ) -> Step:
        """Add the check. It requires the digests `approved`, and records its result in `approvals`.

        Without `approvals`, it neither approves nor withdraws anything.
        """
        plan, cfg, package = self.plan, self.cfg, self.package
        nightly = matrix.is_nightly(package, plan.facts)
        number = package.build_number if nightly else ""
        wanted = check.Wanted(
            legs=self.matrix.legs,
            rules=WheelRules(cfg.max_wheel_mib, cfg.goes_to_pypi),
            manylinux=package.manylinux,
            version=cfg.version,
            nightly=nightly,
            dev=matrix.dev_number(number) if number else None,
            require_origin=cfg.require_origin,
            waivers=dict(cfg.waivers),
            other_legs=self.matrix.others,
            lacking=self.lacking,
            approved=approved,
            cuda=package.cuda_version,
        )
        if not cfg.previous:
            plan.note(
                "There was no previous release to compare with, so a lost file, requirement or "
                "platform goes unseen. Set release.previous."
            )
        places = [plan.folder(folder) for folder in self.folders]
        changes = self._compare(places).out / previous.CHANGES if cfg.previous else None
        arguments = (places, wanted, changes, self._deps(), Unkeyed(approvals))
        return plan.call("check", check.check_release, *arguments, remember=False)

    def twine(self) -> Environment:
        return self.plan.environment("twine", OWN_PYTHON, [TWINE])

    def _folders(self) -> list[Path]:
        plan, dist = self.plan, self.cfg.dist
        if dist:
            if not dist.is_dir():
                plan.lack(
                    f"There is no folder {dist}.", "Set release.dist to where the wheels are."
                )
            return [dist]
        remedy = f"Run {nox_call('package')}, or set release.dist."
        built = [self.artifacts / leg.artifact for leg in self.matrix.legs]
        built = [folder for folder in built if folder.is_dir()]
        if not built:
            plan.lack("There are no wheels to check.", remedy)
        # nox goes on after a failed session, and would publish what an earlier one left.
        elif read_own_json(plan.inputs.workdir / "latest/package.json").get("status") != "passed":
            plan.lack("The last package run did not pass, so its wheels may be old ones.", remedy)
        return built

    def _deps(self) -> Ref | None:
        """Return the checkout's deps.txt, if the checkout has the version of these wheels."""
        plan, version = self.plan, common_version(self.wheels.values()) or self.version
        if plan.has_checkout(ONNXRUNTIME):
            source = plan.checkout(ONNXRUNTIME)
            if source.exists(DEPS_FILE) and _base(version) == _base(self.version):
                return (source / DEPS_FILE).only()
        plan.note(
            f"The SBOM has no C++ libraries: pass --source with the {DEPS_FILE} of {version}."
        )
        return None

    def _compare(self, places: list[Ref]) -> Step:
        plan, cfg = self.plan, self.cfg
        folder = cfg.previous.path
        version = common_version(find_wheels(folder)) if folder else str(cfg.previous)
        if not is_version(version):
            raise NoxyardError(
                f"release.previous is {cfg.previous}: neither a version nor a folder of wheels.",
                "Write it as 1.21.0, or correct the path.",
            )
        version = str(Version(version))
        legs = matrix.Matrix.select(self.package, plan.facts, version).legs
        old = plan.folder(folder) if folder else self._outline(version, [*self.matrix.legs, *legs])
        earlier = previous.EarlierRelease(version, legs, cfg.max_size_change_percent)
        arguments = (places, self.matrix.legs, old, earlier)
        return plan.call("previous", previous.compare_releases, *arguments, remember=False)

    def _outline(self, version: str, legs: list[Leg]) -> Ref:
        cfg = self.cfg
        index = cfg.simple_url if cfg.index_url or cfg.repository_url else PYPI
        where = ["--index-url", index, f"--repository-url={cfg.repository_url}"]
        where += ["--abis", ",".join(sorted({leg.abi for leg in legs}))]
        projects = sorted({leg.target.project for leg in legs})
        step = self.twine().run(
            "outline",
            script("release/outline.py"),
            *(*where, "--version", version, *projects, "--output"),
            OUT / "wheels.json",
            env=PASSWORD,
            remember=False,
            publishes=False,
        )
        return step.out / "wheels.json"


def _base(version: str) -> str:
    return Version(version).base_version if is_version(version) else version


def warn_of_limits(ctx: Context, limits: Path) -> None:
    """Show the warnings that scripts/release/upload.py wrote."""
    for warning in json.loads(limits.read_bytes()):
        ctx.warn(warning)


def index_matches(sums: Path, uploaded: Path, listed: Path) -> Verdict:
    """Pass if the index lists every wheel of `sums`, with the same digest.

    `uploaded` and `listed` are the JSON files that scripts/release/upload.py wrote.
    """
    done, there = (json.loads(each.read_bytes()) for each in (uploaded, listed))
    rows, good = [], 0
    for name, sha256 in read_sums(sums).items():
        good += there.get(name) == sha256
        state = {sha256: "same digest", None: "not listed"}.get(there.get(name), "ANOTHER DIGEST")
        rows.append((name, done.get(name, ""), state))
    return Verdict(
        passed=0 < good == len(rows),
        summary=f"The index has {good} of the {len(rows)} files in SHA256SUMS",
        table=Table(("Wheel", "Upload", "On the index"), tuple(rows)),
    )
