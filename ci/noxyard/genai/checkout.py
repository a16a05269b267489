"""Knows how onnxruntime-genai is built for DirectML: its packages, tools, commands and tests."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from noxyard.core.facts import DescribedFacts
from noxyard.core.files import GIB
from noxyard.core.network.zips import Archive, open_zip
from noxyard.core.plan import CheckoutKind, Plan
from noxyard.core.references import Arg, Checkout, Ref, join
from noxyard.core.steps import Hint
from noxyard.core.verdict import Context, Verdict, read_findings
from noxyard.errors import NoxyardError

# The three NuGet packages that the DirectML build needs: which versions, and which files.

MAX_UNPACKED = 4 * GIB

_ORTLIB = "cmake/ortlib.cmake"
_WORKFLOW = ".github/workflows/win-directml-x64-build.yml"
_VERSION = r"(\d+(?:\.\d+)+(?:-[\w.-]+)?)"
_NUGET = "https://www.nuget.org/api/v2/package/{name}/{version}"
_GITHUB = (
    "https://github.com/microsoft/onnxruntime/releases/download/v{version}/{name}.{version}.zip"
)
_NIGHTLY = (
    "https://pkgs.dev.azure.com/aiinfra/2692857e-05ef-43b4-ba9c-ccf1c22c437c/_apis/packaging/feeds"
    "/7982ae20-ed19-4a35-a362-a96ac99897b7/nuget/packages/{name}/versions/{version}/content"
    "?api-version=6.0-preview.1"
)


@dataclass(frozen=True)
class BuildPackage:
    """A NuGet package that the build needs, and the files to take from it."""

    name: str
    original_version: str
    """The version in the original pipeline, for a checkout that pins none."""
    required: Mapping[str, str]
    """The members that every version has, each with the folder that it is staged in."""
    whole: tuple[str, ...] = ()
    """The staged folders that also get every file next to their required members."""

    def url(self, version: str) -> str:
        """Return the address at which Microsoft publishes `version`."""
        place = _NUGET
        if self is PACKAGES["ort"] and "-" in version:
            place = _NIGHTLY
        elif self is PACKAGES["ort"] and re.match(r"1\.(\d|1\d|20)\.", version):
            place = _GITHUB
        return place.format(name=self.name, version=version)


PACKAGES = {
    "ort": BuildPackage(
        "Microsoft.ML.OnnxRuntime.DirectML",
        "1.17.3",
        {
            "runtimes/win-x64/native/onnxruntime.dll": "lib",
            "runtimes/win-x64/native/onnxruntime.lib": "lib",
            "build/native/include/dml_provider_factory.h": "include",
            "build/native/include/onnxruntime_c_api.h": "include",
        },
        whole=("lib", "include"),
    ),
    "dml": BuildPackage(
        "Microsoft.AI.DirectML",
        "1.15.1",
        {"bin/x64-win/DirectML.dll": "lib", "include/DirectML.h": "include"},
        whole=("include",),
    ),
    "d3d12": BuildPackage(
        "Microsoft.Direct3D.D3D12", "1.614.0", {"build/native/bin/x64/D3D12Core.dll": "lib"}
    ),
}


def pinned_version(source: Checkout, key: str) -> str:
    """Return the version of `PACKAGES[key]` that the checkout's CMake or workflow names, or ""."""
    cmake, workflow = (
        re.sub(r"(?m)^\s*#.*", "", source.read_text(name) or "") for name in (_ORTLIB, _WORKFLOW)
    )
    assigned = rf'set\(\s*{key}_VERSION\s+"?{_VERSION}'
    for text, pattern in (
        # ORT_VERSION is set for the CPU first, and again for each provider.
        (cmake, rf"if\s*\(\s*USE_DML\s*\)(?:(?!else|endif)[\s\S])*?{assigned}"),
        (cmake, assigned),
        (workflow, rf"""{key}_dir:\s*["']?{PACKAGES[key].name}\.{_VERSION}"""),
        (workflow, rf"""\${key}_NIGHTLY_VERSION\s*=\s*["']{_VERSION}"""),
    ):
        if found := re.search(pattern, text, re.IGNORECASE):
            return found[1]
    return ""


