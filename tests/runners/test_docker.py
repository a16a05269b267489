"""The Docker runner, on a real engine."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import uuid

import psutil
import pytest

from noxyard import OUT, Image, Needs, Secret, pipeline
from noxyard.core.runners.containers import RUN_LABEL
from tests.support.desk import eventually

pytestmark = pytest.mark.needs("docker", "posix")

BASE = "debian:bookworm-slim"
SLEEPER = f"""
import noxyard

@noxyard.pipeline(runner="docker")
def job(plan):
    image = plan.image("image", noxyard.Image(name="{BASE}"))
    here = plan.folder(plan.inputs.root, writable=True)
    script = 'touch "$0/up"; until [ -e "$0/go" ]; do sleep 0.1; done'
    plan.run("slow", "sh", "-c", script, here, image=image)

noxyard.register(job)
"""


@pytest.fixture(scope="module")
def engine():
    import docker

    client = docker.from_env()
    yield client
    client.close()


@pytest.fixture
def name(engine):
    """A name of this test's own for Dockerfiles, and so for images."""
    name = f"t{uuid.uuid4().hex[:10]}"
    yield name
    # Not images.list(), which fails on an image that another test removes meanwhile.
    for image in engine.api.images():
        for tag in (each for each in image["RepoTags"] or () if name in each):
            engine.images.remove(tag, force=True)


def containers(engine, run_id):
    return engine.api.containers(all=True, filters={"label": f"{RUN_LABEL}={run_id}"})


def in_container(desk, *argv, image=None, options=(), **step_options):
    @pipeline(runner="docker")
    def job(plan):
        made = plan.image("image", image or Image(name=BASE))
        plan.run("step", *argv, image=made, **step_options)

    return desk.run(job, *options)


def test_a_step_gets_what_it_declares_and_no_more(desk, engine, monkeypatch):
    monkeypatch.setenv("UNDECLARED", "x")
    monkeypatch.setenv("KEY", "k3y-of-the-test")
    file = desk.write("a b:c/in.txt", "text\n")
    script = """cat "$0"; echo x >>"$0" 2>/dev/null || echo read-only; id -u; ls /dev/full
        echo "${UNDECLARED:-unset} ${#KEY}"; df -BM --output=size /dev/shm | tail -1; echo 2 >&2"""
    needs = Needs(shm_gib=0.25, devices=("/dev/full",), groups=("video",))
    outcome = in_container(
        desk, "sh", "-c", script, file, needs=needs, env={"KEY": Secret("KEY")}, stdout="said"
    )
    said = next(desk.workdir.glob("steps/step/*/said"))
    words = said.read_text().split()
    assert words[:2] + words[3:] == ["text", "read-only", "/dev/full", "unset", "15", "256M"]
    assert "2" in outcome.log("step").split()
    assert said.stat().st_uid == os.getuid()
    assert containers(engine, outcome.record.id) == []


def test_a_models_links_into_the_hubs_cache_are_followed(desk):
    desk.write("hub/blobs/abc", "weights")
    snapshot = desk.folder / "hub/snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model").symlink_to("../../blobs/abc")
    assert in_container(desk, "sh", "-c", 'cat "$0/model"', snapshot).log("step") == "weights"


def test_an_image_is_built_only_when_its_content_changed(desk, name):
    dockerfile = desk.write(
        f"image/{name}.Dockerfile", "ARG BASE_IMAGE\nFROM $BASE_IMAGE\nCOPY . /c\n"
    )
    desk.write("image/.dockerignore", "*\n!**/keep.txt\n")
    kept = desk.write("image/deep/keep.txt", "1")

    def run():
        return in_container(
            desk, "find", "/c", "-type", "f", image=Image(dockerfile=dockerfile, base=BASE)
        )

    first = run()
    assert (first.ran, first.log("step")) == (["image", "step"], "/c/deep/keep.txt\n")
    assert "COPY . /c" in first.log("image")
    desk.write("image/ignored.txt", "")
    assert run().ran == []
    kept.write_text("2")
    assert run().ran == ["image", "step"]


