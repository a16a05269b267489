"""Parses the options after `--`, which all sessions share, into a `Request`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from noxyard.core.environ import unset_unexpanded_variables
from noxyard.core.request import FROM_VARIABLES, Request, job_assignments, option_variable
from noxyard.core.settings import absolute
from noxyard.errors import NoxyardError, did_you_mean

OPTIONS: dict[str, tuple[str, str]] = {
    "--source": (
        "DIR",
        "the checkout to build or test; default: the noxfile's folder, or [sources]",
    ),
    "--profile": ("auto|full|lite", "full is the original pipeline, lite a small one on the CPU"),
    "--runner": ("auto|docker|host", "where the steps run"),
    "--wheel": ("REF", "a file, folder, zip or URL, pypi:latest, pypi:VERSION, git:REV or run:ID"),
    "--build": ("NAME", "build the checkout as [builds.NAME] says"),
    "--provider": ("NAME", "the execution provider, such as cuda, of every session that has one"),
    "--python": ("PATH", "use that Python's packages in place of the pins; it is never changed"),
    "--workdir": ("DIR", "runs and artifacts; default: .noxyard beside the noxfile"),
    "--cache-dir": ("DIR", "downloads, environments and compiler cache; default: the user's cache"),
    "--config": ("FILE", "the settings file; default: noxyard.toml beside the noxfile"),
    "--set": ("KEY=VALUE", "one setting; it outranks the file and NOXYARD_* variables"),
    "--on": ("MACHINE", "run this call on an ssh host, or on a machine of [machines]"),
    "--dry-run": ("", "print the plan and what would be skipped, and change nothing"),
    "--json": ("", "with --dry-run: one line of JSON a session"),
    "--force": ("", "run every step again"),
    "--only": (
        "STEP",
        "run only these steps, such as a,b* or !c; others keep their outputs",
    ),
    "--prefetch": ("DIR", "put all that this call would fetch in a bundle, and run nothing else"),
    "--for": ("FILE", "with --prefetch or --dry-run: plan for the machine that FILE describes"),
    "--offline": ("[DIR]", "contact nothing; take what is needed from the caches and that bundle"),
    "--shell": ("[STEP]", "open a shell in that step, or where one failed"),
    "--help": ("", "show what the session does, with its main settings and options"),
    "--help-all": ("", "show all of its settings and options"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would exit, and nox would take its other sessions' results with it.
        raise NoxyardError(
            f"{message[0].upper()}{message[1:]}.", "-- --help-all lists the options."
        )


def parse(args: Sequence[str], environ: Mapping[str, str], noxfile: Path, cwd: Path) -> Request:
    """Return the request for these arguments and variables. It names no session yet."""
    unset_unexpanded_variables()  # This comes first, before anything reads or inherits one.
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag, (value, _) in OPTIONS.items():
        if flag in ("--set", "--only"):
            parser.add_argument(flag, action="append", default=[])
        elif flag == "--shell":
            parser.add_argument(flag, nargs="?", const="")
        elif flag == "--offline":
            parser.add_argument(flag, nargs="?", const=True)
        elif flag == "--for":
            parser.add_argument(flag, dest="described")
        elif value:
            parser.add_argument(flag)
        else:
            parser.add_argument(flag, *(["-h"] if flag == "--help" else []), action="store_true")
    parser.add_argument("argument", nargs="?")
    parsed, unknown = parser.parse_known_args(args)
    if unknown:
        raise _unknown(unknown)
    if parsed.argument == "":
        raise NoxyardError("An argument is empty.", "Give it a value, or leave it out.")
    if re.match(r"\w+(\.[\w-]+)+=", parsed.argument or "") and not (cwd / parsed.argument).exists():
        raise _unknown([parsed.argument])

    values: dict[str, Any] = vars(parsed)
    for name in FROM_VARIABLES:
        _refuse_empty(values, name)
        values[name] = values[name] or environ.get(option_variable(name)) or None
    for name in ("source", "workdir", "cache_dir", "config"):
        values[name] = values[name] and absolute(values[name], cwd)
    for name in ("profile", "runner"):
        choices = OPTIONS[f"--{name}"][0].split("|")
        chosen = (values[name] or "auto").lower()
        if chosen not in choices:
            raise NoxyardError(f"There is no {name} {values[name]}.", f"Use {', '.join(choices)}.")
        values[name] = None if chosen == "auto" else chosen
    _read_machine_options(values, cwd)
    only = tuple(word.strip() for each in values["only"] for word in each.split(","))
    typed = (_assignment(each, environ) for each in values["set"])
    values |= {"set": (*job_assignments(environ), *typed), "only": only}
    return Request(noxfile=noxfile, invoked_from=cwd, **values)


def _assignment(text: str, environ: Mapping[str, str]) -> str:
    """Return KEY=VALUE. `--set @NAME` reads it from a variable, to keep it out of `ps`."""
    if not re.fullmatch(r"@\w+", text):
        return text
    if not environ.get(text[1:]):
        raise NoxyardError(
            f"--set {text} names a variable that is not set.",
            "Set it to KEY=VALUE. With --on, the machine's launcher must pass variables on.",
        )
    return environ[text[1:]]


def _refuse_empty(values: Mapping[str, Any], name: str) -> None:
    if values[name] == "":  # A shell variable was probably unset, and a default would hide that.
        flag = "for" if name == "described" else name.replace("_", "-")
        raise NoxyardError(f"--{flag} is empty.", "Give it a value.")


def _read_machine_options(values: dict[str, Any], cwd: Path) -> None:
    for name in ("prefetch", "described", "offline"):
        _refuse_empty(values, name)
        if isinstance(values[name], str):
            values[name] = absolute(values[name], cwd)
    _refuse_empty(values, "on")
    if values["on"] and (values["prefetch"] or values["described"]):
        raise NoxyardError(
            "--on cannot be combined with --prefetch or --for.", "Add --offline instead."
        )
    if values["prefetch"] and (values["offline"] or values["shell"] is not None):
        raise NoxyardError(
            "--prefetch cannot be combined with --offline or --shell.", "Run it first."
        )
    if values["described"] and not (values["prefetch"] or values["dry_run"]):
        raise NoxyardError("--for needs --prefetch or --dry-run.", "A run is for this machine.")
    if values["python"] and values["runner"] == "docker":
        raise NoxyardError("A container cannot use --python.", "Leave out --runner docker.")
    folder = values["prefetch"] or values["offline"]
    values["bundle"] = folder if isinstance(folder, Path) else None
    values["prefetch"], values["offline"] = bool(values["prefetch"]), bool(values["offline"])


def _unknown(words: Sequence[str]) -> NoxyardError:
    word, equals, _ = next((each for each in words if each[:1] == "-"), words[0]).partition("=")
    if not word.startswith("-") and not equals:
        return NoxyardError(
            f"{word} is a second plain argument, and a session takes one.",
            "Put quotes around a value with spaces. Other settings are --set KEY=VALUE.",
        )
    remedy = did_you_mean(word, OPTIONS) if word.startswith("-") else ""
    if word in ("--lite", "--full"):
        remedy = f"Use --profile {word[2:]}."
    return NoxyardError(f"There is no option {word}.", remedy or "A setting is --set KEY=VALUE.")
