"""The `run_model` table, the files of the model that it names, and the gates on its results."""

from __future__ import annotations

import math
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal

from noxyard import ort
from noxyard.catalog import nox_call
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, Arg, Ref, script
from noxyard.core.settings import Image, Location, Recorded, Settings
from noxyard.core.steps import call
from noxyard.core.text import plural
from noxyard.core.verdict import Case, Measure, Table, Verdict, read_findings
from noxyard.errors import NoxyardError, did_you_mean

# onnx reads the data sets. Before 1.19 it gives the bits of bfloat16 and float8, not their values.
ONNX_REQUIREMENT = "onnx>=1.19"


class RunModel(Settings, table="run_model", shorthand="file"):
    """The model that `run_model` runs, `compare` times and `triage` examines."""

    file: Path | None = None
    """An ONNX model, or a folder that holds one. `run_model` also takes a folder of ONNX's tests.
    """
    provider: ort.Provider = "cpu"
    """The execution provider that must run the model. The wheel or `plugin` has to have it."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    """Options for the provider, as in `provider_options.device_type=GPU`."""
    plugin: Location = Location("")
    """The package, wheel or library file of a plugin execution provider."""
    data: Path | None = None
    """The inputs and expected outputs: an `.npz` file, a `test_data_set_N` folder, or a folder of
    those."""
    baseline: Path | None = None
    """An earlier run's `data.npz`, which replaces `data` and random inputs. `bisect` sets it."""
    seed: int | None = None
    """The seed of random inputs, 0 by default. If it is set, data sets beside the model are not
    used."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The sizes of symbolic dimensions for random inputs, as in `dims.batch=4`."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The whole shape of a random input, as in `shapes.image=1,3,224,224`."""
    ranges: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """The minimum and maximum of a random input, as in `ranges.input_ids=0,30521`."""
    values: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """Fixed values for an input: one value that fills it, or a value for each element."""
    optimization: Literal["disable", "basic", "extended", "all"] = "all"
    """The graph optimisation level."""
    disabled_optimizers: tuple[str, ...] = ()
    """The graph transformers and rewrite rules to turn off, such as `Pad_Fusion`."""
    session_options: Mapping[str, str] = field(default_factory=dict)
    """Attributes of `SessionOptions`, and config entries such as `session.disable_prepacking`."""
    unchecked_names: tuple[str, ...] = ()
    """The optimizers and config entries to accept although they are not found in the wheel."""
    reference: Path | None = None
    """A second model whose outputs are the expected ones, such as the unquantised one."""
    script: Path | None = None
    """A Python script to run as the test, in place of a model. It passes with exit status 0."""
    packages: tuple[str, ...] = ()
    """The packages that `script` imports, besides ONNX Runtime, NumPy and onnx."""
    timeout_s: float = 300
    """The seconds after which loading, one run, or the whole of `script` counts as a hang."""
    rtol: float | None = None
    """The relative tolerance for outputs. It defaults to 1e-3, or 1e-2 in half precision."""
    atol: float | None = None
    """The absolute tolerance for outputs. It defaults to about 1e-4, scaled to the output's size.
    """
    image: Image = Image()
    """The container image. It defaults to Debian with Python, or NVIDIA's for a CUDA wheel."""

    _recorded = Recorded(
        texts={"disabled_optimizers": r"\w+", "unchecked_names": r"[\w.]+"},
        files=("file", "data", "baseline"),
    )

    def __post_init__(self) -> None:
        numbers: dict[str, list[float]] = {
            "dims": [*self.dims.values()],
            "shapes": [size for shape in self.shapes.values() for size in shape],
        }
        for name, values in numbers.items():
            if any(value < 0 for value in values):
                raise NoxyardError(f"run_model.{name} is negative.", "Use 0 or more.")
        if self.timeout_s <= 0:
            raise NoxyardError("run_model.timeout_s leaves no time.", "Use more than 0.")
        for name, limits in self.ranges.items():
            if len(limits) != 2 or not 0 <= limits[1] - limits[0] < math.inf:
                raise NoxyardError(f"run_model.ranges.{name} is not a range.", "Write MIN,MAX.")
        if self.data and self.seeded:
            raise NoxyardError(
                "run_model.data gives the inputs, so seed, dims, shapes, ranges and values would "
                "have no effect.",
                "Set one or the other.",
            )

    @property
    def seeded(self) -> bool:
        """Whether the user has asked for seeded inputs."""
        return self.seed is not None or any((self.dims, self.shapes, self.ranges, self.values))

    def session_arguments(self) -> list[Arg]:
        """Return the options that scripts/run_model/sessions.py makes a session with."""
        if self.provider_options and self.provider == "cpu":
            raise NoxyardError(
                "The provider is cpu, so run_model.provider_options would have no effect.",
                "Name the provider that they are for with --provider.",
            )
        return [
            *(f"--provider-option={key}={value}" for key, value in self.provider_options.items()),
            f"--optimization={self.optimization}",
            *(f"--disable-optimizer={name}" for name in self.disabled_optimizers),
            *(f"--session-option={key}={value}" for key, value in self.session_options.items()),
        ]

    def tolerances(self) -> list[Arg]:
        """Return the options of scripts/run_model/run.py that say when two outputs agree."""
        given = {"rtol": self.rtol, "atol": self.atol}
        return [f"--{name}={value}" for name, value in given.items() if value is not None]


