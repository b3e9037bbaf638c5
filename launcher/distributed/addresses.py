"""Finds rank 0 on the network, where the launcher does not say."""

import os
import re
import socket
from contextlib import suppress
from dataclasses import replace

import psutil

from ...pipelines.runtime.errors import InputError, first_line
from ...pipelines.runtime.programs import output_of
from .rank_environment import LOOPBACK, RankEnvironment


def locate(rank_env: RankEnvironment) -> RankEnvironment:
    """Complete the address, and on rank 0 bind it."""
    if rank_env.launcher == "mpirun":
        return _through_mpi(rank_env)
    if rank_env.launcher == "srun":
        rank_env = replace(rank_env, host=_node_address(rank_env.host))
    if rank_env.rank or rank_env.listener is not None or rank_env.launcher_holds_store:
        return rank_env
    return listen(rank_env)


def listen(rank_env: RankEnvironment) -> RankEnvironment:
    """Bind the first free port. 0 stands for any."""
    # On its own machine a host's name often means 127.0.1.1, which no other node reaches.
    address = LOOPBACK if rank_env.host in (LOOPBACK, "localhost") else ""
    both = not address and socket.has_dualstack_ipv6()
    for port in rank_env.ports:
        with suppress(OSError):
            family = socket.AF_INET6 if both else socket.AF_INET
            server = socket.create_server((address, port), family=family, dualstack_ipv6=both)
            return replace(rank_env, ports=(server.getsockname()[1],), listener=server.detach())
    raise InputError(
        f"MASTER_PORT: {rank_env.ports[0]} is taken on {socket.gethostname()}, perhaps by another job. "
        "Set it, or the launcher's --master_port, to a free port."
    )


def interface_advice(variable: str, host: str) -> str:
    """Return advice on which network interface `variable` should name on this machine."""
    interfaces = psutil.net_if_addrs()
    chosen = f"{variable} is {os.environ.get(variable) or 'not set'}"
    found = f"{chosen}, and {socket.gethostname()} has the interfaces {', '.join(interfaces)}."
    with suppress(OSError, StopIteration):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # it picks the route, and sends nothing
            own = probe.getsockname()[0]
        name = next(name for name, entries in interfaces.items() if any(e.address == own for e in entries))
        return f"{found} It reaches rank 0 through {name}: try {variable}={name}, and check the firewall."
    return f"{found} Set it to the one that joins the nodes, and check the firewall."


def _node_address(node: str) -> str:
    """Return the address of a SLURM node, whose name need not be a host name."""
    with suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    if found := re.search(r"NodeAddr=(\S+)", output_of("scontrol", "show", "node", node)):
        return found[1]
    raise InputError(f"{node}: this name of the first node does not resolve. Set MASTER_ADDR to its address.")


def _through_mpi(rank_env: RankEnvironment) -> RankEnvironment:
    remedy = (
        "Build it for this MPI with `MPICC=mpicc pip install --force-reinstall --no-binary mpi4py mpi4py`."
    )
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second, where it finds no MPI library
        raise InputError(
            f"mpirun: needs mpi4py, which does not load ({first_line(error)}). {remedy}"
        ) from None
    world = MPI.COMM_WORLD
    if world.size != rank_env.world_size:
        raise InputError(
            f"mpirun: has started {rank_env.world_size} ranks, but mpi4py sees {world.size}, "
            f"so it uses another MPI library. {remedy}"
        )
    hosts = world.allgather(socket.gethostname())
    host = LOOPBACK if len(set(hosts)) == 1 else rank_env.host or hosts[0]
    rank_env = replace(rank_env, host=host, local_rank=hosts[: rank_env.rank].count(hosts[rank_env.rank]))
    if rank_env.rank == 0:
        rank_env = listen(replace(rank_env, ports=(0,)))
    rank_env = replace(rank_env, ports=world.bcast(rank_env.ports))
    MPI.Finalize()  # torch does the rest, and a rank may now exit without waiting for MPI
    return rank_env
