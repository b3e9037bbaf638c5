"""The distillation loss, 1 - cos(student, teacher), and its part of a checkpoint."""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.dataset import Dataset
from ...data.loading.loader import Batch
from ...data.record_images import dataset_images
from ...inference.extraction import Extractor, embed_images
from ...models.files.metadata import TEACHER_SPACES
from ...runtime.hardware.transfer import upload
from ...runtime.job import Job
from ..config import FaceConfig
from .cache import TeacherCache
from .teacher import DIGEST, Teacher

log = logging.getLogger(__name__)

PROJECTION = "teacher/projection"
CROPS_PER_DIMENSION = 8  # of the teacher, from which its principal components are taken


class Distillation:
    """The teacher's part in a training run: its targets, loss and state. All ranks make the same calls."""

    def __init__(self, config: FaceConfig, dataset: Dataset, job: Job) -> None:
        self._settings, self._dataset, self._job = config.distill, dataset, job
        self._patience = config.storage_patience(job)
        self._cache: TeacherCache | None = None
        with job.failing_together():
            self.teacher = Teacher(config, job.device)
        job.agreed(lambda: self.teacher.digest, "distill.teacher")
        dims = self.teacher.embedder.dim, config.model.dim
        self._projection = None if dims[0] == dims[1] else torch.eye(*dims, device=job.device)
        if self._projection is not None:
            log.warning(
                "The teacher has %d dimensions and the student %d, so their embeddings cannot be compared. "
                "To keep a gallery that the teacher embedded, set model.dim=%d.", *dims, dims[0],
            )  # fmt: skip

    def fit_projection(self) -> None:
        """Fit the map between the teacher's dimension and the student's.

        A narrower student learns the teacher's principal components. For a wider one, zeros pad it.
        """
        if self._projection is not None and (kept := self._projection.shape[1]) < len(self._projection):
            self._projection.copy_(torch.from_numpy(self._job.on_main(self._principal_axes)[:, :kept]))

    def fill_cache(self) -> None:
        if (folder := self._settings.cache) and not self._cache:
            self._cache = TeacherCache(folder, self.teacher, self._dataset, self._job, self._patience)

    def loss(self, embeddings: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if self._cache:
            targets = upload(torch.from_numpy(self._cache[batch.indices.tolist()]), self._job.device).float()
        else:
            targets = self.teacher(batch.images)
        if self._projection is not None:
            targets = targets @ self._projection
        cosine = F.cosine_similarity(embeddings.float(), targets).mean()
        return self._settings.weight * (1 - cosine), {"teacher_cosine": cosine}

    def state(self) -> dict[str, Tensor]:
        state = {DIGEST: torch.tensor(list(self.teacher.digest), dtype=torch.uint8)}
        if self._projection is None:
            return state | {TEACHER_SPACES: torch.from_numpy(self.teacher.spaces)}
        return state | {PROJECTION: self._projection}

    def restore(self, shared: dict[str, Tensor]) -> None:
        if self._projection is not None:
            self._projection.copy_(shared[PROJECTION])

    def _principal_axes(self) -> np.ndarray:
        """Return the teacher's principal axes as columns, the strongest first.

        They are not centred, since cosines are taken about the origin.
        """
        count = min(CROPS_PER_DIMENSION * self.teacher.embedder.dim, len(self._dataset))
        indices = np.linspace(0, len(self._dataset) - 1, count).astype(np.int64)
        images = dataset_images(self._dataset, self._patience).take(indices)
        rows = embed_images(Extractor(self.teacher.embedder), images, Job(device=self._job.device)).unit()
        return np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1].copy()
