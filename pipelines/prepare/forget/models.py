"""The runs and model files that have learnt from the person, which only training anew makes forget."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...checkpoints.history import newest_manifest
from ...data.class_keys import ClassKeys
from ...models.files.digest import read_metadata, weights_digest
from ...models.files.metadata import WEIGHTS_KEY, parse_provenance
from ...runtime.errors import InputError
from ...runtime.run_files import CLASSES, MODEL_FILE
from .survey import Survey

RELATIONS = {"parent": "trained on from", "teacher": "distilled from", WEIGHTS_KEY: "exported from"}


def notes_on_models(survey: Survey, sets: Sequence[Path], names: Collection[str]) -> Iterator[str]:
    """Yield what is known of each run and model. `sets` are those that have or had the person."""
    theirs = {path.resolve() for path in sets}
    found = {run: why for run, own in survey.runs.items() if (why := _trained_on(run, own, theirs, names))}
    origins = {path: _origin(path, is_run=path in survey.runs) for path in survey.models}
    for ancestor in (queue := list(found)):
        digests = _digests(survey.models[ancestor])
        for path, origin in origins.items():
            how = next((words for key, words in RELATIONS.items() if str(origin.get(key)) in digests), None)
            if how and path not in found:
                found[path] = f"was {how} {ancestor}, which has learnt from them"
                queue.append(path)
    for path in survey.models:
        if path in found:
            yield f"{path}: {found[path]}. Train it anew"
        elif path in survey.runs:
            yield f"{path}: a run. If its sets, its parent or its teacher had them, train it anew"
        else:
            yield f"{path}: a model. If it was trained on them, train it again"


def _trained_on(run: Path, own: Sequence[Path], theirs: set[Path], names: Collection[str]) -> str:
    """Return the evidence that a run's `own` sets had them, or nothing."""
    with suppress(InputError):  # the run is then named all the same
        if (classes := ClassKeys.read(run / CLASSES)) and any(map(classes.has_name, names)):
            return "its models were trained on them, and checkpoints hold their centre"
    shared = [path for path in own if {path.resolve(), path.resolve().parent} & theirs]
    return f"its models were trained on {shared[0]}, which has or had them" if shared else ""


def _origin(path: Path, *, is_run: bool) -> Mapping[str, object]:
    """Return the digests that a run or a model states, by the keys of `RELATIONS`."""
    with suppress(InputError):
        if not is_run:
            return parse_provenance(read_metadata(path).get("provenance", ""))
        manifest = newest_manifest(path)
        return manifest.progress.model_dump() if manifest else _origin(path / MODEL_FILE, is_run=False)
    return {}


def _digests(files: Sequence[Path]) -> set[str]:
    """Return all digests by which a later model can name one of these files."""
    digests = set()
    for file in files:
        with suppress(InputError):
            digests.add(str(_origin(file, is_run=False).get(WEIGHTS_KEY) or weights_digest(file)))
    return digests
