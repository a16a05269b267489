"""What uv and a container need to reach the network as the user does."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote

from noxyard.config.settings import absolute
from noxyard.engine.mounts import Mounts
from noxyard.plan import Plan
from noxyard.runners import indexes as index_settings
from noxyard.runners import pip_settings
from noxyard.runners.indexes import Indexes
from noxyard.transfer.credentials import refuse_exposure
from noxyard.util import shipped

_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
# Those that name a folder of the host would mean nothing inside.
_PASSED = re.compile(r"(HTTPS?|ALL|NO)_PROXY|HF_(TOKEN|ENDPOINT|HUB_(?!CACHE)\w+)", re.IGNORECASE)
_PIP_AS_IT_IS = ("trusted-host", "proxy", "timeout", "default-timeout", "retries")


def ca_bundle() -> Path | None:
    """The user's own certificates, under whichever tool's name they are set."""
    variables = (os.environ.get(name, "") for name in _BUNDLES)
    return _first_file(*variables, pip_settings.current().get("cert", ""))


def container_variables(plan: Plan, mounts: Mounts) -> dict[str, str]:
    """For a step that downloads: the user's proxies, certificates, logins and pip's settings."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if _PASSED.fullmatch(name) or index_settings.ANYWHERE.fullmatch(name)
    }
    if bundle := ca_bundle():
        mounts.add(bundle.resolve(), "/noxyard/ca.pem")
        variables |= dict.fromkeys(_BUNDLES, "/noxyard/ca.pem")
    if logins := _first_file(os.environ.get("NETRC", ""), "~/.netrc", "~/_netrc"):
        mounts.add(logins.resolve(), "/noxyard/netrc")
        variables["NETRC"] = "/noxyard/netrc"
    indexes, pip = Indexes.for_plan(plan), pip_settings.current()
    if not plan.inputs.offline:
        indexes.refuse_exposed_logins()
        if variables.get("HF_TOKEN") and not variables.get("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            refuse_exposure(variables.get("HF_ENDPOINT", ""), "HF_TOKEN")
    seen = _sources(indexes, mounts)
    for_pip = {
        **{name: pip.get(name) for name in _PIP_AS_IT_IS},
        "index-url": re.sub(r"^[\w.-]+=", "", seen.get("UV_DEFAULT_INDEX", "")),
        "extra-index-url": seen.get("UV_EXTRA_INDEX_URL"),
        "find-links": seen.get("UV_FIND_LINKS", "").replace(",", " "),
        "no-index": "1" if indexes.no_index else "",
    }
    return variables | {
        f"PIP_{name.upper().replace('-', '_')}": value for name, value in for_pip.items() if value
    }


def uv_variables(indexes: Indexes, mounts: Mounts | None) -> dict[str, str]:
    pip = pip_settings.current()
    variables = {**index_settings.transport(), **_sources(indexes, mounts)}
    files = {
        "SSL_CERT_FILE": _first_file(pip.get("cert", "")) or ca_bundle(),
        "SSL_CLIENT_CERT": _first_file(
            os.environ.get("SSL_CLIENT_CERT", ""), pip.get("client-cert", "")
        ),
    }
    for name, file in files.items():
        if file:
            variables[name] = f"/noxyard/{name.lower()}.pem" if mounts else str(file)
        if file and mounts:
            mounts.add(file.resolve(), variables[name])
    return variables


def uv_settings_file(indexes: Indexes, mounts: Mounts | None) -> dict[str, str]:
    """Keeps uv from reading whatever uv.toml or pyproject.toml lies above its folder."""
    if not indexes.no_index:
        return {"UV_NO_CONFIG": "1"}
    file = shipped.data("uv-no-index.toml")
    if mounts:
        mounts.add(file, "/noxyard/uv.toml")
    return {"UV_CONFIG_FILE": "/noxyard/uv.toml" if mounts else str(file)}


def _sources(indexes: Indexes, mounts: Mounts | None) -> dict[str, str]:
    if mounts is None:
        return indexes.variables()
    for folder in indexes.folders():
        mounts.in_place(folder)
    return indexes.variables(lambda folder: f"file://{quote(mounts.in_place(folder))}")


def _first_file(*names: str) -> Path | None:
    files = (absolute(name, Path.cwd()) for name in names if name)
    return next((file for file in files if os.access(file, os.R_OK) and file.is_file()), None)
