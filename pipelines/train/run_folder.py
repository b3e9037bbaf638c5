"""The run folder: who may write to it, and whether a config may resume the run in it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from pydantic import ValidationError

from ..checkpoints import history
from ..checkpoints.checkpoint import Checkpoint, Damaged, Manifest, Progress
from ..runtime.config import dotted
from ..runtime.errors import InputError
from ..runtime.files import atomic, drafts_of, guarded_by, remove_drafts, writing
from ..runtime.job import Job
from ..runtime.lock import is_bookkeeping, locked
from ..runtime.outages import require_still_there
from ..runtime.permissions import Sources, denied_bits, inherit_privacy, restrict
from ..runtime.requeueing import wait_for_folder
from ..runtime.run_files import (
    BEST,
    CHECKPOINTS,
    CLASSES,
    CONFIG,
    CONTENTS,
    EARLIER,
    LOCK,
    METRICS,
    MODELS,
    RESULTS,
    TENSORBOARD,
)
from .archive import archive_results, predecessor
from .parent import require_same_parent
from .schedule import Schedule
from .settings import RunConfig, TrainSettings
from .trackers import require_trackers

HEADER = "# The resolved config of an svface run."


@contextmanager
def claim(run: Path, job: Job) -> Iterator[None]:
    """Lock the run folder for this job, after refusing one that holds other files."""
    job.on_main(lambda: _refuse_other_files(run))
    with locked(run, job, "training"):
        yield


def require_free(config: RunConfig, job: Job) -> None:
    """Wait for a requeued run's folder, and refuse a second job before it takes memory from the first.

    It makes no folder.
    """
    run = config.out
    job.on_all(lambda: wait_for_folder(run, config.storage_patience(job)))
    if job.on_main(lambda: os.path.lexists(run / LOCK)):
        with claim(run, job):
            pass


def prepare(config: RunConfig, will_train: bool, sources: Sources = ()) -> None:
    """Write the config, after removing what a killed export left and archiving results that will be old.

    `sources` is a sample of the data's files.
    """
    run, denied = config.out, _denied_bits(config, sources)
    with writing(run):
        remove_drafts(draft for name in (CONFIG, CLASSES, *RESULTS) for draft in drafts_of(run / name))
        if will_train:
            archive_results(run)
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    with atomic(run / CONFIG) as draft:
        draft.write_text(f"{HEADER}\n{text}", encoding="utf-8")
        restrict(draft, denied)
    if denied and will_train:
        with writing(run):  # so that both are private from their first line
            (run / METRICS).open("ab").close()
            (run / TENSORBOARD).mkdir(exist_ok=True)
    _keep_private(run, denied)


def write_results(config: RunConfig, job: Job, write: Callable[[], None], sources: Sources = ()) -> None:
    """Call `write` on rank 0, again after an outage, and keep its files as private as the data."""

    def attempt() -> None:
        require_still_there([config.out / CONFIG])
        denied = _denied_bits(config, sources)

        def close(result: Path, draft: Path) -> None:
            restrict(draft, denied)
            if earlier := predecessor(config.out, result):
                inherit_privacy(earlier, draft)

        try:
            with guarded_by(close):
                write()
        finally:  # if the volume went meanwhile, the results lie under its mount point
            require_still_there([config.out / CONFIG])
            _keep_private(config.out, denied)

    job.on_main(lambda: config.storage_patience(job).retry_write_on_outage(config.out, attempt))


def check_usable(config: RunConfig, fingerprint: str, samples_per_epoch: int) -> Progress:
    """Refuse now what the run would refuse at its start, and return where it would start.

    It reads no tensors, and writes nothing.
    """
    _refuse_other_files(config.out)
    require_trackers(config)
    for folder in history.saved(config.out):
        with suppress(Damaged):
            saved = Checkpoint.open(folder).manifest
            check_resumable(config, fingerprint, samples_per_epoch, saved)
            return saved.progress
    check_no_results(config.out)
    return Progress()


def check_no_results(run: Path) -> None:
    """Refuse to start from scratch beside a model: users often delete checkpoints and keep the model."""
    if taken := [name for model in MODELS for name in (model, f"{BEST}/{model}") if (run / name).exists()]:
        raise InputError(
            f"{run}: has a finished run's {taken[0]} and no checkpoint, so training would start from scratch "
            "and overwrite it. Set another out."
        )


def check_resumable(config: RunConfig, fingerprint: str, samples_per_epoch: int, saved: Manifest) -> str:
    """Refuse to resume from a checkpoint of another experiment. Return `_describe_extension`'s words."""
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
    require_same_parent(config, saved)

    schedule, earlier_schedule = (
        Schedule.of(each.train, samples_per_epoch, saved.progress) for each in (config, earlier)
    )
    extension = _describe_extension(earlier.train, config.train, samples_per_epoch, saved.progress)
    free = list(config.HARMLESS)
    if schedule.length == earlier_schedule.length or not config.depends_on_length():
        free += ["train.steps", "train.epochs"]
    before, now = earlier.flat(), config.flat()
    changed = [
        key for key in now | before if now.get(key) != before.get(key) and not _is_covered_by(key, free)
    ]
    binding = [key for key in changed if _is_covered_by(key, config.BINDING)]
    if refused := [
        key for key in changed if key in binding or not _is_covered_by(key, config.checkpoint.allow)
    ]:
        changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in refused)
        remedy += f" To resume it as it was, give {config.out / CONFIG} as the config."
        if not binding:
            remedy += f" To resume with the change, add 'checkpoint.allow=[{','.join(changed)}]'."
            remedy += f" {extension}".rstrip()
        raise InputError(f"{config.out}: holds a run with another config: {changes}. {remedy}")
    if (left := schedule.steps_left(saved.progress, earlier.train.batch)) < 0:
        raise InputError(
            f"{config.out}: is at step {saved.progress.step}, past the {saved.progress.step + left} "
            f"that train.steps or train.epochs now asks for. {remedy}"
        )
    return extension


