"""Class names, and finding a class from what a user typed."""

import difflib
import operator
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, final

from bicam.errors import BicamError
from bicam.files.tables import whole_number

WORDNET_ID = re.compile(r"n\d{8}")


def short(name: str, width: int = 26, synonyms: bool = True) -> str:
    """A label cut down for a title: whole synonyms as far as they fit."""
    name = WORDNET_ID.sub("", name, count=1).strip(", ") or name
    while synonyms and len(name) > width and ", " in name:
        name = name.rpartition(", ")[0]
    return name if len(name) <= width + 8 else name[: width + 7] + "…"


def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _spellings(name: str) -> set[str]:
    words = WORDNET_ID.sub(lambda found: found[0] + ",", name, count=1)
    return {_fold(part) for part in (name, *words.split(","))} - {""}


def _prompt_spellings(prompt: str) -> set[str]:
    """The whole text, and "cat" for "a photo of a cat."."""
    thing = re.sub(r"^(an? (photo|picture|image) of )?(an? |the )?|\.$", "", _fold(prompt))
    return {_fold(prompt), thing} - {""}


@cache
def imagenet(subset: str = "imagenet-1k") -> dict[str, str]:
    """WordNet id to synonyms, in class order."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return {key: info.label_name_to_description(key) for key in info.label_names()}


def described(name: str) -> str:
    """A WordNet id with its words, where ImageNet has them."""
    return f"{name} {imagenet().get(name, '')}".strip() if WORDNET_ID.fullmatch(name) else name


@final
class Labels:
    """A model's class names, searchable by any synonym in any letter case.

    Without `synonyms` the names are prompts, in which a comma is just text.
    """

    def __init__(self, names: Sequence[str], synonyms: bool = True) -> None:
        self.names, self.synonyms = tuple(names), synonyms

    def short(self, index: int, width: int = 26) -> str:
        return short(self.names[index], width, self.synonyms)

    @cached_property
    def _by_spelling(self) -> dict[str, list[int]]:
        table = defaultdict(list)
        for index, name in enumerate(self.names):
            for spelling in _spellings(name) if self.synonyms else _prompt_spellings(name):
                table[spelling].append(index)
        return dict(table)

    @cached_property
    def _imagenet(self) -> Labels:
        """ImageNet's ids and synonyms, if these are ImageNet's classes in its order."""
        if len(self.names) == 1000:
            full = [f"{key} {words}" for key, words in imagenet().items()]
            agree = sum(
                bool(_spellings(a) & _spellings(b)) for a, b in zip(self.names, full, strict=True)
            )
            if agree >= 950:
                return Labels(full)
        return Labels(())

    def matches(self, name: str) -> list[int]:
        key = _fold(name)
        found = self._by_spelling.get(key) or self._imagenet._by_spelling.get(key, [])
        if not found and WORDNET_ID.fullmatch(key) and not self._imagenet.names:
            words = imagenet().get(key) or imagenet("imagenet-22k").get(key, "")
            found = self._by_spelling.get(_fold(words), [])
        exact = [index for index in found if self.names[index] == name]
        return exact if len(exact) == 1 else found

    def find(self, wanted: Any) -> int:
        """The index of a class given as an index or a name."""
        if isinstance(wanted, str):
            found = self.matches(wanted)
            if len(found) == 1:
                return found[0]
            if found:
                raise BicamError(
                    f"class {wanted!r} is ambiguous; give an index: {self._list(found)}"
                )
            if not wanted.strip().isdecimal():
                raise BicamError(f"unknown class {wanted!r}; candidates: {self._closest(wanted)}")
            wanted = int(wanted)
        if isinstance(wanted, bool) or not hasattr(wanted, "__index__"):
            raise BicamError(f"a class is an index or a name, not {wanted!r}")
        if not 0 <= (index := operator.index(wanted)) < len(self.names):
            raise BicamError(f"class {index} is out of range: use 0 to {len(self.names) - 1}")
        return index

    def find_column(self, cells: Iterable[Any]) -> dict[Any, int]:
        """The class of each cell of a column, whose text is all names or all indices.

        Numbers are names if the model has a class called by every one of them.
        """
        cells = list(dict.fromkeys(cells))
        numbers = {cell: whole_number(cell) for cell in cells}
        text = [cell for cell in cells if isinstance(cell, str)]
        names = {cell: self._name_for(cell) for cell in text}
        unnamed = [cell for cell in text if not self.matches(names[cell])]
        words = [cell for cell in text if numbers[cell] is None]
        if words and unnamed and not set(words) & set(unnamed):
            raise BicamError(
                f"{words[0]!r} is a name and {unnamed[0]} is not: give all names or all indices"
            )
        wanted = {cell: cell if number is None else number for cell, number in numbers.items()}
        if words or not unnamed:
            wanted |= names
        return {cell: self.find(wanted[cell]) for cell in cells}

    def _name_for(self, cell: str) -> str:
        """A spreadsheet saves the class called 007 as 7 or 7.0."""
        number = whole_number(cell)
        if number is None or self.matches(cell):
            return cell
        return self._by_number.get(number, cell)

    @cached_property
    def _by_number(self) -> dict[int | None, str]:
        return {whole_number(name): name for name in self.names}

    def _closest(self, name: str) -> str:
        key, table = _fold(name), self._by_spelling
        near = [spelling for spelling in table if key in spelling.split()]
        near += difflib.get_close_matches(key, table, n=5, cutoff=0.5)
        found = dict.fromkeys(index for spelling in near for index in table[spelling])
        return self._list(list(found) or range(len(self.names)))

    def _list(self, indices: Sequence[int]) -> str:
        shown = "; ".join(f"{index} {self.short(index, 40)}" for index in indices[:8])
        return shown + ("; ..." if len(indices) > 8 else "")


@lru_cache(maxsize=8)
def labels_for(names: tuple[str, ...] | None, count: int, synonyms: bool = True) -> Labels:
    """The labels of a head with `count` classes."""
    if names is None:
        return Labels([f"class {index}" for index in range(count)])
    if len(names) != count:
        raise BicamError(f"there are {len(names)} labels, but the model has {count} classes")
    return Labels(names, synonyms)
