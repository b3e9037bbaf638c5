"""Normalising pixels for a model, and telling the user which preprocessing is assumed."""

import logging
from pathlib import Path

import numpy as np

from ...runtime.errors import InputError
from ..preprocessing import Overrides, Preprocessing, as_text, per_channel, rgb

log = logging.getLogger(__name__)


def scaled(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Turn NHWC RGB values from 0 to 255 into normalised float32 NCHW."""
    mean, std = np.array([rgb(preprocessing.mean), rgb(preprocessing.std)], np.float32)[..., None, None]
    images = (pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") - mean) / std
    return images[:, ::-1].copy() if preprocessing.bgr else images


def resolve_preprocessing(
    model: Path, found: Preprocessing, guess: str, overrides: Overrides
) -> Preprocessing:
    """Return the preprocessing to use. `guess` is the reason for `found`, or empty if the file states it."""
    used = overrides.applied_to(found)
    if not guess:
        if used != found:
            log.warning(
                "%s says that it takes %s, and is given %s, as you or its thresholds ask.", model, found, used
            )
    elif not overrides.settles_scaling:
        asked = f" With what you asked for, it is given {used}." if overrides else ""
        flags = f"--mean {as_text(used.mean)} --std {as_text(used.std)}"
        log.warning(
            "%s does not state its preprocessing. Assuming %s, because %s.%s If that is right, give %s to "
            "end this warning. If not, give its own --mean and --std, and --bgr if it takes BGR.",
            model, found, guess, asked, flags,
        )  # fmt: skip
    else:
        log.info("Preprocessing for %s: %s.", model, used)
    if overrides and min(rgb(used.mean)) > 0 and max(*rgb(used.mean), *rgb(used.std)) <= 1:
        mean, std = (per_channel([round(255 * x, 3) for x in rgb(each)]) for each in (used.mean, used.std))
        raise InputError(
            f"--mean and --std are for values from 0 to 255, and these are for 0 to 1. Give {as_text(mean)} "
            f"and {as_text(std)}."
        )
    return used
