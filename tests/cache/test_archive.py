import hashlib
import io
import tarfile

import pytest

from noxyard.core.files import MIB
from noxyard.core.store.shared import BadArchive, pack_output, unpack_output

pytestmark = pytest.mark.needs("posix")


def packed(folder, secrets=()):
    pack_output({"out": folder}, file := io.BytesIO(), secrets, lambda: None)
    return file.getvalue()


def unpacked(data, folder, size=None):
    sha256 = hashlib.sha256(data).hexdigest()
    unpack_output(io.BytesIO(data), {"out": folder}, sha256, size or len(data), lambda: None)
    return folder


def test_modes_links_and_empty_folders_come_back(tmp_path):
    (tmp_path / "in/empty").mkdir(parents=True)
    name = "é " * 70
    (tmp_path / "in" / name).write_bytes(bytes(range(256)) * 9000)
    (tmp_path / "in" / name).chmod(0o4540)
    (tmp_path / "in/empty/link").symlink_to(f"../{name}")
    data = packed(tmp_path / "in")
    out = unpacked(data, tmp_path / "out")
    assert packed(out) == data
    assert (out / "empty/link").is_symlink()
    assert (out / name).stat().st_mode & 0o7777 == 0o540
    with pytest.raises(BadArchive, match="larger than the entry says"):
        unpacked(data, tmp_path / "again", size=MIB)


def test_a_link_that_leads_out_and_a_secret_across_chunks_are_not_packed(tmp_path):
    (tmp_path / "file").write_bytes(bytes(MIB - 4) + b"a-planted-secret")
    with pytest.raises(BadArchive, match="secret"):
        packed(tmp_path, ["a-planted-secret"])
    (tmp_path / "a link").symlink_to("..")
    with pytest.raises(BadArchive, match="leads outside"):
        packed(tmp_path)


@pytest.mark.parametrize(
    "members",
    [
        [("out/../escaped", tarfile.REGTYPE, "")],
        [("../escaped", tarfile.REGTYPE, "")],
        [("out/link", tarfile.SYMTYPE, ".."), ("out/link/escaped", tarfile.REGTYPE, "")],
        [("out/link", tarfile.SYMTYPE, "../escaped"), ("out/link", tarfile.REGTYPE, "")],
        [("out/here", tarfile.SYMTYPE, "."), ("out/link", tarfile.SYMTYPE, "here/..")],
        [("out/hard", tarfile.LNKTYPE, "../escaped")],
        [("out/pipe", tarfile.FIFOTYPE, "")],
    ],
)
def test_an_archive_that_leads_out_of_its_folder_is_refused(tmp_path, members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, kind, target in [("out", tarfile.DIRTYPE, ""), *members]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    with pytest.raises(BadArchive):
        unpacked(file.getvalue(), tmp_path / "out")
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
