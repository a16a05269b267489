import pytest

from noxyard.cli.options import parse
from noxyard.core.secrets import Secrets
from noxyard.errors import NoxyardError
from noxyard.tools.remote.call import settings_as_options, split_off_secrets
from noxyard.tools.remote.connection import RemoteMachine


def test_no_patience_is_refused_since_it_would_end_every_connection():
    with pytest.raises(NoxyardError, match="patience_s is 0"):
        RemoteMachine(patience_s=0)


def test_typing_one_entry_does_not_send_the_secret_in_another():
    given = {"job.env": {"A": "1", "MY_TOKEN": "planted-123"}}
    secrets = Secrets(given["job.env"])
    assert settings_as_options(given, RemoteMachine(), ["job.env.a"], str, secrets) == (
        [],
        ["job.env"],
    )


@pytest.mark.parametrize(
    "assignment",
    [
        "job.api_token=planted-123",
        "job.env.MY_TOKEN=planted-123",
        "job.env.my-token=abc",
        'job.env={"MY_TOKEN" = "abc"}',
        'job={env = {MY_TOKEN = "planted-123"}}',
        "job.url=https://me:planted-123@example.com/a",
    ],
)
def test_a_secret_is_in_no_argument_and_arrives_in_its_place(tmp_path, assignment):
    places = (tmp_path / "noxfile.py", tmp_path)
    wheel = "https://me:planted-456@example.com/a.whl"
    args = ["--set", "job.a=1", "--set", assignment, "--set", "job.b=2", "--wheel", wheel]
    request = parse(args, {}, *places)
    public, variables = split_off_secrets(request, Secrets({}, [wheel]))
    words = public.argv()[4:]
    assert words == ["--set", "job.a=1", "--set", "@SECRET_SETTING_2", "--set", "job.b=2"]
    assert parse(words, variables, *places) == request
