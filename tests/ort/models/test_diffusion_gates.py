import json
import math
from pathlib import Path

import pytest
from PIL import Image

from noxyard.errors import NoxyardError
from noxyard.ort import model_gates as gates
from scripts.diffusion.compare import squared_error

ALIKE = "similarity Score:  {97.5}\n"
UNLIKE = "similarity Score:  {61.0}\n"
TRACEBACK = "Traceback (most recent call last):\nOSError: no weights\n"


def judge(check, tmp_path, text, status):
    (tmp_path / "log").write_text(text)
    return check(tmp_path / "log", status, Path("new.png"), Path("old.png"))


@pytest.mark.parametrize(
    ("check", "text", "status", "passed", "words"),
    [
        (gates.like_expected, ALIKE + "a and b are same", 0, True, "matches the expected"),
        (gates.like_expected, UNLIKE + "a and b are different", 1, False, "does not match"),
        (gates.like_expected, UNLIKE, 0, False, "does not match"),
        # The checker itself passes a score that is not a number, either way.
        (gates.like_expected, "similarity Score:  {nan}\n", 0, False, "does not match"),
        (gates.unlike_known_bad, UNLIKE, 0, True, "is not the known-bad"),
        (gates.unlike_known_bad, ALIKE + "this incorrect image", 1, False, "matches the known"),
        (gates.unlike_known_bad, ALIKE, 0, False, "matches the known-bad"),
    ],
)
def test_the_score_decides(tmp_path, check, text, status, passed, words):
    verdict = judge(check, tmp_path, text, status)
    assert verdict.passed is passed
    assert words in verdict.summary
    assert [each.path for each in verdict.pictures] == ["new.png", "old.png"]


@pytest.mark.parametrize("check", [gates.like_expected, gates.unlike_known_bad])
@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (TRACEBACK, 1, "crashed with status 1"),
        (ALIKE + TRACEBACK, 1, "crashed with status 1"),
        (UNLIKE, 139, "crashed with status 139"),
        ("", 0, "No verdict"),
    ],
)
def test_a_crash_is_not_taken_for_a_verdict(tmp_path, check, text, status, words):
    with pytest.raises(NoxyardError, match=words):
        judge(check, tmp_path, text, status)


@pytest.mark.parametrize(
    ("names", "words"), [("", "no image"), ("a", "saved a.png"), ("ab", "2 images")]
)
def test_exactly_one_image(tmp_path, names, words):
    for name in names:
        (tmp_path / f"{name}.png").touch()
    verdict = gates.one_image(tmp_path)
    assert verdict.passed is (len(names) == 1)
    assert words in verdict.summary


@pytest.mark.parametrize(
    ("same", "other", "passed", "words"),
    [
        (0, 0.05, True, "matches PyTorch's"),
        (9e-7, 0.05, True, "matches PyTorch's"),
        (1.1e-6, 0.05, False, "differs from the one"),
        (math.nan, 0.05, False, "differs from the one"),
        (0, 0, False, "proves nothing"),  # Both sides drew black.
    ],
)
def test_psnr_tells_seeds_apart(tmp_path, same, other, passed, words):
    errors = tmp_path / "errors.json"
    errors.write_text(json.dumps({"same-seed": same, "other-seed": other}))
    verdict = gates.like_pytorch(errors, tmp_path / "image.png", tmp_path, 60)
    assert verdict.passed is passed
    assert words in verdict.summary


def test_the_error_between_images_does_not_wrap_around(tmp_path):
    for name, size in (("black", 4), ("white", 4), ("red", 1)):
        Image.new("RGB", (size, size), name).save(tmp_path / f"{name}.png")
    assert squared_error(tmp_path / "black.png", tmp_path / "white.png") == 1
    with pytest.raises(SystemExit, match="pixels"):
        squared_error(tmp_path / "black.png", tmp_path / "red.png")
