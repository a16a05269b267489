"""Checks one wheel: its archive, its metadata, its binaries and its Python imports."""

from __future__ import annotations

import base64
import contextlib
import csv
import fnmatch
import functools
import hashlib
import io
import mmap
import re
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from email.utils import parseaddr
from itertools import chain
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from packaging.metadata import Metadata, parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from noxyard.core.files import MIB, size_text
from noxyard.core.network.zips import Archive, open_zip
from noxyard.errors import NoxyardError
from noxyard.ml.gpu_code import CUDA_LIBRARY, Code, code_in
from noxyard.ort.release import binaries
from noxyard.ort.release.binaries import (
    CUDA_FILE,
    Binary,
    LibraryNeeds,
    manylinux_breaches,
    read_needs,
    unmet_needs,
)
from noxyard.ort.release.findings import Fault, listed
from noxyard.ort.release.imports import PACKAGE, ParsedModule, WheelModules
from noxyard.ort.release.settings import is_version
from noxyard.ort.wheels import Platform, WheelName

_LIBRARY = re.compile(r".*\.(so(\.\d+)*|dll|pyd|dylib|exe)", re.IGNORECASE)
_MODULE_ABI = re.compile(r"\.(?:cpython-|cp)(\d+t?)-")
_PRODUCT_VERSION = re.compile("ProductVersion".encode("utf-16-le") + rb"\0+(1\0\.\0\d\0\d\0)\.\0")
_HASHES = ("sha256", "sha384", "sha512")


@dataclass(frozen=True)
class WheelRules:
    max_mib: float
    pypi: bool = False
    """Apply the rules that only PyPI has."""
    libraries: tuple[str, ...] = ()
    """The libraries that the wheel's target requires it to hold."""


@dataclass(frozen=True)
class ModuleMarks:
    """Holds the strings in a native library that show what it was compiled as."""

    has_entry_point: bool
    names_bridge: bool
    """Whether it names onnxruntime_providers_shared, the library that loads providers."""
    pythons: frozenset[str]
    """The Python versions in it. pybind11 stores one, to check it when the module is imported."""
    releases: frozenset[str]
    """Every string that looks like a release of ONNX Runtime, such as `1.21.0`."""
    product: str
    """The release in a DLL's version resource, such as `1.21`. Many builds state none there."""

    @classmethod
    def read(cls, path: Path) -> ModuleMarks:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            product = _PRODUCT_VERSION.search(data) if data[:2] == b"MZ" else None
            return cls(
                data.find(b"PyInit_onnxruntime_pybind11_state") >= 0,
                any(data.find(_PROVIDER_BRIDGE.encode(c)) >= 0 for c in ("ascii", "utf-16-le")),
                frozenset(map(bytes.decode, re.findall(rb"(3\.[12]\d)\0", data))),
                frozenset(map(bytes.decode, re.findall(rb"(1\.\d\d\.\d\d?)\0", data))),
                product[1].decode("utf-16-le") if product else "",
            )


@dataclass(frozen=True)
class Member:
    """One file of a wheel, as it was found when unpacked."""

    sha256: str
    size: int
    binary: Binary | None = None
    needs: LibraryNeeds | None = None
    marks: ModuleMarks | None = None
    gpu_code: Code | None = None


@dataclass
class Inspection:
    """The faults of one wheel, and the facts about it that the checks across wheels need."""

    faults: list[Fault] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """The modules that the model tools import, and the wheel lacks."""
    requirements: dict[str, str] | None = None
    """The result of `wheel_requirements`, or None if METADATA cannot be read."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each binary."""
    gpu_code: Code | None = None
    """The GPU architectures in its CUDA library, if it has one."""

    def add(self, check: str, found: Iterable[Fault | str]) -> None:
        """Add a check's faults. An error that ends the check becomes a fault too."""
        try:
            for each in found:
                self.faults.append(each if isinstance(each, Fault) else Fault(check, each))
        except NoxyardError as error:
            self.faults.append(Fault(check, error.message))


