"""Between an answer's text, its tokens and its words."""

import operator
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from bicam.errors import BicamError

_ANCHOR = "\n"
"""Some tokenizers add or drop a space at the start of a text, which an answer is not."""
_PART_OF_A_NUMBER = "%#-"
_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class Word(NamedTuple):
    text: str
    span: tuple[int, int]
    """In the answer's text."""
    tokens: slice
    lead: str
    """What its tokens hold before it, such as a space."""


def encode(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text that follows other text."""
    anchor, both, alone = (
        tokenizer.encode(each, add_special_tokens=False) for each in (_ANCHOR, _ANCHOR + text, text)
    )
    return both[len(anchor) :] if both[: len(anchor)] == anchor else alone


def split(tokenizer: Any, tokens: Sequence[int]) -> tuple[str, list[Word]]:
    """The text, and its words. The punctuation around a word is no part of it."""
    anchor = tokenizer.encode(_ANCHOR, add_special_tokens=False)
    plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    decoded = [tokenizer.decode([*anchor, *tokens[:n]], **plainly) for n in range(len(tokens) + 1)]
    whole = decoded[-1]
    borders = [len(commonprefix([start, whole])) for start in decoded]  # noqa: RUF071
    # A token may hold only some of a character's bytes, and then reaches into that character.
    ends = [at + (at < len(start)) for at, start in zip(borders, decoded, strict=True)][1:]
    offset, words = len(whole) - len(whole.lstrip()), []
    for start, end in _spans(whole, set(borders)):
        own = [n for n in range(len(tokens)) if borders[n] < end and ends[n] > start]
        first = own[0]
        if first and whole[borders[first - 1] : start] == " ":
            first -= 1  # As before a digit: a space that other words have in their first token.
        span, lead = (start - offset, end - offset), whole[borders[first] : start]
        words.append(Word(whole[start:end], span, slice(first, own[-1] + 1), lead))
    return whole.strip(), words


def _spans(text: str, borders: set[int]) -> Iterable[tuple[int, int]]:
    """In a script without spaces, a word ends where a token does."""
    for found in re.finditer(r"\S+", text):
        inside = range(found.start() + 1, found.end())
        cuts = [at for at in inside if at in borders and _lacks_spaces(text[at - 1 : at + 1])]
        for start, end in pairwise([found.start(), *cuts, found.end()]):
            marks = {c for c in text[start:end] if unicodedata.category(c).startswith("P")}
            if set(text[start:end]) - marks:
                around = "".join(marks.difference(_PART_OF_A_NUMBER))
                first = end - len(text[start:end].lstrip(around))
                yield first, first + len(text[first:end].rstrip(around))


def _lacks_spaces(letters: str) -> bool:
    return any(unicodedata.name(letter, "").startswith(_WITHOUT_SPACES) for letter in letters)


def choose(words: Sequence[Word], wanted: Any) -> list[int]:
    """The numbers of the words that a user named. A text stands for each place that it has."""
    if wanted is None:
        return list(range(len(words)))
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    is_one = isinstance(wanted, str) or not isinstance(wanted, Iterable)
    found = [number for each in ([wanted] if is_one else wanted) for number in _find(words, each)]
    if not found:
        raise BicamError("words is empty")
    return list(dict.fromkeys(found))


def _find(words: Sequence[Word], wanted: Any) -> list[int]:
    if isinstance(wanted, str):
        key = _folded(wanted)
        if found := [number for number, word in enumerate(words) if _folded(word.text) == key]:
            return found
        if not re.fullmatch(r"-?\d+", key):
            known = " ".join(word.text for word in words)
            raise BicamError(f"the answer has no word {wanted!r}; its words: {known}")
        wanted = int(key)
    if isinstance(wanted, bool) or not hasattr(wanted, "__index__"):
        raise BicamError(f"a word is a text or a number, not {wanted!r}")
    if not -len(words) <= operator.index(wanted) < len(words):
        raise BicamError(f"word {wanted} is out of range: use 0 to {len(words) - 1}")
    return [operator.index(wanted) % len(words)]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()
