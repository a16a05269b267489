"""Sets up what a build uses: compilers, linker, CUDA, ccache, Gradle and the dependency mirror."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from noxyard.core.files import GIB, walk
from noxyard.core.gpus import InstalledToolkit, toolkit_at
from noxyard.core.network.access import refuse_exposure
from noxyard.core.network.download import Downloads, receive
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, Checkout, Ref, Secret, Unkeyed, script
from noxyard.core.settings import Docker
from noxyard.core.verdict import Context, Measure, Verdict
from noxyard.errors import NoxyardError
from noxyard.ort import releases
from noxyard.ort.builds.settings import Build
from noxyard.ort.releases import DEPS_FILE

if TYPE_CHECKING:
    from noxyard.ort.builds.steps import BuildJob


# The compilers and the files that the user's variables, defines and arguments select.

SOURCE_MOUNT = "/onnxruntime_src"

_HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
HOST_VARIABLES = (
    *("CC", "CXX", "ASM", "CFLAGS", "CXXFLAGS", "ASMFLAGS", "LDFLAGS", *_HEADER_PATHS),
    *("LIBRARY_PATH", "LD_RUN_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "INCLUDE", "LIB"),
    *("CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS"),
    *("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
    *("CMAKE_TOOLCHAIN_FILE", "CMAKE_PREFIX_PATH", "PKG_CONFIG_PATH", "VCPKG_INSTALLATION_ROOT"),
    *("SDKROOT", "DEVELOPER_DIR", "MACOSX_DEPLOYMENT_TARGET"),
)
"""The variables that CMake and the compilers read. A container gets none of them."""


def host_compilers(job: BuildJob) -> list[list[str]]:
    """Return the compilers that CMake will use. It tries a define, a variable, then the PATH."""
    windows = job.system == "windows"
    languages = [
        ("CMAKE_C_COMPILER", "CC", "cl" if windows else "cc"),
        ("CMAKE_CXX_COMPILER", "CXX", "cl" if windows else "c++"),
        ("CMAKE_LINKER", "", "" if windows else "ld"),
    ]
    if job.recipe.cuda:
        languages.append(("CMAKE_CUDA_COMPILER", "", f"{job.cuda_home}/bin/nvcc"))
        languages.append(("CMAKE_CUDA_HOST_COMPILER", "CUDAHOSTCXX", "cl" if windows else "gcc"))
    defines, commands = _defines(job), []
    for define, variable, default in languages:
        if defines.get(define):
            commands.append(defines[define].split(";"))
        elif text := job.variable(variable).strip() or default:
            commands.append(_words(text))
    return commands


def host_identity(job: BuildJob) -> str:
    """Return a digest of the host's compilers, and of the headers' names on the search paths."""
    facts = job.plan.facts
    compilers = [facts.compiler(*command) for command in host_compilers(job)]
    folders = [each for name in _HEADER_PATHS for each in job.variable(name).split(os.pathsep)]
    headers = [sorted(walk(Path(each))) for each in folders if Path(each).is_absolute()]
    return hashlib.sha256(repr((compilers, headers)).encode()).hexdigest()


def toolchain_files(job: BuildJob) -> list[Path]:
    """Return the user's CMake toolchain file. CMake applies it only to an empty tree."""
    name = "CMAKE_TOOLCHAIN_FILE"
    text = _defines(job).get(name) or job.variable(name)
    # CMake looks for a relative one beside the top CMakeLists.txt.
    source = SOURCE_MOUNT if job.in_docker else job.source.path
    return _files(job, [text, f"{source}/cmake/{text}"])


def named_files(job: BuildJob) -> list[Path]:
    """Return the files that the settings name by a full path, such as a list of operators."""
    arguments = [each.removeprefix("@").rpartition("=")[2] for each in job.cfg.arguments]
    return _files(job, [*arguments, *job.cfg.defines.values(), *job.cfg.env.values()])


def _defines(job: BuildJob) -> dict[str, str]:
    pairs = (re.fullmatch(r"(?:--[\w-]+=)?(\w[\w:]*)=(.*)", each) for each in job.cfg.arguments)
    defines = {**job.cfg.defines, **{pair[1]: pair[2] for pair in pairs if pair}}
    return {name.partition(":")[0]: value for name, value in defines.items()}


