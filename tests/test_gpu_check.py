"""scripts/gpu-check itself, which rarely gets a GPU and must then work at once."""

import json
import sys
from pathlib import Path

from support.processes import run

GPU_CHECK = [sys.executable, Path(__file__).parents[1] / "scripts/gpu-check"]


def test_it_refuses_a_machine_without_a_gpu(tmp_path):
    done = run(GPU_CHECK, tmp_path, PYTHON=sys.executable)
    assert done.returncode == 2 and "nothing was checked" in done.stderr and not any(tmp_path.iterdir())


def test_with_no_time_it_names_all_that_it_left_out_and_every_command_parses(tmp_path):
    from test_docs import parse

    assert run([*GPU_CHECK, "--rehearse", "--minutes", 0], tmp_path, PYTHON=sys.executable).returncode == 1
    results = json.loads((tmp_path / "gpu-check.json").read_text())["results"]
    assert {result["status"] for result in results.values()} == {"no time"}
    commands = [each["command"].split() for each in results.values()]
    arguments = [parse(words[2:]) for words in commands if words[1:2] == ["svface.launcher"]]
    assert sum(each.get("baseline") is True and "overrides" in each for each in arguments) == 3
    files = [
        word for words in commands for word in words if word.endswith(".py") or word.startswith("scripts/")
    ]
    assert files and all((GPU_CHECK[1].parents[1] / file).is_file() for file in files)
