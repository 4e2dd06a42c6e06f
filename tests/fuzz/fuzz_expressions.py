"""`where` expressions: sound ones must select what plain Python does, and no other may crash."""

import operator
import random
from functools import cache
from unittest import mock

import numpy as np

from shardserve import native
from shardserve.pipeline.views.predicate import Predicate
from shardserve_client.errors import RequestError
from support import example, write_shard

from .mutations import mutate_bytes
from .records import open_snapshot

USES_C = True
SHORT = 700
OUTCOMES = ["equal", "garbled and refused", "garbled and run"]

INTS = [0, 1, 2, -1, 300, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.1, 1.0, 2.5, 2.0**24, 2.0**53, 2.0**63, 3.4028235e38, np.inf, np.nan]
STRINGS = [b"", b"a", b"a\0", b"ab", b"b'\"\\", b"\xff", "é".encode()]
NUMBERS = [*INTS, *FLOATS[:-2], 2**63, -(2**63) - 1, 10**30, -1.5, 1e39, 1e-50]
SINGLES = {"n": INTS, "a/m": INTS, "x": FLOATS, "y y": FLOATS, "s": STRINGS, "in": STRINGS}
SEVERAL = {"ns": INTS, "xs": FLOATS, "ss": STRINGS, "steps": INTS}
POOLS = SINGLES | SEVERAL
SIGNS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
TOKENS = [*SIGNS, *POOLS, *"()[],`'\"", "and", "or", "not", "in", "any(", "len(", "has("]
TOKENS += ["contains(", "[]", "1", "1e999", "9" * 400, "'a'", "blank", "len(n)", "\ud800", "٣"]


def case(pick, folder):
    native.kernels.select_instructions(False)
    rows, snapshot = table(folder)
    text, holds = draw_condition(pick, depth=pick.randint(0, 3))
    if pick.random() < 0.5:
        assert matches(snapshot, text) == [holds(row) for row in rows], text
        return "equal"
    text = garble(pick, text)
    try:
        found = matches(snapshot, text)
    except RequestError as error:
        assert "at column" in str(error), text
        return "garbled and refused"
    assert len(found) == len(rows), text
    if pick.random() < 0.2:
        with mock.patch.object(snapshot.reader, "handle", None):
            assert matches(snapshot, text) == found, text
    return "garbled and run"


@cache
def table(folder):
    pick, rows, records = random.Random(0), [], []
    for _ in range(60):
        row = {name: pick.choices(pool, k=pick.random() < 0.8) for name, pool in SINGLES.items()}
        row |= {name: pick.choices(pool, k=pick.randrange(4)) for name, pool in SEVERAL.items()}
        context = {name: row[name] for name in row if name != "steps"} | {"blank": []}
        records.append(example(context, {"steps": [[value] for value in row["steps"]]}))
        rows.append({name: [as_stored(name, value) for value in row[name]] for name in row})
    return rows, open_snapshot(write_shard(folder / "table.tfrecord", records))


def as_stored(name, value):
    """A number that is compared with a float feature is rounded as the feature's own were."""
    if POOLS[name] is not FLOATS:
        return value
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    return value if np.isinf(rounded) else rounded


def matches(snapshot, text):
    predicate = Predicate(text, snapshot.schema)
    mask = predicate(snapshot.columns(predicate.layouts).read(np.arange(snapshot.records)))
    assert mask.dtype == bool, text
    return mask.tolist()


def draw_condition(pick, depth, draw_test=None):
    """An expression, and a function of a row that means the same."""
    if not depth:
        return (draw_test or draw_record_test)(pick)
    (one, first), (other, second) = (draw_condition(pick, depth - 1, draw_test) for _ in "12")
    return pick.choice(
        [
            (f"not ({one})", lambda row: not first(row)),
            (f"({one}) and ({other})", lambda row: first(row) and second(row)),
            (f"({one}) or not ({other})", lambda row: first(row) or not second(row)),
        ]
    )


def draw_record_test(pick):
    name, single = pick.choice(list(POOLS)), pick.choice(list(SINGLES))
    (sign, compare), (literal, value) = draw_sign(pick), draw_literal(pick, name)
    match pick.randrange(8):
        case 0:
            return f"has(`{name}`)", lambda row: bool(row[name])
        case 1:
            size = (lambda v: len(b"".join(v))) if SINGLES.get(name) is STRINGS else len
            return f"len(`{name}`) {sign} 2", lambda row: compare(size(row[name]), 2)
        case 2:
            text, holds = draw_condition(pick, pick.randrange(3), lambda p: draw_test_of(p, name))
            return f"any({text})", lambda row: any(holds({name: [v]}) for v in row[name])
        case 3 if pick.random() < 0.5:
            return f"{literal} in `{name}`", lambda row: any(value == v for v in row[name])
        case 3:
            return f"{literal} not in `{name}`", lambda r: bool(r[name]) and value not in r[name]
        case 4:
            has = operator.contains if POOLS[name] is STRINGS else operator.eq
            return f"contains(`{name}`, {literal})", lambda r: any(has(v, value) for v in r[name])
        case 5:
            alike = [n for n in SINGLES if (POOLS[n] is STRINGS) == (POOLS[single] is STRINGS)]
            other = pick.choice(alike)
            text = f"`{single}` {sign} `{other}`"
            return text, lambda row: any(map(compare, row[single], row[other]))
    return draw_test_of(pick, single)


def draw_test_of(pick, name):
    (sign, compare), (literal, value) = draw_sign(pick), draw_literal(pick, name)
    listed = dict(draw_literal(pick, name) for _ in range(pick.choice([0, 1, 3, 30])))
    items = ", ".join(listed)
    text, holds = pick.choice(
        [
            (f"`{name}` {sign} {literal}", lambda v: compare(v, value)),
            (f"{literal} {sign} `{name}`", lambda v: compare(value, v)),
            (f"{literal} <= `{name}` {sign} {literal}", lambda v: value <= v and compare(v, value)),
            (f"`{name}` in [{items}]", lambda v: v in listed.values()),
            (f"`{name}` not in [{items}]", lambda v: v not in listed.values()),
        ]
    )
    return text, lambda row: any(map(holds, row[name]))


def draw_sign(pick):
    sign = pick.choice(list(SIGNS))
    return sign, getattr(operator, SIGNS[sign])


def draw_literal(pick, name):
    value = pick.choice(STRINGS if POOLS[name] is STRINGS else NUMBERS)
    return repr(value), as_stored(name, value)


def garble(pick, text):
    if pick.random() < 0.2:
        return mutate_bytes(pick, text.encode()).decode(errors="replace")
    words = text.replace("(", "( ").replace(")", " )").split(" ")
    for _ in range(pick.choice([1, 1, 2, 4])):
        at, word = pick.randrange(len(words) + 1), pick.choice(pick.choice([TOKENS, words or "n"]))
        words[at : at + pick.choice([0, 1, 1, 2])] = [word] * pick.choice([0, 1, 1, 1, 1, 50])
    return " ".join(words)
