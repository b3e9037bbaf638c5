"""Which files a command may replace unasked: those like its own output, and no others."""

import os
import struct
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx
from safetensors import safe_open
from torch import Tensor

from ..runtime.errors import InputError
from .arcface import read_pickled_data
from .metadata import DETECTOR_VERSION_KEY, VERSION_KEY

Marks = Mapping[str, Callable[[Path], bool]]  # by suffix, whether a file is the command's own


def require_free(path: Path, marks: Marks) -> None:
    is_own = marks.get(path.suffix.lower())  # the command itself refuses any other suffix
    if not is_own or not os.path.isfile(path) or not path.stat().st_size:  # noqa: PTH113 (Path's can raise)
        return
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
    """It has no metadata. But torch names an archive after a path, and a network's own state is ordered."""
    state = read_pickled_data(path)
    with zipfile.ZipFile(path) as archive:
        unnamed = "archive/data.pkl" in archive.namelist()
    return unnamed and type(state) is dict and all(isinstance(value, Tensor) for value in state.values())


def _is_embeddings(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist() == ["paths.npy", "embeddings.npy"]


def _is_chart(size: bytes, path: Path) -> bool:
    content = path.read_bytes()
    return b"matplotlib.org" in content and size in content


def _networks(key: str) -> Marks:
    return {".onnx": partial(_onnx_has, key), ".safetensors": partial(_safetensors_has, key)}


MODELS: Marks = {**_networks(VERSION_KEY), ".pt": _is_exported_state}
DETECTORS = _networks(DETECTOR_VERSION_KEY)
EMBEDDINGS: Marks = {".npz": _is_embeddings}
CURVES: Marks = {  # by how each format spells their 5 x 4 inches
    ".png": partial(_is_chart, b"IHDR" + struct.pack(">II", 500, 400)),
    ".svg": partial(_is_chart, b'width="360pt" height="288pt"'),
    ".pdf": partial(_is_chart, b"/MediaBox [ 0 0 360 288 ]"),
}
