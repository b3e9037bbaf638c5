import logging
import os
from functools import partial
from pathlib import Path

import pytest
import torch

try:
    from hypothesis import settings
except ImportError:  # scripts/gpu-check runs with pytest alone
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
    settings.load_profile("seeded")

pytest_plugins = ["support.collection"]

torch.set_num_threads(1)
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import onnxruntime before svface
os.environ["WANDB_MODE"] = "offline"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """LFW crops and format samples. They are research data, so the repository does not hold them."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SVFACE_TEST_DATA", beside))
    if not folder.is_dir():
        pytest.skip("needs real faces and format samples: set SVFACE_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def plain_logger(caplog):
    """A command that ran in this process, even in a fixture, has set up logging for good."""
    logger = logging.getLogger("svface")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
    caplog.handler.setLevel(logging.NOTSET)  # a DeepSpeed engine raises it, and all tests share it


@pytest.fixture
def svface(capfd, tmp_path, monkeypatch):
    """The command, in this process and in `tmp_path`."""
    from support.commands import in_process

    monkeypatch.chdir(tmp_path)
    return partial(in_process, capfd)
