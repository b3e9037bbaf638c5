"""`import svface`, and `svface.train` in a script, a notebook and under torchrun."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import svface
from support.datasets import recordio_set
from support.processes import PATIENCE, environment, free_port, run
from support.training import BASE, NOISY, Run, assert_identical, checkpoints, configured, run_all

PRELUDE = f"""
import os, sys, svface
BASE, KEYS = {str(BASE)!r}, {{"data.train": "faces", "train.steps": 4}}
"""
OWN_CODE = """
from torch import nn
def flat(dim, side, dropout):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, dim))
def margin(cosine, steps):
    return cosine - SIZE
SIZE = 0.2
svface.register_backbone("flat", flat)
KEYS |= {"model.name": "flat", "loss.margin": "__main__:margin"}
"""


@pytest.fixture
def folder(tmp_path):
    recordio_set(tmp_path / "faces", people=9, side=16)
    return tmp_path


def script(folder, code, *launcher, **variables):
    (folder / "script.py").write_text(PRELUDE + code)
    done = run([*(launcher or [sys.executable]), "script.py"], folder, **variables)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.quick
def test_the_package_imports_nothing_heavy_until_a_name_is_used(tmp_path):
    code = """
assert not {"torch", "numpy", "pydantic", "onnxruntime", "cv2"} & set(sys.modules)
assert all(getattr(svface, name) for name in svface.__all__) and not hasattr(svface, "trian")
assert "torch" not in sys.modules
"""
    script(tmp_path, code)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"config": {"train.lr": 0.1}}, "is a dict"),
        ({"overrides": {"data.train": "x", "train.lrr": 1}}, "Did you mean train.lr"),
        ({"config": configured("x", "y"), "overrides": {"train.batch": 0}}, "train.batch: 0 will not do"),
        ({"nproc": 0}, "nproc: 0"),
        ({"callback": []}, "callback: is a list"),
    ],
)
def test_a_wrong_argument_is_named(arguments, said):
    with pytest.raises(svface.InputError, match=said):
        svface.train(**{"config": "smoke", "overrides": {"data.train": "x"}} | arguments)


def test_in_a_script_it_logs_and_leaves_the_process_as_it_was(folder):
    code = """
import logging, torch.distributed as dist
config = svface.load_config(svface.FaceConfig, BASE, KEYS | {"out": "unused"})
for out in "first", "second":
    trained = svface.train(config, {"out": out})
    assert trained.step == 4 and trained.onnx.exists() and trained.onnx.parent.name == out
assert not dist.is_initialized() and "RANK" not in os.environ and not logging.getLogger("svface").handlers
"""
    assert script(folder, code).stderr.count("step 4/4") == 2
    assert_identical(folder / "first", folder / "second")


def test_own_ranks_torchrun_and_the_callers_group_give_one_result(folder):
    code = """
seen = []
def fail(event):
    raise LookupError(event.step)
try:
    svface.train(BASE, KEYS | {"out": "own"}, nproc=2, callback=fail)
except LookupError as error:
    print("raised at", error, os.listdir("own/checkpoints"))
trained = svface.train(BASE, KEYS | {"out": "own"}, nproc=2, callback=seen.append)
print(trained.step, [event.step for event in seen if event.kind == "step"])
"""
    assert script(folder, code).stdout == "raised at 1 ['step-000000001']\n4 [2, 3, 4]\n"
    code = """
import torch.distributed as dist
for out in "launched", "again":
    assert svface.train(BASE, KEYS | {"out": out}).step == 4
dist.init_process_group("gloo")
assert svface.train(BASE, KEYS | {"out": "grouped"}).step == 4 and dist.get_world_size() == 2
"""
    torchrun = "torchrun", "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2
    script(folder, code, *torchrun, GLOO_SOCKET_IFNAME="lo")
    run_all(2, Run(configured(folder / "faces", folder / "expected", "train.steps=4")))
    for name in "own", "launched", "again", "grouped":
        assert_identical(folder / "expected", folder / name)


def test_a_notebook_sends_its_own_network_and_margin_to_the_ranks(folder):
    from jupyter_client.manager import KernelManager

    kernel = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
    kernel.start_kernel(cwd=folder, env=environment())
    client = kernel.blocking_client()
    client.start_channels()
    cells = [
        PRELUDE + OWN_CODE,
        "seen = []",
        "two = svface.train(BASE, KEYS | {'out': 'two'}, nproc=2, callback=lambda e: seen.append(e))",
        "one = svface.train(BASE, KEYS | {'out': 'one'})",
        "assert abs(one.loss - two.loss) < 1e-3 and two.loss in [e.metrics.get('loss') for e in seen]",
        "assert svface.Recognizer('two', aligned=True).embed([]).shape == (0, 8)",
    ]
    try:
        client.wait_for_ready(PATIENCE)
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=PATIENCE, output_hook=lambda _: None)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert checkpoints(folder / "two") == [4]


def test_two_threads_train_as_each_would_alone(folder):
    def train(name):
        svface.train(configured(folder / "faces", folder / name, *NOISY, "train.steps=4"))

    train("alone")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, "ab"))
    for name in "ab":
        assert_identical(folder / name, folder / "alone")
