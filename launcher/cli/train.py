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
from ..distributed.launch import launch
from .early_errors import refuse_missing
from .options import AsJson, Config, Nproc, Overrides, Overwrite, face_config
from .output import show, stdout_kept_clean, table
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
    as_json: AsJson = False,
) -> None:
    """From photos to named faces: align, train, clean, verify by group, export in int8, enroll, identify."""
    with stdout_kept_clean():
        from ...pipelines.demo.prepare import prepare_demo
        from ...pipelines.runtime.gpus import hide_unusable_gpus

        hide_unusable_gpus()
        steps = prepare_demo(
            out or Path("runs/demo-photos" if photos else "runs/demo"), overrides or [], photos
        )
        if steps.alignment:
            aligned = launch(partial(entry_points.align, steps.alignment), steps.nproc)
            print(*alignment_lines(aligned), sep="\n", flush=True)
            steps.hold_out()
        result = launch(partial(entry_points.train, steps.config), steps.nproc)
        for words in steps.after_training():
            _show_and_run(context, [os.path.relpath(w) if isinstance(w, Path) else str(w) for w in words])
        print(flush=True)
    faces = "faces" if photos else "synthetic faces"
    scores = [f"Accuracy on {faces} of unseen people: {score:.4f}" for score in result["val"].values()]
    show(result, as_json, *scores, f"ONNX model: {result['onnx']}", kept=True)


def _show_and_run(context: typer.Context, words: list[str]) -> None:
    """Print a stage's command and run it. With few people or steps it may fail, and the demo goes on."""
    print(f"\n$ svface {shlex.join(words)}", flush=True)
    try:
        context.find_root().command.main(words, standalone_mode=False)
    except Stopped:
        raise
    except SvfaceError as error:
        log.warning("The demo leaves this stage out. %s", error)


def train(config: Config, overrides: Overrides = None, nproc: Nproc = 1, as_json: AsJson = False) -> None:
    """Train a model, or resume the run in the config's `out`."""
    settings = face_config(config, overrides)
    refuse_missing(settings.data.train, settings.out, partial(_open_training_data, settings))
    with stdout_kept_clean():
        result = launch(partial(entry_points.train, settings), nproc)
    scores = [f"Accuracy on {name}: {score:.4f}" for name, score in result["val"].items()]
    show(
        result,
        as_json,
        f"Finished at step {result['step']}",
        *scores,
        f"ONNX model: {result['onnx']}",
        kept=True,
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
    as_json: AsJson = False,
) -> None:
    """Write the HTML report of a run, or compare and rank several."""
    with stdout_kept_clean():
        from ...pipelines.report.page import Report

        page = (found := Report(runs)).write(out, overwrite)
    if not (ranking := found.ranking):
        show({"report": str(page), "ranking": []}, as_json, f"Wrote {page}")
        return
    result = {"report": str(page), "ranking": list(map(vars, ranking.standings))}
    show(result, as_json, ranking.basis, table(ranking.TITLES, ranking.rows()), f"Wrote {page}")
