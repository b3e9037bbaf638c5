"""From the benchmarks' own kinds of files to results."""

import json
import os
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from scipy.io import savemat
from skimage.transform import SimilarityTransform, warp

from support import brute_force
from support.datasets import encode, people_folder
from support.images import embed_crops
from support.models import pairs_bin, settled_model
from support.photos import TEMPLATE, scene
from support.training import run_all
from svface.pipelines.data.formats.bin_file import read_bin
from svface.pipelines.evaluate.benchmarks import protocols as benchmarks
from svface.pipelines.evaluate.benchmarks.options import Evaluation
from svface.pipelines.evaluate.formats.ijb_lists import read_ijb
from svface.pipelines.evaluate.formats.megaface_lists import read_distractors, read_labelled, read_noise
from svface.pipelines.inference import passes
from svface.pipelines.inference.embedder import Embedder
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.models.files.onnx import export_model
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.models.preprocessing import Overrides
from svface.pipelines.prepare.pack_pairs import pack_pairs
from svface.pipelines.report.page import write_report
from svface.pipelines.report.results import Results
from svface.pipelines.runtime.errors import InputError
from svface.pipelines.runtime.hardware.machine import cache_folder
from svface.pipelines.runtime.job import Job

CPU = Job(device=torch.device("cpu"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(*settled_model(), path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return path


@pytest.fixture
def lists(tmp_path, monkeypatch):
    """Ten people as probes and twenty more as distractors, in several parts of the cache."""
    monkeypatch.setattr(passes, "USUAL_BATCH", 7)
    names = sorted(str(path.relative_to(tmp_path)) for path in people_folder(tmp_path, 30).glob("*/*.jpg"))
    (tmp_path / "probes.json").write_text(
        json.dumps({"path": names[:30], "id": [n[:10] for n in names[:30]]})
    )
    (tmp_path / "others.json_60_1").write_text(json.dumps({"path": names[30:]}))
    return {"probes": tmp_path / "probes.json", "distractors": tmp_path / "others.json_60_1"}


def test_every_kind_of_model_and_any_number_of_ranks_give_the_same(model, lists, tmp_path):
    embed_crops(model, tmp_path, saved := tmp_path / "all.npz")
    rows = np.load(saved)["embeddings"]
    ranks = brute_force.megaface_ranks(rows[:30], np.arange(30) // 3, rows[30:])
    expected = [np.mean(ranks <= rank) for rank in range(1, 101)]
    assert expected[0] > 0
    for each in model, export_model(model, tmp_path / "model.onnx").path, saved:
        assert benchmarks.megaface(Evaluation(each), CPU, **lists).cmc == expected
    (outcome,) = run_all(2, partial(benchmarks.megaface, Evaluation(model, cache=False), **lists))
    assert [found.cmc for found in outcome.results] == [expected] * 2


def test_only_what_changed_is_embedded_again(model, lists, tmp_path, monkeypatch):
    counts, checked = [], Embedder.checked
    monkeypatch.setattr(
        Embedder, "checked", lambda self, raw, names: counts.append(len(raw)) or checked(self, raw, names)
    )

    def embedded(*evaluation, **options):
        counts.clear()
        benchmarks.megaface(Evaluation(*evaluation, **options), CPU, **lists)
        return sum(counts)

    assert [embedded(model), embedded(model), embedded(model, flip=False)] == [90, 0, 90]
    (noise := tmp_path / "noise.txt").write_text("person_010/0.jpg")
    benchmarks.megaface(Evaluation(model), CPU, **lists, distractor_noise=noise)
    assert sum(counts) == 90  # none since
    (tmp_path / "person_000/0.jpg").write_bytes((tmp_path / "person_020/0.jpg").read_bytes())
    assert embedded(model) == 7
    for file in cache_folder().glob("embeddings-*/*/*.npy"):
        os.truncate(file, 200)
    save_model(*settled_model(dim=8), other := tmp_path / "other.safetensors")
    assert [embedded(model), embedded(other), embedded(model, cache=False)] == [90] * 3


def test_a_missing_or_corrupt_image_is_named(model, lists, tmp_path):
    (tmp_path / "person_003/1.jpg").rename(tmp_path / "person_003/1.png")  # found all the same
    (tmp_path / "person_015/2.jpg").unlink()
    embed_crops(model, tmp_path, saved := tmp_path / "all.npz")
    for each in model, saved:
        with pytest.raises(InputError, match=r"(?s)1 of 60 images.*person_015/2\.jpg"):
            benchmarks.megaface(Evaluation(each), CPU, **lists)
    (tmp_path / "person_015/2.jpg").write_text("<html>")
    (outcome,) = run_all(2, partial(benchmarks.megaface, Evaluation(model), **lists))
    assert "person_015/2.jpg: not a JPEG" in outcome.error(InputError)


@pytest.mark.quick
def test_noise_lists_clean_and_are_counted(model, lists, tmp_path):
    (tmp_path / "noise.txt").write_text("# found by eye\n0.9\tperson_010/0.png\nperson_099/0.jpg\n")
    (tmp_path / "person_010/0.jpg").unlink()
    found = benchmarks.megaface(Evaluation(model), CPU, **lists, distractor_noise=tmp_path / "noise.txt")
    assert (found.name, found.curves.impostor_pairs) == ("megaface-60-cleaned", 30 * 60)
    assert "1 distractors match the 2 entries" in " ".join(found.notes)


def test_megafaces_own_lists(real_data, tmp_path):
    names, people = read_labelled(real_data / "formats/megaface/facescrub_features_list.json")
    assert sum(count * (count - 1) for count in np.bincount(people)) == 153_634 and len(names) == 3530
    assert len(read_distractors(real_data / "formats/megaface/megaface_features_list.json_100_1")) == 100
    (tmp_path / "noise.txt").write_text("J.K._Simmons_24753.jpg\r\nJ.K._Simmons_24834\r\n")
    assert read_noise(tmp_path / "noise.txt", names, 1)[0].sum() == 2


@pytest.mark.parametrize(
    "text",
    [
        "a b/1.jpg\na b/2.jpg\nc/1.jpg\n",
        "\ufeffpath\r\na b\\1.jpg\r\n\r\na b\\2.jpg\r\nc\\1.jpg",
        "path;person\na b/1.jpg;7\na b/2.jpg;7\nc/1.jpg;8\n",
    ],
)
def test_labelled_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "list.txt").write_bytes(text.encode())
    names, people = read_labelled(tmp_path / "list.txt")
    assert (names, people.tolist()) == (["a b/1.jpg", "a b/2.jpg", "c/1.jpg"], [0, 0, 1])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("list.txt", "a/1.jpg a\na/1.jpg b\n", "a/1.jpg is listed more than once"),
        ("list.txt", "a/1.jpg\nb/1.jpg\n", "no genuine pair"),
        ("list.txt", "1.jpg\n2.jpg\n", "has no person"),
        ("list.json", '{"path": ["a.jpg"], "id": []}', "lacks a list"),
        ("list.json", '{"path": ["a.jpg"', "not JSON"),
    ],
)
def test_a_bad_labelled_list_is_explained(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_labelled(tmp_path / name)


def test_trillion_saves_results_and_overwrites_nothing_else(model, lists, tmp_path):
    found = benchmarks.trillion(Evaluation(model, save=tmp_path / "found.json"), CPU, *lists.values())
    assert found.curves.impostor_pairs == 30 * 27 // 2 + 30 * 60
    assert Results.read(tmp_path / "found.json").curves == found.curves
    with pytest.raises(InputError, match=r"probes\.json: already exists, and holds no scores"):
        benchmarks.trillion(Evaluation(model, save=lists["probes"]), CPU, *lists.values())


def test_a_file_that_is_not_blufrs_is_explained(model, tmp_path):
    savemat(tmp_path / "other.mat", {"x": 1})
    (tmp_path / "cut.mat").write_bytes((tmp_path / "other.mat").read_bytes()[:140])
    for name, cause in ("other.mat", "no variable 'imageList'"), ("cut.mat", "cannot be read"):
        with pytest.raises(InputError, match=cause):
            benchmarks.blufr(Evaluation(model), CPU, tmp_path / name)


def ijb_set(folder, images=60):
    """Template ids have gaps, and a medium's id occurs in several templates."""
    rng = np.random.default_rng(0)
    templates, media, scores = (
        rng.integers(20, size=images) * 7 + 3,
        rng.integers(3, size=images),
        rng.random(images),
    )
    (folder / "meta").mkdir()
    (folder / "loose_crop").mkdir()
    marked, members, marks = [], [], []
    for at in range(images):
        photo, _, (points,) = scene((30 + at % 3, 32, 0.3), height=64, width=64, seed=int(templates[at]))
        (folder / f"loose_crop/{at}.png").write_bytes(encode(photo, "PNG"))
        marked.append((photo, points))
        members.append(f"{at}.png {templates[at]} {media[at]}\n")
        marks.append(" ".join(map(str, [f"{at}.png", *points.ravel(), scores[at]])) + "\n")
    pairs = [(a, b, int(rng.random() < 0.3)) for a in set(templates) for b in set(templates) if a < b]
    (folder / "meta/ijbc_face_tid_mid.txt").write_text("".join(members))
    (folder / "meta/ijbc_name_5pts_score.txt").write_text("".join(marks))
    (folder / "meta/ijbc_template_pair_label.txt").write_text(
        "".join(f"{a} {b} {same}\n" for a, b, same in pairs)
    )
    return marked, templates, media, scores, pairs


@pytest.mark.parametrize(
    ("lengths", "detector", "rule"), [(True, True, "nearest"), (False, False, "default")]
)
def test_ijb(model, tmp_path, lengths, detector, rule):
    marked, templates, media, scores, pairs = ijb_set(tmp_path)
    fits = [
        (photo, SimilarityTransform.from_estimate(points, TEMPLATE * 32 / 112)) for photo, points in marked
    ]
    crops = [warp(photo, fit.inverse, output_shape=(32, 32), preserve_range=True) for photo, fit in fits]
    raw = open_embedder(model, "cpu").raw([crop.round().astype(np.uint8) for crop in crops])
    np.savez(saved := tmp_path / "raw.npz", paths=[f"{at}.png" for at in range(60)], embeddings=raw)

    raw = raw / np.linalg.norm(raw, axis=1, keepdims=True) ** (not lengths) * scores[:, None] ** detector
    pooled = brute_force.ijb_templates(raw, templates, media)
    genuine, impostor = ([pooled[a] @ pooled[b] for a, b, same in pairs if same == kind] for kind in (1, 0))
    exact, aligned = (
        benchmarks.ijb(Evaluation(m), CPU, tmp_path, lengths, detector, rule) for m in (saved, model)
    )
    assert exact.name == "ijbc" and exact.figures["accuracy"] is None
    for point in exact.curves.points:
        assert (point.tar, point.achieved_far) == brute_force.point(genuine, impostor, point.far, rule)
    assert aligned.curves.points[-1].threshold == pytest.approx(exact.curves.points[-1].threshold, abs=0.01)


@pytest.mark.parametrize(("mark", "ending"), [(",", "\r\n"), ("\t", "\r"), (";", ";\n\n")])
def test_ijbs_lists_as_spreadsheets_save_them(tmp_path, mark, ending):
    ijb_set(tmp_path, 20)
    clean = read_ijb(tmp_path)
    for file in (tmp_path / "meta").iterdir():
        file.write_bytes(
            f"\ufeffsome titles\n{file.read_text()}".replace(" ", mark).replace("\n", ending).encode()
        )
    saved = read_ijb(tmp_path / "meta")
    for key in "names", "landmarks", "scores", "templates", "media", "pairs", "same":
        assert np.array_equal(getattr(saved, key), getattr(clean, key))


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("template_pair_label", "3 4 1\n", "line 3: .* two templates"),
        ("template_pair_label", "3 x\n", "line 3: .*template1"),
        ("face_tid_mid", "other.png 3 1\n", "line 3: .*other.png, as in line 3"),
        ("name_5pts_score", "2.png" + " 1" * 11 + "\n", "line 3: .*five points"),
    ],
)
def test_a_bad_row_of_ijbs_is_named(tmp_path, name, row, cause):
    ijb_set(tmp_path, 20)
    rows = (file := tmp_path / f"meta/ijbc_{name}.txt").read_text().splitlines(keepends=True)
    file.write_text("".join([*rows[:2], row, *rows[3:]]))
    with pytest.raises(InputError, match=cause):
        read_ijb(tmp_path)


