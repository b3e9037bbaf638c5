"""The config of a face recognition run. It imports nothing heavy, so that an error in it is quick."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ..data.settings import DataSettings
from ..models.settings import Mean, ModelSettings, Std
from ..runtime.config import dotted
from ..runtime.settings import AnyCase, ModelPath, OneOrMany, Settings, UserPath
from ..train.settings import RunConfig, Span, TrainSettings, in_steps
from .head_settings import HeadSettings, LossSettings

log = logging.getLogger(__name__)

HARMLESS_GROWTH = 2  # of the batch, either way, at one learning rate
WANDB_KEYS = "wandb_key", "wandb_entity", "wandb_project", "wandb_resume", "wandb_log_all"
ARCFACE_TORCH_KEYS = {
    "rec": "Set data.train",
    "val_targets": "Set data.val to the paths of the .bin files",
    "output": "Set out",
    "network": "Set model.name",
    "embedding_size": "Set model.dim",
    "margin_list": "Set loss.margin and loss.m",
    "batch_size": "Set train.batch, which is the batch of all GPUs together",
    "gradient_acc": "Set train.accumulate for gradient accumulation",
    "num_epoch": "Set train.epochs",
    "warmup_epoch": "Set train.warmup, in steps or as a share of the run",
    "fp16": "Set train.precision for mixed precision",
    "verbose": "Set log.validate_every",
    "frequent": "Set log.every",
    "dali": "Set data.loader",
    "dali_aug": "Set the keys of data.augment",
    "interclass_filtering_threshold": "Set loss.filter",
    "num_workers": "Set data.threads",
    **dict.fromkeys(("num_classes", "num_image"), "Drop it: it is counted from the data"),
    **dict.fromkeys(
        ("resume", "save_all_states"), "Drop it: a run always saves, and the same command resumes"
    ),
    **dict.fromkeys(
        ("using_wandb", "suffix_run_name", "save_artifacts", "notes", *WANDB_KEYS),
        "Set log.to=wandb and log.project",
    ),
}


class InitSettings(Settings):
    model: UserPath | None = None
    """Fine-tune this pretrained backbone: a run folder, a .safetensors or a torch file."""
    keep_centers: bool = True
    """If `init.model` is of a run that has its checkpoint, the people of both runs keep their centres."""
    freeze: Span = 0
    """Freeze the backbone for this many steps or, below 1, for this share of the run. The head trains."""
    centers: Annotated[Literal["random", "mean"], AnyCase] = "random"
    """How new class centres start. `mean` puts each at the mean embedding of up to 16 of its images."""
    checkpoints: UserPath | None = None
    """Resume the arcface_torch run whose checkpoint_gpu_N.pt files are in this folder."""

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.model and self.checkpoints:
            raise ValueError("init.model and init.checkpoints are two ways to start: set one of them")
        if (self.freeze or self.centers == "mean") and not self.model:
            raise ValueError("init.freeze and init.centers need a pretrained backbone: set init.model")
        return self


class ResizeSettings(Settings):
    sides: Annotated[list[Annotated[int, Field(ge=16)]], OneOrMany, Field(max_length=4)] = Field(
        default_factory=list
    )
    """[Progressive resizing](training.md#training-faster): train on crops of these smaller sides first, each
    for an equal time, and then at `model.side`."""
    until: Annotated[Span, Field(gt=0)] = 0.75
    """The full side takes over after this many steps or, below 1, after this share of the run."""

    def steps(self, length: int) -> int:
        """Return how many of `length` steps come before the full side. The last never does."""
        return min(in_steps(self.until, length), length - 1) if self.sides else 0


class DistillSettings(Settings):
    teacher: ModelPath | None = None
    """[Distil](distillation.md) this model into the backbone: any model that `svface embed` takes."""
    weight: float = Field(default=30.0, gt=0, le=1e6)
    """The loss gains this times the mean of 1 - cos(student, teacher)."""
    alone: bool = False
    """Learn from the teacher alone, with no classifier. The crops then need no labels."""
    cache: UserPath | None = None
    """For a slow teacher: embed each plain crop once, into this folder. All nodes must share it."""
    mean: Mean | None = None
    """The teacher takes (x - mean) / std, for x from 0 to 255. By default, as its file states or shows."""
    std: Std | None = None
    """The divisor in that normalisation."""
    bgr: bool | None = None
    """The teacher takes its channels in reverse."""

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        if not self.teacher and (key := next(iter(self.model_dump(exclude_defaults=True)), None)):
            raise ValueError(f"distill.{key} needs a teacher: set distill.teacher")
        return self


class FaceConfig(RunConfig):
    HARMLESS = (
        *RunConfig.HARMLESS, "head.workspace_mb", "head.kernels", "data.val", "data.loader", "data.threads",
        "head.state_dtype", "data.stage", "data.max_broken", "data.outage_seconds",
        "init.model", "init.centers", "init.keep_centers", "init.checkpoints",
        # The fingerprint decides about these.
        "data.train", "data.images", "data.exclude", "data.person_depth", "data.same_names",
        "distill.teacher", "distill.cache", "distill.mean", "distill.std", "distill.bgr",  # and a digest here
    )  # fmt: skip
    BINDING = (*RunConfig.BINDING, "model", "head.sample_rate", "distill.alone")
    AS_BEGUN = RunConfig.AS_BEGUN | {"loss.fixed": True, "loss.straight_through": None}
    OTHER_KEYS = ARCFACE_TORCH_KEYS

    data: DataSettings
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    head: HeadSettings = HeadSettings()
    resize: ResizeSettings = ResizeSettings()
    init: InitSettings = InitSettings()
    distill: DistillSettings = DistillSettings()

    @model_validator(mode="after")
    def _validation_sets_have_their_own_names(self) -> Self:
        if len({path.stem for path in self.data.val}) < len(self.data.val):
            raise ValueError("data.val: scores go by file name, and two files have the same. Rename one")
        return self

    @model_validator(mode="after")
    def _patience_needs_validation(self) -> Self:
        if self.train.patience and not self.data.val:
            raise ValueError(
                "train.patience counts validations, and there are none. Set data.val, or drop it"
            )
        return self

    @model_validator(mode="after")
    def _early_sides_are_smaller(self) -> Self:
        if max(self.resize.sides, default=0) >= self.model.side:
            raise ValueError(f"resize.sides: give only sides below model.side, which is {self.model.side}")
        return self

    @model_validator(mode="after")
    def _start_suits_the_teacher(self) -> Self:
        if self.distill.teacher and self.init.checkpoints:
            raise ValueError("init.checkpoints resumes a run that had no teacher. To distil, set init.model")
        if self.distill.alone and (self.init.freeze or self.init.centers == "mean"):
            raise ValueError(
                "init.freeze and init.centers are for the classifier, and distill.alone has none"
            )
        return self

    def adapted(self, preset: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Scale the preset's learning rate to a much changed batch. A run that has begun keeps its own."""
        if "train.batch" not in overrides or "train.lr" in overrides:
            return self
        from ..checkpoints.history import newest_manifest

        recipe = self.train.model_copy(
            update={"batch": int(preset.get("train.batch", TrainSettings().batch))}
        )
        growth, rate = self.train.batch / recipe.batch, self.train.lr
        if saved := newest_manifest(self.out):
            rate = saved.config.get("train", {}).get("lr", rate)
        elif max(growth, 1 / growth) > HARMLESS_GROWTH and not self.init.checkpoints:
            rate = recipe.rate_for(self.train.batch)
            _note_scaled_rate(recipe.lr, recipe.batch, rate)
        return self.with_values({"train.lr": rate})

    def first_values(self) -> dict[str, Any]:
        is_arc = self.loss.margin in ("arc", "adaface")
        return {"loss.fixed": True, "loss.straight_through": bool(self.init.checkpoints) if is_arc else None}

    def settled(self, saved: Mapping[str, Any] | None) -> Self:
        """Resolve `AS_BEGUN`. A run from before `loss.straight_through` gets that only if it is allowed."""
        key, config = "loss.straight_through", super().settled(saved)
        is_unasked = (
            saved is not None
            and dotted(saved).get(key) is None
            and {"loss", key}.isdisjoint(self.checkpoint.allow)
        )
        return config.with_values({key: None}) if is_unasked else config

    def sides_from(self, position: float, length: int) -> list[int]:
        sides, until = self.resize.sides, self.resize.steps(length)
        return [*(sides[int(position * len(sides) / until) :] if position < until else ()), self.model.side]

    def side_at(self, position: float, length: int) -> int:
        """Return the crops' side. The first step has the full one, so too large a batch fails at once."""
        return self.sides_from(position, length)[0] if position > 0 else self.model.side

    def frozen_span(self) -> float:
        return self.init.freeze

    def lagging_steps(self, length: int) -> int:
        return max(super().lagging_steps(length), self.resize.steps(length))

    def spans(self) -> list[float]:
        return [*super().spans(), self.loss.t_ramp, self.resize.until if self.resize.sides else 0]


@cache  # a command may load its config several times
def _note_scaled_rate(rate: float, batch: int, scaled: float) -> None:
    log.info("The preset's train.lr=%g is for a batch of %d, so it is scaled to %g.", rate, batch, scaled)
