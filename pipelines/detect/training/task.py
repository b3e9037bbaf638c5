"""Face detection as a Task: crops of labelled photos through one of the three networks."""

from collections.abc import Callable, Generator
from functools import partial

import torch
from torch import Tensor

from ...checkpoints import history
from ...checkpoints.checkpoint import TaskState
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...train.task import Task
from ..labels import LabelledPhoto
from ..networks import landmark_cnn
from ..networks.compact import Compact
from ..networks.landmark_cnn import LandmarkCnn
from ..weights import build_network, inference_copy, load_network
from . import compact_loss, crops, faceboxes_loss, held_out
from .box_objective import BoxObjective
from .config import DetectorConfig
from .loader import DetectorBatch, batches
from .photos import Photos


class DetectorTask(Task):
    """Training a detector or a landmark network on labelled photos."""

    def __init__(self, config: DetectorConfig, photos: Photos, job: Job) -> None:
        self._config, self._photos, self._job = config, photos, job
        self.samples_per_epoch, self.fingerprint = len(photos.training), photos.fingerprint
        self._boxes = BoxObjective(config.loss, job)
        torch.manual_seed(config.seed)
        self.network = build_network(config.architecture()).to(job.device)

    def start_from(self, weights: str) -> None:
        network, architecture = load_network(weights)
        if architecture != self._config.architecture():
            raise InputError(
                f"model.init: {weights} is a network with {architecture}, and this run trains one with "
                f"{self._config.architecture()}. Match model.name, and loss.box=dfl in both or neither."
            )
        self.network.load_state_dict(network.state_dict())

    def batches(self, size: int, start: int) -> Generator[DetectorBatch, None, None]:
        return batches(self._photos, self._config, self._job, size, start)

    def loss(
        self, network: Callable[[Tensor], Tensor], batch: DetectorBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        outputs, side, weights = network(batch.images), self._config.data.crop, self._config.loss
        if isinstance(self.network, LandmarkCnn):
            return (outputs - batch.targets.landmarks).norm(dim=-1).mean() / landmark_cnn.SIDE, {}
        if isinstance(self.network, Compact):
            matches = compact_loss.match(self.network, outputs, batch.targets, side)
        else:
            matches = faceboxes_loss.match(outputs, batch.targets, side)
        box, measures = self._boxes(matches)
        score, landmark = matches.score_loss, matches.landmark_loss
        loss = score + weights.box_weight * box + weights.landmark_weight * landmark
        return loss, {"score_loss": score, "box_loss": box, "landmark_loss": landmark, **measures}

    def validate(self, final: bool) -> dict[str, float]:
        network = inference_copy(self.network.state_dict(), self._config.architecture())
        patience = self._config.storage_patience(self._job)
        return {
            f"{name}_{measure}": value
            for name, photos in self._photos.held_out.items()
            for measure, value in held_out.score(network, photos, self._job, patience).items()
        }

    def state(self) -> TaskState:
        fallback = torch.tensor([self._boxes.usual_loss, self._boxes.fallback_left], dtype=torch.float64)
        return TaskState({"fallback": fallback}, range(0), {})

    def restore(self, shared: dict[str, Tensor], resharded: bool) -> None:
        self._boxes.usual_loss, left = shared["fallback"].tolist()
        self._boxes.fallback_left = int(left)


def open_photos(config: DetectorConfig, job: Job | None = None) -> Photos:
    """Open a run's photos. Where it resumes with the same paths, missing files are an outage."""
    saved, now = history.newest_manifest(config.out), config.data.model_dump(mode="json")
    then = saved.config.get("data", {}) if saved else {}
    was_there = all(then.get(key) == now[key] for key in ("train", "images"))

    def usable(photo: LabelledPhoto) -> bool:
        return config.model.name != "landmarks" or bool(crops.has_landmarks(photo).any())

    patience = config.storage_patience(job)
    photos = patience.retry_on_outage(partial(Photos, config.data, usable, was_there=was_there))
    if config.train.patience and not any(any(map(usable, each)) for each in photos.held_out.values()):
        raise InputError(
            "train.patience counts validations, and no photo is held out for them. "
            "Raise data.holdout, or drop it."
        )
    return photos
