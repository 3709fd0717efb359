"""`bicam.compare`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bicam.errors import BicamError
from bicam.explanation.explaining import explain_batch
from bicam.explanation.question import Question
from bicam.explanation.result import Explanation
from bicam.images import Batch, Images, Progress, list_images
from bicam.methods import DEFAULT, find_method
from bicam.models import EMBEDDING, Source, load


def compare(
    model: Source,
    first: Images,
    second: Images,
    *,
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
            your own module that returns one vector per image.
        first: The query: one image.
        second: One match, or several, in any form that `explain` takes.
        failures: A list in which to note unreadable matches and go on, in place of an error.
        settings: The method's own settings. The other arguments are as for `explain`.
    """
    memory = find_method(method).cost(settings).memory
    queries, matches = list_images(first), list_images(second)
    if len(queries) != 1:
        raise BicamError(f"first is the one query, not {len(queries)} images: give those as second")
    loaded = load(model, task=EMBEDDING)
    explained: list[Explanation] = []

    def explain_matches(query: Tensor) -> Tensor:
        """Called once the query's own pass is done, so that each image is run only once."""
        embeddings: list[Tensor] = []

        def explain_some(batch: Batch) -> tuple[Explanation, Tensor]:
            own: list[Tensor] = []

            def the_query(found: Tensor) -> Tensor:
                own.append(found)
                return query

            return explain_batch(loaded, batch, Question(others=the_query), method, settings), own[
                -1
            ]

        def parts() -> Iterator[Explanation]:
            for part, found in loaded.each_batch(
                explain_some,
                matches,
                batch_size=batch_size,
                memory=memory,
                small=True,
                failures=failures,
                progress=progress,
            ):
                embeddings.append(found)
                yield part

        explained[:] = [Explanation.join(parts(), len(matches))]
        return torch.cat(embeddings)

    question = Question(others=explain_matches)
    (query,) = loaded.each_batch(
        lambda batch: explain_batch(loaded, batch, question, method, settings), queries, small=True
    )
    return Explanation.join(_pairs(query, explained[0]), 2 * len(explained[0]))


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
