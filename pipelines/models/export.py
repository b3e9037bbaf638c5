"""`svface.export`. It imports torch only when it is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..runtime.hub import local_model
from ..runtime.libraries import needing_full_install
from ..runtime.progress import working
from ..runtime.settings import at_home
from .preprocessing import Numbers, Overrides

if TYPE_CHECKING:
    from .files.onnx import Exported


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bgr: bool | None = None,
    overwrite: bool = False,
) -> Exported:
    """Do what `svface export` does. Unlike the command, it knows the networks of `register_backbone`."""
    overrides, source, target = Overrides.parse(mean, std, bgr), local_model(model), at_home(out)
    with needing_full_install("Exporting"):
        from .files import replacing
        from .files.onnx import export_model

    if not overwrite:
        replacing.require_free(target, replacing.MODELS, source)
    with working("Exporting"):
        return export_model(source, target, overrides)
