"""The `svface eval` commands."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

from ...pipelines.evaluate.benchmarks.options import Evaluation, Verifying
from ...pipelines.models.preprocessing import Overrides
from ...pipelines.report import wording
from ...pipelines.runtime.errors import InputError
from .. import entry_points
from ..distributed.launch import launch, may_have_gpu
from ..distributed.rank_environment import own_rank
from .early_errors import refuse_missing
from .model_options import (
    EmbeddingFlags,
    RecognizerFlags,
    far_option,
)
from .options import AsJson, Images, Nproc, Overwrite, PersonDepth, downloaded, new_app
from .output import show, stdout_kept_clean, table

FEW_EMBEDDINGS_BYTES = 16 << 20

app = new_app("Evaluate a model on a benchmark, or on your own labelled faces.")

Model = Annotated[
    Path,
    typer.Argument(
        callback=downloaded,
        help="A run folder, a .safetensors, .onnx or torch file, or an .npz of embeddings.",
    ),
]
Crops = Annotated[
    Path | None, typer.Option(help="The folder or data set of the list's crops. Default: beside it.")
]
Distractors = Annotated[Path, typer.Argument(help="The distractors: MegaFace's JSON, or one path per row.")]
DistractorCrops = Annotated[Path | None, typer.Option(help="The distractors' folder, if it is another.")]
Far = Annotated[
    float | None,
    far_option("The false-accept rate to report at. By default 1e-3, or the lowest that the pairs resolve."),
]
Groups = Annotated[Path | None, typer.Option(help="A list of people or paths, each with its group.")]
GalleryModel = Annotated[
    Path | None,
    typer.Option(
        callback=downloaded, help="Embed each pair's second image with this model, such as a teacher."
    ),
]


@dataclass(frozen=True, kw_only=True)
class EvaluationFlags(EmbeddingFlags):
    """The options of every protocol."""

    save: Annotated[
        Path | None, typer.Option(help="Write the results to this .json file, for `svface report`.")
    ] = None
    overwrite: Overwrite = False
    nproc: Nproc = 1
    as_json: AsJson = False

    def evaluation(self, model: Path, images: Path | None, **more: Any) -> Evaluation:
        return Evaluation(
            model,
            images,
            not self.no_flip,
            save=self.save,
            overwrite=self.overwrite,
            overrides=self.overrides,
            precision=self.precision,
            **more,
        )


@dataclass(frozen=True, kw_only=True)
class BenchmarkFlags(EvaluationFlags):
    """The options of a protocol on a public benchmark's crops."""

    cache: Annotated[
        bool, typer.Option(help="Cache the embeddings for the next evaluation of this model.")
    ] = True

    def evaluation(self, model: Path, images: Path | None, **more: Any) -> Evaluation:
        return super().evaluation(model, images, cache=self.cache, **more)


@dataclass(frozen=True, kw_only=True)
class ComparisonFlags(EvaluationFlags):
    """The options of a protocol that can compare its model with an older one."""

    baseline: Annotated[
        Path | None, typer.Option(callback=downloaded, help="An older model to compare with, pair by pair.")
    ] = None
    fail_if: Annotated[
        Literal["worse", "not-better"] | None, typer.Option(help="Exit with 1 on this verdict, as for CI.")
    ] = None
    baseline_mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Its --mean.")] = None
    baseline_std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Its --std.")] = None
    baseline_bgr: Annotated[
        bool | None, typer.Option("--baseline-bgr/--baseline-rgb", help="Its channel order.")
    ] = None
    pictures: Annotated[
        bool,
        typer.Option("--pictures", help="Keep pictures of the worst pairs, and of those that got worse."),
    ] = False

    def evaluation(self, model: Path, images: Path | None, **more: Any) -> Evaluation:
        try:
            overrides = Overrides.parse(self.baseline_mean, self.baseline_std, self.baseline_bgr)
        except InputError as error:
            raise InputError(f"--baseline{str(error)[1:]}") from None
        if not self.baseline and (overrides or self.fail_if):
            raise InputError("--baseline: is not given, but a flag for it is. Name the older model.")
        return super().evaluation(
            model,
            images,
            baseline=self.baseline,
            baseline_overrides=overrides,
            pictures=self.pictures,
            **more,
        )

    def fails(self, figures: Mapping[str, Any]) -> bool:
        failing = {None: (), "worse": ("worse",), "not-better": ("worse", "same")}[self.fail_if]
        return figures.get("baseline", {}).get("verdict") in failing


@dataclass(frozen=True, kw_only=True)
class PairFlags(ComparisonFlags, BenchmarkFlags):
    """The options of `eval pairs`."""


@dataclass(frozen=True, kw_only=True)
class VerifyFlags(ComparisonFlags, RecognizerFlags):
    """The options of `eval verify`, which also takes photos."""


@app.command()
def verify(
    model: Model,
    people: Annotated[
        Path, typer.Argument(help="One folder per person, a data set, or a list of paths and people.")
    ],
    far: Far = None,
    groups: Groups = None,
    store_thresholds: Annotated[
        bool, typer.Option("--store-thresholds", help="Write the thresholds into the model's file.")
    ] = False,
    gallery_model: GalleryModel = None,
    images: Images = None,
    person_depth: PersonDepth = None,
    *,
    flags: VerifyFlags,
) -> None:
    """Thresholds and error rates by group, from all pairs of your own labelled photos or crops."""
    asked = flags.evaluation(model, images, cache=False, gallery_model=gallery_model, groups=groups, far=far)
    _evaluate("verify", asked, flags, Verifying(people, flags.finder, person_depth, store_thresholds))


