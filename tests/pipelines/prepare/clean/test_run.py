"""A cleaning's folder: its set, editing its decisions, resuming, and the page for review."""

import csv
import itertools
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from support.cleaning import decided, face, people, pooling_model, write_files
from support.images import names_in
from support.photos import portraits
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.models.preprocessing import Overrides
from svface.pipelines.prepare.align.options import AlignOptions
from svface.pipelines.prepare.align.run import align
from svface.pipelines.prepare.clean import decisions_file, embeddings
from svface.pipelines.prepare.clean.options import CleanOptions
from svface.pipelines.prepare.clean.run import clean
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job

ODD = "=1+1, <script>Zoë;"
FILES = people(24, 4) | {
    **{f"007/{shot}.jpg": face(50, shot) for shot in range(3)},
    **{f"{ODD}/{shot}.jpg": face(51, shot) for shot in range(3)},
    "p00/bond.jpg": face(50, 9), "p01/odd\n.jpg": face(51, 9), f"{ODD}/stranger.jpg": face(100, 0),
}  # fmt: skip
EXPECTED = {name: name.partition("/")[0] for name in FILES if "stranger" not in name}
EXPECTED |= {"p00/bond.jpg": "007", "p01/odd\n.jpg": ODD}


@pytest.fixture
def options(tmp_path):
    model, data = pooling_model(tmp_path / "model.onnx"), write_files(tmp_path / "data", FILES)
    return CleanOptions(model, data, tmp_path / "out", flip=False)


def identities_in(out):
    """Each image's identity, after checking that it is its source's file."""
    dataset, found = open_dataset([out]), {}
    names = dataset.sources[0].names()
    for name, record in zip(names_in(out), dataset, strict=True):
        assert record.read() == FILES[name]
        found[name] = names[record.label]
    return found


def no_embedding(monkeypatch):
    monkeypatch.setattr(embeddings, "embed", lambda *_: pytest.fail("it embedded again"))


def test_the_set_holds_the_kept_files_and_the_source_is_untouched(options):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in options.data.rglob("*")}

    before, result = stamps(), clean(options)
    assert identities_in(options.out) == EXPECTED and stamps() == before
    assert (result.images, result.identities, result.is_edited) == (104, 26, False)
    cells = list(itertools.chain(*csv.reader(result.decisions.read_text().splitlines())))
    assert not any(cell.startswith("=") for cell in cells)
    page = result.review.read_text()
    assert "<script" not in page and "&lt;script&gt;Zoë" in page
    assert (page.count("<img"), page.count("<svg")) == (6, 4)


@pytest.mark.parametrize(
    ("separator", "encoding", "title"),
    [(",", "utf-8", []), (";", "utf-8-sig", [["My edits"], []]), ("\t", "utf-8", [])],
)
def test_edits_from_a_spreadsheet_apply_without_embedding(
    options, monkeypatch, caplog, separator, encoding, title
):
    file = clean(options).decisions
    head, *rows = csv.reader(file.read_text().splitlines())
    rows = [[cell.removeprefix("'") if cell != "007" else "7" for cell in row] for row in rows]
    rows = [row if row[2] != "drop" else [*row[:2], " Keep", *row[3:]] for row in rows]
    rows = [[*row[:3], row[3].replace(" ", "\N{NO-BREAK SPACE}"), *row[4:]] for row in rows]
    rows += [
        [],
        ["p02/0.jpg", "", "DROP"],
        ["p03/0.jpg", "", "relabel", "P04"],
        ["p05/0.jpg", "", "relabel", "Nova"],
    ]
    table = [
        *title,
        *(["note", *row] if row else [""] * 4 for row in [list(map(str.title, head)), *rows[::-1]]),
    ]
    with file.open("w", newline="", encoding=encoding) as text:
        csv.writer(text, delimiter=separator).writerows(table)
    shutil.rmtree(options.out / ".cleaning")
    no_embedding(monkeypatch)

    assert clean(options).is_edited and "such as 'Nova'" in caplog.text
    expected = EXPECTED | {f"{ODD}/stranger.jpg": ODD, "p03/0.jpg": "p04", "p05/0.jpg": "Nova"}
    del expected["p02/0.jpg"]
    assert identities_in(options.out) == expected


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("p02/9.jpg,,drop", "line 5: .* has no image 'p02/9.jpg'"),
        ("p02/0.jpg,,delete", "line 5: the action is 'delete'"),
        ("p02/0.jpg,,relabel", "line 5: relabel needs a name"),
        ("p00/bond.jpg,,drop", "line 5: line 3 decides otherwise"),
    ],
)
def test_a_wrong_edit_is_named_and_the_set_stays(options, row, said):
    file = clean(options).decisions
    file.write_text(f"{file.read_text()}{row}\n")
    with pytest.raises(InputError, match=said):
        clean(options)
    assert identities_in(options.out) == EXPECTED


