"""Runs one of ONNX Runtime's model tools, or a script of ours, and watches its sessions.

    launch.py [OPTIONS] models.whisper.convert_to_onnx ARGUMENTS...
    launch.py [OPTIONS] models/stable_diffusion/demo_txt2img.py ARGUMENTS...
    launch.py [OPTIONS] --script /path/to/ours.py ARGUMENTS...
    launch.py --find PROVIDER --plugin-package NAME      (only checks the plugin)

The tools' folder comes first on `sys.path`, as if it were the current folder. This file also runs
in benchmark images that have only Python 3.7.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import logging
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

LEFT_OUT = "The tool's own parity check is left out, with its data set: a later step checks parity."
NO_PATCHES = (
    "The converter needs models.torch_export_patches, which the wheel leaves out. Give a checkout "
    "with --source, or use neither --use_dynamo_export nor transformers 4.45 or later."
)
CPU = "CPUExecutionProvider"

_STDERR_LOCK = threading.Lock()
# This waits until its parent dies, and then prints the end of a log, less the verbose lines.
_LAST_WORDS = """
import sys
sys.stdin.read()
lines = [e for e in open(sys.argv[1], "rb") if b" [V:" not in e and b" [I:" not in e]
sys.stderr.buffer.writelines(lines[-60:])
"""


def tools_of_the_wheel() -> Path:
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        sys.exit("The wheel under test holds no onnxruntime package.")
    return Path(spec.origin).parent / "transformers"


def import_from_the_checkout(tools: Path) -> None:
    """The tools import `onnxruntime.transformers` and its neighbours, which the wheel has too.

    The build copies them from the folder above `tools`, so that folder is searched first.
    """
    import onnxruntime

    onnxruntime.__path__.insert(0, str(tools.parent))
    if importlib.util.find_spec("onnxruntime.tools"):  # It holds symbolic_shape_infer.
        importlib.import_module("onnxruntime.tools").__path__.insert(0, str(tools.parent))


def stand_in_for_export_patches(tools: Path) -> None:
    """Wheels from 1.22 leave out a package that their Llama converter imports.

    The converter calls it only for the dynamo exporter, or with transformers 4.45 or later. So
    any name can be imported from the placeholder, and a call ends the program with the remedy.
    """
    if (tools / "models" / "torch_export_patches").is_dir():
        return

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        sys.exit(NO_PATCHES)

    def any_name(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return refuse

    for part in ("", ".cache_helper", ".patch_inputs"):
        module = types.ModuleType(f"models.torch_export_patches{part}")
        vars(module)["__getattr__"] = any_name
        sys.modules[module.__name__] = module


def work_as_if_in(tools: Path, scratch: Path) -> None:
    """Tools write to the current folder, and some run `../symbolic_shape_infer.py` from it."""
    folder = scratch / "tools" / tools.name
    folder.mkdir(parents=True, exist_ok=True)
    for file in tools.parent.glob("symbolic_shape_infer.py"):
        shutil.copyfile(file, folder.parent / file.name)
    os.chdir(folder)


def prefer_the_tracing_exporter() -> None:
    """The tools were written for it, and torch 2.9 made another one the default."""
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    # Tracing warns of each shape check in these libraries, which nobody here can change.
    warnings.filterwarnings("ignore", "Converting a tensor to a", module="transformers|diffusers")


def withhold_data_sets() -> None:
    """Without this, a tool runs `pip install datasets` and downloads one, for a mere warning."""

    def load_dataset(*_args: object, **_kwargs: object) -> NoReturn:
        raise RuntimeError(LEFT_OUT)

    def without_traceback(record: logging.LogRecord) -> bool:
        if record.exc_info and str(record.exc_info[1]) == LEFT_OUT:
            record.msg, record.args, record.exc_info = LEFT_OUT, (), None
        return True

    logging.getLogger().addFilter(without_traceback)
    spec = importlib.machinery.ModuleSpec("datasets", None)
    module: types.ModuleType = importlib.util.module_from_spec(spec)
    vars(module)["load_dataset"] = load_dataset
    sys.modules["datasets"] = module


@contextlib.contextmanager
def stderr_into(log: Path) -> Iterator[None]:
    """Send native code's stderr to `log`. If the process crashes meanwhile, its end is shown."""
    argv = [sys.executable, "-I", "-S", "-c", _LAST_WORDS, str(log)]
    with log.open("wb") as file, subprocess.Popen(argv, stdin=subprocess.PIPE) as witness:
        sys.stderr.flush()
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            witness.kill()


