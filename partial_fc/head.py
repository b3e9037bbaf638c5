"""The model parallel head: its shard of the class centres, its collectives, and its place in autograd."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn, Protocol, Self, get_args

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel

from . import lazy
from .cpp_kernels import ELEMENTS, BuildError, CppKernels, worth_building
from .kernels import Boost, Kernels, KernelSet, Lag, TargetClasses, Tile
from .losses import Loss, require
from .margin_call import call_margin, state_of, takes_norms
from .ranks import Ranks
from .rounding import RoundingKeys, rounding_keys, working_dtype
from .sampling import Sample, choose, seeded
from .tiles import KernelContext, Pending, Scores, default_tile_rows, weight_gradients
from .torch_kernels import TorchKernels, write
from .workspace import Scratch, Workspace, new_table


class AttachedOptimizer(Protocol):
    """The interface through which a head reaches the fused optimiser that trains it."""

    def record(self, pending: Pending) -> None:
        """Keep the result of a backward pass for the next step."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop what was recorded."""

    def lag(self) -> Lag | None:
        """Return the deferred updates of the rows that were not sampled, if there are any."""

    def catch_up(self) -> None:
        """Apply the deferred updates now."""

    def before_weight_loads(self) -> None:
        """Prepare for `load_state_dict`, which is about to replace the head's rows."""

    def after_weight_moved(self) -> None:
        """Move the optimiser's state to the device and dtype that the head's rows now have."""


ROWS_PER_SEED = 4096
HALF_TYPES = torch.float16, torch.bfloat16


class Stats(NamedTuple):
    """Statistics of the last global batch, as tensors on the head's device."""

    accuracy: Tensor  # the fraction of samples closer to their own centre than to any other sampled one
    support_share: Tensor  # the fraction of negative logits that were boosted; 0 when t is 1


class PerSample(NamedTuple):
    """A differentiable value for each of this rank's samples."""

    loss: Tensor  # its cross-entropy, before any mining
    cosine: Tensor  # to its own class centre, before the margin


