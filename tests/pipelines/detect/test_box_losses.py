import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from svface.pipelines.detect.boxes.losses import distribution_focal_loss, expected_distances, overlap
from svface.pipelines.detect.training.box_objective import BoxObjective
from svface.pipelines.detect.training.config import DetectorLossSettings
from svface.pipelines.detect.training.matching import Matches
from svface.pipelines.runtime.job import Job

BY_OVERLAP = "iou", "giou", "diou", "ciou", "eiou"
# The prediction, the target, the five losses and alpha, worked from the papers' formulas.
WORKED = [
    ([0, 0, 4, 2], [1, 1, 4, 5], [0.823529, 0.973529, 0.927188, 0.935523, 1.149688], 0.095672),
    ([0, 0, 2, 2], [4, 3, 6, 7], [1.000000, 1.714286, 1.376471, 1.378160, 1.458103], 0.040267),
    ([1, 1, 3, 3], [0, 0, 8, 8], [0.937500, 0.937500, 1.000000, 1.000000, 2.125000], 0),
    ([0, 2, 6, 4], [2, 0, 4, 6], [0.800000, 1.244444, 0.800000, 0.905746, 1.688889], 0.303436),
    ([1, 1, 1, 1], [0, 0, 4, 4], [1.000000, 1.000000, 1.062500, 1.112500, 3.062500], 0.200000),
    ([1, 2, 5, 9], [1, 2, 5, 9], [0, 0, 0, 0, 0], 0),
]
AWKWARD = [
    *(row[:2] for row in WORKED),
    ([0, 0, 1e-6, 2e-6], [0, 0, 2e-6, 1e-6]),
    ([3, 3, 3, 3], [3, 3, 3, 3]),
    ([0, 0, 4, 4], [2, 2, 2, 5]),
    ([5, 5, 1, 1], [0, 0, 4, 4]),
    ([0, 0, 3e4, 1e-3], [0, 0, 1e-3, 3e4]),
]


def box_loss(name, predicted, true):
    """Each pair's loss by overlap, or the mean of the others as training takes it."""
    if name in BY_OVERLAP:
        return 1 - getattr(overlap(predicted, true), name)
    objective = BoxObjective(DetectorLossSettings(box=name), Job(device=torch.device("cpu")))
    return objective(Matches(predicted, true, predicted, true, None, None))[0]


@pytest.mark.quick
@pytest.mark.parametrize(("predicted", "true", "losses", "alpha"), WORKED)
def test_worked_values(predicted, true, losses, alpha):
    boxes = torch.tensor([predicted, true], dtype=torch.float64)
    assert [box_loss(name, *boxes).item() for name in BY_OVERLAP] == pytest.approx(losses, abs=1e-6)
    assert overlap(*boxes).alpha.item() == pytest.approx(alpha, abs=1e-6)


@pytest.mark.quick
def test_l1_smooth_l1_and_dfl():
    predicted, true = torch.tensor([[[0, 0.5, 4, 2]], [[1, 1, 4, 5]]])
    assert (box_loss("l1", predicted, true), box_loss("smooth_l1", predicted, true)) == (
        4.5,
        0.5 + 0.125 + 2.5,
    )
    logits = torch.tensor([0.0, 1, 2, 0]).expand(4, 4)
    assert distribution_focal_loss(logits, torch.full((4,), 1.3)).item() == pytest.approx(1.1938, abs=1e-4)
    assert expected_distances(logits).tolist() == pytest.approx([1.6929] * 4, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("iou", lambda a, b: 1 - ops.box_iou(a, b).diagonal()),
        ("giou", ops.generalized_box_iou_loss),
        ("diou", ops.distance_box_iou_loss),
        ("ciou", ops.complete_box_iou_loss),  # its alpha is detached too
    ],
)
@given(seed=st.integers(0, 1000))
def test_values_and_gradients_equal_torchvisions(name, peer, seed):
    numbers = 1 + 20 * torch.rand(
        2, 30, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    predicted, true = ops.box_convert(numbers, "xywh", "xyxy")
    results = []
    for loss in box_loss(name, predicted.requires_grad_(), true), peer(predicted, true):
        results.append((loss, torch.autograd.grad(loss.sum(), predicted)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["l1", "smooth_l1", *BY_OVERLAP])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients_are_finite_for_awkward_boxes(name, dtype):
    predicted, true = torch.tensor(AWKWARD).unbind(1)
    predicted = predicted.to(dtype).float().requires_grad_()
    with torch.autocast("cpu", dtype if dtype != torch.float32 else torch.bfloat16):
        loss = box_loss(name, predicted, true.to(dtype))
        dfl = distribution_focal_loss(predicted[..., None].expand(-1, -1, 5).to(torch.bfloat16), true - 1)
    (loss + dfl).sum().backward()
    assert loss.dtype == dfl.dtype == torch.float32
    assert loss.isfinite().all() and predicted.grad.isfinite().all()


def test_an_unstable_ciou_gives_way_to_diou_and_says_so(caplog):
    def batch(predicted, true):
        boxes = torch.tensor([[predicted], [true]], dtype=torch.float32)
        return Matches(*boxes, *boxes, torch.zeros(()), torch.zeros(()))

    objective = BoxObjective(DetectorLossSettings(fallback=2), Job(device=torch.device("cpu")))
    calm, wild = batch([0, 0, 10, 10], [0, 0, 10, 12]), batch(*WORKED[3][:2])
    objective(calm)
    assert not caplog.text
    loss, logged = objective(wild)
    assert loss.item() == pytest.approx(0.8) and "Using DIoU for 2 batches" in caplog.text
    expected = {"iou": 0.2, "giou": -0.244444, "diou": 0.2, "ciou": 0.094254, "alpha": 0.303436}
    assert logged == pytest.approx(expected, abs=1e-5)
    for name in "diou", "ciou":
        assert objective(calm)[0] == box_loss(name, calm.boxes, calm.true_boxes)


def test_the_anchor_regression_simulation(tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "studies" / "box-simulation"
    command = sys.executable, "-P", script, "--centres", "100", "--plot", tmp_path / "plot.png"
    errors = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert errors["iou"] > 2.5 and max(errors["giou"], errors["diou"]) < 0.1
    assert errors["ciou"] < min(errors["giou"], errors["diou"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
