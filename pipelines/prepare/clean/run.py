"""A whole cleaning, on all ranks: embed, decide, apply. The same command does only what is left to do."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...data.formats.index import short_hash
from ...data.formats.recordio import RECORDS
from ...data.formats.sources import CLEANING
from ...data.photos.image_set import ImageSet
from ...data.photos.reading import Reading
from ...inference.extraction import refuse_collapse
from ...inference.opening import open_embedder, same_on_all_ranks
from ...inference.space import model_signature
from ...runtime.blocks import BlockFolder
from ...runtime.errors import InputError
from ...runtime.files import atomic, numbered_names, remove, writing
from ...runtime.job import Job
from ...runtime.lock import locked, refuse_foreign
from ...runtime.outages import Patience
from .apply import write_cleaned
from .decide import decide
from .decisions import Decisions, Kind
from .decisions_file import image_key, read_decisions, write_decisions
from .embeddings import COPIES, IMAGES, embed_sets
from .images import Benchmarks, SetsToClean, names_digest, naming_precedence
from .manifest import (
    DECISIONS_FILE,
    MANIFEST,
    REVIEW_FILE,
    Applied,
    CleanedManifest,
    Decided,
    DecisionInputs,
    Embedding,
    StoredThreshold,
    digest_of,
    keys_digest,
    read_manifest,
)
from .options import CleanOptions
from .review import write_review

log = logging.getLogger(__name__)

EMBEDDINGS, DECIDING = f"{CLEANING}/embeddings", f"{CLEANING}/deciding"
EARLIER = f"{CLEANING}/earlier"  # the embeddings from before an update, until it has its own


@dataclass(frozen=True)
class Cleaned:
    """The result of `svface clean`: counts of the new set and of its sources, and what was decided."""

    images: int
    identities: int
    source_images: int
    source_identities: int
    decided: dict[str, int]
    """The number of images for each kind of decision, before any edit."""
    is_edited: bool
    thresholds: dict[str, dict[str, float | bool | None]]
    tar: float | None
    """The model's estimated true-accept rate on this data, at a false-accept rate of 0.01."""
    warnings: list[str]
    decisions: Path
    review: Path


class _Inputs:
    """The model, the sets and the benchmarks of a cleaning, opened and checked."""

    def __init__(self, options: CleanOptions, job: Job) -> None:
        out = options.out
        for source in *options.sets, *options.against:
            if out.resolve().is_relative_to(source.resolve()):
                raise InputError(f"{out}: lies in {source}, which must stay as it is. Choose another folder.")
        refuse_foreign(out, "a cleaned set", is_own=os.path.lexists(out / MANIFEST))
        self.embedder = open_embedder(
            options.model, job.device, **vars(options.overrides), precision=options.precision
        )
        reading = Reading(options.person_depth, options.images, patience=Patience(job=job))
        if (begun := read_manifest(out)) and not begun.embedding.names and not options.update:
            reading = reading.first_release()
        self.sets = SetsToClean(options.sets, reading, out)
        self.benchmarks = Benchmarks(options.against, reading)
        self.settings = DecisionInputs(against=self.benchmarks.fingerprints, thresholds=options.thresholds)
        if not (begun and begun.decided):  # before `out` is bound to this model
            refuse_collapse(self.embedder, self.sets.images, options.model)


def clean(options: CleanOptions, job: Job | None = None) -> Cleaned:
    job, out = job or Job(), options.out
    options = replace(options, model=same_on_all_ranks(options.model, job))
    with job.failing_together():
        inputs = _Inputs(options, job)
        settings = job.agreed(lambda: inputs.settings, out)
    images = inputs.sets.images
    with locked(out, job, "cleaning", [options.images, *inputs.sets.sources, *options.against]):
        manifest = job.on_main(lambda: _prepare(options, inputs))
        if not manifest.decided:
            earlier = job.on_main(lambda: list(_earlier_embeddings(options, manifest.embedding)))
            embeddings = BlockFolder(out / EMBEDDINGS, job)
            embedded = embed_sets(
                embeddings, inputs.embedder, images, inputs.benchmarks, options.flip, earlier
            )
            workspace = BlockFolder(out / DECIDING / short_hash(settings.model_dump_json().encode()), job)
            decisions = decide(workspace, embedded, options.thresholds, naming_precedence(images))
            job.on_main(lambda: _write_down(out, manifest, decisions, inputs) if decisions else None)
        manifest = job.on_main(lambda: _apply(out, manifest, images, job))
    assert manifest.decided and manifest.applied
    decided, applied = manifest.decided, manifest.applied
    for warning in decided.warnings if job.is_main else ():
        log.warning(warning)
    return Cleaned(
        applied.images, applied.identities, len(images), sum(map(bool, images.people)), decided.counts,
        applied.digest != decided.digest, decided.model_dump()["thresholds"], decided.tar, decided.warnings,
        out / DECISIONS_FILE, out / REVIEW_FILE,
    )  # fmt: skip


