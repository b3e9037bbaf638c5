"""Counts the bytes that real steps hold and send, to check predictions against."""

import weakref
from collections import Counter

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import partial_fc
from svface.pipelines.diagnostics.plan import plan
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.recognize.footprint import Cluster
from svface.pipelines.runtime.config import load_config
from svface.pipelines.runtime.job import Job
from svface.pipelines.train.engine.deepspeed_engine import Engine


def face_config(*overrides):
    return load_config(FaceConfig, "smoke", ["data.train=unused", *overrides])


class Meter(TorchDispatchMode):
    """The most bytes in tensors at once, and those that ring collectives would send."""

    def __init__(self):
        super().__init__()
        self.peak, self.sent, self._live = 0, 0, Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if operation.namespace == "c10d":
            ranks, name = dist.get_world_size(), operation.__name__
            sizes = [[t.nbytes for t in tree_leaves(side) if torch.is_tensor(t)] for side in arguments[:2]]
            self.sent += max(map(sum, sizes)) * (2 if "allreduce" in name else 1) * (ranks - 1) / ranks
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak = max(self.peak, self._live.total())
        return result


def step_head(config, classes, ranks=1, steps=2):
    dtype = getattr(torch, config.train.precision)
    loss = partial_fc.Loss(partial_fc.AM(), config.loss.t)
    head = partial_fc.PartialFC(
        classes, config.model.dim, loss, config.head.sample_rate,
        compute_dtype=dtype, workspace_mb=config.head.workspace_mb,
        state_dtype=getattr(torch, config.head.state_dtype),
    )  # fmt: skip
    optimizer = (partial_fc.AdamW if config.train.optimizer == "adamw" else partial_fc.SGD)(head, lr=0.1)
    own = config.train.batch // config.train.accumulate // ranks
    for _ in range(steps):
        for _ in range(config.train.accumulate):
            embeddings = torch.randn(own, config.model.dim, requires_grad=True)
            head(embeddings, torch.randint(classes, (own,))).backward()
        optimizer.step()


def sends_as_planned(cases):
    job = Job(dist.get_rank(), dist.get_world_size())
    for overrides in cases:
        config = face_config(
            "model.name=small", "model.side=32", "model.dim=64", "train.batch=24", *overrides
        )
        planned = plan(config, 1000, Cluster(job.world_size, on_cpu=True)).sent
        with Meter() as head:
            step_head(config, 1000, job.world_size, steps=1)
        engine = Engine(build_backbone(config.model), config.train, job)
        with Meter() as backbone:
            for _ in range(config.train.accumulate):
                engine.backward(engine(torch.randn(4, 3, 32, 32)).float().square().mean())
            engine.step(0.1)
        for part, meter in ("head", head), ("backbone", backbone):
            assert abs(planned[part] / meter.sent - 1) < 0.02, (overrides, part, planned[part], meter.sent)
