"""`svface forget`: find a person, list what holds them, and erase it when asked."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...data.photos.names import plain_name
from ...data.record_images import Records
from ...inference.gallery.changes import did_you_mean
from ...inference.options import ModelChoice
from ...runtime.errors import InputError, Outage
from ...runtime.files import remove
from ...runtime.progress import working
from .models import notes_on_models
from .person import Target
from .place import ForeignSet, Place
from .survey import TEACHER_CACHE, Survey, user_caches
from .suspects import FaceSearch, Suspect, find_suspects, is_page_of_suspects, write_pictures

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForgetOptions:
    name: str
    places: Sequence[Path]
    also: Sequence[str] = ()
    """Other names of theirs. Like `images`, each may start with a place and a colon."""
    images: Sequence[str] = ()
    erase: bool = False
    faces: Sequence[Path] = ()
    model: ModelChoice | None = None
    threshold: float | None = None
    show: Path | None = None

    def __post_init__(self) -> None:
        if not plain_name(self.name):
            raise InputError(f"NAME: {self.name!r} is no name. Give the person's.")
        if bool(self.faces) != bool(self.model) or (self.threshold is not None and not self.faces):
            raise InputError("A search by face needs both --face PHOTO and --model MODEL.")
        if self.show and self.erase:
            raise InputError("--show: writes their pictures, and --yes erases them. Look first, then erase.")
        if self.show and self.show.exists() and not (self.show.is_file() and is_page_of_suspects(self.show)):
            raise InputError(f"{self.show}: already exists. Choose a new file.")

    def target(self, place: Path) -> Target:
        return Target.at(place, self.name, self.also, self.images)


@dataclass(frozen=True)
class Erasure:
    erased: bool
    """False for a listing."""
    images: int
    """Their images and faces in all `places` together."""
    places: list[dict[str, Any]]
    caches: list[Path]
    """These go whole, since they do not say whose faces they hold."""
    to_confirm: list[dict[str, Any]]
    cannot_erase: list[str]
    failures: list[str]
    """The places that could not be searched or changed."""
    hint: str = ""


def forget(options: ForgetOptions) -> Erasure:
    """Return what holds the person. With `options.erase` it is gone by then, but for the `failures`."""
    search = FaceSearch(options.model, options.faces, options.threshold) if options.model else None
    with working("Looking for them"):
        survey, places = Survey(options.places, options.target(Path("/"))), list[Place]()
        for path, kind in survey.places.items():
            with _noting(survey.beyond_reach if kind is ForeignSet else survey.failures, path):
                places.append(kind(path, options.target(path)))
    scores = _scores(places, search, survey.failures) if search else {}
    suspects = find_suspects(places, scores, search.threshold if search else 1)
    own = [place for place in places if not isinstance(place, ForeignSet)]
    found, with_them = (
        [place for place in own if place.has_them],
        [each for each in places if _had_them(each)],
    )
    given_caches = _without_unaffected(
        survey.caches, [each for each in places if each not in with_them], suspects
    )
    work = {place: paths for place in own if (paths := place.unfinished_work())}
    names = {name for place in places for name in place.target.names} | {plain_name(options.name)}

    def caches() -> list[Path]:
        return list(dict.fromkeys([*given_caches, *user_caches(names, [each.path for each in with_them])]))

    _warn_of_unused(options, places)
    everybody = (name for place in places for name in place.images.people)
    is_known = any(map(_had_them, own))
    beyond_reach = [note for place in places for note in place.beyond_reach] + survey.beyond_reach
    beyond_reach += _notes_on_origins(found, survey)
    beyond_reach += notes_on_models(survey, [place.path for place in with_them], names)
    result = Erasure(
        options.erase, sum(int(place.theirs.sum()) for place in found), list(map(_summary, found)),
        [*caches(), *(path for paths in work.values() for path in paths)], list(map(_plain, suspects)),
        beyond_reach, survey.failures,
        "" if with_them else did_you_mean(options.name, everybody).strip(),
    )  # fmt: skip
    if options.show:
        write_pictures(options.show, places, suspects, search)
        log.info("Wrote their pictures, and those to confirm, to %s.", options.show)
    if not options.erase:
        return result
    # Caches go first: after a kill, it is the places that show that there is more to do.
    if is_known or given_caches or work or result.cannot_erase:
        _remove_all(caches(), result.failures)
    for place in own:
        if place in found or place in work:
            with (
                _noting(result.failures, place.path),
                working(f"Erasing from {place.path}"),
                place.held() as now,
            ):
                for path in now.unfinished_work():
                    remove(path)
                if now.has_them:
                    now.erase()
    if not is_known:  # as for a mistyped name, which must not pass for an erasure
        raise _nobody(options, result, has_removed=bool(given_caches or work))
    _remove_all(caches(), result.failures)  # opening a set has indexed it again
    return result


@contextmanager
def _noting(failures: list[str], path: Path) -> Iterator[None]:
    """Note a failure in one place, which must not keep them in all the others."""
    try:
        yield
    except OSError as error:
        failures.append(f"{error.filename or path}: cannot be read or changed ({error.strerror}).")
    except (InputError, Outage) as error:
        failures.append(str(error))


def _remove_all(paths: Sequence[Path], failures: list[str]) -> None:
    for path in paths:
        with _noting(failures, path):
            remove(path)


def _notes_on_origins(places: Sequence[Place], survey: Survey) -> list[str]:
    """Name the sources of joined sets that were not searched, such as a vendor's numbered folders."""
    searched = {path.resolve() for path in survey.places}
    return [
        f"{origin}: gave {place.path} images of theirs, such as {image}. Erase them there too"
        for place in places
        for origin, image in place.origins().items()
        if Path(origin).resolve() not in searched
    ]