def inspect_wheel(
    path: Path, name: WheelName, rules: WheelRules, tick: Callable[[], object] = lambda: None
) -> Inspection:
    """Run every check on the wheel. `tick` is called often, and may raise to cancel the work."""
    found = Inspection()
    if (size := path.stat().st_size) > rules.max_mib * MIB:
        found.add("size", [f"is {size_text(size)}; release.max_wheel_mib is {rules.max_mib:g}"])
    platforms = [each for each in name.platforms if each]
    try:
        with open_zip(path, label="the wheel") as archive, tempfile.TemporaryDirectory() as folder:
            members = {}
            for member in archive.names:
                try:
                    members[member] = _scan(archive, member, Path(folder, "binary"), tick)
                except NoxyardError as error:
                    found.add("archive", [error.message])
            found.libraries = {n: each.sha256 for n, each in members.items() if each.binary}
            found.gpu_code = next((m.gpu_code for m in members.values() if m.gpu_code), None)
            cuda = [n for n in archive.names if CUDA_FILE.fullmatch(PurePosixPath(n).name)]
            found.add("archive", _badly_stored(path, archive))
            found.add("record", _record(archive, members))
            found.add("metadata", _metadata(archive, name))
            found.add("architecture", _architecture(archive, members, name, platforms))
            found.add("manylinux", _manylinux(archive, members, platforms))
            found.add("cuda", listed("bundles", cuda))
            if len(members) == len(archive.names):  # Otherwise a damaged member is reported twice.
                _inspect_contents(found, archive, members, name, rules)
    except NoxyardError as error:
        found.add("archive", [error.message])
    return found


def _inspect_contents(
    found: Inspection,
    archive: Archive,
    members: dict[str, Member],
    name: WheelName,
    rules: WheelRules,
) -> None:
    for member in members:
        if re.fullmatch(r"[^/]+\.dist-info/METADATA", member):
            data, folder = archive.read(member), member.replace("METADATA", "licenses/")
            licences = [n.removeprefix(folder) for n in members if n.startswith(folder)]
            found.add("index", _index_faults(data, licences, rules.pypi))
            found.requirements = wheel_requirements(data)
    found.add("stray", _strays(archive.names))
    found.add("provider", _providers(members, name, rules.libraries))
    if not archive.matching("*.py"):
        found.add("package", [NO_PYTHON])
        return
    modules = WheelModules(archive, name.os)
    found.add("licence", _licences(archive))
    found.add("version", _identity(modules, name))
    keys = found.requirements or ()
    required = [Requirement(key).name for key in keys if not is_extra(key)]
    found.add("imports", modules.faults(required))
    found.add("module", _native_module(members, name))
    found.add("library", _loaded_libraries(members, name.os))
    found.add("library", _own_libraries(members, name))
    found.add("system", _loading(members, name))
    known = {fault.subject for fault in found.faults}
    found.gaps = [gap for gap in modules.gaps_in_tools() if gap not in known]


def _scan(archive: Archive, name: str, copy: Path, tick: Callable[[], object]) -> Member:
    chunks = archive.chunks(name)
    first = next(chunks, b"")
    digest, size, binary = hashlib.sha256(), 0, binaries.identify(first[: binaries.HEAD])
    # A binary's tables lie anywhere in it, and a zip member cannot be read backwards.
    with copy.open("wb") as file:
        for chunk in chain([first], chunks):
            if binary:
                file.write(chunk)
            digest.update(chunk)
            size += len(chunk)
            tick()
    if binary is None:
        return Member(digest.hexdigest(), size)
    marked = MODULE.fullmatch(name) or _OWN_LIBRARY.fullmatch(name)
    marks, code = ModuleMarks.read(copy) if marked else None, None
    if fnmatch.fnmatch(name, CUDA_LIBRARY):
        with copy.open("rb") as library:
            code = code_in(iter(lambda: library.read(MIB), b""))
    return Member(digest.hexdigest(), size, binary, read_needs(copy, binary.format), marks, code)


