from noxyard.remote.options import assignments
from noxyard.remote.settings import RemoteMachine
from noxyard.util.masking import Secrets


def test_typing_one_entry_does_not_send_the_secret_in_another():
    given = {"job.env": {"A": "1", "MY_TOKEN": "planted-123"}}
    secrets = Secrets(given["job.env"])
    assert assignments(given, RemoteMachine(), ["job.env.a"], str, secrets) == ([], ["job.env"])
