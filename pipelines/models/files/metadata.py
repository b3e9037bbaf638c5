"""A model file's metadata. Safetensors and ONNX files carry the same text keys."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ... import __version__
from ...runtime.checksum import sha256_of
from ...runtime.errors import InputError
from ...runtime.stored import refuse_newer
from ..preprocessing import as_text, rgb
from ..settings import ModelSettings

if TYPE_CHECKING:
    from ...checkpoints.checkpoint import Checkpoint

VERSION_KEY, PROVENANCE_KEY = "svface_format", "provenance"
DETECTOR_VERSION_KEY = "svface_detector_format"
CURVES_TITLE = "svface detector eval"  # marks a chart as written by svface
VERSION = 1
SPACES_KEY = "spaces"  # in the provenance: the signatures of the models whose embedding space this one has
WEIGHTS_KEY = "weights"  # in the provenance: the digest of the weights as their run saved them
PRECISION_KEY = "precision"  # in the provenance of a float16 or int8 file
ASSUMED_KEY = "preprocessing_assumed"  # in the provenance of an export whose source did not state it
TEACHER_SPACES = "teacher/spaces"  # the same, in a checkpoint
RECIPE_KEYS = "seed", "loss", "head", "train"


def describe(settings: ModelSettings, provenance: str = "") -> dict[str, str]:
    """Return the metadata of a model's safetensors file."""
    order, mean, std = "BGR" if settings.bgr else "RGB", as_text(settings.mean), as_text(settings.std)
    legend = "; three numbers are for R, G, B" * ("," in mean + std)
    legend += "; assumed" * bool(earlier_guess(provenance))
    return {
        VERSION_KEY: str(VERSION),
        "svface_version": __version__,
        "preprocessing": f"{order}, NCHW, float32, (x - {mean}) / {std}{legend}",
        **{key: str(value) for key, value in settings.model_dump(exclude={"options"}).items()},
        **({"options": json.dumps(settings.options)} if settings.options else {}),
        # A release that knows no `bgr` refuses three means, so it cannot misread the file.
        "mean": as_text(rgb(settings.mean)) if settings.bgr else mean,
        "std": std,
        **({PROVENANCE_KEY: provenance} if provenance else {}),
    }


def describe_onnx(settings: ModelSettings, provenance: str = "") -> dict[str, str]:
    """Return the metadata of a model's ONNX file, which gets passed on and so has no options with text."""
    return describe(settings.model_copy(update={"options": _without_text(settings.options)}), provenance)


def _without_text(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the user's own code without those that could be a path."""

    def has_text(value: object) -> bool:
        return not isinstance(value, dict) and '"' in json.dumps(value, default=str)

    return {
        key: _without_text(value) if isinstance(value, dict) else value
        for key, value in options.items()
        if not has_text(value)
    }


def trained_in(checkpoint: Checkpoint) -> str:
    """Return a model's provenance as JSON. Models get shared, so it holds no path and no person's name."""
    from ...checkpoints.checkpoint import NETWORK, SHARED  # a finished model needs no training code
    from .digest import weights_digest

    run, distill = checkpoint.manifest, checkpoint.manifest.config.get("distill", {})
    student, recipe = {}, {key: run.config.get(key) for key in RECIPE_KEYS}
    if options := (loss := run.config.get("loss", {})).get("options"):
        recipe["loss"] = loss | {"options": _without_text(options)}
    if distill.get("teacher"):
        spaces = checkpoint.read(SHARED).get(TEACHER_SPACES)
        student = {
            "distill": {key: distill[key] for key in ("weight", "alone")},
            SPACES_KEY: [] if spaces is None else spaces.double().round(decimals=5).tolist(),
        }
    lineage = run.progress.model_dump(include={"parent", "teacher", "sets"})
    return json.dumps({
        "step": run.progress.step,
        "samples": run.progress.samples,
        "identities": run.classes,
        "data_fingerprint": run.fingerprint,
        "from_scratch": not (run.progress.inherited or student),
        "pretrained": run.progress.inherited,
        WEIGHTS_KEY: weights_digest(checkpoint.file(NETWORK)),
        **{key: value for key, value in lineage.items() if value},
        "val": run.progress.val,
        **recipe,
        **student,
    })  # fmt: skip


def imported_from(path: Path, trainer: str) -> str:
    return json.dumps({"imported": trainer, "sha256": sha256_of(path)})


def earlier_guess(provenance: str) -> str:
    """Return why a file's preprocessing is only assumed, to follow "because", or "" if it is known."""
    return "its export assumed that" * bool(parse_provenance(provenance).get(ASSUMED_KEY))


def noting_guess(provenance: str, is_guess: bool) -> str:
    """Return the provenance with or without the mark of an assumed preprocessing."""
    if is_guess == bool(earlier_guess(provenance)):
        return provenance
    known = {key: value for key, value in parse_provenance(provenance).items() if key != ASSUMED_KEY}
    return json.dumps(known | ({ASSUMED_KEY: True} if is_guess else {}))


def parse_provenance(provenance: str) -> dict[str, Any]:
    """Return a provenance's fields, or none if it is empty or another tool's text."""
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(provenance))
    return {}


def refuse_detector(metadata: Mapping[str, str], path: Path) -> None:
    if DETECTOR_VERSION_KEY in metadata:
        raise InputError(f"{path}: is a face detector, and embeds no faces. Give a recognition model.")


def read_settings(metadata: Mapping[str, str], path: Path) -> ModelSettings:
    version = metadata.get(VERSION_KEY, "")
    if not version.isdecimal():
        raise InputError(
            f"{path}: does not say which network it holds, so it is not a model that svface wrote. "
            "Give a run folder, its model.safetensors, or a file from `svface export`."
        )
    refuse_newer(path, "model", version, VERSION)
    stated: dict[str, object] = {"bgr": "False", **metadata}  # earlier files lack it
    with suppress(ValueError, RecursionError):  # the text is then refused below
        stated["options"] = json.loads(metadata.get("options", "{}"))
    try:
        return ModelSettings.stored({key: stated.get(key) for key in ModelSettings.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path}: its setting {next(iter(problem['loc']), 'options')} is unusable ({problem['msg']}). "
            "Upgrade svface, or export the model again."
        ) from error
