"""Decides which environment variables a step inherits, and which of them join its key.

A host step inherits three kinds: those that locate tools and servers, those that are known to
change results, and those that the step or `host.pass_env` names. The last two join its key.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from noxyard import catalog
from noxyard.core.actions.paths import InputFiles
from noxyard.core.config import cache_credentials
from noxyard.core.environ import asked_variable
from noxyard.core.files import PACKAGE
from noxyard.core.gpus import VISIBLE
from noxyard.core.network.git import hook_variables
from noxyard.core.plan import Plan
from noxyard.core.secrets import is_secret
from noxyard.core.settings import Host
from noxyard.core.steps import Call, Command, Install, Step
from noxyard.core.store.code import is_teams


def _any_of(patterns: str) -> re.Pattern[str]:
    """Compile space-separated patterns, in which `*` matches any text, into one expression."""
    return re.compile("|".join(patterns.replace("*", ".*").split()))


_BASIC = _any_of(
    # What any program needs. The key covers the programs found on the PATH, not its value.
    "PATH HOME USER LOGNAME SHELL TMPDIR TEMP TMP TERM NO_COLOR XDG_* DISPLAY WAYLAND_DISPLAY"
    " XAUTHORITY _NOXYARD_STEPS PYTHON(UNBUFFERED|DONTWRITEBYTECODE|PYCACHEPREFIX)"
    # Windows' own.
    " SYSTEM(ROOT|DRIVE) WINDIR COMSPEC PATHEXT OS USER(NAME|PROFILE|DOMAIN) HOME(DRIVE|PATH)"
    " (LOCAL)?APPDATA (COMMON)?PROGRAM(FILES*|W6432|DATA) ALLUSERSPROFILE PUBLIC COMPUTERNAME"
    " PROCESSOR_* NUMBER_OF_PROCESSORS PSMODULEPATH"
    # Where tools keep themselves and their caches.
    " _?CONDA_(?!PREFIX$)* CONDARC MAMBA_* (PYENV|ASDF|MISE)_(ROOT|DIR|DATA_DIR) S?CCACHE_*"
    " (CARGO|RUSTUP|GRADLE_USER)_HOME VCPKG_(BINARY_SOURCES|DOWNLOADS) X_VCPKG_ASSET_SOURCES"
    " CUDA_CACHE_* DOCKER_(HOST|CONTEXT|CONFIG|CERT_PATH|TLS*)"
    # Proxies, certificates and logins.
    " (?i:(HTTPS?|FTP|ALL|NO)_PROXY) *SSL_(CERT_FILE|CERT_DIR|CLIENT_CERT) *_CA_(BUNDLE|CERTS*)"
    " NETRC SSH_(AUTH_SOCK|ASKPASS*) GIT_(SSH*|SSL_*|ASKPASS|CONFIG_*|PROXY_*|EXEC_PATH)"
    " GIT_TERMINAL_PROMPT GCM_* GNUPGHOME KRB5* DBUS_SESSION_BUS_ADDRESS PYTHON_KEYRING_* AWS_*"
    " HF_(TOKEN*|ENDPOINT|HOME|HUB_*|XET_*|*_CACHE) HUGGING_?FACE_HUB_*"
    " (PIP|UV)_(*INDEX*|FIND_LINKS|*CACHE_DIR|*TIMEOUT|KEYRING_PROVIDER)"
    " PIP_(*CERT|PROXY|TRUSTED_HOST|RETRIES|CONFIG_FILE|DISABLE_PIP_VERSION_CHECK)"
    " UV_(HTTP_*|OFFLINE|INSECURE_HOST|CONCURRENT_*|NATIVE_TLS|SYSTEM_CERTS|CREDENTIALS_DIR)"
    " UV_PYTHON_(DOWNLOADS|INSTALL_*) ARTIFACTS_(KEYRING|CREDENTIALPROVIDER)_* VSS_NUGET_*"
)
_FOR_UPLOADS = _any_of(
    "TWINE_* UV_PUBLISH_* GH_(TOKEN|HOST) GITHUB_(ACTIONS|TOKEN) ACTIONS_ID_TOKEN_REQUEST_*"
)
"""Only a step that is never skipped gets these."""
_TOOLCHAIN = _any_of(
    "LD_* DYLD_* PYTHONHOME CONDA_PREFIX CUDA_(HOME|PATH*) CUDNN_(HOME|PATH) ROCM_(HOME|PATH)"
    " SDKROOT DEVELOPER_DIR MACOSX_DEPLOYMENT_TARGET"
    # Visual Studio's.
    " INCLUDE EXTERNAL_INCLUDE LIB LIBPATH VS(INSTALLDIR|CMD_*|[0-9]+COMNTOOLS) VISUALSTUDIOVERSION"
    " VC(INSTALLDIR|IDEINSTALLDIR|TOOLS*) WINDOWS(SDK*|LIBPATH) UCRTVERSION UNIVERSALCRTSDKDIR"
    " DEVENVDIR DISTUTILS_USE_SDK"
)
_TUNING = _any_of(
    "PYTHON[A-Z0-9]+ PYTHON_(GIL|JIT|CPU_COUNT) GLIBC_TUNABLES (OMP|MKL|OPENBLAS)_*"
    " (CUDA|CUDNN|CUBLAS|NCCL|HIP|HSA|ROCR|VK)_* NVIDIA_TF32_OVERRIDE"
)
"""These change how a program runs, so an install does without them."""

_FOREIGN_PYTHON = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "CONDA_PREFIX")
"""These would lead a step's Python out of its environment."""
# The user's language would change how programs sort and print, and no two users would share.
_LANGUAGE = {"linux": {"LANG": "C.UTF-8"}, "darwin": {"LANG": "en_US.UTF-8"}}.get(sys.platform, {})
_LIBRARY = re.compile(r".*\.(so(\.[\w.]+)?|dylib)")


