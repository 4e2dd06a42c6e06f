import ast

from support import ROOT

LAYERS = ["native", "formats", "catalog", "pipeline", "convert", "api", "cluster", "cli"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_one_way():
    checked = 0
    for height, layer in enumerate(LAYERS):
        for path in (ROOT / "service" / "shardserve" / layer).rglob("*.py"):
            used = {
                name[1] for name in imported_layers(path) if name[0] == "shardserve" and name[1:]
            }
            assert not used & set(LAYERS[height + 1 :]), path
            checked += 1
    assert checked > 50


def test_the_client_never_imports_the_service():
    for path in (ROOT / "client" / "shardserve_client").rglob("*.py"):
        assert "shardserve" not in {name[0] for name in imported_layers(path)}, path
