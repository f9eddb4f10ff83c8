"""Finds code that tests the name of a mechanism or trust model, or a stand-in for that name.

To count them in any checkout: python tests/base/name_tests.py PATH/fl_dp
"""

import ast
import re
import sys
from pathlib import Path
from typing import get_args

from fl_dp.base.config.schema import Mechanism, Trust

MAY_TEST_NAMES = ("privacy",)

_NAMES = {*get_args(Mechanism), *get_args(Trust)} - {"none"}
_SUBJECT = re.compile(r"(mechanisms?|trust|unit|\.clips|\.noise_key)\W*$")
_CLASSES = {"Gaussian", "Laplace", "Banded", "Buffered", "Local", "Distributed", "Central"}
_FLAGS = {"laplace", "is_laplace"}


def _strings(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return {part.value for part in parts if isinstance(part, ast.Constant)}


def _mentions(nodes, names):
    parts = (part for node in nodes for part in ast.walk(node))
    return any(getattr(part, "id", getattr(part, "attr", None)) in names for part in parts)


def _compares_a_name(sides):
    strings = set().union(*map(_strings, sides))
    on_subject = any(_SUBJECT.search(ast.unparse(side)) for side in sides)
    words = on_subject and any(isinstance(word, str) for word in strings)
    return bool(strings & _NAMES) or words or _mentions(sides, _CLASSES)


def _tests_a_name(node, called):
    match node:
        case ast.Compare(left, _, rest):
            return _compares_a_name([left, *rest])
        case ast.Match(subject, cases):
            patterns = (part for case in cases for part in ast.walk(case.pattern))
            return _compares_a_name([subject, *(p for p in patterns if isinstance(p, ast.expr))])
        case ast.Call(ast.Attribute(subject, "startswith" | "endswith"), arguments):
            return _compares_a_name([subject, *arguments])
        case ast.Call(ast.Name("isinstance" | "issubclass"), [_, kinds]):
            return _mentions([kinds], _CLASSES)
        case ast.Call(ast.Name(name), arguments):
            # A name that is handed to a function, beside a policy's list, is compared in there.
            named = any(_strings(argument) & _NAMES for argument in arguments)
            return name in _FLAGS or (named and _mentions(arguments, {"trust", "mechanisms"}))
        case ast.Attribute(_, name):
            # `stream.laplace(size)` is a draw.
            return name in _FLAGS and id(node) not in called
    return False


def lines_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return sorted(node.lineno for node in nodes if _tests_a_name(node, called))


def name_tests(package):
    """Each as the path within `package`, and a line."""
    return [
        (path.relative_to(package), line)
        for path in sorted(package.rglob("*.py"))
        for line in lines_in(path.read_text())
    ]


def misplaced(package):
    return [
        (path, line) for path, line in name_tests(package) if path.parts[0] not in MAY_TEST_NAMES
    ]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for label, found in (("In all", name_tests(root)), ("Misplaced", misplaced(root))):
        print(f"{label}: {len(found)}, in {len({path for path, _ in found})} files")
