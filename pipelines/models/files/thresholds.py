"""Verification thresholds in the metadata of an ONNX or safetensors model. It does not import torch.

They are one more metadata key, which earlier releases and other tools ignore.
"""

import json
import logging
import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from ...runtime.errors import InputError
from ...runtime.files import atomic
from ...runtime.run_files import MODELS
from ...runtime.stored import refuse_newer
from ..preprocessing import Overrides, Preprocessing
from .digest import load_graph, read_header, read_metadata, weights_digest
from .metadata import PROVENANCE_KEY, VERSION_KEY, read_settings
from .paths import model_file
from .session import MAX_ONNX_BYTES, is_onnx

log = logging.getLogger(__name__)

THRESHOLDS_KEY, FORMAT = "svface_thresholds", 1
HOW_TO_MEASURE = "`svface eval verify MODEL PEOPLE --store-thresholds`"
ALIGNED = "aligned"
USUAL_FAR = 1e-3

Interval = tuple[float, float]


class Threshold(BaseModel):
    far: float = Field(gt=0, lt=1)
    cosine: float = Field(allow_inf_nan=False)
    """A pair is accepted if its cosine is strictly greater."""
    tar: float
    far_interval: Interval | None = None
    """The 95% confidence interval of the false-accept rate at `cosine`, for other people like these."""


class MeasuredOn(BaseModel):
    data: str
    """The last part of the data set's path. Models get passed on, so no other name is stored."""
    people: int
    images: int
    genuine_pairs: int
    impostor_pairs: int
    preprocessing: str
    """As `str(Preprocessing)` gives it."""
    flip: bool
    detector: str = ALIGNED
    """`default`, another detector's file name, or `aligned` if the images were crops already."""
    precision: str = "float32"


class Thresholds(BaseModel):
    points: list[Threshold] = Field(min_length=1)
    measured_on: MeasuredOn
    far: float = Field(default=USUAL_FAR, gt=0, lt=1)
    """The rate that applies where none is asked for."""

    def at(self, far: float) -> Threshold | None:
        """The stored threshold with the highest false-accept rate up to `far`. It never interpolates."""
        allowed = [point for point in self.points if point.far <= far * (1 + 1e-9)]  # 1e-3 / 10 is inexact
        return max(allowed, key=lambda point: point.far, default=None)

    @property
    def lowest_far(self) -> float:
        return min(point.far for point in self.points)

    def differences(self, *, preprocessing: str, flip: bool, detector: str = ALIGNED) -> list[str]:
        """Return the ways in which a use of the model differs from the measurement."""
        then, found = self.measured_on, []
        if preprocessing != then.preprocessing:
            found.append(f"measured with the preprocessing {then.preprocessing}, not {preprocessing}")
        if flip != then.flip:
            found.append(f"measured {'with' if then.flip else 'without'} flip fusion (--no-flip)")
        if detectors_differ(detector, then.detector):
            found.append(f"measured with the detector {then.detector}, not {detector}")
        return found


def rate_in_words(far: float) -> str:
    return f"about 1 in {1 / far:,.{0 if far <= 0.1 else 1}f} pairs of different people"


def detectors_differ(first: str, second: str) -> bool:
    """Whether two detectors' names are known to differ. Who aligned a crop cannot be known."""
    return first != second and ALIGNED not in (first, second)


def with_measured_preprocessing(
    model: Path, given: Overrides
) -> tuple[Overrides, Thresholds | InputError | None]:
    """Return `given`, completed by the preprocessing of the model's thresholds, and those thresholds.

    Unreadable thresholds come as their error, which matters only once a verdict is asked for.
    """
    try:
        thresholds = read_thresholds(model)
    except InputError as error:
        return given, error
    measured = thresholds and Preprocessing.from_text(thresholds.measured_on.preprocessing)
    if not measured or str(measured) == str(_stated_preprocessing(model)):
        return given, thresholds
    return given.over(Overrides(**vars(measured))), thresholds


def _stated_preprocessing(model: Path) -> Preprocessing | None:
    metadata = read_metadata(file := model_file(model))
    return read_settings(metadata, file).preprocessing if VERSION_KEY in metadata else None


def read_thresholds(model: Path) -> Thresholds | None:
    """Return the thresholds of a model file or a finished run, or None if none belong to its weights."""
    file = model_file(model)
    if (
        not _has_metadata(file)
        or _surely_has_none(file)
        or not (text := read_metadata(file).get(THRESHOLDS_KEY))
    ):
        return None
    try:
        fields = json.loads(text)
        refuse_newer(file, "thresholds", int(fields["format"]), FORMAT)
        thresholds, digest = Thresholds.model_validate(fields), fields["weights"]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{file}: its thresholds are corrupt. Replace them with {HOW_TO_MEASURE} and --overwrite."
        ) from error
    if digest != weights_digest(file):  # quantizers and graph optimisers copy the metadata
        log.warning("%s: was changed after its thresholds were measured, so they are ignored.", file)
        return None
    return thresholds


def digests_for_thresholds(model: Path) -> dict[Path, str]:
    """Return the digest of each file that can take thresholds. Call it before the model is opened."""
    return {file: weights_digest(file) for file in files_for_thresholds(model)}


