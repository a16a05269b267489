import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noxyard.ort.release import binaries
from noxyard.ort.release.wheel import WheelRules, inspect_wheel
from noxyard.ort.wheels import WheelName
from tests.release.wheels import (
    CAPI,
    LINUX,
    MODULE,
    append,
    elf,
    mach_o,
    make_wheel,
    marks,
    pe,
    record_line,
    unpack,
)

INFO = "onnxruntime-1.21.0.dist-info"
MAC = "macosx_13_0_universal2"
SO, PYD = f"{MODULE}.so", f"{MODULE}.pyd"


def faults(path, max_mib=1):
    found = inspect_wheel(path, WheelName.of(path.name), WheelRules(max_mib))
    return [(fault.check, fault.text) for fault in found.faults]


def metadata(name="onnxruntime", version="1.21.0", more=""):
    text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}"
    return {f"{INFO}/METADATA": text.encode()}


SOUND = {
    "linux": {},
    "old linux tag": {"platform": "manylinux2014_x86_64.manylinux_2_17_x86_64"},
    "arm": {"platform": "manylinux_2_28_aarch64"},
    "windows": {"platform": "win_amd64"},
    "windows arm": {"platform": "win_arm64"},
    "mac": {"platform": MAC},
    "free-threaded": {
        "abi": "cp313t",
        "files": {SO: None, f"{MODULE}.cpython-313t-x86_64-linux-gnu.so": elf() + marks("3.13")},
    },
    "needs CUDA": {"files": {SO: elf(needs={"libcudart.so.12": ["libcudart.so.12"]}) + marks()}},
    "has the CUDA provider": {"project": "onnxruntime_gpu"},
    "needs what it bundles": {
        "files": {
            SO: elf(needs={"libre2-1a.so.9": []}) + marks(),
            "onnxruntime.libs/libre2-1a.so.9": elf(),
        }
    },
    "ARM64X and Hexagon for QNN": {
        "platform": "win_amd64",
        "project": "onnxruntime_qnn",
        "files": {"onnxruntime/Qnn.dll": pe(0xAA64, b".a64xrm"), "onnxruntime/Skel.so": elf(164)},
    },
    "text that starts like a program": {"files": {"onnxruntime/notes.txt": b"MZ is a prefix"}},
    "signed RECORD": {"after": {f"{INFO}/RECORD.p7s": b"signature"}},
}


@pytest.mark.parametrize("how", SOUND.values(), ids=SOUND)
def test_sound_wheels_pass(tmp_path, how):
    assert faults(make_wheel(tmp_path, **how)) == []


DAMAGED = [
    ("record", "another digest", {"after": {"onnxruntime/LICENSE": b"changed"}}),
    ("record", "does not list onnxruntime/new.py", {"after": {"onnxruntime/new.py": b""}}),
    (
        "record",
        "lists the absent",
        {"files": {"onnxruntime/a.py": b""}, "after": {"onnxruntime/a.py": None}},
    ),
    ("record", "has no onnxruntime-1.21.0.dist-info/RECORD", {"after": {f"{INFO}/RECORD": None}}),
    ("record", "not UTF-8", {"after": {f"{INFO}/RECORD": b"\xff"}}),
    ("metadata", "METADATA says onnxruntime 1.20.0", {"files": metadata(version="1.20.0")}),
    ("metadata", "METADATA says onnxruntime-gpu", {"files": metadata("onnxruntime-gpu")}),
    ("metadata", "excludes its own tag", {"files": metadata(more="Requires-Python: >=3.12\n")}),
    ("metadata", "has no", {"files": {f"{INFO}/WHEEL": None}}),
    (
        "metadata",
        "other tags than the name: cp312-cp312-win_amd64",
        {"files": {f"{INFO}/WHEEL": b"Root-Is-Purelib: false\nTag: cp312-cp312-win_amd64\n"}},
    ),
    (
        "metadata",
        "Root-Is-Purelib",
        {"platform": "win_amd64", "files": {f"{INFO}/WHEEL": b"Tag: cp311-cp311-win_amd64\n"}},
    ),
    (
        "metadata",
        "another Python",
        {"files": {SO: None, f"{MODULE}.cpython-312-x86_64-linux-gnu.so": elf() + marks()}},
    ),
    ("architecture", "is ELF for arm64", {"files": {SO: elf(183) + marks()}}),
    ("architecture", "is PE for x86_64; the tag says ELF", {"files": {SO: pe() + marks()}}),
    ("architecture", "is ELF for hexagon", {"files": {"onnxruntime/Skel.so": elf(164)}}),
    (
        "architecture",
        "is PE for arm64",
        {"platform": "win_amd64", "files": {PYD: pe(0xAA64) + marks()}},
    ),
    ("architecture", "is PE for x86_64", {"platform": "win_arm64", "files": {PYD: pe() + marks()}}),
    (
        "architecture",
        "Mach-O for arm64;",
        {"platform": MAC, "files": {SO: mach_o(0x0100000C) + marks()}},
    ),
    ("architecture", "is not an ELF", {"files": {SO: b""}}),
    ("architecture", "no onnxruntime_pybind11_state", {"files": {SO: None}}),
    ("manylinux", "auditwheel", {"platform": "linux_x86_64"}),
    ("manylinux", "knows no manylinux_2_99", {"platform": "manylinux_2_99_x86_64"}),
    (
        "manylinux",
        "GLIBC_2.28, newer than manylinux_2_27",
        {"files": {SO: elf(needs={"libc.so.6": ["GLIBC_2.3", "GLIBC_2.28"]}) + marks()}},
    ),
    (
        "manylinux",
        "GLIBCXX_3.4.30",
        {"files": {SO: elf(needs={"libstdc++.so.6": ["GLIBCXX_3.4.30"]}) + marks()}},
    ),
    ("manylinux", "needs libre2.so.9", {"files": {SO: elf(needs={"libre2.so.9": []}) + marks()}}),
    ("manylinux", "cannot be read", {"files": {f"{CAPI}/a.so": elf()[:70]}}),
    ("cuda", "libcudnn-1a2b.so.9", {"files": {"onnxruntime.libs/libcudnn-1a2b.so.9": elf()}}),
    ("cuda", "libcublasLt.so.12", {"files": {"onnxruntime/libcublasLt.so.12": elf()}}),
    ("cuda", "cudart64_12", {"platform": "win_amd64", "files": {f"{CAPI}/cudart64_12.dll": pe()}}),
    ("cuda", "cudnn_ops", {"platform": "win_amd64", "files": {f"{CAPI}/cudnn_ops64_9.DLL": pe()}}),
    ("size", "release.max_wheel_mib is 1", {"files": {"onnxruntime/big": bytes(1 << 20)}}),
    ("archive", "leads out", {"files": {"../outside.py": b""}}),
    ("archive", ".DS_Store", {"after": {"onnxruntime/.DS_Store": b""}}),
]