def test_planted_secrets_reach_no_image_and_no_argument_list(desk, engine, name, monkeypatch):
    planted = {
        "KEY": "planted-declared",
        "HF_TOKEN": "planted-token",
        "HTTPS_PROXY": "http://me:planted-proxy@127.0.0.1:9",
        "PIP_INDEX_URL": "http://me:planted-index@127.0.0.1:9/simple",
    }
    for variable, value in planted.items():
        monkeypatch.setenv(variable, value)
    text = f'FROM {BASE}\nARG WORD\nRUN test -n "$HTTPS_PROXY" && echo "$WORD-layer" >/word\n'
    dockerfile = desk.write(f"image/{name}.Dockerfile", text)
    image = Image(dockerfile=dockerfile, build_args={"WORD": "plain"})
    script = 'test -n "$KEY" && cat /proc/[0-9]*/cmdline'
    outcome = in_container(
        desk, "sh", "-c", script, image=image, env={"KEY": Secret("KEY")}, stdout="said"
    )
    assert "cmdline" in outcome.log("step")
    assert "***" not in outcome.log("step")

    [built] = engine.images.list(f"noxyard/{name}")
    saved = b"".join(built.save())
    assert b"WORD=plain" in saved
    assert b"plain-layer" in saved
    assert b"planted-" not in saved


@pytest.mark.parametrize(
    "argument",
    [("INDEX", "http://me:planted-index@127.0.0.1:9"), ("FEED_TOKEN", "planted-token")],
)
def test_a_build_argument_with_a_secret_is_refused(desk, name, argument):
    dockerfile = desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\n")
    outcome = in_container(
        desk, "true", image=Image(dockerfile=dockerfile, build_args=dict([argument]))
    )
    assert (outcome.status, outcome.ran) == ("failed", [])
    assert f"The build argument {argument[0]} holds a secret" in outcome.record.error


def test_an_error_inside_the_build_stream_fails_the_step(desk, name):
    dockerfile = desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\nRUN echo because; exit 7\n")
    outcome = in_container(desk, "true", image=Image(dockerfile=dockerfile))
    assert outcome.statuses == {"image": "failed", "step": "blocked"}
    assert "7" in outcome["image"].error
    assert "because\n" in outcome.log("image")


def test_another_architectures_image_is_refused_before_a_step_runs(desk, engine, name):
    config = {"architecture": "s390x", "os": "linux", "rootfs": {"type": "layers", "diff_ids": []}}
    files = {
        "c.json": config,
        "manifest.json": [{"Config": "c.json", "RepoTags": [f"{name}:latest"], "Layers": []}],
    }
    saved = io.BytesIO()
    with tarfile.open(fileobj=saved, mode="w") as tar:
        for file, value in files.items():
            info = tarfile.TarInfo(file)
            info.size = len(data := json.dumps(value).encode())
            tar.addfile(info, io.BytesIO(data))
    engine.images.load(saved.getvalue())
    outcome = in_container(desk, "true", image=Image(name=name))
    assert "is for s390x" in outcome["image"].error
    assert outcome["step"].status == "blocked"


def test_out_of_memory_killed_and_timed_out_are_three_messages(desk, engine):
    hungry = in_container(desk, "tail", "/dev/zero", options=["--set", "docker.memory_gib=0.03"])
    killed = in_container(desk, "sh", "-c", "sh -c 'kill -9 $$'; exit $?")
    slow = in_container(desk, "sleep", "600", timeout_s=1)
    assert "ran out of memory" in hungry["step"].error
    assert "killed by SIGKILL" in killed["step"].error
    assert "timed out" in slow["step"].error
    assert containers(engine, slow.record.id) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, 9])
def test_no_container_outlives_a_stopped_run_or_the_run_after_a_killed_one(yard, engine, number):
    yard.write("noxfile.py", SLEEPER)
    with yard.start("job") as process:
        eventually((yard.folder / "up").exists)
        run_id = yard.record("job")["id"]
        process.send_signal(number)
        process.communicate()
    if number == 9:
        assert len(containers(engine, run_id)) == 1
        yard.write("noxfile.py", SLEEPER.replace("until", "true || until"))
        yard.passes("job", "--workdir", "another")
    assert containers(engine, run_id) == []


