"""The C++ kernels against the reference, and when they are used."""

import random
import shutil
from dataclasses import replace

import pytest
import torch

import partial_fc
from partial_fc import cpp_kernels
from partial_fc.check import check_kernels
from partial_fc.torch_kernels import TorchKernels
from support import heads

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def trained(classes=300, rate=0.5, batch=8, dim=64, corrupt=None, **options):
    head = partial_fc.PartialFC(classes, dim, heads.SV_AM, rate, **options)
    optimizer, generator = partial_fc.SGD(head, **heads.SGD_OPTIONS), torch.Generator().manual_seed(0)
    for _ in range(3):
        embeddings = torch.randn(batch, dim, generator=generator, requires_grad=True)
        if corrupt:
            corrupt(head.weight.detach(), embeddings.detach())
        loss = head(embeddings, torch.randint(classes // 2, (batch,), generator=generator))
        loss.backward()
        optimizer.step()
    return head, loss


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_follows_the_reference(seed):
    pick = random.Random(seed)
    case = heads.Case(
        replace(pick.choice(heads.EVERY_LOSS), scale=pick.uniform(1, 64)),
        classes=pick.randint(1, 150),
        dim=pick.randint(3, 70),
        batches=tuple(pick.randint(1, 30) for _ in range(pick.randint(1, 3))),
        rate=pick.choice([1, pick.random(), 0.02]),
        optimizer=pick.choice(["sgd", "sgd", "adamw", "dense"]),
        options={"kernels": "cpp", "tile_rows": pick.randint(1, 60), "workspace_mb": pick.uniform(0, 0.02)},
        dtype=torch.float32,
        tolerance=1e-4,
    )
    heads.follows_reference(case)


@pytest.mark.parametrize("loss", heads.FOR_NOISY_DATA)
@pytest.mark.parametrize("tile_rows", [1, 37])
def test_adaface_and_the_filter_follow_the_reference(loss, tile_rows):
    options = {"kernels": "cpp", "tile_rows": tile_rows, "workspace_mb": 0.002}
    heads.follows_reference(heads.Case(loss, rate=0.7, options=options, dtype=torch.float32, tolerance=1e-4))


def test_bfloat16():
    assert check_kernels("cpu", torch.bfloat16, "cpp") < 0.015
    options = {"kernels": "cpp", "compute_dtype": torch.bfloat16}
    loss = partial_fc.Loss(partial_fc.AM(), scale=4)
    heads.follows_reference(
        heads.Case(loss, batches=(6, 9), options=options, dtype=torch.float32, tolerance=1e-2)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kept_and_recomputed_tiles_give_the_same_bits(dtype):
    options = {"kernels": "cpp", "compute_dtype": dtype, "tile_rows": 37}
    first, *others = (trained(workspace_mb=size, **options)[0].centers() for size in (0, 0.002, 10))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("in_centers", [True, False])
def test_a_non_finite_number_reaches_the_loss(dtype, value, in_centers):
    def corrupt(centers, embeddings):
        (centers if in_centers else embeddings)[-1, 5] = value

    assert trained(rate=1, corrupt=corrupt, kernels="cpp", compute_dtype=dtype)[1].isnan()


def test_a_large_head_builds_them_or_says_why_not(monkeypatch):
    large = {"classes": 4096, "rate": 1, "batch": 128}
    assert type(trained()[0]._context.kernels) is TorchKernels
    built, _ = trained(**large)
    assert type(built._context.kernels) is cpp_kernels.CppKernels

    monkeypatch.setattr(cpp_kernels, "_build", cpp_kernels._build.__wrapped__)
    for compiler in "no-such-compiler", "c++ -no-such-flag":
        monkeypatch.setenv("CXX", compiler)
        with pytest.warns(UserWarning, match="could not build.*no-such.*Install g"):
            plain, _ = trained(**large)
        torch.testing.assert_close(plain.centers(), built.centers(), rtol=0, atol=1e-3)
    with pytest.raises(cpp_kernels.BuildError):
        trained(kernels="cpp")
