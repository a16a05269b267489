"""What GitHub Actions and Azure Pipelines read in the log."""

import io
import re
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.core.report.console import PlainConsole, open_console
from noxyard.core.report.dialect import Azure, Defuser, GitHub, Place, detect, place_of
from noxyard.core.report.files import write_reports
from noxyard.core.report.streams import Stream
from tests.report.samples import COMMIT, failed_run, run_saying

PIECES = st.sampled_from(
    [
        *("::error::x", "##[error]x", "##vso[task.complete]x", ":", "#", "vso", "[", "x", "%0A"),
        *("\n", "\r", " ", "\t", "\xa0", "\u2028", "\u200b", "\ufeff", "\0", "\x1b[0m"),
    ]
)
TEXT = st.lists(PIECES).map("".join)


def commands(log):
    """The lines that either system's parser would try: .NET ends lines at CR or LF."""
    lines = re.split(r"\r\n|\r|\n", log.decode(errors="replace"))
    seen = (re.sub("[\0\u200b\ufeff]", "", line).lstrip() for line in lines)
    return [line for line in seen if line.startswith("::") or re.search(r"##(vso)?\[", line)]


def speaking(system):
    file = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    return system(Stream(file)), file.buffer


@given(text=TEXT, cuts=st.lists(st.integers(0, 60)))
def test_no_relayed_text_is_a_command_however_it_is_cut(text, cuts):
    data, defuse = text.encode(), Defuser()
    edges = [0, *sorted(cuts), len(data) + 60]
    safe = b"".join(defuse(data[start:end]) for start, end in pairwise(edges))
    assert commands(safe) == []
    assert re.sub(rb"[| ]", b"", safe) == data.replace(b" ", b""), "nothing is lost"


@pytest.mark.parametrize("attack", [b"  ::error::x", b"a ##[error]x", b"a ##vso[task.complete]x"])
def test_a_command_that_comes_a_byte_at_a_time(attack):
    defuse = Defuser()
    assert commands(attack)
    assert not commands(b"".join(defuse(bytes([byte])) for byte in attack))


def test_ordinary_output_is_left_alone():
    text = "std::vector<int> [1/9] ## x\n  note: a::b\r\n错误: 文件\n".encode() + b"\xff\n"
    assert Defuser()(text) == text


@pytest.mark.parametrize("system", [GitHub, Azure])
@given(text=TEXT)
def test_text_in_names_errors_and_other_steps_adds_no_command(tmp_path, system, text):
    def given_commands(text):
        dialect, log = speaking(system)
        console, run = PlainConsole(dialect), run_saying(f"{text}.", tmp_path)
        console.run_started(run, ["a", "b"])
        for name in "ab":
            console.step_started(name, text, f"{text}.")
            console.step_output(name, text.encode())
        console.warning(text)
        console.step_output("a", f"{text}.".encode())
        console.run_finished(run, tmp_path)
        lines = commands(log.getvalue())
        assert all(len(re.findall(r"^::|##(?:vso)?\[", line)) == 1 for line in lines)
        return [re.match(r"\W+(vso\[)?[\w.]+", line)[0] for line in lines]

    assert given_commands(text) == given_commands("words")


def show(run, folder, capsys):
    write_reports(run, folder)
    console = open_console()
    console.secret("hunter%2\n{\nsecond line")
    console.step_started("build", "new", "ninja")
    console.step_output("build", b"no line end")
    console.step_finished(run.steps[2])
    console.run_finished(run, folder)
    return capsys.readouterr().out.splitlines()


@pytest.fixture
def job(monkeypatch):
    def with_variables(**variables):
        for name, value in {"CI_FETCHED_ARTIFACTS": "wheel=incoming/wheel", **variables}.items():
            monkeypatch.setenv(name, str(value))

    return with_variables


@pytest.mark.needs("posix")
def test_a_failed_github_job(tmp_path, capsys, job):
    page = tmp_path / "job.md"
    page.write_text("An earlier session\n")
    job(
        GITHUB_ACTIONS="true",
        GITHUB_STEP_SUMMARY=page,
        GITHUB_SERVER_URL="https://github.com",
        GITHUB_REPOSITORY="org/ort",
        GITHUB_RUN_ID=77,
        CI_FETCHED_FROM_RUN=0,
    )
    lines = show(failed_run(tmp_path), tmp_path, capsys)
    assert lines[:5] == [
        *("::add-mask::hunter%252", "::add-mask::second line"),
        *("::group::build: new", "no line end", "::endgroup::"),
    ]
    heads = [line.split("::")[1] for line in lines if line.startswith(("::error", "::warning"))]
    assert heads == [
        "error title=whisper%3A build,file=core/graph.cc,line=41,col=7",
        "error title=whisper%3A transcript",
        "error title=whisper%3A unit tests",
        "error title=whisper%3A Graph.Sorts,file=core/graph.cc,line=9",
        "warning title=whisper",
    ]
    assert lines[-5:] == [
        f"  commit     {COMMIT}",
        "  fetch      gh run download 77 --repo org/ort --name wheel --dir incoming/wheel",
        "  reproduce  nox -s whisper -- --profile full --wheel incoming/wheel"
        " --set 'whisper.model=/mnt/my models'",
        "  laptop     nox -s whisper -- --profile lite --wheel incoming/wheel",
        "  leaves out CUDA and the large model. It also drops the job's --set options.",
    ]
    summary = page.read_text(encoding="utf-8")
    assert summary.startswith("An earlier session\n## ❌ whisper failed")
    assert "gh run download 77" in summary


