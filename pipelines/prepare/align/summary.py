"""What rank 0 writes once all parts are done: the tables of photos, the names and the contact sheet."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from ...data.formats.aligned import (
    SHEET_FILE,
    SKIPPED_FILE,
    SOURCES_FILE,
    AlignedManifest,
    new_table,
    part_file,
    path_cell,
)
from ...data.formats.recordio import NAMES_FILE, parse_record, write_names
from ...data.formats.stamps import PHOTO_STAMP, STAMPS_FILE
from ...data.photos.images import check_header, decode_image, encode_jpeg
from ...runtime.errors import InputError
from ...runtime.files import atomic
from .parts import Receipt, part_ranges, receipt_file
from .plan import AlignmentPlan

SHEET_COLUMNS, CAPTION_HEIGHT = 12, 16


class NoFaces(InputError):
    """No photo gave a crop, so there is nothing to keep."""


def summarise(out: Path, plan: AlignmentPlan, recipe: dict[str, str]) -> AlignedManifest:
    sizes, reasons, samples = [], Counter[str](), dict[int, bytes]()
    images = identities = turned = doubtful = 0
    last_label, first_skip = -1, ""
    with (
        new_table(out / SKIPPED_FILE, "path", "reason", "detail") as add_skipped,
        new_table(out / SOURCES_FILE, "record", "path", "turn", "doubtful") as add_source,
        atomic(out / STAMPS_FILE) as stamps_draft,
        stamps_draft.open("wb") as stamps,
    ):
        header = {"descr": PHOTO_STAMP.descr, "fortran_order": False, "shape": (plan.size,)}
        np.lib.format.write_array_header_1_0(stamps, header)
        for part, numbers in enumerate(part_ranges(plan.size)):
            receipt = Receipt.model_validate_json(receipt_file(out, part).read_bytes())
            sizes.append(receipt.size)
            # The receipts of an earlier release have none.
            stamps.write(bytes.fromhex("".join(receipt.stamps)) or np.zeros(len(numbers), PHOTO_STAMP).data)
            identities += sum(label > last_label for label in receipt.labels)  # an identity can span parts
            last_label = max([last_label, *receipt.labels])
            samples = dict(_records(part_file(out, part), receipt.samples)) | samples
            turned, doubtful = turned + len(receipt.turned), doubtful + len(receipt.doubtful)
            doubts = set(receipt.doubtful)
            skipped = {number: (reason, detail) for number, reason, detail in receipt.skipped}
            for photo in plan.photos(numbers):
                path = os.fsdecode(photo.path)
                if photo.number not in skipped:
                    turn = receipt.turned.get(photo.number, 0)
                    add_source([images, path_cell(path), turn, int(photo.number in doubts)])
                    images += 1
                    continue
                reason, detail = skipped[photo.number]
                add_skipped([path_cell(path), reason, detail])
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
        records = (parse_record(samples[place]) for place in sorted(samples))
        draft.write_bytes(contact_sheet([(plan.name(int(label)), crop or b"") for label, crop, _ in records]))
    return AlignedManifest(
        images=images, identities=identities, skipped=reasons, turned=turned, doubtful=doubtful,
        part_sizes=sizes, recipe=recipe, plan=plan.digest(),
    )  # fmt: skip


def _records(file: Path, samples: list[tuple[int, int, int]]) -> Iterator[tuple[int, bytes]]:
    with file.open("rb") as records:
        for place, start, end in samples:
            yield place, os.pread(records.fileno(), end - start, start)


def contact_sheet(crops: Sequence[tuple[str, bytes]]) -> bytes:
    """Return a JPEG that shows each crop above its person's name."""
    side = check_header(crops[0][1])[0]
    height, columns = side + CAPTION_HEIGHT, min(len(crops), SHEET_COLUMNS)
    sheet = np.full((-(-len(crops) // columns) * height, columns * side, 3), 255, np.uint8)
    for index, (person, crop) in enumerate(crops):
        cell = np.full((height, side, 3), 255, np.uint8)
        cell[:side] = decode_image(crop)
        name = person.encode(errors="replace").decode()
        cv2.putText(cell, name, (2, height - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (0, 0, 0), 1, cv2.LINE_AA)
        row, column = divmod(index, columns)
        sheet[row * height : (row + 1) * height, column * side : (column + 1) * side] = cell
    return encode_jpeg(sheet)
