"""How the network runs in training: its mixed precision and layout, and whether it is compiled.

The network itself stays plain, so validation and export compile nothing.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...runtime.errors import first_line
from ...runtime.hardware.layout import layout_of
from ...runtime.hardware.precision import compute_dtype
from ...runtime.job import Job
from ...runtime.progress import working
from ..settings import TrainSettings
from .buffer_backup import BufferBackup
from .gradient_buckets import bucket_bytes
from .pieces import in_pieces

log = logging.getLogger(__name__)

Mode = Literal["eager", "compiled", "cuda graphs"]

MAX_SHAPES = 8  # of inputs. Each costs a compilation, so any further ones run uncompiled
MAX_IMAGES_FOR_GRAPHS = 64  # above it a GPU takes longer for the kernels than the host for their launches
WARMUP_PASSES: dict[Mode, int] = {"compiled": 1, "cuda graphs": 3}  # graphs warm up, record, and then replay
# BatchNorm's output is cheaper to compute again in each loop than to write to memory and read back.
CPU_OPTIONS = {
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 100,
}


def modes(settings: TrainSettings, job: Job) -> list[Mode]:
    """Return the mode that the settings ask for, and then those to fall back to."""
    graphs = settings.cuda_graphs
    if graphs is None:
        images = settings.batch // settings.accumulate // job.world_size
        graphs = settings.compile and images <= MAX_IMAGES_FOR_GRAPHS and not settings.zero
    if graphs and job.device.type == "cuda":
        return ["cuda graphs", "compiled", "eager"]
    return ["compiled", "eager"] if settings.compile else ["eager"]


class ForwardPass(nn.Module):
    """Calls the network. Each new shape of inputs is compiled for, so all ranks must meet it in one step."""

    def __init__(
        self, network: nn.Module, settings: TrainSettings, job: Job, sides: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.network, self._job = network, job
        self.layout = layout_of(network, settings.channels_last)
        if settings.channels_last and self.layout != torch.channels_last:
            log.warning(
                "train.channels_last: the network fails in that layout, so it runs in the slower NCHW. "
                "Use `reshape` or `flatten` in its code, and not `view`."
            )
        self.mode: Mode = "eager"
        """How the latest inputs ran."""
        self._sides_to_come = list(sides)
        *self._modes_to_try, _ = modes(settings, job)  # one that fails is not tried for a later shape
        self._dtype = compute_dtype(settings.precision, job.device)
        self._by_shape: dict[tuple[torch.Size, ...], tuple[Callable[..., Any], Mode]] = {}
        self._frozen_norms = [] if settings.freeze_batch_norm is False else _frozen_norms(network)
        self.train(network.training)

    def train(self, mode: bool = True) -> Self:
        """Set the network's mode. Its frozen BatchNorm layers stay in evaluation mode."""
        super().train(mode)
        for layer in self._frozen_norms:
            layer.eval()
        return self

    def forward(self, *inputs: Tensor) -> Any:
        inputs = tuple(x.contiguous(memory_format=self.layout) if x.ndim == 4 else x for x in inputs)
        # At once, also if frozen: later, minutes of compiling would hold up a stop and its save.
        run, self.mode = self._compiled_for(inputs)
        while self._sides_to_come and self._modes_to_try:
            images = F.interpolate(inputs[0], self._sides_to_come.pop(0))
            self._compiled_for((images.contiguous(memory_format=self.layout), *inputs[1:]))
        if not torch.is_grad_enabled():  # a frozen network, which is not worth a second compilation
            return self._call(self.network, "eager", inputs)
        return self._call(run, self.mode, inputs)

    def _compiled_for(self, inputs: tuple[Tensor, ...]) -> tuple[Callable[..., Any], Mode]:
        shapes = tuple(x.shape for x in inputs)
        while shapes not in self._by_shape and self._modes_to_try:
            if len(self._by_shape) == MAX_SHAPES:
                log.warning("train.compile: inputs past the first %d shapes run uncompiled.", MAX_SHAPES)
                self._modes_to_try = []
            elif run := self._try_compiling(self._modes_to_try[0], inputs):
                self._by_shape[shapes] = run, self._modes_to_try[0]
            else:
                self._modes_to_try.pop(0)
        return self._by_shape.get(shapes, (self.network, "eager"))

    def _call(self, run: Callable[..., Any], mode: Mode, inputs: tuple[Tensor, ...]) -> Any:
        with torch.autocast(self._job.device.type, self._dtype, enabled=self._dtype != torch.float32):
            if mode != "cuda graphs":
                return run(*inputs)
            torch.compiler.cudagraph_mark_step_begin()
            return tree_map_only(Tensor, Tensor.clone, run(*inputs))  # the next replay overwrites them

    def _try_compiling(self, mode: Mode, inputs: tuple[Tensor, ...]) -> Callable[..., Any] | None:
        """Compile and rehearse the network, and return it unless that failed on any rank.

        All ranks take the mode or none does, since ZeRO needs gradients to arrive in one order.
        """
        failure = None
        log.info(
            "Compiling the network for inputs of %s. It takes minutes the first time on a node, and seconds "
            "after that.", " x ".join(map(str, inputs[0].shape)),
        )  # fmt: skip
        # Past this limit, which counts the shapes of every run in the process, torch would run uncompiled.
        unlimited = torch._dynamo.config.patch(recompile_limit=sys.maxsize)
        try:
            with self._job.pulse.timed(False), working("Compiling"), unlimited:
                run = self._compile(mode)
                self._warm_up(run, mode, inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no compiler, no Python headers, a card that Triton does not know, ...
            cause = first_line(getattr(error, "inner_exception", error))
            failure = f"rank {self._job.rank}: {cause or type(error).__name__}"
        if failures := [text for text in self._job.gather(failure) if text]:
            key, instead = ("cuda_graphs", "without") if mode == "cuda graphs" else ("compile", "uncompiled")
            log.warning(
                "train.%s: failed on %s. Training continues %s, which is slower. "
                "Fix the cause, or set train.%s=false to skip the attempt.", key, failures[0], instead, key,
            )  # fmt: skip
            return None
        return run

    def _compile(self, mode: Mode) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        options = {
            "triton.cudagraphs": mode == "cuda graphs",
            "layout_optimization": self.layout == torch.channels_last,
            # Left to itself it is off in the backward pass, which then transposes depthwise layers' inputs.
            "force_layout_optimization": True,
            **(CPU_OPTIONS if self._job.device.type == "cpu" else {}),
        }
        backend: Callable[..., Any] = partial(compile_fx, config_patches=options)
        if size := self._piece_bytes():
            backend = in_pieces(backend, size)
        network = self.network
        return torch.compile(lambda *inputs: network(*inputs), backend=backend, dynamic=False)

    def _warm_up(self, run: Callable[..., Any], mode: Mode, inputs: tuple[Tensor, ...]) -> None:
        """Rehearse whole passes, and leave no trace of them.

        The backward pass is built only when it first runs, and a failure in a real one, with gradients on
        their way to other ranks, could not be undone.
        """
        device, buffers = self._job.device, BufferBackup(list(self.network.buffers()))
        counts = torch._dynamo.utils.counters["inductor"]
        skipped, training = counts["cudagraph_skips"], self.network.training
        self.train()
        try:
            with torch.enable_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
                for _ in range(WARMUP_PASSES[mode]):
                    means = [output.float().mean() for output in tree_leaves(self._call(run, mode, inputs))]
                    torch.autograd.grad(torch.stack(means).sum(), self._trained(), allow_unused=True)
        finally:
            self.train(training)
            buffers.restore()
        if counts["cudagraph_skips"] > skipped:
            raise RuntimeError("Inductor cannot record this network (TORCH_LOGS=cudagraphs says why)")

    def _piece_bytes(self) -> int | None:
        return bucket_bytes(self._trained()) if self._job.world_size > 1 else None

    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.network.parameters() if parameter.requires_grad]


def _frozen_norms(network: nn.Module) -> list[nn.Module]:
    """Return the layers with running statistics whose parameters all have `requires_grad=False`.

    torch would go on changing those statistics. A layer with no parameters is frozen if its holder is.
    """
    return [
        layer
        for holder in network.modules()
        for layer in holder.children()
        if getattr(layer, "track_running_stats", False)
        and _is_frozen(layer if list(layer.parameters()) else holder)
    ]


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}