@pytest.mark.needs("posix")
def test_a_failed_azure_job(tmp_path, capsys, job):
    job(
        TF_BUILD="True",
        SYSTEM_COLLECTIONURI="https://dev.azure.com/org/",
        SYSTEM_TEAMPROJECT="ONNX Runtime",
        BUILD_BUILDID=77,
        CI_FETCHED_FROM_RUN=50,
    )
    lines = show(failed_run(tmp_path), tmp_path, capsys)
    assert lines[:5] == [
        *("##vso[task.setsecret]hunter%AZP252", "##vso[task.setsecret]second line"),
        *("##[group]build: new", "no line end", "##[endgroup]"),
    ]
    assert lines[6].startswith(
        "##vso[task.logissue type=error;sourcepath=core/graph.cc;linenumber=41;columnnumber=7]"
        "whisper: build: ninja exited with status 1.%0A"
    )
    assert {
        "##vso[task.addattachment type=Distributedtask.Core.Summary;name=whisper]"
        f"{tmp_path}/summary.md",
        f"##vso[results.publish type=JUnit;mergeResults=true;runTitle=whisper]{tmp_path}/junit.xml",
        "  fetch      az pipelines runs artifact download --org https://dev.azure.com/org/"
        " --project 'ONNX Runtime' --run-id 50 --artifact-name wheel --path incoming/wheel",
    } <= set(lines)


def test_the_job_summary_stays_under_githubs_limit(tmp_path, capsys, job):
    page = tmp_path / "job.md"
    page.write_bytes(b"x" * ((1 << 20) - 4200))
    job(GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=page)
    show(failed_run(tmp_path), tmp_path, capsys)
    assert page.read_bytes().endswith(b"failed after 1m 31s\n\nThe rest is in its report.\n\n")


def test_outputs_keep_their_lines(tmp_path, capsys, job):
    assert detect() is None
    job(TF_BUILD="True")
    detect().set_output("legs", "a\n100%")
    expected = "##vso[task.setvariable variable=legs;isOutput=true]a%0A100%AZP25\n"
    assert capsys.readouterr().out == expected
    job(GITHUB_ACTIONS="true", GITHUB_OUTPUT=tmp_path / "outputs")
    detect().set_output("legs", "a\nb=c")
    assert re.fullmatch(r"legs<<(\w+)\na\nb=c\n\1\n", (tmp_path / "outputs").read_text())


@pytest.mark.parametrize(
    ("message", "place"),
    [
        ("/src/core/a.cc:3:9: fatal error: b.h: No such file", ("core/a.cc", 3, 9)),
        ("/src/core/a.cc:1:1: warning: x\n../../core/a.cc:5: error: y", ("core/a.cc", 5, None)),
        (r"  12>D:\a\1\s\core\a.cc(7,2): error C2065: 'x'", ("core/a.cc", 7, 2)),
        ("/src/core/a.cc(8): error: identifier is undefined", ("core/a.cc", 8, None)),
        ("CMake Error at core/a.cc:4 (message):", ("core/a.cc", 4, None)),
        (
            'File "/src/setup.py", line 2, in a\nFile "/src/core/a.cc", line 6, in b\n'
            'File "/env/lib/site-packages/core/a.cc", line 1, in c',
            ("core/a.cc", 6, None),
        ),
        ('File "/usr/lib/python3/distutils/setup.py", line 2', None),
        ("/usr/include/vector:3:9: error: x", None),
        ("../outside.cc:3:9: error: x", None),
    ],
)
def test_errors_point_into_the_checkout(tmp_path, message, place):
    (tmp_path / "ort" / "core").mkdir(parents=True)
    for name in ("ort/core/a.cc", "ort/setup.py", "outside.cc"):
        (tmp_path / name).touch()
    assert place_of(message, tmp_path / "ort") == (place and Place(*place))


@given(st.text() | st.text("a/\\.:(1) \0\n").map(lambda path: f"{path}:1: error: x"))
def test_no_message_points_into_an_empty_checkout(tmp_path, message):
    assert place_of(message, tmp_path) is None


@pytest.mark.parametrize("system", ["GITHUB_ACTIONS", "TF_BUILD"])
def test_a_real_run_defuses_the_ci_log_and_keeps_the_original(yard, system):
    attack = "::error::planted\n##vso[task.complete]planted\n"
    yard.write("tool.py", f"import os\nprint({attack!r}, os.environ['TOKEN'])\n1 / 0\n")
    yard.write(
        "noxfile.py",
        """
        import sys, noxyard

        @noxyard.pipeline()
        def job(plan):
            env = {"TOKEN": noxyard.Secret("JOB_TOKEN")}
            plan.run("tool", sys.executable, plan.inputs.root / "tool.py", env=env)

        noxyard.register(job)
        """,
    )
    result = yard.fails("job", env={system: "true", "JOB_TOKEN": "hunter2-hunter2"})
    given = commands(result.output.encode())
    assert attack in Path(yard.steps("job")["tool"]["log"]).read_text()
    assert "planted" in result.stdout
    assert not [line for line in given if "planted" in line]
    (announced,) = [line for line in result.output.splitlines() if "hunter2" in line]
    assert announced in given[:4], "It comes first, with the secret's three forms in Base64."
    assert any(re.search(r"=tool\.py[,;]line(number)?=3", line) for line in given)