def check_cleaning(options: CleanOptions) -> None:
    """Raise the errors that can be found before the job is queued."""
    _Inputs(options, Job())


def _prepare(options: CleanOptions, inputs: _Inputs) -> CleanedManifest:
    """Return the manifest, which has `decided` if decisions.csv belongs to these images and settings."""
    out, model = options.out, model_signature(inputs.embedder).tolist()
    names = names_digest(inputs.sets.images)
    now = Embedding(data=inputs.sets.fingerprint, model=model, flip=options.flip, names=names)
    manifest = read_manifest(out) or CleanedManifest(embedding=now)
    then = manifest.embedding
    if found := now.differences_in_model(then):
        raise InputError(f"{out}: holds a cleaning with {found}. Choose a new folder.")
    keys = map(image_key, inputs.sets.images.names())
    if (
        manifest.left_after_erasing
        and not options.update
        and manifest.left_after_erasing == keys_digest(keys)
    ):
        then = manifest.embedding = now.model_copy(update={"names": then.names and now.names})
        manifest.left_after_erasing = None
        manifest.save(out)
    if (found := now.differences_in_data(then)) and not options.update:
        raise InputError(f"{out}: holds a cleaning with {found}. Add --update, or choose a new folder.")

    digest, decided = digest_of(out / DECISIONS_FILE), manifest.decided
    has_changed = options.update and (then.data, then.names) != (now.data, now.names)
    if digest and decided and decided.settings == inputs.settings and not has_changed:
        return manifest
    if digest and (not decided or digest != decided.digest):
        raise InputError(
            f"{out / DECISIONS_FILE}: has your edits, and other images, thresholds or --against would "
            "replace it. To apply them, give the sets and options of the first run. To decide anew, move the "
            "file away."
        )
    with writing(out):
        (out / DECISIONS_FILE).unlink(missing_ok=True)
        if has_changed:
            _set_embeddings_aside(out)
            manifest.embedding, manifest.applied, manifest.left_after_erasing = now, None, None
    manifest.decided = None
    manifest.save(out)
    return manifest


def _set_embeddings_aside(out: Path) -> None:
    """Clear away all that goes by the images' positions, and keep the embeddings to be found by digest."""
    for folder in out / DECIDING, out / EMBEDDINGS / COPIES:
        remove(folder)
    if (table := out / EMBEDDINGS / IMAGES).exists():
        table.replace(next(free for free in numbered_names(out / EARLIER) if not free.exists()))


def _earlier_embeddings(options: CleanOptions, now: Embedding) -> Iterator[Path]:
    """Yield the tables from before an update, and those of sets that this model has cleaned."""
    yield from sorted(options.out.glob(f"{EARLIER}*"))
    for path in options.sets:
        with suppress(InputError):  # such as for a set that is a file
            if (manifest := read_manifest(path)) and not now.differences_in_model(manifest.embedding):
                yield path / EMBEDDINGS / IMAGES


def _write_down(out: Path, manifest: CleanedManifest, decisions: Decisions, inputs: _Inputs) -> None:
    """Write the review page and decisions.csv, which appears last and marks this stage as done."""
    with atomic(out / REVIEW_FILE) as draft:
        write_review(draft, decisions, inputs.sets.images, inputs.benchmarks)
    counts = np.bincount(decisions.rows["kind"], minlength=len(Kind))
    with atomic(out / DECISIONS_FILE) as draft:
        rows = write_decisions(draft, decisions, inputs.sets.images, inputs.benchmarks)
        manifest.decided = Decided(
            settings=inputs.settings,
            digest=str(digest_of(draft)),
            rows=rows,
            counts={kind.name.lower(): int(counts[kind]) for kind in Kind if kind},
            thresholds={
                step: StoredThreshold(
                    cosine=None if each.is_off else each.value, far=each.far, given=each.given
                )
                for step, each in decisions.thresholds.items()
            },
            tar=decisions.tar,
            warnings=decisions.warnings,
        )
        manifest.save(out)


def _apply(out: Path, manifest: CleanedManifest, images: ImageSet, job: Job) -> CleanedManifest:
    assert manifest.decided
    for folder in out / DECIDING, *out.glob(f"{EARLIER}*"):
        shutil.rmtree(folder, ignore_errors=True)
    digest = str(digest_of(out / DECISIONS_FILE))
    if manifest.applied and manifest.applied.digest == digest and (out / RECORDS).exists():
        log.info("%s is up to date with its decisions.", out)
        return manifest
    labelling = read_decisions(out / DECISIONS_FILE, images, manifest.decided.rows)
    manifest.applied = None
    manifest.save(out)
    count, identities = write_cleaned(images, labelling, out, job)
    manifest.applied = Applied(digest=digest, images=count, identities=identities)
    manifest.save(out)
    return manifest
