"""What works for the user on the host works in a container, and an image is built as by hand."""

import json
import os
import subprocess

import pytest

from noxyard import CheckoutKind, Image, Needs, pipeline
from noxyard.core import files
from tests.runners.test_docker import BASE, engine, in_container, name  # noqa: F401 (fixtures)
from tests.support import packages

docker = pytest.mark.needs("docker", "posix")
MODELS = files.shipped_dockerfile("models")


def git(folder, *words):
    who = ("-c", "user.name=t", "-c", "user.email=t@example.invalid")
    subprocess.run(
        ["git", *who, "-c", "protocol.file.allow=always", *words], cwd=folder, check=True
    )


@docker
@pytest.mark.slow
@pytest.mark.needs("root", "git")
def test_git_works_on_every_kind_of_checkout_whoever_owns_it(desk, tmp_path, monkeypatch):
    for repository in ("inner", "main"):
        desk.write(f"{repository}/MARK", repository)
        git(desk.folder / repository, "init", "-q")
        git(desk.folder / repository, "add", ".")
        git(desk.folder / repository, "commit", "-qm", "start")
    main = desk.folder / "main"
    git(main, "submodule", "-q", "add", "../inner", "sub")
    git(main, "commit", "-qm", "sub")
    git(main, "worktree", "add", "-q", "../deep/side")
    git(desk.folder / "deep/side", "submodule", "-q", "update", "--init")
    git(desk.folder, "clone", "-q", "--shared", "main", "borrowing")
    desk.write("elsewhere/file", "linked")
    (desk.folder / "borrowing/link").symlink_to("../elsewhere")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(desk.write("config", '[user]\nname = "A \\"B\\""')))
    monkeypatch.setattr("noxyard.core.actions.process.container_user", lambda plan: "4321:4321")
    tmp_path.chmod(0o755)
    script = """git log -1 --format=%s && git status -s >/dev/null && git config user.name && id -un
        [ ! -e sub/.git ] || git -C sub log --format=%s; [ ! -L link ] || cat link/file"""

    @pipeline(runner="docker")
    def job(plan):
        image = plan.image("image", Image(dockerfile=MODELS, build_args={"PACKAGES": "git"}))
        tree = plan.checkout(CheckoutKind("genai", "Demo", ("MARK",)))
        plan.run("step", "sh", "-ec", script, cwd=tree, image=image, remember=False)

    expected = {"main/sub": "start {}", "deep/side": "sub {} start", "borrowing": "sub {} linked"}
    for source, text in expected.items():
        said = desk.run(job, "--source", source).log("step")
        assert said.split() == text.format('A "B" noxyard').split()


@docker
@pytest.mark.slow
def test_included_requirements_and_a_netrc_login_serve_in_a_container(desk, tmp_path, monkeypatch):
    with packages.index(tmp_path / "wheels", "me:made-up") as index:
        packages.wheel(index.folder, "demo", "1.0")
        logins = desk.write("netrc", "machine 127.0.0.1 login me password made-up")
        packages.only_these_sources(monkeypatch, PIP_INDEX_URL=index.url, NETRC=logins)
        desk.write("common/base.txt", "demo==1.0")
        file = desk.write("a:b/dev.txt", "-r ../common/base.txt")

        @pipeline(runner="docker")
        def job(plan):
            image = plan.image("image", Image(dockerfile=MODELS, build_args={"PACKAGES": "git"}))
            python = plan.environment("env", "/usr/bin/python3", requirements=[file], image=image)
            python.command("say", "sh", "-c", "demo; df -BG --output=size /dev/shm")

        assert desk.run(job, "--set", "docker.network=host").log("say").split()[::2] == [
            "1.0",
            "8G",
        ]


@docker
def test_a_context_and_its_arguments_arrive_as_with_the_docker_command(desk, name, monkeypatch):  # noqa: F811
    text = f'FROM {BASE}\nARG TARGETOS\nENV OS="$TARGETOS"\nCOPY . /c\n'
    dockerfile = desk.write(f"image/{name}.Dockerfile", text)
    desk.write("image/.dockerignore", "logs/*")
    desk.write("image/logs/old.log", "")
    desk.write("image/private/a", "").parent.chmod(0o700)
    config = desk.write("docker/config.json", json.dumps({"credsStore": "no-such-helper"}))
    monkeypatch.setenv("DOCKER_CONFIG", str(config.parent))
    script = "cd /c; echo $OS; LC_ALL=C ls -A . logs; stat -c %a private"
    said = in_container(desk, "sh", "-c", script, image=Image(dockerfile=dockerfile)).log("step")
    listed = [".:", ".dockerignore", "logs", "private", dockerfile.name, "logs:"]
    assert said.split() == ["linux", *listed, "700"]


@docker
def test_a_bus_error_names_the_setting_and_a_pasted_mount_may_hold_a_colon(desk):
    file = desk.write('a:b,"c/in.txt', "text")
    script = "cat \"$0\"; sh -c 'kill -BUS $$'; exit $?"
    options = ("--set", "docker.shm_gib=0.5")
    step = in_container(desk, "sh", "-c", script, file, needs=Needs(shm_gib=2), options=options)[
        "step"
    ]
    assert "docker.shm_gib" in step.error
    assert "--shm-size 0.5g" in step.command
    for folder in desk.workdir.glob("steps/step/" + "?" * 12):
        folder.with_suffix(".tmp").mkdir()
    pasted = subprocess.run(step.command, shell=True, capture_output=True, env=os.environ)
    assert pasted.stdout == b"text"
