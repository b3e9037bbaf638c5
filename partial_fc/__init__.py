"""Partial FC: a model parallel softmax head for millions of classes, with margins and support vectors.

The public names are those below, `partial_fc.reference.loss` and `partial_fc.check.check_kernels`.
"""

from . import reference
from .head import PartialFC, PerSample
from .losses import AM, AdaFace, Arc, Combined, Focal, Hard, Loss, Sphere
from .optim import SGD, AdamW

__all__ = [
    "AM",
    "SGD",
    "AdaFace",
    "AdamW",
    "Arc",
    "Combined",
    "Focal",
    "Hard",
    "Loss",
    "PartialFC",
    "PerSample",
    "Sphere",
    "reference",
]