def count_nodes(
    path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any
) -> dict[str, int] | None:
    """Return how many nodes each provider takes in an `InferenceSession` with these arguments.

    The one place where every release tells this is a verbose session's log. Such a session also
    logs while it runs, so this loads one of its own and frees it. Call it outside whatever is
    timed, while no other copy of the model is loaded. None means that the model did not load, or
    that the log did not say. `session.record_ep_graph_assignment_info` would be simpler, but
    releases before 1.24 lack it. A provider that compiles counts each fused subgraph as one node.
    """
    import onnxruntime

    load = inspect.unwrap(onnxruntime.InferenceSession.__init__)  # It is not to be recorded.
    with _STDERR_LOCK, tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "load.log")
        # The caller's own session reports whatever goes wrong here.
        with stderr_into(log), contextlib.redirect_stdout(None), contextlib.suppress(Exception):
            options = sess_options or onnxruntime.SessionOptions()
            before = options.log_severity_level, options.enable_profiling
            options.log_severity_level, options.enable_profiling = 0, False
            try:
                session = object.__new__(onnxruntime.InferenceSession)
                load(session, path_or_bytes, options, *args, **kwargs)
                vars(session).clear()
            finally:
                options.log_severity_level, options.enable_profiling = before
        text = log.read_bytes().replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows.
    _, found, last = text.rpartition("] Node placements")
    counts = re.findall(r"placed on \[(\w+)\]\. Number of nodes: (\d+)", last)
    return {provider: int(count) for provider, count in counts} if found else None


def stem(provider: str) -> str:
    return re.sub("executionprovider$", "", provider.lower())


def available_providers() -> list[str]:
    """Return the wheel's own providers, and those of the plugins that have been registered."""
    import onnxruntime

    devices: list[Any] = getattr(onnxruntime, "get_ep_devices", list)()
    return [*dict.fromkeys([*onnxruntime.get_available_providers(), *(e.ep_name for e in devices)])]


def library_in(package: str) -> str:
    """Return a plugin package's library. By convention, its module has `get_library_path`."""
    from importlib import metadata

    for file in metadata.files(package) or ():
        if file.parts[1:] == ("__init__.py",):
            module = importlib.import_module(file.parts[0])
            if hasattr(module, "get_library_path"):
                return str(module.get_library_path())
    sys.exit(f"Error: {package} has no get_library_path(). Name the plugin's library file instead.")


def register_plugin(library: str, wanted: str) -> Any:
    """Register a plugin, and return the first of its devices that has the provider `wanted`."""
    import onnxruntime

    wheel, name = f"ONNX Runtime {onnxruntime.__version__}", Path(library).name
    if not hasattr(onnxruntime, "register_execution_provider_library"):
        sys.exit(f"Error: {wheel} takes no plugin providers. Test release 1.23 or later.")
    before = len(onnxruntime.get_ep_devices())
    try:
        onnxruntime.register_execution_provider_library("noxyard", library)
    except Exception as error:  # The runtime's errors have no other base class.
        sys.exit(f"Error: {wheel} cannot load {name}. Use a plugin made for it. {error}")
    devices = onnxruntime.get_ep_devices()[before:]
    for device in devices:
        if stem(device.ep_name) == stem(wanted):
            return device
    if names := ", ".join(sorted({stem(each.ep_name) for each in devices})):
        sys.exit(f"Error: {name} has no provider {stem(wanted)}. Use --provider {names}.")
    sys.exit(f"Error: {name} found no device on this machine. Check its hardware and its driver.")


def find_provider(wanted: str, library: str | None) -> str:
    """Make sessions that ask for `wanted` get that provider. Return the wheel's name for it."""
    import onnxruntime

    device = register_plugin(library, wanted) if library else None
    fitting = [each for each in available_providers() if stem(each) == stem(wanted)]
    found = device.ep_name if device else (fitting or [wanted])[0]
    create = onnxruntime.InferenceSession._create_inference_session

    def create_with(session: Any, providers: Any, options: Any, *args: Any, **kwargs: Any) -> None:
        asked: list[Any] = [(e, {}) if isinstance(e, str) else e for e in providers or ()]
        if options:
            asked = [(asked[number][0], own) for number, own in enumerate(options)]
        asked = [(found if name == wanted else name, own) for name, own in asked]
        if device and asked and asked[0][0] == found:
            # A name selects no plugin in older releases, and may select a built-in provider.
            made = session._sess_options = session._sess_options or onnxruntime.SessionOptions()
            if not made.has_providers():
                made.add_provider_for_devices([device], {k: str(v) for k, v in asked[0][1].items()})
            asked = []
        create(session, asked or None, None, *args, **kwargs)

    onnxruntime.InferenceSession._create_inference_session = create_with
    return found


