"""Ranks of the light job, started by no launcher, from a process that has loaded torch already."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

from support import light_job
from support.processes import PATIENCE, environment, free_port


class Ranks:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes

    def finish(self):
        """Their exit codes."""
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]

    def said(self, rank):
        """Without torch's C++ log, which svface can turn down only before torch loads."""
        lines = (self.folder / f"log-{rank}").read_text().splitlines(keepends=True)
        noise = ("[rank", "[W", "Exception raised from", "frame #", "<omitting", "\n")
        return "".join(line for line in lines if not line.startswith(noise))


@contextmanager
def forked_ranks(folder, plot, places):
    """`places` has the variables of each rank."""
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    context = multiprocessing.get_context("forkserver")
    folder.mkdir(exist_ok=True)
    processes = [
        context.Process(target=_be_rank, args=(folder, plot, index, environment(**place)))
        for index, place in enumerate(places)
    ]
    try:
        for process in processes:
            process.start()
        yield Ranks(folder, processes)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def by_hand(world_size, **variables):
    shared = {"WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [{"RANK": rank, "LOCAL_RANK": rank, **shared, **variables} for rank in range(world_size)]


def _be_rank(folder, plot, index, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv[1:] = [plot]
    for stream in 1, 2:
        os.dup2(os.open(f"log-{index}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    light_job.main(plot)
