"""Which files a command may replace without --overwrite: only those that the same command writes."""

import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx
from safetensors import safe_open

from ...runtime.errors import InputError
from ...runtime.run_files import METRICS, MODEL_FILE, ONNX_FILE
from .metadata import CURVES_TITLE, DETECTOR_VERSION_KEY, VERSION_KEY

Marks = Mapping[str, Callable[[Path], bool]]  # by suffix, whether a file is the command's own


def require_free(path: Path, marks: Marks, source: Path | None = None, *, reduced: bool = False) -> None:
    """A `reduced` file, in float16 or int8, must not take the place of a run's ONNX file either."""
    is_own = marks.get(path.suffix.lower())  # the command itself refuses any other suffix
    if not is_own or not os.path.isfile(path) or not path.stat().st_size:  # noqa: PTH113 (Path's can raise)
        return
    of_a_run = path.name in (MODEL_FILE, *[ONNX_FILE] * reduced) and path.with_name(METRICS).exists()
    if of_a_run or (source and os.path.realpath(source) == os.path.realpath(path)):
        raise InputError(
            f"{path}: is {'the result of a run' if of_a_run else 'also the input'}, and may be the only copy "
            "of its weights. Choose another name, or add --overwrite."
        )
    with suppress(Exception):  # whatever a reader raises, the file is not svface's
        if is_own(path):
            return
    raise InputError(
        f"{path}: already exists, and is not what this command writes. "
        "Choose another name, or add --overwrite."
    )


def _onnx_has(key: str, path: Path) -> bool:
    return any(entry.key == key for entry in onnx.load(path, load_external_data=False).metadata_props)


def _safetensors_has(key: str, path: Path) -> bool:
    with safe_open(path, "numpy") as file:
        return key in file.metadata()


def _is_exported_state(path: Path) -> bool:
    from .torch_files import read_pickled_data  # `embed` uses this module, and may have no torch

    return VERSION_KEY in read_pickled_data(path)._metadata


def _is_embeddings(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist() == ["paths.npy", "embeddings.npy"]


def _is_curves(path: Path) -> bool:
    return CURVES_TITLE.encode() in path.read_bytes()


def _networks(key: str) -> Marks:
    return {".onnx": partial(_onnx_has, key), ".safetensors": partial(_safetensors_has, key)}


MODELS: Marks = {**_networks(VERSION_KEY), ".pt": _is_exported_state}
DETECTORS = _networks(DETECTOR_VERSION_KEY)
EMBEDDINGS: Marks = {".npz": _is_embeddings}
CURVES: Marks = dict.fromkeys((".png", ".svg", ".pdf"), _is_curves)
