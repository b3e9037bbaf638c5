"""A whole alignment, on all ranks. If it is stopped or killed, it resumes from its finished parts."""

import itertools
import json
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from ...data.formats.aligned import (
    PARTS,
    SHEET_FILE,
    SKIPPED_FILE,
    SOURCES_FILE,
    read_manifest,
    skipped_photos,
    whole_parts,
)
from ...data.photos.folders import MANIFEST, UNFINISHED, is_aligned_set
from ...detect.choice import DEFAULT
from ...detect.detector import Detector
from ...detect.files import SHIPPED, detector_checksums
from ...detect.opening import open_detector
from ...detect.stream import in_batches, working_threads
from ...inference.cropping import UNREADABLE
from ...runtime.blocks import Advance, run_blocks
from ...runtime.checksum import checksum
from ...runtime.errors import InputError
from ...runtime.files import atomic, remove_drafts, writing
from ...runtime.job import Job
from ...runtime.lock import is_unused, locked
from ...runtime.outages import Patience, StorageUnavailable
from ...runtime.run_files import LOCK
from .options import AlignOptions
from .parts import Cropper, Outcome, is_done, part_ranges, write_part
from .plan import AlignmentPlan, upgrade_plan, write_plan
from .storage import PhotoStorage
from .summary import NoFaces, summarise

log = logging.getLogger(__name__)

PLAN, RECIPE = f"{UNFINISHED}/plan.sqlite", f"{UNFINISHED}/recipe.json"
IMPLIED = {"--person-depth": "1"}  # for recipes that were stored before the option existed
EARLIER_DEFAULTS = {"a file with SHA-256 241d3977cecf2f6b"}  # the detectors that earlier releases shipped
TERMS = (
    "The shipped detector was trained on data for non-commercial use only. To use your own, give --detector."
)


@dataclass(frozen=True)
class Aligned:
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


def align(options: AlignOptions, job: Job | None = None) -> Aligned:
    job, out = job or Job(), options.out
    patience = Patience(options.outage_seconds, job)
    storage, detector = cache(partial(_reach, options, patience)), cache(partial(_detector, options, job))

    def set_up() -> dict[str, str]:
        patience.retry_on_outage(storage)
        detector()
        return _recipe(options, storage())

    recipe = job.agreed(set_up, out)
    job.on_main(lambda: _refuse_foreign(out))
    sources = options.photos, storage().root
    with _removed_if_unused(out, job), locked(out, job, "aligning", sources, options.outage_seconds):
        if not job.on_main(lambda: patience.retry_on_outage(partial(_prepare, options, storage(), recipe))):
            if detector() and str(options.detector.detector) == DEFAULT:
                log.info(TERMS)
            with closing(AlignmentPlan(out / PLAN)) as plan:
                _write_parts(options, plan, storage(), detector(), job)
            job.on_main(lambda: _finish(options, recipe))
        done = job.on_main(lambda: read_manifest(out))
    return Aligned(
        done.images, done.identities, sum(done.skipped.values()), done.skipped, out / SKIPPED_FILE,
        out / SHEET_FILE, done.turned, done.doubtful,
        out / SOURCES_FILE if (out / SOURCES_FILE).exists() else None,
    )  # fmt: skip


def check_alignment(options: AlignOptions) -> None:
    """Raise the errors that can be found quickly, such as before the job is queued."""
    storage = PhotoStorage(options, Patience())
    _detector(options, Job())
    _recipe(options, storage)
    _refuse_foreign(options.out)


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


def _recipe(options: AlignOptions, storage: PhotoStorage) -> dict[str, str]:
    """Everything that determines the crops, keyed by its command-line name."""
    choice, images = options.detector, None
    if storage.dataset:
        photos = f"records with the fingerprint {storage.dataset.fingerprint[:16]}"
    elif options.photos.is_dir():
        photos = str(options.photos.resolve())
    else:
        photos, images = checksum(options.photos), storage.root.resolve()
    recipe = {
        "PHOTOS": photos,
        "--images": images,
        "--landmarks": options.landmarks and checksum(options.landmarks),
        **detector_checksums(choice, detects=not options.landmarks),
        "--detect-side": choice.side,
        "--min-score": choice.min_score,
        "--side": options.side,
        "--min-face": options.min_face,
        "--person-depth": options.person_depth or 1,
    }
    return {key: ascii(str(value))[1:-1] for key, value in recipe.items()}


def _refuse_foreign(out: Path) -> None:
    if not is_aligned_set(out) and not is_unused(out):
        raise InputError(f"{out}: already exists, and is not an aligned set. Choose a new or empty folder.")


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