def _words(command: str) -> list[str]:
    """Split a variable such as CC into arguments, unless all of it is a path, as CMake does."""
    if os.path.isfile(command):  # noqa: PTH113 (no error for a name that is too long)
        return [command]
    try:
        return shlex.split(command, posix=os.name != "nt") or [command]
    except ValueError:
        return [command]


def _files(job: BuildJob, texts: list[str]) -> list[Path]:
    """Return the host's files among paths that are written as the build sees them."""
    paths = [Path(text) for text in texts if Path(text).is_absolute()]
    if job.in_docker:
        mounts = {SOURCE_MOUNT: job.source.path, **job.cfg.mounts}
        paths = [
            folder / PurePosixPath(text).relative_to(target)
            for text in texts
            for target, folder in mounts.items()
            if folder and PurePosixPath(text).is_relative_to(target)
        ]
    return list(dict.fromkeys(filter(os.path.isfile, paths)))


# Which of this machine's CUDA toolkits a build on the host uses.

_REMEDY = "Set CUDA_HOME or build.cuda_home to a toolkit that fits, or use --runner docker."


def _usable_majors(release: releases.Minor) -> range:
    """Return the major versions of CUDA that a release builds with.

    CUDA 13 needs onnxruntime#26153, which was merged after the 1.23 branch was cut.
    """
    return range(11 if release < (1, 25) else 12, 13 if release < (1, 24) else 100)


def host_cuda_toolkit(plan: Plan, cfg: Build, release: releases.Minor) -> InstalledToolkit | None:
    """Choose a toolkit or fail preflight. The version in `build.cuda` is used for any release."""
    if cfg.cuda_home:
        found = list(filter(None, [toolkit_at(Path(cfg.cuda_home))]))
    else:
        found = list(plan.facts.cuda_toolkits)
    majors = _usable_majors(release)
    for toolkit in found:
        usable = int(toolkit.version.partition(".")[0]) in majors
        if toolkit.version == cfg.cuda or (usable and not cfg.cuda):
            plan.note(f"The build uses CUDA {toolkit.version}, in {toolkit.home}.")
            return toolkit
    listed = ", ".join(f"CUDA {each.version} in {each.home}" for each in found)
    if not found:
        where = cfg.cuda_home or "CUDA_HOME, the PATH or /usr/local/cuda"
        plan.lack(f"There is no CUDA toolkit: no nvcc is in {where}.", _REMEDY)
    elif cfg.cuda:
        plan.lack(f"build.cuda is {cfg.cuda}, but this machine has {listed}.", _REMEDY)
    else:
        usual = releases.row_for(release).toolchain.cuda
        plan.lack(
            f"Release {release[0]}.{release[1]} cannot be built with {listed}; "
            f"it builds with CUDA {usual}.",
            f"{_REMEDY} To try anyway, set build.cuda={found[0].version}.",
        )
    return next(iter(found), None)


# How many compilers can run at once.

# build.py reserves the same for each nvcc thread, because of the flash attention kernels.
MEMORY_PER_NVCC_THREAD = 4 * GIB
MEMORY_PER_CXX_JOB = 2 * GIB


def available_resources(plan: Plan, in_docker: bool) -> tuple[int, int]:
    """Return the CPUs and the memory that a build may use. A container gets the engine's."""
    facts = plan.facts
    if not in_docker:
        return facts.cpus, facts.memory
    machine, limit = facts.docker or facts, plan.settings(Docker).memory_gib
    return machine.cpus, min(machine.memory, int(limit * GIB)) if limit else machine.memory


