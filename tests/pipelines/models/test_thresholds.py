import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from support.models import THRESHOLDS
from svface import Recognizer
from svface.pipelines.inference.face_pipeline import FacePipeline
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.models.files.digest import read_metadata, weights_digest
from svface.pipelines.models.files.thresholds import (
    THRESHOLDS_KEY,
    read_thresholds,
    store_thresholds,
)
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick

HERE = Path(__file__).parent


def copy(suffix, folder):
    return Path(shutil.copy(HERE / f"model_v1{suffix}", folder / f"model{suffix}"))


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors"])
def test_storing_changes_nothing_but_one_key(tmp_path, suffix):
    model, crops = copy(suffix, tmp_path), np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    model.chmod(0o640)
    metadata, digest, embeddings = read_metadata(model), weights_digest(model), open_embedder(model)(crops)
    assert read_thresholds(model) is None
    for thresholds in THRESHOLDS.model_copy(update={"points": THRESHOLDS.points[:1]}), THRESHOLDS:
        store_thresholds(model, thresholds)
        assert read_thresholds(model) == thresholds
    assert read_metadata(model).items() - metadata.items() == {
        (THRESHOLDS_KEY, read_metadata(model)[THRESHOLDS_KEY])
    }
    assert metadata.items() < read_metadata(model).items() and weights_digest(model) == digest
    assert np.array_equal(open_embedder(model)(crops), embeddings)
    assert model.stat().st_mode & 0o777 == 0o640 and list(tmp_path.iterdir()) == [model]


def test_a_run_stores_them_in_both_of_its_files(tmp_path):
    files = [copy(suffix, tmp_path) for suffix in (".safetensors", ".onnx")]
    assert store_thresholds(tmp_path, THRESHOLDS) == files
    assert [read_thresholds(each) for each in (tmp_path, *files)] == [THRESHOLDS] * 3


def test_foreign_files_keep_their_weights(tmp_path):
    weights = {"w": torch.arange(5, dtype=torch.bfloat16)}
    safetensors.torch.save_file(weights, file := tmp_path / "foreign.safetensors")
    store_thresholds(file, THRESHOLDS)
    assert read_thresholds(file) == THRESHOLDS and safetensors.torch.load_file(file)["w"].equal(weights["w"])

    graph = onnx.load(HERE / "model_v1.onnx")
    del graph.metadata_props[:]
    onnx.save(graph, file := tmp_path / "foreign.onnx", save_as_external_data=True, location="weights")
    store_thresholds(file, THRESHOLDS)
    assert read_thresholds(file) == THRESHOLDS and open_embedder(file).dim
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[::-1])
    assert read_thresholds(file) is None


def test_thresholds_that_another_tool_carried_over_are_ignored(tmp_path):
    store_thresholds(file := copy(".onnx", tmp_path), THRESHOLDS)
    model = onnx.load(file)
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).round(1), weight.name))
    onnx.save(model, file)
    assert THRESHOLDS_KEY in read_metadata(file) and read_thresholds(file) is None


def test_a_rate_between_two_stored_ones_gets_the_stricter_threshold():
    found = [THRESHOLDS.at(far) for far in (0.5, 1e-2, 9e-3, 0.3 / 3000, 9e-5)]
    assert [point and point.cosine for point in found] == [0.23, 0.23, 0.41, 0.41, None]


def test_a_different_use_is_described():
    assert THRESHOLDS.differences(preprocessing="RGB", flip=True) == []
    assert len(THRESHOLDS.differences(preprocessing="BGR", flip=False, detector="scrfd.onnx")) == 3


def with_text(folder, text):
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "a.safetensors", {THRESHOLDS_KEY: text})
    return folder / "a.safetensors"


def test_format_1_is_read():
    """Never write thresholds_v1.safetensors again: users have such files."""
    assert read_thresholds(HERE / "thresholds_v1.safetensors") == THRESHOLDS


def test_an_infinite_format_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"a\.safetensors"):
        read_thresholds(with_text(tmp_path, '{"format": 1e999}'))


def test_unusable_files_are_explained(tmp_path):
    for text, cause in ('{"format": 2}', "Upgrade"), ('{"format": 1}', "corrupt"), ("[", "corrupt"):
        with pytest.raises(InputError, match=cause):
            read_thresholds(with_text(tmp_path, text))
    for name, cause in ("b.pt", "cannot hold"), ("b.onnx", "cannot be read"), ("b.safetensors", "cannot be"):
        (tmp_path / name).write_text("<html>")
        with pytest.raises(InputError, match=cause):
            store_thresholds(tmp_path / name, THRESHOLDS)
        assert (tmp_path / name).read_text() == "<html>"


def test_a_file_in_the_hubs_cache_is_left_alone(tmp_path):
    (blobs := tmp_path / "models--owner--faces/blobs").mkdir(parents=True)
    (link := tmp_path / "snapshot.onnx").symlink_to(copy(".onnx", blobs))
    with pytest.raises(InputError, match="Hugging Face cache"):
        store_thresholds(link, THRESHOLDS)


def test_it_needs_no_torch():
    code = "import sys, svface.pipelines.models.files.thresholds; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_runs_onnx_file_that_was_replaced_gets_none(tmp_path, caplog):
    weights, model = copy(".safetensors", tmp_path), onnx.load(HERE / "model_v1.onnx")
    onnx.helper.set_model_props(model, {"provenance": '{"precision": "int8"}'})
    onnx.save(model, tmp_path / "model.onnx")
    assert store_thresholds(tmp_path, THRESHOLDS) == [weights] and "gets no thresholds" in caplog.text
    assert read_thresholds(tmp_path / "model.onnx") is None


def test_a_loose_default_rate_is_told_once_to_a_program(tmp_path, caplog, monkeypatch):
    model = copy(".onnx", tmp_path)
    on = {"preprocessing": str(open_embedder(model).preprocessing)}
    loose = {"far": 0.01, "measured_on": THRESHOLDS.measured_on.model_copy(update=on)}
    store_thresholds(model, THRESHOLDS.model_copy(update=loose))
    monkeypatch.setattr(FacePipeline, "require_no_collapse", lambda *_: None)  # the model is untrained
    recognizer = Recognizer(model, detector=None)
    assert recognizer.threshold(0.01) == 0.23 and "different people" not in caplog.text
    assert recognizer.threshold() == recognizer.threshold() == 0.23
    assert caplog.text.count("accepts about 1 in 100 pairs of different people") == 1
