"""What rank 0 writes once all parts are done: the skipped photos, the names and the contact sheet."""

import csv
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from ..data.aligned import Manifest, part_file
from ..data.images import decode_image, encode_jpeg
from ..data.recordio import NAMES_FILE, parse_record, write_names
from ..runtime.errors import InputError
from ..runtime.files import atomic
from .parts import Receipt, receipt_file, stretches
from .plan import Plan

SKIPPED_FILE, SHEET_FILE = "skipped.csv", "contact-sheet.jpg"
SHEET_COLUMNS, CAPTION_HEIGHT = 12, 16
FORMULA_STARTS = tuple("=+-@\t\r")


class NoFaces(InputError):
    """No photo gave a crop, so there is nothing to keep."""


def summarise(out: Path, plan: Plan, recipe: dict[str, str], side: int) -> Manifest:
    sizes, reasons, samples = [], Counter[str](), dict[int, bytes]()
    identities, last_label, first_skip = 0, -1, ""
    with (
        atomic(out / SKIPPED_FILE) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["path", "reason", "detail"])
        for part in range(len(stretches(plan.size))):
            receipt = Receipt.model_validate_json(receipt_file(out, part).read_bytes())
            sizes.append(receipt.size)
            identities += sum(label > last_label for label in receipt.labels)  # a person can span parts
            last_label = max([last_label, *receipt.labels])
            samples = dict(_records(part_file(out, part), receipt.samples)) | samples
            for number, reason, detail in receipt.skipped:
                path = os.fsdecode(next(plan.photos(range(number, number + 1))).path)
                # A spreadsheet would run such a name as a formula. This way it is still the same path.
                table.writerow([f"./{path}" if path.startswith(FORMULA_STARTS) else path, reason, detail])
                reasons[reason] += 1
                first_skip = first_skip or f"{path}: {detail}"
        if not identities:
            counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.items())
            raise NoFaces(
                f"No photo gave a crop ({counts}), so nothing was written. The first is {first_skip}. "
                "Check the photos, with `svface detect --draw` for one."
            )
    with atomic(out / NAMES_FILE) as draft:
        write_names(draft, plan.names())
    with atomic(out / SHEET_FILE) as draft:
        draft.write_bytes(encode_jpeg(_sheet([samples[place] for place in sorted(samples)], plan, side)))
    return Manifest(
        images=plan.size - reasons.total(), identities=identities, skipped=reasons, part_sizes=sizes,
        recipe=recipe, plan=plan.digest(),
    )  # fmt: skip


def _records(file: Path, samples: list[tuple[int, int, int]]) -> Iterator[tuple[int, bytes]]:
    with file.open("rb") as records:
        for place, start, end in samples:
            yield place, os.pread(records.fileno(), end - start, start)


def _sheet(records: list[bytes], plan: Plan, side: int) -> np.ndarray:
    height, columns = side + CAPTION_HEIGHT, min(len(records), SHEET_COLUMNS)
    sheet = np.full((-(-len(records) // columns) * height, columns * side, 3), 255, np.uint8)
    for index, record in enumerate(records):
        label, image, _ = parse_record(record)
        cell = np.full((height, side, 3), 255, np.uint8)
        cell[:side] = decode_image(image or b"")
        name = plan.name(int(label)).encode(errors="replace").decode()
        cv2.putText(cell, name, (2, height - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (0, 0, 0), 1, cv2.LINE_AA)
        row, column = divmod(index, columns)
        sheet[row * height : (row + 1) * height, column * side : (column + 1) * side] = cell
    return sheet
