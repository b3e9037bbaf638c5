"""The memory and traffic of a run on each GPU, predicted from its config. Nothing is allocated."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from partial_fc.footprint import FLOAT, Footprint
from partial_fc.workspace import default_workspace

from ..models.backbones.block import blocks_of
from ..models.factories import build_backbone, skeleton
from ..models.registry import Factory, registered_backbones
from ..models.settings import ModelSettings
from ..runtime.hardware.precision import compute_dtype
from ..train.engine.muon import is_orthogonalised
from .config import FaceConfig

MIB, GIB = 1 << 20, 1 << 30
# An allowance for CUDA itself, NCCL, cuDNN's workspace, DALI and gaps in torch's allocator.
RUNTIME = 3 * GIB
BATCHES_IN_THE_LOADER = 4
# A rank's main memory beside its tensors: the libraries and the reader. Only the first is measured.
HOST_ON_A_CPU, HOST_BESIDE_A_GPU = GIB, 5 * GIB
BACKWARD_PEAK = 1.3  # of the activations on a CPU, with their gradients and the allocator's gaps
INDEX_BYTES = 22  # of an image, in the index that a node's ranks share


@dataclass(frozen=True)
class Cluster:
    """The devices that a run is planned for."""

    gpus: int
    gpu_bytes: int = 80 * GIB
    on_cpu: bool = False
    """The ranks are CPU processes, each with `gpu_bytes` of memory."""

    @property
    def unit(self) -> str:
        return "CPU rank" if self.on_cpu else "GPU"


@dataclass(frozen=True)
class RunFootprint:
    """The predicted memory and traffic of one config on one cluster."""

    config: FaceConfig
    identities: int
    cluster: Cluster

    @property
    def own_batch(self) -> int:
        """The micro-batch size per GPU."""
        return -(-self.config.train.batch // (self.config.train.accumulate * self.cluster.gpus))

    @property
    def dtype(self) -> torch.dtype:
        precision = self.config.train.precision
        if self.cluster.on_cpu:
            return compute_dtype(precision, torch.device("cpu"))
        # A GPU's own choice is one of the two 16-bit types, and only the size matters here.
        return torch.bfloat16 if precision == "auto" else getattr(torch, precision)

    @property
    def head(self) -> Footprint:
        config, cluster = self.config, self.cluster
        return Footprint(
            self.identities, config.model.dim, self.own_batch * cluster.gpus, cluster.gpus,
            config.head.sample_rate, config.train.accumulate, self.dtype.itemsize,
            adam=config.train.optimizer != "sgd", support_vectors=config.loss.t != 1,
            on_cpu=cluster.on_cpu, triton=config.head.kernels == "auto", float16=self.dtype == torch.float16,
            state_bytes=getattr(torch, config.head.state_dtype).itemsize,
        )  # fmt: skip

    @property
    def network(self) -> "_NetworkSize":
        model = self.config.model
        return _measure_network(
            model, self.dtype, self.config.train.recompute, registered_backbones().get(model.name)
        )

    def memory(self) -> dict[str, int]:
        """Return the bytes on each GPU, by use."""
        config, head, network = self.config, self.head, self.network
        moments, shard = 2 if head.adam else 1, 1 / self.cluster.gpus
        # Weights, gradients, and the flat copy of those that is exchanged. ZeRO adds its own weights.
        copies = [3 + moments, 3 + (1 + moments) * shard, 2 + (2 + moments) * shard][config.train.zero]
        copies += bool(config.data.val)  # the network that validates
        image = 3 * config.model.side**2 * FLOAT
        steps_ahead = 1 if self.cluster.on_cpu or config.train.zero else 2  # as the trainer fetches them
        micro_batches = BATCHES_IN_THE_LOADER + steps_ahead * config.train.accumulate
        memory = {
            "backbone_state": int(copies * network.parameters * FLOAT),
            "backbone_activations": network.fixed + self.own_batch * network.per_sample,
            "images": self.own_batch * image * micro_batches,
            "runtime": 0 if self.cluster.on_cpu else RUNTIME,
            "head_state": 0,
            "head_scratch": 0,
        }
        if config.distill.alone:
            return memory | {"head_workspace": 0}
        memory |= {"head_state": head.state, "head_scratch": head.scratch}
        free = max(0, self.cluster.gpu_bytes - sum(memory.values()))
        workspace, on_cpu = config.head.workspace_mb, self.cluster.on_cpu
        room = default_workspace(free, on_cpu) if workspace is None else int(workspace * MIB)
        return memory | {"head_workspace": head.logits(room)}

    def checkpoint(self, ranks: int = 1) -> int:
        """Return the bytes of a checkpoint, or of rank 0's part of it among `ranks`."""
        train, network = self.config.train, self.network
        moments = {
            "sgd": network.trained * (train.momentum > 0),
            "adamw": 2 * network.trained,
            "muon": 2 * network.trained - network.in_matrices,
        }
        head = 0 if self.config.distill.alone else replace(self.head, ranks=ranks).state
        return (network.stored + moments[train.optimizer]) * FLOAT + head

    def host(self, samples: int) -> int:
        """Return the peak bytes in rank 0's main memory, with the copy from which it writes a checkpoint."""
        own = self.checkpoint(self.cluster.gpus) + samples * INDEX_BYTES
        if not self.cluster.on_cpu:
            return own + HOST_BESIDE_A_GPU
        memory = self.memory()
        backward = int((BACKWARD_PEAK - 1) * memory["backbone_activations"])
        return own + HOST_ON_A_CPU + sum(memory.values()) + backward

    def fits(self) -> bool:
        return sum(self.memory().values()) <= self.cluster.gpu_bytes

    def splits(self) -> bool:
        """Return whether each GPU gets an equal micro-batch of at least two images."""
        train = self.config.train
        return train.batch % (train.accumulate * self.cluster.gpus) == 0 and self.own_batch >= 2

    def sent(self) -> dict[str, int]:
        """Return the bytes that each GPU sends in a step, for the backbone and for the head."""
        train, gpus, network = self.config.train, self.cluster.gpus, self.network
        # An all-reduce sends the gradients twice, and ZeRO then gathers the new weights.
        reductions = train.accumulate if train.zero == 2 else 1
        each = 2 * reductions * getattr(torch, train.reduce_dtype).itemsize + FLOAT * (train.zero > 0)
        head = 0 if self.config.distill.alone else self.head.sent
        return {"backbone": network.parameters * each * (gpus - 1) // gpus, "head": head}

    def changed(self, values: dict[str, Any]) -> "RunFootprint":
        """Return the footprint of the config with these values for dotted keys."""
        return replace(self, config=self.config.with_values(values))


class _NetworkSize(NamedTuple):
    """A backbone's counts of values, and the bytes that autograd saves: once, and for each sample."""

    parameters: int
    fixed: int
    per_sample: int
    stored: int
    """The parameters and the buffers."""
    trained: int
    in_matrices: int
    """Those for which Muon keeps one moment, where AdamW keeps two."""


@cache
def _measure_network(
    model: ModelSettings, dtype: torch.dtype, recompute: bool, _factory: Factory | None
) -> _NetworkSize:
    """Measure a backbone, on the meta device where it can run there.

    The factory is part of the cache's key, since a notebook may register a name again.
    """
    network = skeleton(model)
    with suppress(Exception):  # a user's network may need real values, or keep a tensor in float32
        return _trace(network.to("meta", dtype), model.side, recompute, 1024)
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        return _trace(build_backbone(model), model.side, recompute, 2)


def _trace(network: nn.Module, side: int, recompute: bool, batch: int) -> _NetworkSize:
    """Run the network at two batch sizes, and add up the bytes that autograd saves for the backward pass."""
    weight = next(network.parameters())
    # The tensors kept outside the blocks, then inside each. Blocks that recompute hold theirs one at a time.
    # A block's group comes first while it runs.
    groups: list[dict[torch.UntypedStorage, int]] = []

    def note(tensor: Tensor) -> Tensor:
        # In 16 bits the weights count too: there they stand for autocast's copies.
        if weight.dtype != torch.float32 or not isinstance(tensor, nn.Parameter):
            groups[0][tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    def enter(_: object, inputs: tuple[object, ...]) -> None:
        for tensor in inputs:
            if isinstance(tensor, Tensor):
                note(tensor)
        groups.insert(0, {})

    for block in blocks_of(network) if recompute else ():
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(lambda *_: groups.append(groups.pop(0)))

    def kept(size: int) -> int:
        groups[:] = [{}]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network(weight.new_zeros(size, 3, side, side))
        outside, *blocks = (sum(group.values()) for group in groups)
        return outside + max(blocks, default=0)

    small, large = kept(batch), kept(2 * batch)
    trained = [each for each in network.parameters() if each.requires_grad]
    return _NetworkSize(
        parameters=sum(map(Tensor.numel, network.parameters())),
        fixed=2 * small - large,
        per_sample=(large - small) // batch,
        stored=sum(map(Tensor.numel, network.state_dict().values())),
        trained=sum(map(Tensor.numel, trained)),
        in_matrices=sum(map(Tensor.numel, filter(is_orthogonalised, trained))),
    )
