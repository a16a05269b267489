"""Copies its input to its output, line by line, with each secret masked.

The first line of input is JSON: the text that ends the input, and what to show for each secret.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time


def write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(sys.stdout.fileno(), data) :]
        except BlockingIOError:  # Node.js makes a pipe non-blocking for all who share it.
            time.sleep(0.01)
        except OSError:  # The steps must not fail just because a reader such as `head` has gone.
            return


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Windows, Ctrl-C reaches the whole console.
    # Latin-1 gives each byte a character, so output in any encoding passes unchanged.
    with open(sys.stdin.fileno(), encoding="latin-1", newline="") as lines:  # noqa: PTH123
        end, masks = json.loads(lines.readline())
        for line in lines:
            text = line.removesuffix(end)
            for secret, shown in masks.items():
                text = text.replace(secret, shown)
            write(text.encode("latin-1"))
            if line.endswith(end):
                return


if __name__ == "__main__":
    main()
