"""The table of releases."""

from packaging.version import Version

from noxyard.ort import releases
from noxyard.ort.releases import TOOLKITS, toolkit_for


def test_there_is_one_row_for_each_minor_release_in_order():
    first, last = releases.OLDEST.minor[1], releases.NEWEST.minor[1]
    assert [row.minor for row in releases.RELEASES] == [(1, n) for n in range(first, last + 1)]
    dates = [row.date for row in releases.RELEASES]
    assert dates == sorted(dates)


def test_every_cuda_in_the_table_has_an_image():
    for row in releases.RELEASES:
        assert row.toolchain.cuda in TOOLKITS
        major = row.published_cuda.partition(".")[0]
        assert toolkit_for(row.published_cuda).base_image.startswith(f"nvidia/cuda:{major}.")


def test_a_release_outside_the_table_gets_the_nearest_row_and_a_sentence():
    assert releases.row_for(Version("1.24.0.dev1")).minor == (1, 24)
    assert not releases.outside_table(Version("1.24.0.dev1"))
    assert releases.row_for((2, 0)) is releases.NEWEST
    assert "2.0 is newer" in releases.outside_table((2, 0))
    assert releases.row_for((1, 17)) is releases.OLDEST
    assert "1.17 is older" in releases.outside_table((1, 17))
