"""Writes a release's software bill of materials (SBOM) in CycloneDX 1.6."""

from __future__ import annotations

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from packaging.requirements import Requirement

from noxyard.core.files import read_text
from noxyard.ort.release.wheel import is_extra, requirement_text
from noxyard.ort.releases import parse_deps
from noxyard.ort.wheels import WheelName

SBOM = "sbom.cdx.json"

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
    sources = _sources(deps) if deps else []
    required = {key: range_ for wheel in wheels for key, range_ in wheel.requirements.items()}
    packages = [_package(key, required[key]) for key in sorted(required) if key != "python"]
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
        "components": [*map(_wheel, wheels), *packages, *sources],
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


def _wheel(wheel: ListedWheel) -> dict[str, Any]:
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


def _package(key: str, specifier: str) -> dict[str, Any]:
    name = Requirement(key).name
    return {
        "type": "library",
        "bom-ref": f"pypi:{key}",
        "name": name,
        "purl": f"pkg:pypi/{name}",
        "scope": "optional" if is_extra(key) else "required",
        "properties": [{"name": "noxyard:requirement", "value": requirement_text(key, specifier)}],
    }


def _sources(deps: Path) -> list[dict[str, Any]]:
    components = {row[0]: _source(*row) for row in parse_deps(read_text(deps), deps)}
    return list(components.values())


def _source(name: str, url: str, sha1: str) -> dict[str, Any]:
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