def check_option_names(runtime: ort.Runtime, cfg: RunModel) -> None:
    """Add a step that fails on an optimizer or a config entry that the runtime would ignore."""
    given = [("disabled_optimizers", name) for name in cfg.disabled_optimizers]
    given += [("session_options", key) for key in cfg.session_options if "." in key]
    if given := [(setting, name) for setting, name in given if name not in cfg.unchecked_names]:
        step = runtime.environment.run(
            "option-names",
            *(script("run_model/names.py"), script("smoke/model.onnx"), OUT / "names.json"),
            check=call(judge_option_names, OUT / "names.json", given),
        )
        runtime.environment.plan.guard(step)


def judge_option_names(result: Path, given: Sequence[tuple[str, str]]) -> Verdict:
    """Pass if the wheel has every name in `given`, where each is paired with its setting."""
    known = read_findings(result, "version", "disabled_optimizers", "session_options")
    unknown = [
        f"run_model.{setting} has {name}, which was not found in ONNX Runtime {known['version']} "
        f"and would be ignored. {did_you_mean(name, known[setting])}".rstrip()
        for setting, name in given
        if name not in known[setting]
    ]
    if not unknown:
        return Verdict(True, "No name of an optimizer or a config entry is unknown to the wheel.")
    remedy = (
        "If it is right, as a provider's or another release's, add it to run_model.unchecked_names."
    )
    return Verdict(False, "\n".join((*unknown, remedy)))


@dataclass(frozen=True)
class ModelCase:
    """A model with its inputs, as arguments of scripts/run_model/run.py."""

    name: str
    arguments: tuple[Arg, ...]
    files: Mapping[str, Ref | Path] = field(default_factory=dict)
    """The model and its external data, by the paths at which a container mounts them."""
    packages: tuple[str, ...] = ()
    """The packages that are needed to read the inputs, besides the wheel."""


def users_model(plan: Plan, cfg: RunModel) -> ModelCase:
    """Return the model of `run_model.file`, with its data sets or seeded inputs."""
    assert cfg.file is not None
    model = _model_file(cfg.file)
    sets = _chosen_sets(cfg, model)
    arguments: list[Arg] = [model]
    if sets:
        arguments += ["--data", *sets]
        many = f"{plural(len(sets), 'data set')} in {sets[0].parent}"
        plan.note(f"The inputs come from {many if sets[1:] else sets[0]}.")
    else:
        arguments += [f"--seed={cfg.seed or 0}"]
        arguments += [f"--dim={name}={size}" for name, size in cfg.dims.items()]
        arguments += [f"--table={name}={rows}" for name, rows in _embedding_rows(model).items()]
        lists = {"shape": cfg.shapes, "range": cfg.ranges, "value": cfg.values}
        for option, given in lists.items():
            arguments += [f"--{option}={n}={','.join(map(str, v))}" for n, v in given.items()]
    weights, quantizers = _contents(model)
    arguments += [f"--quantizer={each}" for each in quantizers]
    return ModelCase(
        model.name,
        tuple(arguments),
        {f"/model/{name}": model.parent / name for name in (model.name, *weights)},
        (
            "ml_dtypes",
            *([ONNX_REQUIREMENT] if quantizers or any(each.is_dir() for each in sets) else []),
        ),
    )