def test_a_packed_list_is_the_published_bin(real_data, tmp_path):
    pack_pairs(real_data / "lfw/pairs.txt", out := tmp_path / "dev.bin", real_data / "lfw/test")
    (images, same), (published, published_same) = read_bin(out), read_bin(real_data / "lfw/dev.bin")
    assert images == published and np.array_equal(same, published_same)
    with pytest.raises(InputError, match="already exists"):
        pack_pairs(real_data / "lfw/pairs.txt", out)


def test_a_list_with_all_genuine_pairs_first_keeps_its_folds_in_a_bin(model, lists, tmp_path):
    rows = [(p, p, 1) for p in range(20)] + [(p, p + 1, 0) for p in range(20)]
    text = "".join(f"person_{a:03}/0.jpg {same}\nperson_{b:03}/1.jpg {same}\n" for a, b, same in rows)
    (file := tmp_path / "pairs.txt").write_text(text)
    pack_pairs(file, out := tmp_path / "pairs.bin")
    assert read_bin(out)[1].tolist() == [True, True, False, False] * 10
    embed_crops(model, tmp_path, saved := tmp_path / "all.npz")
    found = [benchmarks.pairs(Evaluation(m), CPU, f) for m, f in [(model, file), (model, out), (saved, file)]]
    assert len({each.figures["accuracy"] for each in found}) == 1


