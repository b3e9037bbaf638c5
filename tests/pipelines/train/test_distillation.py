import itertools
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import partial_fc
from partial_fc import reference
from support.datasets import encode, face_records, picture, write_records
from support.models import load_model, settled_model
from support.training import CPU, NOISY, Run, assert_identical, configured, losses, metrics, run_all, tensors
from svface import Gallery, NoThreshold, Recognizer
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.data.photos.images import decode_image
from svface.pipelines.inference.extraction import Extractor
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.inference.space import share_space, spaces_of
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.models.files.card import card_rows
from svface.pipelines.models.files.onnx import export_onnx
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.recognize.distill.cache import TeacherCache
from svface.pipelines.recognize.distill.teacher import Teacher
from svface.pipelines.recognize.preflight import check_run
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job
from svface.pipelines.runtime.outages import Patience

MEAN, STD = (120.0, 110.0, 100.0), (60.0, 55.0, 50.0)


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Their preprocessing is unlike the student's."""
    folder, look = tmp_path_factory.mktemp("teachers"), {"mean": MEAN, "std": STD, "bgr": True}
    save_model(*settled_model(dim=8, side=16, **look), folder / "same.safetensors")
    export_onnx(*settled_model(dim=8, side=16, **look), folder / "same.onnx")
    export_onnx(*settled_model(dim=16, side=32, **look), folder / "wide.onnx")
    save_model(*settled_model("small", dim=8, side=16, **look), folder / "other.safetensors")
    return folder


def textbook_losses(config, teacher):
    """The run of training.yaml in one plain loop. Only the first weights and the pixels come from svface."""
    dataset = open_dataset(config.data.train)
    torch.manual_seed(config.seed)
    network = build_backbone(config.model)
    centers = partial_fc.PartialFC(dataset.num_classes, 8, seed=config.seed).weight
    parameters = [*network.parameters(), *[centers] * (not config.distill.alone)]
    optimizer = torch.optim.SGD(parameters, 0.002, 0.9, weight_decay=0.01)
    schedule, curve = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10), []
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    stream = batches(dataset, config.data, Job(device=CPU), side=16, mean=0, std=1, seed=7, batch=12, start=0)
    with closing(stream):
        for batch in itertools.islice(stream, 10):
            student = network(batch.images / 127.5 - 1)
            target = teacher(((batch.images - mean) / std).flip(1)).detach()
            loss = 3 * (1 - (F.normalize(student) * F.normalize(target)).sum(1)).mean()
            if not config.distill.alone:
                spec = partial_fc.Loss(partial_fc.AM(0.35), 1.2, 16)
                loss = loss + reference.loss(student, centers, batch.labels, spec)
            curve.append(loss.item())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return curve


@pytest.mark.quick
def test_two_ranks_follow_the_textbook_on_the_augmented_image(faces, teachers, tmp_path):
    keys = "distill.weight=3", "data.augment.erase=0.5", "train.accumulate=2"
    configs = [
        configured(faces, tmp_path / f"{name}{alone}", f"distill.teacher={teachers / name}", *keys, alone)
        for name in ("same.safetensors", "same.onnx")
        for alone in ("distill.alone=true", "distill.alone=false")
    ]
    for config, outcome in zip(configs, run_all(2, *map(Run, configs)), strict=True):
        assert outcome.value.step == 10
        expected = textbook_losses(config, load_model(teachers / "same.safetensors")[0])
        np.testing.assert_allclose(losses(config.out), expected, rtol=2e-4)


