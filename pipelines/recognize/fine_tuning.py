"""Fine-tuning: starting a run from a pretrained backbone, and placing the centres of new identities."""

import logging

import numpy as np
import torch
import torch.nn.functional as F

from partial_fc import PartialFC

from ..data.dataset import Dataset
from ..data.record_images import dataset_images
from ..inference.embedder import Embedder
from ..inference.extraction import Extractor
from ..models.files.session import is_onnx
from ..models.files.torch_files import EITHER_ORDER, fits
from ..models.files.weights import Stored, read_model
from ..models.preprocessing import as_text
from ..models.settings import ModelSettings
from ..runtime.blocks import ranges
from ..runtime.config import dotted
from ..runtime.errors import InputError
from ..runtime.outages import Patience
from ..runtime.progress import progress
from .config import FaceConfig

log = logging.getLogger(__name__)

IMAGES_PER_CENTER = 16
PREPROCESSING = "mean", "std", "bgr"


def read_backbone(config: FaceConfig) -> Stored:
    """Read the model of `init.model`, and refuse one that is not the config's network."""
    assert config.init.model
    if is_onnx(config.init.model):
        raise InputError(
            f"init.model: {config.init.model} is ONNX, which cannot be trained. Give the weights that it was "
            "exported from: a run of svface, or a torch file of one of arcface_torch's networks."
        )
    try:
        stored = read_model(config.init.model)
    except InputError as error:
        raise InputError(f"init.model: {error}") from error
    if stored.foreign:
        _require_stated_preprocessing(stored, config.model)
        used = config.model.preprocessing
        text = "%s does not state its preprocessing. It gets %s, as model.mean, model.std and model.bgr say."
        log.warning(text, stored.path, used)
        stored = stored._replace(settings=stored.settings.model_copy(update=vars(used)))
    require_same_network(stored, config.model, "init.model")
    return stored._replace(settings=config.model)  # so the name that gets imported is the user's own


def _require_stated_preprocessing(stored: Stored, settings: ModelSettings) -> None:
    """Refuse to give another trainer's network a default preprocessing that is not that trainer's."""
    if stored.foreign == EITHER_ORDER and "bgr" not in settings.model_fields_set:
        raise InputError(
            f"init.model: {stored.path} is saved as {stored.foreign} would save it. "
            "Set model.bgr=false or model.bgr=true."
        )
    theirs = stored.settings.preprocessing
    unset = (key for key in PREPROCESSING if key not in settings.model_fields_set)
    if keys := [key for key in unset if getattr(theirs, key) != getattr(settings, key)]:
        values = " ".join(f"model.{key}={as_text(getattr(theirs, key)).lower()}" for key in keys)
        raise InputError(
            f"init.model: {stored.path} is saved as {stored.foreign} saves its networks, which take "
            f"{theirs}. Set {values}, or other values if this one was trained with others."
        )


def require_same_network(stored: Stored, settings: ModelSettings, key: str) -> None:
    """Refuse stored weights of another network than the config's.

    Names may differ where the layers do not, as among the transformers' training variants.
    """
    theirs, ours = stored.settings.model_dump(), settings.model_dump()
    differing = [name for name in ("name", "dim", "side", *PREPROCESSING) if theirs[name] != ours[name]]
    keys = [f"model.{name}={as_text(theirs[name])}" for name in differing]
    their_options, our_options = dotted(theirs["options"]), dotted(ours["options"])
    options = {
        f"model.options.{name}": their_options.get(name, "(not set)")
        for name in their_options | our_options
        if name != "pretrained" and their_options.get(name) != our_options.get(name)
    }
    keys += [f"{name}={value}" for name, value in options.items()]
    if differing in ([], ["name"]) and fits(stored.state, settings):
        if options:
            log.warning("%s: %s was trained with %s. Its weights fit.", key, stored.path, " ".join(keys))
    elif keys:
        cause = (
            "has other preprocessing" if differing and differing[0] in PREPROCESSING else "is another network"
        )
        raise InputError(f"{key}: {stored.path} {cause} than this run's. Set {' '.join(keys)}.")
    else:
        raise InputError(
            f"{key}: the weights in {stored.path} do not fit {settings.name}. Did its code change?"
        )


def center_on_means(
    head: PartialFC, dataset: Dataset, is_new: np.ndarray, embedder: Embedder, show: bool, patience: Patience
) -> None:
    """Point each new class centre of this rank at the mean embedding of its images, keeping its L2 norm."""
    indices, rows = dataset.some_of_each(head.classes, IMAGES_PER_CENTER), head.weight.detach()
    norms, seen = rows.norm(dim=1), torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
    labels = dataset.labels()[indices]
    indices, labels = indices[is_new[labels]], labels[is_new[labels]]
    images = dataset_images(dataset, patience).take(indices)
    blocks = ranges(len(indices), embedder.batch)
    with progress("Initialising the class centres", len(indices), show=show) as advance:
        for block, found in zip(
            blocks, Extractor(embedder, flip=False).blocks(images, blocks, advance), strict=True
        ):
            if not (is_sound := found["facts"]["reason"] == b"").any():  # training counts and names the rest
                continue
            embeddings = torch.from_numpy(embedder.unit(found["raw"][is_sound])).to(rows.device)
            classes = torch.tensor(labels[block][is_sound], dtype=torch.int64, device=rows.device)
            own, places = (classes - head.classes.start).unique(False, True)
            # A product and not index_add_, whose order of summing varies on a GPU.
            sums = F.one_hot(places).T.to(embeddings.dtype) @ embeddings
            rows[own], seen[own] = (rows[own] * seen[own, None] + sums).to(rows.dtype), True
    rows.mul_((norms / rows.norm(dim=1).clamp_min(1e-12))[:, None])
