"""The bill of materials, against CycloneDX's own schema."""

import hashlib
import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL

from noxyard import builtin
from noxyard.core.files import sha256_file
from tests.release.wheels import MODULE, make_wheel, unpack
from tests.support.yard import write_files

SHA1 = "36ee53eb1466fb6e593fc5c286680de31f8a494a"
REQUIRES = 'Requires-Dist: numpy>=1\nProvides-Extra: a\nRequires-Dist: sympy; extra == "a"\n'


def release(desk, deps, version="1.21.0"):
    files = {"VERSION_NUMBER": version, "tools/ci_build/build.py": "", "cmake/deps.txt": deps}
    write_files(desk.folder / "ort", files)
    desk.write("noxyard.toml", 'package.legs = ["linux_cpu_cp311"]\nrelease.dist = "dist"')
    wheel = make_wheel(desk.folder / "dist", metadata=REQUIRES)
    return wheel, desk.run(builtin("release_check"), "--source", desk.folder / "ort")


def components(desk):
    text = (desk.artifact("release") / "sbom.cdx.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    found = {each["bom-ref"]: each for each in bom["components"]}
    assert {ref for each in bom["dependencies"] for ref in each["dependsOn"]} == set(found)
    for purl in (each["purl"] for each in found.values() if "purl" in each):
        assert PackageURL.from_string(purl).to_string() == purl
    return found


@pytest.mark.needs("ort-source")
def test_it_has_the_wheels_their_requirements_and_the_real_deps(desk, ort_source):
    deps = (ort_source / "cmake/deps.txt").read_text()
    wheel, _ = release(desk, deps)
    found = components(desk)
    assert found[wheel.name]["hashes"] == [{"alg": "SHA-256", "content": sha256_file(wheel)}]
    [module] = found[wheel.name]["components"]
    assert (
        module["hashes"][0]["content"] == hashlib.sha256(unpack(wheel)[f"{MODULE}.so"]).hexdigest()
    )
    scopes = {each["name"]: each["scope"] for each in found.values() if "scope" in each}
    assert scopes == {"numpy": "required", "sympy": "optional"}

    sources = {ref[7:]: each for ref, each in found.items() if ref.startswith("source:")}
    assert len(sources) == sum(line[0] != "#" for line in deps.splitlines())
    assert all("version" in each for each in sources.values())
    assert sources["abseil_cpp"]["purl"] == "pkg:github/abseil/abseil-cpp@20240722.0"
    assert sources["abseil_cpp"]["hashes"] == [{"alg": "SHA-1", "content": SHA1}]
    assert sources["eigen"]["version"].startswith("1d8b82b0")


def test_a_mirrors_secrets_and_a_builders_paths_stay_out(desk):
    release(
        desk, f"\ufeffa;https://me:hush@example.com/a b.zip?t=hush;{SHA1}\r\n\r\nb;C:/hush;{SHA1}"
    )
    assert "hush" not in json.dumps(components(desk))
    assert {"source:a", "source:b"} < set(components(desk))


def test_a_bad_line_is_named(desk):
    _, outcome = release(desk, "#Name;Url;SHA1\na,https://example.com/a.zip")
    assert "line 2: this is not NAME;URL;SHA1" in outcome["check"].error


def test_another_versions_checkout_is_not_used(desk):
    _, outcome = release(desk, f"a;https://example.com/a.zip;{SHA1}", version="1.22.0")
    assert "source:a" not in components(desk)
    assert any("The SBOM has no C++ libraries" in note for note in outcome.record.notes)
