"""The structure of the source: imports point one way, and everything says what it is."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest

import shardserve
import shardserve_client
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


def product():
    """Each module of both packages, by name: its source, and the package that it is in."""
    return {
        f"{package}.{path.stem}".removesuffix(".__init__"): (path.read_text(), package)
        for folder in ("service", "client")
        for path, package, _ in modules_of(folder)
    }


def cycles(modules):
    """Enough cycles that none is left once an import of each is removed."""

    def module_of(name):
        prefixes = (".".join(name[:end]) for end in range(len(name), 0, -1))
        return next((prefix for prefix in prefixes if prefix in modules), None)

    graph = {
        name: set(map(module_of, imports_in(*module))) - {None, name}
        for name, module in modules.items()
    }
    found = []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            found.append(" -> ".join(cycle))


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


def test_no_modules_import_each_other():
    assert not (found := cycles(product())), "\n".join(found)


@pytest.mark.parametrize(
    "source",
    ["import p.a", "if TYPE_CHECKING:\n    from .a import A", "def f():\n    from . import a"],
)
def test_each_way_of_closing_a_cycle_is_seen(source):
    assert cycles({"p.a": ("from .b import B", "p"), "p.b": (source, "p")})


def test_the_service_imports_only_the_clients_core_and_public_names():
    allowed = {"core", "specs", "errors", "__version__", *shardserve_client.__all__}
    others = [
        f"{path.relative_to(ROOT)}: {'.'.join(name)}"
        for path, package, _ in modules_of("service")
        for name in imports_in(path.read_text(), package)
        if name[0] == "shardserve_client" and not allowed.intersection(name[1:2])
    ]
    assert not others, "\n".join(others)


def test_every_module_and_class_has_a_docstring():
    bare = [
        f"{name} {getattr(node, 'name', '')}"
        for name, (source, _) in product().items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert not bare, "\n".join(bare)
