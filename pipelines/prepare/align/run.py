"""A whole alignment, on all ranks. If it is stopped or killed, it resumes from its finished parts."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...data.formats.aligned import (
    PARTS,
    SHEET_FILE,
    SKIPPED_FILE,
    SOURCES_FILE,
    UPDATING,
    AlignedManifest,
    read_manifest,
    whole_parts,
)
from ...data.photos.folders import MANIFEST, UNFINISHED, is_aligned_set
from ...detect.choice import DEFAULT
from ...detect.detector import Detector
from ...detect.opening import open_detector
from ...detect.stream import in_batches, working_threads
from ...runtime.blocks import Advance, run_blocks
from ...runtime.errors import InputError
from ...runtime.files import atomic, remove_drafts, writing
from ...runtime.job import Job
from ...runtime.lock import locked, refuse_foreign
from ...runtime.outages import Patience, StorageUnavailable
from ...runtime.run_files import LOCK
from ...runtime.swap import finish_swap
from .earlier import EarlierCrops
from .options import AlignOptions
from .outcomes import Outcome
from .parts import Cropper, is_done, part_ranges, write_part
from .plan import AlignmentPlan, temporary_plan, upgrade_plan, write_plan
from .recipe import INPUTS, recipe_of, require_same
from .storage import PhotoStorage
from .summary import NoFaces, summarise
from .update import commit_update, plan_update

log = logging.getLogger(__name__)

PLAN, RECIPE = f"{UNFINISHED}/plan.sqlite", f"{UNFINISHED}/recipe.json"
KIND = "an aligned set"
TERMS = (
    "The shipped detector was trained on data for non-commercial use only. To use your own, give --detector."
)


@dataclass(frozen=True)
class Changes:
    """What an update did."""

    aligned: int = 0
    """New and changed photos."""
    dropped: int = 0
    """Crops whose photos are gone or give none now."""


@dataclass(frozen=True)
class Aligned:
    """The result of `svface align`: the set's counts, and where its tables are."""

    images: int
    identities: int
    skipped: int
    reasons: dict[str, int]
    skipped_list: Path
    contact_sheet: Path
    turned: int = 0
    """Photos that lay on their side or upside down."""
    doubtful: int = 0
    """Photos that were taken as they are, and may not be upright."""
    sources: Path | None = None
    """The table of each crop's photo."""
    update: Changes | None = None


def align(options: AlignOptions, job: Job | None = None) -> Aligned:
    job, out = job or Job(), options.out
    patience = Patience(options.outage_seconds, job)
    with job.failing_together():
        storage = patience.retry_on_outage(partial(_reach, options, patience))
        detector = _detector(options, job)
        recipe = job.agreed(partial(recipe_of, storage), out)
    job.on_main(lambda: refuse_foreign(out, KIND, is_own=is_aligned_set(out)))

    def fill(folder: Path, plan_file: Path, earlier: EarlierCrops | None = None) -> int:
        if detector and str(options.detector.detector) == DEFAULT:
            log.info(TERMS)
        cropper = Cropper(storage, patience, detector, options.side, options.min_face, earlier)
        with closing(AlignmentPlan(plan_file)) as plan:
            aligned = _write_parts(folder, plan, cropper, job)
        job.on_main(lambda: _finish(folder, plan_file, recipe))
        return aligned

    def update() -> Changes:
        plan_file = job.on_main(lambda: patience.retry_on_outage(partial(plan_update, storage, recipe)))
        if not plan_file:
            return Changes()
        with job.failing_together():
            earlier = EarlierCrops(out, patience)
        return Changes(fill(out / UPDATING, plan_file, earlier), job.on_main(partial(commit_update, options)))

    sources = options.photos, storage.root
    with _removed_if_unused(out, job), locked(out, job, "aligning", sources, options.outage_seconds):
        was_begun = job.on_main(lambda: is_aligned_set(out))
        if not job.on_main(lambda: patience.retry_on_outage(partial(_prepare, storage, recipe))):
            fill(out, out / PLAN)
        changes = update() if options.update and was_begun else None
        done = job.on_main(lambda: read_manifest(out))
    return Aligned(
        done.images, done.identities, sum(done.skipped.values()), done.skipped, out / SKIPPED_FILE,
        out / SHEET_FILE, done.turned, done.doubtful,
        out / SOURCES_FILE if (out / SOURCES_FILE).exists() else None, changes,
    )  # fmt: skip


def check_alignment(options: AlignOptions) -> None:
    """Raise the errors that can be found quickly, such as before the job is queued."""
    storage = PhotoStorage(options, Patience())
    _detector(options, Job())
    recipe_of(storage)
    refuse_foreign(options.out, KIND, is_own=is_aligned_set(options.out))


