import threading
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper
from torchvision import ops

from support.models import settled_model
from support.photos import scene
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.detect.choice import DetectorChoice
from svface.pipelines.detect.detector import Detector
from svface.pipelines.detect.export import export_detector
from svface.pipelines.detect.faces import Faces
from svface.pipelines.detect.files import SHIPPED
from svface.pipelines.detect.networks.architecture import Architecture
from svface.pipelines.detect.networks.compact import Compact
from svface.pipelines.detect.networks.faceboxes import FaceBoxes
from svface.pipelines.detect.opening import open_detector
from svface.pipelines.detect.stream import in_batches
from svface.pipelines.detect.torch_backend import TorchProposer
from svface.pipelines.detect.weights import load_network, save_network
from svface.pipelines.diagnostics import meters
from svface.pipelines.diagnostics.bench import detect as bench
from svface.pipelines.models.files.onnx import export_onnx
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.runtime.errors import InputError

CPU = torch.device("cpu")
GROUP = (70, 80, 0.8), (190, 150, 0.6)


@pytest.fixture(scope="module")
def detector():
    return open_detector(device="cpu")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "detector.onnx"
    assert export_detector("default", path).max_error < 1e-2
    return path


def iou(boxes, others):
    return ops.box_iou(*(torch.tensor(np.array(each, float)) for each in (boxes, others))).numpy()


def assert_same_faces(found, expected, atol=1e-2):
    assert len(found[0]) == len(expected[0]) > 0
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=atol)


def test_the_shipped_detector_is_small_and_finds_faces_of_any_size(detector):
    assert SHIPPED.stat().st_size <= 3_000_000
    for faces, height, width in (
        (GROUP, 230, 250),
        ([(500, 420, 6.5)], 900, 1000),
        ([(1500, 300, 3)], 700, 2100),
        ([(250, 250, 4.4), (570, 90, 0.7)], 500, 640),
    ):
        photo, boxes, landmarks = scene(*faces, height=height, width=width)
        (found,) = detector.detect([photo])
        overlaps = iou(boxes, found.boxes)
        assert len(found.boxes) == len(boxes) and (overlaps.max(1) > 0.55).all()
        errors = np.linalg.norm(found.landmarks[overlaps.argmax(1)] - landmarks, axis=2).mean(1)
        assert (errors < 0.1 * (boxes[:, 3] - boxes[:, 1])).all()