def reference_model(cfg: RunModel) -> ModelCase:
    """Return the model of `run_model.reference`. If that is unset, it has no arguments or files."""
    if cfg.reference is None:
        return ModelCase("", ())
    model = _model_file(cfg.reference, "reference")
    names = (model.name, *external_files(model))
    files = {f"/reference/{name}": model.parent / name for name in names}
    return ModelCase(model.name, ("--reference", model), files)


def _model_file(path: Path, setting: str = "file") -> Path:
    if path.is_dir():
        found = sorted(each for each in path.iterdir() if each.suffix.lower() == ".onnx")
        if len(found) != 1:
            remedy = f"Name an .onnx file: {nox_call('run_model')} -- model.onnx."
            raise NoxyardError(f"{path} holds {plural(len(found), 'ONNX model')}.", remedy)
        path = found[0]
    if not path.is_file():
        raise NoxyardError(f"There is no file {path}.", f"Check run_model.{setting}.")
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise NoxyardError(f"{path} is a Git LFS pointer, not the model.", "Run git lfs pull.")
    return path


def lacks_expected_outputs(cfg: RunModel) -> bool:
    """Return whether the user has named a model, but nothing that says what it should give."""
    import zipfile

    if cfg.file is None or cfg.reference or cfg.script:
        return False
    model = _model_file(cfg.file)
    sets = _chosen_sets(cfg, model)
    if not sets or sets[0].is_dir():
        return not any(any(each.glob("output_*.pb")) for each in sets)
    try:
        with zipfile.ZipFile(sets[0]) as archive:
            arrays = [f"/{name}" for name in archive.namelist()]
        endings = tuple(f"/{name}.npy" for name in _output_names(model))
    except (OSError, ValueError, LookupError, zipfile.BadZipFile):
        return False  # The run says what is wrong with the file.
    return not any(name.endswith(endings) for name in arrays)


def _chosen_sets(cfg: RunModel, model: Path) -> list[Path]:
    return [] if cfg.seeded and not cfg.baseline else _data_sets(cfg.baseline or cfg.data, model)


def _data_sets(data: Path | None, model: Path) -> list[Path]:
    if data and (data.is_file() or any(data.glob("input_*.pb"))):
        return [data]
    numbered = {
        each: int(number[1])
        for each in (data or model.parent).glob("test_data_set_*")
        if (number := re.fullmatch(r"test_data_set_([0-9]+)", each.name)) and each.is_dir()
    }
    if data and not numbered:
        raise NoxyardError(
            f"{data} holds no inputs." if data.exists() else f"There is no {data}.",
            "Give run_model.data an .npz file, a test_data_set_N folder, or a folder of those.",
        )
    return sorted(numbered, key=lambda each: (numbered[each], each))


# A plan has to know a model's weight files, quantizers and embedding tables. The `onnx` package
# would read gigabytes to find them, so the functions below walk the protobuf without loading it.

# From onnx.proto: for each message, the numbers of the fields that can lead to a tensor.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {4: "op_type", 5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external_data"},
}
_FIXED_SIZES = {1: 8, 5: 4}
_QUANTIZERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear")
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def external_files(model: Path) -> list[str]:
    """Return the weight files that `model` names and that exist, relative to its folder.

    A damaged model has none. The runtime then says what is wrong with it, or what is missing.
    """
    return _contents(model)[0]


def _contents(model: Path) -> tuple[list[str], list[str]]:
    """Return the model's weight files, and the operators of `_QUANTIZERS` that it uses."""
    try:
        with _mapped(model) as data:
            found = set(_names(data, "model", 0, len(data)))
        names = (name for kind, name in found if kind == "external_data")
        files = sorted(
            name for name in names if _stays_in_folder(name) and (model.parent / name).is_file()
        )
        return files, [each for each in _QUANTIZERS if ("op_type", each) in found]
    except (OSError, ValueError, LookupError, RecursionError):
        return [], []


