"""Small wheels to damage."""

import base64
import hashlib
import struct
import warnings
import zipfile

import msgspec
from packaging.tags import parse_tag
from packaging.version import Version

from noxyard.core.facts import Facts
from noxyard.core.files import sha256_file
from noxyard.core.records import Manifest, ManifestFile
from noxyard.ort.release.matrix import Matrix
from noxyard.ort.release.settings import Package

LINUX = "manylinux_2_27_x86_64.manylinux_2_28_x86_64"
CAPI = "onnxruntime/capi"
MODULE = f"{CAPI}/onnxruntime_pybind11_state"
LEGS = Matrix.of(Package(python=("3.11",), legs=("*_cpu_*",)), Facts()).legs
PLATFORMS = {"linux": LINUX, "windows": "win_amd64", "mac": "macosx_13_0_universal2"}
COMMIT = "a" * 40
PROMISED = {
    "onnxruntime_gpu": ["onnxruntime_providers_cuda", "onnxruntime_providers_shared"],
    "onnxruntime_directml": ["DirectML"],
    "onnxruntime_qnn": ["onnxruntime_providers_qnn", "onnxruntime_providers_shared", "QnnHtp"],
}


def elf(machine=62, needs=None, segments=()):
    """A 64-bit library with nothing in it but what it needs: {library: [symbol versions]}."""
    needs = {"libc.so.6": ["GLIBC_2.17"]} if needs is None else needs
    words = [*needs, *(version for versions in needs.values() for version in versions)]
    strings = b"\0" + b"".join(word.encode() + b"\0" for word in words)

    def at(word):
        return strings.index(b"\0" + word.encode() + b"\0") + 1

    dynamic = b"".join(struct.pack("<qQ", 1, at(library)) for library in needs) + bytes(16)
    versioned = {library: versions for library, versions in needs.items() if versions}
    verneed = b""
    for library, versions in versioned.items():
        verneed += struct.pack("<HHIII", 1, len(versions), at(library), 16, 16 + 16 * len(versions))
        verneed += b"".join(struct.pack("<IHHII", 0, 0, 2, at(each), 16) for each in versions)
    body, table = b"", bytes(64)
    for kind, data, info in (3, strings, 0), (6, dynamic, 0), (0x6FFFFFFE, verneed, len(versioned)):
        table += struct.pack("<IIQQQQIIQQ", 0, kind, 0, 0, 64 + len(body), len(data), 1, info, 1, 0)
        body += data
    start = 64 + len(body) + len(table)
    table += b"".join(struct.pack("<II48x", kind, flags) for kind, flags in segments)
    fields = (3, machine, 1, 0, start, 64 + len(body), 0, 64, 56, len(segments), 64, 4, 1)
    return b"\x7fELF\2\1\1" + bytes(9) + struct.pack("<HHIQQQIHHHHHH", *fields) + body + table


def pe(machine=0x8664, section=b".text", needs=("KERNEL32.dll",)):
    """A 64-bit library whose one section is its import table."""
    address, offset = 0x1000, 0x200
    thunks = address + 20 * (len(needs) + 1)
    table, names = b"", b""
    for library in needs:
        table += struct.pack("<5I", thunks, 0, 0, thunks + 16 + len(names), thunks)
        names += library.encode() + b"\0"
    body = (table + bytes(20) + struct.pack("<QQ", 1 << 63 | 1, 0) + names).ljust(offset, b"\0")
    optional = struct.pack("<H22xQII16xII44xI", 0x20B, 1 << 32, address, offset, 0x2000, offset, 16)
    optional += struct.pack("<8xII112x", address, len(table) + 20)
    head = b"MZ" + bytes(58) + struct.pack("<I", 64) + b"PE\0\0"
    head += struct.pack("<HH12xHH", machine, 1, len(optional), 0x2022) + optional
    head += struct.pack("<8s4I12xI", section, offset, address, offset, offset, 0x40000040)
    return head.ljust(offset, b"\0") + body


