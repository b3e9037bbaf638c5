"""Saving a backbone with its settings as safetensors, and reading one from any supported source."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ...runtime.errors import InputError, explained_read
from ...runtime.files import Check, atomic
from ...runtime.permissions import Sources
from ...runtime.run_files import CHECKPOINTS, MODEL_FILE, ONNX_FILE
from ...runtime.settings import is_import_path
from ..factories import build_backbone
from ..preprocessing import Overrides
from ..registry import NETWORKS, is_known
from ..settings import ModelSettings
from . import torch_files
from .metadata import (
    PROVENANCE_KEY,
    VERSION_KEY,
    describe,
    earlier_guess,
    imported_from,
    noting_guess,
    read_settings,
    refuse_detector,
    trained_in,
)
from .model_input import resolve_preprocessing
from .paths import require_model

log = logging.getLogger(__name__)

ALLOW_IMPORT = "SVFACE_ALLOW_IMPORT"


class Stored(NamedTuple):
    path: Path
    state: dict[str, Tensor]
    settings: ModelSettings
    provenance: str
    foreign: str = ""
    """The other trainer whose file this seems to be. The preprocessing in `settings` is then a guess."""
    unused: Sequence[str] = ()
    """The file's other tensors, such as a classifier's."""

    @property
    def file(self) -> Path:
        """The file that holds its weights, also in a checkpoint."""
        if not self.path.is_dir():
            return self.path
        from ...checkpoints.checkpoint import NETWORK

        return self.path / f"{NETWORK}.safetensors"

    def settled(self, overrides: Overrides) -> "Stored":
        """Apply the user's preprocessing overrides, and log what was assumed."""
        if self.foreign == torch_files.EITHER_ORDER and overrides.bgr is None:
            raise InputError(
                f"{self.path}: is saved as {self.foreign} would save it, and the wrong channel order gives "
                "wrong embeddings. Give --rgb or --bgr; in Python bgr=, and for a teacher distill.bgr."
            )
        if self.unused:
            others = ", ".join(self.unused[:5]) + ", ..." * (len(self.unused) > 5)
            log.info("%s: took the %s in it, and left out %s.", self.path, self.settings.name, others)
        guess = f"it is saved as {self.foreign} saves its networks, which take that" if self.foreign else ""
        guess = guess or earlier_guess(self.provenance)
        used = resolve_preprocessing(self.path, self.settings.preprocessing, guess, overrides)
        provenance = noting_guess(self.provenance, bool(guess) and not overrides.settles_scaling)
        return self._replace(settings=self.settings.model_copy(update=vars(used)), provenance=provenance)

    def network(self) -> nn.Module:
        self._require_allowed()
        try:
            return inference_copy(self.state, self.settings)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        except RuntimeError as error:
            name = self.settings.name
            remedy = (
                "Export the model again from its run" if name in NETWORKS else "Its code may have changed"
            )
            raise InputError(
                f"{self.path}: its weights do not fit the network that it names, {name} with "
                f"dim {self.settings.dim} and side {self.settings.side}. {remedy}."
            ) from error

    def _require_allowed(self) -> None:
        """Refuse a network that the file names and this process does not know.

        Importing a module runs it, so a file alone must not be able to choose one.
        """
        name, allowed = self.settings.name, os.environ.get(ALLOW_IMPORT, "").replace(",", " ").split()
        if is_known(name) or (is_import_path(name) and name in allowed):
            return
        onnx = self.path.parent / ONNX_FILE
        instead = f"Use {onnx if self.path.name == MODEL_FILE and onnx.exists() else 'its ONNX file'}"
        if is_import_path(name):
            raise InputError(
                f"{self.path}: its network is built by {name}, and svface imports no code that a model file "
                f"names. {instead}, which needs no code. If you trust that code, set {ALLOW_IMPORT}={name}."
            )
        raise InputError(
            f"{self.path}: there is no network {name!r} in this process. {instead}, or call "
            "svface.register_backbone with that name, and then svface.export or svface.Recognizer. "
            "If it is a built-in network, upgrade svface."
        )


def save_model(
    backbone: nn.Module,
    settings: ModelSettings,
    path: Path,
    provenance: str = "",
    check: Check | None = None,
    sources: Sources = (),
) -> None:
    state = {
        key: (value.float() if value.is_floating_point() else value).cpu().contiguous().clone()
        for key, value in backbone.state_dict().items()
    }
    with atomic(path, sources, check) as draft:
        draft.write_bytes(safetensors.torch.save(state, describe(settings, provenance)))


def read_model(path: Path) -> Stored:
    with explained_read(path, "Check the path and its access."):
        path = locate_weights(path)
        return _read_checkpoint(path) if path.is_dir() else _read_file(path)


def locate_weights(path: Path) -> Path:
    """Return the file or the checkpoint that holds a model's newest weights."""
    with explained_read(path, "Check the path and its access."):
        if (path / MODEL_FILE).exists():
            return path / MODEL_FILE
        if (path / "model.pt").exists() and not (path / CHECKPOINTS).exists():
            return path / "model.pt"
        if not path.is_dir():
            return path
        from ...checkpoints.history import checkpoint_in  # a finished model needs none of the training code

        return checkpoint_in(path).folder


def inference_copy(state: Mapping[str, Tensor], settings: ModelSettings) -> nn.Module:
    """Return a float32 network on the CPU, in evaluation mode, that shares nothing with the one in training.

    Building it anew leaves the engine's hooks and precision behind. It draws no random number from the run.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        backbone = build_backbone(settings)
    backbone.load_state_dict(state)
    return backbone.eval()


def _read_file(path: Path) -> Stored:
    require_model(path)
    if path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path}: is ONNX already. Give its run folder or its {MODEL_FILE}, or add --precision. To "
            "record its --mean and --std in it, give them to `svface eval verify --store-thresholds`."
        )
    if path.name.lower().endswith(torch_files.SUFFIXES):
        return _foreign(torch_files.read_pickled_data(path), path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        refuse_detector(metadata, path)
        if VERSION_KEY not in metadata:
            return _foreign(safetensors.torch.load_file(path), path)
        settings = read_settings(metadata, path)
        return Stored(path, safetensors.torch.load_file(path), settings, metadata.get(PROVENANCE_KEY, ""))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: cannot be read as a safetensors model ({error}). "
            f"Give a run folder or a whole copy of its {MODEL_FILE}. "
            f"A torch file's name must end in {', '.join(torch_files.SUFFIXES)}."
        ) from error


def _foreign(contents: Any, path: Path) -> Stored:
    state, settings, unused, trainer = torch_files.find_backbone(contents, path)
    return Stored(path, state, settings, imported_from(path, trainer), trainer, unused)


def _read_checkpoint(folder: Path) -> Stored:
    from ...checkpoints.checkpoint import NETWORK, Checkpoint

    found = Checkpoint.open(folder)
    settings = ModelSettings.stored(found.manifest.config["model"])
    return Stored(folder, found.read(NETWORK), settings, trained_in(found))
