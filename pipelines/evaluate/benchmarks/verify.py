"""`svface eval verify`: from labelled photos or crops to thresholds and error rates by group."""

import logging
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.open_images import open_photos
from ...data.photos.image_set import ImageSet
from ...data.record_images import unaligned_photos
from ...detect.choice import DetectorChoice
from ...detect.opening import open_detector
from ...inference.collapse import mean_score
from ...inference.cropping import NO_FACE, UNREADABLE, Skip
from ...inference.extraction import Extractor, embed_images, examples, move_up, normalise
from ...inference.opening import embedding_key
from ...inference.passes import cache_until_done
from ...inference.quality import POOR
from ...models.files import thresholds as stored
from ...report.results import Comparison, Results, WorstPair, digest
from ...runtime.errors import InputError
from ...runtime.job import Job
from ..formats.group_lists import read_groups
from ..protocols.baseline import compare_all_pairs
from ..protocols.pairs import thumbnail
from ..protocols.verify import EmbeddedFaces, Members, score_all_pairs
from .common import (
    EmbeddingSource,
    add_comparison,
    finish,
    open_baseline,
    open_gallery_source,
    open_source,
    require_same_inputs,
)
from .model_embeddings import ModelEmbeddings
from .options import Evaluation, Verifying
from .saved_embeddings import SavedEmbeddings
from .training_people import require_unseen

log = logging.getLogger(__name__)


class _Found(NamedTuple):
    embeddings: np.ndarray
    """A raw row for each image. That of a skipped one is not set."""
    skipped: dict[int, Skip]


def verify(evaluation: Evaluation, job: Job, asked: Verifying) -> Results:
    """Score all pairs of a labelled set. The embeddings stay on disk until that has succeeded."""
    with ExitStack() as caches:
        return _verify(evaluation, job, asked, caches)


def _verify(evaluation: Evaluation, job: Job, asked: Verifying, caches: ExitStack) -> Results:
    digests = job.on_main(partial(_require_storable, evaluation)) if asked.store_thresholds else {}
    source = open_source(evaluation, job)
    other, baseline = open_gallery_source(evaluation, source, job), open_baseline(evaluation, job)
    images = open_photos(asked.people, job, evaluation.images, asked.person_depth, people=True)
    names, people = (list(map(get, range(len(images)))) for get in (images.name, images.person))
    _require_pairs(images, people, "")
    if asked.store_thresholds:
        assert isinstance(source, ModelEmbeddings)
        job.on_main(
            partial(require_unseen, evaluation.model, source.embedder.provenance, asked.people, people)
        )
    # Photos that `align` skipped come last. They count only as photos without a face.
    unaligned = unaligned_photos(images)
    names, people = names + [each.path for each in unaligned], people + [each.person for each in unaligned]
    groups = np.array(read_groups(evaluation.groups, names, people) if evaluation.groups else [])

    choice = None if images.are_crops or isinstance(source, SavedEmbeddings) else asked.detector
    queries = _embed(source, images, choice, evaluation.flip, job, caches)
    gallery = _embed(other, images, choice, evaluation.flip, job, caches) if other else queries
    skipped = gallery.skipped | queries.skipped
    skipped |= {len(images) + at: Skip(photo.reason, "") for at, photo in enumerate(unaligned)}
    kept = np.setdiff1d(np.arange(len(names)), list(skipped))
    remedy = "".join(f" {line}." for line in _left_out(names, skipped))
    if choice and any(skip.reason == NO_FACE for skip in skipped.values()):
        remedy += " If the images are aligned crops, add --aligned."
    _require_pairs(images, [people[at] for at in kept], f" once {len(skipped):,} images are skipped", remedy)

    no_face = [at for at, skip in skipped.items() if skip.reason != UNREADABLE]
    members = {
        title: Members(np.flatnonzero(groups[kept] == title), int((groups[no_face] == title).sum()))
        for title in sorted(set(groups.tolist()) - {""})
    }
    numbers = np.unique([people[at] for at in kept], return_inverse=True)[1]
    rows = normalise(move_up(queries.embeddings, kept))
    faces = EmbeddedFaces(kept, rows, normalise(move_up(gallery.embeddings, kept)) if other else rows)
    results = score_all_pairs(faces.queries, faces.gallery, numbers, job, evaluation.far, members)
    results.name += f"-{asked.people.resolve().stem}"
    results.inputs = digest(names, people)
    counts = {"images": len(kept), "people": int(numbers.max()) + 1, "no_face": len(no_face)}
    counts["poor"] = sum(skip.reason == POOR for skip in skipped.values())
    results.figures |= counts | {"skipped": [f"{names[at]}: {skipped[at]}" for at in sorted(skipped)]}
    results.notes[:0] = [f"{len(kept):,} images of {counts['people']:,} people", *_left_out(names, skipped)]

    if baseline:
        old = _embed(
            baseline, images, None if images.are_crops else asked.detector, evaluation.flip, job, caches
        )
        pictures = evaluation.pictures and isinstance(source, ModelEmbeddings)
        found = _compare(faces, old, images, people, groups, evaluation.far, pictures, job)
        add_comparison(results, found, baseline, evaluation)
    if asked.store_thresholds:
        assert isinstance(source, ModelEmbeddings)
        measured_on = stored.MeasuredOn(
            data=asked.people.resolve().name,
            people=counts["people"],
            images=len(kept),
            genuine_pairs=results.curves.genuine_pairs,
            impostor_pairs=results.curves.impostor_pairs,
            preprocessing=str(source.embedder.preprocessing),
            flip=evaluation.flip,
            detector=choice.name if choice else stored.ALIGNED,
            precision=source.embedder.precision,
        )
        strangers = mean_score(results.curves.impostor)
        if cause := source.embedder.collapse(strangers) or source.embedder.wrong_guess(strangers):
            raise InputError(f"{evaluation.model}: gets no thresholds, because it {cause}")
        store = partial(_store, evaluation, results, measured_on, digests)
        results.figures["stored_in"] = job.on_main(store)
    return finish(results, source, evaluation, job, other, images)


