"""Gets a model's weights for a plan, from a folder or from a pinned revision on the hub."""

from __future__ import annotations

import fnmatch
import posixpath
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from noxyard.core.files import MIB, read_own_json, size_text, write_json
from noxyard.core.network import lockfile
from noxyard.core.network.access import Network, refuse_exposure, shown
from noxyard.core.network.download import Downloads
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Ref, Unkeyed, input_ref
from noxyard.core.secrets import silence_libraries
from noxyard.core.settings import Location
from noxyard.core.steps import call
from noxyard.core.verdict import Context, Verdict
from noxyard.errors import Cancelled, NoxyardError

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


def fetch_model(plan: Plan, name: str, model: Location, patterns: Sequence[str] = ()) -> Ref:
    """Return the folder of `model`, which is a path, a hub id or `ID@REVISION`.

    The folder has the model's name. `patterns` name the files to fetch, for a model that
    transformers or diffusers would not load.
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
            f"{shown(model)!r} is neither a model's id on the hub nor a folder.",
            "Write it as OWNER/NAME, OWNER/NAME@REVISION or ./FOLDER.",
        )
    model_id = parsed["id"]
    revision = parsed["revision"] or REVISIONS.get(model_id, "")
    lock = plan.inputs.root / lockfile.NAME
    step = plan.call(
        name,
        _download,
        model_id,
        revision,
        # These stay one argument, because stored bundles name the model's entry by the arguments.
        Unkeyed((lock, plan.settings(Downloads))),
        tuple(patterns),
        recheck=call(_pin_changed, OUT / _REVISION, model_id, revision, Unkeyed(lock)),
        fetches=f"the model {model_id}",
        shared=True,
        background=True,
        timeout_s=6 * 3600,
    )
    return step.out / model_id.rpartition("/")[2]


def _means_the_hub(model: Location) -> bool:
    """Return whether a name that is both a hub id and a folder stands for the hub's model."""
    if not (model.path and "/" in model.typed and _ID.fullmatch(model.typed)):
        return False
    holds_a_model = any(
        (model.path / name).exists() for name in ("config.json", "model_index.json")
    )
    return model.typed in REVISIONS or not holds_a_model


def _pinned(model_id: str, revision: str, lock: Path) -> str | None:
    """Return the commit to fetch, if known. For a branch or a tag, noxyard.lock has it."""
    if COMMIT.fullmatch(revision):
        return revision
    return lockfile.known_revision(lock, _entry(model_id, revision))


def _entry(model_id: str, revision: str) -> str:
    return f"{model_id}@{revision}" if revision else model_id


def _download(
    ctx: Context,
    model_id: str,
    revision: str,
    local: tuple[Path, Downloads],
    patterns: tuple[str, ...],
) -> Verdict:
    lock, options = local
    pinned = _pinned(model_id, revision, lock)
    folder = ctx.out / model_id.rpartition("/")[2]
    wanted = pinned or revision or "main"
    commit = download_snapshot(ctx, model_id, wanted, folder, options.network(), patterns)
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


# Fetching a model from the Hugging Face hub, through its client, its variables and its cache.

COMMIT = re.compile("[0-9a-f]{40}")

_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# The plain weights, their shards and their index; not `model.fp16.safetensors` and the like.
_WEIGHTS = re.compile(
    r"(diffusion_)?(pytorch_)?model(-\d+-of-\d+)?\.(?P<kind>safetensors|bin)(\.index\.json)?"
)


def needed(names: Iterable[str], patterns: Sequence[str] = ()) -> list[str]:
    """Return the files that transformers or diffusers would load, or those that match `patterns`.

    A repository often holds the same weights five times over, for other frameworks and precisions.
    """
    paths = sorted(p for p in map(PurePosixPath, names) if not {"/", ".."} & set(p.parts))
    if patterns:
        return [str(p) for p in paths if any(fnmatch.fnmatchcase(str(p), it) for it in patterns)]
    depth = 2 if PurePosixPath("model_index.json") in paths else 1
    paths = [path for path in paths if len(path.parts) <= depth]
    kinds = {path: match["kind"] for path in paths if (match := _WEIGHTS.fullmatch(path.name))}
    safe = {path.parent for path, kind in kinds.items() if kind == "safetensors"}
    return [
        str(path)
        for path in paths
        if kinds.get(path) == ("safetensors" if path.parent in safe else "bin")
        or (path.suffix in _SMALL and ".index." not in path.name)
    ]


