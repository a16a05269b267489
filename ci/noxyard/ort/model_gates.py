"""The gates of the model sessions, which judge a converted Whisper, Llama or Stable Diffusion."""

from __future__ import annotations

import itertools
import json
import math
import re
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

from noxyard.core.files import MIB, read_text, shipped_data, size_text
from noxyard.core.plan import Plan
from noxyard.core.references import Ref
from noxyard.core.settings import Location
from noxyard.core.steps import Hint
from noxyard.core.text import plural, strip_ansi
from noxyard.core.verdict import Context, Measure, Picture, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ort import releases
from noxyard.ort.model_tools import TOOLS
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.runtime import Runtime

# Comparing a transcript with the words that were spoken.

# Thirty seconds of speech are about a hundred words; the model stops at 448 tokens.
MAX_BYTES = 16 * 1024
MAX_WORDS = 1000

_APOSTROPHES = "'\u2018\u2019\u02bc`\u00b4"
# Chinese and Japanese put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("([\u3040-\u30ff\u3400-\u9fff])")


def words(text: str, exact: bool) -> list[str]:
    """Split text into the words to compare. Case and punctuation are kept only if `exact`."""
    text = strip_ansi(text)  # It may have been captured from a terminal.
    text = "".join(each for each in text if unicodedata.category(each) != "Cf")
    if exact:
        text = unicodedata.normalize("NFC", text)
    else:
        text = text.translate(dict.fromkeys(map(ord, _APOSTROPHES)))
        text = unicodedata.normalize("NFKC", text).casefold()
        text = "".join(" " if unicodedata.category(each)[0] == "P" else each for each in text)
    return _UNSPACED.sub(r" \1 ", text).split()


def expected_words(file: Path, exact: bool) -> list[str]:
    found = words(read_text(file, MAX_BYTES), exact)
    if not found:
        raise NoxyardError(f"{file} holds no words.", "Write in it what the recording says.")
    if len(found) > MAX_WORDS:
        raise NoxyardError(
            f"{file} holds {len(found):,} words; the limit is {MAX_WORDS:,}.",
            "Write in it only what the recording says.",
        )
    return found


def align(expected: list[str], heard: list[str]) -> list[tuple[str, str]]:
    """Pair up the words with the fewest differences. A missing word is an empty string."""
    cost = [list(range(len(heard) + 1))]
    for row, word in enumerate(expected, 1):
        above, line = cost[-1], [row]
        for column, other in enumerate(heard):
            line.append(min(above[column] + (word != other), above[column + 1] + 1, line[-1] + 1))
        cost.append(line)

    pairs = []
    row, column = len(expected), len(heard)
    while row or column:
        word, other = expected[row - 1] if row else "", heard[column - 1] if column else ""
        if word and other and cost[row][column] == cost[row - 1][column - 1] + (word != other):
            pair = word, other
        elif word and cost[row][column] == cost[row - 1][column] + 1:
            pair = word, ""
        else:
            pair = "", other
        pairs.append(pair)
        row, column = row - bool(pair[0]), column - bool(pair[1])
    return pairs[::-1]


def word_diff(pairs: list[tuple[str, str]]) -> str:
    parts = []
    for same, run in itertools.groupby(pairs, lambda pair: pair[0] == pair[1]):
        expected, heard = (" ".join(filter(None, side)) for side in zip(*run, strict=True))
        if same:
            parts.append(expected)
        else:
            parts += [f"[-{expected}-]"] if expected else []
            parts += [f"{{+{heard}+}}"] if heard else []
    return " ".join(parts)


def same_words(transcript: Path, expected: Path, exact: bool, max_error_rate: float = 0) -> Verdict:
    """Pass if the share of changed, missing and added words is within `max_error_rate` percent."""
    wanted = expected_words(expected, exact)
    text = read_text(transcript)
    pairs = align(wanted, words(text, exact)[: 2 * MAX_WORDS])
    errors = sum(word != other for word, other in pairs)
    rate = Measure("word error rate", 100 * errors / len(wanted), at_most=max_error_rate, unit="%")
    if not errors:
        return Verdict.of(f'Heard "{" ".join(text.split())}"', rate)
    summary = (
        f"The transcript differs from {expected.name}: {plural(errors, 'error')} in "
        f"{len(wanted)} words, a word error rate of {rate.value:.1f}%."
    )
    if exact and words(text, False) == words(" ".join(wanted), False):
        summary += " Only case or punctuation differs, which whisper.exact=false lets pass."
    return replace(Verdict.of(summary, rate), diff=word_diff(pairs))


