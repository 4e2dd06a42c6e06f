"""The client's modules import one another in one direction, and the server sees only a few."""

from graphlib import TopologicalSorter

from test_layers import imports_in, modules_of

import shardserve_client

SHARED = {"core", "specs", "errors"}


def client_imports(path, package):
    names = imports_in(path.read_text(), package)
    return [name for name in names if name[0] == "shardserve_client" and name[1:]]


def test_the_server_imports_only_the_shared_modules_and_public_names():
    for path, package, _ in modules_of("service"):
        used = {name[1] for name in client_imports(path, package)}
        assert used <= {*SHARED, *shardserve_client.__all__}, path


def test_the_shared_modules_import_nothing_else_of_the_client():
    for path, package, top in modules_of("client"):
        if top in SHARED:
            assert {name[1] for name in client_imports(path, package)} <= SHARED, path


def test_there_is_no_cycle_even_for_typing():
    imports = {
        f"{package}.{path.stem}".removesuffix(".__init__"): client_imports(path, package)
        for path, package, _ in modules_of("client")
    }

    def module_of(name):
        return whole if (whole := ".".join(name)) in imports else module_of(name[:-1])

    graph = {module: set(map(module_of, names)) for module, names in imports.items()}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("shardserve_client.core.plan") < order.index("shardserve_client.stream")
