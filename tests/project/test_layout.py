import ast
import re
from collections import Counter
from typing import get_args

import pytest

from noxyard.core import steps
from noxyard.core.files import PACKAGE
from noxyard.core.records import StepKind


def test_no_class_name_is_used_twice():
    trees = (ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


ACTIONS = {
    each.__name__
    for each in vars(steps).values()
    if isinstance(each, type) and issubclass(each, steps.Action)
}
KINDS = set(get_args(StepKind))


def asks_the_kind(node):
    """Whether this piece of code tests an action's class, or compares a step's kind."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "hasattr"):
        first, *classes = (ast.unparse(each) for each in node.args)
        named = set(re.findall(r"\w+", " ".join(classes)))
        return bool(re.search(r"(\baction|action_of\(.*\))$", first) or named & ACTIONS)
    if isinstance(node, ast.Match):
        return bool(re.search(r"(\baction|step\.kind)$", ast.unparse(node.subject)))
    if isinstance(node, ast.Compare):
        sides = [ast.unparse(each) for each in (node.left, *node.comparators)]
        if any(re.fullmatch(r"type\(.*\baction\)", side) for side in sides):
            return True
        words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        kinds = [side for side in sides if side.endswith(".kind")]
        return any(words & KINDS or re.search(r"(step|action)\.kind$", side) for side in kinds)
    return False


@pytest.mark.parametrize(
    "code",
    [
        "isinstance(step.action, wanted)",
        "isinstance(each, Install | MakeImage)",
        "type(step.action) is wanted",
        "step.kind != wanted",
        "each.kind in ('function', 'gate')",
        "match step.action:\n case Fetch(): pass",
    ],
)
def test_a_question_about_the_kind_is_recognised(code):
    assert any(map(asks_the_kind, ast.walk(ast.parse(code))))


def test_only_the_actions_ask_which_kind_a_step_is():
    """Reports have no steps: they read records, in which the kind is stored data."""
    found = [
        f"{file.relative_to(PACKAGE)}:{node.lineno}"
        for file in PACKAGE.rglob("*.py")
        if file.parent not in (PACKAGE / "core/actions", PACKAGE / "core/report")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if asks_the_kind(node)
    ]
    assert found == []
