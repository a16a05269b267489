"""A model's weights as a plan's input: from the hub, pinned by revision, or from a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from noxyard.config.settings import Location
from noxyard.errors import NoxyardError
from noxyard.model.context import Context
from noxyard.model.verdict import Verdict
from noxyard.plan import OUT, Plan, Ref, Unkeyed, call
from noxyard.plan.refs import input_ref
from noxyard.transfer import hub, lockfile

REVISIONS = {
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "openai/whisper-large-v3": "06f233fe06e710322aca913c1bc4249a0d71fce1",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google-bert/bert-base-cased": "cd5ef92a9fb2f889e972770a36d4ed042daf221e",
    "google-bert/bert-large-uncased": "6da4b6a26a1877e173fca3225479512db81a5e5b",
    "distilbert/distilgpt2": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "distilbert/distilbert-base-uncased": "12040accade4e8a0f71eabdb258fecc2e7e948be",
}
"""The commits that the default models are pinned to."""

_REVISION = ".revision"
_ID = re.compile(
    r"(?:https://huggingface\.co/)?(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)/?(?:@(?P<revision>\S+))?"
)


def fetch(plan: Plan, name: str, model: Location, patterns: Sequence[str] = ()) -> Ref:
    """The folder of `model`: a path, a hub id, or `ID@REVISION`. It is named as the model is.

    `patterns` name the files to fetch, for a model that transformers or diffusers would not load.
    """
    if _means_the_hub(model):
        model = Location(model.typed)
    if folder := model.path:
        if model.typed:
            plan.note(f"The model {model.typed} is the folder {folder}, not the one on the hub.")
        if not folder.is_dir():
            plan.lack(f"The model {folder} is not a folder.", "Name the folder of its config.json.")
        plan.private_inputs[folder] = f"the model {folder.name}, since a folder may be private"
        return input_ref(folder)

    if not (parsed := _ID.fullmatch(model.strip())):
        raise NoxyardError(
            f"{lockfile.shown(model)!r} is neither a model's id on the hub nor a folder.",
            "Write it as OWNER/NAME, OWNER/NAME@REVISION or ./FOLDER.",
        )
    model_id = parsed["id"]
    revision = parsed["revision"] or REVISIONS.get(model_id, "")
    pin = (model_id, revision, Unkeyed(plan.inputs.root / lockfile.NAME))
    step = plan.call(
        name,
        _download,
        *pin,
        tuple(patterns),
        recheck=call(_pin_changed, OUT / _REVISION, *pin),
        fetches=f"the model {model_id}",
        shared=True,
        background=True,
        timeout_s=6 * 3600,
    )
    return step.out / model_id.rpartition("/")[2]


def _means_the_hub(model: Location) -> bool:
    """An id stays an id, although a folder of that name exists, unless that holds another model."""
    if not (model.path and "/" in model.typed and _ID.fullmatch(model.typed)):
        return False
    holds_a_model = any(
        (model.path / name).exists() for name in ("config.json", "model_index.json")
    )
    return model.typed in REVISIONS or not holds_a_model


def _pinned(model_id: str, revision: str, lock: Path) -> str | None:
    """A commit pins itself. A branch or a tag may move, so noxyard.lock keeps where it was."""
    if hub.COMMIT.fullmatch(revision):
        return revision
    return lockfile.known_revision(lock, _entry(model_id, revision))


def _entry(model_id: str, revision: str) -> str:
    return f"{model_id}@{revision}" if revision else model_id


def _download(
    ctx: Context, model_id: str, revision: str, lock: Path, patterns: tuple[str, ...]
) -> Verdict:
    pinned = _pinned(model_id, revision, lock)
    folder = ctx.out / model_id.rpartition("/")[2]
    commit = hub.download(ctx, model_id, pinned or revision or "main", folder, patterns)
    if not pinned:
        try:
            lockfile.record_revision(lock, _entry(model_id, revision), commit)
            ctx.log(f"Pinned in {lock}; commit it, and later runs take the same revision.")
        except OSError as error:
            ctx.warn(f"{model_id} is not pinned: {lock}: {error.strerror}.")
    (ctx.out / _REVISION).write_text(commit)
    return Verdict(True, f"{model_id} at revision {commit}")


def _pin_changed(fetched: Path, model_id: str, revision: str, lock: Path) -> str:
    same = fetched.read_text() == _pinned(model_id, revision, lock)
    return "" if same else f"{lock.name} does not have this revision"
