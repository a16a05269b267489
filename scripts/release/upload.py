"""Upload checked wheels with twine, or report what an index holds of them.

    upload.py upload --sums SHA256SUMS --repository-url URL --index-url URL --output DIR WHEEL...
    upload.py verify --sums SHA256SUMS --repository-url URL --index-url URL --output DIR --wait S
    upload.py limits --sums SHA256SUMS --repository-url URL --index-url URL --output DIR WHEEL...

twine's own --skip-existing works on PyPI alone, and never compares digests.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import requests
from login import Login
from packaging.utils import parse_wheel_filename
from simple_index import CREDENTIALS, Index, Refused, explain
from twine import exceptions
from twine.commands import upload as twine_upload
from twine.package import PackageFile

NOTHING = "Nothing was uploaded."
PYPI_MIB, PYPI_DAYS = 100, 14


def upload(
    wheels: list[Path], sums: dict[str, str], index: Index, login: Login, attestations: Path | None
) -> dict[str, str]:
    """Do all that can fail for any one file before the first file goes up."""
    paths = {wheel.name: wheel for wheel in wheels}
    if paths.keys() != sums.keys():
        odd = ", ".join(sorted(paths.keys() ^ sums.keys()))
        raise Refused(f"These are not the wheels that were checked: {odd}. Run publish again.")
    there = index.digests(sums)
    if other := [name for name in sums if there[name] not in (None, sums[name])]:
        raise Refused(
            f"The index holds a different file under the name {', '.join(other)}, so nothing was "
            "uploaded. Publish the wheels of the first attempt, or raise the version."
        )
    done = dict.fromkeys((name for name in sums if there[name]), "already there")
    for name in done:
        print(f"Skipping {name}: the index has it, with the same digest.")

    with tempfile.TemporaryDirectory() as folder:
        copies = [private_copy(paths[n], sums[n], Path(folder)) for n in sums if n not in done]
        signed = attest(copies, attestations) if attestations and copies else {}
        for copy in copies:
            try:
                twine = login.twine()
                twine.attestations = bool(signed)
                twine_upload.upload(twine, [str(copy), *([signed[copy]] if signed else [])])
            except requests.RequestException as error:
                if not arrived(copy.name, sums[copy.name], index):
                    raise Refused(
                        f"{copy.name} did not go up. {explain(error)} The index has {len(done)} "
                        f"of {len(sums)} wheels. Mend that, and run publish again for the rest."
                    ) from None
            done[copy.name] = "uploaded, with an attestation" if signed else "uploaded"
    return {name: done[name] for name in sums}


def limits(wheels: list[Path], index: Index) -> list[str]:
    """Say which of PyPI's default limits the wheels that it lacks would pass."""
    closed = f"{datetime.now(timezone.utc) - timedelta(days=PYPI_DAYS):%Y-%m-%dT%H:%M:%S}"
    found = []
    for project, version in sorted({parse_wheel_filename(wheel.name)[:2] for wheel in wheels}):
        prefix = f"{project.replace('-', '_')}-{version}-"
        there = {
            f.name.lower(): f for f in index.files(project) if f.name.lower().startswith(prefix)
        }
        ours = (wheel for wheel in wheels if wheel.name.lower().startswith(prefix))
        new = [wheel for wheel in ours if wheel.name.lower() not in there]
        if large := [wheel.name for wheel in new if wheel.stat().st_size > PYPI_MIB << 20]:
            found.append(
                f"PyPI takes {PYPI_MIB} MiB a file, unless {project} was granted more. "
                f"These are larger: {', '.join(large)}."
            )
        first = min((file.uploaded for file in there.values() if file.uploaded), default=closed)
        if new and first < closed:
            found.append(
                f"PyPI takes no new file for a release that is older than {PYPI_DAYS} days, and "
                f"{project} {version} is of {first[:10]}. If it refuses, raise the version."
            )
    return found


def private_copy(wheel: Path, sha256: str, folder: Path) -> Path:
    """Copy a wheel to where nothing can change it, and check that twine can send the copy."""
    copy = Path(shutil.copy(wheel, folder))
    digest = hashlib.sha256()
    with copy.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    if digest.hexdigest() != sha256:
        raise Refused(f"{wheel.name} has changed since it was checked. {NOTHING}")
    try:
        PackageFile.from_filename(str(copy), comment=None)
    except exceptions.InvalidDistribution as error:
        raise Refused(f"twine cannot read {wheel.name}. {NOTHING} {error}") from None
    return copy


def attest(wheels: list[Path], kept: Path) -> dict[Path, str]:
    """Sign a PEP 740 attestation for each wheel, with Sigstore and the job's identity."""
    made = {wheel: f"{wheel}.publish.attestation" for wheel in wheels}
    signer = subprocess.run([sys.executable, "-m", "pypi_attestations", "sign", *wheels])
    if signer.returncode or not all(Path(each).is_file() for each in made.values()):
        raise Refused(f"The attestations could not be signed. {NOTHING}")
    for each in made.values():
        shutil.copy(each, kept)
    return made


def arrived(name: str, sha256: str, index: Index) -> bool:
    """An upload can succeed and lose its reply."""
    try:
        return bool(index.digests([name])[name] == sha256)
    except requests.RequestException:
        return False


def verify(sums: dict[str, str], index: Index, wait_s: float) -> dict[str, str | None]:
    """An index behind a cache lists a new file only after a while."""
    deadline, pause = time.monotonic() + wait_s, 1.0
    while True:
        left = deadline - time.monotonic()
        try:
            there: dict[str, str | None] = index.digests(sums)
            if left <= 0 or all(there.values()):
                return there
            print(f"Waiting for the index to list {sum(not x for x in there.values())} wheels.")
        except requests.RequestException as error:
            if left <= 0:
                raise
            print(explain(error))
        time.sleep(min(pause, left))
        pause = min(pause * 2, 30)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["upload", "verify", "limits"])
    parser.add_argument("--sums", type=Path, required=True)
    parser.add_argument("--approved", help="the SHA-256 that the file of sums must have")
    parser.add_argument("--repository-url", required=True)
    parser.add_argument("--index-url", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--wait", type=float, default=0)
    parser.add_argument("--trusted-publishing", action="store_true")
    parser.add_argument("--attestations", action="store_true")
    parser.add_argument("wheels", type=Path, nargs="*")
    args = parser.parse_intermixed_args(argv)

    lines = args.sums.read_text(encoding="utf-8").splitlines()
    sums = {name: digest for digest, name in (line.split("  ", 1) for line in lines)}
    found: object
    try:
        if args.approved not in (None, hashlib.sha256(args.sums.read_bytes()).hexdigest()):
            raise Refused(f"The last check was of another approval. {NOTHING} Run all of publish.")
        login = Login(args.repository_url, args.trusted_publishing)
        index = Index(args.index_url, args.repository_url, login.for_requests)
        if args.action == "upload":
            kept = args.output if args.attestations else None
            found = upload(args.wheels, sums, index, login, kept)
        elif args.action == "limits":
            found = limits(args.wheels, index)
        else:
            found = verify(sums, index, args.wait)
    except requests.RequestException as error:
        sys.exit(f"error: Cannot read the index. {explain(error)}")
    except exceptions.NonInteractive:
        sys.exit(f"error: There are no credentials for {args.repository_url}. {CREDENTIALS}")
    except (Refused, exceptions.TwineException, OSError) as error:
        sys.exit(f"error: {error}")
    (args.output / f"{args.action}.json").write_text(json.dumps(found, indent=2), encoding="utf-8")


if __name__ == "__main__":
    main()