def _had_them(place: Place) -> bool:
    return place.has_them or place.was_erased


def _scores(places: Sequence[Place], search: FaceSearch, failures: list[str]) -> dict[Place, np.ndarray]:
    scores = {}
    for place in filter(lambda place: len(place.images), places):
        with _noting(failures, place.path):
            scores[place] = search.scores(place)
    return scores


def _without_unaffected(
    caches: Sequence[Path], others: Sequence[Place], suspects: Sequence[Suspect]
) -> list[Path]:
    """Spare the teachers' caches of the `others`, the sets that show no sign of them."""
    stores = (place.images.store for place in others if all(each.place is not place for each in suspects))
    spared = {store.dataset.fingerprint[:16] for store in stores if isinstance(store, Records)}
    return [
        path for path in caches if not ((name := TEACHER_CACHE.fullmatch(path.name)) and name[1] in spared)
    ]


def _warn_of_unused(options: ForgetOptions, places: Sequence[Place]) -> None:
    """Warn of each confirmation that matches nothing, since it may be mistyped."""
    entries = [("--also", each, [each], list[str]()) for each in options.also]
    for flag, entry, also, images in entries + [("--image", each, [], [each]) for each in options.images]:
        targets = ((Target.at(place.path, "", also, images), place) for place in places)
        if not any(
            own.select(place.images).any() or own.images & place.their_images() for own, place in targets
        ):
            log.warning("%s %s: matches no image in these places.", flag, entry)


def _summary(place: Place) -> dict[str, Any]:
    labels = Counter(map(place.images.person, np.flatnonzero(place.theirs).tolist()))
    return {
        "path": place.path,
        "kind": place.kind,
        "images": labels.total(),
        "labels": dict(labels),
        "traces": place.traces,
    }


def _plain(suspect: Suspect) -> dict[str, Any]:
    words = {"flag": suspect.flag, "value": suspect.value, "why": suspect.describe()}
    return words | {"images": suspect.images, "score": suspect.score}


def _nobody(options: ForgetOptions, result: Erasure, *, has_removed: bool) -> InputError:
    unconfirmed = [
        f"{each['flag']} {each['value']} would confirm {each['why']}" for each in result.to_confirm[:5]
    ]
    first = f"No set or gallery of svface's there has {options.name!r}, so none was changed. {result.hint}"
    removed = ["The caches and the unfinished work there were removed all the same."] * has_removed
    lines = first.strip(), *removed, *unconfirmed, *result.failures, *result.cannot_erase[:20]
    return InputError("\n  ".join(lines))
