"""Finding a detector's file and reading its metadata, without torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from ..data.photos.image_set import file_stamp
from ..models.files.metadata import DETECTOR_VERSION_KEY
from ..runtime.checksum import checksum
from ..runtime.errors import InputError
from ..runtime.hub import local_model
from ..runtime.run_files import MODEL_FILE
from ..runtime.stored import refuse_newer
from .choice import DEFAULT, DetectorChoice
from .networks.architecture import Architecture

SHIPPED = Path(__file__).with_name("default.safetensors")
VERSION_KEY, VERSION = DETECTOR_VERSION_KEY, 1


def locate(name: str | os.PathLike[str]) -> Path:
    """Return a detector's file. For a run that has not finished, that is its folder."""
    path = SHIPPED if os.fspath(name) == DEFAULT else local_model(name)
    return path / MODEL_FILE if os.path.isfile(path / MODEL_FILE) else path  # noqa: PTH113 (Path's can raise)


def detector_checksums(choice: DetectorChoice, *, detects: bool = True) -> dict[str, object]:
    """Return the checksums of a choice's files by their flags. Unless it `detects`, the first is unused."""
    return {
        "--detector": checksum(locate(choice.detector)) if detects else None,
        "--landmark-cnn": choice.landmark_cnn and checksum(locate(choice.landmark_cnn)),
    }


def detector_stamp(choice: DetectorChoice) -> bytes:
    """Return what changes when one of a choice's files is replaced."""
    names = filter(None, [choice.detector, choice.landmark_cnn])
    return b"".join(file_stamp(locate(name)) for name in names)


def require_known_version(metadata: Mapping[str, str], name: str | Path) -> None:
    refuse_newer(name, "detector", metadata.get(VERSION_KEY, ""), VERSION)


def read_architecture(path: Path) -> Architecture:
    with reading_weights(path):
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        require_known_version(metadata, path)
        return Architecture.model_validate_json(metadata.get("architecture", ""))


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: cannot be read as a detector's weights ({error}). "
            f"Give a detector's run folder, its {MODEL_FILE}, or `default`."
        ) from error
    except (ValidationError, RuntimeError) as error:
        raise InputError(
            f"{path}: holds no detector that this svface knows. Give a run of `svface detector train`."
        ) from error
