"""Vision transformers for faces (An et al. 2022). Layer names are arcface_torch's, so its weights load."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import Block
from .layers import resized

PATCH, HEADS = 9, 8


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = _linear(width, 3 * width, bias=False)
        self.proj = _linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        _, count, width = tokens.shape
        by_head = self.qkv(tokens).reshape(-1, count, 3, HEADS, width // HEADS).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(*by_head.unbind()).transpose(1, 2).flatten(2))


class Encoder(Block):
    """A transformer block with stochastic depth: each branch is dropped with probability `drop_path`."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), SelfAttention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=_linear(width, 4 * width), act=nn.ReLU6(), fc2=_linear(4 * width, width))
        )
        self.drop_path = drop_path

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self._add(tokens, self.attn(self.norm1(tokens)))
        return self._add(tokens, self.mlp(self.norm2(tokens)))

    def _add(self, tokens: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return tokens + branch
        return torch.addcmul(tokens, branch, F.dropout(tokens.new_ones(len(tokens), 1, 1), self.drop_path))


class VisionTransformer(nn.Module):
    """A vision transformer for faces.

    In training, a fraction `masked` of the patches skips the encoder, and a mask token replaces them.
    """

    def __init__(
        self, dim: int, side: int, dropout: float, width: int, depth: int, drop_path: float, masked: float
    ) -> None:
        super().__init__()
        self.grid, self.masked = side // PATCH, masked
        patches = self.grid**2
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, patches, width))
        self.mask_token = nn.Parameter(
            0.02 * torch.randn(1, 1, width), requires_grad=self._kept(patches) < patches
        )
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, PATCH, stride=PATCH)))
        self.blocks = nn.Sequential(*(Encoder(width, drop_path * at / (depth - 1)) for at in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.feature = nn.Sequential(
            _linear(patches * width, width, bias=False), nn.BatchNorm1d(width, eps=2e-5),
            _linear(width, dim, bias=False), nn.BatchNorm1d(dim, eps=2e-5),
        )  # fmt: skip

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embed(images)
        tokens = patches.flatten(2).transpose(1, 2) + _on_grid(self.pos_embed, patches.shape[-1])
        if self.training and (kept := self._kept(tokens.shape[1])) < tokens.shape[1]:
            order = torch.rand(tokens.shape[:2], device=tokens.device).argsort(dim=1)
            places = order[:, :kept, None].expand(-1, -1, tokens.shape[2])
            encoded = self.norm(self.blocks(tokens.gather(1, places)))
            tokens = self.mask_token.expand_as(tokens).scatter(1, places, encoded)
        else:
            tokens = self.norm(self.blocks(tokens))
        return self.feature(self.dropout(_on_grid(tokens, self.grid).flatten(1)))

    def _kept(self, patches: int) -> int:
        return max(1, int(patches * (1 - self.masked)))


def _on_grid(tokens: Tensor, side: int) -> Tensor:
    """Return the tokens of a square grid of patches, resized to a grid of `side`."""
    if tokens.shape[1] == side**2:
        return tokens
    given = round(tokens.shape[1] ** 0.5)
    return resized(tokens.transpose(1, 2).unflatten(2, (given, given)), side).flatten(2).transpose(1, 2)


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
