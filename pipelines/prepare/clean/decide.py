"""From embeddings to decisions: the searches across ranks, then their findings combined on rank 0."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from ...metrics.nearest import NEIGHBOUR, nearest
from ...metrics.tiles import arrays_for
from ...runtime.blocks import BlockFolder, BlockTable, ranges
from .calibration import calibrate_centres, calibrate_images
from .centres import Clusters, find_clusters
from .decisions import DECISION, DROPPED, Decisions, Kind
from .duplicates import BLOCK, find_originals, sketch_all
from .embeddings import EmbeddedSets, cosines
from .merging import merge
from .thresholds import histogram

MOST_SEPARATED = 3
QUERY_BLOCK, NEIGHBOURS = 8192, 4
LOWEST_FLOOR = 1e-6  # so that a row of zeros matches nothing
STRAYS = "With outliers kept, an image of a benchmark's person under another label stays in the set."
MOVED = Kind.RELABELLED, Kind.MERGED


def decide(
    workspace: BlockFolder,
    embedded: EmbeddedSets,
    given: Mapping[str, float],
    precedence: np.ndarray | None = None,
) -> Decisions | None:
    """Decide about every image. All ranks call it, and rank 0 gets the result.

    Of labels that are one person, that with the lowest `precedence` names them.
    """
    job, table, labels = workspace.job, embedded.table, embedded.labels
    sketches = sketch_all(workspace, table)
    readable = sketches["bytes"] > 0
    usable = np.any(sketches["bits"], axis=1)  # a poor face has no embedding either
    images = job.on_main(lambda: calibrate_images(table, labels, usable, embedded.copy_cosines, given))

    originals = find_originals(workspace, table, sketches, images.duplicate.value, images.correlation)
    votes = workspace.array(
        "votes", "Grouping duplicates", lambda: _votes(originals, labels, sketches["bytes"] * usable)
    )
    clusters = find_clusters(workspace, table, labels, votes, images.outlier.value, images.link)
    centres = job.on_main(
        lambda: calibrate_centres(table, labels, clusters, images, embedded.benchmark, given)
    )

    search = partial(_search, workspace, table, clusters.centres)
    floor = np.inf if centres.merge.is_off else centres.merge_floor
    neighbours = search("neighbours", "Comparing identities", None, clusters.centres, floor)
    genuine = images.verification.genuine_cosine if images.verification else 0.0
    merges = workspace.array(
        "merges",
        "Merging identities",
        lambda: merge(clusters, neighbours.whole(), centres.merge, genuine, precedence),
    )
    suspects = np.flatnonzero(votes & (~clusters.is_member | (clusters.scores < images.suspect)))
    homes = search("homes", "Relabelling outliers", suspects, clusters.centres, centres.relabel.value)
    loose = np.flatnonzero(votes & (clusters.sizes == 0)[labels])
    floor = centres.overlap_floor if len(embedded.benchmark) and not centres.overlap.is_off else np.inf
    overlaps = search("overlaps", "Finding overlap", None, embedded.benchmark, floor)
    loose_overlaps = search("loose-overlaps", "Finding overlap", loose, embedded.benchmark, floor)
    if not job.is_main:
        return None

    verdicts, best = _Verdicts(labels, readable, usable, clusters, merges), overlaps.whole()[:, 0]
    verdicts.merge_labels()
    home_scores = verdicts.drop_or_relabel_outliers(suspects, homes.whole())
    verdicts.drop_duplicates(table, originals, votes)
    verdicts.separate(loose)
    verdicts.drop_overlap(best, loose, loose_overlaps.whole()[:, 0], centres.overlap.value)

    thresholds = {
        "outlier": images.outlier,
        "relabel": centres.relabel,
        "merge": centres.merge,
        "duplicate": images.duplicate,
    }
    images.outlier.histograms["images against their own label"] = histogram(clusters.scores[votes])
    centres.relabel.histograms["outliers that match another label"] = histogram(home_scores)
    centres.merge.histograms["close labels"] = histogram(merges["score"][merges["other"] >= 0])
    if len(embedded.benchmark):
        thresholds["overlap"] = centres.overlap
        centres.overlap.histograms["labels close to a benchmark"] = histogram(
            best["score"][best["index"] >= 0]
        )
    tar = images.verification.tar if images.verification else None
    misses_strays = len(embedded.benchmark) > 0 and images.outlier.is_off and images.outlier.given
    return Decisions(
        verdicts.rows, verdicts.typical, thresholds, tar, images.warnings + [STRAYS] * misses_strays
    )


def _votes(originals: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return which images count for their label. Of copies only the largest does, or they would cluster."""
    votes, copies = sizes > 0, _with_copies(originals)
    order = copies[np.lexsort((-sizes[copies].astype(np.int64), labels[copies], originals[copies]))]
    repeats = (originals[order[1:]] == originals[order[:-1]]) & (labels[order[1:]] == labels[order[:-1]])
    votes[order[1:][repeats]] = False
    return votes


