"""The chosen box loss of a run, its logged metrics, and the fallback from CIoU to DIoU."""

import logging
import math

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.job import Job
from ..boxes.losses import distribution_focal_loss, overlap
from .config import DetectorLossSettings
from .matching import Matches, mean

log = logging.getLogger(__name__)

LOGGED = "iou", "giou", "diou", "ciou", "alpha"
DISTANCES = {"l1": functional.l1_loss, "smooth_l1": functional.smooth_l1_loss}
DFL_WEIGHT = 0.125  # beside CIoU, as in Li et al. 2020
SPIKE_FACTOR, EMA_DECAY = 2.0, 0.98


class BoxObjective:
    def __init__(self, settings: DetectorLossSettings, job: Job) -> None:
        self._settings, self._job = settings, job
        self.usual_loss = math.inf
        """CIoU's running mean."""
        self.fallback_left = 0

    def __call__(self, matches: Matches) -> tuple[Tensor, dict[str, Tensor]]:
        name, measures = self._settings.box, overlap(matches.boxes, matches.true_boxes)
        logged = {key: mean(getattr(measures, key)).detach() for key in LOGGED}
        if distance := DISTANCES.get(name):
            return mean(distance(matches.encoded, matches.true_encoded, reduction="none").sum(-1)), logged
        kind = "ciou" if name == "dfl" else name
        if kind == "ciou" and self._settings.fallback and self._falls_back(1 - measures.ciou.detach()):
            kind = "diou"
        losses = 1 - getattr(measures, kind)
        if name == "dfl":
            losses = losses + DFL_WEIGHT * distribution_focal_loss(matches.encoded, matches.true_encoded)
        return mean(losses), logged

    def _falls_back(self, losses: Tensor) -> bool:
        """Return whether this step uses the fallback loss, which all ranks decide from their summed loss."""
        total, count = self._job.sum(torch.stack([losses.sum(), losses.new_tensor(len(losses))])).tolist()
        self.fallback_left = max(self.fallback_left - 1, 0)
        if not count:
            return self.fallback_left > 0
        loss, usual = total / count, self.usual_loss
        if not self.fallback_left and not (math.isfinite(loss) and loss <= SPIKE_FACTOR * usual):
            self.fallback_left = self._settings.fallback
            log.warning(
                "The CIoU loss is unstable: %.3g, where it was about %.3g. Using DIoU for %d batches.",
                loss, usual, self.fallback_left,
            )  # fmt: skip
        if math.isfinite(loss):
            self.usual_loss = EMA_DECAY * usual + (1 - EMA_DECAY) * loss if math.isfinite(usual) else loss
        return self.fallback_left > 0
