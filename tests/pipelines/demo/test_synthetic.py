import pickle

import numpy as np
import pytest
import torch
from torch import nn

from support.synthetic_set import write_synthetic
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.data.synthetic_faces import Person, draw_face
from svface.pipelines.data.synthetic_photos import render_crop
from svface.pipelines.metrics.roc import roc

TEMPLATE = [
    (38.2946, 51.6963),
    (73.5318, 51.5014),
    (56.0252, 71.7366),
    (41.5493, 92.3655),
    (70.7299, 92.2041),
]


def written(out, seed):
    train, pairs = write_synthetic(out, people=3, images_each=2, pairs=20, seed=seed)
    return (train / "train.rec").read_bytes(), pairs.read_bytes()


def test_the_files_follow_from_the_seed(tmp_path):
    first, again, other = (written(tmp_path / name, seed) for name, seed in [("a", 0), ("b", 0), ("c", 1)])
    assert first == again
    assert first[0] != other[0] and first[1] != other[1]
    assert (tmp_path / "a/train/property").read_text().strip() == "3,112,112"
    assert len((tmp_path / "a/train/train.idx").read_text().splitlines()) == 6
    images, same = pickle.loads(first[1])
    assert np.reshape(same, (10, 2)).sum(axis=1).tolist() == [1] * 10
    assert len(set(images)) == 40 and decode_image(images[0]).shape == (112, 112, 3)


@pytest.mark.quick
def test_crops_are_aligned_to_the_template():
    rng = np.random.default_rng(0)
    landmarks = [render_crop(Person(rng), rng)[1] for _ in range(100)]
    np.testing.assert_allclose(np.mean(landmarks, axis=0), TEMPLATE, atol=1.2)


@pytest.mark.quick
def test_landmarks_follow_a_face_into_a_scene():
    rng = np.random.default_rng(0)
    scene = np.full((500, 600, 3), 255, np.uint8)
    landmarks = draw_face(scene, Person(rng), np.array([[0, -2.5, 480], [2.5, 0, 90]]), rng)
    for x, y in landmarks[:2].round().astype(int):
        assert scene[y - 5 : y + 6, x - 1 : x + 2].max(axis=2).min() < 20  # a pupil, wherever it looks


def test_identity_has_to_be_learnt_and_can_be():
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    people = [Person(rng) for _ in range(160)]
    pixels = np.stack([render_crop(person, rng)[0] for person in people for _ in range(6)])
    images = nn.functional.avg_pool2d(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1, 4)
    labels, seen = torch.arange(len(images)) // 6, 720

    def unseen_auc(features):
        unit = nn.functional.normalize(features.detach())
        i, j = torch.triu_indices(len(unit), len(unit), 1)
        scores, same = (unit @ unit.T)[i, j].numpy(), (i // 6 == j // 6).numpy()
        return roc(scores[same], scores[~same]).auc

    network = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 36, 32), nn.BatchNorm1d(32)),
    )
    classifier = nn.Sequential(network, nn.Linear(32, 120))
    optimiser = torch.optim.Adam(classifier.parameters(), 3e-3)
    for batch in torch.randint(seen, (250, 48)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(classifier(images[batch]), labels[batch]).backward()
        optimiser.step()
    assert unseen_auc(images[seen:].flatten(1)) < 0.75
    assert unseen_auc(network.eval()(images[seen:])) > 0.82
