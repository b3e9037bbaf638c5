"""The default threshold of each step, and whether the model is strong enough to use them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...runtime.blocks import BlockTable
from .centres import Clusters
from .thresholds import (
    FEWEST_PAIRS,
    ImpostorModel,
    ModelQuality,
    StepThreshold,
    histogram,
    impostors_of,
    same_label_scores,
    sample,
    verification,
)

OUTLIER_FAR = 1e-2
SUSPECT_FAR = 1e-4  # members that score below this are compared with the other identities too
FALSE_MATCHES = 3e-3  # expected in one search of a gallery, and in no gallery above LOOSEST_FAR
FALSE_MERGES = 1e-2  # expected in the whole set
LOOSEST_FAR = 1e-6
NEAR_MISS = 10  # times the FAR
MOST_CHANCES = 1000
COPY_QUANTILE, LOOSEST_COPY, STRICTEST_COPY = 0.02, 0.8, 0.995
CORRELATION, WEAK_CORRELATION = 0.9, 0.998
WEAK_TAR, GOOD_TAR = 0.6, 0.9
FEW_IDENTITIES, FEWEST_BENCHMARK_PAIRS = 20, 30_000
NEVER = 2.0


@dataclass(frozen=True)
class ImageCalibration:
    """The thresholds for pairs of images, and how well the model tells those apart."""

    impostors: ImpostorModel | None
    verification: ModelQuality | None
    outlier: StepThreshold
    duplicate: StepThreshold
    is_weak: bool
    warnings: list[str]

    @property
    def correlation(self) -> float:
        """The correlation that two duplicates' thumbnails need. It is higher with a weak model."""
        return WEAK_CORRELATION if self.is_weak else CORRELATION

    def link(self, images: int) -> float:
        """Return the cosine that links two of a label's `images`. More images need a higher one."""
        return self._stricter(OUTLIER_FAR / min(max(images * (images - 1) // 2, 1), MOST_CHANCES))

    @property
    def suspect(self) -> float:
        """The cosine with its own label below which an image is compared with the other labels too."""
        return self._stricter(SUSPECT_FAR)

    def _stricter(self, far: float) -> float:
        if self.outlier.is_off or not self.impostors:
            return self.outlier.value
        rise = self.impostors.threshold(far) - self.impostors.threshold(OUTLIER_FAR)
        return self.outlier.value + rise * min(1, (1 - self.outlier.value) / (2 * rise + 1e-9))


@dataclass(frozen=True)
class CentreCalibration:
    """The thresholds for identities' centres. Scores from a floor up to its threshold are only listed."""

    relabel: StepThreshold
    merge: StepThreshold
    merge_floor: float
    overlap: StepThreshold
    overlap_floor: float


def calibrate_images(
    table: BlockTable,
    labels: np.ndarray,
    usable: np.ndarray,
    copies: np.ndarray,
    given: Mapping[str, float],
) -> ImageCalibration:
    """Choose the thresholds for pairs of images. `copies` are the cosines of re-encoded copies."""
    chosen = sample(usable)
    embeddings = table.take(chosen, "embedding")
    impostors = impostors_of(embeddings, labels[chosen], embeddings, labels[chosen])
    same_label = same_label_scores(table, labels, usable)
    can_verify = impostors and len(same_label) >= FEWEST_PAIRS // 4
    verified = verification(same_label, impostors, OUTLIER_FAR) if impostors and can_verify else None
    is_weak = not impostors or bool(verified and verified.tar < WEAK_TAR)

    usual = impostors.threshold(OUTLIER_FAR) if impostors and not is_weak else -1.0
    outlier = StepThreshold.choose(impostors, given.get("outlier"), usual)
    copy = np.clip(np.quantile(copies, COPY_QUANTILE) if len(copies) else 1, LOOSEST_COPY, STRICTEST_COPY)
    duplicate = StepThreshold.choose(impostors, given.get("duplicate"), float(copy))
    duplicate.histograms["same label (sample)"] = histogram(same_label)
    duplicate.histograms["re-encoded test copies"] = histogram(copies)
    identities = np.count_nonzero(np.bincount(labels[usable]))
    warnings = _warnings(impostors is not None, verified, int(identities))
    return ImageCalibration(impostors, verified, outlier, duplicate, is_weak, warnings)


def calibrate_centres(
    table: BlockTable,
    labels: np.ndarray,
    clusters: Clusters,
    images: ImageCalibration,
    benchmark: np.ndarray,
    given: Mapping[str, float],
) -> CentreCalibration:
    chosen, members = sample(clusters.sizes > 0), sample(clusters.is_member, 1500)
    centres, count = clusters.centres[chosen], int(np.count_nonzero(clusters.sizes))
    to_images = impostors_of(table.take(members, "embedding"), labels[members], centres, chosen)
    to_images = to_images or images.impostors
    to_centres = impostors_of(centres, chosen, centres, chosen) or to_images
    # A set's own look-alikes, such as infants and relatives, need not be in the benchmarks.
    theirs, to_benchmark = benchmark[sample(np.count_nonzero(benchmark, axis=1) > 0, 1500)], to_images
    if len(theirs) * len(centres) >= FEWEST_BENCHMARK_PAIRS:
        to_benchmark = impostors_of(centres, chosen, theirs, np.full(len(theirs), -1))

    def at(impostors: ImpostorModel | None, far: float) -> float:
        return impostors.threshold(far) if impostors else NEVER

    match_far = min(FALSE_MATCHES / max(count, 1), LOOSEST_FAR)
    merge_far = min(FALSE_MERGES / max(count * (count - 1) / 2, 1), LOOSEST_FAR / 100)
    overlap_far = min(FALSE_MATCHES / max(len(benchmark), 1), LOOSEST_FAR)
    is_trusted = not images.is_weak
    relabel = StepThreshold.choose(
        to_images,
        None if images.outlier.is_off else given.get("relabel"),  # only outliers move
        at(to_images, match_far) if is_trusted and not images.outlier.is_off else NEVER,
    )
    merge = StepThreshold.choose(
        to_centres, given.get("merge"), at(to_centres, merge_far) if is_trusted else NEVER
    )
    overlap = StepThreshold.choose(to_benchmark, given.get("overlap"), at(to_benchmark, overlap_far))
    return CentreCalibration(
        relabel,
        merge,
        min(merge.value, at(to_centres, match_far)),
        overlap,
        min(overlap.value, at(to_benchmark, NEAR_MISS * overlap_far)),
    )


def _warnings(has_impostors: bool, verified: ModelQuality | None, identities: int) -> list[str]:
    limited = (
        "Unless thresholds are given, only copies with the same pixels are dropped and no label is changed. "
        "People in a benchmark may be missed."
    )
    if not has_impostors:
        return [f"There are too few images with different labels to calibrate thresholds. {limited}"]
    warnings = []
    if not verified:
        warnings.append("Hardly any label has two images, so the model's strength cannot be checked.")
    elif verified.tar < GOOD_TAR:
        measured = f"it accepts about {verified.tar:.0%} of genuine pairs at a FAR of {OUTLIER_FAR:g}"
        warnings.append(
            f"The model is too weak to clean this data: {measured}, and {WEAK_TAR:.0%} are needed. {limited} "
            "Check that the images are aligned crops and that --mean, --std and --bgr suit the model, or "
            "give a stronger one."
            if verified.tar < WEAK_TAR
            else f"The model is weak on this data: {measured}. Some correct images will be dropped as "
            "outliers. Check the review page, or give a stronger model."
        )
    if identities < FEW_IDENTITIES:
        warnings.append(f"With only {identities} identities, the false-accept rates are rough estimates.")
    return warnings
