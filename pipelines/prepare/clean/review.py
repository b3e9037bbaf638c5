"""review.html: the thresholds on their score distributions, and pictures of each kind of decision."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.photos.image_set import ImageSet
from ...data.photos.images import CorruptImage, decode_image, inline_jpeg, resize
from ...report.rendering import write_page
from .decisions import MATCH_IS_IN_BENCHMARK, OF_WHOLE_LABELS, Decisions, Kind
from .images import Benchmarks

DOUBTFUL, OTHERS, SIDE = 20, 10, 96
TEMPLATE = Path(__file__).with_suffix(".html")


class Wording(NamedTuple):
    """How the page describes one kind of decision."""

    title: str
    step: str
    """Whose threshold decided."""
    right_picture: str


WORDINGS = {
    Kind.MERGED: Wording(
        "Labels merged as one person", "merge", "a typical image of the label that it joins"
    ),
    Kind.NOT_MERGED: Wording("Similar labels, kept apart", "merge", "a typical image of the other label"),
    Kind.OVERLAP: Wording("Dropped: also in a benchmark", "overlap", "the match in the benchmark"),
    Kind.NEAR_OVERLAP: Wording(
        "Similar to a benchmark's person, and kept", "overlap", "the match in the benchmark"
    ),
    Kind.RELABELLED: Wording("Moved to another label", "relabel", "a typical image of the new label"),
    Kind.OUTLIER: Wording(
        "Dropped: does not match its label", "outlier", "a typical image of its label, if it has one"
    ),
    Kind.SEPARATED: Wording("Made an identity of its own", "outlier", "the image that keeps the label"),
    Kind.DUPLICATE: Wording("Dropped: a copy", "duplicate", "the copy that was preferred"),
    Kind.UNREADABLE: Wording("Dropped: unreadable", "", ""),
    Kind.POOR: Wording("Too poor to judge, and kept", "", ""),
}


class _Picture(NamedTuple):
    name: str
    jpeg: str = ""
    """In base64. It is empty if the image cannot be read."""
    fault: str = ""


class _Example(NamedTuple):
    """One decision: its image, and the match that it rests on if there is one."""

    pictures: list[_Picture]
    score: float | None


class _Section(NamedTuple):
    """All decisions of one kind."""

    kind: Kind
    wording: Wording
    images: int
    unit: str
    cases: int
    doubtful: list[_Example]
    others: list[_Example]


def write_review(file: Path, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> None:
    counts = np.bincount(decisions.rows["kind"], minlength=len(Kind)).tolist()
    sections = [_section(kind, decisions, images, benchmarks) for kind in WORDINGS if counts[kind]]
    write_page(
        file,
        TEMPLATE,
        name=images.path.name,
        decisions=decisions,
        sections=sections,
        unchanged=counts[Kind.NONE],
    )


def _section(kind: Kind, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> _Section:
    wording, positions = WORDINGS[kind], np.flatnonzero(decisions.rows["kind"] == kind)
    count, unit = len(positions), "Images"
    if kind in OF_WHOLE_LABELS:
        labels = images.labels[positions]
        positions = positions[np.lexsort((positions != decisions.typical[labels], labels))]
        positions, unit = positions[np.unique(labels, return_index=True)[1]], "Labels"
    if wording.step:
        gaps = np.abs(decisions.rows["score"][positions] - decisions.thresholds[wording.step].value)
        positions = positions[np.nan_to_num(gaps).argsort(kind="stable")]
    rest = positions[DOUBTFUL:]
    spread = rest[np.linspace(0, len(rest) - 1, min(OTHERS, len(rest))).astype(int)]
    doubtful, others = (
        [_example(position, decisions, images, benchmarks) for position in chosen.tolist()]
        for chosen in (positions[:DOUBTFUL], spread)
    )
    return _Section(kind, wording, count, unit, len(positions), doubtful, others)


def _example(position: int, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> _Example:
    def name(at: int) -> str:
        image, identity = images.name(at), images.people[images.labels[at]]
        return image if image.startswith(f"{identity}/") else f"{image} of {identity}"

    kind, _, match, score = decisions.rows[position].item()
    pictures = [_picture(images, position, name(position))]
    if match >= 0 and kind in MATCH_IS_IN_BENCHMARK:
        pictures.append(_picture(benchmarks, match, benchmarks.name(match)))
    elif match >= 0:
        pictures.append(_picture(images, match, name(match)))
    return _Example(pictures, None if np.isnan(score) else score)


def _picture(images: ImageSet | Benchmarks, index: int, name: str) -> _Picture:
    try:
        return _Picture(name, inline_jpeg(resize(decode_image(images.read(index)), SIDE)))
    except CorruptImage as cause:
        return _Picture(name, fault=str(cause))
