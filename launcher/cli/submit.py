"""The `svface submit` command."""

import logging
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.files import expand_user
from ...pipelines.runtime.run_files import CONFIG
from ..distributed.timeouts import Timeouts
from ..slurm import memory, sbatch
from ..slurm.sweep import combinations, folder_name
from .across_ranks import ACROSS_RANKS, Arguments, QueuedRun, RankCommand, rank_command
from .option_groups import AsJson
from .options import presets_and_keys
from .output import Printout, stdout_kept_clean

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
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,...", help="Train a run for each value, as one array. Repeatable."),
    ] = None,
    check_data: Annotated[bool, typer.Option(help="Skip it if only the nodes see the data.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script and submit nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a run and queue it on SLURM. It saves and requeues at the time limit and when pre-empted."""
    Timeouts.from_environment()  # the job inherits them
    words = words if rank_command(words) else ["train", *words]
    command, arguments = ACROSS_RANKS[rank_command(words)], _parse(context, words)
    runs = _sweep(command, arguments, sweep) if sweep else [QueuedRun(command, arguments)]
    members = [_member(run, len(arguments["overrides"] or ())) for run in runs] if sweep else []
    folder = members[0].run.parent if members else runs[0].folder
    request = sbatch.Request(
        words if sweep else [*words, *runs[0].staging], expand_user(logs or folder or ".").absolute(), nodes,
        gpus_per_node, ranks_per_node, cpus_per_rank, partition, account, time, signal_seconds, name,
        extra or (), setup or (), folder, list(dict.fromkeys(path for run in runs for path in run.inputs)),
        members=members,
    )  # fmt: skip
    sbatch.script(request)  # a bad flag is refused before the data is read
    request = replace(request, denied=runs[0].denied_to_log(request.inputs, request.log(0)))
    ranks = nodes * request.tasks_per_node
    on_gpus = bool(gpus_per_node) or any("gpu" in option for option in request.sbatch)
    if check_data:
        from ...pipelines.recognize.host_memory import host_memory

        with stdout_kept_clean():
            counted = [(run.settings, command.check_data(run.settings, ranks)) for run in runs]
        needs = [
            host_memory(config, identities, ranks, on_gpus) for config, identities in counted if identities
        ]
        if needs and not memory.is_chosen(request.sbatch):
            request = replace(
                request, memory=memory.memory_option(request.tasks_per_node * max(needs), partition)
            )
    if not on_gpus:
        log.warning("The job asks for no GPU. To use some, add --gpus-per-node.")
    elif runs[0].trains_faces:
        from ...pipelines.recognize.batch_advice import small_batch_advice

        for line in dict.fromkeys(line for run in runs for line in small_batch_advice(run.settings, ranks)):
            log.warning(line)
    if dry_run and not as_json:
        sys.stdout.buffer.write(os.fsencode(sbatch.script(request)))  # as it is, whatever bytes a path has
    else:
        _show_job(request, None if dry_run else sbatch.submit(request), as_json)


def _sweep(command: RankCommand, arguments: Arguments, sweeps: list[str]) -> list[QueuedRun]:
    """Return a sweep's members, each with its own folder in the config's `out`."""
    if not (command.resumes and "overrides" in arguments):
        raise InputError("--sweep: is for `train` and `detector train`. Drop it.")
    given = arguments["overrides"] or ()

    def run_with(*own: str) -> QueuedRun:
        return QueuedRun(command, {**arguments, "overrides": [*given, *own]})

    members = combinations(sweeps, given)
    if os.path.lexists((folder := run_with(*members[0]).settings.out) / CONFIG):
        raise InputError(f"{folder}: holds a run, and a sweep needs a folder of its own. Set another out.")
    return [run_with(*own, f"out={folder / folder_name(own)}") for own in members]


def _member(run: QueuedRun, shared: int) -> sbatch.SweepMember:
    """Describe a member, whose first `shared` overrides are those of all."""
    return sbatch.SweepMember(
        [*run.arguments["overrides"][shared:], *run.staging], run.settings.out, run.inputs
    )


def _show_job(request: sbatch.Request, job_id: int | None, as_json: bool) -> None:
    def log_of(member: int) -> str | None:
        return None if job_id is None else str(request.log(job_id, member))

    result: dict[str, Any] = {"job_id": job_id, "log": log_of(0), "script": sbatch.script(request)}
    lines = [f"Log: {log_of(0)}"]
    if members := list(enumerate(request.members)):
        result["members"] = [{"out": str(each.run), "log": log_of(number)} for number, each in members]
        lines = [f"  {job_id}_{number}: {each.run.name}" for number, each in members]
        lines += [f"Logs: {request.logs}", f"To rank the runs: svface report {shlex.quote(str(request.run))}"]
    Printout(result, f"Submitted job {job_id}", *lines).show(as_json)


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
