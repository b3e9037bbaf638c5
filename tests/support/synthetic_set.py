"""A training set of synthetic crops, with pairs of other people."""

import numpy as np

from svface.pipelines.data.formats.bin_file import write_bin
from svface.pipelines.data.formats.recordio import write_recordio
from svface.pipelines.data.photos.images import encode_jpeg
from svface.pipelines.data.synthetic_faces import Person
from svface.pipelines.data.synthetic_photos import render_crop


def write_synthetic(out, *, people, images_each, pairs, seed=0):
    """Write the RecordIO set `out/train`, and `out/synthetic.bin`."""
    rng, same = np.random.default_rng(seed), [pair % 2 == 0 for pair in range(pairs)]

    def shoot(person):
        return encode_jpeg(render_crop(person, rng)[0])

    trained = enumerate(Person(rng) for _ in range(people))
    write_recordio(out / "train", ((label, shoot(who)) for label, who in trained for _ in range(images_each)))
    images = []
    for genuine in same:
        person = Person(rng)
        images += [shoot(person), shoot(person if genuine else Person(rng))]
    write_bin(out / "synthetic.bin", images, same)
    return out / "train", out / "synthetic.bin"
