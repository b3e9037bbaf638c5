"""The `train` keys that change a step's speed and memory, and its result only by rounding."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..runtime.settings import AnyCase, Settings


class EngineSettings(Settings):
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