def _prepare(options: AlignOptions, storage: PhotoStorage, recipe: dict[str, str]) -> bool:
    """Make the plan, unless an earlier attempt has. Return whether that attempt also finished."""
    out = options.out
    with writing(out):
        for folder in out, out / PARTS, out / UNFINISHED:
            remove_drafts(folder.glob(".*"))
        if (out / MANIFEST).exists():
            _require_same_as_finished(options, storage, recipe)
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            return True
        if (out / PLAN).exists():
            _require_same(out, json.loads((out / RECIPE).read_bytes()), recipe)
            upgrade_plan(options, storage, out / PLAN)
            return False
        try:
            with atomic(out / RECIPE) as draft:
                draft.write_text(json.dumps(recipe))
            with atomic(out / PLAN) as draft:
                write_plan(options, storage.list(), storage.root, draft)
        except InputError:
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            raise
    return False


def _require_same(out: Path, earlier: dict[str, str], recipe: dict[str, str]) -> None:
    changed = {key: was for key, was in (IMPLIED | earlier).items() if recipe.get(key) != was}
    if changed.get("--detector") in EARLIER_DEFAULTS and recipe["--detector"] == checksum(SHIPPED):
        del changed["--detector"]
        log.info("%s keeps the crops that an earlier release's shipped detector made.", out)
    if changes := [f"{key} was {was} and is now {recipe.get(key)}" for key, was in changed.items()]:
        raise InputError(f"{out}: holds another alignment: {'; '.join(changes)}. Choose a new folder.")


def _require_same_as_finished(options: AlignOptions, storage: PhotoStorage, recipe: dict[str, str]) -> None:
    finished = read_manifest(options.out)
    _require_same(options.out, finished.recipe, recipe)
    whole_parts(options.out, finished)
    for path, reason in skipped_photos(options.out):
        if reason == UNREADABLE and storage.is_back(os.fsencode(path)):
            raise InputError(
                f"{options.out}: was finished without photos that could not be read then and can now, "
                f"such as {path}. To include them, choose a new folder."
            )
    # The recipe has settled a list or a set. A folder may have been listed by the first release's rules.
    is_folder = options.photos.is_dir() and not storage.dataset
    if is_folder and finished.plan not in _plan_digests(options, storage):
        raise InputError(
            f"{options.out}: was aligned before photos were added to {options.photos} or removed. "
            "Choose a new folder."
        )
    log.info("%s is finished already.", options.out)


def _plan_digests(options: AlignOptions, storage: PhotoStorage) -> Iterator[str]:
    for as_first_release in False, True:
        with tempfile.TemporaryDirectory() as folder, suppress(InputError):
            file = Path(folder, "plan")
            write_plan(options, storage.list(as_first_release=as_first_release), storage.root, file)
            with closing(AlignmentPlan(file)) as plan:
                yield plan.digest()


def _write_parts(
    options: AlignOptions, plan: AlignmentPlan, storage: PhotoStorage, detector: Detector | None, job: Job
) -> None:
    out, parts, ended = options.out, part_ranges(plan.size), threading.Event()
    patience = Patience(
        options.outage_seconds, replace(job, should_stop=lambda: ended.is_set() or job.should_stop())
    )
    cropper = Cropper(storage, patience, detector, options.side, options.min_face)
    done = job.on_main(lambda: {part for part in range(len(parts)) if is_done(out, part, plan, storage)})
    if done:
        count = sum(len(parts[part]) for part in done)
        log.info(
            "Resuming after %s of the %s photos that were listed at first.", f"{count:,}", f"{plan.size:,}"
        )

    def write(own: Sequence[range], advance: Advance) -> Generator[None, None, None]:
        def counted(numbers: range) -> Iterator[Outcome]:
            for outcome in itertools.islice(outcomes, len(numbers)):
                advance(1)
                yield outcome

        photos = itertools.chain.from_iterable(map(plan.photos, own))
        with closing(in_batches(cropper, photos, working_threads(job.device))) as outcomes:
            try:
                for numbers in own:
                    write_part(out, numbers.start // len(parts[0]), counted(numbers), plan.size)
                    yield
            finally:
                ended.set()  # threads that read ahead may still wait for the storage

    for _ in run_blocks(job, "Aligning", parts, write, done):
        pass


def _finish(options: AlignOptions, recipe: dict[str, str]) -> None:
    out = options.out
    try:
        with closing(AlignmentPlan(out / PLAN)) as plan:
            manifest = summarise(out, plan, recipe, options.side)
    except NoFaces:
        for receipt in (out / UNFINISHED).glob("[0-9]*.json"):  # first, in case this is cut off
            receipt.unlink()
        for folder in PARTS, UNFINISHED:
            shutil.rmtree(out / folder)
        raise
    with atomic(out / MANIFEST) as draft:
        draft.write_text(manifest.model_dump_json(indent=1))
    shutil.rmtree(out / UNFINISHED, ignore_errors=True)
