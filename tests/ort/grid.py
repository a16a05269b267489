"""Runs the lite sessions on each release in noxyard's table, and prints the grid in Markdown.

    python -m tests.ort.grid FOLDER [--releases 1.21 1.32] [--sessions smoke 'llama2(int4)']

One session runs at a time. FOLDER keeps each result, so a second call runs only the cells that
have not passed. The converted models are removed after each cell.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import platformdirs

from noxyard.core.files import write_json
from noxyard.ort import releases
from tests.support.yard import Yard

LLAMA = tuple(f"llama2({precision})" for precision in ("fp32", "fp16", "int4"))
SESSIONS = ("smoke", "whisper", *LLAMA, "stable_diffusion", "migraphx_bench")

NOXFILE = """
    from pathlib import Path
    import noxyard
    from noxyard.core.settings import Image
    from noxyard.ort.model_tools import install_for_models
    from noxyard import OUT, pipeline

    @pipeline()
    def tiny(plan):
        python = install_for_models(plan, Image(), "cpu").without_wheel
        made = python.run("tiny", Path({program!r}), OUT)
        plan.artifact("tiny", made.out)

    noxyard.register(tiny, "smoke", "whisper", "llama2", "stable_diffusion", "migraphx_bench")
""".format(program=str(Path(__file__).parent / "models/tiny_llama.py"))


def make_tiny_llama(yard):
    """Give `yard` the model sessions, and return the folder of a seeded two-layer Llama."""
    yard.write("noxfile.py", NOXFILE)
    yard.passes("tiny")
    return yard.artifact("tiny")


def run_cell(yard, version, session, *options):
    """Run one lite session on one published release, with no checkout."""
    # Each release gets a history of its own, or a slower one would fail as a regression.
    history = yard.folder / "bench" / str(version)
    shutil.rmtree(history, ignore_errors=True)
    options += ("--set", f"bench.results={history}") if session == "migraphx_bench" else ()
    return yard.nox(session, "--profile", "lite", "--wheel", f"pypi:{version}", *options)


def markdown(results):
    """`tiny` stands for a pass on the two-layer Llama, where the default model has not run."""

    def cell(version, session):
        for model, word in (("default", "passed"), ("tiny", "tiny")):
            if found := results.get(f"{version} {session} {model}"):
                return word if found["passed"] else "FAILED"
        return "not run"

    rows = [["Release", *(f"`{each}`" for each in SESSIONS)], ["---"] * (len(SESSIONS) + 1)]
    for row in releases.RELEASES:
        rows.append([str(row.version), *(cell(row.version, each) for each in SESSIONS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    versions = {"{}.{}".format(*row.minor): row.version for row in releases.RELEASES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the results, the logs and the runs")
    parser.add_argument("--releases", nargs="+", choices=versions, default=versions)
    parser.add_argument("--sessions", nargs="*", choices=SESSIONS, default=SESSIONS)
    parser.add_argument("--tiny-llama", action="store_true", help="in place of the default model")
    parser.add_argument("--cache-dir", type=Path, default=platformdirs.user_cache_path("noxyard"))
    args = parser.parse_args()

    yard = Yard(args.folder.absolute(), args.cache_dir.absolute())
    kept = yard.folder / "results"
    kept.mkdir(exist_ok=True)
    tiny = ("--set", f"llama2.model={make_tiny_llama(yard)}") if args.tiny_llama else ()

    def results():
        return {each.stem: json.loads(each.read_bytes()) for each in kept.glob("*.json")}

    for version in map(versions.get, args.releases):
        for session in args.sessions:
            options = tiny if session in LLAMA else ()
            name = f"{version} {session} {'tiny' if options else 'default'}"
            if results().get(name, {}).get("passed"):
                continue
            started = time.monotonic()
            result = run_cell(yard, version, session, *options)
            outcome = {"passed": result.code == 0, "seconds": round(time.monotonic() - started)}
            (kept / f"{name}.log").write_text(result.output, encoding="utf-8")
            write_json(kept / f"{name}.json", outcome)
            print(name, outcome, flush=True)
            for model in list(yard.workdir.rglob("*.onnx*")):
                model.unlink()

    print(markdown(results()))
    return 0 if all(each["passed"] for each in results().values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
