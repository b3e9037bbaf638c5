"""A small trained-looking model and a set of pairs, for tests of what happens after training."""

import pickle

import torch

from support.datasets import encode, picture
from svface.pipelines.models.registry import build_backbone
from svface.pipelines.models.settings import ModelSettings


def settled_model(name="tiny", **overrides):
    """A backbone in training mode whose BatchNorm statistics come from data, and its settings."""
    settings = ModelSettings(**{"name": name, "dim": 16, "side": 32, **overrides})
    torch.manual_seed(0)
    backbone = build_backbone(settings)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.rand(16, 3, settings.side, settings.side) * 2 - 1], backbone)
    return backbone, settings


def pairs_bin(path, pairs=20):
    """Write alternating genuine and impostor pairs in which images repeat; return the pixels and labels."""
    same = [pair % 2 == 0 for pair in range(pairs)]
    shots = [[(pair // 2, 0), (pair // 2 + pair % 2, 1)] for pair in range(pairs)]
    pixels = [picture(*shot) for pair in shots for shot in pair]
    path.write_bytes(pickle.dumps(([encode(image, "PNG") for image in pixels], same)))
    return pixels, same
