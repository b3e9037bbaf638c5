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

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("check", ["follow_reference", "pass_the_self_check", "reach_rows_past_32_bits"])
def test_interpreted_kernels(check):
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"from support import interpreted; interpreted.{check}()"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes_sound_kernels_and_fails_others(monkeypatch, dtype):
    assert 0 < check_kernels("cpu", dtype) < 0.04
    sound = TorchKernels.sgd
    monkeypatch.setattr(TorchKernels, "sgd", lambda self, w, v, lag, *rest: sound(self, w, v, None, *rest))
    with pytest.raises(ArithmeticError, match="differ from the reference"):
        check_kernels("cpu", dtype)


@pytest.fixture(scope="module")
def launches():
    """Every specialisation that real steps launch, recorded on the meta device."""
    from triton.runtime.jit import JITFunction

    found = {}

    def record(kernel, *arguments, grid, warmup, num_warps, **constants):
        values = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in values.items() if value is None}
        signature = {
            name: "constexpr" if name in constants else type_name(values[name]) for name in kernel.arg_names
        }
        found[kernel.__name__, str(signature), str(constants)] = kernel, signature, constants, num_warps

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", record)
        for rate, dtype, loss, optimizer_class in [
            (1.0, torch.float32, partial_fc.Loss(), partial_fc.SGD),
            (0.1, torch.bfloat16, SV_AM, partial_fc.SGD),
            (0.001, torch.float32, SV_AM, partial_fc.SGD),
            (1.0, torch.bfloat16, SV_AM, partial_fc.AdamW),
            (0.001, torch.bfloat16, SV_AM, partial_fc.AdamW),
        ]:
            head = partial_fc.PartialFC(
                9000, 512, loss, rate, compute_dtype=dtype, device="meta", kernels="triton"
            )
            optimizer = optimizer_class(head, lr=0.1)
            embeddings = torch.empty(64, 512, device="meta", requires_grad=True)
            head(embeddings, torch.empty(64, dtype=torch.long, device="meta")).backward()
            optimizer.step()
    return list(found.values())


def type_name(value):
    if not isinstance(value, torch.Tensor):
        return "fp32" if isinstance(value, float) else "i32"
    names = {
        "float32": "fp32",
        "float64": "fp64",
        "bfloat16": "bf16",
        "int32": "i32",
        "int64": "i64",
        "bool": "u1",
    }
    return "*" + names[str(value.dtype).removeprefix("torch.")]


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_no_register_spills(launches, capability, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    assert {kernel.__name__ for kernel, *_ in launches} == {
        "gather",
        "exponentiate",
        "weigh",
        "sgd",
        "adamw",
    }
    for kernel, signature, constants, num_warps in launches:
        # As at run time, pointers and sizes are known to be multiples of 16, which widens the loads.
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, (name, kind) in enumerate(signature.items())
            if kind[0] == "*" or (kind == "i32" and name != "start")
        }
        source = ASTSource(kernel, signature, constants, aligned)
        ptx = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps}).asm["ptx"]
        (tmp_path / "kernel.ptx").write_text(ptx)
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        command = [
            triton.knobs.nvidia.ptxas.path,
            "-v",
            f"-arch={architecture}",
            "kernel.ptx",
            "-o",
            "kernel.cubin",
        ]
        report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
        assert " 0 bytes spill stores, 0 bytes spill loads" in report, (
            f"{kernel.__name__} {signature}: {report}"
        )