# The inputs of the `whisper` session, and its other gates.

NO_LIBSNDFILE = Hint(
    "cannot load library .*sndfile",
    "The package index gave a soundfile without libsndfile. Install that (Debian: libsndfile1).",
)

_IN_THE_CHECKOUT = {"audio": "1272-141231-0002.mp3", "expected": "whisper_ort_output.txt"}
# Piper 1.8.0 made speech.wav from speech.txt, with the voice en_US-ljspeech-medium and the options
# `--noise-scale 0 --noise-w-scale 0 --length-scale 1.1`. It was then resampled to 16 kHz, and given
# 0.3 s of silence at each end.
_SHIPPED = {"audio": "speech.wav", "expected": "speech.txt"}


def check_speech(
    plan: Plan, audio: Path | None, expected: Path | None
) -> tuple[Path | Ref, Path | Ref]:
    """Return the recording and its text: the user's files, or else the profile's."""
    if audio and not expected:
        plan.note("whisper.audio is set, but whisper.expected is still the text of the usual clip.")
    return _file(plan, "audio", audio), _file(plan, "expected", expected)


def _file(plan: Plan, setting: str, given: Path | None) -> Path | Ref:
    if given:
        if given.is_dir():
            plan.lack(f"whisper.{setting} is a folder: {given}.", "Name a file.")
        return given
    if plan.profile != "full":
        return shipped_data(_SHIPPED[setting])
    checkout = plan.checkout(ONNXRUNTIME)
    name = f"{TOOLS}/models/whisper/test/{_IN_THE_CHECKOUT[setting]}"
    if checkout.path and not checkout.exists(name):
        plan.lack(f"The checkout has no {name}.", "Set whisper.audio and whisper.expected.")
    return (checkout / name).only()


def whisper_inputs(ctx: Context, weights: Path, expected: Path, exact: bool) -> None:
    """Check the model and the expected text now, so that a mistake fails before the conversion."""
    remedy = "Set whisper.model to a Whisper model as transformers saves it."
    for name in ("config.json", "preprocessor_config.json"):
        if not (weights / name).is_file():
            raise NoxyardError(f"The model {weights.name} has no {name}.", remedy)
    try:
        kind = json.loads(read_text(weights / "config.json")).get("model_type")
    except (ValueError, AttributeError, RecursionError):
        raise NoxyardError(
            f"The config.json of {weights.name} is not a JSON object.", remedy
        ) from None
    if kind != "whisper":
        raise NoxyardError(f"The model_type of {weights.name} is {kind!r}, not 'whisper'.", remedy)
    files = [*weights.glob("*.safetensors"), *weights.glob("pytorch_model*.bin")]
    if all(file.stat().st_size < 1024 for file in files):
        raise NoxyardError(
            f"The model {weights.name} has no weights.", "In a git clone, run `git lfs pull`."
        )
    ctx.log(f"{expected.name}: {len(expected_words(expected, exact))} words")


def whisper_converted(out: Path) -> Verdict:
    models = sorted(out.glob("*_beamsearch.onnx"))
    if len(models) != 1:
        return Verdict(False, f"The converter exited 0, but left {len(models)} *_beamsearch.onnx.")
    size = sum(file.stat().st_size for file in out.glob("*_beamsearch.onnx*"))
    return Verdict(True, f"{models[0].name}, {size_text(size)}")