def _badly_stored(path: Path, archive: Archive) -> Iterator[str]:
    """Yield the repeated and badly named members, which `Archive` accepts but installers do not."""
    with zipfile.ZipFile(path) as zipped:
        stored = Counter(name for name in zipped.namelist() if not name.endswith("/"))
    yield from listed("holds more than one", [name for name in stored if stored[name] > 1])
    yield from listed("holds the stray or badly named", sorted(set(stored) - set(archive.names)))


def _dist_info(archive: Archive, file: str) -> str:
    folders = {name.partition("/")[0] for name in archive.names if "/" in name}
    found = [folder for folder in folders if folder.endswith(".dist-info")]
    if len(found) != 1:
        raise NoxyardError(f"has {len(found)} .dist-info folders, not one")
    if (member := f"{found[0]}/{file}") not in archive.names:
        raise NoxyardError(f"has no {member}")
    return member


def _record(archive: Archive, members: dict[str, Member]) -> Iterator[str]:
    record = _dist_info(archive, "RECORD")
    try:
        text = archive.read(record).decode()
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if row]
    except (UnicodeDecodeError, csv.Error) as error:
        raise NoxyardError(f"RECORD is not UTF-8 CSV ({error})") from None
    yield from listed("RECORD lacks three fields for", [row[0] for row in rows if len(row) != 3])
    named, present = {row[0] for row in rows}, set(archive.names)
    signatures = {f"{record}.jws", f"{record}.p7s"}
    yield from listed("RECORD lists the absent", sorted(named - present))
    yield from listed("RECORD does not list", sorted(present - named - signatures))
    changed = []
    for name, claimed, size in (row for row in rows if len(row) == 3):
        if name == record or name not in members:
            continue
        algorithm, _, value = claimed.partition("=")
        digest = _encoded(bytes.fromhex(members[name].sha256))
        if algorithm in _HASHES[1:]:
            other = hashlib.new(algorithm)
            for chunk in archive.chunks(name):
                other.update(chunk)
            digest = _encoded(other.digest())
        if algorithm not in _HASHES or value != digest or size not in ("", str(members[name].size)):
            changed.append(name)
    yield from listed("RECORD has another digest or size for", changed)


def _metadata(archive: Archive, name: WheelName) -> Iterator[str]:
    member = _dist_info(archive, "METADATA")
    folder = member.partition("/")[0]
    fields = BytesHeaderParser().parsebytes(archive.read(member))
    for where, (project, _, version) in {
        folder: folder.removesuffix(".dist-info").rpartition("-"),
        "METADATA": (str(fields["Name"]), "", str(fields["Version"])),
    }.items():
        if not name.is_of(project, version):
            yield f"{where} says {project} {version}; the name says {name.project} {name.version}"

    requires = str(fields.get("Requires-Python", ""))
    for python in {
        tag.interpreter for tag in name.tags if re.fullmatch(r"cp3\d+", tag.interpreter)
    }:
        with contextlib.suppress(ValueError):  # The `index` check reports an invalid range.
            if not SpecifierSet(requires).contains(f"3.{python[3:]}.99"):
                yield f"Requires-Python {requires} excludes its own tag, {python}"

    wheel = BytesHeaderParser().parsebytes(archive.read(_dist_info(archive, "WHEEL")))
    tags = sorted({str(tag).strip().lower() for tag in wheel.get_all("Tag", [])})
    if tags != sorted(map(str, name.tags)):
        yield f"WHEEL has other tags than the name: {', '.join(tags) or 'none'}"
    if str(wheel["Root-Is-Purelib"]).strip().lower() != "false":
        yield "WHEEL does not say Root-Is-Purelib: false"

    for module in filter(MODULE.fullmatch, archive.names):
        if (abi := _MODULE_ABI.search(module)) and {t.abi for t in name.tags} != {f"cp{abi[1]}"}:
            yield f"{module} is for another Python than the tag"


