"""Finds the credentials for a repository, through twine."""

from __future__ import annotations

import argparse
import configparser
import os
from typing import Any

from requests.utils import get_environ_proxies
from simple_index import Refused, require_private
from twine import settings, utils


class Login:
    """A user's stored credentials, or tokens minted by trusted publishing."""

    def __init__(self, url: str, trusted: bool = False) -> None:
        require_private(url, get_environ_proxies(url))
        self._where = ["--repository-url", url] if trusted else _section_of(url)
        self._trusted = trusted
        self._stored = self._parse()

    def twine(self) -> settings.Settings:
        """The settings for one request. A minted token lasts 15 minutes, and twine renews it."""
        if not self._trusted:
            return self._stored
        # By itself twine prefers any stored password, and mints a token only for PyPI.
        if not (token := self._stored.auth.make_trusted_publishing_token()):
            raise Refused("The job has no OIDC token. Give it the permission id-token: write.")
        return self._parse("--username=__token__", f"--password={token}")

    def for_requests(self) -> dict[str, Any]:
        twine = self.twine()
        return {
            "auth": (twine.username or "", twine.password or ""),
            "verify": twine.cacert or True,
            "cert": twine.client_cert,
        }

    def _parse(self, *more: str) -> settings.Settings:
        parser = argparse.ArgumentParser()
        settings.Settings.register_argparse_arguments(parser)
        words = [*self._where, *more, "--non-interactive", "--disable-progress-bar"]
        return settings.Settings.from_argparse(parser.parse_args(words))


def _section_of(url: str) -> list[str]:
    """twine ignores ~/.pypirc when it is given a URL, so find the section that has this one."""
    os.environ.pop("TWINE_REPOSITORY_URL", None)
    preferred = os.environ.pop("TWINE_REPOSITORY", None)
    try:
        config = utils.get_config(utils.DEFAULT_CONFIG_FILE)
    except (configparser.Error, OSError):  # The parser's message quotes the line: a password.
        raise Refused("Cannot read ~/.pypirc. Check its form, and save it with no BOM.") from None
    sections = [
        name
        for name, section in config.items()
        if (section.get("repository") or "").rstrip("/") == url.rstrip("/")
    ]
    sections.sort(key=lambda name: (name != preferred, not config[name].get("password")))
    return ["--repository", sections[0]] if sections else ["--repository-url", url]
