"""Reads a wheel's libraries: their processors, what they load, and whether users will have that."""

from __future__ import annotations

import fnmatch
import functools
import json
import re
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import IO, Any

from noxyard.ort.wheels import Platform

# Identifying a binary's format and processors from its first bytes.

HEAD = 1 << 16
"""How many of a file's first bytes `identify` needs."""

_ELF = {3: "x86", 40: "arm", 62: "x86_64", 164: "hexagon", 183: "arm64"}
_PE = {0x014C: "x86", 0x01C4: "arm", 0x8664: "x86_64", 0xAA64: "arm64"}
_MACH_O = {7: "x86", 12: "arm", 0x01000007: "x86_64", 0x0100000C: "arm64"}
# The size of one entry in a universal binary's table.
_UNIVERSAL = {b"\xca\xfe\xba\xbe": 20, b"\xca\xfe\xba\xbf": 32}
_FIRST_JAVA_VERSION = 45


@dataclass(frozen=True)
class Binary:
    format: str
    architectures: frozenset[str]
    """The processors that it runs on. The set is empty if the header is truncated."""

    def __str__(self) -> str:
        return f"{self.format} for {' and '.join(sorted(self.architectures)) or 'no processor'}"


def identify(head: bytes) -> Binary | None:
    """Return a binary's format and processors, or None if it is no ELF, PE or Mach-O file."""
    for name, read in (("ELF", _elf), ("PE", _pe), ("Mach-O", _mach_o)):
        try:
            found = read(head)
        except (struct.error, IndexError):
            found = []
        if found is not None:
            return Binary(name, frozenset(found))
    return None


def _elf(head: bytes) -> list[str] | None:
    if not head.startswith(b"\x7fELF"):
        return None
    (machine,) = struct.unpack_from(">H" if head[5] == 2 else "<H", head, 18)
    return [_name(_ELF, machine)]


def _pe(head: bytes) -> list[str] | None:
    start = int.from_bytes(head[60:64], "little")
    if not head.startswith(b"MZ") or head[start : start + 4] != b"PE\0\0":
        return None
    machine, sections, optional_size = struct.unpack_from("<HH12xH", head, start + 4)
    table = start + 24 + optional_size
    names = {head[at : at + 8].rstrip(b"\0") for at in range(table, table + 40 * sections, 40)}
    found = [_name(_PE, machine)]
    # An ARM64X library calls itself ARM64, and also loads into x64 processes on such a machine.
    if found == ["arm64"] and names & {b".a64xrm", b".hexpthk"}:
        found.append("x86_64")
    return found