def test_a_bin_takes_saved_embeddings_in_its_order(model, tmp_path):
    pixels, _ = pairs_bin(file := tmp_path / "dev.bin")
    np.savez(saved := tmp_path / "rows.npz", embeddings=open_embedder(model, "cpu")(pixels))
    first, second = (benchmarks.pairs(Evaluation(each), CPU, file) for each in (model, saved))
    assert first.figures["auc"] == second.figures["auc"] > 0.6


def test_onnx_files_with_one_graph_and_other_weights_share_no_cache(model, lists, tmp_path):
    graph, thresholds = onnx.load(export_model(model, tmp_path / "model.onnx").path), []
    for name in "a", "b":
        copy = onnx.load_from_string(graph.SerializeToString())
        (tmp_path / name).mkdir()
        onnx.save(copy, tmp_path / name / "m.onnx", save_as_external_data=True, location="weights.bin")
    weights = tmp_path / "b/weights.bin"
    np.fromfile(weights, np.float32)[::-1].tofile(weights)
    for name in "a", "b":
        found = benchmarks.trillion(Evaluation(tmp_path / name / "m.onnx"), CPU, *lists.values())
        thresholds.append(found.curves.points[-1].threshold)
    assert thresholds[0] != thresholds[1]


@pytest.mark.parametrize(
    ("listed", "saved"),
    [("./{}", "crops/{}"), ("/data/fs/{}", "fs/{}"), ("{}", "x\\y\\{}"), ("a/b/{}", "{}")],
)
def test_saved_paths_may_start_elsewhere(tmp_path, listed, saved):
    names = [f"p{person}/{shot}.jpg" for person in range(3) for shot in range(2)]
    (tmp_path / "probes.txt").write_text("\n".join(listed.format(name) for name in names))
    (tmp_path / "others.txt").write_text("k/l/m/n/o/1.jpg\nk/l/m/n/o/0.jpg")
    paths = ["k/l/m/n/o/0.png", *(saved.format(name) for name in names[::-1]), "k/l/m/n/o/1.jpg"]
    np.savez(tmp_path / "rows.npz", paths=paths, embeddings=np.eye(5)[[3, 0, 0, 1, 1, 2, 2, 4]])
    lists = tmp_path / "probes.txt", tmp_path / "others.txt"
    assert benchmarks.megaface(Evaluation(tmp_path / "rows.npz"), CPU, *lists).figures["accuracy"] == 1


