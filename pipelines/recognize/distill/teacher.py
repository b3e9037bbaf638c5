"""The teacher: any model that svface opens, run on the student's own batches."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ...data.dataset import Dataset
from ...data.loading.loader import resized
from ...data.record_images import dataset_images
from ...inference.extraction import refuse_collapse
from ...inference.opening import open_embedder
from ...inference.space import spaces_of
from ...inference.torch_network import TorchNetwork
from ...models.files.digest import weights_digest
from ...models.files.session import is_onnx
from ...models.files.weights import locate_weights
from ...models.preprocessing import Preprocessing, rgb
from ...runtime.errors import InputError
from ...runtime.hardware.precision import resolve_precision
from ...runtime.hub import local_model
from ...runtime.outages import Patience
from ..config import FaceConfig

DIGEST = "teacher/digest"


class Teacher:
    """The model that a student learns from. Its `digest` covers all that decides its embeddings."""

    def __init__(self, config: FaceConfig, device: torch.device) -> None:
        settings = config.distill
        assert settings.teacher
        try:
            path = local_model(settings.teacher)
            if path.resolve().is_relative_to(config.out.resolve()):
                raise InputError(f"{path}: is in this run's own folder. Set another out.")
            path = locate_weights(path)
            # A cache is shared between runs, so their precision must not enter it.
            is_mixed = not (is_onnx(path) or settings.cache)
            precision = resolve_precision(config.train.precision, device) if is_mixed else "float32"
            self.embedder = open_embedder(
                path, device, mean=settings.mean, std=settings.std, bgr=settings.bgr, precision=precision
            )
            assert self.embedder.file
            weights = weights_digest(self.embedder.file)
            self.spaces = spaces_of(self.embedder)
        except InputError as error:
            raise InputError(f"distill.teacher: {error}") from error
        given = self.embedder.preprocessing
        identity = weights, rgb(given.mean), rgb(given.std), given.bgr, bool(settings.cache)
        self.digest = hashlib.sha256(repr(identity).encode()).digest()
        self._student, self._own = (_Scaling(each, device) for each in (config.model.preprocessing, given))

    def require_no_collapse(self, dataset: Dataset, patience: Patience) -> None:
        """Refuse a teacher that gives all faces nearly one embedding, which its student would learn."""
        refuse_collapse(self.embedder, dataset_images(dataset, patience), "distill.teacher", "distill.")

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Return the raw embeddings of a batch that is normalised for the student."""
        pixels, network = resized(self._student.undo(images), self.embedder.side), self.embedder.network
        images = self._own.apply(pixels.round_().clamp_(0, 255))
        if isinstance(network, TorchNetwork):
            return network.forward(images).clone()  # autograd cannot save an inference tensor
        return torch.from_numpy(network(images.cpu().numpy())).to(images.device)


class _Scaling:
    """A model's preprocessing, as a map between RGB pixels and its input."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        values = torch.tensor([rgb(preprocessing.mean), rgb(preprocessing.std)], device=device).float()
        (self._mean, self._std), self._bgr = values[..., None, None], preprocessing.bgr

    def apply(self, pixels: Tensor) -> Tensor:
        images = (pixels - self._mean) / self._std
        return images.flip(1) if self._bgr else images

    def undo(self, images: Tensor) -> Tensor:
        return (images.flip(1) if self._bgr else images) * self._std + self._mean


def require_same_teacher(config: FaceConfig, teacher: Teacher | None, shared: Mapping[str, Tensor]) -> None:
    """Refuse to resume with another teacher. `shared` is from the checkpoint that the run resumes from."""
    before = np.asarray(shared[DIGEST]).tobytes() if DIGEST in shared else None
    if before == (teacher.digest if teacher else None):
        return
    if not teacher:
        cause = "was trained with a teacher, and distill.teacher is not set"
    elif not before:
        cause = "was trained without a teacher, and distill.teacher is set"
    else:
        cause = (
            "was trained with another teacher: the weights or the preprocessing of distill.teacher have "
            "changed, or distill.cache was switched on or off"
        )
    raise InputError(f"{config.out}: {cause}. Set another out, and init.model to start from these weights.")