def download_snapshot(
    ctx: Context,
    model_id: str,
    revision: str,
    into: Path,
    network: Network,
    patterns: Sequence[str] = (),
) -> str:
    """Put the model's files in `into`, and return the commit that `revision` stands for.

    The step's output is kept private, unless the hub is known to give the model to anybody.
    """
    with _explaining_errors(model_id, revision):
        from huggingface_hub import hf_hub_download

        _configure_client(network)
        commit, names, private = _listing(ctx, model_id, revision, patterns, network)
        names = [name for name in names if not {"/", ".."} & set(PurePosixPath(name).parts)]
        files = needed(names, patterns)
        if not (files if patterns else any(_WEIGHTS.fullmatch(Path(f).name) for f in files)):
            raise NoxyardError(
                f"{model_id} has no {' or '.join(patterns) or 'PyTorch weights'} at {commit[:12]}.",
                "Name a model in the layout of transformers or diffusers.",
            )
        for name in files:  # An index adds its shards, whatever they are called.
            if name not in names:
                raise NoxyardError(
                    f"{model_id} lacks {name}, which its index names, at {commit[:12]}.",
                    "If the hub did not answer, try again; or else choose another revision.",
                )
            cached = hf_hub_download(model_id, name, revision=commit, tqdm_class=_progress_bar(ctx))
            _copy(ctx, Path(cached), into / name)
            files += [each for each in _shards(name, into / name) if each not in files]
    if private:
        ctx.keep_private(f"the model {model_id}, {private}")
    ctx.log(f"{model_id} at {commit}")
    return commit


_configuring = threading.Lock()


def _configure_client(network: Network) -> None:
    """Make the hub's client use the network's certificates and proxy, and check each request."""
    from huggingface_hub import constants

    proxies = network.proxies(constants.ENDPOINT) if network.proxy else {}
    with _configuring:
        _set_client(network.certificates(), proxies.get("https"))


@lru_cache(maxsize=1)  # Setting it again would close the client of another download.
def _set_client(bundle: Path | None, proxy: str | None) -> None:
    import ssl

    from huggingface_hub import get_session, set_client_factory

    client = get_session()
    hooks = [each for each in client.event_hooks["request"] if not isinstance(each, partial)]
    options: dict[str, Any] = {"follow_redirects": True, "timeout": None, "proxy": proxy}
    options["event_hooks"] = {"request": [partial(_check_request, proxy), *hooks]}
    if bundle:
        options["verify"] = ssl.create_default_context()
        options["verify"].load_verify_locations(bundle)
    # The class is taken from the client, since the hub's releases use different HTTP libraries.
    set_client_factory(partial(type(client), **options))


def _check_request(proxy: str | None, request: Any) -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE or "Authorization" not in request.headers:
        return
    bearer = request.headers["Authorization"].startswith("Bearer")
    try:
        credential = "the hub's token" if bearer else "the URL's login"
        refuse_exposure(str(request.url), credential, {"http": proxy} if proxy else None)
    except NoxyardError as error:
        remedy = "Give HF_ENDPOINT an https:// address, or set HF_HUB_DISABLE_IMPLICIT_TOKEN=1."
        raise NoxyardError(error.message, remedy) from None


def _shards(name: str, file: Path) -> list[str]:
    if not name.endswith(".index.json"):
        return []
    shards = set(dict(read_own_json(file).get("weight_map", {})).values())
    return sorted(posixpath.join(posixpath.dirname(name), str(each)) for each in shards)


def _copy(ctx: Context, source: Path, target: Path) -> None:
    """Copy the file. A container could not follow a symlink, and a hard link would share damage."""
    size = source.stat().st_size
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, target.open("wb") as file:
        while chunk := original.read(4 * MIB):
            file.write(chunk)
            ctx.progress(file.tell(), size, "bytes")
    ctx.log(f"{target.name}: {size_text(size)}")


