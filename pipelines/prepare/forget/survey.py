"""Walking the given paths for all that svface has written there, and for what it cannot erase."""

import json
import mmap
import os
import re
import tempfile
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml
from markupsafe import escape

from ...checkpoints.checkpoint import NETWORK
from ...data.forgotten import FORGOTTEN
from ...data.formats.aligned import PARTS, SKIPPED_FILE, SOURCES_FILE
from ...data.formats.index import short_hash
from ...data.formats.packed import PACKED
from ...data.formats.recordio import INDEX, NAMES_FILE, RECORDS, read_names
from ...data.formats.shards import holds_shards
from ...data.formats.sources import why_missing
from ...data.photos.folders import MANIFEST as ALIGNED
from ...data.photos.folders import UNFINISHED
from ...data.photos.images import is_photo_name
from ...data.photos.names import plain_name
from ...inference.gallery.store import FILE as GALLERY
from ...runtime.errors import InputError
from ...runtime.files import DRAFT, drafts_of, is_abandoned
from ...runtime.hardware.machine import cache_folder
from ...runtime.run_files import CHECKPOINTS, CONFIG, METRICS
from ..clean.manifest import DECISIONS_FILE, REVIEW_FILE
from ..clean.manifest import MANIFEST as CLEANED
from .cleaned import CleanedPlace
from .person import Target
from .place import ForeignSet, GalleryPlace, Place
from .sets import AlignedPlace, FoldersPlace, PackedPlace, UnfinishedAlignment
from .suspects import is_page_of_suspects

TEACHER_CACHE, STAGED = re.compile(r"[0-9a-f]{16}-([0-9a-f]{16})"), re.compile(r"svface-\d+")
BLOCK_OR_COPY = re.compile(r"\d{6}\.npy|digests|[0-9a-f]{24}(-temporary)?(\.lock)?")
MODELS = ".onnx", ".safetensors", ".pt", ".pth"
RESULTS = ".npz", ".json", ".jsonl", ".html", ".csv", ".tsv", ".txt", ".lst", ".log", ".yaml"
INLINE_JPEG = "/9j/4AAQ"  # how one starts in base64, as in a report or in saved results
OWN_ENTRIES = {  # of a set or a gallery, which its `Place` sees to
    GALLERY, CLEANED, ALIGNED, FORGOTTEN, RECORDS, PARTS, NAMES_FILE, SOURCES_FILE, SKIPPED_FILE,
    DECISIONS_FILE, REVIEW_FILE,
}  # fmt: skip


class Survey:
    """All that lies at or below some paths."""

    def __init__(self, paths: Sequence[Path], target: Target) -> None:
        self.places: dict[Path, type[Place]] = {}
        self.runs: dict[Path, list[Path]] = {}
        """Each run's training sets."""
        self.models: dict[Path, list[Path]] = {}
        """The files with the weights of each run, and of each model outside one."""
        self.caches: list[Path] = []
        self.beyond_reach: list[str] = []
        self.failures: list[str] = []
        self._target, self._seen = target, set[Path]()
        for path in paths:
            if not os.path.exists(path):  # noqa: PTH110 (Path's can raise)
                raise InputError(f"{path}: {why_missing(path)}. Give a set, a gallery, or a folder of them.")
        for path in paths:
            self.caches += filter(is_abandoned, drafts_of(path.resolve()))
            is_in_a_set = path.is_file() and _kind_of(path.parent) not in (None, ForeignSet)
            self._visit(path.parent if is_in_a_set else path)

    def _visit(self, path: Path, run: Path | None = None) -> None:
        try:
            if not path.is_dir():
                self._visit_file(path, run)
            elif (real := path.resolve()) not in self._seen:
                self._seen.add(real)
                self._visit_folder(path, run)
        except OSError as error:
            self.failures.append(f"{path}: cannot be searched ({error.strerror}). Check its permissions.")

    def _visit_folder(self, folder: Path, run: Path | None) -> None:
        if kind := _kind_of(folder):
            self.places[folder] = kind
            if kind is not ForeignSet:
                self._visit_additions(folder, kind, run)
                return
        elif _is_cache(folder):
            self.caches.append(folder)
            return
        names = sorted(os.listdir(folder))  # noqa: PTH208 (a Path for each photo is slow)
        if CONFIG in names and (METRICS in names or CHECKPOINTS in names):
            self._visit_run(run := folder)
        folders = "/".join(map(plain_name, folder.absolute().parts))
        if names and any(folders.endswith(f"/{name}") for name in self._target.names):
            self.beyond_reach.append(f"{folder}: may have their photos, which svface never touches")
        for name in names:
            if DRAFT.fullmatch(name):
                self.caches += filter(is_abandoned, [folder / name])
            elif not (name.startswith(".") or is_photo_name(name) or (kind and name == RECORDS)):
                self._visit(folder / name, run)

    def _visit_additions(self, place: Path, kind: type[Place], run: Path | None) -> None:
        """Visit what was put into a set or a gallery later, such as a copy of its decisions."""
        for entry in sorted(place.iterdir()):
            is_person = kind is FoldersPlace and entry.is_dir()
            if not (entry.name.startswith(".") or entry.name in OWN_ENTRIES or is_person):
                self._visit(entry, run)

    def _visit_file(self, file: Path, run: Path | None) -> None:
        suffix = file.suffix.lower()
        if suffix == ".rec" or (holds_shards(file) and file.parent not in self.places):
            self.places[file] = ForeignSet
        elif suffix in MODELS:
            if file.parent.parent.name != CHECKPOINTS or file.stem == NETWORK:
                self.models.setdefault(run or file, []).append(file)
        elif suffix == ".bin":
            self.beyond_reach.append(f"{file}: may hold their pictures, and has no names")
        elif suffix in RESULTS and file.is_file():
            if is_page_of_suspects(file):
                self.caches.append(file)
            elif mentions(file, self._target.names):
                self.beyond_reach.append(f"{file}: has their name. Saved results can also have their face")
            elif suffix == ".npz" and mentions(file, ["embeddings.npy"]):
                self.beyond_reach.append(f"{file}: may hold their embeddings, under paths without their name")
            elif mentions(file, [INLINE_JPEG]):
                self.beyond_reach.append(f"{file}: may show their face, under a path without their name")

    def _visit_run(self, run: Path) -> None:
        """Note a run's training sets, and its caches wherever they are."""
        self.runs[run], self.models[run] = [], []
        with suppress(yaml.YAMLError, KeyError, TypeError, AttributeError):  # another program's
            config = yaml.safe_load((run / CONFIG).read_bytes())
            self.runs[run] = list(map(Path, config["data"]["train"]))
            if teacher := (config.get("distill") or {}).get("cache"):
                self.caches += filter(_is_cache, Path(teacher).glob("*/"))
            if (stage := config["data"].get("stage")) not in (None, "auto"):
                self.caches += filter(_is_cache, Path(stage).glob(f"svface-{os.getuid()}"))
                self.beyond_reach.append(f"{stage}: on other nodes, may hold copies of the sets of {run}")


