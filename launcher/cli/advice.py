"""The commands to run before a job: `svface plan` and `svface doctor`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from ...pipelines.runtime.errors import InputError, Stopped, SvfaceError
from .. import entry_points
from ..distributed.launch import launch, quieten_torch
from ..distributed.rank_environment import read_rank_environment
from .options import Config, Overrides, face_config, nproc_option
from .output import Printout, table

if TYPE_CHECKING:
    from ...pipelines.diagnostics.plan import Plan

GIB = 1 << 30


def plan(
    config: Config,
    gpus: Annotated[int, typer.Option(min=1, max=1 << 20, help="The world size: GPUs on all nodes.")],
    overrides: Overrides = None,
    gpu_memory: Annotated[float, typer.Option(min=0.001, max=1e6, help="Memory per GPU, in GiB.")] = 80,
    identities: Annotated[
        int | None, typer.Option(min=2, max=1 << 40, help="By default, counted in data.train.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, max=1 << 50, help="The training images, to go with --identities.")
    ] = None,
    speed: Annotated[
        str | None,
        typer.Option(
            metavar="N|RUN|FILE",
            help="All GPUs' samples per second, an earlier run, or a file from `tune --json`.",
        ),
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Plan for CPU ranks in place of GPUs.")] = False,
) -> Printout:
    """Predict a run's memory, traffic, steps and hours, and say what to change if it would not fit."""
    unused = ["out=.", *(["data.train=."] if identities else [])]
    try:
        settings = face_config(config, [*unused, *(overrides or [])])
    except InputError:
        face_config(config, ["out=.", "data.train=.", *(overrides or [])])  # raises any other mistake
        raise InputError("data.train: is not set. Add data.train=..., or give --identities.") from None
    from ...pipelines.diagnostics.plan import plan
    from ...pipelines.diagnostics.speed import read_speed
    from ...pipelines.recognize.footprint import Cluster
    from ...pipelines.recognize.training_data import open_training_data

    measured = None if speed is None else read_speed(speed, settings, gpus)
    if not identities:
        dataset = open_training_data(settings)
        identities, samples = dataset.num_classes, samples or len(dataset)
    cluster = Cluster(gpus, int(gpu_memory * GIB), cpu)
    result = plan(settings, identities, cluster, samples, measured)
    lines = *_plan_lines(result, cluster.unit), *_cost_lines(result, cluster.unit, settings.checkpoint.keep)
    return Printout(result, *lines)


def doctor(
    nproc: Annotated[int | None, nproc_option("By default that, or two on a CPU.")] = None,
) -> Printout:
    """Check the devices, libraries, decoding, a collective and the kernels. Exits 1 if one fails."""
    checks = _run_checks(nproc)
    healthy = all(check["status"] != "failed" for check in checks)
    failure = None if healthy else typer.Exit(1)
    return Printout({"ok": healthy, "checks": checks}, *map(_check_lines, checks), failure=failure)


def _plan_lines(result: Plan, unit: str) -> Iterator[str]:
    cards = f"{result.gpus:,} x {result.gpu_bytes / GIB:g} GiB"
    yield f"An estimate for {result.identities:,} identities on {cards}"
    sizes = {**result.memory, "total": result.total_bytes}
    rows = [(use.replace("_", " "), f"{size / GIB:,.2f}") for use, size in sizes.items()]
    yield table([f"predicted, on each {unit}", "GiB"], rows)
    sent = " and ".join(f"{size / 1e6:,.1f} MB for the {part}" for part, size in result.sent.items())
    yield f"In a step each {unit} sends {sent}."
    yield "It fits." if result.fits else "It does not fit."
    yield from (f"  {line}" for line in result.advice)


def _cost_lines(result: Plan, unit: str, kept: int) -> Iterator[str]:
    from ...pipelines.train.duration import in_words

    checkpoint = decimal(result.checkpoint_bytes)
    yield f"Host memory, estimated: {result.host_bytes / GIB:,.1f} GiB for each {unit}."
    yield f"A checkpoint, estimated: {checkpoint}. The run keeps {kept} and the best, and writes one more."
    if not result.steps:
        yield "For the steps and hours, give --samples, or data.train without --identities."
        return
    yield f"Steps: {result.steps:,}."
    if result.hours is None:
        yield "For the hours, give --speed: samples per second, an earlier run, or a file from `tune --json`."
        return
    cost = f"{result.gpu_hours:,.2f} {'GPU' if unit == 'GPU' else 'rank'}-hours"
    yield f"Time, estimated: {in_words(3600 * result.hours)} and {cost}, without the start and the export."
    yield f"  It rests on {result.hours_basis}."


def _run_checks(nproc: int | None) -> list[dict[str, Any]]:
    quieten_torch()
    try:
        import torch
    except (ImportError, OSError) as error:
        return [_failed("libraries", f"torch does not load: {error}", "Install torch again.")]
    if read_rank_environment(os.environ).world_size == 1:
        nproc = nproc or torch.cuda.device_count() or 2
    try:
        return launch(entry_points.doctor, nproc or 1)
    except (InputError, Stopped):
        raise
    except SvfaceError as error:
        if nproc == 1:
            raise
        failure = _failed("collective", str(error), "Fix that, and run svface doctor again.")
    return [failure if each["check"] == "collective" else each for each in launch(entry_points.doctor)]


def _failed(check: str, detail: str, remedy: str) -> dict[str, Any]:
    return {"check": check, "status": "failed", "detail": detail, "remedy": remedy}


def _check_lines(check: dict[str, Any]) -> str:
    remedy = f"\n{'':20}{check['remedy']}" if check["remedy"] else ""
    return f"{check['status']:8}{check['check']:12}{check['detail']}{remedy}"
