import numpy as np
import pytest
from scipy.io import savemat

from support.datasets import encode
from support.photos import portraits, scene
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.scoring import score_detector
from svface.pipelines.runtime.errors import InputError


def cells(value):
    column = np.empty((1, 1), object)
    column[0, 0] = value
    return column


def test_each_subset_counts_its_own_faces(tmp_path):
    photo, boxes, _ = scene((70, 80, 0.8), (190, 150, 0.6), height=230, width=250)
    (tmp_path / "images/event").mkdir(parents=True)
    (tmp_path / "truth").mkdir()
    sized = np.vstack(
        [np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), [[0, 220, 5, 5], [9, 220, 5, 5]]]
    )
    names = {"event_list": cells("event"), "file_list": cells(cells("a"))}
    savemat(
        tmp_path / "truth/wider_face_val.mat", names | {"face_bbx_list": cells(cells(sized.astype(np.int32)))}
    )
    for subset, counted in ("easy", [[2]]), ("medium", [[1], [2], [3]]), ("hard", [[1], [2], [3], [4]]):
        savemat(tmp_path / f"truth/wider_{subset}_val.mat", {"gt_list": cells(cells(np.array(counted)))})
    with pytest.raises(InputError, match=r"event/a\.jpg: no such file.*--images"):
        score_detector(DetectorChoice(), tmp_path / "truth")
    (tmp_path / "images/event/a.jpg").write_bytes(encode(photo, quality=95))
    scores = score_detector(DetectorChoice(), tmp_path / "truth")
    assert scores.ap == pytest.approx({"easy": 1, "medium": 2 / 3, "hard": 1 / 2})


def test_portraits_are_counted_as_found_or_missed(tmp_path):
    portraits(tmp_path / "photos", "ab")
    (tmp_path / "photos/a/0.jpg").write_bytes(encode(np.zeros((128, 128, 3), np.uint8)))
    scores = score_detector(DetectorChoice(), tmp_path / "landmarks.txt", tmp_path / "photos")
    assert (scores.found, scores.landmarks.missed) == (0.75, 1) and 0 < scores.landmarks.median < 0.25


def test_the_shipped_detector_on_real_photos(real_data):
    assert score_detector(DetectorChoice(), real_data / "wider" / "sample" / "bbx_gt.txt").ap["all"] > 0.55
