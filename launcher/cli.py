"""The svface command: parse, call, print. Each command imports its pipeline late, to keep --help quick."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..pipelines import __version__
from ..pipelines.detect.choice import DEFAULT, MIN_SCORE, SIDE, DetectorChoice
from ..pipelines.runtime.errors import InputError, SvfaceError
from . import advice_cli, bench_cli, detector_cli, eval_cli, photos_cli, submit_cli, works
from .across_ranks import rank_command
from .launch import exit_with, launch, leave_rank_0_time
from .options import (
    AsJson,
    Config,
    Detector,
    DetectSide,
    Images,
    LandmarkCnn,
    MinScore,
    Model,
    NoFlip,
    Nproc,
    Overrides,
    face_config,
    new_app,
)
from .output import plain, show, start_logging, stdout_kept_clean
from .place import own_rank
from .signals import hold_stop_signals

app = new_app("Train face recognition models on millions of identities.")
app.add_typer(eval_cli.app, name="eval")
app.add_typer(bench_cli.app, name="bench")
app.add_typer(detector_cli.app, name="detector")
app.command()(photos_cli.detect)
app.command()(photos_cli.align)
app.command()(submit_cli.submit)
app.command()(advice_cli.plan)
app.command()(advice_cli.doctor)

PROBLEMS_SHOWN = 20


def _print_version(asked: bool) -> None:
    if asked:
        print(f"svface {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    start_logging(own_rank())


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(help="Where the crops and the run go: runs/demo, or runs/demo-photos.")
    ] = None,
    photos: Annotated[
        Path | None, typer.Option(help="A folder a person, to use instead of synthetic photos.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """From photos to a checked ONNX model: detect, align, train on two ranks, verify and export."""
    with stdout_kept_clean():
        from ..pipelines.recognize.demo import prepare_demo

        steps = prepare_demo(
            out or Path("runs/demo-photos" if photos else "runs/demo"), overrides or [], photos
        )
        if steps.alignment:
            aligned = launch(partial(works.align, steps.alignment), steps.nproc)
            print(*photos_cli.alignment_lines(aligned), sep="\n", flush=True)
            steps.hold_out()
        result = launch(partial(works.train, steps.config), steps.nproc)
    faces = "faces" if photos else "synthetic faces"
    scores = [f"Accuracy on {faces} of unseen people: {score:.4f}" for score in result["val"].values()]
    show(result, as_json, *scores, f"ONNX model: {result['onnx']}")


@app.command()
def inspect(
    data: Annotated[Path, typer.Argument(help="A RecordIO set or a folder of people.")],
    as_json: AsJson = False,
) -> None:
    """Check every record of a data set."""
    with stdout_kept_clean():
        from ..pipelines.data.inspect import inspect_data

        found = inspect_data(data)
    sizes = ", ".join(f"{size} ({count:,})" for size, count in found.sizes.items())
    summary = (
        f"{found.images:,} usable images of {found.identities:,} identities",
        f"Sizes: {sizes or 'none'}",
    )
    show(plain(found), as_json, *summary, *_listed("Problems", found.problems))


@app.command()
def pack(
    folder: Annotated[
        Path,
        typer.Argument(help="What `align` wrote, or crops in a folder a person. For a .bin, a pairs list."),
    ],
    out: Annotated[Path, typer.Argument(help="A new folder for the RecordIO set, or a new .bin file.")],
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Pack aligned crops into one train.rec, train.idx and property, or a list's pairs into a .bin."""
    if out.suffix.lower() == ".bin" and not folder.is_dir():
        from ..pipelines.evaluate.pack_pairs import pack_pairs

        pairs = pack_pairs(folder, out, images)
        show(plain(pairs), as_json, f"Packed {pairs.pairs:,} pairs of {pairs.images:,} images into {out}")
        return
    if images or folder.is_file():
        raise InputError(f"{out}: is no .bin. Give a pairs list and a .bin, or two folders and no --images.")
    with stdout_kept_clean():
        from ..pipelines.data.pack import pack

        packed = pack(folder, out)
    summary = f"Packed {packed.images:,} images of {packed.identities:,} identities into {out}"
    show(plain(packed), as_json, summary, *_listed("Skipped", packed.skipped))


