import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from support.datasets import encode, people_folder, picture
from support.light_install import light_python
from support.models import settled_model
from support.photos import portraits
from support.processes import Running, free_port, run
from svface import Recognizer
from svface.pipelines.models.files.onnx import export_onnx

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_head_learns_in_a_plain_loop(tmp_path):
    torchrun = "torchrun", "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2
    done = run([*torchrun, EXAMPLES / "head_in_plain_loop.py"], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.removeprefix("accuracy")) > 0.9


def test_an_own_network_learns_and_exports(tmp_path):
    people_folder(tmp_path / "crops", people=8)
    done = run([sys.executable, EXAMPLES / "own_network.py", "crops", "run"], tmp_path)
    assert done.returncode == 0, done.stderr
    curve = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(curve) == 30 and curve[-1] < curve[0] / 2
    assert done.stdout.count("saved") == 3 and "model.onnx takes RGB" in done.stdout


def test_the_service_verifies_without_torch(tmp_path):
    portraits(tmp_path / "photos", ["a", "b"])
    anna, again, ben = ((tmp_path / f"photos/{name}.jpg").read_bytes() for name in ("a/0", "a/1", "b/0"))
    export_onnx(*settled_model(side=112), model := tmp_path / "model.onnx")
    same, other = (Recognizer(model).compare(anna, photo) for photo in (again, ben))
    port, session = free_port(), requests.Session()
    session.trust_env = False  # no proxy

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    def ask(**photos):
        return session.post(f"http://127.0.0.1:{port}", files=photos)

    start = f"import runpy; runpy.run_path({str(EXAMPLES / 'verification_service.py')!r})"
    with Running(
        light_python(start, model, "--threshold", (same + other) / 2, "--port", port), tmp_path
    ) as service:
        service.wait_until(listens)
        assert ask(first=anna, second=again).json() == {"cosine": pytest.approx(same, abs=1e-4), "same": True}
        assert ask(first=anna, second=ben).json()["same"] is False
        for photos, said in (
            ({"first": anna}, "two photos"),
            ({"first": anna, "second": b"text"}, "not a JPEG"),
            ({"first": anna, "second": encode(picture(0) * 0)}, "no face"),
        ):
            assert (answer := ask(**photos)).status_code == 422 and said in answer.json()["error"]
