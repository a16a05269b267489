"""Errors that are shown as a message and a remedy, with no traceback."""

from __future__ import annotations

import re
from collections.abc import Iterable


class NoxyardError(Exception):
    """Something that the user can put right."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


class ProgramFailed(NoxyardError):
    """A program's exit status was not 0. Its output says why."""


class ProgramKilled(NoxyardError):
    """A signal ended a program."""


class OutOfMemory(ProgramKilled):
    """A program was ended because it used too much memory."""


class NotReplayable(NoxyardError):
    """A pipeline exists to publish, so `bisect` and `reproduce` run none of it."""


class Cancelled(Exception):
    """The step was told to stop: by a signal, or by its timeout."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest of `known`, or "" if none is near."""
    near = [each for each in known if _is_near(word, each)]
    nearest = max(near, key=lambda each: _likeness(word, each), default=None)
    return f"Did you mean {nearest}?" if nearest else ""


def _is_near(typed: str, known: str) -> bool:
    """Compare two names without their shared words, or all `--use_` flags would be near."""
    typed_words, known_words = (re.findall(r"[^\W_]+", each.lower()) for each in (typed, known))
    left = "".join(each for each in typed_words if each not in known_words)
    right = "".join(each for each in known_words if each not in typed_words)
    if not left or not right:
        return bool(typed_words and known_words)
    if len(left) == len(right) and len(typed) > 3 and sum(map(str.__ne__, left, right)) == 1:
        return True
    return _likeness(left, right) >= 0.75 or (len(left) >= 3 and right.startswith(left))


def _likeness(one: str, other: str) -> float:
    import difflib

    return difflib.SequenceMatcher(None, one[:200].lower(), other[:200].lower()).ratio()
