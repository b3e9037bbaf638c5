"""What goes wrong first on a real node. There is no GPU here, so torch's view of one is mocked."""

import errno
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer

from support.datasets import recordio_set
from support.footprints import face_config
from support.processes import run
from svface.launcher.cli import app
from svface.launcher.distributed.rank import run_as_rank
from svface.launcher.distributed.rank_environment import RankEnvironment
from svface.launcher.distributed.topology import RankInfo, check_devices, idle_gpus
from svface.launcher.slurm.sbatch import Request, script
from svface.pipelines.diagnostics.plan import plan
from svface.pipelines.recognize import resources
from svface.pipelines.recognize.footprint import GIB, Cluster
from svface.pipelines.recognize.run import train_faces
from svface.pipelines.recognize.task import FaceTask
from svface.pipelines.runtime import gpus
from svface.pipelines.runtime.errors import InputError, SvfaceError
from svface.pipelines.runtime.hardware.out_of_memory import failed_allocation
from svface.pipelines.runtime.job import Job

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# The texts of torch's c10/cuda, and the architectures of its wheel for CUDA 13.
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
)
NO_ROOM = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 15.77 GiB. See more."
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def node(monkeypatch, tmp_path):
    """A node with no GPU. Calling it sets variables (in capitals) and functions of torch.cuda."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "CUDA_"))}
    monkeypatch.setattr(os, "environ", own | {"PATH": str(tmp_path)})
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)

    def mock(**facts):
        gpus.gpu_fault.cache_clear()
        for name, value in facts.items():
            if name.isupper():
                os.environ[name] = value
            else:
                monkeypatch.setattr(torch.cuda, name, value if callable(value) else lambda *_, v=value: v)

    mock(is_available=False, device_count=0, init=raising(RuntimeError(OLD_DRIVER)))
    yield mock
    gpus.gpu_fault.cache_clear()


@pytest.fixture
def card(node, monkeypatch):
    """Gives the node working GPUs of some compute capability."""

    def mock(capability=(8, 0), built=CUDA_13, count=1):
        monkeypatch.setattr(gpus, "_run_a_kernel", lambda _: None)
        properties = SimpleNamespace(uuid="GPU-1", total_memory=16 * GIB)
        node(
            is_available=True, device_count=count, get_arch_list=built, get_device_capability=capability,
            get_device_name="Tesla", get_device_properties=properties, set_device=None,
        )  # fmt: skip

    return mock


@pytest.mark.parametrize(
    "variable", ["SLURM_JOB_GPUS=0", "SLURM_STEP_GPUS=2,3", "SLURM_GPUS_ON_NODE=8", "CUDA_VISIBLE_DEVICES=0"]
)
def test_gpus_that_were_asked_for_and_do_not_work_end_any_job(node, variable):
    node(**dict([variable.split("=")]))
    with pytest.raises(InputError, match=rf"{variable}.*driver on your system is too old.*580.*cu126"):
        gpus.require_gpus(Job(), trains=False)
    node(CUDA_VISIBLE_DEVICES="")
    assert gpus.require_gpus(Job()).device == CPU


def test_a_gpu_that_is_only_present_stops_training_alone(node, tmp_path, monkeypatch):
    node(SLURM_GPUS_ON_NODE="0")
    assert gpus.require_gpus(Job()).device == CPU
    (tmp_path / "nvidia0").touch()
    node()
    with pytest.raises(InputError, match=r"This machine has a GPU, but .* set CUDA_VISIBLE_DEVICES= "):
        train_faces(face_config(f"out={tmp_path}/run"))
    monkeypatch.setattr(gpus.log, "warning", lambda text, cause: warned.append(text % cause))
    warned = []
    gpus.require_gpus(Job(), trains=False)
    assert "too old" in warned[0] and not (tmp_path / "run").exists()
    gpus.hide_unusable_gpus()  # as the demo does
    assert gpus.require_gpus(Job()).device == CPU and len(warned) == 2


def test_torch_for_the_cpu_alone_is_named(node, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    node(SLURM_JOB_GPUS="0")
    assert "is built for the CPU alone" in gpus.gpu_fault(0).message


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_a_job_whose_gpus_are_unusable_says_so_once_and_is_not_requeued(tmp_path):
    recordio_set(tmp_path / "faces")
    slurm = 'srun() { "${@:3}"; }; squeue() { echo RUNNING; }; scontrol() { echo "$@"; }; SLURM_JOB_ID=7'
    words = ["train", "smoke", f"data.train={tmp_path}/faces", f"out={tmp_path}/run", "--nproc", "2"]
    (tmp_path / "job").write_text(script(Request(words, tmp_path, setup=[slurm])))
    done = run(["bash", "job"], tmp_path, SLURM_JOB_GPUS="0,1", CUDA_VISIBLE_DEVICES="0,1")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("SLURM has given this job GPUs") and done.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_node_with_a_bad_driver_among_good_ones_gives_its_cause():
    with pytest.raises(InputError, match=r"rank 1 on b, while the other ranks have one\. The driver is old"):
        check_devices([RankInfo("a", 1, "x"), RankInfo("b", 1, fault="The driver is old.")])


@pytest.mark.parametrize(
    ("capability", "built", "remedy"),
    [
        ((7, 0), CUDA_13, "whl/cu126"),  # V100
        ((7, 5), CUDA_13, None),  # T4
        ((8, 9), CUDA_13, None),  # L4, which runs the code of 8.6
        ((12, 0), ["sm_70", "sm_90a"], "newer CUDA"),
        ((12, 0), ["sm_70", "sm_90", "compute_90"], None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_card_needs_code_in_the_wheel(card, capability, built, remedy):
    card(capability, built)
    if remedy:
        name = "sm_{}{}".format(*capability)
        with pytest.raises(InputError, match=f"no code for this GPU: Tesla is {name}.*{remedy}"):
            gpus.require_gpus(Job(), trains=False)
    assert gpus.open_device(0) == (CPU if remedy else GPU)


def test_a_card_that_another_program_holds_is_named(card, monkeypatch):
    card(count=4)
    busy = RuntimeError("CUDA error: all CUDA-capable devices are busy\nSearch for it")
    monkeypatch.setattr(gpus, "_run_a_kernel", raising(busy))
    assert gpus.gpu_fault(2).message.startswith("GPU 2 fails at its first operation: CUDA error: all")


def test_idle_gpus_are_told_before_the_work(card, capsys, monkeypatch):
    card(count=8)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr("logging.root.manager.loggerDict", {})  # the rank sets up a logger for itself
    monkeypatch.setattr("svface.launcher.distributed.rank.log.warning", print)
    device, said = run_as_rank(
        lambda job: (job.device, capsys.readouterr().out), RankEnvironment(), lambda: False, print
    )
    assert device == GPU and re.match(r"7 of this node's 8 GPUs will be idle.* Add --nproc auto", said)


def test_idle_gpus_under_other_launchers():
    assert "start 8 ranks on each node" in idle_gpus(RankEnvironment("srun", world_size=2), 1, 8)
    assert not idle_gpus(RankEnvironment("srun", world_size=16), 8, 8)
    assert not idle_gpus(RankEnvironment("srun", world_size=16), 8, 1)  # each task sees only its own
    assert not idle_gpus(RankEnvironment("svface", world_size=4), 4, 8)


def with_nproc(command=None):
    command = command or typer.main.get_command(app)
    for each in getattr(command, "commands", {}).values():
        yield from with_nproc(each)
    yield from ((command, option) for option in command.params if option.name == "nproc")


def test_nproc_auto_is_one_rank_for_each_gpu_on_every_command(card, node):
    def counts(word):
        found = [option.process_value(typer.Context(command), word) for command, option in with_nproc()]
        assert len(found) >= 11
        return set(found)

    assert counts("auto") == {1} and counts("3") == {3}
    card(count=8)
    assert counts("auto") == {8}
    node(RANK="1", WORLD_SIZE="8", MASTER_ADDR="localhost", MASTER_PORT="29500")
    assert counts("auto") == {1}
    for word in "0", "-1", "two", "1.5":
        with pytest.raises(typer.BadParameter, match="Give a number from 1 up, or auto"):
            counts(word)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError(NO_ROOM), NO_ROOM.removesuffix(". See more.")),
        (RuntimeError("CUDA error: out of memory\nSearch for it"), "CUDA error: out of memory"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        (RuntimeError("NCCL error\nCuda failure 2 'out of memory'"), "Cuda failure 2 'out of memory'"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "[Errno 12] Cannot allocate memory"),
        (MemoryError(), "MemoryError"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (InputError("out of memory.jpg: is corrupt"), None),
    ],
)
def test_a_failed_allocation_is_known_from_any_library(error, cause):
    assert failed_allocation(error) == cause


def advice_on_a_card(config, identities):
    with (
        pytest.raises(SvfaceError) as raised,
        resources.explaining_memory(config, identities, Job(device=GPU)),
    ):
        raise torch.OutOfMemoryError(NO_ROOM)
    cause, prediction, *remedies = map(str.strip, str(raised.value).splitlines())
    assert cause.startswith("Out of memory (CUDA out of memory. Tried to allocate 2.00 GiB")
    return prediction, remedies


def test_a_full_card_gets_the_advice_of_plan(card):
    card()
    config = face_config("model.name=r50", "train.batch=256")
    prediction, remedies = advice_on_a_card(config, 93_431)
    assert remedies == plan(config, 93_431, Cluster(1, 16 * GIB)).advice and len(remedies) >= 3
    assert "of the 16.0 on each GPU" in prediction


def test_a_card_that_should_have_had_room_gets_ways_to_need_less(card):
    card()
    settings = "model.name=r50", "train.batch=64", "train.precision=float16"
    prediction, remedies = advice_on_a_card(face_config(*settings), 93_431)
    assert "nvidia-smi" in prediction and "Set train.recompute=true." in remedies


@pytest.mark.parametrize("place", ["__init__", "loss"])
def test_a_cpu_out_of_memory_gets_advice_at_the_start_and_in_a_step(tmp_path, monkeypatch, place):
    monkeypatch.setattr(FaceTask, place, lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    config = face_config(f"data.train={recordio_set(tmp_path / 'faces')}", f"out={tmp_path}/run")
    with pytest.raises(SvfaceError, match=r"(?s)Out of memory \(Default.*each CPU rank.*train.accumulate=2"):
        train_faces(config, Job(device=CPU))


def test_a_cpu_run_that_the_system_would_kill_is_warned(monkeypatch):
    monkeypatch.setattr(resources, "spare_memory", lambda: 8 * GIB)
    monkeypatch.setattr(resources.log, "warning", lambda text, advice: warned.append(text % advice))
    warned = []
    for batch in 16, 256:
        resources.check_resources(face_config("model.name=r18", f"train.batch={batch}"), 100, Job(device=CPU))
    assert len(warned) == 1 and re.match(r"(?s)The system may kill.*Set train.accumulate=\d", warned[0])


@pytest.mark.parametrize(
    ("overrides", "identities", "cause"),
    [
        (["model.dim=512"], 5_000_000, "the head's weights"),
        (["model.dim=16384", "model.side=1024"], 2, "the backbone's weights"),
        (["train.batch=1048576"], 2, "the images"),
    ],
)
def test_a_hopeless_run_is_refused_before_anything_is_built(card, overrides, identities, cause):
    card()
    with pytest.raises(InputError, match=rf"Out of memory.*\n.*The largest part is {cause}.*\n  (Use|Set)"):
        resources.check_resources(face_config(*overrides), identities, Job(device=GPU))


def test_one_rank_out_of_memory_ends_all_with_advice_and_no_traceback(tmp_path):
    recordio_set(tmp_path / "faces")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.orig_argv[-1] == '1':\n import torch, partial_fc\n"
        " partial_fc.PartialFC.forward = lambda *_: torch.empty(1 << 60, dtype=torch.uint8)"
    )
    command = "svface", "train", "smoke", "data.train=faces", "data.loader=torch", "--nproc", 2
    done = run(command, tmp_path, PYTHONPATH=f"{Path(__file__).parents[2]}:{tmp_path}")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert len(re.findall(r"Rank 1 on \S+: Out of memory .*\nsvface plan predicts", done.stderr)) == 1


def test_too_few_images_for_each_gpu_are_told_at_the_start(card, monkeypatch):
    card()
    monkeypatch.setattr(Job, "gather", lambda _, value: [value])
    monkeypatch.setattr(resources.log, "warning", (warned := []).append)
    config = face_config("model.name=r50", "train.batch=1024", "train.lr=0.1", "train.warmup=0")
    for ranks in 8, 16, 32:
        resources.check_resources(config, 93_431, Job(0, ranks, GPU))
    assert warned == plan(config, 93_431, Cluster(32)).advice
    # The larger run is arcface_torch's own recipe for 32 GPUs.
    remedy = "use 16 GPUs, or start a new run with train.batch=4096 train.lr=0.4 train.warmup=0.1."
    assert re.fullmatch(f".*only 32 images.*BatchNorm.*{remedy}", warned[0])


def test_submit_tells_of_too_few_images_and_takes_nproc_auto(tmp_path):
    flags = "--nodes", "4", "--gpus-per-node", "8", "--no-check-data", "--dry-run"
    words = "train", "ms1mv3-r50", "data.train=faces", "--nproc", "auto"
    done = run(["svface", "submit", *flags, "--", *words], tmp_path)
    assert done.returncode == 0 and "each has only 32 images" in done.stderr
