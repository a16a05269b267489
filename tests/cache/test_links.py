"""The scan of an input that has many links."""

import os
import sys

import pytest

from noxyard.core.files import stat_all, walk
from noxyard.core.store.hashing import Hasher, behind_links
from noxyard.errors import Cancelled

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Links need a privilege there.")


def linked(folder, count, store):
    (root := folder / "input").mkdir(parents=True)
    for number in range(count):
        (package := folder / store / f"p{number}").mkdir(parents=True)
        (package / "file").touch()
        (root / f"link{number}").symlink_to(package)
    return root


@pytest.mark.parametrize("store", ["input/store", "outside"])
def test_the_work_grows_as_the_links_do(tmp_path, store):
    def calls(count):
        root, events = linked(tmp_path / str(count), count, store), []
        stats = stat_all(root, sorted(walk(root)))
        sys.setprofile(lambda *_: events.append(None))
        try:
            found = behind_links(root, stats, (), lambda: None)
        finally:
            sys.setprofile(None)
        assert len(found) == (count if store == "outside" else 0)
        return len(events)

    assert calls(200) < 9 * calls(25)


def test_a_scan_with_nothing_to_read_can_be_cancelled(tmp_path):
    def cancelled():
        raise Cancelled

    root = linked(tmp_path, 3, "input/store")
    with pytest.raises(Cancelled):
        behind_links(root, stat_all(root, walk(root)), (), cancelled)
    with pytest.raises(Cancelled):
        Hasher(tmp_path, read_only=True, check=cancelled).snapshot(root, lambda: ["gone"])
