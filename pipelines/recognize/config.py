"""The config of a face recognition run. It imports nothing heavy, so that an error in it is quick."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..backbones.settings import ModelSettings
from ..data.settings import DataSettings
from ..runtime.settings import AnyCase, Settings, UserPath
from ..train.settings import RunConfig, Span

OTHER_NAMES = {None: "none", "softmax": "none", "cosface": "am", "arcface": "arc", "sphereface": "sphere"}
READ_BY = {
    "m": {"am", "arc", "sphere"},
    **{key: {"combined"} for key in ("m1", "m2", "m3")},
    "straight_through": {"am", "arc"},  # am's gradient is the same either way
    "anneal": {"sphere"},
    "gamma": {"focal"},
    "keep": {"hard"},
}
WANDB_KEYS = "wandb_key", "wandb_entity", "wandb_project", "wandb_resume", "wandb_log_all"
ARCFACE_TORCH_KEYS = {
    "rec": "Set data.train",
    "val_targets": "Set data.val to the paths of the .bin files",
    "output": "Set out",
    "network": "Set model.name",
    "embedding_size": "Set model.dim",
    "margin_list": "Set loss.margin and loss.m",
    "batch_size": "Set train.batch, which is the batch of all GPUs together",
    "gradient_acc": "Set train.accumulate",
    "num_epoch": "Set train.epochs",
    "warmup_epoch": "Set train.warmup, in steps or as a share of the run",
    "fp16": "Set train.precision",
    "verbose": "Set log.validate_every",
    "frequent": "Set log.every",
    "dali": "Set data.loader",
    "dali_aug": "Set the keys of data.augment",
    "interclass_filtering_threshold": "svface has no such filter",
    "num_workers": "Set data.threads",
    **dict.fromkeys(("num_classes", "num_image"), "Drop it: it is counted from the data"),
    **dict.fromkeys(
        ("resume", "save_all_states"), "Drop it: a run always saves, and the same command resumes"
    ),
    **dict.fromkeys(
        ("using_wandb", "suffix_run_name", "save_artifacts", "notes", *WANDB_KEYS),
        "Drop it: a run writes tensorboard/ and metrics.jsonl",
    ),
}


def _usual_name(name: Any) -> Any:
    return OTHER_NAMES.get(name, name) if isinstance(name, str | None) else name


Named = BeforeValidator(_usual_name)


class LossSettings(Settings):
    margin: Annotated[Literal["none", "am", "arc", "sphere", "combined"], Named, AnyCase] = "am"
    """The margin on the target: AM-Softmax (CosFace), ArcFace, A-Softmax, or cos(m1 θ + m3) - m2."""
    m: float | None = None
    """The size of the margin. By default 0.35 for `am`, 0.5 for `arc` and 4 for `sphere`."""
    straight_through: bool | None = None
    """Give `arc` the plain cosine's gradient, as arcface_torch does. By default only `init.checkpoints` turns
    it on, and a resumed run keeps what it had."""
    m1: float = 1.0
    """The factor on the angle in `combined`."""
    m2: float = 0.2
    """What `combined` takes off the cosine. It is arcface_torch's third margin."""
    m3: float = 0.3
    """What `combined` adds to the angle. It is arcface_torch's second margin."""
    anneal: float = Field(default=1e-4, ge=0)
    """How soon `sphere`'s margin sets in: the plain cosine has max(5, 1000 / (1 + anneal x step)²) parts."""
    scale: float = Field(default=30.0, gt=0)
    """The factor s from cosines to logits."""
    t: float = Field(default=1.2, ge=1)
    """How much support vectors are boosted. 1 turns them off."""
    t_ramp: Span = 0
    """t rises from 1 over so many steps or, below 1, over this share of the run."""
    fixed: bool = False
    """Boost a support vector's cosine c to c + t - 1, not to t c + t - 1."""
    mining: Annotated[Literal["none", "focal", "hard"], Named, AnyCase] = "none"
    """How samples are weighted: equally, by focal loss, or by keeping only the hardest of a micro-batch."""
    gamma: float = Field(default=2.0, ge=0)
    """The exponent of `focal`."""
    keep: float = Field(default=0.9, gt=0, le=1)
    """The share of samples that `hard` keeps."""

    def unused(self) -> list[str]:
        """Keys that are not at their default, and belong to another margin or mining."""
        return [
            f"loss.{key}"
            for key, readers in READ_BY.items()
            if {self.margin, self.mining}.isdisjoint(readers)
            and getattr(self, key) != LossSettings.model_fields[key].default
        ]


