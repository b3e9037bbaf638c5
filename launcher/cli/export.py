"""The `svface export` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from ...pipelines.models.files.exported import Reduced
from .model_options import PreprocessingFlags
from .options import Model, Overwrite
from .output import Printout


def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The .onnx, .safetensors or arcface_torch .pt file to write.")],
    precision: Annotated[
        Literal["float32", "float16", "int8"], typer.Option(help="float16 and int8 make a smaller ONNX file.")
    ] = "float32",
    calibrate: Annotated[
        Path | None, typer.Option(help="For int8: a folder, data set or .bin of aligned crops.")
    ] = None,
    val: Annotated[Path | None, typer.Option(help="Pairs on which to compare it with float32.")] = None,
    *,
    flags: PreprocessingFlags,
    overwrite: Overwrite = False,
) -> Printout:
    """Export a model, also in float16 or int8. An ONNX file is checked before it appears."""
    from ...pipelines.export.run import export

    exported = export(
        model, out, precision=precision, calibrate=calibrate, val=val,
        mean=flags.mean, std=flags.std, bgr=flags.bgr, overwrite=overwrite,
    )  # fmt: skip
    checked = f"; largest error against torch {exported.max_error:.1e}" * (out.suffix.lower() == ".onnx")
    lines = reduced_lines(exported) if isinstance(exported, Reduced) else [f"Wrote {exported.path}{checked}"]
    return Printout(exported, *lines)


def reduced_lines(file: Reduced) -> Iterator[str]:
    yield f"Wrote {file.path} in {file.precision}"
    yield f"Size: {file.bytes / 1e6:.2f} MB, {file.float32_bytes / file.bytes:.2f} times smaller than float32"
    yield f"Speed: {1e3 * file.seconds:.2f} ms a crop on one core, {file.speedup:.2f}x as fast as float32"
    yield f"Cosine to float32 on {file.checked_on}: mean {file.cosine:.4f}, lowest {file.min_cosine:.4f}"
    if val := file.val:
        yield f"Accuracy: {val.accuracy:.4f} ({val.accuracy_change:+.4f} from float32)"
        yield f"Threshold of that accuracy: {val.threshold:.4f} ({val.threshold_change:+.4f} from float32)"
