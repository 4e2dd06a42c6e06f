"""A place in a stream, and the small JSON that saves it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import views
from .arguments import whole_number
from .errors import MismatchError, RequestError
from .schedule import Schedule
from .source import Plan
from .wire import Frame

STATE_VERSION = 1
WINDOW_PATTERN = r"^[0-9]{1,18}:[0-9]{1,18}:[1-9][0-9]{0,17}$"

_REQUIRED = {"version", "fingerprint", "shuffle", "seed", "epoch", "position"}
_OPTIONAL = ("view", "block_size", "bucket_by", "pack")


class Bookmark(NamedTuple):
    epoch: int
    position: int = 0
    window: str | None = None
    """The bucketing window that has been begun, in the server's words."""
    skip: int = 0
    """Steps from here that belong to other readers."""
    wrapped_from: int | None = None
    """The epoch in which the last step began, if that step ran through a whole further epoch."""


def bookmark_of(plan: Plan) -> Bookmark:
    return Bookmark(plan["epoch"], plan.get("position", 0), plan.get("window"), plan.get("skip", 0))


def bookmark_after(frame: Frame, every: int = 1) -> Bookmark:
    says = frame.metadata
    began, epoch = int(says["epoch"]), int(says["next_epoch"])
    wrapped_from = began if epoch > began + 1 else None
    return Bookmark(
        epoch, int(says["next_position"]), says.get("next_window"), every - 1, wrapped_from
    )


def resume_plan(plan: Plan, bookmark: Bookmark) -> Plan | None:
    """The same plan from a later place, ending where it did. None if that place is past its end."""
    epochs = plan["epochs"]
    left = None if epochs is None else plan["epoch"] + epochs - bookmark.epoch
    place = {name: getattr(bookmark, name) for name in ("epoch", "position", "window", "skip")}
    return {**plan, **place, "epochs": left} if left is None or left > 0 else None


def identity_of(plan: Plan) -> dict[str, Any]:
    """All that decides the order. The batch size, the world size and the features do not."""
    pack = plan.get("pack")
    optional = {
        "view": views.summary(plan["view"]),
        "block_size": plan.get("block_size"),
        "bucket_by": plan.get("bucket_by"),
        "pack": pack and ", ".join(_packed_feature(plan, name) for name in sorted(pack)),
    }
    return {
        "version": STATE_VERSION,
        "fingerprint": views.joint_fingerprint(views.fingerprints(plan["view"])),
        "shuffle": plan["shuffle"],
        "seed": plan["seed"],
        **{name: value for name, value in optional.items() if value},
    }


def _packed_feature(plan: Plan, name: str) -> str:
    """Which stored values are measured, and how, decides the rows."""
    layout, spec = plan["layouts"][name][0], plan["features"][name]
    unit = "steps" if layout["keep_steps"] else f"items of {spec.get('shape') or 1}"
    limit = f", {spec['length']} a record" if spec.get("length") else ""
    return f"{layout['key']} in rows of {plan['pack'][name]} {unit}{limit}"


def to_state(identity: Mapping[str, Any], bookmark: Bookmark) -> dict[str, Any]:
    state = {**identity, "epoch": bookmark.epoch, "position": bookmark.position}
    if bookmark.window:
        state["window"] = bookmark.window
    if bookmark.wrapped_from is not None:
        state["wrapped_from"] = bookmark.wrapped_from
    return state


def from_state(state: Mapping[str, Any], identity: Mapping[str, Any], records: int) -> Bookmark:
    if not isinstance(state, Mapping) or not state.keys() >= _REQUIRED:
        raise RequestError(f"This is not a stream's state: {state!r:.200}.")
    differing = [
        n for n in dict.fromkeys([*identity, *_OPTIONAL]) if state.get(n) != identity.get(n)
    ]
    if differing:
        what = "other data" if {"fingerprint", "view"} & {*differing} else "another order"
        details = [f"its {n} is {state.get(n)!r}, not {identity.get(n)!r}" for n in differing]
        raise MismatchError(f"The state is from {what}: {'; '.join(details)}.", "state_mismatch")
    window = state.get("window")
    if window is not None and not re.fullmatch(WINDOW_PATTERN, str(window)):
        raise RequestError(f"The state's window is garbled: {window!r:.80}.")
    began = state.get("wrapped_from")
    return Bookmark(
        whole_number("The state's epoch", state["epoch"]),
        whole_number("The state's position", state["position"], 0, records - 1),
        window,
        wrapped_from=None if began is None else whole_number("The state's wrapped_from", began),
    )


def require_within(bookmark: Bookmark, plan: Plan, schedule: Schedule) -> None:
    first, end = plan["epoch"], schedule.end_epoch
    beyond = end is not None and bookmark[:2] > (end, 0)
    if end is not None and bookmark.wrapped_from is not None:
        beyond = bookmark.wrapped_from >= end
    elif end is not None and schedule.last == "wrap":
        # A wrapped last step ends some way into the epochs that follow; packed, it cannot be told.
        beyond = bookmark.epoch > end + schedule.stride // (
            1 if "pack" in plan else schedule.records
        )
    if bookmark.epoch < first or beyond:
        span = f"{first} onwards" if end is None else f"{first} to {end - 1}"
        raise MismatchError(
            f"The state is in epoch {bookmark.epoch}, but this stream covers epochs {span}.",
            "state_mismatch",
        )
