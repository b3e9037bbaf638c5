"""Checks of the head's open edges on any number of ranks, against plain cross-entropy."""

import torch
import torch.nn.functional as F

import partial_fc
from support import margins
from support.heads import from_all_ranks, rank_and_world_size

CLASSES, DIM, BATCH, SCALE, T = 23, 7, 12, 8.0, 1.2


def textbook(embeddings, centers, labels, margin):
    cosines = F.normalize(embeddings) @ F.normalize(centers).T
    is_target = F.one_hot(labels, CLASSES).bool()
    target = margin(cosines[is_target])[:, None]
    logits = torch.where(is_target, target, torch.where(cosines > target, T * cosines + T - 1, cosines))
    return F.cross_entropy(SCALE * logits, labels, reduction="none"), cosines[is_target]


def follows_textbook(per_sample):
    rank, world_size = rank_and_world_size()
    generator, own = torch.Generator().manual_seed(0), lambda rows: rows.chunk(world_size)[rank]
    loss = partial_fc.Loss(margins.ByNorm(), T, SCALE)
    head, plain = partial_fc.PartialFC(CLASSES, DIM, loss, dtype=torch.float64), margins.ByNorm().double()
    centers = torch.cat(from_all_ranks(head.centers())).requires_grad_()
    optimizers = partial_fc.SGD(head, 1e-4, 0.9), torch.optim.SGD([centers], 1e-4, 0.9)
    for step in range(3):
        for _ in range(2):
            labels = torch.randint(CLASSES, (BATCH,), generator=generator)
            weights = torch.rand(BATCH, generator=generator).double()
            exact = torch.randn(BATCH, DIM, generator=generator).double().requires_grad_()
            embeddings, norms = own(exact).detach().requires_grad_(), exact.detach().norm(dim=1)
            losses, cosines = textbook(exact, centers, labels, lambda c: plain(c, step, norms))  # noqa: B023
            if per_sample:
                found = head(embeddings, own(labels), per_sample=True)
                torch.testing.assert_close(tuple(found), (own(losses), own(cosines)), rtol=0, atol=1e-9)
                (own(weights) * found.loss + found.cosine**2).mean().backward()
                (weights * losses + cosines**2).mean().backward()
            else:
                head(embeddings, own(labels)).backward()
                losses.mean().backward()
            torch.testing.assert_close(embeddings.grad, world_size * own(exact.grad), rtol=0, atol=1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(torch.cat(from_all_ranks(head.centers())), centers, rtol=0, atol=1e-9)
        torch.testing.assert_close(loss.margin.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def follows_textbook_both_ways():
    follows_textbook(per_sample=False)
    follows_textbook(per_sample=True)
