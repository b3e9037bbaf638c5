"""The `svface clean` command."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.prepare.clean.options import STEPS, CleanOptions
from ...pipelines.runtime.files import expand_user
from ..distributed.launch import may_have_gpu
from ..entry_points import on_ranks
from .early_errors import refuse_missing
from .model_options import EmbeddingFlags
from .options import Images, Model, Nproc, PersonDepth
from .output import Printout, table

DECISIONS = {
    "outlier": "dropped as outliers",
    "relabelled": "moved to another label",
    "separated": "made an identity of their own",
    "duplicate": "dropped as copies",
    "merged": "in labels that were merged",
    "not_merged": "in labels that are like another, and were kept apart: review them",
    "overlap": "dropped as in a benchmark",
    "near_overlap": "like a benchmark's person, and kept: review them",
    "poor": "kept unjudged: too poor to recognise",
    "unreadable": "dropped as unreadable",
}


def _threshold(text: str) -> Any:
    return typer.Option(metavar="COSINE", help=text, rich_help_panel="Thresholds, by default from the data")


def clean(
    context: typer.Context,
    model: Model,
    data: Annotated[
        Path, typer.Argument(help="A training set or a list of aligned crops. It is never changed.")
    ],
    out: Annotated[
        Path, typer.Argument(help="A new folder; or one to resume, or to apply its edited decisions.")
    ],
    add: Annotated[
        list[Path] | None, typer.Option(help="A further set, whose people are joined by face. Repeatable.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Clean OUT again after its sets changed. It embeds what is new.")
    ] = False,
    against: Annotated[
        list[Path] | None,
        typer.Option(help="Drop the people of this benchmark: crops, a data set or a .bin. Repeatable."),
    ] = None,
    outlier_threshold: Annotated[
        float | None, _threshold("Below it, an image does not match its label. -1 is off.")
    ] = None,
    relabel_threshold: Annotated[
        float | None, _threshold("Above it, an outlier moves to another label. 2 is off.")
    ] = None,
    merge_threshold: Annotated[
        float | None, _threshold("Above it, two labels are one person. 2 is off.")
    ] = None,
    duplicate_threshold: Annotated[
        float | None, _threshold("Above it, similar pictures are copies. 2 is off.")
    ] = None,
    overlap_threshold: Annotated[
        float | None, _threshold("Above it, a label is a benchmark's person.")
    ] = None,
    images: Images = None,
    person_depth: PersonDepth = None,
    *,
    flags: EmbeddingFlags,
    nproc: Nproc = 1,
) -> Printout:
    """Mend wrong labels, drop copies, merge split people and remove benchmark overlap, into a new set."""
    options = clean_options(context.params)
    inputs = options.model, *options.sets, *options.against
    refuse_missing(inputs, options.out)
    from ...pipelines.prepare.clean.run import clean

    result = on_ranks(partial(clean, options), nproc, needs_torch=may_have_gpu())
    return Printout(result, *cleaning_lines(result), kept=True)


def clean_options(arguments: Mapping[str, Any]) -> CleanOptions:
    flags = EmbeddingFlags.of(arguments)
    given = {step: arguments[f"{step}_threshold"] for step in STEPS}
    return CleanOptions(
        model=expand_user(arguments["model"]),
        data=expand_user(arguments["data"]),
        out=expand_user(arguments["out"]),
        against=tuple(map(expand_user, arguments["against"] or ())),
        thresholds={step: value for step, value in given.items() if value is not None},
        person_depth=arguments["person_depth"],
        images=arguments["images"] and expand_user(arguments["images"]),
        flip=flags.flip,
        overrides=flags.overrides,
        precision=flags.precision,
        add=tuple(map(expand_user, arguments["add"] or ())),
        update=arguments["update"],
    )


def cleaning_lines(result: Mapping[str, Any]) -> list[str]:
    def row(step: str, cosine: float | None, far: float | None, given: bool) -> list[str]:
        if cosine is None:
            return [step, "off", ""]
        return [step + " (given)" * given, f"{cosine:.3f}", "unknown" if far is None else f"{far:.1e}"]

    rows = [row(step, **threshold) for step, threshold in result["thresholds"].items()]
    decided = [f"  {n:,} {text}" for kind, text in DECISIONS.items() if (n := result["decided"].get(kind))]
    return [
        table(["threshold", "cosine", "false-accept rate (estimated)"], rows),
        f"Of {result['source_images']:,} images of {result['source_identities']:,} identities:",
        *(decided or ["  none needs a change"]),
        f"Wrote {result['images']:,} images of {result['identities']:,} identities"
        + ", by your edited decisions" * result["is_edited"],
        f"Check the decisions by eye: {result['review']}",
        f"To overrule some, edit {result['decisions']} and run the same command again.",
    ]