def _with_copies(originals: np.ndarray) -> np.ndarray:
    return np.flatnonzero((np.bincount(originals) > 1)[originals])


def _search(
    workspace: BlockFolder,
    table: BlockTable,
    centres: np.ndarray,
    name: str,
    title: str,
    positions: np.ndarray | None,
    vectors: np.ndarray,
    floor: float,
) -> BlockTable:
    """Find the nearest `vectors` to some images, or else to each centre. A floor above 1 finds none."""
    count = len(centres if positions is None else positions)
    arrays, floor = arrays_for(count * len(vectors), workspace.job), max(floor, LOWEST_FLOOR)
    gallery, among_themselves = arrays.put(vectors), positions is None and vectors is centres

    def in_block(block: range) -> np.ndarray:
        if floor > 1:
            return np.full((len(block), NEIGHBOURS), np.array((-1, 0), NEIGHBOUR))
        own, diagonal = slice(block.start, block.stop), block.start if among_themselves else None
        queries = centres[own] if positions is None else table.take(positions[own], "embedding")
        return nearest(queries, gallery, arrays, keep=NEIGHBOURS, floor=floor, diagonal=diagonal)

    return workspace.table(name, title, ranges(count, QUERY_BLOCK), in_block)


class _Verdicts:
    """A decision for each image. A later step overrules an earlier one."""

    def __init__(
        self,
        labels: np.ndarray,
        readable: np.ndarray,
        usable: np.ndarray,
        clusters: Clusters,
        merges: np.ndarray,
    ) -> None:
        self._labels, self._clusters, self._merges = labels, clusters, merges
        self._group = merges["group"]
        self.rows = np.full(len(labels), np.array((Kind.NONE, -1, -1, np.nan), DECISION))
        self._set(np.flatnonzero(~readable), Kind.UNREADABLE, np.nan)
        self._set(np.flatnonzero(readable & ~usable), Kind.POOR, np.nan)

        fit = np.where(clusters.is_member, np.nan_to_num(clusters.scores, nan=1), -np.inf)
        best = np.full(len(merges), -2, np.float32)
        np.maximum.at(best, labels, fit)
        self.typical = np.full(len(merges), -1)
        self.typical[labels[fit == best[labels]]] = np.flatnonzero(fit == best[labels])

    def merge_labels(self) -> None:
        follows = self._clusters.is_member | (self.rows["kind"] == Kind.POOR)
        positions = np.flatnonzero(follows & (self._merges["other"] >= 0)[self._labels])
        labels = self._labels[positions]
        group, other, score = (self._merges[name][labels] for name in ("group", "other", "score"))
        kinds = np.where(group != labels, Kind.MERGED, Kind.NOT_MERGED)
        self._set(positions, kinds, score, self._group[other], self.typical[other])

    def drop_or_relabel_outliers(self, suspects: np.ndarray, homes: np.ndarray) -> np.ndarray:
        """Move each suspect that matches exactly one other person, and drop the other outliers.

        Return the scores of all matches.
        """
        labels, scores = self._labels[suspects], self._clusters.scores[suspects]
        outliers = ~self._clusters.is_member[suspects]
        self._set(suspects[outliers], Kind.OUTLIER, scores[outliers], -1, self.typical[labels[outliers]])

        is_match = (homes["index"] >= 0) & (homes["index"] != labels[:, None])
        best = homes[np.arange(len(homes)), is_match.argmax(1)]
        target = self._group[best["index"]]
        is_clear = is_match.any(1) & ~(is_match & (self._group[homes["index"]] != target[:, None])).any(1)
        moves = is_clear & (outliers | ((target != self._group[labels]) & (best["score"] > scores)))
        # An image can miss its own label's centre, and match that of a label which has joined it.
        kinds = np.where(target == labels, Kind.NONE, Kind.RELABELLED)[moves]
        self._set(
            suspects[moves], kinds, best["score"][moves], target[moves], self.typical[best["index"][moves]]
        )
        return best["score"][is_match.any(1)]

    def drop_duplicates(self, table: BlockTable, originals: np.ndarray, votes: np.ndarray) -> None:
        """Drop all copies of an image but the one that best fits its own label."""
        copies = _with_copies(originals)
        kinds, is_member = self.rows["kind"][copies], self._clusters.is_member[copies]
        fit = np.nan_to_num(self._clusters.scores[copies], nan=-1)
        is_moved = np.isin(kinds, MOVED)
        order = copies[
            np.lexsort((-fit, is_moved, ~is_member, kinds == Kind.OUTLIER, ~votes[copies], originals[copies]))
        ]
        _, firsts, groups = np.unique(originals[order], return_index=True, return_inverse=True)
        kept = order[firsts][groups]
        dropped, kept = order[order != kept], kept[order != kept]
        for block in ranges(len(dropped), BLOCK):
            pair = dropped[block.start : block.stop], kept[block.start : block.stop]
            scores = np.minimum(cosines(*(table.take(side, "embedding") for side in pair)), 1)
            self._set(pair[0], Kind.DUPLICATE, scores, self._moved_to(pair[0]), pair[1])

    def separate(self, loose: np.ndarray) -> None:
        """Make each image an identity where a label's few images all disagree, since any may be right."""
        left = loose[self.rows["kind"][loose] == Kind.OUTLIER]
        labels = self._labels[left]
        start = np.searchsorted(labels, labels)
        number = np.arange(len(left)) - start + 1
        are_few = np.searchsorted(labels, labels, side="right") - start <= MOST_SEPARATED
        self._set(left[are_few & (number == 1)], Kind.NONE, np.nan)
        moved = are_few & (number > 1)
        scores = self._clusters.scores[left[moved]]
        self._set(left[moved], Kind.SEPARATED, scores, number[moved], left[start[moved]])

    def drop_overlap(
        self, best: np.ndarray, loose: np.ndarray, loose_best: np.ndarray, threshold: float
    ) -> None:
        """Drop each group of which a label matches a benchmark. `best` has each centre's match."""
        of_group = np.full(len(best), np.array((-1, 0), NEIGHBOUR))
        matched = np.flatnonzero(best["index"] >= 0)
        matched = matched[np.argsort(-best["score"][matched], kind="stable")]
        groups, firsts = np.unique(self._group[matched], return_index=True)
        of_group[groups] = best[matched[firsts]]

        kinds = self.rows["kind"]
        is_relabelled = kinds == Kind.RELABELLED
        found = of_group[np.where(is_relabelled, self.rows["target"], self._group[self._labels])]
        stays_alone = ~is_relabelled[loose]
        found[loose[stays_alone]] = loose_best[stays_alone]
        is_close = (found["index"] >= 0) & ~np.isin(kinds, DROPPED)
        is_same = is_close & (found["score"] >= threshold)
        for kind, chosen in (
            (Kind.OVERLAP, is_same),
            (Kind.NEAR_OVERLAP, is_close & ~is_same & (kinds == Kind.NONE)),
        ):
            at = np.flatnonzero(chosen)
            self._set(at, kind, found["score"][at], self._moved_to(at), found["index"][at])

    def _moved_to(self, positions: np.ndarray) -> np.ndarray:
        """Return the new labels of moved images.

        A dropped one keeps its, for a user who overrules the drop.
        """
        rows = self.rows[positions]
        return np.where(np.isin(rows["kind"], MOVED), rows["target"], -1)

    def _set(
        self,
        positions: np.ndarray,
        kind: Kind | np.ndarray,
        score: np.ndarray | float,
        target: np.ndarray | int = -1,
        match: np.ndarray | int = -1,
    ) -> None:
        for name, values in ("kind", kind), ("score", score), ("target", target), ("match", match):
            self.rows[name][positions] = values
