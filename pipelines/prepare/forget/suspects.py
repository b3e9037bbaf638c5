"""People and images that may be the target too. They are only shown, until the user confirms them."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...data.photos.given import named_pixels
from ...data.photos.images import inline_jpeg, resize
from ...data.photos.names import NOBODY, letters_of
from ...inference.extraction import Extractor, unit_or_zero
from ...inference.gallery.open_gallery import OpenGallery
from ...inference.options import ModelChoice
from ...inference.passes import run_pass
from ...inference.recognizer import PoorFace, open_pipeline, poor_among, subjects
from ...report.rendering import PAGE_START, write_page
from ...runtime.blocks import Advance
from ...runtime.errors import InputError
from ...runtime.files import atomic
from ...runtime.job import Job
from .person import Target, labelled
from .place import GalleryPlace, Place

USUAL_COSINE, FAR = 0.35, 1e-4
PICTURES, SIDE = 12, 112
OWN_PAGE_START = PAGE_START + b"faces to confirm"


@dataclass(frozen=True)
class Suspect:
    flag: str
    """`--also` for a person, or `--image` for one image."""
    value: str
    why: str
    score: float | None
    place: Place
    positions: Sequence[int]
    """In the place's images. An image that a cleaning has dropped has none."""

    @property
    def images(self) -> int:
        return len(self.positions) or 1

    def describe(self) -> str:
        cosine = "" if self.score is None else f" (cosine {self.score:.2f})"
        return f"{self.images:,} image(s): {self.why}{cosine}"


class FaceSearch:
    """Compares every face of a place with a few photos of the target."""

    def __init__(self, model: ModelChoice, photos: Sequence[Path], threshold: float | None) -> None:
        self._job = Job.alone()
        self._pipeline = open_pipeline(model, self._job)
        found = subjects(self._pipeline, named_pixels(photos))
        if all(each.face.poor for each in found):
            raise PoorFace(f"{'; '.join(poor_among(found))}. Give a better photo.")
        self.faces = [each.face for each in found if not each.face.poor]
        self._rows = np.stack([face.embedding for face in self.faces])
        stored = self._pipeline.thresholds and self._pipeline.thresholds.at(FAR)
        self.threshold = threshold if threshold is not None else stored.cosine if stored else USUAL_COSINE

    def scores(self, place: Place) -> np.ndarray:
        """Return each image's cosine with the most similar photo."""
        images, pipeline = place.images, self._pipeline
        if isinstance(place, GalleryPlace):
            try:
                OpenGallery(place.path, pipeline)
            except InputError as error:
                raise InputError(
                    f"{place.path}: was searched by name alone. To search it by face too, give the model "
                    "and the preprocessing that it was enrolled with."
                ) from error
            scores = (place.contents.embeddings @ self._rows.T).max(1) if place.contents.names else []
            return np.append(scores, np.zeros(len(place.contents.waiting)))
        extractor = Extractor(pipeline.embedder, pipeline.detector, pipeline.flip)

        def score(blocks: Sequence[range], advance: Advance) -> Generator[np.ndarray, None, None]:
            for rows in extractor.blocks(images, blocks, advance):
                yield (unit_or_zero(pipeline.embedder, rows) @ self._rows.T).max(1)

        return np.concatenate(
            [rows for _, rows in run_pass(images, self._job, f"Searching {place.path}", score)]
        )


def find_suspects(
    places: Sequence[Place], scores: Mapping[Place, np.ndarray], threshold: float
) -> list[Suspect]:
    """Return who may be the target too, the most similar face first. `scores` are those of a `FaceSearch`."""
    theirs = _untagged(name for place in places for name in place.their_images())
    found = [each for place in places for each in _suspects_in(place, theirs, scores.get(place), threshold)]
    leads = theirs | _untagged(each.place.images.name(at) for each in found for at in each.positions)
    why = "it was dropped, may be on the review page, and is theirs or in doubt elsewhere"
    found += [
        Suspect("--image", f"{place.path}:{name}", why, None, place, [])
        for place in places
        for name in place.dropped_images()
        if not leads.isdisjoint(_untagged([name]))
    ]
    return sorted(found, key=lambda each: -(each.score or 0))


def _untagged(names: Iterable[str]) -> set[str]:
    """Return images' names, also without the tag of a joined set. A bare key is another image in each set."""
    return {each for name in names for each in (name, name.partition("/")[2]) if "/" in each}


def _suspects_in(
    place: Place, elsewhere: set[str], scores: np.ndarray | None, threshold: float
) -> Iterator[Suspect]:
    """Yield who may be the target. `elsewhere` names the images that other places have as theirs."""
    images, reasons = place.images, defaultdict[int, dict[int, str]](dict)
    worded = Target(frozenset(name for name in place.target.names if not name.isdecimal()))
    spellings = set(map(letters_of, place.target.names)) - {""}
    is_spelled_alike = [letters_of(name) in spellings for name in images.people]

    def reason(at: int, person: str, name: str) -> str:
        if scores is not None and scores[at] > threshold:
            return "the face is alike"
        if name in elsewhere or name.partition("/")[2] in elsewhere:
            return "another place has it as theirs"
        if person in place.joined_with:
            return "`clean` took them for this person"
        # The upper folders of an absolute path are no people.
        if worded.is_in_path("/".join(name.split("/")[-2:]) if name.startswith("/") else name):
            return "its path has their name"
        return "the name is nearly theirs" * is_spelled_alike[images.labels[at]]

    for at, (person, name) in enumerate(labelled(images)):
        if person and not place.theirs[at] and (why := reason(at, person, name)):
            reasons[int(images.labels[at])][at] = why
    sizes = np.bincount(images.labels[(images.labels != NOBODY) & ~place.theirs])
    for label, found in reasons.items():
        is_person = 2 * len(found) > sizes[label]
        for group in [list(found)] if is_person else ([at] for at in found):
            best = group[0] if scores is None else max(group, key=scores.__getitem__)
            flag, name = ("--also", images.person(best)) if is_person else ("--image", images.name(best))
            own = np.flatnonzero((images.labels == label) & ~place.theirs).tolist() if is_person else group
            score = None if scores is None else round(float(scores[best]), 3)
            yield Suspect(flag, f"{place.path}:{name}", found[best], score, place, own)


def is_page_of_suspects(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(OWN_PAGE_START)) == OWN_PAGE_START


def write_pictures(
    file: Path, places: Sequence[Place], suspects: Sequence[Suspect], search: FaceSearch | None
) -> None:
    """Write a page that shows what is theirs above each suspect."""

    def pictures(place: Place, positions: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        return place.images.take(np.array(positions, int)).sample(PICTURES).decoded()

    rows = [("The photos that you gave", "", iter([face.crop for face in search.faces]))] if search else []
    rows += [
        (f"Theirs in {place.path}", "", pictures(place, np.flatnonzero(place.theirs)))
        for place in places
        if place.theirs.any()
    ]
    rows += [
        (f"{each.flag} {each.value}", each.describe(), pictures(each.place, each.positions))
        for each in suspects
    ]
    encoded = [
        (title, text, [inline_jpeg(resize(crop, SIDE)) for crop in crops]) for title, text, crops in rows
    ]
    with atomic(file) as draft:
        write_page(draft, Path(__file__).with_suffix(".html"), rows=encoded)
        draft.chmod(0o600)