def _listing(
    ctx: Context, model_id: str, revision: str, patterns: Sequence[str], network: Network
) -> tuple[str, list[str], str]:
    """Return the commit, its files, and the reason why they are private or "".

    The hub's cache records neither a model's full list of files nor whether it is public, so both
    are saved for offline use.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        info = HfApi().model_info(model_id, revision=revision, timeout=max(network.timeout, 60))
    except (RepositoryNotFoundError, RevisionNotFoundError, NoxyardError):
        raise
    except Exception:
        # The hub cannot be reached, but its cache may have the model.
        if not (folder := _snapshot(model_id, revision)):
            raise
        note = read_own_json(_listing_file(folder.name))
        unknown = "since the hub could not be asked whether it is public"
        if noted := note.get("files"):
            ctx.log(f"The hub did not answer; taking {model_id} from its cache.")
            return folder.name, list(noted), "" if note.get("public") == model_id else unknown
        names = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        if not _looks_complete(folder, names, patterns):
            raise
        ctx.warn(
            f"The hub did not answer, so {model_id} came from its cache, which may lack some of "
            "its files. Pass --force once the hub answers."
        )
        return folder.name, names, unknown
    names = [file.rfilename for file in info.siblings or ()]
    private = _why_private(model_id, info, needed(names, patterns))
    with suppress(OSError):
        write_json(
            _listing_file(str(info.sha)), {"files": names, "public": None if private else model_id}
        )
    return str(info.sha), names, private


def _why_private(model_id: str, info: Any, files: Sequence[str]) -> str:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    if info.gated or info.private:
        return f"which is {'gated' if info.gated else 'private'}"
    if info.gated is False and info.private is False:
        return ""
    # A mirror may not say. The model then counts as public if every file is offered with no token.
    if "@" not in constants.ENDPOINT:
        with suppress(Exception):
            for name in files:
                get_hf_file_metadata(hf_hub_url(model_id, name, revision=info.sha), token=False)
            return ""
    return "since the hub does not say that it is public"


def _listing_file(commit: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "noxyard", "listings", f"{Path(commit).name}.json")


def _snapshot(model_id: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for marker in ("model_index.json", "config.json"):
        if isinstance(file := try_to_load_from_cache(model_id, marker, revision=revision), str):
            return Path(file).parent
    return None


def _looks_complete(folder: Path, names: Sequence[str], patterns: Sequence[str]) -> bool:
    """Return whether a cached model has weights, and every part that its index names."""
    if patterns:
        return all(needed(names, [each]) for each in patterns)
    index = read_own_json(folder / "model_index.json")
    parts = [name for name, each in index.items() if isinstance(each, list) and all(each)]
    places = [folder / name for name in parts] or [folder]
    return all(
        any(_WEIGHTS.fullmatch(each.name) for each in place.iterdir())
        if (place / "config.json").exists()
        else place.is_dir()
        for place in places
    )


def _progress_bar(ctx: Context) -> Any:
    """Return a tqdm class that reports its progress to `ctx`, and draws nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *_args: object, total: int | None = None, **more: Any) -> None:
            super().__init__(total=total, initial=more.get("initial", 0), disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            ctx.progress(int(self.n), self.total, "bytes")

    return Bar


@contextmanager
def _explaining_errors(model_id: str, revision: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    silence_libraries()
    page = f"https://huggingface.co/{model_id}"
    sign_in = "set HF_TOKEN to a token of that account, or run `hf auth login`"
    or_folder = "Or set the model to a folder that holds it."
    try:
        yield
    except (NoxyardError, Cancelled):
        raise
    except errors.GatedRepoError:
        raise NoxyardError(
            f"{model_id} is gated: its owner has to give you access.",
            f"Ask for it at {page}, then {sign_in}. {or_folder}",
        ) from None
    except errors.RepositoryNotFoundError:
        raise NoxyardError(
            f"The hub has no model {model_id}, or it is private.",
            f"Check the name. If an account of yours can see it, {sign_in}.",
        ) from None
    except errors.RevisionNotFoundError:
        raise NoxyardError(
            f"{model_id} has no revision {revision}.", f"See {page}/commits for those it has."
        ) from None
    except Exception as error:  # The client lets through whatever its transport raises.
        if constants.HF_HUB_OFFLINE:
            cause, remedy = "HF_HUB_OFFLINE is set, and it is not in the cache", "Unset it."
        elif status := getattr(getattr(error, "response", None), "status_code", None):
            cause, remedy = f"the hub answered {status}", "Check HF_TOKEN and HF_ENDPOINT."
        elif isinstance(error, OSError) and error.strerror:
            cause, remedy = error.strerror, "Check the disk, and HF_HOME."
        else:
            cause = f"the hub cannot be reached ({type(error).__name__})"
            remedy = "Check the network, HTTPS_PROXY, SSL_CERT_FILE and HF_ENDPOINT."
        raise NoxyardError(f"Cannot fetch {model_id}: {cause}.", f"{remedy} {or_folder}") from None
