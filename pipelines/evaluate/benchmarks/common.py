"""How every evaluation opens its model, and how it describes and keeps its results."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...data.photos.image_set import ImageSet
from ...inference.collapse import warn_if_strangers_alike
from ...inference.embedder import Embedder
from ...inference.space import share_space, spaces_of
from ...models.files.card import card_rows
from ...models.files.paths import is_finished_run, owner_of_best
from ...models.files.thresholds import read_thresholds
from ...models.preprocessing import Overrides
from ...report.results import Comparison, Results
from ...runtime.errors import OVERWRITE, InputError
from ...runtime.files import writing
from ...runtime.job import Job
from ...runtime.run_files import BEST
from .model_embeddings import ModelEmbeddings
from .options import Evaluation
from .saved_embeddings import SavedEmbeddings

log = logging.getLogger(__name__)

EmbeddingSource = ModelEmbeddings | SavedEmbeddings


def open_source(evaluation: Evaluation, job: Job) -> EmbeddingSource:
    if save := evaluation.save:
        job.on_main(lambda: _require_writable(save))
    if evaluation.gallery_model:
        evaluation = replace(evaluation, overrides=Overrides())
    if not _is_saved(evaluation.model):
        return ModelEmbeddings(evaluation, job)
    given = {f"--{name}": value is not None for name, value in vars(evaluation.overrides).items()}
    given |= {"--no-flip": not evaluation.flip, "--precision": evaluation.precision != "float32"}
    if flag := next(filter(given.get, given), None):
        raise InputError(f"{flag}: saved embeddings are used as they are. Drop it, or give a model.")
    return SavedEmbeddings(evaluation.model)


def open_gallery_source(evaluation: Evaluation, queries: EmbeddingSource, job: Job) -> EmbeddingSource | None:
    """Open the model of --gallery-model. --mean, --std and --bgr are for this one, the older of the two."""
    if not evaluation.gallery_model:
        return None
    gallery = open_source(replace(evaluation, model=evaluation.gallery_model, gallery_model=None), job)
    if gallery.dim != queries.dim:
        raise InputError(
            f"--gallery-model: has {gallery.dim} dimensions and {evaluation.model} has {queries.dim}, so "
            "their embeddings cannot be compared. Give a teacher and its student of the same dimension."
        )
    if (
        isinstance(queries, ModelEmbeddings)
        and isinstance(gallery, ModelEmbeddings)
        and not share_space(spaces_of(queries.embedder), spaces_of(gallery.embedder))
    ):
        log.warning("--gallery-model: neither model is known to be in the other's embedding space.")
    return gallery


def open_baseline(evaluation: Evaluation, job: Job) -> EmbeddingSource | None:
    """Open the model of --baseline. It has its own preprocessing, and shares the other options."""
    if not (model := evaluation.baseline):
        return None
    if not _is_saved(model):
        return ModelEmbeddings(replace(evaluation, model=model, overrides=evaluation.baseline_overrides), job)
    if evaluation.baseline_overrides:
        raise InputError("--baseline: saved embeddings are used as they are. Drop the flags for its input.")
    return SavedEmbeddings(model)


def add_comparison(
    results: Results, found: Comparison, baseline: EmbeddingSource, evaluation: Evaluation
) -> None:
    """Name the baseline in a comparison, and add that to the results."""
    assert evaluation.baseline
    new, old = evaluation.model.resolve(), evaluation.baseline.resolve()
    found.model = f"{old.parent.name}/{old.name}" if old.name == new.name else old.name
    if isinstance(baseline, ModelEmbeddings):
        found.notes.append(f"The baseline's input: {baseline.embedder.preprocessing}")
    results.baseline, results.figures["baseline"] = found, found.figures


def _is_saved(model: Path) -> bool:
    return model.suffix.lower() in (".npz", ".npy")


def _require_writable(save: Path) -> None:
    if save.suffix.lower() != ".json":
        raise InputError(f"{save}: results are written as JSON. End the name in .json.")
    with writing(save):
        if save.exists():
            try:
                Results.read(save)
            except InputError as error:
                raise InputError(
                    f"{save}: already exists, and holds no scores of svface's. Choose another --save."
                ) from error
        tempfile.TemporaryFile(dir=next(filter(Path.exists, save.absolute().parents))).close()


def require_same_inputs(evaluation: Evaluation, results: Results) -> None:
    """Refuse to save over the results of other images or options, which this evaluation cannot make again."""
    if not (save := evaluation.save) or evaluation.overwrite or not save.exists():
        return
    if (earlier := Results.read(save)).inputs != results.inputs:
        raise InputError(f"{save}: holds the scores of other images or options ({earlier.name}). {OVERWRITE}")


def finish(
    results: Results,
    source: EmbeddingSource,
    evaluation: Evaluation,
    job: Job,
    gallery: EmbeddingSource | None = None,
    shown: ImageSet | None = None,
) -> Results:
    """Describe and keep the results. `shown` are the images that they name or picture."""
    results.name += "" if evaluation.flip else "-no-flip"
    if evaluation.gallery_model:
        results.name += f"-against-{evaluation.gallery_model.stem}"
        fed = f", from {gallery.embedder.preprocessing}" if isinstance(gallery, ModelEmbeddings) else ""
        results.notes.append(f"Each pair's second image is embedded by {evaluation.gallery_model.name}{fed}")
    if evaluation.groups:  # so that each grouping is kept
        results.name += f"-by-{evaluation.groups.stem}"
    results.notes.append(source.note)
    results.figures["flip"], given = None, None
    if isinstance(source, ModelEmbeddings):
        given, precision = source.embedder.preprocessing, source.embedder.precision
        results.notes.append(f"Input: {given}")
        if precision != "float32":
            results.name += f"-{precision}"
            results.notes.append(f"Computed in {precision}")
        results.figures |= {"flip": evaluation.flip, "preprocessing": str(given), "precision": precision}
        results.model = job.on_main(partial(_card, source.embedder, evaluation.model))
    warn_if_strangers_alike(results.curves.impostor, given)

    def keep() -> None:
        sources = [evaluation.images, *shown.sources()] if shown else []
        run, kept = evaluation.model, results
        if owner := owner_of_best(run):
            notes = [f"Of the best validation's model, in {BEST}/", *results.notes]
            run, kept = owner, results.model_copy(update={"name": f"{results.name}-{BEST}", "notes": notes})
        # With other preprocessing they are not the run's scores.
        if is_finished_run(run) and (gallery or not evaluation.overrides):
            try:
                kept.keep_in(run, sources)
            except InputError as error:
                log.warning("The run's report will lack these scores. %s", error)
        if evaluation.save:
            require_same_inputs(evaluation, results)
            (results if evaluation.pictures else results.without_pictures()).write(evaluation.save, sources)

    job.on_main(keep)
    return results


def _card(embedder: Embedder, model: Path) -> dict[str, str]:
    thresholds = None
    with suppress(InputError):  # the scores do not depend on them
        thresholds = read_thresholds(model)
    rows = card_rows(
        embedder.dim, embedder.side, str(embedder.preprocessing), embedder.provenance, thresholds
    )
    return {"Model": model.resolve().name, **rows}
