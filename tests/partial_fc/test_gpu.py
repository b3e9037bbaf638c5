"""What only a GPU can show. scripts/gpu-check runs these."""

import pytest
import torch

import partial_fc
from partial_fc.check import check_kernels, check_rounding
from partial_fc.torch_kernels import TorchKernels
from support import extremes, rounding
from support.heads import EVERY_LOSS, SV_AM, Case, follows_reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_self_check(kernels, dtype):
    assert check_kernels("cuda", dtype, kernels) < 0.04
    assert check_rounding("cuda", dtype, kernels) < 0.03


def test_both_kernel_sets_store_the_specified_bits():
    from partial_fc.triton_kernels import TritonKernels

    for kernels in TritonKernels(), TorchKernels(torch.device("cuda")):
        rounding.stores_the_specified_bits(kernels, "cuda")


def test_kernels_follow_the_reference():
    from support import interpreted

    wide, in_triton = {"device": "cuda", "tile_rows": 5000}, {"dtype": torch.float32, "tolerance": 1e-3}
    for case in [
        *interpreted.cases("cuda"),
        *(Case(loss, rate=0.5, options={"device": "cuda"}) for loss in EVERY_LOSS),
        *(Case(loss, rate=0.5, options={"device": "cuda"}, **in_triton) for loss in EVERY_LOSS),
        Case(partial_fc.Loss(), 40_003, 512, (67,), 0.3, options=wide, dtype=torch.float32, tolerance=1e-4),
    ]:
        follows_reference(case)


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("make", extremes.BATCHES)
def test_float16_at_its_extremes(make, kernels):
    extremes.follows_reference(*make(classes=1_000_003, batch=8), kernels=kernels, device="cuda")


def test_rows_past_32_bits():
    from support import interpreted

    if torch.cuda.mem_get_info()[0] < 26 << 30:
        pytest.skip("needs 26 GiB free on the GPU")
    interpreted.reach_rows_past_32_bits("cuda")


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("optimizer_class", [partial_fc.SGD, partial_fc.AdamW])
@pytest.mark.parametrize(("classes", "rate"), [(100_000, 1.0), (100_000, 0.1), (1000, 0.01)])
@pytest.mark.parametrize("loss", [SV_AM, *EVERY_LOSS[::11]])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_a_step_never_synchronises(kernels, optimizer_class, classes, rate, loss, state_dtype):
    dtype = torch.float16 if rate == 0.1 else torch.bfloat16
    head = partial_fc.PartialFC(
        classes, 64, loss, rate, compute_dtype=dtype, state_dtype=state_dtype, device="cuda", kernels=kernels
    )
    optimizer = optimizer_class(head, lr=0.1)
    embeddings = torch.randn(32, 64, device="cuda", requires_grad=True)
    labels = torch.randint(classes, (32,), device="cuda")

    def step(micro_batches):
        for _ in range(micro_batches):
            value = head(embeddings, labels)
            value.backward()
        optimizer.step(skip=value.isnan())

    try:
        for mode in "default", "error":  # the first round compiles the kernels
            torch.cuda.set_sync_debug_mode(mode)
            step(1)
            step(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert head.centers().isfinite().all()
