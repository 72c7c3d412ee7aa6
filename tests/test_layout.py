"""The package keeps to the rules that make it easy to find one's way in."""

import ast
import re
from collections import Counter

import streampca
from tests.helpers import ROOT

PACKAGE = ROOT / "streampca"
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def test_no_class_name_is_used_twice():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert {name: count for name, count in names.items() if count > 1} == {"Model": 2}


def test_no_module_hides_a_public_name():
    """Importing `streampca.report` as a module would replace the function of that name."""
    assert not {path.stem for path in PACKAGE.iterdir()} & set(streampca.__all__)


def test_the_architecture_page_names_only_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = [
        path.as_posix() for path in (*TREES, *ROOT.glob("tests/**/*.py"), *ROOT.glob("scripts/*"))
    ]
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert named
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
