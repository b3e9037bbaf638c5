"""`svface eval verify`: from labelled photos or crops to thresholds and error rates by group."""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from ...data.crops import Crop, ImageList
from ...data.labelled import Labelled, open_labelled
from ...detect.detector import Detector
from ...detect.opening import open_detector
from ...inference.cropping import NO_FACE, UNREADABLE, Skip
from ...inference.embed import normalise
from ...inference.extraction import Extracted, examples, extract, warn_of_doubtful, warn_of_sizes
from ...models.files import thresholds as stored
from ...report.results import Results, digest
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...runtime.progress import progress
from ...runtime.threads import batched
from ...runtime.workspace import ranges
from ..formats.group_lists import read_groups
from ..protocols.verify import Members, score_all_pairs
from .common import Source, finish, open_gallery_source, open_source
from .model_embeddings import ModelEmbeddings
from .options import Evaluation, Verifying
from .saved_embeddings import SavedEmbeddings

log = logging.getLogger(__name__)

LARGEST_BLOCK = 4096  # images that a rank embeds before the ranks exchange their rows


class _Found(NamedTuple):
    embeddings: np.ndarray
    """A row for each image. That of a skipped one is not set."""
    skipped: dict[int, Skip]


def verify(evaluation: Evaluation, job: Job, asked: Verifying) -> Results:
    source = open_source(evaluation, job)
    other = open_gallery_source(evaluation, source, job)
    if asked.store_thresholds:
        job.on_main(partial(_require_storable, evaluation))
    labelled = open_labelled(asked.people, evaluation.images, asked.person_depth)
    _require_pairs(labelled, labelled.people, "")
    # Photos that `align` skipped come last. They count only as photos without a face.
    names = [*labelled.names, *(path for path, _, _ in labelled.unaligned)]
    people = [*labelled.people, *(person for _, person, _ in labelled.unaligned)]
    groups = np.array(read_groups(evaluation.groups, names, people) if evaluation.groups else [])

    choice = None if labelled.are_crops or isinstance(source, SavedEmbeddings) else asked.detector
    detector = open_detector(choice, job.device, landmarks=True) if choice else None
    queries = _embed(source, labelled, detector, evaluation.flip, job)
    gallery = _embed(other, labelled, detector, evaluation.flip, job) if other else queries
    skipped = gallery.skipped | queries.skipped
    skipped |= {len(labelled.images) + at: Skip(why, "") for at, (_, _, why) in enumerate(labelled.unaligned)}
    kept = np.setdiff1d(np.arange(len(names)), list(skipped))
    remedy = " If the images are aligned crops, add --aligned." if detector else ""
    _require_pairs(
        labelled, [people[at] for at in kept], f" once {len(skipped):,} images are skipped", remedy
    )

    no_face = [at for at, skip in skipped.items() if skip.reason != UNREADABLE]
    members = {
        title: Members(np.flatnonzero(groups[kept] == title), int((groups[no_face] == title).sum()))
        for title in sorted(set(groups.tolist()) - {""})
    }
    numbers = np.unique([people[at] for at in kept], return_inverse=True)[1]
    rows = queries.embeddings[kept] if skipped else queries.embeddings
    results = score_all_pairs(
        rows, gallery.embeddings[kept] if other else rows, numbers, job, evaluation.far, members
    )
    results.name += f"-{asked.people.resolve().stem}"
    results.inputs = digest(names, people)
    counts = {"images": len(kept), "people": int(numbers.max()) + 1, "no_face": len(no_face)}
    results.figures |= counts | {"skipped": [f"{names[at]}: {skipped[at]}" for at in sorted(skipped)]}
    results.notes[:0] = [f"{len(kept):,} images of {counts['people']:,} people", *_left_out(names, skipped)]

    if asked.store_thresholds:
        assert isinstance(source, ModelEmbeddings)
        measured_on = stored.MeasuredOn(
            data=asked.people.resolve().name,
            people=counts["people"],
            images=len(kept),
            genuine_pairs=results.curves.genuine_pairs,
            impostor_pairs=results.curves.impostor_pairs,
            preprocessing=str(source.preprocessing),
            flip=evaluation.flip,
            detector=choice.name if choice else stored.ALIGNED,
            precision=source.precision,
        )
        results.figures["stored_in"] = job.on_main(partial(_store, evaluation, asked, results, measured_on))
    return finish(results, source, evaluation, job, other)


