"""format_1/run was stopped by the first release, on two ranks. Never write it again: users have such runs.

Its data is generated patterns.
"""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch

from support.models import load_model
from support.training import Load, Run, configured, folder_at, metrics, run_all, tensors

STORED = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "copy")
    config = configured(folder / "data", folder / "run", "head.sample_rate=0.5")
    return config.out, *run_all(3, Load(config), Run(config))


def test_a_format_1_run_loads_as_documented_and_resumes(resumed):
    run, loaded, finished = resumed
    saved = tensors(STORED / "run")
    assert saved["rows/last"].min() < saved["shared/clock"] == 3
    stored_rows = torch.stack([saved["rows/weight"], saved["rows/momentum_buffer"]], dim=1)
    weight, momentum = (saved["shared/ring"][saved["rows/last"] % 1024].float() @ stored_rows).unbind(1)
    expected = {name: value for name, value in saved.items() if name.startswith(("backbone", "optimizer"))}
    expected |= {"rows/weight": weight, "rows/momentum_buffer": momentum}
    torch.testing.assert_close({name: loaded.value[name] for name in expected}, expected)

    assert "Resuming from step 3" in finished.log and finished.value.samples == 120
    assert metrics(run)[:3] == metrics(STORED / "run") and len(metrics(run)) == 10
    assert tensors(run).keys() == saved.keys()


@pytest.mark.quick
def test_a_format_1_checkpoint_is_a_model():
    assert load_model(STORED / "run")[1].name == "tiny"


def test_the_checksums_are_as_documented(resumed):
    folder = folder_at(resumed[0], 10)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest.pop("crc32") == zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    assert {part["name"]: part["crc32"] for part in manifest["parts"]} == {
        path.stem: zlib.crc32(path.read_bytes()) for path in folder.glob("*.safetensors")
    }
