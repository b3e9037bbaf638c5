"""Face recognition as a Task: crops through a backbone, to the sharded head, a teacher or both."""

import logging
import operator
from collections.abc import Callable, Generator
from functools import partial, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import partial_fc

from ..checkpoints.checkpoint import Checkpoint, Progress, SetSummary, TaskState
from ..data.class_keys import ClassKeys
from ..data.dataset import Dataset
from ..data.loading.loader import Batch, batches, check_decoder, resized
from ..evaluate.protocols.pairs import PairSet, pair_results, score_pairs
from ..inference.embedder import torch_embedder
from ..models.backbones.timm_network import load_pretrained
from ..models.factories import build_backbone, check_smaller_sides
from ..models.files.digest import weights_digest
from ..models.files.metadata import WEIGHTS_KEY, parse_provenance
from ..models.files.onnx import warn_unless_traceable
from ..models.registry import NETWORKS
from ..report.results import Results
from ..runtime.job import Job
from ..runtime.run_files import CLASSES
from ..runtime.signals import children_shielded
from ..train.run_folder import write_results
from ..train.settings import RunConfig
from ..train.task import STRANGER_COSINE, Task
from .arcface_run import ArcfaceRun
from .classifier import Classifier
from .config import FaceConfig
from .distill.distillation import Distillation
from .distill.teacher import require_same_teacher
from .fine_tuning import center_on_means, read_backbone
from .kept_centers import keep_centers
from .loss import build_loss
from .training_data import open_validation
from .verify import ValidationNetwork, as_meant

log = logging.getLogger(__name__)