def whisper_parity(result: Path, limit: float) -> Verdict:
    """Pass if each token scores as it does in PyTorch, and the search always chose the best."""
    found = read_findings(result, "tokens", "largest_difference", "largest_regret")
    measures = (
        Measure("largest log-probability difference", found["largest_difference"], at_most=limit),
        # Two tokens, each within the limit, may change places.
        Measure("largest gap to PyTorch's best token", found["largest_regret"], at_most=2 * limit),
        Measure("tokens compared", found["tokens"], at_least=1),
    )
    agrees = "agrees with" if all(each.holds for each in measures) else "differs from"
    return Verdict.of(f"ONNX Runtime {agrees} PyTorch.", *measures)


# The gates for Llama, which read the converter's own checks and compare the model with PyTorch.

_PASSES = ("prompt", "next token")
_MIN_AGREEMENT = 0.9  # Not 1: two almost equally likely tokens may swap places.


def llama_name(model: Location) -> str:
    """Return the model's name for the converter, which names its output after it."""
    return model.path.name if model.path else model.strip().partition("@")[0].rstrip("/")


def note_missing_patches(plan: Plan, python: Runtime) -> None:
    """Add a note if scripts/ort/launch.py has to replace a module that the wheel lacks."""
    wheel = python.wheel
    unsure = wheel.assumed or bool(releases.outside_table(wheel.version))
    if not python.tools and (unsure or releases.row_for(wheel.version).lacks_export_patches):
        plan.note(
            f"{'If the' if unsure else 'The'} wheel lacks models.torch_export_patches, which its "
            f"Llama converter imports{',' if unsure else ', so'} noxyard supplies a placeholder. "
            "Only --use_dynamo_export would call it, and needs a checkout."
        )


def llama_converted(
    log: Path, out: Path, precision: str, random_cache_counts: bool = True
) -> Verdict:
    """Judge the converter by its files and its log, since it exits 0 whatever happened."""
    if not any(out.glob(f"*_{precision}*.onnx")):
        return Verdict(
            False,
            f"The converter exited 0, but it wrote no {precision} model. "
            "It does nothing with a torch older than 2.2.",
        )
    if precision == "int4":
        return Verdict(True, "Converted. The converter has no parity check for int4.")

    text = log.read_text(encoding="utf-8", errors="replace")
    said = re.findall(r"results close\? (True|False)", text)
    if said == ["True", "False"] and not random_cache_counts:
        return Verdict(
            True,
            "Converted. The converter found the prompt close, but not the next token after a "
            "random cache. That does not count here: the parity gate tests a real cache.",
        )
    close = Measure("passes that the converter found close", said.count("True"), at_least=2)
    if "False" in said:
        by = "".join(f", by up to {each}" for each in re.findall(r"Max diff: (\S+)", text)[:1])
        summary = f"The converter found that PyTorch's and ONNX Runtime's logits differ{by}."
        return Verdict(False, summary, (close,))
    if not close.holds:
        return Verdict.of(f"No verdict: the converter made {len(said)} of 2 parity checks.", close)
    return Verdict.of("Converted, and the converter's own parity checks passed.", close)


def llama_parity(file: Path, rounded: bool, max_divergence: float) -> Verdict:
    """Judge the distances from PyTorch that scripts/llama/compare.py wrote to `file`.

    `rounded` says that PyTorch ran with its weights rounded to int4.
    """
    reference = "PyTorch with its weights rounded to int4" if rounded else "PyTorch"
    found = read_findings(file, *_PASSES, "bytes", "tokens_per_second")
    measures, wrong = [], []
    for name in _PASSES:
        distance = found[name]
        limited = (
            Measure(f"{name}: mean KL divergence", distance["divergence"], at_most=max_divergence),
            Measure(f"{name}: top-1 agreement", distance["agreement"], at_least=_MIN_AGREEMENT),
        )
        measures += [*limited, Measure(f"{name}: largest logit difference", distance["difference"])]
        if not all(each.holds for each in limited):
            wrong.append(name)

    size, speed = found["bytes"], found["tokens_per_second"]
    outcome = (
        f"Differs from {reference} on the {' and the '.join(wrong)}"
        if wrong
        else f"Matches {reference}"
    )
    return Verdict.of(
        f"{outcome}; {size_text(size)}, {speed:.1f} tokens a second.",
        *measures,
        Measure("size", size / MIB, unit="MiB"),
        Measure("speed", speed, unit="tokens/s"),
    )


