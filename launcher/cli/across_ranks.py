"""The commands that run across ranks, each with what `svface submit` checks before it queues one."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...pipelines.runtime.files import expand_user
from ...pipelines.runtime.permissions import GROUP, OTHERS, denied_bits
from .clean import clean_options
from .early_errors import require_existing
from .options import detector_config, face_config
from .photos import align_options
from .tune import tuned_config

Arguments = Mapping[str, Any]


INPUT_ARGUMENTS = (
    "config", "model", "gallery_model", "detector", "landmark_cnn", "data", "against", "photos", "images",
    "landmarks", "file", "folder", "probes", "labelled", "distractors", "distractor_images", "people",
    "groups", "root", "add", "baseline",
)  # fmt: skip
INPUT_KEYS = "data.train", "data.val", "data.images", "data.exclude", "distill.teacher"


def _paths(values: Mapping[str, Any], keys: Iterable[str] = INPUT_ARGUMENTS) -> list[Path]:
    return [expand_user(each).absolute() for each in _as_given(values, keys)]


def _as_given(values: Mapping[str, Any], keys: Iterable[str]) -> list[str | Path]:
    listed = (value if isinstance(value, list | tuple) else [value] for value in map(values.get, keys))
    return [each for some in listed for each in some if isinstance(each, str | Path)]


def denied_to_log(arguments: Arguments, inputs: Sequence[Path], log: Path) -> int:
    """Return the mode bits that a job's log must lack, to be as private as what the job reads."""
    if not all(map(os.path.isdir, _paths(arguments, ["photos", "people"]))):
        return GROUP | OTHERS  # only the job learns where a list's photos are
    return denied_bits([*inputs, *_paths(arguments, ["gallery"])], log)


def _training_inputs(load: Callable[..., Any], arguments: Arguments) -> list[Path]:
    from ...pipelines.runtime.config import dotted

    config = load(arguments["config"], arguments["overrides"])
    return [*_paths(arguments), *_paths(dotted(config.model_dump()), INPUT_KEYS)]


class RankCommand(NamedTuple):
    """What `submit` knows of a command. The functions get its parsed arguments."""

    folder: Callable[[Arguments], Path]
    """Checks the arguments alone, and returns where the job's log belongs."""
    check_data: Callable[[Arguments, int], int | None]
    """Checks the data, for a given world size. One that trains a recogniser returns its identities."""
    advise: Callable[[Arguments, int], Iterable[str]] = lambda *_: ()
    """Warnings for a given number of GPUs."""
    inputs: Callable[[Arguments], list[Path]] = _paths
    """The paths that it may read."""
    resumes: bool = False
    """It keeps its work in `folder`, and resumes there."""
    overrides: Callable[[Arguments], list[str]] = lambda _: []
    """What `submit` adds to its command line."""


def _run_folder(arguments: Arguments) -> Path:
    return face_config(arguments["config"], arguments["overrides"]).out


def _current_folder(arguments: Arguments) -> Path:
    _run_folder(arguments)
    return Path.cwd()


def _check_faces(arguments: Arguments, ranks: int) -> int:
    from ...pipelines.recognize.preflight import check_run

    return check_run(face_config(arguments["config"], arguments["overrides"]), ranks)


def _staging(arguments: Arguments) -> list[str]:
    data = face_config(arguments["config"], arguments["overrides"]).data
    return [] if "stage" in data.model_fields_set else ["data.stage=auto"]


def rank_memory(arguments: Arguments, identities: int, ranks: int, on_gpus: bool) -> int:
    """Return the bytes of main memory to ask for, for each rank that trains a recogniser."""
    from ...pipelines.recognize.host_memory import host_memory

    return host_memory(face_config(arguments["config"], arguments["overrides"]), identities, ranks, on_gpus)


def _batch_advice(arguments: Arguments, gpus: int) -> Iterable[str]:
    from ...pipelines.recognize.batch_advice import small_batch_advice

    return small_batch_advice(face_config(arguments["config"], arguments["overrides"]), gpus)


def _tuning_folder(arguments: Arguments) -> Path:
    tuned_config(arguments["config"], arguments["overrides"])
    return Path.cwd()


def _check_tuning(arguments: Arguments, ranks: int) -> None:
    """Check the batch and the data of a run to tune. What is in `out` does not matter to tuning."""
    from ...pipelines.recognize.preflight import check_batch, check_identities
    from ...pipelines.recognize.training_data import open_training_data

    config = tuned_config(arguments["config"], arguments["overrides"])
    check_batch(config, ranks)
    check_identities(config, open_training_data(config))


def _detector_folder(arguments: Arguments) -> Path:
    return detector_config(arguments["config"], arguments["overrides"]).out


def _check_detector(arguments: Arguments, ranks: int) -> None:
    from ...pipelines.detect.training.run import check_run

    check_run(detector_config(arguments["config"], arguments["overrides"]), ranks)


def _check_alignment(arguments: Arguments, ranks: int) -> None:
    from ...pipelines.prepare.align.run import check_alignment

    check_alignment(align_options(arguments))


def _check_cleaning(arguments: Arguments, ranks: int) -> None:
    from ...pipelines.prepare.clean.run import check_cleaning

    check_cleaning(clean_options(arguments))


def _check_paths(arguments: Arguments, ranks: int) -> None:
    keys = (key for key in INPUT_ARGUMENTS if key not in ("detector", "landmark_cnn"))
    require_existing(_as_given(arguments, keys))


PROTOCOLS = "verify", "pairs", "blufr", "megaface", "trillion", "ijb"
ACROSS_RANKS: dict[tuple[str, ...], RankCommand] = {
    ("train",): RankCommand(
        _run_folder,
        _check_faces,
        _batch_advice,
        partial(_training_inputs, face_config),
        resumes=True,
        overrides=_staging,
    ),
    ("detector", "train"): RankCommand(
        _detector_folder, _check_detector, inputs=partial(_training_inputs, detector_config), resumes=True
    ),
    ("align",): RankCommand(
        lambda arguments: align_options(arguments).out.absolute(), _check_alignment, resumes=True
    ),
    ("clean",): RankCommand(
        lambda arguments: clean_options(arguments).out.absolute(), _check_cleaning, resumes=True
    ),
    **{("eval", name): RankCommand(lambda _: Path.cwd(), _check_paths) for name in PROTOCOLS},
    **{
        (name,): RankCommand(lambda _: Path.cwd(), _check_paths)
        for name in ("detect", "embed", "enroll", "identify", "inspect", "pack")
    },
    ("bench", "train"): RankCommand(_current_folder, _check_faces),
    ("tune",): RankCommand(_tuning_folder, _check_tuning),
    ("doctor",): RankCommand(lambda _: Path.cwd(), lambda *_: None),
}


def rank_command(words: Sequence[str]) -> tuple[str, ...]:
    """Return the name of the multi-rank command that `words` start with, or () if there is none."""
    return next((name for name in ACROSS_RANKS if tuple(words[: len(name)]) == name), ())
