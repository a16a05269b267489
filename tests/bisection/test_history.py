"""The search itself, on made-up histories."""

import random

import pytest

from noxyard.tools.search import Ancestry, CommitRange
from tests.bisection.repositories import Repository


def search(history, is_new, untestable=(), first=()):
    tried = []
    while name := history.next_try(first):
        tried.append(name)
        if name in untestable:
            history.skipped.add(name)
        elif is_new(name):
            history.mark_new(name)
        else:
            history.mark_old(name)
    return tried


def line(length):
    return Ancestry({f"{n:04}": [f"{n - 1:04}"] for n in range(1, length + 1)})


def test_a_line_of_64_takes_six_tries_wherever_the_change_is():
    for change in (f"{n:04}" for n in range(1, 65)):
        history = line(64)
        assert len(search(history, change.__le__)) == 6
        assert (int(history.last_old()) + 1, history.suspects()) == (int(change), [change])


def test_a_right_guess_is_proved_in_two_tries():
    history = line(64)
    assert search(history, "0011".__le__, first=["0011", "0040", "0005"]) == ["0011", "0010"]
    assert history.suspects() == ["0011"]
    assert search(line(64), "0064".__le__, first=["0064"]) == ["0063"]


def test_guesses_that_are_wrong_or_untestable_never_change_the_answer():
    draw, names = random.Random(0), [f"{n:04}" for n in range(1, 65)]
    for change in names:
        history, first = line(64), draw.sample(names, 3)
        tried = search(history, change.__le__, first=first)
        assert (history.suspects(), len(set(tried))) == ([change], len(tried))
    history = line(64)
    assert search(history, "0050".__le__, {"0020"}, ["0020"])[:2] == ["0020", "0019"]
    assert history.suspects() == ["0050"]


def test_a_long_untestable_stretch_is_not_walked_through():
    history = line(1000)
    tried = search(history, "0900".__le__, {f"{n:04}" for n in range(400, 600)})
    assert history.suspects() == ["0900"]
    assert len(tried) <= 15


def test_what_cannot_be_tested_next_to_the_change_stays_a_suspect():
    history = line(9)
    search(history, "0005".__le__, {"0004", "0005", "0008"})
    assert (history.last_old(), history.suspects()) == ("0003", ["0004", "0005", "0006"])


@pytest.mark.needs("git", "posix")
@pytest.mark.parametrize("seed", range(3))
def test_among_merges_it_ends_where_git_bisect_does_in_as_few_tries(tmp_path, seed):
    repository, draw = Repository(tmp_path), random.Random(seed)
    commits, tree = [repository.commit({})], repository.git("write-tree")
    for number in range(24):
        parents = dict.fromkeys(
            [commits[-1], *draw.choices(commits[-5:], k=1)][draw.randrange(2) :]
        )
        flags = [word for each in parents for word in ("-p", each)]
        commits.append(repository.git("commit-tree", tree, *flags, "-m", number))
    culprit = draw.choice(repository.git("rev-list", commits[-1], f"^{commits[0]}").split())
    broken = repository.git("rev-list", "--ancestry-path", f"{culprit}..{commits[-1]}") + culprit

    between = CommitRange(commits[0], commits[-1], tmp_path)
    history = between.history(between.good, between.bad)
    tried = search(history, lambda ref: ref.removeprefix("git:") in broken)

    repository.git("bisect", "start", "--no-checkout", commits[-1], commits[0])
    test = f"! git merge-base --is-ancestor {culprit} BISECT_HEAD"
    said = repository.git("bisect", "run", "sh", "-c", test)
    assert history.suspects() == [f"git:{repository.git('rev-parse', 'bisect/bad')}"]
    assert len(tried) <= said.count("running") + 1
