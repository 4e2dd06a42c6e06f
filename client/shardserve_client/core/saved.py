"""What a state says of the data that it was saved on, and opening that data again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..errors import MismatchError, RequestError, ShardserveError, unknown_name
from . import views
from .display import counted

T = TypeVar("T")

REQUIRED = {"version", "fingerprint", "shuffle", "seed", "epoch", "position"}
FIELDS = ("roster", "datasets")
"""They help to find the data, but only the fingerprint says whether it is the same."""
ADVICE = (
    "To go on with the data that it was saved on, open each dataset with "
    "client.dataset(name, state=saved) or shardserve.open(path, state=saved), where saved is the "
    "state or the whole checkpoint. To move to today's data, begin a new epoch without the state."
)
NONE_FOUND = "None of them was found, so check too that the state is of this dataset."
"""A server says this. Of several refusals, such a one tells least."""

_MAX_DEPTH = 12


class Pinned(NamedTuple):
    """One snapshot of a dataset."""

    fingerprint: str | None = None
    roster: str | None = None


LATEST = Pinned()


def fields_of(view: views.View) -> dict[str, Any]:
    """A state's fields. Only a mix has names, as the same data may be served under another."""
    if len(stored := views.stored_views(view)) == 1:
        return {"roster": stored[0]["roster"]} if "roster" in stored[0] else {}
    distinct = {(one["dataset"], one["fingerprint"]): one.get("roster") for one in stored}
    return {"datasets": [[*key, roster] for key, roster in distinct.items()]}


def describe_change(state: Mapping[str, Any], identity: Mapping[str, Any]) -> str:
    """How the fingerprints differ, in shards if both say."""
    then, now = _shard_count(state), _shard_count(identity)
    if then is None or now is None or then == now:
        return "its fingerprint is not this data's"
    return f"its fingerprint is that of {counted(then, 'shard')}, and this data has {now:,}"


def open_pinned(
    name: str, fingerprint: str | None, checkpoint: Any, describe: Callable[[Pinned], T]
) -> T:
    """`describe` the snapshot of a dataset that a checkpoint was saved on, if there is one."""
    if checkpoint is None:
        return describe(Pinned(fingerprint))
    if not (states := list(_states_in(checkpoint, _MAX_DEPTH, set()))):
        raise RequestError(f"This is not a stream's state, and holds none: {checkpoint!r:.200}.")
    saved = [one for state in states for one in _datasets_of(state)]
    if fingerprint:
        rosters = (one.roster for _, one in saved if one.fingerprint == fingerprint)
        return describe(Pinned(fingerprint, next(rosters, None)))
    named = {one.fingerprint: one for known, one in saved if known == name}
    unnamed = {one.fingerprint: one for known, one in saved if not known}
    # The streams of a checkpoint may be of several datasets, and only the server can tell which.
    found, errors = {}, []
    for key, pinned in (named or unnamed).items():
        try:
            found[key] = describe(pinned)
        except MismatchError as error:
            errors.append(error)
    if len(named) > 1 or len(found) > 1:
        raise RequestError(
            f"The state has several snapshots of {name!r}. Choose one with fingerprint=: "
            f"{', '.join(map(str, named or found))}."
        )
    if found:
        return found.popitem()[1]
    if errors:
        raise most_telling(errors)
    message = unknown_name("dataset", name, dict.fromkeys(str(known) for known, _ in saved))
    raise MismatchError(f"The state is of a mix of other datasets. {message}", "state_mismatch")


def most_telling(refusals: Iterable[ShardserveError]) -> ShardserveError:
    """Of the reasons why some shards were not found: an outage, or else one that found some."""
    return min(refusals, key=lambda e: (isinstance(e, MismatchError), NONE_FOUND in str(e)))


def _states_in(value: Any, depth: int, seen: set[int]) -> Iterator[Mapping[str, Any]]:
    """Frameworks keep a loader's state somewhere among their own dicts and lists."""
    if not isinstance(value, Mapping | list | tuple) or not depth or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Mapping) and value.keys() >= REQUIRED:
        yield value
        return
    for item in value.values() if isinstance(value, Mapping) else value:
        yield from _states_in(item, depth - 1, seen)


def _datasets_of(state: Mapping[str, Any]) -> list[tuple[str | None, Pinned]]:
    if "datasets" not in state and "roster" not in state and _is_mix(state):
        return [(None, LATEST)]  # Its fingerprint is a hash of several. Loading it checks that.
    rows = state.get("datasets", [[None, state["fingerprint"], state.get("roster")]])
    if not isinstance(rows, list | tuple) or not all(map(_is_row, rows)):
        raise RequestError(f"What the state says of its data is garbled: {rows!r:.200}.")
    return [(name, Pinned(fingerprint, roster)) for name, fingerprint, roster in rows]


def _is_mix(state: Mapping[str, Any]) -> bool:
    return str(state.get("view")).startswith("mix(")


def _is_row(row: Any) -> bool:
    is_triple = isinstance(row, list | tuple) and len(row) == 3
    return is_triple and bool(row[1]) and all(isinstance(part, str | None) for part in row)


def _shard_count(state: Mapping[str, Any]) -> int | None:
    try:
        return sum(int(str(one.roster).split(".")[1]) for _, one in _datasets_of(state))
    except (ValueError, IndexError):
        return None