def jobs_for(cpus: int, memory: int, nvcc_threads: int = 0) -> int:
    """Return one job for each CPU, if memory allows. `nvcc_threads` is 0 without CUDA."""
    each = nvcc_threads * MEMORY_PER_NVCC_THREAD or MEMORY_PER_CXX_JOB
    return max(1, min(cpus, memory // each))


def nvcc_threads_for(jobs: int, memory: int, architectures: int) -> int:
    """Return one thread for each architecture, as far as the memory left by the jobs allows."""
    return max(1, min(architectures, memory // (jobs * MEMORY_PER_NVCC_THREAD)))


# ccache: how a build is pointed at it, and what it says about that build afterwards.

CCACHE_STATISTICS = "ccache.log"
CCACHE_REMOTE = "CCACHE_REMOTE_STORAGE"
# Before 4.7, remote storage was called secondary storage.
_REMOTE_VARIABLES = (CCACHE_REMOTE, "CCACHE_SECONDARY_STORAGE")


def ccache_remote_storage(plan: Plan, cfg: Build) -> Unkeyed | Secret | None:
    if cfg.ccache_remote:
        return Unkeyed(cfg.ccache_remote)
    stores = os.environ.get(CCACHE_REMOTE, "")
    # An attribute follows its store's URL, after a bar or a space.
    for store in re.split(r"\s+(?=[\w+]+:)", stores.strip()):
        url = re.split(r"[|\s]", store)[0]
        if "@" in url or re.search("bearer-token=|header=", store):
            try:
                refuse_exposure(url, f"the login in {CCACHE_REMOTE}", {})  # ccache uses no proxy.
            except NoxyardError as error:
                plan.lack(error.message, "Reach the store through a tunnel on localhost.")
    return Secret(CCACHE_REMOTE, optional=True) if stores else None


def ccache_variables(
    plan: Plan, cfg: Build, remote: Unkeyed | Secret | None
) -> dict[str, Arg | Secret]:
    return {
        "CCACHE_DIR": plan.cache("ccache"),
        "CCACHE_MAXSIZE": Unkeyed(f"{cfg.ccache_gib}Gi"),
        # By default it trusts the compiler's modification time, which differs between machines.
        "CCACHE_COMPILERCHECK": "content",
        # The cache's own counters would mix this build with others that run beside it.
        "CCACHE_STATSLOG": OUT / CCACHE_STATISTICS,
        **dict.fromkeys(_REMOTE_VARIABLES, remote or Unkeyed("")),
    }


def ccache_report(ctx: Context, folder: Path) -> Verdict:
    """Report the hit rate of the build whose output is `folder`. A cache never fails a build."""
    log = folder / CCACHE_STATISTICS
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    counts = Counter(line.replace("secondary_", "remote_") for line in lines)
    if failures := counts["remote_storage_error"] + counts["remote_storage_timeout"]:
        ctx.warn(
            f"The remote compiler cache did not answer ({failures} requests failed), "
            "so the build went on without it. Check build.ccache_remote."
        )
    hits = counts["direct_cache_hit"] + counts["preprocessed_cache_hit"]
    total = hits + counts["cache_miss"]
    if not total:
        return Verdict(
            True, "nothing went through ccache, or it is older than 4.4 and uses no remote cache"
        )
    summary = f"{hits} of {total} objects came from ccache"
    if remote := min(hits, counts["remote_storage_hit"]):
        summary += f", {remote} of them from the remote cache"
    return Verdict(True, summary, (Measure("hit rate", round(100 * hits / total, 1), unit="%"),))


# What Gradle needs to build the Java bindings.

_OPTIONS = "GRADLE_OPTS"


def gradle_variables(plan: Plan) -> dict[str, Arg | Secret]:
    own = plan.facts.variable(_OPTIONS)  # It may hold a proxy's password.
    options = Secret(_OPTIONS, optional=True) if own else Unkeyed(" ".join(_proxy_options(plan)))
    return {"GRADLE_USER_HOME": plan.cache("gradle"), _OPTIONS: options}


def _proxy_options(plan: Plan) -> list[str]:
    """Return the proxy variables as Java system properties, since Java ignores the variables."""

    def variable(name: str) -> str:
        return plan.facts.variable(name) or plan.facts.variable(name.upper())

    options = []
    for scheme in ("http", "https"):
        text = variable(f"{scheme}_proxy")
        with contextlib.suppress(ValueError):  # Other tools will report a malformed proxy.
            proxy = urlsplit(text if "://" in text else f"//{text}")
            if proxy.hostname:
                port = proxy.port or (443 if proxy.scheme == "https" else 80)
                options += [
                    f"-D{scheme}.proxyHost={proxy.hostname}",
                    f"-D{scheme}.proxyPort={port}",
                ]
            if proxy.username:
                plan.note(
                    f"Gradle does not get the proxy's login. If it needs it, set {_OPTIONS} to "
                    "-Dhttps.proxyHost=, -Dhttps.proxyPort=, -Dhttps.proxyUser= and "
                    "-Dhttps.proxyPassword=."
                )
    names = [name.lstrip("*.") for name in re.findall(r"[\w.*:/-]+", variable("no_proxy"))]
    direct = [f"{name}|*.{name}" if name else "*" for name in names if "/" not in name]
    if options and direct:
        options.append(f'"-Dhttp.nonProxyHosts={"|".join(direct)}"')
    return options


# What makes a rebuild in a kept tree quick: a fast linker, and a wheel that is not compressed.
#
# Neither changes an object file. A build in a clean tree, such as a release's, uses neither.

_FAST_LINKERS = ("mold", "lld")


def fast_linker_defines(job: BuildJob) -> dict[str, Arg]:
    if not (names := _linkers(job)):
        return {}
    include = script("build/fast_linker.cmake")
    return {"CMAKE_PROJECT_INCLUDE": include, "NOXYARD_LINKERS": ";".join(names)}


def uncompressed_wheel_variables(job: BuildJob) -> dict[str, Arg]:
    if job.recipe.clean or job.cfg.compress_wheel:
        return {}
    return {"DIST_EXTRA_CONFIG": script("build/stored_wheel.cfg")}


def host_linkers(job: BuildJob) -> list[str]:
    """Return a digest of each fast linker on the host. In a container, the image covers them."""
    names = () if job.in_docker else _linkers(job)
    return list(filter(None, (job.plan.facts.compiler(f"ld.{name}") for name in names)))


def _linkers(job: BuildJob) -> tuple[str, ...]:
    is_wanted = job.cfg.fast_linker and job.system == "linux" and not job.recipe.clean
    return _FAST_LINKERS if is_wanted else ()


# The mirror: a folder with the archives of `cmake/deps.txt`, which CMake reads with no network.

_EIGEN = "1d8b82b0740839c0de7f1242a3585e3390ff5f33"
# This archive has to come from another address. scripts/build/fetched_deps.cmake says why.
_MOVED = {
    "5ea4d05e62d7f954a46b3213f9b2535bdd866803": (
        f"github.com/eigen-mirror/eigen/archive/{_EIGEN}/eigen-{_EIGEN}.zip",
        "05b19b49e6fbb91246be711d801160528c135e34",
    )
}


def mirror_for(plan: Plan, source: Checkout, folder: Path) -> Ref:
    """Return the mirror for CMake: the user's folder, or its copy in the offline bundle."""
    if plan.inputs.bundle:
        arguments = (deps_archives(source), Unkeyed(folder), Unkeyed(plan.settings(Downloads)))
        what = f"the archives of {DEPS_FILE}"
        return plan.call("build:deps", gather, *arguments, fetches=what, shared=True).out
    if not folder.is_dir():
        plan.lack(
            f"build.deps_mirror names {folder}, which is no folder.",
            "Correct the path, or fill it: add --prefetch DIR to this call.",
        )
    return plan.folder(folder)


def deps_archives(source: Checkout) -> tuple[tuple[str, str], ...]:
    """Return each archive's address, without `https://`, and its SHA-1."""
    return tuple(
        _MOVED.get(sha1, (url.removeprefix("https://"), sha1))
        for _, url, sha1 in releases.parse_deps(source.read_text(DEPS_FILE) or "")
        if url.startswith("https://")
    )


def gather(
    ctx: Context, wanted: Sequence[tuple[str, str]], mirror: Path, options: Downloads
) -> Verdict:
    """Copy each archive into the step's output. One that the mirror lacks is downloaded into it."""
    downloaded = 0
    for address, sha1 in wanted:
        if not re.fullmatch(r"\w[^\\]*", address) or ".." in PurePosixPath(address).parts:
            raise NoxyardError(f"{DEPS_FILE} has the address https://{address}.", "Correct it.")
        kept, copy = mirror / address, ctx.out / address
        copy.parent.mkdir(parents=True, exist_ok=True)
        if is_new := not kept.exists():
            receive(ctx, f"https://{address}", copy.name, copy, options.network(), None)
        else:
            shutil.copyfile(kept, copy)
        if (found := hashlib.sha1(copy.read_bytes()).hexdigest()) != sha1:
            raise NoxyardError(
                f"{f'https://{address}' if is_new else kept} has SHA-1 {found}, but {DEPS_FILE} "
                f"expects {sha1}.",
                f"Put the right file at {kept}.",
            )
        if is_new:
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copy, partial := kept.with_name(f".{kept.name}.partial"))
            partial.replace(kept)
            downloaded += 1
    return Verdict(True, f"{len(wanted)} archives, of which {downloaded} were downloaded")