class FaceTask(Task):
    """Training a recogniser: its backbone, head, teacher and validation sets."""

    def __init__(self, config: FaceConfig, dataset: Dataset, job: Job) -> None:
        self._config, self.dataset, self._job = config, dataset, job
        self.samples_per_epoch, self.fingerprint = len(dataset), dataset.fingerprint
        loss = build_loss(config.loss, config.train.total_steps(len(dataset)))
        self._patience = config.storage_patience(job)
        self._validation = open_validation(config, self._patience)
        self.validation_inputs = " ".join(sorted(each.fingerprint() for each in self._validation.values()))
        self._validating = ValidationNetwork(config.model, config.train.precision, job)
        self._validated: dict[str, tuple[np.ndarray, PairSet]] = {}

        torch.manual_seed(config.seed)
        self.network = build_backbone(config.model).to(job.device)
        if config.model.name not in NETWORKS:
            check_smaller_sides(config.model.name, self.network, config.resize.sides)
        self._side = config.model.side
        self.classifier = None if config.distill.alone else Classifier(config, dataset, loss, job)
        self.optimizers = [self.classifier.optimizer] if self.classifier else []
        self.distillation = Distillation(config, dataset, job) if config.distill.teacher else None

    @property
    def head(self) -> partial_fc.PartialFC:
        assert self.classifier, "a run with distill.alone has no head"
        return self.classifier.head

    def adopt(self, config: RunConfig) -> None:
        assert isinstance(config, FaceConfig)
        if self.classifier:
            self.classifier.adopt(config)

    def follow_schedule(self, length: int, position: float, step: int) -> None:
        self._side = self._config.side_at(position, length)
        if self.classifier:
            self.classifier.follow_schedule(length, position - step)

    def begin(self) -> Checkpoint | None:
        """Start a run that has no checkpoint as `init` asks, and return a state to resume if there is one."""
        config, job = self._config, self._job
        if config.model.name not in NETWORKS:
            job.on_main(lambda: warn_unless_traceable(self.network, config.model))
        if config.init.checkpoints:
            with job.failing_together():
                theirs = ArcfaceRun(config, self.dataset)
            log.info("Resuming from %s, which is step %d here.", theirs.folder, theirs.manifest.progress.step)
            return theirs
        if config.init.model:
            job.agreed(self._start_from_model, "init.model")
        else:
            job.on_all(lambda: load_pretrained(self.network))
        if self.distillation:
            self.distillation.fit_projection()
        return None

    def _start_from_model(self) -> int:
        """Load `init.model`, and return how many classes of all ranks keep their centres."""
        config, job, dataset = self._config, self._job, self.dataset
        parent, is_kept = read_backbone(config), np.zeros(dataset.num_classes, bool)
        backbone = parent.network()
        self.network.load_state_dict(backbone.state_dict())
        if self.classifier and config.init.keep_centers:
            is_kept = keep_centers(self.head, dataset, parent)
        kept = int(is_kept.sum())
        told = (
            f"{kept:,} of the {len(is_kept):,} identities keep their centres" if kept else "The head is new"
        )
        log.info("Starting from the backbone of %s. %s.", config.init.model, told)
        if config.init.centers == "mean":
            embedder = torch_embedder(backbone, config.model, job.device)
            center_on_means(self.head, dataset, ~is_kept, embedder, job.is_main, self._patience)
        return kept

    def record_origin(self, progress: Progress) -> None:
        config, job, dataset = self._config, self._job, self.dataset
        if not progress.step and (config.init.model or config.model.options.get("pretrained") is True):
            progress.inherited = True
        progress.sets = [
            SetSummary(
                digest=each.source.index.digest.tobytes().hex(), images=each.size, identities=each.people
            )
            for each in dataset.sets
        ]
        if self.distillation and not progress.teacher:
            teacher = self.distillation.teacher.embedder
            assert teacher.file
            progress.teacher = parse_provenance(teacher.provenance).get(WEIGHTS_KEY) or job.on_main(
                partial(weights_digest, teacher.file)
            )

        def write_classes() -> None:
            stored = ClassKeys.read(config.out / CLASSES)
            if not stored or stored.fingerprint != self.fingerprint:
                ClassKeys.of(dataset).write(config.out / CLASSES)

        if self.classifier:
            write_results(config, job, write_classes, dataset.sampled_files())

    @children_shielded()
    def check_device(self) -> None:
        """On all ranks, compare the head's kernels with the reference, and a DALI batch with the CPU's."""
        config, job = self._config, self._job
        if self.classifier:
            job.on_all(self.classifier.check_device)
        job.on_all(lambda: check_decoder(self.dataset, config.data, job, side=config.model.side))

    def batches(self, size: int, start: int) -> Generator[Batch, None, None]:
        if self.distillation:  # it may take long, so it is not done at construction
            self.distillation.fill_cache()
        return training_batches(self._config, self.dataset, self._job, size, start)

    def loss(self, network: Callable[[Tensor], Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        embeddings = network(resized(batch.images, self._side))
        losses = [self.classifier.loss(embeddings, batch.labels)] if self.classifier else []
        losses += [self.distillation.loss(embeddings, batch)] if self.distillation else []
        terms, measures = zip(*losses, strict=True)
        spread = {STRANGER_COSINE: stranger_cosine(embeddings, batch.labels)}
        return reduce(operator.add, terms), reduce(operator.or_, measures) | spread

    def check_teacher(self) -> None:
        """Refuse a collapsed teacher. A timing skips this, since any teacher will do for it."""
        if self.distillation:
            teacher = self.distillation.teacher
            self._job.on_main(lambda: teacher.require_no_collapse(self.dataset, self._patience))

    def validate(self, final: bool) -> dict[str, float]:
        weights = self.network.state_dict()
        embedded = self._validating.embed(weights, self._validation, exact=final)
        self._validated = {
            name: (rows, as_meant(rows, self._validation[name])) for name, rows in embedded.items()
        }
        return {name: score_pairs(*each, flip=True).accuracy for name, each in self._validated.items()}

    def validation_results(self) -> list[Results]:
        """Return the last validation in full, for the report."""
        return [pair_results(*each, flip=True) for each in self._validated.values()]

    def state(self) -> TaskState:
        state = self.classifier.state() if self.classifier else TaskState({}, range(0), {})
        return state._replace(shared=state.shared | self.distillation.state()) if self.distillation else state

    def restore(self, shared: dict[str, Tensor], resharded: bool) -> None:
        require_same_teacher(self._config, self.distillation.teacher if self.distillation else None, shared)
        if self.classifier:
            self.classifier.restore(shared, resharded)
        if self.distillation:
            self.distillation.restore(shared)


def training_batches(
    config: FaceConfig, dataset: Dataset, job: Job, size: int, start: int
) -> Generator[Batch, None, None]:
    """Yield this rank's part of the batches that a config's network trains on, from sample `start` on."""
    model_input = {"side": config.model.side, **vars(config.model.preprocessing)}
    return batches(dataset, config.data, job, **model_input, seed=config.seed, batch=size, start=start)


@torch.no_grad()
def stranger_cosine(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cosine between the embeddings of different identities, or 0 if there is only one."""
    unit, strangers = F.normalize(embeddings.float()), labels[:, None] != labels
    return (unit @ unit.T * strangers).sum() / strangers.sum().clamp_min(1)
