"""Writes a SLURM batch script for an svface command, and submits it."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...pipelines.runtime.allocation import SIGNAL_VARIABLE, slurm_seconds
from ...pipelines.runtime.errors import InputError
from ...pipelines.runtime.files import writing
from ...pipelines.runtime.outages import is_missing_or_empty
from ...pipelines.runtime.permissions import GROUP, OTHERS
from . import requeueing

SIGNAL_SECONDS = 300
MOST_SIGNAL_SECONDS = 65535  # SLURM's limit
CPUS_PER_GPU = 6  # four decoding threads, the training loop, and the reads
SECONDS_TO_FOLLOW = 60  # then srun kills the ranks that are left, such as a frozen one


class SweepMember(NamedTuple):
    """One run of a sweep."""

    overrides: Sequence[str]
    """What it adds to the command."""
    run: Path
    inputs: Sequence[Path]


@dataclass(frozen=True)
class Request:
    """The flags of `svface submit`."""

    command: Sequence[str]
    logs: Path
    nodes: int = 1
    gpus_per_node: str | None = None
    ranks_per_node: int | None = None
    cpus_per_rank: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    signal_seconds: int | None = None
    name: str = "svface"
    sbatch: Sequence[str] = ()
    setup: Sequence[str] = ()
    run: Path | None = None
    """The folder in which the command resumes, if it has one."""
    inputs: Sequence[Path] = ()
    """What it reads. If one has gone at a requeued start, that is an outage and no mistake."""
    memory: str | None = None
    """For each node, as `--mem` takes it."""
    denied: int = 0
    """The mode bits that its log must lack."""
    members: Sequence[SweepMember] = ()
    """They make the job an array, and each has its own `run` and `inputs`."""

    @property
    def tasks_per_node(self) -> int:
        if self.gpus_per_node is None:
            return self.ranks_per_node or 1
        if not (found := re.fullmatch(r"(?:[\w.-]+:)?([1-9]\d*)", self.gpus_per_node)):
            raise InputError(
                f"--gpus-per-node: {self.gpus_per_node!r} is not valid. Give a count from 1 up, as in 8, "
                "or a type and a count, as in a100:8. Leave it out to use CPUs."
            )
        if (self.ranks_per_node or 0) > int(found[1]):
            raise InputError(
                "--ranks-per-node: is more than --gpus-per-node, and each rank needs a GPU. Drop it."
            )
        return self.ranks_per_node or int(found[1])

    def log(self, job_id: int, member: int = 0) -> Path:
        return self.logs / (f"slurm-{job_id}_{member}.log" if self.members else f"slurm-{job_id}.log")


def script(request: Request) -> str:
    """Return the batch script. It runs this interpreter in this folder, so no environment is activated."""
    svface = shlex.join([sys.executable, "-P", "-m", "svface.launcher", *request.command])
    svface += ' "${svface_overrides[@]}"' if request.members else ""
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in _options(request)),
        "",
        *_closing_log(request.denied),
        *(_member_variables(request.members) if request.members else _variables(request.run, request.inputs)),
        f"export {SIGNAL_VARIABLE}={_signal_seconds(request)}",
        *requeueing.preamble(),
        f"cd {shlex.quote(str(Path.cwd()))} || finish 1",
        *(f"{line}\n(( $? == 0 )) || finish 1" for line in request.setup),
        "",
        *requeueing.start(bool(request.run)),
        "",
        "# Signals are for the ranks: this shell outlives them. srun does not inherit --cpus-per-task.",
        "trap : TERM USR1",
        f"srun --kill-on-bad-exit=0 --wait={SECONDS_TO_FOLLOW} "
        '${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \\',
        f"    {svface}",
        "finish $?",
        "",
    ]
    return "\n".join(lines)


def submit(request: Request) -> int:
    """Return the job's id. A copy of the script goes beside the log."""
    text = os.fsencode(script(request))
    with writing(request.logs):
        new = [folder for folder in (request.logs, *request.logs.parents) if not folder.exists()]
        request.logs.mkdir(parents=True, exist_ok=True)  # SLURM would fail the job without a word
    try:
        if not os.access(request.logs, os.W_OK):
            raise InputError(
                f"{request.logs}: you may not write the job's log there. Set --logs to another folder."
            )
        job_id = _sbatch(text)
    except InputError:
        with suppress(OSError):
            for folder in new:
                folder.rmdir()
        raise
    with suppress(OSError):  # the job is queued, and its id must be told
        (request.logs / f"slurm-{job_id}.sbatch").write_bytes(text)
    return job_id


def _variables(run: Path | None, inputs: Sequence[Path]) -> list[str]:
    return requeueing.variables(run, list(filter(_has_contents, [Path.cwd(), Path(sys.executable), *inputs])))


