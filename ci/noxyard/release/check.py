"""Whether a folder of wheels is the whole release, and sound."""

from __future__ import annotations

import json
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from noxyard.errors import Cancelled
from noxyard.model.context import Context
from noxyard.model.verdict import Table, Verdict
from noxyard.release import approval, previous, sbom
from noxyard.release.findings import Fault, WheelFinding, idle_waivers, table, waive
from noxyard.release.origin import Origin
from noxyard.release.outline import disagreements
from noxyard.release.targets import Leg
from noxyard.release.wheel import Inspection, WheelRules, inspect_wheel
from noxyard.release.wheel_name import Name, find_wheels
from noxyard.util.files import sha256_file, size_text, write_atomically, write_json
from noxyard.util.text import plural

FORMAT = 1


@dataclass(frozen=True)
class Wanted:
    """What the settings call for."""

    legs: tuple[Leg, ...]
    rules: WheelRules
    manylinux: str
    version: str = ""
    nightly: bool = False
    dev: int | None = None
    """The number after `.dev`, where the settings fix it."""
    require_origin: bool = False
    waivers: Mapping[str, str] = field(default_factory=dict)
    other_legs: tuple[str, ...] = ()
    """The release's legs that this check leaves out. A waiver may name them."""
    lacking: tuple[str, ...] = ()
    """The legs of the whole matrix that have no wheel here, for whatever reason."""
    approved: Mapping[str, str] | None = None
    """The digest that each file must have."""


@dataclass(frozen=True)
class _Wheel:
    path: Path
    name: Name
    leg: Leg | None
    sha256: str
    origin: Origin
    inspection: Inspection

    def finding(self, fault: Fault) -> WheelFinding:
        return WheelFinding(self.path.name, fault, self.leg.id if self.leg else "")


def check_release(
    ctx: Context,
    folders: Sequence[Path],
    wanted: Wanted,
    changes: Path | None = None,
    deps: Path | None = None,
    approvals: approval.Approvals | None = None,
) -> Verdict:
    """Report every finding. With none, write the sums, the release manifest and the SBOM.

    `changes` is the comparison with the previous release, and `deps` the checkout's deps.txt.
    The verdict is entered in `approvals`, if they are given.
    """
    paths = {path: folder for folder in folders for path in find_wheels(folder)}
    names = {path: name for path in paths if (name := Name.of(path.name))}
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
    findings += [
        *_set_faults(wheels, wanted),
        *_versions(wheels, wanted),
        *_commits(wheels, wanted),
    ]
    findings += _requirements(wheels)
    findings += previous.read_findings(changes) if changes else []
    if wanted.approved is not None:
        findings += approval.differences(wanted.approved, {w.path.name: w.sha256 for w in wheels})

    reasons = wanted.waivers
    standing, waived = waive(findings, reasons)
    standing += idle_waivers(waived, standing, wanted.other_legs)
    waived = {name: found for name, found in waived.items() if found}
    _warn(ctx, wheels, wanted)
    for waiver, found in waived.items():
        ctx.warn(f"Waived {waiver} ({plural(len(found), 'finding')}): {reasons[waiver]}")
    if standing or not wheels:
        if approvals:
            approvals.withdraw(wheel.sha256 for each in copies.values() for wheel in each)
        for finding in standing:
            ctx.log(f"{finding.where}: {finding.fault.text} [{finding.fault.name}]")
        summary = f"{plural(len(standing), 'finding')} in {plural(len(wheels), 'wheel')}"
        return Verdict(False, summary, table=table(standing))

    since = json.loads(changes.read_bytes())["previous"] if changes else None
    waivers: list[object] = [_waiver_json(n, reasons[n], waived[n]) for n in waived]
    _write(ctx.out, wheels, wanted.lacking, waivers, since, deps)
    if approvals:
        approvals.passed(str(wheels[0].name.version), [wheel.sha256 for wheel in wheels])
    rows = tuple((w.path.name, size_text(w.path.stat().st_size), w.origin.text) for w in wheels)
    sound = "sound, and part of the release" if wanted.lacking else "whole and sound"
    state = f"passed with {plural(len(waived), 'waiver')}" if waived else sound
    summary = f"{plural(len(wheels), 'wheel')} of {wheels[0].name.version}, {state}"
    return Verdict(True, summary, table=Table(("Wheel", "Size", "Origin"), rows))


def _examine(
    ctx: Context, names: dict[Path, Name], tops: dict[Path, Path], wanted: Wanted
) -> list[_Wheel]:
    stop = threading.Event()

    def tick() -> None:
        if stop.is_set():
            raise Cancelled

    def examine(path: Path) -> _Wheel:
        tick()
        name, leg = names[path], names[path].leg(wanted.legs)
        try:
            sha256 = sha256_file(path)
        except OSError as error:
            unreadable = Inspection([Fault("archive", str(error.strerror))])
            return _Wheel(path, name, leg, "", Origin(), unreadable)
        rules = replace(wanted.rules, libraries=leg.target.libraries if leg else ())
        inspection = inspect_wheel(path, name, rules, tick)
        return _Wheel(path, name, leg, sha256, Origin.of(path, sha256, tops[path]), inspection)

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
        ctx.warn(f"The model tools import what the wheels lack: {', '.join(gaps)}.")


def _set_faults(wheels: list[_Wheel], wanted: Wanted) -> Iterator[WheelFinding]:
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
            kind = "a nightly" if version.is_devrelease else "no nightly"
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
                Fault("origin", f"is of {wheel.origin.text}; others of {common[:12]}")
            )


def _requirements(wheels: list[_Wheel]) -> Iterator[WheelFinding]:
    by_file = {wheel.path.name: wheel for wheel in wheels}
    stated = {n: found for n, w in by_file.items() if (found := w.inspection.requirements)}
    return (by_file[file].finding(fault) for file, fault in disagreements(stated))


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
        sbom.ListedWheel(
            w.path.name, w.name, w.sha256, w.inspection.requirements or {}, w.inspection.libraries
        )
        for w in wheels
    ]
    write_json(out / sbom.SBOM, sbom.bill_of_materials(listed, commit, deps))
    write_atomically(
        out / approval.SUMS, approval.sums_text({w.path.name: w.sha256 for w in wheels})
    )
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
    write_json(out / approval.MANIFEST, release)
