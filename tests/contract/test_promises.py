"""Nothing that a release offered is taken away, and nothing is offered by accident."""

import ast
import re

import pytest
import surface


@pytest.mark.parametrize(
    "part",
    [
        pytest.param(part, marks=[pytest.mark.slow] * (part is surface.adapters), id=part.__name__)
        for part in surface.SURFACES
    ],
)
def test_the_surface_is_as_promised(part):
    # A discriminator's mapping only repeats the alternatives, which are facts of their own.
    promised, today = (
        {re.sub(r'"mapping": {.*?}, ', "", fact) for fact in facts}
        for facts in (surface.promised(part), part())
    )
    gone, new = ("\n".join(sorted(facts)) for facts in (promised - today, today - promised))
    assert not gone, f"Users rely on these, which have changed or gone:\n{gone}"
    record = f"python tests/contract/surface.py {part.__name__}"
    assert not new, f"These are new. To promise them for good, run `{record}`:\n{new}"


def test_no_released_fact_has_left_the_promised_lists():
    released = sorted(surface.PROMISED.parent.glob("stored/*/surface/*.txt"))
    assert released
    for path in released:
        promised = (surface.PROMISED / path.name).read_text().splitlines()
        assert not set(path.read_text().splitlines()) - set(promised), path


def codes_in(source):
    source += "\nclass Base(ShardserveError): ...\nclass Late(Base): ..."
    return set(surface.error_codes([list(ast.walk(ast.parse(source)))]))


@pytest.mark.parametrize(
    "source",
    [
        "Late('message', 'found')",
        "errors.Base('message', code='found' if x else error.code)",
        "class Own(Late):\n    code: str = 'found'",
        "error.code = 'found'",
        "def fault(text, code='found'): return Late(text, code)",
        "def refuse(status, text, code): ...\nrefuse(400, 'message', 'found')",
    ],
)
def test_each_way_of_giving_a_code_is_seen(source):
    assert codes_in(source) == {"found"}


def test_a_computed_code_is_refused():
    with pytest.raises(AssertionError, match="as a literal"):
        codes_in("Late('message', f'bad_{noun}')")


def test_the_manual_lists_every_error_code():
    manual = (surface.PROMISED.parents[2] / "docs/http.md").read_text()
    assert not {code for code in surface.promised(surface.errors) if f"`{code}`" not in manual}
