import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support.datasets import encode
from svface.pipelines.detect.networks import faceboxes
from svface.pipelines.detect.networks.compact import Compact
from svface.pipelines.detect.networks.landmark_cnn import LandmarkCnn
from svface.pipelines.detect.training import compact_loss, crops, faceboxes_loss
from svface.pipelines.detect.training.config import PhotoSettings
from svface.pipelines.detect.training.matching import Targets
from svface.pipelines.detect.training.photos import Photos
from svface.pipelines.detect.training.rng import NUMBERS_PER_CROP, Rng

CPU = torch.device("cpu")


def targets(*boxes, image=0, ignored=False):
    count = len(boxes)
    rows = torch.tensor(boxes, dtype=torch.float32).reshape(count, 4)
    return Targets(
        torch.full((count,), image), rows, torch.full((count, 5, 2), torch.nan), torch.full((count,), ignored)
    )


def test_the_papers_networks_have_their_published_sizes():
    network = faceboxes.FaceBoxes().eval()
    assert sum(weight.numel() for weight in network.parameters()) == 1_007_330
    centres, sides = faceboxes.anchors(1024, 1024, CPU)
    assert dict(zip(*(part.tolist() for part in sides.unique(return_counts=True)), strict=True)) == {
        32: 16384, 64: 4096, 128: 1024, 256: 256, 512: 64,
    }  # fmt: skip
    assert centres[[0, 1, 4, 17, 20, 21]].tolist() == [[0, 0], [8, 0], [0, 8], [16, 0], [16, 16], [32, 0]]
    assert network.propose(torch.zeros(1, 3, 96, 160))[1].shape == (1, 15 * 21 + 6 + 2, 4)
    assert sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in LandmarkCnn().modules()) == 6


def test_faceboxes_loss_by_hand():
    """Only the anchor of side 128 at (48, 48) and its like reach an IoU of 0.35 with this face."""
    outputs = torch.zeros(1, 16 * 21 + 4 + 1, 6)
    matches = faceboxes_loss.match(outputs, targets([-16, -16, 112, 112]), 128)
    # Shifts of (0, 0), 4 of (32, 0), 4 of (32, 32); those of 64 give 1/3 at most.
    assert len(matches.boxes) == 9
    assert sorted(set(matches.true_encoded.flatten().tolist())) == [-2.5, 0, 2.5]
    assert matches.score_loss.item() == pytest.approx((1 + 7) * np.log(2))


@pytest.mark.parametrize("bins", [0, 9])
@given(x=st.floats(0, 60), y=st.floats(0, 60), side=st.floats(5, 68))
def test_every_face_gets_an_anchor_nearby_in_its_own_image(bins, x, y, side):
    with torch.device("meta"):
        network = Compact(bins)
    outputs = torch.zeros(2, 16**2 + 8**2 + 4**2, network.numbers, requires_grad=True)
    face = [x, y, x + side, y + side]
    matches = compact_loss.match(network, outputs, targets(face, image=1), 128)
    assert len(matches.boxes) and (matches.true_boxes == torch.tensor(face)).all()
    centres = (matches.boxes[:, :2] + matches.boxes[:, 2:]) / 2
    assert (centres - torch.tensor([x, y]) - side / 2).abs().max() <= 1.5 * 16
    matches.boxes.sum().add(matches.encoded.sum()).backward()
    assert outputs.grad[1].any() and not outputs.grad[0].any()


@pytest.mark.parametrize("faces", [targets(), targets([8, 8, 40, 40], ignored=True)])
def test_a_batch_with_no_face_to_find_trains_only_scores(faces):
    compact = Compact()
    images = torch.randn(2, 3, 64, 64)
    for matches in (
        compact_loss.match(compact, compact(images), faces, 64),
        faceboxes_loss.match(faceboxes.FaceBoxes()(images), faces, 64),
    ):
        assert not len(matches.boxes) and matches.landmark_loss == 0 and 0 < matches.score_loss < 100


@pytest.fixture(scope="module")
def quadrants(tmp_path_factory):
    """A dark photo whose one face is a light square, with a landmark on a spot of each primary colour."""
    folder, photo = tmp_path_factory.mktemp("quadrants"), np.zeros((600, 900, 3), np.uint8)
    photo[200:400, 300:500] = 110
    photo[230:290, 320:380] = photo[310:370, 420:480] = 255
    (folder / "images").mkdir()
    (folder / "images" / "a.png").write_bytes(encode(photo, "PNG"))
    (folder / "label.txt").write_text(
        "# a.png\n300 200 200 200 350 260 0 450 260 0 400 300 0 350 340 0 450 340 0 1"
    )
    return Photos(PhotoSettings(train=folder / "label.txt", holdout=0))


@given(seed=st.integers(0, 10_000), for_landmarks=st.booleans(), tight=st.sampled_from([0, 1]))
def test_labels_follow_the_pixels_of_a_crop(quadrants, seed, for_landmarks, tight):
    rng = Rng(np.random.default_rng(seed).random(NUMBERS_PER_CROP))
    settings = PhotoSettings(train="-", tight=tight)
    crop = crops.face_square(quadrants, rng) if for_landmarks else crops.mosaic(quadrants, rng, settings)
    for box, points in zip(crop.boxes[~crop.ignored], crop.landmarks[~crop.ignored], strict=True):
        if (points > box[:2] + 2).all() and (points < box[2:] - 2).all():
            assert points[0, 0] < points[1, 0] and points[3, 0] < points[4, 0]
            left_eye, right_eye, _, left_mouth, right_mouth = (
                crop.pixels[y, x].mean() for x, y in points.astype(int)
            )
            assert abs(left_eye - right_eye) > 40
            assert [left_eye, right_eye] == pytest.approx([right_mouth, left_mouth], abs=12)
