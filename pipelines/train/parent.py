"""The weights that a run began with, which a resumed run cannot exchange for others."""

import os
from contextlib import suppress
from pathlib import Path

from ..checkpoints.checkpoint import NETWORK, Manifest
from ..models.files.digest import weights_digest
from ..runtime.config import dotted
from ..runtime.errors import InputError
from .settings import RunConfig

START_KEYS = "init.model", "init.checkpoints", "model.init"


def parent_digest(config: RunConfig) -> str | None:
    """Return the digest of the model that the config starts from: "" if it has no start, None if unknown."""
    values = config.flat()
    if not any(map(values.get, START_KEYS)):
        return ""
    if path := values.get("init.model") or values.get("model.init"):
        from ..models.files.weights import locate_weights  # which imports torch

        with suppress(InputError):
            weights = locate_weights(Path(path))
            return weights_digest(weights / f"{NETWORK}.safetensors" if weights.is_dir() else weights)
    return None


def require_same_parent(config: RunConfig, saved: Manifest) -> None:
    """Refuse a start that the resumed run would ignore. The same weights may have moved, or be left out."""
    now, before = config.flat(), dotted(saved.config)
    for key in START_KEYS:
        if not now.get(key) or now[key] == (earlier := before.get(key)):
            continue
        if saved.progress.parent is not None:
            is_same = parent_digest(config) == saved.progress.parent
        elif earlier is None:  # a resume may have dropped the key. A detector's run never notes `inherited`
            is_same = saved.progress.inherited or key == "model.init"
        else:
            is_same = not os.path.exists(earlier)  # noqa: PTH110 (Path's can raise)
        if not is_same:
            raise InputError(
                f"{config.out}: holds a run that did not begin with {now[key]}, and would resume without "
                f"it. To start from it, set another out. To resume, drop {key}."
            )
