"""For `doctor`: whether the places that plans fetch from answer, and what fails if they do not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from noxyard.engine import missing, network
from noxyard.errors import NoxyardError
from noxyard.plan import Plan
from noxyard.plan.refs import UV
from noxyard.plan.steps import Install, MakeImage
from noxyard.runners import indexes
from noxyard.transfer.lockfile import is_remote, shown
from noxyard.util.cancel import CancelToken, Task

_REMEDY = "Connect this machine, or bring what it needs with --prefetch and --offline."


@dataclass(frozen=True)
class Reach:
    index: bool
    hub: bool

    @classmethod
    def probe(cls, plan: Plan) -> Reach:
        """One request to the package index and one to the model hub. No other host is asked."""
        url = next(iter(indexes.Indexes.for_plan(plan).urls), "")
        hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        asking = Task(lambda: not _on("HF_HUB_OFFLINE") and _answers(hub, {}))
        if is_remote(url):
            index = not _on("UV_OFFLINE") and _answers(url, indexes.transport())
        else:
            index = bool(url)
        return cls(index, asking.result(CancelToken()))

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        if self.index and self.hub:
            return
        lacking = set()
        for step, _ in missing.to_fetch(plan, plan.ordered(), {}):
            if isinstance(step.action, Install) or UV in step.refs:
                lacking |= set() if self.index else {"The package index does not answer"}
            elif isinstance(step.action, MakeImage) or is_remote(step.fetches):
                lacking |= set() if self.index or self.hub else {"There seems to be no network"}
            elif not self.hub:
                lacking.add("The model hub does not answer")
        for cause in sorted(lacking):
            yield NoxyardError(f"{cause}, and not all that is needed is cached.", _REMEDY)


def _on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _answers(url: str, settings: dict[str, str]) -> bool:
    """Any answer counts, even a refusal or an unknown certificate: those have other remedies."""
    import requests

    proxy, bundle = settings.get("HTTPS_PROXY"), network.ca_bundle()
    proxies = {"http": proxy, "https": proxy} if proxy else None
    try:
        requests.head(
            shown(url),
            auth=lambda request: request,  # A refusal will do, so no login is sent.
            timeout=5,
            proxies=proxies,
            verify=str(bundle) if bundle else True,
        )
    except requests.exceptions.SSLError:
        return True
    except (requests.RequestException, ValueError):
        return False
    return True
