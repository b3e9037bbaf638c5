"""A whole alignment, on all ranks. Stopped or killed at any moment, it goes on from its finished parts."""

import hashlib
import itertools
import json
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ..data.aligned import MANIFEST, PARTS, UNFINISHED, read_manifest, whole_parts
from ..detect.choice import DEFAULT
from ..detect.detector import Detector
from ..detect.opening import open_detector
from ..detect.stream import in_batches, working_threads
from ..detect.weights import locate
from ..export.weights import MODEL_FILE
from ..runtime.errors import InputError, Stopped
from ..runtime.files import atomic, writing
from ..runtime.job import Job
from ..runtime.lock import LOCK, OWNER, locked
from ..runtime.progress import progress
from .options import AlignOptions
from .parts import Cropper, Outcome, is_done, stretches, write_part
from .plan import Plan, root_of, write_plan
from .summary import SHEET_FILE, SKIPPED_FILE, NoFaces, summarise

log = logging.getLogger(__name__)

PLAN, RECIPE = f"{UNFINISHED}/plan.sqlite", f"{UNFINISHED}/recipe.json"
SUBMITTED = "slurm-[0-9]*.*"  # the log and the script that `svface submit` puts in the folder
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


def align(options: AlignOptions, job: Job | None = None) -> Aligned:
    job, out = job or Job(), options.out
    cropper = cache(
        lambda: Cropper(
            os.fsencode(root_of(options)), _detector(options, job), options.side, options.min_face
        )
    )

    def set_up() -> dict[str, str]:
        cropper()
        return _recipe(options)

    recipe, *others = job.on_all(set_up)
    if any(other != recipe for other in others):
        raise InputError(f"{out}: the ranks were given different options or files. Give all nodes the same.")
    job.on_main(lambda: _refuse_foreign(out))
    with _removed_if_unused(out, job), locked(out, job, "aligning"):
        if not job.on_main(lambda: _prepare(options, recipe)):
            if cropper().detector and str(options.detector.detector) == DEFAULT:
                log.info(TERMS)
            with closing(Plan(out / PLAN)) as plan:
                _write_parts(out, plan, cropper(), job)
            job.on_main(lambda: _finish(options, recipe))
        done = job.on_main(lambda: read_manifest(out))
    skipped = sum(done.skipped.values())
    return Aligned(done.images, done.identities, skipped, done.skipped, out / SKIPPED_FILE, out / SHEET_FILE)


def check_alignment(options: AlignOptions) -> None:
    """What can be refused quickly, such as before the job is queued."""
    root_of(options)
    _detector(options, Job())
    _recipe(options)
    _refuse_foreign(options.out)


def _detector(options: AlignOptions, job: Job) -> Detector | None:
    return None if options.landmarks else open_detector(options.detector, job.device, landmarks=True)


def _recipe(options: AlignOptions) -> dict[str, str]:
    """All that decides the crops, by the names that a user knows it by."""
    choice, is_list = options.detector, not options.photos.is_dir()
    recipe = {
        "PHOTOS": _checksum(options.photos) if is_list else str(options.photos.resolve()),
        "--images": root_of(options).resolve() if is_list else None,
        "--landmarks": options.landmarks and _checksum(options.landmarks),
        "--detector": None if options.landmarks else _checksum(locate(choice.detector)),
        "--landmark-cnn": choice.landmark_cnn and _checksum(locate(choice.landmark_cnn)),
        "--detect-side": choice.side,
        "--min-score": choice.min_score,
        "--side": options.side,
        "--min-face": options.min_face,
    }
    return {key: ascii(str(value))[1:-1] for key, value in recipe.items()}


def _checksum(path: Path) -> str:
    if os.path.isdir(path):  # noqa: PTH112 (a run, which may not have finished)
        path = next(itertools.chain(path.glob(MODEL_FILE), sorted(path.glob("**/manifest.json"))[::-1]), path)
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # it is read twice
            raise InputError(f"{path}: is no regular file. Save the list in one.")
        with path.open("rb") as file:
            return f"a file with SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def _refuse_foreign(out: Path) -> None:
    with writing(out):
        names = (
            {entry.name for entry in out.iterdir() if not entry.match(SUBMITTED)} if out.exists() else set()
        )
    if names - {LOCK, OWNER} and not names & {UNFINISHED, MANIFEST}:
        raise InputError(f"{out}: already exists, and is no alignment. Choose a new or empty folder.")