def _kind_of(folder: Path) -> type[Place] | None:
    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    marks = {
        GALLERY: GalleryPlace,
        CLEANED: CleanedPlace,
        ALIGNED: AlignedPlace,
        UNFINISHED: UnfinishedAlignment,
    }
    if kind := next((kind for name, kind in marks.items() if has(name)), None):
        return kind
    if has(PACKED):
        return PackedPlace if has(RECORDS) else FoldersPlace
    if has(RECORDS):
        return PackedPlace if has(FORGOTTEN) or _is_unmarked_pack(folder) else ForeignSet
    return ForeignSet if holds_shards(folder) else None


def _is_unmarked_pack(folder: Path) -> bool:
    """Whether a set is as `pack` wrote it before it marked its sets: with names, and keys from 0."""
    with suppress(InputError, OSError), (folder / INDEX).open("rb") as index:
        return bool(read_names(folder / NAMES_FILE)) and index.readline() == b"0\t0\n"
    return False


def _is_cache(folder: Path) -> bool:
    """Whether a folder is a teacher's cache or holds staged copies, and has nothing else in it."""
    if not (TEACHER_CACHE.fullmatch(folder.name) or STAGED.fullmatch(folder.name)):
        return False
    names = [entry.name for entry in folder.iterdir()]
    return bool(names) and all(BLOCK_OR_COPY.fullmatch(name) or DRAFT.fullmatch(name) for name in names)


def user_caches(names: Collection[str], sets: Sequence[Path]) -> Iterator[Path]:
    """Yield what may hold them in this user's cache and temporary folders. The `sets` have them."""
    yield from sorted(cache_folder().glob("embeddings-*"))
    hashes = {short_hash(os.fsencode(file.resolve())) for path in sets for file in (path, path / RECORDS)}
    for index in sorted(cache_folder().glob("index-*/*/")):
        texts = (file for file in index.rglob("*.npy") if _holds_text(file))
        if index.name in hashes or any(mentions(file, names) for file in texts):
            hashes.add(index.name)
            yield index
    for top in {os.environ.get("SLURM_TMPDIR") or "/tmp", tempfile.gettempdir(), "/tmp"}:
        copies = Path(top).glob(f"svface-{os.getuid()}/*/")
        yield from (copy for copy in copies if copy.name.removesuffix("-temporary") in hashes)


def _holds_text(file: Path) -> bool:
    try:
        return file.stem in ("keys", "identities", "notes") and np.load(file, mmap_mode="r").dtype.kind != "i"
    except (OSError, ValueError, EOFError):
        return True


def mentions(file: Path, names: Collection[str]) -> bool:
    """Whether a file has one of the names, as text, JSON, HTML or NumPy stores it."""
    forms = {unicodedata.normalize(form, name) for name in names for form in ("NFC", "NFD")}
    texts = {text for name in forms for text in (name, json.dumps(name)[1:-1], str(escape(name)))}
    spellings = {*map(os.fsencode, texts), *(name.encode("utf-32-le", "surrogatepass") for name in forms)}
    with (
        suppress(FileNotFoundError, ValueError),  # an empty file cannot be mapped
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return any(contents.find(spelling) >= 0 for spelling in spellings)
    return False
