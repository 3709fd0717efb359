"""The vision tower of a vision-language model: where its keys lie.

The tower's batch is the views of one photo, and each window may be a call of its own. So a site
may cover any part of a view, and its layer is found by counting how often its keys were seen.
"""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, final
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bicam.errors import BicamError
from bicam.images import Views
from bicam.labels import Labels
from bicam.models import WORDS, Model, Readout
from bicam.models.vision_language import writer_of
from bicam.tracing.calls.attention import Attention
from bicam.tracing.calls.mode import AttentionMode
from bicam.tracing.places import boxes
from bicam.tracing.places.grids import TokenMap
from bicam.tracing.places.locating import Irregular, locate
from bicam.tracing.places.origins import Origins, boxes_of, is_placed, set_boxes
from bicam.tracing.probing.cache import ProbeCache
from bicam.tracing.probing.survey import IRREGULAR, Enough
from bicam.tracing.structure import Pooling, Site, Structure

USE_SDPA = 'load it with attn_implementation="sdpa"'


class Tower(NamedTuple):
    structure: Structure
    """Its calls end where the language model starts."""
    tokens: TokenMap | None
    """Where the language model's image tokens lie in each view, if they form a grid."""


_caches: WeakKeyDictionary[nn.Module, ProbeCache[Tower]] = WeakKeyDictionary()


def tower_of(
    model: Model, modules: list[nn.Module], inputs: dict[str, Any], views: Views, kind: Hashable
) -> Tower:
    """Probed once for each `kind` of image input. `modules` comes from `model.frozen()`."""
    cache = _caches.setdefault(model.module, ProbeCache())
    cache.forget_if_changed(modules)
    return cache.get(kind, modules, lambda: _TowerSurvey(model, views).run(inputs))


@final
class _TowerSurvey(AttentionMode):
    """Follows the pixels to the language model's door. It needs no values, so it skips the work."""

    def __init__(self, model: Model, views: Views) -> None:
        super().__init__()
        self.model, self.views = model, views
        self.calls: list[Site | None] = []
        self.trouble = f"it runs no attention that torch can see: {USE_SDPA}"
        self._origins = Origins(on_read=lambda: None)
        self._embeddings: Tensor | None = None
        self._layers_at = Counter[complex]()
        self._located: dict[bytes, TokenMap | None] = {}

    def run(self, inputs: dict[str, Any]) -> Tower:
        writer, pixels = writer_of(self.model), inputs["pixel_values"].clone()
        set_boxes(pixels, self.views.like(pixels, boxes.of_pixels(self.views.shape)))
        stopping = writer.get_decoder().register_forward_pre_hook(self._stop, with_kwargs=True)
        with stopping, suppress(Enough), torch.no_grad(), self, self._origins:
            self.model.module(**inputs | {"pixel_values": pixels})
        if not any(self.calls):
            raise BicamError(
                f"cannot tell where the tokens of {self.model.name} lie: {self.trouble}"
            )
        last = max(site.before for site in self.calls if site)
        structure = Structure(
            calls=tuple(site and replace(site, after=last - site.before) for site in self.calls),
            readout=Readout(WORDS, Labels(())),
            unsquashed=False,
            pooling=Pooling.MIXED,
            rows=None,
            convolutions=False,
            in_place=False,
        )
        is_image = inputs["input_ids"].cpu() == getattr(writer.config, "image_token_id", -1)
        found = self._token_boxes(self._embeddings)
        if found is None or found.shape != is_image.shape or not is_image.any():
            return Tower(structure, None)
        return Tower(structure, self._locate(found[is_image]))

    def _stop(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._embeddings = kwargs.get("inputs_embeds")
        raise Enough

    def operate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is F.linear:  # One output channel has the places of them all.
            one = function(args[0], args[1][:1])
            return one.expand(*one.shape[:-1], len(args[1])).contiguous()
        if function is Tensor.__getitem__ and _keeps_all(args[1]):
            return function(args[0], torch.ones_like(args[1]))
        return function(*args, **kwargs)

    def attend(self, attention: Attention) -> Tensor:
        self._origins.paused = True
        value = attention.value
        self.calls.append(self._site(attention))
        output = value.new_zeros(*value.shape[:-2], attention.queries, value.shape[-1])
        self._origins.paused = False
        return output

    def _site(self, attention: Attention) -> Site | None:
        found = self._token_boxes(attention.value)
        if found is None or (located := self._locate(found.flatten())) is None:
            return None
        shape = attention.queries, attention.value.shape[-2]
        keys, heads = located.without_heads(shape[1])
        places = set(found.reshape(-1, shape[1])[0].tolist()) - {0j}
        before = max((self._layers_at[place] for place in places), default=0)
        self._layers_at.update(places)
        return Site(
            keys=keys,
            outer=located.outer,
            heads=heads,
            shape=shape,
            is_softmax=attention.is_softmax,
            before=before,
            after=0,
            is_read=True,
            block=None,
        )

    def _token_boxes(self, tokens: Tensor | None) -> Tensor | None:
        found = boxes_of(tokens)
        if tokens is None or found is None or not is_placed(tokens):
            return None
        if found.real.isinf().any():
            self.trouble = f"it {self._origins.lost_at}"
            return None
        return boxes.union(found, [-1]).expand(*tokens.shape[:-1], 1)[..., 0]

    def _locate(self, found: Tensor) -> TokenMap | None:
        """Most layers have their tokens where an earlier one has."""
        key = found.numpy().tobytes()
        if key not in self._located:
            try:
                if len(found) % len(self.views.boxes):
                    raise Irregular
                self._located[key] = locate(found, self.views.shape, None)
            except Irregular:
                self._located[key], self.trouble = None, IRREGULAR
        return self._located[key]


def _keeps_all(index: Any) -> bool:
    """As when a model drops the views that only pad a batch. With one photo there are none."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.ndim == 1 and bool(index.all())
