"""Face recognition as a Task: crops through a backbone into the sharded head."""

import logging
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import partial_fc
from partial_fc.check import check_kernels
from partial_fc.margin_call import state_of

from ..checkpoints.checkpoint import Saved
from ..checkpoints.task_state import TaskState
from ..data.dataset import Dataset
from ..data.loading.loader import Batch, batches, check_decoder
from ..evaluate.protocols.pairs import pair_results, score_pairs
from ..evaluate.results import Results
from ..inference.embedder import torch_embedder
from ..models.files.onnx import warn_unless_traceable
from ..models.registry import NETWORKS, build_backbone, load_pretrained
from ..runtime.errors import SvfaceError
from ..runtime.hardware.precision import compute_dtype
from ..runtime.job import Job
from ..runtime.outages import Patience
from ..train.settings import RunConfig, TrainSettings, in_steps
from .arcface_run import ArcfaceRun
from .config import FaceConfig
from .fine_tuning import center_on_means, read_backbone
from .loss import build_loss
from .training_data import open_validation
from .verify import embed_in_training

log = logging.getLogger(__name__)

SHARED_STATE = ("ring", "clock")


class FaceTask:
    def __init__(self, config: FaceConfig, dataset: Dataset, job: Job) -> None:
        self._config, self.dataset, self._job = config, dataset, job
        self.samples_per_epoch, self.fingerprint = len(dataset), dataset.fingerprint
        self.max_broken = config.data.max_broken
        loss = build_loss(config.loss, config.train.total_steps(len(dataset)))
        self._patience = Patience(config.data.outage_seconds, job)
        self._validation = open_validation(config, self._patience)
        self._validated: dict[str, np.ndarray] = {}

        torch.manual_seed(config.seed)
        self.network = build_backbone(config.model).to(job.device)
        self._dtype = compute_dtype(config.train.precision, job.device)
        self.head = partial_fc.PartialFC(
            dataset.num_classes,
            config.model.dim,
            loss,
            config.head.sample_rate,
            compute_dtype=self._dtype,
            workspace_mb=config.head.workspace_mb,
            device=job.device,
            seed=config.seed,
            kernels=config.head.kernels,
        )
        self.optimizers = [_head_optimizer(self.head, config.train)]

    def adopt(self, config: RunConfig) -> None:
        assert isinstance(config, FaceConfig)
        margin, chosen = self.head.loss.margin, bool(config.loss.straight_through)
        if isinstance(margin, partial_fc.AdaFace) and config.loss.margin == "adaface":
            margin.straight_through = chosen
        if not isinstance(margin, partial_fc.Arc) or margin.straight_through == chosen:
            return
        self.head.loss = replace(self.head.loss, margin=replace(margin, straight_through=chosen))
        if chosen:
            log.info("ArcFace is straight-through, as in arcface_torch.")
        else:
            log.warning(
                "This run began before loss.straight_through existed, so it resumes without it, as it was. "
                "To switch it on, add 'checkpoint.allow=[loss.straight_through]'."
            )

    def follow_schedule(self, length: int, lead: float) -> None:
        self.head.schedule_lead = lead
        if (ramp := in_steps(self._config.loss.t_ramp, length)) != self.head.loss.t_ramp:
            self.head.loss = replace(self.head.loss, t_ramp=ramp)

    def begin(self) -> Saved | None:
        """On all ranks, for a run with no checkpoint of its own: do what `init` asks."""
        started: list[Saved | None] = []
        self._job.on_all(lambda: started.append(self._begin()))
        return started[0]

    def _begin(self) -> Saved | None:
        config, job = self._config, self._job
        if job.is_main and config.model.name not in NETWORKS:
            warn_unless_traceable(self.network, config.model)
        if config.init.checkpoints:
            saved = ArcfaceRun(config, self.dataset)
            log.info("Resuming from %s, which is step %d here.", config.init.checkpoints, saved.progress.step)
            return saved
        if config.init.model:
            backbone = read_backbone(config).network()
            self.network.load_state_dict(backbone.state_dict())
            log.info("Starting from the backbone of %s. The head is new.", config.init.model)
            if config.init.centers == "mean":
                embedder = torch_embedder(backbone, config.model, job.device)
                center_on_means(self.head, self.dataset, embedder, job.is_main, self._patience)
        else:
            load_pretrained(self.network)
        return None

    def check_device(self) -> None:
        """On all ranks, compare the head's kernels with the reference, and a DALI batch with the CPU's."""
        config, job, failure = self._config, self._job, None
        try:
            check_kernels(job.device, self._dtype, config.head.kernels)
        except Exception as error:  # also a kernel that does not compile on this machine
            plain = config.head.kernels == "torch"
            remedy = (
                "Check the GPU and its driver." if plain else "Set head.kernels=torch to use the plain path."
            )
            failure = f"The head failed its check on rank {job.rank}: {error}. {remedy}"
        if failures := [text for text in job.gather(failure) if text]:
            raise SvfaceError(failures[0])
        job.on_all(lambda: check_decoder(self.dataset, config.data, job, side=config.model.side))

    def batches(self, size: int, start: int) -> Generator[Batch, None, None]:
        config, model = self._config, self._config.model
        return batches(
            self.dataset,
            config.data,
            self._job,
            side=model.side,
            mean=model.mean,
            std=model.std,
            bgr=model.bgr,
            seed=config.seed,
            batch=size,
            start=start,
        )

    def loss(self, network: Callable[[Tensor], Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self.head(network(batch.images), batch.labels)
        assert self.head.stats is not None
        return loss, self.head.stats._asdict()

    def validate(self) -> dict[str, float]:
        self._validated = {
            name: embed_in_training(self.network, self._config.model, pairs, self._job, self._patience)
            for name, pairs in self._validation.items()
        }
        return {
            name: score_pairs(embeddings, self._validation[name], flip=True).accuracy
            for name, embeddings in self._validated.items()
        }

    def validation_results(self) -> list[Results]:
        """The last validation in full, for the report."""
        return [
            self._patience.outlast(partial(pair_results, embeddings, self._validation[name], flip=True))
            for name, embeddings in self._validated.items()
        ]

    def state(self) -> TaskState:
        tables = dict(self._optimizer_state(), weight=self.head.weight.detach())
        shared = {name: tables.pop(name) for name in SHARED_STATE if name in tables}
        shared |= {"steps": torch.tensor(self.head.steps), **self._margin_state()}
        return TaskState(shared, self.head.classes, tables)

    def restore(self, shared: dict[str, Tensor], resharded: bool) -> None:
        self.head.steps = int(shared["steps"])
        for name in shared.keys() & SHARED_STATE:
            self._optimizer_state()[name].copy_(shared[name])
        for name, buffer in self._margin_state().items():
            if name in shared and shared[name].shape == buffer.shape:
                buffer.copy_(shared[name])
            else:
                log.warning("The checkpoint has no %s of this shape, so that starts anew.", name)
        if resharded:  # the sweep that bounds a row's lag follows the old shards
            self.optimizers[0].catch_up()

    def _margin_state(self) -> dict[str, Tensor]:
        return {f"margin/{name}": buffer for name, buffer in state_of(self.head.loss.margin).items()}

    def _optimizer_state(self) -> dict[str, Tensor]:
        return self.optimizers[0].state[self.head.weight]


def _head_optimizer(head: partial_fc.PartialFC, settings: TrainSettings) -> partial_fc.SGD | partial_fc.AdamW:
    if settings.optimizer != "sgd":
        return partial_fc.AdamW(
            head, settings.lr, (settings.momentum, 0.999), weight_decay=settings.weight_decay
        )
    return partial_fc.SGD(head, settings.lr, settings.momentum, settings.weight_decay)
