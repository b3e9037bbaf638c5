"""Batches whose probabilities, gradients or sums lie outside float16's range."""

import torch
import torch.nn.functional as F

from partial_fc import AM, Arc, Loss, PartialFC, reference

DIM = 16


def at_cosine(cosine, count, side):
    """Unit vectors with this cosine to the first axis. Most of the rest of each lies along axis `side`."""
    rest = 0.1 * torch.randn(count, DIM, dtype=torch.float64, generator=torch.Generator().manual_seed(side))
    rest[:, 0], rest[:, side] = 0, 1
    return (1 - cosine**2) ** 0.5 * F.normalize(rest) + cosine * torch.eye(DIM)[0]


def scene(loss, target, others, classes, batch, rival=None):
    """All samples lie on the first axis and are of class 0, so their gradients add up."""
    centers = at_cosine(others, classes, side=1)
    centers[0] = at_cosine(target, 1, side=2)
    if rival is not None:
        centers[-1] = at_cosine(rival, 1, side=3)
    return loss, at_cosine(1.0, batch, side=4), centers, torch.zeros(batch, dtype=torch.long)


def a_crowd_of_unlikely_classes(classes, batch):
    """Each has a probability of 1e-8, which float16 rounds to 0. Together they are the whole gradient."""
    return scene(Loss(scale=64), 0.5375, 0.25, classes, batch)


def a_crowd_of_equal_support_vectors(classes, batch):
    return scene(Loss(AM(0.25), t=3, scale=8), 0.125, 0.25, classes, batch)


def a_rival_in_another_tile(classes, batch):
    """The target's gradient is e^20 times that of any other class in its tile."""
    return scene(Loss(Arc(0.5, straight_through=True), scale=64), 0.25, 0.1875, classes, batch, rival=0.5)


def a_target_with_a_steep_margin(classes, batch):
    return scene(Loss(Arc(0.5), scale=4), 0.999, 0.25, classes, batch)


def a_filtered_rival(classes, batch):
    """It counts as a logit of 0, which is e^4 times each of the others."""
    return scene(Loss(AM(0.25), t=1.2, scale=64, filter=0.4), 0.25, -0.0625, classes, batch, rival=0.75)


BATCHES = [
    a_filtered_rival,
    a_crowd_of_unlikely_classes,
    a_crowd_of_equal_support_vectors,
    a_rival_in_another_tile,
    a_target_with_a_steep_margin,
]


def follows_reference(loss, embeddings, centers, labels, factor=1.0, **options):
    """Within 0.5% of float64, plus what float32 loses of a probability near 1."""
    head = PartialFC(*centers.shape, loss, compute_dtype=torch.float16, **options)
    head.load_centers(centers)
    ours = embeddings.to(head.weight).requires_grad_()
    exact, rows = embeddings.clone().requires_grad_(), centers.clone().requires_grad_()
    values = head(ours, labels.to(ours.device)), reference.loss(exact, rows, labels, loss)
    for value in values:
        (factor * value).backward()
    tolerance = 5e-3 + 1e-7 / values[1].item()
    for name, (actual, expected) in {
        "loss": values,
        "embeddings": (ours.grad, exact.grad),
        "target": (head.weight.grad[0], rows.grad[0]),
        "others": (head.weight.grad[1:], rows.grad[1:]),
    }.items():
        error = ((actual.cpu() - expected).norm() / expected.norm()).item()
        assert error < tolerance, f"{name}: {error:.2g} of the norm"
