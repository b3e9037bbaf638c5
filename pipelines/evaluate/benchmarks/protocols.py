"""Each protocol from its files to its results. Every rank of a job makes the same call."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.open_images import images_named
from ...data.photos.image_set import ImageSet
from ...data.photos.names import stem
from ...data.photos.reading import Reading
from ...inference.extraction import normalise
from ...metrics.roc import Rule
from ...report.results import Results, digest
from ...runtime.errors import InputError
from ...runtime.job import Job
from ...runtime.outages import Patience
from ..formats.group_lists import read_groups
from ..formats.ijb_lists import read_ijb
from ..formats.megaface_lists import read_distractors, read_labelled, read_noise
from ..protocols.blufr import read_blufr, score_blufr
from ..protocols.ijb import score_ijb
from ..protocols.megaface import replace_noise, score_megaface
from ..protocols.pair_groups import folders_of
from ..protocols.pairs import are_reversed, compare_pairs, pair_results, read_pairs
from ..protocols.trillion import score_trillion
from .common import add_comparison, finish, open_baseline, open_gallery_source, open_source
from .model_embeddings import ModelEmbeddings
from .options import Evaluation

log = logging.getLogger(__name__)


def pairs(evaluation: Evaluation, job: Job, file: Path) -> Results:
    source, listed = open_source(evaluation, job), read_pairs(file, evaluation.images, Patience(job=job))
    if evaluation.groups:
        if not listed.names:
            raise InputError(f"--groups: {file} gives its images no names. Give a pair list.")
        listed = replace(
            listed, groups=read_groups(evaluation.groups, listed.names, folders_of(listed.names))
        )
    other, baseline = open_gallery_source(evaluation, source, job), open_baseline(evaluation, job)
    mentions = () if listed.names else listed.pairs.ravel()
    rows, has_pixels = normalise(source.raw(listed.images, mentions)), isinstance(source, ModelEmbeddings)
    gallery = normalise(other.raw(listed.images, mentions)) if other else None
    results = pair_results(
        rows, listed, flip=evaluation.flip, pictures=has_pixels, far=evaluation.far, gallery=gallery
    )
    if are_reversed(listed, results.figures["auc"]):
        raise InputError(
            f"{file}: its labels seem to be reversed. Give the label 1 to the pairs of one person."
        )
    if baseline:
        old, pictures = normalise(baseline.raw(listed.images, mentions)), evaluation.pictures and has_pixels
        add_comparison(results, compare_pairs(rows, old, listed, pictures, gallery), baseline, evaluation)
    return finish(results, source, evaluation, job, other, listed.images)


def blufr(evaluation: Evaluation, job: Job, file: Path) -> Results:
    source, lists = open_source(evaluation, job), read_blufr(file)
    embeddings = normalise(source.raw(_images(file, lists.names, evaluation.images, job)))
    results = score_blufr(embeddings, lists, job)
    results.inputs = digest(lists.names, lists.people, *(part for trial in lists.trials for part in trial))
    return finish(results, source, evaluation, job)


def megaface(
    evaluation: Evaluation,
    job: Job,
    probes: Path,
    distractors: Path,
    distractor_images: Path | None = None,
    probe_noise: Path | None = None,
    distractor_noise: Path | None = None,
) -> Results:
    source, notes = open_source(evaluation, job), []
    folders = evaluation.images, distractor_images or evaluation.images
    known, people, unknown = _read_lists(probes, distractors, *folders)

    def noise(file: Path | None, listed: Sequence[str], depth: int, kind: str) -> np.ndarray:
        if not file:
            return np.zeros(len(listed), bool)
        found, entries = read_noise(file, listed, depth)
        notes.append(f"Cleaned: {found.sum():,} {kind} match the {entries:,} entries of {file.name}")
        return found

    noisy = noise(probe_noise, known, 1, "probes")
    removed = noise(distractor_noise, unknown, 3, "distractors")
    if (lost := ~np.isin(people, people[~noisy])).any():
        name = known[int(lost.argmax())]
        raise InputError(f"{probe_noise}: leaves the person of {name} no clean image. Keep one.")
    if removed.all():
        raise InputError(f"{distractor_noise}: leaves no distractor of {distractors}. Check both lists.")
    embedded = replace_noise(normalise(source.raw(_images(probes, known, folders[0], job))), people, noisy)
    gallery = normalise(source.distractors(_images(distractors, unknown, folders[1], job), ~removed))
    results = score_megaface(embedded, people, gallery, job, int(removed.sum()))
    results.name += f"-{len(unknown)}{'-cleaned' if notes else ''}"
    results.inputs = digest(known, people, unknown, noisy, removed)
    results.figures |= {"noisy_probes": int(noisy.sum()), "noisy_distractors": int(removed.sum())}
    results.notes += notes or ["Raw: no noise list"]
    return finish(results, source, evaluation, job)


def trillion(
    evaluation: Evaluation, job: Job, labelled: Path, distractors: Path, distractor_images: Path | None = None
) -> Results:
    source = open_source(evaluation, job)
    folders = evaluation.images, distractor_images or evaluation.images
    known, people, unknown = _read_lists(labelled, distractors, *folders)
    embedded = normalise(source.raw(_images(labelled, known, folders[0], job)))
    others = normalise(
        source.distractors(_images(distractors, unknown, folders[1], job), np.ones(len(unknown), bool))
    )
    results = score_trillion(embedded, people, others, job)
    results.name += f"-{labelled.stem}"
    results.inputs = digest(known, people, unknown)
    return finish(results, source, evaluation, job)


def ijb(
    evaluation: Evaluation,
    job: Job,
    folder: Path,
    lengths: bool = True,
    detector: bool = True,
    rule: Rule = "nearest",
) -> Results:
    source, lists = open_source(evaluation, job), read_ijb(folder)
    crops = evaluation.images or lists.file.absolute().parent.parent / "loose_crop"
    raw = source.raw(replace(_images(lists.file, lists.names, crops, job), landmarks=lists.landmarks))
    if lengths and np.allclose(np.einsum("ij,ij->i", raw, raw), 1, atol=1e-3):
        log.warning(
            "All embeddings have an L2 norm of 1, so they are not weighted by it as in published figures."
        )
        lengths = False
    alone = Job(device=job.device)  # the products take a second, and sharing their results would take longer
    results = job.on_main(lambda: score_ijb(raw, lists, alone, lengths=lengths, detector=detector, rule=rule))
    results.inputs = digest(lists.names, lists.templates, lists.pairs, [f"{lengths} {detector} {rule}"])
    return finish(results, source, evaluation, job)


def _read_lists(
    labelled: Path, distractors: Path, images: Path | None, distractor_images: Path | None
) -> tuple[list[str], np.ndarray, list[str]]:
    """Return the probes, their people and the distractors."""
    folders = images or labelled.parent, distractor_images or distractors.parent
    names, people = read_labelled(labelled, folders[0])
    others = read_distractors(distractors, folders[1])
    first, second = (os.path.realpath(folder) for folder in folders)
    taken = {stem(os.path.normpath(os.path.join(first, name))) for name in names}  # noqa: PTH118
    distractor_files = (stem(os.path.normpath(os.path.join(second, name))) for name in others)  # noqa: PTH118
    if both := next(
        (name for name, file in zip(others, distractor_files, strict=True) if file in taken), None
    ):
        raise InputError(
            f"{distractors}: {both} is in {labelled.name} too, and would be paired with itself. "
            "Distractors must show other people: take it out, or give --distractor-images."
        )
    return names, people, others


def _images(file: Path, names: Sequence[str], folder: Path | None, job: Job) -> ImageSet:
    return images_named(file, names, Reading(images=folder, patience=Patience(job=job)))
