"""The floors of scripts/studies/commands: each command's bare work, with OpenCV, onnxruntime and NumPy."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

TEMPLATE = np.array([[38.3, 51.7], [73.5, 51.5], [56.0, 71.7], [41.5, 92.4], [70.7, 92.2]])
BATCH = 32


@cache
def session(model: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def run(model: str, images: list[np.ndarray]) -> list[np.ndarray]:
    blob = cv2.dnn.blobFromImages(images, 1 / 127.5, mean=(127.5,) * 3, swapRB=True)
    return session(model).run(None, {session(model).get_inputs()[0].name: blob})


def files(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).glob("*/*.jpg")))


def detect(photo: np.ndarray) -> np.ndarray:
    """Return the landmarks of the detector's highest score."""
    photo = cv2.copyMakeBorder(photo, 0, -photo.shape[0] % 32, 0, -photo.shape[1] % 32, cv2.BORDER_CONSTANT)
    outputs = run("detector.onnx", [photo])
    level = int(np.argmax([scores.max() for scores in outputs[:3]]))
    at, stride = outputs[level].argmax(), 8 << level
    cell = divmod(at, photo.shape[1] // stride)[::-1]
    return (outputs[6 + level].reshape(-1, 5, 2)[at] + cell) * stride


def crop(file: str) -> np.ndarray:
    photo = cv2.imread(file)
    matrix, _ = cv2.estimateAffinePartial2D(detect(photo), TEMPLATE, ransacReprojThreshold=1e3)
    return cv2.warpAffine(photo, matrix, (112, 112))


def embed(paths: list[str], read=cv2.imread) -> np.ndarray:
    """Return unit embeddings, with flip fusion."""
    sums = []
    for start in range(0, len(paths), BATCH):
        crops = list(map(read, paths[start : start + BATCH]))
        sums.append(run("model.onnx", crops)[0] + run("model.onnx", [cv2.flip(each, 1) for each in crops])[0])
    rows = np.concatenate(sums)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def all_pairs(paths: list[str]) -> np.ndarray:
    rows = embed(paths)
    return rows @ rows.T