@app.command()
def pairs(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A verification .bin, a pair list, or CFP's or RFW's folder.")],
    images: Crops = None,
    far: Far = None,
    groups: Groups = None,
    gallery_model: GalleryModel = None,
    *,
    flags: PairFlags,
) -> None:
    """Pair accuracy over folds, as on LFW, CFP, AgeDB, CALFW, CPLFW, RFW and BFW."""
    asked = flags.evaluation(model, images, gallery_model=gallery_model, groups=groups, far=far)
    _evaluate("pairs", asked, flags, file)


@app.command()
def blufr(
    model: Model,
    file: Annotated[Path, typer.Argument(help="BLUFR's blufr_lfw_config.mat.")],
    images: Crops = None,
    *,
    flags: BenchmarkFlags,
) -> None:
    """Verification and open-set identification over all of LFW, in BLUFR's ten trials."""
    _evaluate("blufr", flags.evaluation(model, images), flags, file)


@app.command()
def megaface(
    model: Model,
    probes: Annotated[Path, typer.Argument(help="FaceScrub's list: JSON, or one `person/image` per row.")],
    distractors: Distractors,
    images: Crops = None,
    distractor_images: DistractorCrops = None,
    probe_noise: Annotated[Path | None, typer.Option(help="A list of mislabelled probes.")] = None,
    distractor_noise: Annotated[Path | None, typer.Option(help="A list of distractors to leave out.")] = None,
    *,
    flags: BenchmarkFlags,
) -> None:
    """Rank-k identification among distractors, and TAR at FAR 1e-6."""
    lists = probes, distractors, distractor_images, probe_noise, distractor_noise
    _evaluate("megaface", flags.evaluation(model, images), flags, *lists)


@app.command()
def trillion(
    model: Model,
    labelled: Annotated[
        Path, typer.Argument(help="A list of paths and people, or one `person/image` per row.")
    ],
    distractors: Distractors,
    images: Crops = None,
    distractor_images: DistractorCrops = None,
    *,
    flags: BenchmarkFlags,
) -> None:
    """Identification at FAR 1e-3 and verification at 1e-9, in the style of Trillion Pairs, on your lists."""
    lists = labelled, distractors, distractor_images
    _evaluate("trillion", flags.evaluation(model, images), flags, *lists)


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
    *,
    flags: BenchmarkFlags,
) -> None:
    """1:1 verification of templates on IJB-B or IJB-C."""
    choices = folder, lengths, detector_score, rule
    _evaluate("ijb", flags.evaluation(model, images), flags, *choices)


def _evaluate(protocol: str, evaluation: Evaluation, flags: EvaluationFlags, *arguments: object) -> None:
    models = [model for model in (evaluation.model, evaluation.gallery_model, evaluation.baseline) if model]
    inputs = [
        *models,
        arguments[0].people if isinstance(arguments[0], Verifying) else cast(Path, arguments[0]),
    ]
    refuse_missing(inputs)
    work = partial(entry_points.evaluate, protocol, evaluation, arguments)
    with stdout_kept_clean():
        found = launch(
            work, flags.nproc, needs_torch=may_have_gpu() and not all(map(_is_few_embeddings, models))
        )
    counts = {key: found["curves"][key] for key in ("genuine_pairs", "impostor_pairs")}
    show(
        {**counts, "tar_at_far": found["curves"]["points"], **found["figures"]},
        flags.as_json,
        *result_lines(found),
    )
    # If another rank failed first, a launcher would kill rank 0 before it has printed.
    if isinstance(flags, ComparisonFlags) and flags.fails(found["figures"]) and own_rank() == 0:
        raise typer.Exit(1)


def _is_few_embeddings(model: Path) -> bool:
    """Return whether a model is a file of saved embeddings that takes seconds at most to score."""
    try:
        return model.suffix.lower() == ".npz" and model.stat().st_size <= FEW_EMBEDDINGS_BYTES
    except OSError:
        return False


def result_lines(found: dict[str, Any]) -> Iterator[str]:
    curves, figures = found["curves"], found["figures"]
    yield from (f"{title} {_rate(value)}" for title, value in found["headlines"].items())
    yield from found["notes"]
    yield f"{curves['genuine_pairs']:,} genuine and {curves['impostor_pairs']:,} impostor pairs"
    yield from map(_point, wording.main_points(curves["points"], figures.get("far")))
    if groups := found["groups"]:
        yield f"\n{wording.groups_heading(groups)}"
        yield table(wording.GROUP_TITLES, wording.group_rows(groups))
        yield from wording.disparities(groups)
    if baseline := found["baseline"]:
        yield f"\n{wording.verdict(baseline)}"
        yield table(wording.BASELINE_TITLES, wording.baseline_rows(baseline))
        yield from wording.baseline_notes(baseline)
    if files := figures.get("stored_in"):
        yield f"Stored the thresholds in {' and '.join(files)}"


def _rate(value: float | None) -> str:
    return "cannot be measured with so few impostor pairs" if value is None else f"{value:.4f}"


def _point(point: Mapping[str, Any]) -> str:
    if point["tar"] is None:
        return f"TAR at FAR {point['far']:g}: too few impostors"
    far = f"{point['achieved_far']:.3g}{wording.between(point['far_interval'], '.2g')}"
    tar = f"{point['tar']:.4f}{wording.between(point['tar_interval'], '.3f')}"
    return f"TAR at FAR {point['far']:g}: {tar} (threshold {point['threshold']:.4f}, FAR {far})"
