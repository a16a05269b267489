"""Checks that a folder of wheels is a complete and sound release, and records the approval."""

from __future__ import annotations

import json
import os
import re
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from packaging.requirements import Requirement
from packaging.version import Version

from noxyard.core.files import read_text, sha256_file, size_text, write_atomically, write_json
from noxyard.core.records import MANIFEST_NAME, Manifest
from noxyard.core.text import plural
from noxyard.core.verdict import Context, Table, Verdict
from noxyard.errors import Cancelled, NoxyardError
from noxyard.ort.release import previous
from noxyard.ort.release.approvals import MANIFEST, SBOM, SUMS_FILE, Approvals, sums_text
from noxyard.ort.release.findings import Fault, WheelFinding, table, unused_waivers, waive
from noxyard.ort.release.matrix import Leg, architectures_of, find_wheels, leg_of, unserved_gpus
from noxyard.ort.release.wheel import (
    Inspection,
    WheelRules,
    inspect_wheel,
    is_extra,
    requirement_text,
)
from noxyard.ort.releases import minor_of, parse_deps
from noxyard.ort.wheels import WheelName

FORMAT = 1


@dataclass(frozen=True)
class Wanted:
    """Holds what the settings require of the release."""

    legs: tuple[Leg, ...]
    rules: WheelRules
    manylinux: str
    version: str = ""
    nightly: bool = False
    dev: int | None = None
    """The number that must follow `.dev`, if the settings give one."""
    require_origin: bool = False
    waivers: Mapping[str, str] = field(default_factory=dict)
    other_legs: tuple[str, ...] = ()
    """The release's legs that this check leaves out. A waiver may name them."""
    lacking: tuple[str, ...] = ()
    """The legs of the whole matrix that have no wheel here, for whatever reason."""
    approved: Mapping[str, str] | None = None
    """The digest that each file must have."""
    cuda: str = ""
    """The CUDA version that the settings name in place of the release's own."""


@dataclass(frozen=True)
class _Wheel:
    path: Path
    name: WheelName
    leg: Leg | None
    sha256: str
    origin: WheelOrigin
    inspection: Inspection

    def finding(self, fault: Fault) -> WheelFinding:
        return WheelFinding(self.path.name, fault, self.leg.id if self.leg else "")


def check_release(
    ctx: Context,
    folders: Sequence[Path],
    wanted: Wanted,
    changes: Path | None = None,
    deps: Path | None = None,
    approvals: Approvals | None = None,
) -> Verdict:
    """Report every finding. If there is none, write the checksums, the manifest and the SBOM.

    `changes` is the comparison with the previous release, and `deps` the checkout's deps.txt. The
    verdict is entered in `approvals`, if they are given.
    """
    paths = {path: folder for folder in folders for path in find_wheels(folder)}
    names = {path: name for path in paths if (name := WheelName.of(path.name))}
    findings = [
        WheelFinding(p.name, Fault("set", "is not a wheel's name")) for p in paths.keys() - names
    ]

    copies = defaultdict(list)
    for wheel in _examine(ctx, names, paths, wanted):
        copies[wheel.path.name].append(wheel)
        findings += map(wheel.finding, wheel.inspection.faults)
        findings += (wheel.finding(Fault("origin", text)) for text in wheel.origin.faults)
    for each in copies.values():
        if len({wheel.sha256 for wheel in each}) > 1:
            places = " and ".join(str(wheel.path.parent) for wheel in each)
            findings.append(each[0].finding(Fault("set", f"has different copies, in {places}")))
    wheels = [max(copies[file], key=lambda w: bool(w.origin.manifest)) for file in sorted(copies)]
    findings += _set_faults(wheels, wanted)
    findings += _versions(wheels, wanted)
    findings += _commits(wheels, wanted)
    findings += _requirements(wheels)
    findings += _gpu_faults(ctx, wheels, wanted)
    findings += previous.read_findings(changes) if changes else []
    if wanted.approved is not None:
        findings += _differences_from_approved(
            wanted.approved, {w.path.name: w.sha256 for w in wheels}
        )

    reasons = wanted.waivers
    standing, waived = waive(findings, reasons)
    standing += unused_waivers(waived, standing, wanted.other_legs)
    waived = {name: found for name, found in waived.items() if found}
    _warn(ctx, wheels, wanted)
    for waiver, found in waived.items():
        ctx.warn(f"Waived {waiver} ({plural(len(found), 'finding')}): {reasons[waiver]}")
    if standing or not wheels:
        if approvals:
            approvals.withdraw(wheel.sha256 for each in copies.values() for wheel in each)
        for finding in standing:
            ctx.log(f"{finding.where}: {finding.fault.text} [{finding.fault.name}]")
        return Verdict(False, _headline(standing, wheels, wanted), table=table(standing))

    since = json.loads(changes.read_bytes())["previous"] if changes else None
    waivers: list[object] = [_waiver_json(n, reasons[n], waived[n]) for n in waived]
    _write(ctx.out, wheels, wanted.lacking, waivers, since, deps)
    if approvals:
        approvals.passed(str(wheels[0].name.version), [wheel.sha256 for wheel in wheels])
    rows = tuple((w.path.name, size_text(w.path.stat().st_size), w.origin.text) for w in wheels)
    sound = "sound, but not the whole release" if wanted.lacking else "whole and sound"
    state = f"passed with {plural(len(waived), 'waiver')}" if waived else sound
    summary = f"{plural(len(wheels), 'wheel')} of {wheels[0].name.version}, {state}"
    return Verdict(True, summary, table=Table(("Wheel", "Size", "Origin"), rows))


