"""Which people of a labelled set a model was trained on. Their error rates do not hold for others."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from ...data.dataset import Dataset
from ...data.exclusion import excluded_classes
from ...data.formats.sources import open_source
from ...data.photos.names import plain_name
from ...data.photos.reading import Reading
from ...inference.extraction import examples
from ...models.files.metadata import parse_provenance
from ...models.files.paths import run_of
from ...runtime.errors import InputError, SvfaceError
from ...runtime.outages import Patience
from ...runtime.run_files import CONFIG

log = logging.getLogger(__name__)

MOST_TRAINED_ON = 0.1  # of the people. A few namesakes are usual in large sets, and hardly move a threshold


def require_unseen(model: Path, provenance: str, path: Path, people: Collection[str]) -> None:
    """Refuse to store thresholds from the `people` at `path` if the model is known to have seen many."""
    stated = parse_provenance(provenance)
    if "data_fingerprint" not in stated:
        return
    names, seen = set(map(plain_name, people)), set[str]()
    # The run's data may be gone, and `path` may be no training set.
    with suppress(SvfaceError, OSError, yaml.YAMLError, KeyError, TypeError):
        seen = names.intersection(_trained_on(run_of(model) or model, path))
    if not seen and stated.get("identities") == len(names):
        with suppress(SvfaceError):
            seen = names if Dataset([path.absolute()], ()).fingerprint == stated["data_fingerprint"] else seen
    found = f"{len(seen):,} of its {len(names):,} people are in the training set of {model}"
    if len(seen) > MOST_TRAINED_ON * len(names):
        raise InputError(
            f"{path}: {found} ({examples(sorted(seen))}), so its thresholds would accept far more strangers "
            "than they state. Give other people. If these only share the names, rename them."
        )
    if seen:
        log.warning("%s: %s (%s).", path, found, examples(sorted(seen)))


def _trained_on(run: Path, measured: Path) -> Iterator[str]:
    """Yield the names of a run's people. Numbers count only if they are those of the set `measured`."""
    data = yaml.safe_load((run / CONFIG).read_bytes())["data"]
    images = Path(data["images"]) if data.get("images") else None
    reading = Reading(data.get("person_depth"), images, patience=Patience(0))
    paths = list(map(Path, data["train"]))
    sources = [open_source(path, reading) for path in paths]
    left_out = excluded_classes(sources, list(map(str, data["exclude"])), reading)
    for path, source, excluded in zip(paths, sources, map(set, left_out), strict=True):
        is_measured = path.resolve() == measured.resolve()
        for label, name in enumerate(source.names() or map(str, source.index.identities.tolist())):
            if label not in excluded and (is_measured or not name.isdecimal()):
                yield plain_name(name)