class HeadSettings(Settings):
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of each rank's classes used in a step. Classes in the batch always are."""
    workspace_mb: float | None = Field(default=None, ge=0)
    """MiB a rank for logits kept between passes; the rest are recomputed. Default: by the free memory."""
    kernels: Annotated[Literal["auto", "torch"], AnyCase] = "auto"
    """`auto` uses Triton on a GPU, and C++ for a large head on a CPU. `torch` is the plain path."""


class InitSettings(Settings):
    model: UserPath | None = None
    """Fine-tune this backbone with a new head: a run folder, a .safetensors file or a torch file."""
    freeze: Span = 0
    """Train only the head for so many steps or, below 1, for this share of the run."""
    centers: Annotated[Literal["random", "mean"], AnyCase] = "random"
    """`mean` starts each class at the mean embedding of up to 16 of its images."""
    checkpoints: UserPath | None = None
    """Go on with the arcface_torch run whose checkpoint_gpu_N.pt files are in this folder."""

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.model and self.checkpoints:
            raise ValueError("init.model and init.checkpoints are two ways to start: set one of them")
        if (self.freeze or self.centers == "mean") and not self.model:
            raise ValueError("init.freeze and init.centers need a trained backbone: set init.model")
        return self


class FaceConfig(RunConfig):
    HARMLESS = (
        *RunConfig.HARMLESS, "head.workspace_mb", "head.kernels", "data.val", "data.loader", "data.threads",
        "data.stage", "data.max_broken", "data.outage_seconds",
        "init.model", "init.centers", "init.checkpoints",
        "data.train", "data.exclude", "data.person_depth",  # the fingerprint decides about these three
    )  # fmt: skip
    BINDING = (*RunConfig.BINDING, "model", "head.sample_rate")
    OTHER_KEYS = ARCFACE_TORCH_KEYS

    data: DataSettings
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    head: HeadSettings = HeadSettings()
    init: InitSettings = InitSettings()

    def outage_seconds(self) -> float:
        return self.data.outage_seconds

    @model_validator(mode="after")
    def _validation_sets_have_their_own_names(self) -> Self:
        if len({path.stem for path in self.data.val}) < len(self.data.val):
            raise ValueError("data.val: scores go by file name, and two files have the same. Rename one")
        return self

    def settled(self, saved: Mapping[str, Any] | None) -> Self:
        """With `loss.straight_through` decided, given the config in the run's checkpoint if it has one.

        A run from before that key keeps None, so that its preset's `true` never changes it unasked.
        """
        chosen = self.loss.straight_through
        if saved is not None:
            before = saved.get("loss", {}).get("straight_through")
            allowed = not {"loss", "loss.straight_through"}.isdisjoint(self.checkpoint.allow)
            if chosen is None or (before is None and not allowed):
                chosen = before
        elif chosen is None and self.loss.margin == "arc":
            chosen = bool(self.init.checkpoints)
        return self.model_copy(update={"loss": self.loss.model_copy(update={"straight_through": chosen})})

    def inherits_weights(self) -> bool:
        return bool(self.init.model)

    def frozen_span(self) -> float:
        return self.init.freeze

    def spans(self) -> list[float]:
        return [*super().spans(), self.loss.t_ramp]