def _headline(findings: list[WheelFinding], wheels: list[_Wheel], wanted: Wanted) -> str:
    absent = {leg.id for leg in wanted.legs} - {wheel.leg.id for wheel in wheels if wheel.leg}
    missing = {each.where for each in findings if each.fault.check == "set"} & absent
    others = f"{plural(len(findings) - len(missing), 'finding')} in {plural(len(wheels), 'wheel')}"
    if not missing:
        return others
    return (
        f"{others}, and no wheel for {plural(len(missing), 'leg')}. If that is meant, name the "
        "legs that you have in package.legs, for release_check and for publish."
    )


def _examine(
    ctx: Context, names: dict[Path, WheelName], tops: dict[Path, Path], wanted: Wanted
) -> list[_Wheel]:
    stop = threading.Event()

    def tick() -> None:
        if stop.is_set():
            raise Cancelled

    def examine(path: Path) -> _Wheel:
        tick()
        name, leg = names[path], leg_of(names[path], wanted.legs)
        try:
            sha256 = sha256_file(path)
        except OSError as error:
            unreadable = Inspection([Fault("archive", str(error.strerror))])
            return _Wheel(path, name, leg, "", WheelOrigin(), unreadable)
        rules = replace(wanted.rules, libraries=leg.target.libraries if leg else ())
        inspection = inspect_wheel(path, name, rules, tick)
        return _Wheel(path, name, leg, sha256, WheelOrigin.of(path, sha256, tops[path]), inspection)

    # Unpacking and hashing let other threads run.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        try:
            work = [pool.submit(examine, path) for path in names]
            while waiting := wait(work, timeout=0.2).not_done:
                ctx.progress(len(work) - len(waiting), len(work))
            return [each.result() for each in work]
        finally:
            stop.set()


def _warn(ctx: Context, wheels: list[_Wheel], wanted: Wanted) -> None:
    unknown = sum(wheel.origin.commit is None for wheel in wheels)
    if unknown and not wanted.require_origin:
        ctx.warn(
            f"Of unknown origin: {unknown} of {plural(len(wheels), 'wheel')}. "
            "release.require_origin=true makes that an error."
        )
    if gaps := sorted({gap for wheel in wheels for gap in wheel.inspection.gaps}):
        ctx.warn(f"Some of the wheels' model tools import missing modules: {', '.join(gaps)}.")


