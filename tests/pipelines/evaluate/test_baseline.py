"""`--baseline`: the paired difference of two models, its interval and the pairs that got worse."""

import itertools
import json
import re

import numpy as np
import pytest
from scipy import stats

from support.datasets import people_folder
from support.models import pairs_bin, pooling_model
from support.processes import run
from support.two_models import TwoModels, coverage, unnamed
from svface import InputError
from svface.pipelines.evaluate.protocols.baseline import compare_listed_pairs
from svface.pipelines.metrics.intervals import student_quantile

PEOPLE, FAR = np.arange(40).repeat(4), 0.01
NAMES = np.array([f"person_{who:03}/{at % 4}.jpg" for at, who in enumerate(PEOPLE)])
PAIRS = np.array(list(itertools.combinations(range(len(PEOPLE)), 2)))
SAME = np.equal(*PEOPLE[PAIRS.T])


@pytest.fixture
def rows(tmp_path):
    """A clearly better model's embeddings and an older one's, saved beside their photos."""
    people_folder(tmp_path / "people", people=40, shots=4, side=8)
    (tmp_path / "groups.csv").write_text("".join(f"person_{n:03},{'ab'[n % 2]}\n" for n in range(40)))
    found = TwoModels(0.3).embed(np.random.default_rng(0), PEOPLE)
    for name, each in zip(("new", "old"), found, strict=True):
        np.savez(tmp_path / f"{name}.npz", paths=NAMES, embeddings=each)
    return found


def accepted(rows):
    scores = rows[PAIRS].astype(float).prod(1).sum(1)
    return scores > np.sort(scores[~SAME])[::-1][int(FAR * (~SAME).sum())]


def compared(svface, new, old, *words):
    words = "people", "--far", FAR, "--baseline", old, "--json", *words
    return svface("eval", "verify", new, *words).json


@pytest.mark.quick
def test_each_model_has_its_own_threshold_overall_and_in_each_group(svface, rows):
    found = compared(svface, "new.npz", "old.npz", "--groups", "groups.csv")
    (new, old), baseline = map(accepted, rows), found["baseline"]
    within = {name: SAME & (PEOPLE[PAIRS[:, 0]] % 2 == number) for number, name in enumerate("ab")}
    for each, chosen in (baseline, SAME), *((baseline["groups"][name], within[name]) for name in "ab"):
        assert (each["new_tar"], each["tar"]) == pytest.approx((new[chosen].mean(), old[chosen].mean()))
        assert each["interval"][0] < each["difference"] == each["new_tar"] - each["tar"] < each["interval"][1]
    assert (baseline["verdict"], baseline["new_tar"]) == ("better", found["tar"])
    worse = (new != SAME) & (old == SAME)
    assert (baseline["got_worse"], baseline["got_better"]) == (worse.sum(), (new != old).sum() - worse.sum())
    shown = [pair["names"] for pair in baseline["worst"]]
    assert shown and all(names in NAMES[PAIRS[worse]].tolist() for names in shown)

    reverse = compared(svface, "old.npz", "new.npz")["baseline"]
    assert reverse["verdict"] == "worse"
    assert reverse["interval"] == pytest.approx([-end for end in reversed(baseline["interval"])])
    itself = compared(svface, "new.npz", "new.npz")["baseline"]
    assert (itself["difference"], itself["verdict"], itself["got_worse"]) == (0, "same", 0)


def test_a_face_that_only_one_model_finds_counts_against_the_other(svface, rows, tmp_path):
    has = np.arange(len(PEOPLE)) % 8 > 0
    np.savez(tmp_path / "picky.npz", paths=NAMES[has], embeddings=rows[0][has])
    found = compared(svface, "picky.npz", "new.npz")
    share_left = has[PAIRS[SAME]].all(1).mean()
    assert found["baseline"]["new_tar"] == pytest.approx(found["tar"] * share_left)
    assert found["baseline"]["verdict"] == "worse"
    said = svface("eval", "verify", "new.npz", "people", "--baseline", "picky.npz").out
    assert "is better than picky.npz" in said and "only the baseline lacks" in said