def mach_o(*processors, needs=("/usr/lib/libSystem.B.dylib",), macos=(11, 0)):
    """A universal library, each half of which has only the commands that load `needs`."""
    loads = b"".join(struct.pack("<3I12x104s", 0xC, 128, 24, each.encode()) for each in needs)
    loads += struct.pack("<4I8x", 0x32, 24, 1, macos[0] << 16 | macos[1] << 8)
    table, halves = b"", b""
    for each in processors:
        half = struct.pack("<6I8x", 0xFEEDFACF, each, 0, 6, len(needs) + 1, len(loads)) + loads
        table += struct.pack(">5I", each, 0, 8 + 20 * len(processors) + len(halves), len(half), 0)
        halves += half
    return b"\xca\xfe\xba\xbe" + struct.pack(">I", len(processors)) + table + halves


def marks(python="3.11", version="1.21.0"):
    """The text that the real module holds, to put after a library's bytes."""
    return f"PyInit_onnxruntime_pybind11_state\0{python}\0{version}\0".encode()


def _binaries(platform, project, abi, version):
    text = marks(f"3.{abi[3:].rstrip('t')}", Version(version).base_version)
    promised = PROMISED.get(project, ())
    if platform.startswith("win"):
        machine = 0xAA64 if "arm64" in platform else 0x8664
        libraries = {f"{CAPI}/{name}.dll": pe(machine) for name in promised}
        return {f"{MODULE}.pyd": pe(machine, needs=[f"python{abi[2:]}.dll"]) + text, **libraries}
    if platform.startswith("macosx"):
        return {f"{MODULE}.so": mach_o(0x01000007, 0x0100000C) + text}
    library = elf(183 if "aarch64" in platform else 62)
    return {f"{MODULE}.so": library + text, **{f"{CAPI}/lib{n}.so": library for n in promised}}


def record_line(name, data, algorithm="sha256"):
    digest = base64.urlsafe_b64encode(hashlib.new(algorithm, data).digest()).rstrip(b"=").decode()
    return f"{name},{algorithm}={digest},{len(data)}\n"


def make_wheel(
    folder,
    platform=LINUX,
    project="onnxruntime",
    version="1.21.0",
    abi="cp311",
    files=(),
    after=(),
    metadata="",
):
    """`files` change the contents (None removes one); `after` does so once RECORD is written.

    `metadata` is added to METADATA.
    """
    tag = f"{abi.rstrip('t')}-{abi}-{platform}"
    info = f"{project}-{version}.dist-info"
    tags = "".join(f"Tag: {each}\n" for each in sorted(map(str, parse_tag(tag))))
    metadata = f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\n{metadata}"
    members = {
        "onnxruntime/__init__.py": f"__version__ = {version!r}\n".encode(),
        "onnxruntime/LICENSE": b"MIT License",
        "onnxruntime/ThirdPartyNotices.txt": b"Notices",
        **({"onnxruntime/Qualcomm_LICENSE.pdf": b"%PDF"} if "qnn" in project else {}),
        **_binaries(platform, project, abi, version),
        f"{info}/METADATA": metadata.encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\n{tags}".encode(),
    }
    return pack(folder / f"{project}-{version}-{tag}.whl", {**members, **dict(files)}, after)


def pack(path, members, after=()):
    record = "-".join(path.name.split("-")[:2]) + ".dist-info/RECORD"
    members = {name: data for name, data in members.items() if data is not None and name != record}
    lines = "".join(record_line(name, data) for name, data in members.items())
    members = {**members, record: f"{lines}{record},,\n".encode(), **dict(after)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(zipfile.ZipInfo(name), data)
    return path


def describe(wheel, **changes):
    """Write the manifest that a leg leaves beside its wheel."""
    file = ManifestFile(wheel.name, sha256_file(wheel), wheel.stat().st_size, "644")
    about = {"smoke_test": "leg:smoke"}
    made = Manifest("wheel", "run-1", "package", (file,), COMMIT, False, ("leg:smoke",), about)
    msgspec.structs.replace(made, **changes).write(wheel.parent)
    return wheel


def unpack(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}


def append(path, name, data):
    with warnings.catch_warnings(), zipfile.ZipFile(path, "a") as archive:
        warnings.simplefilter("ignore")
        archive.writestr(name, data)
    return path
