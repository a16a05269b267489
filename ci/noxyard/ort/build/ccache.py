"""ccache: how a build is pointed at it, and what it says about that build afterwards."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path

from noxyard.errors import NoxyardError
from noxyard.model.context import Context
from noxyard.model.verdict import Measure, Verdict
from noxyard.ort.build.settings import Build
from noxyard.plan import OUT, Arg, Plan, Secret, Unkeyed
from noxyard.transfer.credentials import refuse_exposure

STATISTICS = "ccache.log"
REMOTE = "CCACHE_REMOTE_STORAGE"
# Before 4.7, remote storage was called secondary storage.
_REMOTE_VARIABLES = (REMOTE, "CCACHE_SECONDARY_STORAGE")


def remote_storage(plan: Plan, cfg: Build) -> Unkeyed | Secret | None:
    if cfg.ccache_remote:
        return Unkeyed(cfg.ccache_remote)
    stores = os.environ.get(REMOTE, "")
    # An attribute follows its store's URL, after a bar or a space.
    for store in re.split(r"\s+(?=[\w+]+:)", stores.strip()):
        url = re.split(r"[|\s]", store)[0]
        if "@" in url or re.search("bearer-token=|header=", store):
            try:
                refuse_exposure(url, f"the login in {REMOTE}", {})  # ccache uses no proxy.
            except NoxyardError as error:
                plan.lack(error.message, "Reach the store through a tunnel on localhost.")
    return Secret(REMOTE, optional=True) if stores else None


def variables(plan: Plan, cfg: Build, remote: Unkeyed | Secret | None) -> dict[str, Arg | Secret]:
    return {
        "CCACHE_DIR": plan.cache("ccache"),
        "CCACHE_MAXSIZE": Unkeyed(f"{cfg.ccache_gib}Gi"),
        # By default it trusts the compiler's modification time, which differs between machines.
        "CCACHE_COMPILERCHECK": "content",
        # The cache's own counters would mix this build with others that run beside it.
        "CCACHE_STATSLOG": OUT / STATISTICS,
        **dict.fromkeys(_REMOTE_VARIABLES, remote or Unkeyed("")),
    }


def report(ctx: Context, folder: Path) -> Verdict:
    """The hit rate of the build whose output is `folder`. A cache never fails a build."""
    log = folder / STATISTICS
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
        return Verdict(True, "nothing went through ccache")
    summary = f"{hits} of {total} objects came from ccache"
    if remote := min(hits, counts["remote_storage_hit"]):
        summary += f", {remote} of them from the remote cache"
    return Verdict(True, summary, (Measure("hit rate", round(100 * hits / total, 1), unit="%"),))
