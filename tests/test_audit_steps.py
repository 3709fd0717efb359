"""The steps of an audit on their own: tokens, patterns, margins, boxes and merging."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given
from hypothesis import strategies as st
from zoo import assert_same

import bicam
from bicam.auditing.kept import KeptPatches, ScannedPhoto
from bicam.auditing.masks import corners, packed
from bicam.auditing.patterns import Look, Pattern, patterns_by_class
from bicam.auditing.ranking import Suspect, _families, _merged
from bicam.auditing.tokens import Space, tokens_during, tokens_of
from bicam.auditing.verdicts import Verdicts
from bicam.images import Geometry, Inputs
from bicam.images.geometry import Box
from bicam.models import Readout


@pytest.mark.parametrize("family", ["timm-vit", "timm-siglip", "timm-swin", "hf-dinov2-sdpa"])
def test_the_tokens_are_the_middle_blocks(family):
    net, pixels = zoo.build(family)
    blocks = [m for m in net.modules() if hasattr(m, "norm1") and hasattr(m, "norm2")]
    outputs = []
    with blocks[(len(blocks) - 1) // 2].register_forward_hook(
        lambda *call: outputs.append(call[2])
    ):
        net(pixels)
    model, inputs = bicam.load(net), Inputs(pixels)
    _, beside_a_map = tokens_during(lambda: bicam.explain(model, pixels), model, inputs)
    for tokens in (beside_a_map, tokens_of(model, inputs)):
        patches = outputs[0].flatten(1, -2)[:, -tokens.grid.size :]
        assert_same(tokens.values.flatten(1, 2), F.normalize(patches, dim=-1).detach())


def evidence_of(tokens, target, red):
    """For photos that are a row of these tokens each, of which the first are `red`."""
    stored = (F.normalize(tokens, p=torch.inf, dim=2) * 127).round().char().numpy()
    return [
        KeptPatches(
            ScannedPhoto(f"{n} {target}", f"#{n} {target}", n, None, "", frozenset({target})),
            (1, len(own)),
            np.arange(len(own)),
            red,
            own.tobytes(),
        )
        for n, own in enumerate(stored)
    ]


@given(st.integers(0, 999), st.integers(4, 9), st.sampled_from(["red", "faint", "common"]))
def test_a_pattern_is_found_wherever_it_lies_unless_it_is_faint_and_common(seed, count, kind):
    random = torch.Generator().manual_seed(seed)
    tokens, mark = torch.randn(2, 12, 6, 96, generator=random), torch.randn(96, generator=random)
    places = torch.randint(3, (count,), generator=random) + (0 if kind == "red" else 3)
    tokens[0, range(count), places] += 3 * mark
    if kind != "faint":
        tokens[1, :, 0] += 3 * mark
    by_class = {target: evidence_of(own, target, 3) for target, own in enumerate(tokens)}
    patterns, _ = patterns_by_class(by_class, Space(torch.zeros(1, 6, 96), torch.eye(96)))
    if kind == "common":
        assert all(pattern.look.tightness < 0.5 for pattern in patterns)
        return
    assert sorted(photo.number for photo in patterns[0].members) == list(range(count))
    unit = F.normalize(tokens[0], dim=2)
    plain = max(
        np.mean(sorted((unit[j] @ patch).max() for j in range(12) if j != i)[-3:])
        for i in range(12)
        for patch in unit[i]
    )
    assert patterns[0].look.tightness == pytest.approx(plain, abs=0.01)


def test_a_mark_is_found_on_other_backgrounds_than_its_seeds():
    """A third of its copies share a background, and are far more alike than the rest."""
    random = torch.Generator().manual_seed(0)
    tokens = torch.randn(2, 24, 6, 96, generator=random)
    mark, background = torch.randn(2, 96, generator=random)
    tokens[0, :8, 2] = background + 0.1 * tokens[0, :8, 2]
    tokens[0, :, 2] += 1.2 * mark
    by_class = {target: evidence_of(own, target, 3) for target, own in enumerate(tokens)}
    patterns, _ = patterns_by_class(by_class, Space(torch.zeros(1, 6, 96), torch.eye(96)))
    assert len(patterns[0].members) == 24


@given(st.lists(st.integers(-9, 9), min_size=2, max_size=5, unique=True), st.booleans())
def test_a_margin_is_above_zero_for_the_classes_that_the_model_gives(logits, independent):
    columns = torch.tensor([logits]).float()
    readout = Readout.of(len(logits), "multi-label" if independent else None, None)
    assert torch.equal(Verdicts(readout, False).margins(columns) > 0, readout.predicted(columns))
    best = columns == max(logits)
    assert torch.equal(
        Verdicts(readout, True).margins(columns) > 0, readout.predicted(columns) | best
    )


@given(st.integers(0, 7), st.integers(0, 7), st.integers(-30, 10), st.integers(1, 40))
def test_a_box_stays_in_its_photo_although_the_view_is_padded(row, col, start, side):
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[row, col] = True
    left, top, right, bottom = corners(mask, Geometry((side, 50), Box(start, 10, 80, 32)))
    assert (left, right) == (10 + 4 * col, 14 + 4 * col)
    assert 0 <= top < bottom <= side
    if 0 <= start + 10 * row <= side - 10:
        assert (top, bottom) == (start + 10 * row, start + 10 * row + 10)


def merged_members(tightness, overlaps, cells=1):
    """Of suspects that turn photos equally well, by their photos, the strongest first."""
    results = {"pasted": [5], "pasted_control": [-5], "masks": [packed(torch.full((8, 8), cells))]}
    family = [
        Suspect(
            members,
            Pattern(0, Look(None, tightness.get(members, 0.5)), list(members), False),
            results=results | {"overlaps": [shares] * 4},
        )
        for members, shares in overlaps.items()
    ]
    left = _merged(family, {suspect.key: suspect for suspect in family})
    return ["".join(suspect.pattern.members) for suspect in left]


def test_a_pattern_in_a_stronger_ones_cells_is_merged_into_it():
    overlaps = {"ab": (), "bc": (0.9,), "x": (0.2, 0), "d": (0, 1, 0)}
    assert merged_members({}, overlaps) == ["abcd", "x"]


def test_a_far_looser_pattern_brings_no_photos_to_the_one_that_it_is_merged_into():
    assert merged_members({"abcde": 0.2}, {"bc": (), "abcde": (0.9,)}) == ["bc"]


def test_a_sharper_pattern_takes_the_place_of_a_blurred_view_of_it():
    assert merged_members({"bc": 0.9}, {"abcde": (), "bc": (0.9,)}) == ["bc"]


def test_a_pattern_that_is_left_no_cell_is_merged_too():
    overlaps = {"ab": (), "bc": (0.5,)}
    assert merged_members({}, overlaps) == ["ab", "bc"]
    assert merged_members({}, overlaps, cells=0) == ["abc"]


def tried(key, tightness, margins, rows):
    """A suspect that covers so many of the input's eight rows."""
    mask = (torch.arange(8) < rows)[:, None].expand(8, 8)
    results = {"pasted": margins, "pasted_control": [-20], "masks": [packed(mask)]}
    return Suspect(key, Pattern(0, Look(None, tightness), [], False), results=results)


def test_a_weak_mark_keeps_its_cells_from_a_loose_pattern_and_from_its_backdrop():
    mark = tried("mark", 0.8, [20, -20, -20, -20], rows=1)
    loose = tried("loose", 0.35, [20, 20, -20, -20], rows=2)
    backdrop = tried("backdrop", 0.95, [20, -20, -20, -20], rows=6)
    (family,) = _families([loose, backdrop, mark])
    assert (family[0].key, family[0].stronger) == ("mark", [])
    assert all(other.stronger[0] is mark.pattern for other in family[1:])
