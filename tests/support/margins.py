"""Margins as a user would write them."""

import torch
from torch import nn


def squared(cosine, steps):
    cosine -= 0.1 + 0.01 * steps
    return cosine - 0.2 * cosine.clone() ** 2


class ByNorm(nn.Module):
    """Its margin grows with a sample's norm over the running mean. It updates a buffer in each usual way."""

    def __init__(self, m=0.3):
        super().__init__()
        self.m = m
        self.register_buffer("mean", torch.tensor(1.0))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, cosine, steps, norms):
        self.mean = 0.7 * self.mean + 0.3 * norms.mean()
        self.batches += 1
        return cosine * self.batches.rsqrt() ** 0.1 - self.m * torch.tanh(norms / self.mean)


def shifted(cosine, steps, by=0.0):
    return cosine - by


def random_on_each_rank(cosine, steps):
    return cosine - torch.rand_like(cosine)
