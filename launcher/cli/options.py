"""The arguments and options that several commands share."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...pipelines.data.photos.nesting import MAX_PERSON_DEPTH
from ...pipelines.runtime.hub import is_on_hub, local_model
from ..distributed.launch import one_rank_per_gpu
from .typer_app import App, PlainGroup

if TYPE_CHECKING:
    from ...pipelines.detect.training.config import DetectorConfig
    from ...pipelines.recognize.config import FaceConfig
    from ...pipelines.runtime.settings import Settings


def _schema(context: typer.Context) -> type[Settings]:
    from ...pipelines.detect.training.config import DetectorConfig
    from ...pipelines.recognize.config import FaceConfig

    return DetectorConfig if "detector" in context.command_path.split() else FaceConfig


def _presets(context: typer.Context) -> list[str]:
    from ...pipelines.runtime.config import presets

    return list(presets(_schema(context).PRESETS))


def _keys(context: typer.Context, incomplete: str) -> list[str]:
    from ...pipelines.runtime.config import fields

    keys = [f"{key}=" for key, _ in fields(_schema(context)) if key.startswith(incomplete)]
    return [*keys, f"{keys[0]}..."] if len(keys) == 1 else keys  # a shell puts a space after a lone choice


def presets_and_keys(context: typer.Context, incomplete: str) -> list[str]:
    return [*_presets(context), *_keys(context, incomplete)]


def _count_ranks(context: typer.Context, value: object) -> int | None:
    if value is None:
        return None
    if str(value).lower() == "auto":
        # `submit` parses the command that it queues, whose GPUs are on other nodes.
        return 1 if context.find_root().invoked_subcommand == "submit" else one_rank_per_gpu()
    with suppress(ValueError):
        if (count := int(str(value))) >= 1:
            return count
    raise typer.BadParameter(f"{value!r} is not valid. Give a number from 1 up, or auto.")


def downloaded(context: typer.Context, model: Path | None) -> Path | None:
    """Replace a hub address by its file in the cache, except while the shell completes a command."""
    return local_model(model) if model and is_on_hub(model) and not context.resilient_parsing else model


def nproc_option(default: str = "") -> Any:
    text = f"The number of processes (ranks) to start on this machine. `auto` is one per GPU. {default}"
    return typer.Option(parser=lambda text: text, callback=_count_ranks, metavar="N|auto", help=text.strip())


Config = Annotated[str, typer.Argument(help="A preset's name or a YAML file.", autocompletion=_presets)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Config overrides, such as train.lr=0.05.", autocompletion=_keys
    ),
]
MODEL_HELP = "A run folder, a .safetensors, .pt or .onnx file, or hf://OWNER/REPO/FILE."
Model = Annotated[Path, typer.Argument(help=MODEL_HELP, callback=downloaded)]
Nproc = Annotated[int, nproc_option()]
Images = Annotated[
    Path | None, typer.Option("--images", help="The folder or set that a list's paths start from.")
]
PersonDepth = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=MAX_PERSON_DEPTH,
        help="How many folders of a path name the identity: 2 for family/person/1.jpg. By default 1.",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what svface could not make again.")]
AsJsonLines = Annotated[bool, typer.Option("--json", help="Print one JSON object per photo.")]


def new_app(description: str, group: type[PlainGroup] = PlainGroup) -> typer.Typer:
    return App(
        cls=group,
        help=description,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def detector_config(source: str, overrides: list[str] | None) -> DetectorConfig:
    from ...pipelines.detect.training.config import DetectorConfig
    from ...pipelines.runtime.config import load_config

    return load_config(DetectorConfig, source, overrides or [])


def face_config(source: str, overrides: list[str] | None) -> FaceConfig:
    from ...pipelines.recognize.config import FaceConfig
    from ...pipelines.runtime.config import load_config

    return load_config(FaceConfig, source, overrides or [])
