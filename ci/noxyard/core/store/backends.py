"""Reaches the shared cache in a folder, on a web server or in S3, and signs its entries."""

from __future__ import annotations

import base64
import contextlib
import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol, cast

from noxyard.core.config import CACHE_SIGNING_KEY, CACHE_TOKEN
from noxyard.core.files import MIB, move, read_own_json
from noxyard.core.network.access import (
    Network,
    NetworkError,
    TimedOut,
    TransientError,
    file_url_path,
    is_remote,
    login_of,
    refuse_exposure,
    shown,
    split_url,
)
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import (
        Ed25519PrivateKey,
        Ed25519PublicKey,
    )


_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TRANSIENT = (408, 429, 500, 502, 503, 504)
CONNECT_S, READ_S, UPLOAD_S = 3, 5, 120
Progress = Callable[[int], None]
"""A callback that gets the number of bytes just transferred, and may raise to stop the transfer."""


class Unreachable(Exception):
    """The cache did not answer properly, but may do so next time."""


class Silent(Unreachable):
    """The cache did not answer in time."""


class Refused(Exception):
    """The cache refused the request."""


class Denied(Refused):
    """The cache refused these credentials."""


class NotStored(Exception):
    """The cache works, but does not take this one file."""


class Counted:
    """A stream that reports what is read from it."""

    def __init__(self, stream: IO[bytes], progress: Progress) -> None:
        self._stream, self._progress = stream, progress

    def read(self, count: int = -1) -> bytes:
        data = self._stream.read(count)
        self._progress(len(data))
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Backend(Protocol):
    url: str
    """The address that requests go to; empty for a folder."""

    def get(self, name: str) -> AbstractContextManager[IO[bytes] | None]:
        """Open the file as a stream, or give None if it does not exist."""

    def put(self, name: str, file: IO[bytes], progress: Progress) -> None:
        """Store the file, so that a reader gets all of it or nothing."""


def backend_for(remote: str, token: str, network: Network) -> Backend:
    if is_remote(remote):
        return WebServer(remote, token, network)
    if remote.lower().startswith("s3://"):
        return Bucket(remote, network)
    if "://" in remote and not file_url_path(remote):
        raise NoxyardError(
            f"cache.remote is {shown(remote)}, which noxyard cannot use.",
            "Give a folder, or an http://, https:// or s3:// URL.",
        )
    return Folder(file_url_path(remote) or Path(remote))


