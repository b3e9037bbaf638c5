"""The config of a detector's run. It imports nothing heavy, so that an error in it is quick."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ...runtime.outages import OUTAGE_SECONDS
from ...runtime.settings import AnyCase, OneOrMany, Settings, UserPaths
from ...train.settings import RunConfig
from ..networks.architecture import Architecture, NetworkName, architecture_for

BoxLossName = Literal["l1", "smooth_l1", "iou", "giou", "diou", "ciou", "eiou", "dfl"]


class PhotoSettings(Settings):
    train: Annotated[UserPaths, Field(min_length=1)]
    """One label file or a list, in the layout of WIDER FACE, RetinaFace or SCRFD."""
    images: UserPaths = Field(default_factory=list)
    """For each label file, the folder that its paths start from. By default `images` beside the file."""
    shares: Annotated[list[Annotated[float, Field(gt=0)]], OneOrMany] = Field(default_factory=list)
    """For each label file, how often it is drawn from. By default in proportion to its photos."""
    holdout: float = Field(default=0.03, ge=0, le=0.5)
    """The share of each file's photos that is kept from training and scored instead."""
    crop: int = Field(default=256, ge=64, le=2048, multiple_of=32)
    """The side of a training crop. The landmark CNN has its own."""
    least_face: float = Field(default=5, ge=1)
    """Faces that come out smaller in a crop, in pixels, are ignored."""
    cache_mb: float = Field(default=2048, ge=0)
    """MiB a rank for decoded photos. A WIDER FACE photo takes 3 to 4, and a crop shows up to four."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """Threads that make crops on each rank. By default 4 beside a GPU, and 1 where the CPU also trains."""
    max_broken: float = Field(default=0.01, ge=0, le=1)
    """Stop when more than this share of the samples had to be replaced because their photo is broken."""
    outage_seconds: float = Field(default=OUTAGE_SECONDS, ge=0)
    """How long to wait for storage that has gone away. The run then saves and exits with 75."""

    @model_validator(mode="after")
    def _one_for_each_file(self) -> Self:
        for key, values in ("images", self.images), ("shares", self.shares):
            if values and len(values) != len(self.train):
                raise ValueError(f"data.{key}: give one for each of the {len(self.train)} in data.train")
        return self


class NetworkSettings(Settings):
    name: Annotated[NetworkName, AnyCase] = "compact"
    """The default detector, FaceBoxes, or the landmark CNN that follows FaceBoxes."""
    init: str | None = None
    """Weights to start from: a run folder, a .safetensors file, or `default` for the shipped detector."""


class DetectorLossSettings(Settings):
    box: Annotated[BoxLossName, AnyCase] = "ciou"
    """The box loss. `dfl` adds the distribution focal loss to CIoU, and needs the compact network."""
    box_weight: float = Field(default=2.0, ge=0)
    """Its weight beside the loss on scores."""
    landmark_weight: float = Field(default=4.0, ge=0)
    """The weight of the landmarks' mean distance, as a share of the face's size."""
    fallback: int = Field(default=200, ge=0)
    """When CIoU doubles or is not finite, DIoU takes over for so many batches. 0 is never."""


class DetectorConfig(RunConfig):
    PRESETS = "detectors"
    HARMLESS = (
        *RunConfig.HARMLESS, "data.cache_mb", "data.threads", "data.max_broken", "data.outage_seconds",
        "model.init",
        "data.train", "data.images",  # the fingerprint decides about these two
    )  # fmt: skip
    BINDING = (*RunConfig.BINDING, "model", "loss.box", "data.holdout")

    IF_DATA_IS_SLOW = "Raise data.cache_mb until the photos fit, or data.threads."

    data: PhotoSettings
    model: NetworkSettings = NetworkSettings()
    loss: DetectorLossSettings = DetectorLossSettings()

    def outage_seconds(self) -> float:
        return self.data.outage_seconds

    @model_validator(mode="after")
    def _dfl_needs_its_head(self) -> Self:
        if self.loss.box == "dfl" and self.model.name != "compact":
            raise ValueError("loss.box=dfl needs model.name=compact. Choose another loss")
        return self

    def architecture(self) -> Architecture:
        return architecture_for(self.model.name, self.loss.box)