def _mach_o(head: bytes) -> list[str] | None:
    if head.startswith((b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe")):
        return [_name(_MACH_O, struct.unpack_from("<I", head, 4)[0])]
    if (size := _UNIVERSAL.get(head[:4])) is None:
        return None
    (count,) = struct.unpack_from(">I", head, 4)
    if count >= _FIRST_JAVA_VERSION:  # Class files start with the same four bytes.
        return None
    return [_name(_MACH_O, struct.unpack_from(">I", head, 8 + size * i)[0]) for i in range(count)]


def _name(known: dict[int, str], machine: int) -> str:
    return known.get(machine, f"processor {machine:#x}")


# The libraries that a Windows or macOS binary loads, and whether users will have them.

# Parts of Windows, and of the Visual C++ runtime that ONNX Runtime tells its users to install.
# DirectML.dll is left out, since the copy in Windows is too old. libcdsprpc is Qualcomm's driver.
_ON_WINDOWS = re.compile(
    r"""( (api|ext)-ms-.* | python3\d*t? | ucrtbase | msvcrt | (vcomp|concrt)140
    | (msvcp|vcruntime)140(_\d|_atomic_wait|_codecvt_ids|_threads)?
    | advapi32 | bcrypt(primitives)? | cfgmgr32 | combase | comctl32 | crypt32 | d3d1[12]
    | d3dcompiler_47 | dbghelp | dnsapi | dxcore | dxgi | gdi32 | iphlpapi | kernel32 | kernelbase
    | mfplat | mswsock | ncrypt | netapi32 | normaliz | ntdll | ole32 | oleaut32 | pdh | powrprof
    | propsys | psapi | rpcrt4 | secur32 | setupapi | shcore | shell32 | shlwapi | user32 | userenv
    | version | wer | winhttp | wininet | winmm | wintrust | wldap32 | ws2_32 | libcdsprpc
    )\.dll""",
    re.VERBOSE | re.IGNORECASE,
)
_ON_MACOS = ("/usr/lib/", "/System/Library/")


def read_needs(path: Path, binary_format: str) -> LibraryNeeds | None:
    """Return the libraries that a binary loads, or None if it is damaged."""
    if binary_format == "ELF":
        with path.open("rb") as file:
            return LibraryNeeds.read(file)
    try:
        return _pe_needs(path) if binary_format == "PE" else _mach_o_needs(path)
    except Exception:  # Both libraries let through whatever bad offsets make them raise.
        return None


def _pe_needs(path: Path) -> LibraryNeeds | None:
    import pefile

    with pefile.PE(str(path), fast_load=True) as pe:
        ends = (each.PointerToRawData + each.SizeOfRawData for each in pe.sections)
        if not pe.sections or max(ends) > path.stat().st_size:
            return None
        tables = ("DIRECTORY_ENTRY_IMPORT", "DIRECTORY_ENTRY_DELAY_IMPORT")
        pe.parse_data_directories([pefile.DIRECTORY_ENTRY[f"IMAGE_{each}"] for each in tables])
        return LibraryNeeds({e.dll.decode(): [] for each in tables for e in getattr(pe, each, ())})


def _mach_o_needs(path: Path) -> LibraryNeeds | None:
    from macholib.mach_o import LC_BUILD_VERSION, LC_VERSION_MIN_MACOSX
    from macholib.MachO import MachO

    halves = MachO(str(path), allow_unknown_load_commands=True).headers
    for half in halves:
        ends = (c.fileoff + c.filesize for _, c, _ in half.commands if hasattr(c, "filesize"))
        if half.offset + max(ends, default=0) > path.stat().st_size:
            return None
    fields = {LC_BUILD_VERSION: "minos", LC_VERSION_MIN_MACOSX: "version"}
    oldest = {
        _name(_MACH_O, half.header.cputype): divmod(int(getattr(body, fields[load.cmd])) >> 8, 256)
        for half in halves
        for load, body, _ in half.commands
        if load.cmd in fields
    }
    names = (name for half in halves for _, _, name in half.walkRelocatables())
    return LibraryNeeds({name: [] for name in names}, macos=oldest)


def unmet_needs(needs: LibraryNeeds, system: str, bundled: Collection[str]) -> Iterator[str]:
    """Yield the needed libraries that are neither in the system nor among the files `bundled`."""
    for library in needs.libraries:
        if system == "windows":
            held = library.lower() in map(str.lower, bundled)
            found = held or bool(_ON_WINDOWS.fullmatch(library) or CUDA_FILE.fullmatch(library))
        else:
            # An absolute path names a file on the builder, whatever the wheel holds.
            held = library.startswith("@") and library.rpartition("/")[2] in bundled
            found = held or library.startswith(_ON_MACOS)
        if not found:
            yield library


# Checking a Linux library against its manylinux tag. Unlike auditwheel, this runs on any system.

CUDA_LIBRARIES = (
    "cuda", "cublas", "cublasLt", "cudart", "cudnn", "cufft", "cufftw", "cupti", "curand",
    "cusolver", "cusparse", "nccl", "nvJitLink", "nvrtc", "nvrtc-builtins",
    "nvinfer", "nvinfer_plugin", "nvonnxparser",
)  # fmt: skip
"""Users install these libraries themselves. A wheel may need them, but must not bundle them."""

CUDA_SONAMES = tuple(f"lib{name}.so*" for name in CUDA_LIBRARIES)
CUDA_FILE = re.compile(
    # libcudnn.so.9, auditwheel's libcudnn-1a2b3c4d.so.9, cudnn_ops64_9.dll, nvcuda.dll
    rf"(lib|nv)?({'|'.join(CUDA_LIBRARIES)})([-_\d][^/]*)?\.(so(\.\d+)*|dll)",
    re.IGNORECASE,
)
_LOADERS = "ld-linux*.so.*"


@dataclass(frozen=True)
class LibraryNeeds:
    """The libraries that a binary loads, each with the symbol versions that it takes from it."""

    libraries: dict[str, list[str]]
    executable_stack: bool = False
    macos: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The oldest macOS that it loads on, by processor."""

    @classmethod
    def read(cls, file: IO[bytes]) -> LibraryNeeds | None:
        """Read what an ELF file loads. Return None if it is damaged."""
        from elftools.elf.elffile import ELFFile

        try:
            elf: Any = ELFFile(file)
            libraries: dict[str, list[str]] = {
                tag.needed: []
                for section in elf.iter_sections("SHT_DYNAMIC")
                for tag in section.iter_tags("DT_NEEDED")
            }
            for section in elf.iter_sections("SHT_GNU_verneed"):
                # The counts in a damaged file can be endless; each entry takes 16 bytes.
                if section.num_versions() * 16 > min(section["sh_size"], 1 << 16):
                    return None
                for library, versions in section.iter_versions():
                    libraries[library.name] = [version.name for version in versions]
            # With no section table, what it needs would go unseen.
            return cls(libraries, _wants_executable_stack(elf)) if elf.num_sections() else None
        except Exception:  # pyelftools lets through whatever its arithmetic on bad offsets raises.
            return None


def _wants_executable_stack(elf: Any) -> bool:
    flags = {segment["p_type"]: segment["p_flags"] for segment in elf.iter_segments()}
    if "PT_INTERP" in flags:  # glibc refuses an executable stack only in a library.
        return False
    if "PT_GNU_STACK" in flags:
        return bool(flags["PT_GNU_STACK"] & 1)
    # With no such header, the stack is executable on x86-64.
    return "PT_LOAD" in flags and elf["e_machine"] == "EM_X86_64"


def manylinux_breaches(
    needs: LibraryNeeds, platform: Platform, bundled: Collection[str]
) -> Iterator[str]:
    """Yield each library or symbol version that the binary needs and its tag does not promise."""
    policy = _policy(platform)
    tag = f"manylinux_2_{platform.glibc}"
    if policy is None:
        yield f"cannot be checked: auditwheel knows no {tag}_{platform.uname}"
        return
    allowed = policy["symbol_versions"][platform.uname]
    too_new = set()
    for library, versions in needs.libraries.items():
        if library in bundled or any(fnmatch.fnmatchcase(library, each) for each in CUDA_SONAMES):
            continue
        if library not in policy["lib_whitelist"] and not fnmatch.fnmatchcase(library, _LOADERS):
            yield f"needs {library}, which is neither in the wheel nor part of {tag}"
            continue
        for version in versions:
            family, _, number = version.partition("_")
            if family in allowed and number not in allowed[family]:
                too_new.add(version)
    if too_new:
        yield f"needs {', '.join(sorted(too_new))}, newer than {tag} allows"


@functools.cache
def _policy(platform: Platform) -> dict[str, Any] | None:
    table = resources.files("auditwheel") / "policy" / "manylinux-policy.json"
    for policy in json.loads(table.read_bytes()):
        named = policy["name"] == f"manylinux_2_{platform.glibc}"
        if named and platform.uname in policy["symbol_versions"]:
            return dict(policy)
    return None
