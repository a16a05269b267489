"""Every session. `nox -l` describes them, and `nox -s NAME -- --help` shows one's settings."""

import nox

import noxyard

noxyard.register("build_wheel_cuda", "build_wheel_cpu", "ort_build", "ort_tests", "smoke")
noxyard.register("triage", "run_model", "compare", "bisect", "reproduce")
noxyard.register("whisper", "llama2", "stable_diffusion")
noxyard.register("webgpu_native", "directml_deps", "directml")
noxyard.register("migraphx_bench", "bench_report")
noxyard.register("package_matrix", "package", "release_check", "publish")
noxyard.register("ci", "ci_check")
noxyard.register("doctor", "runs", "clean")

# The rest is for work on noxyard itself.
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"


def install(session: nox.Session, *groups: str, options: tuple[str, ...] = ()) -> None:
    project = nox.project.load_toml("pyproject.toml")
    session.install(*options, "-e", ".", *nox.project.dependency_groups(project, *groups))
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # Or every nox call compiles all of its imports.


@nox.session(default=False)
def tests(session: nox.Session) -> None:
    """Run the quick tests; with `-- --slow`, the real runs."""
    install(session, "test")
    session.run("pytest", "-q", "--numprocesses=auto", "--maxprocesses=4", *session.posargs)


@nox.session(default=False, venv_backend="uv")
def tests_lowest(session: nox.Session) -> None:
    """Run the quick tests at the lowest versions that pyproject.toml allows."""
    install(session, "test", options=("--resolution=lowest-direct", "--upgrade"))
    session.run("pytest", "-q", "--numprocesses=auto", "--maxprocesses=4", *session.posargs)


@nox.session(default=False)
def lint(session: nox.Session) -> None:
    """Check style, types and the import contract."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(default=False)
def docs(session: nox.Session) -> None:
    """Write the generated part of docs/settings.md."""
    install(session)
    session.run("python", "-m", "noxyard.cli.help", "docs/settings.md")


@nox.session(default=False)
def lock(session: nox.Session) -> None:
    """Write the locks that CI jobs install from; `-- --upgrade` for newer versions."""
    install(session)
    session.run("python", ".ci/relock.py", *session.posargs)
    session.notify("ci", [])  # It copies the installer's lock.


@nox.session(default=False)
def perf(session: nox.Session) -> None:
    """Measure noxyard beside its peers."""
    install(session, "test")
    session.install("pip")
    session.run("python", "-m", "perf", *session.posargs)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Break 200 runs at random moments; `-- RUNS SEED` for others. Needs root and dockerd."""
    install(session, "test")
    env = dict(zip(("SOAK_RUNS", "SOAK_SEED"), session.posargs or ["200"], strict=False))
    session.run("pytest", "-q", "--slow", "tests/soak", env={**env, "CI": "true"})


# Azure's hosted Macs are Intel's, for which ONNX Runtime has no current wheel.
MACS = noxyard.Pool(github=["macos-15"], azure="macos-arm64")


def quick_job(name: str, session: str, pool: str | noxyard.Pool, python: str = "") -> noxyard.Job:
    # The tests that need a Docker engine or the real source are for .ci/run, which sets those up.
    without = ["--without", "all"]
    return noxyard.Job(name, session, pool=pool, arguments=without, reports=False, python=python)


def jobs_on(system: str, pool: str | noxyard.Pool, *more: str) -> list[noxyard.Job]:
    lite = ["smoke", "whisper", "llama2", "stable_diffusion", "migraphx_bench", *more]
    return [
        quick_job(f"tests_{system}", "tests", pool),
        noxyard.Job(f"lite_{system}", lite, pool=pool, profile="lite", wheel="pypi"),
    ]


noxyard.add_workflow(
    noxyard.Workflow(
        "noxyard",
        push=noxyard.Trigger(branches=["main"]),
        pull_request=noxyard.Trigger(),
        concurrency="${{ github.workflow }}-${{ github.head_ref || github.run_id }}",
        folders={"github": ".github/workflows"},
        jobs=[
            noxyard.Job("lint", "lint", pool="ubuntu-24.04", reports=False),
            quick_job("tests_lowest", "tests_lowest", "ubuntu-24.04", python="3.10"),
            *jobs_on("linux", "ubuntu-24.04", "webgpu_native"),
            *jobs_on("macos", MACS),
            *jobs_on("windows", "windows-2022"),
        ],
    )
)
