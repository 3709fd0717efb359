"""The methods' formulas in plain PyTorch, sharing no code with the package.

`Recorder` patches torch's functions to spell attention out on any library's model. `HandViT`
runs a timm ViT's weights by hand, for the methods that need more than that.
"""

import copy
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from zoo import logits

SOFTMAX, MATMUL, LAYER_NORM = torch.softmax, torch.matmul, F.layer_norm


def held_layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt().detach() * weight + bias


class Recorder:
    """Each layer's S, A, V and O, and where its keys lie, for one image."""

    def __init__(self, model, image, cut=False, hold_norms=False):
        self.layers, self.cut, self.pending = [], cut, None
        model = copy.deepcopy(model)
        for module in model.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.forward = lambda *x, m=module, **__: (self.multi_head(m, x), None)
        patches = [
            mock.patch.object(F, "scaled_dot_product_attention", self.fused),
            mock.patch.object(F, "softmax", lambda s, *_, **__: self.softmax(s)),
            mock.patch.object(torch.Tensor, "softmax", lambda s, *_, **__: self.softmax(s)),
            mock.patch.object(torch, "matmul", self.matmul),
            mock.patch.object(torch.Tensor, "matmul", lambda a, b: self.matmul(a, b)),
            mock.patch.object(torch.Tensor, "__matmul__", lambda a, b: self.matmul(a, b)),
            mock.patch.object(F, "layer_norm", held_layer_norm if hold_norms else LAYER_NORM),
        ]
        try:
            for patch in patches:
                patch.start()
            self.logits = logits(model, image[None])[0]
        finally:
            mock.patch.stopall()

    def softmax(self, scores):
        self.pending = scores
        return SOFTMAX(scores, -1)

    def matmul(self, a, b):
        if self.pending is None:
            return MATMUL(a, b)
        output = MATMUL(a, b).detach().requires_grad_() if self.cut else MATMUL(a, b)
        self.layers.append(SimpleNamespace(S=self.pending.detach(), A=a, V=b.detach(), O=output))
        self.pending = None
        return output

    def fused(self, q, k, v, attn_mask=None, scale=None, **_):
        scores = MATMUL(q, k.mT) * (scale or q.shape[-1] ** -0.5)
        return self.matmul(self.softmax(scores if attn_mask is None else scores + attn_mask), v)

    def multi_head(self, module, inputs):
        weights, biases = module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3)
        parts = map(F.linear, inputs, weights, biases, strict=True)
        q, k, v = (p.unflatten(-1, (module.num_heads, -1)).transpose(1, 2) for p in parts)
        return module.out_proj(self.fused(q, k, v).transpose(1, 2).flatten(2))

    def gradients(self, target, name):
        wanted = [getattr(layer, name) for layer in self.layers]
        return torch.autograd.grad(
            self.logits[target], wanted, retain_graph=True, materialize_grads=True
        )


def on_grid(values, image, patch=8):
    rows, cols = image.shape[1] // patch, image.shape[2] // patch
    return values[-rows * cols :].reshape(rows, cols).detach()


