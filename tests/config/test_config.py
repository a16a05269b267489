import codecs
import contextlib
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard import Image, Location, NoxyardError, Settings
from noxyard.cli import options
from noxyard.core.config import Config, load_table
from noxyard.core.request import Request, setting_variables


class Sample(Settings, table="sample"):
    word: str = "default"
    count: int = 1
    limit: float | None = 0.5
    fast: bool = False
    kind: Literal["Debug", "Release"] = "Release"
    sizes: tuple[int, ...] = ()
    file: Path | None = None
    model: Location = Location("org/model")
    labels: Mapping[str, str] = field(default_factory=dict)
    base_image: Image = Image(base="ours")


@pytest.mark.parametrize("name", ["cache", "sources", "whisper"])
def test_a_teams_table_cannot_take_a_built_in_name(name):
    with pytest.raises(NoxyardError, match=rf'Theirs .*\[{name}\].* built in.*table="our_{name}"'):

        class Theirs(Settings, table=name):
            remote: int = 0

    assert load_table(name).__module__.startswith("noxyard.")


@pytest.fixture
def load(tmp_path):
    def load(*assignments, toml=None, defaults=None, **variables):
        file = tmp_path / "project" / "noxyard.toml"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(toml if isinstance(toml, bytes) else (toml or "").encode())
        return Config.load(file, variables, assignments, tmp_path / "typed").apply(
            defaults or Sample()
        )

    return load


def test_profile_then_file_then_variable_then_option(load):
    found = load(
        "sample.count=4",
        toml="[sample]\ncount = 2\nword = 'file'\nfast = true",
        defaults=Sample(word="profile", limit=9.0),
        NOXYARD_SAMPLE_COUNT="3",
        NOXYARD_SAMPLE_FAST="False",
    )
    assert found == Sample(limit=9.0, word="file", fast=False, count=4)


def test_paths_start_where_they_were_written(load, tmp_path):
    assert load(toml="sample.file = 'a.txt'").file == tmp_path / "project" / "a.txt"
    assert load("sample.file=a.txt").file == tmp_path / "typed" / "a.txt"
    assert load("sample.model=./weights").model.path == tmp_path / "typed" / "weights"
    assert load("sample.model=openai/whisper-base").model.path is None


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("sample.word=a=b, [c] 3.10", Sample(word="a=b, [c] 3.10")),
        ("sample.sizes=1, 2", Sample(sizes=(1, 2))),
        ("sample.sizes=[1, 2]", Sample(sizes=(1, 2))),
        ("sample.kind=debug", Sample(kind="Debug")),
        ("sample.limit=", Sample(limit=None)),
        ("sample.labels.Key=v", Sample(labels={"Key": "v"})),
        ("Sample.base-image=alpine", Sample(base_image=Image(name="alpine", base="ours"))),
    ],
)
def test_text_is_read_as_the_settings_type(load, assignment, expected):
    assert load(assignment) == expected


def test_a_variable_reaches_into_nested_tables(load):
    found = load(NOXYARD_SAMPLE_BASE_IMAGE_BUILD_ARGS_TRT_VERSION="10")
    assert found.base_image == Image(base="ours", build_args={"TRT_VERSION": "10"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, newline):
    text = "format = 1\n\n[SAMPLE]\nWord = 'é'\n".replace("\n", newline)
    assert load(toml=text.encode(encoding)) == Sample(word="é")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"toml": "[sample]\ncuont = 1"}, "no setting sample.cuont. Did you mean sample.count?"),
        ({"toml": "[smaple]\ncount = 1"}, "Did you mean sample.count?"),
        ({"toml": "[docker]\nnetwrok = 'x'"}, "Did you mean docker.network?"),
        ({"toml": "[sample]\nword = 3.10"}, "must be text, not 3.1. Put it in quotes."),
        ({"toml": "[sample]\ncount = true"}, "must be a whole number"),
        ({"toml": "[sample]\nfast = 'true'"}, "Leave out the quotes"),
        ({"toml": "[sample]\nkind = 'Relase'"}, "Did you mean Release?"),
        ({"toml": "[sample]\ncount = 1\nCount = 2"}, "twice"),
        ({"toml": "[sample\n"}, "line 1"),
        ({"toml": "[sample]\ncount =\xa01"}, "non-breaking"),
        ({"toml": "[sample]\nword = \u201ca\u201d"}, "straight quotes"),
        ({"toml": '[sample]\nfile = "C:\\Users"'}, "single quotes"),
        ({"toml": "```toml\n[sample]"}, "Markdown fence"),
        ({"toml": "[sample]\ncount = ''"}, "Give it a value"),
        ({"toml": "format = 2"}, "Upgrade noxyard"),
        ({"toml": b"# \xe9\n"}, "Save it as UTF-8"),
        ({"toml": b"#" * (1 << 21)}, "limit of 1.0 MiB"),
        ({"NOXYARD_SAMPLE_CONT": "1"}, "Did you mean NOXYARD_SAMPLE_COUNT?"),
        ({"NOXYARD_SAMPLE_LIMIT": "nan"}, "must be a number"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(load, given, message):
    with pytest.raises(NoxyardError) as raised:
        load(**given)
    assert message in str(raised.value)


KEYS = st.sampled_from([*Sample.__annotations__, "base_image.name", "labels.a.b", "", "count.x"])
VALUES = st.text("[]{}=,'\"\\ \n\0.1a-e~", max_size=12) | st.sampled_from(
    ["[[1]]", "{a=1}", "1e999", "2020-01-01"]
)


@given(KEYS, VALUES, st.binary(max_size=8))
def test_any_input_gives_settings_or_a_clear_error(tmp_path_factory, key, value, noise):
    file = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    line = f"sample.{key} = {value}".encode()
    for saved, assignments in (
        (b"", [f"sample.{key}={value}"]),
        (line, []),
        (codecs.BOM_UTF16 + noise, []),
        (line + noise, []),
    ):
        file.write_bytes(saved)
        with contextlib.suppress(NoxyardError):
            found = Config.load(file, {}, assignments, file.parent).apply(Sample())
            assert (type(found.count), type(found.word), type(found.sizes)) == (int, str, tuple)


def test_options_come_from_variables_unless_typed(tmp_path):
    environ = {
        "NOXYARD_PROFILE": "full",
        "NOXYARD_WHEEL": "",
        "NOXYARD_CACHE_DIR": "c",
        "NOXYARD_A_B": "",
    }
    noxfile = tmp_path / "noxfile.py"
    found = options.parse(["--profile", "auto", "--only", "a,b"], environ, noxfile, tmp_path)
    plain = Request(noxfile=noxfile, invoked_from=tmp_path)
    assert found == plain.replace(cache_dir=tmp_path / "c", only=("a", "b"))
    assert setting_variables(environ) == {}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--dryrun"], "Did you mean --dry-run?"),
        (["--profile", "small"], "Use auto, full, lite"),
        (["--wheel", ""], "--wheel is empty"),
        (["--source"], "expected one argument"),
        (["whisper.model=x"], "--set KEY=VALUE"),
    ],
)
def test_a_wrong_option_is_an_error_and_no_exit(tmp_path, args, message):
    with pytest.raises(NoxyardError) as raised:
        options.parse(args, {}, tmp_path / "noxfile.py", tmp_path)
    assert message in str(raised.value)