def test_a_stopped_student_ends_bit_for_bit_like_an_undisturbed_one(faces, teachers, tmp_path):
    recipes = [
        [f"distill.teacher={teachers}/same.safetensors", "train.precision=bfloat16"],
        [f"distill.teacher={teachers}/wide.onnx", "data.loader=dali"],
        [f"distill.teacher={teachers}/wide.onnx", f"distill.cache={tmp_path}/cache", "model.dim=32"],
    ]
    works = []
    for number, recipe in enumerate(recipes):
        whole, cut = (configured(faces, tmp_path / f"{kind}{number}", *NOISY, *recipe) for kind in "wc")
        works += [Run(whole), Run(cut, stop_at=5), Run(cut)]
    outcomes = run_all(2, *works)
    for number in range(len(recipes)):
        assert "saved at step 5" in outcomes[3 * number + 1].error(Stopped)
        assert ("cannot be compared" in outcomes[3 * number].log) == (number > 0)
        assert_identical(tmp_path / f"c{number}", tmp_path / f"w{number}")

    # Of all projections to eight dimensions, the principal one keeps the most of the teacher's embeddings.
    crops = [decode_image(file) for _, file in face_records(41, 2, 16)]
    rows, projection = open_embedder(teachers / "wide.onnx")(crops), tensors(tmp_path / "w1")
    kept = np.square(rows @ projection["shared/teacher/projection"].numpy()).sum()
    assert kept == pytest.approx(np.square(np.linalg.svd(rows, compute_uv=False)[:8]).sum(), rel=2e-3)


def test_loose_crops_teach_a_student_on_changing_ranks_and_it_is_in_the_teachers_space(teachers, tmp_path):
    for number in range(40):
        path = tmp_path / "crops" / ("below" * (number % 2)) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(number, side=16)))
    keys = f"distill.teacher={teachers}/same.onnx", "train.steps=60", "train.optimizer=adamw", "train.lr=3e-3"
    config = configured(tmp_path / "crops", tmp_path / "run", *keys, "distill.alone=true")
    assert "on 40 images" in run_all(2, Run(config, stop_at=20))[0].log
    assert "Resuming from step 20" in run_all(1, Run(config))[0].log
    first, *_, last = (line["teacher_cosine"] for line in metrics(config.out))
    assert first < 0.1 and last > 0.5

    student = open_embedder(config.out)
    assert share_space(spaces_of(student), spaces_of(open_embedder(teachers / "same.safetensors")))
    assert not share_space(spaces_of(student), spaces_of(open_embedder(teachers / "other.safetensors")))
    Gallery(tmp_path / "g", Recognizer(teachers / "same.onnx", aligned=True)).enroll("anna", picture(0))
    with pytest.raises(NoThreshold, match=r"--gallery-model OLD --far 0\.01"):
        Gallery(tmp_path / "g", Recognizer(config.out, aligned=True)).threshold()
    assert not json.loads(student.provenance)["from_scratch"] and str(teachers) not in student.provenance
    assert "from random weights and a teacher" in card_rows(8, 16, "", student.provenance, None)["Training"]
    with pytest.raises(InputError, match=r"distill\.alone=true"):
        check_run(configured(tmp_path / "crops", tmp_path / "other", *keys), 1)


def test_a_changed_teacher_is_refused_and_a_moved_one_is_not(faces, teachers, tmp_path):
    def config(teacher, *keys, out="run"):
        return configured(faces, tmp_path / out, *([f"distill.teacher={teacher}"] if teacher else []), *keys)

    same = teachers / "same.safetensors"
    network, settings = load_model(same)
    with torch.no_grad():
        next(network.parameters()).view(-1)[0] += 1e-4
    save_model(network, settings, tmp_path / "nudged.safetensors")
    refused = {
        "another teacher": config(tmp_path / "nudged.safetensors"),
        "or the preprocessing": config(same, "distill.bgr=false"),
        "switched on or off": config(same, f"distill.cache={tmp_path}/cache"),
        "is not set": config(None),
        "without a teacher": config(same, out="plain"),
        "distill.alone was True": config(same, out="alone"),
    }
    begun = config(same), config(None, out="plain"), config(same, "distill.alone=true", out="alone")
    moved = config(shutil.copy(same, tmp_path / "moved.safetensors"))
    outcomes = run_all(1, *(Run(each, stop_at=2) for each in begun), *map(Run, refused.values()), Run(moved))
    for (said, each), outcome in zip(refused.items(), outcomes[3:], strict=False):
        assert said in outcome.error(InputError)
        with pytest.raises(InputError, match=said):  # as `submit` checks it
            check_run(each, 1)
    assert "Resuming from step 2" in outcomes[-1].log and not (tmp_path / "cache").exists()


