"""`svface.train`: a run from Python, in this process, on ranks of its own, or under another launcher."""

import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ..pipelines.models.registry import is_known, register_backbone, registered_backbones
from ..pipelines.recognize.config import FaceConfig
from ..pipelines.runtime.config import load_config, with_overrides
from ..pipelines.runtime.errors import InputError
from ..pipelines.runtime.job import Job
from ..pipelines.runtime.libraries import needing_full_install, require_torch
from ..pipelines.runtime.settings import is_import_path
from ..pipelines.train.events import Callback
from .distributed.launch import environment_for, launch, one_rank_per_gpu
from .distributed.logs import logging_unless_configured
from .distributed.relay import relayed

if TYPE_CHECKING:
    from ..pipelines.recognize.run import Trained

log = logging.getLogger(__name__)


def train(
    config: str | os.PathLike[str] | FaceConfig,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    nproc: int | Literal["auto"] = 1,
    callback: Callback | None = None,
) -> "Trained":
    """Train a model, or resume the run in the config's `out`, and export it.

    Args:
        config: a preset's name, a YAML file or a `FaceConfig`.
        overrides: dotted keys and their values, such as {"data.train": "crops", "train.lr": 0.05}.
        nproc: the number of processes (ranks) to start on this machine. "auto" is one per GPU.
        callback: gets an `Event` for each logged step, validation and save. It may raise `Stopped`.
    """
    if isinstance(config, FaceConfig):
        config = with_overrides(config, overrides or {})
    elif isinstance(config, str | os.PathLike):
        config = load_config(FaceConfig, config, overrides or {})
    else:
        raise InputError(
            f"config: is a {type(config).__name__}. Give a preset's name, a file or a FaceConfig, "
            "and a dict of keys as the overrides."
        )
    if nproc != "auto" and not (isinstance(nproc, int) and nproc >= 1):
        raise InputError(f'nproc: {nproc!r} is not valid. Give a number from 1 up, or "auto".')
    if callback is not None and not callable(callback):
        raise InputError(f"callback: is a {type(callback).__name__}. Give a function that takes an Event.")
    require_torch("svface.train")
    with needing_full_install("svface.train"):
        return _train(config, nproc, callback)


def _train(config: FaceConfig, nproc: int | Literal["auto"], callback: Callback | None) -> "Trained":
    import torch
    import torch.distributed as dist

    from ..pipelines.recognize.run import train_faces

    if dist.is_initialized():
        if nproc not in (1, "auto"):
            raise InputError("nproc: torch's default process group has its ranks already. Leave nproc out.")
        with logging_unless_configured(dist.get_rank()), _tuned_convolutions():
            return train_faces(config, callback=callback)

    nproc = one_rank_per_gpu() if nproc == "auto" else nproc
    if environment_for(nproc).world_size == nproc == 1:
        with logging_unless_configured(0), _tuned_convolutions():
            if (gpus := torch.cuda.device_count()) > 1:
                text = '%d of the %d GPUs will be idle. Pass nproc="auto" to use them all.'
                log.warning(text, gpus - 1, gpus)
            return train_faces(config, callback=callback)
    if threading.current_thread() is not threading.main_thread():
        raise InputError("svface.train: several ranks need signal handlers, so call it in the main thread.")
    if nproc == 1:
        return launch(partial(_as_rank, config, callback))
    with relayed(callback) as relay:
        work = partial(_as_rank, config, relay)
        return launch(partial(_as_own_rank, list(sys.path), _pickled_code(config), work), nproc)


def _as_rank(config: FaceConfig, callback: Callback | None, job: Job) -> "Trained":
    from ..pipelines.recognize.run import train_faces
    from ..pipelines.runtime.gpus import require_gpus

    return train_faces(config, require_gpus(job), callback=callback)


def _pickled_code(config: FaceConfig) -> bytes:
    """Pickle the user's network and margin.

    cloudpickle sends the code that a notebook or a script defines.
    """
    import cloudpickle

    from ..pipelines.runtime.user_code import explained, import_named

    name = config.model.name
    registered = {name: factory} if (factory := registered_backbones().get(name)) else {}
    keys = {"loss.margin": config.loss.margin} | ({} if is_known(name) else {"model.name": name})
    named = {value: import_named(key, value) for key, value in keys.items() if is_import_path(value)}
    with explained("nproc: your network or margin cannot be sent to the ranks", "Define it in a module."):
        return cloudpickle.dumps((registered, named))


def _as_own_rank(path: list[str], code: bytes, work: Callable[[Job], "Trained"], job: Job) -> "Trained":
    from ..pipelines.runtime.user_code import provide

    sys.path += [folder for folder in path if folder not in sys.path]
    registered, named = pickle.loads(code)
    for name, factory in registered.items():
        register_backbone(name, factory)
    provide(named)
    return work(job)


@contextmanager
def _tuned_convolutions() -> Iterator[None]:
    """Let cuDNN pick the fastest convolutions meanwhile, as it does under the command."""
    from torch.backends import cudnn

    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        yield
    finally:
        cudnn.benchmark = before
