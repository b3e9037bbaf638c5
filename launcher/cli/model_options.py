"""The options of the commands that run a trained network."""

from typing import Annotated, Literal

import typer

Precision = Annotated[
    Literal["float32", "float16", "bfloat16"],
    typer.Option(help="The type that networks compute in. Half precision is for speed on a GPU."),
]
Mean = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B",
        help="The model takes (x - mean) / std, for x from 0 to 255. One number serves all channels.",
    ),
]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="The divisor in that scaling.")]
Bgr = Annotated[bool | None, typer.Option("--bgr", help="The model takes its channels as B, G, R.")]
