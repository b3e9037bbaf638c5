"""The `svface eval` commands."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import typer

from ...pipelines.evaluate.benchmarks.options import Evaluation, Verifying
from ...pipelines.models.preprocessing import Overrides
from ...pipelines.report import wording
from ...pipelines.runtime.errors import InputError
from ..distributed.launch import may_have_gpu
from ..entry_points import evaluate, on_ranks
from .early_errors import refuse_missing
from .model_options import (
    EmbeddingFlags,
    RecognizerFlags,
    far_option,
)
from .options import Images, Nproc, Overwrite, PersonDepth, downloaded, new_app
from .output import Printout, table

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


@dataclass(frozen=True, kw_only=True)
class EvaluationFlags(EmbeddingFlags):
    """The options of every protocol."""

    save: Annotated[
        Path | None, typer.Option(help="Write the results to this .json file, for `svface report`.")
    ] = None
    overwrite: Overwrite = False
    nproc: Nproc = 1

    def evaluation(self, model: Path, images: Path | None) -> Evaluation:
        """Return the options, of which these flags give those that have the same name."""
        given = {
            each.name: getattr(self, each.name) for each in fields(Evaluation) if hasattr(self, each.name)
        }
        given.update(model=model, images=images)
        return Evaluation(**given)


@dataclass(frozen=True, kw_only=True)
class BenchmarkFlags(EvaluationFlags):
    """The options of a protocol on a public benchmark's crops."""

    cache: Annotated[
        bool, typer.Option(help="Cache the embeddings for the next evaluation of this model.")
    ] = True


@dataclass(frozen=True, kw_only=True)
class ComparisonFlags(EvaluationFlags):
    """The options of a protocol that can compare groups, and its model with an older one."""

    far: Annotated[
        float | None,
        far_option(
            "The false-accept rate to report at. By default 1e-3, or the lowest that the pairs resolve."
        ),
    ] = None
    groups: Annotated[Path | None, typer.Option(help="A list of people or paths, each with its group.")] = (
        None
    )
    gallery_model: Annotated[
        Path | None,
        typer.Option(
            callback=downloaded, help="Embed each pair's second image with this model, such as a teacher."
        ),
    ] = None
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

    @property
    def baseline_overrides(self) -> Overrides:
        try:
            overrides = Overrides.parse(self.baseline_mean, self.baseline_std, self.baseline_bgr)
        except InputError as error:
            raise InputError(f"--baseline{str(error)[1:]}") from None
        if not self.baseline and (overrides or self.fail_if):
            raise InputError("--baseline: is not given, but a flag for it is. Name the older model.")
        return overrides

    def fails(self, figures: Mapping[str, Any]) -> bool:
        failing = {None: (), "worse": ("worse",), "not-better": ("worse", "same")}[self.fail_if]
        return figures.get("baseline", {}).get("verdict") in failing


@dataclass(frozen=True, kw_only=True)
class PairFlags(ComparisonFlags, BenchmarkFlags):
    """The options of `eval pairs`."""


@dataclass(frozen=True, kw_only=True)
class VerifyFlags(ComparisonFlags, RecognizerFlags):
    """The options of `eval verify`, which also takes photos."""

    cache: ClassVar = False


@app.command()
def verify(
    model: Model,
    people: Annotated[
        Path, typer.Argument(help="One folder per person, a data set, or a list of paths and people.")
    ],
    store_thresholds: Annotated[
        bool, typer.Option("--store-thresholds", help="Write the thresholds into the model's file.")
    ] = False,
    images: Images = None,
    person_depth: PersonDepth = None,
    *,
    flags: VerifyFlags,
) -> Printout:
    """Thresholds and error rates by group, from all pairs of your own labelled photos or crops."""
    asked = Verifying(people, flags.finder, person_depth, store_thresholds)
    return _evaluate("verify", model, images, flags, asked)


@app.command()
def pairs(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A verification .bin, a pair list, or CFP's or RFW's folder.")],
    images: Crops = None,
    *,
    flags: PairFlags,
) -> Printout:
    """Pair accuracy over folds, as on LFW, CFP, AgeDB, CALFW, CPLFW, RFW and BFW."""
    return _evaluate("pairs", model, images, flags, file)


@app.command()
def blufr(
    model: Model,
    file: Annotated[Path, typer.Argument(help="BLUFR's blufr_lfw_config.mat.")],
    images: Crops = None,
    *,
    flags: BenchmarkFlags,
) -> Printout:
    """Verification and open-set identification over all of LFW, in BLUFR's ten trials."""
    return _evaluate("blufr", model, images, flags, file)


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
) -> Printout:
    """Rank-k identification among distractors, and TAR at FAR 1e-6."""
    lists = probes, distractors, distractor_images, probe_noise, distractor_noise
    return _evaluate("megaface", model, images, flags, *lists)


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
) -> Printout:
    """Identification at FAR 1e-3 and verification at 1e-9, in the style of Trillion Pairs, on your lists."""
    lists = labelled, distractors, distractor_images
    return _evaluate("trillion", model, images, flags, *lists)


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
) -> Printout:
    """1:1 verification of templates on IJB-B or IJB-C."""
    choices = folder, lengths, detector_score, rule
    return _evaluate("ijb", model, images, flags, *choices)


def _evaluate(
    protocol: str, model: Path, images: Path | None, flags: EvaluationFlags, *arguments: Any
) -> Printout:
    evaluation, first = flags.evaluation(model, images), arguments[0]
    models = list(filter(None, [model, evaluation.gallery_model, evaluation.baseline]))
    refuse_missing([*models, first.people if isinstance(first, Verifying) else first])
    work = partial(evaluate, protocol, evaluation, arguments)
    found = on_ranks(
        work, flags.nproc, needs_torch=may_have_gpu() and not all(map(_is_few_embeddings, models))
    )
    counts = {key: found["curves"][key] for key in ("genuine_pairs", "impostor_pairs")}
    result = {**counts, "tar_at_far": found["curves"]["points"], **found["figures"]}
    fails = isinstance(flags, ComparisonFlags) and flags.fails(found["figures"])
    return Printout(result, *result_lines(found), failure=typer.Exit(1) if fails else None)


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
