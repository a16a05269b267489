"""What decides whether a user's file may leave this machine, in the reports or with `--on`."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from noxyard.errors import NoxyardError
from noxyard.transfer.git import Git
from noxyard.util.files import MIB
from noxyard.util.masking import Secrets, is_secret_name

_SEARCHED = 16 * MIB
"""How much of a file is searched for a secret. Anything longer is a model or a data set."""
_CREDENTIAL_FILES = (
    *("*.env", ".env.*", ".envrc", "[._]netrc", ".npmrc", ".pypirc", ".pgpass", ".htpasswd"),
    *("*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.kdbx", "*.ppk", "*kubeconfig"),
    *("*.tfvars", "*.tfstate", ".s3cfg", ".boto", "rclone.conf", ".docker/config.json"),
    *(".aws/*", ".azure/*", ".gnupg/*", ".kube/*", ".ssh/*", "secrets/*", ".secrets/*"),
)
"""Where tools keep logins, under names that do not say so."""


def looks_secret(file: Path, secrets: Secrets) -> bool:
    """Whether a file, or what it links to, is named like a secret or holds a known one."""
    for path in {file, Path(os.path.realpath(file))}:
        end = PurePosixPath(path.parent.name.lower(), path.name.lower())
        if is_secret_name(path.stem) or any(map(end.match, _CREDENTIAL_FILES)):
            return True
    try:
        with file.open("rb") as stream:
            return secrets.found_in(stream.read(_SEARCHED))
    except OSError:  # What cannot be read cannot be copied either.
        return False


class TrackedFiles:
    """The files that git tracks in the repositories that hold `folders`, and in their submodules.

    A link counts as the file that it leads to. git starts only when a file there is asked about.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self._indexes: dict[Path, dict[str, str] | None] = {}
        for folder in map(Path.resolve, folders):
            tops = (each for each in (folder, *folder.parents) if (each / ".git").exists())
            if top := next(tops, None):
                self._indexes[top] = None

    def __contains__(self, file: Path) -> bool:
        return bool(self._blob_id(file))

    def has_content(self, file: Path, data: bytes) -> bool:
        """Whether git tracks the file with this very content, so that the repository shows it.

        git's own comparison would pass a file that a filter such as git-crypt has decrypted.
        """
        if not (blob_id := self._blob_id(file)):
            return False
        lfs_pointer = (
            "version https://git-lfs.github.com/spec/v1\n"
            f"oid sha256:{hashlib.sha256(data).hexdigest()}\nsize {len(data)}\n"
        )
        digest = hashlib.sha1 if len(blob_id) == 40 else hashlib.sha256
        return any(
            digest(b"blob %d\0%s" % (len(stored), stored)).hexdigest() == blob_id
            for stored in (data, data.replace(b"\r\n", b"\n"), lfs_pointer.encode())
        )

    def _blob_id(self, file: Path) -> str:
        real = Path(os.path.realpath(file))
        for top, index in self._indexes.items():
            if real.is_relative_to(top):
                if index is None:
                    index = self._indexes[top] = _read_index(top)
                if blob_id := index.get(real.relative_to(top).as_posix()):
                    return blob_id
        return ""


def _read_index(top: Path) -> dict[str, str]:
    """Return each tracked file's blob id by its name; nothing if git cannot read the repository."""
    try:
        listed = Git(top)("ls-files", "-z", "--stage")
    except NoxyardError:
        return {}
    index: dict[str, str] = {}
    for mode, blob_id, name in re.findall(r"(\d+) (\w+) \d\t([^\0]*)\0", listed):
        if mode != "160000":
            index[name] = blob_id
        elif (top / name / ".git").exists():  # --recurse-submodules would need git 2.36.
            index |= {f"{name}/{inner}": each for inner, each in _read_index(top / name).items()}
    return index
