"""Networks as a user would write them, sound and faulty."""

from torch import nn


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def plain(dim, side, dropout, width=4):
    stages = nn.Sequential(block(3, width), block(width, width))
    return nn.Sequential(stages, nn.Flatten(), nn.Dropout(dropout), nn.LazyLinear(dim))


def wrong_dimension(dim, side, dropout):
    return plain(dim + 1, side, dropout)


def wrong_side(dim, side, dropout):
    return nn.Sequential(nn.Flatten(), nn.Linear(5, dim))


def without_keywords():
    return plain(8, 16, 0)


def no_module(dim, side, dropout):
    return plain