class PartialFC(nn.Module):
    """A model parallel softmax classifier: the class centres are sharded over the ranks of a process group.

    Call it like a loss, on all ranks together, with batches of one size. Keep it outside DDP and DeepSpeed.

    Args:
        num_classes: the number of classes on all ranks together.
        dim: the embedding dimension.
        loss: margin, support vectors and mining. The default is plain softmax.
        sample_rate: the fraction of each rank's classes that a step uses. Those in the batch always are.
        compute_dtype: the dtype of the matrix products, for mixed precision. All else is computed in `dtype`.
        state_dtype: the dtype in which the centres and the optimiser's tables are stored. bfloat16 halves
            their memory: rows are still computed in float32, and are stored with stochastic rounding.
        workspace_mb: MiB for logits kept from the forward pass; the rest are computed again in the update,
            with the same result. The default is a quarter of the free memory.
        seed: seeds the sampling, and the initial centres and rounding, which are the same at any world size.
        group: the process group. The default is the default group, or none if there is none.
        kernels: "auto" is Triton on CUDA, and C++ for a large head on a CPU that has a compiler. All else,
            and float64, uses torch operations.
        tile_rows: classes per tile. The default suits the device and the size of the first batch.
    """

    # How far the clock of t's ramp and the margin is ahead of `steps`, as after a change of batch size.
    schedule_lead = 0.0

    def __init__(
        self,
        num_classes: int,
        dim: int,
        loss: Loss | None = None,
        sample_rate: float = 1.0,
        *,
        compute_dtype: torch.dtype | None = None,
        state_dtype: torch.dtype | None = None,
        workspace_mb: float | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        seed: int = 0,
        group: dist.ProcessGroup | None = None,
        kernels: KernelSet = "auto",
        tile_rows: int | None = None,
    ) -> None:
        super().__init__()
        if num_classes < 1 or dim < 1 or (tile_rows is not None and tile_rows < 1):
            raise ValueError(
                f"num_classes, dim and tile_rows must be positive: {num_classes}, {dim}, {tile_rows}"
            )
        require(0 < sample_rate <= 1, "sample_rate must be above 0 and at most 1", sample_rate)
        known = None, *HALF_TYPES, torch.float32, torch.float64
        require(compute_dtype in known, "compute_dtype must be float16, bfloat16 or float32", compute_dtype)
        like = torch.empty(0, device=device, dtype=dtype)  # fills in torch's defaults
        storable = None, torch.bfloat16, torch.float32, working_dtype(like)
        require(state_dtype in storable, "state_dtype must be bfloat16 or float32", state_dtype)
        if state_dtype and dtype not in (None, torch.promote_types(state_dtype, torch.float32)):
            raise ValueError(f"dtype={dtype} does not go with state_dtype={state_dtype}: leave dtype out")
        require(workspace_mb is None or workspace_mb >= 0, "workspace_mb must be 0 or more", workspace_mb)
        require(kernels in get_args(KernelSet), f"kernels must be one of {get_args(KernelSet)}", kernels)

        self._ranks = Ranks(group)
        self.num_classes, self.dim, self.seed = num_classes, dim, int(seed)
        self.classes = self._ranks.shard(num_classes)
        self.steps = 0  # optimiser steps so far: the clock of sampling, t's ramp and Sphere's annealing
        self.stats: Stats | None = None
        self._sample_rate, self._compute_dtype = sample_rate, compute_dtype
        self._workspace_mb, self._kernels, self._tile_rows = workspace_mb, kernels, tile_rows
        self._context: KernelContext | None = None
        self._sample: Sample | None = None
        self._optimizer: AttachedOptimizer | None = None
        self._bfloat16_chosen = state_dtype == torch.bfloat16
        self.weight = nn.Parameter(new_table(len(self.classes), dim, state_dtype or like.dtype, like.device))
        self._init_centers()
        self.loss = loss or Loss()
        self._margin_before_step: dict[str, Tensor] = {}

    @property
    def loss(self) -> Loss:
        return self._loss

    @loss.setter
    def loss(self, loss: Loss) -> None:
        self._loss, self._margin_takes_norms = loss, takes_norms(loss.margin)
        self._modules.pop("margin", None)
        if isinstance(loss.margin, nn.Module):  # as a submodule it is saved, loaded and moved with the head
            self.margin = loss.margin.to(self.weight.device, working_dtype(self.weight))

    @property
    def sample_rate(self) -> float:
        return self._sample_rate

    @property
    def state_dtype(self) -> torch.dtype:
        """The dtype in which the centres and the optimiser's tables are stored."""
        return self.weight.dtype

    @property
    def sampled(self) -> Tensor:
        """The ids of this rank's classes that the last forward pass used, ascending."""
        if self._sample is None:
            raise RuntimeError("nothing is sampled before the first forward pass")
        size, ids, active, *_ = self._sample
        if ids is None:
            ids = torch.arange(size, device=self.weight.device)
        return (ids if active is None else ids[active]).sort().values + self.classes.start

    @property
    def _schedule_steps(self) -> float:
        return max(0, self.steps + self.schedule_lead)

    def centers(self) -> Tensor:
        """Return an up-to-date copy of this rank's rows, in `state_dtype`. Rows of `weight` can lag."""
        weight, lag = self.weight.detach(), self._lag()
        return lazy.current_weight(weight, lag, self.rounding_keys(self.steps)) if lag else weight.clone()

    @torch.no_grad()
    def load_centers(self, rows: Tensor) -> None:
        """Set this rank's rows. Momentum is kept, and a pending gradient is dropped."""
        if rows.shape != self.weight.shape:
            raise ValueError(
                f"this rank holds classes {self.classes.start} to {self.classes.stop - 1}, "
                f"so it needs rows of shape {tuple(self.weight.shape)}, not {tuple(rows.shape)}"
            )
        if self._optimizer:
            self._optimizer.catch_up()
        self.weight.copy_(rows)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._optimizer:
            self._optimizer.zero_grad(set_to_none)

    # The other side of AttachedOptimizer: all that a fused optimiser asks of its head.
    def attach(self, optimizer: AttachedOptimizer | None) -> None:
        """Send later gradients to `optimizer`, or with None to `weight.grad`.

        The optimiser that was attached before first applies its deferred updates.
        """
        if self._optimizer:
            self._optimizer.catch_up()
        self._optimizer = optimizer

    def is_attached(self, optimizer: AttachedOptimizer) -> bool:
        return self._optimizer is optimizer

    def rounding_keys(self, steps: int) -> RoundingKeys:
        """Return the keys that round this rank's rows as they are after `steps` steps."""
        return rounding_keys(self.seed, steps, self.classes.start)

    def end_step(self, applied: Tensor | None = None) -> None:
        """Count an optimiser step, and keep what its batches did to the margin's state.

        `applied` is a flag on the device. If it is false, the step was skipped and the margin's state is
        restored.
        """
        self.steps += 1
        if applied is not None:
            now, before = state_of(self.loss.margin), self._margin_before_step
            self._set_margin_state({name: torch.where(applied, now[name], before[name]) for name in before})
        self._margin_before_step = {}

    def drop_step(self) -> None:
        """Undo what the batches since the last step did to the margin's state."""
        self._set_margin_state(self._margin_before_step)
        self._margin_before_step = {}

    @torch.compiler.disable
    def forward(self, embeddings: Tensor, labels: Tensor, *, per_sample: bool = False) -> Tensor | PerSample:
        """Return the mean loss of the global batch, given this rank's embeddings, of any norm, and labels.

        With `per_sample`, it returns the loss and the target cosine of each of this rank's samples instead.
        Reduce them as in any data parallel loop: the mean of the ranks' results is then minimised.
        """
        self._check_call(embeddings, labels)
        embeddings = embeddings.to(working_dtype(self.weight))
        norms = embeddings.detach().norm(dim=1) if self._margin_takes_norms else None
        cosine, target_logit, total, maximum = _Softmax.apply(
            F.normalize(embeddings), self.weight, labels, norms, self, torch.is_grad_enabled()
        )
        # The cross-entropy, arranged to keep its precision when the target is the maximum.
        gap = maximum - target_logit
        losses = gap + torch.log1p(total + torch.expm1(-gap))
        if per_sample:
            return PerSample(*self._ranks.own_rows(torch.stack([losses, cosine], dim=1)).unbind(1))
        return self.loss.mining(losses) if self.loss.mining else losses.mean()

    def _check_call(self, embeddings: Tensor, labels: Tensor) -> None:
        """Refuse a wrapped head, a malformed batch, or weights that were cast to 16 bits."""
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper and any(parameter is self.weight for parameter in wrapper._module_parameters):
            _refuse_wrapping("DistributedDataParallel")
        self._ranks.require_equal_batches(embeddings)
        if embeddings.dim() != 2 or embeddings.shape[1] != self.dim or not len(embeddings):
            raise ValueError(f"embeddings must have shape (batch, {self.dim}), not {tuple(embeddings.shape)}")
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"labels must be integers, not {labels.dtype}")
        if labels.shape not in (embeddings.shape[:1], (len(embeddings), 1)):
            raise ValueError(
                f"{len(embeddings)} embeddings need as many labels, not shape {tuple(labels.shape)}"
            )
        # A cast of the whole module would also narrow the margin's state, and may not be meant for the head.
        if self.state_dtype in HALF_TYPES and not (
            self._bfloat16_chosen and self.state_dtype == torch.bfloat16
        ):
            raise TypeError(
                f"{self.state_dtype} weights would round updates away: set compute_dtype instead, "
                "or state_dtype=torch.bfloat16 to save memory"
            )

    def _gather_labels(self, labels: Tensor) -> Tensor:
        """Return the global batch's labels, counted from this rank's first class.

        A label that is out of range fails on all ranks together.
        """
        labels = self._ranks.all_gather(labels.flatten().to(self.weight.device, torch.int64))
        known = (labels >= 0) & (labels < self.num_classes)
        rule = f"labels must be from 0 to {self.num_classes - 1}"
        if not labels.is_cpu:
            torch._assert_async(known.all(), rule)
        elif not known.all():
            raise ValueError(f"label {labels[~known][0]} is out of range: {rule}")
        return labels - self.classes.start

    def _target_centers(self, rows: Tensor) -> Tensor:
        """Return each label's normalised centre in full precision, or zeros where another rank owns it."""
        centers = self.weight.new_zeros(len(rows), self.dim, dtype=working_dtype(self.weight))
        if not self.classes:
            return centers
        nearest = rows.clamp(0, len(self.classes) - 1)
        self._kernel_context(len(rows)).kernels.gather(
            self.weight, self._lag(), Tile(0, len(rows), nearest), centers
        )
        return centers.masked_fill_((nearest != rows)[:, None], 0)

    def _gather_embeddings(self, own: Tensor, norms: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the global batch's embeddings and, if given, their norms, from one collective."""
        if norms is None:
            return self._ranks.all_gather(own), None
        both = self._ranks.all_gather(torch.cat([own, norms[:, None]], dim=1))
        return both[:, :-1].contiguous(), both[:, -1].contiguous()

    def _advance_margin(self, state: dict[str, Tensor]) -> None:
        """Give the margin its state after a batch, and remember the one before this step."""
        if not self._margin_before_step:
            self._margin_before_step = {name: x.clone() for name, x in state_of(self.loss.margin).items()}
        self._set_margin_state(state)

    @torch.no_grad()
    def _set_margin_state(self, state: dict[str, Tensor]) -> None:
        buffers = state_of(self.loss.margin)
        for name in state.keys() & buffers.keys():
            buffers[name].copy_(state[name])

    def _scores(self, unit: Tensor, rows: Tensor, target_logit: Tensor) -> Scores:
        """Sample this step's classes, and return the batch's `Scores`, not yet computed."""
        generator = seeded(unit.device, "sample", self.seed, self._ranks.rank, offset=self.steps)
        self._sample = choose(rows, len(self.classes), int(self.sample_rate * len(self.classes)), generator)
        loss, extra = self.loss, self.loss.t_after(self._schedule_steps) - 1
        boost = Boost(0 if loss.fixed else extra, loss.scale * extra) if loss.t != 1 else None
        ceiling = None if loss.filter is None else loss.scale * loss.filter
        context, weight = self._kernel_context(len(unit)), self.weight.detach()
        targets = TargetClasses(self._sample.target_slots, target_logit, boost, ceiling)
        return Scores(context, weight, self._lag(), self._sample, unit, loss.scale, targets)

    def _record_gradient(self, pending: Pending) -> Tensor | None:
        """Hand a gradient to the fused optimiser. Without one, return it as a dense tensor."""
        if self._optimizer:
            self._optimizer.record(pending)
            return None
        if self.state_dtype == torch.bfloat16:
            raise TypeError(
                "torch's optimisers round to nearest, which loses most updates of bfloat16 centres: "
                "use partial_fc.SGD or partial_fc.AdamW, or leave state_dtype out"
            )
        self.end_step()
        dense, kernels = torch.zeros_like(self.weight), TorchKernels(self.weight.device)
        for tile, unit_grad in weight_gradients([pending]):
            write(dense, tile, kernels.row_gradient(self.weight, tile, unit_grad)[1].to(dense.dtype))
        pending.scores.kept.clear()
        return dense

    def _lag(self) -> Lag | None:
        return self._optimizer.lag() if self._optimizer else None

    def _kernel_context(self, batch: int) -> KernelContext:
        """Return the kernels and their memory, made at the first use, when the batch is known."""
        if self._context is None:
            device, dtype = self.weight.device, working_dtype(self.weight)
            if dtype == torch.float32 and self._compute_dtype in HALF_TYPES:
                dtype = self._compute_dtype
            tile_rows = self._tile_rows or default_tile_rows(batch, on_cpu=device.type == "cpu")
            workspace = Workspace(self._workspace_mb, device)
            self._context = KernelContext(
                self._new_kernels(batch, dtype), Scratch(device), workspace, dtype, tile_rows
            )
        return self._context

    def _new_kernels(self, batch: int, dtype: torch.dtype) -> Kernels:
        """Choose the kernel set for this device, tile type and size."""
        device, asked = self.weight.device, "torch" if dtype == torch.float64 else self._kernels
        if asked == "triton" or (asked == "auto" and device.type == "cuda" and find_spec("triton")):
            from .triton_kernels import TritonKernels

            return TritonKernels()
        if device.type == "cpu" and dtype in ELEMENTS:
            if asked == "cpp":
                return CppKernels(dtype, self.state_dtype)
            if asked == "auto" and worth_building(batch, int(self.sample_rate * len(self.classes)), self.dim):
                try:
                    return CppKernels(dtype, self.state_dtype)
                except BuildError as error:
                    warnings.warn(f"{error}, so it uses slower ones. Install g++, or set CXX.", stacklevel=1)
        return TorchKernels(device)

    @torch.no_grad()
    def _init_centers(self) -> None:
        """Draw the initial centres, with a seed for each block of classes, so alike at any world size."""
        start, stop = self.classes.start, self.classes.stop
        block = self.weight.new_empty(min(ROWS_PER_SEED, self.num_classes), self.dim, dtype=torch.float32)
        for first in range(start - start % ROWS_PER_SEED, stop, ROWS_PER_SEED):
            block.normal_(
                0, 0.01, generator=seeded(block.device, "centers", self.seed, offset=first // ROWS_PER_SEED)
            )
            low, high = max(first, start), min(first + ROWS_PER_SEED, stop)
            self.weight[low - start : high - start] = block[low - first : high - first]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the head, as `to` and `double` do, and the optimiser's state with it."""
        super()._apply(fn, recurse)
        self._context = None
        if self._optimizer:
            self._optimizer.after_weight_moved()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if self._optimizer:
            self._optimizer.before_weight_loads()
        self._margin_before_step = {}
        before = self.state_dtype
        super()._load_from_state_dict(*arguments, **keywords)
        if self.state_dtype != before:  # `assign=True` takes the saved type, which needs other kernels
            self._context = None

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps = int(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_context": None}

    def extra_repr(self) -> str:
        shard = f"{self.classes} of {self.num_classes}"
        return f"{shard}, dim={self.dim}, sample_rate={self.sample_rate}, {self.loss}"

    # DDP and DeepSpeed reach for these two just before they copy rank 0's weights over everyone's.
    @property
    def _ddp_params_and_buffers_to_ignore(self) -> NoReturn:
        _refuse_wrapping("DistributedDataParallel")

    def set_deepspeed_parallelism(self, *_: object) -> NoReturn:
        _refuse_wrapping("DeepSpeed")


def _refuse_wrapping(wrapper: str) -> NoReturn:
    raise RuntimeError(f"{wrapper} would overwrite PartialFC's shards with rank 0's. Wrap only the backbone.")


class _Softmax(torch.autograd.Function):
    """The sharded softmax as an autograd function.

    For each sample of the global batch it returns the target's cosine and logit, the sum over the other
    classes of exp(logit - maximum), and that maximum, which counts as a constant.
    """

    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        weight: Tensor,
        labels: Tensor,
        norms: Tensor | None,
        head: PartialFC,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ranks = head._ranks
        (unit, norms), rows = head._gather_embeddings(own.detach(), norms), head._gather_labels(labels)
        # The target comes first, because every rank's mask depends on it.
        target_centers = head._target_centers(rows)
        cosine = ranks.sum((unit * target_centers).sum(1))
        # One call serves the mask and the gradient, since a margin may be random or keep state.
        with torch.set_grad_enabled(training):
            ctx.margin_input = cosine.detach().requires_grad_(training)
            target, margin_state = call_margin(
                head.loss.margin, ctx.margin_input, head._schedule_steps, norms
            )
            ctx.target_logit = head.loss.scale * target

        scores = head._scores(unit, rows, ctx.target_logit.detach())
        running, embedding_grad = scores.forward(
            with_embedding_grad=training and own.requires_grad, keep_tiles=training and weight.requires_grad
        )

        maximum, hardest = ranks.max(torch.stack([running.maximum, running.hardest])).unbind()
        rescale = (running.maximum - maximum).exp_()
        sample = scores.sample
        used = torch.full_like(running.boosted, sample.size) if sample.active is None else sample.active.sum()
        sums = (running.total * rescale).double(), running.boosted.double(), used.double().expand_as(maximum)
        total, boosted, classes = ranks.sum(torch.stack(sums)).unbind()
        correct = cosine * scores.scale > hardest
        head.stats = Stats(correct.float().mean(), (boosted / (classes - 1).clamp_min(1)).mean().float())

        maximum = maximum.clone()
        ctx.mark_non_differentiable(maximum)
        # The weight is saved so that autograd notices a change to it.
        ctx.save_for_backward(weight, maximum, target_centers, embedding_grad, rescale)
        total = total.to(cosine.dtype, copy=True)
        ctx.head, ctx.scores, ctx.total = head, scores, total.detach()
        if training and margin_state:
            head._advance_margin(margin_state)
        return cosine, scores.target_logit.clone(), total, maximum

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, cosine_grad: Tensor, logit_grad: Tensor, total_grad: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        _, maximum, target_centers, embedding_grad, rescale = ctx.saved_tensors
        (by_margin,) = torch.autograd.grad(ctx.target_logit, ctx.margin_input, logit_grad, retain_graph=True)
        cosine_grad = cosine_grad + by_margin
        own_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            ranks = ctx.head._ranks
            share = embedding_grad * (total_grad * rescale * ctx.scores.scale)[:, None]
            share.addcmul_(target_centers, cosine_grad[:, None])
            # DDP and DeepSpeed divide the backbone's gradient by the world size.
            own_grad = ranks.reduce_scatter(share).mul_(ranks.world_size)
        if ctx.needs_input_grad[1]:
            weight_grad = ctx.head._record_gradient(
                Pending(ctx.scores, maximum, ctx.total, total_grad, cosine_grad)
            )
        else:  # no optimiser counts for frozen centres, and their sample must still change
            ctx.head.end_step()
        return own_grad, weight_grad, None, None, None, None
