"""Each protocol from its files to its results. Every rank of a job makes the same call."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...data.crops import ImageList
from ...data.photos import image_lists
from ...inference.embed import normalise
from ...metrics.roc import Rule
from ...report.results import Results, digest
from ...runtime.errors import InputError
from ...runtime.job import Job
from ..formats.group_lists import read_groups
from ..formats.ijb_lists import read_ijb
from ..protocols.blufr import read_blufr, score_blufr
from ..protocols.ijb import score_ijb
from ..protocols.megaface import replace_noise, score_megaface
from ..protocols.pair_groups import folders_of
from ..protocols.pairs import pair_results, read_pairs
from ..protocols.trillion import score_trillion
from .common import finish, open_gallery_source, open_source
from .model_embeddings import ModelEmbeddings
from .options import Evaluation

log = logging.getLogger(__name__)


def pairs(evaluation: Evaluation, job: Job, file: Path) -> Results:
    source, listed = open_source(evaluation, job), read_pairs(file, evaluation.images)
    if evaluation.groups:
        if not listed.names:
            raise InputError(f"--groups: {file} gives its images no names. Give a pair list.")
        listed = replace(
            listed, groups=read_groups(evaluation.groups, listed.names, folders_of(listed.names))
        )
    other = open_gallery_source(evaluation, source, job)
    images = ImageList(file, listed.names, listed.crops.__getitem__, len(listed.crops), listed.pairs.ravel())
    results = pair_results(
        normalise(source.raw(images)),
        listed,
        flip=evaluation.flip,
        pictures=isinstance(source, ModelEmbeddings),
        far=evaluation.far,
        gallery=normalise(other.raw(images)) if other else None,
    )
    return finish(results, source, evaluation, job, other)


def blufr(evaluation: Evaluation, job: Job, file: Path) -> Results:
    source, lists = open_source(evaluation, job), read_blufr(file)
    embeddings = normalise(source.raw(ImageList.below(evaluation.images, file, lists.names)))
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
    known, people, unknown = _read_lists(probes, distractors, evaluation.images, distractor_images)

    def noise(file: Path | None, listed: Sequence[str], depth: int, kind: str) -> np.ndarray:
        if not file:
            return np.zeros(len(listed), bool)
        found, entries = image_lists.read_noise(file, listed, depth)
        notes.append(f"Cleaned: {found.sum():,} {kind} match the {entries:,} entries of {file.name}")
        return found

    noisy = noise(probe_noise, known.names, 1, "probes")
    removed = noise(distractor_noise, unknown.names, 3, "distractors")
    if (lost := ~np.isin(people, people[~noisy])).any():
        name = known.names[int(lost.argmax())]
        raise InputError(f"{probe_noise}: leaves the person of {name} no clean image. Keep one.")
    if removed.all():
        raise InputError(f"{distractor_noise}: leaves no distractor of {distractors}. Check both lists.")
    embedded = replace_noise(normalise(source.raw(known)), people, noisy)
    gallery = normalise(source.distractors(unknown, ~removed))
    results = score_megaface(embedded, people, gallery, job, int(removed.sum()))
    results.name += f"-{len(unknown)}{'-cleaned' if notes else ''}"
    results.inputs = digest(known.names, people, unknown.names, noisy, removed)
    results.figures |= {"noisy_probes": int(noisy.sum()), "noisy_distractors": int(removed.sum())}
    results.notes += notes or ["Raw: no noise list"]
    return finish(results, source, evaluation, job)


def trillion(
    evaluation: Evaluation, job: Job, labelled: Path, distractors: Path, distractor_images: Path | None = None
) -> Results:
    source = open_source(evaluation, job)
    known, people, unknown = _read_lists(labelled, distractors, evaluation.images, distractor_images)
    embedded = normalise(source.raw(known))
    others = normalise(source.distractors(unknown, np.ones(len(unknown), bool)))
    results = score_trillion(embedded, people, others, job)
    results.name += f"-{labelled.stem}"
    results.inputs = digest(known.names, people, unknown.names)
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
    raw = source.raw(ImageList.below(crops, lists.file, lists.names, lists.landmarks))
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
) -> tuple[ImageList, np.ndarray, ImageList]:
    folders = images or labelled.parent, distractor_images or images or distractors.parent
    names, people = image_lists.read_labelled(labelled, folders[0])
    others = image_lists.read_distractors(distractors, folders[1])
    first, second = (os.path.realpath(folder) for folder in folders)
    taken = {image_lists.stem_below(first, name) for name in names}
    if both := next((name for name in others if image_lists.stem_below(second, name) in taken), None):
        raise InputError(
            f"{distractors}: {both} is in {labelled.name} too, and would be paired with itself. "
            "Distractors must show other people: take it out, or give --distractor-images."
        )
    return (
        ImageList.below(folders[0], labelled, names),
        people,
        ImageList.below(folders[1], distractors, others),
    )
