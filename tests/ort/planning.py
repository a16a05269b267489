"""Plans made in process, which costs far less than a nox call."""

from noxyard.core.config import Config
from noxyard.core.facts import Facts
from noxyard.core.plan import FoundCheckout, Inputs


def inputs_in(folder, settings, facts, source, wheel=None):
    return Inputs(
        config=Config.load(None, {}, settings, folder),
        facts=facts,
        root=folder,
        invoked_from=folder,
        workdir=folder / ".noxyard",
        cache_dir=folder / "cache",
        typed_wheel=wheel and str(wheel),
        find_checkout=lambda _kind: source,
    )


def plan_of(
    pipeline,
    folder,
    *settings,
    profile=None,
    runner=None,
    wheel=None,
    source=None,
):
    """On Linux x86-64, as typed in `folder`."""
    facts = Facts()
    facts.system, facts.machine = "linux", "x86_64"
    found = source and FoundCheckout(source)
    inputs = inputs_in(folder, settings, facts, found, wheel)
    return pipeline.plan(profile, runner, None, inputs)
