"""The commands that make and show a run: `svface demo`, `svface train` and `svface report`."""

import logging
import os
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...pipelines.runtime.errors import Stopped, SvfaceError
from .. import entry_points
from ..entry_points import on_ranks
from .early_errors import refuse_missing
from .options import Config, Nproc, Overrides, Overwrite, face_config
from .output import Printout, table
from .photos import alignment_lines

if TYPE_CHECKING:
    from ...pipelines.recognize.config import FaceConfig

log = logging.getLogger(__name__)


def demo(
    context: typer.Context,
    out: Annotated[
        Path | None, typer.Option(help="Where the crops and the run go: runs/demo, or runs/demo-photos.")
    ] = None,
    photos: Annotated[
        Path | None, typer.Option(help="Your own photos, with one folder per identity.")
    ] = None,
    overrides: Overrides = None,
) -> Printout:
    """From photos to named faces: align, train, clean, verify by group, export in int8, enroll, identify."""
    from ...pipelines.demo.prepare import prepare_demo
    from ...pipelines.prepare.align.run import align
    from ...pipelines.runtime.gpus import hide_unusable_gpus

    hide_unusable_gpus()
    steps = prepare_demo(out or Path("runs/demo-photos" if photos else "runs/demo"), overrides or [], photos)
    if steps.alignment:
        aligned = on_ranks(partial(align, steps.alignment), steps.nproc, needs_torch=True)
        print(*alignment_lines(aligned), sep="\n", flush=True)
        steps.hold_out()
    result = on_ranks(partial(entry_points.train, steps.config), steps.nproc, trains=True)
    for words in steps.after_training():
        _show_and_run(context, [os.path.relpath(w) if isinstance(w, Path) else str(w) for w in words])
    print(flush=True)
    faces = "faces" if photos else "synthetic faces"
    scores = [f"Accuracy on {faces} of unseen people: {score:.4f}" for score in result["val"].values()]
    return Printout(result, *scores, f"ONNX model: {result['onnx']}", kept=True)


def _show_and_run(context: typer.Context, words: list[str]) -> None:
    """Print a stage's command and run it. With few people or steps it may fail, and the demo goes on."""
    print(f"\n$ svface {shlex.join(words)}", flush=True)
    try:
        context.find_root().command.main(words, standalone_mode=False)
    except Stopped:
        raise
    except SvfaceError as error:
        log.warning("The demo leaves this stage out. %s", error)


def train(config: Config, overrides: Overrides = None, nproc: Nproc = 1) -> Printout:
    """Train a model, or resume the run in the config's `out`."""
    settings = face_config(config, overrides)
    refuse_missing(settings.data.train, settings.out, partial(_open_training_data, settings))
    result = on_ranks(partial(entry_points.train, settings), nproc, trains=True)
    scores = [f"Accuracy on {name}: {score:.4f}" for name, score in result["val"].items()]
    return Printout(
        result, f"Finished at step {result['step']}", *scores, f"ONNX model: {result['onnx']}", kept=True
    )


def _open_training_data(config: "FaceConfig") -> None:
    from ...pipelines.recognize.training_data import open_training_data

    open_training_data(config)


def report(
    runs: Annotated[
        list[Path], typer.Argument(help="Run folders, a sweep's folder, or results from `eval --save`.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="By default the run's report.html, or comparison.html here.")
    ] = None,
    overwrite: Overwrite = False,
) -> Printout:
    """Write the HTML report of a run, or compare and rank several."""
    from ...pipelines.report.page import Report

    page = (found := Report(runs)).write(out, overwrite)
    if not (ranking := found.ranking):
        return Printout({"report": str(page), "ranking": []}, f"Wrote {page}")
    result = {"report": str(page), "ranking": ranking.standings}
    return Printout(result, ranking.basis, table(ranking.TITLES, ranking.rows()), f"Wrote {page}")
