"""The steps that `svface align --update` adds: it aligns into a folder within the set, and swaps that in."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...data.formats.aligned import PARTS, UPDATING, part_file, read_manifest, source_paths, whole_parts
from ...data.formats.stamps import path_digests, read_stamps
from ...data.photos.folders import UNFINISHED
from ...data.photos.listing import LOOKUP_THREADS, LOOKUPS_AT_ONCE
from ...runtime.errors import InputError
from ...runtime.files import atomic, remove, remove_drafts, writing
from ...runtime.outages import MOST_DROPPED
from ...runtime.progress import progress
from ...runtime.swap import swapping
from ...runtime.threads import batched, in_order
from .options import AlignOptions
from .plan import AlignmentPlan, temporary_plan
from .storage import PhotoStorage


def plan_update(storage: PhotoStorage, recipe: dict[str, str]) -> Path | None:
    """Return the plan of the set's next state, or None if it is level with its photos.

    The work of a stopped update is kept if no photo has changed since.
    """
    options, out = storage.options, storage.options.out
    whole_parts(out, manifest := read_manifest(out))
    with temporary_plan(storage) as plan, writing(out):
        digest, stamps = plan.digest(), _stamps_now(plan, storage)
        is_same = (manifest.plan, manifest.recipe) == (digest, recipe)
        if is_same and np.array_equal(read_stamps(out)["stamp"], stamps) and not storage.repaired_photo():
            remove(out / UPDATING)
            return None
        photos = plan.photos(range(plan.size))
        _count_dropped(options, (os.fsdecode(photo.path) for photo in photos if photo.was_there))
        state = hashlib.sha256(digest.encode() + stamps.tobytes()).hexdigest()
        file = out / UPDATING / UNFINISHED / f"{state}.sqlite"
        if not file.exists():
            remove(out / UPDATING)
            with atomic(file) as draft:
                shutil.copyfile(plan.file, draft)
    return file


def commit_update(options: AlignOptions) -> int:
    """Put the finished next state in the set's place. Return the number of crops that it drops."""
    out, work = options.out, options.out / UPDATING
    dropped = _count_dropped(options, source_paths(work) or ())
    parts = range(len(read_manifest(out).part_sizes))
    with swapping(out, (str(part_file(Path(), part)) for part in parts)) as new:
        remove_drafts([*work.glob(".*"), *(work / PARTS).glob(".*")])
        work.replace(new)
    return dropped


def _stamps_now(plan: AlignmentPlan, storage: PhotoStorage) -> np.ndarray:
    found, batches = [], batched(plan.photos(range(plan.size)), LOOKUPS_AT_ONCE)
    with progress("Checking the photos' dates", plan.size) as advance:
        for stamps in in_order(storage.stamps, batches, LOOKUP_THREADS):
            found.append(stamps["stamp"].copy())
            advance(len(stamps))
    return np.concatenate(found)


def _count_dropped(options: AlignOptions, remaining: Iterable[str]) -> int:
    """Return how many of the set's crops are of none of these photos. Refuse to drop many unasked."""
    out, kept = options.out, path_digests(remaining)
    crops, example = read_manifest(out).images, ""
    dropped = max(crops - len(kept), 0)  # all that is known of a set without sources.csv
    if paths := source_paths(out):
        is_gone = ~np.isin(path_digests(paths), kept)
        if dropped := int(is_gone.sum()):
            example = f", such as that of {next(itertools.compress(source_paths(out) or (), is_gone))}"
    if dropped > MOST_DROPPED * crops and not options.allow_drop:
        with writing(out):
            remove(out / UPDATING)
        raise InputError(
            f"{out}: the update would drop {dropped:,} of its {crops:,} crops{example}. Those photos are "
            f"gone, renamed or unusable, so nothing was changed. Check that all of {options.photos} is "
            "mounted and readable. If it is meant, add --allow-drop."
        )
    return dropped
