import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fl_dp

PACKAGE = Path(fl_dp.__file__).parent
ROOMS = "base privacy data training federation results experiments service flower cli __init__"
HEIGHT = {room: height for height, room in enumerate([*ROOMS.split(), "__main__"])}


def imports(*, for_types=True):
    """Each module, with each name that it imports, even inside a function."""
    for path in PACKAGE.rglob("*.py"):
        module = path.relative_to(PACKAGE).with_suffix("").parts
        tree = ast.parse(path.read_text())
        if not for_types:
            tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_point_down():
    own = {(module[0], name[1]) for module, name in imports() if name[0] == "fl_dp" and name[1:]}
    assert {(room, other) for room, other in own if HEIGHT[other] > HEIGHT[room]} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for module, name in imports(for_types=False):
        graph.setdefault(module, set()).update([tuple(name[1:]), tuple(name[1:-1])])
    assert len([*TopologicalSorter(graph).static_order()]) >= len(graph) > 100


def test_flower_and_hydra_stay_where_they_belong():
    users = {library: set() for library in ("flwr", "hydra", "omegaconf")}
    for module, name in imports():
        users.get(name[0], set()).add(module[0])
    assert users["flwr"] == {"federation", "flower"}
    assert "privacy" not in users["hydra"] | users["omegaconf"]
