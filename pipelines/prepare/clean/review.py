"""review.html: the thresholds on their score distributions, and pictures of each kind of decision."""

import base64
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.photos.images import CorruptImage, decode_image, encode_jpeg, resize
from ...report import charts
from ...report.page import START, STYLE
from .decisions import MATCH_IS_IN_BENCHMARK, OF_WHOLE_LABELS, Decisions, Kind
from .images import Benchmarks, ImageSet
from .thresholds import StepThreshold

DOUBTFUL, OTHERS, SIDE = 20, 10, 96
MORE_STYLE = """
.pairs { grid-template-columns: repeat(auto-fill, 12.25rem) } .pairs img { margin-right: 2px }
.warning { background: #fff3cd; padding: .5rem 1rem }
"""


class Section(NamedTuple):
    title: str
    step: str
    """Whose threshold decided."""
    right_picture: str


SECTIONS = {
    Kind.MERGED: Section(
        "Labels merged as one person", "merge", "a typical image of the label that it joins"
    ),
    Kind.NOT_MERGED: Section("Similar labels, kept apart", "merge", "a typical image of the other label"),
    Kind.OVERLAP: Section("Dropped: also in a benchmark", "overlap", "the match in the benchmark"),
    Kind.NEAR_OVERLAP: Section(
        "Similar to a benchmark's person, and kept", "overlap", "the match in the benchmark"
    ),
    Kind.RELABELLED: Section("Moved to another label", "relabel", "a typical image of the new label"),
    Kind.OUTLIER: Section(
        "Dropped: does not match its label", "outlier", "a typical image of its label, if it has one"
    ),
    Kind.SEPARATED: Section("Made an identity of its own", "outlier", "the image that keeps the label"),
    Kind.DUPLICATE: Section("Dropped: a copy", "duplicate", "the copy that was preferred"),
    Kind.UNREADABLE: Section("Dropped: unreadable", "", ""),
}


def write_review(file: Path, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> None:
    counts = np.bincount(decisions.rows["kind"], minlength=len(Kind))
    kinds = [kind for kind in SECTIONS if counts[kind]]
    title = f"cleaning {escape(images.path.name)}"
    parts = [
        f'{START}{title}</title>\n<meta name="viewport" content="width=device-width">',
        f"<style>{STYLE}{MORE_STYLE}</style><h1>Review of {title}</h1>",
        *(f'<p class="warning">{escape(warning)}' for warning in decisions.warnings),
        "<p>These are the model's decisions. To overrule one, edit its row in decisions.csv and run the same "
        "command again. This page does not follow your edits.<table><tr><th>Decision<th>Images",
        *(f'<tr><td><a href="#{kind.name}">{SECTIONS[kind].title}</a><td>{counts[kind]:,}' for kind in kinds),
        f'<tr><td>Left as they are<td>{counts[Kind.NONE]:,}</table><h2>Thresholds</h2><div class="grid">',
        *(_distribution(step, threshold) for step, threshold in decisions.thresholds.items()),
        "</div>",
        *(_section(kind, decisions, images, benchmarks) for kind in kinds),
        "</html>\n",
    ]
    file.write_text("\n".join(parts), encoding="utf-8", errors="replace", newline="\n")


def _distribution(step: str, threshold: StepThreshold) -> str:
    legend = "".join(
        f'<small><i style="background: {charts.colour(number)}"></i>{title}</small>'
        for number, title in enumerate(threshold.histograms)
    )
    drawing = charts.with_threshold(list(threshold.histograms.values()), threshold.value)
    value, _, rest = str(threshold).partition(", ")
    return (
        f"<figure><figcaption>--{step}-threshold<b>{value}</b>{rest}</figcaption>{drawing}{legend}</figure>"
    )


def _section(kind: Kind, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> str:
    section, positions = SECTIONS[kind], np.flatnonzero(decisions.rows["kind"] == kind)
    unit = "images"
    if kind in OF_WHOLE_LABELS:
        labels = images.labels[positions]
        positions = positions[np.lexsort((positions != decisions.typical[labels], labels))]
        positions, unit = positions[np.unique(labels, return_index=True)[1]], "labels"
    if section.step:
        gaps = np.abs(decisions.rows["score"][positions] - decisions.thresholds[section.step].value)
        positions = positions[np.nan_to_num(gaps).argsort(kind="stable")]
    rest = positions[DOUBTFUL:]
    groups = {
        "Nearest to the threshold first": positions[:DOUBTFUL],
        "A spread of the others": rest[np.linspace(0, len(rest) - 1, min(OTHERS, len(rest))).astype(int)],
    }
    about = f" On the right is {section.right_picture}." if section.right_picture else ""
    parts = [f'<h2 id="{kind.name}">{section.title}</h2><p>{unit.capitalize()}: {len(positions):,}.{about}']
    for title, chosen in groups.items():
        figures = "".join(_decision(position, decisions, images, benchmarks) for position in chosen.tolist())
        parts += [f'<h3>{title}</h3><div class="pairs">{figures}</div>'] * bool(figures)
    return "".join(parts)


def _decision(position: int, decisions: Decisions, images: ImageSet, benchmarks: Benchmarks) -> str:
    def name(at: int) -> str:
        image, identity = images.name(at), images.identity(at)
        return image if image.startswith(f"{identity}/") else f"{image} of {identity}"

    kind, _, match, score = decisions.rows[position].item()
    pictures, names = _picture(images, position), [name(position)]
    if match >= 0:
        in_benchmark = kind in MATCH_IS_IN_BENCHMARK
        pictures += _picture(benchmarks if in_benchmark else images, match)
        names.append(benchmarks.name(match) if in_benchmark else name(match))
    caption = ("" if np.isnan(score) else f"{score:.3f}") + "".join(
        f"<small>{escape(n)}</small>" for n in names
    )
    return f"<figure>{pictures}<figcaption>{caption}</figcaption></figure>"


def _picture(images: ImageSet | Benchmarks, index: int) -> str:
    try:
        jpeg = encode_jpeg(resize(decode_image(images.read(index)), SIDE))
    except CorruptImage as cause:
        return f"<small>{escape(str(cause))}</small>"
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