def stage_packages(ctx: Context, archives: Mapping[str, Path]) -> None:
    """Unpack the libraries into `lib` and the headers into `include`, as ORT_HOME has them."""
    for key, path in archives.items():
        label = f"{path.name} (directml.{key})"
        with open_zip(path, label=label, limit=MAX_UNPACKED) as archive:
            for member, name in _members(archive, PACKAGES[key]).items():
                # ONNX Runtime's package may hold a file of DirectML's, whose own comes later.
                (ctx.out / name).unlink(missing_ok=True)
                archive.extract(member, ctx.out / name, lambda _: ctx.sleep(0))
                ctx.log(f"{name} from {path.name}")


def _members(archive: Archive, package: BuildPackage) -> dict[str, str]:
    """Return each member to unpack, with its staged name."""
    members: dict[str, str] = {}
    for wanted, folder in package.required.items():
        found = archive.find(wanted)
        members[found] = f"{folder}/{wanted.rpartition('/')[2]}"
        beside = found.rpartition("/")[0] + "/"
        for name in archive.names if folder in package.whole else ():
            if name.startswith(beside):
                members.setdefault(name, f"{folder}/{name.removeprefix(beside)}")
    return members


# What a Windows machine needs for the build: CMake, NuGet and the Spectre libraries.

_BUILD_FILES = ("CMakeLists.txt", "cmake/presets/CMakeWinConfigPresets.json")
_GET_CMAKE = "Put CMake 3.31 first on the PATH: `uv tool install cmake==3.31.6` installs it."


def check_machine(plan: Plan, source: Checkout, cmake_args: Sequence[str]) -> None:
    """Fail preflight for each prerequisite that the checkout has and this machine lacks."""
    facts = plan.facts
    if facts.system != "windows" or isinstance(facts, DescribedFacts):
        return
    text = "\n".join([*(source.read_text(name) or "" for name in _BUILD_FILES), *cmake_args])
    wants_nuget = "find_program(NUGET_PATH" in text and "-DNUGET_PATH" not in text
    if wants_nuget and not facts.which("nuget"):
        plan.lack(
            "This checkout's build needs nuget.exe, which is not on the PATH.",
            "Install it with `winget install Microsoft.NuGet`.",
        )
    if "/Qspectre" in text and not _has_spectre_libraries(plan):
        plan.lack(
            "No Visual Studio here has the Spectre-mitigated libraries for x64.",
            "In the Visual Studio Installer, add the component"
            " Microsoft.VisualStudio.Component.VC.Runtimes.x86.x64.Spectre.",
        )
    cmake = facts.which("cmake")
    found = re.search(r"version (\d+)\.(\d+)", _output(cmake, "--version")) if cmake else None
    if found is None:
        return
    version = int(found[1]), int(found[2])
    if version < (3, 26):
        plan.lack(f"The build needs CMake 3.26, and {cmake} is {found[0]}.", _GET_CMAKE)
    # pybind11 2.10 asks for the policies of CMake 3.4, which CMake 4 has dropped.
    old = re.search(r"(?m)^pybind11;.*/v2\.10\.", source.read_text("cmake/deps.txt") or "")
    policy = "CMAKE_POLICY_VERSION_MINIMUM"
    if version >= (4, 0) and old and policy not in text:
        plan.lack(f"This checkout needs a CMake below 4, and {cmake} is {found[0]}.", _GET_CMAKE)


def _has_spectre_libraries(plan: Plan) -> bool:
    programs = plan.facts.variable("ProgramFiles(x86)")
    vswhere = Path(programs, "Microsoft Visual Studio/Installer/vswhere.exe")
    said = _output(vswhere, "-products", "*", "-utf8", "-property", "installationPath")
    folders = map(Path, said.splitlines())
    return any(any(folder.glob("VC/Tools/MSVC/*/lib/spectre/x64")) for folder in folders)


def _output(*argv: str | Path) -> str:
    try:
        return subprocess.check_output(argv, timeout=60).decode("utf-8", "replace")
    except (OSError, subprocess.SubprocessError):
        return ""


# The build itself: its commands, and where it leaves the wheel and the test program.

REQUIREMENTS = "test/python/requirements.txt"
GENAI = CheckoutKind("genai", "onnxruntime-genai", (REQUIREMENTS,), submodules=True)
PRESET = "windows_x64_directml_release"
BUILD_FOLDER = "build/directml/win-x64"
TEST_PROGRAM = "unit_tests.exe"