def _member_variables(members: Sequence[SweepMember]) -> list[str]:
    """Return the lines that set the variables of the member that this job is."""
    lines = ["case $SLURM_ARRAY_TASK_ID in"]
    for number, (overrides, run, inputs) in enumerate(members):
        own = f"svface_overrides=({shlex.join(overrides)})", *_variables(run, inputs), ";;"
        lines += [f"{number})", *(f"    {line}" for line in own)]
    return [*lines, '*) echo "The sweep has no member $SLURM_ARRAY_TASK_ID." >&2; exit 2 ;;', "esac"]


def _closing_log(denied: int) -> list[str]:
    """Return the lines that restrict the log, wherever SLURM has opened it, before anything is in it."""
    users = "g" * bool(denied & GROUP) + "o" * bool(denied & OTHERS)
    line = f'for log in /proc/$$/fd/{{1,2}}; do [[ -f $log ]] && chmod {users}= "$log"; done'
    return ["# The log names photos and people, so it is as private as they are.", line, ""] if users else []


def _has_contents(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return not is_missing_or_empty(path) if path.is_dir() else path.stat().st_size > 0
    return False


def _sbatch(text: bytes) -> int:
    try:
        done = subprocess.run(["sbatch", "--parsable"], input=text, capture_output=True)
    except OSError as error:
        raise InputError(
            f"sbatch: cannot be run ({error.strerror}). Submit from a login node of the cluster, "
            "or print the script with --dry-run."
        ) from None
    remarks = done.stderr.decode(errors="replace").strip()
    # A site's wrapper may print lines of its own, and a federation adds the cluster's name.
    ids = re.findall(rb"^(\d+)(?:;.*)?$", done.stdout, re.MULTILINE)
    if done.returncode or not ids:
        raise InputError(f"sbatch: did not queue the job. Check the flags for what it says:\n{remarks}")
    if remarks:
        print(remarks, file=sys.stderr)
    return int(ids[-1])


def _options(request: Request) -> list[str]:
    if re.search(r"[\\\n\r]", str(request.logs)):
        raise InputError(
            f"--logs: SLURM cannot write to {str(request.logs)!r}, as it has a backslash or a line break. "
            "Set it to another folder."
        )
    values = {
        "job-name": request.name,
        "array": request.members and f"0-{len(request.members) - 1}",
        "nodes": request.nodes,
        "ntasks-per-node": request.tasks_per_node,
        "gres": request.gpus_per_node and f"gpu:{request.gpus_per_node}",
        "cpus-per-task": request.cpus_per_rank or (CPUS_PER_GPU if request.gpus_per_node else None),
        "mem": request.memory,
        "partition": request.partition,
        "account": request.account,
        "time": request.time,
        "signal": f"USR1@{_signal_seconds(request)}",
        "output": f"{str(request.logs).replace('%', '%%')}/slurm-{'%A_%a' if request.members else '%j'}.log",
        "open-mode": "append",
    }
    own = [f"--{name}={_quoted(f'--{name}', str(value))}" for name, value in values.items() if value]
    return [*own, "--requeue", *map(_extra, request.sbatch)]  # of two, sbatch takes the later


def _extra(option: str) -> str:
    if not (found := re.fullmatch(r"(--[a-z][a-z0-9-]*)(?:=(.*))?", option, re.DOTALL)):
        raise InputError(
            f"--sbatch: {option!r} is not valid. Give one long option, as in --sbatch=--qos=high."
        )
    if found[1] == "--time":
        raise InputError("--sbatch: the signal depends on the time limit. Use submit's own --time.")
    return found[1] if found[2] is None else f"{found[1]}={_quoted('--sbatch', found[2])}"


def _quoted(flag: str, value: str) -> str:
    """Quote a value for an #SBATCH line.

    sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing.
    """
    if re.search(r"[\n\r]", value):
        raise InputError(f"{flag}: {value!r} has a line break, which an #SBATCH line cannot hold. Remove it.")
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _signal_seconds(request: Request) -> int:
    limit = _limit_seconds(request.time) if request.time else 0
    if request.signal_seconds is None:
        return min(SIGNAL_SECONDS, limit // 4 or SIGNAL_SECONDS)
    if limit and request.signal_seconds >= limit:
        raise InputError(
            f"--signal-seconds: {request.signal_seconds} leaves none of --time {request.time} to train in. "
            "Lower it, or ask for more time."
        )
    return request.signal_seconds


def _limit_seconds(time: str) -> int:
    """Parse a SLURM time limit into seconds, or 0 for none. SLURM rounds up to whole minutes."""
    if time.lower() in ("unlimited", "infinite"):
        return 0
    if (seconds := slurm_seconds(time)) is None:
        raise InputError(f"--time: {time!r} is not a time limit. Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    return -(-seconds // 60) * 60
