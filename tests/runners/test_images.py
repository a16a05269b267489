"""Building images with the docker command, and which files are in an image's key."""

import json
import os
import shutil
import subprocess
import time

import pytest

from noxyard import Image, pipeline
from noxyard.core.facts import Facts
from noxyard.core.runners import images
from tests.runners.test_docker import BASE, engine, in_container, name, registry  # noqa: F401 (fixtures)

# ruff: noqa: F811
docker = pytest.mark.needs("docker", "posix")
ALL = ["README.md", "a", "link", "src", "src/b", "src2"]


@pytest.mark.parametrize(
    ("text", "members"),
    [
        ("RUN true", []),
        ("COPY a /", ["a"]),
        ("copy --chown=1:1 ./a \\\n # why\n\n /src/ /to/", ["a", "src", "src/b"]),
        ('ADD ["src/b", "../a", "/to/"]', ["a", "src", "src/b"]),
        ("ADD https://example.invalid/a /$TO", []),
        ("FROM scratch AS one\nFROM one\nCOPY --from=one a /", []),
        ("RUN --mount=type=cache,target=/c --mount=src=a,target=/a true", ["a"]),
        ("RUN --mount=type=bind,from=one,target=/a true", []),
        ("RUN --mount=type=bind,target=/all true", ALL),
        ("RUN --mount=type=$KIND,target=/all true", ALL),
        ("COPY . /", ALL),
        ("COPY $FILE /", ALL),
        ("COPY *.md /", ALL),
        ("COPY [a-z] /", ALL),
        ('COPY "a" /', ALL),
        ("COPY link/b /", ALL),
        ("RUN <<END\nfrom a import b\nEND", ALL),
        ("ONBUILD COPY a /", ALL),
        ("# escape=`", ALL),
        ("FROM ${UNKNOWN:-a}", ALL),
    ],
)
def test_a_build_uses_the_named_files_or_in_doubt_all(tmp_path, text, members):
    (context := tmp_path / "context").joinpath("src").mkdir(parents=True)
    for file in ("README.md", "a", "src/b", "src2"):
        (context / file).touch()
    try:
        (context / "link").symlink_to("src")
    except OSError:
        pytest.skip("no symbolic links")
    (dockerfile := tmp_path / "Dockerfile").write_text(f"FROM scratch\n{text}\n")
    sources = images.read_usage(dockerfile, {}).sources
    assert images.context_members(context, dockerfile, sources, ()) == members


def test_bases_are_named_by_their_arguments(tmp_path):
    text = "ARG A=one\nARG B=two\nFROM $A AS first\nFROM x/${B}:1\nFROM first\n"
    (dockerfile := tmp_path / "Dockerfile").write_text(text)
    assert images.read_usage(dockerfile, {"B": "given"}).bases == ("one", "x/given:1")


@docker
def test_buildkit_builds_into_the_engine_and_a_readme_edit_rebuilds_nothing(
    desk, name, monkeypatch
):
    monkeypatch.setenv("BUILDX_BUILDER", "another-builder")
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/386")
    text = f"FROM {BASE}\nRUN --mount=source=word,target=/w cp /w /word\nCOPY --chmod=755 say /\n"
    image = Image(dockerfile=desk.write(f"{name}.Dockerfile", text))
    desk.write("say", "#!/bin/sh\ncat /word\n")
    desk.write("word", "one")
    assert in_container(desk, "/say", image=image).log("step") == "one"
    desk.write("README.md", "edited")
    assert in_container(desk, "/say", image=image).ran == []
    desk.write("word", "two")
    assert in_container(desk, "/say", image=image).log("step") == "two"


