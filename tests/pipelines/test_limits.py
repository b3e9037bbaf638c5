"""Input past a limit of docs/limits.md is refused by a process that could not hold it."""

import gzip
import os
import pickle
import struct
import sys
import zlib

import numpy as np
import pytest

from support.datasets import MAGIC, encode, picture, write_records
from support.processes import run
from support.shards import write_tar

READER = """
import resource, sys
from pathlib import Path
from svface.pipelines.prepare.inspect import inspect_data
from svface.pipelines.data.photos.image_lists import read_image_list
from svface.pipelines.data.formats.bin_file import read_bin
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.runtime.config import load_config
from svface.pipelines.runtime.errors import InputError
{}
resource.setrlimit(resource.RLIMIT_DATA, [{}] * 2)
path = Path(sys.argv[1])
try:
    print({})
except InputError as error:
    print(error)
"""


def capped(call, path, imports="", megabytes=400):
    threads = {"OMP_NUM_THREADS": 1, "MALLOC_ARENA_MAX": 1}  # each takes memory, on a machine with many cores
    done = run(
        [sys.executable, "-c", READER.format(imports, megabytes << 20, call), path], path.parent, **threads
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def with_hole(path, start=b"", size=3 << 30):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def test_pixels_and_file_size(tmp_path):
    header = b"IHDR" + struct.pack(">II5B", 12_000, 12_000, 8, 2, 0, 0, 0)
    png = encode(picture(0), "PNG")
    (person := tmp_path / "people" / "ada").mkdir(parents=True)
    (person / "wide.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with_hole(person / "long.jpg", encode(picture(0)))
    problems = capped("inspect_data(path).problems", person.parent)
    assert "12000x12000 pixels, over the limit of 128,000,000" in problems and "limit of 256 MiB" in problems
    imports = "from PIL import Image; from svface.pipelines.data.photos.given import named_pixels"
    assert "12000x12000 pixels" in capped(
        "list(named_pixels(Image.open(path)))", person / "wide.png", imports
    )


def test_record_length(tmp_path):
    write_records(tmp_path, [(0, b"")])
    with_hole(tmp_path / "train.rec", MAGIC + struct.pack("<I", 500 << 20), 600 << 20)
    assert "the record is over the limit of 256 MiB" in capped("inspect_data(path).problems", tmp_path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("read_bin(path)", "over the limit of 2 GiB"),
        ("load_config(FaceConfig, path)", "over 1 MiB"),
        ("list(read_image_list(path))", "line 1: is over 65,536 characters"),
    ],
)
def test_file_sizes(tmp_path, call, cause):
    assert cause in capped(call, with_hole(tmp_path / "huge"))


PACK = "import pyarrow.parquet; from svface.pipelines.prepare.pack import pack"


def test_a_small_parquet_file_that_unpacks_to_gigabytes(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 100 + [1], [bytes(20 << 20), encode(picture(0))])
    for name, images in ("repeated", repeated), ("one", [bytes(257 << 20)]):
        table = pyarrow.table({"image": images, "label": [0] * len(images)})
        parquet.write_table(table, tmp_path / f"{name}.parquet", compression="zstd", store_schema=False)
    call = "pack(path, path.with_suffix('')).images"
    assert capped(call, tmp_path / "repeated.parquet", PACK, 800) == "1\n"
    assert "over the limit of 256 MiB" in capped(call, tmp_path / "one.parquet", PACK)


def test_a_small_gzip_that_unpacks_to_gigabytes(tmp_path):
    large = write_tar(tmp_path / "a.tar", [("0.cls", b"0"), ("0.jpg", bytes(20 << 20))]).read_bytes()
    sound = write_tar(tmp_path / "a.tar", [("0.cls", b"0"), ("0.jpg", encode(picture(0)))]).read_bytes()
    member = gzip.compress(large[: 3 * 512 + (20 << 20)])  # gzip files may be joined
    (file := tmp_path / "set.tar.gz").write_bytes(member * 60 + gzip.compress(sound))
    assert capped("pack(path, path.with_name('out')).images", file, PACK, 600) == "1\n"


def test_a_model_is_measured_before_it_is_loaded(tmp_path):
    imports = "import svface, svface.pipelines.export.reduced; from svface import open_embedder"
    file = with_hole(tmp_path / "model.onnx", size=2_100_000_000)
    reduce = "svface.export(path, 'half.onnx', precision='float16')"
    assert "over the limit of 2 GB" in capped(reduce, file, imports, 1000)
    assert "limit of 2 GiB" in capped("open_embedder(path)", with_hole(file), imports, 1000)


def test_config_nesting(tmp_path):
    (tmp_path / "deep.yaml").write_text("train: " + "{a: " * 200_000)
    assert "nested more than 8 deep" in capped("load_config(FaceConfig, path)", tmp_path / "deep.yaml")


def test_a_bin_takes_memory_by_its_size(tmp_path):
    file = tmp_path / "pairs.bin"
    file.write_bytes(pickle.dumps(([np.zeros(1 << 20, np.uint8)] * 2000, [True] * 1000)))
    assert capped("len(read_bin(path)[0])", file) == "2000\n"

    file.write_bytes(b"\x80\x02" + b"]" * (20 << 20) + b".")
    assert "far more lists than images" in capped("read_bin(path)", file)

    class Spelt:
        def __reduce__(self, text="x" * (1 << 20)):
            return bytes, (text,)

    file.write_bytes(pickle.dumps(([Spelt() for _ in range(2000)], [True] * 1000)))
    assert "more than its own size" in capped("len(read_bin(path))", file)

    class View:
        def __reduce__(self, buffer=bytes(1 << 20)):
            return np._core.numeric._frombuffer, (buffer, np.dtype("u1"), (len(buffer),), "C")

    file.write_bytes(pickle.dumps(([View() for _ in range(2000)], [True] * 1000)))
    assert "more than its own size" in capped("len(read_bin(path))", file)
