"""Error rates by group, all at one shared threshold."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel

from .intervals import Errors, Interval

FEWEST_PEOPLE, FEWEST_GENUINE, FEWEST_EXPECTED = 10, 30, 3

Rate = Literal["far", "frr"]
RATES: tuple[Rate, ...] = "far", "frr"


class Group(BaseModel):
    """One group's error rates. They are of the pairs within it, and None if it has no such pair."""

    far: float | None
    frr: float | None
    far_interval: Interval | None
    frr_interval: Interval | None
    false_accepts: int
    false_rejects: int
    impostor_pairs: int
    genuine_pairs: int
    people: int
    images: int
    """Those that were embedded."""
    no_face: int | None
    """Photos in which no face was found. They are in no pair. None if no detector ran."""
    too_small: list[Rate]
    """The rates that it has too few people or pairs to be judged on."""

    @classmethod
    def of(cls, accepts: Errors, rejects: Errors, far: float, images: int, no_face: int | None) -> Self:
        """Rate a group by its errors.

        A group that is too small to show the target `far` can still show that it is plainly above it.
        """
        shows_far = far * accepts.pairs >= FEWEST_EXPECTED or (
            accepts.count >= FEWEST_EXPECTED and (accepts.interval or (0, 1))[0] > far
        )
        enough: dict[Rate, bool] = {
            "far": accepts.people >= FEWEST_PEOPLE and shows_far,
            "frr": rejects.people >= FEWEST_PEOPLE and rejects.pairs >= FEWEST_GENUINE,
        }
        return cls(
            far=accepts.rate,
            frr=rejects.rate,
            far_interval=accepts.interval,
            frr_interval=rejects.interval,
            false_accepts=accepts.count,
            false_rejects=rejects.count,
            impostor_pairs=accepts.pairs,
            genuine_pairs=rejects.pairs,
            people=int(((accepts.pairs_by_person + rejects.pairs_by_person) > 0).sum()) or min(images, 1),
            images=images,
            no_face=no_face,
            too_small=[rate for rate in RATES if not enough[rate]],
        )


class Disparity(BaseModel):
    """The gap between the worst and the best of the groups that are large enough to judge."""

    worst: str
    best: str
    ratio: float | None
    """Of the worst rate to the best. None if the best group had no error."""
    distinct: bool
    """Whether their intervals lie apart."""


class Groups(BaseModel):
    """Every group's error rates at one threshold, and the gaps between the groups."""

    far: float
    threshold: float
    groups: dict[str, Group]
    ratios: dict[Rate, Disparity | None]

    @classmethod
    def of(cls, far: float, threshold: float, groups: Mapping[str, Group]) -> Self:
        ratios = {rate: _disparity(groups, rate) for rate in RATES}
        return cls(far=far, threshold=threshold, groups=dict(groups), ratios=ratios)

    @property
    def figures(self) -> dict[str, object]:
        """The groups' figures, as --json prints them."""
        fields = self.model_dump()
        return {
            "groups": fields["groups"],
            "group_ratios": fields["ratios"],
            "group_threshold": self.threshold,
        }


def _disparity(groups: Mapping[str, Group], rate: Rate) -> Disparity | None:
    judged = {name: getattr(group, rate) for name, group in groups.items() if rate not in group.too_small}
    if len(judged) < 2:
        return None
    best, *_, worst = sorted(judged, key=judged.__getitem__)
    (low, _), (_, high) = (getattr(groups[name], f"{rate}_interval") for name in (worst, best))
    ratio = judged[worst] / judged[best] if judged[best] else None
    return Disparity(worst=worst, best=best, ratio=ratio, distinct=low > high)
