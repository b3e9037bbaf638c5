"""The commands that use a trained model: `svface export`, `svface embed` and `svface compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..pipelines.detect.choice import DEFAULT, MIN_SCORE, SIDE, DetectorChoice
from ..pipelines.runtime.errors import InputError
from .options import AsJson, Detector, DetectSide, LandmarkCnn, MinScore, Model, NoFlip, Overwrite
from .output import listed, plain, show, stdout_kept_clean

Aligned = Annotated[bool, typer.Option("--aligned", help="The images are aligned face crops.")]


def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The .onnx, .safetensors or arcface_torch .pt file to write.")],
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Export a model, and check an ONNX file against torch."""
    with stdout_kept_clean():
        from ..pipelines.export import replacing
        from ..pipelines.export.onnx import export_model
        from ..pipelines.runtime.progress import working

        if not overwrite:
            replacing.require_free(out, replacing.MODELS, model)
        with working("Exporting"):
            exported = export_model(model, out)
    checked = f"; largest error against torch {exported.max_error:.1e}" * (out.suffix.lower() == ".onnx")
    show(plain(exported), as_json, f"Wrote {exported.path}{checked}")


def embed(
    model: Model,
    images: Annotated[Path, typer.Argument(help="A folder of images, searched at any depth.")],
    out: Annotated[Path, typer.Argument(help="The .npz file to write.")],
    aligned: Aligned = False,
    no_flip: NoFlip = False,
    detector: Detector = DEFAULT,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
    min_score: MinScore = MIN_SCORE,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a unit embedding for the subject of every photo, or for every aligned crop."""
    choice = DetectorChoice(detector, landmark_cnn, detect_side, min_score)
    _refuse_unused(choice, aligned)
    with stdout_kept_clean():
        from ..pipelines.export import replacing
        from ..pipelines.recognize.embed import embed_folder, embed_photos

        if not overwrite:
            replacing.require_free(out, replacing.EMBEDDINGS)
        work = embed_folder if aligned else partial(embed_photos, detector=choice)
        embedded = work(model, images, out, flip=not no_flip)
    summary = f"Wrote {embedded.images:,} embeddings of length {embedded.dim} to {out}"
    show(
        plain(embedded), as_json, summary, *(listed("Skipped", embedded.skipped) if embedded.skipped else [])
    )


def compare(
    model: Model,
    first: Annotated[Path, typer.Argument(help="A photo.")],
    second: Annotated[Path, typer.Argument(help="Another.")],
    aligned: Aligned = False,
    no_flip: NoFlip = False,
    detector: Detector = DEFAULT,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
    min_score: MinScore = MIN_SCORE,
    as_json: AsJson = False,
) -> None:
    """The cosine of two photos' subjects: the higher, the likelier that they are one person."""
    choice = DetectorChoice(detector, landmark_cnn, detect_side, min_score)
    _refuse_unused(choice, aligned)
    with stdout_kept_clean():
        from ..pipelines.recognize.recognizer import Recognizer

        cosine = Recognizer(model, aligned=aligned, flip=not no_flip, detector=choice).compare(first, second)
    advice = "`svface eval pairs` gives this model's threshold for one person."
    show({"cosine": cosine}, as_json, f"Cosine: {cosine:.4f}", advice)


def _refuse_unused(choice: DetectorChoice, aligned: bool) -> None:
    if aligned and choice != DetectorChoice():
        raise InputError("--aligned: skips detection, so the detector's options have no use. Drop one.")
