"""Chooses which of the checkout's own tests to run, and adds the step that runs them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from noxyard.core.plan import Plan
from noxyard.core.references import LOG, TMP, Arg, Checkout, Ref, script
from noxyard.core.settings import TEST_FILTER, Recorded, Settings
from noxyard.core.steps import Needs, Step, call
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.ml import gtest
from noxyard.ort.builds.steps import BuildEnvironment, Built
from noxyard.ort.runtime import WHEEL_REQUIRES, CpuOrCuda

STEP = "tests"
ALL = "all"
BUILD_PY_OPTION = "--build-py"
PYTHON_TESTS = "onnxruntime/test/python"
_PROGRAMS_FILE = "cmake/onnxruntime_unittests.cmake"
# These programs run by default, if the build's configuration has them.
_PROGRAMS = tuple(
    f"onnxruntime_{name}"
    for name in (
        *("test_all", "provider_test", "mlas_test", "shared_lib_test"),
        *("global_thread_pools_test", "customopregistration_test"),
    )
)
_PYTHON_FILES = tuple(
    f"onnxruntime_test_python{each}.py" for each in ("", "_sparse_matmul", "_mlops")
)
_CUDA_PYTHON_FILES = (
    "onnxruntime_test_python_iobinding.py",
    "onnxruntime_test_python_cudagraph.py",
)
# With each of these flags, build.py leaves out the Python files whose names end as given.
_LEFT_OUT_BY = {
    "--disable_contrib_ops": "_sparse_matmul.py",
    "--disable_ml_ops": "_mlops.py",
    "--use_tensorrt": "_mlops.py",
    "--include_ops_by_config": ".py",
}
_NEED_TEST_LIBRARIES = "*.test_register_custom_ops_library:*.test_register_custom_e_ps_library"


class OrtTests(Settings, table="ort_tests", shorthand="filter"):
    """Which of the checkout's own tests the `ort_tests` session runs."""

    filter: str = ""
    """The cases to run, as for `--gtest_filter`. A plain word selects the names that contain it."""
    suites: tuple[str, ...] = ()
    """The GoogleTest programs, or paths in `onnxruntime/test/python`, to run; or `all`."""
    tree: Path | None = None
    """A tree packed by `build.pack_tree`, to test instead of building: a folder, zip or tar.gz."""
    failed: bool = False
    """Run only the cases that failed last time."""
    provider: CpuOrCuda = "cpu"
    """Whether to test the CPU build or the CUDA build, which needs a GPU."""
    args: tuple[str, ...] = ()
    """More arguments for each GoogleTest program, such as `--gtest_repeat=10`."""
    packages: tuple[str, ...] = ()
    """More packages for the Python tests, such as torch for `quantization`."""
    timeout_minutes: float = 180
    """How long all the suites together may take."""

    _recorded = Recorded(texts={"filter": TEST_FILTER, "suites": r"\w[\w-]*(/\w[\w-]*)*(\.py)?"})

    def __post_init__(self) -> None:
        if self.timeout_minutes <= 0:
            raise NoxyardError(
                f"ort_tests.timeout_minutes is {self.timeout_minutes}.", "It must be more than 0."
            )
        if ALL in self.suites and len(self.suites) > 1:
            raise NoxyardError(
                "ort_tests.suites cannot combine all with other names.", "Leave them out."
            )
        for argument in self.args:
            if argument.startswith(("--gtest_filter", "--gtest_brief", "--gtest_list_tests")):
                raise NoxyardError(
                    f"ort_tests.args cannot hold {argument.partition('=')[0]}.",
                    "Choose the cases with ort_tests.filter.",
                )


@dataclass(frozen=True)
class Suites:
    """The suites to run. Each mapping gives the filter for a suite's cases, by the suite's name."""

    programs: Mapping[str, str]
    python: Mapping[str, str]
    named: bool = True
    """Whether the user named the suites. If not, any that the build lacks are left out."""
    everything: str = ""
    """If set, everything that `build.py --test` runs is run too, with this filter."""
    only: Mapping[str, str] = field(default_factory=dict)
    """If set, `everything` runs only these suites, each with its own filter."""