def named(plan: Plan, patterns: Iterable[str]) -> dict[str, str]:
    """Return the variables that a `pass_env` names. No wildcard matches those of `_guarded`."""
    names = {each.upper() if os.name == "nt" else each for each in patterns}
    if wild := {each for each in names if "*" in each}:
        fitting = {n for n in os.environ if any(fnmatchcase(n, each) for each in wild)}
        names |= fitting - _guarded(plan) - {"_NOXYARD_STEPS"}  # That one is new in each run.
    return {n: value for n in sorted(names) if (value := asked_variable(n)) is not None}


def inherited(plan: Plan, step: Step) -> dict[str, str]:
    """Return the variables that a host step inherits, before its own `env` and `pass_env`."""
    uploads = {} if step.remember else _fitting(plan, _FOR_UPLOADS)
    return _LANGUAGE | _fitting(plan, _BASIC) | uploads | _influential(plan, step) | _for_all(plan)


def for_functions(plan: Plan) -> dict[str, str] | None:
    """Return the variables for the project's functions, or None if the plan has no such function.

    They all run in one process, so each of them sees every variable that any of them names.
    """
    if not any(map(_calls_the_team, plan.steps.values())):
        return None
    given = _LANGUAGE | _fitting(plan, _BASIC) | _upstreams_defaults()
    return given | _influential(plan, None) | _for_all(plan) | _named_by_functions(plan)


def held_back(plan: Plan, step: Step) -> set[str]:
    """Return the names of the user's variables that the step does not get."""
    given = {*step.env, *named(plan, step.pass_env), *inherited(plan, step)}
    if _calls_the_team(step):
        given |= {*_named_by_functions(plan)}
    elif not isinstance(step.action, Command | Install):
        return set()
    own = {"PWD", "OLDPWD", "SHLVL", "_", *(("VIRTUAL_ENV", "PYTHONPATH") if step.python else ())}
    return {name for name in os.environ if not name.startswith("NOXYARD_")} - given - own


def key_parts(plan: Plan, step: Step, inputs: InputFiles) -> dict[str, Any]:
    """Return a part of the key for each variable that the step gets and that can matter."""
    influential, asked = _keyed(plan, step)
    places = _places(plan)
    parts: dict[str, Any] = {}
    for name, value in (asked | influential).items():
        if is_secret(name, value):
            state: Any = ["a secret"]
        elif name == VISIBLE and name not in asked:
            # The choice of GPU is only in the keys of the steps that need one.
            if value not in ("", "-1"):
                continue
            state = ["no GPU"]
        elif name in influential and (entries := _paths_in(name, value)):
            state = [_behind(name, each, places, inputs) for each in entries]
            # Only Linux can trace which files below these folders a step reads.
            state += [value] if step.declared and sys.platform != "linux" else []
        else:
            entries = re.sub(r"://[^/\s]*@", "://", value).split(os.pathsep)
            state = [_portable(each, places | {"~": os.path.expanduser("~")}) for each in entries]
        parts[f"the variable {name}"] = state
    return parts


def in_keys(plan: Plan) -> dict[str, str]:
    """Return each variable that joins the key of some step, with its value."""
    found: dict[str, str] = {}
    for step in plan.steps.values():
        influential, asked = _keyed(plan, step)
        found |= {n: v for n, v in influential.items() if n != VISIBLE or v in ("", "-1")} | asked
    return found


def would_count(plan: Plan, name: str) -> bool:
    """Return whether a variable of this name, if it were set, could join a key of the plan."""
    asked = [each for step in plan.steps.values() for each in step.pass_env]
    asked += plan.inputs.config.apply(Host()).pass_env
    if name in asked or name in _guarded(plan):
        return name in asked
    if any(fnmatchcase(name, each) for each in asked):
        return True
    influential = (_TOOLCHAIN, _TUNING, _upstreams_patterns())
    return any(each.fullmatch(name) for each in influential) and not _BASIC.fullmatch(name)


