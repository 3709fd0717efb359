"""`ask`'s formulas, written plainly for the models of `chatty`, with each one's layout."""

from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

TOWER_HEAD = 8  # The language models' heads have 16 channels.


def inputs_of(processor, photo, question, answer=""):
    """The processor's own encoding of the whole text, and the number of the prompt's tokens."""
    content = [{"type": "image"}] * (photo is not None) + [{"type": "text", "text": question}]
    turns = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
    if answer and not prompt.endswith("\n"):
        answer = f" {answer}"
    images = None if photo is None else [photo]
    asked, whole = (
        processor(text=[text], images=images, return_tensors="pt")
        for text in (prompt, prompt + answer)
    )
    return whole, asked["input_ids"].shape[1]


def last_word(module, processor, photo, question, before, word):
    """The logits that predict each token of a word after `before`, and those tokens."""
    start = inputs_of(processor, photo, question, before)[0]["input_ids"].shape[1]
    inputs, _ = inputs_of(processor, photo, question, f"{before} {word}")
    return module(**inputs).logits[0, start - 1 : -1], inputs["input_ids"][0, start:]


def log_probability(logits, tokens):
    return sum(row.log_softmax(0)[token] for row, token in zip(logits, tokens, strict=True))


def word_score(logits, tokens):
    total = doubts = 0
    for row, token in zip(logits, tokens, strict=True):
        doubt = 1 - row.softmax(0)[token].item()
        total = total + doubt * (row[token] - row.sort().values[-50:].mean())
        doubts += doubt
    return total / doubts


def _held(layer, inputs, output):
    x, name = next(iter(inputs), None), type(layer).__name__
    if isinstance(layer, nn.LayerNorm):
        spread = (x.var(-1, correction=0, keepdim=True) + layer.eps).sqrt().detach()
        return ((x - x.mean(-1, keepdim=True)) / spread * layer.weight + layer.bias).contiguous()
    if "RMSNorm" in name:
        spread = (x.square().mean(-1, keepdim=True) + 1e-6).sqrt().detach()
        linear = x / spread * (layer.weight + name.startswith("Gemma"))
        return output.detach() + linear - linear.detach()
    if "GELU" in name or "SiLU" in name:
        return x * (output / x).nan_to_num(0.5).detach()
    return output


def tower_terms(module, score):
    """For each of the tower's attention calls, `sum_hi A[i, j] V[j] . g(O)[i]` of `score()`."""
    kept = []

    def attention(q, k, v, attn_mask=None, dropout_p=0, is_causal=False, scale=None, **_):
        scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).detach()
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -torch.inf)
        weights = scores.softmax(-1)
        if q.shape[-1] != TOWER_HEAD:
            return weights @ v
        kept.append((weights, v.detach(), (weights @ v).detach().requires_grad_()))
        return kept[-1][2]

    with ExitStack() as undo:
        undo.enter_context(patch.object(F, "scaled_dot_product_attention", attention))
        for name, layer in module.named_modules():
            undo.enter_context(layer.register_forward_hook(_held))
            if name.endswith("down_proj"):  # Each of a gated product's branches gets half.
                undo.enter_context(
                    layer.register_forward_pre_hook(lambda _, x: (x[0] + x[0].detach()) / 2)
                )
        pulls = torch.autograd.grad(score(), [o for *_, o in kept], materialize_grads=True)
    return [
        torch.einsum("bhij,bhjd,bhid->bj", weights, values, pull)
        for (weights, values, _), pull in zip(kept, pulls, strict=True)
    ]


def tiled(views, rows, cols):
    """Tiles by rows, and last an overview whose cells are shared out among theirs."""
    tiles = torch.cat([torch.cat([*views[r * cols : (r + 1) * cols]], 1) for r in range(rows)])
    return tiles + torch.kron(views[-1], torch.ones(rows, cols)) / (rows * cols)


def windowed(values, rows, cols):
    """Qwen's order: windows of 6 x 6 patches, and in each, blocks of 2 x 2."""
    places = [(y, x) for y in range(rows) for x in range(cols)]
    places.sort(key=lambda p: (p[0] // 6, p[1] // 6, p[0] // 2, p[1] // 2, *p))
    grid = torch.zeros(rows, cols)
    for place, value in zip(places, values, strict=True):
        grid[place] = value
    return grid


def layer_maps(family, terms):
    """`[layers, rows, cols]`, for a photo of 60 x 40 pixels."""
    if family == "qwen":
        layers = torch.cat([each.flatten() for each in terms]).view(3, -1)
        return torch.stack([windowed(layer, 10, 16) for layer in layers])
    layers = torch.stack(terms)[..., -64:].unflatten(2, (8, 8))
    return torch.stack([tiled(v, 2, 3) for v in layers]) if family == "smolvlm" else layers[:, 0]


def token_grids(family, values):
    """One value per image token to `[views, rows, cols]`, for the same photo."""
    shapes = {"smolvlm": (7, 4, 4), "llava": (1, 8, 8), "qwen": (1, 5, 8), "gemma": (1, 4, 4)}
    return values.view(shapes[family])


def _rank_filter(grid):
    padded, result = np.pad(grid.numpy(), 1, "edge"), torch.zeros_like(grid)
    for y, x in np.ndindex(grid.shape):
        window = np.sort(padded[y : y + 3, x : x + 3].ravel())
        if window.std() == 0:
            result[y, x] = float(window[4])
            continue
        weights = np.exp(-((np.arange(9) - 4) ** 2) / (2 * (window.std() / window.mean()) ** 2))
        result[y, x] = float(window @ weights / weights.sum())
    return result


@torch.no_grad()
def tam(family, module, processor, photo, question, answer):
    """Of the answer's last token."""
    inputs, _ = inputs_of(processor, photo, question, answer)
    logits, ids = module(**inputs).logits[0], inputs["input_ids"][0].tolist()
    activations = logits[inputs["input_ids"][0] == module.config.image_token_id].relu()
    own, context = activations[:, ids[-1]], 0
    for at, token in enumerate(ids):
        if token != ids[-1] and processor.tokenizer.decode([token], skip_special_tokens=True):
            context = context + logits[at, ids[-1]].relu() * activations[:, token]
    left = (own - context * (own @ context) / (context @ context)).relu()
    views = [_rank_filter(grid) for grid in token_grids(family, left)]
    return tiled(views, 2, 3) if family == "smolvlm" else views[0]
