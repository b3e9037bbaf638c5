"""A detector's scores on WIDER FACE, on any label file, or on a list of portraits with landmarks."""

import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..data.photos.image_set import ImageFiles, ImageSet
from ..data.photos.images import CorruptImage
from ..data.photos.landmark_lists import lists_landmarks, read_landmarks
from ..detect.choice import DetectorChoice
from ..detect.detector import Detector
from ..detect.faces import Faces
from ..detect.labels import read_labels, require_photos
from ..detect.metrics.average_precision import Curve, Scored, precision_and_recall
from ..detect.metrics.landmark_error import LandmarkError, landmark_error
from ..detect.metrics.wider import SUBSETS, Truth, read_ground_truth
from ..detect.opening import open_detector
from ..detect.stream import each_photo, in_batches, working_threads
from ..detect.training.held_out import LOW_SCORE, error_on
from ..inference.opening import detector_key
from ..inference.passes import cache_until_done, run_pass
from ..models.files.metadata import CURVES_TITLE
from ..runtime.blocks import Advance
from ..runtime.errors import InputError
from ..runtime.files import atomic
from ..runtime.job import Job
from ..runtime.outages import Patience

CURVE_FORMATS = ".png", ".svg", ".pdf"
DETECTION = np.dtype([("photo", "<i4"), ("box", "<f8", 4), ("score", "<f8"), ("landmarks", "<f8", (5, 2))])
"""A face, with its photo's place in the block. The cache may serve a block at another place in the set."""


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
    choice: DetectorChoice,
    labels: Path,
    images: Path | None = None,
    curves: Path | None = None,
    job: Job | None = None,
) -> DetectorScores:
    """Score a detector on labelled photos, and draw its precision-recall curves in the file `curves`."""
    job = job or Job.alone()
    detector, detect = open_detector(choice, job.device), partial(_detect, job, labels, choice)
    is_wider = os.path.isdir(labels)  # noqa: PTH112 (Path's can raise)
    if not is_wider and lists_landmarks(labels):
        if curves:
            raise InputError(f"--curves: {labels} has landmarks and no boxes, so there is no curve. Drop it.")
        marked = list(read_landmarks(labels))
        found = detect(detector, [(images or labels.parent) / row.path for row in marked])
        return _on_portraits(found, np.array([row.points for row in marked]).reshape(-1, 5, 2), detector.side)
    if curves and curves.suffix.lower() not in CURVE_FORMATS:
        raise InputError(f"{curves}: is of an unsupported type. End it in {', '.join(CURVE_FORMATS)}.")
    images, landmarks = images or labels.parent / "images", None
    lenient = replace(detector, min_score=LOW_SCORE)
    if is_wider:
        truths = read_ground_truth(labels)
        found = detect(lenient, [images / true.path for true in truths])
    else:
        photos = read_labels(labels, images)
        truths = [Truth(str(photo.path), photo.boxes, {"all": ~photo.ignored}) for photo in photos]
        found = detect(lenient, [photo.path for photo in photos])
        sure = (faces.rows(faces.scores >= detector.min_score) for faces in found)
        landmarks = error_on(zip(photos, sure, strict=True), lambda photo: ~photo.ignored)
    pairs = list(zip(truths, found, strict=True))
    drawn = {
        name: precision_and_recall([Scored(*own[:2], true.boxes, true.counted[name]) for true, own in pairs])
        for name in (SUBSETS if is_wider else ["all"])
    }
    if curves:
        job.on_main(partial(_draw, drawn, curves))
    ap = {name: curve.average_precision for name, curve in drawn.items()}
    return DetectorScores(len(truths), detector.side, ap, landmarks=landmarks)


def _on_portraits(found: list[Faces], true: np.ndarray, side: int) -> DetectorScores:
    points, hits = np.full_like(true, np.nan), 0
    for index, faces in enumerate(found):
        centre = true[index].mean(0)
        holds = ((faces.boxes[:, :2] <= centre) & (centre <= faces.boxes[:, 2:])).all(1)
        if holds.any():
            points[index], hits = faces.landmarks[holds.argmax()], hits + 1
    return DetectorScores(len(true), side, {}, hits / len(true), landmark_error(points, true))


def _detect(
    job: Job, labels: Path, choice: DetectorChoice, detector: Detector, paths: Sequence[Path]
) -> list[Faces]:
    """Return each photo's faces on every rank."""
    job.on_all(partial(require_photos, paths, "--images"))
    files = ImageFiles(Path(), list(map(str, paths)))
    images = ImageSet(labels, files, range(len(paths)), patience=Patience(job=job))

    def detect(positions: list[int]) -> Iterator[Faces | CorruptImage]:
        return each_photo(detector.detect, [partial(images.read, at) for at in positions])

    def rows_of(block: range, advance: Advance) -> Iterator[tuple[object, ...]]:
        for photo, faces in enumerate(in_batches(detect, block, working_threads(job.device))):
            if isinstance(faces, CorruptImage):
                raise InputError(
                    f"{paths[block[photo]]}: {faces}. "
                    "Without it the scores would be wrong: download it again."
                )
            advance(1)
            yield from ((photo, *face) for face in zip(*faces, strict=True))

    def work(blocks: Sequence[range], advance: Advance) -> Generator[np.ndarray, None, None]:
        return (np.fromiter(rows_of(block, advance), DETECTION) for block in blocks)

    def key() -> object:
        return (own := detector_key(choice, detector)) and (own, detector.min_score)

    with cache_until_done(images, "detector eval", key) as cache:
        return [
            Faces(own["box"], own["score"], own["landmarks"])
            for block, rows in run_pass(images, job, "Detecting", work, cache)
            for own in np.split(rows, rows["photo"].searchsorted(range(1, len(block))))
        ]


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
