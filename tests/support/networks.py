"""Networks as a user would write them, sound and faulty."""

from torch import nn


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def plain(dim, side, dropout, width=4):
    stages = nn.Sequential(block(3, width), block(width, width))
    return nn.Sequential(stages, nn.Flatten(), nn.Dropout(dropout), nn.LazyLinear(dim))


def frozen_stem(dim, side, dropout):
    network = plain(dim, side, dropout)
    network[0][0].append(nn.BatchNorm2d(4, affine=False)).requires_grad_(False)
    network[0][1][1].weight.requires_grad_(False)  # as in IResNet's last BatchNorm, which still trains
    return network


def wrong_dimension(dim, side, dropout):
    return plain(dim + 1, side, dropout)


def wrong_side(dim, side, dropout):
    return nn.Sequential(nn.Flatten(), nn.Linear(5, dim))


def without_keywords():
    return plain(8, 16, 0)


def no_module(dim, side, dropout):
    return plain


class Quirky(nn.Module):
    """It flattens with `view`, and has one layer under two names."""

    def __init__(self, dim, side, dropout, gives_pair=False, pools_unevenly=False):
        super().__init__()
        self.stem, self.gives_pair = nn.Sequential(block(3, 4)), gives_pair
        self.pool = nn.AdaptiveAvgPool2d(3 if pools_unevenly else 2)
        self.linear = self.alias = nn.LazyLinear(dim)

    def forward(self, images):
        maps = self.pool(self.stem(images))
        embeddings = self.linear(maps.view(maps.size(0), -1))
        return (embeddings, maps) if self.gives_pair and self.training else embeddings


def linear(dim, side, dropout):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side**2, dim))