def store_thresholds(
    model: Path, thresholds: Thresholds, measured: dict[Path, str] | None = None
) -> list[Path]:
    """Replace the thresholds of a model file, or of both files of a finished run, and return the files.

    `measured` is what `digests_for_thresholds` gave before the measurement.
    """
    digests = digests_for_thresholds(model)
    if measured not in (None, digests):
        raise InputError(
            f"{model}: was replaced while its thresholds were measured, so nothing was stored. Measure again."
        )
    first, *others = digests
    files = [first]
    for file in others:
        if read_metadata(file).get(PROVENANCE_KEY) == read_metadata(first).get(PROVENANCE_KEY):
            files.append(file)
        else:
            log.warning("%s: is another model than %s, so it gets no thresholds.", file, first.name)
    for file in files:
        text = json.dumps({"format": FORMAT, "weights": digests[file], **thresholds.model_dump()})
        _write_text(file, text)
    return files


def succeeding(model: Path, new: Thresholds, *, far_given: bool, overwrite: bool) -> Thresholds:
    """Return `new` as it may replace a model's thresholds.

    Unless `far_given`, its default rate is no higher than the earlier one or the usual one.
    Thresholds that rest on more evidence than `new` are replaced only with `overwrite`.
    """
    far = min(new.far, USUAL_FAR)
    for file in files_for_thresholds(model):
        try:
            old = read_thresholds(file)
        except InputError:
            if overwrite:
                continue
            raise
        if not old:
            continue
        is_weaker = new.measured_on.people < old.measured_on.people or new.lowest_far > old.lowest_far
        if is_weaker and not overwrite:
            raise InputError(
                f"{file}: has thresholds {_evidence(old)}, and the new ones are {_evidence(new)}. Nothing "
                "was stored. Measure on more people, or add --overwrite."
            )
        far = min(far, old.far)
    new = new if far_given else new.model_copy(update={"far": far})
    if not new.at(new.far):
        log.warning(
            "%s: these people give thresholds only down to FAR %g, and the default rate is %g. So `compare` "
            "decides only with --far, until you measure on more people.",
            model, new.lowest_far, new.far,
        )  # fmt: skip
    return new


def _evidence(thresholds: Thresholds) -> str:
    return f"from {thresholds.measured_on.people:,} people, down to FAR {thresholds.lowest_far:g}"


def holds_thresholds(file: Path) -> bool:
    """Whether a model file has thresholds, also ones that this release cannot read."""
    return _has_metadata(file) and THRESHOLDS_KEY in read_metadata(file)


def carry_thresholds(old: Path, new: Path) -> bool:
    """Copy thresholds to a file with the same weights. Return False if it states other preprocessing."""
    before, after = read_metadata(old), read_metadata(new)
    if read_settings(before, old).preprocessing != read_settings(after, new).preprocessing:
        return False
    _write_text(new, before[THRESHOLDS_KEY])
    return True


def files_for_thresholds(model: Path) -> list[Path]:
    """The files that `store_thresholds` would rewrite, or an error that says why it cannot."""
    candidates = [model / name for name in MODELS] if model.is_dir() else [model]
    if not (files := list(filter(_has_metadata, candidates))):
        raise InputError(
            f"{model}: cannot hold thresholds. Give a finished run, or an .onnx or .safetensors file, "
            "which `svface export` makes of any other model."
        )
    for file in files:
        if file.resolve().match("models--*/blobs/*"):
            raise InputError(
                f"{file}: is in the Hugging Face cache, which must not change. Give a copy of it."
            )
        if not (os.access(file, os.W_OK) and os.access(file.resolve().parent, os.W_OK)):
            raise InputError(f"{file}: is read-only, so it cannot take thresholds. Give a copy of it.")
    return files


def _write_text(file: Path, text: str) -> None:
    with atomic(file) as draft:
        (_copy_onnx if is_onnx(file) else _copy_safetensors)(file, draft, text)


def _copy_onnx(file: Path, draft: Path, text: str) -> None:
    import onnx

    model = load_graph(file)
    kept = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, kept | {THRESHOLDS_KEY: text})
    draft.write_bytes(model.SerializeToString())


def _copy_safetensors(file: Path, draft: Path, text: str) -> None:
    """The tensors are copied as bytes, because NumPy has no bfloat16."""
    with file.open("rb") as source, draft.open("wb") as target:
        header = read_header(source)
        header["__metadata__"] = (header.get("__metadata__") or {}) | {THRESHOLDS_KEY: text}
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)  # keeps the tensors aligned
        target.write(len(encoded).to_bytes(8, "little") + encoded)
        shutil.copyfileobj(source, target)


def _surely_has_none(file: Path) -> bool:
    """Whether an ONNX file lacks the key's bytes. That is much quicker than parsing it."""
    with suppress(OSError, ValueError), file.open("rb") as opened:
        if is_onnx(file) and 0 < file.stat().st_size < MAX_ONNX_BYTES:
            with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                return contents.rfind(THRESHOLDS_KEY.encode()) < 0
    return False


def _has_metadata(file: Path) -> bool:
    return file.suffix.lower() in (".onnx", ".safetensors") and os.path.isfile(file)  # noqa: PTH113