class Folder:
    url = ""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[IO[bytes] | None]:
        try:
            file = (self.path / name).open("rb")
        except OSError as error:
            if not isinstance(error, FileNotFoundError) or not self.path.is_dir():
                raise Unreachable(error.strerror) from None
            yield None
            return
        with file:
            with contextlib.suppress(OSError):  # `trim` reads this time. A reader may not set it.
                os.utime(self.path / name)
            yield file

    def put(self, name: str, file: IO[bytes], progress: Progress) -> None:
        target = self.path / name
        partial = target.with_suffix(f".{os.urandom(4).hex()}.partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("xb") as copy:
                shutil.copyfileobj(Counted(file, progress), copy, MIB)
            move(partial, target)
        except OSError as error:
            if error.errno in _FULL:
                raise NotStored(f"the cache has no room for it ({error.strerror})") from None
            raise (Denied if error.errno in _DENIED else Unreachable)(error.strerror) from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def trim(self, limit: float) -> None:
        """Remove the least recently used entries, and the archives that no entry names."""
        own = re.compile(r"[0-9a-f]{64}(\.\w{8}\.partial)?")
        files = {
            each: each.stat()
            for area in ("ac", "cas")
            for each in self.path.glob(f"{area}/*")
            if own.fullmatch(each.name)
        }
        kept: set[Path] = set()
        dropped: set[Path] = set()
        size = 0
        entries = [each for each in files if each.parent.name == "ac" and not each.suffix]
        for entry in sorted(entries, key=lambda each: -files[each].st_mtime_ns):
            stored = read_own_json(entry).get("entry")
            archive = self.path / "cas" / str(isinstance(stored, dict) and stored.get("archive"))
            both = {entry, archive} & files.keys()
            size += sum(files[each].st_size for each in both - kept)
            (kept if size <= limit else dropped).update(both)
        for file in files.keys() - kept:  # A new archive's entry may not be written yet.
            if file in dropped or files[file].st_mtime < time.time() - 3600:
                file.unlink(missing_ok=True)


class WebServer:
    """Any server that takes GET and PUT. A login comes from the URL, `.netrc` or a token."""

    def __init__(self, url: str, token: str, network: Network) -> None:
        from urllib3 import Retry

        refuse_exposure(url, CACHE_TOKEN if token else login_of(url), network.proxies(url))
        self.url, self._parts, self._network = url, split_url(url), network
        self._session = network.session(url, CACHE_TOKEN if token else "")
        self._session.headers["Accept-Encoding"] = "identity"
        # A server that cannot be reached at all is not waited for.
        retry = Retry(
            3,
            connect=0,
            read=1,
            other=0,
            status_forcelist=_TRANSIENT,
            backoff_factor=0.25,
            raise_on_status=False,
            respect_retry_after_header=False,  # It may ask for longer than a run should wait.
        )
        for adapter in self._session.adapters.values():
            cast("Any", adapter).max_retries = retry
        if token:
            self._session.auth = lambda request: _with_token(request, token)

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[IO[bytes] | None]:
        with self._request("GET", name, timeout=(CONNECT_S, READ_S), stream=True) as response:
            yield None if response.status_code == 404 else response.raw

    def put(self, name: str, file: IO[bytes], progress: Progress) -> None:
        # requests would follow a redirect with a GET, and call that a success.
        options = {"timeout": (CONNECT_S, UPLOAD_S), "allow_redirects": False}
        with self._request("PUT", name, data=Counted(file, progress), **options):
            pass

    @contextlib.contextmanager
    def _request(self, method: str, name: str, **options: Any) -> Iterator[Any]:
        import requests
        import urllib3

        url = self._parts._replace(path=f"{self._parts.path.rstrip('/')}/{name}").geturl()
        try:
            with self._session.request(method, url, **options) as response:
                status = response.status_code
                if status >= 300 and (method, status) != ("GET", 404):
                    raise _by_status(status)
                yield response
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _unreachable(self._network.explain(error)) from None
        except NoxyardError as error:  # A redirect led to where no credential may go.
            raise Refused(error.message.rstrip(".")) from None


class Bucket:
    """S3, or a server like it, with the credentials and endpoint that the AWS tools would use."""

    def __init__(self, url: str, network: Network) -> None:
        try:
            import boto3
        except ImportError:
            remedy = "Install noxyard with its `s3` extra."
            raise NoxyardError("An s3:// cache needs boto3.", remedy) from None
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.credentials import RefreshableCredentials
        from botocore.session import get_session

        self._bucket, _, prefix = url[len("s3://") :].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._network = network
        with self._errors():
            own = get_session()
            session = boto3.Session(botocore_session=own)
            bundle = own.get_config_variable("ca_bundle") or network.certificates()
            keys = session.get_credentials()
            config = Config(
                connect_timeout=CONNECT_S,
                retries={"mode": "standard", "total_max_attempts": 3},
                request_checksum_calculation="when_required",  # Not every server knows the others.
                signature_version=None if keys else UNSIGNED,
            )
            self.url: str = session.client("s3", config=config).meta.endpoint_url
            proxies = network.proxies(self.url)
            self._reader, self._writer = (
                session.client(
                    "s3",
                    verify=str(bundle) if bundle else None,
                    config=config.merge(Config(read_timeout=seconds, proxies=proxies)),
                )
                for seconds in (READ_S, UPLOAD_S)
            )
        # A key only signs requests, but a session token is sent as it is. A role always has one,
        # and asking for it would already fetch it.
        if isinstance(keys, RefreshableCredentials) or (keys and keys.token):
            refuse_exposure(self.url, "the AWS session token", proxies)

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[IO[bytes] | None]:
        with self._errors():
            try:
                found = self._reader.get_object(Bucket=self._bucket, Key=self._prefix + name)
            except self._reader.exceptions.NoSuchKey:
                yield None
                return
            with contextlib.closing(found["Body"]) as body:
                yield cast("IO[bytes]", body)

    def put(self, name: str, file: IO[bytes], progress: Progress) -> None:
        from boto3.s3.transfer import TransferConfig

        # Python waits for a pool's threads at exit, so a stalled part would outlast SIGTERM.
        config = TransferConfig(use_threads=False)
        with self._errors():
            self._writer.upload_fileobj(
                file, self._bucket, self._prefix + name, Callback=progress, Config=config
            )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        import urllib3
        from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
        from botocore.exceptions import ConnectionError as NoConnection

        try:
            yield
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise _by_status(status, error.response["Error"].get("Code", "")) from None
        except (HTTPClientError, NoConnection, urllib3.exceptions.HTTPError) as error:
            raise _unreachable(self._network.explain(error)) from None
        except BotoCoreError as error:
            raise Unreachable(type(error).__name__) from None  # Its text may quote a secret.


def _unreachable(error: NetworkError) -> Unreachable:
    if isinstance(error, TimedOut):
        return Silent("no answer in time")
    if isinstance(error, TransientError):
        return Unreachable(error.cause)
    return Unreachable(f"{error.cause}. {error.remedy}".rstrip("."))


def _by_status(status: int, code: str = "") -> Exception:
    """Return the exception for an HTTP status. S3 uses 400 for most errors, and adds a `code`."""
    answer = f"it answered {status} {code}".rstrip()
    if status == 413 or code in ("EntityTooLarge", "MaxMessageLengthExceeded"):
        return NotStored(f"it is over the server's size limit ({answer})")
    if status == 507 or code == "QuotaExceeded":
        return NotStored(f"the cache has no room for it ({answer})")
    busy = ("RequestTimeout", "IncompleteBody", "OperationAborted", "ConditionalRequestConflict")
    if status >= 500 or status in (*_TRANSIENT, 423) or code in busy:
        return Unreachable(answer)
    if status in (401, 403, 407) or code in ("ExpiredToken", "InvalidToken"):
        return Denied(answer)
    return Refused(answer)


def _with_token(request: Any, token: str) -> Any:
    request.headers["Authorization"] = f"Bearer {token}"
    return request


# Ed25519 signatures of shared entries, with keys as `ssh-keygen -t ed25519` writes them.

_MAKE = "Make a pair with `ssh-keygen -t ed25519 -N '' -f cache-key`."


def sign_entry(private_key: str, data: bytes) -> str:
    return base64.b64encode(_private(private_key).sign(data)).decode()


def is_signed_by(public_key: str, data: bytes, signature: object) -> bool:
    from cryptography.exceptions import InvalidSignature

    key = _public(public_key)
    try:
        key.verify(base64.b64decode(str(signature)), data)
    except (InvalidSignature, ValueError):
        return False
    return True


def check_keys(public_key: str, private_key: str, *, pushing: bool) -> None:
    """Raise if a key is invalid, or if what is pushed could not be verified with the public key."""
    signature = sign_entry(private_key, b"") if pushing and private_key else ""
    if public_key and not is_signed_by(public_key, b"", signature) and pushing:
        cause = (
            "is not the private key of"
            if private_key
            else "is not set, and cache.push needs it with"
        )
        raise NoxyardError(
            f"{CACHE_SIGNING_KEY} {cause} cache.public_key.", "Export that key's text."
        )


def _private(text: str) -> Ed25519PrivateKey:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_ssh_private_key

    try:
        if isinstance(key := load_ssh_private_key(text.encode(), None), Ed25519PrivateKey):
            return key
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise NoxyardError(
        f"{CACHE_SIGNING_KEY} is not an Ed25519 private key with no passphrase.", _MAKE
    )


def _public(text: str) -> Ed25519PublicKey:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    try:
        if isinstance(key := load_ssh_public_key(text.strip().encode()), Ed25519PublicKey):
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise NoxyardError("cache.public_key is not a line that starts with ssh-ed25519.", _MAKE)
