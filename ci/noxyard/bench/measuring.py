"""The part of the plan that measures: with our own scripts, or with a team's."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from noxyard.bench import checks, team
from noxyard.bench.history import ResultName
from noxyard.bench.settings import Bench, git_url, model_names
from noxyard.config.settings import Image
from noxyard.errors import NoxyardError
from noxyard.ort.launcher import PROVIDERS, Launcher
from noxyard.ort.models import model
from noxyard.ort.models import python as ort
from noxyard.plan import (
    EXIT_CODE,
    LOG,
    OUT,
    Arg,
    Environment,
    Needs,
    Plan,
    Ref,
    Secret,
    Step,
    StepOptions,
    call,
    script,
)
from noxyard.util import shipped

# The newest comes last. AMD has a wheel of ONNX Runtime 1.23.2 for the Python of each.
_BASES = {
    "7.2.1": "rocm/pytorch:rocm7.2.1_ubuntu24.04_py3.12_pytorch_release_2.9.1",
    "7.2.4": "rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0",
}
_ORIGINAL_BASE = "rocm/pytorch:rocm{}_ubuntu20.04_py3.7_pytorch_1.10.0"
_PROVIDERS = {**PROVIDERS, "migraphx": "MIGraphXExecutionProvider", "rocm": "ROCMExecutionProvider"}
# MIGraphX does its own fusing, and cannot take ONNX Runtime's fused operators.
_UNFUSED = (
    *("--disable_gelu", "--disable_layer_norm", "--disable_attention", "--disable_skip_layer_norm"),
    *("--disable_embed_layer_norm", "--disable_bias_skip_layer_norm", "--disable_bias_gelu"),
)


def own_benchmark(plan: Plan, cfg: Bench) -> list[Step]:
    """ONNX Runtime's benchmark on each provider, then MIGraphX alone."""
    if plan.profile == "full":
        image = _daily_image(plan, cfg, Image(dockerfile=shipped.dockerfile("migraphx")))
        launcher = Launcher(environment=Environment(plan, image, ()), provider="")
        options = _on_the_gpu(cfg, results=OUT, scripts=script("bench"))
    else:
        launcher = ort.python(plan, Image(), "cuda" if "cuda" in cfg.providers else "cpu")
        options = _measurement(cfg)

    names = model_names(cfg.models)
    weights: list[Arg] = []
    for name, location in zip(names, cfg.models, strict=True):
        weights += ["--weights", name, model.fetch(plan, f"model:{name}", location)]
    grid = checks.Grid(names, cfg.batch_sizes, cfg.sequence_lengths)
    exports = plan.state("bench-onnx")
    cases: list[Arg] = ["--models", *names, "--batch_sizes", *cfg.batch_sizes]
    cases += ["--sequence_lengths", *cfg.sequence_lengths, "--test_times", cfg.test_times]
    cases += ["--onnx_dir", exports]

    steps: list[Step] = []
    for provider in cfg.providers:
        device = ["--use_gpu", "--precision", cfg.precision] if provider != "cpu" else []
        step = dataclasses.replace(launcher, provider=_PROVIDERS[provider]).tool(
            f"benchmark:{provider}",
            script("bench/measure.py"),
            *("--versions", OUT / checks.VERSIONS, "--load", OUT / checks.LOAD, *weights),
            *("--", *cases, "--overwrite"),
            *("--provider", provider, *device, *(_UNFUSED if provider == "migraphx" else ())),
            *("--num_threads", cfg.threads, "--detail_csv", OUT / checks.DETAIL),
            on_provider=True,
            **options
            | StepOptions(
                check=call(checks.measured, OUT, grid, _PROVIDERS[provider]), after=steps[-1:]
            ),
        )
        steps.append(step)
    if cfg.standalone:
        step = launcher.environment.run(
            "benchmark:standalone",
            script("bench/standalone.py"),
            *(*cases, "--precision", cfg.precision, "--output", OUT / "standalone.json"),
            *("--load", OUT / checks.LOAD),
            **options | StepOptions(check=call(checks.standalone, OUT, grid), after=steps[-1:]),
        )
        steps.append(step)
    return steps


