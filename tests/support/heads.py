"""Trains the sharded head beside autograd with torch's dense optimisers, on any number of ranks."""

import copy
import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import partial_fc
from partial_fc import AM, AdaFace, Arc, Combined, Focal, Hard, Loss, PartialFC, Sphere, reference

SV_AM = Loss(AM(0.35), t=1.2)
SGD_OPTIONS = {"lr": 0.05, "momentum": 0.9, "weight_decay": 5e-3}
MARGINS = [
    None, AM(0.35), Arc(0.5), Sphere(4, lambda_start=10, decay=0.2), Combined(1.2, 0.2, 0.3),
    Arc(0.5, straight_through=True),
]  # fmt: skip
EVERY_LOSS = [
    Loss(margin, t, mining=mining, fixed=fixed)
    for margin in MARGINS
    for mining in (None, Focal(2), Hard(0.9))
    for t, fixed in ((1, False), (1.2, False), (1.2, True))
]


def adaface(mean=8.0, std=2.0, **options):
    """From the usual start, a few steps would leave every quality near 0."""
    margin = AdaFace(**options).double()
    margin.norm_mean.fill_(mean), margin.norm_std.fill_(std)
    return margin


FOR_NOISY_DATA = [
    Loss(margin, t, filter=threshold)
    for margin, threshold in [
        (adaface(), None), (adaface(straight_through=True), None), (adaface(), 0.3), (AM(), 0.4), (None, 0.01)
    ]
    for t in (1, 1.2)
]  # fmt: skip


@dataclass(frozen=True)
class Case:
    loss: Loss = SV_AM
    classes: int = 101
    dim: int = 13
    batches: tuple = (12,)  # the global size of each micro-batch
    rate: float = 1.0
    steps: int = 4
    labels_below: int | None = None
    optimizer: str = "sgd"
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-9


def from_all_ranks(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def rank_and_world_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def optimizers(case, head, centers):
    """The optimiser under test, and torch's own for the reference."""
    if case.optimizer == "adamw":
        options = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
        return partial_fc.AdamW(head, **options), torch.optim.AdamW(centers, **options)
    fused = partial_fc.SGD(head, **SGD_OPTIONS) if case.optimizer == "sgd" else None
    return fused or torch.optim.SGD(head.parameters(), **SGD_OPTIONS), torch.optim.SGD(centers, **SGD_OPTIONS)


def follows_reference(case):
    rank, world_size = rank_and_world_size()
    generator = torch.Generator().manual_seed(1)
    start = torch.randn(case.classes, case.dim, dtype=torch.float64, generator=generator)
    spec, own_spec = copy.deepcopy(case.loss), copy.deepcopy(case.loss)  # a margin may keep state
    head = PartialFC(
        case.classes, case.dim, own_spec, case.rate, dtype=case.dtype, **{"tile_rows": 7} | case.options
    )
    device, shard = head.weight.device, slice(head.classes.start, head.classes.stop)
    head.load_centers(start[shard])
    # A parameter for each row lets torch's AdamW pass over the rows that were not sampled.
    by_row = case.optimizer == "adamw"
    centers = [part.clone().requires_grad_() for part in start.split(1 if by_row else case.classes)]
    ours, theirs = optimizers(case, head, centers)

    def close(actual, expected):
        torch.testing.assert_close(
            actual.detach().to("cpu", torch.float64), expected.detach(), atol=case.tolerance, rtol=0,
            msg=lambda text: f"{case}: {text}",
        )  # fmt: skip

    for step in range(case.steps):
        for optimizer in ours, theirs:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1.1 + math.cos(step / 3))
        touched = set()
        for index, batch in enumerate(case.batches):
            labels = torch.randint(case.labels_below or case.classes, (batch,), generator=generator)
            closeness = 3 * torch.randn(
                batch, 1, generator=generator
            )  # from opposite its centre to close to it
            exact = (
                closeness * start[labels] + torch.randn(batch, case.dim, generator=generator)
            ).requires_grad_()
            own = slice(rank * batch // world_size, (rank + 1) * batch // world_size)
            embeddings = exact[own].detach().to(device, case.dtype).requires_grad_()

            loss = head(embeddings, labels[own].to(device))
            positives = {label for label in labels.tolist() if label in head.classes}
            used = head.sampled.tolist()
            assert positives <= set(used) <= set(head.classes)
            assert len(used) == len(set(used)) == max(len(positives), int(case.rate * len(head.classes)))
            sampled = torch.cat(from_all_ranks(head.sampled.cpu()))
            touched |= set(sampled.tolist())
            # A head cannot see a torch optimiser's steps, so there it counts the calls of backward.
            steps = step * len(case.batches) + index if case.optimizer == "dense" else step
            expected = reference.loss(exact, torch.cat(centers), labels, spec, sampled=sampled, steps=steps)
            weight = 1 / (index + 1)
            (weight * loss).backward()
            (weight * expected).backward()
            close(loss, expected)
            close(embeddings.grad, world_size * exact.grad[own])
        if by_row:
            for row in set(range(case.classes)) - touched:
                centers[row].grad = None
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        close(head.centers(), torch.cat(centers)[shard])


def all_follow_reference(cases):
    for case in cases:
        follows_reference(case)


def reports_global_stats():
    rank, world_size = rank_and_world_size()
    generator = torch.Generator().manual_seed(2)
    head = PartialFC(50, 8, SV_AM, 0.5, dtype=torch.float64)
    centers = torch.cat(from_all_ranks(head.centers()))
    labels = torch.randint(50, (24,), generator=generator)
    embeddings = centers[labels] + 0.008 * torch.randn(24, 8, generator=generator)
    head(embeddings.chunk(world_size)[rank], labels.chunk(world_size)[rank])

    sampled = torch.cat(from_all_ranks(head.sampled))
    cosines = F.cosine_similarity(embeddings[:, None], centers[sampled], dim=2)
    is_target = sampled == labels[:, None]
    masked = (cosines > cosines[is_target][:, None] - 0.35)[~is_target].float().mean()
    accuracy = (sampled[cosines.argmax(1)] == labels).float().mean()
    assert 0 < accuracy < 1 and 0 < masked < 1
    torch.testing.assert_close(tuple(head.stats), (accuracy, masked))


def starts_alike():
    alone = dist.new_subgroups(1)[0]
    whole = PartialFC(10_001, 4, seed=3, group=alone).centers()
    assert torch.equal(torch.cat(from_all_ranks(PartialFC(10_001, 4, seed=3).centers())), whole)


def refuses_together():
    rank, _ = rank_and_world_size()
    head = PartialFC(10, 4)
    with pytest.raises(ValueError, match=r"equal batch.*\[2, 3"):
        head(torch.randn(2 + rank, 4), torch.zeros(2 + rank, dtype=torch.long))
    with pytest.raises(ValueError, match="label 10 is out of range"):
        head(torch.randn(2, 4), torch.tensor([0, 9 + (rank == 1)]))

    before = head.centers()
    with pytest.raises(RuntimeError, match="Wrap only the backbone"):
        DistributedDataParallel(head)
    assert torch.equal(head.centers(), before)

    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = PartialFC(12, 4)

        def forward(self, *batch):
            return self.head(*batch)

    with pytest.raises(RuntimeError, match="Wrap only the backbone"):
        DistributedDataParallel(Both())(torch.randn(2, 4), torch.tensor([0, 1]))