def test_proposals_of_one_face_are_merged_by_their_scores():
    boxes = np.array([[0.0, 0, 50, 50], [5, 0, 55, 50], [60, 0, 90, 30]])
    points = np.reshape([10.0, 20, 70], (3, 1, 1)) * np.ones((5, 2))
    merged = Faces(boxes, np.array([0.8, 0.4, 0.9]), points).merged(0.4)
    assert_same_faces(merged, ([boxes[2], [1, 0, 51, 50]], [0.9, 0.8], [points[2], np.full((5, 2), 12)]))


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (640, 480)])
def test_a_blank_photo_has_no_face(detector, size):
    (found,) = detector.detect([np.full((*size, 3), 128, np.uint8)])
    assert (found.boxes.shape, found.landmarks.shape) == ((0, 4), (0, 5, 2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_and_onnxruntime_agree_whatever_the_batch(detector, device):
    photos = [scene(*GROUP, height=side, width=250, seed=side)[0] for side in (230, 400, 231)]
    in_torch = Detector(TorchProposer(load_network("default")[0], torch.device(device)))
    for photo, together, other in zip(photos, detector.detect(photos), in_torch.detect(photos), strict=True):
        assert_same_faces(together, detector.detect([photo])[0], atol=0)
        assert_same_faces(together, other, atol=1e-2 if device == "cpu" else 0.5)  # a GPU convolves in TF32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "pixels"), [(torch.float16, 0.5), (torch.bfloat16, 2)])
def test_half_precision_finds_the_same_faces(detector, device, dtype, pixels):
    photo = scene(*GROUP, height=230, width=250)[0]
    (half,) = Detector(TorchProposer(load_network("default")[0], torch.device(device), dtype)).detect([photo])
    (full,) = detector.detect([photo])
    half, full = (faces.rows(faces.boxes[:, 0].argsort()) for faces in (half, full))
    assert_same_faces(half, full, atol=pixels)
    assert 1e-5 < np.abs(half.scores - full.scores).max() < 0.05


@pytest.mark.parametrize("network", [Compact, FaceBoxes])
def test_a_batch_is_launched_without_reading_a_value_back(network):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    scores, boxes, *_ = network().eval().to("meta").propose(torch.empty(2, 3, 64, 96, device="meta"))
    assert boxes.shape == (*scores.shape, 4)


@pytest.mark.gpu
def test_threads_share_one_launching_thread_that_never_waits_for_the_gpu(detector):
    network, launchers = load_network("default")[0], set()
    network.heads[0].register_forward_hook(lambda *_: launchers.add(threading.get_ident()))
    on_gpu = Detector(TorchProposer(network, torch.device("cuda")))
    photos = [scene(*GROUP, height=230 + seed % 3 * 40, width=250, seed=seed)[0] for seed in range(96)]
    on_gpu.detect(photos[:1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = list(in_batches(on_gpu.detect, photos, threads=4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(launchers) == 1
    for faces, expected in zip(found, detector.detect(photos), strict=True):
        assert (iou(expected.rows(expected.scores > 0.55).boxes, faces.boxes).max(1) > 0.95).all()


def test_a_detector_is_named_by_a_string_or_a_path(detector, exported, caplog):
    photo = scene(*GROUP, height=224, width=256)[0]
    for choice in "default", str(exported), exported, DetectorChoice(str(exported), precision="float16"):
        assert_same_faces(open_detector(choice, "cpu").detect([photo])[0], detector.detect([photo])[0])
    assert caplog.text.count("--precision has no effect") == 1
    with pytest.raises(InputError, match="Give one of float32"):
        DetectorChoice(precision="half")


def test_insightfaces_package_loads_the_export_and_finds_the_same_faces(detector, exported):
    from insightface.model_zoo import get_model

    photo = scene(*GROUP, height=224, width=256)[0]
    peer = get_model(str(exported), providers=["CPUExecutionProvider"])
    peer.prepare(-1)
    rows, landmarks = peer.detect(photo[..., ::-1], input_size=(256, 224))
    assert_same_faces(
        (rows[:, :4], rows[:, 4], landmarks), detector.proposer(photo[None], 0.5)[0].distinct(0.4)
    )
    assert len(peer.detect(photo[..., ::-1])[0]) >= len(GROUP)  # at its own sizes


def test_scrfd_files_with_fixed_sides_or_without_landmarks(detector, exported, tmp_path):
    model, photo = onnx.load(exported), scene(*GROUP, height=224, width=256)[0]
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_value, width.dim_value = 224, 256
    del model.graph.output[6:]
    onnx.save(model, tmp_path / "boxes.onnx")
    choice = DetectorChoice(tmp_path / "boxes.onnx")
    same, larger = open_detector(choice).detect([photo, photo.repeat(2, 0).repeat(2, 1)])
    assert_same_faces(same[:2], detector.detect([photo])[0][:2])
    assert_same_faces([larger.boxes], [2 * same.boxes])
    assert np.isnan(same.landmarks).all()
    with pytest.raises(InputError, match="finds no landmarks"):
        open_detector(choice, landmarks=True)


def yunet_like(path):
    """A file in YuNet's convention whose outputs are random mixtures of each cell's colours."""
    rng, nodes, weights, outputs = np.random.default_rng(0), [], [], []
    for kind, width in ("cls", 1), ("obj", 1), ("bbox", 4), ("kps", 10):
        for stride in 8, 16, 32:
            name, last = f"{kind}_{stride}", "Sigmoid" if width == 1 else "Identity"
            kernel = rng.normal(0, 0.004 / stride, (width, 3, stride, stride)).astype(np.float32)
            weights += [
                numpy_helper.from_array(kernel, f"{name}w"),
                numpy_helper.from_array(np.array([1, -1, width]), f"{name}s"),
            ]
            nodes += [
                helper.make_node(
                    "Conv",
                    ["input", f"{name}w"],
                    [f"{name}a"],
                    kernel_shape=[stride] * 2,
                    strides=[stride] * 2,
                ),
                helper.make_node("Transpose", [f"{name}a"], [f"{name}b"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"{name}b", f"{name}s"], [f"{name}c"]),
                helper.make_node(last, [f"{name}c"], [name]),
            ]
            outputs.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, f"cells{stride}", width])
            )
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, "height", "width"])
    graph = helper.make_graph(nodes, "yunet", [image], outputs, weights)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


def test_a_yunet_file_is_decoded_as_opencv_does(tmp_path):
    path, photo = (
        yunet_like(tmp_path / "yunet.onnx"),
        np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8),
    )
    _, rows = cv2.FaceDetectorYN.create(str(path), "", (96, 64), 0.6, 1.0).detect(photo[..., ::-1].copy())
    (found,) = open_detector(DetectorChoice(path)).proposer(photo[None], 0.6)
    expected = (
        np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]),
        rows[:, 14],
        rows[:, 4:14].reshape(-1, 5, 2),
    )
    assert_same_faces(found.rows(np.argsort(-found.scores)), expected)


