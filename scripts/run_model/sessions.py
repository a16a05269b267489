"""Loads and runs inference sessions, with the options that the user gave."""

from __future__ import annotations

import argparse
import inspect
from pathlib import Path
from typing import Any

import onnxruntime
import values
import watch

CPU = "CPUExecutionProvider"
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


class ModelError(Exception):
    """The runtime could not load or run the model. The message quotes it."""

    def __init__(self, message: str, symptom: str) -> None:
        super().__init__(message)
        self.symptom = symptom


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `RunModel.session_arguments` gives."""
    parser.add_argument("--optimization", choices=_LEVELS, default="all")
    parser.add_argument("--disable-optimizer", nargs="+", action="extend", default=[])
    parser.add_argument("--session-option", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--provider-option", action="append", default=[], metavar="KEY=VALUE")


def provider_options(provider: str, args: argparse.Namespace) -> dict[str, str]:
    """Return the user's options. They are not for the CPU's run, which serves as a reference."""
    return {} if provider == CPU else dict(each.split("=", 1) for each in args.provider_option)


def options(args: argparse.Namespace, optimization: str | None = None) -> Any:
    """Return the user's `SessionOptions`. A key with a dot is a config entry, not an attribute."""
    made = onnxruntime.SessionOptions()
    for key, _, text in (each.partition("=") for each in args.session_option):
        try:
            if "." in key:
                made.add_session_config_entry(key, text)
            else:
                setattr(made, key, _like(getattr(made, key), text))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise values.InputError(
                f"run_model.session_options cannot set {key} to {text} ({error}). Name an "
                "attribute of SessionOptions, or an entry such as session.disable_prepacking."
            ) from None
    level = _LEVELS[optimization or args.optimization]
    made.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    return made


def _like(default: Any, text: str) -> Any:
    """Convert `text` to the type of `default`."""
    if isinstance(default, bool):
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return type(default)(text) if isinstance(default, (int, str)) else getattr(type(default), text)


def load(
    model: Path, provider: str, args: argparse.Namespace, made: Any = None, title: str = ""
) -> Any:
    """Return a session with the options `made`, or else with the user's.

    A session with a `title` only serves as a reference. It bypasses the launcher, which wraps the
    constructor to count each provider's nodes.
    """
    kind = onnxruntime.InferenceSession
    session, construct = (
        kind.__new__(kind),
        inspect.unwrap(kind.__init__) if title else kind.__init__,
    )
    made, title = made or options(args), title or model.name
    # TF32, CUDA's default, keeps too few bits for the comparison.
    exact = {"use_tf32": "0"} if provider == "CUDAExecutionProvider" else {}
    providers = [(provider, {**exact, **provider_options(provider, args)})]
    version, disabled = onnxruntime.__version__, set(args.disable_optimizer)
    onnxruntime.set_seed(0)  # Two sessions of one model then draw the same random numbers.
    with watch.stage(f"ONNX Runtime {version}", f"loading {title}") as start_again:
        session._noxyard_counted = start_again  # The launcher's load has a timeout of its own.
        try:
            construct(session, str(model), made, providers=providers, disabled_optimizers=disabled)
        except Exception as error:  # The runtime's errors have no other base class.
            message = f"ONNX Runtime {version} cannot load {title}: {error}"
            raise ModelError(message, "load") from None
    session.title = title
    return session


def run(session: Any, inputs: values.Arrays) -> values.Arrays:
    once, who = values.runner(session, inputs), f"ONNX Runtime {onnxruntime.__version__}"
    with watch.stage(who, f"running {session.title} on {described(inputs)}"):
        try:
            returned = once()
        except Exception as error:
            cause = f"failed on {described(inputs)}: {str(error).strip()}"
            raise ModelError(f"{who} loaded {session.title}, but {cause}", "error") from None
    return values.fetch(session, returned)


def described(inputs: values.Arrays) -> str:
    shapes = [f"{name} {list(array.shape)}" for name, array in inputs.items()]
    more = f" and {len(shapes) - 6} more" if len(shapes) > 6 else ""
    return ", ".join(shapes[:6]) + more or "no inputs"


def save_optimized(model: Path, provider: str, args: argparse.Namespace, file: Path) -> None:
    """Save the optimised graph. That changes how a session runs, so it uses a separate one."""
    made, weights = options(args), file.with_name(f"{file.name}.data")
    made.optimized_model_filepath = str(file)
    made.log_severity_level = 3  # It warns that the graph suits only this processor.
    entry = "session.optimized_model_external_initializers"
    made.add_session_config_entry(f"{entry}_file_name", weights.name)
    made.add_session_config_entry(f"{entry}_min_size_in_bytes", str(2**16))
    try:
        load(model, provider, args, made, f"{model.name} to save its optimised graph")
    except ModelError as error:  # A provider that compiles its nodes leaves no graph to save.
        print(error)
        file.unlink(missing_ok=True)
    if weights.exists() and not (file.exists() and weights.stat().st_size):
        weights.unlink()
