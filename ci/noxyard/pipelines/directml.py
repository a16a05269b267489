"""The `directml_deps` and `directml` sessions."""

from __future__ import annotations

from noxyard.core.files import refuse_characters
from noxyard.core.pipelines import pipeline
from noxyard.core.plan import Plan
from noxyard.core.references import EXIT_CODE, LOG, OUT, UV, Arg, Checkout, Ref, script
from noxyard.core.settings import TEST_FILTER, VERSION, Location, Recorded, Settings
from noxyard.core.steps import Needs, Step, call
from noxyard.genai import checkout as genai
from noxyard.genai.checkout import PACKAGES, pinned_version, stage_packages
from noxyard.ml import gtest

# These override the user's values, which could hide cases from the log or leave some out.
_EVERY_CASE = {"GTEST_BRIEF": "0", "GTEST_TOTAL_SHARDS": "1", "GTEST_SHARD_INDEX": "0"}


class NugetPackage(Settings):
    version: str = ""
    """The package's version. The default is the one that the checkout pins."""
    url: Location = Location("")
    """The URL or path of the package, which may hold `{version}`. The default is Microsoft's."""
    sha256: str = ""
    """Its SHA-256. The default is the one that the first download records in noxyard.lock."""


class DirectML(Settings, table="directml"):
    """The `directml_deps` and `directml` sessions."""

    ort: NugetPackage = NugetPackage()
    """The package with ONNX Runtime's DirectML build."""
    dml: NugetPackage = NugetPackage()
    """The package with DirectML."""
    d3d12: NugetPackage = NugetPackage()
    """The package with the Direct3D 12 Agility SDK."""
    python: str = "3.11"
    """The Python that the wheel is built for and imported in: a version or a path."""
    cmake_args: tuple[str, ...] = ()
    """More arguments for CMake's configure step, such as `-DUSE_GUIDANCE=ON`."""
    build_args: tuple[str, ...] = ()
    """More arguments for build.py, in a checkout that has no presets, such as `--use_guidance`."""
    test_filter: str = "*"
    """The `--gtest_filter` of unit_tests.exe. Other programs get only the part after `-`."""

    _recorded = Recorded(texts={"python": VERSION, "test_filter": TEST_FILTER})


@pipeline(DirectML())
def directml_deps(plan: Plan, cfg: DirectML) -> None:
    """Download ONNX Runtime, DirectML and D3D12, and stage their libraries and headers."""
    source = plan.checkout(genai.GENAI) if plan.has_checkout(genai.GENAI) else None
    plan.artifact("directml-deps", _ort_home(plan, cfg, source))


