"""The commands that run across ranks, each with what `svface submit` checks before it queues one."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...pipelines.prepare.align.options import AlignOptions
from ...pipelines.prepare.clean.options import CleanOptions
from ...pipelines.runtime.files import expand_user
from ...pipelines.runtime.permissions import GROUP, OTHERS, denied_bits
from .clean import clean_options
from .early_errors import require_existing
from .options import detector_config, face_config
from .photos import align_options
from .tune import tuned_config

if TYPE_CHECKING:
    from ...pipelines.detect.training.config import DetectorConfig
    from ...pipelines.recognize.config import FaceConfig

Arguments = Mapping[str, Any]


INPUT_ARGUMENTS = (
    "config", "model", "gallery_model", "detector", "landmark_cnn", "data", "against", "photos", "images",
    "landmarks", "file", "folder", "probes", "labelled", "distractors", "distractor_images", "people",
    "groups", "root", "add", "baseline", "labels",
)  # fmt: skip
INPUT_KEYS = "data.train", "data.val", "data.images", "data.exclude", "distill.teacher"


def _as_given(values: Mapping[str, Any], keys: Iterable[str]) -> list[str | Path]:
    listed = (value if isinstance(value, list | tuple) else [value] for value in map(values.get, keys))
    return [each for some in listed for each in some if isinstance(each, str | Path)]


def _check_paths(arguments: Arguments, ranks: int) -> None:
    keys = (key for key in INPUT_ARGUMENTS if key not in ("detector", "landmark_cnn"))
    require_existing(_as_given(arguments, keys))


class RankCommand(NamedTuple):
    """What `submit` knows of a command."""

    settings: Callable[[Arguments], Any] = dict
    """Checks its parsed arguments alone, and returns its config or options."""
    check_data: Callable[[Any, int], int | None] = _check_paths
    """Checks their data, for a given world size. One that trains a recogniser returns its identities."""
    resumes: bool = False
    """It keeps its work in the `out` of its settings, and resumes there."""


class QueuedRun:
    """One run of a command, with the arguments that `submit` has parsed for it."""

    def __init__(self, command: RankCommand, arguments: Arguments) -> None:
        self.arguments, self.settings = arguments, command.settings(arguments)
        self.folder = self.settings.out.absolute() if command.resumes else None
        self.inputs = _paths(arguments, INPUT_ARGUMENTS)
        """The paths that it may read."""
        if command.resumes and "overrides" in arguments:
            from ...pipelines.runtime.config import dotted  # it loads pydantic, which `main` must not

            self.inputs += _paths(dotted(self.settings.model_dump()), INPUT_KEYS)
        self.trains_faces = command is ACROSS_RANKS["train",]

    @property
    def staging(self) -> list[str]:
        """The override that `submit` adds to its command line."""
        is_unset = self.trains_faces and "stage" not in self.settings.data.model_fields_set
        return ["data.stage=auto"] if is_unset else []

    def denied_to_log(self, inputs: Sequence[Path], log: Path) -> int:
        """Return the mode bits that its job's log must lack, to be as private as what the job reads."""
        if not all(map(os.path.isdir, _paths(self.arguments, ["photos", "people"]))):
            return GROUP | OTHERS  # only the job learns where a list's photos are
        return denied_bits([*inputs, *_paths(self.arguments, ["gallery"])], log)


def _paths(values: Mapping[str, Any], keys: Iterable[str]) -> list[Path]:
    return [expand_user(each).absolute() for each in _as_given(values, keys)]


def _config(load: Callable[[str, list[str]], object]) -> Callable[[Arguments], object]:
    return lambda arguments: load(arguments["config"], arguments["overrides"])


def _check_faces(config: "FaceConfig", ranks: int) -> int:
    from ...pipelines.recognize.preflight import check_run

    return check_run(config, ranks)


def _check_tuning(config: "FaceConfig", ranks: int) -> None:
    """Check the batch and the data of a run to tune. What is in `out` does not matter to tuning."""
    from ...pipelines.recognize.preflight import check_batch, check_data
    from ...pipelines.recognize.training_data import open_training_data

    check_batch(config, ranks)
    check_data(config, open_training_data(config))


def _check_detector(config: "DetectorConfig", ranks: int) -> None:
    from ...pipelines.detect.training.run import check_run

    check_run(config, ranks)


def _check_alignment(options: AlignOptions, ranks: int) -> None:
    from ...pipelines.prepare.align.run import check_alignment

    check_alignment(options)


def _check_cleaning(options: CleanOptions, ranks: int) -> None:
    from ...pipelines.prepare.clean.run import check_cleaning

    check_cleaning(options)


PROTOCOLS = "verify", "pairs", "blufr", "megaface", "trillion", "ijb"
ACROSS_RANKS: dict[tuple[str, ...], RankCommand] = {
    ("train",): RankCommand(_config(face_config), _check_faces, resumes=True),
    ("detector", "train"): RankCommand(_config(detector_config), _check_detector, resumes=True),
    ("detector", "eval"): RankCommand(),
    ("align",): RankCommand(align_options, _check_alignment, resumes=True),
    ("clean",): RankCommand(clean_options, _check_cleaning, resumes=True),
    **{("eval", name): RankCommand() for name in PROTOCOLS},
    **{
        (name,): RankCommand()
        for name in ("detect", "embed", "enroll", "identify", "inspect", "pack", "doctor")
    },
    ("bench", "train"): RankCommand(_config(face_config), _check_faces),
    ("tune",): RankCommand(_config(tuned_config), _check_tuning),
}


def rank_command(words: Sequence[str]) -> tuple[str, ...]:
    """Return the name of the multi-rank command that `words` start with, or () if there is none."""
    return next((name for name in ACROSS_RANKS if tuple(words[: len(name)]) == name), ())