def record_providers(file: Path, wanted: str = "", found: str = "") -> None:
    """Keep in `file` what each inference session asked for, what it had, and who took its nodes.

    `found` is the wheel's name for the provider that the program calls `wanted`.
    """
    import onnxruntime

    sessions: list[dict[str, object]] = []

    def save() -> None:
        about = {"format": 1, "available": available_providers(), "found": found}
        file.write_text(json.dumps({**about, "sessions": sessions}, indent=2), encoding="utf-8")

    def watched(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def call(session: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(method).bind(session, *args, **kwargs).arguments
            asked = [p if isinstance(p, str) else p[0] for p in given.get("providers") or ()]
            asked = [found if each == wanted else each for each in asked]
            nodes = None
            if method.__name__ == "__init__":
                vars(session)["_noxyard_asked"] = asked
                nodes = count_nodes(*args, **kwargs)
                vars(session).pop(
                    "_noxyard_counted", lambda: None
                )()  # For a caller with a timeout.
            elif asked[:1] != [CPU]:
                source = session._model_path or session._model_bytes
                nodes = count_nodes(source, session.get_session_options(), *args, **kwargs)
            # A session that fails while running switches itself to the CPU by `set_providers`.
            asked = vars(session)["_noxyard_asked"]
            method(session, *args, **kwargs)
            model = Path(getattr(session, "_model_path", None) or "(in memory)").name
            used = session.get_providers()
            sessions.append({"model": model, "asked": asked, "used": used, "nodes": nodes})
            save()

        return call

    session_class = onnxruntime.InferenceSession
    session_class.__init__ = watched(session_class.__init__)
    session_class.set_providers = watched(session_class.set_providers)
    save()


def print_without_our_frames(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    """As Python prints an uncaught exception, less this file and the `runpy` that it calls."""
    ours = (__file__, runpy.__file__, "<frozen runpy>")
    shown = traceback.TracebackException(kind, error, frames)
    link: traceback.TracebackException | None = shown
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if frame.filename not in ours]
        link = link.__cause__ or link.__context__
    sys.stderr.writelines(shown.format())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tools", type=Path, help="default: the wheel's onnxruntime/transformers")
    parser.add_argument("--scratch", type=Path, help="where a tool gets its current folder")
    parser.add_argument("--providers", type=Path, help="a JSON file for the sessions' providers")
    parser.add_argument("--preload-cuda", action="store_true", help="from NVIDIA's Python packages")
    parser.add_argument("--find", default="", help="a provider to look up, in any letter case")
    parser.add_argument("--plugin-library", type=Path, help="a plugin that has that provider")
    parser.add_argument("--plugin-package", help="the installed package of such a plugin")
    parser.add_argument("--no-data-sets", action="store_true")
    parser.add_argument("--script", action="store_true", help="the program is not one of the tools")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    sys.excepthook = print_without_our_frames

    # Some tools call `pip install`, which would reach whichever Python is on the user's PATH.
    os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS="", PIP_REQUIRE_VIRTUALENV="1")
    # No __pycache__ may appear in a checkout.
    sys.dont_write_bytecode = sys.dont_write_bytecode or bool(args.tools)
    if args.no_data_sets:
        withhold_data_sets()
    if args.command and not args.script:
        prefer_the_tracing_exporter()
    if args.preload_cuda:
        import onnxruntime

        onnxruntime.preload_dlls()
    library = args.plugin_library and str(args.plugin_library.absolute())
    library = library_in(args.plugin_package) if args.plugin_package else library
    found = args.find and find_provider(args.find, library)
    if args.providers:
        record_providers(args.providers.absolute(), args.find, found)
    if not args.command:
        return

    sys.argv, program = args.command, args.command[0]
    if args.script:
        sys.path[0] = str(Path(program).parent)
        runpy.run_path(program, run_name="__main__")
        return
    tools = args.tools.absolute() if args.tools else tools_of_the_wheel()
    sys.path[0] = str(tools)
    if args.tools:
        import_from_the_checkout(tools)
    else:
        stand_in_for_export_patches(tools)
    if args.scratch:
        work_as_if_in(tools, args.scratch)
    if program.endswith(".py"):
        sys.path.insert(0, str((tools / program).parent))
        runpy.run_path(str(tools / program), run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
