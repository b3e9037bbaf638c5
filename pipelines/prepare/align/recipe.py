"""An alignment's recipe: the options and files that decide its crops, which a later command must share."""

import logging
from collections.abc import Container
from pathlib import Path

from ...data.photos.folders import MANIFEST
from ...detect.files import SHIPPED, detector_checksums
from ...runtime.checksum import checksum
from ...runtime.errors import InputError
from .storage import PhotoStorage

log = logging.getLogger(__name__)

IMPLIED = {"--person-depth": "1"}  # for recipes that were stored before the option existed
EARLIER_DEFAULTS = {"a file with SHA-256 241d3977cecf2f6b"}  # the detectors that earlier releases shipped
INPUTS = "PHOTOS", "--images", "--landmarks"  # an update takes changes in these


def recipe_of(storage: PhotoStorage) -> dict[str, str]:
    """Return everything that determines the crops, keyed by its command-line name."""
    options, images = storage.options, None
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
        **detector_checksums(options.detector, detects=not options.landmarks),
        "--detect-side": options.detector.side,
        "--min-score": options.detector.min_score,
        "--side": options.side,
        "--min-face": options.min_face,
        "--person-depth": options.person_depth or 1,
    }
    return {key: ascii(str(value))[1:-1] for key, value in recipe.items()}


def require_same(
    out: Path, earlier: dict[str, str], recipe: dict[str, str], but: Container[str] = ()
) -> None:
    """Refuse a recipe that differs from the one in `out`, in any key `but` these."""
    changed = {
        key: was for key, was in (IMPLIED | earlier).items() if recipe.get(key) != was and key not in but
    }
    if changed.get("--detector") in EARLIER_DEFAULTS and recipe["--detector"] == checksum(SHIPPED):
        del changed["--detector"]
        if not but:  # an update aligns such a set anew
            log.info("%s keeps the crops that an earlier release's shipped detector made.", out)
    if changes := [f"{key} was {was} and is now {recipe.get(key)}" for key, was in changed.items()]:
        can_update = changed.keys() <= set(INPUTS) and (out / MANIFEST).exists()
        remedy = "Add --update, or choose a new folder" if can_update else "Choose a new folder"
        raise InputError(f"{out}: holds another alignment: {'; '.join(changes)}. {remedy}.")
