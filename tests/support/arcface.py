"""Weights and images made from their names alone, so that other code can be given the same ones."""

import zlib

import numpy as np
import torch


def noise(name, shape):
    return torch.as_tensor(np.random.default_rng(zlib.crc32(name.encode())).random(tuple(shape), np.float32))


def named_weights(network):
    """At scales that keep the signal alive through any depth."""
    state = {}
    for key, value in network.state_dict().items():
        spread = noise(key, value.shape) - 0.5
        if not value.dim():
            state[key] = value
        elif value.dim() > 1:
            state[key] = spread * (6 / value[0].numel()) ** 0.5
        elif key.endswith("running_var"):
            state[key] = 0.5 + spread / 2
        else:
            state[key] = 0.6 + spread / 2 if key.endswith("weight") else spread / 10
    return state


def images():
    return noise("images", (2, 3, 112, 112)) * 2 - 1
