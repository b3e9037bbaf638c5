"""`svface doctor`: tries each part of the stack. Each check does its own imports, since any may fail."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from ..runtime.errors import first_line
from ..runtime.gpus import fault_of
from ..runtime.hardware.precision import compute_dtype, has_bfloat16
from ..runtime.job import Job
from . import meters

LIBRARIES = ("torch", "numpy", "cv2", "PIL", "safetensors", "tensorboard", "matplotlib")
SUMMED_BYTES = 16 << 20


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Literal["ok", "absent", "failed"]
    """`absent` is for a part that svface can do without."""
    detail: str
    remedy: str = ""


class NotInstalled(Exception):
    """An optional part is not installed."""


def examine(job: Job) -> list[CheckResult]:
    """Run every check on all ranks. A check's result is the worst that any rank has."""
    results = []
    for name, (check, remedy) in CHECKS.items():
        try:
            own = CheckResult(name, "ok", check(job))
        except NotInstalled as cause:
            own = CheckResult(name, "absent", str(cause), remedy)
        except Exception as error:
            place = f"rank {job.rank}: " if job.rank else ""
            own = CheckResult(name, "failed", f"{place}{type(error).__name__}: {first_line(error)}", remedy)
        results.append(max(job.gather(own), key=lambda each: (each.status == "failed", each.status != "ok")))
    return results


def _libraries(_: Job) -> str:
    return ", ".join(f"{name} {import_module(name).__version__}" for name in LIBRARIES)


def _device(job: Job) -> str:
    precision = "with" if has_bfloat16(job.device) else "without"
    if job.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(job.device)
        memory = f"{gpu.total_memory / (1 << 30):.0f} GiB"
        return f"{gpu.name}, {memory}, CUDA {torch.version.cuda}, {precision} bfloat16"
    if fault := fault_of(job):
        raise RuntimeError(fault.message)
    return f"no GPU; {torch.cpu.get_capabilities()['cpu_name']}, {precision} bfloat16"


def _collective(job: Job) -> str:
    if job.world_size == 1:
        raise NotInstalled("one rank has no other to talk to")
    values = torch.full((SUMMED_BYTES // 4,), job.rank + 1.0, device=job.device)
    if (job.sum(values) != job.world_size * (job.world_size + 1) / 2).any():
        raise ArithmeticError("a sum over the ranks is wrong")
    rate = SUMMED_BYTES / meters.seconds(lambda: job.sum(values), job.device, 3)
    return f"{job.world_size} ranks sum {SUMMED_BYTES >> 20} MiB at {rate / 1e9:.1f} GB/s"


def _kernels(job: Job) -> str:
    from partial_fc.check import check_kernels, check_rounding

    dtypes = dict.fromkeys([torch.float32, compute_dtype("auto", job.device)])
    errors = [f"{check_kernels(job.device, dtype):.0e} in {dtype}" for dtype in dtypes]
    kind = f"Triton {version('triton')}" if job.device.type == "cuda" and find_spec("triton") else "torch"
    alike = 1 - check_rounding(job.device, compute_dtype("auto", job.device))
    return f"{kind}; off the reference by {' and '.join(errors)}; {alike:.1%} of bfloat16 centres round alike"


def _dali(job: Job) -> str:
    from ..data.dataset import open_dataset
    from ..data.formats.recordio import write_recordio
    from ..data.loading.loader import check_decoder
    from ..data.photos.images import encode_jpeg
    from ..data.settings import DataSettings, has_dali
    from ..data.synthetic_photos import SIDE, stranger_crops

    if not has_dali():
        raise NotInstalled("not installed, so OpenCV decodes on the CPU")
    with tempfile.TemporaryDirectory() as folder:
        write_recordio(faces := Path(folder, "faces"), enumerate(map(encode_jpeg, stranger_crops(8))))
        check_decoder(open_dataset([faces]), DataSettings(train=[faces], loader="dali"), job, side=SIDE)
    return f"{import_module('nvidia.dali').__version__} decodes on {job.device.type} as OpenCV does"


def _deepspeed(job: Job) -> str:
    from ..train.engine.deepspeed_engine import Engine, import_deepspeed
    from ..train.settings import TrainSettings

    try:
        import_deepspeed(job)
    except Exception:
        job.gather(False)
        raise
    if not all(job.gather(True)):  # the engine would wait for that rank
        raise NotInstalled("another rank cannot load it")
    network = torch.nn.Linear(1, 1, bias=False, device=job.device)
    torch.nn.init.zeros_(network.weight)
    engine = Engine(network, TrainSettings(batch=job.world_size, precision="float32", clip=0), job)
    engine.backward(engine(torch.full((1, 1), job.rank + 1.0, device=job.device)).sum())
    engine.step(lr=1.0)
    torch.testing.assert_close(network.weight.item(), -(job.world_size + 1) / 2, rtol=1e-5, atol=0)
    return f"{version('deepspeed')} steps by the mean of the ranks' gradients"


def _onnx(_: Job) -> str:
    from ..models.factories import build_backbone
    from ..models.files.onnx import export_onnx
    from ..models.settings import ModelSettings

    model = ModelSettings(name="tiny", dim=8)
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(build_backbone(model), model, Path(folder) / "model.onnx")
    return f"onnxruntime {version('onnxruntime')} runs an export as torch does"


def _mpi(_: Job) -> str:
    try:
        import_module("mpi4py").rc.initialize = False
        library = import_module("mpi4py.MPI").Get_library_version()
    except (ImportError, RuntimeError):  # the latter where mpi4py finds no MPI library
        raise NotInstalled("no mpi4py with an MPI library; only mpirun needs it") from None
    return " ".join(library.splitlines()[0].split()).rstrip("\0")


NETWORK_REMEDY = "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that joins the nodes."
CHECKS: dict[str, tuple[Callable[[Job], str], str]] = {
    "libraries": (_libraries, "Install the library again with pip install --force-reinstall."),
    "device": (_device, "Until that is fixed, svface will not train here. The checks below used the CPU."),
    "collective": (_collective, f"Run svface doctor under your launcher, on two nodes. {NETWORK_REMEDY}"),
    "kernels": (_kernels, "Triton needs a C compiler and Python's headers. Or set head.kernels=torch."),
    "DALI": (_dali, "Install nvidia-dali-cuda120 or -cuda130, to match torch. Or set data.loader=torch."),
    "DeepSpeed": (_deepspeed, "Fix any failure above. Else install svface again, with its own DeepSpeed."),
    "ONNX": (_onnx, "Install onnx and onnxruntime again with pip install --force-reinstall."),
    "MPI": (_mpi, "To use mpirun, load your site's MPI and pip install mpi4py."),
}