@dataclass(frozen=True)
class Tree:
    """A build tree in which tests run: one that the plan builds, or one that it unpacks."""

    step: Step
    folder: Ref
    binaries: Ref
    arguments: Sequence[Arg]
    """The arguments that build.py was given."""
    has_tests: bool = True
    moved: bool = False
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, built: Built) -> Tree:
        return cls(built.step, built.folder, built.binaries, built.arguments, built.has_tests)


def choose(
    plan: Plan, source: Checkout, cfg: OrtTests, *, cuda: bool, flags: Sequence[str]
) -> Suites:
    """Return the suites that the settings name, or else the defaults for these build flags."""
    cases = _filter(cfg.filter or plan.facts.variable("GTEST_FILTER"))
    if cases != "*":
        plan.note(f"Only the cases that fit {cases} are run.")
    if ALL in cfg.suites:
        return everything(source, cases)
    if cfg.suites:
        plan.note(f"Only these suites are run: {', '.join(cfg.suites)}.")
        return by_kind(plan, source, dict.fromkeys(cfg.suites, cases))
    python = _default_python_tests(source, cuda=cuda)
    for flag in dict.fromkeys(each.partition("=")[0] for each in flags):
        if gone := [name for name in python if name.endswith(_LEFT_OUT_BY.get(flag, ()))]:
            plan.note(f"As in build.py, {flag} leaves out {', '.join(gone)}.")
            python = [name for name in python if name not in gone]
    return Suites(_default_programs(source, cases), dict.fromkeys(python, cases), named=False)


def everything(source: Checkout, cases: str) -> Suites:
    """Return all that `build.py --test` runs, and the default programs, as ctest misses one."""
    return Suites(_default_programs(source, cases), {}, named=False, everything=cases)


def by_kind(plan: Plan, source: Checkout, filters: Mapping[str, str]) -> Suites:
    """Sort suites into programs and Python tests. A name that is neither fails preflight."""
    declared = _declared_programs(source)
    programs, python = {}, {}
    for typed, cases in filters.items():
        name = typed.strip().replace("\\", "/").rpartition(f"{PYTHON_TESTS}/")[2].strip("/")
        if name in declared or (not source.path and not name.endswith(".py")):
            programs[name] = cases
        elif name and (source.exists(f"{PYTHON_TESTS}/{name}") or not source.path):
            python[name] = cases
        else:
            files = (source.path / PYTHON_TESTS).glob("*") if source.path else ()
            plan.lack(
                f"This checkout has no test suite {typed!r}.",
                did_you_mean(name, [*declared, *(each.name for each in files)])
                or f"Name a program of {_PROGRAMS_FILE}, or a file or folder in {PYTHON_TESTS}.",
            )
    return Suites(programs, python)


def python_tests(built: Built, wheel: Ref, python: str, *, needs: Needs | None = None) -> Step:
    """Add the step `tests`, which runs the checkout's Python tests on `wheel`."""
    plan, cfg = built.environment.plan, built.environment.plan.settings(OrtTests)
    # Filters and C++ suites are for local work, and must not narrow a release's tests.
    named = by_kind(plan, built.source, {each: "*" for each in cfg.suites if each != ALL}).python
    files = named or dict.fromkeys(_default_python_tests(built.source, cuda=False), "*")
    environment = with_wheel(built.environment, built.source, wheel, python, cfg, needs)
    return run(environment, built.source, Suites({}, files), cfg, Tree.of(built), needs)