HINTS = (
    Hint(
        r"could not find any instance of Visual Studio",
        "Install Visual Studio 2022 with its C++ desktop workload.",
    ),
    Hint(
        r"does not match the (generator|source|directory)|is different than the directory",
        f"{BUILD_FOLDER} in the checkout was configured another way. Delete it.",
    ),
    Hint(
        r"is not a member of 'OrtApi'",
        "This checkout needs a newer ONNX Runtime. Set directml.ort.version.",
    ),
)

_PROGRAMS = (f"test/Release/{TEST_PROGRAM}", f"Release/{TEST_PROGRAM}")
_WHEELS = ("wheel/onnxruntime_genai*.whl",)


def other_test_programs(source: Checkout) -> list[str]:
    """Return the test programs that every build makes besides `TEST_PROGRAM`."""
    # One that only some builds make is indented, inside its condition.
    names = re.findall(r"(?m)^add_executable\((\w+)", source.read_text("test/CMakeLists.txt") or "")
    return [f"{name}.exe" for name in names if f"{name}.exe" != TEST_PROGRAM]


@dataclass(frozen=True)
class BuildCommands:
    """Holds the commands that configure and build a checkout."""

    tree: Ref
    """The folder that holds CMakeCache.txt."""
    configure: tuple[Arg, ...]
    builds: dict[str, tuple[Arg, ...]]
    """Each build step's command, by the step's name."""


def uses_build_py(source: Checkout) -> bool:
    """Return whether to build with build.py. Older trees have it too, but use their presets."""
    return source.exists("build.py") and not source.exists("CMakePresets.json")


def build_requirements(source: Checkout) -> tuple[str, ...]:
    """Return the requirements files to install first. Newer trees need some of them to build."""
    with_build_py = uses_build_py(source) and source.exists("requirements-dev.txt")
    return (REQUIREMENTS, "requirements-dev.txt") if with_build_py else (REQUIREMENTS,)


def with_presets(
    source: Checkout, python: Ref, ort_home: Ref, cmake_args: Sequence[str]
) -> BuildCommands:
    ours = (f"-D{each}" for each in _switches(source))
    defines = (*ours, join("-DORT_HOME=", ort_home), *_python_defines("-D", python))
    build = ("cmake", "--build", "--preset", PRESET, "--parallel")
    return BuildCommands(
        source / BUILD_FOLDER,
        ("cmake", "--preset", PRESET, *defines, *cmake_args),
        # From v0.9.0 on, the default target makes no wheel.
        {"build": build, "build-wheel": (*build, "--target", "PyPackageBuild")},
    )


def with_build_py(
    source: Checkout, python: Ref, ort_home: Ref, cmake_args: Sequence[str], more: Sequence[str]
) -> BuildCommands:
    if others := [each for each in cmake_args if not re.match(r"-D.", each)]:
        raise NoxyardError(
            f"This checkout builds through build.py, which cannot give CMake {others[0]!r}.",
            "Keep only -DNAME=VALUE in directml.cmake_args; directml.build_args takes options.",
        )
    common: list[Arg] = [python, "build.py", "--config", "Release", "--build_dir", BUILD_FOLDER]
    common += ["--use_dml", "--ort_home", ort_home, "--parallel", *more]
    # Otherwise it builds the examples after every phase, against an ort folder in the checkout.
    if "--skip_examples" in (source.read_text("build.py") or ""):
        common.append("--skip_examples")
    defines = (*_switches(source), *_python_defines("", python), *(a[2:] for a in cmake_args))
    return BuildCommands(
        source / BUILD_FOLDER / "Release",
        (*common, "--update", "--cmake_extra_defines", *defines),
        {"build": (*common, "--build")},
    )


def _switches(source: Checkout) -> list[str]:
    """Return the CMake options that noxyard turns off. The user's later defines override them."""
    has_telemetry = "ENABLE_TELEMETRY" in (source.read_text("cmake/options.cmake") or "")
    return ["TEST_PHI2=False", *(["ENABLE_TELEMETRY=OFF"] if has_telemetry else [])]


def _python_defines(prefix: str, python: Ref) -> tuple[Arg, ...]:
    return tuple(join(f"{prefix}{name}_EXECUTABLE=", python) for name in ("PYTHON", "Python"))


def _cached(build: Path, variable: str) -> str:
    """Return a variable's value in CMake's cache, or "" if it or the cache is missing."""
    try:
        cache = (build / "CMakeCache.txt").read_text("utf-8", "replace")
    except OSError:
        return ""
    found = re.search(rf"(?m)^{variable}:\w+=(.*)", cache)
    return found[1] if found else ""


