"""Which files a command may replace without --overwrite: only those that it could write again."""

import logging
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...runtime.errors import OVERWRITE, InputError
from ...runtime.files import move_aside, numbered_names
from ...runtime.permissions import inherit_privacy
from ...runtime.run_files import EARLIER, METRICS, MODEL_FILE
from .digest import read_metadata, weights_digest
from .metadata import CURVES_TITLE, DETECTOR_VERSION_KEY, VERSION_KEY
from .thresholds import carry_thresholds, holds_thresholds

log = logging.getLogger(__name__)

Marks = Mapping[str, Callable[[Path], bool]]  # by suffix, whether a file is the command's own


def require_free(path: Path, marks: Marks, source: Path | None = None) -> None:
    """Refuse at once a file of another kind than the command writes, its input or a run's weights."""
    is_own = marks.get(path.suffix.lower())  # the command itself refuses any other suffix
    if not is_own or not _has_contents(path):
        return
    real = path.resolve()
    of_a_run = real.name == MODEL_FILE and real.with_name(METRICS).exists()
    if of_a_run or (source and os.path.realpath(source) == str(real)):
        raise InputError(
            f"{path}: is {'the result of a run' if of_a_run else 'also the input'}, and may be the only copy "
            f"of its weights. {OVERWRITE}"
        )
    with suppress(Exception):  # whatever a reader raises, the file is not svface's
        if is_own(path):
            return
    raise InputError(f"{path}: already exists, and is not what this command writes. {OVERWRITE}")


def require_same_model(path: Path, draft: Path) -> None:
    """Let `draft` replace `path` only if it has the same weights, and give it the thresholds of `path`."""
    weights = f"{path.name}.data"  # those of a large ONNX file, which keeps that name if it is renamed
    if not _has_contents(path):
        if draft.with_name(weights).exists() and path.resolve().with_name(weights).exists():
            raise InputError(f"{path.with_name(weights)}: may hold another model's weights. {OVERWRITE}")
        return
    has_thresholds = holds_thresholds(path)
    if weights_digest(path) != weights_digest(draft):
        lost = " and its thresholds" * has_thresholds
        raise InputError(
            f"{path}: holds another model, or another precision. It{lost} would be lost. {OVERWRITE}"
        )
    if has_thresholds and not carry_thresholds(path, draft):
        raise InputError(f"{path}: has thresholds, which other preprocessing would void. {OVERWRITE}")


def keep_other_model(path: Path, draft: Path) -> None:
    """As `require_same_model` for a run that writes its results again, but move another model out of the way.

    That is a file which the user has put there, or which another version of torch has exported. Of a link,
    only the link moves, and `atomic` then writes a file in its place.
    """
    try:
        require_same_model(path, draft)
    except InputError:
        files = [file for file in (path, path.with_name(f"{path.name}.data")) if os.path.lexists(file)]
        candidates = numbered_names(path.parent / EARLIER / "replaced")
        folder = next(
            each for each in candidates if not any(os.path.lexists(each / file.name) for file in files)
        )
        inherit_privacy(path, draft)
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            move_aside(file, folder / file.name)
        log.warning("%s: differed from the run's own export, and is now in %s.", path, folder)


def _has_contents(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size > 0  # noqa: PTH113 (Path's can raise)


def _has_key(key: str, path: Path) -> bool:
    return key in read_metadata(path)


def _is_exported_state(path: Path) -> bool:
    from .torch_files import read_pickled_data  # `embed` uses this module, and may have no torch

    return VERSION_KEY in read_pickled_data(path)._metadata


def _is_embeddings(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist()) - {"quality.npy", "digests.npy"} == {"paths.npy", "embeddings.npy"}


def _is_curves(path: Path) -> bool:
    return CURVES_TITLE.encode() in path.read_bytes()


def _networks(key: str) -> Marks:
    return dict.fromkeys((".onnx", ".safetensors"), partial(_has_key, key))


MODELS: Marks = {**_networks(VERSION_KEY), ".pt": _is_exported_state}
DETECTORS = _networks(DETECTOR_VERSION_KEY)
EMBEDDINGS: Marks = {".npz": _is_embeddings}
CURVES: Marks = dict.fromkeys((".png", ".svg", ".pdf"), _is_curves)
