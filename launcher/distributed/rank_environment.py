"""A process's rank, world size and rendezvous address, from the variables that its launcher has set."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ...pipelines.runtime.errors import InputError

Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
PORTS = range(20_000, 32_000)  # below those that Linux hands to outgoing connections
PORTS_TRIED = 8
# SLURM numbers the batch script and salloc's shell from here. They are steps in name only.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Open MPI, MVAPICH, and Hydra for MPICH and Intel MPI: a variable that only mpirun sets, the rank, the size.
MPIRUNS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"),
)


@dataclass(frozen=True)
class RankEnvironment:
    launcher: Literal["none", "svface", "torchrun", "deepspeed", "mpirun", "srun", "variables"] = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    host: str = LOOPBACK
    """The rendezvous address. Under mpirun they learn it, and the port, through MPI."""
    ports: tuple[int, ...] = ()
    """The ports to try. Rank 0 takes the first that is free."""
    job: str = ""
    """Distinguishes the job from others that try the same ports."""
    listener: int | None = None
    """The descriptor of a socket that is bound for rank 0 already."""
    launcher_holds_store: bool = False

    @property
    def reports_for_rank_0(self) -> bool:
        """Return whether this rank prints the error if rank 0 is lost.

        One per node does, as the whole first node may be gone.
        """
        return self.rank <= 1 or self.local_rank == 0


def read_rank_environment(env: Environment, command: str = "") -> RankEnvironment:
    """Read the rank, the world size and the address from a launcher's variables.

    The innermost launcher counts: torchrun may run under srun, and mpirun starts its helpers with it.
    """
    task = _from_mpirun_or_srun(env)
    if "RANK" not in env or "WORLD_SIZE" not in env:
        if task is None and _number(env, "WORLD_SIZE", 1) > 1:
            raise InputError("RANK: is not set, though WORLD_SIZE is. Set both or neither.")
        return task or RankEnvironment()
    rank_env = _from_variables(env, command)
    copies = _number(env, "GROUP_WORLD_SIZE", _number(env, "CROSS_SIZE", rank_env.world_size))
    if task and task.world_size > copies:
        inner = "WORLD_SIZE" if rank_env.launcher == "variables" else rank_env.launcher
        raise InputError(
            f"{task.launcher} has started {task.world_size} tasks, but {inner} joins only {copies} of them, "
            f"so several runs would share one folder. Let {task.launcher} start svface itself, "
            "with one task per GPU and without RANK and WORLD_SIZE."
        )
    return rank_env


def own_rank() -> int:
    """Return this process's rank, or 0 if that is unclear. It decides who prints, so it never fails."""
    try:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return _number(os.environ, "RANK")
        return (_from_mpirun_or_srun(os.environ) or RankEnvironment()).rank
    except InputError:
        return 0


def first_node(nodes: str) -> str:
    """Return the first host of a SLURM node list such as gpu[03-05,09],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _from_mpirun_or_srun(env: Environment) -> RankEnvironment | None:
    """Return this process's place as a task of mpirun or srun, or None if it is not one."""
    for marker, rank, size in MPIRUNS:
        if marker in env:
            return _from_mpirun(env, rank, size)
    if "SLURM_STEP_NUM_TASKS" in env and _number(env, "SLURM_STEP_ID", 0) < FIRST_SPECIAL_STEP:
        return None if _typed_in_srun_shell(env) else _from_srun(env)
    return _from_mpirun(env, "PMI_RANK", "PMI_SIZE") if "PMI_SIZE" in env else None


def _from_mpirun(env: Environment, rank: str, size: str) -> RankEnvironment:
    return RankEnvironment("mpirun", *_rank_and_size(env, rank, size), host=env.get("MASTER_ADDR", ""))


def _typed_in_srun_shell(env: Environment) -> bool:
    """Return whether the command was typed in an interactive srun shell.

    `srun --pty bash` makes the shell its first task, and no other task runs what is typed there.

    Jobs and steps that are started from that shell inherit its variable, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    import psutil

    return os.getsid(0) != os.getpid() and psutil.Process().terminal() is not None


def _from_srun(env: Environment) -> RankEnvironment:
    """Read a task's place from SLURM's own variables, so it does not matter which PMI the site has."""
    rank, world_size = _rank_and_size(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    job = " ".join(env.get(name, "0") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"))
    one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
    host = LOOPBACK if one_node else env.get("MASTER_ADDR") or first_node(env.get("SLURM_STEP_NODELIST", ""))
    ports = _ports_from(_port(env)) if "MASTER_PORT" in env else _ports_for(job)
    return RankEnvironment("srun", rank, world_size, _number(env, "SLURM_LOCALID", 0), host, ports, job)


def _from_variables(env: Environment, command: str) -> RankEnvironment:
    rank, world_size = _rank_and_size(env, "RANK", "WORLD_SIZE")
    local_rank = _number(env, "LOCAL_RANK", _number(env, "SLURM_LOCALID", 0))
    if world_size > 1 and not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
        raise InputError(
            f"MASTER_ADDR and MASTER_PORT: are not both set, so the {world_size} ranks of WORLD_SIZE "
            "cannot find each other. Set them to rank 0's address and a free port, "
            "or unset RANK and WORLD_SIZE."
        )
    host, port = env.get("MASTER_ADDR", LOOPBACK), _port(env) if world_size > 1 else 0
    plain = RankEnvironment("variables", rank, world_size, local_rank, host, (port,))
    if "TORCHELASTIC_RUN_ID" in env:
        holds = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return replace(plain, launcher="torchrun", launcher_holds_store=holds)
    if env.get("CROSS_SIZE") == "1":  # it gives every job the port 29500, and no name
        return replace(plain, launcher="deepspeed", ports=_ports_from(port), job=command)
    return replace(plain, launcher="deepspeed") if "CROSS_SIZE" in env else plain


def _ports_for(job: str) -> tuple[int, ...]:
    return _ports_from(PORTS[zlib.crc32(job.encode()) % len(PORTS)])


def _ports_from(first: int) -> tuple[int, ...]:
    return tuple(range(first, min(first + PORTS_TRIED, 1 << 16)))


def _port(env: Environment) -> int:
    if not 0 < (port := _number(env, "MASTER_PORT")) < 1 << 16:
        raise InputError(f"MASTER_PORT: {port} is not a valid port. Give one from 1024 to 65535.")
    return port


def _rank_and_size(env: Environment, rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(env, rank_name), _number(env, size_name)
    if rank >= size:
        raise InputError(f"{rank_name}: is {rank}, but {size_name} is {size}. Count ranks from 0.")
    return rank, size


def _number(env: Environment, name: str, default: int | None = None) -> int:
    text = env.get(name, "" if default is None else str(default))
    if not text.isdecimal():
        raise InputError(f"{name}: {text!r} is not a whole number from 0 up. Set it to one, or unset it.")
    return int(text)
