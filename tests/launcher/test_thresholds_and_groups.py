import itertools
import json
import shutil

import numpy as np
import pytest

from support.cleaning import write_files
from support.datasets import encode, picture, write_records
from support.models import pooling_model, settled_model
from support.photos import portraits
from support.processes import run
from svface import InputError, NoThreshold, Recognizer
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.evaluate.benchmarks import verify
from svface.pipelines.models.files.thresholds import read_thresholds
from svface.pipelines.models.files.weights import save_model

PEOPLE, SHOTS, PLAIN = 24, 4, ("--aligned", "--no-flip")


class Crops:
    def __init__(self, folder):
        self.embed, self.people = pooling_model(folder / "m.onnx"), np.arange(PEOPLE).repeat(SHOTS)
        self.names = [f"p{who:02}/p{who:02}_{at % SHOTS + 1:04}.png" for at, who in enumerate(self.people)]
        noise = np.random.default_rng(0).normal(0, 45, (len(self.names), 4, 4, 3)).repeat(8, 1).repeat(8, 2)
        self.pixels = [
            (picture(who) + n).clip(0, 255).astype(np.uint8)
            for who, n in zip(self.people, noise, strict=True)
        ]
        for name, pixels in zip(self.names, self.pixels, strict=True):
            (folder / "people" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "people" / name).write_bytes(encode(pixels, "PNG"))
        (folder / "groups.csv").write_text("".join(f"p{who:02},{'ab'[who % 2]}\n" for who in range(PEOPLE)))
        self.pairs = np.array(list(itertools.combinations(range(len(self.names)), 2)))
        self.same = np.equal(*self.people[self.pairs.T])
        self.scores = np.einsum("ij,ij->i", *self.embed(self.pixels)[self.pairs.T])

    def threshold(self, far, chosen=True):
        impostors = np.sort(self.scores[~self.same & chosen])[::-1]
        return impostors[int(far * len(impostors))]

    def assert_groups(self, found, threshold, chosen=True):
        for number, name in enumerate("ab"):
            within = (self.people[self.pairs] % 2 == number).all(1) & chosen
            assert found[name]["far"] == pytest.approx(np.mean(self.scores[within & ~self.same] > threshold))
            assert found[name]["frr"] == pytest.approx(np.mean(self.scores[within & self.same] <= threshold))
            assert found[name]["people"] == PEOPLE / 2 and found[name]["frr"] > 0


@pytest.fixture
def crops(tmp_path):
    return Crops(tmp_path)


@pytest.mark.quick
def test_a_folder_a_list_a_set_and_saved_embeddings_give_the_rates_of_all_pairs(svface, crops, tmp_path):
    rows = [f"{name};{name[:3]}\r\n" for name in reversed(crops.names)]
    (tmp_path / "list.csv").write_text("".join(["Path;Person\r\n", *rows]))
    svface("pack", "people", "packed")
    svface("embed", "m.onnx", "people", "saved.npz", *PLAIN)
    threshold = crops.threshold(0.01)
    for words in (
        ["m.onnx", "people", *PLAIN],
        ["m.onnx", "list.csv", "--images", "people", *PLAIN],
        ["m.onnx", "packed", *PLAIN],
        ["saved.npz", "people"],
    ):
        found = svface("eval", "verify", *words, "--far", 0.01, "--groups", "groups.csv", "--json").json
        assert found["threshold"] == pytest.approx(threshold, abs=1e-5)
        assert found["tar"] == pytest.approx(np.mean(crops.scores[crops.same] > threshold))
        crops.assert_groups(found["groups"], threshold)


def test_two_ranks_give_the_same(crops, tmp_path):
    done = run(["svface", "eval", "verify", "m.onnx", "people", *PLAIN, "--nproc", 2, "--json"], tmp_path)
    assert json.loads(done.stdout)["threshold"] == pytest.approx(crops.threshold(1e-3), abs=1e-5), done.stderr


