import itertools
import math
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from scipy.io import savemat

from support.datasets import encode
from support.photos import portraits, scene
from support.training import run_all
from svface.pipelines.data.photos.image_set import ImageSet
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.evaluate.detection import score_detector
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job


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


def scored_unless_stopped(labels, calls_until_stop, job):
    """Return the scores, and how many photos the ranks have read together."""
    calls = itertools.count()
    job = replace(job, should_stop=lambda: next(calls) >= calls_until_stop)
    with mock.patch.object(ImageSet, "read", autospec=True, side_effect=ImageSet.read) as read:
        scores = score_detector(DetectorChoice(side=128), labels, labels.parent / "photos", job=job)
    return scores, sum(job.gather(len(read.mock_calls)))


def test_a_stopped_scoring_resumes_on_other_ranks(tmp_path):
    portraits(tmp_path / "photos", "ab")
    (tmp_path / "photos/b/1.jpg").write_bytes(encode(np.zeros((128, 128, 3), np.uint8)))
    rows = (labels := tmp_path / "landmarks.txt").read_text().splitlines()
    labels.write_text("\n".join(row for row in rows for _ in range(128)))  # a block for each photo
    with pytest.raises(Stopped):
        scored_unless_stopped(labels, 200, Job.without_torch())  # in the second block of four
    labels.write_text("\n".join(labels.read_text().splitlines()[::-1]))  # the finished block is now the last
    (outcome,) = run_all(2, partial(scored_unless_stopped, labels, math.inf))
    scores, reads = outcome.value
    assert (scores.photos, scores.found, scores.landmarks.missed, reads) == (512, 0.75, 128, 384)


def test_a_corrupt_photo_ends_all_ranks(tmp_path):
    portraits(tmp_path / "photos", "ab")
    (tmp_path / "photos/b/1.jpg").write_bytes(b"no image")
    (outcome,) = run_all(2, partial(scored_unless_stopped, tmp_path / "landmarks.txt", math.inf))
    assert "b/1.jpg" in str(outcome.error) and "download it again" in str(outcome.error)
