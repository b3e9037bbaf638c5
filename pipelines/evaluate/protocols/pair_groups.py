"""Error rates by group for a list of pairs, as RFW and BFW have them."""

import logging
from collections.abc import Sequence

import numpy as np

from ...metrics.groups import Group, Groups
from ...metrics.intervals import Errors
from ...metrics.roc import tar_at_far, usual_far

log = logging.getLogger(__name__)


def rate_groups(
    scores: np.ndarray,
    pairs: np.ndarray,
    same: np.ndarray,
    names: Sequence[str],
    groups: Sequence[str],
    far: float | None,
) -> Groups | None:
    """Return each group's error rates at one threshold. A pair is in a group if both its images are."""
    far = far or usual_far(int((~same).sum()))
    if (threshold := tar_at_far(scores[same], scores[~same], far).threshold) is None:
        log.warning("FAR %g needs %d impostor pairs, so there are no rates by group.", far, 1 / far)
        return None
    people, wrong = people_of(pairs, same, names), (scores > threshold) != same
    titles, numbers = np.unique(groups, return_inverse=True)
    within = np.where(np.equal(*numbers[pairs.T]), numbers[pairs[:, 0]], -1)

    def errors(chosen: np.ndarray, sides: int) -> Errors:
        owners = (people[pairs[each, :sides]].ravel() for each in (chosen & wrong, chosen))
        by_person, totals = (np.bincount(each, minlength=people.max() + 1) for each in owners)
        return Errors(by_person, totals, sides)

    rated = {}
    for number, title in enumerate(titles.tolist()):
        if title:
            own, images = within == number, int((numbers == number).sum())
            rated[title] = Group.of(errors(own & ~same, 2), errors(own & same, 1), far, images, None)
    return Groups.of(far, threshold, rated)


def folders_of(names: Sequence[str]) -> list[str]:
    return [name.rpartition("/")[0] for name in names]


def people_of(pairs: np.ndarray, same: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Number each image's person. Genuine pairs join images, as do folders if impostors are of two."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    folders = np.unique(folders_of(names), return_inverse=True)[1]
    are_people = np.equal(*folders[pairs[~same].T]).mean() < 0.01
    nodes = folders if are_people else np.arange(len(names))
    links = coo_array((np.ones(same.sum()), tuple(nodes[pairs[same].T])), shape=(len(names),) * 2)
    return connected_components(links, directed=False)[1][nodes]
