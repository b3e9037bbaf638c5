"""A detector's scores on WIDER FACE, on any label file, or on a list of portraits with landmarks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..data.photos.images import CorruptImage
from ..data.photos.landmark_lists import lists_landmarks, read_landmarks
from ..models.files.metadata import CURVES_TITLE
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.job import default_device
from ..runtime.progress import progress
from .choice import DetectorChoice
from .detector import Detector
from .faces import Faces
from .labels import read_labels, require_photos
from .metrics.average_precision import Curve, Scored, precision_and_recall
from .metrics.landmark_error import LandmarkError, landmark_error
from .metrics.wider import SUBSETS, Truth, read_ground_truth
from .opening import open_detector
from .stream import faces_in, working_threads
from .training.held_out import LOW_SCORE, error_on

CURVE_FORMATS = ".png", ".svg", ".pdf"


@dataclass(frozen=True)
class DetectorScores:
    photos: int
    side: int
    ap: dict[str, float] = field(default_factory=dict)
    """`easy`, `medium` and `hard` on WIDER FACE; `all` on a label file."""
    found: float | None = None
    """On portraits: the share with a box that reaches `min_score` and contains the landmarks' centre."""
    landmarks: LandmarkError | None = None


def score_detector(
    choice: DetectorChoice, labels: Path, images: Path | None = None, curves: Path | None = None
) -> DetectorScores:
    """Score a detector on labelled photos, and draw its precision-recall curves in the file `curves`."""
    detector = open_detector(choice)
    is_wider = os.path.isdir(labels)  # noqa: PTH112 (Path's can raise)
    if not is_wider and lists_landmarks(labels):
        if curves:
            raise InputError(f"--curves: {labels} has landmarks and no boxes, so there is no curve. Drop it.")
        return _on_portraits(detector, labels, images or labels.parent)
    if curves and curves.suffix.lower() not in CURVE_FORMATS:
        raise InputError(f"{curves}: is of an unsupported type. End it in {', '.join(CURVE_FORMATS)}.")
    images, lenient, landmarks = (
        images or labels.parent / "images",
        replace(detector, min_score=LOW_SCORE),
        None,
    )
    if is_wider:
        truths = read_ground_truth(labels)
        found = _detect(lenient, [images / true.path for true in truths])
    else:
        photos = read_labels(labels, images)
        truths = [Truth(str(photo.path), photo.boxes, {"all": ~photo.ignored}) for photo in photos]
        found = _detect(lenient, [photo.path for photo in photos])
        sure = (faces.rows(faces.scores >= detector.min_score) for faces in found)
        landmarks = error_on(zip(photos, sure, strict=True), lambda photo: ~photo.ignored)
    pairs = list(zip(truths, found, strict=True))
    drawn = {
        name: precision_and_recall([Scored(*own[:2], true.boxes, true.counted[name]) for true, own in pairs])
        for name in (SUBSETS if is_wider else ["all"])
    }
    if curves:
        _draw(drawn, curves)
    ap = {name: curve.average_precision for name, curve in drawn.items()}
    return DetectorScores(len(truths), detector.side, ap, landmarks=landmarks)


def _on_portraits(detector: Detector, file: Path, images: Path) -> DetectorScores:
    marked = list(read_landmarks(file))
    true = np.array([row.points for row in marked]).reshape(-1, 5, 2)
    points, hits = np.full_like(true, np.nan), 0
    for index, faces in enumerate(_detect(detector, [images / row.path for row in marked])):
        centre = true[index].mean(0)
        holds = ((faces.boxes[:, :2] <= centre) & (centre <= faces.boxes[:, 2:])).all(1)
        if holds.any():
            points[index], hits = faces.landmarks[holds.argmax()], hits + 1
    return DetectorScores(len(true), detector.side, {}, hits / len(true), landmark_error(points, true))


def _detect(detector: Detector, paths: Sequence[Path]) -> list[Faces]:
    require_photos(paths, "--images")
    found, threads = [], working_threads(default_device())
    with progress("Detecting", len(paths)) as advance:
        for path, faces in zip(paths, faces_in(detector, paths, threads), strict=True):
            if isinstance(faces, CorruptImage):
                raise InputError(f"{path}: {faces}. Without it the scores would be wrong: download it again.")
            found.append(faces)
            advance(1)
    return found


def _draw(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.01))
    for name, curve in curves.items():
        shown, label = curve.recall > 0, f"{name}: AP {curve.average_precision:.3f}"
        axes.plot(curve.recall[shown], curve.precision[shown], label=label)
    axes.legend(loc="lower left")
    axes.grid(alpha=0.25)
    with atomic(path) as draft:
        figure.savefig(draft, metadata={"Title": CURVES_TITLE})
