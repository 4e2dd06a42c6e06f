"""Nested and overlapping views, against a model of plain lists; and what a mix must agree on."""

import io
from collections import Counter

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_support import ROWS, all_ids

import shardserve
import shardserve_client as ss

HALVES = {"a": 0.5, "b": 0.5}
STEPS = st.one_of(
    st.tuples(st.just("where"), st.integers(0, 4)),
    st.tuples(
        st.just("slice"), st.sampled_from([slice(40), slice(20, None), slice(None, None, -2)])
    ),
    st.tuples(st.just("list"), st.lists(st.integers(0, 9), min_size=1, max_size=4)),
    st.tuples(st.just("split"), st.tuples(st.sampled_from([None, "user"]), st.sampled_from("ab"))),
)
CHAINS = st.lists(STEPS, max_size=3)


def held(view):
    return all_ids(view, 2000) if len(view) else []


def follow(view, model, chain):
    """The view after each step, and the ids that it must hold."""
    for kind, value in chain:
        if kind == "where":
            view, model = view.where(f"label != {value}"), [i for i in model if i % 5 != value]
        elif kind == "slice":
            view, model = view[value], model[value]
        elif kind == "list" and model:
            places = [place % len(model) for place in value]
            view, model = view[places], [model[place] for place in places]
        elif kind == "split" and (parts := checked_split(view, [model], value[0])):
            view, model = parts[value[1]], held(parts[value[1]])
        assert held(view) == model
    return view, model


def checked_split(view, models, by, sources=None):
    """The parts, which are disjoint and cover the models; or None if they rightly cannot be."""
    everything = Counter(i for model in models for i in model)
    try:
        parts = view.split(HALVES, by=by)
    except ss.RequestError as error:
        if error.code == "no_steps":
            return None
        assert "Split first" in str(error)
        assert by is None
        assert max(everything.values()) > 1
        return None
    # A mix gives every record of its sources within a few epochs.
    a, b = (
        set(all_ids(part, 2000, epochs=sources or 1) if len(part) else ())
        for part in parts.values()
    )
    assert not a & b
    assert a | b == set(everything)
    assert sum(map(len, parts.values())) == everything.total()
    if by:
        assert not {i % 97 for i in a} & {i % 97 for i in b}
        assert len({i % 97 for i in everything}) < 20 or (a and b)
    return parts


@settings(max_examples=30)
@given(one=CHAINS, other=CHAINS, last=CHAINS, by=st.sampled_from([None, "user"]))
def test_nested_and_overlapping_views_hold_what_lists_do(local, one, other, last, by):
    base, ids = local[0].take(120), list(range(120))
    views, models = zip(follow(base, ids, one), follow(base, ids, other), strict=True)
    if all(models):
        mixed = ss.mix([(view, 1) for view in views])
        checked_split(mixed, models, by, sources=3)
        follow(mixed[:], held(mixed), last)


@pytest.mark.parametrize("outer", [0.8, 0.9])
def test_a_split_by_inside_another_gives_the_fractions_asked_for(rows, outer):
    train = rows.split({"train": outer, "test": 1 - outer}, by="id")["train"]
    for view, by in [(train, "id"), (train.rename({"id": "n"}), "n"), (ss.mix([(train, 1)]), "id")]:
        parts = view.split({"train": 0.8, "val": 0.2}, by=by)
        assert len(parts["val"]) / len(train) == pytest.approx(0.2, abs=0.04)
    inner = parts["train"].split({"train": 0.8, "val": 0.2}, by="id")
    assert len(inner["val"]) / len(parts["train"]) == pytest.approx(0.2, abs=0.04)


def test_a_repeated_hash_is_refused_and_so_is_its_state(training_server, local):
    op = {"op": "split", "weights": [0.8, 0.2], "part": 0, "by": "id"}
    view = {"dataset": "rows", "ops": [op, op]}
    assert "another seed" in training_server.http.post("/v1/count/records", json=view).text
    once = local[0].split({"a": 0.8, "b": 0.2}, by="id")["a"]
    state = once.batches(4).state_dict()
    state["view"] += "." + state["view"]
    twice = once.split({"a": 0.8, "b": 0.2}, by="id")
    with pytest.raises(ss.MismatchError, match="other data"):
        twice["a"].batches(4).load_state_dict(state)
    assert all_ids(twice["b"])[:5] == [2, 12, 16, 23, 27]  # A held-out set may never change.


def test_a_split_of_overlapping_sources_is_disjoint_or_refused(rows):
    ones, rest = rows.where("label == 1"), rows.where("label != 1")
    oversampled = ss.mix([(rows, 0.5), (ones, 0.5)])
    for view in (oversampled, ss.mix([(oversampled, 1)]), ss.mix([(ones, 1), (rest, 1)])[:]):
        with pytest.raises(ss.RequestError, match="Split first"):
            view.split(HALVES)
    for view, by in [
        (oversampled, "id"),
        (ss.mix([(ones, 1), (rest, 1)]), None),
        (ss.mix([(rows, 1), (rows, 2), (ones, 0)]), None),
    ]:
        a, b = (set(all_ids(part, 999, epochs=4)) for part in view.split(HALVES, by=by).values())
        assert (a & b, len(a | b)) == (set(), ROWS)


def test_datasets_that_share_a_file_overlap(tmp_path):
    with shardserve.Writer(tmp_path / "all", shards=2) as writer:
        for number in range(40):
            writer.write({"id": number})
    whole, half = map(shardserve.open, [tmp_path / "all", max(tmp_path.glob("all/*.tfrecord"))])
    with pytest.raises(ss.RequestError, match="Split first"):
        ss.mix([(whole, 1), (half, 1)]).split(HALVES)


def test_a_mix_must_agree_only_on_what_is_read(tmp_path):
    def source(size, classes, **more):
        PIL.Image.new("RGB", (size, size)).save(png := io.BytesIO(), "PNG")
        record = {"id": size, "action": np.zeros(size), "ids": [1] * size, "label": 0, **more}
        options = {"specs": {"image": ss.Image(size)}, "class_names": {"label": classes}}
        with shardserve.Writer(tmp_path / str(size), **options) as writer:
            writer.write({**record, "image": png.getvalue()})
        return shardserve.open(tmp_path / str(size))

    mixed = ss.mix(
        [(source(7, ["a", "b"], kind=1, own=1), 1), (source(14, ["b", "a"], kind="x"), 1)]
    )
    for view in (mixed, ss.mix([(mixed, 1)]), mixed.rename({"own": "mine"}).take(2)):
        assert sorted(all_ids(view)) == [7, 14]
        for names in (None, ["action"], ["image"], ["ids"], ["label"], ["kind"]):
            with pytest.raises(ss.RequestError, match="sources disagree") as caught:
                view.batches(2, names)
            assert not names or repr(names[0]) in str(caught.value)
        specs = {"image": ss.Image(4), "ids": ss.Padded(), "action": ss.Raw("float64", (-1, 7))}
        batch = next(view.batches(2, specs))
        assert (batch["image"].shape, batch["ids"].shape) == ((2, 4, 4, 3), (2, 14))
    with pytest.raises(ss.RequestError, match="only source 0 has 'own'"):
        mixed.batches(2, ["own"])
    with pytest.raises(ss.RequestError, match="class names of 'label'"):
        mixed.take(2).where("label == 0")
    dropped = dict.fromkeys(["action", "image", "ids", "label", "kind", "own"])
    assert list(mixed.rename(dropped)[0]) == ["id"]
