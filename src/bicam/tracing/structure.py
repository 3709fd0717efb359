"""What the probe finds out about a model: its attention sites, and what its head reads."""

from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from bicam.models import Readout
from bicam.tracing.calls.attention import Attention
from bicam.tracing.places.grids import Grid, TokenMap


class Pooling(Enum):
    TOKEN = "a class-token head"
    TOKEN_AND_PATCHES = "a head that reads the class token and the patches"
    PATCHES = "a head that pools patches"
    ATTENTION = "an attention-pooling head"
    MIXED = "windows, stages, branches or mixed attention weights"


def is_pool(shape: tuple[int, int]) -> bool:
    """Whether a few queries gather from more keys."""
    queries, keys = shape
    return queries <= 32 and queries < keys


class Block(NamedTuple):
    """The largest module around one attention whose input and result are the same tokens."""

    module: nn.Module
    tokens: TokenMap
    channels: int
    """The axis of its input that does not count tokens."""
    projection: nn.Module | None
    """The layer that takes the attention's output."""
    results: int | None
    """How many things it returns, if it returns a tuple."""

    def paint(self, values: Tensor) -> Tensor:
        """One value per token of its input, on the grid."""
        return self.tokens.paint(self.tokens.by_image(values))

    def averaged(self, tokens: Tensor) -> Tensor:
        """Its input or result, with each token replaced by the mean of its image's."""
        last = tokens.movedim(self.channels, -1)
        inner = len(self.tokens.cells) // self.tokens.outer
        by_image = last.reshape(self.tokens.outer, -1, inner, last.shape[-1])
        means = by_image.mean((0, 2), keepdim=True).expand_as(by_image)
        return means.reshape(last.shape).movedim(-1, self.channels)


@final
@dataclass(frozen=True, eq=False)
class Site:
    """An attention call whose keys have places in the image."""

    keys: TokenMap
    """For one image's windows and keys. The heads share it."""
    outer: int
    """In the model's own tensor, the image axis lies inside this many other entries."""
    heads: int
    shape: tuple[int, int]
    """The number of queries, and of keys in a window."""
    is_softmax: bool
    before: int
    after: int
    """The longest chain of sites that lead to this one, and that follow from it."""
    is_read: bool
    """Whether the output has a gradient here when attention is cut."""
    block: Block | None

    @property
    def grid(self) -> Grid:
        return self.keys.grid

    @property
    def is_pool(self) -> bool:
        return is_pool(self.shape)

    @property
    def windows(self) -> int:
        return len(self.keys.cells) // self.shape[1]

    def paint(self, values: Tensor) -> Tensor:
        """One value per key, `[..., images x windows, keys]`, to `[..., images, rows, cols]`."""
        if self.windows > 1:
            values = values.unflatten(-2, (-1, self.windows)).flatten(-2)
        return self.keys.paint(values)

    def is_grouped(self, x: Tensor) -> bool:
        return self.outer == 1 and x.ndim == 4 and x.shape[1] == self.heads

    def grouped(self, x: Tensor) -> Tensor:
        """From the model's own leading axes to `[images x windows, heads]`."""
        inner = self.windows * self.heads // self.outer
        by_image = x.reshape(self.outer, -1, inner, *x.shape[-2:]).transpose(0, 1)
        return by_image.reshape(-1, self.heads, *x.shape[-2:])

    def ungrouped(self, x: Tensor, leading: tuple[int, ...]) -> Tensor:
        inner = self.windows * self.heads // self.outer
        as_given = x.reshape(-1, self.outer, inner, *x.shape[-2:]).transpose(0, 1)
        return as_given.reshape(*leading, *x.shape[-2:])

    def standard(self, attention: Attention) -> Attention:
        """The attention as methods see it."""
        if not self.is_grouped(attention.value):
            attention = attention.regrouped(self.grouped)
        if not self.is_softmax:
            attention = replace(attention, given_scores=None)
        attention.windowed = self.windows > 1
        return attention


@final
@dataclass(frozen=True)
class Structure:
    """All that passes need to know of a model, for one shape of input."""

    calls: tuple[Site | None, ...]
    """Every attention call in order; None for one that sees no places, such as a text tower's."""
    readout: Readout
    unsquashed: bool
    """Whether the model ends in a softmax or sigmoid, which is looked through."""
    pooling: Pooling
    rows: slice | None
    """The queries that the head reads, if those are class tokens and no patch."""
    convolutions: bool
    """Whether any lie between the sites."""
    in_place: bool
    """Whether the model overwrites tensors that a backward pass may need."""
    dead_ends: Counter[int] | None = None
    """What the fast path counted when it gave the right map; None if it does not apply."""

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for site in self.calls if site)

    @property
    def fast(self) -> bool:
        return self.dead_ends is not None

    @cached_property
    def depth(self) -> int:
        """The number of layers: the longest chain of sites."""
        return 1 + max(site.before for site in self.sites)

    @cached_property
    def class_token(self) -> slice:
        """The query that the attention baselines start from."""
        first = self.rows.start if self.rows else int((~self.sites[-1].keys.placed).nonzero()[0])
        return slice(first, first + 1)

    @cached_property
    def has_class_attention(self) -> bool:
        """Whether a class token joins the patches only for the last layers, as in CaiT."""
        with_token = [site for site in self.sites if not site.keys.placed.all()]
        is_late = bool(with_token) and all(site.is_pool for site in with_token)
        return self.pooling is Pooling.ATTENTION and is_late

    def last(self, layers: int) -> frozenset[Site]:
        return frozenset(site for site in self.sites if site.after < layers)

    def last_share(self, share: float) -> frozenset[Site]:
        """That share of each chain of sites, so that every backbone of an ensemble counts alike."""
        return frozenset(
            site
            for site in self.sites
            if site.after < round(share * (site.before + 1 + site.after))
        )

    def grid_of(self, shape: Any) -> Grid:
        """The grid of a map of this shape."""
        return next(site.grid for site in self.sites if site.grid.shape == tuple(shape))


class Changed(Exception):
    """The model no longer runs as it did when it was probed."""
