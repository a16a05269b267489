import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.core.network.access import entry_name, shown
from noxyard.core.network.lockfile import known_revision, known_sha256, record, record_revision
from noxyard.errors import NoxyardError

URL = "https://example.org/a.zip"
ONE, TWO = "a" * 64, "b" * 64


def test_writers_at_once_lose_nothing_and_the_first_entry_stands(tmp_path):
    lock = tmp_path / "noxyard.lock"
    urls = [f"{URL}{number}" for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda url: record(lock, url, ONE), urls))
    assert list(json.loads(lock.read_text())["downloads"]) == sorted(urls)
    assert record(lock, urls[0], TWO) == ONE
    assert list(tmp_path.iterdir()) == [lock]


def test_models_are_pinned_beside_downloads(tmp_path):
    lock = tmp_path / "noxyard.lock"
    record(lock, URL, ONE)
    assert known_revision(lock, "a/b") is None
    assert record_revision(lock, "a/b", ONE[:40]) == record_revision(lock, "a/b", TWO[:40])
    assert (known_revision(lock, "a/b"), known_sha256(lock, URL)) == (ONE[:40], ONE)


def test_a_renewed_token_keeps_its_entry_and_another_file_does_not():
    assert entry_name(f"{URL}?sv=1&se=2&sig=3") == entry_name(f"{URL}?X-Amz-Signature=4") == URL
    assert entry_name(f"{URL}?id=1&token=x") == entry_name(f"{URL}?token=y&id=1")
    assert entry_name(f"{URL}?id=1") != entry_name(f"{URL}?id=2")


@pytest.mark.parametrize("login", ["", "token@", "me:pw@", "me:p@w@", "me:p/w@", "me:p?w#@"])
@pytest.mark.parametrize("place", ["example.org/@a/b.zip", "example.org:81/a@1", "[::1]:81/@a"])
def test_a_url_is_shown_without_its_secrets(login, place):
    assert shown(f"https://{login}{place}?key=a@b") == f"https://{place}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_saved_on_windows_reads_the_same(tmp_path, encoding):
    lock = tmp_path / "noxyard.lock"
    record(lock, URL, ONE)
    lock.write_bytes(lock.read_text().replace("\n", "\r\n").replace(ONE, "A" * 64).encode(encoding))
    assert known_sha256(lock, URL) == ONE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{\n<<<<<<< HEAD", "line 2"),
        ('{"format": 2}', "newer noxyard"),
        ("[]", "lacks"),
        ("", "is empty"),
        ("\n", "is empty"),
        ('{"format": 1, "downloads": {"x": {"sha256": "abc"}}}', "no valid sha256"),
    ],
)
def test_a_damaged_lock_is_reported_and_left_alone(tmp_path, text, message):
    (lock := tmp_path / "noxyard.lock").write_text(text)
    with pytest.raises(NoxyardError, match=message):
        record(lock, URL, ONE)
    assert lock.read_text() == text


KEYS = st.sampled_from(["format", "downloads", "sha256", URL])
VALUES = st.recursive(
    st.sampled_from([1, None, ONE, ""]),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
)


@given(st.binary() | VALUES.map(lambda value: json.dumps(value).encode()))
def test_any_lock_gives_an_answer_or_a_clear_error(tmp_path, data):
    (lock := tmp_path / "noxyard.lock").write_bytes(data)
    with contextlib.suppress(NoxyardError):
        assert known_sha256(lock, URL) in (None, ONE)
