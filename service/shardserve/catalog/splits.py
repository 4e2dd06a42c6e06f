"""The split of each of a folder's files, judged by how its name differs from the others'."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from .naming import SEPARATORS, SPLITS, word_pattern

_WORDS = (
    *SPLITS,
    *("training", "validate", "validating", "evaluation", "evaluate", "devel", "testing", "t10k"),
    *(f"{verb}{joint}out" for verb in ("hold", "held") for joint in ("", "-", "_")),
)
_ANY = "|".join(sorted(_WORDS, key=len, reverse=True))
_WORD = re.compile(rf"(?<![a-z])((?:mini)?(?:{_ANY}){{1,2}})(?:set|data)?(?![a-z])", re.I)
_INSIDE = re.compile(_ANY, re.I)
_ABBREVIATION = word_pattern(["tr", "trn", "va", "vld", "te", "tst"])
_TOKEN = re.compile(rf"[^{SEPARATORS}]+|.", re.S)


class _Mention(NamedTuple):
    """A split's word with what is before and after it, which may run into it."""

    head: str
    word: str
    tail: str


def is_training(split: str | None) -> bool:
    return split in ("train", "training", "tr", "trn")


def words_in(text: str) -> list[str]:
    """The splits that are words of the text."""
    return list(dict.fromkeys(word.lower() for word in _WORD.findall(text)))


def cores(stems: Collection[str], keeps: Callable[[str], object] | None = None) -> dict[str, str]:
    """Each stem without the words that all start or end with, up to one that `keeps` accepts."""

    def shared(rows: list[list[str]]) -> int:
        def is_trimmed(column: tuple[str, ...]) -> bool:
            return len(set(column)) == 1 and not (keeps and keeps(column[0]))

        return len(list(takewhile(is_trimmed, zip(*rows, strict=False))))

    rows = [_TOKEN.findall(stem) for stem in stems]
    start = shared(rows)
    rows = [row[start:][::-1] for row in rows]
    end = shared(rows)
    trimmed = ("".join(row[end:][::-1]).strip(SEPARATORS) for row in rows)
    return dict(zip(stems, trimmed, strict=True))


def own_splits(stems: Collection[str], declared: Collection[str]) -> dict[str, str]:
    """The splits that tell stems apart. A word that they all have tells nothing."""
    core = cores(stems)
    found = {stem: "_".join(words) for stem in stems if (words := words_in(core[stem]))}
    found = {**dict(_run_together(stems)), **found}
    if not found:  # Two letters are as likely an id, unless every name has such a pair.
        short = {stem: _ABBREVIATION.findall(core[stem]) for stem in stems}
        if all(short.values()):
            found = {stem: words[-1].lower() for stem, words in short.items()}
    if declared:
        pattern = word_pattern(declared)
        found |= {stem: words[-1] for stem in stems if (words := pattern.findall(stem))}
    return found


def _run_together(stems: Collection[str]) -> Iterator[tuple[str, str]]:
    """Splits with letters next to them, as in `traina0`, where other names bear them out."""
    core = cores(stems, keeps=_INSIDE.search)
    mentions = {
        stem: _Mention(text[: found.start()], found[0].lower(), text[found.end() :])
        for stem, text in core.items()
        if (found := _INSIDE.search(text))
    }
    leading = {s: m for s, m in mentions.items() if _starts_a_word(m, core[s])}
    alike = _by(mentions.values(), _template)
    same_length = _by(leading.values(), lambda m: (m.head, len(m.tail)))
    same_start = _by(leading.values(), lambda m: m[:2])
    with_ids = set()
    for peers in same_length:  # `val` and `dev` start too many words to be evidence.
        if len({(m.word, m.tail[:1]) for m in peers}) > 1 and any(m.word[3:] for m in peers):
            with_ids |= {m for m in peers if len(m.tail) <= 2 or not m.tail.isalpha()}
    for peers in same_start:
        if peers[0].word[3:] and len({m.tail[0] for m in peers if m.tail[:1].isalpha()}) > 3:
            with_ids |= set(peers)
    swapped = {m for peers in alike if len({m.word for m in peers}) > 1 for m in peers}
    for stem, mention in mentions.items():
        if not words_in(stem) and (mention in with_ids or mention in swapped):
            yield stem, mention.word


def _starts_a_word(mention: _Mention, text: str) -> bool:
    return not mention.head[-1:].isalpha() or text[len(mention.head)].isupper()


def _template(mention: _Mention) -> object:
    return re.sub(r"\d+", "0", f"{mention.head}/{mention.tail}")


def _by(mentions: Iterable[_Mention], key: Callable[[_Mention], object]) -> list[list[_Mention]]:
    groups = defaultdict(list)
    for mention in mentions:
        groups[key(mention)].append(mention)
    return list(groups.values())
