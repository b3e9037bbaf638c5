"""Small generated data sets. The RecordIO here is written without svface, so it can check svface."""

import io
import struct

import numpy as np
from PIL import Image

MAGIC = bytes.fromhex("0a23d7ce")


def picture(person, shot=0, side=32):
    """A smooth RGB pattern that is the person's own, with a little that is the shot's own."""
    pattern = np.random.default_rng([person]).uniform(30, 225, (4, 4, 3))
    pattern += np.random.default_rng([person, shot, 1]).uniform(-25, 25, (4, 4, 3))
    return np.array(Image.fromarray(pattern.astype(np.uint8)).resize((side, side), Image.Resampling.BICUBIC))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(image).save(file, format, **options)
    return file.getvalue()


def face_records(people=4, shots=3, side=32, format="JPEG"):
    """(label, image file) pairs, grouped by person."""
    return [(p, encode(picture(p, shot, side), format)) for p in range(people) for shot in range(shots)]


def people_folder(folder, people=4, shots=3, side=32):
    """Write person_000/0.jpg and so on, and return the folder."""
    for number, (person, file) in enumerate(face_records(people, shots, side)):
        path = folder / f"person_{person:03}" / f"{number % shots}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file)
    return folder


def recordio_set(folder, people=4, shots=3, side=32):
    """Write insightface's classic layout, with its metadata records, and return the folder."""
    images = face_records(people, shots, side)
    first_range = len(images) + 1
    header = [first_range, first_range + people], b""
    ranges = [([1 + p * shots, 1 + (p + 1) * shots], b"") for p in range(people)]
    keys = [*range(1, first_range), 0, *range(first_range, first_range + people)]
    return write_records(folder, [*images, header, *ranges], keys)


def write_records(folder, records, keys=None):
    """Write any (label or list of labels, bytes) pairs, sound or not, and return the folder."""
    rec, lines = bytearray(), []
    for key, (label, image) in zip(keys or range(len(records)), records, strict=True):
        labels = label if isinstance(label, list) else []
        body = (
            struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0 if labels else label, key, 0, *labels) + image
        )
        cuts = [at for at in range(0, len(body), 4) if body[at : at + 4] == MAGIC]
        lines.append(f"{key}\t{len(rec)}\n")
        for before, end in zip([-4, *cuts], [*cuts, len(body)], strict=True):
            kind = 0 if not cuts else 1 if before < 0 else 3 if end == len(body) else 2
            part = body[before + 4 : end]
            rec += MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.rec").write_bytes(rec)
    (folder / "train.idx").write_text("".join(lines))
    return folder
