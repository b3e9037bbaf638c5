"""The `model` section of a config. Every model file stores a copy of it."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ..runtime.settings import Options, Settings, is_import_path
from .preprocessing import PerChannel, Preprocessing, per_channel, positive_per_channel
from .registry import NETWORKS, is_known, registered_backbones

STORED = {"stored": True}

Mean = Annotated[PerChannel, BeforeValidator(per_channel)]
Std = Annotated[PerChannel, BeforeValidator(positive_per_channel)]


class ModelSettings(Settings):
    name: str = "r50"
    """The [backbone](networks.md): r50, mbf, vit_t, ir101 ..., `timm:NAME` or `package.module:factory`."""
    dim: int = Field(default=512, ge=2, le=16384)
    """The dimension of an embedding (arcface_torch's `embedding_size`)."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout probability before the last linear layer."""
    side: int = Field(default=112, ge=16, le=1024)
    """The side of the square input image, in pixels. Crops of another size are resized."""
    mean: Mean = 127.5
    """Input normalisation: the network gets (x - mean) / std for x from 0 to 255. One number, or R,G,B."""
    std: Std = 127.5
    """The divisor in that normalisation. One number above 0, or three as R,G,B."""
    bgr: bool = False
    """The network takes its channels in the order B, G, R. `mean` and `std` stay in the order R, G, B."""
    options: Options = Field(default_factory=dict)
    """Keywords for timm or for your own factory, each as `model.options.KEY`, such as timm's `pretrained`."""

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.mean, self.std, self.bgr)

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """Parse a model file's settings, whose network may be unknown to this process."""
        return cls.model_validate(values, context=STORED)

    def __hash__(self) -> int:
        return hash((self.name, self.dim, self.side))  # `options` is a dict

    @field_validator("name")
    @classmethod
    def _can_be_built(cls, name: str, info: ValidationInfo) -> str:
        if is_known(name) or is_import_path(name) or info.context == STORED:
            return name
        names = [*NETWORKS, *registered_backbones()]
        nearest = get_close_matches(name.lower(), names, n=1, cutoff=0.4) if ":" not in name else []
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise ValueError(
            f"there is no network {name!r}.{hint} The networks are {', '.join(names)}, timm:NAME and "
            "package.module:factory"
        )

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        for key in self.options:
            if key in ("dim", "side", "dropout"):
                raise ValueError(f"model.options.{key}: is a key of its own. Set model.{key}")
            if self.name in NETWORKS:
                remedy = (
                    "Set init.model to a file of pretrained weights" if key == "pretrained" else "Remove it"
                )
                raise ValueError(f"model.options.{key}: the built-in {self.name} takes no options. {remedy}")
        return self