def test_the_cache_embeds_only_the_images_that_a_set_has_gained(teachers, tmp_path, monkeypatch):
    records, embedded, blocks = face_records(), [], Extractor.blocks
    keys = f"distill.teacher={teachers}/same.onnx", f"distill.cache={tmp_path}/cache"
    old, new = write_records(tmp_path / "old", records[:9]), write_records(tmp_path / "new", records[:1:-1])
    teacher = Teacher(configured(old, tmp_path / "run", *keys), CPU)

    def rows(folder, data):
        dataset = open_dataset([data])
        return TeacherCache(tmp_path / folder, teacher, dataset, Job(device=CPU), Patience())[
            range(len(dataset))
        ]

    expected = rows("fresh", new)
    rows("cache", old)
    monkeypatch.setattr(
        Extractor,
        "blocks",
        lambda self, images, *rest: embedded.append(len(images)) or blocks(self, images, *rest),
    )
    np.testing.assert_allclose(rows("cache", new), expected, atol=1e-3)
    assert embedded == [3]


def test_the_cache_gives_each_sample_its_own_embedding_also_where_one_is_replaced(teachers, tmp_path):
    records = face_records(300, 1, 16, "PNG")
    records[5], records[290] = (5, b"<html>"), (290, records[290][1][:-30])
    data = write_records(tmp_path / "set", records)
    keys = f"distill.teacher={teachers}/same.onnx", f"distill.cache={tmp_path}/cache", "data.augment.flip=0"
    config, dataset, job = configured(data, tmp_path / "run", *keys), open_dataset([data]), Job(device=CPU)
    cache = TeacherCache(tmp_path / "cache", Teacher(config, CPU), dataset, job, Patience())
    with closing(
        batches(dataset, config.data, job, side=16, mean=0, std=1, seed=0, batch=300, start=0)
    ) as stream:
        batch = next(stream)
    crops = list(batch.images.permute(0, 2, 3, 1).byte().numpy())
    assert len(batch.broken) == 2
    np.testing.assert_allclose(cache[batch.indices], open_embedder(teachers / "same.onnx")(crops), atol=1e-3)

    expected, first = cache[batch.indices], min(tmp_path.glob("cache/*/*.npy"))
    np.save(draft := tmp_path / "zeroed.npy", np.zeros_like(np.load(first)))
    draft.replace(first)
    damaged = TeacherCache(tmp_path / "cache", Teacher(config, CPU), dataset, job, Patience())
    np.testing.assert_allclose(damaged[batch.indices], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["distill.alone=true"], "needs a teacher"),
        (["distill.teacher=nowhere.onnx"], r"distill\.teacher: .*no such file"),
        (["distill.teacher=a.onnx", "init.checkpoints=old"], "had no teacher"),
        (["distill.teacher={out}/model.onnx"], "own folder"),
    ],
)
def test_a_wrong_teacher_is_refused_before_the_run(faces, tmp_path, keys, said):
    with pytest.raises(InputError, match=said):
        check_run(configured(faces, tmp_path, *(key.format(out=tmp_path) for key in keys)), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["same.safetensors", "same.onnx"])
def test_the_teacher_gives_on_a_gpu_what_it_gives_on_the_cpu(faces, teachers, tmp_path, name):
    config = configured(faces, tmp_path, f"distill.teacher={teachers / name}", "train.precision=auto")
    images, cuda = torch.rand(8, 3, 16, 16) * 2 - 1, torch.device("cuda")
    found = Teacher(config, cuda)(images.to(cuda))
    assert found.is_cuda and F.cosine_similarity(found.cpu(), Teacher(config, CPU)(images)).min() > 0.99
