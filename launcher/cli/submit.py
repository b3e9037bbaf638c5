"""The `svface submit` command."""

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.runtime.errors import InputError
from ..distributed.timeouts import Timeouts
from ..slurm import memory, sbatch
from .across_ranks import ACROSS_RANKS, denied_to_log, rank_command, rank_memory
from .options import AsJson, presets_and_keys
from .output import show, stdout_kept_clean

log = logging.getLogger(__name__)

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="CONFIG [KEY=VALUE]...",
        help="What to train. Or, after --, another command that runs across ranks: -- bench train CONFIG.",
        autocompletion=presets_and_keys,
    ),
]


def submit(
    context: typer.Context,
    words: Words,
    nodes: Annotated[int, typer.Option(min=1, help="The number of nodes.")] = 1,
    gpus_per_node: Annotated[str | None, typer.Option(help="Such as 8 or a100:8. Without it, CPUs.")] = None,
    ranks_per_node: Annotated[int | None, typer.Option(min=1, help="By default one per GPU, or 1.")] = None,
    cpus_per_rank: Annotated[
        int | None, typer.Option(min=1, help=f"By default {sbatch.CPUS_PER_GPU} with a GPU.")
    ] = None,
    partition: Annotated[str | None, typer.Option(help="SLURM's partition.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    time: Annotated[
        str | None, typer.Option(help="The time limit of one allocation, such as 24:00:00.")
    ] = None,
    signal_seconds: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=sbatch.MOST_SIGNAL_SECONDS,
            help=f"Save this long before the limit. By default {sbatch.SIGNAL_SECONDS}, or a quarter of it.",
        ),
    ] = None,
    name: Annotated[str, typer.Option(help="The job's name in the queue.")] = "svface",
    logs: Annotated[Path | None, typer.Option(help="The log's folder. By default the run's.")] = None,
    extra: Annotated[
        list[str] | None,
        typer.Option("--sbatch", metavar="OPTION", help="Any other option: --sbatch=--mem=64G. Repeatable."),
    ] = None,
    setup: Annotated[
        list[str] | None,
        typer.Option(metavar="LINE", help="A shell line to run first: 'module load cuda'. Repeatable."),
    ] = None,
    check_data: Annotated[bool, typer.Option(help="Skip it if only the nodes see the data.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script and submit nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a run and queue it on SLURM. It saves and requeues at the time limit and when pre-empted."""
    Timeouts.from_environment()  # the job inherits them
    words = words if rank_command(words) else ["train", *words]
    command, arguments = ACROSS_RANKS[rank_command(words)], _parse(context, words)
    folder = command.folder(arguments)
    logs = Path(os.path.expanduser(logs)).absolute() if logs else folder  # noqa: PTH111
    request = sbatch.Request(
        [*words, *command.overrides(arguments)], logs, nodes, gpus_per_node, ranks_per_node,
        cpus_per_rank, partition, account, time, signal_seconds, name, extra or (), setup or (),
        folder if command.resumes else None, command.inputs(arguments),
    )  # fmt: skip
    sbatch.script(request)  # a bad flag is refused before the data is read
    request = replace(request, denied=denied_to_log(arguments, request.inputs, request.log(0)))
    ranks = nodes * request.tasks_per_node
    on_gpus = bool(gpus_per_node) or any("gpu" in option for option in request.sbatch)
    if check_data:
        with stdout_kept_clean():
            identities = command.check_data(arguments, ranks)
        if identities and not memory.is_chosen(request.sbatch):
            needed = request.tasks_per_node * rank_memory(arguments, identities, ranks, on_gpus)
            request = replace(request, memory=memory.memory_option(needed, partition))
    script = sbatch.script(request)
    if on_gpus:
        for line in command.advise(arguments, ranks):
            log.warning(line)
    else:
        log.warning("The job asks for no GPU. To use some, add --gpus-per-node.")
    if not dry_run:
        job_id = sbatch.submit(request)
        result = {"job_id": job_id, "log": str(request.log(job_id)), "script": script}
        show(result, as_json, f"Submitted job {job_id}", f"Log: {result['log']}")
    elif as_json:
        show({"job_id": None, "log": None, "script": script}, as_json)
    else:
        sys.stdout.buffer.write(os.fsencode(script))  # as it is, whatever bytes a path has


def _parse(context: typer.Context, words: list[str]) -> dict[str, Any]:
    """Parse the queued command with its own parser, so that a wrong flag does not wait in the queue."""
    name = rank_command(words)
    command: Any = context.find_root().command
    for word in name:
        command = command.commands[word]
    arguments = command.make_context(" ".join(name), words[len(name) :], context.find_root()).params
    if (arguments.get("nproc") or 1) > 1:
        raise InputError("--nproc: SLURM starts the ranks. Use submit's --gpus-per-node or --ranks-per-node.")
    return arguments
