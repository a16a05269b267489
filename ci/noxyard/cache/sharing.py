"""One run's use of the shared cache. Whatever goes wrong with reading it is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from noxyard.cache import signing
from noxyard.cache.archive import BadArchive
from noxyard.cache.backends import Folder, Refused, Unreachable, backend_for
from noxyard.cache.credentials import TOKEN
from noxyard.cache.remote import RemoteStore
from noxyard.cache.store import CacheEntry
from noxyard.config.settings import CacheSettings
from noxyard.errors import Cancelled, NoxyardError
from noxyard.transfer.credentials import exposed_to
from noxyard.transfer.lockfile import shown
from noxyard.util.cancel import CancelToken, Task
from noxyard.util.files import GIB, read_own_json
from noxyard.util.masking import Secrets

T = TypeVar("T")
LOOK_UP_S = 8
"""How long a look-up may take in all: a server may answer a byte at a time."""


class SharedCache:
    def __init__(
        self, cfg: CacheSettings, secrets: Secrets, cancel: CancelToken, warn: Callable[[str], None]
    ) -> None:
        self.name = shown(cfg.remote)
        self.from_fork = cfg.push and _is_forks_pull_request()
        self.pushing = cfg.push and not self.from_fork
        self.counts = {"hits": 0, "misses": 0, "pushes": 0}
        self.refusal = ""
        """Why a push was refused. That fails the run, when the rest of it is done."""
        self._secrets, self._cancel, self._warn = secrets, cancel, warn
        self._limit = cfg.remote_max_gib * GIB if cfg.remote_max_gib else float("inf")
        self._tries_left = 3
        self._found: dict[str, CacheEntry | None] = {}
        private_key, token = _credential(signing.PRIVATE_KEY), _credential(TOKEN)
        for each in (private_key, token):
            secrets.add(each)
        signing.check_keys(cfg.public_key, private_key, pushing=self.pushing)
        for name in [n for n in os.environ if n.startswith("AWS_") and not _credential(n)]:
            del os.environ[name]  # boto3 would take the placeholder for a credential.
        try:
            backend = backend_for(cfg.remote, token)
        except (Unreachable, Refused) as error:
            raise NoxyardError(
                f"The shared cache {self.name} cannot be set up: {error}.", "Check its credentials."
            ) from None
        if not cfg.public_key and (host := exposed_to(backend.url)):
            warn(
                f"The shared cache {self.name} is unsigned and reached over plain HTTP, so anybody "
                f"on the way to {host} can forge its results. "
                "Use https://, or set cache.public_key."
            )
        if isinstance(backend, Folder) and self.pushing:
            with contextlib.suppress(OSError):  # The first push will say so.
                backend.path.mkdir(parents=True, exist_ok=True)
        self.store = RemoteStore(backend, cfg.public_key, private_key)

    def look_up(self, key: str, what: str) -> CacheEntry | None:
        if key not in self._found:
            self._found[key] = None
            if self._tries_left > 0:
                with self._as_miss(what):
                    self._found[key] = self._in_time(lambda: self.store.look_up(key))
        return self._found[key]

    def fetch(self, entry: CacheEntry, output: Path, what: str) -> bool:
        """Whether the output has arrived whole."""
        if self._tries_left > 0:
            with self._as_miss(what):
                self.store.fetch(entry, output, self._cancel.check)
                return True
        self._found[entry.key] = None
        return False

    def push(self, entry: CacheEntry, output: Path, what: str, damage: Callable[[], str]) -> None:
        """`damage` says what is wrong with the output, if anything, once it has been packed."""
        if not self.pushing or self.refusal or self._tries_left <= 0:
            return
        try:
            if entry.size > self._limit:
                raise BadArchive("it is larger than cache.remote_max_gib")
            secrets, check = self._secrets.values, self._cancel.check
            Task(lambda: self.store.push(entry, output, secrets, check, damage)).result(
                self._cancel
            )
            self.counts["pushes"] += 1
        except BadArchive as error:
            self._warn(f"The result of {what} was not shared: {error}.")
        except Unreachable as error:
            self._count_failure(error)
        except Refused as error:
            self.refusal = (
                f"The shared cache {self.name} refused a push: {error}. "
                "Give credentials that may write there, or turn cache.push off."
            )

    def hold_back(self, reason: str) -> None:
        """Say why something is not pushed. A run shows the same warning only once."""
        self._warn(f"Kept out of the shared cache, with all that is made from it: {reason}.")

    def close(self) -> dict[str, Any]:
        """Returns what the run's record says of the cache."""
        backend = self.store.backend
        if isinstance(backend, Folder) and self.counts["pushes"] and self._limit < float("inf"):
            with contextlib.suppress(OSError):
                backend.trim(self._limit)
        return {"remote": self.name, **self.counts}

    def probe(self) -> str:
        """Read, and write if pushing is on. Returns what went wrong, or an empty text."""
        # The empty file is the one whose name every content-addressed server accepts.
        name, backend = f"cas/{hashlib.sha256().hexdigest()}", self.store.backend

        def both() -> None:
            if self.pushing:
                backend.put(name, io.BytesIO())
            with backend.get(name) as found:
                if self.pushing and found is None:
                    raise Refused("it does not give back what it took")

        try:
            self._in_time(both)
        except (Unreachable, Refused) as error:
            return f"{'it refuses' if isinstance(error, Refused) else 'out of reach'}: {error}"
        return ""

    def _in_time(self, work: Callable[[], T]) -> T:
        try:
            return Task(work).result(CancelToken(self._cancel.cancelled, LOOK_UP_S))
        except Cancelled:
            self._cancel.check()
            raise Unreachable(f"no answer in {LOOK_UP_S} s") from None

    @contextlib.contextmanager
    def _as_miss(self, what: str) -> Iterator[None]:
        try:
            yield
        except BadArchive as error:
            self._warn(f"The shared cache's result of {what} was not used: {error}.")
        except Unreachable as error:
            self._count_failure(error)
        except Refused as error:
            self._warn(
                f"The shared cache {self.name} refused a read: {error}. Check its credentials."
            )

    def _count_failure(self, error: Unreachable) -> None:
        """Give the cache up after a few quick failures, or after one that made the run wait."""
        waited = re.search("Timeout|no answer", str(error))
        self._tries_left = 0 if waited else self._tries_left - 1
        self._warn(f"The shared cache {self.name} is out of reach ({error}); steps run without it.")


def _credential(name: str) -> str:
    value = os.environ.get(name, "").strip()
    return "" if re.fullmatch(r"\$\([\w.]+\)", value) else value  # Azure's undefined secret.


def _is_forks_pull_request() -> bool:
    if os.environ.get("SYSTEM_PULLREQUEST_ISFORK", "").lower() == "true":
        return True
    if not os.environ.get("GITHUB_EVENT_NAME", "").startswith("pull_request"):
        return False
    request = read_own_json(Path(os.environ.get("GITHUB_EVENT_PATH", ""))).get("pull_request", {})
    head, base = ((request.get(side) or {}).get("repo") or {} for side in ("head", "base"))
    # When the event cannot be read, or the fork was deleted, it may be anybody's.
    return not head.get("full_name") or head["full_name"] != base.get("full_name")
