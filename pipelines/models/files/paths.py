"""What a model's path shows without opening the model. It imports no torch."""

import os
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.run_files import CHECKPOINTS, CONFIG, EARLIER, METRICS, MODEL_FILE


def require_model(path: Path) -> None:
    """Refuse a path at which there is nothing. Reading the model explains any other fault."""
    try:
        path.stat()
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or folder. Give a run folder or an exported model.") from None
    except OSError:
        return


def run_of(model: Path) -> Path | None:
    """Return the run folder that a model is, or lies in as a file, a checkpoint or an earlier result."""
    folder = Path(os.path.realpath(model))
    folder = folder if os.path.isdir(folder) else folder.parent  # noqa: PTH112 (Path's can raise)
    if folder.parent.name in (CHECKPOINTS, EARLIER) and os.path.exists(folder.parent.parent / CONFIG):  # noqa: PTH110
        return folder.parent.parent
    return folder if os.path.exists(folder / CONFIG) else None  # noqa: PTH110


def is_finished_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in (MODEL_FILE, METRICS))
