"""The `svface export` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..entry_points import plain
from .model_options import Bgr, Mean, Std
from .options import AsJson, Model, Overwrite
from .output import show, stdout_kept_clean


def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The .onnx, .safetensors or arcface_torch .pt file to write.")],
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Export a model, and check an ONNX file against torch."""
    with stdout_kept_clean():
        from ...pipelines.models.export import export

        exported = export(model, out, mean=mean, std=std, bgr=bgr, overwrite=overwrite)
    checked = f"; largest error against torch {exported.max_error:.1e}" * (out.suffix.lower() == ".onnx")
    show(plain(exported), as_json, f"Wrote {exported.path}{checked}")
