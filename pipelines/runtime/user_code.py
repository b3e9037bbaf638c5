"""Code that a config names as `package.module:name`: importing it, and explaining its errors."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .errors import InputError, SvfaceError, first_line

_sent: dict[str, Any] = {}


def import_named(key: str, name: str) -> Any:
    """Import the value of the config's `key` from Python's path or, failing that, from the current folder."""
    if name in _sent:
        return _sent[name]
    module, _, attributes = name.partition(":")
    package = module.partition(".")[0]
    if package not in sys.modules and not find_spec(package):
        invalidate_caches()
        if not any(Path(package + suffix).exists() for suffix in ("", ".py")):
            raise InputError(
                f"{key}: there is no module {package} in {Path.cwd()} or on Python's path. "
                "Run svface from its folder, install it, or add its folder to PYTHONPATH."
            )
        sys.path.append(os.fspath(Path.cwd()))  # last, so that it shadows no installed package
    failure = f"{key}: {name} cannot be imported"
    # The caller may be building on the meta device, which the module's own tensors must not be made on.
    with explained(failure, "Check the name, and the module's code."), torch.device("cpu"):
        return reduce(getattr, attributes.split("."), import_module(module))


def provide(named: dict[str, Any]) -> None:
    """Give a rank what its launcher has imported, since it cannot import a notebook or a script."""
    _sent.update(named)


@contextmanager
def explained(failure: str, remedy: str) -> Iterator[None]:
    """Turn an error in the user's code into one message, which names the line that raised it."""
    try:
        yield
    except (SvfaceError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        folders = Path(torch.__file__).parent, Path(__file__).parents[1]
        libraries = "<", *(f"{folder}{os.sep}" for folder in folders)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f", at {own[-1].filename}:{own[-1].lineno}" if own and own[-1].name != "__exit__" else ""
        raise InputError(
            f"{failure} ({type(error).__name__}: {first_line(error)}{place}). {remedy}"
        ) from error
