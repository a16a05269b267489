import io
import os
import stat
import struct
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.core.network import zips
from noxyard.core.network.zips import open_zip
from noxyard.errors import NoxyardError

DLL = "bin/x64-win/DirectML.dll"


def zipped(members, method=zipfile.ZIP_DEFLATED, mode=0o644):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, data in members.items():
            entry = zipfile.ZipInfo()
            entry.filename, entry.external_attr = name, mode << 16
            file.writestr(entry, data, method)
    return buffer.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(data):
        path = tmp_path / "package.nupkg"
        path.write_bytes(zipped(data) if isinstance(data, dict) else data)
        return path

    return save


def refusal(path, act=lambda archive: None, **options):
    with pytest.raises(NoxyardError) as caught, open_zip(path, **options) as archive:
        act(archive)
    return str(caught.value)


@pytest.mark.parametrize(
    "stored",
    [
        DLL,
        "bin\\x64-win\\DirectML.dll",
        "./" + DLL,
        "Microsoft.AI.DirectML.1.15.1/" + DLL,
        "mirror\\DirectML\\BIN\\x64-win\\directml.DLL",
        "bin/x64%2Dwin/DirectML.dll",
    ],
)
def test_a_member_is_found_however_it_was_zipped(saved, stored):
    others = {"bin/": "", "bin/arm64-win/DirectML.dll": "arm", "__MACOSX/" + DLL: "litter"}
    with open_zip(saved({**others, stored: "x64"})) as archive:
        assert archive.read(archive.find(DLL)) == b"x64"
        assert len(archive.names) == len(archive.matching("direct*.dll")) == 2


def test_no_compression_and_a_self_extracting_stub(saved):
    with open_zip(saved(b"MZ stub" + zipped({DLL: "x64"}, zipfile.ZIP_STORED))) as archive:
        assert archive.read(DLL) == b"x64"


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_methods_that_unpack_with_no_bound_on_memory_are_refused(saved, method):
    path = saved(zipped({DLL: "x64"}, method))
    assert "Zip it again with Deflate" in refusal(path, lambda archive: archive.read(DLL))


def test_a_missing_member_names_the_archive_and_the_nearest(saved):
    path = saved({"LICENSE": "", "bin/x64-win/DirectML.pdb": "", "bin/x86-win/DirectML.dll": ""})
    message = refusal(path, lambda archive: archive.find(DLL), label="DirectML 1.15.1")
    assert message.startswith(f"DirectML 1.15.1 has no {DLL}.")
    assert "are bin/x86-win/DirectML.dll, bin/x64-win/DirectML.pdb" in message


def test_two_copies_are_not_guessed_between(saved):
    path = saved({"1.14/" + DLL: "", "1.15/" + DLL: ""})
    assert "more than once" in refusal(path, lambda archive: archive.find(DLL))


@pytest.mark.parametrize("name", ["../x", "a/../../x", "..\\x", "/x", "\\x", "C:\\x", "c:x"])
def test_a_name_that_leads_outside_refuses_the_archive(saved, name):
    assert "leads out of the folder" in refusal(saved({"fine": "", name: ""}))


def unpack(archive, folder):
    return [archive.extract(name, folder / name) for name in archive.names]


def test_a_link_is_not_unpacked(saved, tmp_path):
    path = saved(zipped({"link": ".."}, mode=stat.S_IFLNK | 0o777))
    assert "symbolic link" in refusal(path, lambda archive: unpack(archive, tmp_path / "out"))
    assert not list((tmp_path / "out").iterdir())


def test_limits(saved, monkeypatch):
    path = saved({"a": bytes(600), "b": bytes(600)})
    assert "unpacks to 1.2 KiB; the limit is 1000 B" in refusal(path, limit=1000)
    assert "the limit is 500 B" in refusal(path, lambda archive: archive.read("a", 500))
    monkeypatch.setattr(zips, "MAX_MEMBERS", 1)
    assert "has 2 members" in refusal(path)


def test_a_member_larger_than_it_declares_leaves_nothing(saved, tmp_path):
    data = zipped({"a": bytes(100_000)}).replace(struct.pack("<I", 100_000), struct.pack("<I", 9))
    message = refusal(saved(data), lambda archive: archive.extract("a", tmp_path / "a"), limit=10)
    assert "damaged" in message
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (zipped({DLL: "x"})[:-30], "cut short"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\x1f\x8b", "is not a zip"),
    ],
    ids=["empty", "cut", "page", "lfs", "gzip"],
)
def test_what_came_instead_of_a_zip_is_named(saved, data, said):
    assert said in refusal(saved(data))


@pytest.mark.needs("posix")
def test_programs_stay_executable(saved, tmp_path):
    with open_zip(saved(zipped({"bin\\tool": "x"}, mode=0o4755))) as archive:
        assert unpack(archive, tmp_path / "out") == [tmp_path / "out/bin/tool"]
    assert os.access(tmp_path / "out/bin/tool", os.X_OK)
    assert not (tmp_path / "out/bin/tool").stat().st_mode & stat.S_ISUID


@given(
    names=st.lists(st.text("a./\\: C", min_size=1, max_size=8), min_size=1, max_size=3),
    damage=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3),
    method=st.sampled_from([zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED]),
)
def test_any_zip_unpacks_inside_or_is_refused(tmp_path_factory, names, damage, method):
    data = bytearray(zipped(dict.fromkeys(names, "some text " * 9), method))
    for place, byte in damage:
        data[place % len(data)] = byte
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "zip").write_bytes(data)
    try:
        with open_zip(folder / "zip") as archive:
            files = unpack(archive, folder / "out")
    except NoxyardError:
        files = []
    assert all(file.resolve().is_relative_to((folder / "out").resolve()) for file in files)
    assert {each.name for each in folder.iterdir()} <= {"zip", "out"}
