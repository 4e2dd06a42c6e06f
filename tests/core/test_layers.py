"""Imports point one way, wherever in a file they are and however they are spelled."""

import ast
from importlib.util import resolve_name

import pytest

import shardserve
from support import ROOT

LAYERS = [
    *("native", "text_encoding", "config_file", "settings", "execution", "formats", "storage"),
    *("catalog", "decode", "pipeline", "inspect", "convert", "opening", "__init__", "api"),
    *("cluster", "cli", "__main__"),
]
HTTP = {"fastapi", "starlette", "uvicorn"}


def imports_in(source, package):
    """Each name that is imported, in full and split at its dots."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def layer_of(name):
    """A name that the package exports belongs to the layer that defines it."""
    if name[1:] and name[1] in shardserve.__all__:
        name = getattr(getattr(shardserve, name[1]), "__module__", "").split(".")
    return [*name, "__init__"][1] if name[0] == "shardserve" else None


def forbidden(source, package, layer):
    imported = list(imports_in(source, package))
    above = set(map(layer_of, imported)) & set(LAYERS[LAYERS.index(layer) + 1 :])
    is_below_http = LAYERS.index(layer) < LAYERS.index("api")
    return above | {name[0] for name in imported if is_below_http and name[0] in HTTP}


def modules_of(folder):
    for path in (ROOT / folder).glob("shardserve*/**/*.py"):
        parts = path.relative_to(ROOT / folder).with_suffix("").parts
        yield path, ".".join(parts[:-1]), parts[1]


def test_imports_point_one_way():
    modules = list(modules_of("service"))
    assert {layer for _, _, layer in modules} == set(LAYERS)
    for path, package, layer in modules:
        assert not forbidden(path.read_text(), package, layer), path


def test_the_client_never_imports_the_service():
    modules = list(modules_of("client"))
    assert len(modules) > 30
    for path, package, _ in modules:
        assert "shardserve" not in {name[0] for name in imports_in(path.read_text(), package)}, path


@pytest.mark.parametrize(
    "source",
    [
        "import shardserve.api.app",
        "import shardserve",
        "from shardserve import cli",
        "from shardserve import Writer",
        "from .. import api",
        "from ..pipeline.job import Job",
        "def later():\n    from shardserve.opening import open",
        "from starlette.requests import Request",
    ],
)
def test_each_way_of_importing_upwards_is_seen(source):
    assert forbidden(source, "shardserve.catalog", "catalog")
