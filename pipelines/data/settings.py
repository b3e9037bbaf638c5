"""The `data` section of a config. It imports nothing heavy, so that a config error is quick."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..runtime.files import expand_user
from ..runtime.outages import OUTAGE_SECONDS
from ..runtime.settings import OneOrMany, Settings, UserPath, UserPaths
from .photos.nesting import MAX_PERSON_DEPTH

Share = Annotated[float, Field(ge=0, le=1)]


def has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def exclusion_entry(entry: Any) -> Any:
    """Return an entry of `data.exclude` as an identity in text, or as the absolute path of a list."""
    if isinstance(entry, Path) or (isinstance(entry, str) and ("/" in entry or entry.endswith(".txt"))):
        return str(expand_user(entry).absolute())
    return str(entry) if type(entry) is int else entry


class AugmentSettings(Settings):
    flip: Share = 0.5
    """The probability of a left-right mirror image."""
    crop: float = Field(default=1.0, gt=0, le=1)
    """Show a random window of the face, down to this share of its side, resized back. 1 is off."""
    blackout: Share = 0.0
    """The probability that all is black outside a random box, which keeps 20% to 100% of the area."""
    low_resolution: Share = 0.0
    """The probability of shrinking the image to 20% to 100% of its side and enlarging it again."""
    blur: Share = 0.0
    """The probability of a Gaussian blur, whose sigma is 0.5% to 2.5% of the side."""
    jitter: Share = 1.0
    """The probability that `brightness`, `contrast` and `saturation` apply."""
    brightness: Share = 0.0
    """Scale the brightness by a random factor within 1 ± this."""
    contrast: Share = 0.0
    """Scale the distance from mid-grey by a random factor within 1 ± this."""
    saturation: Share = 0.0
    """Scale the colourfulness by a random factor within 1 ± this."""
    erase: Share = 0.0
    """The probability of one grey rectangle, each side of it 15% to 50% of the image's."""

    @property
    def degrades(self) -> bool:
        return bool(self.blackout or self.low_resolution or self.blur)

    @property
    def changes_colour(self) -> bool:
        return bool(self.brightness or self.contrast or self.saturation)


class DataSettings(Settings):
    train: UserPaths
    """One training set or several: RecordIO, plain tars, one folder per identity, or a list of paths."""
    shares: Annotated[list[Annotated[float, Field(gt=0, le=1e12)]], OneOrMany] = Field(default_factory=list)
    """A weight for each set of `data.train`, which gives its [share of the samples](data.md#weighing-sets).
    By default all images are shown equally often."""
    images: UserPath | None = None
    """The folder that the paths of a list in `train` start from. By default the list's own."""
    person_depth: int | None = Field(default=None, ge=1, le=MAX_PERSON_DEPTH)
    """How many folders of a path name the identity: 2 for family/person/1.jpg. By default 1, if that fits."""
    same_names: Literal["join", "separate"] | None = None
    """Whether one name in several sets is one person or several. It must be set where that occurs."""
    val: UserPaths = Field(default_factory=list)
    """Verification sets to score during the run: .bin files, or pair lists beside their images."""
    exclude: Annotated[list[Annotated[str, BeforeValidator(exclusion_entry)]], OneOrMany] = Field(
        default_factory=list
    )
    """Identities to leave out: names, RecordIO labels, text files of them, or folders of people."""
    loader: Literal["dali", "torch"] = Field(default_factory=lambda: "dali" if has_dali() else "torch")
    """Who decodes and augments: DALI wherever it is installed, or OpenCV on the CPU."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """Decoding threads on each rank. By default 4 beside a GPU, and 1 where the CPU also trains."""
    stage: Literal["auto"] | UserPath | None = None
    """A folder on each node's own disk to [copy the training sets to](data.md#slow-storage), or `auto`."""
    max_broken: Share = 0.01
    """Stop when more than this share of the samples were corrupt."""
    outage_seconds: float = Field(default=OUTAGE_SECONDS, ge=0)
    """How long to wait for the storage of the data or of `out`. The run then saves and exits with 75."""
    augment: AugmentSettings = AugmentSettings()
    """Random changes to each training image."""
