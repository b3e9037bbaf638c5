"""`svface detector`: training, scoring and exporting a face detector."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ...pipelines.detect.choice import MIN_SCORE, SIDE, DetectorChoice
from .. import entry_points
from ..entry_points import on_ranks
from .model_options import DETECTOR_HELP, DetectSide, LandmarkCnn, MinScore
from .options import (
    Config,
    Images,
    Nproc,
    Overrides,
    Overwrite,
    detector_config,
    new_app,
)
from .output import Printout

app = new_app("Train, score and export a face detector.")


@app.command()
def train(config: Config, overrides: Overrides = None, nproc: Nproc = 1) -> Printout:
    """Train a detector or a landmark CNN, or resume the run in the config's `out`."""
    result = on_ranks(
        partial(entry_points.train_detector, detector_config(config, overrides)), nproc, trains=True
    )
    scores = [f"{name}: {score:.4f}" for name, score in result["val"].items()]
    return Printout(
        result, f"Finished at step {result['step']}", *scores, f"Weights: {result['model']}", kept=True
    )


@app.command("eval")
def evaluate(
    detector: Annotated[str, typer.Argument(help=DETECTOR_HELP)],
    labels: Annotated[
        Path, typer.Argument(help="WIDER FACE's ground_truth folder, a label file, or a list of landmarks.")
    ],
    images: Images = None,
    curves: Annotated[Path | None, typer.Option(help="Plot precision against recall to this image.")] = None,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
    min_score: MinScore = MIN_SCORE,
    nproc: Nproc = 1,
    overwrite: Overwrite = False,
) -> Printout:
    """Score a detector: its average precision by the WIDER FACE protocol, and its landmark error."""
    from ...pipelines.evaluate.detection import score_detector
    from ...pipelines.models.files import replacing

    if curves and not overwrite:
        replacing.require_free(curves, replacing.CURVES)
    choice = DetectorChoice(detector, landmark_cnn, detect_side, min_score)
    scores = on_ranks(partial(score_detector, choice, labels, images, curves), nproc)
    lines = [f"{scores['photos']:,} photos, at a longer side of at most {scores['side']}"]
    lines += [f"AP {name}: {value:.4f}" for name, value in scores["ap"].items()]
    if scores["found"] is not None:
        lines.append(f"Found the face in {scores['found']:.2%}")
    if error := scores["landmarks"]:
        lines += [
            f"Landmark error, over the inter-ocular distance: median {error['median']:.2%}, "
            f"mean {error['mean']:.2%}, above 10% in {error['failures']:.1%} of the faces",
            f"{error['faces']:,} faces; left out: {error['missed']:,} missed, "
            f"{error['unlabelled']:,} unlabelled",
        ]
    return Printout(scores, *lines)


@app.command()
def export(
    detector: Annotated[str, typer.Argument(help="A run folder, a .safetensors file, or `default`.")],
    out: Annotated[Path, typer.Argument(help="The .onnx or .safetensors file to write.")],
    half: Annotated[bool, typer.Option("--half", help="Store a .safetensors file in float16.")] = False,
    overwrite: Overwrite = False,
) -> Printout:
    """Export a detector as ONNX that insightface's package loads, checked against torch."""
    from ...pipelines.detect.export import export_detector
    from ...pipelines.detect.weights import locate
    from ...pipelines.models.files import replacing

    if not overwrite:
        replacing.require_free(out, replacing.DETECTORS, locate(detector))
    check = None if overwrite else partial(replacing.require_same_model, out)
    exported = export_detector(detector, out, half=half, check=check)
    return Printout(exported, f"Wrote {exported.path}; largest error {exported.max_error:.1e}")
