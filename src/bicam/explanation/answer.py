"""What an explanation of a vision-language model holds besides its maps."""

import math
from dataclasses import dataclass, replace
from typing import Any, final

DEPENDS = math.log(2)
"""A word depends on the photo if that at least doubles or halves its probability."""


def times(dependence: float) -> str:
    """As the factor by which the photo multiplies or divides the word's probability."""
    factor = float(f"{math.exp(min(abs(dependence), 700)):.2g}")
    return ("\u00d7" if dependence >= 0 else "\u00f7") + f"{factor:g}"


@final
@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    spans: tuple[tuple[int, int], ...]
    """Where each word starts and ends in the text."""
    dependence: tuple[float, ...]
    """Each word's log-probability with the photo, less that without it."""
    cut_short: bool = False
    """Whether the model had not finished when it reached `max_tokens`."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Answer:
        spans, dependence = tuple(map(tuple, fields["spans"])), tuple(fields["dependence"])
        return replace(cls(**fields), spans=spans, dependence=dependence)

    def pieces(self) -> list[tuple[str, int | None]]:
        """The text as words with their numbers, and what lies between them with None."""
        pieces: list[tuple[str, int | None]] = []
        done = 0
        for number, (start, end) in enumerate(self.spans):
            pieces += [(self.text[done:start], None), (self.text[start:end], number)]
            done = end
        pieces.append((self.text[done:] + (" …" if self.cut_short else ""), None))
        return [piece for piece in pieces if piece[0]]

    def most_dependent(self, words: list[int], limit: int) -> list[int]:
        """Those of these words that depend on the photo, in order; at least one."""
        ranked = sorted(words, key=lambda word: -abs(self.dependence[word]))[:limit]
        return sorted([w for w in ranked if abs(self.dependence[w]) >= DEPENDS] or ranked[:1])
