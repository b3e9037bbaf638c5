"""The config of a detector's run. It imports nothing heavy, so that errors are reported quickly."""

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
    """For each label file, its sampling weight. By default, files are weighted by their numbers of photos."""
    holdout: float = Field(default=0.03, ge=0, le=0.5)
    """The share of each file's photos that is held out from training for validation."""
    crop: int = Field(default=256, ge=64, le=2048, multiple_of=32)
    """The side of a training crop, in pixels. The landmark CNN has a fixed input size instead."""
    least_face: float = Field(default=5, ge=1)
    """The minimum face size in a crop, in pixels. Smaller faces are ignored."""
    occluded: float = Field(default=0, ge=0, le=1)
    """The probability that a face gets a synthetic mask, sunglasses or another object drawn over it. Only
    faces with landmarks and at least 20 pixels in the crop do."""
    tight: float = Field(default=0, ge=0, le=1)
    """The probability that a photo is cut down to one face, which fills or overflows the picture."""
    rotated: float = Field(default=0, ge=0, lt=1)
    """The share of those tight portraits that are rotated by 90, 180 or 270 degrees and count as
    background. This teaches the detector to score the upright orientation highest."""
    cache_mb: float = Field(default=2048, ge=0)
    """The cache of decoded photos, in MiB per rank. A WIDER FACE photo takes 3 to 4 MiB, and a crop shows
    up to four photos."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """Data loading threads per rank. The default is 4 with a GPU, and 1 where the CPU also trains."""
    max_broken: float = Field(default=0.01, ge=0, le=1)
    """Stop when more than this share of the samples had to be replaced because their photo is corrupt."""
    outage_seconds: float = Field(default=OUTAGE_SECONDS, ge=0)
    """How long to wait for storage that has gone away. The run then saves and exits with 75."""

    @model_validator(mode="after")
    def _one_for_each_file(self) -> Self:
        for key, values in ("images", self.images), ("shares", self.shares):
            if values and len(values) != len(self.train):
                raise ValueError(f"data.{key}: give one for each of the {len(self.train)} in data.train")
        return self


class DetectorNetworkSettings(Settings):
    name: Annotated[NetworkName, AnyCase] = "compact"
    """The default detector, FaceBoxes, or the landmark CNN that follows FaceBoxes."""
    init: str | None = None
    """Pretrained weights to fine-tune: a run folder, a .safetensors file, or `default` (shipped)."""


class DetectorLossSettings(Settings):
    box: Annotated[BoxLossName, AnyCase] = "ciou"
    """The box loss. `dfl` adds the distribution focal loss to CIoU, and needs the compact network."""
    box_weight: float = Field(default=2.0, ge=0)
    """The weight of the box loss, relative to the classification loss."""
    landmark_weight: float = Field(default=4.0, ge=0)
    """The weight of the landmark loss, which is the mean distance normalised by the face's size."""
    fallback: int = Field(default=200, ge=0)
    """When the CIoU loss doubles or is not finite, DIoU replaces it for this many batches. 0 is off."""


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
    model: DetectorNetworkSettings = DetectorNetworkSettings()
    loss: DetectorLossSettings = DetectorLossSettings()

    @model_validator(mode="after")
    def _dfl_needs_its_head(self) -> Self:
        if self.loss.box == "dfl" and self.model.name != "compact":
            raise ValueError("loss.box=dfl needs model.name=compact. Choose another loss")
        return self

    def architecture(self) -> Architecture:
        return architecture_for(self.model.name, self.loss.box)
