"""The options of the commands that run a trained network."""

from typing import Annotated, Literal

import typer

Precision = Annotated[
    Literal["float32", "float16", "bfloat16"],
    typer.Option(help="The dtype of inference. float16 and bfloat16 are mixed precision, for a GPU."),
]
Mean = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B",
        help="The model takes (x - mean) / std, for x from 0 to 255. One number serves all channels.",
    ),
]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="The divisor in that normalisation.")]
Bgr = Annotated[bool | None, typer.Option("--bgr/--rgb", help="The channel order that the model takes.")]