def test_bfw_rfw_and_a_file_of_groups_are_rated_at_one_threshold(svface, crops, tmp_path):
    names, groups = np.array(crops.names)[crops.pairs], np.array(["a", "b"])[crops.people[crops.pairs] % 2]
    rows = zip(names.tolist(), crops.same.tolist(), groups.tolist(), strict=True)
    lines = [f"{at % 5},{a},{b},{same:d},{g},{h}\n" for at, ((a, b), same, (g, h)) in enumerate(rows)]
    (tmp_path / "people/bfw.csv").write_text("".join(["fold,p1,p2,label,att1,att2\n", *lines]))
    (tmp_path / "people/plain.csv").write_text(
        "".join(",".join(line.split(",")[1:4]) + "\n" for line in lines)
    )
    for words in ["people/bfw.csv"], ["people/plain.csv", "--groups", "groups.csv"]:
        found = svface("eval", "pairs", "m.onnx", *words, "--no-flip", "--far", 0.02, "--json").json
        crops.assert_groups(found["groups"], crops.threshold(0.02))

    for group in "ab":
        shutil.copytree(tmp_path / "people", tmp_path / "rfw/data" / group)
        (tmp_path / "rfw/txts" / group).mkdir(parents=True)
        own = names[(groups == group).all(1)].tolist()
        rows = [
            f"{a[:3]}\t{a[-5]}\t{b[:3] * (a[:3] != b[:3])}\t{b[-5]}\n".replace("\t\t", "\t") for a, b in own
        ]
        (tmp_path / f"rfw/txts/{group}/{group}_pairs.txt").write_text("".join(rows))
    found, within = svface("eval", "pairs", "m.onnx", "rfw", "--no-flip", "--json").json, np.equal(*groups.T)
    crops.assert_groups(found["groups"], crops.threshold(1e-3, within), within)
    assert found["groups"]["a"]["too_small"] == ["far"]


def test_compare_answers_only_by_a_stored_threshold(svface, crops, tmp_path):
    best = crops.pairs[np.where(crops.same, crops.scores, -1).argmax()]
    first, second, stranger = (f"people/{crops.names[at]}" for at in (*best, (best[0] + 40) % 96))
    compare = "compare", "m.onnx", first, second, *PLAIN
    assert "--store-thresholds" in svface(*compare).out
    assert svface(*compare, "--json").json["same_person"] is None
    with pytest.raises(NoThreshold, match="no stored threshold"):
        svface(*compare, "--far", 0.01)
    with pytest.raises(InputError, match="nothing was stored"):
        svface("eval", "verify", "m.onnx", "people", *PLAIN, "--far", 1e-6, "--store-thresholds")

    svface("eval", "verify", "m.onnx", "people", *PLAIN, "--far", 0.03, "--store-thresholds")
    found = svface(*compare, "--json").json
    assert (found["same_person"], found["far"]) == (True, 0.03)
    recognizer = Recognizer("m.onnx", aligned=True, flip=False)
    for asked, stored in (None, 0.03), (0.01, 0.01), (0.004, 0.002):
        assert recognizer.threshold(asked) == pytest.approx(crops.threshold(stored), abs=1e-5)
    assert recognizer.same_person(first, second) and not recognizer.same_person(first, stranger, 1e-3)
    with pytest.raises(NoThreshold, match=r"down to FAR 0\.0005"):
        recognizer.threshold(1e-6)
    assert "measured without flip fusion" in svface(*compare[:-1]).out
    assert svface(*compare[:-1], "--json").json["same_person"] is None


