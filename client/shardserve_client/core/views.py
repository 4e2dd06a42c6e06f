"""Descriptions of views, as requests carry them. The server computes what they hold."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from ..errors import RequestError
from .arguments import MAX_INT64, whole_number

View = dict[str, Any]
Cuts = frozenset[tuple[str, int]]
"""The features, each with a seed, by whose hashes a view's records have been split."""

MAX_OPS = 256
MAX_MIX_LENGTH = 1 << 62

_MAX_SUMMARY = 240
_ON_EACH_SOURCE = ("where", "sample", "split", "rename")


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
    """One fingerprint for a view's stored datasets, taken in the order in which it names them."""
    if len(fingerprints) == 1:
        return fingerprints[0]
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:32]


def fingerprint(view: View) -> str:
    return joint_fingerprint([stored["fingerprint"] for stored in stored_views(view)])


def stored_views(view: View) -> list[View]:
    """The parts of a view that name a stored dataset, in order."""
    if "mix" not in view:
        return [view]
    return [found for source in view["mix"]["sources"] for found in stored_views(source["view"])]


def without(view: View, field: str) -> View:
    """The view with that field taken from each of its stored datasets."""
    if not (mix := view.get("mix")):
        return {name: value for name, value in view.items() if name != field}
    sources = [{**source, "view": without(source["view"], field)} for source in mix["sources"]]
    return {**view, "mix": {**mix, "sources": sources}}


def stored_names(view: View, name: str) -> list[str]:
    """What one of a view's features is called in each of its stored datasets."""
    for op in reversed(view.get("ops", ())):
        name = name_before(op, name)
    if "mix" not in view:
        return [name]
    return [found for s in view["mix"]["sources"] for found in stored_names(s["view"], name)]


def name_before(op: Mapping[str, Any], name: str) -> str:
    return next((old for old, new in op.get("names", {}).items() if new == name), name)


def cuts_after(cuts: Cuts, op: Mapping[str, Any]) -> Cuts:
    if op.get("by") is not None:
        return cuts | {(op["by"], op["seed"])}
    renamed = ((op.get("names", {}).get(name, name), seed) for name, seed in cuts)
    return frozenset(cut for cut in renamed if cut[0] is not None)


def unused_seed(view: View, by: str, seed: int) -> int:
    """`seed`, unless the view was already split by that hash. The choice may never change."""
    cuts = _cuts(view)
    while (by, seed) in cuts:
        seed = int(
            hashlib.sha256(f"shardserve nested split 1 {seed}".encode()).hexdigest()[:12], 16
        )
    return seed


def _cuts(view: View) -> Cuts:
    sources = view["mix"]["sources"] if "mix" in view else ()
    cuts = frozenset(cut for source in sources for cut in _cuts(source["view"]))
    return reduce(cuts_after, view.get("ops", ()), cuts)


def splits_overlap(view: View) -> bool:
    """Whether a view splits a mix that has the same dataset twice, other than by a feature."""
    if "mix" not in view:
        return False
    found = [stored["fingerprint"] for stored in stored_views(view)]
    is_split = any(op["op"] == "split" and "by" not in op for op in view.get("ops", ()))
    inner = (splits_overlap(source["view"]) for source in view["mix"]["sources"])
    return (is_split and len({*found}) < len(found)) or any(inner)


def summary(view: View) -> str:
    """What decides a view's records, short and readable. States hold it, so it may never change."""
    return abridged(_spell(view, has_stages=not open_stages(view)))


def open_stages(view: View) -> str:
    """The stages of a mix that a stream reads on through, which `summary` leaves out."""
    is_open = all(op["op"] in _ON_EACH_SOURCE for op in view.get("ops", ()))
    return spell_stages(view.get("mix", {})) if is_open else ""


def spell_stages(mix: Mapping[str, Any]) -> str:
    return "; ".join(f"from {s['start']}: {s['weights']}" for s in mix.get("stages", ()))


def abridged(whole: str) -> str:
    if len(whole) <= _MAX_SUMMARY:
        return whole
    digest = hashlib.sha256(whole.encode()).hexdigest()[:32]
    return f"{whole[: _MAX_SUMMARY - 40]}... {digest}"


def _spell(view: View, has_stages: bool = True) -> str:
    ops = list(view.get("ops", ()))
    while ops and ops[-1]["op"] == "rename":
        ops.pop()
    words = []
    if mix := view.get("mix"):
        parts = [
            f"{source['weight']} of {_spell(source['view']) or 'all'}" for source in mix["sources"]
        ]
        parts += [spell_stages(mix)] if has_stages and mix.get("stages") else []
        words.append(f"mix({', '.join(parts)}, length={mix['length']}, seed={mix['seed']})")
    for op in ops:
        options = [f"{name}={op[name]!a}" for name in sorted(op) if name != "op"]
        words.append(f"{op['op']}({', '.join(options)})")
    return ".".join(words)
