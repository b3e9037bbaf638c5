"""The run folder: who may write to it, and whether a config may go on with what is there."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from ..runtime.config import dotted
from ..runtime.errors import InputError
from ..runtime.files import atomic, writing
from ..runtime.job import Job
from .checkpoint import Manifest
from .settings import RunConfig

CONFIG = "config.yaml"
HEADER = "# The resolved config of an svface run."
RESULTS = ("model.safetensors", "model.onnx", "report.html")
CONTENTS = (CONFIG, "metrics.jsonl", "broken.txt", "checkpoints", "tensorboard", *RESULTS)


@contextmanager
def claim(run: Path, job: Job) -> Iterator[None]:
    """Hold the folder for this job. The lock dies with its process, so a killed job blocks nothing."""
    with ExitStack() as held:

        def lock() -> None:
            with writing(run):
                _refuse_foreign(run)
                run.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(FileLock(run / ".lock", timeout=2))
                except Timeout:
                    raise InputError(
                        f"{run}: another job is training there. Stop it, or set another out."
                    ) from None

        job.on_main(lock)
        yield


def write_config(config: RunConfig) -> None:
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    with atomic(config.out / CONFIG) as draft:
        draft.write_text(f"{HEADER}\n{text}", encoding="utf-8")


def remove_results(run: Path) -> None:
    """They would be older than the checkpoints of a run that goes on."""
    for name in RESULTS:
        (run / name).unlink(missing_ok=True)


def check_resumable(config: RunConfig, fingerprint: str, total_steps: int, saved: Manifest) -> None:
    """Refuse, naming the cause, to go on from a checkpoint of another experiment."""
    remedy = "To start afresh, set another out."
    before, now = (
        dotted(c.model_dump(mode="json")) for c in (type(config).model_validate(saved.config), config)
    )
    free = [*config.HARMLESS, *([] if config.depends_on_length() else ["train.steps", "train.epochs"])]
    changed = [key for key in now if now[key] != before[key] and not _among(key, free)]
    binding = [key for key in changed if _among(key, config.BINDING)]
    if refused := [key for key in changed if key in binding or not _among(key, config.checkpoint.allow)]:
        changes = "; ".join(f"{key} was {before[key]} and is now {now[key]}" for key in refused)
        if not binding:
            remedy += f" To go on with the change, add 'checkpoint.allow=[{','.join(changed)}]'."
        raise InputError(f"{config.out}: holds a run with another config: {changes}. {remedy}")
    if fingerprint != saved.fingerprint:
        raise InputError(
            f"{config.out}: was trained on other data: the images or labels of data.train, "
            f"or data.exclude, have changed. {remedy}"
        )
    if total_steps < saved.progress.step:
        raise InputError(
            f"{config.out}: is at step {saved.progress.step}, past the {total_steps} that train.steps "
            f"or train.epochs now asks for. {remedy}"
        )


def _among(key: str, keys_and_sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{entry}.") for entry in keys_and_sections)


def _refuse_foreign(run: Path) -> None:
    config = run / CONFIG
    if any(run.glob("checkpoints/step-*/manifest.json")):
        return
    if config.is_file() and config.read_bytes().startswith(HEADER.encode()):
        return
    if taken := [name for name in CONTENTS if (run / name).exists()]:
        raise InputError(
            f"{run}: is not a run folder, and a run would overwrite its {taken[0]}. Set another out."
        )
