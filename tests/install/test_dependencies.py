"""Whatever the package imports is declared, and not merely brought along by something else."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def distribution(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_third_party_import_is_a_declared_dependency():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    declared = set(map(distribution, project["dependencies"]))
    imports = {
        module: file.relative_to(CHECKOUT)
        for file in (CHECKOUT / "fl_dp").rglob("*.py")
        for module in imported_by(file)
        if module != "fl_dp" and module not in sys.stdlib_module_names
    }
    assert "torch" in imports
    providers = packages_distributions()
    undeclared = {
        module: file
        for module, file in imports.items()
        if declared.isdisjoint(map(distribution, providers.get(module, ())))
    }
    assert not undeclared