def unwindow(values, number, image, pads_first):
    """Swin layer `number` (two to a stage, windows of 4), cell by cell, onto the second stage."""
    stage = number // 2
    rows, cols = (-(-side // (4 * 2**stage)) for side in image.shape[1:])
    high, wide = -(-rows // 4) * 4, -(-cols // 4) * 4
    down, across = (2 * (number % 2) * (side > 4) for side in (rows, cols))
    fine = torch.zeros(-(-image.shape[1] // 8), -(-image.shape[2] // 8))
    for row in range(rows):
        for col in range(cols):
            y, x = (
                (row - down) % (high if pads_first else rows),
                (col - across) % (wide if pads_first else cols),
            )
            span = 2 ** (stage - 1)
            cells = fine[row * span : (row + 1) * span, col * span : (col + 1) * span]
            cells += values[y // 4 * (wide // 4) + x // 4, y % 4 * 4 + x % 4] / cells.numel()
    return fine


def bicam(model, image, target, pooling="token", layers=None, temperature=2.0, pads_first=True):
    record = Recorder(model, image, cut=True, hold_norms=pooling != "token")
    gradients, depth, total = record.gradients(target, "O"), len(record.layers), 0
    for number in range(depth - (layers or round(2 * depth / 3)), depth):
        layer = record.layers[number]
        scores = (layer.S / temperature).masked_fill(layer.S < -75, -torch.inf)
        values = torch.einsum("whij,whjd,whid->wj", scores.softmax(-1), layer.V, gradients[number])
        total += (
            unwindow(values, number, image, pads_first)
            if pooling == "windows"
            else on_grid(values[0], image)
        )
    return total


def chain(matrices):
    product = matrices[0]
    for matrix in matrices[1:]:
        product = matrix @ product
    return product[0]


def attention(model, image, target):
    return on_grid(Recorder(model, image).layers[-1].A[0, :, 0].mean(0), image)


def mixings(model, image):
    heads = [layer.A[0].mean(0).detach() for layer in Recorder(model, image).layers]
    return [(a + torch.eye(len(a))) / 2 for a in heads]


def rollout(model, image, target):
    return on_grid(chain(mixings(model, image)), image)


def flow(model, image, target):
    import networkx as nx

    layers, graph = mixings(model, image), nx.DiGraph()
    for level, matrix in enumerate(layers):
        for i, row in enumerate(matrix.tolist()):
            graph.add_edges_from(
                ((level + 1, i), (level, j), {"capacity": c}) for j, c in enumerate(row)
            )
    flows = [nx.maximum_flow_value(graph, (len(layers), 0), (0, j)) for j in range(len(layers[0]))]
    return on_grid(torch.tensor(flows), image)


def agcam(model, image, target):
    record = Recorder(model, image)
    pairs = zip(record.layers, record.gradients(target, "A"), strict=True)
    return on_grid(sum((layer.S.sigmoid() * g.relu())[0, :, 0].sum(0) for layer, g in pairs), image)


def partly_held(x, true_share):
    return true_share * x + (1 - true_share) * x.detach()


class HandViT:
    """A timm ViT on one image. `attend` is "full", "values", "cut", "direct" or "thorough"."""

    def __init__(self, model, image, attend="full", balanced=False):
        self.model, self.balanced, self.biases, self.layers = model, balanced, [], []
        self.true_norm = {"thorough": 0.3, "direct": 0.4}.get(attend, 0)
        true_weights = {"full": 1, "thorough": 0.25}.get(attend, 0)
        true_gates, true_values = 0 if balanced else 1, 1
        if attend == "thorough" and model.global_pool == "avg":
            true_gates, true_values = 0.5, 0.6
        x = model._pos_embed(model.patch_embed(image[None]))[0]
        for block in model.blocks:
            n = SimpleNamespace(block=block, x=x, normed=self.norm(block.norm1, x))
            n.qkv = self.linear(block.attn.qkv, n.normed)
            n.Q, n.K, n.V = n.qkv.view(len(x), 3, block.attn.num_heads, -1).permute(1, 2, 0, 3)
            n.S = n.Q @ n.K.mT * block.attn.scale
            n.A = n.S.softmax(-1)
            n.O = partly_held(n.A, true_weights) @ partly_held(n.V, true_values)
            n.O = n.O.detach().requires_grad_() if attend in ("cut", "direct") else n.O
            n.merged = n.O.transpose(0, 1).flatten(1)
            n.branch = self.linear(block.attn.proj, n.merged)
            n.middle = x + n.branch
            n.normed2 = self.norm(block.norm2, n.middle)
            wide = self.linear(block.mlp.fc1, n.normed2)
            n.hidden = wide * partly_held(torch.special.ndtr(wide), true_gates)
            n.mlp = self.linear(block.mlp.fc2, n.hidden)
            x = n.result = n.middle + n.mlp
            self.layers.append(n)
        if model.global_pool == "avg":
            self.feature = self.norm(model.fc_norm, x[1:].mean(0))
        else:
            self.feature = self.norm(model.norm, x)[0]
        self.logits = model.head(self.feature)

    def linear(self, module, x):
        self.biases.append((module.bias, module(x)))
        return self.biases[-1][1]

    def norm(self, module, x):
        arguments = x, x.shape[-1:], module.weight, module.bias, module.eps
        held, true = held_layer_norm(*arguments), LAYER_NORM(*arguments)
        self.biases.append((module.bias, held.lerp(true, self.true_norm if self.balanced else 1)))
        return self.biases[-1][1]


def grad(score, tensor):
    return torch.autograd.grad(score, tensor, retain_graph=True, materialize_grads=True)[0]


def cdam(model, image, target):
    run = HandViT(model, image)
    normed = run.layers[-1].normed
    return on_grid((normed * grad(run.logits[target], normed)).sum(1), image)


def gradcam(model, image, target):
    run = HandViT(model, image)
    normed = run.layers[-1].normed
    return on_grid((normed @ grad(run.logits[target], normed)[1:].mean(0)).relu(), image)


def legrad(model, image, target):
    total = 0
    for n in HandViT(model, image).layers:
        total += grad(model.head(model.norm(n.result.mean(0)))[target], n.A).relu().mean((0, 1))
    return on_grid(total, image)


def libragrad_terms(model, image, target):
    run = HandViT(model, image, "values", balanced=True)
    score = run.logits[target]
    inputs = [(n.x * grad(score, n.x)).sum(1) for n in run.layers]
    return inputs, sum(grad(score, output) @ bias for bias, output in run.biases), score


def libragrad(model, image, target):
    inputs, biases, _ = libragrad_terms(model, image, target)
    return on_grid(sum(inputs) + biases, image)


def reslrp(model, image, target):
    """Relevance is handed down by its own rules, with no changed gradient."""

    def by_terms(x, y, relevance):
        """Each input's share of each output, for a `y` that is affine in `x`."""
        return x * torch.autograd.grad(y, x, relevance / y, retain_graph=True)[0]

    def residual(a, b, relevance):
        a, b = (x * (1 + (x.sign() == (a + b).sign())) for x in (a, b))
        return relevance * a / (a + b), relevance * b / (a + b)

    image = image.clone().requires_grad_()
    run = HandViT(model, image, balanced=True)
    relevance = run.layers[-1].result * grad(run.logits[target], run.layers[-1].result)
    for n in reversed(run.layers):
        skip, branch = residual(n.middle, n.mlp, relevance)
        relevance = skip + by_terms(n.middle, n.mlp, branch)
        skip, branch = residual(n.x, n.branch, relevance)
        heads = by_terms(n.O, n.branch, branch)
        of_a, of_v = by_terms(n.A, n.O, heads) / 2, by_terms(n.V, n.O, heads) / 2
        of_s = n.S * (of_a - n.A * of_a.sum(-1, keepdim=True))
        of_q, of_k = by_terms(n.Q, n.S, of_s) / 2, by_terms(n.K, n.S, of_s) / 2
        of_qkv = torch.stack([of_q, of_k, of_v]).permute(2, 0, 1, 3).flatten(1)
        relevance = skip + by_terms(n.x, n.qkv, of_qkv)
    pixels = by_terms(image, run.layers[0].x, relevance).sum(0, keepdim=True)
    return 64 * F.avg_pool2d(pixels, 8)[0].detach()


def beyond_intuition(model, image, target, variant):
    run = HandViT(model, image)
    depth = len(run.layers)
    rolled = torch.eye(len(run.layers[0].x))
    for n in run.layers[round(depth / (3 if variant == "head" else 2)) - 1 :]:
        if variant == "head":
            weight = (n.A.mT @ grad(run.logits[target], n.A)).abs().mean((1, 2))
            mixing = (n.A * (weight / weight.sum())[:, None, None]).sum(0)
        else:
            moved = n.V.transpose(0, 1).flatten(1) @ n.block.attn.proj.weight.T
            mixing = n.A.mean(0) @ torch.diag(moved.norm(dim=1) / n.x.norm(dim=1))
        rolled = rolled + mixing @ rolled
    runs = [HandViT(model, image * scale) for scale in torch.linspace(0, 1, 20)]
    feedback = sum(grad(r.logits[target], r.layers[-1].A) for r in runs) / 20
    return on_grid(rolled[0] * feedback.relu().mean(0)[0], image)


def lrp(model, image, target):
    def divide(a, b):
        return torch.where(b == 0, 0, a / (b + 1e-9))

    def linear(module, x, relevance):
        positive = (x[..., None, :] * module.weight).relu()
        return (positive * divide(relevance, positive.sum(-1))[..., None]).sum(-2)

    def add(a, b, relevance):
        a, b = a * divide(relevance, a + b), b * divide(relevance, a + b)
        whole = relevance.sum() / (a.sum().abs() + b.sum().abs())
        return a * divide(whole * a.sum().abs(), a.sum()), b * divide(
            whole * b.sum().abs(), b.sum()
        )

    def product(a, b, relevance):
        ratio = divide(relevance, a @ b)
        return a * (ratio @ b.mT) / 2, b * (a.mT @ ratio) / 2

    run, matrices = HandViT(model, image), []
    relevance = torch.zeros_like(run.layers[-1].result)
    relevance[0] = linear(model.head, run.feature, F.one_hot(torch.tensor(target), len(run.logits)))
    for n in reversed(run.layers):
        skip, branch = add(n.middle, n.mlp, relevance)
        relevance = skip + linear(
            n.block.mlp.fc1, n.normed2, linear(n.block.mlp.fc2, n.hidden, branch)
        )
        skip, branch = add(n.x, n.branch, relevance)
        heads = (
            linear(n.block.attn.proj, n.merged, branch).view(len(n.x), len(n.A), -1).transpose(0, 1)
        )
        of_a, of_v = product(n.A, n.V, heads)
        of_q, of_k = product(n.Q, n.K.mT, of_a)
        of_qkv = torch.stack([of_q, of_k.mT, of_v]).permute(2, 0, 1, 3).flatten(1)
        relevance = skip + linear(n.block.attn.qkv, n.normed, of_qkv)
        matrices.insert(
            0, torch.eye(len(n.x)) + (grad(run.logits[target], n.A) * of_a).relu().mean(0)
        )
    return on_grid(chain(matrices), image)
