import itertools
import os
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from scipy.ndimage import gaussian_filter

from support.datasets import encode, face_records, picture, recordio_set, write_records
from support.images import names_in
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading import augment
from svface.pipelines.data.loading.loader import Batch, batches, check_decoder
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.data.settings import AugmentSettings, DataSettings, has_dali
from svface.pipelines.runtime.errors import InputError, SvfaceError
from svface.pipelines.runtime.job import Job

CPU = torch.device("cpu")
EVERYTHING = {"crop": 0.7, "brightness": 0.3, "contrast": 0.3, "saturation": 0.5, "erase": 0.5}
DEGRADING = {"blackout": 0.5, "low_resolution": 0.5, "blur": 0.5}
needs_dali = pytest.mark.skipif(not has_dali(), reason="needs DALI")


@pytest.fixture(params=[pytest.param("dali", marks=needs_dali), "torch"])
def loader(request):
    return request.param


def load(
    folder, loader, steps, batch, *, ranks=1, start=0, side=32, seed=0, mean=0, std=1, bgr=False, **augment
):
    """The samples of all ranks, joined in the order of the run."""
    dataset, shards = open_dataset([folder]), []
    settings = DataSettings(train=folder, loader=loader, augment=augment, threads=ranks)
    for rank in range(ranks):
        job = Job(rank, ranks, CPU)
        stream = batches(
            dataset,
            settings,
            job,
            side=side,
            mean=mean,
            std=std,
            bgr=bgr,
            seed=seed,
            batch=batch,
            start=start,
        )
        with closing(stream):
            shards.append(list(itertools.islice(stream, steps)))
    images, labels, broken, indices = zip(*itertools.chain(*zip(*shards, strict=True)), strict=True)
    return Batch(
        torch.cat(images), torch.cat(labels), list(itertools.chain(*broken)), np.concatenate(indices)
    )


def pixels(batch):
    return batch.images.permute(0, 2, 3, 1).numpy()


