"""All that programs can name, as one fact to a line.

`python tests/contract/surface.py [PART...]` adds today's facts to promised/, and removes none.
"""

import ast
import dataclasses
import functools
import inspect
import json
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

PROMISED = Path(__file__).parent / "promised"
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_PROSE = {"description", "summary", "title", "examples", "tags"}
_PROTOCOLS = {
    f"__{name}__"
    for name in (
        *("len", "iter", "next", "getitem", "enter", "exit", "array", "call"),
        *("aiter", "anext", "aenter", "aexit", "await"),
    )
}


def names():
    for module in ("shardserve", "shardserve_client"):
        yield from _exports(module)
    yield from _class(
        "shardserve_client.Stream.stats", import_module("shardserve_client.stats").Stats
    )


def adapters():
    for framework in ("huggingface", "jax", "keras", "tensorflow", "torch"):
        yield from _exports(f"shardserve_client.{framework}")
    yield from _exports("shardserve.cluster")


def commands():
    yield from _command("shardserve", typer.main.get_command(import_module("shardserve.cli").app))


def settings():
    module = import_module("shardserve.settings")
    tables = {
        "": module.Settings,
        "datasets.NAME.": module.DatasetSettings,
        "tokens.": module.TokenSettings,
    }
    for prefix, model in tables.items():
        for name, field in model.model_fields.items():
            computed = field.is_required() or field.default_factory
            yield f"key {prefix}{name}" + ("" if computed else f" = {field.default!r}")
    prefix = module.Settings.model_config["env_prefix"]
    yield from (f"variable {prefix}{name.upper()}" for name in module.Settings.model_fields)
    for node in _source_nodes():
        if isinstance(node, ast.Constant) and re.fullmatch(r"SHARDSERVE_\w+", str(node.value)):
            yield f"variable {node.value}"


def errors():
    """Each code that the source gives an error, and those of the framework's own responses."""
    yield from ("bad_request", "method_not_allowed")
    yield from error_codes(_source_modules())


def error_codes(modules):
    """Every value that reaches a `code`: assigned, as a default, or as a call's argument.

    An argument that is neither a literal nor another `code` is refused, so none is missed.
    """
    everything = [node for nodes in modules for node in nodes]
    public = {name: at for name, at in _code_positions(everything).items() if name[0] != "_"}
    public |= dict.fromkeys(_error_classes(everything), 1)
    for nodes in modules:
        positions = public | _code_positions(nodes)
        for value in (value for node in nodes for value in _given_codes(node, positions)):
            for branch in _branches(value):
                if not isinstance(branch, ast.Constant):
                    text = ast.unparse(branch)
                    assert re.search(r"\bcode\b", text), (
                        f"Write the error code {text} as a literal."
                    )
                elif isinstance(branch.value, str):
                    yield branch.value


def _code_positions(nodes):
    """For each function that takes a `code`, which argument that is."""
    positions = {}
    for node in nodes:
        if isinstance(node, _FUNCTIONS) and node.name != "__init__":
            named = [a.arg for a in (*node.args.args, *node.args.kwonlyargs) if a.arg != "self"]
            if "code" in named:
                positions[node.name] = named.index("code")
    return positions


