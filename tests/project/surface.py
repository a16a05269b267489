"""All that a user's program can name. `python -m tests.project.surface` prints it as JSON."""

import inspect
import json
import re

import noxyard
from noxyard import catalog
from noxyard.cli.options import OPTIONS
from noxyard.core import config
from noxyard.core.config import describe, leaves
from noxyard.core.facts import Facts
from noxyard.core.steps import StepOptions


def parameters(function):
    """Such as `["name", "*argv", "image=", "**options"]`. A bare `*` starts the keywords."""
    words, keywords = [], False
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not keywords:
            words.append("*")
        keywords |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + ("" if each.default is each.empty else "="))
    return words


def accepts(now, before):
    """Whether every call that fitted the parameters `before` fits those of `now`."""

    def positional(words):
        end = next((at for at, word in enumerate(words) if word[0] == "*"), len(words))
        return [word.rstrip("=") for word in words[:end]]

    kept = all(word in now or f"{word}=" in now for word in before if word != "*")
    no_new_demand = all(word in before or word[0] == "*" or word[-1] == "=" for word in now)
    added = positional(now)[len(positional(before)) :]
    shifted = added and any(re.match(r"\*\w", word) for word in before)
    in_order = positional(now)[: len(positional(before))] == positional(before)
    return kept and no_new_demand and in_order and not shifted


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("noxyard")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    names |= {name for base in own for name in re.findall(r"self\.(\w+)\b.* = ", source(base))}
    return sorted(name for name in names if name[0] != "_")


def is_method(value):
    return inspect.isfunction(value) or inspect.ismethod(value)


def source(kind):
    try:
        return inspect.getsource(kind.__init__)
    except (OSError, TypeError):
        return ""


def api():
    """Each name and member, with its parameters if it can be called."""
    found = {}
    # A pipeline reaches these two through its plan.
    reached = {"Facts": Facts, "StepOptions": StepOptions}
    reached |= {f"ort.{name}": getattr(noxyard.ort, name) for name in dir(noxyard.ort)}
    for name, value in ({name: getattr(noxyard, name) for name in dir(noxyard)} | reached).items():
        has_own_init = inspect.isclass(value) and inspect.isfunction(value.__init__)
        found[name] = parameters(value) if has_own_init or inspect.isfunction(value) else None
        for member in members(value) if inspect.isclass(value) else ():
            each = getattr(value, member, None)
            found[f"{name}.{member}"] = parameters(each) if is_method(each) else None
    return found


def surface():
    return {
        "api": api(),
        "sessions": {name: list(entry.variants) for name, entry in catalog.SESSIONS.items()},
        "options": list(OPTIONS),
        "settings": {
            key: describe(kind)
            for name in config.table_names()
            for key, kind in leaves(config.load_table(name), name)
        },
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
