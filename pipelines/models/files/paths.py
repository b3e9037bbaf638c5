"""What a model's path shows without opening the model. It imports no torch."""

import os
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.run_files import BEST, CHECKPOINTS, CONFIG, EARLIER, METRICS, MODEL_FILE


def require_model(path: Path) -> None:
    """Refuse a path at which there is nothing. Reading the model explains any other fault."""
    try:
        path.stat()
    except FileNotFoundError:
        remedy = "Give a run folder or an exported model."
        if BEST in (path.name, path.parent.name):
            remedy += f" A run has {BEST}/ once it has finished, if data.val was set."
        raise InputError(f"{path}: no such file or folder. {remedy}") from None
    except OSError:
        return


def run_of(model: Path) -> Path | None:
    """Return the run folder that a model is or lies in, also as a checkpoint or a best or earlier result."""
    folder = Path(os.path.realpath(model))
    folder = folder if os.path.isdir(folder) else folder.parent  # noqa: PTH112 (Path's can raise)
    if folder.name == BEST and not _has_config(folder):
        folder = folder.parent
    if folder.parent.name in (CHECKPOINTS, EARLIER) and _has_config(folder.parent.parent):
        return folder.parent.parent
    return folder if _has_config(folder) else None


def _has_config(folder: Path) -> bool:
    return os.path.exists(folder / CONFIG)  # noqa: PTH110 (Path's can raise)


def owner_of_best(folder: Path) -> Path | None:
    """Return the finished run whose best model a folder is, if it is one."""
    is_best = folder.name == BEST and not _has_config(folder)
    return folder.parent if is_best and is_finished_run(folder.parent) else None


def is_finished_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in (MODEL_FILE, METRICS))


def model_file(model: Path) -> Path:
    """Return a run folder's model file, and any other path as it is."""
    return model / MODEL_FILE if os.path.isdir(model) else model  # noqa: PTH112 (Path's can raise)
