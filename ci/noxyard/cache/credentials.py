"""The variables with which noxyard itself reaches the shared cache. No step inherits them."""

from __future__ import annotations

from noxyard.cache import signing
from noxyard.config.settings import CacheSettings
from noxyard.config.sources import Config, variable_name
from noxyard.util.masking import Secrets
from noxyard.util.variables import asked_variable

TOKEN = "CACHE_TOKEN"
_AWS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)


def cache_credentials(config: Config) -> list[str]:
    """Their names, whether or not this run opens the cache."""
    names = [TOKEN, signing.PRIVATE_KEY]
    if config.apply(CacheSettings()).remote.lower().startswith("s3://"):
        names += _AWS
    remote = variable_name("cache.remote")
    has_a_login = Secrets({remote: asked_variable(remote) or ""}).values
    return [*names, remote] if has_a_login else names
