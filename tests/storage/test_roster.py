"""Picking a snapshot's shards out of a longer list, at sizes that files would make slow."""

import hashlib
import random

import pytest

import shardserve_client as ss
from shardserve.catalog.roster import Roster, Shortfall


def marks(count, kind="old"):
    return [hashlib.sha256(f"{kind} {n}".encode()).hexdigest() for n in range(count)]


def grown(old, new, runs, seed=0):
    """The new shards in so many runs, each at a random place."""
    dice, whole = random.Random(seed), list(old)
    for run, at in enumerate(sorted(dice.choices(range(len(old) + 1), k=runs), reverse=True)):
        whole[at:at] = new[run::runs]
    return whole


def find(old, whole):
    """With no help from the files' times."""
    ages = random.Random(1).sample(range(len(whole)), len(whole))
    found = Roster.parse(str(Roster.of(old))).find(
        whole, ages, lambda places: [whole[p] for p in places] == old
    )
    return found if isinstance(found, Shortfall) else [whole[place] for place in found]


@pytest.mark.parametrize(
    ("old", "new", "runs"),
    [
        (1, 500, 500),
        (128, 5000, 5000),
        (129, 1400, 1400),
        (1000, 1500, 1500),
        (1000, 20_000, 7),
        pytest.param(20_000, 6000, 6000, marks=pytest.mark.slow),
        pytest.param(20_000, 50_000, 2, marks=pytest.mark.slow),
        pytest.param(100_000, 10_000, 5, marks=pytest.mark.slow),
    ],
)
def test_new_shards_may_fall_anywhere(old, new, runs):
    old = marks(old)
    assert find(old, grown(old, marks(new, "new"), runs)) == old


@pytest.mark.parametrize("count", [5, 300])
@pytest.mark.parametrize("seed", range(8))
def test_shards_may_equal_one_another(count, seed):
    dice = random.Random(seed)
    old = marks(count)
    old = grown(old, dice.choices(old, k=3), 3, seed)
    new = [*dice.choices(old, k=3), old[0], old[-1], *marks(9, "new")]
    assert find(old, grown(old, new, len(new), seed)) == old
    assert find(old, old[3:60] + old) == find(old, old + old[3:60]) == old


def test_gone_shards_are_counted():
    few, many, new = marks(100), marks(1500), marks(50, "new")
    assert find(few, grown(few[::2], new, 50)) == (50, True)
    assert find(many, many[50:] + new) == (50, False)  # A day of retention.
    assert find(many, many[:700] + many[701:] + new) == (1, False)
    assert find(many, many[:700] + new[:1] + many[701:]) == (1, False)  # Overwritten.
    assert find(many, []) == (1500, False)
    assert find(many, many[::-1]) == (0, False)
    assert find(few, few[::-1]) == few


@pytest.mark.parametrize("seed", range(10))
def test_no_more_are_said_to_be_gone_than_are(seed):
    dice, old = random.Random(seed), marks(400)
    gone = set(dice.sample(old, dice.choice([1, 2, 30])))
    whole = grown([mark for mark in old if mark not in gone], marks(200, "new"), 200, seed)
    assert 1 <= find(old, whole).gone <= len(gone)


def test_a_roster_is_small_and_its_format_is_fixed():
    sizes = {count: len(str(Roster.of(marks(count)))) for count in (16, 128, 1000, 20_000)}
    assert sizes == {16: 133, 128: 1030, 1000: 1117, 20_000: 5982}
    spelled = " ".join(str(Roster.of(marks(count))) for count in (2, 300))
    assert hashlib.sha256(spelled.encode()).hexdigest()[:16] == "710af3a7a2d51676"


@pytest.mark.parametrize(
    "text", ["", "1.2", "2.1.AAAAAAAA", "1.2.AAAAAAAA", "1.-1.", "1.1.é", "1.999."]
)
def test_a_garbled_roster_is_refused(text):
    with pytest.raises(ss.RequestError, match="garbled"):
        Roster.parse(text)
