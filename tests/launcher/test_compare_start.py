"""`compare` is over in half a second, so each import that it does not need shows in its time."""

import json
import sys
from types import ModuleType

import numpy as np
import pytest
from PIL import Image

from support.models import THRESHOLDS, pooling_model
from support.photos import portraits
from support.processes import run
from svface.pipelines.data.photos.given import named_pixels
from svface.pipelines.data.photos.images import encode_jpeg
from svface.pipelines.models.files.thresholds import store_thresholds

COMMAND = """
import atexit, sys
unneeded = {"torch", "rich.console", "yaml", "onnx", "PIL", "numpy.ma"}
unneeded |= {"svface.pipelines.data.settings", "svface.launcher.cli.evaluation"}
atexit.register(lambda: print("Imported:", sorted(unneeded & sys.modules.keys()), file=sys.stderr))
from svface.launcher.cli import main
main()
"""
ONNX_AFTERWARDS = """
from pathlib import Path
from svface.pipelines.models.files.digest import load_graph
early = load_graph(Path("m.onnx"))
import onnx
assert isinstance(early, onnx.onnx_ml_pb2.ModelProto) and early == onnx.load("m.onnx")
onnx.checker.check_model(early)
"""


def test_compare_imports_only_what_it_needs(tmp_path):
    pooling_model(tmp_path / "m.onnx", side=112)
    store_thresholds(tmp_path / "m.onnx", THRESHOLDS)
    portraits(tmp_path / "photos", "a", shots=1)
    words = "compare", "m.onnx", "photos/a/0.jpg", "photos/a/0.jpg", "--json"
    # Only a model's first use draws the faces that measure its response to blur.
    first, second = (run([sys.executable, "-c", COMMAND, *words], tmp_path) for _ in range(2))
    assert json.loads(second.stdout)["cosine"] > 0.999 and "Imported: []" in second.stderr
    assert first.stdout == second.stdout


def test_a_graph_read_before_onnx_is_imported_is_one_of_its_models(tmp_path):
    pooling_model(tmp_path / "m.onnx", side=112)
    done = run([sys.executable, "-c", ONNX_AFTERWARDS], tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_heic_photo_decodes_in_a_process_that_has_not_set_pillow_up(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.fromarray(np.zeros((48, 64, 3), np.uint8))).save(tmp_path / "a.heic")
    code = "from svface.pipelines.data.photos.images import decode_image as decode\n"
    done = run([sys.executable, "-c", code + "print(decode(open('a.heic', 'rb').read()).shape)"], tmp_path)
    assert done.stdout == "(48, 64, 3)\n", done.stderr


def test_a_photo_decodes_while_another_thread_is_still_importing_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", ModuleType("PIL.Image"))
    ((_, pixels),) = named_pixels(encode_jpeg(np.zeros((48, 64, 3), np.uint8)))
    assert pixels.shape == (48, 64, 3)