def _architecture(
    archive: Archive, members: dict[str, Member], name: WheelName, platforms: list[Platform]
) -> Iterator[Fault | str]:
    if not any(map(MODULE.fullmatch, archive.names)):
        yield "has no onnxruntime_pybind11_state module"
    wanted = {Binary(each.format, each.architectures) for each in platforms}
    for path, member in members.items():
        if (binary := member.binary) is None:
            if _LIBRARY.fullmatch(path):
                yield Fault("architecture", f"{path} is not an ELF, PE or Mach-O file", path)
        elif binary.architectures == {"hexagon"} and name.project == "onnxruntime-qnn":
            continue  # It runs on the NPU.
        else:
            for want in wanted:
                if binary.format != want.format or not want.architectures <= binary.architectures:
                    yield Fault("architecture", f"{path} is {binary}; the tag says {want}", path)


def _manylinux(
    archive: Archive, members: dict[str, Member], platforms: list[Platform]
) -> Iterator[Fault | str]:
    linux = [each for each in platforms if each.os == "linux"]
    if not linux:
        return
    if any(each.glibc is None for each in linux):
        yield "has a plain linux tag: it did not go through auditwheel"
        return
    oldest = min(linux, key=lambda each: each.glibc or 0)
    bundled = {PurePosixPath(name).name for name in archive.names}
    for path, member in members.items():
        if member.binary is None or member.binary.format != "ELF":
            continue
        unreadable = ["is an ELF file whose tables cannot be read"]
        for text in (
            manylinux_breaches(member.needs, oldest, bundled) if member.needs else unreadable
        ):
            yield Fault("manylinux", f"{path} {text}", path)


