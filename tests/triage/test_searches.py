import runpy
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from noxyard.tools.triage.releases import Releases

search = runpy.run_path(str(Path(__file__).parents[2] / "scripts/triage/search.py"))
LISTED = [Version(f"1.{minor}.0") for minor in range(15, 55)]


@given(st.sets(st.integers(0, 199), min_size=1, max_size=5))
def test_the_fewest_items_are_exactly_those_that_the_fault_needs(needed):
    assert search["fewest"](range(200), needed.issubset) == sorted(needed)


@given(st.integers(0, 5997))
def test_neighbours_are_found_with_work_that_grows_as_the_list_does(first):
    work = []

    def enough(part):
        work.append(len(part))
        return {first, first + 1, first + 2} <= set(part)

    assert len(search["fewest"](range(6000), enough)) == 3
    assert sum(work) < 4 * 6000


@given(st.sets(st.integers(0, 99), max_size=4))
def test_each_name_that_cures_alone_is_found(cures):
    def without(names):
        return "sound" if cures & set(names) else "same"

    assert search["each_that_cures"](range(100), without) == sorted(cures)


def searched(tested, side_at):
    releases = Releases(LISTED, LISTED[tested], published=True)
    releases.search(lambda release: side_at(LISTED.index(release)))
    return releases


@given(st.lists(st.integers(1, 38), min_size=3, max_size=3).map(sorted))
def test_both_ends_of_a_fault_are_exact(places):
    first, tested, last = places
    releases = searched(tested, lambda at: "bad" if first <= at <= last else "good")
    found = (releases.last_good, releases.first_bad, releases.first_fixed)
    assert found == (LISTED[first - 1], LISTED[first], LISTED[last + 1])
    assert releases.summary() == f"since {LISTED[first]}; fixed in {LISTED[last + 1]}"


def test_an_end_behind_releases_that_cannot_run_the_model_is_unknown():
    sides = {8: "skipped", 9: "skipped", 10: "bad", 11: "bad", 12: "skipped"}
    releases = searched(10, lambda at: sides.get(at, "good"))
    assert (releases.last_good, releases.first_bad, releases.first_fixed) == (LISTED[7], None, None)
    assert releases.summary() == (
        "came after 1.22.0, by 1.25.0; those between cannot run it; "
        "gone by 1.28.0, and those after 1.26.0 cannot run it"
    )


def test_a_model_that_is_too_new_for_most_releases_is_not_tried_on_them_all():
    releases = searched(39, lambda at: "bad" if at >= 33 else "skipped")
    assert releases.bad[0] == LISTED[33]
    assert len(releases.sides) < 16
