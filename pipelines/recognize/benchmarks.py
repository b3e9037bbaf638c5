"""Each protocol from its files to its findings. All ranks of a job call one alike."""

import logging
from pathlib import Path

import numpy as np

from ..evaluate import image_lists
from ..evaluate.blufr import read_blufr, score_blufr
from ..evaluate.crops import ImageList
from ..evaluate.findings import Findings
from ..evaluate.ijb import score_ijb
from ..evaluate.ijb_lists import read_ijb
from ..evaluate.megaface import replace_noise, score_megaface
from ..evaluate.pairs import pair_findings, read_pairs
from ..evaluate.roc import Rule
from ..evaluate.trillion import score_trillion
from ..export.weights import MODEL_FILE
from ..runtime.errors import InputError
from ..runtime.job import Job
from .evaluation import Evaluation
from .sources import SavedEmbeddings, open_source

log = logging.getLogger(__name__)


def pairs(evaluation: Evaluation, job: Job, file: Path) -> Findings:
    session, listed = _Session(evaluation, job), read_pairs(file, evaluation.images)
    images = ImageList(file, listed.names, listed.crops.__getitem__, len(listed.crops), listed.pairs.ravel())
    pictures = not isinstance(session.source, SavedEmbeddings)
    return session.finish(
        pair_findings(session.unit(images), listed, flip=evaluation.flip, pictures=pictures)
    )


def blufr(evaluation: Evaluation, job: Job, file: Path) -> Findings:
    session, trials = _Session(evaluation, job), read_blufr(file)
    embeddings = session.unit(ImageList.below(evaluation.images, file, trials.names))
    return session.finish(score_blufr(embeddings, trials, job))


def megaface(
    evaluation: Evaluation,
    job: Job,
    probes: Path,
    distractors: Path,
    distractor_images: Path | None = None,
    probe_noise: Path | None = None,
    distractor_noise: Path | None = None,
) -> Findings:
    session, notes = _Session(evaluation, job), []
    (names, people), others = image_lists.read_labelled(probes), image_lists.read_distractors(distractors)

    def noise(file: Path | None, listed: list[str], depth: int, kind: str) -> np.ndarray:
        if not file:
            return np.zeros(len(listed), bool)
        found, entries = image_lists.read_noise(file, listed, depth)
        notes.append(f"Cleaned: {found.sum():,} {kind} match the {entries:,} entries of {file.name}")
        return found

    noisy, removed = noise(probe_noise, names, 1, "probes"), noise(distractor_noise, others, 3, "distractors")
    if (lost := ~np.isin(people, people[~noisy])).any():
        raise InputError(
            f"{probe_noise}: leaves the person of {names[lost.argmax()]} no clean image. Keep one."
        )
    if removed.all():
        raise InputError(f"{distractor_noise}: leaves no distractor of {distractors}. Check both lists.")
    kept = [name for name, is_noise in zip(others, removed, strict=True) if not is_noise]
    embedded = replace_noise(session.unit(ImageList.below(evaluation.images, probes, names)), people, noisy)
    gallery = session.unit(ImageList.below(distractor_images or evaluation.images, distractors, kept))
    findings = score_megaface(embedded, people, gallery, job, int(removed.sum()))
    findings.name += f"-{len(others)}{'-cleaned' if notes else ''}"
    findings.figures |= {"noisy_probes": int(noisy.sum()), "noisy_distractors": int(removed.sum())}
    findings.notes += notes or ["Raw: no noise list"]
    return session.finish(findings)


def trillion(
    evaluation: Evaluation, job: Job, labelled: Path, distractors: Path, distractor_images: Path | None = None
) -> Findings:
    session = _Session(evaluation, job)
    (names, people), others = image_lists.read_labelled(labelled), image_lists.read_distractors(distractors)
    known = session.unit(ImageList.below(evaluation.images, labelled, names))
    unknown = session.unit(ImageList.below(distractor_images or evaluation.images, distractors, others))
    findings = score_trillion(known, people, unknown, job)
    findings.name += f"-{labelled.stem}"
    return session.finish(findings)


def ijb(
    evaluation: Evaluation,
    job: Job,
    folder: Path,
    lengths: bool = True,
    detector: bool = True,
    rule: Rule = "nearest",
) -> Findings:
    session, lists = _Session(evaluation, job), read_ijb(folder)
    crops = evaluation.images or lists.file.absolute().parent.parent / "loose_crop"
    raw = session.source.raw(ImageList.below(crops, lists.file, lists.names, lists.landmarks))
    alone = Job(device=job.device)  # the products take a second, and sharing their results would take longer
    findings = job.on_main(
        lambda: score_ijb(raw, lists, alone, lengths=lengths, detector=detector, rule=rule)
    )
    return session.finish(findings)


class _Session:
    def __init__(self, evaluation: Evaluation, job: Job) -> None:
        self._evaluation, self._job = evaluation, job
        if evaluation.save and evaluation.save.suffix.lower() != ".json":
            raise InputError(f"{evaluation.save}: findings are written as JSON. End the name in .json.")
        if evaluation.save and evaluation.save.exists():
            Findings.read(evaluation.save)  # only earlier findings are overwritten
        self.source = open_source(evaluation.model, job, flip=evaluation.flip, cache=evaluation.cache)

    def unit(self, images: ImageList) -> np.ndarray:
        rows = self.source.raw(images)
        rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
        return rows

    def finish(self, findings: Findings) -> Findings:
        findings.notes.append(self.source.note)
        findings.figures["flip"] = None if isinstance(self.source, SavedEmbeddings) else self._evaluation.flip
        self._job.on_main(lambda: self._keep(findings))
        return findings

    def _keep(self, findings: Findings) -> None:
        if self._evaluation.save:
            findings.write(self._evaluation.save)
        run = self._evaluation.model
        if (run / MODEL_FILE).exists() and (run / "metrics.jsonl").exists():
            try:
                findings.keep_in(run)
            except InputError as error:
                log.warning("The run's report will lack these scores. %s", error)