# The gates for Stable Diffusion, which compare an image with PyTorch's or read the checkout's
# checker.

SIMILARITY = 95
"""The score, out of 100, from which check_image.py takes two images to be the same."""
_MAX_OTHER_SEED_PSNR = 30


def collect_images(ctx: Context, work: Path) -> None:
    """Copy the images out of the demo's work folder, which also holds gigabytes of models."""
    for image in work.glob("*/*/output/*.png"):
        shutil.copyfile(image, ctx.out / image.name)
        ctx.log(image.name)


def one_image(folder: Path) -> Verdict:
    images = sorted(folder.glob("*.png"))
    count = (Measure("images", len(images), at_least=1, at_most=1),)
    if not images:
        return Verdict(False, "The demo exited 0, but it saved no image.", count)
    if len(images) > 1:
        names = ", ".join(each.name for each in images)
        summary = f"The demo saved {len(images)} images, so none is the one to check: {names}."
        pictures = tuple(Picture(each.name, str(each)) for each in images)
        return Verdict(False, summary, count, pictures=pictures)
    return Verdict(True, f"The demo saved {images[0].name}.", count)


def like_expected(log: Path, status: int, image: Path, expected: Path) -> Verdict:
    similarity = Measure("similarity", _score(log, status), at_least=SIMILARITY)
    passed = similarity.holds and status == 0
    summary = f"The image {'matches' if passed else 'does not match'} the expected one."
    return Verdict(passed, summary, (similarity,), pictures=_pair(image, "Expected", expected))


def unlike_known_bad(log: Path, status: int, image: Path, bad: Path) -> Verdict:
    similarity = Measure("similarity", _score(log, status), at_most=SIMILARITY)
    passed = similarity.holds and status == 0
    summary = f"The image {'is not' if passed else 'matches'} the known-bad one."
    return Verdict(passed, summary, (similarity,), pictures=_pair(image, "Known bad", bad))


def _pair(image: Path, label: str, other: Path) -> tuple[Picture, ...]:
    return Picture("Generated", str(image)), Picture(label, str(other))


def _score(log: Path, status: int) -> float:
    """Return the checker's score. It exits 1 for a wrong image and for a crash, so read its log."""
    text = log.read_text(encoding="utf-8", errors="replace")
    score = re.search(r"similarity Score:\s*\{?(-?\d+(?:\.\d+)?|nan)", text)
    refused = status == 1 and re.search("are different|incorrect image", text)
    if status != 0 and not (score and refused):
        raise NoxyardError(
            f"The image checker crashed with status {status}, so the image was not judged.",
            "Its log has the cause.",
        )
    if score is None:
        raise NoxyardError(
            "No verdict: the image checker exited 0, but printed no score.", "See its log."
        )
    return float(score[1])


def like_pytorch(errors: Path, image: Path, references: Path, min_psnr: float) -> Verdict:
    """Judge how far `image` is from PyTorch's, as scripts/diffusion/compare.py measured it."""
    found = read_findings(errors, "same-seed", "other-seed")
    same = Measure("PSNR, same seed", _psnr(found["same-seed"]), at_least=min_psnr, unit="dB")
    other = Measure(
        "PSNR, another seed", _psnr(found["other-seed"]), at_most=_MAX_OTHER_SEED_PSNR, unit="dB"
    )
    if not same.holds:
        summary = "The image differs from the one that PyTorch draws from the same seed."
    elif not other.holds:
        summary = "Another seed gives much the same image, so a match with PyTorch proves nothing."
    else:
        summary = "The image matches PyTorch's, and differs from another seed's."
    pictures = (
        Picture("ONNX Runtime", str(image)),
        Picture("PyTorch", str(references / "same-seed.png")),
        Picture("PyTorch, another seed", str(references / "other-seed.png")),
    )
    return Verdict(same.holds and other.holds, summary, (same, other), pictures=pictures)


def _psnr(squared_error: float) -> float:
    return math.inf if squared_error == 0 else -10 * math.log10(squared_error)
