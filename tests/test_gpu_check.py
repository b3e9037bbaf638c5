"""scripts/gpu-check itself, which rarely gets a GPU and must then work at once."""

import json
import sys
import zipfile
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


# It stands in for Python, passes every step at once, and notes the order.
INSTANT = """#!/bin/sh
case "$*" in
*get_device_name*) echo '{"gpu": "'$CARD'", "versions": {}, "unfit": {}}' ;;
*find_spec*) ;;
*) echo "$*" | tr '\\n' ' ' >> "$CALLS"; echo >> "$CALLS"; echo '{}' ;;
esac
"""


def test_a_second_call_goes_on_where_the_first_ended(tmp_path):
    (python := tmp_path / "python").write_text(INSTANT)
    python.chmod(0o755)
    calls, report = tmp_path / "calls", tmp_path / "gpu-check.json"

    def check(cache, *words, card="H100"):
        calls.write_text("")
        done = run(
            [*GPU_CHECK, *words], tmp_path, PYTHON=python, CALLS=calls, CARD=card, XDG_CACHE_HOME=cache
        )
        return done.returncode, calls.read_text().splitlines()

    def cut_short(*titles):
        found = json.loads(report.read_text())
        for title in titles:
            found["results"][title]["status"] = "no time"
        report.write_text(json.dumps(found))

    code, first = check(tmp_path / "warm", "table")
    assert code == 0 and len(first) == 6 and check(tmp_path / "warm", "table") == (0, [])
    cut_short("r50, batch 32, 93,431 classes")
    assert check(tmp_path / "warm", "table") == (0, [first[4]])
    cut_short("r50, batch 32, 93,431 classes")
    faces, compiling, timing = check(tmp_path / "bare", "table")[1]
    assert "write_synthetic" in faces and "batch=32" in compiling and "--baseline" in timing

    before = report.read_bytes()
    assert check(tmp_path / "bare", card="A100") == (2, []) and report.read_bytes() == before
    assert check(tmp_path / "bare")[0] == 0 and not any((tmp_path / "bare/svface/gpu-check").iterdir())
    assert {result["status"] for result in json.loads(report.read_text())["results"].values()} == {"passed"}


def test_carried_wheels_come_first_and_an_old_typer_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "typer-0.9.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("typer-0.9.0.dist-info/METADATA", "Name: typer\nVersion: 0.9.0\n")
    done = run([*GPU_CHECK, "table", "--rehearse", "--wheels", tmp_path], tmp_path, PYTHON=sys.executable)
    assert done.returncode == 1 and "typer 0.9.0 is not >=" in done.stderr and "--fetch-wheels" in done.stderr
