"""Generated photos with synthetic faces, and label files for them."""

import numpy as np

from support.datasets import encode
from svface.pipelines.data.synthetic_faces import Person, draw_face
from svface.pipelines.data.synthetic_photos import backdrop

# Where insightface puts the five landmarks of a 112x112 crop.
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
HEAD = np.array([16, 14, 96, 112])  # a synthetic face's box in the template


def scene(*faces, height=160, width=160, seed=0):
    """A photo with a face for each (x, y, scale) of its centre; and the faces' boxes and landmarks."""
    rng = np.random.default_rng(seed)
    photo, boxes, landmarks = backdrop(height, width, rng), [], []
    for x, y, scale in faces:
        shift = np.array([x - 56 * scale, y - 63 * scale])
        landmarks.append(draw_face(photo, Person(rng), np.column_stack([scale * np.eye(2), shift]), rng))
        boxes.append(HEAD * scale + np.tile(shift, 2))
    return photo, np.reshape(boxes, (-1, 4)), np.reshape(landmarks, (-1, 5, 2))


def labelled_photos(folder, count=12):
    """Write `images/` and RetinaFace's `label.txt`, and return the label file."""
    (folder / "images").mkdir(parents=True)
    rng, lines = np.random.default_rng(1), []
    for number in range(count):
        face = *rng.uniform(35, 61, 2), rng.uniform(0.3, 0.55)
        photo, (box,), (points,) = scene(face, height=96, width=96, seed=number)
        (folder / "images" / f"{number}.jpg").write_bytes(encode(photo, quality=95))
        row = *box[:2], *(box[2:] - box[:2]), *np.column_stack([points, np.zeros(5)]).ravel(), 1
        lines += [f"# {number}.jpg", " ".join(f"{value:.1f}" for value in row)]
    (folder / "label.txt").write_text("\n".join(lines))
    return folder / "label.txt"


def portraits(folder, names, shots=2):
    """Write one folder per identity, and beside it `landmarks.txt`. Return each path's landmarks."""
    marked = {}
    for seed, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for shot in range(shots):
            photo, _, (points,) = scene(
                (62 + shot % 5, 66, 0.7 + shot / 200), height=128, width=128, seed=seed
            )
            (folder / name / f"{shot}.jpg").write_bytes(encode(photo, quality=95))
            marked[f"{name}/{shot}.jpg"] = points.round(2)
    rows = ("\t".join([path, *map(str, points.ravel())]) for path, points in marked.items())
    folder.with_name("landmarks.txt").write_text("\n".join(rows), encoding="utf-8")
    return marked