@app.command()
def train(config: Config, overrides: Overrides = None, nproc: Nproc = 1, as_json: AsJson = False) -> None:
    """Train a model, or resume the run in the config's `out`."""
    with stdout_kept_clean():
        result = launch(partial(works.train, face_config(config, overrides)), nproc)
    scores = [f"Accuracy on {name}: {score:.4f}" for name, score in result["val"].items()]
    show(result, as_json, f"Finished at step {result['step']}", *scores, f"ONNX model: {result['onnx']}")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or findings from `eval --save`.")],
    out: Annotated[
        Path | None, typer.Option(help="By default a lone run's report.html, or comparison.html here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draw a run, or compare several, on one self-contained page."""
    with stdout_kept_clean():
        from ..pipelines.evaluate.report import write_report

        page = write_report(*runs, out=out)
    show({"report": str(page)}, as_json, f"Wrote {page}")


@app.command()
def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The .onnx, .safetensors or arcface_torch .pt file to write.")],
    as_json: AsJson = False,
) -> None:
    """Export a model, and check an ONNX file against torch."""
    with stdout_kept_clean():
        from ..pipelines.export.onnx import export_model

        exported = export_model(model, out)
    show(
        plain(exported),
        as_json,
        f"Wrote {exported.path}; largest error against torch {exported.max_error:.1e}",
    )


@app.command()
def embed(
    model: Model,
    images: Annotated[Path, typer.Argument(help="A folder of images, searched at any depth.")],
    out: Annotated[Path, typer.Argument(help="The .npz file to write.")],
    aligned: Annotated[bool, typer.Option("--aligned", help="The images are aligned face crops.")] = False,
    no_flip: NoFlip = False,
    detector: Detector = DEFAULT,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
    min_score: MinScore = MIN_SCORE,
    as_json: AsJson = False,
) -> None:
    """Write a unit embedding for the subject of every photo, or for every aligned crop."""
    choice = DetectorChoice(detector, landmark_cnn, detect_side, min_score)
    if aligned and choice != DetectorChoice():
        raise InputError("--aligned: skips detection, so the detector's options have no use. Drop one.")
    with stdout_kept_clean():
        from ..pipelines.recognize.embed import embed_folder, embed_photos

        work = embed_folder if aligned else partial(embed_photos, detector=choice)
        embedded = work(model, images, out, flip=not no_flip)
    summary = f"Wrote {embedded.images:,} embeddings of length {embedded.dim} to {out}"
    show(
        plain(embedded), as_json, summary, *(_listed("Skipped", embedded.skipped) if embedded.skipped else [])
    )


def _listed(title: str, entries: list[str]) -> list[str]:
    more = [f"... and {len(entries) - PROBLEMS_SHOWN:,} more; --json lists them"] * (
        len(entries) > PROBLEMS_SHOWN
    )
    return [
        f"{title}: {len(entries) or 'none'}",
        *(f"  {entry}" for entry in entries[:PROBLEMS_SHOWN] + more),
    ]


def main() -> None:
    # The deepspeed launcher puts --local_rank first, and sets LOCAL_RANK as well.
    sys.argv[1:] = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
    if across_ranks := rank_command(sys.argv[1:]):
        hold_stop_signals()
    try:
        sys.exit(app(standalone_mode=own_rank() == 0))
    except typer.TyperException as error:  # a wrong flag, which rank 0 explains
        leave_rank_0_time()
        sys.exit(error.exit_code)
    except SvfaceError as error:
        if across_ranks:
            exit_with(error)
        print(f"Rank {own_rank()}: {error}" if own_rank() else error, file=sys.stderr)
        sys.exit(error.exit_code)
