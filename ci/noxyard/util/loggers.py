"""Keeps libraries' logs off the console, and secrets out of the logs that do show.

nox shows every log record, and libraries log URLs, headers and keys. A record is judged when it is
made, since a library may have a handler of its own.
"""

from __future__ import annotations

import contextlib
import logging
import re
from pathlib import Path
from typing import Any

from noxyard.util.masking import Secrets

_INSTALLED = re.compile(r"[\\/](site-packages|dist-packages|lib[\\/]python3[\d.]*t?)[\\/]")


class _Records:
    """Makes log records. Only nox's, and those from the project's own files, reach a handler."""

    def __init__(self) -> None:
        self._make = logging.getLogRecordFactory()
        self.project: Path | None = None
        self.secrets = Secrets({})

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        if not self._is_wanted(record):
            record.levelno = logging.NOTSET - 1  # Below every handler's level.
            return record
        with contextlib.suppress(TypeError, ValueError):  # The handler reports a bad format.
            record.msg, record.args = self.secrets.mask(record.getMessage()), ()
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            record.exc_text = self.secrets.mask(traceback)
        return record

    def _is_wanted(self, record: logging.LogRecord) -> bool:
        if record.name == "nox":
            return True
        if self.project is None or _INSTALLED.search(record.pathname):
            return False
        return Path(record.pathname).resolve().is_relative_to(self.project)


def silence_libraries(project: Path | None = None, secrets: Secrets | None = None) -> None:
    """From now on, only nox and the files in `project` may log, and `secrets` are masked."""
    records = logging.getLogRecordFactory()
    if not isinstance(records, _Records):
        logging.setLogRecordFactory(records := _Records())
    records.project = project.resolve() if project else records.project
    records.secrets = secrets or records.secrets
