"""insightface's verification .bin: a pickle of (images, issame), read as data and never run.

NumPy's names are answered by stand-ins that only view bytes, so a file cannot reach NumPy's own
unpickling, which trusts the sizes and type flags that it is given.
"""

import io
import pickle
import pickletools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import InputError, explained_read
from ...runtime.files import atomic
from ...runtime.permissions import Sources
from ..photos.image_set import ImageSet, ImagesInMemory

MAX_BYTES = 2 << 30
# Each of these takes one byte in the file and some sixty in memory.
CONTAINERS = {"EMPTY_LIST", "LIST", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
FREE_CONTAINERS, BYTES_PER_CONTAINER = 100_000, 8
REMEDY = "A .bin holds a list of image files and a list of booleans; copy or make it again."


def read_bin(file: Path) -> tuple[list[bytes], np.ndarray]:
    """Return the 2P encoded images, and whether each of the P pairs shows one person."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file}: is over the limit of {MAX_BYTES >> 30} GiB for a .bin. Use a pairs list.")
    data = file.read_bytes()
    try:
        _check_opcodes(data)
        stored, labels = _DataUnpickler(data).load()
        images = list(_each_as_bytes(stored, len(data)))
        same = np.array([_as_bool(label) for label in _unwrap(labels)], dtype=bool)
    except Exception as error:  # pickle documents no closed set of errors for damaged input
        raise InputError(f"{file}: is damaged or is not a verification .bin ({error}). {REMEDY}") from error
    if len(images) != 2 * len(same):
        raise InputError(
            f"{file}: has {len(images)} images for {len(same)} pairs, not two per pair. {REMEDY}"
        )
    return images, same


def open_bin(file: Path) -> tuple[ImageSet, np.ndarray, np.ndarray]:
    """Return a .bin's distinct images, each pair's two indices, and whether each pair is one person."""
    with explained_read(file):
        files, same = read_bin(file)
    distinct: dict[bytes, int] = {}
    mentions = np.array([distinct.setdefault(each, len(distinct)) for each in files], np.int64)
    names = [f"image {at} (pair {at // 2})" for at in np.unique(mentions, return_index=True)[1].tolist()]
    images = ImageSet(file, ImagesInMemory(names, list(distinct)), range(len(names)), are_crops=True)
    return images, mentions.reshape(-1, 2), same


def write_bin(file: Path, images: Sequence[bytes], same: Sequence[bool], sources: Sources = ()) -> None:
    with atomic(file, sources) as draft:
        draft.write_bytes(pickle.dumps((list(images), [bool(label) for label in same]), protocol=4))


def _check_opcodes(data: bytes) -> None:
    """Refuse a corrupt pickle first, since the unpickler allocates whatever length or slot it states."""
    containers = 0
    for count, (opcode, argument, position) in enumerate(pickletools.genops(data)):
        containers += opcode.name in CONTAINERS
        if containers > FREE_CONTAINERS + (position or 0) // BYTES_PER_CONTAINER:
            raise ValueError("it holds far more lists than images")
        if opcode.name.endswith("PUT") and int(argument or 0) > count:
            raise ValueError("a reference is out of range")
        if opcode.name.endswith(("DICT", "SET")):
            raise ValueError("it holds a dictionary or a set")


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        name = code.decode() if isinstance(code, bytes) else code
        if name not in ("u1", "b1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"):
            raise ValueError("it holds an array of something other than bytes or plain numbers")
        self.dtype = np.dtype(name)

    def __setstate__(self, state: object) -> None:
        pass


class _Array:
    def __init__(self, *_: object) -> None:
        self.values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _fortran, data = state
        self.values = _from_buffer(data, dtype)


def _from_buffer(data: bytes, dtype: _Dtype, *_: object) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype)


def _scalar(dtype: _Dtype, data: bytes) -> object:
    return _from_buffer(data, dtype).item()


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="bytes")
        self._bytes_left = 2 * len(data)  # protocol 2 makes a bytearray in two steps

    def _copy(self, data: str | bytes = b"", *_: object) -> bytes:
        """Make bytes for the pickle, which in protocol 2 spells them as Latin-1 text."""
        copy = data.encode("latin-1") if isinstance(data, str) else _as_bytes(data)
        self._bytes_left = _spend_budget(self._bytes_left, copy)
        return copy

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("numpy._core", "numpy.core"), name:
            case "numpy", "dtype":
                return _Dtype
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return _Array
            case "numpy.core.multiarray", "scalar":
                return _scalar
            case "numpy.core.numeric", "_frombuffer":
                return _from_buffer
            case ("_codecs", "encode") | ("builtins" | "__builtin__", "bytes" | "bytearray"):
                return self._copy
        raise ValueError(f"it asks for {module}.{name}, which is not data and was not run")


def _spend_budget(bytes_left: int, copy: bytes) -> int:
    if len(copy) > bytes_left:
        raise ValueError("it unpacks to more than its own size")
    return bytes_left - len(copy)


def _unwrap(value: Any) -> Any:
    return value.values if isinstance(value, _Array) else value


def _each_as_bytes(values: Iterable[Any], bytes_left: int) -> Iterator[bytes]:
    """Yield each image as bytes. One that the file refers to many times is copied only once."""
    copies: dict[int, bytes] = {}
    for value in values:
        if id(value) not in copies:
            copies[id(value)] = _as_bytes(value)
            bytes_left = _spend_budget(bytes_left, copies[id(value)])
        yield copies[id(value)]


def _as_bytes(value: Any) -> bytes:
    value = _unwrap(value)
    if isinstance(value, bytes | bytearray) or (isinstance(value, np.ndarray) and value.dtype == np.uint8):
        return bytes(value)
    raise ValueError(f"an image is stored as {type(value).__name__}")


def _as_bool(value: Any) -> bool:
    is_number = isinstance(value, int | float | np.bool_ | np.number)
    if is_number and value in (0, 1):
        return bool(value)
    found = f"{value:.6g}" if is_number and abs(value) < 1e9 else type(value).__name__
    raise ValueError(f"a pair's label is neither true nor false, 1 nor 0: {found}")
