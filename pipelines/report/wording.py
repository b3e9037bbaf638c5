"""Rates and groups in words, as both the command and the report give them. It imports nothing heavy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

RATES = {"far": "false-accept rate", "frr": "false-reject rate"}
GROUP_TITLES = "group", "people", "images", "no face", "false accepts", "FAR", "false rejects", "FRR"
BASELINE_TITLES = "pairs", "baseline", "new", "difference", "verdict"
VERDICTS = {"better": "is better than", "worse": "is worse than", "same": "shows no real difference from"}


def between(interval: Sequence[float] | None, number_format: str) -> str:
    return f" [{interval[0]:{number_format}}, {interval[1]:{number_format}}]" if interval else ""


def main_points(points: Sequence[Mapping[str, Any]], chosen: float | None) -> list[Mapping[str, Any]]:
    """Return the points to show: with a chosen rate, only it and the powers of ten."""
    return [
        each
        for each in points
        if not chosen or each["far"] == chosen or f"{each['far']:e}".startswith("1.000")
    ]


def groups_heading(found: Mapping[str, Any]) -> str:
    """Return the heading of the table of groups. `found` is a dumped `Groups`, here and below."""
    return f"Groups at the shared threshold {found['threshold']:.4f}, for FAR {found['far']:g} on all pairs"


def group_rows(found: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, group in found["groups"].items():
        yield [
            name,
            *("-" if group[key] is None else f"{group[key]:,}" for key in ("people", "images", "no_face")),
            f"{group['false_accepts']:,} of {group['impostor_pairs']:,}",
            _rate(group, "far"),
            f"{group['false_rejects']:,} of {group['genuine_pairs']:,}",
            _rate(group, "frr"),
        ]


def disparities(found: Mapping[str, Any]) -> Iterator[str]:
    for rate, title in RATES.items():
        if not (gap := found["ratios"][rate]):
            yield f"Fewer than two groups are large enough to compare by their {title}."
        elif not found["groups"][gap["worst"]][rate]:
            yield f"The {title} is 0 in every group that is large enough to judge."
        else:
            size = f"{gap['ratio']:.3g} times that of" if gap["ratio"] else "against no error in"
            overlap = "lie apart" if gap["distinct"] else "overlap"
            yield f"{gap['worst']} has the worst {title}, {size} {gap['best']}. Their intervals {overlap}."


def verdict(found: Mapping[str, Any]) -> str:
    """Return the verdict as a sentence. `found` is a dumped `Comparison`, here and below."""
    return f"{found['title']}: the model {VERDICTS[found['overall']['verdict']]} {found['model']}"


def baseline_rows(found: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, each in [("all", found["overall"]), *found["groups"].items()]:
        yield [name, f"{each['old']:.4f}", f"{each['new']:.4f}", difference(each), each["verdict"]]


def difference(found: Mapping[str, Any]) -> str:
    return f"{found['difference']:+.4f}{between(found['interval'], '+.4f')}"


def baseline_notes(found: Mapping[str, Any]) -> list[str]:
    return [
        f"Pairs that got worse: {found['got_worse']:,}, and better: {found['got_better']:,}",
        *found["notes"],
    ]


def _rate(group: Mapping[str, Any], rate: str) -> str:
    if rate in group["too_small"]:
        return "too small to judge"
    return f"{group[rate]:.3g}{between(group[f'{rate}_interval'], '.2g')}"
