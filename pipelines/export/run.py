"""`svface.export`. It imports torch only when it is called."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..models.files.exported import Exported
from ..models.files.paths import require_model
from ..models.preprocessing import Numbers, Overrides
from ..runtime.errors import InputError
from ..runtime.files import expand_user
from ..runtime.hub import local_model
from ..runtime.libraries import needing_full_install
from ..runtime.progress import working

log = logging.getLogger(__name__)

PRECISIONS = "float32", "float16", "int8"


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    precision: str = "float32",
    calibrate: str | os.PathLike[str] | None = None,
    val: str | os.PathLike[str] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bgr: bool | None = None,
    overwrite: bool = False,
) -> Exported:
    """Do what `svface export` does. Unlike the command, it knows the networks of `register_backbone`.

    Args:
        precision: float32, or for a smaller ONNX file float16 or int8.
        calibrate: aligned crops like those that the model will see. int8 needs them.
        val: verification pairs, on which a float16 or int8 file is compared with float32.
        overwrite: replace `out` although it holds another model.
    """
    overrides, source, target = Overrides.parse(mean, std, bgr), local_model(model), expand_user(out)
    _require_consistent(target, precision, calibrate, val)
    require_model(source)
    with needing_full_install("Exporting"):
        from ..models.files import replacing
        from ..models.files.onnx import export_model
        from ..models.files.thresholds import HOW_TO_MEASURE, holds_thresholds, with_measured_preprocessing
        from .reduced import export_reduced
        from .sizes import require_reducible

    if precision != "float32":
        require_reducible(source)
    overrides, stored = with_measured_preprocessing(source, overrides)
    if not overwrite:
        replacing.require_free(target, replacing.MODELS, source)
    check = None if overwrite else partial(replacing.require_same_model, target)
    had_thresholds = bool(stored)
    with suppress(InputError):  # a file that cannot be read may be overwritten
        had_thresholds |= holds_thresholds(target)
    with working("Exporting"):
        if precision == "float32":
            exported = export_model(source, target, overrides, check)
        else:
            crops, pairs = (None if path is None else expand_user(path) for path in (calibrate, val))
            exported = export_reduced(source, target, overrides, precision, crops, pairs, check)
    if had_thresholds and not holds_thresholds(target):
        text = (
            "%s has no stored thresholds: they are never carried over to another file. Measure them with %s."
        )
        log.warning(text, target, HOW_TO_MEASURE)
    return exported


def _require_consistent(out: Path, precision: str, calibrate: object, val: object) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision: {precision!r} will not do. Give one of {', '.join(PRECISIONS)}.")
    if precision == "float32":
        if calibrate or val:
            flag = "--calibrate" if calibrate else "--val"
            raise InputError(f"{flag}: is for a smaller file. Add --precision float16 or int8, or drop it.")
    elif out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: only ONNX is written in {precision}. End the name in .onnx.")
    elif precision == "int8" and not calibrate:
        raise InputError(
            "--precision int8: needs the range of each layer on real faces. Add --calibrate with a folder or "
            "a data set of aligned crops, such as the training set."
        )
