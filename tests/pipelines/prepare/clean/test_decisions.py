"""What `clean` decides about noise that was put there on purpose."""

import pickle

import numpy as np
import pytest

from support.cleaning import decided, face, pattern, people, pooling_model, write_files
from support.datasets import write_records
from support.shards import write_shards
from svface.pipelines.metrics.nearest import nearest
from svface.pipelines.prepare.clean.centres import Clusters
from svface.pipelines.prepare.clean.merging import merge
from svface.pipelines.prepare.clean.options import CleanOptions
from svface.pipelines.prepare.clean.run import clean
from svface.pipelines.prepare.clean.thresholds import ImpostorModel, StepThreshold
from svface.pipelines.runtime.errors import InputError


@pytest.fixture
def cleaned(tmp_path):
    def work(data, **options):
        data = write_files(tmp_path / "data", data) if isinstance(data, dict) else data
        model = pooling_model(tmp_path / "model.onnx")
        return clean(CleanOptions(model, data, tmp_path / "out", flip=False, **options)), decided(
            tmp_path / "out"
        )

    return work


@pytest.mark.quick
def test_each_kind_of_noise_is_found_and_nothing_else(cleaned, tmp_path):
    files = people() | {
        "p00/flipped.jpg": face(1, 9), "p02/stranger.jpg": face(100, 0),
        "p03/copy.jpg": face(3, 0, quality=60), "p04/copy.jpg": face(5, 0, quality=95),
        "again/0.jpg": face(6, 8), "again/1.jpg": face(6, 9),
        "p08/cut.jpg": face(8, 9)[:500], "alone/0.jpg": face(101, 0),
    }  # fmt: skip
    benchmark = write_files(tmp_path / "benchmark", {"x.jpg": face(7, 9), "p09/0.jpg": face(102, 0)})
    result, rows = cleaned(files, against=(benchmark,))
    assert rows == {
        "p00/flipped.jpg": ("relabel", "p01", "outlier"),
        "p02/stranger.jpg": ("drop", "", "outlier"),
        "p03/copy.jpg": ("drop", "", "duplicate"),
        "p04/copy.jpg": ("drop", "p05", "duplicate"),
        **{f"again/{shot}.jpg": ("relabel", "p06", "same_person") for shot in range(2)},
        **{f"p07/{shot}.jpg": ("drop", "", "overlap") for shot in range(5)},
        "p08/cut.jpg": ("drop", "", "unreadable"),
    }
    assert (result.images, result.identities, result.warnings) == (149, 30, [])


def test_a_chain_of_look_alikes_does_not_become_one_person(cleaned):
    """Neighbours have a cosine of 0.92, and the ends one of 0."""
    links = [
        np.cos(angle) * pattern(200) + np.sin(angle) * pattern(201) for angle in np.linspace(0, np.pi / 2, 5)
    ]
    chain = {f"c{at}/{shot}.jpg": face(link, shot) for at, link in enumerate(links) for shot in range(8)}
    _, rows = cleaned(people() | chain)
    group = {
        at: rows[name][1] if rows.get(name := f"c{at}/0.jpg", [""])[0] == "relabel" else f"c{at}"
        for at in range(5)
    }
    assert all(group[a] != group[b] for a in range(5) for b in range(a + 2, 5))


def test_relatives_are_kept_apart(cleaned):
    sibling = 0.6 * pattern(0) + 0.8 * pattern(200)
    result, rows = cleaned(people() | {f"sibling/{shot}.jpg": face(sibling, shot) for shot in range(4)})
    assert result.identities == 31 and set(rows.values()) == {("keep", "p00", "same_person")}


@pytest.mark.parametrize(("given", "groups"), [(False, [0, 1, 2, 3, 4, 5, 5]), (True, [0, 0, 2, 3, 4, 5, 5])])
def test_a_pair_in_a_crowd_of_look_alikes_is_only_listed(given, groups):
    """Labels 0 to 4 all resemble each other. The pairs 0, 1 and 5, 6 are equally close."""
    cosines = np.eye(7)
    cosines[:5, :5] += 0.75 * (1 - np.eye(5))
    cosines[[0, 1, 5, 6], [1, 0, 6, 5]] = 0.85
    centres = np.linalg.cholesky(cosines).astype(np.float16)
    neighbours = nearest(centres, centres, keep=4, floor=0.7, diagonal=0)
    merges = merge(
        Clusters(None, None, centres, np.full(7, 5)), neighbours, StepThreshold(0.8, None, given), 0.6
    )
    assert merges["group"].tolist() == groups and merges["other"][1] == 0