def test_a_gallery_model_embeds_the_second_image(svface, crops, tmp_path):
    other = pooling_model(tmp_path / "other.onnx", seed=1)(crops.pixels)
    crops.scores = (crops.embed(crops.pixels)[crops.pairs[:, 0]] * other[crops.pairs[:, 1]]).sum(1)
    said = svface("eval", "verify", "m.onnx", "people", *PLAIN, "--gallery-model", "other.onnx", "--json")
    assert said.json["threshold"] == pytest.approx(crops.threshold(1e-3), abs=1e-5)
    assert "neither model is known" in said.err
    said = svface("eval", "verify", "m.onnx", "people", *PLAIN, "--gallery-model", "other.onnx", "--std", 128)
    assert "embedded by other.onnx, from RGB, (x - 127.5) / 128" in " ".join(said.out.split())
    pooling_model(tmp_path / "narrow.onnx", dim=8)
    with pytest.raises(InputError, match="has 8 dimensions"):
        svface("eval", "verify", "m.onnx", "people", *PLAIN, "--gallery-model", "narrow.onnx")


def test_photos_without_a_face_count_for_their_group_also_after_alignment(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx", side=112)
    portraits(tmp_path / "photos", ["a", "b", "<c>"], shots=3)
    (tmp_path / "photos/b/wall.jpg").write_bytes(encode(np.full((160, 160, 3), 128, np.uint8)))
    (tmp_path / "photos/a/broken.jpg").write_text("<html>")
    (tmp_path / "groups.csv").write_text("a,<i>\nb,y\n<c>,y\n")
    svface("align", "photos", "aligned")
    for people in "photos", "aligned":
        found = svface(
            "eval",
            "verify",
            "m.onnx",
            people,
            "--groups",
            "groups.csv",
            "--save",
            "r.json",
            "--overwrite",
            "--json",
        ).json
        assert (found["images"], found["far"], len(found["skipped"])) == (9, 0.05, 2)
        assert [(group["no_face"], group["too_small"]) for group in found["groups"].values()] == [
            (0, ["far", "frr"]),
            (1, ["far", "frr"]),
        ]
    svface("report", "r.json", "--out", "card.html")
    page = (tmp_path / "card.html").read_text()
    for part in "<td>&lt;i&gt;<td>1<td>3<td>0", "too small to judge", "Model card", "(x - 127.5) / 127.5":
        assert part in page


def test_a_set_without_both_kinds_of_pair_is_refused(svface, tmp_path):
    pooling_model(tmp_path / "m.onnx")
    for labels in [0, 0, 0], [0, 1, 2]:
        write_records(tmp_path / str(labels[1]), [(label, encode(picture(label))) for label in labels])
        with pytest.raises(InputError, match="at least two people"):
            svface("eval", "verify", "m.onnx", labels[1], "--aligned")


@pytest.mark.parametrize(
    ("file", "ending"),
    [(b"no image", r"cannot be read \(.*\)"), (encode(np.zeros((128, 128, 3), np.uint8)), "add --aligned")],
    ids=["corrupt", "no face"],
)
def test_a_set_that_loses_its_pairs_is_refused_with_the_cause(svface, tmp_path, file, ending):
    pooling_model(tmp_path / "m.onnx")
    write_files(tmp_path / "people", dict.fromkeys(["a/0.jpg", "a/1.jpg", "b/0.jpg"], file))
    with pytest.raises(InputError, match=rf"once 3 images are skipped.*{ending}\.$"):
        svface("eval", "verify", "m.onnx", "people")


def test_a_few_people_neither_replace_good_thresholds_nor_raise_the_default_rate(svface, crops, tmp_path):
    for person in "p00", "p01", "p02":
        shutil.copytree(tmp_path / "people" / person, tmp_path / "few" / person)
    svface("eval", "verify", "m.onnx", "few", *PLAIN, "--store-thresholds")
    with pytest.raises(NoThreshold, match=r"none for 0\.001.*With --far"):
        Recognizer("m.onnx", aligned=True, flip=False).threshold()
    for _ in range(2):  # as much evidence again needs no flag
        svface("eval", "verify", "m.onnx", "people", *PLAIN, "--store-thresholds")
    good, few = (tmp_path / "m.onnx").read_bytes(), ("eval", "verify", "m.onnx", "few", *PLAIN)
    for far in [], ["--far", 0.1]:
        with pytest.raises(InputError, match=r"from 24 people.*from 3 people.*--overwrite"):
            svface(*few, "--store-thresholds", *far)
    assert (tmp_path / "m.onnx").read_bytes() == good

    svface(*few, "--store-thresholds", "--overwrite")
    with pytest.raises(NoThreshold, match=r"none for 0\.001"):
        Recognizer("m.onnx", aligned=True, flip=False).threshold()
    svface(*few, "--store-thresholds", "--far", 0.1)
    expected = crops.threshold(0.1, (crops.people[crops.pairs] < 3).all(1))
    assert Recognizer("m.onnx", aligned=True, flip=False).threshold() == pytest.approx(expected, abs=1e-5)


def test_thresholds_bring_their_preprocessing_and_apply_with_no_other(svface, crops):
    store = "eval", "verify", "m.onnx", "people", *PLAIN, "--store-thresholds"
    svface(*store, "--mean", "123.675,116.28,103.53", "--std", 58.395, "--bgr")
    plain = {"aligned": True, "flip": False}
    told = Recognizer("m.onnx", mean=(123.675, 116.28, 103.53), std=58.395, bgr=True, **plain)
    untold = Recognizer("m.onnx", **plain)
    assert np.array_equal(untold.embed(crops.pixels), told.embed(crops.pixels))
    assert untold.threshold() == told.threshold()
    with pytest.raises(NoThreshold, match="measured with the preprocessing BGR"):
        Recognizer("m.onnx", bgr=False, **plain).same_person(*crops.pixels[:2])
    with pytest.raises(InputError, match=r"gets no thresholds.*nearly the same"):
        svface(*store, "--mean", 1e4)


def test_thresholds_stay_with_their_weights_when_the_file_is_replaced(svface, crops, tmp_path, monkeypatch):
    store = "eval", "verify", "m.onnx", "people", *PLAIN, "--store-thresholds"
    svface(*store)
    opened, score = Recognizer("m.onnx", aligned=True, flip=False), verify.score_all_pairs

    def replacing(*arguments):
        pooling_model(tmp_path / "m.onnx", seed=1)
        return score(*arguments)

    monkeypatch.setattr(verify, "score_all_pairs", replacing)
    with pytest.raises(InputError, match="was replaced while"):
        svface(*store)
    assert read_thresholds(tmp_path / "m.onnx") is None
    assert opened.threshold() == pytest.approx(crops.threshold(1e-3), abs=1e-5)


def test_thresholds_are_not_stored_from_the_people_that_a_run_trained_on(svface, crops, tmp_path):
    def store(model, people):
        return svface("eval", "verify", model, people, *PLAIN, "--store-thresholds")

    (run := tmp_path / "run").mkdir()
    provenance = {"data_fingerprint": open_dataset([tmp_path / "people"]).fingerprint, "identities": PEOPLE}
    for file in run / "model.safetensors", tmp_path / "sent.safetensors":
        save_model(*settled_model(), file, json.dumps(provenance))
    for person in "p00", "p01", "p02":
        shutil.copytree(tmp_path / "people" / person, tmp_path / "few" / person)
    config = {"data": {"train": [str(tmp_path / "people")], "exclude": ["p00"]}}
    (run / "config.yaml").write_text(json.dumps(config))
    for model, people, count in ("run", "few", "2 of its 3"), ("sent.safetensors", "people", "24 of its 24"):
        with pytest.raises(InputError, match=f"{count} people are in the training set"):
            store(model, people)
    config["data"]["exclude"] += ["p01", "p02"]
    (run / "config.yaml").write_text(json.dumps(config))
    store("run", "few")
    assert read_thresholds(run).measured_on.people == 3
