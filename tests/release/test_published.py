"""Microsoft's own wheels: one of every target passes, and damaged copies do not."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from noxyard.core.files import sha256_file
from noxyard.ort import releases
from noxyard.ort.release.matrix import TARGETS, minor
from noxyard.ort.release.wheel import WheelRules, inspect_wheel
from noxyard.ort.wheels import WheelName
from tests.release.published import published
from tests.release.wheels import pack, unpack

pytestmark = [pytest.mark.slow, pytest.mark.needs("network")]


@pytest.mark.parametrize("version", ["1.21.0", str(releases.NEWEST.version)])
def test_the_published_release_passes_with_no_waiver(warm_yard, version):
    targets = [each for each in TARGETS if each.is_in(minor(version))]
    wheels = published(warm_yard, {target.project for target in targets}, version=version)
    link(warm_yard, wheels)
    result = warm_yard.passes(
        "release_check", "--set", "release.dist=dist", "--set", "package.python=3.11"
    )
    assert "unknown" in result.output
    assert ("torch_export_patches" in result.output) == (version != "1.21.0")
    out = warm_yard.artifact("release")
    sums = {f"{sha256_file(wheel)}  {wheel.name}" for wheel in wheels}
    assert set((out / "SHA256SUMS").read_text().splitlines()) == sums
    listed = json.loads((out / "release-manifest.json").read_bytes())["wheels"]
    assert {each["leg"] for each in listed} == {f"{target.name}_cp311" for target in targets}
    bill = (out / "sbom.cdx.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(bill) is None


def link(yard, wheels):
    for number, wheel in enumerate(wheels):
        (folder := yard.folder / "dist" / f"job-{number}").mkdir(parents=True)
        (folder / wheel.name).symlink_to(wheel)


def test_what_was_lost_since_a_release_on_pypi(warm_yard):
    link(warm_yard, published(warm_yard, ["onnxruntime"], lambda n: "win_amd" in n, "1.32.0"))
    warm_yard.write(
        "noxyard.toml",
        'package.legs = ["windows_cpu_cp311"]\nrelease = {dist = "dist", previous = "1.21.0"}',
    )
    warm_yard.fails("release_check")
    names = {
        row[3] for row in warm_yard.steps("release_check")["check"]["verdict"]["table"]["rows"]
    }
    quantiser = "lost:onnxruntime/quantization/matmul_4bits_quantizer.py"
    assert {"lost:coloredlogs", quantiser, "resized"} <= names


def test_copies_with_a_sound_zip_and_broken_contents_fail(warm_yard, tmp_path):
    [mac] = published(warm_yard, ["onnxruntime"], lambda name: "macosx" in name, "1.32.0")
    [windows] = published(warm_yard, ["onnxruntime-directml"])

    def names(wheel, files, abi="cp311"):
        members = {**unpack(wheel), **files}
        [tags] = [name for name in members if name.endswith("/WHEEL")]
        members[tags] = members[tags].replace(b"cp311", abi.encode())
        copy = pack(tmp_path / wheel.name.replace("cp311", abi), members)
        return {
            each.name
            for each in inspect_wheel(copy, WheelName.of(copy.name), WheelRules(300)).faults
        }

    [later] = published(warm_yard, ["onnxruntime"], lambda name: "win_amd64" in name, "1.32.0")
    bridge = "onnxruntime/capi/onnxruntime_providers_shared.dll"
    assert names(later, {bridge: unpack(windows)[bridge]}) == {f"library:{bridge}"}

    gone = ["LICENSE", "capi/version_info.py", "capi/DirectML.dll", "capi/_ld_preload.py"]
    gone.append("capi/onnxruntime_providers_shared.dll")
    files = {**{f"onnxruntime/{name}": None for name in gone}, "onnxruntime/capi/a.pdb": b""}
    assert names(windows, files, "cp312") == {
        "licence:LICENSE",
        "imports:onnxruntime.capi.version_info",
        "imports:onnxruntime.capi._ld_preload",
        "provider:DirectML",
        "provider:onnxruntime_providers_shared",
        "library:DirectML.dll",
        "module:python",
        "stray:onnxruntime/capi/a.pdb",
    }
    dylib = "onnxruntime/capi/libonnxruntime.1.32.0.dylib"
    assert names(mac, {dylib: unpack(mac)[dylib][:1_000_000]}, "cp313") == {
        f"library:{dylib}",
        "module:python",
    }


def test_damaged_copies_fail(warm_yard, tmp_path):
    mac, arm, linux, windows = sorted(published(warm_yard, ["onnxruntime"]))
    contents = {wheel: unpack(wheel) for wheel in (mac, arm, linux, windows)}
    shared = "onnxruntime/capi/libonnxruntime_providers_shared.so"
    metadata = "onnxruntime-1.21.0.dist-info/METADATA"
    dylib = "onnxruntime/capi/libonnxruntime.1.21.0.dylib"
    dll = "onnxruntime/capi/onnxruntime.dll"

    def failed(wheel, files=(), after=(), max_mib=300):
        copy = pack(tmp_path / wheel.name, {**contents[wheel], **dict(files)}, after)
        return {
            f.check
            for f in inspect_wheel(copy, WheelName.of(copy.name), WheelRules(max_mib)).faults
        }

    def edited(wheel, name, old, new):
        assert old in contents[wheel][name]
        return {name: contents[wheel][name].replace(old, new, 1)}

    assert failed(linux) == set()
    assert failed(linux, {shared: None}) == {"provider"}
    assert failed(linux, max_mib=10) == {"size"}
    assert failed(linux, after={"onnxruntime/LICENSE": b"?"}) == {"record"}
    assert failed(linux, edited(linux, metadata, b"n: 1.21.0", b"n: 1.21.1")) == {"metadata"}
    assert failed(linux, {"onnxruntime/libcudart.so.12": contents[linux][shared]}) == {"cuda"}
    assert failed(linux, edited(linux, shared, b"GLIBC_2.2.5", b"GLIBC_2.38\0")) == {"manylinux"}
    assert failed(linux, {shared: contents[arm][shared]}) >= {"architecture"}
    assert failed(windows, edited(windows, dll, b"PE\0\0\x64\x86", b"PE\0\0\x64\xaa")) == {
        "architecture"
    }
    assert failed(mac, {dylib: contents[mac][dylib][0x4000:0x20000]}) == {"architecture", "library"}

    cut = tmp_path / linux.name
    cut.write_bytes(linux.read_bytes()[:-100_000])
    assert [
        f.check for f in inspect_wheel(cut, WheelName.of(cut.name), WheelRules(300)).faults
    ] == ["archive"]
