"""Carries the class centres of an earlier run over to the same people in a run that starts from its model."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from partial_fc import PartialFC

from ..checkpoints import history
from ..checkpoints.checkpoint import NETWORK, Checkpoint, Damaged
from ..data.class_keys import NO_CLASS, ClassKeys
from ..data.dataset import Dataset
from ..models.files.metadata import parse_provenance
from ..models.files.paths import run_of
from ..models.files.weights import Stored
from ..runtime.errors import InputError
from ..runtime.run_files import CLASSES

log = logging.getLogger(__name__)


def keep_centers(head: PartialFC, dataset: Dataset, parent: Stored) -> np.ndarray:
    """Give this rank's classes the centres that they had in the run of `parent`, if that still has them.

    Return for each class of `dataset` whether it had one. It calls no collective.
    """
    none = np.zeros(dataset.num_classes, bool)
    if parent.foreign or not (run := run_of(parent.path)):
        return none
    try:
        if not (checkpoint := _checkpoint_of(parent, run)):
            log.warning("init.model: %s has no checkpoint of this model, and so no centres to keep.", run)
            return none
        if not checkpoint.manifest.classes:
            return none
        theirs = ClassKeys.read(run / CLASSES)
        if not theirs or theirs.fingerprint != checkpoint.manifest.fingerprint:
            text = "init.model: no centres are kept, since %s has no valid %s. Its own command writes that."
            log.warning(text, run, CLASSES)
            return none
        rows = ClassKeys.of(dataset).classes_in(theirs)
        checkpoint.copy_centers(rows[head.classes.start : head.classes.stop], head.weight.detach())
    except InputError as error:
        raise InputError(
            f"init.model: its centres cannot be kept: {str(error).rstrip('.')}. "
            "To start without them, set init.keep_centers=false."
        ) from error
    return rows != NO_CLASS


def _checkpoint_of(model: Stored, run: Path) -> Checkpoint | None:
    """Return the checkpoint in a model's run that holds exactly its weights."""
    with suppress(Damaged, ValueError, KeyError, TypeError):  # or the provenance is another tool's
        step = int(parse_provenance(model.provenance)["step"])
        checkpoint = Checkpoint.open_verified(history.folder_of(run, step))
        saved = checkpoint.read(NETWORK)
        if all(torch.equal(value, saved[name].to(value.dtype)) for name, value in model.state.items()):
            return checkpoint
    return None
