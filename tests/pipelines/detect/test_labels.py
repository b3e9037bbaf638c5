import numpy as np
import pytest

from svface.pipelines.detect.labels import read_labels
from svface.pipelines.runtime.errors import InputError

POINTS = "11 12 0 13 14 0 15 16 1 17 18 0 19 20 0"
LAYOUTS = {
    "wider": "a b/1.jpg\n2\n10 20 30 40 0 0 0 0 0 0\n1 2 3 4 2 0 0 1 0 0\n2.JPG\n0\n0 0 0 0 0 0 0 0 0 0\n",
    "retinaface": f"# a b/1.jpg\n10 20 30 40 {POINTS} 0.9\n1 2 0 4{' -1' * 16}\n# 2.JPG\n",
    "scrfd": f"# a b/1.jpg 640 480\n10 20 40 60 {POINTS}\n1 2 4 6 1\n# 2.JPG 64 48\n",
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("/", "\\").replace("\n", "\r\n"),
    "title and gaps": lambda text: "My labels\n\n" + text.replace("\n", " \n\n"),
    "tabs": lambda text: text.replace(" ", "\t").replace("a\tb", "a b"),
    "spreadsheet": lambda text: text.replace(" ", ",").replace("a,b", "a b").replace("\n", ",,\n"),
    "semicolons": lambda text: text.replace(" ", ";").replace("a;b", "a b").replace("0.9", "0,9"),
}


def read(folder, text):
    (folder / "labels.txt").write_bytes(text.encode())
    return read_labels(folder / "labels.txt")


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("saved", SAVED)
def test_every_layout_however_it_was_saved(tmp_path, layout, saved):
    first, second = read(tmp_path, SAVED[saved](LAYOUTS[layout]))
    assert (first.path, second.path) == (tmp_path / "images/a b/1.jpg", tmp_path / "images/2.JPG")
    assert first.boxes[0].tolist() == [10, 20, 40, 60] and first.ignored.tolist() == [False, True]
    marked = np.full(10, np.nan) if layout == "wider" else np.arange(11, 21)
    np.testing.assert_array_equal(first.landmarks.reshape(2, 10), [marked, np.full(10, np.nan)])
    assert second.boxes.shape == (0, 4)


@pytest.mark.quick
@pytest.mark.parametrize("heading", ["Smith, J; 2.jpg\n1", "# Smith, J; 2.jpg", "# Smith, J; 2.jpg 64 48"])
def test_a_path_may_hold_separators(tmp_path, heading):
    assert read(tmp_path, f"{heading}\n0 0 3 4")[0].path.name == "Smith, J; 2.jpg"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no photo"),
        ("1 2 3 4\n# a.jpg", "line 1: .* a photo's path above"),
        ("a.jpg\n2\n1 2 3 4\nb.jpg\n0", "line 2: announces 2 faces, and 1 rows follow"),
        ("a.jpg\n1 2 3 4", "line 2: .* count of faces"),
        ("# a.jpg\n1 2 3", "line 2: found '1 2 3'"),
        ("# a.jpg\n1 2 3 nan", "line 2"),
        ("# a.jpg\n1 2 3 1e30", "line 2"),
        ("# a.jpg 64 48\n1 2 3 4 5 6", "line 2: .* ignore flag"),
        ("x" * 100_000, "line 1: is over 65,536 characters"),
        ("# a.jpg\n4,5,60,70,,52,0,74,52,0,56,72,0,42,92,0,71,92,0,0.9", "line 2: .* empty cell"),
    ],
    ids=range(10),
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_the_published_files(real_data):
    wider = real_data / "wider"
    official = read_labels(wider / "wider_face_val_bbx_gt.txt")
    assert (len(official), sum(len(photo.boxes) for photo in official)) == (3226, 39708)
    names = "bbx_gt.txt", "retinaface_label.txt", "scrfd_labelv2.txt"
    samples = [read_labels(wider / "sample" / name) for name in names]
    boxes = [np.concatenate([photo.boxes for photo in sample]) for sample in samples]
    assert boxes[0].shape == (416, 4) and (boxes[0] == boxes[1:]).all()
    assert [sum(photo.ignored.sum() for photo in sample) for sample in samples] == [4, 0, 0]
    points = np.concatenate([photo.landmarks for photo in read_labels(wider / "train_label.txt")])
    assert (len(points), np.isfinite(points).all((1, 2)).sum()) == (62796, 40941)
