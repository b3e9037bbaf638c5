"""Explaining a library that a light install leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from .errors import InputError

FULL_INSTALL_ONLY = "torch", "deepspeed", "jinja2", "markupsafe", "matplotlib", "scipy", "tensorboard"
FULL_INSTALL = "Install svface again without --no-deps (`pip install .` in its folder); see docs/install.md"


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False


@contextmanager
def needing_full_install(subject: str) -> Iterator[None]:
    """Turn the failed import of a training library into a message that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in FULL_INSTALL_ONLY or is_installed(library):
            raise
        raise _missing(library, subject) from None


def require_torch(subject: str, alternative: str = "") -> None:
    if not is_installed("torch"):
        raise _missing("torch", subject, alternative)


def _missing(library: str, subject: str, alternative: str = "") -> InputError:
    text = f"{subject} needs {library}, which is not installed. {FULL_INSTALL}. {alternative}"
    return InputError(text.strip())