def _output_names(model: Path) -> list[str]:
    with _mapped(model) as data:
        graphs = _spans(data, (0, len(data)), 7)
        outputs = [each for graph in graphs for each in _spans(data, graph, 12)]
        return [name for each in outputs for name in _texts(data, each, 1)]


def _embedding_rows(model: Path) -> dict[str, int]:
    """Return, for each input that indexes weights with `Gather`, the smallest table's row count."""

    rows: dict[str, int] = {}
    found: dict[str, int] = {}
    try:
        with _mapped(model) as data:
            graph = _spans(data, (0, len(data)), 7)[0]
            origins = {
                name: name for each in _spans(data, graph, 11) for name in _texts(data, each, 1)
            }
            for tensor in _spans(data, graph, 5):
                if data[tensor[0]] == 8:  # It starts with its first dimension.
                    rows[_texts(data, tensor, 8)[0]] = _varint(data, tensor[0] + 1)[0]
            for node in _spans(data, graph, 1):
                kind, takes = _texts(data, node, 4)[0], _texts(data, node, 1)
                if kind in _KEEP_VALUES and takes[0] in origins:
                    origins[_texts(data, node, 2)[0]] = origins[takes[0]]
                elif kind == "DequantizeLinear" and takes[0] in rows:
                    rows[_texts(data, node, 2)[0]] = rows[takes[0]]
                elif kind == "Gather" and rows.get(takes[0]) and takes[1] in origins:
                    name, count = origins[takes[1]], rows[takes[0]]
                    # Its one attribute is the axis, whose value is field 3.
                    attributes = (data[first:last] for first, last in _spans(data, node, 5))
                    if all(b"axis\x18\0" in each for each in attributes):
                        found[name] = min(count, found.get(name, count))
    except (OSError, ValueError, LookupError):
        return {}  # The run says what is wrong with the file.
    return found


def _stays_in_folder(name: str) -> bool:
    """Return whether a file lies in the model's folder. No other may be mounted in a container."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def _names(data: mmap.mmap, message: str, start: int, end: int) -> Iterator[tuple[str, str]]:
    """Yield each `op_type` and each `external_data` location below a message of onnx.proto."""
    if message == "op_type":
        yield message, data[start:end].decode()
        return
    if message == "external_data":
        entry = {number: data[first:last] for number, first, last in _fields(data, start, end)}
        if entry.get(1) == b"location":
            yield message, PurePosixPath(entry[2].decode()).as_posix()
        return
    for number, first, last in _fields(data, start, end):
        if inner := _LEADS_TO[message].get(number):
            yield from _names(data, inner, first, last)


def _mapped(model: Path) -> mmap.mmap:
    with model.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _spans(data: mmap.mmap, span: tuple[int, int], wanted: int) -> list[tuple[int, int]]:
    """Return the start and end of each field with the number `wanted` in the message at `span`."""
    return [(first, last) for number, first, last in _fields(data, *span) if number == wanted]


def _texts(data: mmap.mmap, span: tuple[int, int], wanted: int) -> list[str]:
    return [data[first:last].decode() for first, last in _spans(data, span, wanted)]


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the number, start and end of each length-delimited field of a protobuf message."""
    while at < end:
        key, at = _varint(data, at)
        if key & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[key & 7]
            continue
        value, at = _varint(data, at)
        if key & 7 == 2 and at + value <= end:
            yield key >> 3, at, at + value
            at += value
        elif key & 7 or not key:
            raise ValueError("This is not a protobuf message.")


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("This is not a protobuf message.")


# The gates of `run_model` read the result.json that scripts/run_model/run.py writes.

_ROWS = 12


def model_ran(result: Path) -> Verdict:
    """Pass if the model loaded and ran. Otherwise fail with the runtime's own error."""
    found = read_findings(result, "error")
    if found["error"]:
        return Verdict(False, found["error"], symptom=found["symptom"])
    summary = f"ONNX Runtime {found['version']} loaded the model and ran it on {found['inputs']}"
    summary += f", with {len(found['sets'])} sets of inputs." if found["sets"][1:] else "."
    if found["not_finite"]:
        summary += f" These outputs hold NaN or infinity: {', '.join(found['not_finite'][:_ROWS])}."
    return Verdict(True, " ".join((summary, *found["notes"])))


