"""Pipelines as Nox sessions. What is named here is the public API.

Each name is imported when it is first used, so that `nox -l` stays quick.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noxyard.cli.sessions import builtin as builtin
    from noxyard.cli.sessions import register as register
    from noxyard.core.pipelines import Pipeline as Pipeline
    from noxyard.core.pipelines import pipeline as pipeline
    from noxyard.core.plan import CheckoutKind as CheckoutKind
    from noxyard.core.plan import Environment as Environment
    from noxyard.core.plan import Plan as Plan
    from noxyard.core.references import EXIT_CODE as EXIT_CODE
    from noxyard.core.references import LOG as LOG
    from noxyard.core.references import OUT as OUT
    from noxyard.core.references import TMP as TMP
    from noxyard.core.references import UV as UV
    from noxyard.core.references import Checkout as Checkout
    from noxyard.core.references import Ref as Ref
    from noxyard.core.references import Secret as Secret
    from noxyard.core.references import Unkeyed as Unkeyed
    from noxyard.core.references import join as join
    from noxyard.core.references import script as script
    from noxyard.core.settings import Image as Image
    from noxyard.core.settings import Location as Location
    from noxyard.core.settings import Settings as Settings
    from noxyard.core.steps import Hint as Hint
    from noxyard.core.steps import Needs as Needs
    from noxyard.core.steps import Step as Step
    from noxyard.core.steps import call as call
    from noxyard.core.verdict import BarChart as BarChart
    from noxyard.core.verdict import Case as Case
    from noxyard.core.verdict import Context as Context
    from noxyard.core.verdict import Measure as Measure
    from noxyard.core.verdict import Picture as Picture
    from noxyard.core.verdict import Table as Table
    from noxyard.core.verdict import Verdict as Verdict
    from noxyard.errors import NoxyardError as NoxyardError
    from noxyard.workflows.declaration import Artifact as Artifact
    from noxyard.workflows.declaration import Cache as Cache
    from noxyard.workflows.declaration import Job as Job
    from noxyard.workflows.declaration import Parameter as Parameter
    from noxyard.workflows.declaration import Pool as Pool
    from noxyard.workflows.declaration import Trigger as Trigger
    from noxyard.workflows.declaration import Workflow as Workflow
    from noxyard.workflows.declaration import add_workflow as add_workflow
    from noxyard.workflows.jobs import fan_out as fan_out

_EXPORTS = {
    "cli.sessions": "builtin register",
    "core.pipelines": "Pipeline pipeline",
    "core.plan": "CheckoutKind Environment Plan",
    "core.references": "EXIT_CODE LOG OUT TMP UV Checkout Ref Secret Unkeyed join script",
    "core.settings": "Image Location Settings",
    "core.steps": "Hint Needs Step call",
    "core.verdict": "BarChart Case Context Measure Picture Table Verdict",
    "errors": "NoxyardError",
    "workflows.declaration": "Artifact Cache Job Parameter Pool Trigger Workflow add_workflow",
    "workflows.jobs": "fan_out",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
if not TYPE_CHECKING:  # A type checker takes the names from the imports above.
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name == "ort":
        return import_module("noxyard.ort")
    if name not in _MODULES:
        raise AttributeError(f"module 'noxyard' has no attribute {name!r}")
    return getattr(import_module(f"noxyard.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)


if "user_nox_module" in sys.modules:  # nox is loading a noxfile.
    from noxyard.cli import sessions as _sessions

    _sessions.explain_loading_errors()
