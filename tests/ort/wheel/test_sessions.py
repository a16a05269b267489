"""Every form of `--wheel`, and `smoke`, through real nox calls."""

import hashlib
import json
import os
import zipfile

import pytest

from noxyard.core.environments.indexes import Indexes
from noxyard.ort import model_tools, releases
from noxyard.ort.runtime import same_as_numpy
from noxyard.pipelines.smoke import smoke
from noxyard.pipelines.whisper import whisper
from tests.ort import standins
from tests.ort.planning import plan_of
from tests.support import packages
from tests.transfer.servers import serving

PUBLISHER = """
    from pathlib import Path

    import noxyard
    from noxyard import pipeline
    from noxyard.core.references import input_ref

    @pipeline()
    def drop(plan):
        plan.artifact("drop-ort-linux-cpu", input_ref(Path("dist")))

    noxyard.register(drop, "smoke")
"""


@pytest.fixture
def file(yard):
    standins.wheel(yard.folder / "dist", tag="cp311-cp311-win32")
    return standins.wheel(yard.folder / "dist")


@pytest.fixture
def zipped(yard, file):
    with zipfile.ZipFile(yard.folder / "drop.zip", "w") as archive:
        for each in file.parent.iterdir():
            archive.write(each, f"drop-ort-linux-cpu/{each.name}")
    return yard.folder / "drop.zip"


def assert_takes(yard, file, reference, origin, *options):
    given = ("--wheel", reference) if reference else ()
    yard.passes("smoke", *given, "--only", "wheel", *options)
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    summary = yard.steps("smoke")["wheel"]["verdict"]["summary"]
    assert summary.startswith(f"{file.name}, SHA-256 {sha256}, ")
    assert origin in summary


def test_a_file_a_folder_and_a_zip(yard, file, zipped):
    assert_takes(yard, file, f"dist/{file.name}", "dist")
    assert_takes(yard, file, "dist", "dist")
    assert_takes(yard, file, "drop.zip", "drop.zip")


def test_an_earlier_run(yard, file):
    yard.write("noxfile.py", PUBLISHER)
    yard.passes("drop")
    run = yard.record("drop")["id"]
    assert_takes(yard, file, f"run:{run}", f"from run {run}")


BUILD_PY = """
    import pathlib, shutil, sys
    dist = pathlib.Path(sys.argv[sys.argv.index("--build_dir") + 1], "Release", "dist")
    shutil.copytree(pathlib.Path(__file__).parents[2] / "ready", dist, dirs_exist_ok=True)
"""


@pytest.mark.needs("posix", "cc", "cmake", "ninja")
def test_a_checkout_is_built_and_a_change_to_it_gives_the_new_wheel(yard):
    source = standins.checkout(yard.folder / "ort")
    yard.write("ort/tools/ci_build/build.py", BUILD_PY)
    options = ["--source", source, "--set", "build.deps=system", "--only", "build:*"]
    for change in ("one", "two"):
        file = standins.wheel(source / "ready", files={"onnxruntime/change.txt": change})
        assert_takes(yard, file, None, "built from the checkout", *options)


def publish(desk, *versions):
    """Add releases to an index in the project's folder, and return the options that choose it."""
    for version in versions:
        standins.wheel(desk.folder / "index/onnxruntime", version=version)
    files = desk.folder.glob("index/onnxruntime/*.whl")
    links = "".join(f'<a href="{each.as_uri()}">{each.name}</a>' for each in files)
    index = desk.write("index/onnxruntime/index.html", links).parents[1].as_uri()
    return "--set", f"packages.index_url={index}", "--set", f"packages.extra_index_urls={index}"


def taken(desk, *options):
    outcome = desk.run(smoke, "--only", "wheel*", *options)
    assert outcome.status == "passed", outcome.record
    return outcome["wheel"].verdict.summary


def test_a_published_wheel_comes_from_the_users_index(desk):
    index = publish(desk, "1.24.1", "1.24.2", "1.25.0", "1.26.0.dev1")
    assert "onnxruntime-1.24.1-" in taken(desk, *index, "--wheel", "pypi:1.24.1")
    assert "onnxruntime-1.24.2-" in taken(desk, *index, "--wheel", "pypi:1.24")
    assert "onnxruntime-1.25.0-" in taken(desk, *index, "--wheel", "pypi:latest")
    assert (
        "gave no onnxruntime==1.9.9" in desk.run(smoke, *index, "--wheel=pypi:1.9.9")["wheel"].error
    )

    summary = taken(desk, *publish(desk, "1.99.0"), "--wheel", "pypi:latest")
    assert "onnxruntime-1.99.0-" in summary
    assert "newer than noxyard's table" in summary


@pytest.mark.parametrize(
    ("version", "published"), [("1.24.1", "1.24.1"), ("1.24.0", "1.24.2"), ("1.99.0", "1.25.0")]
)
def test_a_checkouts_unreleased_version_gets_the_nearest_wheel(desk, version, published):
    index = publish(desk, "1.24.1", "1.24.2", "1.25.0")
    source = standins.checkout(desk.folder / "ort", version=version)
    assert f"onnxruntime-{published}-" in taken(desk, *index, "--source", source, "--wheel", "pypi")