@pipeline(DirectML())
def directml(plan: Plan, cfg: DirectML) -> None:
    """Build onnxruntime-genai for DirectML, run its tests and generate tokens."""
    source = plan.checkout(genai.GENAI).writable("build")  # The preset builds inside it.
    refuse_characters(";", "CMake would split it there", source.path, plan.inputs.workdir)
    genai.check_machine(plan, source, cfg.cmake_args)
    ort_home = _ort_home(plan, cfg, source)
    windows = Needs(system="windows")
    with_cmake = Needs(system="windows", tools=("cmake",))

    # This cannot be a cached environment: the build runs pip in it, and the wheel is installed
    # there.
    venv = plan.state("genai") / "python"
    python = venv / "Scripts/python.exe"
    common = [(source / name).only() for name in genai.build_requirements(source)]
    if genai.uses_build_py(source):
        commands = genai.with_build_py(source, python, ort_home, cfg.cmake_args, cfg.build_args)
    else:
        commands = genai.with_presets(source, python, ort_home, cfg.cmake_args)
        if cfg.build_args:
            plan.note("directml.build_args is not used: this checkout builds through its presets.")
    tree = commands.tree

    def install(name: str, *args: Arg, after: Step) -> Step:
        argv = (UV, "pip", "install", "--python", python, *args)
        return plan.run(name, *argv, after=[after], needs=windows)

    installed = plan.run(
        "python",
        *(UV, "venv", "--no-project", "--clear", "--seed", "--python", cfg.python, venv),
        reads=common,
        needs=windows,
    )
    for name, file in zip(("requirements", "build-requirements"), common, strict=False):
        installed = install(name, "-r", file, after=installed)

    build = plan.run(
        "configure",
        *commands.configure,
        cwd=source,
        check=call(genai.for_directml, tree),
        recheck=call(genai.not_configured, tree, ort_home),
        after=[installed],
        needs=with_cmake,
        hints=genai.HINTS,
    )
    for name, argv in commands.builds.items():
        build = plan.run(
            name,
            *argv,
            cwd=source,
            reads=[venv, ort_home],
            recheck=call(genai.not_built, tree),
            after=[build],
            needs=with_cmake,
            timeout_s=6 * 3600,
            hints=genai.HINTS,
            first_error=r": (fatal )?error [A-Z]+\d+",
        )
    others = genai.other_test_programs(source)
    built = plan.call("collect", genai.collect, tree, ort_home, others, reads=[venv], after=[build])

    runtime = plan.call("runtime", genai.package_runtime, ort_home / "lib").out
    installed = install("onnx", "onnx", after=built)
    wheel = built.out.one("*.whl")
    installed = install("wheel", "--no-deps", "--reinstall", wheel, after=installed)
    isolated = (python, "-I", "-Xutf8")
    program = (
        "import sys; sys.path.insert(0, sys.argv[1]);"
        " import onnxruntime_genai; print(onnxruntime_genai.__file__)"
    )
    imported = plan.run(
        "import", *isolated, "-c", program, runtime, after=[installed], needs=windows
    )

    plan.call("files", genai.list_files, tree, after=[built], always=True, remember=False)
    # A filter that chooses cases of one program would leave the others with none.
    excluded = cfg.test_filter.partition("-")[2]
    tests = {"test": (genai.TEST_PROGRAM, cfg.test_filter)}
    tests |= {f"test:{name.removesuffix('.exe')}": (name, f"*-{excluded}") for name in others}
    for name, (file_name, cases) in tests.items():
        plan.run(
            name,
            built.out / "tests" / file_name,
            cwd=source,
            env={"GTEST_FILTER": cases, **_EVERY_CASE},
            check=call(gtest.judge, LOG, EXIT_CODE),
            remember=False,  # The result depends on the GPU and its driver, which no key covers.
            needs=windows,
        )
    plan.run(
        "generate",
        *(*isolated, script("genai/generate.py"), "--provider", "dml", "--runtime", runtime),
        *("--output", OUT / "tokens.json"),
        check=call(genai.judge_generation, OUT / "tokens.json", "DirectML"),
        after=[imported],
        remember=False,
        needs=windows,
        hints=genai.GENERATION_HINTS,
    )
    plan.note(
        "A pass shows that the build passes its test programs, and that its wheel generates the"
        " right tokens from a tiny model on DirectML. The Phi-2 cases are off unless"
        " directml.cmake_args sets TEST_PHI2, and no Python test runs."
    )
    if cfg.test_filter != "*":
        plan.note(f"Only the cases of {genai.TEST_PROGRAM} that fit {cfg.test_filter} are run.")


def _ort_home(plan: Plan, cfg: DirectML, source: Checkout | None) -> Ref:
    archives, origins = {}, []
    for key, package in PACKAGES.items():
        chosen: NugetPackage = getattr(cfg, key)
        pinned = pinned_version(source, key) if source else ""
        version = chosen.version or pinned or package.original_version
        url = chosen.url.replace("{version}", version) or package.url(version)
        file = "" if url.endswith((".zip", ".nupkg")) else f"{key}-{version}.zip"
        archives[key] = plan.download(f"download:{key}", url, file=file, sha256=chosen.sha256)
        known = not chosen.url or "{version}" in chosen.url
        origin = f"{package.name} {version if known else f'from directml.{key}.url'}"
        if pinned:
            as_pinned = known and version == pinned
            origin += " (the checkout's pin)" if as_pinned else f" (the checkout pins {pinned})"
        origins.append(origin)
    plan.note(f"The packages are {', '.join(origins)}.")
    return plan.call("stage", stage_packages, archives).out
