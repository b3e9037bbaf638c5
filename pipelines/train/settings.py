"""The parts of a config that every training run has."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..runtime.config import dotted
from ..runtime.errors import InputError
from ..runtime.job import Job
from ..runtime.outages import Patience
from ..runtime.settings import AnyCase, OneOrMany, Settings, UserPath

# Far beyond any use: a count of steps that a float holds exactly, and a factor that float32 holds.
LONGEST, LARGEST = 10**15, 1e30
USUAL_WARMUP = 100  # with none, the first steps can collapse the embeddings for good
MAX_EPOCHS_PER_STEP, LARGE_BATCH = 10, 8192


def _check_span(span: float) -> float:
    if span >= 1 and not span.is_integer():
        raise ValueError("give a whole number of steps, or a share of the run below 1")
    return span


Span = Annotated[float, Field(ge=0, le=LONGEST), AfterValidator(_check_span)]


def in_steps(span: float, total: int) -> int:
    """Convert a span to steps. One below 1 is a share of the `total`."""
    return round(span * total if span < 1 else span)


class EngineSettings(Settings):
    """The `train` keys that change a step's speed and memory, and its result only by rounding."""

    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    """Mixed precision: the type of matrix products, while weights stay float32. `float16` uses loss scaling.
    `auto` is bfloat16 where the device has it, float16 on other GPUs, and float32 on other CPUs."""
    reduce_dtype: Annotated[Literal["float32", "bfloat16", "float16"], AnyCase] = "float32"
    """The type in which gradients are all-reduced between ranks. 16 bits halve the traffic, and `float16`
    uses loss scaling."""
    zero: int = Field(default=0, ge=0, le=2)
    """DeepSpeed's ZeRO stage: 1 shards the backbone's optimiser state, and 2 its gradients too."""
    channels_last: bool = True
    """Keep images and convolution weights in NHWC order, the fastest for cuDNN and oneDNN."""
    compile: bool = False
    """Fuse the network's operations with `torch.compile`. It makes the first step slow."""
    cuda_graphs: bool | None = None
    """On a GPU, compile the network and replay it as CUDA graphs. It needs `train.zero=0`. By default it is
    on with `train.compile`, where a rank has at most 64 images in a micro-batch."""
    recompute: bool = False
    """Activation (gradient) checkpointing: keep each block's input, and recompute the rest in backward."""

    @model_validator(mode="after")
    def _graphs_need_own_buckets(self) -> Self:
        """ZeRO keeps gradients where they arrive, and the next replay would overwrite them there."""
        if self.cuda_graphs and self.zero:
            raise ValueError("train.cuda_graphs does not work with ZeRO 1 or 2. Set train.zero=0, or drop it")
        return self


