"""arcface_torch's checkpoint_gpu_N.pt files, read as a checkpoint that loads at any world size."""

import itertools
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.checkpoint import NETWORK, OPTIMIZER, SHARED, Checkpoint, Manifest, Progress, TaskState
from ..data.dataset import Dataset
from ..models.factories import build_backbone
from ..models.files.torch_files import read_pickled_data
from ..models.files.weights import read_model
from ..runtime.errors import InputError
from ..train.engine.deepspeed_engine import MOMENTS
from .config import FaceConfig
from .fine_tuning import require_same_network

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 1 << 16


class ArcfaceRun(Checkpoint):
    """An arcface_torch run to resume from.

    Training resumes after the completed epochs, whatever batch size arcface_torch used.
    """

    def __init__(self, config: FaceConfig, dataset: Dataset) -> None:
        assert config.init.checkpoints
        self._folder, self._config = config.init.checkpoints, config
        paths = _rank_files(self._folder)
        backbone = read_model(paths[0])
        require_same_network(backbone, config.model, "init.checkpoints")
        files = [read_pickled_data(path) for path in paths]
        try:
            self._require_one_save(files)
            self._shards = [self._head_tables(file) for file in files]
            moments, epochs = self._backbone_moments(files[0]), int(files[0]["epoch"])
        except (KeyError, TypeError, IndexError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self._folder}: its files are not as arcface_torch's train_v2.py writes them ({error!r}). "
                "To start from the backbone alone, set init.model instead."
            ) from error
        self._rows = self._rows_of_classes(dataset)

        step = epochs * len(dataset) // config.train.batch
        if step >= config.train.total_steps(len(dataset)):
            raise InputError(f"{self._folder}: has had {epochs} epochs already. Set train.epochs to more.")
        progress = Progress(step=step, samples=step * config.train.batch, inherited=True)
        manifest = Manifest(progress=progress, config={}, fingerprint="", world_size=len(files))
        super().__init__(self._folder, manifest)
        self._whole = {NETWORK: backbone.state, OPTIMIZER: moments, SHARED: {"steps": torch.tensor(step)}}

    def read(self, name: str) -> dict[str, Tensor]:
        return self._whole[name]

    def fill(self, state: TaskState) -> None:
        wanted = self._rows[state.rows.start : state.rows.stop]
        edges = itertools.accumulate((len(shard["weight"]) for shard in self._shards), initial=0)
        for shard, (start, stop) in zip(self._shards, itertools.pairwise(edges), strict=True):
            low, high = np.searchsorted(wanted, (start, stop))
            for at in range(low, high, ROWS_AT_ONCE):
                ours = slice(at, min(at + ROWS_AT_ONCE, high))
                for name, table in shard.items():
                    state.sharded[name][ours] = table.detach()[wanted[ours] - start]
        if "row_steps" in state.sharded:
            state.sharded["row_steps"].fill_(int(self._whole[OPTIMIZER]["step"]))

    def _require_one_save(self, files: list[Any]) -> None:
        steps = [file["global_step"] for file in files]
        if len(set(steps)) > 1:
            raise InputError(
                f"{self._folder}: its ranks' files are from different steps, {steps}. "
                "Remove those of another job, or start from the backbone alone with init.model."
            )

    def _head_tables(self, file: Any) -> dict[str, Tensor]:
        saved = file["state_optimizer"]
        state = saved["state"][saved["param_groups"][-1]["params"][0]]
        theirs = "adamw" if "exp_avg" in state else "sgd"
        if theirs != self._config.train.optimizer:
            raise InputError(f"{self._folder}: was trained with {theirs}. Set train.optimizer={theirs}.")
        tables = {"weight": file["state_dict_softmax_fc"]["weight"], **{m: state[m] for m in MOMENTS[theirs]}}
        if {table.shape for table in tables.values()} != {(len(tables["weight"]), self._config.model.dim)}:
            raise ValueError("the head's shapes differ")
        return tables

    def _backbone_moments(self, file: Any) -> dict[str, Tensor]:
        """Return the optimiser's moments by parameter name.

        The optimiser knows parameters by number, in the order that they have in the saved backbone.
        """
        with torch.device("meta"):
            parameters = dict(build_backbone(self._config.model).named_parameters())
        saved, moments = file["state_optimizer"], dict[str, Tensor]()
        names = [name for name in file["state_dict_backbone"] if name in parameters]
        for name, number in zip(names, saved["param_groups"][0]["params"], strict=True):
            if parameters[name].requires_grad and (state := saved["state"].get(number)):
                moments |= {f"{m}/{name}": state[m] for m in MOMENTS[self._config.train.optimizer]}
                moments |= {"step": torch.as_tensor(state["step"])} if "step" in state else {}
        return moments

    def _rows_of_classes(self, dataset: Dataset) -> np.ndarray:
        """Return each class's row in arcface_torch's head.

        arcface_torch has a row for every stored label. svface has none for labels without an image.
        """
        if len(dataset.sources) > 1 or self._config.data.exclude:
            raise InputError(
                "init.checkpoints: resumes on the same data, so give that one set in data.train, and no "
                "data.exclude. For other data, set init.model instead."
            )
        stored, count = dataset.sources[0].index.identities, sum(len(s["weight"]) for s in self._shards)
        numbered = stored.dtype.kind in "iuf"
        rows = stored.astype(np.int64) if numbered else np.arange(len(stored))
        # A folder of people has no labels, so with one person fewer nothing tells whose row is spare.
        if count <= rows[-1] or (not numbered and count > len(rows)):
            raise InputError(
                f"{self._folder}: its {len(self._shards)} file(s) hold {count:,} classes, and data.train has "
                f"{rows[-1] + 1:,}. Bring every rank's file and the same data, or set init.model."
            )
        if count > len(rows):
            log.warning(
                "%s: %d of its classes have no image, and are left out.", self._folder, count - len(rows)
            )
        return rows


def _rank_files(folder: Path) -> list[Path]:
    found = (re.fullmatch(r"checkpoint_gpu_(\d+)\.pt", path.name) for path in folder.glob("checkpoint_gpu_*"))
    ranks = {int(match[1]) for match in found if match}
    if (first_missing := next(n for n in itertools.count() if n not in ranks)) <= max(ranks, default=0):
        raise InputError(
            f"{folder}: has no checkpoint_gpu_{first_missing}.pt. Give the output folder of an arcface_torch "
            "run with save_all_states, and every rank's file in it."
        )
    return [folder / f"checkpoint_gpu_{rank}.pt" for rank in sorted(ranks)]