def _embed(
    source: EmbeddingSource,
    images: ImageSet,
    choice: DetectorChoice | None,
    flip: bool,
    job: Job,
    caches: ExitStack,
) -> _Found:
    if isinstance(source, SavedEmbeddings):
        rows = np.empty((len(images), source.dim), np.float32)
        raw, is_poor, is_saved = source.at_hand(images)
        rows[is_saved] = raw
        unsaved = np.flatnonzero(~is_saved).tolist()
        skipped = dict.fromkeys(unsaved, Skip(NO_FACE, "it has no embedding"))
        poor = np.flatnonzero(is_saved)[is_poor].tolist()
        return _Found(rows, skipped | dict.fromkeys(poor, Skip(POOR, "its saved quality is low")))
    detector = open_detector(choice, job.device, landmarks=True) if choice else None
    cache = caches.enter_context(
        cache_until_done(images, "verify", partial(embedding_key, source.embedder, flip, choice, detector))
    )
    found = embed_images(Extractor(source.embedder, detector, flip, rates=True), images, job, cache)
    found.warn(source.embedder)
    return _Found(found.raw, found.skipped() | found.poor())


def _compare(
    new: EmbeddedFaces,
    baseline: _Found,
    images: ImageSet,
    people: list[str],
    groups: np.ndarray,
    far: float | None,
    pictures: bool,
    job: Job,
) -> Comparison:
    """Compare a model's faces with the baseline's. `people` and `groups` have an entry for each image."""

    def describe(both: np.ndarray, same: bool, score: float) -> WorstPair:
        first, second = map(images.name, both.tolist())
        jpegs = [thumbnail(images, at) for at in both.tolist() if pictures]
        return WorstPair(same=same, score=score, names=(first, second), jpegs=jpegs)

    kept = np.setdiff1d(np.arange(len(images)), list(baseline.skipped))
    _require_pairs(images, [people[at] for at in kept], " in which the baseline has a usable face")
    rows = normalise(move_up(baseline.embeddings, kept))
    members = {title: np.flatnonzero(groups == title) for title in sorted(set(groups.tolist()) - {""})}
    numbers = np.unique(people, return_inverse=True)[1]
    found = compare_all_pairs(new, EmbeddedFaces(kept, rows, rows), numbers, far, members, describe, job)
    for whose, own, others in ("the new model", new.images, kept), ("the baseline", kept, new.images):
        if lacking := list(map(images.name, np.setdiff1d(others, own).tolist())):
            found.notes.append(
                f"Faces that only {whose} lacks, so that it rejects their pairs: "
                f"{len(lacking):,} ({examples(lacking)})"
            )
    return found


def _left_out(names: list[str], skipped: dict[int, Skip]) -> list[str]:
    kinds, found = {UNREADABLE: "that cannot be read", POOR: "too poor for a verdict"}, defaultdict(list)
    for at, skip in skipped.items():
        found[kinds.get(skip.reason, "without a usable face")].append(names[at])
    return [f"In no pair: {len(some):,} {kind} ({examples(some)})" for kind, some in found.items()]


def _require_pairs(images: ImageSet, people: list[str], when: str, remedy: str = "") -> None:
    if not 1 < len(set(people)) < len(people):
        raise InputError(
            f"{images.path}: has {len(people):,} images of {len(set(people)):,} people{when}. Verification "
            f"needs at least two people, and two images of one of them.{remedy}"
        )


def _require_storable(evaluation: Evaluation) -> dict[Path, str]:
    """Return the digests of the files that will get the thresholds."""
    if evaluation.gallery_model:
        raise InputError(
            "--store-thresholds: a model file holds the thresholds of that model against itself. "
            "Drop --gallery-model, or give the threshold that it prints to `identify` as --threshold."
        )
    return stored.digests_for_thresholds(evaluation.model)


def _store(
    evaluation: Evaluation,
    results: Results,
    measured_on: stored.MeasuredOn,
    digests: dict[Path, str],
) -> list[str]:
    if results.figures["threshold"] is None:
        raise InputError(
            f"--store-thresholds: {measured_on.impostor_pairs:,} impostor pairs give no threshold for FAR "
            f"{results.figures['far']:g}, so nothing was stored. Give more people, or a higher --far."
        )
    require_same_inputs(evaluation, results)
    points = [
        stored.Threshold(far=each.far, cosine=each.threshold, tar=each.tar, far_interval=each.far_interval)
        for each in results.curves.points
        if each.threshold is not None and each.tar is not None
    ]
    thresholds = stored.Thresholds(points=points, measured_on=measured_on, far=results.figures["far"])
    thresholds = stored.succeeding(
        evaluation.model, thresholds, far_given=evaluation.far is not None, overwrite=evaluation.overwrite
    )
    files = stored.store_thresholds(evaluation.model, thresholds, digests)
    if point := thresholds.at(thresholds.far):
        log.info("By default, `compare` now accepts %s (FAR %g).", stored.rate_in_words(point.far), point.far)
    return list(map(str, files))