class TrainSettings(EngineSettings):
    batch: int = Field(default=512, ge=1, le=1 << 20)
    """The global batch size: the samples in one optimiser step, whatever the world size and the gradient
    accumulation."""
    accumulate: int = Field(default=1, ge=1)
    """Gradient accumulation: each step is split into this many micro-batches, which saves memory."""
    epochs: float = Field(default=20, gt=0, le=LONGEST)
    """The length of the run in passes over the data."""
    steps: int | None = Field(default=None, ge=1, le=LONGEST)
    """The length of the run in steps. It overrides `train.epochs`."""
    patience: int | None = Field(default=None, ge=1)
    """[Early stopping](training.md#the-best-model-and-ending-early): end the run after this many validations
    in a row without a new best."""
    optimizer: Annotated[Literal["sgd", "adamw", "muon"], AnyCase] = "sgd"
    """The optimiser of the backbone and the head. `muon` uses AdamW for the head, vectors and thin layers."""
    lr: float = Field(default=0.1, ge=0, le=LARGEST)
    """The peak learning rate, reached after the warm-up."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """SGD's momentum, or the first beta of AdamW and Muon."""
    weight_decay: float = Field(default=5e-4, ge=0, le=LARGEST)
    """The weight decay, which applies to every parameter."""
    warmup: Span | None = None
    """The learning rate rises linearly over this many steps or, below 1, over this share of the run. By
    default over 100 steps, or a tenth of a run shorter than 1,000."""
    schedule: Annotated[Literal["poly", "cosine", "step", "constant"], AnyCase] = "poly"
    """The learning rate schedule after the warm-up. `poly` and `cosine` reach 0 at the end."""
    power: float = Field(default=1.0, gt=0)
    """The exponent of `poly`. 1 is a straight line."""
    milestones: Annotated[list[Span], OneOrMany] = Field(default_factory=list)
    """Where the `step` schedule lowers the learning rate, in steps or, below 1, as shares of the run."""
    gamma: float = Field(default=0.1, gt=0)
    """The factor on the learning rate at each milestone."""
    clip: float = Field(default=5.0, ge=0, le=LARGEST)
    """Gradient clipping: the largest L2 norm of the backbone's gradient. 0 turns it off."""
    max_skipped: int = Field(default=10, ge=1)
    """Stop after this many non-finite steps in a row."""
    max_collapsed: int = Field(default=500, ge=1)
    """Stop after this many steps in a row, past the warm-up, in which all faces get nearly one embedding.
    At the end of a run, a quarter as many are enough."""
    freeze_batch_norm: bool | None = None
    """A BatchNorm whose parameters are all frozen also keeps its running statistics, and normalises with
    them. It is on by default, except in a run that 0.1.0 began."""

    @model_validator(mode="after")
    def _milestones_go_with_step(self) -> Self:
        if (self.schedule == "step") != bool(self.milestones):
            raise ValueError("train.schedule=step and train.milestones go together: set both or neither")
        return self

    @model_validator(mode="after")
    def _learning_rate_stays_finite(self) -> Self:
        if math.log(max(self.lr, 1)) + len(self.milestones) * math.log(self.gamma) > math.log(LARGEST):
            raise ValueError(f"train.gamma would raise the learning rate past {LARGEST:g}. Lower it")
        return self

    @model_validator(mode="after")
    def _muon_needs_whole_matrices(self) -> Self:
        if self.optimizer == "muon" and self.zero:
            raise ValueError("train.optimizer=muon needs whole matrices, which ZeRO splits. Set train.zero=0")
        return self

    def micro_batch(self, world_size: int) -> int:
        """Return the global size of one micro-batch, and refuse a batch that does not split evenly."""
        parts = self.accumulate * world_size
        if self.batch % parts:
            raise InputError(
                f"train.batch: {self.batch} samples do not split evenly over {world_size} ranks and "
                f"{self.accumulate} micro-batches. Use a multiple of {parts}, or another world size."
            )
        return self.batch // self.accumulate

    def check_batch_against(self, images: int) -> None:
        """Refuse a huge batch that repeats the data many times. A usual one may exceed a small trial set."""
        if self.batch > max(MAX_EPOCHS_PER_STEP * images, LARGE_BATCH):
            raise InputError(
                f"train.batch: {self.batch:,} would show each of the {images:,} images of data.train "
                f"{self.batch // images:,} times in one step. Lower it, or give more data."
            )

    def is_out_of_patience(self, stale: int) -> bool:
        return self.patience is not None and stale >= self.patience

    def rate_for(self, batch: int) -> float:
        """Scale the learning rate to another batch: linearly for SGD, and by the root for the others."""
        growth = batch / self.batch
        return float(f"{self.lr * growth ** (1 if self.optimizer == 'sgd' else 0.5):.3g}")

    def total_steps(self, samples_per_epoch: int) -> int:
        return self.steps or max(1, math.ceil(self.epochs * samples_per_epoch / self.batch))

    def warmup_steps(self, total: int) -> int:
        return min(USUAL_WARMUP, total // 10) if self.warmup is None else in_steps(self.warmup, total)

    def learning_rate(self, step: float, total: int) -> float:
        """Return the learning rate after `step` of `total` steps."""
        warmup = self.warmup_steps(total)
        if step < warmup:
            return self.lr * min(step + 1, warmup) / warmup
        done = (step - warmup) / (total - warmup)
        match self.schedule:
            case "poly":
                return self.lr * (1 - done) ** self.power
            case "cosine":
                return self.lr * (1 + math.cos(math.pi * done)) / 2
        return self.lr * self.gamma ** sum(
            step >= in_steps(milestone, total) for milestone in self.milestones
        )


class CheckpointSettings(Settings):
    every: int = Field(default=2000, ge=1)
    """Steps between checkpoints. One is also saved at a best validation, a stop and the end."""
    minutes: float | None = Field(default=30, gt=0)
    """Also save this many minutes after the last checkpoint. `null` turns it off."""
    keep: int = Field(default=3, ge=1)
    """How many of the newest checkpoints are kept. The one with the best validation is kept too."""
    allow: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Keys that you mean to change in resuming, such as `train.lr`. Any other change is refused."""


class LogSettings(Settings):
    every: int = Field(default=50, ge=1)
    """Steps between lines of metrics. The last step is always logged."""
    validate_every: int = Field(default=2000, ge=1)
    """Steps between validations. The last step is always validated."""
    to: Annotated[list[Annotated[Literal["wandb", "mlflow"], AnyCase]], OneOrMany] = Field(
        default_factory=list
    )
    """Also send the metrics to [experiment trackers](training.md#experiment-tracking): `wandb`, `mlflow`."""
    project: str = Field(default="svface", min_length=1)
    """The project in Weights & Biases, and the experiment in MLflow."""


class RunConfig(Settings):
    # Keys and sections that a resumed run may change freely, and those that its checkpoint cannot follow.
    HARMLESS: ClassVar[tuple[str, ...]] = (
        "out", "checkpoint", "log", "train.accumulate", "train.max_skipped", "train.max_collapsed",
        "train.freeze_batch_norm", "train.patience",
        *(f"train.{key}" for key in EngineSettings.model_fields),
    )  # fmt: skip
    BINDING: ClassVar[tuple[str, ...]] = ("seed", "train.optimizer")
    # Keys that, where unset, stay as the run began, each with its value in a run from before the key.
    AS_BEGUN: ClassVar[dict[str, Any]] = {"train.freeze_batch_norm": False, "train.warmup": 0}
    IF_DATA_IS_SLOW: ClassVar[str] = (
        "If the storage is slow, set data.stage to a folder on a local disk; "
        "if decoding is, raise data.threads."
    )

    out: UserPath
    """The run folder. The same command with the same folder resumes."""
    seed: int = Field(default=0, ge=0, lt=1 << 32)
    """Seeds the initial weights, the sample order, augmentation, dropout and class sampling."""
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    data: Any
    """Each kind of run has its own section here. The loop reads its `max_broken` and `outage_seconds`."""

    def flat(self) -> dict[str, Any]:
        """Return every dotted key with its value, as a checkpoint stores it."""
        return dotted(self.model_dump(mode="json"))

    def settled(self, saved: Mapping[str, Any] | None) -> Self:
        """Resolve the keys of `AS_BEGUN`. `saved` is the config in the run's checkpoint, if it has one."""
        now, begun = self.flat(), self.first_values() if saved is None else self.AS_BEGUN | dotted(saved)
        return self.with_values({key: begun.get(key) for key in self.AS_BEGUN if now[key] is None})

    def first_values(self) -> dict[str, Any]:
        """Return what a new run takes for keys of `AS_BEGUN`. The others stay unset."""
        return {}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with new values, which are not validated, for keys such as train.lr or sections."""
        sections: dict[str, Any] = {}
        for key, value in values.items():
            section, _, name = key.partition(".")
            before = sections.get(section, getattr(self, section))
            sections[section] = before.model_copy(update={name: value}) if name else value
        return self.model_copy(update=sections)

    def spans(self) -> list[float]:
        """Return the value of every setting that can be a share of the run."""
        return [self.train.warmup or 0, *self.train.milestones, self.frozen_span()]

    def storage_patience(self, job: Job | None) -> Patience:
        """Return what waits out an outage of the data's or the run folder's storage."""
        return Patience(self.data.outage_seconds, job)

    def sides_from(self, position: float, length: int) -> list[int]:
        """Return the sides that the images have from `position` of `length` steps on, if they may change."""
        return []

    def frozen_span(self) -> float:
        """Return for how long at the start the network is frozen, while the task's other parameters train."""
        return 0

    def lagging_steps(self, length: int) -> int:
        """Return for how many of `length` steps validation does not yet show what the run can reach."""
        return max(self.train.warmup_steps(length), in_steps(self.frozen_span(), length))

    def depends_on_length(self) -> bool:
        return self.train.schedule in ("poly", "cosine") or any(0 < span < 1 for span in self.spans())
