"""Random small pipelines, with their inputs edited at random, give what a clean run gives."""

import os
import random
import shutil
import zlib
from unittest import mock

import pytest

from noxyard import CheckoutKind, Plan
from noxyard.core.config import Config
from noxyard.core.engine.run import run_plan
from noxyard.core.facts import Facts
from noxyard.core.plan import FoundCheckout, Inputs
from tests.support.edits import Sources, contents
from tests.support.neighbours import EDITS, Neighbours, add_prying_steps

pytestmark = pytest.mark.needs("posix", "git", "make")


def _is_named(value, name):
    return getattr(value, "name", None) == name


def combine(ctx, values, tree, earlier):
    """Writes down all that it can see, a folder beside `src` and what `earlier` steps left too."""
    seen = [contents(each) for each in values]
    seen += [contents(each.parent / "ignored") for each in values if _is_named(each, "src")]
    seen += [(tree / name).read_text() for name in earlier]
    text = str(zlib.crc32(repr(seen).encode()))
    (ctx.out / "text").write_text(text)
    if tree:
        (tree / ctx.out.parent.name).write_text(text)


def fill(plan, shape, sources, prying):
    dice, made, in_tree = random.Random(shape), [], []
    checkout = plan.checkout(CheckoutKind("ours", "Ours", ()))
    files = [checkout, (checkout / "src").only(), checkout / "ignored", sources.tree / "src"]
    for number in range(dice.randint(2, 5)):
        choices = [*files, {sources.tree / "top"}, sources.value, *(step.out for step in made)]
        values = [dice.choice(choices) for _ in range(dice.randint(1, 2))]
        values = [each / "src" if each is checkout else each for each in values]
        tree = plan.state("tree") if dice.random() < 0.5 else None
        earlier = [step.name for step in in_tree] if tree else []
        options = {"shared": not tree and dice.random() < 0.3, "background": dice.random() < 0.3}
        made.append(plan.call(f"step{number}", combine, values, tree, earlier, **options))
        in_tree += made[-1:] if tree else []
    plan.artifact("all", files={step.name: step.out / "text" for step in made})
    if prying:
        add_prying_steps(plan)


def result(folder, shape, sources, settings=()):
    config = Config.load(None, {}, settings, folder)
    places = (sources.tree, sources.tree, folder / "work", folder / "cache")
    inputs = Inputs(config, Facts(), *places, None, lambda kind: FoundCheckout(sources.tree))
    fill(plan := Plan("job", None, "host", None, inputs), shape, sources, prying=bool(settings))
    record = run_plan(plan)
    assert record.status == "passed", record
    return {each.name: each.read_text() for each in folder.glob("work/artifacts/all/step*")}


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_a_run_equals_a_clean_run(tmp_path, seed):
    dice, sources = random.Random(seed), Sources(tmp_path)
    near = Neighbours(sources.tree)
    shared = [f"cache.remote={tmp_path / 'remote'}", "cache.push=true"]
    for round_ in range(6):
        edits = [sources.edit(dice) for _ in range(dice.randint(1, 2))]
        edits.append(near.edit(dice.choice(EDITS)))
        machine = tmp_path / dice.choice(["desk", "desk", "ci"])
        if dice.random() < 0.3:
            lost = dice.choice([machine / "work/state", machine / "work", tmp_path / "remote/cas"])
            shutil.rmtree(lost, ignore_errors=True)
        clean = result(tmp_path / f"clean{round_}", seed, sources)
        with mock.patch.dict(os.environ, near.variables):
            assert result(machine, seed, sources, shared) == clean, edits
        near.check(machine / "work/artifacts/near")
