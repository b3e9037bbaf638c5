"""`clean --add` and `clean --update`: joining sets by face, and embedding only what is new."""

import csv
import itertools
from dataclasses import replace
from functools import partial

import pytest

from support.cleaning import face, pooling_model, write_files
from support.images import names_in
from support.training import run_all
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.prepare.clean import embeddings
from svface.pipelines.prepare.clean.options import CleanOptions
from svface.pipelines.prepare.clean.run import clean
from svface.pipelines.prepare.pack import pack
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job

NAMES = [f"Ann {letter}" for letter in "ABCDEFGHIJKLMNOPQRSTUVWX"]
OURS = {f"{name}/{shot}.jpg": face(person, shot) for person, name in enumerate(NAMES) for shot in range(3)}
OURS |= {f"7/{shot}.jpg": face(30, shot) for shot in range(5)}
# The vendor's folder, whom it shows, and what that person must be called. Its labels are the larger ones.
VENDOR = {
    "0001": (0, "Ann A"), "id_2": (1, "Ann B"), "Ann C": (2, "Ann C"), "A. D.": (3, "Ann D"),
    "Ann E": (40, "Ann E@vendor"), "7": (41, "7@vendor"), "Zoë": (30, "Zoë"), "0009": (42, "0009"),
}  # fmt: skip
THEIRS = {f"{name}/{n}.jpg": face(person, 10 + n) for name, (person, _) in VENDOR.items() for n in range(4)}


@pytest.fixture
def options(tmp_path):
    ours, theirs = write_files(tmp_path / "ours", OURS), write_files(tmp_path / "vendor", THEIRS)
    model = pooling_model(tmp_path / "model.onnx")
    return CleanOptions(model, ours, tmp_path / "out", flip=False, add=(theirs,))


@pytest.fixture
def embedded(monkeypatch):
    """The names of the images that are embedded for a set's table."""
    names, embed = [], embeddings.embed

    def noting(extractor, images, blocks, *advance):
        names.extend(map(images.name, itertools.chain(*blocks)) if advance else ())
        return embed(extractor, images, blocks, *advance)

    monkeypatch.setattr(embeddings, "embed", noting)
    return names


def people_in(out):
    dataset = open_dataset([out])
    return dict(zip(names_in(out), (dataset.names()[label] for label in dataset.labels()), strict=True))


def same_set(first, second):
    names = "decisions.csv", "train.rec", "identities.json", "sources.csv"
    return all((first / name).read_bytes() == (second / name).read_bytes() for name in names)


def test_people_are_joined_by_face_under_their_real_names(options, tmp_path):
    result = clean(options)
    expected = {name: name.partition("/")[0].replace("7", "Zoë") for name in OURS}
    expected |= {f"vendor/{name}": VENDOR[name.partition("/")[0]][1] for name in THEIRS}
    assert people_in(options.out) == expected and (result.source_identities, result.identities) == (33, 28)
    dataset = open_dataset([options.out])
    for row in csv.DictReader((options.out / "sources.csv").read_text().splitlines()):
        photo = tmp_path / row["set"] / row["path"].removeprefix("vendor/")
        assert photo.read_bytes() == dataset.record(int(row["record"])).read()

    with result.decisions.open("a") as table:
        table.write("vendor/Ann E/0.jpg,,relabel,Ann E\nAnn E/0.jpg,,relabel,Ann E@vendor\n")
    clean(options)
    assert people_in(options.out) == expected | {"vendor/Ann E/0.jpg": "Ann E", "Ann E/0.jpg": "Ann E@vendor"}
    with pytest.raises(InputError, match="given twice"):
        clean(replace(options, add=(options.data,)))


def test_a_second_delivery_joins_a_cleaned_set_whose_embeddings_serve_again(options, tmp_path, embedded):
    before = people_in(clean(options).decisions.parent)
    later = {
        f"{name}/{n}.jpg": face(person, 20 + n) for name, person in (("1", 40), ("7", 43)) for n in (0, 1)
    }
    pack(write_files(tmp_path / "files", later), delivery := tmp_path / "june/vendor")
    embedded.clear()
    clean(replace(options, data=options.out, out=tmp_path / "next", add=(delivery,)))
    new = dict(zip([f"vendor-2/{key}" for key in range(4)], ["Ann E@vendor"] * 2 + ["7"] * 2, strict=True))
    assert embedded == list(new) and people_in(tmp_path / "next") == before | new


def test_an_update_embeds_only_what_changed_and_equals_a_fresh_cleaning(options, tmp_path, embedded):
    old = people_in(clean(options).decisions.parent)
    changed = {"Ann A/0.jpg": face(5, 7), "Abe/0.jpg": face(60, 0), "Abe/1.jpg": face(60, 1)}
    write_files(options.data, changed)
    (options.data / "Ann G/1.jpg").unlink()
    (options.data / "Ann H").rename(options.data / "Hannah")
    with pytest.raises(InputError, match="Add --update"):
        clean(options)
    options, table = replace(options, update=True), options.out / ".cleaning/embeddings/images"
    with pytest.raises(Stopped):
        clean(options, Job(should_stop=lambda: (table / "digests/000000.npy").exists()))
    assert people_in(options.out) == old
    embedded.clear()
    clean(options)
    assert sorted(embedded) == sorted(changed) and not list(options.out.glob(".cleaning/earlier*"))
    clean(replace(options, out=tmp_path / "fresh"))
    assert same_set(options.out, tmp_path / "fresh") and people_in(options.out)["Ann A/0.jpg"] == "Ann F"

    (options.data / "Ann G/0.jpg").unlink()  # which changes no decision
    (on_two_ranks,) = run_all(2, partial(clean, options))
    assert on_two_ranks.value.images == len(old) and "are unchanged" in on_two_ranks.log


def test_an_update_never_replaces_edits(options):
    file = clean(options).decisions
    file.write_text(edited := f"{file.read_text()}Ann A/0.jpg,,drop\n")
    (options.data / "Ann G/1.jpg").unlink()
    with pytest.raises(InputError, match="has your edits"):
        clean(replace(options, update=True))
    assert file.read_text() == edited
