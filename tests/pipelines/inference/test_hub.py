"""hf:// addresses, through the real huggingface_hub and a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.models import settled_model
from support.photos import portraits
from support.processes import run
from svface import InputError, Recognizer
from svface.pipelines.detect.files import locate
from svface.pipelines.models.files.onnx import export_onnx


@pytest.fixture
def hub(tmp_path):
    export_onnx(*settled_model(side=112), tmp_path / "model.onnx")
    files = {
        "/ada/faces/resolve/main/onnx/model.onnx": (tmp_path / "model.onnx").read_bytes(),
        "/ada/faces/resolve/main/detector.safetensors": locate("default").read_bytes(),
    }

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.server.asked.append(self.path)
            body = files.get(self.path.replace("a" * 40, "main"), b"")
            self.send_response(200 if body else 404)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest()}
            for name, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(name, value)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_named_files_are_fetched_once_and_nothing_else_is(hub, tmp_path):
    portraits(tmp_path / "photos", ["a", "b"])
    photos = tmp_path / "photos/a/0.jpg", tmp_path / "photos/b/0.jpg"
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": tmp_path / "hf",
        "NO_PROXY": "*",
    }

    def compare(model, detector="default", offline=0):
        words = ["svface", "compare", model, *photos, "--detector", detector, "--json"]
        return run(words, tmp_path, HF_HUB_CACHE=tmp_path / "hf/hub", HF_HUB_OFFLINE=offline, **variables)

    expected = json.loads(compare("model.onnx").stdout)["cosine"]
    assert not hub.asked
    named = "hf://ada/faces/onnx/model.onnx", "hf://ada/faces/detector.safetensors"
    assert "not in the cache" in compare(*named, offline=1).stderr
    assert json.loads(compare(*named).stdout)["cosine"] == pytest.approx(expected, abs=1e-5)
    hub.asked.clear()
    assert json.loads(compare(*named, offline=1).stdout)["cosine"] == pytest.approx(expected, abs=1e-5)
    assert not hub.asked
    missing = compare("hf://ada/faces/other.onnx")
    assert missing.returncode == 2 and "has no such file" in missing.stderr


@pytest.mark.quick
def test_an_address_without_a_file_is_explained():
    with pytest.raises(InputError, match="hf://OWNER/REPO/FILE"):
        Recognizer("hf://ada/faces")
