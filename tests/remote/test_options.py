from noxyard.core.secrets import Secrets
from noxyard.tools.remote.call import settings_as_options
from noxyard.tools.remote.connection import RemoteMachine


def test_typing_one_entry_does_not_send_the_secret_in_another():
    given = {"job.env": {"A": "1", "MY_TOKEN": "planted-123"}}
    secrets = Secrets(given["job.env"])
    assert settings_as_options(given, RemoteMachine(), ["job.env.a"], str, secrets) == (
        [],
        ["job.env"],
    )