def _embed(source: Source, labelled: Labelled, detector: Detector | None, flip: bool, job: Job) -> _Found:
    images, names = labelled.images, labelled.names
    rows, skipped = np.empty((len(images), source.dim), np.float32), dict[int, Skip]()
    if isinstance(source, SavedEmbeddings):
        raw, found = source.at_hand(
            ImageList(labelled.path, names, lambda at: Crop(names[at], b""), len(names))
        )
        rows[found] = normalise(raw)
        return _Found(
            rows, dict.fromkeys(np.flatnonzero(~found).tolist(), Skip(NO_FACE, "it has no embedding"))
        )

    unusual, doubtful = 0, list[str]()
    with progress("Embedding", len(images), show=job.is_main) as advance:

        def embed(turn: list[range]) -> Extracted:
            own = [images[at] for block in turn[job.rank : job.rank + 1] for at in block]
            step = lambda done: advance(done * sum(map(len, turn)) / len(own))  # noqa: E731
            return extract(source.embedder, own, len(own), detector, flip=flip, advance=step)

        size = min(LARGEST_BLOCK, -(-len(images) // job.world_size))
        for turn in batched(ranges(len(images), size), job.world_size):
            for block, part in zip(turn, job.on_all(partial(embed, turn)), strict=False):
                rows[block.start : block.stop][part.found] = part.embeddings
                skipped |= {block[at]: skip for at, (_, skip) in part.skipped.items()}
                unusual, doubtful = unusual + part.unusual, doubtful + part.doubtful
    warn_of_sizes(unusual, len(images))
    warn_of_doubtful(doubtful)
    return _Found(rows, skipped)


def _left_out(names: list[str], skipped: dict[int, Skip]) -> list[str]:
    kinds = {False: "without a usable face", True: "that cannot be read"}
    found = {
        kind: [names[at] for at, skip in skipped.items() if (skip.reason == UNREADABLE) == kind]
        for kind in kinds
    }
    return [
        f"In no pair: {len(some):,} {kinds[kind]} ({examples(some)})" for kind, some in found.items() if some
    ]


def _require_pairs(labelled: Labelled, people: list[str], when: str, remedy: str = "") -> None:
    if not 1 < len(set(people)) < len(people):
        raise InputError(
            f"{labelled.path}: has {len(people):,} images of {len(set(people)):,} people{when}. Verification "
            f"needs at least two people, and two images of one of them.{remedy}"
        )


def _require_storable(evaluation: Evaluation) -> None:
    if evaluation.gallery_model:
        raise InputError(
            "--store-thresholds: a model file holds the thresholds of that model against itself. "
            "Drop --gallery-model, or give the threshold that it prints to `identify` as --threshold."
        )
    stored.files_for_thresholds(evaluation.model)


def _store(
    evaluation: Evaluation, asked: Verifying, results: Results, measured_on: stored.MeasuredOn
) -> list[str]:
    if results.figures["threshold"] is None:
        raise InputError(
            f"--store-thresholds: {measured_on.impostor_pairs:,} impostor pairs give no threshold for FAR "
            f"{results.figures['far']:g}, so nothing was stored. Give more people, or a higher --far."
        )
    points = [
        stored.Threshold(far=each.far, cosine=each.threshold, tar=each.tar, far_interval=each.far_interval)
        for each in results.curves.points
        if each.threshold is not None and each.tar is not None
    ]
    thresholds = stored.Thresholds(points=points, measured_on=measured_on, far=results.figures["far"])
    thresholds = stored.succeeding(
        evaluation.model, thresholds, far_given=evaluation.far is not None, overwrite=asked.overwrite
    )
    return list(map(str, stored.store_thresholds(evaluation.model, thresholds)))