def test_a_table_that_a_spreadsheet_cut_off_is_refused(options, monkeypatch):
    file = clean(options).decisions
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:3]))
    monkeypatch.setattr(decisions_file, "SPREADSHEET_ROWS", 3)
    with pytest.raises(InputError, match="all that a spreadsheet holds"):
        clean(options)


def test_other_thresholds_reuse_the_embeddings_and_never_replace_edits(options, monkeypatch):
    file = clean(options).decisions
    no_embedding(monkeypatch)
    result = clean(replace(options, thresholds={"relabel": 2}))
    assert {row[0] for row in decided(options.out).values()} == {"drop"} and result.images == 102
    file.write_text(edited := file.read_text().replace("drop", "keep"))
    with pytest.raises(InputError, match="has your edits"):
        clean(options)
    assert file.read_text() == edited


def test_other_inputs_and_foreign_folders_are_refused(options, tmp_path):
    clean(options)
    for change, said in [
        ({"overrides": Overrides(bgr=True)}, "another model or preprocessing"),
        ({"out": options.data / "out"}, "must stay as it is"),
        ({"out": tmp_path}, "is not a cleaned set"),
        ({"against": (tmp_path / "absent",)}, "--against .*absent: does not exist"),
    ]:
        with pytest.raises(InputError, match=said):
            clean(replace(options, **change))
    (options.data / "p09/3.jpg").rename(options.data / "p09/4.jpg")
    with pytest.raises(InputError, match="images under other names"):
        clean(options)
    (options.data / "p09/0.jpg").unlink()
    with pytest.raises(InputError, match="other images or labels"):
        clean(options)


def test_a_stop_at_any_point_resumes_to_the_same_files(options, tmp_path):
    whole = clean(replace(options, out=tmp_path / "whole"))
    for stops in itertools.count():
        calls, embedded = itertools.count(), options.out / ".cleaning/embeddings/images/000001.npy"
        try:  # while it embeds, it asks at every image
            clean(options, Job(should_stop=lambda: next(calls) >= (4 if embedded.exists() else 25 * stops)))  # noqa: B023
            break
        except Stopped:
            assert stops < 50
        if (options.out / ".cleaning").exists():
            with pytest.raises(InputError, match=re.escape("cleaning has not finished")):
                open_dataset([options.out])
    assert stops > 10
    for name in "decisions.csv", "train.rec", "identities.json":
        assert (options.out / name).read_bytes() == (whole.decisions.parent / name).read_bytes()


def test_a_cleaning_of_format_1_trains_and_takes_edits(tmp_path, monkeypatch):
    """Never write format_1.zip again: users have such folders."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    out, names = tmp_path / "out", [f"p0{person}/{shot}.jpg" for person in range(2) for shot in range(2)]
    assert names_in(out) == names
    no_embedding(monkeypatch)
    with (out / "decisions.csv").open("a") as table:
        table.write("p01/0.jpg,p01,drop\n")
    result = clean(CleanOptions(pooling_model(tmp_path / "model.onnx"), tmp_path / "data", out, flip=False))
    assert result.is_edited and names_in(out) == [*names[:2], names[3]]


def test_the_faces_in_a_benchmarks_photos_are_found(tmp_path):
    portraits(tmp_path / "photos", "abc", shots=3)
    align(AlignOptions(tmp_path / "photos", tmp_path / "crops"))
    shutil.rmtree(tmp_path / "photos/b")
    shutil.rmtree(tmp_path / "photos/c")
    off = {"outlier": -1, "merge": 2, "duplicate": 2, "overlap": 0.99}
    model, against = pooling_model(tmp_path / "model.onnx"), (tmp_path / "photos",)
    clean(CleanOptions(model, tmp_path / "crops", tmp_path / "out", against, off))
    assert {name[0] for name in names_in(tmp_path / "out")} == {"b", "c"}