def for_directml(build: Path) -> Verdict:
    """Pass if CMake was configured with USE_DML. Without it, the same tests pass on the CPU."""
    value = _cached(build, "USE_DML")
    if value.upper() in ("ON", "TRUE", "YES", "Y", "1"):
        return Verdict(True, "Configured for DirectML.")
    return Verdict(
        False,
        f"The build is not configured for DirectML: USE_DML is {value or 'not set'} in"
        f" {build / 'CMakeCache.txt'}. Check directml.cmake_args, and the checkout's own options.",
    )


def not_configured(build: Path, ort_home: Path) -> str:
    """Return why CMake must configure again, or "". Anyone may delete or reuse the build folder."""
    if not for_directml(build).passed:
        return f"{BUILD_FOLDER} is gone, or is not configured for DirectML"
    same = Path(_cached(build, "ORT_HOME")).resolve() == ort_home.resolve()
    return "" if same else f"{BUILD_FOLDER} is configured with another ORT_HOME"


def not_built(build: Path) -> str:
    """Return why a build step must run again, or "" if the build's products are still there."""
    built = _newest(build, _PROGRAMS) and _newest(build, _WHEELS)
    return "" if built else "what it built is gone"


def collect(ctx: Context, build: Path, ort_home: Path, others: Sequence[str] = ()) -> None:
    """Copy the wheel, and the test programs with their libraries, out of the checkout."""
    program, wheel = _newest(build, _PROGRAMS), _newest(build, _WHEELS)
    if program is None or wheel is None:
        raise NoxyardError(
            f"The build left no {' or '.join(_WHEELS if program else _PROGRAMS)} in {build}.",
            "The log of the step `files` lists what it left.",
        )
    shutil.copy(wheel, ctx.out)
    tests = ctx.out / "tests"
    tests.mkdir()
    for file in (program, *map(program.with_name, others)):
        if not file.is_file():
            raise NoxyardError(
                f"The build left no {file}.", "The log of the step `files` lists what it left."
            )
        shutil.copy(file, tests)
    # Without these next to it, the program would load Windows' own, older onnxruntime.dll.
    for folder in dict.fromkeys((ort_home / "lib", build / "Release", program.parent)):
        for library in folder.glob("*.dll"):
            shutil.copy(library, tests)
    ctx.log(f"Took {wheel} and {program}")


def list_files(ctx: Context, build: Path) -> None:
    """List the build folder in the log, to help explain another step's failure."""
    count = 0
    for file in sorted(build.rglob("*")):
        try:
            if file.is_file():
                ctx.log(f"{file.stat().st_size:>13,}  {file.relative_to(build)}")
                count += 1
        except OSError as error:
            ctx.log(str(error))
    ctx.log(f"{count} files in {build}")


def _newest(build: Path, patterns: tuple[str, ...]) -> Path | None:
    """Return the newest matching file, as a build of another version may have left one too."""
    found = [file for pattern in patterns for file in build.glob(pattern)]
    return max(found, key=lambda file: file.stat().st_mtime_ns, default=None)


# The test of the built wheel, which generates tokens from a tiny model.

GENERATION_HINTS = (
    Hint(
        r"(?i)887A0004|DXGI_ERROR_UNSUPPORTED|no .*adapters?\b",
        "DirectML found no device. It needs a GPU with a Direct3D 12 driver.",
    ),
)


def package_runtime(ctx: Context, libraries: Path) -> None:
    """Lay the libraries out as the package `onnxruntime`, which is where the wheel looks."""
    shutil.copytree(libraries, ctx.out / "onnxruntime/capi")
    (ctx.out / "onnxruntime/__init__.py").touch()


def judge_generation(file: Path, device: str) -> Verdict:
    """Pass if the model was on `device`, and generated the same tokens as NumPy."""
    found = read_findings(file, "device", "tokens", "expected")
    tokens, expected = found["tokens"], found["expected"]
    if found["device"] != device:
        return Verdict(
            False,
            f"The model ran on {found['device']}, not on {device}. Check the build's options.",
        )
    if not tokens or tokens != expected:
        return Verdict(
            False,
            f"{device} generated {tokens}, and NumPy {expected}. Try another driver or"
            " directml.ort.version, to tell their faults from the checkout's.",
        )
    return Verdict(True, f"{device} generated the same {len(tokens)} tokens as NumPy.")
