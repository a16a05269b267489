"""The checks on one wheel. Each member is unpacked once, as a stream."""

from __future__ import annotations

import base64
import contextlib
import csv
import fnmatch
import functools
import hashlib
import io
import re
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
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

from noxyard.core.files import MIB, size_text
from noxyard.core.network.zips import Archive, open_zip
from noxyard.errors import NoxyardError
from noxyard.ml.gpu_code import CUDA_LIBRARY, Code, code_in
from noxyard.ort.release import binaries, contents
from noxyard.ort.release.binaries import CUDA_FILE, manylinux_breaches, read_needs
from noxyard.ort.release.contents import C_LIBRARY, MODULE, Member, ModuleMarks, WheelModules
from noxyard.ort.release.findings import Fault, listed
from noxyard.ort.wheel.choice import Platform, WheelName

_LIBRARY = re.compile(r".*\.(so(\.\d+)*|dll|pyd|dylib|exe)", re.IGNORECASE)
_MODULE_ABI = re.compile(r"\.(?:cpython-|cp)(\d+t?)-")
_HASHES = ("sha256", "sha384", "sha512")


@dataclass(frozen=True)
class WheelRules:
    max_mib: float
    pypi: bool = False
    """Apply the rules that only PyPI has."""
    libraries: tuple[str, ...] = ()
    """What the wheel's target says that it must hold."""


@dataclass
class Inspection:
    faults: list[Fault] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """The modules that the model tools import, and the wheel lacks."""
    requirements: dict[str, str] | None = None
    """None when METADATA cannot be read."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each binary."""
    gpu_code: Code | None = None
    """What its CUDA library holds, if it has one."""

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
    """Find every fault. `tick` is called as the work goes on."""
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
            if len(members) == len(archive.names):  # Or the damage would be reported twice.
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
    found.add("stray", contents.strays(archive.names))
    found.add("provider", contents.providers(members, name, rules.libraries))
    if not archive.matching("*.py"):
        found.add("package", [contents.NO_PYTHON])
        return
    modules = WheelModules(archive, name.os)
    found.add("licence", contents.licences(archive))
    found.add("version", contents.identity(modules, name))
    keys = found.requirements or ()
    required = [Requirement(key).name for key in keys if not is_extra(key)]
    found.add("imports", modules.faults(required))
    found.add("module", contents.native_module(members, name))
    found.add("library", contents.libraries(members, name.os))
    found.add("library", contents.c_libraries(members, name))
    found.add("system", contents.loading(members, name))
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
    marked = MODULE.fullmatch(name) or C_LIBRARY.fullmatch(name)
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
        with contextlib.suppress(ValueError):  # The index check reports what is no range.
            if not SpecifierSet(requires).contains(f"3.{python[3:]}.99"):
                yield f"Requires-Python {requires} shuts out its own tag, {python}"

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
    wanted = {binaries.Binary(each.format, each.architectures) for each in platforms}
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