def test_two_ranks_give_the_same_and_a_worse_model_fails_the_job(svface, rows, tmp_path):
    words = "old.npz", "people", "--far", FAR, "--baseline", "new.npz", "--fail-if", "worse", "--json"
    done = run(["svface", "eval", "verify", *words, "--nproc", 2], tmp_path)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["baseline"] == compared(svface, "old.npz", "new.npz")["baseline"]
    for verdict, code in ("worse", 0), ("not-better", 1):
        words = "new.npz", "people", "--baseline", "new.npz", "--fail-if", verdict
        assert run(["svface", "eval", "verify", *words], tmp_path).returncode == code


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--fail-if", "worse"], "--baseline: is not given"),
        (["--baseline", "gone.onnx"], "gone.onnx: no such"),
        (["--baseline", "old.npz", "--baseline-std", "0"], "--baseline-std: '0' will not do"),
        (["--baseline", "old.npz", "--baseline-bgr"], "used as they are"),
        (["--baseline", "old.npz", "--far", 1e-6], "cannot be compared"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(svface, rows, words, message):
    with pytest.raises(InputError, match=message):
        svface("eval", "verify", "new.npz", "people", *words)


def test_the_default_rate_is_one_that_the_baselines_fewer_faces_resolve(svface, rows, tmp_path):
    np.savez(tmp_path / "few.npz", paths=NAMES[:44], embeddings=rows[1][:44])  # 880 impostor pairs
    words = "eval", "verify", "new.npz", "people", "--baseline", "few.npz", "--json"
    found = svface(*words).json
    assert found["far"] == 0.001 and found["baseline"] == svface(*words, "--far", 0.002).json["baseline"]


def test_the_report_shows_what_got_worse_and_only_a_real_difference_is_bold(svface, rows, tmp_path):
    def page(*files):
        svface("report", *files, "--out", "page.html", "--overwrite")
        return (tmp_path / "page.html").read_text()

    found = compared(svface, "old.npz", "new.npz", "--save", "worse.json")["baseline"]
    compared(svface, "old.npz", "old.npz", "--save", "same.json")
    np.savez(tmp_path / "blind.npz", paths=NAMES, embeddings=np.random.default_rng(0).normal(size=(160, 8)))
    compared(svface, "blind.npz", "blind.npz", "--save", "blind.json")
    text, pair = page("worse.json"), found["worst"][0]
    assert f"<b>{found['difference']:+.4f}" in text and f"<b>{found['new_tar']:.4f}</b><td><b>-" in text
    assert f"was {pair['baseline_score']:.3f}<small>{pair['names'][0]}" in text and "<img" not in text
    assert "<b>" not in page("same.json") and "<b>" not in page("same.json", "same.json")
    assert re.findall("<b>(.*?)</b>", page("blind.json", "same.json")) == [f"{found['new_tar']:.4f}"]


def test_models_are_compared_with_their_own_input_and_pictures_are_kept_on_request(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    pairs_bin(tmp_path / "dev.bin")
    people_folder(tmp_path / "people", people=12)
    for command, figure in (
        (["pairs", "m.onnx", "dev.bin"], "accuracy"),
        (["verify", "m.onnx", "people", "--aligned"], "tar"),
    ):
        words = "eval", *command, "--save", "s.json", "--overwrite", "--json"
        plain, skewed = (svface(*words, *flags).json[figure] for flags in ([], ["--mean", -1e7]))
        found = svface(*words, "--baseline", "m.onnx", "--baseline-mean", -1e7).json["baseline"]
        assert (found[f"new_{figure}"], found[figure]) == pytest.approx((plain, skewed)) and skewed < plain
        for flags in [], ["--pictures"]:
            svface(*words, "--mean", -1e7, "--baseline", "m.onnx", *flags)
            worst = json.loads((tmp_path / "s.json").read_text())["baseline"]["worst"]
            assert {len(pair["jpegs"]) for pair in worst} == {2 * len(flags)}


def test_a_lists_interval_is_that_of_leaving_out_each_person_in_turn():
    rng = np.random.default_rng(0)
    pairs = rng.integers(200, size=(2000, 2))
    pairs[::2, 1] = pairs[::2, 0]
    same = np.equal(*pairs.T)
    right = rng.random((2000, 2)) < [0.9, 0.8]
    scores = np.where(right == same[:, None], 0.8, 0.1)
    found = compare_listed_pairs(scores, pairs, same, np.arange(2000) // 200, np.arange(200), (), unnamed)
    gains = np.subtract(*right.T.astype(float))
    left_out = [gains[(pairs != person).all(1)].mean() for person in range(200)]
    reach = stats.t.ppf(0.975, 199) * np.sqrt(199 * np.var(left_out))
    low, high = found.overall.interval
    assert ((low + high) / 2, (high - low) / 2) == pytest.approx((gains.mean(), reach), rel=0.01)


@pytest.mark.parametrize("freedom", [1, 2, 3.5, 9, 100])
def test_students_quantile(freedom):
    assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=0.01)


@pytest.mark.quick
def test_the_intervals_hold_the_true_difference_as_often_as_they_say():
    """In 100 runs a true 95% is rarely below 89%. scripts/studies/baseline-coverage takes more runs."""
    models = TwoModels(0.05)
    all_pairs = [models.verify(seed, 100, 1e-2).overall for seed in range(100)]
    listed = [models.pairs(seed, 300, 2000).overall for seed in range(100)]
    for found, truth in (all_pairs, models.true_tar_gain(1e-2)), (listed, models.true_accuracy_gain()):
        assert coverage(found, truth) >= 0.89
        reach = np.mean([each.interval[1] - each.difference for each in found])
        assert reach < 1.3 * 1.96 * np.std([each.difference for each in found])  # and not by being wide