def test_mistakes_are_refused_before_any_embedding(model, lists, tmp_path):
    (tmp_path / "mixed.txt").write_text("person_020/0.jpg\n./person_001/2.png")
    with pytest.raises(InputError, match=r"person_001/2\.png is in probes\.json too"):
        benchmarks.megaface(Evaluation(model), CPU, lists["probes"], tmp_path / "mixed.txt")
    with pytest.raises(InputError, match="cannot be written"):
        benchmarks.blufr(Evaluation(model, save=lists["probes"] / "x.json"), CPU, tmp_path / "none.mat")


def test_a_run_keeps_the_scores_of_two_lists_with_one_name(model, lists, tmp_path):
    shutil.copytree(model.parent, run := tmp_path / "run")
    for name in "metrics.jsonl", "config.yaml":
        (run / name).touch()
    for count in 20, 22, 22:
        pairs_bin(tmp_path / "dev.bin", count)
        benchmarks.pairs(Evaluation(run), CPU, tmp_path / "dev.bin")
    assert write_report(run).read_text().count("<h2>dev.") == 2


def test_a_runs_report_shows_its_best_models_scores_beside_its_last_ones(model, tmp_path):
    for folder in (run := tmp_path / "run"), run / "best":
        shutil.copytree(model.parent, folder)
    for name in "metrics.jsonl", "config.yaml":
        (run / name).touch()
    pairs_bin(tmp_path / "dev.bin")
    for folder in run, run / "best":
        benchmarks.pairs(Evaluation(folder), CPU, tmp_path / "dev.bin")
    assert (page := write_report(run / "best")) == run / "report.html"
    assert "<h2>dev<" in page.read_text() and "<h2>dev-best<" in page.read_text()


