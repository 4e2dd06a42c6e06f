"""Descriptions of views, as requests carry them. The server computes what they hold."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from .arguments import MAX_INT64, whole_number
from .errors import RequestError

View = dict[str, Any]

MAX_OPS = 256
MAX_MIX_LENGTH = 1 << 62

_MAX_SUMMARY = 240


def extend(view: View, op: Mapping[str, Any]) -> View:
    ops = [*view.get("ops", ()), op]
    if len(ops) > MAX_OPS:
        raise RequestError(f"A view can be made in at most {MAX_OPS} operations.")
    return {**view, "ops": ops}


def slice_op(part: slice) -> dict[str, Any]:
    bounds = {"start": part.start, "stop": part.stop, "step": part.step}
    given = {name: value for name, value in bounds.items() if value is not None}
    checked = {name: whole_number(f"A slice's {name}", given[name], -MAX_INT64) for name in given}
    return {"op": "slice", **checked}


def indices_op(indices: Any) -> dict[str, Any]:
    is_listed = isinstance(indices, Iterable) and not isinstance(indices, str | bytes | Mapping)
    given = np.asarray(indices if hasattr(indices, "__array__") or not is_listed else list(indices))
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise RequestError(
            f"A dataset is indexed by a whole number, a slice or a list of whole numbers, not "
            f"{indices!r:.80}."
        )
    for extreme in (given.min(initial=0), given.max(initial=0)) if given.size else ():
        whole_number("Each index", extreme, -MAX_INT64)
    return {"op": "indices", "indices": given.tolist()}


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {value!r:.80}.")
    return value


def amount(name: str, value: Any, greatest: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not 0 <= value <= greatest:
        allowed = "of at least 0" if greatest == math.inf else f"from 0 to {greatest}"
        raise RequestError(f"{name} must be a number {allowed}, not {value!r:.80}.")
    return float(value)


def weights(given: Iterable[Any]) -> list[float]:
    checked = [amount("Each weight", weight) for weight in given]
    if not any(checked):
        raise RequestError(f"At least one weight must be above zero, but they are {checked}.")
    return checked


def seed_number(seed: Any) -> int:
    return whole_number("seed", seed, -MAX_INT64 - 1, 2 * MAX_INT64 + 1)


def joint_fingerprint(fingerprints: Sequence[str]) -> str:
    """That of a view's stored datasets, taken in the order in which it names them."""
    if len(fingerprints) == 1:
        return fingerprints[0]
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:32]


def fingerprints(view: View) -> list[str]:
    if "mix" not in view:
        return [view["fingerprint"]]
    return [found for source in view["mix"]["sources"] for found in fingerprints(source["view"])]


def summary(view: View) -> str:
    """What decides a view's records, short and readable. States hold it, so it may never change."""
    whole = _spell(view)
    if len(whole) <= _MAX_SUMMARY:
        return whole
    digest = hashlib.sha256(whole.encode()).hexdigest()[:32]
    return f"{whole[: _MAX_SUMMARY - 40]}... {digest}"


def _spell(view: View) -> str:
    ops = list(view.get("ops", ()))
    while ops and ops[-1]["op"] == "rename":
        ops.pop()
    words = []
    if mix := view.get("mix"):
        parts = [
            f"{source['weight']} of {_spell(source['view']) or 'all'}" for source in mix["sources"]
        ]
        words.append(f"mix({', '.join(parts)}, length={mix['length']}, seed={mix['seed']})")
    for op in ops:
        options = [f"{name}={op[name]!a}" for name in sorted(op) if name != "op"]
        words.append(f"{op['op']}({', '.join(options)})")
    return ".".join(words)
