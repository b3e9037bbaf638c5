"""The `svface bench` commands."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...pipelines.detect.choice import DEFAULT, SIDE, DetectorChoice
from .. import entry_points
from ..entry_points import on_ranks
from .model_options import Detector, DetectSide, LandmarkCnn
from .options import Config, Nproc, Overrides, face_config, new_app
from .output import Printout, table

if TYPE_CHECKING:
    from ...pipelines.diagnostics.bench.head import HeadBench, HeadTiming

app = new_app("Measure speed and memory beside a baseline.")


@app.command()
def head(
    classes: Annotated[int, typer.Option(min=1, help="Identities on all ranks together.")] = 200_000,
    sample_rate: Annotated[float, typer.Option(help="The share of classes sampled in a step.")] = 1.0,
    batch: Annotated[int, typer.Option(min=1, help="The global batch size.")] = 512,
    dim: Annotated[int, typer.Option(min=1, help="The embedding dimension.")] = 512,
    t: Annotated[float, typer.Option("--t", min=1, help="The support-vector boost; 1 is off.")] = 1.2,
    workspace_mb: Annotated[float | None, typer.Option(min=0, help="Memory for kept tiles.")] = None,
    state_dtype: Annotated[
        Literal["float32", "bfloat16"], typer.Option(help="The type of the stored centres and momentum.")
    ] = "float32",
    nproc: Nproc = 1,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for each rank.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, of which the median counts.")] = 5,
    baseline: Annotated[bool, typer.Option(help="Also time Partial FC as published, at one rank.")] = True,
    bfloat16: Annotated[bool | None, typer.Option(help="By default, where the device has it.")] = None,
    peer: Annotated[
        Path | None, typer.Option(help="Also run the head of this arcface_torch checkout.")
    ] = None,
) -> Printout:
    """Time the head's forward, backward and SGD step, with its peak memory and the machine's floor."""
    from ...pipelines.diagnostics.bench.head import Case, bench_head
    from ...pipelines.runtime.progress import working

    case = Case(classes, sample_rate, batch, dim, t, workspace_mb, nproc, threads, steps, state_dtype)
    with working("Timing each head in a process of its own"):
        result = bench_head(case, baseline=baseline, peer=peer, bfloat16=bfloat16)
    return Printout(result, *_head_lines(result))


@app.command()
def loader(
    config: Config,
    overrides: Overrides = None,
    images: Annotated[int, typer.Option(min=1, help="Images for each loader in a round.")] = 10_000,
) -> Printout:
    """Time DALI, the torch loader and bare decoding on a config's data and augmentation."""
    settings = face_config(config, overrides)
    from ...pipelines.diagnostics.bench.loader import bench_loader

    result = bench_loader(settings, images)
    locked = {
        name: "needs two idle cores" if ms is None else f"{ms:.2f}"
        for name, ms in result.interpreter_ms.items()
    }
    rows = [(name, f"{rate:,.0f}", locked.get(name, "")) for name, rate in result.images_per_second.items()]
    columns = ["loader", "images/s", "interpreter ms for 128 images"]
    return Printout(result, f"Decoding threads: {result.threads}", table(columns, rows))


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    nproc: Nproc = 1,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps.")] = 30,
    classes: Annotated[
        int | None, typer.Option(min=2, help="Size the head for this many identities, not the data's.")
    ] = None,
    peer: Annotated[
        Path | None, typer.Option(help="Also time the whole step of this arcface_torch checkout.")
    ] = None,
    baseline: Annotated[
        bool, typer.Option("--baseline", help="With no checkout, time a plain torch loop of the same form.")
    ] = False,
) -> Printout:
    """Time a config's whole training step and its parts, beside arcface_torch's. Nothing is written."""
    options: dict[str, Any] = {"peer": peer, "baseline": baseline, "classes": classes}
    work = partial(entry_points.bench_train, face_config(config, overrides), steps, **options)
    result = on_ranks(work, nproc, trains=True)
    whole = sum(result["seconds"].values())
    rows = [
        (part, f"{1000 * spent:,.1f}", f"{spent / whole:.0%}") for part, spent in result["seconds"].items()
    ]
    lines = [f"{result['samples_per_second']:,.1f} samples/s in {result['precision']}, {result['mode']}"]
    if skipped := result["skipped_share"]:
        lines.append(
            f"{skipped:.0%} of the steps were non-finite and had no update, which flatters the speed."
        )
    if other := result["peer"]:
        lines.append(
            f"{other['speedup']:.2f}x the {other['samples_per_second']:,.1f} samples/s of {other['name']} "
            f"(rounds: {min(other['speedups']):.2f}x to {max(other['speedups']):.2f}x)"
        )
    return Printout(result, *lines, table(["part", "ms/step", "share"], rows))


@app.command()
def detect(
    images: Annotated[Path, typer.Argument(help="A folder of photos, searched at any depth.")],
    yunet: Annotated[Path | None, typer.Option(help="Also time this YuNet .onnx file in OpenCV.")] = None,
    photos: Annotated[int, typer.Option(min=1, help="The most photos to use.")] = 500,
    detector: Detector = DEFAULT,
    landmark_cnn: LandmarkCnn = None,
    detect_side: DetectSide = SIDE,
) -> Printout:
    """Time detection and the whole of alignment beside YuNet, on the same photos and threads."""
    logging.getLogger("svface.pipelines.prepare.align").setLevel(logging.WARNING)
    from ...pipelines.diagnostics.bench.detect import bench_detect

    result = bench_detect(images, DetectorChoice(detector, landmark_cnn, detect_side), yunet, photos)
    own = result.photos_per_second["svface"]
    rows = [(name, f"{rate:,.1f}", f"{own / rate:.2f}x") for name, rate in result.photos_per_second.items()]
    lines = [f"{result.photos:,} photos on {result.device}; threads: {result.threads}"]
    lines.append(table(["", "photos/s", "time over svface's"], rows))
    return Printout(result, *lines, *["To compare with YuNet, give --yunet."] * (not yunet))


def _head_lines(result: HeadBench) -> Iterable[str]:
    case = result.case
    yield f"{case.classes:,} classes, sample rate {case.sample_rate:g}, batch {case.batch}, dim {case.dim}"
    yield f"{result.device}; ranks: {case.ranks}; threads per rank: {case.threads}"
    titles = ["head", "type", "ms/step", "speed-up", "peak MiB", "over products", "over floor"]
    yield table(titles, [_head_cells(row) for row in result.rows])
    yield "Peak memory is beyond weights and momentum. The floor adds one pass over those to the products."


def _head_cells(row: HeadTiming) -> Sequence[str]:
    if row.seconds is None:
        return row.head, row.dtype, "out of memory"
    ratios = [
        f"{row.seconds / bound:.2f}x" if bound else "" for bound in (row.products_seconds, row.floor_seconds)
    ]
    speedup = f"{row.speedup:.2f}x" if row.speedup else ""
    return row.head, row.dtype, f"{1000 * row.seconds:,.1f}", speedup, f"{row.peak_mib:,.0f}", *ratios
