"""Fetching a file, and holding it to its checksum."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import BinaryIO

from noxyard.config.settings import Settings
from noxyard.errors import NoxyardError
from noxyard.model.context import Context
from noxyard.transfer import lockfile
from noxyard.transfer.lockfile import shown
from noxyard.transfer.receiving import Receiver
from noxyard.util.files import MIB, size_text
from noxyard.util.urls import file_url_path


class Downloads(Settings, table="downloads"):
    """How files are downloaded."""

    require_checksum: bool = False
    """Refuse a download that has no checksum, instead of recording one in noxyard.lock."""

    ca_bundle: Path | None = None
    """Certificates to trust. Unset: REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE, SSL_CERT_FILE, certifi."""

    proxy: str = ""
    """A proxy's URL. Unset: HTTPS_PROXY, HTTP_PROXY and NO_PROXY (best for a password)."""

    timeout: float = 30.0
    """Seconds that a server may stay silent before the download is tried again."""

    retries: int = 5
    """How often to try again without getting further. The wait doubles from one second."""


def fetch(
    ctx: Context, url: str, name: str, sha256: str | None, lock_file: Path, options: Downloads
) -> bool:
    """Leave the file at `url` (http, https, file or a path), verified, at `ctx.out / name`.

    Returns whether it was asked for with a login or a token.
    """
    if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
        raise NoxyardError(f"{name!r} is not a file name.", f"Name the file from {shown(url)}.")
    if sha256 and not lockfile.SHA256.fullmatch(sha256):
        raise NoxyardError(f"{sha256!r} is not a SHA-256.", "Give 64 hexadecimal digits.")
    if options.timeout <= 0:
        raise NoxyardError("downloads.timeout must be more than 0.", "Give it in seconds.")
    remote = lockfile.is_remote(url)
    expected = sha256.lower() if sha256 else lockfile.known_sha256(lock_file, url)
    if remote and not expected and options.require_checksum:
        raise NoxyardError(
            f"No checksum is known for {shown(url)}, and downloads.require_checksum is set.",
            f"Run once with --set downloads.require_checksum=false, then commit {lock_file}.",
        )

    partial = ctx.out / f".{name}.partial"
    try:
        if remote:
            found, with_login = _download(ctx, url, name, partial, options, expected)
        else:
            with partial.open("wb") as file:
                found, with_login = _copy(ctx, _local_path(url), file), False
        if remote and not expected:
            expected = _record(ctx, lock_file, url, found)
        if expected and found != expected:
            stale = "correct the checksum" if sha256 else f"remove its entry from {lock_file}"
            raise NoxyardError(
                f"{shown(url)} has SHA-256 {found}, but {expected} was expected.",
                f"If the file was meant to change, {stale}.",
            )
        partial.replace(ctx.out / name)
    except OSError as error:
        raise NoxyardError(
            f"Cannot save {shown(url)} in {ctx.out}: {error.strerror}.", "Is the disk full?"
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    ctx.log(f"{name}: {size_text((ctx.out / name).stat().st_size)}, SHA-256 {found}")
    return with_login


def _download(
    ctx: Context, url: str, name: str, partial: Path, options: Downloads, expected: str | None
) -> tuple[str, bool]:
    """The file's SHA-256, and whether a login was used.

    A file that is not the expected one has come twice alike, with a marked end.
    """
    seen: list[str] = []
    for afresh in (False, True):
        with partial.open("wb") as file:
            download = Receiver(ctx, url, name, file, options, bool(expected), afresh)
            found = download.run()
        # A server may call a .tar.gz "encoded", or may really have packed a plain file.
        if download.packed and found != expected and (expected or not name.endswith("gz")):
            found = _unpack(ctx, partial) or found
        if expected in (None, found):
            return found, download.with_login
        seen.append(found)
        ctx.log(f"Its SHA-256 is {found}, which is not the expected one.")
    if seen[0] != seen[1] or not download.end_is_marked:
        how = "differently each time" if seen[0] != seen[1] else "with no length, and may be cut"
        raise NoxyardError(
            f"{shown(url)} does not have the expected SHA-256, {expected}. It came {how}.",
            "Check the network and any proxy, and try again.",
        )
    return found, download.with_login


def _unpack(ctx: Context, file: Path) -> str | None:
    """Undo gzip in place, and give the new SHA-256; None if the file is not whole gzip."""
    import gzip
    import zlib

    plain, digest = file.with_name(f"{file.name}.plain"), hashlib.sha256()
    try:
        with gzip.open(file) as packed, plain.open("wb") as target:
            while chunk := packed.read(MIB):
                digest.update(chunk)
                target.write(chunk)
                ctx.progress(target.tell(), None, "bytes")
        plain.replace(file)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    finally:
        plain.unlink(missing_ok=True)
    return digest.hexdigest()


def _record(ctx: Context, lock_file: Path, url: str, sha256: str) -> str:
    try:
        sha256 = lockfile.record(lock_file, url, sha256)
    except OSError as error:
        ctx.warn(f"The checksum of {shown(url)} is not recorded: {lock_file}: {error.strerror}.")
    else:
        ctx.log(f"Recorded the checksum in {lock_file}; commit it, and later downloads must match.")
    return sha256


def _local_path(url: str) -> Path:
    if path := file_url_path(url):
        return path
    if "://" in url:
        raise NoxyardError(f"Cannot download {shown(url)}.", "Use http, https, file or a path.")
    return Path(url)


def _copy(ctx: Context, source: Path, file: BinaryIO) -> str:
    if not source.is_file() or not os.access(source, os.R_OK):
        raise NoxyardError(f"{source} is not a file that can be read.", "Check the path.")
    digest, size = hashlib.sha256(), source.stat().st_size
    with source.open("rb") as original:
        while chunk := original.read(MIB):
            digest.update(chunk)
            file.write(chunk)
            ctx.progress(file.tell(), size, "bytes")
    return digest.hexdigest()
