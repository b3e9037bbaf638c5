"""What a model file says about itself. Safetensors and ONNX files carry the same text keys."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from ..backbones.settings import ModelSettings
from ..runtime.errors import InputError

VERSION_KEY = "svface_format"
VERSION = 1


def describe(settings: ModelSettings) -> dict[str, str]:
    return {
        VERSION_KEY: str(VERSION),
        "preprocessing": f"RGB, NCHW, float32, (x - {settings.mean}) / {settings.std}",
        **{key: str(value) for key, value in settings.model_dump().items()},
    }


def read_settings(metadata: Mapping[str, str], path: Path) -> ModelSettings:
    version = metadata.get(VERSION_KEY, "")
    if not version.isdecimal():
        raise InputError(
            f"{path}: does not say which network it holds, so it is not a model that svface wrote. "
            "Give a run folder, its model.safetensors, or a file from `svface export`."
        )
    if int(version) > VERSION:
        raise InputError(
            f"{path}: has model format {version}, and this svface reads up to {VERSION}. Upgrade svface."
        )
    try:
        return ModelSettings.model_validate({key: metadata.get(key) for key in ModelSettings.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path}: its setting {problem['loc'][0]} is unusable ({problem['msg']}). "
            "Upgrade svface, or export the model again."
        ) from error