def _reach(options: AlignOptions, patience: Patience) -> PhotoStorage:
    """Open the photos' storage. Once an alignment has begun, a path that is missing is an outage."""
    for path in filter(None, [options.photos, options.images, options.landmarks]):
        if os.path.exists(options.out / PLAN) and not os.path.exists(path):  # noqa: PTH110
            raise StorageUnavailable(
                f"{path}: is not there now, although {options.out} holds an unfinished alignment"
            )
    return PhotoStorage(options, patience)


def _detector(options: AlignOptions, job: Job) -> Detector | None:
    return None if options.landmarks else open_detector(options.detector, job.device, landmarks=True)


@contextmanager
def _removed_if_unused(out: Path, job: Job) -> Iterator[None]:
    """Remove a new and still empty output folder if the input turns out to be bad."""
    existed = os.path.lexists(out)
    try:
        yield
    except InputError:
        with suppress(OSError):
            if job.is_main and {entry.name for entry in out.iterdir()} <= {LOCK}:
                (out / LOCK).unlink(missing_ok=True)
                if not existed:
                    out.rmdir()
        raise


def _prepare(storage: PhotoStorage, recipe: dict[str, str]) -> bool:
    """Make the plan, unless an earlier attempt has. Return whether that attempt also finished."""
    options, out = storage.options, storage.options.out
    finish_swap(out)
    with writing(out):
        for folder in out, out / PARTS, out / UNFINISHED:
            remove_drafts(folder.glob(".*"))
        if (out / MANIFEST).exists():
            finished = read_manifest(out)
            require_same(out, finished.recipe, recipe, but=INPUTS if options.update else ())
            if not options.update:
                _require_same_photos(storage, finished)
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            return True
        if (out / PLAN).exists():
            require_same(out, json.loads((out / RECIPE).read_bytes()), recipe)
            upgrade_plan(storage, out / PLAN)
            return False
        try:
            with atomic(out / RECIPE) as draft:
                draft.write_text(json.dumps(recipe))
            with atomic(out / PLAN) as draft:
                write_plan(storage, draft)
        except InputError:
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            raise
    return False


def _require_same_photos(storage: PhotoStorage, finished: AlignedManifest) -> None:
    options = storage.options
    whole_parts(options.out, finished)
    if path := storage.repaired_photo():
        raise InputError(
            f"{options.out}: was finished without photos that could not be read then and can now, "
            f"such as {path}. To include them, add --update."
        )
    # The recipe has settled a list or a set. A folder may have been listed by the first release's rules.
    is_folder = options.photos.is_dir() and not storage.dataset
    if is_folder and finished.plan not in _plan_digests(storage):
        raise InputError(
            f"{options.out}: was aligned before photos were added to {options.photos} or removed. "
            "Add --update, or choose a new folder."
        )
    log.info("%s is finished already. If photos have been edited since, add --update.", options.out)


def _plan_digests(storage: PhotoStorage) -> Iterator[str]:
    for as_first_release in False, True:
        with suppress(InputError), temporary_plan(storage, as_first_release=as_first_release) as plan:
            yield plan.digest()


def _write_parts(out: Path, plan: AlignmentPlan, cropper: Cropper, job: Job) -> int:
    """Write the parts that are left to do. Return the number of photos that were aligned for them."""
    parts, storage = part_ranges(plan.size), cropper.storage
    cropper = replace(cropper, patience=Patience(storage.options.outage_seconds, job))
    done = job.on_main(lambda: {part for part in range(len(parts)) if is_done(out, part, plan, storage)})
    if done:
        count = sum(len(parts[part]) for part in done)
        log.info(
            "Resuming after %s of the %s photos that were listed at first.", f"{count:,}", f"{plan.size:,}"
        )

    def write(own: Sequence[range], advance: Advance) -> Generator[int, None, None]:
        def counted(numbers: range) -> Iterator[Outcome]:
            for outcome in itertools.islice(outcomes, len(numbers)):
                advance(1)
                yield outcome

        photos = itertools.chain.from_iterable(map(plan.photos, own))
        with closing(in_batches(cropper, photos, working_threads(job.device))) as outcomes:
            try:
                for numbers in own:
                    yield write_part(out, numbers.start // len(parts[0]), counted(numbers), plan.size)
            finally:
                cropper.patience.give_up()  # threads that read ahead may still wait for the storage

    return sum(aligned for _, aligned in run_blocks(job, "Aligning", parts, write, done))


def _finish(out: Path, plan_file: Path, recipe: dict[str, str]) -> None:
    try:
        with closing(AlignmentPlan(plan_file)) as plan:
            manifest = summarise(out, plan, recipe)
    except NoFaces:
        for receipt in (out / UNFINISHED).glob("[0-9]*.json"):  # first, in case this is cut off
            receipt.unlink()
        for folder in PARTS, UNFINISHED:
            shutil.rmtree(out / folder)
        raise
    with atomic(out / MANIFEST) as draft:
        draft.write_text(manifest.model_dump_json(indent=1))
    shutil.rmtree(out / UNFINISHED, ignore_errors=True)