def _set_faults(wheels: list[_Wheel], wanted: Wanted) -> Iterator[WheelFinding]:
    """Check that each leg has exactly one wheel, and each wheel a leg whose glibc it fits."""
    by_leg = defaultdict(list)
    for wheel in wheels:
        by_leg[wheel.leg].append(wheel.path.name)
        glibc = min((each.glibc for each in wheel.name.platforms if each and each.glibc), default=0)
        limit, setting = wanted.manylinux, "package.manylinux"
        if wheel.leg and wheel.leg.target.manylinux:
            limit, setting = wheel.leg.target.manylinux, "its target's manylinux"
        if glibc > int(limit.partition("_")[2]):
            yield wheel.finding(Fault("manylinux", f"needs glibc 2.{glibc}; {setting} is {limit}"))
    for file in by_leg[None]:
        yield WheelFinding(
            file, Fault("set", "belongs to no leg that the package settings call for")
        )
    for leg in wanted.legs:
        if not by_leg[leg]:
            text = f"is missing: {leg.target.project} for Python {leg.python}"
            yield WheelFinding(leg.id, Fault("set", text, leg.id), leg.id)
        elif len(by_leg[leg]) > 1:
            text = f"has more than one wheel: {', '.join(by_leg[leg])}"
            yield WheelFinding(leg.id, Fault("set", text, leg.id), leg.id)


def _versions(wheels: list[_Wheel], wanted: Wanted) -> Iterator[WheelFinding]:
    if not wheels:
        return
    [(common, _)] = Counter(wheel.name.version for wheel in wheels).most_common(1)
    expected, source = common, "others are"
    if wanted.version:
        expected, source = Version(wanted.version), "release.version is"
    for wheel in wheels:
        version = wheel.name.version
        if version != expected:
            text = f"is {version}; {source} {expected}"
        elif version.is_devrelease != wanted.nightly:
            kind = "a nightly" if version.is_devrelease else "not a nightly"
            text = f"is {kind}; package.nightly is {str(wanted.nightly).lower()}"
        elif wanted.dev not in (None, version.dev):
            text = f"is {version}; package.build_number means dev{wanted.dev}"
        else:
            continue
        yield wheel.finding(Fault("version", text))


def _commits(wheels: list[_Wheel], wanted: Wanted) -> Iterator[WheelFinding]:
    commits = Counter(wheel.origin.commit for wheel in wheels if wheel.origin.commit)
    for wheel in wheels:
        if wheel.origin.commit is None:
            if wanted.require_origin and not wheel.origin.faults:
                yield wheel.finding(Fault("origin", wheel.origin.text))
        elif wheel.origin.commit != (common := commits.most_common(1)[0][0]):
            yield wheel.finding(
                Fault("origin", f"is from {wheel.origin.text}; others are from {common[:12]}")
            )


def _gpu_faults(ctx: Context, wheels: list[_Wheel], wanted: Wanted) -> Iterator[WheelFinding]:
    for wheel in wheels:
        if not wheel.leg or (code := wheel.inspection.gpu_code) is None:
            continue
        release = minor_of(wheel.name.version)
        listed = architectures_of(wheel.leg.target, release, wanted.cuda)
        if not listed or not any(code):
            ctx.warn(f"The GPUs that {wheel.path.name} serves are unknown, and were not compared.")
            continue
        for gpu in unserved_gpus(code, listed, release):
            text = f"has no code that runs on sm_{gpu}, which its target ({listed}) serves"
            yield wheel.finding(Fault("gpus", text, f"sm_{gpu}"))


def _requirements(wheels: list[_Wheel]) -> Iterator[WheelFinding]:
    by_file = {wheel.path.name: wheel for wheel in wheels}
    stated = {n: found for n, w in by_file.items() if (found := w.inspection.requirements)}
    return (by_file[file].finding(fault) for file, fault in _disagreements(stated))


def _disagreements(wheels: Mapping[str, Mapping[str, str]]) -> Iterator[tuple[str, Fault]]:
    """Yield a fault for each wheel whose requirements differ from those of most others.

    Extras are compared within a project, since only the GPU project has those for CUDA.
    """
    by_project = defaultdict(list)
    for file in wheels:
        by_project[file.partition("-")[0].lower()].append(file)
    for key in sorted({key for required in wheels.values() for key in required}):
        for files in by_project.values() if is_extra(key) else [list(wheels)]:
            stated = {file: wheels[file].get(key) for file in files}
            # In a tie, the wheel that lacks the requirement is the more likely to be wrong.
            counts = Counter(stated.values())
            common = max(counts, key=lambda each: (counts[each], each is not None))
            for file, specifier in stated.items():
                if specifier != common:
                    own, others = (
                        f"no {key}" if each is None else requirement_text(key, each)
                        for each in (specifier, common)
                    )
                    text = f"requires {own}; others require {others}"
                    yield file, Fault("requirements", text, key.partition(";")[0])


