"""`bicam.compare`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.errors import BicamError, check_count
from bicam.explanation.explaining import explain_batch
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation
from bicam.images import Batch, Entry, Images, Progress, list_images
from bicam.methods import DEFAULT, find_method
from bicam.models import EMBEDDING, Model, Source, load
from bicam.models.embedding import has_known_embedding


def compare(
    model: Source,
    first: Images,
    second: Images,
    *,
    top: int | None = None,
    method: str = DEFAULT,
    batch_size: int | None = None,
    progress: Progress | None = None,
    failures: list[str] | None = None,
    **settings: Any,
) -> Explanation:
    """Map, on both images, what raises and what lowers the cosine of their embeddings.

        bicam.compare("facebook/dinov2-small", "query.jpg", "match.jpg").plot()

    The result holds the two images, and `scores` their cosine. With several matches it holds one
    such pair after another.

    Args:
        model: A backbone, a CLIP or SigLIP model, a classifier (whose features are compared), or
            your own module that returns one vector per image, loaded with `task="embedding"`.
        first: The query: one image.
        second: One match, or several, in any form that `explain` takes.
        top: Explain only so many matches: those most like the query, the best first.
        failures: A list in which to note unreadable matches and go on, in place of an error.
        settings: The method's own settings. The other arguments are as for `explain`.
    """
    find_method(method).settings(settings)
    if top is not None:
        check_count("top", top)
    queries, matches = list_images(first), list_images(second)
    if len(queries) != 1:
        raise BicamError(f"first is the one query, not {len(queries)} images: give those as second")
    loaded = load(model, task=EMBEDDING)
    if not (isinstance(model, Model) and model.stated_task == EMBEDDING):
        check_encoder(loaded)
    if top is not None:
        options = {"batch_size": batch_size, "progress": progress, "failures": failures}
        matches = _ranked(loaded, queries[0], matches, options)[:top]
    matching = _Matching(loaded, matches, method, settings, batch_size, progress, failures)
    # The matches are explained in the middle of the query's pass, so each image is run only once.
    question = Question(others=matching.explain_against)
    (query,) = loaded.each_batch(
        lambda batch: explain_batch(loaded, batch, question, method, settings), queries, small=True
    )
    return Explanation.join(_pairs(query, matching.result), 2 * len(matching.result))


def _ranked(
    model: Model, query: Entry, matches: Sequence[Entry], options: dict[str, Any]
) -> list[Entry]:
    """The readable matches, the best first. It keeps only their cosines, so any number fit."""
    wanted = model.predict([query.image])
    cosines: dict[int, float] = {}

    def measure(batch: Batch) -> dict[int, float]:
        found = F.cosine_similarity(model.infer(batch.inputs).columns, wanted)
        return dict(zip(batch.numbers, found.nan_to_num(-torch.inf).tolist(), strict=True))

    for part in model.each_batch(measure, matches, **options):
        cosines |= part
    if not cosines:
        raise BicamError("none of the images could be read")
    return [matches[number] for number in sorted(cosines, key=lambda number: -cosines[number])]


def best_first(pairs: Explanation) -> Explanation:
    """A result of `compare`, in order of falling cosine."""
    order = pairs.scores[::2, 0].argsort(descending=True, stable=True)
    return pairs[torch.stack([2 * order, 2 * order + 1], dim=1).flatten()]


def check_encoder(model: Model) -> None:
    """A user's own module may as well return logits, whose cosine is not what is wanted."""
    if model.output is None and not has_known_embedding(model.module):
        raise BicamError(
            f"cannot tell whether {model.name} returns an embedding or logits. If it is an "
            'embedding, load it with task="embedding" (--task embedding)'
        )


@dataclass
class _Matching:
    model: Model
    matches: Sequence[Entry]
    method: str
    settings: dict[str, Any]
    batch_size: int | None
    progress: Progress | None
    failures: list[str] | None
    result: Explanation = field(init=False)
    _embeddings: dict[int, Tensor] = field(default_factory=dict)

    def explain_against(self, query: Tensor) -> Tensor:
        """Fill in `result` for the query's embedding, and give the matches' own."""
        parts = self.model.each_batch(
            partial(self._explain_batch, query),
            self.matches,
            batch_size=self.batch_size,
            memory=find_method(self.method).cost(self.settings).memory,
            small=True,
            failures=self.failures,
            progress=self.progress,
        )
        self.result = Explanation.join(parts, len(self.matches))
        return torch.cat([self._embeddings[number] for number in sorted(self._embeddings)])

    def _explain_batch(self, query: Tensor, batch: Batch) -> Explanation:
        def the_query(embeddings: Tensor) -> Tensor:
            self._embeddings.update(zip(batch.numbers, embeddings.split(1), strict=True))
            return query

        question = Question(others=the_query)
        return explain_batch(self.model, batch, question, self.method, self.settings)


def _pairs(query: Explanation, matches: Explanation) -> Iterator[Explanation]:
    """The query has a column for each match, and each match one for the query."""
    for number in range(len(matches)):
        match = matches[number]
        values = query.values[:, number : number + 1]
        yield replace(
            match,
            values=values,
            geometry=query.geometry,
            photos=query.photos,
            sources=query.sources,
        )
        yield match
