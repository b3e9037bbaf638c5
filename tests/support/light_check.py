"""scripts/install-check runs this in the light install, which has no pytest, on an ONNX model."""

import sys
import tempfile
from importlib.util import find_spec

import numpy as np
from PIL import Image

import svface
from svface.pipelines.data.synthetic_faces import Person, draw_face
from svface.pipelines.data.synthetic_photos import backdrop

assert not any(map(find_spec, ["torch", "deepspeed", "nvidia"]))
assert sys.prefix in svface.__file__

photos = []
for seed, name in enumerate(["first.png", "second.png"]):
    rng = np.random.default_rng(seed)
    pixels = backdrop(160, 160, rng)
    landmarks = draw_face(pixels, Person(rng), np.array([[1.0, 0, 24], [0, 1, 20]]), rng)
    photos.append(Image.fromarray(pixels))
    photos[-1].save(name)
    (faces,) = svface.open_detector().detect(photos[-1:])
    assert np.abs(faces.landmarks - landmarks).mean() < 4

recognizer = svface.Recognizer(sys.argv[1])
assert recognizer.compare(photos[0], "first.png") > 0.9999 > recognizer.compare(*photos)

with tempfile.TemporaryDirectory() as folder:
    gallery = svface.Gallery(folder, recognizer)
    gallery.enroll("first", "first.png")
    assert [gallery.identify(photo, threshold=0.9999)[0].person for photo in photos] == ["first", None]
