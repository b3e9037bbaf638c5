"""The manual's commands, links and names are the product's."""

import importlib
import itertools
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer

from support.datasets import people_folder
from support.photos import portraits
from support.processes import run
from svface.launcher.cli import app, options
from svface.launcher.cli.options import detector_config, face_config

ROOT = Path(__file__).parents[1]
PAGES = {
    str(p.relative_to(ROOT)): p.read_text() for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SVFACE = typer.main.get_command(app)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(block):
    lines = block.replace("\\\n", " ").replace('"${data[@]}"', "data.train=labels.txt").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("svface ")]


def parse(words):
    command = SVFACE
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context("svface", list(words)).params


@pytest.mark.parametrize(
    "words", [w[1:] for page in PAGES for b in blocks(page, "sh") for w in commands(b)], ids=" ".join
)
def test_a_command_has_known_flags_and_a_valid_config(words, monkeypatch):
    monkeypatch.setattr(options, "local_model", Path)  # parsing would download an hf:// address
    arguments = parse(words)
    if words[0] == "submit":
        words = [*["train"] * ("--" not in words), *arguments["words"]]
        arguments = parse(words)
    if "config" in arguments:
        load = detector_config if words[0] == "detector" else face_config
        load(arguments["config"], ["data.train=data", *(arguments["overrides"] or [])])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.is_file(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_manual_shows_every_command():
    manual = " ".join(" ".join(PAGES.values()).split())
    groups = {name: getattr(command, "commands", [""]) for name, command in SVFACE.commands.items()}
    names = [f"svface {group} {name}".strip() for group in groups for name in groups[group]]
    assert [name for name in names if not re.search(rf"{name}\b", manual)] == []


def test_the_public_names_exist():
    table = PAGES["docs/compatibility.md"].split("| module | names |\n|---|---|\n")[1].split("\n\n")[0]
    for row in table.splitlines():
        module, *names = re.findall("`(.*?)`", row)
        assert names and all(callable(getattr(importlib.import_module(module), name)) for name in names)


def test_the_manual_and_the_examples_import_only_public_names():
    programs = [path.read_text() for path in ROOT.glob("examples/*.py")]
    for text in *PAGES.values(), *programs:
        assert not re.search(r"(from|import) (svface|partial_fc)\.\w", text)


@pytest.fixture
def photos(tmp_path):
    portraits(tmp_path / "photos", ["anna", "ben", "cy", "dora", "emil"], shots=4)
    (tmp_path / "test").mkdir()
    for name in "dora", "emil":
        shutil.move(tmp_path / "photos" / name, tmp_path / "test")
    (tmp_path / "groups.csv").write_text("dora,over 60\nemil,under 60\n")
    for name, photo in ("anna", "anna/0"), ("unknown", "anna/1"), ("ben", "ben/0"):
        shutil.copy(tmp_path / f"photos/{photo}.jpg", tmp_path / f"{name}.jpg")


def follow(svface, folder, *texts):
    """Training is cut short, and gets a process of its own, since it changes the state of torch."""
    printed = ""
    for words in [words for text in texts for words in commands(text)]:
        if words[1] == "train":
            done = run([*words, "train.steps=30", "train.batch=12"], folder)
            assert done.returncode == 0, done.stderr
        else:
            printed += svface(*words[1:]).out
    return printed


def test_from_photos_to_named_faces_as_the_readme_says(svface, photos, tmp_path):
    printed = follow(svface, tmp_path, blocks("README.md", "sh")[1])
    assert "With --far 0.1 it accepts" in printed and (tmp_path / "named/unknown.jpg").is_file()
    assert "The same person" in svface("compare", "ours.onnx", "anna.jpg", "unknown.jpg", "--far", 0.1).out
    shutil.copy(tmp_path / "runs/ours/model.onnx", tmp_path / "theirs.onnx")
    follow(svface, tmp_path, blocks("README.md", "sh")[2])
    assert "teacher_cosine" in (tmp_path / "runs/student/metrics.jsonl").read_text()

    (tmp_path / "runs/faces").symlink_to("ours")
    example = blocks("docs/recognition.md", "python")[0] + "print(cosine, rows[0] @ rows[1])\n"
    said = run([sys.executable, "-c", example + blocks("docs/galleries.md", "python")[0]], tmp_path)
    same, other, name, score, *_ = said.stdout.split()
    assert float(same) > float(other) and name == "Anna" and float(score) == pytest.approx(float(same))


def test_the_tutorial_from_start_to_finish(svface, photos, tmp_path):
    printed = follow(svface, tmp_path, *blocks("docs/tutorial.md", "sh"))
    for part in (
        "too small to judge",
        "With --far 0.1 it accepts about 1 in 10 pairs",
        "times smaller",
        "8 faces of 2 people",
    ):
        assert part in printed
    assert "Stored thresholds" in (tmp_path / "runs/ours/report.html").read_text()


def test_the_second_model_from_start_to_finish(svface, real_data, tmp_path):
    people = iter(sorted((real_data / "lfw/photos").iterdir()))

    def arrive(folder, count):
        for person in itertools.islice(people, count):
            shutil.copytree(person, tmp_path / folder / person.name)

    for folder in "photos", "dev", "test", "sent":
        arrive(folder, 6)
    first, *rest = blocks("docs/second-model.md", "sh")
    follow(svface, tmp_path, first)

    arrive("photos", 1)
    svface("align", "sent", "sent-crops")
    svface("pack", "sent-crops", "vendor", "--folders")
    shutil.copy(tmp_path / "runs/v1/model.onnx", tmp_path / "public.onnx")
    # Which of two such brief runs is better is chance.
    printed = follow(svface, tmp_path, *(block.replace(" --fail-if worse", "") for block in rest))
    assert "faces of 7 people" in printed and "v1/best" in (tmp_path / "runs/v2/report.html").read_text()


def test_own_code_trains_as_the_manual_says(tmp_path):
    people_folder(tmp_path / "crops", people=6)
    modules = [code for page in PAGES for code in blocks(page, "python") if code.startswith("# my_")]
    for code in modules:
        (tmp_path / code.split()[1]).write_text(code)
    keys = [
        word for page in PAGES for block in blocks(page, "sh") for words in commands(block)
        for word in words if "=my_" in word or ("my_" in block and ".options." in word)
    ]  # fmt: skip
    assert (len(modules), len(keys)) == (2, 4)
    example = blocks("docs/api.md", "python")[0].replace(
        '"out"', f'**dict(k.split("=") for k in {keys}), "out"'
    )
    done = run([sys.executable, "-c", example], tmp_path)
    assert done.returncode == 0, done.stderr
    assert (
        len(done.stdout.splitlines()) == 31
        and "my_margins" in (tmp_path / "runs/first/config.yaml").read_text()
    )
