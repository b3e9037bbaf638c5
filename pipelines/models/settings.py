"""The `model` section of a config. Every model file stores a copy of it."""

from difflib import get_close_matches
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from ..runtime.settings import Settings
from .preprocessing import PerChannel, Preprocessing, per_channel, positive_per_channel
from .registry import NETWORKS


class ModelSettings(Settings):
    name: str = "r50"
    """One of arcface_torch's names (r50, mbf, vit_t ...), attention56, attention_irse, small or tiny."""
    dim: int = Field(default=512, ge=2, le=16384)
    """The dimension of an embedding (arcface_torch's `embedding_size`)."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout probability before the last linear layer."""
    side: int = Field(default=112, ge=16, le=1024)
    """The input size: the side of the square input image, in pixels. Crops of another size are resized."""
    mean: Annotated[PerChannel, BeforeValidator(per_channel)] = 127.5
    """Input normalisation: the network gets (x - mean) / std for x from 0 to 255. One number, or R,G,B."""
    std: Annotated[PerChannel, BeforeValidator(positive_per_channel)] = 127.5
    """The divisor in that normalisation. One number above 0, or three as R,G,B."""
    bgr: bool = False
    """The network takes its channels in the order B, G, R. `mean` and `std` stay in the order R, G, B."""

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.mean, self.std, self.bgr)

    @field_validator("name")
    @classmethod
    def _registered(cls, name: str) -> str:
        if name not in NETWORKS:
            nearest = get_close_matches(name.lower(), NETWORKS, n=1, cutoff=0.4)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise ValueError(f"there is no network {name!r}.{hint} The networks are {', '.join(NETWORKS)}")
        return name