def script_ran(result: Path) -> Verdict:
    """Pass if the reporter's script ended with status 0."""
    found = read_findings(result, "error")
    if found["error"]:
        return Verdict(False, found["error"], symptom=found["symptom"])
    return Verdict(True, "The script ended with exit status 0.")


def outputs_match(result: Path) -> Verdict:
    """Pass if every output agrees with its reference, and has a finite value to compare."""
    found = read_findings(result, "compared", "references", "never_finite")
    if not found["compared"] and not found["never_finite"]:
        return Verdict(
            False,
            "The model ran, but with no optimizers and no expected outputs its values could not be "
            "checked. Give run_model.data, such as another release's data.npz, or "
            "run_model.reference.",
            symptom="inconclusive",
        )
    references = " and ".join(found["references"])
    return compared_outputs(found["compared"], references, found["never_finite"])


def compared_outputs(
    compared: list[dict[str, Any]], reference: str, never_finite: list[str]
) -> Verdict:
    """Pass if every output matched `reference` and had a finite value. List those that differ."""
    wrong = [each for each in compared if each["problem"]]
    if never_finite and not wrong:
        return Verdict(
            False,
            "These outputs are all NaN or infinite on every set of inputs, so nothing was "
            f"checked: {', '.join(never_finite[:_ROWS])}. Give inputs that suit the "
            "model, with run_model.ranges, values or data.",
            symptom="wrong",
        )
    measures = [
        Measure("outputs that differ", len(wrong), at_most=0),
        Measure("largest difference", max(each["difference"] for each in compared)),
    ]
    for key, title, worst in (
        ("noise_largest", "the model's own noise", max),
        ("cosine", "least cosine", min),
        ("top_k", "least top-5 agreement", min),
    ):
        if numbers := [each[key] for each in compared if key in each]:
            measures.append(Measure(title, worst(numbers)))
    if not wrong:
        summary = f"{plural(len(compared), 'output')} matched {reference}."
        kinds = {each.get("noise") for each in compared}
        if "random" in kinds:
            summary += " The model draws random numbers, so it was judged against their spread."
        if "rounding" in kinds:
            summary += " The model is quantised, so it was judged against its own rounding noise."
        return Verdict.of(summary, *measures)
    rows = tuple((each["data"], each["name"], each["problem"]) for each in wrong[:_ROWS])
    summary = f"{len(wrong)} of {plural(len(compared), 'output')} differed from {reference}."
    symptom = "wrong"
    if all(each.get("drowned") for each in wrong):
        symptom = "inconclusive"
        summary = (
            f"Could not tell whether the outputs match {reference}: they differ, and the model's "
            "own noise on these inputs is so large that it would hide a fault. Give real "
            "inputs in run_model.data, or say what is close enough with run_model.atol."
        )
    table = Table(("data", "output", "difference"), rows)
    return Verdict(False, summary, tuple(measures), table=table, symptom=symptom)


# A folder of ONNX's tests runs as one step, with a case for each test.


def holds_tests(path: Path) -> bool:
    """Return whether `path` is a folder with no model of its own, but with one in a subfolder."""
    return path.is_dir() and not any(path.glob("*.[oO][nN][nN][xX]")) and any(path.glob("*/*.onnx"))


def judge_tests(results: Path) -> Verdict:
    """Pass if each test of scripts/run_model/folder.py passes the gates of a single model."""
    cases = tuple(map(_case, sorted(results.glob("*.json"))))
    failed = sum(case.status == "failed" for case in cases)
    summary = f"{failed or 'None'} of {plural(len(cases), 'test')} failed."
    return Verdict(bool(cases) and not failed, summary, cases=cases)


def _case(result: Path) -> Case:
    verdict, seconds = model_ran(result), read_findings(result).get("seconds", 0.0)
    if verdict.passed:
        verdict = outputs_match(result)
    if verdict.passed:
        return Case(result.stem, "passed", seconds)
    rows = (": ".join(row) for row in (verdict.table.rows if verdict.table else ()))
    return Case(
        result.stem, "failed", seconds, "\n".join((verdict.summary, *rows)), verdict.symptom
    )