def test_small_labels_and_labels_that_are_mostly_noise(cleaned):
    files = people() | {f"crowd/{n}.jpg": face(300 + n, 0) for n in range(17)}
    files |= {f"crowd/own{shot}.jpg": face(200, shot) for shot in range(3)}
    files |= {
        "pair/0.jpg": face(201, 0),
        "pair/1.jpg": face(201, 1),
        "odd/0.jpg": face(202, 0),
        "odd/1.jpg": face(203, 0),
    }
    _, rows = cleaned(files)
    strangers = {f"crowd/{n}.jpg": ("drop", "", "outlier") for n in range(17)}
    assert rows == strangers | {"odd/1.jpg": ("relabel", "odd~2", "outlier")}


def test_labels_that_differ_in_case_alone_are_separated_apart(cleaned):
    pairs = {
        f"{name}/{n}.jpg": face(first + n, 0) for name, first in [("Ann", 200), ("ann", 202)] for n in (0, 1)
    }
    assert cleaned(people() | pairs)[0].identities == 34


def test_a_benchmark_that_changed_in_place_is_embedded_again(cleaned, tmp_path):
    for person in 3, 4:
        benchmark = write_files(tmp_path / "benchmark", {"x.jpg": face(person, 9).ljust(50_000, b"\0")})
        assert set(cleaned(people(), against=(benchmark,))[1]) == {f"p0{person}/{n}.jpg" for n in range(5)}


def test_an_overruled_overlap_says_which_label_the_image_needs(cleaned, tmp_path, caplog):
    files = people() | {"p00/flipped.jpg": face(1, 9)}
    against = (write_files(tmp_path / "benchmark", {"x.jpg": face(1, 8)}),)
    result, rows = cleaned(files, against=against)
    assert rows["p00/flipped.jpg"] == ("drop", "p01", "overlap")
    result.decisions.write_text(result.decisions.read_text().replace("drop", "keep"))
    assert cleaned(tmp_path / "data", against=against)[0].images == 151
    assert "1 rows, such as line 2, keep an image under a label" in caplog.text


def test_keeping_outliers_turns_relabelling_off_and_says_what_stays(cleaned, tmp_path):
    against = (write_files(tmp_path / "benchmark", {"x.jpg": face(100, 8)}),)
    result, _ = cleaned(people(), against=against, thresholds={"outlier": -1})
    assert result.thresholds["relabel"]["cosine"] is None and "stays in the set" in result.warnings[0]
    with pytest.raises(InputError, match="finds none"):
        cleaned(people(), thresholds={"outlier": -1, "relabel": 0.5})


def test_a_weak_model_changes_no_label_and_says_so(cleaned):
    files = people(noise=8)
    result, rows = cleaned(files | {"p00/copy.jpg": files["p00/0.jpg"]})
    assert "too weak" in result.warnings[0] and result.thresholds["merge"]["cosine"] is None
    assert list(rows.values()) == [("drop", "", "duplicate")]


@pytest.mark.parametrize("count", [1, 2])
def test_a_set_too_small_to_calibrate_is_copied(cleaned, count):
    result, rows = cleaned(people(count, shots=1))
    assert not rows and result.images == count and "too few images" in result.warnings[0]


@pytest.mark.parametrize("write", [write_records, write_shards])
def test_packed_sets_and_a_bin_by_their_records(cleaned, tmp_path, write):
    records = [(10 * person, face(person, shot)) for shot in range(4) for person in range(30)]
    (tmp_path / "pairs.bin").write_bytes(pickle.dumps(([face(2, 9), face(99, 0)], [False])))
    data = write(tmp_path / "set", [*records, (50, face(7, 9)), (-1, face(8, 9))])
    result, rows = cleaned(data, against=(tmp_path / "pairs.bin",))
    assert rows == {
        **{str(2 + 30 * shot): ("drop", "", "overlap") for shot in range(4)},
        "120": ("relabel", "70", "outlier"),
        "121": ("drop", "", "unreadable"),
    }
    assert (result.images, result.identities) == (117, 29)


def test_thresholds_stand_for_their_false_accept_rates():
    from scipy.stats import beta

    exact = beta(63.5, 63.5, loc=-1, scale=2)  # the cosine of random directions in 128 dimensions
    impostors = ImpostorModel.fit(exact.rvs(2_000_000, random_state=0))
    for far, least in (1e-2, 0.95), (1e-4, 0.5), (1e-8, 0):  # beyond the sample it errs on the safe side
        assert least < exact.sf(impostors.threshold(far)) / far < 1.05
        assert impostors.far(impostors.threshold(far)) == pytest.approx(far)
