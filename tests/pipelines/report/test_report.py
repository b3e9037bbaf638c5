import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.brute_force import tied_embeddings
from support.models import pairs_bin
from svface.pipelines.evaluate.protocols.megaface import score_megaface
from svface.pipelines.evaluate.protocols.pairs import load_pairs, pair_results
from svface.pipelines.report.axes import Axis
from svface.pipelines.report.page import Report, write_report
from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.job import Job


def report(run, rows, config="seed: 0\n"):
    (run / "config.yaml").write_text(config, encoding="utf-8")
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return write_report(run).read_text(encoding="utf-8")


@pytest.mark.quick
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


def test_the_line_that_a_run_is_still_writing_is_passed_over(tmp_path):
    report(tmp_path, [])
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 4.5}\n{"step": 2, "lo')
    assert "<b>4.5</b>" in write_report(tmp_path).read_text(encoding="utf-8")


def test_a_sweeps_runs_are_ranked_by_their_best_mean_validation(svface, tmp_path):
    curves = {
        "late": [(0.5, 0.6), (0.8, 0.8)],
        "early": [(0.9, 0.8), (0.6, 0.6)],
        "uneven": [(0.99, 0.5)],
        "new": [],
    }
    for name, scores in curves.items():
        (run := tmp_path / "sweep" / name).mkdir(parents=True)
        report(run, [{"step": n, "loss": 1, "val": {"a": a, "b": b}} for n, (a, b) in enumerate(scores, 1)])
    found = svface("report", "sweep", "--json").json
    assert [(each["run"], each["best_step"]) for each in found["ranking"]] == [
        ("early", 1), ("late", 2), ("uneven", 1), ("new", None),
    ]  # fmt: skip
    assert "<td>early<td>1<td>0.8500<td>1<td>0.6000" in (tmp_path / "sweep/report.html").read_text()


def test_runs_on_different_data_are_not_ranked_by_their_losses(tmp_path):
    for name, data in ("a", "small"), ("b", "small"), ("c", "large"):
        (tmp_path / name).mkdir()
        report(tmp_path / name, [{"step": 1, "loss": 1}], f"data: {{train: [{data}]}}\n")
    assert Report([tmp_path / "a", tmp_path / "b"]).ranking
    assert not Report([tmp_path / "a", tmp_path / "c"]).ranking


HOSTILE = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def two_runs(tmp_path):
    """Alike in name, and with names that would be markup."""
    runs = [tmp_path / "a" / HOSTILE, tmp_path / "b" / HOSTILE]
    pixels, _ = pairs_bin(tmp_path / "dev.bin")
    pairs = load_pairs(tmp_path / "dev.bin")
    pairs = replace(pairs, file=tmp_path / f"{HOSTILE}.bin", names=[HOSTILE] * len(pairs.images))
    for seed, run in enumerate(runs):
        run.mkdir(parents=True)
        row = {"step": 5, "loss": 2.0 + seed, "seconds": {"data": 1, "backbone": 3}}
        report(run, [row], f"seed: {seed}\ntrain: {{batch: 8}}\n")
        embeddings = tied_embeddings(np.arange(len(pixels)) // 2, seed)
        pair_results(embeddings, pairs, flip=True).keep_in(run)
        score_megaface(embeddings[:10], np.arange(10) // 2, embeddings[10:], Job()).keep_in(run)
    return runs


def test_runs_are_compared_and_only_a_report_is_overwritten(two_runs, tmp_path):
    for _ in range(2):
        page = write_report(*two_runs, out=tmp_path / "both.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "a/&lt;img" in page and "b/&lt;img" in page
    assert "<td>seed<td>0<td>1" in page and "<td>train.batch" not in page
    assert "75% (3 s)" in page and "too few impostors" in page
    assert (page.count("ROC:"), page.count("CMC:"), page.count("data:image/jpeg")) == (2, 1, 48)
    with pytest.raises(InputError, match="is no report"):
        write_report(*two_runs, out=tmp_path / "dev.bin")
    (two_runs[0] / "report.html").write_text("mine")
    with pytest.raises(InputError, match="is no report"):
        write_report(two_runs[0])


def test_damaged_or_newer_results_are_explained(two_runs):
    file = two_runs[0] / "scores/megaface.scores.json"
    valid = file.read_text()
    for text, cause in (valid[:99], "is damaged"), (valid.replace('"format": 1', '"format": 2'), "Upgrade"):
        file.write_text(text)
        with pytest.raises(InputError, match=cause):
            write_report(two_runs[0])


CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
LOOK = """<script>onload = () => { document.body.textContent = JSON.stringify({
  pictures: [...document.images].map(image => image.naturalWidth),
  drawings: [...document.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().height > 100),
  overflows: document.documentElement.scrollWidth > innerWidth, ran: document.title == "ran",
}) }</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_shows_all_of_it_and_runs_nothing(two_runs, tmp_path):
    page = write_report(*two_runs, out=tmp_path / "both.html")
    page.write_text(page.read_text(encoding="utf-8") + LOOK, encoding="utf-8")
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"
    command = (
        CHROMIUM,
        "--headless",
        "--no-sandbox",
        *offline,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
    )
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=240)
    seen = json.loads(re.search(r"<body>(.*)</body>", shown.stdout)[1])
    assert seen == {"pictures": [80] * 48, "drawings": [True] * 6, "overflows": False, "ran": False}


@pytest.mark.quick
def test_results_of_format_1_are_drawn(tmp_path):
    """Never write scores_v1.json again: users have such files. Its pictures are generated patterns."""
    page = write_report(Path(__file__).with_name("scores_v1.json"), out=tmp_path / "old.html").read_text()
    assert "patterns: Accuracy<td><b>0.9500" in page and page.count("data:image/jpeg") == 2


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5), st.booleans())
def test_an_axis_holds_all_values_and_its_labels_say_where_they_stand(values, log):
    values = np.abs(values) + 1e-12 if log else np.array(values)
    axis = Axis.around((0, 400), values, log)
    assert all(0 < pixel < 400 for pixel in axis.place(values)) and 1 <= len(axis.ticks) <= 7
    labelled = [
        float(text.replace("k", "e3").replace("M", "e6").replace("G", "e9")) for _, text in axis.ticks
    ]
    assert axis.place(labelled) == pytest.approx([pixel for pixel, _ in axis.ticks], abs=1)


def test_a_curve_is_drawn_through_its_points(tmp_path):
    page = report(tmp_path, [{"step": step, "loss": loss} for step, loss in [(0, 8), (10, 2), (40, 4)]])
    ticks = dict(re.findall(r'<text x="([\d.]+)" y="235">(\d+)<', page))
    heights = dict(re.findall(r'y="([\d.]+)" dy="5" text-anchor="end">(\d+)<', page))
    drawn = re.findall(r'<circle cx="(.*?)" cy="(.*?)"', page)
    assert [(ticks[x], heights[y]) for x, y in drawn] == [("0", "8"), ("10", "2"), ("40", "4")]
