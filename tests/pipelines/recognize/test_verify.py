import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from support.datasets import recordio_set
from support.images import verify_model
from support.models import pairs_bin, settled_model
from support.training import configured
from svface.pipelines.evaluate.protocols.pairs import load_pairs, score_pairs
from svface.pipelines.inference import passes
from svface.pipelines.models.files.weights import save_model
from svface.pipelines.recognize import run, verify
from svface.pipelines.recognize.verify import ValidationNetwork
from svface.pipelines.runtime.errors import InputError, Stopped
from svface.pipelines.runtime.job import Job

CPU = torch.device("cpu")


def verify_backbone(backbone, settings, pairs, job):
    found = ValidationNetwork(settings, "auto", job).embed(backbone.state_dict(), {"set": pairs}, exact=True)
    return score_pairs(found["set"], pairs, flip=True)


@pytest.mark.quick
@pytest.mark.parametrize("flip", [True, False])
def test_a_model_file_is_scored_on_the_right_pairs(tmp_path, flip):
    backbone, settings = settled_model()
    save_model(backbone, settings, tmp_path / "model.safetensors")
    pixels, same = pairs_bin(tmp_path / "set.bin")
    result = verify_model(tmp_path, tmp_path / "set.bin", flip=flip)

    images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 127.5 - 1
    raw = (backbone.eval()(images) + (backbone(images.flip(3)) if flip else 0)).detach()
    cosines = torch.cosine_similarity(raw[::2], raw[1::2]).numpy()
    genuine, impostor = cosines[same], cosines[np.logical_not(same)]
    assert (result.genuine_pairs, result.impostor_pairs, result.flip) == (10, 10, flip)
    assert result.auc == pytest.approx((genuine[:, None] > impostor).mean())
    assert result.tar_at_far[0].threshold == pytest.approx(sorted(impostor)[-2], abs=1e-5)


def test_validation_is_float32_and_changes_no_training_state(tmp_path):
    backbone, settings = settled_model("mbf", dropout=0.5)
    backbone.bfloat16()
    pairs_bin(tmp_path / "set.bin")
    before, random_state = copy.deepcopy(backbone.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu"):
        result = verify_backbone(backbone, settings, load_pairs(tmp_path / "set.bin"), Job(device=CPU))
    assert backbone.training and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)

    save_model(backbone, settings, tmp_path / "model.safetensors")
    expected = verify_model(tmp_path, tmp_path / "set.bin")
    assert result.tar_at_far[0].threshold == pytest.approx(expected.tar_at_far[0].threshold, abs=1e-5)


def test_a_run_builds_one_copy_and_validates_in_its_own_precision_but_for_the_last_time(
    tmp_path, monkeypatch
):
    for name in "ab":
        pairs_bin(tmp_path / f"{name}.bin")
    options = f"data.val=[{tmp_path}/a.bin,{tmp_path}/b.bin]", "train.steps=3", "log.validate_every=1"
    data = recordio_set(tmp_path / "faces", side=16)
    config = configured(data, tmp_path / "run", *options, "train.precision=bfloat16")
    copies, types, inference_copy = [], [], verify.inference_copy

    def watched_copy(*arguments):
        copies.append(network := inference_copy(*arguments))
        first = next(module for module in network.modules() if isinstance(module, torch.nn.Conv2d))
        first.register_forward_hook(lambda _, __, output: types.append(output.dtype))
        return network

    monkeypatch.setattr(verify, "inference_copy", watched_copy)
    monkeypatch.setattr(verify, "is_emulated", lambda *_: False)
    monkeypatch.setattr(run, "export_onnx", lambda *_: None)
    trained = run.train_faces(config, Job(device=CPU))
    assert len(copies) == 1
    assert types == [torch.bfloat16] * (2 * len(types) // 3) + [torch.float32] * (len(types) // 3)
    assert trained.val["a"] == verify_model(config.out, tmp_path / "a.bin").accuracy
    saved = load_file(config.out / "model.safetensors")
    torch.testing.assert_close(dict(copies[0].state_dict()), saved, rtol=0, atol=0)


def test_a_validation_that_overflows_float16_is_made_again_in_float32(tmp_path, monkeypatch):
    pairs_bin(tmp_path / "set.bin")
    (backbone, settings), sets = settled_model(), {"set": load_pairs(tmp_path / "set.bin")}
    next(backbone.parameters()).data.mul_(1e6)
    monkeypatch.setattr(verify, "resolve_precision", lambda *_: "float16")
    monkeypatch.setattr(verify, "is_emulated", lambda *_: False)
    network = ValidationNetwork(settings, "float16", Job(device=CPU))
    quick, exact = (network.embed(backbone.state_dict(), sets, exact=flag)["set"] for flag in (False, True))
    assert np.array_equal(quick, exact)


def test_a_stop_does_not_wait_for_the_end_of_validation(tmp_path, monkeypatch):
    pairs_bin(tmp_path / "set.bin", 40)
    model, pairs = settled_model(), load_pairs(tmp_path / "set.bin")
    whole = verify_backbone(*model, pairs, Job(device=CPU))
    monkeypatch.setattr(passes, "USUAL_BATCH", 8)
    monkeypatch.setattr("svface.pipelines.evaluate.protocols.pairs.LONG_WORK", 8)
    assert verify_backbone(*model, pairs, Job(device=CPU)) == whole
    with pytest.raises(Stopped):
        verify_backbone(*model, pairs, Job(device=CPU, should_stop=lambda: True))


def test_ranks_agree_with_one_process_and_fail_together(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "USUAL_BATCH", 8)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pairs_bin(tmp_path / "set.bin")
    torch.multiprocessing.start_processes(_compare_on_a_rank, (tmp_path,), nprocs=2, start_method="fork")


def _compare_on_a_rank(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    backbone, settings = settled_model()
    pairs, job = load_pairs(folder / "set.bin"), Job(rank, 2, CPU)
    shared = verify_backbone(backbone, settings, pairs, job)
    alone = verify_backbone(backbone, settings, pairs, Job(device=CPU))
    assert (shared.accuracy, shared.auc) == (alone.accuracy, alone.auc)
    assert shared.tar_at_far[0].threshold == pytest.approx(alone.tar_at_far[0].threshold, abs=1e-5)

    if rank == 1:
        next(backbone.parameters()).data.fill_(float("nan"))
    with pytest.raises(InputError, match=r"image \d+ .*not finite"):
        verify_backbone(backbone, settings, pairs, job)
    dist.destroy_process_group()
