"""What a model file says of itself, as the rows of a model card."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .metadata import ASSUMED_KEY, WEIGHTS_KEY, parse_provenance
from .thresholds import Thresholds

DIGITS_SHOWN = 16  # of a digest


def card_rows(
    dim: int, side: int, preprocessing: str, provenance: str, thresholds: Thresholds | None
) -> dict[str, str]:
    """Return a model card's rows by their titles."""
    rows = {
        "Input": f"aligned crops of {side} x {side} pixels; {preprocessing}",
        "Embedding": f"{dim} dimensions",
    }
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # another tool's text
        rows |= dict(_origin(parse_provenance(provenance)))
    rows.setdefault("Training", "not stated in the file")
    if thresholds:
        on, usual = thresholds.measured_on, thresholds.at(thresholds.far)
        chosen = f"cosine {usual.cosine:.4f} for FAR {usual.far:g}, among " if usual else ""
        origin = f"{on.data}, {on.images:,} images of {on.people:,} people"
        rows["Stored thresholds"] = f"{chosen}{len(thresholds.points)} measured on {origin}"
    return rows


def _origin(stated: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the rows that a provenance gives."""
    if "precision" in stated:
        yield "Precision", str(stated["precision"])
    if stated.get(ASSUMED_KEY):
        yield "Preprocessing", "assumed at the export, since the source did not state it"
    if "imported" in stated:
        yield "Imported from", f"{stated['imported']}, SHA-256 {stated['sha256']}"
    if "step" not in stated:
        return
    student = stated.get("distill")
    if student and "pretrained" not in stated:  # such a file does not say how the student began
        start = "from a teacher"
    elif stated.get("pretrained", not stated["from_scratch"]):
        start = "with a pretrained model"
    else:
        start = "from random weights and a teacher" if student else "from scratch"
    yield (
        "Training",
        f"{stated['step']:,} steps and {stated['samples']:,} samples, {start}, seed {stated['seed']}",
    )
    identities = f"{stated['identities']:,} identities" if stated["identities"] else "no labels"
    yield "Training data", f"{identities}, fingerprint {stated['data_fingerprint'][:DIGITS_SHOWN]}"
    for number, each in enumerate(stated.get("sets", []), 1):
        counts = f"{each['images']:,} images" + f" of {each['identities']:,} identities" * bool(
            stated["identities"]
        )
        yield f"Training set {number}", f"digest {each['digest'][:DIGITS_SHOWN]}, {counts}"
    for title, key in ("Weights", WEIGHTS_KEY), ("Parent", "parent"), ("Teacher", "teacher"):
        if key in stated:
            yield title, f"digest {stated[key][:DIGITS_SHOWN]}"
    if not (student and student["alone"]):
        loss = {key: stated["loss"][key] for key in ("margin", "m", "scale", "t")}
        yield "Loss", ", ".join(f"{key} {value}" for key, value in loss.items() if value is not None)
    if student:
        space = "in its embedding space" if stated["spaces"] else "in a space of its own"
        yield "Distillation", f"from a teacher, with weight {student['weight']:g}, {space}"