def team_benchmark(plan: Plan, cfg: Bench, token: Secret) -> list[Step]:
    """The script repository's benchmark, in its own image."""
    scripts, folder = _scripts(plan, cfg), cfg.script_repo.path
    if folder and not cfg.script_ref and not (folder / "HEAD").is_file():  # Not a bare repository.
        if not folder.is_dir():
            plan.lack(f"{folder} is not a folder.", "Check bench.script_repo.")
        staged = plan.call("scripts", team.stage, plan.folder(folder), scripts, remember=False)
    else:
        source = (git_url(cfg, "script_repo"), cfg.script_ref, token)
        clone = plan.state("bench-clone", source[0])
        needs = Needs(tools=("git",))
        staged = plan.call(
            "scripts",
            team.fetch,
            *source,
            clone,
            scripts,
            remember=False,
            publishes=False,
            needs=needs,
        )
    image = _daily_image(plan, cfg, Image(), staged.out)

    raw = plan.folder(_result_path(plan, cfg), writable=True)
    options = _measurement(cfg) | StepOptions(after=[staged, image])
    old = plan.call("earlier-output", team.mark_old, raw, **options)
    timed = plan.run(
        "benchmark",
        *("/bin/bash", script("bench/watched.sh"), OUT / checks.LOAD),
        *("/bin/bash", "ort_benchmark.sh"),
        image=image,
        **_on_the_gpu(cfg, results=raw, scripts=scripts)
        | StepOptions(
            cwd=scripts / "scripts",
            check=call(team.collect, OUT, raw, LOG, EXIT_CODE, cfg.script_statuses),
            after=[old],
        ),
    )
    return [staged, timed]


def team_reports(plan: Plan, cfg: Bench, stored: Step) -> tuple[Step, team.Reports]:
    """Run a team's two report scripts. With a result repository, the push runs the second."""
    scripts = _scripts(plan, cfg)
    kept = _result_path(plan, cfg) / ("unpushed" if cfg.result_repo else "comparison-results")
    folder, needs = plan.folder(kept, writable=True), Needs(tools=(cfg.script_python,))
    step = plan.run(
        "team-report",
        *(cfg.script_python, scripts / team.DETAIL_REPORT),
        *("-i", plan["benchmark"].out.one(team.RAW)),
        *("-o", OUT / ResultName.at(plan.facts.now).file(".csv")),
        check=call(team.keep_report, OUT, folder),
        after=[stored],
        remember=False,
        needs=needs,
    )
    compare = (cfg.script_python, scripts / team.COMPARE, "-b")
    if not cfg.result_repo:
        step = plan.run("team-compare", *compare, folder, cwd=folder, after=[step], remember=False)
    return step, team.Reports(folder, compare)


def results_folder(plan: Plan, cfg: Bench) -> Path:
    return cfg.results or plan.inputs.workdir / "bench-results"


def _result_path(plan: Plan, cfg: Bench) -> Path:
    path = cfg.result_path or plan.inputs.workdir / "bench-raw"
    results = results_folder(plan, cfg).resolve()
    if results in (path.resolve() / each for each in ("", "unpushed", "comparison-results")):
        raise NoxyardError(
            f"The history would share {results} with the files of bench.script_repo.",
            "Give bench.results a folder of its own.",
        )
    return path


def _scripts(plan: Plan, cfg: Bench) -> Ref:
    return plan.state("bench-scripts", str(cfg.script_repo), cfg.script_ref)


def _daily_image(plan: Plan, cfg: Bench, image: Image, scripts: Ref | None = None) -> Step | None:
    plan.note("The ONNX Runtime of the image is measured, and not --wheel or a checkout.")
    base = cfg.base_image or _base(plan, cfg.rocm_version, own=scripts is None)
    return plan.image(
        "image",
        dataclasses.replace(image, base=base, build_args=cfg.build_args),
        dockerfile=scripts / team.DOCKERFILE if scripts else None,
        context=scripts / "dockerfiles" if scripts else None,
        tag=f"migraphx-ort:{plan.facts.now:%Y%m%d}",
        no_cache=True,
        keep=cfg.keep_images,
    )


def _base(plan: Plan, version: str, *, own: bool) -> str:
    """The base image of a ROCm release, for our `own` Dockerfile or for a team's."""
    version = version or (list(_BASES)[-1] if own else "5.2")
    if own and version not in _BASES and plan.runner == "docker":
        plan.lack(
            f"noxyard's Dockerfile has no base for ROCm {version}.",
            f"Set bench.rocm_version to {' or '.join(_BASES)}, or bench.base_image to an image with"
            " ROCm 6 or later. ROCm 5 needs a Dockerfile of your own, in bench.script_repo.",
        )
    return _BASES.get(version) or _ORIGINAL_BASE.format(version)


def _measurement(cfg: Bench) -> StepOptions:
    return StepOptions(remember=False, exclusive="benchmark", timeout_s=cfg.timeout_s)


def _on_the_gpu(cfg: Bench, *, results: Ref, scripts: Ref) -> StepOptions:
    return _measurement(cfg) | StepOptions(
        env={"TZ": "America/New_York", "TARGET": "gpu", "TEST_RESULTDIR": results},
        mounts={"/test-results": results, "/src": scripts},
        needs=Needs(
            devices=cfg.devices, groups=cfg.groups, network="host", online=True, image_user=True
        ),
    )