def test_a_dfl_network_is_exported_too(tmp_path):
    save_network(Compact(9), Architecture(name="compact", bins=9), tmp_path / "dfl.safetensors")
    assert export_detector(tmp_path / "dfl.safetensors", tmp_path / "dfl.onnx").max_error < 1e-2


def test_other_files_are_explained(tmp_path, exported):
    newer = onnx.load(exported)
    helper.set_model_props(newer, {"svface_detector_format": "2"})
    onnx.save(newer, tmp_path / "new.onnx")
    backbone, settings = settled_model()
    save_model(backbone, settings, tmp_path / "faces.safetensors")
    export_onnx(backbone, settings, tmp_path / "faces.onnx")
    safetensors.torch.save_file({}, tmp_path / "new.safetensors", {"svface_detector_format": "2"})
    (tmp_path / "page.onnx").write_text("<html>")
    messages = {
        "faces.safetensors": "holds no detector",
        "faces.onnx": "has 1 output",
        "new.safetensors": "Upgrade svface",
        "new.onnx": "Upgrade svface",
        "page.onnx": "cannot be opened as ONNX",
        "gone": "No such file",
        ".": "holds no model",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            open_detector(DetectorChoice(tmp_path / name))


def test_real_portraits_close_ups_and_large_photos(detector, real_data):
    lfw = real_data / "lfw"
    for row in (lfw / "photos_landmarks.txt").read_text().splitlines()[::16]:
        name, *numbers = row.split()
        photo, points = (
            decode_image((lfw / "photos" / name).read_bytes()),
            np.array(numbers, float).reshape(5, 2),
        )
        for (left, top, right, bottom), zoom in (
            ((0, 0, 250, 250), 1),
            ((75, 65, 175, 190), 8),
            ((30, 0, 220, 250), 16),
        ):
            (found,) = detector.detect([cv2.resize(photo[top:bottom, left:right], None, fx=zoom, fy=zoom)])
            errors = np.linalg.norm(found.landmarks / zoom + (left, top) - points, axis=2).mean(1)
            assert errors.min() < 0.2 * np.linalg.norm(points[0] - points[1]), (name, zoom)


def test_the_benchmark_loads_yunet_once_for_each_thread_and_before_any_timing(tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    cv2.imwrite(str(photos / "grey.jpg"), np.full((64, 96, 3), 128, np.uint8))
    events, create, seconds = [], cv2.FaceDetectorYN.create, meters.seconds
    loader = SimpleNamespace(create=lambda *given: events.append("load") or create(*given))
    monkeypatch.setattr(cv2, "FaceDetectorYN", loader)
    monkeypatch.setattr(meters, "seconds", lambda *given: events.append("run") or seconds(*given))
    monkeypatch.setattr(bench, "align", lambda *_: None)
    result = bench.bench_detect(photos, DetectorChoice(), yunet_like(tmp_path / "yunet.onnx"))
    assert events == ["load"] * result.threads + ["run"] * 4 * (1 + bench.ROUNDS)
