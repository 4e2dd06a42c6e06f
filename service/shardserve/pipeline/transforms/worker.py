"""The program of a worker process, which alone imports and runs the operator's code.

It reads what to load, replies with the definitions, and then replies to each call. It writes a
byte to `progress` as it begins each row, so that a crash or a timeout can name the record.
"""

import contextlib
import fcntl
import importlib.util
import inspect
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from shardserve_client.errors import RequestError

from .definition import ATTRIBUTE


def main(socket: int, progress: int, lifeline: int) -> None:
    for descriptor in (socket, progress, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    connection = Connection(socket)
    sources: dict[str, str | None] = connection.recv()
    functions: dict[str, Callable[..., Any]] = {}
    for target in sources:
        try:
            _collect(_load(target, sources), functions)
        except BaseException as error:
            is_ours = isinstance(error, RequestError)
            reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
            problem = f"Cannot load the transforms in {target}: {reason.rstrip('.')}."
            return connection.send((problem, "" if is_ours else traceback.format_exc()))
    connection.send(([getattr(f, ATTRIBUTE) for f in functions.values()], sources))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            call = connection.recv()
            result = call.run(functions[call.definition["name"]], partial(os.write, progress, b"."))
            connection.send_bytes(pickle.dumps(result, 4))


def _die_with_parent(lifeline: int) -> None:
    """Kill this process and its children when the parent's end of the pipe closes."""
    if hasattr(fcntl, "F_SETSIG"):  # On Linux, even while a function never releases the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _load(target: str, sources: dict[str, str | None]) -> ModuleType:
    """Run a file or a module, from the source that the first worker read."""
    if (path := Path(target)).is_absolute():
        sys.path.append(str(path.parent))  # Last, so that a tokenize.py hides nothing.
        is_there = sources[target] is not None or path.is_file()
        spec = is_there and importlib.util.spec_from_file_location(path.stem, target)
    else:
        sys.path.append(str(Path.cwd()))
        spec = importlib.util.find_spec(target)
    if not (spec and spec.loader):
        raise RequestError("there is no such Python file or module")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    if sources[target] is None:
        sources[target] = spec.loader.get_source(spec.name)  # type: ignore[attr-defined]
    exec(compile(sources[target] or "", spec.origin or target, "exec"), vars(module))
    return module


def _collect(module: ModuleType, functions: dict[str, Callable[..., Any]]) -> None:
    found = [f for f in vars(module).values() if inspect.getattr_static(f, ATTRIBUTE, None)]
    if not found:
        raise RequestError("it has no function that is marked with @shardserve.transform")
    for function in found:
        name = getattr(function, ATTRIBUTE)["name"]
        other = functions.setdefault(name, function)
        if other is not function and _origin(other) != _origin(function):
            raise RequestError(f"two transforms are called {name!r}")


def _origin(function: Callable[..., Any]) -> object:
    """Equal for two copies of a function, as when one file imports another that is also loaded."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return (code.co_filename, code) if code and not function.__closure__ else function


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
