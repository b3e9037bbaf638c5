"""The options of the commands that run a trained network."""

from typing import Annotated, Literal

import typer

Precision = Annotated[
    Literal["float32", "float16", "bfloat16"],
    typer.Option(help="The type that networks compute in. Half precision is for speed on a GPU."),
]
