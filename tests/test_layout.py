"""Imports point down and never in a circle, and a wheel holds everything under the right names."""

import ast
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "partial_fc": "partial_fc",
    **{name: f"svface/{name}" for name in ("pipelines", "launcher", "configs")},
}
LAYERS = [
    *("runtime", "data", "checkpoints", "models", "metrics", "report", "train", "detect", "inference"),
    *("evaluate", "prepare", "export", "recognize", "demo", "diagnostics"),
]


def imports(path):
    package = ".".join(("svface", *path.relative_to(ROOT).parent.parts)).replace("svface.partial", "partial")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def importers(folder, prefix):
    paths = (ROOT / folder).rglob("*.py")
    return {path.name for path in paths if any(f"{name}.".startswith(f"{prefix}.") for name in imports(path))}


def modules():
    """Each source file under its dotted name, as a tuple."""
    for folder in "partial_fc", "pipelines", "launcher":
        for path in (ROOT / folder).rglob("*.py"):
            yield (*FOLDERS[folder].split("/"), *path.relative_to(ROOT / folder).with_suffix("").parts), path


def test_no_two_files_or_folders_import_each_other():
    """Imports in functions and for type checking count too. Siblings form a hierarchy in every folder."""
    known = dict(modules())
    graph = defaultdict(set)
    for importer, path in known.items():
        for name in imports(path):
            parts = tuple(name.split("."))
            imported = next((each for each in (parts, parts[:-1]) if each in known), importer)
            if imported != importer:
                depth = next(at for at, (a, b) in enumerate(zip(importer, imported, strict=False)) if a != b)
                graph[importer[: depth + 1]].add(imported[: depth + 1])
    assert ("svface", "pipelines") in graph["svface", "launcher"]
    TopologicalSorter(graph).prepare()  # its error names the cycle


def test_a_folder_of_pipelines_imports_only_those_before_it():
    assert {path.parent.name for path in ROOT.glob("pipelines/*/__init__.py")} == set(LAYERS)
    for at, folder in enumerate(LAYERS):
        for path in (ROOT / "pipelines" / folder).rglob("*.py"):
            used = {name.split(".")[2] for name in imports(path) if name.startswith("svface.pipelines.")}
            assert not used & set(LAYERS[at + 1 :]), path


def test_inference_does_not_reach_into_training():
    assert not importers("pipelines/inference", "svface.pipelines.train")


def test_the_head_imports_only_torch_and_triton():
    used = {name.split(".")[0] for path in (ROOT / "partial_fc").glob("*.py") for name in imports(path)}
    assert used - sys.stdlib_module_names == {"partial_fc", "torch", "triton"}


def test_pipelines_know_nothing_of_the_launcher():
    assert importers("launcher", "svface.pipelines") and not importers("pipelines", "svface.launcher")


def test_only_the_engine_imports_deepspeed():
    assert importers("pipelines", "deepspeed") | importers("launcher", "deepspeed") == {"deepspeed_engine.py"}


@pytest.mark.parametrize("package", ["partial_fc", "svface.pipelines.recognize", "svface.pipelines.data"])
def test_the_loop_knows_no_faces(package):
    assert not importers("pipelines/train", package)


def test_a_wheel_holds_every_file_under_its_installed_name(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", "NOTICE", "__init__.py", "py.typed":
        shutil.copy(ROOT / name, source)
    expected = {"svface/__init__.py", "svface/py.typed"} | {
        f"{installed}/{path.relative_to(source / folder)}"
        for folder, installed in FOLDERS.items()
        for path in (source / folder).rglob("*.*")
    }
    build = f"import setuptools.build_meta as backend; backend.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_suite_runs_in_a_folder_whose_name_has_dots(tmp_path):
    checkout = tmp_path / "svface-0.2.0"
    shutil.copytree(ROOT / "tests/support", checkout / "tests/support")
    for name in "pyproject.toml", "__init__.py", "tests/conftest.py":
        shutil.copy(ROOT / name, checkout / name)
    (checkout / "tests/test_one.py").write_text("def test_one(): pass")
    ran = subprocess.run([sys.executable, "-m", "pytest"], cwd=checkout, capture_output=True, text=True)
    assert "1 passed" in ran.stdout, ran.stdout


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for _, path in modules():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(ROOT)))
    assert "PartialFC" in files and not {name: found for name, found in files.items() if len(found) > 1}


def test_scripts_import_only_names_that_exist():
    """No test runs the studies, so a rename would break one in silence."""
    scripts = (
        path for path in (ROOT / "scripts").rglob("*") if path.suffix in ("", ".py") and path.is_file()
    )
    programs = (path for path in scripts if path.suffix or b"python" in path.read_bytes().partition(b"\n")[0])
    nodes = (node for path in programs for node in ast.walk(ast.parse(path.read_text())))
    wanted = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    own = [node for node in wanted if node.module.startswith(("svface", "partial_fc"))]
    assert len(own) > 100
    exec("\n".join(map(ast.unparse, own)), {})
