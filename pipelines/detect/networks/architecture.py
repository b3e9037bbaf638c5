"""Which network a detector has. It imports nothing heavy."""

from typing import Literal

from pydantic import Field

from ...runtime.settings import Settings

DFL_BINS = 9
MEAN, STD = 127.5, 128.0
STRIDES = 8, 16, 32
SURE_SCORE = 0.87  # the compact network's `Proposer.sure_score`


NetworkName = Literal["compact", "faceboxes", "landmarks"]


class Architecture(Settings):
    """A detector network's kind and shape, which every detector file stores."""

    name: NetworkName
    bins: int = Field(default=0, ge=0, le=64)


def architecture_for(network: NetworkName, box_loss: str) -> Architecture:
    """Return the architecture for a box loss: the distribution focal loss needs bins for each side."""
    return Architecture(name=network, bins=DFL_BINS if box_loss == "dfl" else 0)