def locates_code(name: str) -> bool:
    """Return whether any value of this variable, even a number, may choose code to run."""
    says_so = re.search("PATH|HOME|DIR|FILE|LIB|PLUGIN|STARTUP|USERBASE|^NOXYARD_", name.upper())
    return bool(says_so or _TOOLCHAIN.fullmatch(name) or _BASIC.fullmatch(name))


def folders(plan: Plan, step: Step) -> dict[str, str]:
    """Return the outside folders in the step's variables, under machine-independent names."""
    places = _places(plan)
    return {
        f"<{name} {number}>": os.path.normpath(each)
        for name, value in _keyed(plan, step)[0].items()
        for number, each in enumerate(_paths_in(name, value))
        if os.path.isabs(each) and _portable(each, places) == each
    }


def is_teams_call(call: Call) -> bool:
    return is_teams(getattr(call.function, "__module__", None) or "")


def _calls_the_team(step: Step) -> bool:
    return any(isinstance(each, Call) and is_teams_call(each) for each in (step.action, step.check))


def _keyed(plan: Plan, step: Step) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables in the step's key: first the inherited ones, then the named ones."""
    asked = named(plan, step.pass_env)
    if _calls_the_team(step):
        return _influential(plan, None), asked | _for_all(plan) | _named_by_functions(plan)
    if step.image or not isinstance(step.action, Command | Install):
        return {}, asked
    return _influential(plan, step), asked | _for_all(plan)


def _influential(plan: Plan, step: Step | None) -> dict[str, str]:
    """Return the variables that are known to change results, for one step or for any."""
    found = _fitting(plan, _TOOLCHAIN)
    if not (step and isinstance(step.action, Install)):
        found |= _fitting(plan, _TUNING) | _fitting(plan, _upstreams_patterns())
    left_out = {*step.env, *(_FOREIGN_PYTHON if step.python else ())} if step else set()
    defaults = _upstreams_defaults()
    return {
        name: value
        for name, value in found.items()
        if name not in left_out and value != defaults.get(name) and not _BASIC.fullmatch(name)
    }


def _upstreams_patterns() -> re.Pattern[str]:
    return _any_of(" ".join(name for each in catalog.upstreams() for name in each.pass_env))


def _upstreams_defaults() -> dict[str, str]:
    return {name: value for each in catalog.upstreams() for name, value in each.variables.items()}


def _for_all(plan: Plan) -> dict[str, str]:
    return named(plan, plan.inputs.config.apply(Host()).pass_env)


def _named_by_functions(plan: Plan) -> dict[str, str]:
    steps = (step for step in plan.steps.values() if step.pass_env and _calls_the_team(step))
    return named(plan, (name for step in steps for name in step.pass_env))


def _fitting(plan: Plan, pattern: re.Pattern[str]) -> dict[str, str]:
    names = set(filter(pattern.fullmatch, os.environ))
    return {name: os.environ[name] for name in sorted(names and names - _guarded(plan))}


def _guarded(plan: Plan) -> set[str]:
    """Return a git hook's variables and the cache's credentials, which a step must name."""
    return {*hook_variables(), *cache_credentials(plan.inputs.config)}


def _paths_in(name: str, value: str) -> list[str]:
    """Return the entries of a list of folders or files, or nothing if the value is other text."""
    entries = re.split("[: ]", value) if name == "LD_PRELOAD" else value.split(os.pathsep)
    return entries if any(map(os.path.isabs, entries)) else []


def _places(plan: Plan) -> dict[str, str]:
    """Return the folders whose paths differ between machines, by name and the innermost first."""
    places = {
        "<project>": plan.inputs.root,
        **{f"<{each.root.name}>": each.path for each in plan.checkouts if each.path},
        "<python>": sys.prefix,
    }
    return dict(sorted(((n, str(path)) for n, path in places.items()), key=lambda e: -len(e[1])))


def _portable(path: str, places: dict[str, str]) -> str:
    for name, folder in places.items():
        if path == folder or path.startswith(folder + os.sep):
            return name + path[len(folder) :]
    return path


def _behind(name: str, entry: str, places: dict[str, str], inputs: InputFiles) -> Any:
    """Describe the file or folder that a variable names. Found inputs cover its subfolders."""
    if not os.path.isabs(entry):
        return entry
    place = _portable(entry, places)
    known = place if place != entry else ""
    if os.path.isfile(entry):
        files, inside = [entry], []
    elif name == "PYTHONPATH" and Path(entry) == PACKAGE.parent:
        return "noxyard"  # Its code is in the keys already.
    elif name == "PYTHONPATH" and not known and os.path.isdir(entry):
        return inputs.of_path(Path(entry)).digest
    elif known and "LIBRARY_PATH" not in name:
        return known
    else:
        try:
            inside = sorted(os.listdir(entry))
        except OSError:
            return known
        inside = list(filter(_LIBRARY.fullmatch, inside)) if "LIBRARY_PATH" in name else inside
        files = list(filter(os.path.isfile, (os.path.join(entry, each) for each in inside)))
    digests = inputs.hasher.of_files(f"behind {entry}", {each: os.stat(each) for each in files})
    return [known, inside, list(digests.values())]
