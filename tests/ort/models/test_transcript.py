"""The transcript gate."""

import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.errors import NoxyardError
from noxyard.ort.model_gates import align, same_words, word_diff, words

SAID = "It's late, so we walked home."


@pytest.fixture
def judge(tmp_path):
    def judge(heard, expected, exact=False, **more):
        for name, text in (("heard.txt", heard), ("expected.txt", expected)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return same_words(tmp_path / "heard.txt", tmp_path / "expected.txt", exact, **more)

    return judge


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "saved",
    [
        f"  {SAID} \n\n",
        f"\x1b[32m{SAID}\x1b[0m",
        f"\ufeff{SAID}\r\n",
        f"{SAID}\r\n".encode("utf-16"),
        SAID.replace(", ", ",\r\n"),
        SAID.replace(" ", "\u00a0"),
        SAID.replace("walked", "wal\u00adked\u200b"),
    ],
)
def test_how_the_file_was_saved_never_counts(judge, saved, exact):
    verdict = judge(f" {SAID}\n", saved, exact)
    assert verdict.passed
    assert verdict.measures[0].value == 0


@pytest.mark.parametrize(
    "typed",
    ["its late so we walked home", "IT\u2019S LATE \u2014 SO WE WALKED HOME!", f'"{SAID}"'],
)
def test_case_and_punctuation_count_only_when_exact(judge, typed):
    assert judge(SAID, typed).passed
    verdict = judge(SAID, typed, exact=True)
    assert not verdict.passed
    assert "Only case or punctuation differs" in verdict.summary


def test_a_mismatch_has_a_word_diff_and_the_error_rate(judge):
    verdict = judge("Its so we talked home today", SAID)
    assert not verdict.passed
    assert verdict.diff == "its [-late-] so we [-walked-] {+talked+} home {+today+}"
    assert verdict.measures[0].value == 50
    assert "3 errors in 6 words, a word error rate of 50.0%" in verdict.summary


def test_silence_fails(judge):
    verdict = judge("\n", SAID)
    assert (verdict.passed, verdict.measures[0].value) == (False, 100)


def test_an_allowed_error_rate_still_shows_the_diff(judge):
    verdict = judge("Its late so we talked home", SAID, max_error_rate=17)
    assert verdict.passed
    assert "[-walked-] {+talked+}" in verdict.diff
    assert not judge("Its late so we talked home", SAID, max_error_rate=16).passed


def test_other_scripts(judge):
    assert judge("Caf\u00e9", "Cafe\u0301", exact=True).passed
    assert not judge("Caf\u00e9", "Cafe").passed
    assert (
        judge("\u4f60\u597d\u4e16\u754c\u3002", "\u4f60\u597d\u4e16\u4ee3").measures[0].value == 25
    )


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (" \n", "holds no words"),
        ("...", "holds no words"),
        ("a " * 1001, "the limit is 1,000"),
        ("a" * 20_000, "larger than the limit"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_the_expected_text_is_refused(judge, expected, message):
    with pytest.raises(NoxyardError, match=message):
        judge("", expected)


@functools.cache
def distance(left, right):
    if not left or not right:
        return len(left) + len(right)
    kept = distance(left[1:], right[1:]) + (left[0] != right[0])
    return min(kept, distance(left[1:], right) + 1, distance(left, right[1:]) + 1)


@given(st.text("abc", max_size=8), st.text("abc", max_size=8))
def test_the_alignment_is_the_shortest_and_the_diff_holds_both_sides(expected, heard):
    pairs = align(list(expected), list(heard))
    assert sum(word != other for word, other in pairs) == distance(expected, heard)
    diff = word_diff(pairs)
    assert re.sub(r"\{\+.*?\+\}|\W", "", diff) == expected
    assert re.sub(r"\[-.*?-\]|\W", "", diff) == heard


@given(st.text(), st.booleans())
def test_any_text_gives_words_without_spaces(text, exact):
    assert all(word.split() == [word] for word in words(text, exact))