@pytest.mark.parametrize(("check", "words", "how"), DAMAGED, ids=[each[1] for each in DAMAGED])
def test_a_damaged_wheel_fails_that_check_alone(tmp_path, check, words, how):
    [(failed, text)] = faults(make_wheel(tmp_path, **how))
    assert failed == check
    assert words in text


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"<html>Sign in</html>", "web page"),
        (lambda data: data.replace(b"__version__", b"__VERSION__"), "__init__.py in the wheel is"),
    ],
)
def test_a_broken_archive(tmp_path, damage, words):
    wheel = make_wheel(tmp_path)
    wheel.write_bytes(damage(wheel.read_bytes()))
    [(check, text)] = faults(wheel)
    assert check == "archive"
    assert words in text


def test_a_member_stored_twice(tmp_path):
    wheel = make_wheel(tmp_path)
    assert faults(append(wheel, SO, elf() + marks())) == [("archive", f"holds more than one {SO}")]


@pytest.mark.parametrize(("algorithm", "checks"), [("sha512", []), ("md5", ["record"])])
def test_record_takes_strong_digests_only(tmp_path, algorithm, checks):
    members = unpack(make_wheel(tmp_path))
    record = "".join(record_line(name, data, algorithm) for name, data in members.items())
    wheel = make_wheel(tmp_path, after={f"{INFO}/RECORD": record.encode()})
    assert [check for check, _ in faults(wheel)] == checks


def test_a_renamed_wheel(tmp_path):
    wheel = make_wheel(tmp_path).rename(tmp_path / f"onnxruntime-1.22.0-cp311-cp311-{LINUX}.whl")
    assert [text.split(" says")[0] for _, text in faults(wheel)[:2]] == [INFO, "METADATA"]


def test_every_fault_comes_at_once(tmp_path):
    files = {SO: elf(183, {"libre2.so.9": []}), "a/libcudart.so.12": elf(), **metadata("other")}
    wheel = make_wheel(tmp_path, files=files, after={"a/new.py": b""})
    checks = [check for check, _ in faults(wheel, max_mib=0.0001)]
    assert checks == [
        "size",
        "record",
        "metadata",
        "architecture",
        "manylinux",
        "cuda",
        "stray",
        "module",
    ]


def mutated(data):
    def apply(changes):
        changed = bytearray(data)
        for at, value in changes:
            changed[at] = value
        return bytes(changed)

    change = st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255))
    return st.lists(change, min_size=1, max_size=6).map(apply)


@given(st.one_of(*map(mutated, [elf(), pe(), mach_o(7, 12)])), st.integers(0, 400))
def test_any_header_is_identified_or_not(data, length):
    found = binaries.identify(data[:length])
    assert found is None or found.format in ("ELF", "PE", "Mach-O")


@settings(max_examples=150)
@given(st.data())
def test_any_damage_is_a_finding_and_no_crash(tmp_path, data):
    members = unpack(make_wheel(tmp_path))
    name = data.draw(st.sampled_from(sorted(members)))
    changed = data.draw(mutated(members[name]))
    wheel = make_wheel(tmp_path, after={name: changed})
    found = faults(wheel)
    assert found or changed == members[name] or name.endswith("RECORD")
    wheel.write_bytes(data.draw(mutated(wheel.read_bytes())))
    assert isinstance(faults(wheel), list)
