import ast
from pathlib import Path

import fl_dp

PACKAGE = Path(fl_dp.__file__).parent
LAYERS = [
    "config factories atomic errors machine notes signals terminal",
    "copying privacy",
    "idle ledger",
    "data pretrained",
    "tasks",
    "learning",
    "algorithms",
    "core",
    "flower",
    "engines",
    "results",
    "handover",
    "experiment rounds preparation modelling",
    "audit deployment service tuning",
    "message_api",
    "cli commands sweeps apps __init__ __main__",
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((part, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_point_down():
    own = {(part, name[1]) for part, name in imports() if name[0] == "fl_dp" and name[1:]}
    assert {(part, other) for part, other in own if HEIGHT[other] > HEIGHT[part]} == set()


def test_flower_and_hydra_stay_where_they_belong():
    users = {library: set() for library in ("flwr", "hydra", "omegaconf")}
    for part, name in imports():
        users.get(name[0], set()).add(part)
    assert users["flwr"] == {"flower", "deployment", "message_api", "apps"}
    assert "privacy" not in users["hydra"] | users["omegaconf"]
