"""What a model's path shows without opening the model. It imports no torch."""

from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.run_files import METRICS, MODEL_FILE


def require_model(path: Path) -> None:
    """Refuse a path at which there is nothing. Reading the model explains any other fault."""
    try:
        path.stat()
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or folder. Give a run folder or an exported model.") from None
    except OSError:
        return


def is_finished_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in (MODEL_FILE, METRICS))
