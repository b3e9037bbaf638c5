"""The demo after training: the commands from a model to named faces, on the people whom it held out."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..data.formats.aligned import path_cell
from ..data.open_images import open_images
from ..data.photos.images import decode_image, encode_jpeg, read_image_file
from ..data.photos.names import plain_name
from ..prepare.align.options import AlignOptions
from ..runtime.files import atomic, make_folder
from .synthetic_sets import MIDDLE_TONE, skin_tone

SHOWN, PHOTO_SIDE = 4, 320


def deployment_commands(
    run: Path, alignment: AlignOptions, held_out: Path, synthetic: bool
) -> list[list[object]]:
    """Return the commands, and write the lists and photo that they need. The last person is a stranger."""
    folder, crops = held_out.with_name("deployed"), alignment.out
    wanted, photos = set(map(plain_name, held_out.read_text("utf-8").splitlines())), defaultdict(list)
    images = open_images(crops, people=True)
    for at in range(len(images)):
        if (person := images.person(at)) in wanted:
            photos[person].append(images.name(at))
    *known, stranger = photos
    make_folder(folder, [crops])
    tested = _table(folder / "test.csv", ((path, who) for who, own in photos.items() for path in own))
    enrolled = _table(folder / "enroll.csv", ((path, who) for who in known for path in photos[who][1:]))
    shown = [alignment.photos / photos[who][0] for who in (*known[: SHOWN - 1], stranger)]
    verify = [tested, "--images", crops, "--store-thresholds"]
    groups = []
    if synthetic:
        tones = ((who, "lighter" if skin_tone(who) > MIDDLE_TONE else "darker") for who in photos)
        groups = ["--groups", _table(folder / "skin-tone.csv", tones)]
    small, gallery, drawn = folder / "int8.onnx", folder / "gallery", folder / "named"
    commands: list[list[object]] = [
        ["clean", run, crops, folder / "cleaned", "--no-flip"],
        ["eval", "verify", run, *verify, *groups],
        ["report", run],
        ["export", run, small, "--precision", "int8", "--calibrate", crops, "--overwrite"],
        ["eval", "verify", small, *verify],
        ["enroll", small, enrolled, gallery, "--images", crops],
    ]
    if not all(path.is_file() for path in shown):  # they came from a list or from RecordIO
        return commands
    (drawn / "together.jpg").unlink(missing_ok=True)  # an earlier demo's
    return [
        *commands,
        ["identify", small, gallery, _side_by_side(shown, folder / "together.jpg"), "--draw", drawn],
    ]


def _table(file: Path, rows: Iterable[tuple[str, str]]) -> Path:
    with atomic(file) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as opened:
        csv.writer(opened).writerows((path_cell(first), second) for first, second in rows)
    return file


def _side_by_side(photos: Sequence[Path], file: Path) -> Path:
    opened = (Image.fromarray(decode_image(read_image_file(path))) for path in photos)
    squares = [np.asarray(ImageOps.pad(each, (PHOTO_SIDE, PHOTO_SIDE))) for each in opened]
    with atomic(file, photos) as draft:
        draft.write_bytes(encode_jpeg(np.hstack(squares)))
    return file
