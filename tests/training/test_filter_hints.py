"""What a filter that is written as in SQL or pandas is told."""

import re

import pytest

from shardserve.pipeline.views.predicate import Predicate
from shardserve_client.core.schema import Feature, Schema
from shardserve_client.errors import RequestError

TYPES = {"payment_type": "bytes", "fare": "float32", "label": "int64", "trip miles": "float32"}
SCHEMA = Schema(
    "example",
    [
        Feature(
            name=name,
            type=type,
            present=1,
            optional=False,
            min_length=1,
            max_length=1,
            class_names=["cat", "dog"] if name == "label" else None,
        )
        for name, type in TYPES.items()
    ],
)

HINTS = {
    "text needs quotes: write 'Cash'": [
        "payment_type == Cash",
        "fare > 1 and `payment_type`!=Cash",
        "payment_type in [Cash, Card]",
        "payment_type not in ('Card', Cash)",
        "contains(payment_type, Cash)",
        "Cash == payment_type",
    ],
    "text needs quotes: write 'Credit Card'": ["payment_type == Credit Card and fare > 1"],
    "text needs quotes: write 'dog'": ["label == dog", "label in [dog]"],
    "write >=": ["fare => 5", "fare=>5", "fare ≥ 5", "fare > = 5"],
    "write <=": ["fare =< 5", "fare ≤ 5"],
    "write !=": ["fare <> 5", "fare !== 5", "fare =! 5"],
    "write == to": ["fare = 5", "fare === 5", "payment_type='Cash'"],
    "write 'and'": ["fare > 1 && fare < 5", "(fare > 1) & (fare < 5)"],
    "write 'or'": ["fare > 1 || label == 1"],
    "write 'not'": ["!(fare > 1)", "~(fare > 1)"],
    "write and, or, not and in in lower case": [
        "fare > 1 AND fare < 5",
        "NOT fare > 1",
        "NOT (fare > 1)",
        "label IN (1, 2)",
        "label not IN (1, 2)",
    ],
    "write has(x)": [
        "fare IS NOT NULL",
        "fare is None",
        "payment_type == None",
        "fare != null",
        "fare.isna()",
        "fare.notnull()",
    ],
    "write x != x": ["fare == NaN", "isnan(fare)"],
    "write contains(x": [
        "payment_type LIKE '%ash%'",
        "payment_type not like 'C%'",
        "payment_type.str.contains('ash', na=False)",
        "payment_type contains 'ash'",
    ],
    "write 1 <= x <= 5": ["fare BETWEEN 1 AND 5", "fare.between(1, 5)"],
    "name the feature again": ["fare > 1 and < 5"],
    "x in [1, 2]": ["label.isin([1])", "label in {1, 2}", "label == 1 or 2", "label == 1, 2"],
    "write 'in'": ["label == [1, 2]"],
    "write len(x)": ["length(payment_type) > 1", "payment_type.str.len() > 1"],
    "write the feature's name alone": ["df['fare'] > 1", "df.fare > 1"],
    "write the condition alone": ["WHERE fare > 1", "select * from t where fare > 1"],
    "leave this out": ["fare > 1 LIMIT 5", "fare > 1;"],
    "write 1 or 0": ["label == True"],
    "use straight quotes": ["payment_type == “Cash”"],
    "a date needs quotes": ["payment_type >= 2026-01-01"],
    "without separators": ["fare > 1,000", "fare > 1_000"],
    "write `trip miles`": ["trip miles > 1"],
    "a hyphen in backticks": ["trip-miles > 1"],
    "no arithmetic": ["fare * 2 > 1", "label % 2 == 0", "fare -1 > 0", "fare / 2 > 1"],
    "no indexing": ["label[0] == 1"],
    "a number, without quotes": ["fare == '5'"],
    "Did you mean 'label'": ["fare > lable", "lable == 1"],
}


@pytest.mark.parametrize(
    ("expression", "hint"), [(text, hint) for hint, texts in HINTS.items() for text in texts]
)
def test_a_hint_points_the_right_way(expression, hint):
    with pytest.raises(RequestError, match=f"at column.*{re.escape(hint)}") as caught:
        Predicate(expression, SCHEMA)
    assert ("needs quotes" in str(caught.value)) == ("needs quotes" in hint)


@pytest.mark.parametrize(
    "expression",
    ["fare != fare", "fare < 1e999", "-1 < fare < 1", "not any(fare > 1)", "not has(`trip miles`)"],
)
def test_what_the_hints_advise_is_accepted(expression):
    assert Predicate(expression, SCHEMA).layouts
