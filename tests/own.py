"""One small ViT, written in the many ways that people write one. All share the same weights."""

import torch
import torch.nn.functional as F
import zoo
from einops import rearrange
from torch import nn

HEADS = 2


def by_matmul(q, k, v):
    return (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5).softmax(-1) @ v


def by_einsum(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = F.softmax(torch.einsum("nqhd,nkhd->nhqk", [q, k]) / q.shape[-1] ** 0.5, dim=3)
    return torch.einsum("nhql, nlhd -> nqhd", weights, v).transpose(1, 2)


def by_ellipsis(q, k, v):
    weights = torch.einsum("...id,...jd->...ij", q, k).mul(q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("...jd,...ij->...id", v, F.dropout(weights, 0.1, False))


def by_bmm(q, k, v):
    q, k, v = (rearrange(x, "b h n d -> (b h) n d") for x in (q, k, v))
    weights = torch.softmax(torch.bmm(q, k.mT) * q.shape[-1] ** -0.5, 2)
    return rearrange(torch.bmm(weights, v), "(b h) n d -> b h n d", h=HEADS)


def heads_before_images(q, k, v):
    q, k, v = (torch.cat(x.unbind(1)) for x in (q, k, v))
    return torch.stack(by_matmul(q, k, v).chunk(HEADS), 1)


def keys_first(q, k, v):
    return (v.mT @ (k @ q.mT * q.shape[-1] ** -0.5).softmax(-2)).mT


def by_exp(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, True)).exp()
    return weights / weights.sum(-1, True) @ v


def logged(q, k, v):
    weights = (q @ k.mT * q.shape[-1] ** -0.5).float().softmax(-1).type_as(v)
    logged.last = weights.detach().cpu().numpy()
    return weights @ v


KERNELS = {
    "fused": F.scaled_dot_product_attention,
    "fused, folded": lambda *x: F.scaled_dot_product_attention(
        *(part.flatten(0, 1) for part in x)
    ).view_as(x[0]),
    "matmul": by_matmul,
    "einsum": by_einsum,
    "ellipsis": by_ellipsis,
    "bmm": by_bmm,
    "heads before images": heads_before_images,
    "keys first": keys_first,
    "exp": by_exp,
    "logged": logged,
}


def layer_norm_by_hand(norm, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, True) + norm.eps) * norm.weight + norm.bias


def gelu_by_hand(x):
    return x * 0.5 * (1.0 + torch.erf(x / 2**0.5))


class Block(nn.Module):
    def __init__(self, block, kernel=by_matmul, by_hand=False):
        super().__init__()
        self.first, self.second, self.up, self.down = (
            block.norm1,
            block.norm2,
            block.mlp.fc1,
            block.mlp.fc2,
        )
        self.qkv, self.out, self.kernel = block.attn.qkv, block.attn.proj, kernel
        self.norm = layer_norm_by_hand if by_hand else lambda norm, x: norm(x)
        self.gelu = gelu_by_hand if by_hand else F.gelu

    def attention(self, x):
        parts = self.qkv(self.norm(self.first, x)).chunk(3, -1)
        q, k, v = (rearrange(part, "b n (h d) -> b h n d", h=HEADS) for part in parts)
        return self.out(rearrange(self.kernel(q, k, v), "b h n d -> b n (h d)"))

    def mlp(self, x):
        return self.down(self.gelu(self.up(self.norm(self.second, x))))

    def forward(self, x):
        x = x + self.attention(x)
        x += self.mlp(x)
        return x


class WithWeights(nn.Module):
    """Around `nn.MultiheadAttention`, which by default also returns its weights."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        layer = self.layer
        update, weights = layer.self_attn(*[layer.norm1(x)] * 3)
        self.entropy = weights.log().mean().item()
        x = x + update
        return x + layer.linear2(F.gelu(layer.linear1(layer.norm2(x))))


def encoder_layer(block, batch_first):
    layer = nn.TransformerEncoderLayer(24, HEADS, 96, 0.1, "gelu", 1e-6, batch_first, True)
    layer.self_attn.in_proj_weight = block.attn.qkv.weight
    layer.self_attn.in_proj_bias = block.attn.qkv.bias
    layer.self_attn.out_proj.load_state_dict(block.attn.proj.state_dict())
    layer.linear1, layer.linear2 = block.mlp.fc1, block.mlp.fc2
    layer.norm1, layer.norm2 = block.norm1, block.norm2
    return layer


def by_unfold(embed, x):
    return F.linear(F.unfold(x, 8, stride=8).mT, embed.proj.weight.flatten(1), embed.proj.bias)


def by_windows(embed, x):
    patches = x.unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    return patches @ embed.proj.weight.flatten(1).T + embed.proj.bias


def by_rearrange(embed, x):
    patches = rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=8, q=8)
    return F.linear(patches, embed.proj.weight.permute(0, 2, 3, 1).flatten(1), embed.proj.bias)


def by_a_loop(embed, x):
    patches = x.new_zeros(len(x), 24, 192)
    for number in range(24):
        top, left = 8 * (number // 6), 8 * (number % 6)
        patches[:, number] = x[:, :, top : top + 8, left : left + 8].flatten(1)
    return F.linear(patches, embed.proj.weight.flatten(1), embed.proj.bias)


PATCHES = {"unfold": by_unfold, "windows": by_windows, "rearrange": by_rearrange, "loop": by_a_loop}


class ViT(nn.Module):
    """`zoo.build()`'s model. The class token is put at `position`, and `order` shuffles patches."""

    def __init__(self, block=Block, patches=None, position=0, sequence_first=False, order=None):
        super().__init__()
        timm = zoo.build()[0]
        self.embed, self.norm, self.head = timm.patch_embed, timm.norm, timm.head
        self.token, self.places = timm.cls_token, timm.pos_embed
        self.blocks = nn.ModuleList(map(block, timm.blocks))
        self.patches, self.position, self.order = patches, position, order
        self.sequence_first = sequence_first
        self.eval()

    def tokens(self, x):
        x = (self.patches(self.embed, x) if self.patches else self.embed(x)) + self.places[:, 1:]
        x = x if self.order is None else x[:, self.order]
        token = (self.token + self.places[:, :1]).expand(len(x), -1, -1)
        return torch.cat([x[:, : self.position], token, x[:, self.position :]], 1)

    def forward(self, x):
        x = self.tokens(x)
        x = x.transpose(0, 1) if self.sequence_first else x
        for block in self.blocks:
            x = block(x)
        return self.head(
            self.norm(x[self.position] if self.sequence_first else x[:, self.position])
        )


class Flat(ViT):
    """No module holds a block: the residual sums are in the model's own loop."""

    def forward(self, x):
        x = self.tokens(x)
        for block in self.blocks:
            x = block.attention(x) + x
            x = block.mlp(x) + x
        return self.head(self.norm(x)[:, :3][:, 0])
