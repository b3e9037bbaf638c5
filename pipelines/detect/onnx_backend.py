"""Detectors in ONNX files: insightface's convention, which SCRFD and svface follow, and YuNet's."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from ..models.files.session import open_session
from ..runtime.errors import InputError
from ..runtime.hardware.device import AnyDevice
from .faces import Faces
from .files import VERSION_KEY, require_known_version
from .networks.architecture import MEAN, STD, STRIDES, SURE_SCORE

YUNET_OUTPUTS = [f"{kind}_{stride}" for kind in ("cls", "obj", "bbox", "kps") for stride in STRIDES]
PIXELS_PER_CPU_BATCH = 1 << 18  # more would fall out of the cache
PIXELS_PER_GPU_BATCH = 1 << 24
REMEDY = "Give a face detector from `svface detector export`, or an SCRFD or YuNet file."


def open_onnx(model: Path | bytes, name: str, device: AnyDevice) -> OnnxProposer:
    """Open an ONNX detector, and check that it runs.

    The session has one thread: one photo per thread is faster than several threads per photo.
    """
    session = open_session(model, device, threads=1, name=name)
    require_known_version(session.get_modelmeta().custom_metadata_map, name)
    is_yunet = {output.name for output in session.get_outputs()} == set(YUNET_OUTPUTS)
    proposer = (_YuNet if is_yunet else OnnxProposer)(session, name)
    try:
        proposer(np.zeros((1, *(proposer.fixed_size or (64, 96)), 3), np.uint8), 0.0)
    except Exception as error:
        raise InputError(f"{name}: does not run as a face detector ({error}). {REMEDY}") from error
    return proposer


class OnnxProposer:
    """Runs an ONNX detector, and decodes its outputs in insightface's convention."""

    most_overlap = 0.4
    sure_score = 0.81  # SCRFD's
    _outputs: list[str] | None = None

    def __init__(self, session: onnxruntime.InferenceSession, name: str) -> None:
        inputs, outputs = session.get_inputs(), session.get_outputs()
        match [entry.shape for entry in inputs]:
            case [[batch, 3, height, width]] if self._outputs or len(outputs) in (6, 9):
                pass
            case shapes:
                raise InputError(f"{name}: takes {shapes} and has {len(outputs)} output(s). {REMEDY}")
        self._session, self._input = session, inputs[0].name
        self.fixed_size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
        self.has_landmarks = len(outputs) > 6
        if VERSION_KEY in session.get_modelmeta().custom_metadata_map:
            self.sure_score = SURE_SCORE
        on_gpu = "CUDAExecutionProvider" in session.get_providers()
        # Without a batch axis in the outputs, the order of a batch's rows is unknown.
        takes_batches = not isinstance(batch, int) and len(outputs[0].shape) == 3
        self._pixels_per_batch = (
            0 if not takes_batches else PIXELS_PER_GPU_BATCH if on_gpu else PIXELS_PER_CPU_BATCH
        )

    def __call__(self, images: np.ndarray, min_score: float) -> list[Faces]:
        return [
            Faces.joined(
                [self._level(outputs[at::3], stride, image, min_score) for at, stride in enumerate(STRIDES)]
            )
            for image, outputs in zip(images, self._run(images), strict=True)
        ]

    def _run(self, images: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Yield each image's outputs, as [anchors, numbers]."""
        size = max(self._pixels_per_batch // (images.shape[1] * images.shape[2]), 1)
        for start in range(0, len(images), size):
            batch = images[start : start + size]
            planes = np.empty((len(batch), 3, *batch.shape[1:3]), np.uint8)
            for image, own in zip(batch, planes, strict=True):
                cv2.split(image, list(own))
            outputs = self._session.run(self._outputs, {self._input: self._scaled(planes)})
            for index in range(len(batch)):
                yield [output.reshape(len(batch), -1, output.shape[-1])[index] for output in outputs]

    def _scaled(self, planes: np.ndarray) -> np.ndarray:
        rows = planes.reshape(-1, planes.shape[-1])  # OpenCV does in one pass what takes NumPy three
        return cv2.addWeighted(rows, 1 / STD, rows, 0, -MEAN / STD, dtype=cv2.CV_32F).reshape(planes.shape)

    def _scores(self, outputs: list[np.ndarray]) -> np.ndarray:
        return outputs[0].reshape(len(outputs[0]))

    def _box_offsets(self, outputs: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        return outputs[1][rows] * (-1, -1, 1, 1)

    def _level(self, outputs: list[np.ndarray], stride: int, image: np.ndarray, min_score: float) -> Faces:
        scores, (down, across) = self._scores(outputs), (side // stride for side in image.shape[:2])
        anchors_per_cell, rest = divmod(len(scores), down * across)
        if rest:
            raise ValueError(f"{len(scores)} scores do not fit the cells of stride {stride}")
        rows = np.flatnonzero(scores >= min_score)
        cells = np.column_stack(np.divmod(rows // anchors_per_cell, across)[::-1])
        offsets = outputs[-1][rows] if self.has_landmarks else np.full((len(rows), 10), np.nan)
        boxes = (np.tile(cells, 2) + self._box_offsets(outputs, rows)) * stride
        return Faces(boxes, scores[rows], (cells[:, None] + offsets.reshape(len(rows), 5, 2)) * stride)


class _YuNet(OnnxProposer):
    sure_score = 0.92
    _outputs = YUNET_OUTPUTS

    def _scaled(self, planes: np.ndarray) -> np.ndarray:
        return planes[:, ::-1].astype(np.float32)

    def _scores(self, outputs: list[np.ndarray]) -> np.ndarray:
        return np.sqrt(outputs[0] * outputs[1])[:, 0]  # OpenCV's scale, so that its thresholds carry over

    def _box_offsets(self, outputs: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        centres, halves = outputs[2][rows, :2], np.exp(outputs[2][rows, 2:]) / 2
        return np.hstack([centres - halves, centres + halves])
