"""What `accelerator.prepare` does for a Loader: it chooses the device, and joins the checkpoints.

`prepare` asks an object nothing but its class, so that is when a Loader looks for the call on the
stack. The rest uses Accelerate's public hooks.
"""

import inspect
import json
import warnings
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import RequestError

_FILE = "shardserve_loaders.json"
_VERSION = 1

_prepared: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""Each accelerator's loaders, in the order in which it was given them."""


def notice_prepare(loader: Any) -> None:
    """Join the accelerator that is preparing that loader, if one is."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "Accelerator.prepare":
            call = frame.f_locals
            places = call["device_placement"] or [None] * len(call["args"])
            for given, is_placed in zip(call["args"], places, strict=False):
                if given is loader:
                    _join(call["self"], loader, is_placed)
            return


def _join(accelerator: Any, loader: Any, is_placed: bool | None) -> None:
    if accelerator not in _prepared:
        loaders = _prepared[accelerator] = []
        accelerator.register_save_state_pre_hook(partial(_save, accelerator, loaders))
        accelerator.register_load_state_pre_hook(partial(_load, loaders))
    if loader not in _prepared[accelerator]:
        _prepared[accelerator].append(loader)
    is_placed = accelerator.device_placement if is_placed is None else is_placed
    if is_placed and loader._device is None and accelerator.device.type != "cpu":
        loader._device = accelerator.device


def _save(accelerator: Any, loaders: list[Any], models: Any, weights: Any, folder: str) -> None:
    on_each_node = accelerator.project_configuration.save_on_each_node
    if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
        saved = {"version": _VERSION, "states": [loader.state_dict() for loader in loaders]}
        Path(folder, _FILE).write_text(json.dumps(saved))


def _load(loaders: list[Any], models: Any, folder: str) -> None:
    path = Path(folder, _FILE)
    states = _read_states(path) if path.exists() else []
    if len(states) != len(loaders):
        warnings.warn(
            f"{folder} holds the places of {len(states)} Loaders, but {len(loaders)} are prepared. "
            "They are matched in order, and a Loader with no saved place does not resume.",
            stacklevel=3,
        )
    for loader, state in zip(loaders, states, strict=False):
        loader.load_state_dict(state)


def _read_states(path: Path) -> list[dict[str, Any]]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != _VERSION:
            raise RequestError(f"{path} has version {saved['version']!r}; upgrade this client.")
        return list(saved["states"])
    except RequestError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise RequestError(f"{path} is corrupt: {error!r}.") from error
