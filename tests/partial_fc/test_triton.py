"""What can be checked of the GPU kernels without a GPU: their results in the interpreter, and their code."""

import os
import re
import subprocess
import sys

import pytest
import torch

import partial_fc
from partial_fc.check import check_kernels
from partial_fc.torch_kernels import TorchKernels
from support.heads import SV_AM
from support.triton_cards import card, stepper

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    "check",
    [
        "follow_reference",
        "pass_the_self_check",
        "round_as_specified",
        "survive_float16",
        "reach_rows_past_32_bits",
    ],
)
def test_interpreted_kernels(check):
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"from support import interpreted; interpreted.{check}()"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_self_check_passes_correct_kernels_and_fails_others(monkeypatch, dtype):
    assert 0 < check_kernels("cpu", dtype, "torch") < 0.04
    correct = TorchKernels.sgd
    monkeypatch.setattr(
        TorchKernels, "sgd", lambda self, step, *rest: correct(self, step._replace(lag=None), *rest)
    )
    with pytest.raises(ArithmeticError, match="differ from the reference"):
        check_kernels("cpu", dtype, "torch")


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (70, torch.float16),
        (75, torch.float16),
        (80, torch.bfloat16),
        (90, torch.bfloat16),
        (90, torch.float32),
    ],
)
def test_real_launches_compile_to_wide_loads_and_no_spills(capability, dtype, tmp_path):
    """The shards are those of MS1MV3 and WebFace42M on 8 ranks, whose sizes are no multiple of 16."""
    with card(capability) as compiled:
        stepper(11_679, 1.0, dtype, partial_fc.Loss())()
        stepper(257_489, 0.2, dtype)()
        stepper(257_489, 0.2, dtype, partial_fc.Loss(partial_fc.AdaFace(), 1.2, filter=0.4))()
        stepper(11_679, 0.01, dtype, optimizer_class=partial_fc.AdamW)(micro_batches=2)
        stepper(257_489, 0.2, dtype, state_dtype=torch.bfloat16)()
        stepper(11_679, 0.01, dtype, SV_AM, partial_fc.AdamW, torch.bfloat16)(micro_batches=2)
    assert {kernel.name for kernel in compiled} == {
        "gather",
        "exponentiate",
        "apply_upstream",
        "sgd",
        "adamw",
        "store_rows",
    }
    for kernel in compiled:
        ptx, about = kernel.asm["ptx"], f"{kernel.name} {kernel.src.signature}"
        assert re.search(r"ld\.global\.v4", ptx) and not re.search(r"ld\.global\.b16", ptx), about
        (tmp_path / "kernel.ptx").write_text(ptx)
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", "kernel.ptx"]
        report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
        assert " 0 bytes spill stores, 0 bytes spill loads" in report, f"{about}: {report}"


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_later_steps_and_other_shard_sizes_compile_nothing_new(state_dtype):
    with card(90) as compiled:
        loss = partial_fc.Loss(partial_fc.AM(), 1.2, t_ramp=2)
        step = stepper(257_489, 0.2, torch.bfloat16, loss, state_dtype=state_dtype)
        step()
        first = set(compiled)
        for _ in range(20):  # among them are rounding keys that 16 divides
            step()
        stepper(320_000, 0.2, torch.bfloat16, state_dtype=state_dtype)()
    assert compiled == first