@contextmanager
def _removed_if_unused(out: Path, job: Job) -> Iterator[None]:
    """Bad input leaves no folder behind."""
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


def _prepare(options: AlignOptions, recipe: dict[str, str]) -> bool:
    """Make the plan, unless an earlier attempt has. Return whether that attempt also finished."""
    out = options.out
    with writing(out):
        for folder in out, out / PARTS, out / UNFINISHED:
            for draft in folder.glob(".*.partial*"):
                draft.unlink()
        if (out / MANIFEST).exists():
            _require_same_as_finished(options, recipe)
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            return True
        if (out / PLAN).exists():
            _require_same(out, json.loads((out / RECIPE).read_bytes()), recipe)
            return False
        try:
            with atomic(out / RECIPE) as draft:
                draft.write_text(json.dumps(recipe))
            with atomic(out / PLAN) as draft:
                write_plan(options, draft)
        except InputError:
            shutil.rmtree(out / UNFINISHED, ignore_errors=True)
            raise
    return False


def _require_same(out: Path, earlier: dict[str, str], recipe: dict[str, str]) -> None:
    if changes := [
        f"{key} was {was} and is now {recipe.get(key)}"
        for key, was in earlier.items()
        if recipe.get(key) != was
    ]:
        raise InputError(f"{out}: holds another alignment: {'; '.join(changes)}. Choose a new folder.")


def _require_same_as_finished(options: AlignOptions, recipe: dict[str, str]) -> None:
    finished = read_manifest(options.out)
    _require_same(options.out, finished.recipe, recipe)
    whole_parts(options.out, finished)
    with tempfile.TemporaryDirectory() as folder:
        write_plan(options, Path(folder) / "plan")
        with closing(Plan(Path(folder) / "plan")) as plan:
            if plan.digest() != finished.plan:
                raise InputError(
                    f"{options.out}: was aligned before photos were added to {options.photos} or removed. "
                    "Choose a new folder."
                )
    log.info("%s is finished already.", options.out)


def _write_parts(out: Path, plan: Plan, cropper: Cropper, job: Job) -> None:
    """In rounds of one part a rank. After each, all ranks learn of any rank's failure or stop."""
    parts = stretches(plan.size)
    left = job.on_main(lambda: [part for part in range(len(parts)) if not is_done(out, part)])
    done = plan.size - sum(len(parts[part]) for part in left)
    if done:
        log.info(
            "Going on after %s of the %s photos that were listed at first.", f"{done:,}", f"{plan.size:,}"
        )
    own = (photo for part in left[job.rank :: job.world_size] for photo in plan.photos(parts[part]))

    def write(turn: list[int], advance: Callable[[float], None]) -> None:
        if job.rank >= len(turn):
            return
        size = len(parts[turn[job.rank]])
        pace = sum(len(parts[part]) for part in turn) / size  # as if all ranks keep up

        def watched() -> Iterator[Outcome]:
            for outcome in itertools.islice(outcomes, size):
                if job.should_stop():
                    raise Stopped("Stopped, and kept the finished parts. The same command goes on.")
                advance(pace)
                yield outcome
            plan.require_in_reach(cropper.root)

        write_part(out, turn[job.rank], watched(), plan.size)

    with (
        closing(in_batches(cropper, own, working_threads(job.device))) as outcomes,
        progress("Aligning", plan.size, done=done, show=job.is_main) as advance,
    ):
        for start in range(0, len(left), job.world_size):
            job.on_all(partial(write, left[start : start + job.world_size], advance))


def _finish(options: AlignOptions, recipe: dict[str, str]) -> None:
    out = options.out
    try:
        with closing(Plan(out / PLAN)) as plan:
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
