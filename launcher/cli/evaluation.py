"""The `svface eval` commands."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...pipelines.models.preprocessing import Overrides
from ...pipelines.recognize.benchmarks.options import Evaluation
from .. import entry_points
from ..distributed.launch import launch
from .model_options import Bgr, Mean, Precision, Std
from .options import AsJson, NoFlip, Nproc, new_app
from .output import show, stdout_kept_clean

app = new_app("Evaluate a model on a benchmark, or on your own labelled faces.")

Model = Annotated[
    Path, typer.Argument(help="A run folder, a .safetensors, .onnx or torch file, or an .npz of embeddings.")
]
Crops = Annotated[
    Path | None, typer.Option(help="The folder or data set of the list's crops. Default: beside it.")
]
Distractors = Annotated[Path, typer.Argument(help="The distractors: MegaFace's JSON, or one path per row.")]
DistractorCrops = Annotated[Path | None, typer.Option(help="The distractors' folder, if it is another.")]
Cache = Annotated[bool, typer.Option(help="Cache the embeddings for the next evaluation of this model.")]
Save = Annotated[Path | None, typer.Option(help="Write the results to this .json file, for `svface report`.")]


@app.command()
def pairs(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A verification .bin, a pair list, or CFP's protocol folder.")],
    images: Crops = None,
    no_flip: NoFlip = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    precision: Precision = "float32",
    cache: Cache = True,
    save: Save = None,
    nproc: Nproc = 1,
    as_json: AsJson = False,
) -> None:
    """Pair accuracy over folds, as on LFW, CFP, AgeDB, CALFW, CPLFW, RFW and BFW."""
    asked = Evaluation(model, images, not no_flip, cache, save, Overrides.parse(mean, std, bgr), precision)
    _evaluate("pairs", asked, nproc, as_json, file)


@app.command()
def blufr(
    model: Model,
    file: Annotated[Path, typer.Argument(help="BLUFR's blufr_lfw_config.mat.")],
    images: Crops = None,
    no_flip: NoFlip = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    precision: Precision = "float32",
    cache: Cache = True,
    save: Save = None,
    nproc: Nproc = 1,
    as_json: AsJson = False,
) -> None:
    """Verification and open-set identification over all of LFW, in BLUFR's ten trials."""
    asked = Evaluation(model, images, not no_flip, cache, save, Overrides.parse(mean, std, bgr), precision)
    _evaluate("blufr", asked, nproc, as_json, file)


@app.command()
def megaface(
    model: Model,
    probes: Annotated[Path, typer.Argument(help="FaceScrub's list: JSON, or one `person/image` per row.")],
    distractors: Distractors,
    images: Crops = None,
    distractor_images: DistractorCrops = None,
    probe_noise: Annotated[Path | None, typer.Option(help="A list of mislabelled probes.")] = None,
    distractor_noise: Annotated[Path | None, typer.Option(help="A list of distractors to leave out.")] = None,
    no_flip: NoFlip = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    precision: Precision = "float32",
    cache: Cache = True,
    save: Save = None,
    nproc: Nproc = 1,
    as_json: AsJson = False,
) -> None:
    """Rank-k identification among distractors, and TAR at FAR 1e-6."""
    lists = probes, distractors, distractor_images, probe_noise, distractor_noise
    asked = Evaluation(model, images, not no_flip, cache, save, Overrides.parse(mean, std, bgr), precision)
    _evaluate("megaface", asked, nproc, as_json, *lists)


@app.command()
def trillion(
    model: Model,
    labelled: Annotated[
        Path, typer.Argument(help="A list of paths and people, or one `person/image` per row.")
    ],
    distractors: Distractors,
    images: Crops = None,
    distractor_images: DistractorCrops = None,
    no_flip: NoFlip = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    precision: Precision = "float32",
    cache: Cache = True,
    save: Save = None,
    nproc: Nproc = 1,
    as_json: AsJson = False,
) -> None:
    """Identification at FAR 1e-3 and verification at 1e-9, in the style of Trillion Pairs, on your lists."""
    lists = labelled, distractors, distractor_images
    asked = Evaluation(model, images, not no_flip, cache, save, Overrides.parse(mean, std, bgr), precision)
    _evaluate("trillion", asked, nproc, as_json, *lists)


@app.command()
def ijb(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="IJB-B's or IJB-C's folder, with meta/ and loose_crop/.")],
    images: Annotated[Path | None, typer.Option(help="The loose crops, if they are elsewhere.")] = None,
    lengths: Annotated[bool, typer.Option(help="Weight an image by its embedding's L2 norm.")] = True,
    detector_score: Annotated[bool, typer.Option(help="Weight an image by its listed score.")] = True,
    rule: Annotated[
        Literal["nearest", "default"],
        typer.Option(help="The nearest FAR, as insightface reports; `default` never exceeds the FAR."),
    ] = "nearest",
    no_flip: NoFlip = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = None,
    precision: Precision = "float32",
    cache: Cache = True,
    save: Save = None,
    nproc: Nproc = 1,
    as_json: AsJson = False,
) -> None:
    """1:1 verification of templates on IJB-B or IJB-C."""
    choices = folder, lengths, detector_score, rule
    asked = Evaluation(model, images, not no_flip, cache, save, Overrides.parse(mean, std, bgr), precision)
    _evaluate("ijb", asked, nproc, as_json, *choices)


def _evaluate(protocol: str, evaluation: Evaluation, nproc: int, as_json: bool, *arguments: object) -> None:
    with stdout_kept_clean():
        found = launch(partial(entry_points.evaluate, protocol, evaluation, arguments), nproc)
    counts = {key: found["curves"][key] for key in ("genuine_pairs", "impostor_pairs")}
    points = found["curves"]["points"]
    show(
        {**counts, "tar_at_far": points, **found["figures"]},
        as_json,
        *(f"{title} {_rate(value)}" for title, value in found["headlines"].items()),
        *found["notes"],
        f"{counts['genuine_pairs']:,} genuine and {counts['impostor_pairs']:,} impostor pairs",
        *map(_point, points),
    )


def _rate(value: float | None) -> str:
    return "cannot be measured with so few impostor pairs" if value is None else f"{value:.4f}"


def _point(point: dict[str, Any]) -> str:
    if point["tar"] is None:
        return f"TAR at FAR {point['far']:g}: too few impostors"
    reached = f"threshold {point['threshold']:.4f}, FAR {point['achieved_far']:.3g}"
    return f"TAR at FAR {point['far']:g}: {point['tar']:.4f} ({reached})"
