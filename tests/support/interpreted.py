"""Runs the Triton kernels on CPU tensors. Start it in a process with TRITON_INTERPRET=1."""

import torch

from partial_fc import AM, Arc, Loss, check, triton_kernels
from partial_fc.kernels import SgdStep, Tile
from partial_fc.rounding import RoundingKeys
from support import extremes, rounding
from support.heads import Case, adaface, follows_reference


def cases(device, kernels="triton"):
    """Odd shapes that between them take every branch of every kernel."""
    options = {"kernels": kernels, "device": device, "tile_rows": 19, "workspace_mb": 0.001}
    common = {
        "classes": 37,
        "dim": 11,
        "steps": 3,
        "dtype": torch.float32,
        "tolerance": 1e-4,
        "options": options,
    }
    return [
        Case(Loss(AM(), t=1.2), batches=(5,), **common),
        Case(Loss(Arc(), t=1.2, fixed=True), rate=0.7, batches=(3,), **common),
        Case(Loss(Arc(straight_through=True), scale=64), batches=(3,), **common),
        Case(Loss(adaface(), t=1.2, filter=0.3), rate=0.7, batches=(5,), **common),
        Case(Loss(AM(), filter=0.01), batches=(4,), **common),
        Case(Loss(), rate=0.1, batches=(5, 2), **common),
        Case(Loss(AM(), t=1.4, scale=64), batches=(3,), optimizer="adamw", **common),
        Case(Loss(AM(), t=1.2), rate=0.5, batches=(2, 3), optimizer="adamw", **common),
    ]


def follow_reference():
    triton_kernels.LOGITS_AT_ONCE = 8  # several blocks a row, the last one partly filled
    for case in cases("cpu"):
        follows_reference(case)


def pass_the_self_check():
    del check.SHAPES[1:]  # the usual size would take minutes here
    check.check_kernels("cpu", torch.bfloat16, "triton")


def round_as_specified():
    check.SHAPES, check.STEPS = [(37, 11, 19)], 2
    rounding.stores_the_specified_bits(triton_kernels.TritonKernels())
    assert check.check_rounding("cpu", torch.float32, "triton") == 0


def survive_float16():
    triton_kernels.LOGITS_AT_ONCE = 16
    for make in extremes.BATCHES:
        extremes.follows_reference(*make(classes=40, batch=3), kernels="triton", tile_rows=19)


def reach_rows_past_32_bits(device="cpu"):
    """Pages that are never touched take no memory, so these shards of 8 GiB cost a few KiB."""
    rows, dim, kernels = 2**31 // 512 + 3, 512, triton_kernels.TritonKernels()
    weight, out = torch.empty(rows, dim, device=device), torch.empty(1, dim, device=device)
    for tile in Tile(rows - 1, 1), Tile(0, 1, torch.tensor([rows - 1], device=device)):
        weight[-1] = 2.0
        kernels.gather(weight, None, tile, out)
        torch.testing.assert_close(out, torch.full_like(out, dim**-0.5))
        momentum = torch.empty_like(weight)
        momentum[-1] = 1.0
        step = SgdStep(weight, momentum, None, RoundingKeys(0, 0, 0), 1.0, 0.5, 0.0)
        kernels.sgd(step, tile, torch.zeros_like(out))
        assert (weight[-1] == 1.5).all() and (momentum[-1] == 0.5).all()
    del weight, momentum
    rounding.reaches_rows_past_32_bits(kernels, device)