def _encoded(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


# Whether a wheel holds all of ONNX Runtime, and nothing else.

MODULE = re.compile(r"onnxruntime/capi/onnxruntime_pybind11_state\b.*\.(so|pyd)")
_OWN_LIBRARY = re.compile(
    r"(?:.*/)?(?:lib)?onnxruntime(?:_providers_(?P<provider>\w+))?(?:-[0-9a-f]{8})?"
    r"\.[\d.]*(so|dll|dylib)[\d.]*"
)
NO_PYTHON = Fault("package", "holds no Python file, so it cannot be imported", "python")

_LICENCES = ("LICENSE", "ThirdPartyNotices.txt")
_BUILD_INFO = f"{PACKAGE}.capi.build_and_package_info"
# The libraries that a project's name promises.
_PROMISED = {
    "onnxruntime-gpu": ("onnxruntime_providers_cuda",),
    "onnxruntime-directml": ("DirectML",),
    "onnxruntime-qnn": ("onnxruntime_providers_qnn", "QnnHtp"),
}
_PROVIDER_BRIDGE = "onnxruntime_providers_shared"
_CAPI_LIBRARY = re.compile(r"onnxruntime/capi/(?:lib)?([^/]+?)\.(?:so|dll|dylib)", re.IGNORECASE)
_OWN_FOLDER = re.compile(r"onnxruntime|onnxruntime[\w.+!-]*\.(dist-info|libs|data)", re.IGNORECASE)
# The kinds of stray file. Each pattern matches one component of a path.
_STRAYS = {
    "debug symbols": r".*\.(pdb|dsym|debug|dbg|dwo|dwp|sym|map)",
    "what a build leaves": r"build|_deps|dist|debug|release|relwithdebinfo|minsizerel|cmakefiles"
    r"|cmakecache\.txt|compile_commands\.json|.*\.(o|obj|a|lib|exp|ilk|ninja|tlog|whl|egg-info)",
    "compiled Python": r"__pycache__|.*\.py[co]",
    "what a tool or an editor leaves": r"\.(git.*|\w+_cache|vs|vscode|idea)|core\.\d+|thumbs\.db"
    r"|.*(~|\.(orig|rej|bak|swp|tmp|log))",
    "a file that may hold a secret": r"\.(env|netrc|pypirc)|id_(rsa|ed25519)|.*\.(key|pfx|p12|snk)",
}


def _licences(archive: Archive) -> Iterator[Fault]:
    for file in _LICENCES:
        member = f"{PACKAGE}/{file}"
        if member not in archive.names or not archive.read(member).strip():
            yield Fault("licence", f"{member} is missing or empty", file)
    if archive.matching("Qnn*.dll") and not archive.matching("Qualcomm*licen[cs]e*"):
        yield Fault("licence", "holds Qualcomm's libraries without their licence", "Qualcomm")


def _identity(modules: WheelModules, name: WheelName) -> Iterator[Fault]:
    """Check that the package reports the project and the version in the wheel's name."""
    if (package := modules.parsed(PACKAGE)) is None:
        yield Fault("package", f"has no {PACKAGE}/__init__.py", "__init__.py")
    elif isinstance(package, ParsedModule):
        # A nightly's suffix is only in the build's own module, which replaces this at import.
        stated = package.constants.get("__version__", "missing")
        if not is_version(stated) or Version(stated).release != name.version.release:
            yield Fault("version", f"__version__ in __init__.py is {stated}", "__init__.py")

    file = "build_and_package_info.py"
    if isinstance(info := modules.parsed(_BUILD_INFO), ParsedModule):
        project, version = (info.constants.get(key, "?") for key in ("package_name", "__version__"))
        if not name.is_of(project, version):
            yield Fault("version", f"{file} says {project} {version}", file)
    elif f"{PACKAGE}.capi.onnxruntime_validation" in modules:  # The module that reads it.
        yield Fault("version", f"{file} is missing or damaged", file)


def _native_module(members: Mapping[str, Member], name: WheelName) -> Iterator[Fault]:
    """Check that the native module is ONNX Runtime's, of this release and for this Python."""
    python, release = f"3.{name.abi[3:].rstrip('t')}", _release(name)
    for path, member in members.items():
        if (marks := member.marks) is None or not MODULE.fullmatch(path):
            continue
        if not marks.has_entry_point:
            yield Fault("module", f"{path} is some other library", "entry-point")
        if path.endswith(".pyd") != (name.os == "windows"):
            yield Fault("module", f"{path} has another system's extension", "name")
        if marks.releases and release not in marks.releases:
            yield Fault("module", f"{path} was not compiled from {release}", "version")
        # Only the Windows module names its Python's library, and with it the whole ABI.
        needs = member.needs.libraries if member.needs else {}
        linked = [each for each in needs if re.fullmatch(r"python3\d+t?\.dll", each.lower())]
        if linked and linked[0].lower() != f"python{name.abi[2:]}.dll":
            yield Fault("module", f"{path} needs {linked[0]}; the tag says {name.abi}", "python")
        elif marks.pythons and python not in marks.pythons:
            yield Fault("module", f"{path} was not compiled for Python {python}", "python")


def _release(name: WheelName) -> str:
    return f"{name.version.major}.{name.version.minor}.{name.version.micro}"


def _own_libraries(members: Mapping[str, Member], name: WheelName) -> Iterator[Fault]:
    """Check that the C library and the providers are of this release, wherever they state one."""
    release = _release(name)
    for path, member in members.items():
        if not (own := _OWN_LIBRARY.fullmatch(path)):
            continue
        stated = [re.findall(r"\d+\.\d+\.\d+", path.rpartition("/")[2])]
        # Another provider's text may hold only the version of one of its dependencies.
        if member.marks and own["provider"] in (None, "cuda"):
            stated.append(sorted(member.marks.releases))
        if member.marks and member.marks.product:
            stated.append([member.marks.product])
        for found in filter(None, stated):
            if {release, release.rpartition(".")[0]}.isdisjoint(found):
                yield Fault("library", f"{path} is of {found[-1]}, not {release}", path)
                break


def _loading(members: Mapping[str, Member], name: WheelName) -> Iterator[Fault]:
    """Yield a fault for each binary that would not load on a system that the tag allows."""
    tags = (re.match(r"macosx_(\d+)_(\d+)", tag.platform) for tag in name.tags)
    promised = min(((int(tag[1]), int(tag[2])) for tag in tags if tag), default=None)
    for path, needs in ((path, each.needs) for path, each in members.items() if each.needs):
        if needs.executable_stack and name.os == "linux":
            text = (
                f"{path} asks for an executable stack, which glibc 2.41 and later refuse; "
                "link it with -z noexecstack"
            )
            yield Fault("stack", text, path)
        for processor, (major, minor) in needs.macos.items():
            # From macOS 11, the first for ARM64, a tag can name only the major version.
            needed = (major, minor if major < 11 else 0)
            if promised and needed > max(promised, (11 if processor == "arm64" else 0, 0)):
                text = (
                    f"{path} needs macOS {major}.{minor}; the tag says {promised[0]}.{promised[1]}"
                )
                yield Fault("system", text, path)


def _providers(
    members: Mapping[str, Member], name: WheelName, more: Collection[str]
) -> Iterator[Fault]:
    held = {match[1].lower() for match in map(_CAPI_LIBRARY.fullmatch, members) if match}
    for library in (*_PROMISED.get(name.project, ()), *more):
        if library.lower() not in held:
            text = f"lacks the library {library}, which {name.project} promises"
            yield Fault("provider", text, library)
    # No import table shows this need: the module opens the library by name, except on macOS.
    modules = (members[path].marks for path in filter(MODULE.fullmatch, members))
    opened = name.os != "macos" and any(marks and marks.names_bridge for marks in modules)
    has_provider = any(each.startswith("onnxruntime_providers_") for each in held)
    if (opened or has_provider) and _PROVIDER_BRIDGE not in held:
        text = f"lacks the library {_PROVIDER_BRIDGE}, which loads providers"
        yield Fault("provider", text, _PROVIDER_BRIDGE)


def _loaded_libraries(members: Mapping[str, Member], system: str) -> Iterator[Fault]:
    """Check that each library that a Windows or macOS binary loads will be there.

    The manylinux check does this for Linux.
    """
    bundled = {path.rpartition("/")[2] for path in members}
    for path, member in members.items():
        if member.binary and (member.binary.format, system) in (
            ("PE", "windows"),
            ("Mach-O", "macos"),
        ):
            if member.needs is None:
                yield Fault("library", f"{path} is cut short or damaged", path)
                continue
            for library in unmet_needs(member.needs, system, bundled):
                text = f"{path} needs {library}, which is neither in the wheel nor in the system"
                yield Fault("library", text, library)


def _strays(names: Collection[str]) -> Iterator[Fault]:
    """Return a fault for each stray file, or one for a stray folder as a whole."""
    found = {}
    for parts in (name.split("/") for name in names):
        if not _OWN_FOLDER.fullmatch(parts[0]):
            found[parts[0]] = "what is outside the package"
            continue
        for depth, part in enumerate(parts, 1):
            kinds = (k for k, form in _STRAYS.items() if re.fullmatch(form, part, re.IGNORECASE))
            if kind := next(kinds, None):
                found["/".join(parts[:depth])] = kind
                break
    return (Fault("stray", f"holds {kind}: {path}", path) for path, kind in found.items())


# Whether an index will accept a wheel's METADATA, and what the wheel requires.

# PyPI's limits, from warehouse/forklift/metadata.py.
_LONGEST_SUMMARY = 512
_LONGEST_URL_LABEL = 32


def _index_faults(data: bytes, licences: Collection[str], pypi: bool) -> Iterator[Fault]:
    """Yield the reasons for which an index would refuse the wheel's METADATA.

    `licences` are its files in `.dist-info/licenses`. Private indexes accept local versions and
    `Private ::` classifiers, so those are faults only with `pypi`.
    """
    try:
        metadata = Metadata.from_email(data)
    except Exception as error:  # A group of errors, whose class Python 3.10 lacks.
        for each in getattr(error, "exceptions", [error]):
            field = getattr(each, "field", "")
            yield Fault("index", f"METADATA is invalid: {each}", field)
        return
    for field, text in _refusals(metadata, licences, pypi):
        yield Fault("index", text, field)


def _refusals(found: Metadata, licences: Collection[str], pypi: bool) -> Iterator[tuple[str, str]]:
    from trove_classifiers import classifiers

    for requirement in found.requires_dist or ():
        if requirement.url:  # Not quoted: it may hold a token.
            yield "requires-dist", f"requires {requirement.name} by a URL"
    if pypi and found.version.local:
        yield "version", f"has the local version {found.version}, which PyPI refuses"
    if len(found.summary or "") > _LONGEST_SUMMARY:
        yield "summary", f"has a summary of more than {_LONGEST_SUMMARY} characters"
    for classifier in found.classifiers or ():
        if classifier not in classifiers and (pypi or not classifier.startswith("Private ::")):
            yield "classifier", f"has the unknown or retired classifier {classifier}"
    for role, text in ("author", found.author_email), ("maintainer", found.maintainer_email):
        address = parseaddr(text or "")[1]
        if address and not re.fullmatch(r"[^@\s]+@[^@\s.]+(\.[^@\s.]+)+", address):
            yield f"{role}-email", f"has the invalid e-mail address {address}"
    labelled = found.project_urls or {}
    links = {"Home-page": found.home_page, "Download-URL": found.download_url, **labelled}
    for label, url in links.items():
        if not 0 < len(label) <= _LONGEST_URL_LABEL:
            yield "project-url", f"has a URL whose label is not 1 to 32 characters long: {label}"
        if url is not None and not _is_web_address(url):
            yield "project-url", f"has a {label} that is no web address"
    if found.license and found.license_expression:
        yield "license", "has both License and License-Expression"
    for name in found.license_files or ():
        if name not in licences:
            yield "license-file", f"names the License-File {name}, which it does not hold"
    is_rst = (found.description_content_type or "text/x-rst").startswith("text/x-rst")
    if is_rst and found.description and (problem := _rst_problem(found.description)):
        yield "description", f"has a description that does not render: {problem}"


def _is_web_address(url: str) -> bool:
    try:
        return urlsplit(url).scheme in ("http", "https")
    except ValueError:
        return False


@functools.lru_cache(8)
def _rst_problem(description: str) -> str:
    """Render a description as `twine check` does, and return the first error or ""."""
    from readme_renderer import rst

    messages = io.StringIO()
    if rst.render(description, stream=messages) is not None:
        return ""
    return messages.getvalue().removeprefix("<string>:").partition("\n")[0] or "it is empty"


def wheel_requirements(data: bytes | str) -> dict[str, str]:
    """Return each requirement's version range, by its name and marker. Python is among them.

    All are normalised, since each platform's setuptools writes them in its own way.
    """
    fields, _ = parse_email(data)
    found = {}
    for line in (*fields.get("requires_dist", ()), f"python{fields.get('requires_python', '')}"):
        with contextlib.suppress(ValueError):  # `_index_faults` reports it.
            each = Requirement(line)
            extras = f"[{','.join(sorted(each.extras))}]" if each.extras else ""
            marker = f"; {each.marker}" if each.marker else ""
            found[f"{canonicalize_name(each.name)}{extras}{marker}"] = str(each.specifier)
    return found


def is_extra(key: str) -> bool:
    return "extra ==" in key


def requirement_text(key: str, specifier: str) -> str:
    name, separator, marker = key.partition(";")
    return f"{name}{specifier}{separator}{marker}"
