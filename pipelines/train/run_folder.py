"""The run folder: who may write to it, and whether a config may resume the run in it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from pydantic import ValidationError

from ..checkpoints import history
from ..checkpoints.checkpoint import Checkpoint, Damaged, Manifest
from ..runtime.config import dotted
from ..runtime.errors import InputError
from ..runtime.files import atomic, drafts_of, writing
from ..runtime.job import Job
from ..runtime.lock import LOCK, locked
from ..runtime.outages import Patience, require_still_there
from ..runtime.run_files import CONFIG, CONTENTS, MODELS, RESULTS, SCORES
from .schedule import Schedule
from .settings import RunConfig
from .trackers import require_trackers

HEADER = "# The resolved config of an svface run."


@contextmanager
def claim(run: Path, job: Job) -> Iterator[None]:
    """Hold the folder for this job."""
    job.on_main(lambda: _refuse_foreign(run))
    with locked(run, job, "training"):
        yield


def require_free(run: Path, job: Job) -> None:
    """Refuse a second job at once, before it takes memory from the first. It makes no folder."""
    if job.on_main(lambda: os.path.lexists(run / LOCK)):
        with claim(run, job):
            pass


def prepare(config: RunConfig, will_train: bool) -> None:
    """Write the config. Remove what a killed export left, and results that the run is about to outdate."""
    run = config.out
    with writing(run):
        for name in CONFIG, *RESULTS:
            for draft in drafts_of(run / name):
                draft.unlink(missing_ok=True)
        for name in RESULTS if will_train else ():
            (run / name).unlink(missing_ok=True)
        for path in run.glob(SCORES) if will_train else ():
            path.unlink()
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    with atomic(run / CONFIG) as draft:
        draft.write_text(f"{HEADER}\n{text}", encoding="utf-8")


def write_results(config: RunConfig, job: Job, write: Callable[[], None]) -> None:
    """Rank 0 calls `write`, and again after an outage of the folder."""

    def attempt() -> None:
        require_still_there([config.out / CONFIG])
        try:
            write()
        finally:  # if the volume went meanwhile, the results lie under its mount point
            require_still_there([config.out / CONFIG])

    job.on_main(lambda: Patience(config.outage_seconds(), job).retry_write_on_outage(config.out, attempt))


def check_usable(config: RunConfig, fingerprint: str, samples_per_epoch: int) -> None:
    """Refuse now what the run would refuse at its start. It reads no tensors, and writes nothing."""
    _refuse_foreign(config.out)
    require_trackers(config)
    for folder in history.saved(config.out):
        with suppress(Damaged):
            return check_resumable(config, fingerprint, samples_per_epoch, Checkpoint.open(folder).manifest)
    return check_no_results(config.out)


def check_no_results(run: Path) -> None:
    """For a run about to start from scratch: users often delete checkpoints and keep the model."""
    if taken := [name for name in MODELS if (run / name).exists()]:
        raise InputError(
            f"{run}: has a finished run's {taken[0]} and no checkpoint, so training would start from scratch "
            "and overwrite it. Set another out."
        )


def check_resumable(config: RunConfig, fingerprint: str, samples_per_epoch: int, saved: Manifest) -> None:
    """Refuse, naming the cause, to resume from a checkpoint of another experiment."""
    config, remedy = config.settled(saved.config), "To start a new run, set another out."
    try:
        earlier = type(config).model_validate(saved.config)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{config.out}: holds a run whose {key} this svface does not know. Upgrade svface. {remedy}"
        ) from None
    if fingerprint != saved.fingerprint:
        raise InputError(
            f"{config.out}: was trained on other data: the images or labels of data.train, "
            f"or data.exclude, have changed. {remedy}"
        )

    schedule, earlier_schedule = (
        Schedule.of(each.train, samples_per_epoch, saved.progress) for each in (config, earlier)
    )
    free = list(config.HARMLESS)
    if schedule.length == earlier_schedule.length or not config.depends_on_length():
        free += ["train.steps", "train.epochs"]
    before, now = (dotted(each.model_dump(mode="json")) for each in (earlier, config))
    changed = [key for key in now | before if now.get(key) != before.get(key) and not _among(key, free)]
    binding = [key for key in changed if _among(key, config.BINDING)]
    if refused := [key for key in changed if key in binding or not _among(key, config.checkpoint.allow)]:
        changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in refused)
        if not binding:
            remedy += f" To resume with the change, add 'checkpoint.allow=[{','.join(changed)}]'."
        raise InputError(f"{config.out}: holds a run with another config: {changes}. {remedy}")
    if (left := schedule.steps_left(saved.progress, earlier.train.batch)) < 0:
        raise InputError(
            f"{config.out}: is at step {saved.progress.step}, past the {saved.progress.step + left} "
            f"that train.steps or train.epochs now asks for. {remedy}"
        )


def _among(key: str, keys_and_sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{entry}.") for entry in keys_and_sections)


def _refuse_foreign(run: Path) -> None:
    config = run / CONFIG
    with writing(run):
        if any(run.glob("checkpoints/step-*/manifest.json")):
            return
        if config.is_file() and config.read_bytes().startswith(HEADER.encode()):
            return
        taken = [name for name in CONTENTS if (run / name).exists()]
    if taken:
        raise InputError(
            f"{run}: is not a run folder, and a run would overwrite its {taken[0]}. Set another out."
        )