def _describe_extension(
    before: TrainSettings, now: TrainSettings, samples_per_epoch: int, progress: Progress
) -> str:
    """Say what happens to the learning rate if `now` takes a run past its end, or else return ""."""
    old, new = (Schedule.of(each, samples_per_epoch, progress) for each in (before, now))
    if new.samples <= old.samples or (left := new.steps_left(progress, now.batch)) <= 0:
        return ""
    position = new.position(progress)
    was, first = old.rate_of_step_to(position, before), now.learning_rate(position, new.length)
    change = "stays at" if first == was else f"{'jumps' if first > was else 'falls'} from {was:.3g} to"
    warmup = f", warms up to {now.lr:.3g}" if position + 1 < now.warmup_steps(new.length) else ""
    return (
        f"That extends the run to step {progress.step + left:,}: the learning rate {change} {first:.3g} "
        f"after step {progress.step:,}{warmup}, and is {new.rate_of_step_to(new.length, now):.3g} at the end."
    )


def _denied_bits(config: RunConfig, sources: Sources) -> int:
    """Return the permission bits that the run's files must lack to be as private as its data."""
    values = dotted(config.model_dump())
    named = [values.get(key) for key in ("data.train", "data.val", "data.images")]
    paths = [path for each in named for path in (each if isinstance(each, list) else [each])]
    return denied_bits([*sources, *(path for path in paths if isinstance(path, Path))], config.out)


def _keep_private(run: Path, denied: int) -> None:
    """Close the run to users who cannot read its data: class centres and the report show its people."""
    if not denied:
        return
    names = {EARLIER, *(Path(pattern).parts[0] for pattern in CONTENTS)}
    with writing(run):
        (run / CHECKPOINTS).mkdir(exist_ok=True)
        entries = list(run.iterdir())
        own = [entry for entry in entries if entry.name in names or is_bookkeeping(entry)]
        for path in [run.resolve()] if own == entries else own:  # it may hold the user's other work
            restrict(path, denied)


def _is_covered_by(key: str, keys_and_sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{entry}.") for entry in keys_and_sections)


def _refuse_other_files(run: Path) -> None:
    config = run / CONFIG
    with writing(run):
        if any(run.glob("checkpoints/step-*/manifest.json")):
            return
        if config.is_file() and config.read_bytes().startswith(HEADER.encode()):
            return
        taken = [path.relative_to(run) for pattern in CONTENTS for path in run.glob(pattern)]
    if taken:
        raise InputError(
            f"{run}: is not a run folder, and a run would overwrite its {taken[0]}. Set another out."
        )
