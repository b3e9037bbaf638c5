"""The textbook formula under autograd, in one process. Every fast path is tested against it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .losses import AM, COSINE_LIMIT, AdaFace, Arc, Combined, Focal, Hard, Loss, Sphere
from .margin_call import Margin, takes_norms


def loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    spec: Loss,
    *,
    sampled: Tensor | None = None,
    steps: int = 0,
) -> Tensor:
    """Return a global batch's loss against all centres, or those in `sampled`, after `steps` steps.

    A margin with state advances it, so give this function and a head one each.
    """
    if sampled is not None:
        sampled = sampled.sort().values
        centers, labels = centers[sampled], torch.searchsorted(sampled, labels)
    cosines = F.normalize(embeddings) @ F.normalize(centers).T
    cosines = cosines.to(centers.dtype)  # autocast narrows only the product
    norms = embeddings.detach().to(centers.dtype).norm(dim=1)
    target = _with_margin(cosines.gather(1, labels[:, None])[:, 0], spec.margin, steps, norms)[:, None]

    filtered = None if spec.filter is None else cosines > spec.filter
    if spec.t != 1:
        t = 1 + (spec.t - 1) * min(1, steps / spec.t_ramp) if spec.t_ramp else spec.t
        boosted = (cosines if spec.fixed else t * cosines) + t - 1
        cosines = torch.where(cosines > target, boosted, cosines)
    if filtered is not None:
        cosines = cosines.masked_fill(filtered, 0)
    logits = spec.scale * cosines.scatter(1, labels[:, None], target)
    losses = F.cross_entropy(logits, labels, reduction="none")

    match spec.mining:
        case Focal(gamma):
            losses = (1 - torch.exp(-losses)).clamp_min(1e-30) ** gamma * losses
        case Hard(keep):
            hardest = losses.argsort(descending=True, stable=True)
            losses = losses[hardest[: max(1, math.floor(keep * len(losses) + 1e-9))]]
    return losses.mean()


def _with_margin(cosine: Tensor, margin: Margin | None, steps: int, norms: Tensor) -> Tensor:
    """Apply a margin to the target cosines, with each built-in formula written out again."""
    theta = cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT).acos()
    match margin:
        case None:
            return cosine
        case AM(m):
            return cosine - m
        case Arc(m, straight_through=True):
            return cosine + (torch.cos(cosine.clamp(-1, 1).acos() + m) - cosine).detach()
        case Arc(m):
            return torch.where(theta + m <= math.pi, torch.cos(theta + m), cosine - m * math.sin(m))
        case Combined(m1, m2, m3):
            e = math.pi - (math.pi - m3) / m1
            return (
                torch.where(m1 * theta + m3 <= math.pi, torch.cos(m1 * theta + m3), cosine - e * math.sin(e))
                - m2
            )
        case Sphere(m, start, least, decay):
            # cos(m θ) as the real part of (cos θ + i sin θ)^m, which needs no clamp.
            terms = range(int(m) // 2 + 1)
            multiple = sum(
                math.comb(int(m), 2 * k) * (cosine**2 - 1) ** k * cosine ** (m - 2 * k) for k in terms
            )
            j = torch.floor(m * theta.detach() / math.pi)
            blend = max(least, start / (1 + decay * (steps + 1)) ** 2)
            return (blend * cosine + (-1) ** j * multiple - 2 * j) / (1 + blend)
        case AdaFace(m=m, h=h) if type(margin) is AdaFace:
            n = norms.clamp(0.001, 100)
            margin.norm_mean = 0.01 * n.mean() + 0.99 * margin.norm_mean.to(n)
            margin.norm_std = 0.01 * n.std() + 0.99 * margin.norm_std.to(n) if len(n) > 1 else margin.norm_std
            q = (h * (n - margin.norm_mean) / (margin.norm_std + 0.001)).clamp(-1, 1)
            f = torch.cos((theta - m * q).clamp(0.001, math.pi - 0.001)) - m * (1 + q)
            return cosine + (f - cosine).detach() if margin.straight_through else f
    return margin(cosine.clone(), steps, **({"norms": norms} if takes_norms(margin) else {}))
