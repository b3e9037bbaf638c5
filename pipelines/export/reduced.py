"""A float16 or int8 ONNX file, which appears only once it has been compared with the float32 one."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from ..data.synthetic_photos import stranger_crops
from ..evaluate.protocols.pairs import PairSet, embed_pairs, load_pairs, score_pairs
from ..inference.embedder import Embedder
from ..inference.extraction import normalise
from ..inference.onnx_embedder import OnnxNetwork, onnx_embedder
from ..inference.space import spaces_of
from ..models.files.digest import load_graph, read_metadata
from ..models.files.exported import Reduced, Validation
from ..models.files.metadata import (
    PRECISION_KEY,
    SPACES_KEY,
    VERSION_KEY,
    describe_onnx,
    earlier_guess,
    imported_from,
    noting_guess,
    read_settings,
)
from ..models.files.model_input import scaled
from ..models.files.onnx import export_model
from ..models.files.session import is_onnx, open_session
from ..models.files.weights import locate_weights
from ..models.preprocessing import Overrides
from ..models.settings import ModelSettings
from ..runtime.errors import InputError, SvfaceError, first_line
from ..runtime.files import Check, atomic
from ..runtime.hardware.device import choose_device
from ..runtime.job import Job
from ..runtime.temporary import temporary_folder
from ..runtime.threads import batched
from .conversion import Feed, saturates_in_int8, to_float16, to_int8
from .samples import real_crops
from .sizes import onnx_bytes

log = logging.getLogger(__name__)

SAMPLED, CHECKED_SHARE, CHECKED = 320, 5, 64  # one crop in five is kept out of the calibration
# Of the mean cosine to float32. Sound int8 files reach about 0.99, and float16 ones 0.9999.
LEAST_COSINE, USUAL_COSINE = {"float16": 0.99, "int8": 0.9}, 0.98
TIMED_SECONDS, FEWEST_ROUNDS = 1.0, 5
REMEDIES = {
    "float16": "Its values may be too large for float16. Keep float32, or try int8.",
    "int8": "Calibrate on crops like its training data, check --mean, --std and --bgr, or take float16.",
}


def export_reduced(
    model: Path,
    out: Path,
    overrides: Overrides,
    precision: str,
    data: Path | None,
    val: Path | None,
    check: Check | None = None,
) -> Reduced:
    pairs, cpu = load_pairs(val) if val else None, choose_device("cpu")
    with atomic(out, [locate_weights(model)], check) as draft, temporary_folder() as name:
        folder, source = Path(name), model
        if not is_onnx(model):
            export_model(model, source := folder / "float32.onnx", overrides)
            overrides = Overrides()
        reference = onnx_embedder(source, cpu, overrides)
        size = _size_in_float32(source, model)
        if data:
            crops = real_crops(data, SAMPLED, reference)
            checked = crops[::CHECKED_SHARE]
            del crops[::CHECKED_SHARE]
        elif pairs:
            crops, checked = [], list(map(pairs.images.pixels, range(len(pairs.images))[:CHECKED]))
        else:
            crops, checked = [], stranger_crops(CHECKED)

        try:
            if precision == "int8":
                converted = to_int8(source, folder, _feeds(reference, crops), _needs_seven_bits())
            else:
                converted = to_float16(source, folder)
            onnx.helper.set_model_props(converted, _metadata(source, reference, precision, overrides))
            draft.write_bytes(converted.SerializeToString())
            reduced = onnx_embedder(draft, cpu)
            found = reduced.raw(checked, flip=False)
        except OSError:
            raise
        except Exception as error:  # the tools' errors share no narrower base
            raise SvfaceError(
                f"{out}: not written, because onnxruntime cannot convert {model} to {precision} "
                f"({first_line(error)}). Try the versions in svface's constraints.txt."
            ) from error
        expected = reference.checked(reference.raw(checked, flip=False), ["a crop"] * len(checked))
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        cosines = _checked_cosines(found, expected, out, precision)
        seconds, float32_seconds = _seconds_per_crop(reduced, reference)
        return Reduced(
            path=out,
            max_error=float(errors.max()),
            precision=precision,
            bytes=draft.stat().st_size,
            float32_bytes=size,
            seconds=seconds,
            float32_seconds=float32_seconds,
            speedup=float32_seconds / seconds,
            cosine=float(cosines.mean()),
            min_cosine=float(cosines.min()),
            checked_on=f"{len(checked)} {'crops' if data or pairs else 'synthetic faces'}",
            val=_validation(reduced, reference, pairs) if pairs else None,
        )


def _size_in_float32(source: Path, model: Path) -> int:
    graph = load_graph(source).graph
    types = {tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1}
    if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8}:
        raise InputError(f"{model}: is in float16 or int8 already. Give the float32 model that it came from.")
    return onnx_bytes(source)


def _needs_seven_bits() -> bool:
    if saturates := saturates_in_int8():
        log.warning(
            "This CPU has no VNNI, so the weights get 7 bits. Export on the kind of CPU that will serve."
        )
    return saturates


def _network(embedder: Embedder) -> OnnxNetwork:
    assert isinstance(embedder.network, OnnxNetwork)
    return embedder.network


def _feeds(embedder: Embedder, crops: list[np.ndarray]) -> Iterator[Feed]:
    network = _network(embedder)
    for batch in batched(crops, size := network.batch or 1):
        images = scaled(embedder.stacked(batch), embedder.preprocessing)
        yield network.feed(np.resize(images, (size, *images.shape[1:])))


def _metadata(source: Path, reference: Embedder, precision: str, overrides: Overrides) -> dict[str, str]:
    """Return a reduced file's metadata.

    A foreign model gets svface's too: its preprocessing could not be inferred from the converted graph.
    """
    stated, own = read_metadata(source), {"dim": reference.dim, "side": reference.side}
    is_ours = VERSION_KEY in stated
    settings = read_settings(stated, source) if is_ours else ModelSettings.stored({"name": "imported", **own})
    provenance = json.loads(imported_from(source, "an ONNX file"))
    with suppress(ValueError, TypeError, RecursionError):
        provenance = dict(json.loads(reference.provenance))
    provenance |= {PRECISION_KEY: precision, SPACES_KEY: spaces_of(reference).astype(float).round(5).tolist()}
    is_guess = bool(not is_ours or earlier_guess(reference.provenance)) and not overrides.settles_scaling
    settings = settings.model_copy(update=vars(reference.preprocessing))
    metadata = describe_onnx(settings, noting_guess(json.dumps(provenance), is_guess))
    in_words = str(reference.preprocessing) + "; assumed" * is_guess
    return metadata if is_ours else metadata | {"preprocessing": in_words}


def _checked_cosines(found: np.ndarray, expected: np.ndarray, out: Path, precision: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        cosines = np.einsum("ij,ij->i", normalise(found.astype(float)), normalise(expected.astype(float)))
    if not (mean := cosines.mean()) >= LEAST_COSINE[precision]:
        cause = f"have a cosine of {mean:.3f} to float32's" if np.isfinite(mean) else "are zero or not finite"
        raise SvfaceError(f"{out}: not written, because its embeddings {cause}. {REMEDIES[precision]}")
    if mean < USUAL_COSINE:
        log.warning("The cosine to float32 is only %.3f. Check the accuracy with --val.", mean)
    return cosines


def _seconds_per_crop(*embedders: Embedder) -> list[float]:
    """Time each model for one crop on one core, in turns so that a busy spell slows both."""
    networks, times = list(map(_network, embedders)), [list[float]() for _ in embedders]
    sessions = [open_session(network.path, "cpu", threads=1) for network in networks]
    noise = np.random.default_rng(0).uniform(size=(networks[0].batch or 1, *networks[0].trial_shape[1:]))
    while len(times[0]) <= FEWEST_ROUNDS or sum(map(sum, times)) < TIMED_SECONDS:
        for network, session, own in zip(networks, sessions, times, strict=True):
            feed, started = network.feed(noise), time.perf_counter()
            session.run([network.output], feed)
            own.append(time.perf_counter() - started)
    return [median(own[1:]) / len(noise) for own in times]


def _validation(reduced: Embedder, reference: Embedder, pairs: PairSet) -> Validation:
    now, before = (
        score_pairs(embed_pairs(each, pairs, Job.without_torch()), pairs, flip=True)
        for each in (reduced, reference)
    )
    return Validation(
        now.accuracy, before.accuracy, now.accuracy - before.accuracy,
        now.threshold, before.threshold, now.threshold - before.threshold,
    )  # fmt: skip