def corrupt_records():
    records = face_records(people=12, shots=1)
    valid = records[2][1]
    records[2] = 2, valid[: len(valid) // 2]
    records[5] = 5, valid.replace(b"\xff\xda", b"\xff\xc4")  # only decoding shows this one
    records[7] = 7, b""
    records[11] = -1, valid
    return records


@pytest.mark.quick
def test_epochs_show_each_image_once_with_its_label(tmp_path, loader):
    write_records(tmp_path, face_records(people=10, shots=1, format="PNG"))
    found = load(tmp_path, loader, steps=5, batch=4, flip=0, mean=127.5, std=64)
    first, second = found.labels.reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert (found.images.dtype, found.labels.dtype, found.broken) == (torch.float32, torch.int64, [])
    expected = np.stack([picture(label) for label in first + second])
    np.testing.assert_allclose(pixels(found), (expected - 127.5) / 64, atol=1e-5)


@pytest.mark.parametrize("bgr", [False, True])
def test_each_channel_has_its_mean_and_std_in_either_order(tmp_path, loader, bgr):
    mean, std = (120, 110.5, 90), [60, 50, 70]
    plain = load(recordio_set(tmp_path), loader, 1, 8, **EVERYTHING)
    found = load(tmp_path, loader, 1, 8, mean=mean, std=std, bgr=bgr, **EVERYTHING)
    expected = (pixels(plain) - mean) / std
    np.testing.assert_allclose(pixels(found), expected[..., ::-1] if bgr else expected, atol=1e-5)
    assert found.images.is_contiguous(memory_format=torch.channels_last)


def test_samples_depend_on_the_position_alone(tmp_path, loader):
    write_records(tmp_path, corrupt_records())
    whole = load(tmp_path, loader, steps=1, batch=36, **EVERYTHING)
    for ranks, batch, start in (2, 4, 0), (3, 6, 18), (1, 1, 29):
        part = load(tmp_path, loader, (36 - start) // batch, batch, ranks=ranks, start=start, **EVERYTHING)
        assert torch.equal(part.labels, whole.labels[start:])
        assert torch.equal(part.images, whole.images[start:])
    assert not torch.equal(load(tmp_path, loader, 1, 36, seed=1).labels, whole.labels)


def test_a_long_run_equals_its_resumption(tmp_path):
    recordio_set(tmp_path, people=11, shots=1, side=8)
    whole = load(tmp_path, "torch", steps=5, batch=1000, side=8)
    resumed = load(tmp_path, "torch", steps=1, batch=2000, side=8, start=3000)
    assert torch.equal(resumed.images, whole.images[3000:])


@needs_dali
@pytest.mark.parametrize(
    ("side", "augment"), [(64, {}), (32, {}), (80, {}), (64, EVERYTHING), (48, EVERYTHING)]
)
def test_both_loaders_agree(tmp_path, side, augment):
    write_records(tmp_path, [*face_records(side=64), (4, encode(picture(4, side=64)[:50])), (5, b"junk")])
    dali, opencv = (load(tmp_path, name, 7, 4, side=side, **augment) for name in ("dali", "torch"))
    assert torch.equal(dali.labels, opencv.labels) and dali.broken == opencv.broken
    gap = (dali.images - opencv.images).abs()
    assert gap[..., 1:-1, 1:-1].max() <= 3 and gap.mean() < 0.5  # rounding; the filters' edges differ


@needs_dali
@pytest.mark.parametrize(("name", "most"), [("blackout", 0), ("blur", 0.5), ("low_resolution", 4)])
def test_both_loaders_degrade_real_faces_alike(real_data, name, most):
    faces = real_data / "formats/recordio/flat"
    dali, opencv = (load(faces, each, 2, 128, side=112, **{name: 0.9}) for each in ("dali", "torch"))
    assert (dali.images - opencv.images).abs().mean(dim=(1, 2, 3)).max() <= most


@pytest.mark.quick
def test_corrupt_records_are_replaced_and_named_in_place(tmp_path, loader):
    valid = load(write_records(tmp_path / "valid", face_records(people=12, shots=1)), loader, 6, 4, flip=0)
    found = load(write_records(tmp_path / "bad", corrupt_records()), loader, 6, 4, flip=0)
    was_corrupt = torch.isin(valid.labels, torch.tensor([2, 5, 7, 11]))
    assert torch.equal(found.labels[~was_corrupt], valid.labels[~was_corrupt])
    image_of = dict(zip(valid.labels.tolist(), valid.images, strict=True))
    assert torch.equal(found.images, torch.stack([image_of[label] for label in found.labels.tolist()]))
    causes = {2: "cut short", 5: "corrupt", 7: "empty", 11: "label is -1"}
    for message, key in zip(found.broken, valid.labels[was_corrupt].tolist(), strict=True):
        assert f"bad/train.rec, key {key} at offset " in message and causes[key] in message


@needs_dali
@hypothesis_settings(max_examples=30)
@given(st.sampled_from(["JPEG", "PNG", "BMP"]), st.integers(0, 700), st.integers(1, 255))
def test_both_loaders_replace_the_same_corrupt_files(tmp_path_factory, format, at, bits):
    file = bytearray(encode(picture(9), format))
    file[at % len(file)] ^= bits
    folder = write_records(tmp_path_factory.mktemp("set"), [*face_records(3, 1), (3, bytes(file))])
    dali, opencv = (load(folder, name, 1, 4) for name in ("dali", "torch"))
    assert torch.equal(dali.labels, opencv.labels) and dali.broken == opencv.broken


@needs_dali
def test_a_header_that_dali_cannot_parse_never_reaches_a_pipeline(tmp_path, monkeypatch):
    from nvidia.dali import Pipeline

    run, fed = Pipeline.run, set()

    def recording_run(pipeline, **inputs):
        fed.add(bytes(inputs["files"][0]))
        return run(pipeline, **inputs)

    monkeypatch.setattr(Pipeline, "run", recording_run)
    valid = encode(picture(0))
    stray_bytes = valid.replace(b"\xff\xc0", b"??\xff\xc0")  # libjpeg skips them
    found = load(write_records(tmp_path, [(0, stray_bytes)]), "dali", 1, 4, flip=0)
    assert fed and not any(stray_bytes in files for files in fed) and not found.broken
    assert (pixels(found) == decode_image(valid)).all()


def test_a_set_with_nothing_valid_is_an_error(tmp_path, loader):
    with pytest.raises(InputError, match="none of the 3 records"):
        load(write_records(tmp_path, [(0, b"junk")] * 3), loader, 1, 4)


def test_every_kind_of_image_file_comes_out_upright(real_data, tmp_path, loader):
    readable = real_data / "formats/images/readable"
    files = [(readable / name).read_bytes() for name in names_in(readable)]
    found = load(write_records(tmp_path, list(enumerate(files))), loader, 1, 14, side=250, flip=0)
    assert sorted(found.labels.tolist()) == list(range(14))
    np.testing.assert_allclose(pixels(found), [decode_image(files[label]) for label in found.labels], atol=1)


class TestAugmentation:
    image = picture(0) // 2 + 40

    @pytest.fixture
    def folder(self, tmp_path):
        return write_records(tmp_path, [(0, encode(self.image, "PNG"))])

    def test_about_half_are_mirrored(self, folder, loader):
        images = pixels(load(folder, loader, 1, 200))
        same, mirrored = (
            (images == image).all(axis=(1, 2, 3)) for image in (self.image, self.image[:, ::-1])
        )
        assert (same ^ mirrored).all() and 75 < mirrored.sum() < 125

    def test_erasing_greys_one_rectangle(self, folder, loader):
        erased = 0
        for image in pixels(load(folder, loader, 1, 100, flip=0, erase=0.3)):
            rows, columns = np.nonzero((image != self.image).any(axis=2))
            if len(rows):
                erased += 1
                patch = image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
                assert (patch == 128).all() and all(5 <= extent <= 16 for extent in patch.shape[:2])
        assert 15 < erased < 45

    def test_a_crop_is_a_square_window_inside_the_image(self, tmp_path, loader):
        rows, columns = np.mgrid[:256, :256].astype(np.uint8)
        write_records(tmp_path, [(0, encode(np.dstack([rows, columns, rows]), "PNG"))])
        images = pixels(load(tmp_path, loader, 1, 60, side=64, flip=0, crop=0.5))
        corners = images[:, 0, 0, :2]
        heights, widths = (images[:, -1, -1, :2] - corners).T * 64 / 63 / 256
        np.testing.assert_allclose(heights, widths, atol=0.02)
        assert 0.49 < widths.min() < 0.6 and widths.max() > 0.9
        assert np.abs(corners[:, 0] - corners[:, 1]).max() > 40

    def test_a_blackout_keeps_one_box_in_its_place(self, folder, loader):
        areas = []
        for image in pixels(load(folder, loader, 1, 200, flip=0, blackout=0.5)):
            rows, columns = np.nonzero(image.any(axis=2))
            box = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
            height, width, _ = image[box].shape
            assert (image[box] == self.image[box]).all() and 0.7 < height / width < 1.43
            areas.append(height * width / 32**2)
        assert 0.18 < min(areas) < 0.25 and 75 < np.less(areas, 1).sum() < 125

    def test_low_resolution_is_a_resize_down_and_up(self, folder, loader, monkeypatch):
        monkeypatch.setattr(augment, "uniforms", lambda _, at, count: np.full((count, len(at)), 0.37))
        expected = torch.from_numpy(self.image).permute(2, 0, 1)[None].float()
        for side in 16, 32:  # 0.2 + 0.37 x 0.8 of the side, with the second of four filters
            expected = torch.nn.functional.interpolate(expected, side, mode="bilinear")
        assert (load(folder, loader, 1, 1, flip=0, low_resolution=0.4).images - expected).abs().max() <= 1.5
        assert (pixels(load(folder, loader, 1, 1, flip=0, low_resolution=0.3)) == self.image).all()

    def test_blur_equals_scipys(self, folder, loader, monkeypatch):
        monkeypatch.setattr(augment, "uniforms", lambda _, at, count: np.full((count, len(at)), 0.75))
        expected = gaussian_filter(self.image.astype(float), 0.02 * 32, mode="mirror", axes=(0, 1))
        np.testing.assert_allclose(pixels(load(folder, loader, 1, 1, flip=0, blur=0.8))[0], expected, atol=1)
        assert (pixels(load(folder, loader, 1, 1, flip=0, blur=0.7)) == self.image).all()

    def test_jitter_applies_to_its_share(self, folder, loader):
        images = pixels(load(folder, loader, 1, 200, flip=0, brightness=0.5, contrast=0.5, jitter=0.2))
        assert 25 < (images != self.image).any(axis=(1, 2, 3)).sum() < 55

    @pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
    def test_colour_jitter_equals_pillows(self, folder, loader, monkeypatch, name):
        monkeypatch.setattr(augment, "uniforms", lambda _, at, count: np.full((count, len(at)), 0.75))
        image = Image.fromarray(self.image)
        expected = {
            "brightness": ImageEnhance.Brightness(image).enhance(1.4),
            "contrast": Image.blend(Image.new("RGB", image.size, "#808080"), image, 1.4),
            "saturation": ImageEnhance.Color(image).enhance(1.4),
        }[name]
        found = load(folder, loader, 1, 1, flip=0, **{name: 0.8})
        np.testing.assert_allclose(pixels(found)[0], np.array(expected), atol=1)


def test_slow_reads_overlap_and_closing_ends_the_threads(tmp_path, loader, monkeypatch):
    before, pread, barrier = threading.active_count(), os.pread, threading.Barrier(16)
    arrivals = itertools.count()

    def slow_read(*arguments):
        if next(arrivals) < barrier.parties:
            barrier.wait(timeout=30)
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", slow_read)
    assert len(load(recordio_set(tmp_path), loader, 2, 8).labels) == 16
    assert threading.active_count() == before


@needs_dali
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_decoder_check_passes_dali_and_catches_swapped_channels(tmp_path, monkeypatch, device):
    from nvidia.dali import fn, types

    settings = DataSettings(train=tmp_path, augment=AugmentSettings(**EVERYTHING, **DEGRADING))
    arguments = open_dataset([recordio_set(tmp_path, side=112)]), settings, Job(device=torch.device(device))
    check_decoder(*arguments, side=112)

    decode = fn.decoders.image
    monkeypatch.setattr(fn.decoders, "image", lambda x, **kw: decode(x, **kw | {"output_type": types.BGR}))
    with pytest.raises(SvfaceError, match=r"data\.loader=torch"):
        check_decoder(*arguments, side=112)


@pytest.fixture
def pipelines_that_fail_on_jpeg(monkeypatch):
    from nvidia.dali import Pipeline

    run, pipelines = Pipeline.run, []

    def failing(pipeline, **inputs):
        pipelines.extend([pipeline] * (pipeline not in pipelines))
        if bytes(inputs["files"][0]).startswith(b"\xff\xd8"):
            raise RuntimeError("nvJPEG error 8")
        return run(pipeline, **inputs)

    monkeypatch.setattr(Pipeline, "run", failing)
    return pipelines


@needs_dali
def test_the_decoder_check_takes_no_fallback(tmp_path, pipelines_that_fail_on_jpeg):
    with pytest.raises(SvfaceError, match=r"nvJPEG error 8\nSet data\.loader=torch"):
        check_decoder(open_dataset([recordio_set(tmp_path)]), DataSettings(train=tmp_path), Job(), side=32)


@needs_dali
def test_the_decoder_check_does_not_blame_dali_for_corrupt_files(tmp_path):
    check_decoder(
        open_dataset([write_records(tmp_path, corrupt_records())]),
        DataSettings(train=tmp_path),
        Job(),
        side=32,
    )


@needs_dali
def test_a_decoder_that_keeps_failing_is_reported_and_given_up(tmp_path, pipelines_that_fail_on_jpeg, caplog):
    found = load(recordio_set(tmp_path), "dali", 12, 4)
    assert torch.equal(found.images, load(tmp_path, "torch", 12, 4).images) and not found.broken
    first, last = caplog.messages
    assert "nvJPEG error 8" in first and "from now on OpenCV" in last
    assert len(pipelines_that_fail_on_jpeg) == 4


@needs_dali
@pytest.mark.parametrize("bgr", [False, True])
def test_the_gpu_graph_builds_without_a_card(bgr):
    from svface.pipelines.data.loading.dali_decoder import DaliDecoder

    preprocessing = augment.Transform(
        AugmentSettings(**EVERYTHING, **DEGRADING), 112, (1.0, 2.0, 3.0), (4.0, 5.0, 6.0), bgr
    )
    inputs = ["files", "first_byte", "end_byte", "flip", "start", "end", "colour", "anchor", "shape"]
    inputs += ["bar_anchors", "bar_shapes", "small_side", "shrink_filter", "enlarge_filter", "sigma", "taps"]
    pipeline = DaliDecoder(preprocessing, torch.device("cuda", 0), 2).graph(8, inputs, resizes=True)
    pipeline._build_graph()  # all of `build` that needs no driver
    devices = [operator._op.device for operator in pipeline._ops]
    assert devices.count("mixed") == 1 and devices.count("gpu") == 8 + bgr


def test_the_settings_import_nothing_heavy():
    code = (
        "import sys; from svface.pipelines.data.settings import DataSettings; DataSettings(train='x');"
        "assert not {'torch', 'numpy', 'cv2', 'nvidia.dali'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
