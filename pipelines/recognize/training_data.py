"""Opens a run's training and validation data, and tells a storage outage from a wrong path."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..checkpoints import history
from ..checkpoints.checkpoint import Manifest
from ..data.dataset import Dataset, checked
from ..data.formats.folder import PeopleFolder
from ..data.formats.interface import Absent, Reading
from ..data.photos.images import BUILT_IN_SUFFIXES, FIRST_SUFFIXES, SUFFIXES
from ..data.settings import DataSettings
from ..evaluate.protocols.pairs import PairSet, load_pairs
from ..runtime.errors import InputError
from ..runtime.job import Job
from ..runtime.outages import Patience, StorageUnavailable
from .config import FaceConfig

log = logging.getLogger(__name__)

WITHOUT_LABELS = "To learn from crops without labels, set distill.teacher and distill.alone=true."


def open_training_data(config: FaceConfig, job: Job | None = None) -> Dataset:
    """It calls no collective, so one rank may call it alone."""
    data = config.data
    patience = Patience(data.outage_seconds, job)
    reading = Reading(data.person_depth, patience=patience, unlabelled=config.distill.alone)
    if saved := history.newest_manifest(config.out):
        return checked(reading.patience.retry_on_outage(partial(_as_trained_on, saved, data, reading)))
    try:
        return checked(Dataset(data.train, data.exclude, reading))
    except Absent as error:
        if config.distill.teacher and not config.distill.alone:
            raise Absent(f"{error} {WITHOUT_LABELS}") from error
        raise


def _as_trained_on(saved: Manifest, data: DataSettings, reading: Reading) -> Dataset:
    """If the data has changed, the trainer refuses it. But what is merely missing may be in an outage."""
    then = {"person_depth": 1, **saved.config.get("data", {})}
    now = data.model_dump(mode="json", include={"train", "exclude", "person_depth"})
    is_same_place = all(then.get(key) == value for key, value in now.items())
    try:
        dataset = Dataset(data.train, data.exclude, reading)
    except Absent as error:
        if is_same_place:
            paths = ", ".join(map(str, data.train))
            raise StorageUnavailable(
                f"data.train: this run was trained on {paths}, where it now finds files missing"
            ) from error
        raise
    if dataset.fingerprint == saved.fingerprint or PeopleFolder not in map(type, dataset.sources):
        return dataset

    for suffixes in BUILT_IN_SUFFIXES, FIRST_SUFFIXES:
        with suppress(InputError):
            earlier = (
                dataset
                if suffixes == SUFFIXES
                else Dataset(data.train, data.exclude, reading._replace(suffixes=suffixes))
            )
            if earlier.fingerprint == saved.fingerprint:
                log.warning("This run keeps to the kinds of image that it began with. A new run reads more.")
                return earlier

    classes = max((part.rows[1] for part in saved.parts if part.rows), default=0)
    if is_same_place and dataset.num_classes < classes:
        raise StorageUnavailable(
            f"data.train: has only {dataset.num_classes:,} of the {classes:,} identities that this run was "
            "trained on (if the others are gone for good, set another out)"
        )
    return dataset


def open_validation(config: FaceConfig, patience: Patience) -> dict[str, PairSet]:
    """A set that this run has had before is not mistyped, so its absence is an outage."""
    saved = history.newest_manifest(config.out)
    known = saved.config.get("data", {}).get("val", []) if saved else []

    def load(path: Path) -> PairSet:
        try:
            return load_pairs(path, was_there=str(path) in known)
        except StorageUnavailable as away:
            raise StorageUnavailable(
                f"{away} (if it is gone for good, take {path.name} out of data.val)"
            ) from away

    return {path.stem: patience.retry_on_outage(partial(load, path)) for path in config.data.val}
