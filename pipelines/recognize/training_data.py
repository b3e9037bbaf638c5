"""Opens a run's training and validation data, and tells a storage outage from a wrong path."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checkpoints import history
from ..checkpoints.checkpoint import Manifest
from ..data.dataset import Dataset, checked
from ..data.formats.interface import Absent
from ..data.photos.images import BUILT_IN_SUFFIXES, FIRST_SUFFIXES
from ..data.photos.reading import Reading
from ..data.record_images import dataset_images
from ..data.settings import DataSettings
from ..evaluate.protocols.pairs import PairSet, load_pairs
from ..inference.extraction import seem_photos
from ..inference.unaligned import are_unaligned
from ..runtime.errors import InputError, Outage
from ..runtime.job import Job
from ..runtime.outages import Patience, StorageUnavailable
from .config import FaceConfig

log = logging.getLogger(__name__)

WITHOUT_LABELS = "To learn from crops without labels, set distill.teacher and distill.alone=true."
KEEPS_TO_ITS_RULES = "This run keeps to the kinds of image and the people that it began with."


def open_training_data(config: FaceConfig, job: Job | None = None) -> Dataset:
    """Open a run's training sets. It calls no collective, so one rank may call it alone."""
    data = config.data
    if data.shares and len(data.shares) != len(data.train):
        raise InputError(
            f"data.shares: has {len(data.shares)} weight(s), and data.train has {len(data.train)} set(s). "
            "Give one for each set, in the same order."
        )
    patience = config.storage_patience(job)
    reading = Reading(
        data.person_depth, data.images, data.same_names, patience=patience, unlabelled=config.distill.alone
    )
    if saved := history.newest_manifest(config.out):
        return checked(reading.patience.retry_on_outage(partial(_as_trained_on, saved, data, reading)))
    try:
        dataset = checked(_without_copies(Dataset(data.train, data.exclude, reading), data))
    except Absent as error:
        if config.distill.teacher and not config.distill.alone:
            raise Absent(f"{error} {WITHOUT_LABELS}") from error
        raise
    _refuse_photos(dataset, config.model.side, patience)
    return dataset


def _refuse_photos(dataset: Dataset, side: int, patience: Patience) -> None:
    """Refuse a set of whole photos: a model that has learnt from them is given aligned crops later."""
    every, start = dataset_images(dataset, patience), 0
    for each in dataset.sets:
        images = replace(every, rows=range(start, start := start + each.size))
        if seem_photos(images, side) and are_unaligned(images):
            raise InputError(
                f"data.train: the faces of {each.source.path} are not aligned, so the model would not fit "
                "the crops that it is given later. Run `svface align` on them, and train on its output."
            )


def _without_copies(dataset: Dataset, data: DataSettings) -> Dataset:
    """Refuse one set given twice, unless `data.same_names` says what that means."""
    digests = [source.index.digest.tobytes() for source in dataset.sources]
    if not data.same_names and (copies := [at for at, each in enumerate(digests) if each in digests[:at]]):
        raise InputError(
            f"data.train: has {dataset.paths[copies[0]]} twice, so each identity in it would be two rival "
            "classes. Give it once, or set data.same_names=separate."
        )
    return dataset


def _as_trained_on(saved: Manifest, data: DataSettings, reading: Reading) -> Dataset:
    """Open a resumed run's data by the rules that it began with. Missing files count as an outage.

    Data that has changed is returned all the same, and the trainer refuses it.
    """
    then, now = saved.config.get("data", {}), data.model_dump(mode="json")
    is_same_place = all(then.get(key) == now[key] for key in ("train", "exclude", "images"))
    is_same_place &= (then.get("person_depth") or 1) == (data.person_depth or 1)
    dataset: Dataset | InputError
    try:
        dataset = Dataset(data.train, data.exclude, reading)
    except InputError as error:
        if isinstance(error, Absent) and is_same_place:
            paths = ", ".join(map(str, data.train))
            raise StorageUnavailable(
                f"data.train: this run was trained on {paths}, where it now finds files missing"
            ) from error
        dataset = error
    if isinstance(dataset, Dataset) and dataset.fingerprint == saved.fingerprint:
        return dataset

    first = reading.first_release()
    for rules, suffixes in (
        (first, None),
        (reading, BUILT_IN_SUFFIXES),
        (first, BUILT_IN_SUFFIXES),
        (first, FIRST_SUFFIXES),
    ):
        with suppress(InputError):
            earlier = Dataset(data.train, data.exclude, replace(rules, suffixes=suffixes))
            if earlier.fingerprint == saved.fingerprint:
                log.warning(KEEPS_TO_ITS_RULES)
                return earlier
    if isinstance(dataset, InputError):
        raise dataset

    if is_same_place and dataset.num_classes < (classes := saved.classes):
        raise StorageUnavailable(
            f"data.train: has only {dataset.num_classes:,} of the {classes:,} identities that this run was "
            "trained on (if the others are gone for good, set another out)"
        )
    return dataset


def require_crops(pairs: PairSet, side: int) -> None:
    """Refuse a validation set of whole photos, whose scores would choose the best checkpoint by chance."""
    if not pairs.images.are_crops and seem_photos(pairs.images, side):
        raise InputError(
            f"data.val: the images of {pairs.file} are not 112 or {side} pixels square, so they seem to be "
            "photos. Run `svface align` on them, and `svface pack LIST val.bin --images ALIGNED`, or with "
            "no list `svface pack ALIGNED val.bin`."
        )


def open_validation(config: FaceConfig, patience: Patience) -> dict[str, PairSet]:
    """Open a run's validation sets.

    A set that this run has had before is not mistyped, so its absence is an outage.
    """
    saved = history.newest_manifest(config.out)
    known = saved.config.get("data", {}).get("val", []) if saved else []

    def load(path: Path) -> PairSet:
        try:
            pairs = load_pairs(path, None, patience, was_there=str(path) in known)
        except Outage as away:
            raise type(away)(f"{away} (if it is gone for good, take {path.name} out of data.val)") from away
        if str(path) not in known:
            require_crops(pairs, config.model.side)
        return pairs

    return {path.stem: patience.retry_on_outage(partial(load, path)) for path in config.data.val}