def _differences_from_approved(
    approved: Mapping[str, str], found: Mapping[str, str]
) -> Iterator[WheelFinding]:
    for file in sorted(approved.keys() | found.keys()):
        if file not in found:
            yield WheelFinding(file, Fault("approved", "was approved, and is not there"))
        elif approved.get(file) != found[file]:
            text = "has changed since it was approved" if file in approved else "was not approved"
            yield WheelFinding(file, Fault("approved", f"{text}; run release_check to approve it"))


def _waiver_json(name: str, reason: str, found: list[WheelFinding]) -> dict[str, object]:
    rows = [
        {"wheel": each.where, "name": each.fault.name, "text": each.fault.text} for each in found
    ]
    return {"name": name, "reason": reason, "findings": rows}


def _write(
    out: Path,
    wheels: list[_Wheel],
    lacking: Sequence[str],
    waivers: list[object],
    since: str | None,
    deps: Path | None,
) -> None:
    commits = {wheel.origin.commit for wheel in wheels}
    commit = commits.pop() if len(commits) == 1 else None
    listed = [
        ListedWheel(w.name, w.sha256, w.inspection.requirements or {}, w.inspection.libraries)
        for w in wheels
    ]
    write_json(out / SBOM, bill_of_materials(listed, commit, deps))
    write_atomically(out / SUMS_FILE, sums_text({w.path.name: w.sha256 for w in wheels}))
    entries = [
        {
            "file": wheel.path.name,
            "sha256": wheel.sha256,
            "size": wheel.path.stat().st_size,
            "leg": wheel.leg.id if wheel.leg else None,
            "origin": wheel.origin.to_json(),
        }
        for wheel in wheels
    ]
    release = {
        "format": FORMAT,
        "version": str(wheels[0].name.version),
        "commit": commit,
        "wheels": entries,
        "partial": bool(lacking),
        "lacking": list(lacking),
        "previous": since,
        "waivers": waivers,
    }
    write_json(out / MANIFEST, release)


# The release's software bill of materials (SBOM), in CycloneDX 1.6.

_GITHUB = re.compile(r"https://github\.com/([\w.-]+)/([\w.-]+)/")
# The tag or commit, in the archive addresses of GitHub and GitLab.
_REVISION = re.compile(
    r"/(?:-/archive|releases/download)/([^/]+)/|/archive/(?:refs/tags/)?(.+?)\.(?:zip|tar\.\w+)$"
)


@dataclass(frozen=True)
class ListedWheel:
    name: WheelName
    sha256: str
    requirements: Mapping[str, str]
    libraries: Mapping[str, str]
    """The SHA-256 of each binary in it."""


def bill_of_materials(
    wheels: Sequence[ListedWheel], commit: str | None, deps: Path | None
) -> dict[str, Any]:
    """Return the SBOM. It has no timestamp, so the same wheels and checkout give the same one."""
    version = str(wheels[0].name.version)
    sources = _source_components(deps) if deps else []
    required = {key: range_ for wheel in wheels for key, range_ in wheel.requirements.items()}
    packages = [
        _package_component(key, required[key]) for key in sorted(required) if key != "python"
    ]
    files = [wheel.name.file for wheel in wheels]
    identity = "".join(wheel.sha256 for wheel in wheels) + repr(sources)
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, identity).urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "noxyard"}]},
            "component": {
                "type": "library",
                "bom-ref": "release",
                "name": "onnxruntime",
                "version": version,
                "properties": [{"name": "noxyard:commit", "value": commit or "unknown"}],
            },
        },
        "components": [*map(_wheel_component, wheels), *packages, *sources],
        "dependencies": [
            {"ref": "release", "dependsOn": [*files, *(each["bom-ref"] for each in sources)]},
            *(
                {
                    "ref": wheel.name.file,
                    "dependsOn": [f"pypi:{key}" for key in wheel.requirements if key != "python"],
                }
                for wheel in wheels
            ),
        ],
        # deps.txt leaves out submodules and SDKs, and lists what only some builds use.
        "compositions": [{"aggregate": "incomplete", "assemblies": ["release"]}],
    }