def with_wheel(
    environment: BuildEnvironment,
    source: Checkout,
    wheel: Ref,
    python: str,
    cfg: OrtTests,
    needs: Needs | None = None,
) -> BuildEnvironment:
    """Return `environment` with a new Python, which has the wheel and what its tests import."""
    listed = f"{PYTHON_TESTS}/requirements.txt"
    facts = environment.plan.facts
    # onnx 1.17 has no wheel for Python 3.13 or Windows on ARM, and would have to be compiled.
    on_windows_arm = facts.system == "windows" and facts.machine == "aarch64"
    newer = re.search(r"3\.?1[3-9]", python) or on_windows_arm
    too_old = newer and "onnx==1.17." in (source.read_text(listed) or "")
    tools = environment.plan.environment(
        "test-tools",
        python,
        ("pytest>=8", *WHEEL_REQUIRES, *cfg.packages),
        requirements=[source / listed] if source.exists(listed) else [],
        overrides=["onnx==1.18.0"] if too_old else [],
        image=environment.image,
        needs=needs,
    )
    return replace(environment, python=tools.layer("test-wheel", wheel))


def run(
    environment: BuildEnvironment,
    source: Checkout,
    suites: Suites,
    cfg: OrtTests,
    tree: Tree | None,
    needs: Needs | None = None,
) -> Step:
    """Add the step `tests`. It runs in the build's tree, if there is one, as build.py would."""
    python = suites.python
    if python and not (tree and tree.has_tests):
        python = {
            name: f"{cases}{':' if '-' in cases else '-'}{_NEED_TEST_LIBRARIES}"
            for name, cases in python.items()
        }
        environment.plan.note("The Python cases that load a library of the C++ tests are left out.")
    options: list[Arg] = ["--tree", tree.folder] if tree else []
    options += ["--moved"] if tree and tree.moved else []
    options += [] if suites.named else ["--if-configured"]
    if tree and suites.everything:
        options += [f"--only={name}={cases}" for name, cases in suites.only.items()]
        flags = [each for each in tree.arguments[2:] if each not in ("--update", "--build")]
        options += [f"--all={suites.everything}", BUILD_PY_OPTION, *flags]
    env = tree.env if tree else {}
    texts = [
        each for each in (*(tree.arguments if tree else ()), *env.values()) if isinstance(each, str)
    ]
    return environment.run(
        STEP,
        *(script("ort_tests/run_suites.py"), "--source", source),
        *(f"--program={name}={cases}" for name, cases in suites.programs.items()),
        *(f"--program-argument={each}" for each in cfg.args),
        *(f"--python={name}={cases}" for name, cases in python.items()),
        *options,
        cwd=tree.binaries if tree else TMP,
        env={"PYTHONDONTWRITEBYTECODE": "1", "ALLOW_RELEASED_ONNX_OPSET_ONLY": "0", **env},
        reads=[script("ort_tests")],
        after=[tree.step] if tree else [],
        check=call(gtest.judge_suites, LOG),
        needs=replace(needs or Needs(), processor=True),
        # LeakSanitizer fails when file access is traced, and the whole step would then run twice.
        watch=not any("sanitize" in each.lower() for each in texts),
        timeout_s=cfg.timeout_minutes * 60,
    )


def _declared_programs(source: Checkout) -> list[str]:
    text = source.read_text(_PROGRAMS_FILE) or ""
    return re.findall(r"(?:AddTest\((?:\s*DYN)?\s*TARGET|add_executable\()\s*(\w+)", text)


def _default_programs(source: Checkout, cases: str) -> dict[str, str]:
    declared = _declared_programs(source)
    return {name: cases for name in _PROGRAMS if name in declared or not source.path}


def _default_python_tests(source: Checkout, *, cuda: bool) -> Sequence[str]:
    files = (*_PYTHON_FILES, *(_CUDA_PYTHON_FILES if cuda else ()))
    return [name for name in files if source.exists(f"{PYTHON_TESTS}/{name}") or not source.path]


def _filter(typed: str) -> str:
    """Return a GoogleTest filter, in which a word with no dot or wildcard has become `*word*`."""

    def patterns(text: str) -> str:
        words = re.findall(r"[^:,\s]+", text.replace("::", "."))
        return ":".join(word if re.search(r"[.*?]", word) else f"*{word}*" for word in words)

    wanted, _, unwanted = typed.partition("-")
    return "-".join(filter(None, (patterns(wanted) or "*", patterns(unwanted))))
