import json
import re

import pytest

from svface.pipelines.evaluate.report import write_report
from svface.pipelines.runtime.errors import InputError


def report(run, rows, config="seed: 0\n"):
    (run / "config.yaml").write_text(config, encoding="utf-8")
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return write_report(run).read_text(encoding="utf-8")


def test_the_page_shows_what_was_logged_and_keeps_names_as_text(tmp_path):
    name = r"<script>$\oops$王"
    rows = [
        {"step": 1, "loss": 9.5, "lr": None, "val": {name: 0.61}},
        {"step": 2, "loss": 3.25, "val": {name: 0.8765}},
        {"step": 3, "loss": None, "val": None},
    ]
    page = report(tmp_path, rows, config="out: </pre><img src=x>\n")
    assert page.count("<svg") == 2
    assert "<b>3.25</b>at step 2" in page and "<b>0.8765</b>" in page
    assert r"&lt;script&gt;$\oops$王" in page and "&lt;img src=x&gt;" in page
    assert not re.search(r'<script|<img|<link|href="[^#]', page)


def test_a_long_run_makes_a_small_page(tmp_path):
    page = report(tmp_path, [{"step": step, "loss": step * 7919 % 101} for step in range(20_000)])
    assert "at step 19,999" in page and len(page) < 40_000


def test_a_bad_run_folder_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"config\.yaml"):
        write_report(tmp_path)
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2"):
        report(tmp_path, [{"step": 1, "loss": 1}, {"loss": "high"}])
    assert not (tmp_path / "report.html").exists()