def _given_codes(node, positions):
    if isinstance(node, _FUNCTIONS):
        defaults = [
            *zip(node.args.args[::-1], node.args.defaults[::-1], strict=False),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        yield from (value for name, value in defaults if value and name.arg == "code")
    elif isinstance(node, ast.Call) and (at := positions.get(_last_name(node.func))) is not None:
        yield from node.args[at : at + 1]
        yield from (word.value for word in node.keywords if word.arg == "code")
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if "code" in map(_last_name, targets):  # Not every `code` is an error's.
            yield from (v for v in _branches(node.value) if isinstance(v, ast.Constant))


def _error_classes(nodes):
    names, classes = {"ShardserveError"}, [n for n in nodes if isinstance(n, ast.ClassDef)]
    while heirs := {c.name for c in classes if names & set(map(_last_name, c.bases))} - names:
        names |= heirs
    return names


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _branches(node):
    if isinstance(node, ast.IfExp):
        return _branches(node.body) + _branches(node.orelse)
    if isinstance(node, ast.BoolOp):
        return [branch for value in node.values for branch in _branches(value)]
    return [node]


def metrics():
    for node in _source_nodes():
        is_metric = isinstance(node, ast.Call) and re.match("Counter|Gauge", ast.unparse(node.func))
        if is_metric and (name := re.search(r"shardserve_\w+", call := ast.unparse(node))):
            yield " by ".join([name[0], *re.findall(r"\['.*?'\]", call)])


def openapi():
    with tempfile.TemporaryDirectory() as cache:
        shard = Path(cache, "data.tfrecord")
        shard.touch()
        given = import_module("shardserve.settings").Settings(paths=[str(shard)], cache_dir=cache)
        catalog = import_module("shardserve.catalog.catalog").Catalog(given)
        document = import_module("shardserve.api.app").create_app(catalog).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            parameters = operation.get("parameters", [])
            yield f"{route} requires {[p['name'] for p in parameters if p.get('required')]}"
            yield f"{route} is {operation['operationId']}"
            for parameter in parameters:
                yield from _schema(
                    f"{route} {parameter['in']} {parameter['name']}", parameter["schema"]
                )
            bodies = {"body": operation.get("requestBody", {}), **operation["responses"]}
            for status, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    yield from _schema(f"{route} {status} {media_type}", content.get("schema", {}))
    for name, schema in document["components"]["schemas"].items():
        yield from _schema(name, schema)


SURFACES = (names, adapters, commands, settings, errors, metrics, openapi)


def _exports(module_name):
    module = import_module(module_name)
    for name in module.__all__:
        value, name = getattr(module, name), f"{module_name}.{name}"
        if inspect.isclass(value):
            yield from _class(name, value)
        elif callable(value):
            yield from _function(name, value)
        else:
            yield name


def _class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shardserve")]
    yield name
    for base in kind.__mro__[1:-1]:
        if (
            base.__module__ == "builtins"
            or base.__name__ in import_module("shardserve_client").__all__
        ):
            yield f"{name} is a {base.__name__}"
    if any("__init__" in vars(base) for base in ours) and not _is_handed_out(kind):
        yield from _function(name, kind)
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    if "__init__" in vars(kind) and not dataclasses.is_dataclass(kind):
        members |= {*re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(kind.__init__))}
    for member in members:
        if member in _PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            value = getattr(kind, member, None)
            if inspect.isroutine(value):
                yield from _function(f"{name}.{member}", value)
            else:
                is_fixed = issubclass(kind, Exception)
                yield f"{name}.{member}" + (f" = {value!r}" if is_fixed else "")


def _is_handed_out(kind):
    """Users get these from a client, and never make one."""
    return kind.__name__.removeprefix("Async") in ("Dataset", "Stream")


def _function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"{name}({', '.join(required)})" + " is async" * inspect.iscoroutinefunction(function)
    for place, parameter in enumerate(parameters):
        where = f" at {place}" if parameter.kind < parameter.VAR_POSITIONAL else ""
        yield f"{name} takes {parameter.replace(annotation=parameter.empty)}{where}"


def _command(name, command):
    required = [p.opts[0] for p in command.params if p.required]
    yield f"{name} requires {required}"
    for parameter in command.params:
        if getattr(parameter, "is_flag", False):
            takes = "switch"
        else:
            takes = "values" if parameter.multiple or parameter.nargs != 1 else "value"
        default = "" if parameter.default is None else f" = {parameter.default!r}"
        annotation = parameter.type_descriptor.annotation
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"{name} {flag}: {takes}{default}"
            yield from (f"{name} {flag} {choice}" for choice in choices)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def _schema(name, schema):
    """Properties, alternatives and choices are facts apart, so that adding one changes no other."""
    schema = {key: value for key, value in schema.items() if key not in _PROSE}
    required = schema.pop("required", [])
    for key, inner in schema.pop("properties", {}).items():
        yield from _schema(f"{name}.{key}" + "?" * (key not in required), inner)
    for inner in (*schema.pop("anyOf", []), *schema.pop("oneOf", [])):
        yield from _schema(f"{name} |", inner)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _schema(f"{name}[]", schema.pop(key))
    yield from (f"{name} may be {choice!r}" for choice in schema.pop("enum", []))
    yield f"{name} {json.dumps(schema, sort_keys=True)}".replace("#/components/schemas/", "")


def _source_nodes():
    return (node for nodes in _source_modules() for node in nodes)


@functools.cache
def _source_modules():
    packages = map(import_module, ("shardserve", "shardserve_client"))
    paths = [path for p in packages for path in Path(p.__file__).parent.rglob("*.py")]
    return [list(ast.walk(ast.parse(path.read_text()))) for path in paths]


def promised(surface):
    return set((PROMISED / f"{surface.__name__}.txt").read_text().splitlines())


if __name__ == "__main__":
    for surface in (s for s in SURFACES if s.__name__ in sys.argv or not sys.argv[1:]):
        path = PROMISED / f"{surface.__name__}.txt"
        path.touch()
        facts = sorted({*promised(surface), *surface()})
        path.write_text("".join(f"{fact}\n" for fact in facts))