def test_embeddings_are_not_reused_across_precisions_or_preprocessings(model, tmp_path):
    onnx = export_model(model, tmp_path / "m.onnx").path
    pairs_bin(file := tmp_path / "dev.bin")
    for each, choices in (model, [{"precision": "bfloat16"}]), (onnx, []):
        choices += [
            {},
            *({"overrides": Overrides(**given)} for given in [{"mean": 9}, {"std": 9}, {"bgr": True}]),
        ]
        cached, fresh = (
            [benchmarks.pairs(Evaluation(each, cache=cache, **choice), CPU, file).worst for choice in choices]
            for cache in (True, False)
        )
        assert cached == fresh and len({worst[0].score for worst in cached}) == len(choices)
    with pytest.raises(InputError, match="--bgr: saved embeddings are used as they are"):
        benchmarks.pairs(Evaluation(tmp_path / "rows.npz", overrides=Overrides(bgr=True)), CPU, file)


def test_a_cache_with_gaps_gives_the_same(model, lists):
    expected = benchmarks.megaface(Evaluation(model), CPU, **lists)
    for file in sorted(cache_folder().glob("embeddings-*/*/*.npy"))[::2]:
        file.unlink()
    assert [benchmarks.megaface(Evaluation(model), CPU, **lists).cmc for _ in range(2)] == [expected.cmc] * 2


def test_strangers_that_all_look_alike_get_a_warning(model, tmp_path, caplog):
    pairs_bin(file := tmp_path / "dev.bin")
    assert (
        benchmarks.pairs(Evaluation(model), CPU, file).figures["preprocessing"] == "RGB, (x - 127.5) / 127.5"
    )
    assert "nearly parallel" not in caplog.text
    benchmarks.pairs(Evaluation(model, overrides=Overrides(mean=1e4)), CPU, file)
    assert "different faces are nearly parallel" in caplog.text