def _wheel_component(wheel: ListedWheel) -> dict[str, Any]:
    project, version = wheel.name.project, str(wheel.name.version)
    return {
        "type": "library",
        "bom-ref": wheel.name.file,
        "name": project,
        "version": version,
        "purl": f"pkg:pypi/{project}@{quote(version)}?file_name={quote(wheel.name.file)}",
        "hashes": [{"alg": "SHA-256", "content": wheel.sha256}],
        "components": [
            {"type": "file", "name": path, "hashes": [{"alg": "SHA-256", "content": digest}]}
            for path, digest in wheel.libraries.items()
        ],
    }


def _package_component(key: str, specifier: str) -> dict[str, Any]:
    name = Requirement(key).name
    return {
        "type": "library",
        "bom-ref": f"pypi:{key}",
        "name": name,
        "purl": f"pkg:pypi/{name}",
        "scope": "optional" if is_extra(key) else "required",
        "properties": [{"name": "noxyard:requirement", "value": requirement_text(key, specifier)}],
    }


def _source_components(deps: Path) -> list[dict[str, Any]]:
    components = {row[0]: _source_component(*row) for row in parse_deps(read_text(deps), deps)}
    return list(components.values())


def _source_component(name: str, url: str, sha1: str) -> dict[str, Any]:
    component: dict[str, Any] = {"type": "library", "bom-ref": f"source:{name}", "name": name}
    component["hashes"] = [{"alg": "SHA-1", "content": sha1}]
    if not url.startswith(("https://", "http://")):  # A path on the builder says nothing to users.
        return component
    # A mirror's address may hold a login or a signed query.
    parts = urlsplit(url)
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{quote(parts.path, safe='/%+')}"
    component["externalReferences"] = [{"type": "distribution", "url": url}]
    if revision := _REVISION.search(url):
        component["version"] = revision[1] or revision[2]
        if github := _GITHUB.match(url):
            repository = f"{github[1]}/{github[2]}".lower()
            component["purl"] = f"pkg:github/{repository}@{quote(component['version'], safe='')}"
    return component


# Where a wheel came from, by the manifest of the artifact that holds it.

SMOKE_TEST = "smoke_test"
"""The key under which a leg's manifest names the step that judged its smoke test."""


@dataclass(frozen=True)
class WheelOrigin:
    """The manifest that lists a wheel, if there is one, and what is wrong with its build."""

    manifest: Manifest | None = None
    faults: tuple[str, ...] = ()

    @classmethod
    def of(cls, wheel: Path, sha256: str, top: Path) -> WheelOrigin:
        """Read the nearest manifest that lists the wheel, in its folder or above, up to `top`."""
        for folder in wheel.parents[: len(wheel.relative_to(top).parts)]:
            if not (folder / MANIFEST_NAME).exists():
                continue
            try:
                found = Manifest.read(folder)
            except NoxyardError as error:
                return cls(faults=(error.message,))
            sums = {file.path: file.sha256 for file in found.files}
            if (listed := sums.get(wheel.relative_to(folder).as_posix())) is None:
                continue
            if listed != sha256:
                return cls(faults=("is not the file that its manifest describes",))
            faults = []
            if found.dirty:
                faults.append("was built from a checkout with uncommitted changes")
            if found.about.get(SMOKE_TEST) not in found.passed:
                faults.append("has no passed smoke test")
            return cls(found, tuple(faults))
        return cls()

    @property
    def commit(self) -> str | None:
        return str(self.manifest.commit) if self.manifest and self.manifest.commit else None

    @property
    def text(self) -> str:
        if self.commit:
            return f"commit {self.commit[:12]}"
        return "unknown: its source had no git history" if self.manifest else "unknown: no manifest"

    def to_json(self) -> dict[str, Any] | None:
        if (found := self.manifest) is None:
            return None
        return {"commit": found.commit, "run": found.run, "built_with": found.about}