@pytest.mark.parametrize("given_in", ["variable", "setting"])
def test_a_published_wheel_is_downloaded_with_the_login_of_its_index(desk, monkeypatch, given_in):
    file = standins.wheel(desk.folder / "served", version="1.24.1")
    with packages.index(file.parent, login="me:open@sesame") as server:
        url = server.url.replace("://", "://me:open%40sesame@")
        variables = {"PIP_INDEX_URL": url} if given_in == "variable" else {}
        packages.only_these_sources(monkeypatch, **variables)
        options = () if variables else ("--set", f"packages.index_url={url}")
        assert file.name in taken(desk, *options, "--wheel", "pypi:1.24.1")
    written = (each for each in desk.folder.rglob("*") if each.is_file())
    assert not [each for each in written if b"sesame" in each.read_bytes()]


@pytest.mark.parametrize(
    "url", ["https://b.test/x.whl", "https://a.test:8443/x.whl", "http://a.test/x.whl", "/x.whl"]
)
def test_the_login_of_an_index_goes_to_no_other_server(url):
    assert Indexes("https://me:sesame@a.test/simple").with_login(url) == url


def test_a_url_whose_token_is_never_shown(yard, file, zipped):
    for served, path in ((file, file.name), (zipped, "artifacts/7")):
        with serving(served.read_bytes()) as server:
            url = f"{server.url.rpartition('/')[0]}/{path}"
            assert_takes(yard, file, f"{url}?sig=hush-hush", url, "--only", "wheel:download")
    kept = [each for each in yard.folder.rglob("*") if each.is_file()]
    assert not [each for each in kept if b"hush-hush" in each.read_bytes()]


@pytest.mark.parametrize("release", [releases.OLDEST, releases.NEWEST], ids=["oldest", "newest"])
def test_the_pins_follow_what_a_zip_behind_a_url_holds(desk, release):
    file = standins.wheel(desk.folder, version=str(release.version))
    with zipfile.ZipFile(desk.folder / "drop.zip", "w") as archive:
        archive.write(file, file.name)
    with serving((desk.folder / "drop.zip").read_bytes()) as server:
        options = ("--profile", "lite", "--wheel", server.url)
        outcome = desk.run(whisper, *options, "--only", "wheel*,pins")
    assert ", ".join(release.pins) in outcome["pins"].verdict.summary
    (pins,) = desk.folder.parent.rglob(model_tools.PINS_FILE)
    assert pins.read_text().splitlines() == list(model_tools.lite_pins(release.version))
    assert (
        "pins"
        in plan_of(whisper, desk.folder, profile="lite", wheel=server.url)["environment"].uses
    )


@pytest.mark.parametrize(("difference", "passes"), [(5e-7, True), (2e-4, False), ("NaN", False)])
def test_the_numpy_gate(tmp_path, difference, passes):
    result = {"version": "1.21.0", "largest_difference": float(difference)}
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert same_as_numpy(tmp_path / "result.json").passed == passes


@pytest.mark.slow
@pytest.mark.needs("network")
def test_smoke_passes_on_the_published_wheel(warm_yard):
    warm_yard.passes("smoke")
    steps = warm_yard.steps("smoke")
    said = f"ONNX Runtime {releases.NEWEST.version} agrees with NumPy."
    assert steps["numpy"]["verdict"]["summary"] == said
    assert steps["provider"]["verdict"]["passed"]


@pytest.mark.slow
@pytest.mark.needs("network")
def test_smoke_fails_on_wrong_numbers_and_on_a_requirement_that_is_not_listed(warm_yard):
    wrong = (
        standins.SILENT_FALLBACK
        + """
        def run(self, names, inputs):
            return [[[0.0] * 16] * 2] * 2
    """
    )
    files = {"onnxruntime/__init__.py": wrong}
    unlisted = standins.wheel(warm_yard.folder / "unlisted", files=files)
    assert "does not list as required" in warm_yard.fails("smoke", "--wheel", unlisted).output

    metadata = "Metadata-Version: 2.1\nName: onnxruntime\nVersion: 1.21.0\nRequires-Dist: numpy\n"
    files["onnxruntime-1.21.0.dist-info/METADATA"] = metadata
    listed = standins.wheel(warm_yard.folder / "listed", files=files)
    assert "differs from NumPy" in warm_yard.fails("smoke", "--wheel", listed).output


@pytest.mark.slow
@pytest.mark.needs("network", "posix")
def test_the_real_cuda_wheel_falls_back_silently_and_smoke_says_so(warm_yard):
    nvidia_smi = warm_yard.write("bin/nvidia-smi", "#!/bin/sh\necho 'A10, 23028, 580.65, 8.6'\n")
    nvidia_smi.chmod(0o755)
    env = {"PATH": f"{nvidia_smi.parent}:{os.environ['PATH']}"}
    for _ in range(2):  # The second time too, since the user may have mended the libraries.
        result = warm_yard.fails("smoke", "--set", "smoke.provider=cuda", env=env)
        statuses = warm_yard.statuses("smoke")
        assert (statuses["run"], statuses["provider"]) == ("ran", "failed")
    assert "was asked for, but CPUExecutionProvider ran" in result.output
