"""Reading what svface has stored. Each format has a version, and one from a later release is refused."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .errors import InputError

T = TypeVar("T")


def refuse_newer(name: str | Path, kind: str, version: object, known: int) -> None:
    """Refuse a file whose format `version` is past the `known` one."""
    if str(version).isdecimal() and int(str(version)) > known:
        raise InputError(
            f"{name}: has {kind} format {version}, and this svface reads up to {known}. Upgrade svface."
        )


def read_stored(
    file: Path, kind: str, known: int, parse: Callable[[Any], T], remedy: str, key: str = "version"
) -> T:
    """Return what `parse` makes of a JSON file, whose format version is under `key`."""
    try:
        fields = json.loads(file.read_bytes())
        refuse_newer(file, kind, int(fields[key]), known)
        return parse(fields)
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). {remedy}") from error
    except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{file}: is damaged, or holds no {kind} of svface's. {remedy}") from error


def is_absent(file: Path) -> bool:
    """Whether a file is certainly not there. One that cannot be reached may be."""
    try:
        file.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def file_size(file: Path) -> int:
    """Return a file's size, or 0 if it cannot be reached."""
    try:
        return file.stat().st_size
    except OSError:
        return 0