@docker
def test_the_command_follows_the_context_that_the_sdk_uses(desk, name, monkeypatch):
    if not (address := os.environ.get("DOCKER_HOST")):
        pytest.skip("DOCKER_HOST is not set")
    monkeypatch.setenv("DOCKER_CONFIG", str(desk.write("docker/config.json", "{}").parent))
    subprocess.run(["docker", "context", "create", name, "--docker", f"host={address}"], check=True)
    desk.write("docker/config.json", json.dumps({"currentContext": name}))
    monkeypatch.delenv("DOCKER_HOST")
    image = Image(dockerfile=desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\n"))
    assert in_container(desk, "echo", "here", image=image).log("step") == "here\n"


@docker
def test_files_join_the_context_whatever_it_ignores(desk, name):
    dockerfile = desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\nCOPY . /c\n")
    desk.write("image/.dockerignore", "**/*.txt")
    desk.write("image/scripts/own", "own ")

    @pipeline(runner="docker")
    def job(plan):
        added = {"scripts/z.txt": desk.folder / "elsewhere.txt"}
        image = plan.image("image", Image(dockerfile=dockerfile), files=added)
        plan.run("step", "sh", "-c", "cat /c/scripts/*", image=image)

    for text in ("one", "two"):
        desk.write("elsewhere.txt", text)
        assert desk.run(job).log("step") == f"own {text}"


@docker
def test_a_bases_onbuild_instruction_gets_the_whole_context(desk, name):
    base = desk.write("base/Dockerfile", f"FROM {BASE}\nONBUILD COPY . /c\n")
    subprocess.run(["docker", "build", "-t", f"{name}-base", base.parent], check=True)
    image = Image(dockerfile=desk.write(f"image/{name}.Dockerfile", f"FROM {name}-base\n"))
    for text in ("one", "two"):
        desk.write("image/word", text)
        assert in_container(desk, "cat", "/c/word", image=image).log("step") == text


@docker
def test_a_declared_proxy_with_a_password_is_refused(desk, name, monkeypatch):
    monkeypatch.setenv("FTP_PROXY", "http://me:planted-proxy@127.0.0.1:9")
    dockerfile = desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\nARG FTP_PROXY\nRUN true\n")
    outcome = in_container(desk, "true", image=Image(dockerfile=dockerfile))
    assert "has ARG FTP_PROXY" in outcome["image"].error


@docker
def test_a_proxy_is_in_no_argument_list_and_a_named_network_warns(desk, name, monkeypatch):
    spy = f'#!/bin/sh\necho "$@" >>{desk.folder}/said\nexec {shutil.which("docker")} "$@"\n'
    (program := desk.write("programs/docker", spy)).chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    dockerfile = desk.write(f"image/{name}.Dockerfile", "FROM scratch\nCOPY . /\n")
    proxy = {"FTP_PROXY": "http://me:planted-proxy@127.0.0.1:9"}

    @pipeline(runner="docker")
    def job(plan):
        plan.image("image", Image(dockerfile=dockerfile, build_args=proxy))

    outcome = desk.run(job, "--set", "docker.network=teams")
    assert outcome.status == "passed"
    assert "cannot join the network teams" in outcome.record.warnings[0]
    said = (desk.folder / "said").read_text()
    assert "--build-arg FTP_PROXY " in said
    assert "planted" not in said


@docker
@pytest.mark.parametrize(
    ("program", "said"), [(None, "is not on the PATH"), ("false", "buildx plugin is missing")]
)
def test_a_missing_program_is_found_in_preflight(desk, name, monkeypatch, program, said):
    folder = desk.write("programs/empty", "").parent
    if program:
        (folder / "docker").symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(folder))
    image = Image(dockerfile=desk.write(f"image/{name}.Dockerfile", f"FROM {BASE}\n"))
    outcome = in_container(desk, "true", image=image)
    assert (outcome.status, outcome.ran) == ("failed", [])
    assert said in outcome.record.error
    assert in_container(desk, "true").status == "passed", "an image that is there needs neither"


@pytest.mark.needs("posix")
def test_the_docker_command_is_asked_whether_it_builds_only_after_a_change(desk, monkeypatch):
    plugin = desk.write("settings/cli-plugins/docker-buildx", "")
    script = f"#!/bin/sh\necho >> '{desk.folder}/asked'\ntest -e '{plugin}'\n"
    (program := desk.write("programs/docker", script)).chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setenv("DOCKER_CONFIG", str(plugin.parents[1]))
    time.sleep(0.1)  # A file that is only just written may still change unseen.

    def problem_and_questions():
        facts = Facts()
        facts.docker, facts.memo.folder = None, desk.cache
        problem = images.missing_program(facts, to_build=True)
        facts.memo.save()
        return bool(problem), len((desk.folder / "asked").read_text())

    assert [problem_and_questions() for _ in range(2)] == [(False, 1), (False, 1)]
    plugin.unlink()
    assert [problem_and_questions() for _ in range(2)] == [(True, 2), (True, 3)]


@docker
def test_an_image_follows_its_base(desk, name):
    base = desk.write("base/Dockerfile", f"FROM {BASE}\nCOPY word /\n")
    image = Image(dockerfile=desk.write(f"image/{name}.Dockerfile", f"FROM {name}-a\nCOPY . /c\n"))
    for text in ("one", "two"):
        desk.write("base/word", text)
        subprocess.run(["docker", "build", "-t", f"{name}-a", base.parent], check=True)
        assert in_container(desk, "cat", "/word", image=image).log("step") == text
    assert in_container(desk, "cat", "/word", image=image).ran == []


@docker
@pytest.mark.needs("docker-registry")
def test_an_image_follows_a_base_that_only_the_builder_had(desk, engine, name, registry):
    base = f"{registry()}/{name}"
    text = f"FROM {base} AS base\nFROM {BASE}\nCOPY --from=base word /\nCOPY . /c\n"
    image = Image(dockerfile=desk.write(f"image/{name}.Dockerfile", text))
    folder = desk.write("base/Dockerfile", "FROM scratch\nCOPY word /\n").parent

    def build_base(word):
        desk.write("base/word", word)
        subprocess.run(["docker", "build", "-t", base, folder], check=True)

    build_base("one")
    subprocess.run(["docker", "push", base], check=True)
    engine.images.remove(base)
    assert in_container(desk, "cat", "/word", image=image).log("step") == "one"
    assert in_container(desk, "cat", "/word", image=image).ran == []
    build_base("two")
    assert in_container(desk, "cat", "/word", image=image).log("step") == "two"
    engine.images.remove(base)


@docker
@pytest.mark.needs("docker-registry")
def test_a_base_that_cannot_be_pulled_does_not_matter_to_an_unused_stage(desk, name, registry):
    text = f"FROM {registry()}/{name} AS gpu\nFROM {BASE}\nRUN echo -n {name} > /word\n"
    image = Image(dockerfile=desk.write(f"image/{name}.Dockerfile", text))
    assert in_container(desk, "cat", "/word", image=image).log("step") == name
