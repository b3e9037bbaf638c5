"""The commands that use a trained model: `svface embed` and `svface compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.runtime.job import Job
from ..entry_points import on_ranks
from .model_options import RecognizerFlags, far_option
from .options import Images, Model, Nproc, Overwrite
from .output import Printout, listed


def embed(
    model: Model,
    images: Annotated[Path, typer.Argument(help="A folder of images at any depth, a list, or a data set.")],
    out: Annotated[Path, typer.Argument(help="The .npz file to write.")],
    root: Images = None,
    *,
    flags: RecognizerFlags,
    nproc: Nproc = 1,
    overwrite: Overwrite = False,
) -> Printout:
    """Write the L2-normalised embedding of the main face of every photo, or of every aligned crop."""
    from ...pipelines.inference.embed import embed
    from ...pipelines.models.files import replacing

    if not overwrite:
        replacing.require_free(out, replacing.EMBEDDINGS)
    done = on_ranks(partial(embed, flags.model(model), images, out, root, overwrite=overwrite), nproc)
    lines = [f"Wrote {done['images']:,} embeddings of dimension {done['dim']} to {out}"]
    lines += [f"Turned upright: {done['turned']:,}"] if done["turned"] else []
    for key, title in ("skipped", "Skipped"), ("poor", "Embedded, but too poor for a verdict"):
        lines += listed(title, done[key]) if done[key] else []
    return Printout(done, *lines)


def compare(
    model: Model,
    first: Annotated[Path, typer.Argument(help="A photo.")],
    second: Annotated[Path, typer.Argument(help="The photo to compare it with.")],
    far: Annotated[
        float | None, far_option("Decide at this false-accept rate. By default, at the one that was stored.")
    ] = None,
    *,
    flags: RecognizerFlags,
) -> Printout:
    """The cosine of two photos' main faces and, by the model's stored threshold, if they are one person."""
    from ...pipelines.data.photos.given import named_pixels
    from ...pipelines.inference.face_pipeline import NoThreshold
    from ...pipelines.inference.recognizer import open_pipeline, poor_among, subjects
    from ...pipelines.models.files.thresholds import rate_in_words

    pipeline, point, causes = open_pipeline(flags.model(model), Job.alone()), None, []
    try:
        point = pipeline.operating_point(far)
    except NoThreshold as error:
        if far:
            raise
        causes.append(str(error))
    pair = subjects(pipeline, named_pixels([first, second]))
    cosine = float(pair[0].face.embedding @ pair[1].face.embedding)
    photos = [
        {
            "path": str(path),
            "faces": face.faces,
            "box": face.box.astype(float).round(2).tolist(),
            "score": face.score,
            "turn": face.turn,
        }
        for path, (_, _, face) in zip((first, second), pair, strict=True)
        if pipeline.detector
    ]
    undecided = " ".join([f"{cause}." for cause in poor_among(pair)] + causes) or None
    result: dict[str, Any] = {"cosine": cosine, "same_person": None, "undecided": undecided}
    result |= {"threshold": point and point.cosine, "far": point and point.far}
    verdict = f"Undecided. {undecided}"
    if point and not undecided:
        result["same_person"] = same = cosine > point.cosine
        answer = "The same person" if same else "Not shown to be the same person"
        verdict = (
            f"{answer}: the threshold for FAR {point.far:g} is {point.cosine:.4f}, and it rejected "
            f"{1 - point.tar:.1%} of genuine pairs. It accepts {rate_in_words(point.far)}."
        )
    quality = [each.face.quality for each in pair]
    result |= {"quality": quality, "photos": photos, "preprocessing": str(pipeline.embedder.preprocessing)}
    scores = f"Cosine: {cosine:.4f}", f"Quality: {quality[0]:.2f} and {quality[1]:.2f}"
    return Printout(result, *scores, *map(_taken, photos), verdict)


def _taken(photo: dict[str, Any]) -> str:
    left, top, right, bottom = map(round, photo["box"])
    seen = "1 face" if photo["faces"] == 1 else f"{photo['faces']} faces; took the largest and most central"
    turned = f", turned upright by {photo['turn']} degrees clockwise" if photo["turn"] else ""
    return f"{photo['path']}: {seen}, from ({left}, {top}) to ({right}, {bottom}){turned}"
