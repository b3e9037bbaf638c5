"""Partial FC: a model parallel softmax head for millions of classes, with margins and support vectors."""

from . import reference
from .check import check_kernels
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
    "check_kernels",
    "reference",
]
