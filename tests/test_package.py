import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opcost

SOURCE = Path(__file__).parents[1] / "src" / "opcost"
PRIVATE = re.compile(r"^torch(\.\w+)*\._(?!_)")


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_torchs_private_names_stay_in_one_package():
    """Operators such as `torch.ops.aten._softmax` are public, whatever their names."""
    users = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        for name in dotted_names(ast.parse(path.read_text("utf-8")))
        if PRIVATE.match(name) and not name.startswith("torch.ops.")
    }
    assert users == {"torch_private"}


def test_importing_opcost_and_its_command_loads_nothing_heavy():
    code = "import sys, opcost, opcost.cli.commands; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numpy", "llvmlite", "plotly"} & set(loaded.split())


def test_loading_names_and_printing_a_report_leave_pythons_random_state():
    code = """
import random
state = random.getstate()
import opcost.compat.thop
for name in opcost.__all__:
    getattr(opcost, name)
print(opcost.Report())
assert random.getstate() == state
"""
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)


def test_every_public_name_loads():
    assert all(getattr(opcost, name) is not None for name in opcost.__all__)
    with pytest.raises(AttributeError, match="no attribute 'cout'"):
        opcost.cout  # noqa: B018


def test_the_oldest_versions_that_are_tested_are_the_declared_bounds():
    root = SOURCE.parents[1]
    declared = dict(re.findall(r'"(\w+)>=([\d.]+)"', (root / "pyproject.toml").read_text("utf-8")))
    pinned = dict(re.findall(r"^(\w+)==(\S+)", (root / "requirements-oldest.txt").read_text("utf-8"), re.M))
    del declared["hatchling"]
    assert declared == {name: pinned[name].removesuffix(".0") for name in declared}