def test_a_cancelled_build_leaves_no_process(desk, name):
    desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\nRUN sleep 600; echo {name}-up\n")
    desk.write(
        "noxfile.py",
        SLEEPER.replace(
            f'name="{BASE}"', f'dockerfile=plan.inputs.root / "image/{name}.Dockerfile"'
        ),
    )

    def building():
        commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        return any(f"{name}-up" in word for command in commands for word in command)

    with desk.start("job") as process:
        eventually(building)
        process.terminate()
        process.communicate()
    assert desk.statuses("job")["image"] == "cancelled"
    eventually(lambda: not building())


@pytest.mark.needs("unshare", "root")
def test_an_engine_that_cannot_see_the_folders_is_found_in_preflight(yard, tmp_path):
    """A private mount is what a sibling container's folders are to the engine."""
    yard.write("noxfile.py", SLEEPER)
    (private := tmp_path / "private").mkdir()
    script = 'mount -t tmpfs none "$1" && "$0" -m nox -s job -- --workdir "$1/w" --cache-dir "$1/c"'
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", script, sys.executable, private],
        cwd=yard.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "cannot mount it" in done.stdout
    assert "==> slow" not in done.stdout


@pytest.mark.needs("root")
def test_the_caller_owns_what_a_container_wrote(desk, monkeypatch):
    from noxyard.core.actions import process

    monkeypatch.setattr(process, "container_user", lambda plan: "4321:4321")
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    assert in_container(desk, "id", "-u").log("step") == "4321\n"
    in_container(desk, "touch", OUT / "made", needs=Needs(image_user=True))
    assert next(desk.workdir.glob("steps/step/*/made")).stat().st_uid == 4321


def test_the_shell_has_the_steps_image_and_mounts(yard):
    yard.write("noxfile.py", SLEEPER)
    with yard.write("typed", "ls /noxyard/in/*/project/typed /etc/debian_version").open() as typed:
        assert len(yard.passes("job", "--shell", "slow", stdin=typed).stdout.split()) == 2


@pytest.fixture
def registry(tmp_path):
    """Starts a real registry on loopback; all share one storage folder."""
    started = []

    def start(*, read_only=False):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
        storage["maintenance"] = {"readonly": {"enabled": read_only}}
        config = tmp_path / "registry.yml"
        config.write_text(
            json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}})
        )
        log = tmp_path / f"registry{len(started)}.log"
        with log.open("w") as file:
            started.append(
                subprocess.Popen(["docker-registry", "serve", config], stdout=file, stderr=file)
            )
        eventually(lambda: "listening on" in log.read_text())
        return address

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.needs("docker-registry")
def test_images_are_shared_through_a_registry(desk, engine, name, registry):
    dockerfile = desk.write(f"image/{name}.Dockerfile", "FROM scratch\nCOPY file /\n")
    desk.write("image/file", name)

    @pipeline(runner="docker")
    def job(plan):
        plan.image("image", Image(dockerfile=dockerfile))

    def afresh(address, push=False):
        for image in engine.images.list(filters={"reference": f"noxyard/{name}"}):
            engine.images.remove(image.id, force=True)
        return desk.run(
            job, "--set", f"images.registry={address}/team", "--set", f"images.push={push}"
        )

    address = registry()
    assert "COPY" in afresh(address).log("image")
    assert "COPY" in afresh(address, push=True).log("image"), "the first run must not have pushed"
    pulled = afresh(address)
    assert (pulled.status, pulled.record.warnings) == ("passed", [])
    assert "COPY" not in pulled.log("image")

    desk.write("image/file", "changed")
    refused = afresh(registry(read_only=True), push=True)
    assert "Cannot push" in refused["image:push"].error
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = afresh(f"127.0.0.1:{closed.getsockname()[1]}")
    assert unreachable.status == "passed"
    assert "Building it instead" in unreachable.record.warnings[0]
